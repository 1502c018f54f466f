"""Batches of any nesting: copying them, counting their samples, cutting them up and dealing them over processes."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_vp.core.ranks import Ranks

_ARRAYS = (Tensor, np.ndarray)


_Path = tuple[Any, ...]


def _holds_samples(items: Sequence[Any], size: int | None, path: _Path) -> bool:
    """Say whether a list has one entry per sample, as opposed to fields that happen to be as many."""
    if len(items) != size:
        return False
    if path:
        return not all(isinstance(x, _ARRAYS) and x.shape[:1] == (size,) for x in items)
    axes = ([_sample_axis(leaf, size) for leaf in _leaves(item).values()] for item in items)
    return len(set(map(type, items))) == 1 and all(not found or None in found for found in axes)


def _map(batch: Any, function: Callable[[Any, _Path], Any], size: int | None = None, path: _Path = ()) -> Any:
    """Rebuild `batch` with `function` applied to its arrays, and to lists that hold one entry per sample."""
    if isinstance(batch, _ARRAYS):
        return function(batch, path)
    if isinstance(batch, list | tuple):
        if _holds_samples(batch, size, path):
            return function(batch, path)
        items = [_map(item, function, size, (*path, index)) for index, item in enumerate(batch)]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if isinstance(batch, MutableMapping):
        fields = rebuilt = copy.copy(batch)
    elif hasattr(batch, "__dict__") and (dataclasses.is_dataclass(batch) or hasattr(batch, "to")):
        fields = vars(rebuilt := copy.copy(batch))
    else:
        return batch
    for key in list(fields):
        fields[key] = _map(fields[key], function, size, (*path, key))
    return rebuilt


def _leaves(batch: Any, size: int | None = None) -> dict[_Path, Any]:
    leaves: dict[_Path, Any] = {}
    _map(batch, lambda leaf, path: leaves.setdefault(path, leaf), size)
    return leaves


def clone(batch: Any, dtype: torch.dtype | None = None) -> Any:
    """Return a copy that the user's step may change in place, with at least `dtype`'s precision in its floats."""

    def copied(x: Any, path: _Path) -> Any:
        if not isinstance(x, Tensor):
            return x.copy()
        wider = dtype if dtype and x.is_floating_point() and x.itemsize < dtype.itemsize else x.dtype
        return x.detach().to(wider, copy=True).requires_grad_() if x.requires_grad else x.to(wider, copy=True)

    return _map(batch, copied)


def _sample_axis(leaf: Any, size: int) -> int | None:
    """Return the axis that runs over samples: the first, or the second in a time-major array."""
    return next((axis for axis, length in enumerate(leaf.shape[:2]) if length == size), None)


def take(batch: Any, size: int, indices: Sequence[int]) -> Any:
    """Return a copy of the samples at `indices`, from a batch of `size`."""

    def select(leaf: Any, path: _Path) -> Any:
        if not isinstance(leaf, _ARRAYS):
            return type(leaf)(clone(leaf[index]) for index in indices)
        if (axis := _sample_axis(leaf, size)) is None:
            return leaf
        if isinstance(leaf, Tensor) and leaf.is_sparse:
            return leaf.index_select(axis, torch.tensor(indices, device=leaf.device))
        return leaf[(slice(None),) * axis + (list(indices),)]

    return _map(batch, select, size)


def concatenate(batches: Sequence[tuple[Any, int]]) -> Any:
    """Join (batch, size) pairs into one batch. Raises ValueError if their shapes do not allow it."""
    first, size = batches[0]
    columns = iter(zip(*(_leaves(batch, n).values() for batch, n in batches), strict=True))

    def join(leaf: Any, path: _Path) -> Any:
        column = next(columns)
        if not isinstance(leaf, _ARRAYS):
            return type(leaf)(itertools.chain(*column))
        if any(x.shape != (n, *leaf.shape[1:]) for x, (_, n) in zip(column, batches, strict=True)):
            raise ValueError("the batches differ in shape")
        return torch.cat(column) if torch.is_tensor(leaf) else np.concatenate(column)

    return _map(first, join, size)


def fingerprint(batch: Any) -> list[float]:
    """Return numbers that are equal for equal batches and almost never otherwise."""
    return [float(leaf.sum()) for leaf in _leaves(batch).values() if torch.is_tensor(leaf) and not leaf.is_complex()]


class SampleCounter:
    """Counts the samples of batches that look like `example`, which holds `size` samples if that is known."""

    def __init__(self, example: Any, size: int | None) -> None:
        shapes = {path: _shape(leaf) for path, leaf in _leaves(example, size).items()}
        axes = [(path, axis) for axis in (0, 1) for path, shape in shapes.items() if len(shape) > axis]
        self._anchor = next(((path, axis) for path, axis in axes if size in (None, shapes[path][axis])), None)
        self._size = size or 1

    def __call__(self, batch: Any) -> int:
        if self._anchor is None:
            return self._size
        path, axis = self._anchor
        try:
            for key in path:
                batch = (batch if isinstance(batch, list | tuple | MutableMapping) else vars(batch))[key]
            return _shape(batch)[axis]
        except (LookupError, TypeError):  # it does not look like the example
            return self._size


def _shape(leaf: Any) -> Sequence[int]:
    return leaf.shape if isinstance(leaf, _ARRAYS) else (len(leaf),)


@dataclass(frozen=True)
class Piece:
    """This process's part of one probe batch.

    Attributes:
        size: the samples in `data` that count. It is 0 for a filler, which keeps the processes in lockstep.
        sizes: every process's `size`, by rank.
        key: what seeds the random streams of a pass over it.
        placed: whether the transfer hooks have run.
        rows: the samples in `data`, counted or not.
    """

    data: Any
    size: int
    sizes: tuple[int, ...]
    key: tuple[object, ...]
    placed: bool
    rows: int

    @property
    def total(self) -> int:
        """The samples over all processes."""
        return sum(self.sizes)

    def taking(self, indices: Sequence[int]) -> "Piece":
        """Return a placed piece's samples at `indices`, for this process alone."""
        size = len(indices)
        return dataclasses.replace(self, data=take(self.data, self.rows, indices), size=size, sizes=(size,), rows=size)


