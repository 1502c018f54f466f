"""The space of the trained parameters. A vector in it is one flat tensor: this process's shard, if they are sharded."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lightning_vp.core.devices import widest
from lightning_vp.core.ranks import Ranks

_CHUNK = 1 << 18


def is_sharded(tensor: Tensor) -> bool:
    """Say whether `tensor` is a DTensor, without paying for that class's import."""
    return hasattr(tensor, "placements")


def storage_of(tensor: Any) -> Tensor:
    """Return this process's values of `tensor`, with a complex number as a pair of reals on a last axis.

    Writes to the result bypass autograd and its version counters.
    """
    data = tensor.detach().to_local().data if is_sharded(tensor) else tensor.data
    return torch.view_as_real(data.conj() if data.is_conj() else data) if data.is_complex() else data


def cast_like(part: Tensor, tensor: Tensor) -> Tensor:
    """Return one parameter's part of a vector in the type of `tensor`, real or complex."""
    return (torch.complex(*part.unbind(-1)) if tensor.is_complex() else part).to(tensor.dtype)


def dense(gradient: Tensor) -> Tensor:
    """Return this process's values of a gradient, which may be sparse and uncoalesced."""
    return storage_of(gradient.to_dense() if gradient.is_sparse else gradient.resolve_conj())


def _dot(a: Tensor, b: Tensor) -> Tensor:
    """BLAS adds in sequence, so long vectors are cut up to keep the rounding error down."""
    if len(a) <= _CHUNK:
        return a.dot(b)
    return torch.stack(list(map(torch.dot, a.split(_CHUNK), b.split(_CHUNK)))).sum()


