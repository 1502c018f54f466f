"""Checks that a probe stands for training: on the update's own batch it must give the loss that training got."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from lightning_vp.core.randomness import GlobalStreams
from lightning_vp.probing import contents, internals
from lightning_vp.probing.environment import temporarily
from lightning_vp.probing.passes import Passes, loss_in
from lightning_vp.probing.pieces import Piece
from lightning_vp.probing.probe import Probe
from lightning_vp.probing.sandbox import Earlier
from lightning_vp.probing.snapshot import SavedBuffers, has_values
from lightning_vp.probing.stage import Stage
from lightning_vp.probing.withheld import Withheld
from lightning_vp.probing.work import Work

_TOLERANCE = 1e-3
#: How much of a batch's loss may depend on which batch came before it. A queue of negatives stays below this.
_CARRIED = 0.15
_OTHER_SEEDS = 8
_ROUNDINGS = 4

_LOST = "The figures that need a probe are left out"
_CARRIES = Withheld(
    "`training_step` carries state from one batch to the next, or reads values that a hook has left for its batch, so "
    f"another batch has no loss of its own. {_LOST} wherever that state matters. To get them, pass a `loss_fn` that "
    "starts from a fresh state and works out such values itself."
)


class TrainingStep:
    """One call of `training_step` in training: the state that it started from, and what came of it.

    Attributes:
        loss: what it returned, or None if it gave no loss.
        only_read: the tensors within its reach that it is not known to have written.
        unrestorable: describes something that it changed and that a probe could not put back.
    """

    def __init__(self, stage: Stage) -> None:
        module = stage.trainer.lightning_module
        self.state = stage.snapshot(module, None, [p for p in module.parameters() if p.requires_grad])
        self._versions = [
            (tensor, internals.version_of(tensor)) for tensor in self.state.reach.tensors if has_values(tensor)
        ]
        self.only_read: list[Tensor] = []
        self.streams = self.streams_after = GlobalStreams()
        self.loss: Tensor | None = None
        self.unrestorable: str | None = None

    def ended(self, output: Any) -> None:
        """Note what the step returned."""
        loss = loss_in(output)
        self.loss = loss.detach().clone() if isinstance(loss, Tensor) else None
        self.streams_after, self.unrestorable = GlobalStreams(), self.state.unrestorable()
        self.only_read = [tensor for tensor, version in self._versions if not internals.version_of(tensor) > version]


def row_state(tensors: Iterable[Tensor], rows: int) -> dict[int, Tensor]:
    """Return the tensors that have one entry for each of a batch's rows, by a hash of their values."""
    found = [x for x in tensors if type(x) is Tensor and has_values(x) and x.shape[:1] == (rows,) and rows > 1]
    marks = [contents.fingerprint(tensor, None).sum() for tensor in found]
    return dict(zip(contents.joined([mark[None] for mark in marks])[0].tolist() if found else (), found, strict=True))


