"""Seeded samples from a loader over a data set that can be indexed."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler, SequentialSampler, Subset

from lightning_vp.core.randomness import generator_for
from lightning_vp.probing import batches, internals

#: No more indices than this are read from a sampler, which may be endless.
_MAX_INDICES = 2_000_000


def is_indexed(loader: Any) -> bool:
    """Say whether batches of any indices can be fetched as `loader` would fetch them."""
    return (
        isinstance(loader, DataLoader)
        and type(loader).__iter__ is DataLoader.__iter__
        and not isinstance(loader.dataset, IterableDataset)
        and loader.batch_sampler is not None
    )


def nominal_batch_size(loader: Any) -> int | None:
    """Return the size of a loader's full batches, if it has a fixed one."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    return batch_sampler.batch_size if type(batch_sampler) is BatchSampler else None


def sampled_indices(loader: DataLoader, batch_limit: float, ranks: int) -> Sequence[int]:
    """Return what a plain batch sampler draws from, in an order that shuffling does not change. Runs the sampler."""
    batch_sampler: Any = loader.batch_sampler
    sampler = internals.unsharded_sampler(batch_sampler.sampler)
    shuffled = isinstance(sampler, RandomSampler) or getattr(batch_sampler.sampler, "shuffle", False)
    limit = _MAX_INDICES
    if not shuffled and isinstance(sampler, SequentialSampler | range | list):
        # Without shuffling, `limit_train_batches` cuts the training set itself.
        limit = int(min(batch_limit * batch_sampler.batch_size * ranks, len(sampler)))
    if isinstance(sampler, RandomSampler):
        return range(len(sampler.data_source))
    if isinstance(sampler, SequentialSampler | range):
        return range(len(sampler))[: None if shuffled else limit]
    return sorted(itertools.islice(sampler, limit))


def sampled_batches(loader: DataLoader) -> list[list[int]]:
    """Return one epoch of a custom batch sampler. Runs the sampler."""
    found, count = [], 0
    for batch in loader.batch_sampler or ():
        found.append([int(index) for index in batch])
        if (count := count + len(found[-1])) >= _MAX_INDICES:
            break
    return found


def without_repeats(groups: Sequence[Sequence[int]]) -> list[list[int]]:
    """Drop every index that an earlier group holds, such as the padding of a distributed sampler."""
    seen: set[int] = set()
    kept = []
    for group in groups:
        kept.append([index for index in dict.fromkeys(group) if index not in seen])
        seen.update(group)
    return [group for group in kept if group]


def random_positions(size: int, count: int, *purpose: object) -> list[int]:
    """Return `count` of `size` positions in random order, or all of them."""
    return torch.randperm(size, generator=generator_for(*purpose))[:count].tolist()


def chunked(items: Sequence[int], size: int) -> list[Sequence[int]]:
    """Cut `items` into batches of `size`. A remainder under half of that is evened out with the batch before it."""
    cuts = [*range(0, len(items), size), len(items)]
    if len(cuts) > 2 and 2 * (cuts[-1] - cuts[-2]) < size:
        cuts[-2] = (cuts[-3] + cuts[-1] + 1) // 2
    return [items[start:stop] for start, stop in itertools.pairwise(cuts)]


def fetch(loader: DataLoader, groups: Sequence[Sequence[int]]) -> list[tuple[Any, int]]:
    """Load a batch for each group of indices, in workers of its own. Runs the data set."""
    private = DataLoader(
        loader.dataset,
        batch_sampler=[list(group) for group in groups],
        collate_fn=loader.collate_fn,
        num_workers=loader.num_workers,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
    )
    # A worker's tensors each hold a file descriptor until they are copied.
    keep = batches.clone if loader.num_workers else lambda batch: batch
    return [(keep(batch), len(group)) for batch, group in zip(private, groups, strict=True)]


def identity_of(dataset: Any, indices: Sequence[int]) -> tuple[object, Sequence[int]]:
    """Return what identifies the underlying data, and `indices` as they address it through any `Subset`."""
    while isinstance(dataset, Subset):
        dataset, indices = dataset.dataset, [int(dataset.indices[index]) for index in indices]
    tensors = getattr(dataset, "tensors", None)
    return ((tensors[0].data_ptr(), tensors[0].stride()) if isinstance(tensors, tuple) else id(dataset)), indices
