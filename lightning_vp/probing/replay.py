"""Checks that a probe stands for training: on the update's own batch it must give the loss that training got."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_vp.core.randomness import GlobalStreams
from lightning_vp.probing import contents, internals
from lightning_vp.probing.passes import Passes, loss_in
from lightning_vp.probing.pieces import Piece
from lightning_vp.probing.probe import Probe
from lightning_vp.probing.sandbox import Earlier
from lightning_vp.probing.snapshot import SavedBuffers, has_values
from lightning_vp.probing.stage import Stage
from lightning_vp.probing.withheld import Withheld

_FULL_PRECISION, _HALF_PRECISION = 1e-3, 0.03
#: How much of a batch's loss may depend on which batch came before it. A queue of negatives stays below this.
_CARRIED = 0.15
_OTHER_SEEDS = 8
#: Beyond this many bytes, frozen weights are taken as they are after the step, to keep training's own memory down.
_FROZEN_SAVED = 64 << 20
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
        module, self._device = stage.trainer.lightning_module, stage.trainer.strategy.root_device
        weights = list(module.parameters())
        if sum(p.numel() * p.itemsize for p in weights if not p.requires_grad) <= _FROZEN_SAVED:
            weights = [p for p in weights if p.requires_grad]
        self.state = stage.snapshot(module, None, weights)
        self._versions = [
            (tensor, internals.version_of(tensor)) for tensor in self.state.reach.tensors if has_values(tensor)
        ]
        self.only_read: list[Tensor] = []
        self.streams = self.streams_after = GlobalStreams(self._device)
        self.loss: Tensor | None = None
        self.unrestorable: str | None = None

    def ended(self, output: Any) -> None:
        """Note what the step returned."""
        loss = loss_in(output)
        self.loss = loss.detach().clone() if isinstance(loss, Tensor) else None
        self.streams_after, self.unrestorable = GlobalStreams(self._device), self.state.unrestorable()
        self.only_read = [tensor for tensor, version in self._versions if not internals.version_of(tensor) > version]


def row_state(tensors: Iterable[Tensor], rows: int) -> dict[int, Tensor]:
    """Return the tensors that have one entry for each of a batch's rows, by a hash of their values."""
    found = [x for x in tensors if type(x) is Tensor and has_values(x) and x.shape[:1] == (rows,) and rows > 1]
    return {int(contents.fingerprint(tensor, None).sum()): tensor for tensor in found}


class Replay:
    """Runs one step again in a sandbox, in training's own precision, and gives the probe its verdict."""

    def __init__(self, probe: Probe, step: TrainingStep, piece: Piece) -> None:
        self._probe, self._step, self._piece, self._ranks = probe, step, piece, probe.ranks
        self._trainer = probe.subject.stage.trainer
        backends: Any = torch.backends
        # In TF32 a compiled product, or a recurrent layer without cuDNN, rounds unlike training's.
        recurrent = any(isinstance(module, nn.RNNBase) for module in probe.subject.module.modules())
        tf32 = probe.space.device.type == "cuda" and (recurrent or backends.cuda.matmul.fp32_precision == "tf32")
        full = self._trainer.precision in ("32-true", "64-true") and step.loss is not None and step.loss.itemsize > 2
        self._tolerance = _FULL_PRECISION if full and not tf32 else _HALF_PRECISION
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
        probe.doubt = None
        with probe.open(0, train=True, earlier=buffers, dtype=None, trial=True) as passes:
            if self._all(self._agrees(first := self._loss(passes), wanted)):
                self._check_carried(passes, first, other)
                return buffers
            if not self._all(self._agrees(self._loss(passes), first, 0.1)):
                probe.subject.stage.intact = False
                raise Withheld(
                    "`training_step` gave two different losses for one batch, state and seed, so it draws on something "
                    "that probes cannot reach. It is not probed again. If that is a generator or a counter, two trial "
                    f"passes have advanced it. {_LOST}. To get them, pass a `loss_fn` that uses torch's generators."
                )
            if not self._all(self._streams_agree) and self._all(self._within_chance(passes, wanted)):
                return buffers
        if not probe.space.sharded and self._replays_from_its_own_state(wanted, other):
            return step.state
        probe.doubt = Withheld(
            "Run again on an update's own batch, `training_step` did not give the loss that training got, as when a "
            f"hook edits the batch or the weights. {_LOST} wherever that is so. To get them, make such edits in the "
            "step or in `on_after_batch_transfer`, or pass a `loss_fn` that includes them."
        )
        return buffers

    def _all(self, verdict: bool) -> bool:
        return all(self._ranks.gather(verdict))

    def _agrees(self, a: float, b: float, strictness: float = 1.0) -> bool:
        return abs(a - b) <= strictness * self._tolerance * abs(b) + 1e-7

    def _run(self, passes: Passes, batch: Any, piece: Piece) -> float:
        with self._trainer.precision_plugin.train_step_context():
            return passes.run(batch, piece).item()

    def _loss(self, passes: Passes, after: Piece | None = None, rolled: Iterable[Tensor] = ()) -> float:
        """Return the batch's loss on training's random streams, optionally with another batch run just before it."""
        batch = passes.placed(self._piece)
        with torch.inference_mode():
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
        losses = torch.tensor([self._run(passes, passes.placed(piece), piece) for piece in pieces])
        return bool((losses.mean() - wanted).abs() <= 6 * losses.std() + self._tolerance * abs(wanted))

    def _replays_from_its_own_state(self, wanted: float, other: Piece | None) -> bool:
        """Try again with all state as it was before the step, such as a counter or a teacher's weights."""
        with self._probe.open(0, train=True, earlier=self._step.state, dtype=None, trial=True) as passes:
            if not self._all(self._agrees(loss := self._loss(passes), wanted)):
                return False
            self._check_carried(passes, loss, other)
            return True

    def _check_carried(self, passes: Passes, loss: float, other: Piece | None) -> None:
        """Doubt a step that reads state which belongs to this batch, left by the step before it or by a hook."""
        stage, written = self._probe.subject.stage, any(self._ranks.gather(passes.sandbox.was_written()))
        by_row = row_state(self._step.only_read, self._piece.rows)
        fresh = [tensor for mark, tensor in by_row.items() if mark not in stage.row_state]
        stage.row_state = {*by_row, *row_state(passes.sandbox.tensors, self._piece.rows)}
        if any(self._ranks.gather(bool(fresh))) and not self._all(
            self._agrees(self._loss(passes, rolled=fresh), loss, 0.1)
        ):
            self._probe.doubt = _CARRIES
        if self._probe.doubt or not written:
            return
        after_other = self._loss(passes, after=other or self._piece)
        self._probe.remembers |= not self._all(self._agrees(after_other, loss, 1e-3))
        if other is None or self._all(not abs(after_other - loss) > _CARRIED * abs(loss)):
            return
        if not self._all(self._agrees(self._loss(passes, after=self._piece), after_other)):  # or it is only a count
            self._probe.doubt = _CARRIES
