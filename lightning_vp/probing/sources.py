"""Where samples come from: the batches that training got, those that validation got, or a loader that we read."""

import dataclasses
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_vp.core.randomness import generator_for, seed_for
from lightning_vp.core.ranks import Ranks
from lightning_vp.probing import batches, contents, loaders
from lightning_vp.probing.isolation import NotIsolated
from lightning_vp.probing.pieces import Piece, count_of, lined_up
from lightning_vp.probing.reservoir import BatchReservoir, RowReservoir

#: How far into a stream samples are taken. It may be sorted, and it may be endless.
SCAN = 100_000
#: The contents of training's first rows are noted up to either limit, which bounds the time and the memory.
_NOTED_BATCHES, _NOTED_ROWS = 5_000, 1_000_000

Parts = list[list[Piece]]


@dataclass
class BatchForm:
    """What a training batch on one process is like.

    Attributes:
        count: counts a placed batch's rows.
        items: how many items of the data set make a full batch.
        rows: the rows in a full batch.
        volume: the numbers that it holds.
        always_full: whether training drops a short batch, so that the step may not take one.
        sliceable: whether the step runs on any selection of rows.
    """

    count: batches.RowCounter
    items: int
    rows: int
    volume: int
    always_full: bool
    sliceable: bool


class Source(ABC):
    """Random subsets of one set of samples, split over the processes and kept on the host.

    Attributes:
        wanted: the size of the largest subset that will be asked for.
        version: changes whenever a subset may have.
    """

    def __init__(self, form: BatchForm, ranks: Ranks, seed: int) -> None:
        self._form, self._ranks, self._seed = form, ranks, seed
        self.wanted = 0
        self.version = 0

    def reserve(self, count: int) -> None:
        """Say that a subset of this size will be asked for."""
        self.wanted = max(self.wanted, count)

    @abstractmethod
    def select(self, count: int, parts: int) -> Parts:
        """Return `count` random samples, or all that there are so far, as up to `parts` disjoint parts."""

    def _first(self, pieces: Sequence[Piece], count: int, parts: int) -> Parts:
        """Deal whole batches into parts, until they hold `count` samples."""
        totals = itertools.accumulate(piece.total for piece in pieces)
        chosen = pieces[: max(parts, sum(total < count for total in totals) + 1)]
        return [list(chosen[part::parts]) for part in range(min(parts, len(chosen)))]


