"""Finds the state that a piece of the user's code can reach, without running it.

A module owns all that hangs on it. Beyond that lie the Trainer, the data, classes, closures and globals, most of which
a step never touches and some of which are huge. There an attribute is followed only if the code mentions its name.
So is one of the module's own that holds bulky data, such as a replay buffer.
"""

import argparse
import ctypes
import enum
import io
import logging
import pathlib
import site
import sys
import sysconfig
import threading
import types
import weakref
from array import array
from collections import ChainMap, OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_vp.probing import internals
from lightning_vp.probing.generators import GENERATORS

ATOMS = (
    *(type(None), bool, int, float, complex, str, bytes, range, slice, type, pathlib.PurePath, weakref.ref),
    *(np.generic, np.dtype, torch.dtype, torch.device),
)
MISSING: Any = object()

_FRAMEWORKS = sys.stdlib_module_names | {"torch", "numpy", "lightning", "lightning_fabric", "pytorch_lightning"}
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"), "<frozen")
_PLAIN = (argparse.Namespace, types.SimpleNamespace, UserDict, UserList, ChainMap)
#: torch's own machinery keeps itself consistent, which a restore from outside would spoil.
_MACHINERY = (
    "torch._",
    "torch.distributed.",
    "torch.cuda",
    "torch.fx",
    "torch.jit",
    "torch.autograd",
    "torch.profiler",
)
# Classes go by name here, since each of Lightning's packages has its own and some are costly to import.
_OUTER = {"Trainer", "LightningDataModule", "Callback", "Optimizer", "DataLoader", "Dataset", "Sampler"}
_WRITERS = {"Logger", "SummaryWriter", "writer"}
_CHANNELS = {"Queue", "SimpleQueue", "socket", "Executor", "_ConnectionBase", "Connection", "Cursor"}
_MEMORY = {"SynchronizedBase", "_SimpleCData"}
_LOCKS = (type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.Thread)
#: The Trainer's properties that lead to the user's objects, by the names under which code gets at them.
_TRAINER = {
    **{name: name for name in ("train_dataloader", "val_dataloaders", "optimizers", "lr_scheduler_configs")},
    "lr_schedulers": "lr_scheduler_configs",
}
#: Python calls these without the code's naming them.
_IMPLICIT = {
    *("forward", "backward", "__call__", "__getattr__", "__getitem__", "__setitem__", "__delitem__", "__contains__"),
    *("__iter__", "__next__", "__len__", "__enter__", "__exit__", "__add__", "__iadd__", "__ior__", "__setattr__"),
}
#: What torch's optimizers and schedulers get at when code calls these, since torch's own code is not read.
_IMPLIED = dict.fromkeys(
    ("step", "load_state_dict", "add_param_group"), frozenset({"optimizer", "param_groups", "state"})
)
#: Outside the module, longer containers are the samples themselves. They are saved, and their items are not.
_LONGEST_SEARCHED = 10_000
_STORES = (list, deque, dict, OrderedDict, defaultdict)
#: A shorter container of data is searched like any other. Of a longer one, so many items at each end are looked at.
_SHORTEST_STORE, _INSPECTED = 256, 16
_BULKY_NUMBERS = 1 << 18
#: Code that mentions one of these may get at an attribute without naming it.
_REFLECTION = {"getattr", "vars", "__dict__", "attrgetter", "__getattribute__", "exec", "deepcopy"}
#: Outside the module, larger arrays are the data too. They are guarded and not copied.
_LARGEST_COPIED = 64 << 20


@cache
def slots_of(cls: type) -> dict[str, Any]:
    """Return the descriptors of a class's `__slots__`, by name."""
    members = (vars(base).items() for base in cls.__mro__ if "__slots__" in vars(base))
    return {name: slot for items in members for name, slot in items if isinstance(slot, types.MemberDescriptorType)}


def _package(item: Any) -> str:
    return str(item.__module__).partition(".")[0]


