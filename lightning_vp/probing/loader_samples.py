"""Samples of any loader but the training loader: indexed, read from its start, or copied as validation passes."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader

from lightning_vp.core.randomness import generator_for, seed_for
from lightning_vp.core.ranks import Ranks
from lightning_vp.probing import batches, contents, internals, loaders
from lightning_vp.probing.isolation import NotIsolated
from lightning_vp.probing.pieces import Piece, count_of, lined_up
from lightning_vp.probing.reservoir import RowReservoir
from lightning_vp.probing.sources import BatchForm, Parts, Source

#: How far into a stream samples are taken. It may be sorted, and it may be endless.
SCAN = 100_000
#: A stream's reservoir holds its rows several times over while it merges them, beside the sample in use.
_STREAM_SHARE = 1 / 8


class Larger(Exception):
    """The samples take more memory than they were allowed. The source now knows their size, so ask for fewer."""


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

    Attributes:
        passes_by: whether the Trainer's validation loop is to show its batches.
        indices: those that it draws from, if it is indexed.
        size: how many samples those stand for, over all processes.
        most_bytes: how much this process may load for the next subset.
        limit: how many of its batches are to be used, if it is not indexed.
    """

    def __init__(self, loader: Any, role: str, form: BatchForm, ranks: Ranks, seed: int, ours: bool) -> None:
        super().__init__(form, ranks, seed_for(seed, role))
        members = loaders.loaders_in(loader)
        nested = members and members[0] is not loader and all(isinstance(member, DataLoader) for member in members)
        self.loader = loader
        self._nested, self._ours, self._purpose = nested, ours, (seed, role)
        self.indices = loaders.known_indices(loader)
        self.size, self.passes_by = 0, False
        self.limit = self.most_bytes = math.inf
        self._reservoir: RowReservoir | None = None
        self._pool: Piece | list[Piece] | None = None
        self._impatient: bool | None = None
        self._error: Exception | None = None
        # The bytes and the numbers in a sample: as this process has seen them, and as all have agreed on them.
        self._seen: tuple[float, float] | None = None
        self._row: tuple[float, float] | None = None
        self._rows_an_item, self._capped = 1.0, False

    def reserve(self, count: int, fixed: bool) -> None:
        if count > self.wanted or (fixed and count > self.fixed and self._capped):
            self._pool, self._impatient, self.version = None, None, self.version + 1
        super().reserve(count, fixed)

    @property
    def row_bytes(self) -> float:
        return self._row[0] if self._row else super().row_bytes

    @property
    def weight(self) -> float:
        weight = self._row[1] * self._form.rows / max(self._form.volume, 1) if self._row else 1.0
        return weight if weight > 2 else 1.0

    @property
    def known_size(self) -> float:
        """How many samples there are to draw from on this process, or infinity."""
        if self.indices is not None or self._pool is None:
            return math.inf if self.indices is None else len(self.indices) * self._rows_an_item
        return self._pool.rows if isinstance(self._pool, Piece) else sum(piece.rows for piece in self._pool)

    def fitting(self, parts: int) -> float:
        share = (2 / 3 if parts == 1 else 1 / 3) if self.indices is not None else _STREAM_SHARE
        return share * self.room / self.row_bytes * self._ranks.size

    def _note_rows(self, batch: Any, rows: int) -> tuple[float, float]:
        return max(batches.size_in_bytes(batch) / max(rows, 1), 1), batches.volume(batch) / max(rows, 1)

    def look(self) -> None:
        if self._row is None and self._seen is None and self.indices:
            with suppress(Exception):  # `select` will meet the error again
                own_size = min(self.loader.batch_sampler.batch_size, len(self.indices))
                rows = batches.RowCounter(self._example, own_size).rows
                self._seen, self._rows_an_item = self._note_rows(self._example, rows), rows / own_size
        if self._row is None:
            self._row = max(filter(None, self._ranks.gather(self._seen)), default=None)

    def _within(self, pieces: Iterable[Piece]) -> list[Piece]:
        """Load batches until they pass `most_bytes`. The first batch need not have been typical."""
        loaded, size = [], 0
        try:
            with self._ranks.together():
                for piece in pieces:
                    loaded.append(piece)
                    if (size := size + batches.size_in_bytes(piece.data)) > self.most_bytes:
                        self._seen = self._note_rows([x.data for x in loaded], sum(x.rows for x in loaded))
                        raise Larger
        except Exception as error:
            if not any(self._ranks.gather(isinstance(error, Larger))):
                raise
            self._row = None
            self.look()
            raise Larger from None
        return loaded

    def _new_reservoir(self, batch: Any, rows: int) -> RowReservoir:
        self._seen = self._note_rows(batch, rows)
        fitting = max(_STREAM_SHARE * self.room / self._seen[0], self.fixed, 2)
        self._capped = fitting < self.wanted
        return RowReservoir(int(min(self.wanted, fitting)), self._seed, self._form.sliceable, not self._capped)

    def read(self, groups: Sequence[Sequence[int]] | None = None, seed: int = 0) -> Any:
        """Yield the loader's batches from its start, or one for each group of indices."""
        seed = seed_for(self._seed, seed, self._ranks.rank if groups and len(groups) > 1 else 0)
        if not self._nested:
            return loaders.read(self.loader, seed, ours=self._ours, groups=groups)
        nest = CombinedLoader(self.loader)
        nest.flattened = [loaders.read(member, seed, ours=self._ours) for member in nest.flattened]
        return (batch for batch, _, _ in nest)

    def offer(self, batch: Any, again: bool, before_reading: Callable[[], None]) -> None:
        """Consider a batch of the validation loop. An error is kept for whoever asks for the sample."""
        if (again or self._pool is None) and self.indices is None and self._error is None:
            before_reading()
            try:
                rows = self._form.count(batch)
                self._reservoir = self._reservoir or self._new_reservoir(batch, rows)
                self._reservoir.offer(rows, lambda: Piece.placed_by_trainer(batch, rows))
            except Exception as error:
                self._error = error

    def end_pass(self) -> None:
        """Put the sample of a validation pass into use."""
        if self._reservoir is not None:
            self._pool, self._reservoir, self.version = self._reservoir.result(), None, self.version + 1
            self._row = None

    def stop_waiting(self) -> None:
        """Try once to read the loader, if the validation loop has not shown it yet."""
        if self._impatient is None and self.passes_by and self.indices is None and self._pool is None:
            self._impatient, self.version = True, self.version + 1

    def _scan(self) -> Piece | list[Piece]:
        reservoir, count = None, None
        for number, batch in enumerate(self.read(), start=1):
            count = count or batches.RowCounter(batch, loaders.nominal_batch_size(loaders.loaders_in(self.loader)[0]))
            piece = Piece(batch, count(batch), count(batch), placed=False)
            reservoir = reservoir or self._new_reservoir(batch, piece.rows)
            reservoir.offer(piece.rows, lambda: piece)  # noqa: B023
            if reservoir.passed >= max(SCAN, self.wanted) or number >= self.limit:
                break
        return reservoir.result() if reservoir else []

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
            self.look()
            rows = max(int(self._form.rows / self.weight), 1)
            return self._laid_out(range(size), count, rows, parts, shared, lambda g: map(pool.taking, g))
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

    def _first_batch(self, seed: int = 0) -> Any:
        assert self.indices is not None
        return next(iter(self.read([self.indices[: self.loader.batch_sampler.batch_size]], seed)), None)

    @cached_property
    def _example(self) -> Any:
        """A batch of the loader's own size."""
        return self._first_batch()

    @cached_property
    def seconds(self) -> tuple[float, float]:
        """What one reading and one sample are taken to cost. Decoding is priced by the bytes that it gives."""
        if self.indices is None or loaders.is_inert(self.loader.dataset):
            return 0.0, 15e-6 + 2e-9 * self.row_bytes
        return 0.05 * (1 + self.loader.num_workers), (60e-6 + 12e-9 * self.row_bytes) / max(self.loader.num_workers, 1)

    def refresh(self) -> None:
        """Have the subsets loaded again if the data set gives other samples than it did."""
        if self.indices and "_example" in vars(self):
            before = contents.fingerprint(vars(self).pop("_example"), None)
            try:
                with self._ranks.together():
                    changed = not torch.equal(before, contents.fingerprint(self._example, None))
            except Exception:  # `select` will meet the error again, and knows what to do
                changed = True
            self.indices = loaders.known_indices(self.loader)
            if any(self._ranks.gather(changed)):
                self.version, self._row, self._seen = self.version + 1, None, None

    def follows_its_indices(self) -> bool:
        """Say whether an index stands for one sample, and not for a fresh random one at each call."""
        again = self._first_batch(seed=1)
        pairs = zip(batches.leaves(self._example).values(), batches.leaves(again).values(), strict=False)
        return any(a.shape == b.shape and bool((a == b).all()) for a, b in pairs if torch.is_tensor(a))

    def _indexed(self, count: int, parts: int) -> Parts:
        indices, form = self.indices, self._form
        assert indices is not None
        if not all(self._ranks.gather(len(indices))):
            return []
        own_size = min(self.loader.batch_sampler.batch_size, len(indices))
        counter = batches.RowCounter(self._example, own_size)
        mark = None if internals.is_dealt_out(self.loader) else contents.fingerprint(self._example, None).tolist()
        everyone = self._ranks.gather((indices, mark))
        shared = all(theirs == (indices, mark) for theirs in everyone)
        larger = any(self._ranks.gather(self.weight * self._rows_an_item * form.items / form.rows > 2))
        self.size = len(indices) if shared else sum(len(theirs) for theirs, _ in everyone)
        positions = torch.randperm(len(indices), generator=generator_for(*self._purpose, "subset"))
        count = math.ceil(count * own_size / max(counter.rows, 1))
        order = [indices[i] for i in positions[: min(count, *(len(theirs) for theirs, _ in everyone))].tolist()]

        def load(groups: Sequence[Sequence[int]]) -> list[Piece]:
            pairs = zip(self.read(groups), groups, strict=True)
            return self._within(Piece(x, counter(x, len(group), form.sliceable), 0, placed=False) for x, group in pairs)

        # Batches of the training size score like training's. Larger samples, or ones that differ in shape, may not fit.
        if form.items != own_size and not (larger and own_size < form.items):
            try:
                with self._ranks.together():
                    return self._laid_out(order, count, form.items, parts, shared, load)
            except Larger:
                raise
            except Exception:
                pass
        if larger and parts > 1:  # validation itself keeps no graph
            own_size = min(own_size, max(int(form.items / self.weight), 2))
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
