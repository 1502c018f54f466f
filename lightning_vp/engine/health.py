"""Whether training itself has broken down, and at which step. It reads the losses that training computed, in bulk."""

import math
import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_vp.core.comparisons import mean_of
from lightning_vp.core.space import storage_of
from lightning_vp.reporting.findings import ALARM, CLEAR, NOTICE, Finding, interval

#: The notes are read on the host at measurements, at the end of an epoch, and after so many batches at the latest.
_LONGEST_UNREAD = 1000
#: The samples whose losses say where training started, and the batches that say where it stands.
_FIRST_SAMPLES, _RECENT = 16, 20
#: A loss has exploded once it has been this many times its start for `_RECENT` batches, or for the rest of the fit.
_EXPLODED, _FEWEST = 10, 5
#: The same factor for a loss that can be negative, which may start anywhere near 0.
_EXPLODED_SIGNED = 100
#: It has collapsed if it has given back half of a fall that was so many times the spread between batches.
_CLEAR_FALL = 4
#: A gradient scaler skips updates that are not finite. So many in a row are no search for the right scale.
_STALLED = 50


@dataclass
class _Run:
    """The latest run of bad steps, unless a good step has ended it."""

    since: int | None = None
    length: int = 0

    def note(self, step: int, bad: bool) -> None:
        self.since, self.length = (step if self.since is None else self.since, self.length + 1) if bad else (None, 0)