class ParameterSpace:
    """Names, shapes and optimizer groups of the parameters, with every reduction and random draw over them.

    Attributes:
        dtype: that of a vector.
        wide: that of every sum over coordinates, which is float64 where the device has it.
        size: the length of a vector on this process.
        shapes: each parameter's shape over all shards, as real numbers.
        dimension: d, the number of those.
    """

    def __init__(
        self, parameters: Mapping[str, Tensor], groups: Sequence[int] | None = None, ranks: Ranks | None = None
    ) -> None:
        self.names = list(parameters)
        self.parameters = list(parameters.values())
        self.groups = list(groups or [0] * len(self.names))
        self.sharded = any(map(is_sharded, self.parameters))
        self._shards = ranks if ranks and self.sharded else Ranks()
        self.device = self.parameters[0].device
        double = any(p.dtype in (torch.float64, torch.complex128) for p in self.parameters)
        self.dtype, self.wide = torch.float64 if double else torch.float32, widest(self.device)
        self.shapes = [torch.Size([*p.shape, 2]) if p.is_complex() else p.shape for p in self.parameters]
        self._shapes = [storage_of(p).shape for p in self.parameters]
        self._sizes = [shape.numel() for shape in self._shapes]
        self.size = sum(self._sizes)
        self.dimension = sum(shape.numel() for shape in self.shapes)

    @cached_property
    def members(self) -> Tensor:
        """A 0/1 matrix with a row for each parameter and a column for each optimizer group."""
        return torch.nn.functional.one_hot(torch.tensor(self.groups, device=self.device)).to(self.wide)

    def scalar(self, value: float) -> Tensor:
        """Return a number on the device."""
        return torch.full((), value, dtype=self.wide, device=self.device)

    def zeros(self, *leading: int) -> Tensor:
        """Return a zero vector, or a stack of them."""
        return torch.zeros(*leading, self.size, dtype=self.dtype, device=self.device)

    def holds(self, tensor: Tensor) -> bool:
        """Say whether `tensor` is a vector of this space or a stack of them."""
        return tensor.ndim > 0 and tensor.shape[-1] == self.size

    def flatten(self, tensors: Sequence[Tensor | None], dtype: torch.dtype | None = None) -> Tensor:
        """Copy one tensor per parameter into a new vector. None stands for zeros."""
        vector = torch.empty(self.size, dtype=dtype or self.dtype, device=self.device)
        for part, tensor in zip(self.split(vector), tensors, strict=True):
            if tensor is None:
                part.zero_()
            else:
                part.copy_(dense(tensor))
        return vector

    def split(self, vector: Tensor) -> list[Tensor]:
        """Return views of `vector` in the shapes of the parameters."""
        return [part.view(shape) for part, shape in zip(vector.split(self._sizes), self._shapes, strict=True)]

    def weights(self) -> Tensor:
        """Return a copy of the current weights."""
        return self.flatten(self.parameters)

    def spread(self, values: Sequence[Any]) -> Tensor:
        """Return the vector made of one value per parameter: a number, or a tensor of its unsharded shape."""
        vector = self.zeros()
        for index, (part, value) in enumerate(zip(self.split(vector), values, strict=True)):
            value = torch.as_tensor(value, dtype=self.dtype)
            part.copy_(self._own(index, value.reshape(-1)).view_as(part) if value.ndim else value)
        return vector

    def sum(self, vector: Tensor) -> Tensor:
        """Return the sum over all d coordinates. A 0-d tensor stands for a constant vector."""
        if vector.ndim == 0:
            return vector.to(self.wide) * self.dimension
        return self._shards.sum(vector.sum().to(self.wide))

    def max(self, vector: Tensor) -> Tensor:
        """Return the largest coordinate."""
        return vector.to(self.wide) if vector.ndim == 0 else self._shards.max(vector.max().to(self.wide))

    def sums(self, vector: Tensor) -> Tensor:
        """Return one sum per parameter."""
        parts = vector.expand(self.size).split(self._sizes)
        return self._shards.sum(torch.stack([part.sum() for part in parts]).to(self.wide))

    def dot(self, x: Tensor, y: Tensor) -> Tensor:
        """Return x·y."""
        return self.dots(x, y).sum()

    def dots(self, x: Tensor, y: Tensor) -> Tensor:
        """Return each parameter's part of x·y, without forming x⊙y."""
        pairs = zip(x.split(self._sizes), y.to(x.dtype).split(self._sizes), strict=True)
        return self._shards.sum(torch.stack([_dot(a, b) for a, b in pairs]).to(self.wide))

    def norm(self, vector: Tensor) -> Tensor:
        """Return ‖x‖."""
        return self.dot(vector, vector).sqrt()

    def part_norms(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return the norm of this process's part of each tensor."""
        parts = [x if type(x) is Tensor and not (x.is_sparse or x.is_complex()) else dense(x) for x in tensors]
        if self.device.type != "cpu" or self.size < 4 * _CHUNK:
            return torch._foreach_norm(parts, 2, dtype=self.dtype)
        # On the CPU a norm runs on one thread, and a dot product on all.
        flat = [
            x.view(-1) if x.numel() > _CHUNK // 8 and x.dtype == self.dtype and x.is_contiguous() else None
            for x in parts
        ]
        return [
            torch.linalg.vector_norm(x, dtype=self.dtype) if v is None else _dot(v, v).sqrt()
            for x, v in zip(parts, flat, strict=True)
        ]

    def joined(self, part_norms: Tensor) -> Tensor:
        """Return the whole norm from `part_norms` along the last axis."""
        return self._shards.sum(part_norms.square().sum(-1)).to(self.wide).sqrt()

    def norm_of(self, tensors: Sequence[Tensor]) -> Tensor:
        """Return the norm of per-parameter tensors without flattening them."""
        return self.joined(torch.stack(list(self.part_norms(tensors))))

    def chunks(self) -> list[slice]:
        """Return slices that cover a vector, each short enough to widen at no real cost in memory."""
        return [slice(start, start + _CHUNK) for start in range(0, self.size, _CHUNK)]

    def products(self, rows: Tensor, columns: Tensor, divisor: Tensor) -> Tensor:
        """Return rows · diag(1/divisor) · columnsᵀ, for two stacks of vectors."""
        result = rows.new_zeros(len(rows), len(columns), dtype=self.wide)
        for chunk in self.chunks():
            left = rows[:, chunk].to(self.wide)
            right = left if columns is rows else columns[:, chunk].to(self.wide)
            result.addmm_(left, (right / divisor[chunk] if divisor.ndim else right).T)
        return self._shards.sum(result if divisor.ndim else result / divisor)

    def _draw(self, seed: int, fill: Callable[[Tensor, torch.Generator], Tensor]) -> Tensor:
        """Fill a vector parameter by parameter, so that its values do not depend on how the parameters are sharded."""
        generator = torch.Generator(self.device).manual_seed(seed)
        vector = torch.empty(self.size, dtype=self.dtype, device=self.device)
        for index, part in enumerate(vector.split(self._sizes)):
            if self.sharded:
                part.copy_(self._own(index, fill(part.new_empty(self.shapes[index].numel()), generator)))
            else:
                fill(part, generator)
        return vector

    def normal(self, seed: int) -> Tensor:
        """Return a standard normal vector."""
        return self._draw(seed, lambda part, generator: part.normal_(generator=generator))

    def signs(self, seed: int) -> Tensor:
        """Return a vector of independent ±1, made eight at a time from random bytes."""
        bits = torch.arange(256, device=self.device)[:, None] >> torch.arange(8, device=self.device) & 1
        table = (2 * bits - 1).to(self.dtype)

        def fill(part: Tensor, generator: torch.Generator) -> Tensor:
            rows = torch.randint(256, (-(-len(part) // 8),), generator=generator, device=self.device)
            return part.copy_(table.index_select(0, rows).view(-1)[: len(part)])

        return self._draw(seed, fill)

    def export(self, tensor: Tensor) -> Tensor:
        """Return a CPU copy of a state tensor with its shards joined, so that any number of processes can load it."""
        tensor = tensor.detach().to("cpu", copy=True)
        if not (self.sharded and self.holds(tensor)):
            return tensor
        parts = tensor.split(self._sizes, dim=-1)
        return torch.cat([shard for part in parts for shard in self._shards.gather(part.clone())], dim=-1)

    def adopt(self, tensor: Tensor, dimension: int) -> Tensor:
        """Invert `export` from a space of `dimension` coordinates. Coordinates added since then start at zero."""
        if tensor.ndim and tensor.shape[-1] == dimension:
            tensor = torch.nn.functional.pad(tensor, (0, self.dimension - dimension))
            parts = tensor.split([shape.numel() for shape in self.shapes], dim=-1)
            tensor = torch.cat([self._own(index, part) for index, part in enumerate(parts)], dim=-1)
        return tensor.to(self.wide if tensor.dtype == torch.float64 else tensor.dtype).to(self.device, copy=True)

    def _own(self, index: int, whole: Tensor) -> Tensor:
        """Cut this process's rows out of a flattened parameter, as FSDP2 deals them."""
        if not self.sharded:
            return whole
        shape = self.shapes[index]
        start = self._shards.rank * math.ceil(shape[0] / self._shards.size) * shape[1:].numel()
        return whole[..., start : start + self._sizes[index]]


def default_sigma(space: ParameterSpace, updates: int) -> float:
    """Return σ = 0.05·r/√T, where r is the median RMS of the non-zero weight matrices, or 1 if there are none."""
    weights = space.weights()
    squares = space.dots(weights, weights).tolist()
    scales = [
        math.sqrt(square / shape.numel())
        for square, p, shape in zip(squares, space.parameters, space.shapes, strict=True)
        if p.ndim >= 2 and 0 < square < math.inf
    ]
    median = torch.tensor(scales or [1.0], dtype=torch.float64).quantile(0.5).item()
    return 0.05 * median / math.sqrt(updates)
