"""Seeded samples from a loader that can only be read from the start."""

import copy
import io
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_vp.probing import batches, internals
from lightning_vp.probing.snapshot import Snapshot


def private_copy(loader: Any) -> Any:
    """Return a loader that can be read without advancing `loader`, its generators or its workers. Arrays are shared."""
    found = Snapshot([loader], data=True)
    running = internals.live_iterator(loader) if isinstance(loader, DataLoader) else None
    one_shot = [item for item in found.unsearched if isinstance(item, Iterator | io.IOBase) and item is not running]
    if one_shot and not hasattr(getattr(loader, "dataset", None), "__len__"):
        raise ValueError(f"it reads from a {type(one_shot[0]).__name__}, whose batches would be lost to the fit")
    shared: dict[int, Any] = {id(item): item for item in (*found.tensors, *found.unsearched)}
    private = copy.deepcopy(loader, shared | {id(running): None})
    if isinstance(private, DataLoader):
        vars(private).update(persistent_workers=False, pin_memory=False)
    return private


def _scanned(stream: Iterable[Any], count: Callable[[Any], int], limit: int) -> Iterator[tuple[Any, int]]:
    for batch in stream:
        if batch is not None:
            yield batch, (size := count(batch))
            if (limit := limit - size) <= 0:
                return


def sample_rows(
    stream: Iterable[Any], count: Callable[[Any], int], wanted: int, limit: int, generator: torch.Generator
) -> tuple[Any, int]:
    """Return one batch of `wanted` random samples from the first `limit`, in random order, with its size.

    Each sample gets a random key and the smallest keys are kept, so memory stays near twice the result. Raises
    ValueError if batches differ in shape.
    """
    pool: list[tuple[Any, Tensor]] = []
    bar = 1.0

    def merge() -> tuple[Any, Tensor]:
        keys = torch.cat([keys for _, keys in pool])
        best = keys.argsort()[:wanted]
        whole = batches.concatenate([(batch, len(keys)) for batch, keys in pool])
        return batches.take(whole, len(keys), best.tolist()), keys[best]

    for batch, size in _scanned(stream, count, limit):
        keys = torch.rand(size, generator=generator, dtype=torch.float64)
        if (keys < bar).any():
            pool.append((batches.clone(batch), keys))
        if sum(len(keys) for _, keys in pool) >= 2 * wanted:
            pool = [merge()]
            bar = pool[0][1].max().item()
    if not pool:
        return None, 0
    batch, keys = merge()
    return batch, len(keys)


def sample_batches(
    stream: Iterable[Any], count: Callable[[Any], int], wanted: int, limit: int, generator: torch.Generator
) -> list[tuple[Any, int]]:
    """Return random whole batches that hold at least `wanted` samples, and at least two if the stream has them."""
    pool: list[tuple[float, Any, int]] = []
    for batch, size in _scanned(stream, count, limit):
        pool.append((torch.rand((), generator=generator).item(), batches.clone(batch), size))
        pool.sort(key=lambda entry: entry[0])
        held = itertools.accumulate(size for _, _, size in pool)
        del pool[max(2, sum(total < wanted for total in held) + 1) :]
    return [(batch, size) for _, batch, size in pool]