class Health:
    """One for each fit. Each process judges by its own losses.

    Attributes:
        diverged: whether the latest `look` found that training has broken down.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self.diverged = trainer, False
        self._steps: list[int] = []
        self._losses: list[Tensor] = []
        self._gradients: list[tuple[Sequence[int], Tensor]] = []
        self._runs = {kind: _Run() for kind in ("loss", "gradient", "size")}
        self._first: list[float] = []
        self._recent: deque[float] = deque(maxlen=_RECENT)
        self._wanted, self._signed, self._broken = 0, False, ""
        # The lowest median of `_RECENT` batches, and the level that lies halfway from there back to the start.
        self._lowest, self._halfway, self._seen = math.inf, math.inf, 0

    def start(self, rows: int, saved: dict[str, Any] | None) -> None:
        """Begin with batches of `rows`. Where a resumed fit has no `saved` state, its start is not known."""
        self._wanted = 0 if self._trainer.global_step else math.ceil(_FIRST_SAMPLES / rows)
        if saved:
            self._first, self._signed = list(saved["first"]), saved["signed"]
            self._runs = {kind: _Run(**run) for kind, run in saved["runs"].items()}
            self._recent.extend(saved["recent"])
            self._lowest, self._halfway = saved["lowest"]

    def note_loss(self, step: int, loss: Tensor) -> bool:
        """Take what the step returned for a batch. Say whether it is time to `look`."""
        self._steps.append(step)
        self._losses.append(loss)
        return len(self._steps) >= _LONGEST_UNREAD

    def note_gradients(self, steps: Sequence[int], finite: Tensor) -> None:
        """Take, for some updates, whether their gradient was finite."""
        self._gradients.append((steps, finite.view(-1)))

    def _note_size(self, step: int, loss: float) -> None:
        self._first += [loss] * (len(self._first) < self._wanted)
        self._signed, self._seen = self._signed or loss < 0, self._seen + 1
        self._recent.append(loss)
        if not self._first:
            return
        if self._seen % _RECENT == 0 and (level := statistics.median(self._recent)) < self._lowest:
            fall, spread = (
                statistics.fmean(self._first) - level,
                statistics.median(abs(x - level) for x in self._recent),
            )
            self._lowest, self._halfway = level, level + fall / 2 if fall > _CLEAR_FALL * 1.5 * spread else math.inf
        size = max(map(abs, self._first))
        exploded = _EXPLODED_SIGNED * max(size, 1) if self._signed else _EXPLODED * size or math.inf
        run, limit = self._runs["size"], min(exploded, self._halfway)
        # An easy batch does not end the run while most batches are still too high.
        if loss > limit or (run.length and statistics.median(self._recent) <= limit):
            run.note(step, loss > limit)

    def look(self, final: bool) -> None:
        """Read what has been noted. This waits for the device."""
        steps, losses, gradients = self._steps, self._losses, self._gradients
        self._steps, self._losses, self._gradients = [], [], []
        factor = self._trainer.accumulate_grad_batches  # Lightning has divided by it
        for step, loss in zip(steps, torch.stack(losses).tolist() if losses else (), strict=True):
            self._runs["loss"].note(step, not math.isfinite(loss := loss * factor))
            if math.isfinite(loss):
                self._note_size(step, loss)
        flags = torch.cat([finite for _, finite in gradients]).tolist() if gradients else ()
        for step, finite in zip((step for steps, _ in gradients for step in steps), flags, strict=True):
            self._runs["gradient"].note(step, not finite)
        if self._runs["loss"].length or self._runs["gradient"].length or final:
            weights = [storage_of(p) for p in self._trainer.lightning_module.parameters() if p.requires_grad]
            sums = [x.sum(dtype=torch.float32 if x.itemsize < 4 else None).to(weights[0].device) for x in weights]
            self._broken = "the weights are" * bool(sums and not torch.stack(sums).isfinite().all())
        scaled = getattr(self._trainer.precision_plugin, "scaler", None) is not None
        stalled = self._runs["loss"].length >= _STALLED * factor or (
            scaled and self._runs["gradient"].length >= _STALLED
        )
        self._broken = self._broken if "weights" in self._broken else "the loss or its gradient is" * stalled
        self.diverged = bool(self._broken) or self._runs["size"].length >= (
            _FEWEST if final or self.diverged else _RECENT
        )

    def finding(self, step: int) -> Finding:
        """Return the verdict as of the latest `look`."""
        start = statistics.fmean(self._first) if self._first else None
        if self._broken:
            first = min(
                (run.since for kind, run in self._runs.items() if run.since is not None and kind != "size"),
                default=step,
            )
            grown = self._runs["size"].since
            cause = "Check that batch for NaN or huge values, or lower the learning rate"
            if grown is not None and grown < first:
                first, cause = grown, "The loss grew first, so lower the learning rate or clip the gradient"
            brief = f"Training diverged at step {first:,}: {self._broken} NaN or infinite. {cause}."
            text = f"{brief} No later figure describes a working model."
            return Finding("training", "diverged", text, brief, ALARM - 1, {"step": first})
        if self.diverged:
            first, level = self._runs["size"].since or 0, statistics.median(self._recent)
            course = (
                f"fell to {self._lowest:.3g}, and is back at"
                if self._halfway < math.inf
                else f"went from {start:.3g} to"
            )
            brief = (
                f"Training diverged at step {first:,}: its loss {course} about {level:.3g}. "
                "Lower the learning rate or clip the gradient."
            )
            text = f"{brief} The loss began at {start:.3g}, and has been far too high in most batches since that step."
            return Finding("training", "diverged", text, brief, ALARM - 1, {"step": first})
        brief, advice = "Training has kept its weights finite. Too few of its losses were seen to say more", ""
        if len(self._recent) > 1:
            now = mean_of(torch.tensor(self._recent, dtype=torch.float64))
            began = f"went from {start:.3g} to" if start is not None else "is"
            brief = f"Training is stable: its loss {began} {interval(now)}"
            if start is not None and len(self._recent) == _RECENT and now.value > start - 0.02 * abs(start):
                if now.value - now.error > start + abs(start) / 2:
                    text = f"Training may be unstable: its loss {began} {interval(now)}. Try a lower learning rate."
                    return Finding("training", "unclear", text, rank=NOTICE)
                advice = " It has not clearly fallen, so check the learning rate and the labels."
        text = f"{brief} (95%, over the last {len(self._recent)} batches)." if len(self._recent) > 1 else f"{brief}."
        return Finding("training", "ok", text + advice, f"{brief}.{advice}", CLEAR + 2)

    def state_dict(self) -> dict[str, Any]:
        """Return the state as of the latest `look`, in plain containers."""
        runs = {kind: asdict(run) for kind, run in self._runs.items()}
        return {
            "first": list(self._first),
            "signed": self._signed,
            "runs": runs,
            "recent": list(self._recent),
            "lowest": (self._lowest, self._halfway),
        }
