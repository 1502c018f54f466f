"""Screens every batch for an abnormally high loss, and records the confirmed ones."""

import dataclasses
import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

from torch import Tensor

from lightning_vp.core.screening import Screen, SpikeFilter, skip_limits
from lightning_vp.engine.context import Context
from lightning_vp.engine.moment import Moment, PendingUpdate
from lightning_vp.engine.samples import Sample
from lightning_vp.probing.pieces import Piece, count_of
from lightning_vp.probing.probe import Probe
from lightning_vp.reporting.run_card import table

MAX_RECORDS = 1000
_WORST_SAMPLES = 8
_ROWS_SHOWN = 100


@dataclass(frozen=True)
class SuspectSample:
    """One sample of an abnormal batch.

    Attributes:
        index: its index in the training data set, or None where the loader does not reveal it.
        position: its place in the batch `batch_index` of the process `rank`.
    """

    index: int | None
    loss: float
    batch_index: int
    position: int
    rank: int


@dataclass(frozen=True)
class AbnormalBatch:
    """An update whose eval-mode loss was abnormally high. `batch_index` is that of its worst sample.

    `log10_p` is −∞ if the loss was not finite, or above every held-out loss. `optimizer` is the index of the
    optimizer whose update it was.
    """

    step: int
    epoch: int
    batch_index: int
    loss: float
    log10_p: float
    samples: tuple[SuspectSample, ...]
    optimizer: int = 0

    @property
    def p_value(self) -> float:
        """The chance of a loss this high in a batch of held-out data."""
        return 10**self.log10_p


class Watch:
    """Three tests of rising cost: the training loss, the eval-mode loss against the last limits, a fresh p-value.

    Attributes:
        records: the 1,000 most abnormal batches, in order of step.
        count: all that were confirmed.
    """

    def __init__(self, context: Context, probe: Probe, heldout: Sample, threshold: float) -> None:
        self.context, self._probe, self._heldout, self._threshold = context, probe, heldout, threshold
        self._filter, self._screen = SpikeFilter(), Screen()
        self.records: list[AbnormalBatch] = []
        self.count = 0

    def observe(self, moment: Moment, update: PendingUpdate) -> None:
        """Test one update."""
        if not any(update.present):
            return
        loss = update.loss()
        log_p = self._log_p(moment, update) if self._filter.suspects(loss) else 0.0
        self._screen.age += 1
        if log_p >= math.log(self._threshold):
            self._filter.absorb(loss)
            return
        scores = moment.scores(self._probe, update.batches)
        if scores.samples is None:
            return
        samples = self._worst(update, scores.pieces, scores.samples)
        log10_p, index, mean = log_p / math.log(10), samples[0].batch_index, scores.mean.item()
        self.records.append(AbnormalBatch(moment.step, moment.epoch, index, mean, log10_p, samples, self.context.index))
        if len(self.records) > MAX_RECORDS:
            self.records.remove(max(self.records, key=lambda record: record.log10_p))
        self.count += 1
        moment.scalars |= {"vp_watch/count": self.count, "vp_watch/log10_p": log10_p}

    def _log_p(self, moment: Moment, update: PendingUpdate) -> float:
        """Return ln p in the high tail, or 0 for a batch that is cleared or cannot be judged."""
        own, n = moment.loss(self._probe, update.batches, dtype=None), count_of(update.batches)
        if (
            self._screen.clears(own.item(), n)
            or (rate := moment.rate(self._probe, held := self._heldout.pieces)) is None
        ):
            return 0.0
        loss = moment.loss_beside(self._probe, update.batches, moment.scores(self._probe, held), own).item()
        # The Chernoff level at which a Gaussian tail has this p-value. It only steers the screening.
        level = math.exp(-(min(NormalDist().inv_cdf(self._threshold), -0.1) ** 2) / 2)
        self._screen.limits_for(n, lambda: skip_limits(rate, n, level, "high"))
        if not math.isfinite(loss):
            return -math.inf
        return rate.log_p_value(loss, n).item() if loss > rate.mean else 0.0

    def _worst(self, update: PendingUpdate, pieces: list[Piece], losses: Tensor) -> tuple[SuspectSample, ...]:
        origins = self.context.ranks.gather(update.origins)
        places = [
            (rank, piece.index or 0, origins[rank][piece.index], position)
            for piece in pieces
            for rank, size in enumerate(piece.sizes)
            for position in range(size)
        ]
        worst = losses.nan_to_num(math.inf).argsort(descending=True)[:_WORST_SAMPLES].tolist()
        return tuple(
            SuspectSample(None if indices is None else int(indices[position]), losses[i].item(), batch, position, rank)
            for i in worst
            for rank, batch, indices, position in [places[i]]
        )

    def markdown(self) -> str:
        """Return a table of the most abnormal batches."""

        def name(sample: SuspectSample) -> str:
            return f"{sample.index if sample.index is not None else f'position {sample.position}'} ({sample.loss:.3g})"

        shown = sorted(self.records, key=lambda record: record.log10_p)[:_ROWS_SHOWN]
        rows = [
            (r.step, r.epoch, r.batch_index, f"{r.loss:.4g}", f"{r.log10_p:.1f}", ", ".join(map(name, r.samples)))
            for r in shown
        ]
        header = ("Step", "Epoch", "Batch", "Loss", "log10 p", "Worst samples: data set index (loss)")
        return f"Abnormally high batches: {self.count}. The worst come first.\n\n{table(header, rows)}"

    def state_dict(self) -> dict[str, Any]:
        """Return the records and the screens in plain containers."""
        return {
            "records": [dataclasses.astuple(record)[:-1] for record in self.records],
            "count": self.count,
            "filter": dataclasses.asdict(self._filter),
            "screen": dataclasses.asdict(self._screen),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from `state_dict`."""
        self.records[:] = [
            AbnormalBatch(
                step, epoch, batch, loss, log10_p, tuple(SuspectSample(*x) for x in samples), self.context.index
            )
            for step, epoch, batch, loss, log10_p, samples in state["records"]
        ]
        self.count, self._filter, self._screen = (
            state["count"],
            SpikeFilter(**state["filter"]),
            Screen(**state["screen"]),
        )
