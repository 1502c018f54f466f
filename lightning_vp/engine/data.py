"""The fit's data as the callbacks see it: the form of a training batch, and one source for each set of samples."""

import math
import sys
from collections.abc import Callable, Sequence, Sized
from functools import cached_property
from typing import Any

from lightning_vp.core.randomness import borrowed_global_streams, seed_for
from lightning_vp.core.ranks import Ranks
from lightning_vp.engine.leaks import Leaks
from lightning_vp.engine.settings import Settings
from lightning_vp.probing import batches, internals, loaders, observers
from lightning_vp.probing.loader_samples import LoaderSamples
from lightning_vp.probing.reach import Reach
from lightning_vp.probing.replay import row_state
from lightning_vp.probing.snapshot import Snapshot
from lightning_vp.probing.sources import BatchForm, Source, TrainingBatches
from lightning_vp.probing.stage import Stage
from lightning_vp.reporting.run_card import RunCard


def _same_data(a: Any, b: Any) -> bool:
    """Say whether two loaders are one, or read one stream."""
    return a is b or (loaders.is_stream(a) and getattr(a, "dataset", a) is getattr(b, "dataset", b))


class FitData:
    """Made from the first training batch.

    Attributes:
        update_size: n, the samples behind a full update.
        train: the batches that have been trained on.
        resumed: whether the model had been trained before this fit.
    """

    def __init__(
        self, stage: Stage, ranks: Ranks, card: RunCard, diagnostics: Sequence[Settings], example: Any
    ) -> None:
        trainer, seed = stage.trainer, diagnostics[0].seed
        self._trainer, self._ranks, self._seed = trainer, ranks, seed
        self._reloads = trainer.reload_dataloaders_every_n_epochs > 0  # type: ignore[attr-defined]
        self._sources: dict[tuple[str, int], LoaderSamples] = {}
        self._validated: dict[int, LoaderSamples] = {}
        members = loaders.loaders_in(trainer.train_dataloader)
        nominal = [loaders.nominal_batch_size(loader) for loader in members]
        items, self._items = nominal[0], sys.maxsize
        if items and isinstance(sampler := members[0].batch_sampler.sampler, Sized):
            items, self._items = min(items, len(sampler)), len(sampler)
        count = batches.RowCounter(example, items)
        sizes = ranks.gather((max(count.rows, 1), batches.volume(example), batches.size_in_bytes(example)))
        rows, volume, size = map(max, zip(*sizes, strict=True))
        items, always_full = max(ranks.gather(items or rows)), getattr(members[0], "drop_last", False)
        paths = set(batches.leaves(example, count.rows))
        self.form = BatchForm(count, items, rows, volume, size, paths, always_full, sliceable=len(set(nominal)) == 1)
        self.update_size = rows * ranks.size * trainer.accumulate_grad_batches
        self.train = TrainingBatches(self.form, ranks, seed_for(seed, "train"))
        # Each set of samples gets an equal part of the memory on each process, and each optimizer has its own subsets.
        probing = [x for x in diagnostics if x.needs.probe] or diagnostics
        sets = len({id(x.heldout) for x in probing}) + len({id(x.train_data) for x in probing})
        self.train.room = 1e6 * diagnostics[0].sample_memory / ranks.size / sets
        self._room = self.train.room / len(trainer.optimizers)
        self.leaks = Leaks(self.train, ranks, card, trainer.train_dataloader, lambda: self.trained_indices)
        self._again, self._checked_in = True, trainer.current_epoch
        stage.row_state = set(row_state(Reach([trainer.lightning_module], ["training_step"]).tensors, count.rows))
        self.resumed = trainer.global_step > 0
        self._began_mid_epoch, self._rows_per_epoch = trainer.fit_loop.batch_idx > 0, 0

    @property
    def loss_samples(self) -> int:
        """The default size of a sample for loss statistics: with fewer than 8n, false-alarm rates stray."""
        return max(2048, 8 * self.update_size)

    @property
    def gradient_samples(self) -> int:
        """The default size of a sample for gradient probes: two training batches."""
        return 2 * self.update_size

    @property
    def updates_per_epoch(self) -> float:
        """The updates in an epoch, or infinity if that is not known."""
        batches = self._trainer.num_training_batches
        return batches if math.isinf(batches) else math.ceil(batches / self._trainer.accumulate_grad_batches)

    @cached_property
    def trained_indices(self) -> Sequence[int] | None:
        """The indices of the training set, if the loader's settings say what they are."""
        batches_in_all = self._trainer.num_training_batches * self._ranks.size
        return loaders.trained_indices(self._trainer.train_dataloader, batches_in_all)

    @cached_property
    def _declared_size(self) -> int | None:
        members = loaders.loaders_in(self._trainer.train_dataloader)
        batches_in_all = self._trainer.num_training_batches * self._ranks.size
        found = [loaders.trained_indices(member, batches_in_all) for member in members]
        sizes = {None if x is None else len(x if isinstance(x, range) else set(x)) for x in found}
        size = sizes.pop() if len(sizes) == 1 else None
        sharded = self._ranks.size == 1 or internals.is_dealt_out(members[0])
        return size if sharded or size is None else sum(self._ranks.gather(size))

    @property
    def shuffled(self) -> bool:
        """Whether the training loader is known to draw a batch's samples independently."""
        return all(map(loaders.shuffles, loaders.loaders_in(self._trainer.train_dataloader)))

    @property
    def own_sampler(self) -> bool:
        """Whether the user's code chooses the samples of a batch, and so may put similar ones together."""
        members = loaders.loaders_in(self._trainer.train_dataloader)
        return not all(loaders.is_stream(x) or loaders.shuffles(x) or loaders.known_indices(x) for x in members)

    @property
    def repeats(self) -> bool:
        """Whether one fixed training set is known to come round each epoch."""
        members = loaders.loaders_in(self._trainer.train_dataloader)
        return not self._reloads and not any(map(loaders.is_stream, members))

    @property
    def training_set_size(self) -> int | None:
        """The size of that set. Under a sampler of the user's own it is known once an epoch has shown it."""
        if not self.repeats or self._declared_size or not self._rows_per_epoch:
            return self._declared_size if self.repeats else None
        dataset = loaders.loaders_in(self._trainer.train_dataloader)[0].dataset
        rows = sum(self._ranks.gather(self._rows_per_epoch))
        return min(rows, len(dataset)) if isinstance(dataset, Sized) else None

    def rows_of(self, batch: Any, batch_index: int) -> int:
        """Count a training batch's rows. Where its shapes do not show them, its place in the epoch does."""
        items = min(self.form.items, max(self._items - batch_index * self.form.items, 1))
        return self.form.count(batch, items, self.form.sliceable or self._items == sys.maxsize)

    def end_epoch(self, next_use: float) -> None:
        """Note that the Trainer has left an epoch, at its last batch or before.

        Data may change between epochs, so it is sampled again if it is to be used within the next two.

        Args:
            next_use: in how many updates that will be.
        """
        trainer = self._trainer
        at_its_end = trainer.is_last_batch or trainer.fit_loop.batch_idx + 1 >= trainer.num_training_batches
        if not at_its_end and (trainer.global_step == trainer.max_steps or trainer.should_stop):
            return
        if not (self.train.complete or self._began_mid_epoch):
            self._rows_per_epoch = self.train.rows
        self._again = next_use <= 2 * self.updates_per_epoch
        self.train.end_epoch(self._again or self._began_mid_epoch, whole=not self._began_mid_epoch)
        self._began_mid_epoch = False

    def source(self, role: str, loader: Any = None) -> Source | None:
        """Return the source for `loader`, or for the Trainer's own data in that role if it has any."""
        trains = loader is not None and _same_data(loader, self._trainer.train_dataloader)
        if role == "train" and (loader is None or (trains and self.train.watching)):
            return self.train
        candidates = self._validation_loaders(call_hook=loader is None or loaders.is_stream(loader))
        place = next((i for i, theirs in enumerate(candidates) if loader is None or _same_data(loader, theirs)), None)
        if place is not None:
            return self._validation_source(place, candidates[place])
        if loader is None:
            return None
        if (role, id(loader)) not in self._sources:
            self._sources[role, id(loader)] = self._samples_of(loader, role, ours=not (trains and self.train.watching))
        return self._sources[role, id(loader)]

    def _samples_of(self, loader: Any, role: str, ours: bool) -> LoaderSamples:
        source = LoaderSamples(loader, role, self.form, self._ranks, self._seed, ours)
        source.room = self._room
        source.reserve(self.loss_samples, fixed=False)  # so that a stream is read once, whichever callback asks first
        return source

    def _validation_source(self, place: int, loader: Any) -> LoaderSamples:
        earlier = self._validated.get(place)
        if earlier is None or (self._reloads and earlier.loader is not loader):
            source = self._validated[place] = self._samples_of(loader, "heldout", ours=False)
            source.passes_by = self._trainer.enable_validation
            if earlier:
                source.reserve(earlier.wanted, fixed=False)
                source.reserve(earlier.fixed, fixed=True)
            if source.passes_by and isinstance(limit := self._trainer.limit_val_batches, int):
                source.limit = limit
        return self._validated[place]

    def offer_validation(self, batch: Any, place: int, before_reading: Callable[[], None]) -> None:
        """Show a batch of the validation loop to the source that waits for it, if any does."""
        if place in self._validated:
            loader = self._validation_loaders(False)[place] if self._reloads else None
            self._validation_source(place, loader).offer(batch, self._again, before_reading)

    def end_validation(self) -> None:
        """Note that the validation loop has run."""
        for source in self._validated.values():
            source.end_pass()

    def refresh(self, epoch: int) -> None:
        """Once an epoch, give up the samples of any indexed loader whose data has changed."""
        if epoch != self._checked_in:
            self._checked_in = epoch
            for source in (*self._validated.values(), *self._sources.values()):
                source.refresh()

    def _validation_loaders(self, call_hook: bool) -> list[Any]:
        if (known := self._trainer.val_dataloaders) is not None:
            return loaders.loaders_in(known)
        return self._loaders_from_the_hook if call_hook else []

    @cached_property
    def _loaders_from_the_hook(self) -> list[Any]:
        """The validation loaders where Lightning has not asked for them."""
        trainer = self._trainer
        snapshot = Snapshot(
            [trainer, trainer.lightning_module],
            ["datamodule", "val_dataloader"],
            set(map(id, trainer.lightning_module.parameters())),
        )
        with observers.unobserved(), borrowed_global_streams(seed_for(self._seed, "val_dataloader")):
            try:
                found = internals.validation_loaders(trainer)
            finally:
                snapshot.restore()
        return [] if found is None else loaders.loaders_in(found)
