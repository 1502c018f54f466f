"""Keeps what an update was computed from, for the steps at which a callback needs it."""

from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_vp.probing import batches, internals
from lightning_vp.probing.pieces import Piece
from lightning_vp.probing.replay import TrainingStep
from lightning_vp.probing.snapshot import SavedBuffers


class Capture:
    """Copies of the current update's micro-batches and of the buffers, taken before the step can change them.

    Attributes:
        origins: for each micro-batch, its samples' indices in the data set, if they are wanted and known.
        step: the update's first call of `training_step`, if that is to be replayed.
    """

    def __init__(self, trainer: Trainer, wants_indices: bool) -> None:
        self._trainer, self._wants_indices = trainer, wants_indices
        self._order: tuple[int, Sequence[int] | None] | None = None
        self.clear()

    def clear(self) -> None:
        """Forget the last update."""
        self.batches: list[Piece] = []
        self.origins: dict[int | None, Sequence[int] | None] = {}
        self.losses: list[Tensor] = []
        self.buffers: SavedBuffers | None = None
        self.step: TrainingStep | None = None

    def keep(self, batch: Any, rows: int, batch_index: int) -> None:
        """Keep a micro-batch that is about to be trained on."""
        if not self.batches:
            self.buffers = SavedBuffers(self._trainer.lightning_module)
        self.batches.append(Piece.placed_by_trainer(batches.clone(batch), rows, batch_index))
        indices = self._indices() if self._wants_indices else None
        self.origins[batch_index] = indices if indices is not None and len(indices) == rows else None

    def _indices(self) -> Sequence[int] | None:
        trainer = self._trainer
        if self._order is None or self._order[0] != trainer.current_epoch:
            self._order = trainer.current_epoch, internals.running_sample_order(trainer)
        if (order := self._order[1]) is None:
            return None
        loader: Any = trainer.train_dataloader
        stop = internals.batches_fetched(trainer) * loader.batch_sampler.batch_size
        return order[stop - loader.batch_sampler.batch_size : stop]
