"""Checks, before any sample repeats, that training batches score like the held-out data."""

import math
from dataclasses import dataclass, field

from torch import Tensor

from lightning_vp.core.pipelines import consistently_differ, mean_rank, scores_higher
from lightning_vp.engine.context import Context
from lightning_vp.engine.length import planned_steps, sure_steps
from lightning_vp.engine.moment import Moment
from lightning_vp.engine.samples import Sample
from lightning_vp.probing.passes import Scores
from lightning_vp.probing.probe import Probe
from lightning_vp.probing.snapshot import SavedBuffers

_LATEST_START, _FEWEST_HELDOUT = 512, 32
#: The most of the credit that the windows may take.
_SHARE = 0.12
DIFFERENT = (
    "The training and held-out pipelines differ: training samples consistently scored unlike the held-out data in a "
    "way that memorisation cannot explain, as with augmentation, mixup, a weighted sampler or another distribution."
)


@dataclass
class _Window:
    weights: Tensor
    buffers: SavedBuffers | None
    heldout: Scores
    ordered: Tensor
    ranks: list[float] = field(default_factory=list)


class PipelineCheck:
    """Scores a window of consecutive batches at the weights from before the first of them, so none has been seen.

    Args:
        early: look from the first step on, at doubling intervals, and not only late in the first epoch.

    Attributes:
        differ: whether the pipelines were found to differ.
        unpaid: whether the budget left no window.
        cost: what the windows cost in all, in training steps.
    """

    def __init__(self, context: Context, probe: Probe, heldout: Sample, early: bool) -> None:
        self.context, self._probe, self._heldout = context, probe, heldout
        self._window: _Window | None = None
        self.differ = False
        epoch = context.data.updates_per_epoch
        wanted = min(max(math.ceil(2048 / context.data.update_size), 8), 32)
        horizon = int(min(epoch, planned_steps(context.trainer) or math.inf, _LATEST_START + wanted))
        self._length = min(wanted, horizon // 2)
        prices = context.prices
        each = context.scoring_cost + 2 * prices.sandbox + 4 * prices.vector + 1e-3 * prices.second
        possible = self._length >= 3 and heldout.possible and not probe.refusal
        # Only the first epoch can show this, so a fit that is sure to go on may pay for it later.
        room = math.inf if early else _SHARE * context.credit(max(horizon, sure_steps(context.trainer, context.needs)))
        self._length = int(min(self._length, room / each))
        self.unpaid = possible and self._length < 3
        last = horizon - self._length
        doubling = [0, *(self._length << k for k in range(10))] if early or math.isinf(epoch) else []
        starts = [*(start for start in doubling if start + self._length <= last), last]
        affordable = int(min(len(starts), room / each / self._length)) if possible and not self.unpaid else 0
        starts = starts[:: -math.ceil(len(starts) / affordable)][::-1] if affordable else []
        self.cost = 0.0 if early else len(starts) * self._length * each
        self._starts = [start for start in starts if start >= context.first_step and not context.trainer.current_epoch]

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
        probe, space = self._probe, self.context.space
        if (
            window := None if moment.epoch > 0 or probe.doubt or probe.refusal else self._window or self._begin(moment)
        ) is None:
            self._starts, self._window = [] if moment.epoch > 0 else self._starts[1:], None
            return
        self._window, offset = window, window.weights - moment.weights(space)
        with probe.open(moment.step, train=False, earlier=window.buffers, dtype=None) as passes:
            losses = probe.scores(passes, moment.update.batches, True, offset).beside(window.heldout)
        window.ranks.append(0.5 if losses is None or losses.isnan().any() else mean_rank(losses, window.ordered))
        if len(window.ranks) == self._length:
            self.differ = consistently_differ(window.ranks, self.context.data.update_size, len(window.ordered))
            self._starts, self._window = [] if self.differ else self._starts[1:], None

    def _begin(self, moment: Moment) -> _Window | None:
        if (rate := moment.rate(self._probe, pieces := self._heldout.pieces)) is None:
            return None
        if len(rate.losses) < _FEWEST_HELDOUT and self._heldout.shrunk:
            self.unpaid, self._starts = True, []
            return None
        scores = moment.scores(self._probe, pieces)
        return _Window(moment.weights(self.context.space), moment.buffers, scores, rate.losses.sort().values)

    def compare(self, train: Scores, heldout: Scores) -> None:
        """Look at the training set at any step. Augmentation may start to matter only once the model has learnt."""
        losses = train.beside(heldout)
        if self.differ or losses is None or heldout.samples is None or not losses.isfinite().all():
            return
        if scores_higher(losses.split([piece.total for piece in train.pieces]), heldout.samples):
            self.differ, self._starts, self._window = True, [], None

    @property
    def verdict(self) -> bool | None:
        """Whether the pipelines differ, or None if the budget has left that open."""
        return None if self.unpaid and not self.differ else self.differ

    def resume(self, verdict: bool | None) -> None:
        """Take the verdict so far from a checkpoint. A resumed epoch repeats samples, so there are no further looks."""
        self.differ, self.unpaid, self._starts = bool(verdict), verdict is None, []
