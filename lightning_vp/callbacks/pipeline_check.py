"""Checks, before any sample repeats, that training batches score like the held-out data."""

import math
from dataclasses import dataclass, field

from torch import Tensor

from lightning_vp.core.pipelines import consistent_shift, mean_rank, scores_higher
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
#: By the set that is harder: how the two differ, and how to compare like with like.
_DIFFERENCES = {
    "training": (
        "training batches are harder, as under augmentation, mixup or a weighted sampler",
        "To measure the gap, pass `train_data=` a loader of the training set without these.",
    ),
    "heldout": (
        "held-out samples are harder than new training samples, as from a later period or another source",
        "To tell memorisation from that shift, pass `heldout=` a random split of the training data.",
    ),
    "unknown": ("held-out samples scored unlike new training samples", "Pass `heldout=` with the training pipeline."),
}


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
        rank: if so, the chance that a training sample's loss is the higher, with its standard error.
        unpaid: whether the budget left no window.
        cost: what the windows cost in all, in training steps.
    """

    def __init__(self, context: Context, probe: Probe, heldout: Sample, early: bool) -> None:
        self.context, self._probe, self._heldout = context, probe, heldout
        self._window: _Window | None = None
        self.differ = False
        self.rank: tuple[float, float] | None = None
        epoch = context.data.updates_per_epoch
        wanted = min(max(math.ceil(2048 / context.data.update_size), 8), 32)
        horizon = int(min(epoch, planned_steps(context.trainer) or math.inf, _LATEST_START + wanted))
        self._length = min(wanted, horizon // 2)
        prices = context.prices
        each = context.scoring_cost + 2 * prices.sandbox + 4 * prices.vector + 1e-3 * prices.second
        possible = self._length >= 3 and heldout.possible and not probe.refusal
        # Only the first epoch can show this, so a fit that is sure to go on may pay for it later.
        room = math.inf if early else _SHARE * context.credit(max(horizon, sure_steps(context.trainer, context.needs)))
        opening = _FEWEST_HELDOUT / context.data.update_size * context.scoring_cost  # the held-out data's losses
        self._length = int(min(self._length, max(room - opening, 0) / each))
        self.unpaid = possible and self._length < 3
        last = horizon - self._length
        doubling = [0, *(self._length << k for k in range(10))] if early or math.isinf(epoch) else []
        starts = [*(start for start in doubling if start + self._length <= last), last]
        window = opening + self._length * each
        affordable = int(min(len(starts), room / window)) if possible and not self.unpaid else 0
        starts = starts[:: -math.ceil(len(starts) / affordable)][::-1] if affordable else []
        self.cost = 0.0 if early else len(starts) * window
        self._starts = [start for start in starts if start >= context.first_step and not context.trainer.current_epoch]

    @property
    def harder(self) -> str | None:
        """Which set is harder, if they differ. An older checkpoint leaves that "unknown"."""
        return (
            None if not self.differ else "unknown" if not self.rank else "training" if self.rank[0] > 0.5 else "heldout"
        )

    @property
    def difference(self) -> str:
        """Says how the held-out data differs."""
        return _DIFFERENCES[self.harder or "unknown"][0]

    @property
    def remedy(self) -> str:
        """Says how to get a gap that means memorisation alone."""
        return _DIFFERENCES[self.harder or "unknown"][1]

    @property
    def evidence(self) -> str:
        """Gives the figure behind the verdict."""
        if self.rank is None:
            return "That was found before the fit was resumed."
        chance = f"{self.rank[0]:.0%} ± {1.96 * self.rank[1]:.0%}"
        return f"A training sample had the higher loss in {chance} of pairs, where like data gives 50%."

    @property
    def message(self) -> str:
        """Begins a warning."""
        return f"The training and held-out pipelines differ: {self.difference}."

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
            self.rank = consistent_shift(window.ranks, self.context.data.update_size, len(window.ordered))
            self.differ = self.rank is not None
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
        if rank := scores_higher(losses.split([piece.total for piece in train.pieces]), heldout.samples):
            self.differ, self.rank, self._starts, self._window = True, rank, [], None

    @property
    def verdict(self) -> bool | None:
        """Whether the pipelines differ, or None if the budget has left that open."""
        return None if self.unpaid and not self.differ else self.differ

    def resume(self, verdict: bool | None, rank: tuple[float, float] | None = None) -> None:
        """Take the verdict so far from a checkpoint. A resumed epoch repeats samples, so there are no further looks."""
        self.differ, self.rank, self.unpaid, self._starts = bool(verdict), rank, verdict is None, []
