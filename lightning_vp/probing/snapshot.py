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
from lightning_vp.probing import internals, large_weights
from lightning_vp.probing.generators import SavedGenerators
from lightning_vp.probing.reach import Reach

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def any_differ(pairs: Iterable[tuple[Tensor, Tensor]]) -> bool:
    """Say whether the tensors of any pair differ in a bit. This waits for each device once."""
    flags: dict[torch.device, list[Tensor]] = {}
    for a, b in pairs:
        if a.is_floating_point() and a.dtype == b.dtype and type(a) is Tensor:
            a, b = (x.view(_INTEGERS[x.itemsize]) for x in (a, b))
        if a.shape != b.shape or (a.is_cpu and not torch.equal(a, b)):
            return True
        if not a.is_cpu:
            flags.setdefault(a.device, []).append((a != b).any())
    return any(bool(torch.stack(each).any()) for each in flags.values())


def needs_writing(tensor: Tensor, value: Tensor) -> bool:
    """Say whether to put `value` back. On a device a needless write costs less than the wait to find that out."""
    return (not tensor.is_cpu and 0 not in tensor.stride()) or any_differ([(tensor, value)])


def is_stale(tensor: Tensor) -> bool:
    """Say whether a tensor's memory has been taken from it, as that of a CUDA graph's earlier output is."""
    try:
        return type(tensor) is Tensor and tensor.layout == torch.strided and tensor.untyped_storage().data_ptr() < 0
    except RuntimeError:
        return True


def has_values(tensor: Tensor) -> bool:
    """Say whether a tensor's values can be copied and compared."""
    empty = tensor.is_meta or tensor.is_nested or nn.parameter.is_lazy(tensor)
    return tensor.layout == torch.strided and not (empty or is_stale(tensor))


class _SavedTensor:
    """Without `copied`, only the memory that it points to is put back, and not what that holds."""

    def __init__(self, tensor: Tensor, copied: bool) -> None:
        self.tensor = tensor
        self.alias = tensor.data
        self.storage = storage_of(tensor)
        self.value = self.storage.clone() if copied else self.storage
        self.requires_grad = tensor.requires_grad
        self.version = internals.version_of(tensor)
        self.copied, self.written = copied, False

    @property
    def moved(self) -> bool:
        return storage_of(self.tensor).data_ptr() != self.storage.data_ptr() or self.tensor.shape != self.alias.shape

    def restore(self, thorough: bool) -> None:
        tensor = self.tensor
        if self.moved:
            tensor.data = self.alias
        if tensor.requires_grad != self.requires_grad:
            tensor.requires_grad_(self.requires_grad)
        # Writes through `.data`, and BatchNorm's, leave the version alone. Only comparing the values finds them.
        if self.copied and not self.written and (thorough or internals.version_of(tensor) != self.version):
            self.written = needs_writing(self.storage, self.value)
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
        for binding, value in self._bindings:
            if binding.get() is not value:
                binding.set(value)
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
        watched: whether there are weights that a `Warden` looks after.
    """

    containers: int = 0
    items: int = 0
    swept: int = 0
    arrays: int = 0
    numbers: int = 0
    written: int = 0
    watched: bool = False


class Snapshot:
    """The state that code starting in the methods `entries` can reach from `roots`.

    Args:
        unsaved: ids of tensors whose values the caller saves itself, or does without.
        written: if this is given, large frozen tensors are not copied, but for those whose ids are in it.

    Attributes:
        uncopied: those large tensors.
    """

    def __init__(
        self,
        roots: Iterable[object],
        entries: Collection[str] = (),
        unsaved: Collection[int] = (),
        written: Collection[int] | None = None,
    ) -> None:
        self.reach = reach = Reach(roots, entries)
        self.structure = Structure(reach)
        self.generators = SavedGenerators(reach.generators)
        tensors = [tensor for tensor in reach.tensors if id(tensor) not in unsaved and has_values(tensor)]
        buffers = {id(x) for module in reach.modules for x in (internals.own_tables(module)[1] or {}).values()}
        frozen = (x for x in tensors if isinstance(x, nn.Parameter)), (x for x in tensors if id(x) in buffers)
        self.uncopied = [] if written is None else large_weights.among(*frozen, written)
        large = set(map(id, self.uncopied))
        self._tensors = [_SavedTensor(tensor, id(tensor) not in large) for tensor in tensors]
        self._arrays = list(map(_SavedArray, reach.arrays))
        self._marks = [(item, _mark(item)) for item in reach.guarded]

    @property
    def extent(self) -> Extent:
        """Its size, and what restoring it has taken so far."""
        reach, items = self.reach, sum(map(len, self.reach.containers))
        swept = items - sum(map(len, reach.stores.values())) * 2 // 3
        copies: list[Any] = [*(x for x in self._tensors if x.copied), *self._arrays]
        sizes = [(math.prod(x.value.shape) * x.value.itemsize // 4, x.written) for x in copies]
        numbers, written = sum(size for size, _ in sizes), sum(size for size, written in sizes if written)
        return Extent(len(reach.containers), items, swept, len(self._tensors) + len(self._arrays), numbers, written)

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
        if self.structure.changed() or any(x.moved for x in self._tensors) or any(x.changed() for x in self._arrays):
            return True
        return any_differ((x.storage, x.value) for x in self._tensors if x.copied)

    def restore_values(self, thorough: bool = True, but: Collection[int] = ()) -> None:
        """Put back the values of arrays. Unless `thorough`, only those known to have been written are.

        Args:
            but: the ids of tensors to leave alone.
        """
        for tensor in self._tensors:
            if id(tensor.tensor) not in but:
                tensor.restore(thorough)
        for array in self._arrays:
            array.restore(thorough)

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
    """Copies of a module's buffers, such as BatchNorm's statistics, taken before an update's first batch.

    Args:
        written: if this is given, large buffers are not copied, but for those whose ids are in it.
    """

    def __init__(self, module: nn.Module, written: Collection[int] | None) -> None:
        slots = [slot for slot in internals.buffer_slots(module) if has_values(slot[2])]
        large = [] if written is None else large_weights.among((), (buffer for _, _, buffer in slots), written)
        self._versions = {id(buffer): (buffer, internals.version_of(buffer)) for buffer in large}
        self._saved = [(holder, name, x.detach().clone()) for holder, name, x in slots if id(x) not in self._versions]

    def _pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Pair each buffer with its saved value. One of another shape is a cache, and is left."""
        current = [(holder[name] if name in holder else None, value) for holder, name, value in self._saved]  # noqa: SIM401
        return [
            (storage_of(now), storage_of(old)) for now, old in current if now is not None and now.shape == old.shape
        ]

    def changed(self) -> bool:
        """Say whether any buffer has changed since."""
        return any(internals.version_of(x) > before for x, before in self._versions.values()) or any_differ(
            self._pairs()
        )

    def undoing(self) -> list[tuple[Tensor, Tensor]]:
        """Return what `load` needs to put the buffers back."""
        return [pair for pair in self._pairs() if needs_writing(*pair)]


def load(pairs: Collection[tuple[Tensor, Tensor]]) -> None:
    """Write values into the tensors that they are paired with."""
    with torch.inference_mode():
        for tensor, value in pairs:
            tensor.copy_(value)
