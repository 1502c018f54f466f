"""Batches of any form: copying them, counting their rows, cutting them up and joining them."""

import copy
import dataclasses
import enum
import itertools
import types
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from lightning_vp.probing.reach import ATOMS, slots_of

Path = tuple[Any, ...]
ARRAYS = (Tensor, np.ndarray)
_SEQUENCES = (list, tuple, deque)
#: What a batch may point to without owning it.
_REFERENCES = (*ATOMS, enum.Enum, types.ModuleType, types.MethodType, nn.Module, Dataset, DataLoader)


class Uncopyable(Exception):
    """A batch holds something that a step could use up or change, and that cannot be copied."""


class _Attribute(NamedTuple):
    """The key of something that a dict holds as an attribute."""

    name: str


@cache
def _is_record(cls: Any) -> bool:
    """Say whether instances are nothing but their attributes. Those that say how to copy them are taken whole."""
    if issubclass(cls, (*_REFERENCES, types.FunctionType, Iterator)) or not (cls.__dictoffset__ or slots_of(cls)):
        return False
    if dataclasses.is_dataclass(cls) or issubclass(cls, Mapping | types.SimpleNamespace) or hasattr(cls, "to"):
        return True
    protocols = ("__new__", "__deepcopy__", "__getstate__", "__reduce__", "__reduce_ex__")
    return all(getattr(cls, name, None) is getattr(object, name, None) for name in protocols)


def _fields(item: Any) -> dict[Any, Any] | None:
    """Return what a container or a record holds, or None for anything else."""
    if isinstance(item, _SEQUENCES):
        return dict(enumerate(item))
    if isinstance(item, dict):
        attributes = {} if type(item) is dict or getattr(item, "__dict__", item) is item else vars(item)
        return {**item, **{_Attribute(name): value for name, value in attributes.items()}} if attributes else item
    if not _is_record(type(item)):  # type: ignore[arg-type]
        return None
    filled = {name: getattr(item, name) for name in slots_of(type(item)) if hasattr(item, name)}  # type: ignore[arg-type]
    return getattr(item, "__dict__", {}) | filled


def _holds_rows(items: Any, rows: int | None, path: Path) -> bool:
    """Say whether a list has one entry per row, as opposed to fields that happen to be as many."""
    if not isinstance(items, _SEQUENCES) or len(items) != rows or hasattr(items, "_fields"):
        return False
    if path:
        return not all(isinstance(x, ARRAYS) and x.shape[:1] == (rows,) for x in items)
    axes = ([row_axis(leaf, rows) for leaf in leaves(item).values()] for item in items)
    return len(set(map(type, items))) == 1 and all(not found or None in found for found in axes)


def leaves(batch: Any, rows: int | None = None) -> dict[Path, Any]:
    """Return the arrays of a batch and, given its number of rows, its lists that have one entry per row."""
    found, seen = {}, set()

    def visit(item: Any, path: Path) -> None:
        if isinstance(item, ARRAYS) or _holds_rows(item, rows, path):
            found[path] = item
        elif id(item) not in seen and (fields := _fields(item)):
            seen.add(id(item))
            for key, value in fields.items():
                visit(value, (*path, key))
            seen.remove(id(item))

    visit(batch, ())
    return found


def _map(
    batch: Any,
    on_leaf: Callable[[Any, Path], Any],
    rows: int | None = None,
    on_other: Callable[[Any], Any] | None = None,
) -> Any:
    """Rebuild `batch` with `on_leaf` applied to its `leaves`, and `on_other` to what cannot be looked into."""
    records: dict[int, Any] = {}

    def visit(item: Any, path: Path) -> Any:
        if isinstance(item, ARRAYS) or _holds_rows(item, rows, path):
            return on_leaf(item, path)
        if isinstance(item, _SEQUENCES):
            items = [visit(value, (*path, index)) for index, value in enumerate(item)]
            return type(item)(*items) if hasattr(item, "_fields") else type(item)(items)
        if id(item) in records:
            return records[id(item)][0]
        if isinstance(item, _REFERENCES) or (fields := _fields(item)) is None:
            return item if on_other is None or isinstance(item, _REFERENCES) else on_other(item)
        if isinstance(item, dict | types.SimpleNamespace) or hasattr(type(item), "__copy__"):
            fields = _fields(rebuilt := copy.copy(item)) or {}
        else:
            rebuilt = object.__new__(type(item))
        records[id(item)] = rebuilt, item
        for key, value in list(fields.items()):
            if isinstance(key, _Attribute):
                vars(rebuilt)[key.name] = visit(value, (*path, key))
            elif isinstance(item, dict):
                rebuilt[key] = visit(value, (*path, key))
            elif key in slots_of(type(item)):  # type: ignore[arg-type]
                object.__setattr__(rebuilt, key, visit(value, (*path, key)))
            else:
                vars(rebuilt)[key] = visit(value, (*path, key))
        if getattr(item, "__dict__", None) is item:  # a dict whose keys are its attributes
            rebuilt.__dict__ = rebuilt
        return rebuilt

    return visit(batch, ())


def _copy_of_other(item: Any) -> Any:
    if isinstance(item, types.FunctionType) and item.__closure__:
        cells = tuple(types.CellType(clone(cell.cell_contents)) for cell in item.__closure__)
        return types.FunctionType(item.__code__, item.__globals__, item.__name__, item.__defaults__, cells)
    try:
        return copy.deepcopy(item)
    except Exception as error:
        raise Uncopyable(
            f"a batch holds a {type(item).__name__}, which cannot be copied, so no probe may be handed it. Let the "
            "loader give tensors, arrays, or containers of these."
        ) from error