class TrainingBatches(Source):
    """Copies of the batches that the Trainer handed to the step in one epoch. None of the user's data code is run.

    Attributes:
        watching: whether there is a fit to watch.
        noting: whether the contents of further batches will be noted, to compare held-out data with.
        noted_batches: how many have been.
        noted_all: whether those are a whole epoch's.
        rows: how many rows this process has had in the first epoch.
        complete: whether an epoch has been seen to its end.
    """

    def __init__(self, form: BatchForm, ranks: Ranks, seed: int) -> None:
        super().__init__(form, ranks, seed)
        self._reservoir = BatchReservoir(seed)
        self._filling: BatchReservoir | None = self._reservoir
        self._waiting: list[tuple[float, Piece]] = []
        self._trained: list[tuple[float, Piece]] = []
        self._before: Piece | None = None
        self._capacity = math.inf
        self._by_row: list[Tensor] = []
        self._by_batch: list[Tensor] = []
        self.watching = self.noting = True
        self.rows, self.noted_batches, self.noted_all, self.complete = 0, 0, False, False

    @property
    def noted(self) -> list[Tensor]:
        """The fingerprints of the rows or, where a batch cannot be cut into rows, of the batches."""
        return self._by_row if self._form.sliceable else self._by_batch

    def stop(self) -> None:
        """Keep nothing more."""
        self._filling, self.watching, self.noting = None, False, False

    @property
    def collecting(self) -> bool:
        """Whether it needs to be offered every batch."""
        return self._filling is not None

    def offer(self, batch: Any, rows: int) -> None:
        """Consider a batch that is about to be trained on."""
        assert self._filling is not None
        key = self._filling.draw(self._capacity)
        self.rows += 0 if self.complete else rows
        if self.noting:
            self.noted_batches += 1
            most = min(_NOTED_BATCHES, _NOTED_ROWS / (self._form.rows * self._ranks.size))
            self.noting = self.noted_batches < most
            if rows and self._form.sliceable:
                self._by_row.append(contents.fingerprint(batch, rows))
            if rows and (math.isinf(self._capacity) or not self._form.sliceable):  # the first update will tell
                self._by_batch.append(contents.fingerprint(batch, None))
        self._waiting = [] if key is None else [(key, Piece.placed_by_trainer(batch, rows).on_host())]

    def earlier_batch(self, like: Piece) -> Piece | None:
        """Return a batch of the same size that was trained on, but not just before the current one."""
        pieces = [piece for piece in self._reservoir.pieces if piece is not self._before]
        found = next((piece for piece in pieces if piece.rows == like.rows), None)
        return found.alone("earlier") if all(self._ranks.gather(found is not None)) and found else None

    def after_batch(self, had_loss: bool, updated: bool) -> None:
        """Admit the batches of an update once it has been made."""
        self._trained += self._waiting * had_loss
        self._before = self._waiting[0][1] if self._waiting else None
        self._waiting = []
        if updated and self._filling is not None:
            self._capacity = math.ceil(self.wanted / (self._form.rows * self._ranks.size)) + 2
            for key, piece in self._trained:
                self._filling.add(key, piece, self._capacity)
                self.version += self._filling is self._reservoir
            self._trained = []

    def end_epoch(self, again: bool) -> None:
        """Put the epoch's sample into use. With `again`, gather another in the next, whose loader may be new."""
        if self._filling is not None and self._filling.pieces:
            self.version += self._filling is not self._reservoir
            self.noted_all |= self.noting and not again
            self._reservoir, self._filling, self.complete, self.noting = self._filling, None, True, False
        if again and self.watching and self._filling is None:
            self._filling = BatchReservoir(self._seed)

    def select(self, count: int, parts: int) -> Parts:
        chosen = self._first(lined_up(self._reservoir.pieces, self._ranks, "train"), count, 1)
        pieces = chosen[0] if chosen else []
        if len(pieces) == 1 and self._form.sliceable and pieces[0].total > count:
            few = range(min(max(count // self._ranks.size, 2), *pieces[0].sizes))
            pieces = lined_up([pieces[0].taking(few)], self._ranks, "train")
        return [pieces[part::parts] for part in range(min(parts, len(pieces)))]


def _chunked(items: Sequence[int], size: int, even_out: bool) -> list[Sequence[int]]:
    """Cut `items` into batches of `size`. A remainder under half of that may be evened out with the batch before it."""
    cuts = [*range(0, len(items), size), len(items)]
    if even_out and len(cuts) > 2 and 2 * (cuts[-1] - cuts[-2]) < size:
        cuts[-2] = (cuts[-3] + cuts[-1] + 1) // 2
    return [items[start:stop] for start, stop in itertools.pairwise(cuts)]


class LoaderSamples(Source):
    """Samples of a loader other than the training loader.

    A plain `DataLoader` is indexed. Any other is read from its start, unless the Trainer validates on it: then its
    batches are copied as they pass.

    Args:
        ours: whether the user gave it to the library alone.
        limit: how many of its batches are to be used, if it is not indexed.

    Attributes:
        passes_by: whether the Trainer's validation loop is to show its batches.
        indices: those that it draws from, if it is indexed.
    """

    def __init__(
        self, loader: Any, role: str, form: BatchForm, ranks: Ranks, seed: int, device: torch.device, ours: bool
    ) -> None:
        super().__init__(form, ranks, seed_for(seed, role))
        members = loaders.loaders_in(loader)
        nested = members and members[0] is not loader and all(isinstance(member, DataLoader) for member in members)
        self.loader = loader
        self._nested, self._device, self._ours, self._purpose = nested, device, ours, (seed, role)
        self.indices = loaders.known_indices(loader)
        self.passes_by = False
        self.limit = math.inf
        self._reservoir: RowReservoir | None = None
        self._pool: Piece | list[Piece] | None = None
        self._impatient: bool | None = None
        self._error: Exception | None = None

    def reserve(self, count: int) -> None:
        if count > self.wanted:
            self._pool, self._impatient, self.version = None, None, self.version + 1
        super().reserve(count)

    def read(self, groups: Sequence[Sequence[int]] | None = None, seed: int = 0) -> Any:
        """Yield the loader's batches from its start, or one for each group of indices."""
        seed = seed_for(self._seed, seed, self._ranks.rank if groups else 0)
        if not self._nested:
            return loaders.read(self.loader, seed, self._device, ours=self._ours, groups=groups)
        nest = CombinedLoader(self.loader)
        nest.flattened = [loaders.read(member, seed, self._device, ours=self._ours) for member in nest.flattened]
        return (batch for batch, _, _ in nest)

    def offer(self, batch: Any) -> None:
        """Consider a batch of the validation loop. An error is kept for whoever asks for the sample."""
        if self.wanted and self._pool is None and self.indices is None and self._error is None:
            self._reservoir = self._reservoir or RowReservoir(self.wanted, self._seed, self._form.sliceable)
            try:
                rows = self._form.count(batch)
                self._reservoir.offer(rows, lambda: Piece.placed_by_trainer(batch, rows))
            except Exception as error:
                self._error = error

    def end_pass(self) -> None:
        """Put the sample of a validation pass into use."""
        if self._reservoir is not None:
            self._pool, self._reservoir, self.version = self._reservoir.result(), None, self.version + 1

    def stop_waiting(self) -> None:
        """Try once to read the loader, if the validation loop has not shown it yet."""
        if self._impatient is None and self.passes_by and self.indices is None and self._pool is None:
            self._impatient, self.version = True, self.version + 1

    def _scan(self) -> Piece | list[Piece]:
        reservoir, count = RowReservoir(self.wanted, self._seed, self._form.sliceable), None
        for number, batch in enumerate(self.read(), start=1):
            count = count or batches.RowCounter(batch, loaders.nominal_batch_size(loaders.loaders_in(self.loader)[0]))
            piece = Piece(batch, count(batch), count(batch), placed=False)
            reservoir.offer(piece.rows, lambda: piece)  # noqa: B023
            if reservoir.passed >= max(SCAN, self.wanted) or number >= self.limit:
                break
        return reservoir.result()

    def select(self, count: int, parts: int) -> Parts:
        if self._error is not None:
            raise self._error
        try:
            with self._ranks.together():
                if self.indices is not None:
                    return self._indexed(count, parts)
                pool = self._scan() if self._pool is None and (self._impatient or not self.passes_by) else self._pool
            self._pool = pool
        except Exception as error:
            if not (self.passes_by and any(self._ranks.gather(isinstance(error, NotIsolated)))):
                raise
            self.indices, self._impatient = None, False
        return [] if self._pool is None else self._from_pool(self._pool, count, parts)

    def _from_pool(self, pool: Piece | list[Piece], count: int, parts: int) -> Parts:
        ranks = self._ranks
        first = pool if isinstance(pool, Piece) else pool[0] if pool else None
        marks = ranks.gather((isinstance(pool, Piece), first and contents.fingerprint(first.data, None).tolist()))
        shared = all(mark == marks[0] for mark in marks)
        if isinstance(pool, Piece) and all(mixed for mixed, _ in marks):
            size = min(ranks.gather(pool.rows))
            return self._laid_out(range(size), count, self._form.rows, parts, shared, lambda g: map(pool.taking, g))
        whole = [pool] if isinstance(pool, Piece) else pool
        if shared:  # each process takes one of a round of batches with equal rows, or else a filler
            rounds = [
                group
                for rows in dict.fromkeys(piece.rows for piece in whole)
                for group in _chunked([i for i, piece in enumerate(whole) if piece.rows == rows], ranks.size, False)
            ]
            whole = [
                whole[group[ranks.rank]] if ranks.rank < len(group) else dataclasses.replace(whole[group[0]], size=0)
                for group in sorted(rounds, key=min)
            ]
        return self._first(lined_up(whole, ranks, *self._purpose), count, parts)

    @cached_property
    def _example(self) -> Any:
        """A batch of the loader's own size."""
        assert self.indices is not None
        return next(iter(self.read([self.indices[: self.loader.batch_sampler.batch_size]])), None)

    def follows_its_indices(self) -> bool:
        """Say whether an index stands for one sample, and not for a fresh random one at each call."""
        assert self.indices is not None
        again = next(iter(self.read([self.indices[: self.loader.batch_sampler.batch_size]], seed=1)))
        pairs = zip(batches.leaves(self._example).values(), batches.leaves(again).values(), strict=False)
        return any(a.shape == b.shape and bool((a == b).all()) for a, b in pairs if torch.is_tensor(a))

    def _indexed(self, count: int, parts: int) -> Parts:
        indices, form = self.indices, self._form
        assert indices is not None
        if not all(self._ranks.gather(len(indices))):
            return []
        own_size = min(self.loader.batch_sampler.batch_size, len(indices))
        counter = batches.RowCounter(self._example, own_size)
        everyone = self._ranks.gather(
            (indices, batches.volume(self._example) / own_size > 2 * form.volume / form.items)
        )
        shared, larger = all(theirs == indices for theirs, _ in everyone), any(large for _, large in everyone)
        positions = torch.randperm(len(indices), generator=generator_for(*self._purpose, "subset"))
        count = math.ceil(count * own_size / max(counter.rows, 1))
        order = [indices[i] for i in positions[: min(count, *(len(theirs) for theirs, _ in everyone))].tolist()]

        def load(groups: Sequence[Sequence[int]]) -> list[Piece]:
            pairs = zip(self.read(groups), groups, strict=True)
            return [Piece(batch, counter(batch, len(group), form.sliceable), 0, placed=False) for batch, group in pairs]

        # Batches of the training size score like training's. Larger samples, or ones that differ in shape, may not fit.
        if form.items != own_size and not (larger and own_size < form.items):
            try:
                with self._ranks.together():
                    return self._laid_out(order, count, form.items, parts, shared, load)
            except Exception:
                pass
        return self._laid_out(order, count, own_size, parts, shared, load)

    def _laid_out(
        self, order: Sequence[int], count: int, size: int, parts: int, shared: bool, load: Callable[[Any], Any]
    ) -> Parts:
        """Cut samples into parts and batches, and load this process's share of each. All processes get equal rows."""
        rank, sharers = (self._ranks.rank, self._ranks.size) if shared else (0, 1)
        order, size = order[: math.ceil(count * sharers / self._ranks.size)], size * sharers
        if getattr(self.loader, "drop_last", False) and len(order) >= size * parts:
            full = _chunked(order[: len(order) // size * size], size, False)
            spans = [full[part::parts] for part in range(parts)]
        else:
            parts = parts if len(order) >= 2 * parts else 1
            halves = [order[len(order) * part // parts : len(order) * (part + 1) // parts] for part in range(parts)]
            spans = [_chunked(half, size, not self._form.always_full) for half in halves]
        shares = [(batch[rank::sharers], math.ceil(len(batch) / sharers), batch[0]) for span in spans for batch in span]
        groups = [[*own, *[filler] * (rows - len(own))] for own, rows, filler in shares]
        loaded = (
            dataclasses.replace(piece, size=piece.rows * len(own) // rows)
            for piece, (own, rows, _) in zip(load(groups), shares, strict=True)
        )
        role = self._purpose[1]
        dealt = [lined_up(list(itertools.islice(loaded, len(s))), self._ranks, role, n) for n, s in enumerate(spans)]
        return [pieces for pieces in dealt if count_of(pieces)]
