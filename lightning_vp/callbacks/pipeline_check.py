"""Checks, before any sample repeats, that training batches score like the held-out data."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from torch import Tensor

from lightning_vp.callbacks.inputs import Sample
from lightning_vp.callbacks.moment import Moment
from lightning_vp.callbacks.plan import planned_steps
from lightning_vp.core.pipelines import consistently_differ, mean_rank, scores_higher
from lightning_vp.probing.buffers import SavedBuffers
from lightning_vp.probing.probe import Probe

if TYPE_CHECKING:
    from lightning_vp.callbacks.trajectory import Trajectory

_LATEST_START = 512
DIFFERENT = (
    "The training and held-out pipelines differ: training samples consistently scored unlike the held-out data in a "
    "way that memorisation cannot explain, as with augmentation, mixup or another distribution."
)


@dataclass
class _Window:
    weights: Tensor
    buffers: SavedBuffers | None
    heldout: Tensor
    ranks: list[float] = field(default_factory=list)


class PipelineCheck:
    """Scores a window of consecutive batches at the weights from before the first of them, so none has been seen.

    Args:
        early: look from the first step on, at doubling intervals, and not only late in the first epoch.

    Attributes:
        differ: whether the pipelines were found to differ.
    """

    def __init__(self, trajectory: "Trajectory", probe: Probe, heldout: Sample, early: bool) -> None:
        self._trajectory, self._probe, self._heldout = trajectory, probe, heldout
        self._window: _Window | None = None
        self.differ = False
        epoch = trajectory.data.updates_per_epoch
        wanted = min(max(math.ceil(2048 / trajectory.data.update_size), 8), 32)
        horizon = int(min(epoch, planned_steps(trajectory.trainer) or math.inf, _LATEST_START + wanted))
        self._length = min(wanted, horizon // 2)
        last = horizon - self._length
        doubling = [0, *(self._length << k for k in range(10))] if early or math.isinf(epoch) else []
        starts = [*(start for start in doubling if start + self._length <= last), last]
        possible = self._length >= 3 and heldout.parts and trajectory.trainer.current_epoch == 0
        self._starts = [start for start in starts if start >= trajectory.step] if possible else []

    @property
    def decided(self) -> bool:
        """Whether the verdict is final."""
        return not self._starts

    @property
    def observes_from(self) -> float:
        """The first step of the current or the next window."""
        return self._starts[0] if self._starts else math.inf

    def observe(self, moment: Moment) -> None:
        """Score this update's batches, and give the verdict at the end of a window."""
        if moment.step < self.observes_from or moment.update is None:
            return
        if moment.epoch > 0 or (rate := self._window or moment.rate(self._probe, self._heldout.pieces)) is None:
            self._starts, self._window = [] if moment.epoch > 0 else self._starts[1:], None
            return
        moment.close()
        space = self._trajectory.space
        window = (
            rate if isinstance(rate, _Window) else _Window(space.weights(), moment.buffers, rate.losses.sort().values)
        )
        self._window, offset = window, window.weights - space.weights()
        with self._probe.open(moment.step, train=False, buffers=window.buffers) as passes:
            losses = self._probe.scores(passes, moment.update.batches, True, offset).samples
        window.ranks.append(0.5 if losses is None or losses.isnan().any() else mean_rank(losses, window.heldout))
        if len(window.ranks) == self._length:
            self.differ = consistently_differ(window.ranks, self._trajectory.data.update_size, len(window.heldout))
            self._starts, self._window = [] if self.differ else self._starts[1:], None

    def compare(self, train: Tensor, heldout: Tensor) -> None:
        """Look at the training set at any step. Augmentation may start to matter only once the model has learnt."""
        if not self.differ and train.isfinite().all() and scores_higher(train, heldout):
            self.differ, self._starts, self._window = True, [], None

    def resume(self, differ: bool) -> None:
        """Take the verdict so far from a checkpoint. A resumed epoch repeats samples, so there are no further looks."""
        self.differ, self._starts = differ, []
