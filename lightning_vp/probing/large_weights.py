"""Weights too large to copy for a probe. Each is saved only just before it is written, and widened in parts."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_vp.core.space import storage_of
from lightning_vp.probing import internals
from lightning_vp.probing.environment import shadowed_on_class

#: Below so many bytes in all, a copy costs less than a look at every operator.
_LEAST_FROZEN, LEAST_TRAINED = 2 << 20, 4 << 20
#: Smaller buffers are always copied, since most of those are statistics that every step changes.
_LEAST_BUFFER = 1 << 14
#: A product widens this share of the frozen numbers at a time, but no fewer than the second.
_BLOCK_SHARE, _LEAST_BLOCK = 0.01, 1 << 15
_LOOKUPS = ("embedding", "index_select", "index", "gather")


def size_of(tensors: Iterable[Tensor]) -> int:
    """Return the bytes that tensors take."""
    return sum(tensor.numel() * tensor.itemsize for tensor in tensors)


def among(parameters: Iterable[Tensor], buffers: Iterable[Tensor], written: Collection[int]) -> list[Tensor]:
    """Return the frozen tensors that are not to be copied. Those whose ids are in `written` are known to change."""
    candidates = [*parameters, *(buffer for buffer in buffers if buffer.numel() >= _LEAST_BUFFER)]
    found = list({id(tensor): tensor for tensor in candidates if id(tensor) not in written}.values())
    return found if size_of(found) >= _LEAST_FROZEN else []


def _memory(tensor: Tensor) -> object:
    """Return what is the same for all views of one tensor. Those that hide their memory go by their class."""
    try:
        return internals.local_part(tensor).untyped_storage().data_ptr() or type(tensor)
    except RuntimeError:
        return type(tensor)


def is_half_matrix(tensor: Tensor) -> bool:
    """Say whether a frozen tensor is one that operators can widen as they use it."""
    plain = type(tensor) in (Tensor, nn.Parameter)
    return plain and tensor.ndim > 1 and tensor.dtype in (torch.float16, torch.bfloat16)


class Warden:
    """Looks at every operator that runs inside `watching`.

    Args:
        dtype: operators see the half-precision matrices among `frozen` in this type, if it is given.

    Attributes:
        written: the ids of the frozen tensors that have been written.
    """

    def __init__(self, frozen: Sequence[Tensor], dtype: torch.dtype | None) -> None:
        self._frozen, self._dtype = frozen, dtype
        self._coarse = set(map(_memory, filter(is_half_matrix, frozen))) if dtype else set()
        self._block = max(int(_BLOCK_SHARE * sum(tensor.numel() for tensor in frozen)), _LEAST_BLOCK)
        self._saved: dict[object, list[tuple[Tensor, Tensor]]] = {}
        self._inside = False
        self.written: set[int] = set()
        self.watch(())

    def watch(self, trained: Iterable[Tensor]) -> None:
        """Look after these too, in the memory that they now have."""
        self._watched: dict[object, list[tuple[int, Tensor]]] = {}
        for tensor in (*self._frozen, *trained):
            self._watched.setdefault(_memory(tensor), []).append((id(tensor), storage_of(tensor)))

    def __bool__(self) -> bool:
        return bool(self._watched)

    @property
    def touched(self) -> bool:
        """Whether there is anything to restore."""
        return bool(self._saved)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Run code that may write to the tensors, or compute with them."""
        if self._inside or not self:
            yield
            return

        def numpy(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:  # what NumPy writes passes no operator
            self._save(tensor)
            return to_array(tensor, *args, **kwargs)

        to_array, self._inside = Tensor.numpy, True
        mode = internals.BeforeEachWrite(self._save, self._widened if self._coarse else None)
        try:
            with shadowed_on_class(Tensor, "numpy", numpy), mode:
                yield
        finally:
            self._inside = False

    def _save(self, tensor: Tensor) -> None:
        if (memory := _memory(tensor)) in self._watched and memory not in self._saved:
            self._saved[memory] = [(values, values.clone()) for _, values in self._watched[memory]]
            self.written.update(key for key, _ in self._watched[memory])

    def restore(self) -> None:
        """Undo all writes."""
        with torch.inference_mode():
            for pairs in self._saved.values():
                for values, saved in pairs:
                    values.copy_(saved)
        self._saved.clear()

    def _is_coarse(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.itemsize == 2 and _memory(value) in self._coarse

    def _widened(self, name: str, operator: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name == "_to_copy" or not any(map(self._is_coarse, args)):
            return operator(*args, **kwargs)
        if name in _LOOKUPS:
            return operator(*args, **kwargs).to(self._dtype)
        if name == "bmm":
            return torch.stack([self._product(left, right) for left, right in zip(*args, strict=True)])
        if name in ("mm", "addmm"):
            product = self._product(*args[-2:])
            if name == "addmm":
                product.mul_(kwargs.get("alpha", 1)).add_(args[0], alpha=kwargs.get("beta", 1))
            return product
        return operator(*(x.to(self._dtype) if self._is_coarse(x) else x for x in args), **kwargs)

    def _product(self, left: Tensor, right: Tensor) -> Tensor:
        """Multiply two matrices, of which a frozen one is widened a block at a time."""
        if self._is_coarse(left) and not self._is_coarse(right):
            return self._product(right.T, left.T).T.contiguous()
        rows, width = left.to(self._dtype), max(self._block // max(len(right), 1), 1)
        product = rows.new_empty(len(rows), right.shape[1])
        for part, columns in zip(product.split(width, 1), right.split(width, 1), strict=True):
            part.copy_(rows @ columns.to(self._dtype))
        return product