@cache
def _kind(cls: type) -> str:
    """Say how instances of `cls` are treated."""
    plain: list[tuple[Any, str]] = [
        (type, "class"),
        ((*ATOMS, enum.Enum), "atom"),
        (Tensor, "tensor"),
        (np.ndarray, "array"),
        ((dict, list, set, deque), "container"),
        ((tuple, frozenset), "frozen"),
        (nn.Module, "module"),
        (tuple(GENERATORS), "generator"),
        (types.FunctionType, "function"),
        ((types.MethodType, types.BuiltinMethodType, partial, property, staticmethod, classmethod), "wrapper"),
        (types.ModuleType, "namespace"),
        ((logging.Logger, io.IOBase), "writer"),
        ((array, bytearray, ctypes.Array), "memory"),
        (threading.Thread, "opaque"),  # what changes in it is its own doing
        (_PLAIN, "object"),
    ]
    for classes, kind in plain:
        if issubclass(cls, classes):
            return kind
    if any(_package(base) == "lightning_vp" for base in cls.__mro__):
        return "opaque"
    inherited = {base.__name__ for base in cls.__mro__ if _package(base) in _FRAMEWORKS}
    for names, kind in ((_OUTER, "outer"), (_WRITERS, "writer"), (_CHANNELS, "channel"), (_MEMORY, "memory")):
        if inherited & names:
            return kind
    own = _package(cls) not in _FRAMEWORKS or cls.__name__ == "LRSchedulerConfig"
    if own and hasattr(cls, "__array__") and hasattr(cls, "__deepcopy__"):
        return "table"
    has_attributes = cls.__dictoffset__ or slots_of(cls)
    if issubclass(cls, Iterator) and not (own and has_attributes):
        return "channel"
    torchs = _package(cls) == "torch" and not f"{cls.__module__}.".startswith(_MACHINERY)
    return "object" if has_attributes and (own or torchs) else "opaque"


@cache
def _names_in(code: types.CodeType) -> frozenset[str]:
    """Return the attributes and globals that a function mentions, as names or as strings."""
    inner = (_names_in(x) if isinstance(x, types.CodeType) else [x] * isinstance(x, str) for x in code.co_consts)
    return frozenset(code.co_names).union(*inner)


def is_installed(path: str | None) -> bool:
    """Say whether a file belongs to Python or to an installed library, also in another environment on the path."""
    return path is not None and (path.startswith(_INSTALLED) or "site-packages" in path or "dist-packages" in path)


def _is_data(item: Any, depth: int = 3) -> bool:
    """Say whether an item holds nothing that a probe must find: no module, trained tensor, function or the like."""
    if isinstance(item, Tensor):
        return not (item.requires_grad or isinstance(item, nn.Parameter))
    if item is None or isinstance(item, int | float | str | bytes) or hasattr(item, "__array__"):
        return True
    held = item.values() if isinstance(item, dict) else item if isinstance(item, list | tuple) else None
    if held is None and hasattr(item, "__dict__") and not callable(item):
        held = vars(item).values()
    return held is not None and depth > 0 and all(_is_data(x, depth - 1) for x in islice(held, _INSPECTED))


def _is_store(container: Any) -> bool:
    """Say whether a container is long, and its first and last items are data that could be changed in place."""
    if type(container) not in _STORES or len(container) < _SHORTEST_STORE:
        return False
    items = container.values() if isinstance(container, dict) else container
    ends = [*islice(items, _INSPECTED), *islice(reversed(items), _INSPECTED)]
    return all(map(_is_data, ends)) and not all(isinstance(x, int | float | str | None) for x in ends)


def _is_bulky(value: Any) -> bool:
    """Say whether a value is a large array or a long container of data."""
    if isinstance(value, Tensor | np.ndarray):
        return (
            type(value) in (Tensor, np.ndarray)
            and (value.numel() if isinstance(value, Tensor) else value.size) > _BULKY_NUMBERS
            and _is_data(value)
        )
    if type(value) not in (*_STORES, set) or len(value) < _SHORTEST_STORE:
        return False
    return all(map(_is_data, islice(value.values() if isinstance(value, dict) else value, _INSPECTED)))


def _code_is_read(item: object) -> bool:
    """Say whether all methods that might get at an object's own attributes are searched. A framework's are not."""
    bases = [type(item)] if isinstance(item, nn.Module) else type(item).__mro__
    return all(_package(base) not in _FRAMEWORKS - {"builtins", "abc", "typing"} for base in bases)


@dataclass(frozen=True)
class Binding:
    """One name in a dict, a class, a closure or an object with slots, where its neighbours are not ours to touch."""

    owner: Any
    name: str

    def get(self) -> Any:
        """Return its value, or `MISSING`."""
        if isinstance(self.owner, dict | type):
            return (self.owner if isinstance(self.owner, dict) else vars(self.owner)).get(self.name, MISSING)
        try:
            return object.__getattribute__(self.owner, self.name)
        except (AttributeError, ValueError):  # an empty slot or cell
            return MISSING

    def set(self, value: Any) -> None:
        """Bind it, or unbind it with `MISSING`."""
        owner = self.owner
        if isinstance(owner, dict):
            owner.pop(self.name) if value is MISSING else owner.update({self.name: value})
        else:
            base: Any = type if isinstance(owner, type) else object
            base.__delattr__(owner, self.name) if value is MISSING else base.__setattr__(owner, self.name, value)


