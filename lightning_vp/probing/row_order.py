"""Checks that rows keep their places: from the sampler's indices to the batch, and from the batch to the loss."""

import math
import random
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

from lightning_vp.core.randomness import borrowed_global_streams
from lightning_vp.probing import batches, contents
from lightning_vp.probing.graph_losses import Term, by_row
from lightning_vp.probing.isolation import isolated

_TRIALS, _FEWEST_ITEMS, _MOST_ROWS, _MOST_COLUMNS = 8, 16, 64, 512
#: A row that is mixed with another at random keeps this share of the distance between two rows, at most.
_MIXED = 0.8


def _tables(batch: Any, rows: int) -> Iterator[Tensor]:
    """Yield each plain tensor of a batch as one line for each row, along every axis that may run over the rows."""
    for leaf in batches.leaves(batch).values():
        if isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_nested and leaf.numel():
            yield from (leaf.movedim(k, 0).reshape(rows, -1) for k, size in enumerate(leaf.shape[:2]) if size == rows)


def _is_rearranged(a: Tensor, b: Tensor) -> bool:
    first, second = (contents.fingerprint(x.float(), len(x)).sum(1).cpu() for x in (a, b))
    return not first.equal(second) and first.sort().values.equal(second.sort().values)


def _arrangements(table: Tensor) -> float:
    """Return the logarithm of the number of ways in which a table's lines can be ordered."""
    counts = contents.fingerprint(table, len(table)).sum(1).cpu().unique(return_counts=True)[1].tolist()
    return math.lgamma(len(table) + 1) - sum(math.lgamma(count + 1) for count in counts)


def support(terms: Sequence[Term], batch: Any, rows: int, time_major: bool) -> float:
    """Return -1 if the targets are a batch's in another order, or −ln of the chance that they are in its own."""
    moved = False
    for term in terms:
        if term.target is None:
            continue
        target = by_row(term.target[None], rows, time_major)[0]
        ignored = target == term.setting if term.kind == "cross-entropy" else torch.zeros_like(target, dtype=torch.bool)
        for table in _tables(batch, rows):
            width, table = table.shape[1], table.to(target.device)
            if width == 1 and target.is_floating_point() and term.shape == (rows,) != term.target.shape:
                own = table.long().clamp(0, target.shape[1] - 1)  # soft targets must give the row's class a share
                if own.eq(table).all() and target.gather(1, own).gt(target.amin(1, keepdim=True)).all():
                    return _arrangements(own)
            # The targets of a language model are its tokens, moved by one.
            for shift in range(1 + (width > 2)) if 0 <= width - target.shape[1] <= (width > 2) else ():
                given = table[:, shift : shift + target.shape[1]].to(target.dtype)
                taken, skipped = target[:, : given.shape[1]], ignored[:, : given.shape[1]]
                if ((given == taken) | skipped).all():
                    return _arrangements(taken)
                moved |= _is_rearranged(given, taken)
    return -moved


def fetches_in_bulk(dataset: Any) -> bool:
    """Say whether a data set's own code decides the order of a batch's items."""
    return fetches_in_bulk(dataset.dataset) if type(dataset) is Subset else bool(getattr(dataset, "__getitems__", None))


def identity(dataset: Any) -> tuple[Any, list[int]]:
    """Return the data set behind any `Subset`, and numbers that differ if its length or the choice from it does."""
    marks = [len(dataset)]
    while isinstance(dataset, Subset):
        marks.append(zlib.crc32(np.asarray(dataset.indices, dtype=np.int64).tobytes()))
        dataset = dataset.dataset
    return dataset, marks


def _displacement(first: Any, second: Any, order: list[int]) -> float:
    """Return how far the second batch's rows are from the first's at `order`, where rows at random are 1 away."""
    rows, shares = len(order), []
    prints = [contents.fingerprint(x, rows) for x in (first, second)]
    a, b = (x[:, 0] if prints[0][:, 0].unique().numel() > 1 else x.sum(1) for x in prints)
    if a.unique().numel() > 1 and torch.isin(b, a).all():
        return 0.0 if a[order].equal(b) else float(_TRIALS)
    for a, b in zip(_tables(first, rows), _tables(second, rows), strict=False):
        if a.shape == b.shape:
            a, b = (x[:_MOST_ROWS, :: x.shape[1] // _MOST_COLUMNS + 1] for x in (a[order], b))
            apart = ((a[:, None].float() - b).square() if a.is_floating_point() else a[:, None] != b).float().mean(2)
            shares.append((apart.diagonal().mean() / apart.mean()).nan_to_num(1.0).item())
    return min(shares, default=math.nan)


def keeps_order(dataset: Any, indices: Sequence[int], collate: Callable[[Any], Any]) -> bool:
    """Say whether each row that `collate` makes is mainly the item in that place. All runs in a forked process.

    It tries items at random, since a sampler may group those that no sorting would move. If they give no batch with a
    row for each, it tries those at `indices`.
    """
    draws = random.Random(0)

    def displacement(chosen: Sequence[int]) -> float:
        items, shares = None if fetches_in_bulk(dataset) else [dataset[index] for index in chosen], list[float]()

        def made(order: Sequence[int], seed: int) -> Any:
            with borrowed_global_streams(seed):
                if items is None:
                    return collate(dataset.__getitems__([chosen[k] for k in order]))
                return collate([batches.clone(items[k]) for k in order])

        while len(shares) < (_TRIALS if any(shares) else 2):
            order, seed = draws.sample(range(len(chosen)), len(chosen)), len(shares)
            shares.append(_displacement(made(range(len(chosen)), seed), made(order, seed), order))
        return sum(shares) / len(shares)

    def produce() -> Iterator[bool]:
        count, share = max(len(indices), _FEWEST_ITEMS), math.nan
        with suppress(Exception):
            share = displacement(draws.choices(range(len(dataset)), k=count))
        yield (displacement(indices) if math.isnan(share) else share) < _MIXED

    return all(isolated(produce))
