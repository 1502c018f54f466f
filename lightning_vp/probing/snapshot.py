"""Saves the state that code can reach, and puts back in place whatever has changed."""

import copy
import math
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lightning_vp.core.space import storage_of
from lightning_vp.probing import internals
from lightning_vp.probing.generators import SavedGenerators
from lightning_vp.probing.reach import Reach

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def same_bits(a: Tensor, b: Tensor) -> bool:
    """Say whether two tensors are identical, NaNs included. This waits for the device."""
    if a.is_floating_point() and a.dtype == b.dtype and type(a) is Tensor:
        a, b = (x.view(_INTEGERS[x.itemsize]) for x in (a, b))
    return torch.equal(a, b)


def has_values(tensor: Tensor) -> bool:
    """Say whether a tensor's values can be copied and compared."""
    return tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested or nn.parameter.is_lazy(tensor))


class _SavedTensor:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.alias = tensor.data
        self.storage = storage_of(tensor)
        self.value = self.storage.clone()
        self.requires_grad = tensor.requires_grad
        self.version = internals.version_of(tensor)
        self.written = False

    def changed(self) -> bool:
        return self.tensor.shape != self.alias.shape or not same_bits(storage_of(self.tensor), self.value)

    def restore(self, thorough: bool) -> None:
        tensor = self.tensor
        if storage_of(tensor).data_ptr() != self.storage.data_ptr() or tensor.shape != self.alias.shape:
            tensor.data = self.alias
        if tensor.requires_grad != self.requires_grad:
            tensor.requires_grad_(self.requires_grad)
        # Writes through `.data`, and BatchNorm's, leave the version alone. Only comparing the values finds them.
        if not self.written and (thorough or internals.version_of(tensor) != self.version):
            self.written = not same_bits(self.storage, self.value)
        if self.written:
            with torch.inference_mode():
                self.storage.copy_(self.value)


class _SavedArray:
    def __init__(self, array: np.ndarray) -> None:
        self.array, self.value, self.written = array, array.copy(), False

    def changed(self) -> bool:
        if self.array.dtype.kind in "biuf" and self.array.itemsize <= 8 and type(self.array) is np.ndarray:
            bits = f"u{self.array.itemsize}"
            return not np.array_equal(self.array.view(bits), self.value.view(bits))
        return self.array.tobytes() != self.value.tobytes()

    def restore(self, thorough: bool) -> None:
        self.written = self.written or (thorough and self.changed())
        if self.written:
            np.copyto(self.array, self.value)


def _same(items: Collection[Any], saved: Collection[Any]) -> bool:
    return len(items) == len(saved) and all(map(is_, items, saved))


class Structure:
    """Which object every container and every name held, at one time."""

    def __init__(self, reach: Reach, stores: bool = True) -> None:
        self._stores = reach.stores
        self._empty = [container for container in reach.containers if not container]
        filled = [x for x in reach.containers if x and (stores or id(x) not in reach.stores)]
        self._dicts = [(x, dict(x.items())) for x in filled if isinstance(x, dict)]
        self._sequences = [(x, list(x)) for x in filled if not isinstance(x, dict)]
        # Most passes change nothing, which one sweep over all containers shows far sooner than a look at each.
        self._filled, self._mappings = filled, [x for x, _ in self._dicts]
        self._lengths, self._contents = list(map(len, filled)), list(self._sweep())
        self._keys = [(vars(item), set(vars(item))) for item in reach.outside]
        self._bindings = [(binding, binding.get()) for binding in reach.bindings]

    def _sweep(self) -> Iterator[object]:
        return chain.from_iterable(chain(self._filled, map(dict.values, self._mappings)))

    def held(self) -> Iterator[object]:
        """Yield what the containers that have changed since then held."""
        for container, saved in self._dicts:
            yield from (
                () if id(container) in self._stores or _same(container.values(), saved.values()) else saved.values()
            )
        for container, items in self._sequences:
            yield from () if id(container) in self._stores or _same(container, items) else items
        yield from (value for binding, value in self._bindings if binding.get() is not value)

    def changed(self) -> bool:
        """Say whether any container or name holds something else."""
        return any(self._empty) or any(True for _ in self.held())

    def restore(self, additions: bool = True) -> None:
        """Put everything back, touching only what differs. Without `additions`, the Trainer's new attributes stay."""
        for container in filter(None, self._empty):
            container.clear()
        intact = list(map(len, self._filled)) == self._lengths and all(map(is_, self._sweep(), self._contents))
        for container, saved in () if intact else self._dicts:
            if not (_same(container, saved) and _same(container.values(), saved.values())):
                _restore_dict(container, saved)
        for container, items in () if intact else self._sequences:
            if not _same(container, items):
                container.clear()
                (container.update if isinstance(container, set) else container.extend)(items)
        for attributes, keys in self._keys if additions else ():
            for key in attributes.keys() - keys:
                del attributes[key]
        for binding, value in self._bindings:
            if binding.get() is not value:
                binding.set(value)


