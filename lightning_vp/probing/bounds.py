"""Keeps a trial from sending an index out of range to the device. On CUDA that ends the process, caught or not."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from lightning_vp.probing import batches, internals
from lightning_vp.probing.pieces import Piece

_INDEX_TYPES = (torch.uint8, torch.int16, torch.int32, torch.int64)
_MASK_TYPES = (torch.bool, torch.uint8)


class OutOfRange(IndexError):
    """An index was stopped before it reached a kernel."""


def _lookups(name: str, given: dict[str, Any]) -> Iterator[tuple[Tensor, int, bool]]:
    """Yield an operator's indices, each with the length of its axis and whether it may count from the end."""
    indices, index = given.get("indices"), given.get("index")
    if name.startswith("nll_loss") and name.endswith("forward"):
        target, scores = given["target"], given["self"]
        yield target[target != given["ignore_index"]], scores.shape[min(1, scores.ndim - 1)], False
    elif "embedding" in name and "weight" in given and isinstance(indices, Tensor):
        yield indices, len(given["weight"]), False
    elif isinstance(index, Tensor) and "self" in given:
        source = torch.atleast_1d(given["self"])
        if "dim" in given:
            yield index, source.shape[given["dim"]], name.startswith("index_fill")
        else:
            yield index, source.numel(), True
    elif "index" in name and isinstance(indices, list | tuple):
        axis = 0
        for index in indices:
            is_mask = index is not None and index.dtype in _MASK_TYPES
            if index is not None and not is_mask and axis < given["self"].ndim:
                yield index, given["self"].shape[axis], True
            axis += index.ndim if is_mask else 1


def _check(name: str, given: dict[str, Any], run: Callable[[], Any]) -> Any:
    for index, length, wraps in _lookups(name, given):
        for value in map(int, index.aminmax()) if index.numel() else ():
            if not -length * wraps <= value < length:
                raise OutOfRange(f"index {value} is out of bounds for an axis of length {length}, in `{name}`")
    return run()


def checked() -> AbstractContextManager[Any]:
    """Return a context in which torch's indexing operators raise `OutOfRange`. Each waits for the device."""
    return internals.AroundEachOperator(_check)


def _integer_fields(piece: Piece) -> dict[batches.Path, Tensor]:
    fields = batches.leaves(piece.data).items()
    dense = {path: x for path, x in fields if type(x) is Tensor and x.layout == torch.strided and not x.is_nested}
    return {path: x for path, x in dense.items() if x.dtype in _INDEX_TYPES and x.numel()}


def extreme_rows(piece: Piece) -> list[int]:
    """Return the rows that hold each integer field's largest value. Any that points into the batch is among them."""
    axes = ((x, batches.row_axis(x, piece.rows)) for x in _integer_fields(piece).values())
    tables = (x.movedim(axis, 0).reshape(piece.rows, -1) for x, axis in axes if axis is not None)
    return sorted({int(table.amax(1).argmax()) for table in tables})


def extreme_pieces(pieces: Sequence[Piece]) -> set[int]:
    """Return the places of the batches that hold each integer field's smallest and largest value."""
    best: dict[object, tuple[int, int]] = {}
    for place, piece in enumerate(pieces):
        for path, x in _integer_fields(piece).items():
            for sign, value in zip((1, -1), x.aminmax(), strict=True):
                entry = sign * int(value), place
                best[path, sign] = min(best.get((path, sign), entry), entry)
    return {place for _, place in best.values()}