def deal(
    local: Sequence[tuple[Any, int]], filler: tuple[Any, int], ranks: Ranks, key: tuple[object, ...], placed: bool
) -> list[Piece]:
    """Line up each process's (batch, size) pairs, so that all make the same number of passes."""
    pieces = []
    for index, sizes in enumerate(itertools.zip_longest(*ranks.gather([size for _, size in local]), fillvalue=0)):
        data, rows = local[index] if index < len(local) else filler
        pieces.append(Piece(data, sizes[ranks.rank], sizes, (*key, index), placed, rows))
    return pieces


def count_of(pieces: Iterable[Piece]) -> int:
    """Return the samples in `pieces` over all processes."""
    return sum(piece.total for piece in pieces)


def partition(pieces: Sequence[Piece], parts: int, ranks: Ranks) -> list[list[Piece]]:
    """Cut an update's micro-batches into `parts` consecutive sub-batches of nearly equal size."""
    own = [piece for piece in pieces if piece.size]
    edges = list(itertools.accumulate((piece.size for piece in own), initial=0))
    cuts = [edges[-1] * part // parts for part in range(parts + 1)]
    if edges[-1] >= 4 * parts:  # a lone sample cut off a micro-batch would fail in BatchNorm
        cuts = [
            next((edge for edge in edges if abs(edge - cut) == 1), cut) if cut not in edges else cut for cut in cuts
        ]
    subbatches = []
    for part, (start, stop) in enumerate(itertools.pairwise(cuts)):
        spans = [
            (p, range(max(start - edge, 0), min(stop - edge, p.size))) for p, edge in zip(own, edges, strict=False)
        ]
        local = [(take(piece.data, piece.size, span), len(span)) for piece, span in spans if span]
        subbatches.append(deal(local, (pieces[0].data, pieces[0].rows), ranks, ("sub-batch", part), placed=True))
    return subbatches
