"""Keeps what an update was computed from, for the steps at which a diagnostic needs it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_vp.engine.state import FitState
from lightning_vp.probing import batches, internals
from lightning_vp.probing.pieces import Piece
from lightning_vp.probing.replay import TrainingStep
from lightning_vp.probing.snapshot import SavedBuffers


class SampleOrder:
    """Reads the data set indices of the current batch from the running sampler."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._order: tuple[int, Sequence[int] | None] | None = None

    def indices(self) -> Sequence[int] | None:
        """Return them, if the loader reveals them."""
        trainer = self._trainer
        if self._order is None or self._order[0] != trainer.current_epoch:
            self._order = trainer.current_epoch, internals.running_sample_order(trainer)
        if (order := self._order[1]) is None:
            return None
        loader: Any = trainer.train_dataloader
        stop = internals.batches_fetched(trainer) * loader.batch_sampler.batch_size
        return order[stop - loader.batch_sampler.batch_size : stop]


@dataclass
class Capture:
    """One update, from its first batch to the end of its last. The copies are taken before the step can change them.

    Attributes:
        batch_index: that of the latest micro-batch.
        origins: for each micro-batch, its samples' indices in the data set, if they are wanted and known.
        halfway: the gradient that had accumulated after half of a full update's micro-batches, if that is wanted.
        step: the update's first call of `training_step`, if that is to be replayed.
        update: the optimizer that has begun to step, and the Trainer's count of steps then.
    """

    batch_index: int = 0
    batches: list[Piece] = field(default_factory=list)
    origins: dict[int | None, Sequence[int] | None] = field(default_factory=dict)
    losses: list[Tensor] = field(default_factory=list)
    buffers: SavedBuffers | None = None
    halfway: Tensor | None = None
    step: TrainingStep | None = None
    update: tuple[Optimizer, int] | None = None

    def keep(self, state: FitState, batch: Any, rows: int, order: SampleOrder | None) -> None:
        """Keep a micro-batch that is about to be trained on."""
        written = None if state.needs.changes_training else state.stage.written  # a skip must undo every buffer
        self.buffers = self.buffers or SavedBuffers(state.trainer.lightning_module, written)
        self.batches.append(Piece.placed_by_trainer(batches.clone(batch), rows, self.batch_index))
        indices = order.indices() if order else None
        self.origins[self.batch_index] = indices if indices is not None and len(indices) == rows else None
