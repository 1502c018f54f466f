"""A loader as a source of fixed, seeded subsets. The loader itself is never iterated or changed."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch.utils.data import DataLoader, WeightedRandomSampler

from lightning_vp.core.randomness import borrowed_global_streams, generator_for, seed_for
from lightning_vp.core.ranks import Ranks
from lightning_vp.probing import batches, indexed, internals, streams
from lightning_vp.probing.batches import Piece, SampleCounter
from lightning_vp.probing.snapshot import Snapshot

#: How far into a stream samples are taken: a validation stream may be sorted, and a training stream may be endless.
HELDOUT_SCAN, TRAIN_SCAN = 100_000, 16_384

Batches = list[tuple[Any, int]]


def loaders_in(collection: Any) -> list[Any]:
    """Return the loaders in a nest of lists and dicts, as Lightning reads one."""
    collection = getattr(collection, "flattened", collection)
    if isinstance(collection, Mapping):
        collection = list(collection.values())
    if isinstance(collection, list | tuple):
        return [loader for item in collection for loader in loaders_in(item)]
    return [collection]


@contextmanager
def undisturbed(roots: Sequence[object], seed: int, device: torch.device) -> Iterator[None]:
    """Run the user's data code on seeded streams, and restore the generators and attributes that it reaches."""
    snapshot = Snapshot(roots, data=True)
    with borrowed_global_streams(seed, device):
        try:
            yield
        finally:
            snapshot.restore()


