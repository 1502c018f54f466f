"""Saves everything mutable that an object gives access to, and puts it back in place."""

import argparse
import enum
import io
import logging
import random
import sys
import threading
import types
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache, partial
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, Sampler

from lightning_vp.core.space import storage_of
from lightning_vp.probing import internals

_ATOMS = (type(None), bool, int, float, complex, str, bytes, np.generic, enum.Enum, torch.dtype, torch.device, type)
_PLAIN = (nn.Module, LRScheduler, argparse.Namespace, types.SimpleNamespace, UserDict, UserList, ChainMap)
_DATA = (DataLoader, Dataset, Sampler)
_FRAMEWORKS = sys.stdlib_module_names | {"torch", "numpy", "lightning", "pytorch_lightning", "lightning_vp"}
#: An object that holds one of these may be in use on another thread, where a restore would undo real work.
_SHARED = (type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.Thread, io.IOBase)
#: In a data set, longer containers are the samples themselves, and are not searched.
_LONGEST_SEARCHED = 10_000

_GENERATORS: dict[type, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    torch.Generator: (torch.Generator.get_state, torch.Generator.set_state),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    np.random.Generator: (lambda g: g.bit_generator.state, lambda g, state: setattr(g.bit_generator, "state", state)),
    random.Random: (random.Random.getstate, random.Random.setstate),
}


@cache
def _kind(cls: type, data: bool) -> str:
    """Say how instances of `cls` are saved. Objects of the frameworks and of the standard library stay opaque."""
    kinds: list[tuple[Any, str]] = [
        (_ATOMS, "atom"),
        (Tensor, "tensor"),
        (np.ndarray, "array"),
        ((dict, list, set, deque), "container"),
        ((tuple, frozenset), "frozen"),
        (types.MethodType, "method"),
        (_PLAIN, "object"),
        (_DATA, "object" if data else "opaque"),
        ((Optimizer, logging.Logger, random.SystemRandom, io.IOBase), "opaque"),
        (tuple(_GENERATORS), "generator"),
    ]
    for classes, kind in kinds:
        if issubclass(cls, classes):
            return kind
    packages = {base.__module__.partition(".")[0] for base in cls.__mro__}
    if cls.__module__.partition(".")[0] not in _FRAMEWORKS and not packages & {"lightning", "pytorch_lightning"}:
        return "object"
    return "iterator" if issubclass(cls, Iterator) else "opaque"


class _SavedTensor:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.alias = tensor.data
        self.storage = storage_of(tensor)
        self.value = self.storage.clone()
        self.requires_grad = tensor.requires_grad
        self.version = internals.version_of(tensor)
        self.written = False

    def restore(self, thorough: bool) -> None:
        tensor = self.tensor
        if storage_of(tensor).data_ptr() != self.storage.data_ptr() or tensor.shape != self.alias.shape:
            tensor.data = self.alias
        if tensor.requires_grad != self.requires_grad:
            tensor.requires_grad_(self.requires_grad)
        # Writes through `.data`, and BatchNorm's, leave the version alone. Only comparing the values finds them.
        if not self.written and (thorough or internals.version_of(tensor) != self.version):
            self.written = not torch.equal(self.storage, self.value)
        if self.written:
            with torch.inference_mode():
                self.storage.copy_(self.value)