class Replay:
    """Runs one step again in a sandbox, in training's own precision, and gives the probe its verdict."""

    def __init__(self, probe: Probe, step: TrainingStep, piece: Piece) -> None:
        self._probe, self._step, self._piece, self._ranks = probe, step, piece, probe.ranks
        self._streams_agree = True

    def judge(self, buffers: SavedBuffers | None, other: Piece | None) -> Earlier:
        """Set the probe's `doubt`, and return the state from which it gives training's loss.

        Raises `Withheld` if the step must never be probed.

        Args:
            other: an earlier training batch, which shows whether one step leaves state that the next depends on.
        """
        probe, step = self._probe, self._step
        if changed := next(filter(None, self._ranks.gather(step.unrestorable)), None):
            raise Withheld(
                f"`training_step` changes {changed}. A probe could not undo that, so the step is not probed. {_LOST}. "
                "To get them, pass a `loss_fn` that only computes the loss."
            )
        wanted = math.nan if step.loss is None else step.loss.item()
        if not self._all(math.isfinite(wanted)):
            return buffers
        probe.doubt, stage, work = None, probe.subject.stage, Work()
        with probe.open(0, train=True, earlier=buffers, dtype=None, trial=True) as passes:
            if self._all(self._agrees(first := self._loss(passes), wanted)):
                self._check_carried(passes, first, other)
                return buffers
            with work.counting():
                again = self._loss(passes)
            if not self._all(self._agrees(again, first, max(0.1, work.spacing / _TOLERANCE))):
                stage.intact = False
                raise Withheld(
                    "`training_step` gave two different losses for one batch, state and seed, so it draws on something "
                    "that probes cannot reach. It is not probed again. If that is a generator or a counter, two trial "
                    f"passes have advanced it. {_LOST}. To get them, pass a `loss_fn` that uses torch's generators."
                )
            if not self._all(self._streams_agree) and self._all(self._within_chance(passes, wanted)):
                return buffers
        # All state as it was before the step may be needed, such as a counter or a teacher's weights. Only if that
        # does not explain the difference may rounding, as where training ran compiled kernels.
        own_state: list[Earlier] = [] if probe.space.sharded else [step.state]
        rounded = [buffers, *own_state] if any(self._ranks.gather(work.spacing > 0)) else []
        for earlier, rounds in [*((x, False) for x in own_state), *((x, True) for x in rounded)]:
            with probe.open(0, train=True, earlier=earlier, dtype=None, trial=True) as passes:
                loss = self._loss(passes)
                if self._all(self._within_rounding(passes, loss, wanted) if rounds else self._agrees(loss, wanted)):
                    self._check_carried(passes, loss, other)
                    return earlier
        if not self._all(stage.written.isdisjoint(map(id, step.state.uncopied))):
            probe.doubt = Withheld(
                "One measurement is left out: the step was first seen there to change large frozen tensors, whose "
                "earlier values had not been kept. From now on they are.",
                passing=True,
            )
            return buffers
        probe.doubt = Withheld(
            "Run again on an update's own batch, `training_step` did not give the loss that training got, as when a "
            f"hook edits the batch or the weights. {_LOST} wherever that is so. To get them, make such edits in the "
            "step or in `on_after_batch_transfer`, or pass a `loss_fn` that includes them."
        )
        return buffers

    def _all(self, verdict: bool) -> bool:
        return all(self._ranks.gather(verdict))

    def _agrees(self, a: float, b: float, strictness: float = 1.0) -> bool:
        return abs(a - b) <= strictness * _TOLERANCE * abs(b) + 1e-7

    def _run(self, passes: Passes, batch: Any, piece: Piece) -> float:
        return passes.run(batch, piece).item()

    def _loss(self, passes: Passes, after: Piece | None = None, rolled: Iterable[Tensor] = ()) -> float:
        """Return the batch's loss on training's random streams, optionally with another batch run just before it."""
        batch = passes.begin(self._piece)
        with torch.inference_mode(), passes.sandbox.watching():
            for tensor in rolled:
                tensor.copy_(tensor.roll(1, 0))
        if after is not None:
            self._run(passes, passes.transferred(after), after)
        self._step.streams.restore()
        self._step.state.generators.restore()
        loss = self._run(passes, batch, self._piece)
        self._streams_agree &= after is not None or self._step.streams_after.torch_agrees()
        return loss

    def _within_chance(self, passes: Passes, wanted: float) -> bool:
        """Say whether another seed explains the difference. Compiled dropout draws in a way that cannot be replayed."""
        pieces = [dataclasses.replace(self._piece, key=("replay", seed)) for seed in range(_OTHER_SEEDS)]
        losses = torch.tensor([self._run(passes, passes.begin(piece), piece) for piece in pieces])
        return bool((losses.mean() - wanted).abs() <= 6 * losses.std() + _TOLERANCE * abs(wanted))

    def _within_rounding(self, passes: Passes, loss: float, wanted: float) -> bool:
        """Say whether other roundings of the step's coarse results explain the difference."""
        squares = 0.0
        for seed in range(_ROUNDINGS):
            with temporarily(passes, "dither", seed):
                squares += (self._loss(passes) - loss) ** 2
        return abs(loss - wanted) <= 3 * math.sqrt(squares / _ROUNDINGS) + _TOLERANCE * abs(wanted)

    def _check_carried(self, passes: Passes, loss: float, other: Piece | None) -> None:
        """Doubt a step that reads state which belongs to this batch, left by the step before it or by a hook."""
        stage, written = self._probe.subject.stage, any(self._ranks.gather(passes.sandbox.was_written()))
        by_row = row_state(self._step.only_read, self._piece.rows)
        fresh = [tensor for mark, tensor in by_row.items() if mark not in stage.row_state]
        stage.row_state = {*by_row, *row_state(passes.sandbox.tensors, self._piece.rows)}
        if any(self._ranks.gather(bool(fresh))):
            rolled, unsteady = self._loss(passes, rolled=fresh), 4 * abs(self._loss(passes) - loss)
            if not self._all(self._agrees(rolled, loss, 0.1) or abs(rolled - loss) <= unsteady):
                self._probe.doubt = _CARRIES
        if self._probe.doubt or not written:
            return
        after_other = self._loss(passes, after=other or self._piece)
        self._probe.remembers |= not self._all(self._agrees(after_other, loss, 1e-3))
        if other is None or self._all(not abs(after_other - loss) > _CARRIED * abs(loss)):
            return
        if not self._all(self._agrees(self._loss(passes, after=self._piece), after_other)):  # or it is only a count
            self._probe.doubt = _CARRIES