def clone(
    batch: Any, dtype: torch.dtype | None = None, device: torch.device | None = None, stays: Collection[Path] = ()
) -> Any:
    """Return a copy that the user's step may change in place. Raises `Uncopyable` if there can be none.

    Args:
        dtype: the least precision of its floats.
        device: where its tensors go, except for those at the paths in `stays`.
    """
    copies: dict[int, tuple[Any, Any]] = {}  # two fields that are one tensor stay one

    def copied(x: Any, path: Path) -> Any:
        if not isinstance(x, Tensor):
            return copy.deepcopy(x)
        if id(x) not in copies:
            wider = dtype if dtype and x.is_floating_point() and x.itemsize < dtype.itemsize else x.dtype
            target = x.device if device is None or path in stays else device
            fresh = (x.detach() if x.requires_grad else x).to(target, wider, copy=True)
            copies[id(x)] = fresh.requires_grad_() if x.requires_grad else fresh, x
        return copies[id(x)][0]

    return _map(batch, copied, on_other=_copy_of_other)


def row_axis(leaf: Any, rows: int | None) -> int | None:
    """Return the axis that runs over rows: the first, or the second in a time-major array."""
    return next((axis for axis, length in enumerate(_shape(leaf)[:2]) if length == rows), None)


def take(batch: Any, rows: int, indices: Sequence[int]) -> Any:
    """Return a copy of the rows at `indices`, from a batch that has `rows`."""

    def select(leaf: Any, path: Path) -> Any:
        if not isinstance(leaf, ARRAYS):
            return type(leaf)(clone(leaf[index]) for index in indices)
        if (axis := row_axis(leaf, rows)) is None:
            return leaf
        if isinstance(leaf, Tensor):
            return leaf.index_select(axis, torch.tensor(indices, dtype=torch.long, device=leaf.device))
        return leaf[(slice(None),) * axis + (list(indices),)]

    return _map(batch, select, rows)


def concatenate(batches: Sequence[tuple[Any, int]]) -> Any:
    """Join (batch, rows) pairs into one batch. Raises ValueError if their shapes do not allow it."""
    first, rows = batches[0]
    columns = iter(zip(*(leaves(batch, n).values() for batch, n in batches), strict=True))

    def join(leaf: Any, path: Path) -> Any:
        column = next(columns)
        if not isinstance(leaf, ARRAYS):
            return type(leaf)(itertools.chain(*column))
        if any(x.shape != (n, *leaf.shape[1:]) for x, (_, n) in zip(column, batches, strict=True)):
            raise ValueError("the batches differ in shape")
        return torch.cat(column) if torch.is_tensor(leaf) else np.concatenate(column)

    return _map(first, join, rows)


def volume(batch: Any) -> int:
    """Return how many numbers a batch holds."""
    return sum(leaf.numel() if isinstance(leaf, Tensor) else leaf.size for leaf in leaves(batch).values())


def size_in_bytes(batch: Any) -> int:
    """Return the memory that a batch's arrays take."""
    arrays = leaves(batch).values()
    return sum(x.nbytes if isinstance(x, np.ndarray) else _stored(x).numel() * x.itemsize for x in arrays)


def _stored(tensor: Tensor) -> Tensor:
    return tensor.coalesce().values() if tensor.is_sparse else tensor


def _shape(leaf: Any) -> Sequence[int]:
    if isinstance(leaf, Tensor) and leaf.is_nested:
        return ()
    return leaf.shape if isinstance(leaf, ARRAYS) else (len(leaf),)


def _rows_of(shapes: Iterable[Sequence[int]], items: int | None) -> int | None:
    """Guess a batch's rows from its shapes. A `collate_fn` may make several rows of an item, or drop some items."""
    shapes = [shape for shape in shapes if shape]
    if items and (any(shape[0] == items for shape in shapes) or all(items in shape[:2] for shape in shapes)):
        return items
    lengths = [shape[axis] for axis in (0, 1) for shape in shapes if len(shape) > axis]
    common = next((length for length in lengths if all(length in shape[:2] for shape in shapes)), None)
    return common if common is not None else items or min((s[0] for s in shapes if len(s) == 1), default=None)


class RowCounter:
    """Counts the rows of batches that look like `example`, which was made of `items` items if that is known.

    Attributes:
        rows: those of the example.
    """

    def __init__(self, example: Any, items: int | None) -> None:
        if items is None and isinstance(example, list) and not leaves(example):  # texts, say
            items = len(example) if isinstance(example[0], str) else len(example[0])
        shapes = {path: _shape(leaf) for path, leaf in leaves(example, items).items()}
        rows = _rows_of(shapes.values(), items)
        axes = [(path, axis) for axis in (0, 1) for path in sorted(shapes, key=lambda path: len(shapes[path]))]
        self._anchor = next(((path, axis) for path, axis in axes if tuple(shapes[path][axis:][:1]) == (rows,)), None)
        self.rows, self._row_an_item = 1 if rows is None else rows, rows == items

    def __call__(self, batch: Any, items: int | None = None, cuttable: bool = True) -> int:
        """Return the rows of a batch of `items` items. Its shapes are trusted only if it is known to be `cuttable`."""
        if self._anchor is None or (items and self._row_an_item and not cuttable):
            return items or self.rows
        path, axis = self._anchor
        try:
            for key in path:
                batch = batch[key] if isinstance(batch, (*_SEQUENCES, dict)) else (_fields(batch) or {})[key]
            return _shape(batch)[axis]
        except (LookupError, TypeError):  # it does not look like the example
            return items or self.rows