class Reach:
    """What can be reached from `roots` by code that starts in the methods `entries`.

    Attributes:
        containers: dicts, lists, sets and deques, with the `__dict__` of each object.
        stores: by id, the long containers of data among those, whose items have not been searched.
        outside: the objects of which only some names are followed.
        tables: data frames and the like, which can only be copied whole.
        writers: files and loggers.
        channels: iterators, queues and connections, from which nothing can be taken and put back.
        guarded: what cannot be saved: large arrays outside the module, raw memory, and what other threads may use.
        opaque: everything else that was found, and is not the finder's own.
    """

    def __init__(self, roots: Iterable[object], entries: Collection[str]) -> None:
        self.modules: list[nn.Module] = []
        self.tensors: list[Tensor] = []
        self.arrays: list[np.ndarray] = []
        self.generators: list[Any] = []
        self.containers: list[Any] = []
        self.stores: dict[int, Any] = {}
        self._pinned: set[int] = set()
        self.outside: list[Any] = []
        self.bindings: list[Binding] = []
        self.tables: list[Any] = []
        self.writers: list[Any] = []
        self.channels: list[Any] = []
        self.guarded: list[Any] = []
        self.opaque: list[Any] = []
        self._names = {*_IMPLICIT, *entries}
        # Each entry is a namespace, the owner of its bindings if they are to be saved, and the names followed so far.
        self._gates: list[tuple[Any, Any, set[str]]] = []
        self._seen: dict[int, object] = {}
        self._outside = False
        self._bulky: list[tuple[str, object]] = []
        inside = list(roots)
        while inside:
            self._outside = False
            self._walk(inside)
            self._outside = True
            while found := self._open_gates():
                self._walk(found)
            any_name = bool(self._names & _REFLECTION)
            inside = [x for name, x in self._bulky if (any_name or name in self._names) and id(x) not in self._seen]

    def _walk(self, pending: list[Any]) -> None:
        while pending:
            item = pending.pop()
            kind = _kind(type(item))  # type: ignore[arg-type]
            if kind == "container" and not item:
                self.containers.append(item)
            elif kind != "atom" and id(item) not in self._seen:
                self._seen[id(item)] = item
                pending.extend(getattr(self, f"_{kind}")(item))

    def _gate(self, namespace: Any, owner: Any = None) -> Iterable[object]:
        self._gates.append((namespace, owner, set()))
        return ()

    def _open_gates(self) -> list[Any]:
        found = []
        for namespace, owner, followed in self._gates:
            for name in sorted((namespace.keys() & self._names) - followed):
                followed.add(name)
                found.append(namespace[name])
                if owner is not None and not isinstance(found[-1], types.FunctionType):
                    self.bindings.append(Binding(owner, name))
        return found

    def _container(self, container: Any) -> Iterable[object]:
        self.containers.append(container)
        if id(container) not in self._pinned and _is_store(container):
            self.stores[id(container)] = container
            return ()
        items = self._items(container.values() if isinstance(container, dict) else container)
        items = items if isinstance(container, dict | list) else self._pin(items)
        return items if type(container) in (dict, list) else [*items, getattr(container, "__dict__", None) or None]

    def _pin(self, held: Iterable[Any]) -> Iterable[object]:
        """Have these searched however long they are, since no stand-in can be put in their place."""
        for item in held:
            self._pinned.add(id(item))
            if self.stores.pop(id(item), None) is not None:
                del self._seen[id(item)]
            yield item

    def _frozen(self, items: Collection[object]) -> Iterable[object]:
        return self._pin(self._items(items))

    def _items(self, items: Collection[object]) -> Iterable[object]:
        if len(items) > _LONGEST_SEARCHED and (
            self._outside or all(issubclass(t, ATOMS) for t in set(map(type, items)))
        ):
            return ()
        return items

    def _class(self, cls: type) -> Iterable[object]:
        if _package(cls) not in _FRAMEWORKS:
            self._gate(vars(cls), cls)
        return cls.__bases__

    def _namespace(self, module: types.ModuleType) -> Iterable[object]:
        path = vars(module).get("__file__")
        own = path and not is_installed(path) and module.__name__.partition(".")[0] not in _FRAMEWORKS
        return self._gate(vars(module), vars(module)) if own else ()

    def _wrapper(self, wrapper: Any) -> Iterable[object]:
        parts = ("__self__", "__func__", "func", "args", "keywords", "fget", "fset")
        return self._pin(getattr(wrapper, part, None) for part in parts)

    def _function(self, function: types.FunctionType) -> Iterable[object]:
        if not self._outside:  # what it refers to is not the module's own
            del self._seen[id(function)]
            return self._gate({"forward": function})
        package = str(function.__globals__.get("__name__")).partition(".")[0]
        if package in _FRAMEWORKS or package == "lightning_vp":
            return [vars(function).get("__wrapped__")]
        names, scope = _names_in(function.__code__), function.__globals__
        self._names.update(names, *(implied for name, implied in _IMPLIED.items() if name in names))
        bindings = [Binding(cell, "cell_contents") for cell in function.__closure__ or ()]
        used = sorted(scope.keys() & names)
        if is_installed(function.__code__.co_filename):  # a library's globals are its caches and registries
            used = [name for name in used if isinstance(scope[name], tuple(GENERATORS))]
        bindings += [Binding(scope, name) for name in used]
        self.bindings += bindings
        return [
            *(binding.get() for binding in bindings),
            function.__defaults__,
            function.__kwdefaults__,
            vars(function),
        ]

    def _attributes(self, item: object) -> Iterable[object]:
        """Follow all of an object's attributes, but for those that lead out of it."""
        attributes, slots = getattr(item, "__dict__", {}), [Binding(item, name) for name in slots_of(type(item))]  # type: ignore[arg-type]
        self.containers.append(attributes)
        self.bindings += slots
        inner, leading_out = [type(item), *(slot.get() for slot in slots)], {}
        for name, value in attributes.items():
            if (kind := _kind(type(value))) in ("outer", "table") or (kind == "object" and _is_shared(value)):  # type: ignore[arg-type]
                leading_out[name] = value
            elif kind != "atom" and not self._outside and _is_bulky(value) and _code_is_read(item):
                self._bulky.append((name, value))
            elif kind != "atom":
                inner.append(value)
        if leading_out:
            self.opaque += leading_out.values()
            self._gate(leading_out)
        return inner

    def _module(self, module: nn.Module) -> Iterable[object]:
        self.modules.append(module)
        scripted = isinstance(module, torch.jit.ScriptModule)  # which keeps these outside Python
        held = [*module.children(), *module.parameters(False), *module.buffers(False)] if scripted else []
        return [*self._attributes(module), *self._pin(internals.own_tables(module)), *held]

    def _object(self, item: object) -> Iterable[object]:
        if _is_shared(item):
            self.guarded.append(item)
            return ()
        library = is_installed(getattr(sys.modules.get(type(item).__module__), "__file__", None))
        if self._outside and library and hasattr(item, "__dict__") and _package(type(item)) not in _FRAMEWORKS:
            return self._outer(item)
        return self._attributes(item)

    def _outer(self, item: Any) -> Iterable[object]:
        self.outside.append(item)
        self._gate(vars(item), vars(item))
        if "Trainer" in (base.__name__ for base in type(item).__mro__):
            self._gate({name: getattr(item, attribute) for name, attribute in _TRAINER.items()})
        return [type(item)]

    def _tensor(self, tensor: Tensor) -> Iterable[object]:
        large = self._outside and not tensor.requires_grad and tensor.numel() * tensor.itemsize > _LARGEST_COPIED
        (self.guarded if large else self.tensors).append(tensor)
        wraps = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__  # its attributes are its values
        return () if wraps else [vars(tensor)]

    def _array(self, values: np.ndarray) -> Iterable[object]:
        if values.flags.writeable:
            large = isinstance(values, np.memmap) or (self._outside and values.nbytes > _LARGEST_COPIED)
            (self.guarded if large else self.arrays).append(values)
        return ()

    def _table(self, table: object) -> Iterable[object]:
        self.tables.append(table)
        return ()

    def _memory(self, memory: Any) -> Iterable[object]:
        self.guarded.append(memory.get_obj() if hasattr(memory, "get_obj") else memory)
        return ()

    def _generator(self, generator: object) -> Iterable[object]:
        self.generators.append(generator)
        return ()

    def _writer(self, writer: Any) -> Iterable[object]:
        reads = isinstance(writer, io.IOBase) and not writer.closed and writer.readable()
        (self.channels if reads else self.writers).append(writer)
        return ()

    def _channel(self, channel: object) -> Iterable[object]:
        self.channels.append(channel)
        return ()

    def _opaque(self, item: object) -> Iterable[object]:
        self.opaque.append(item)
        return ()


def _is_shared(item: object) -> bool:
    """Say whether an object may be in use on another thread, where a restore would undo real work."""
    return any(isinstance(value, _LOCKS) for value in getattr(item, "__dict__", {}).values())
