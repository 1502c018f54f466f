"""The fit's data as the callbacks see it: the shape of a training batch, and one source for each loader."""

import math
from collections.abc import Sized
from functools import cached_property
from typing import Any

from lightning.pytorch import Trainer

from lightning_vp.core.randomness import seed_for
from lightning_vp.core.ranks import Ranks
from lightning_vp.probing import indexed, internals
from lightning_vp.probing.batches import SampleCounter
from lightning_vp.probing.sources import CombinedSource, Source, loaders_in, source_of, undisturbed

AnySource = Source | CombinedSource


class FitData:
    """Made from the first training batch.

    Attributes:
        count: counts the samples in a training batch.
        batch_size: the samples in a full training batch on one process.
        update_size: n, the samples behind a full update.
        sliceable: whether all parts of a batch hold the same samples.
    """

    def __init__(self, trainer: Trainer, ranks: Ranks, seed: int, example: Any) -> None:
        self._trainer, self._ranks, self._seed = trainer, ranks, seed
        self._reloads = trainer.reload_dataloaders_every_n_epochs > 0  # type: ignore[attr-defined]
        self._sources: dict[tuple[str, int], AnySource] = {}
        self._defaults: dict[str, tuple[Any, AnySource]] = {}
        loaders = loaders_in(trainer.train_dataloader)
        nominal = [indexed.nominal_batch_size(loader) for loader in loaders]
        expected = nominal[0]
        if expected and isinstance(sampler := loaders[0].batch_sampler.sampler, Sized):
            expected = min(expected, len(sampler))
        self.count = SampleCounter(example, expected)
        self.sliceable = len(set(nominal)) == 1
        self.batch_size = max(ranks.gather(expected or self.count(example)))
        self.update_size = self.batch_size * ranks.size * trainer.accumulate_grad_batches

    @property
    def loss_samples(self) -> int:
        """The default size of a sample for loss statistics: with fewer than 8n, false-alarm rates stray."""
        return max(2048, 8 * self.update_size)

    @property
    def gradient_samples(self) -> int:
        """The default size of a sample for gradient probes: two training batches."""
        return 2 * self.update_size

    @property
    def draw_cost(self) -> float:
        """What drawing d normals costs, in training steps. Only a step's work grows with its samples."""
        return min(0.5, 32 / (self.batch_size * self._trainer.accumulate_grad_batches))

    @property
    def updates_per_epoch(self) -> float:
        """The updates in an epoch, or infinity if that is not known."""
        batches = self._trainer.num_training_batches
        return batches if math.isinf(batches) else math.ceil(batches / self._trainer.accumulate_grad_batches)

    @property
    def training_set_size(self) -> int | None:
        """The size of the training set, if it is one fixed set that comes round each epoch."""
        source = None if self._reloads else self.source("train")
        return source.size if source else None

    def source(self, role: str, loader: Any = None) -> AnySource | None:
        """Return the source for `loader`, or for the Trainer's own loader in that role if it has one."""
        device = self._trainer.strategy.root_device
        if loader is not None:
            if (role, id(loader)) not in self._sources:
                self._sources[role, id(loader)] = source_of(loader, role, self._seed, self._ranks, device)
            return self._sources[role, id(loader)]
        if role == "train":
            loader, limit = self._trainer.train_dataloader, self._trainer.num_training_batches
        else:
            loader, limit = self._validation_loader(), math.inf
        if loader is None:
            return None
        if role not in self._defaults or self._defaults[role][0] is not loader:  # Lightning may have reloaded it
            self._defaults[role] = loader, source_of(loader, role, self._seed, self._ranks, device, limit)
        return self._defaults[role][1]

    def _validation_loader(self) -> Any:
        if self._trainer.val_dataloaders is not None and self._reloads:
            return next(iter(loaders_in(self._trainer.val_dataloaders)), None)
        return self._first_validation_loader

    @cached_property
    def _first_validation_loader(self) -> Any:
        loaders = self._trainer.val_dataloaders
        if loaders is None:
            owners = [
                self._trainer.lightning_module,
                getattr(getattr(self._trainer, "datamodule", None), "__dict__", 0),
            ]
            with undisturbed(owners, seed_for(self._seed, "val_dataloader"), self._trainer.strategy.root_device):
                loaders = internals.validation_loaders(self._trainer)
        return next(iter(loaders_in(loaders)), None)