def _restore_dict(container: dict[Any, Any], saved: dict[Any, Any]) -> None:
    for key in container.keys() - saved.keys():
        del container[key]
    if list(container) != list(saved):
        container.clear()
    for key, value in saved.items():
        if key not in container or container[key] is not value:
            container[key] = value


def _mark(item: Any) -> object:
    """Return what shows a change to something that cannot be saved."""
    if isinstance(item, Tensor | np.ndarray):
        return str(internals.version_of(item)) if isinstance(item, Tensor) else None
    with suppress(TypeError):
        return zlib.crc32(item)
    sized = (list, dict, set, tuple)
    return [(id(value), len(value) if isinstance(value, sized) else 0) for value in vars(item).values()]


class Extent(NamedTuple):
    """What a snapshot has saved: containers, the items in them, arrays, and the numbers in those.

    Attributes:
        swept: the items that are looked at after each pass.
        written: the numbers that are written back after each.
    """

    containers: int = 0
    items: int = 0
    swept: int = 0
    arrays: int = 0
    numbers: int = 0
    written: int = 0


class Snapshot:
    """The state that code starting in the methods `entries` can reach from `roots`.

    Args:
        unsaved: ids of tensors whose values the caller saves itself, or does without.
    """

    def __init__(self, roots: Iterable[object], entries: Collection[str] = (), unsaved: Collection[int] = ()) -> None:
        self.reach = reach = Reach(roots, entries)
        self.structure = Structure(reach)
        self.generators = SavedGenerators(reach.generators)
        tensors = [tensor for tensor in reach.tensors if id(tensor) not in unsaved and has_values(tensor)]
        self._values: list[_SavedTensor | _SavedArray] = [*map(_SavedTensor, tensors), *map(_SavedArray, reach.arrays)]
        self._marks = [(item, _mark(item)) for item in reach.guarded]

    @property
    def extent(self) -> Extent:
        """Its size, and what restoring it has taken so far."""
        reach, items = self.reach, sum(map(len, self.reach.containers))
        swept = items - sum(map(len, reach.stores.values())) * 2 // 3
        sizes = [(math.prod(value.value.shape) * value.value.itemsize // 4, value.written) for value in self._values]
        written = sum(size for size, written in sizes if written)
        return Extent(len(reach.containers), items, swept, len(sizes), sum(size for size, _ in sizes), written)

    def from_now(self) -> "Snapshot":
        """Return a snapshot that has the same values, and the structure as it now stands, without the stores."""
        later = copy.copy(self)
        later.structure = Structure(self.reach, stores=False)
        return later

    def replace(self, stand_ins: dict[int, Any]) -> None:
        """Put stand-ins, given by the id of the original, in every attribute, entry and variable that holds one."""
        for container in filter(None, self.reach.containers if stand_ins else ()):
            if isinstance(container, dict | list) and id(container) not in self.reach.stores:
                for key, value in list(container.items() if isinstance(container, dict) else enumerate(container)):
                    if id(value) in stand_ins:
                        container[key] = stand_ins[id(value)]
        for binding in self.reach.bindings:
            if id(binding.get()) in stand_ins:
                binding.set(stand_ins[id(binding.get())])

    def changed(self) -> bool:
        """Say whether anything but a generator has changed. This waits for the device."""
        return self.structure.changed() or any(value.changed() for value in self._values)

    def restore_values(self, thorough: bool = True) -> None:
        """Put back the values of arrays. Unless `thorough`, only those known to have been written are."""
        for value in self._values:
            value.restore(thorough)

    def restore(self, thorough: bool = True) -> None:
        """Put everything back."""
        self.structure.restore()
        self.restore_values(thorough)
        self.generators.restore()

    def unrestorable(self) -> str | None:
        """Describe something that has changed since, and that `restore` cannot put back."""
        for item, mark in self._marks:
            if _mark(item) != mark:
                if isinstance(item, Tensor):
                    return f"a tensor of shape {tuple(item.shape)} outside the module, which is too large to copy"
                return f"a {type(item).__name__}, which may be shared with another thread or process"
        return None


class SavedBuffers:
    """Copies of a module's buffers, such as BatchNorm's statistics, taken before an update's first batch."""

    def __init__(self, module: nn.Module) -> None:
        self._saved = [
            (holder, name, buffer.detach().clone())
            for holder, name, buffer in internals.buffer_slots(module)
            if has_values(buffer)
        ]

    def changed(self) -> list[tuple[Tensor, Tensor]]:
        """Pair each buffer that has changed with its saved value. One of another shape is a cache, and is left."""
        current = [(holder[name] if name in holder else None, value) for holder, name, value in self._saved]  # noqa: SIM401
        pairs = [
            (storage_of(now), storage_of(old)) for now, old in current if now is not None and now.shape == old.shape
        ]
        return [(now, old) for now, old in pairs if not same_bits(now, old)]


def load(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Write values into the tensors that they are paired with."""
    with torch.inference_mode():
        for tensor, value in pairs:
            tensor.copy_(value)