class Source:
    """Random subsets of one loader's samples, loaded once, split over the processes and kept on the host.

    Args:
        role: "heldout" or "train".
        batch_limit: how many of the loader's batches an epoch uses.
    """

    def __init__(
        self, loader: Any, role: str, seed: int, ranks: Ranks, device: torch.device, batch_limit: float = math.inf
    ) -> None:
        self.loader = loader
        self._role, self._seed, self._ranks, self._device, self._batch_limit = role, seed, ranks, device, batch_limit
        self._cache: dict[tuple[int, int, int], list[list[Piece]]] = {}

    def _undisturbed(self, *purpose: object) -> Any:
        return undisturbed([self.loader], seed_for(self._seed, self._role, *purpose), self._device)

    @cached_property
    def _shared(self) -> bool:
        """Whether every process has the same data, and so takes its share of one subset, or has a shard of its own."""
        if self._ranks.size == 1:
            return True
        with self._undisturbed("fingerprint"):
            if indexed.is_indexed(self.loader):
                mark = len(self.loader.dataset), batches.fingerprint(indexed.fetch(self.loader, [[0]])[0][0])
            else:
                mark = 0, batches.fingerprint(next(iter(streams.private_copy(self.loader)), None))
        return len(set(map(repr, self._ranks.gather(mark)))) == 1

    @cached_property
    def _groups(self) -> list[list[int]] | None:
        """The batches of a custom batch sampler, or None for a plain one."""
        if indexed.nominal_batch_size(self.loader):
            return None
        with self._undisturbed("sampler"):
            groups = indexed.sampled_batches(self.loader)
        if self._ranks.size > 1 and self._shared:
            return indexed.without_repeats([group for theirs in self._ranks.gather(groups) for group in theirs])
        return groups

    @cached_property
    def indices(self) -> Sequence[int] | None:
        """The data set indices that the loader draws from, or None for a stream."""
        if not indexed.is_indexed(self.loader):
            return None
        if self._groups is not None:
            return sorted(index for group in self._groups for index in group)
        with self._undisturbed("sampler"):
            own = indexed.sampled_indices(self.loader, self._batch_limit, self._ranks.size if self._shared else 1)
        everyone = self._ranks.gather(own) if self._shared else [own]
        return own if all(theirs == own for theirs in everyone) else sorted(set().union(*everyone))

    @cached_property
    def size(self) -> int | None:
        """The number of distinct samples, or None for a stream."""
        if self.indices is None:
            return None
        if isinstance(sampler := internals.unsharded_sampler(self.loader.sampler), WeightedRandomSampler):
            return int(sampler.weights.count_nonzero())
        own = len(self.indices) if isinstance(self.indices, range) else len(set(self.indices))
        return own if self._shared else sum(self._ranks.gather(own))

    def overlaps(self, other: Any) -> bool:
        """Say whether two sources are known to share samples."""
        if not isinstance(other, Source):
            return any(map(self.overlaps, other.sources))
        mine, theirs = (getattr(source.loader, "dataset", source.loader) for source in (self, other))
        if self.indices is None or other.indices is None:
            return mine is theirs
        (a, rows), (b, other_rows) = indexed.identity_of(mine, self.indices), indexed.identity_of(theirs, other.indices)
        return a == b and not set(rows).isdisjoint(other_rows)

    def select(self, count: int, batch_size: int, parts: int = 1) -> list[list[Piece]]:
        """Return `count` random samples, or all, as up to `parts` disjoint parts. `batch_size` is per process."""
        key = count, batch_size, parts
        if key not in self._cache:
            rank, size = (self._ranks.rank, self._ranks.size) if self._shared else (0, 1)
            wanted = math.ceil(count * size / self._ranks.size)
            pick = self._from_indices if self.indices is not None else self._from_stream
            with self._undisturbed(key, self._ranks.rank):
                local = pick(wanted, batch_size * size, parts, slice(rank, None, size))
            filler = next((batch for part in local for batch in part), None)
            if filler is None:
                raise ValueError("it has no samples" if self._ranks.size == 1 else "it has fewer samples than ranks")
            dealt = [
                batches.deal(own, filler, self._ranks, (self._role, part), False) for part, own in enumerate(local)
            ]
            self._cache[key] = [pieces for pieces in dealt if pieces]
        return self._cache[key]

    def _layout(self, order: Sequence[int], batch_size: int, parts: int, own: slice) -> list[list[Sequence[int]]]:
        """Cut samples into parts and batches, and keep this process's share of each batch."""
        if len(order) < 2 * parts:
            return [[order[own]] if order[own] else []] + [[] for _ in range(parts - 1)]
        spans = [order[len(order) * part // parts : len(order) * (part + 1) // parts] for part in range(parts)]
        return [[batch[own] for batch in indexed.chunked(span, batch_size) if batch[own]] for span in spans]

    def _from_indices(self, count: int, batch_size: int, parts: int, own: slice) -> list[Batches]:
        assert self.indices is not None
        groups, purpose = self._groups, (self._seed, self._role, "subset")
        # A custom sampler's batches are kept whole where they may matter: in training, or where their sizes vary.
        if groups is None or (self._role == "heldout" and len({len(group) for group in groups[:-1]}) <= 1):
            order = [self.indices[i] for i in indexed.random_positions(len(self.indices), count, *purpose)]
            try:
                return self._fetch(self._layout(order, batch_size, parts, own))
            except RuntimeError:  # samples that were bucketed by shape cannot be collated at random
                if groups is None:
                    raise
        chosen: list[list[int]] = []
        for position in indexed.random_positions(len(groups), count, *purpose):
            if len(chosen) < parts * (own.step or 1) or sum(map(len, chosen)) < count:
                chosen.append(groups[position])
        return self._fetch([chosen[part::parts][own] for part in range(parts)])

    def _fetch(self, layout: Sequence[Sequence[Sequence[int]]]) -> list[Batches]:
        fetched = iter(indexed.fetch(self.loader, [group for part in layout for group in part]))
        return [[next(fetched) for _ in part] for part in layout]

    def _from_stream(self, count: int, batch_size: int, parts: int, own: slice) -> list[Batches]:
        counter: list[SampleCounter] = []

        def size_of(batch: Any) -> int:
            if not counter:
                counter.append(SampleCounter(batch, None))
            return counter[0](batch)

        def sample(method: Any) -> Any:
            limit = max(count, HELDOUT_SCAN if self._role == "heldout" else TRAIN_SCAN)
            return method(
                streams.private_copy(self.loader), size_of, count, limit, generator_for(self._seed, self._role)
            )

        try:
            pool, size = sample(streams.sample_rows)
        except ValueError:  # padded batches of different lengths cannot be mixed
            whole = sample(streams.sample_batches)
            return [whole[part::parts][own] for part in range(parts)]
        layout = self._layout(range(size), batch_size, parts, own)
        return [[(batches.take(pool, size, rows), len(rows)) for rows in part] for part in layout]


class CombinedSource:
    """Several loaders whose batches reach the step together, in a list or a dict."""

    indices = None

    def __init__(self, nest: Any, sources: Sequence[Source]) -> None:
        self.loader, self.sources = nest, sources
        self.size = sources[0].size if len({source.size for source in sources}) == 1 else None

    def overlaps(self, other: Any) -> bool:
        """Say whether any of the loaders is known to share samples with `other`."""
        return any(source.overlaps(other) for source in self.sources)

    def select(self, count: int, batch_size: int, parts: int = 1) -> list[list[Piece]]:
        """Select from each loader, in proportion to its batch size, and pair the batches up."""
        sizes = [indexed.nominal_batch_size(source.loader) or batch_size for source in self.sources]
        selections = [
            source.select(count * size // sizes[0], batch_size * size // sizes[0], parts)
            for source, size in zip(self.sources, sizes, strict=True)
        ]
        return [
            [self._paired(pieces) for pieces in zip(*part, strict=False)] for part in zip(*selections, strict=False)
        ]

    def _paired(self, pieces: Sequence[Piece]) -> Piece:
        supply = iter(pieces)

        def fill(nest: Any) -> Any:
            if isinstance(nest, Mapping):
                return {key: fill(value) for key, value in nest.items()}
            return [fill(item) for item in nest] if isinstance(nest, list | tuple) else next(supply).data

        first = pieces[0]
        return Piece(fill(self.loader), first.size, first.sizes, first.key, False, first.rows)


def source_of(
    loader: Any, role: str, seed: int, ranks: Ranks, device: torch.device, batch_limit: float = math.inf
) -> Source | CombinedSource:
    """Return the source for a loader, a list of batches, or a nest of loaders."""
    members = loaders_in(loader)
    if members and members[0] is not loader and all(isinstance(member, DataLoader) for member in members):
        return CombinedSource(loader, [Source(member, role, seed, ranks, device, batch_limit) for member in members])
    return Source(loader, role, seed, ranks, device, batch_limit)
