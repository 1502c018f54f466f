"""Stand-ins for long containers of data, such as a replay buffer. A pass pays only for the items that it touches."""

from collections import defaultdict, deque
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

from lightning_vp.probing import batches

#: These hand out no item, or only the one that they are asked for.
_WRITING = ("append", "appendleft", "extend", "insert", "clear", "rotate", "move_to_end", "__delitem__", "__setitem__")
_TAKING = ("pop", "popleft", "popitem")
_READING_ALL = (
    *("__iter__", "__reversed__", "__add__", "__mul__", "__iadd__", "__or__", "__ior__", "__copy__", "__reduce_ex__"),
    *("copy", "values", "items", "sort", "reverse", "remove", "update"),
)


class Store:
    """Holds the original's items until one is asked for, and from then on a copy of that one.

    Attributes:
        touched: whether it may differ from the original.
    """

    base: Any

    def open(self, original: Any) -> "Store":
        """Stand in for `original`."""
        self._original, self.touched = original, True
        self.rewind()
        return self

    def rewind(self) -> None:
        """Hold what the original does."""
        if self.touched:
            self.base.clear(self)
            getattr(self.base, "update" if issubclass(self.base, dict) else "extend")(self, self._original)
        self._own.clear()
        self.touched = False

    @cached_property
    def _own(self) -> dict[int, Any]:
        """The items that are copies already, by id."""
        return {}

    def _copy_of(self, item: Any) -> Any:
        if id(item) not in self._own:
            item = batches.clone(item)
            self._own[id(item)] = item
        self.touched = True
        return item

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return [self[index] for index in range(*key.indices(self.base.__len__(self)))]
        self.base.__setitem__(self, key, item := self._copy_of(self.base.__getitem__(self, key)))
        return item


def _writing(method: Callable[..., Any]) -> Callable[..., Any]:
    def write(self: Any, *args: Any, **kwargs: Any) -> Any:
        self.touched = True
        self._own.update({id(item): item for item in args[-1:]})  # what the step has stored is its own
        return method(self, *args, **kwargs)

    return write


def _taking(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: self._copy_of(method(self, *args, **kwargs))


def _looking_up(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, key, *default: self[key] if key in self else _writing(method)(self, key, *default)


def _reading_all(method: Callable[..., Any]) -> Callable[..., Any]:
    def read(self: Any, *args: Any, **kwargs: Any) -> Any:
        for key in list(self.base.keys(self)) if issubclass(self.base, dict) else range(len(self)):
            self[key]
        return method(self, *args, **kwargs)

    return read


@cache
def _store_class(base: Any) -> type:
    groups = {_WRITING: _writing, _TAKING: _taking, ("get", "setdefault"): _looking_up, _READING_ALL: _reading_all}
    methods = {
        name: wrap(getattr(base, name)) for names, wrap in groups.items() for name in names if hasattr(base, name)
    }
    return type(base.__name__, (Store, base), {"base": base, **methods})


def stand_in_for(container: Any) -> Store:
    """Return a container of a subclass of the same kind, through which none of the original's items can be changed."""
    settings: list[Any] = [[], container.maxlen] if isinstance(container, deque) else []
    settings = [container.default_factory] if isinstance(container, defaultdict) else settings
    return _store_class(container.__class__)(*settings).open(container)