class Snapshot:
    """The state reachable from `roots`: attributes, containers, random generators and the values of arrays.

    Args:
        data: look into loaders, samplers and data sets, and leave the values of arrays alone.
        unsaved: ids of tensors whose values the caller saves itself.

    Attributes:
        tensors, modules, iterators: those that were found.
        unsearched: everything that was found and not looked into.
    """

    def __init__(self, roots: Iterable[object], *, data: bool = False, unsaved: Collection[int] = ()) -> None:
        self.tensors: list[Tensor] = []
        self.modules: list[nn.Module] = []
        self.iterators: list[Iterator[Any]] = []
        self.unsearched: list[object] = []
        self._data, self._unsaved = data, unsaved
        self._empty: list[Any] = []
        self._dicts: list[tuple[dict[Any, Any], dict[Any, Any]]] = []
        self._sequences: list[tuple[Any, list[Any]]] = []
        self._values: list[_SavedTensor] = []
        self._undo: list[Callable[[], object]] = []
        pending: list[Any] = list(roots)
        seen = set()
        while pending:
            item = pending.pop()
            kind = _kind(type(item), data)  # type: ignore[arg-type]
            if kind == "container" and not item:
                self._empty.append(item)
            elif kind != "atom" and id(item) not in seen:
                seen.add(id(item))
                pending.extend(getattr(self, f"_save_{kind}")(item))

    def _save_container(self, container: Any) -> Iterable[object]:
        if isinstance(container, dict):
            self._dicts.append((container, saved := dict(container.items())))
            return self._searched(container, saved.values())
        self._sequences.append((container, items := list(container)))
        return self._searched(container, items)

    def _save_frozen(self, container: Collection[object]) -> Iterable[object]:
        return self._searched(container, container)

    def _searched(self, container: object, items: Collection[object]) -> Iterable[object]:
        if len(items) > _LONGEST_SEARCHED and (self._data or all(issubclass(t, _ATOMS) for t in set(map(type, items)))):
            self.unsearched.append(container)
            return ()
        return items

    def _save_method(self, method: types.MethodType) -> Iterable[object]:
        return (method.__self__,)

    def _save_object(self, item: object) -> Iterable[object]:
        if isinstance(item, nn.Module):
            self.modules.append(item)
            return self._save_container(vars(item))
        slots = {
            slot: slot.__get__(item)
            for base in type(item).__mro__
            if "__slots__" in vars(base)
            for name, slot in vars(base).items()
            if isinstance(slot, types.MemberDescriptorType) and hasattr(item, name)
        }
        attributes = getattr(item, "__dict__", {})
        shared = not isinstance(item, _DATA) and any(isinstance(value, _SHARED) for value in attributes.values())
        if shared or not (attributes or slots or hasattr(item, "__dict__")):
            return self._save_opaque(item)
        self._undo += [partial(slot.__set__, item, value) for slot, value in slots.items()]
        return [attributes, *slots.values()]

    def _save_tensor(self, tensor: Tensor) -> Iterable[object]:
        self.tensors.append(tensor)
        plain = tensor.layout == torch.strided and not (tensor.is_meta or nn.parameter.is_lazy(tensor))
        if plain and not self._data and id(tensor) not in self._unsaved:
            self._values.append(_SavedTensor(tensor))
        return ()

    def _save_array(self, array: np.ndarray) -> Iterable[object]:
        if self._data or not array.flags.writeable or isinstance(array, np.memmap):
            return self._save_opaque(array)
        self._undo.append(partial(np.copyto, array, array.copy()))
        return ()

    def _save_generator(self, generator: object) -> Iterable[object]:
        get_state, set_state = next(access for cls, access in _GENERATORS.items() if isinstance(generator, cls))
        self._undo.append(partial(set_state, generator, get_state(generator)))
        return ()

    def _save_iterator(self, iterator: Iterator[Any]) -> Iterable[object]:
        self.iterators.append(iterator)
        return self._save_opaque(iterator)

    def _save_opaque(self, item: object) -> Iterable[object]:
        self.unsearched.append(item)
        return ()

    def slots_holding(self, ids: Collection[int]) -> list[tuple[Any, Any, int]]:
        """Return (container, key, id) for each attribute, dict entry or list entry that holds one of the objects."""
        entries: list[tuple[Any, Any]] = [(container, saved.items()) for container, saved in self._dicts]
        entries += [
            (container, enumerate(saved)) for container, saved in self._sequences if isinstance(container, list)
        ]
        return [(container, key, id(value)) for container, items in entries for key, value in items if id(value) in ids]

    def restore(self, thorough: bool = True) -> None:
        """Put everything back. Unless `thorough`, only tensors that are known to have been written are compared."""
        for container in filter(None, self._empty):
            container.clear()
        for container, saved in self._dicts:
            if len(container) != len(saved) or not all(map(is_, container, saved)):
                container.clear()
            elif all(map(is_, container.values(), saved.values())):
                continue
            for key, value in saved.items():
                container[key] = value
        for container, items in self._sequences:
            if len(container) != len(items) or not all(map(is_, container, items)):
                container.clear()
                (container.update if isinstance(container, set) else container.extend)(items)
        for tensor in self._values:
            tensor.restore(thorough)
        for undo in self._undo:
            undo()
