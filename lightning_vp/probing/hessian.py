"""Hessian-vector products: by double backward where that is available and right, else by finite differences."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_vp.core.space import ParameterSpace, cast_like
from lightning_vp.probing.passes import Passes
from lightning_vp.probing.pieces import Piece, count_of
from lightning_vp.probing.terms import graph_nodes

Product = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class HessianMethod:
    """One way to a product. `step` is the finite difference's length per coordinate, relative to the weights' RMS."""

    name: str
    dtype: torch.dtype
    step: float | None


DOUBLE_BACKWARD = HessianMethod("double backward", torch.float32, None)
#: So short a step crosses almost no ReLU kink, and so matches double backward.
FINE_DIFFERENCES = HessianMethod("finite differences in float64", torch.float64, 1e-8)
#: Rounding forces a step that crosses kinks, so this includes the curvature that they add.
COARSE_DIFFERENCES = HessianMethod("finite differences", torch.float32, 1e-2)


def hessian_product(passes: Passes, piece: Piece, method: HessianMethod) -> Product:
    """Return v ↦ Hv for the mean loss on `piece`. `passes` must have been opened with `method.dtype`."""
    return _double_backward(passes, piece) if method.step is None else _differences(passes, piece, method.step)


def mean_product(passes: Passes, pieces: Sequence[Piece], method: HessianMethod, vector: Tensor) -> Tensor:
    """Return Hv for the mean loss over `pieces`, holding one piece's graph at a time."""
    products = (hessian_product(passes, piece, method)(vector) * piece.total for piece in pieces)
    return sum(products, torch.zeros_like(vector)) / count_of(pieces)


def _double_backward(passes: Passes, piece: Piece) -> Product:
    space, parameters = passes.space, passes.sandbox.parameters
    live = [index for index, p in enumerate(parameters) if p.requires_grad]
    inputs = [parameters[index] for index in live]
    with sdpa_kernel(SDPBackend.MATH):
        loss = passes.loss(piece) * (piece.size / piece.total)
        if not loss.requires_grad:
            return lambda vector: passes.ranks.sum(torch.full_like(vector, torch.nan))
        with passes.sandbox.watching():
            gradients = torch.autograd.grad(loss, inputs, create_graph=True, allow_unused=True)
    curved = [(index, g) for index, g in zip(live, gradients, strict=True) if g is not None and g.requires_grad]

    def product(vector: Tensor) -> Tensor:
        parts, result = space.split(vector), dict.fromkeys(range(len(parameters)))
        if curved:
            outputs = [g.to_dense() for _, g in curved]
            directions = [cast_like(parts[index], g) for index, g in curved]
            with sdpa_kernel(SDPBackend.MATH), passes.sandbox.watching():
                second = torch.autograd.grad(outputs, inputs, directions, retain_graph=True, allow_unused=True)
            result.update(zip(live, second, strict=True))
        return passes.ranks.sum(space.flatten(list(result.values())))

    return product


def _differences(passes: Passes, piece: Piece, step: float) -> Product:
    space = passes.space
    reach = step * (passes.sandbox.weight_norm or space.dimension**0.5)

    def product(vector: Tensor) -> Tensor:
        length = reach / (space.norm(vector).item() or 1.0)
        offset = vector.to(torch.promote_types(vector.dtype, passes.sandbox.dtype or vector.dtype)) * length
        change = passes.gradient([piece], offset).sub_(passes.gradient([piece], offset.neg_()))
        return change.div_(2 * length).to(vector.dtype)

    return product


def has_custom_backward(passes: Passes, piece: Piece) -> bool:
    """Say whether the graph holds a Python `autograd.Function`, whose second derivative may be silently missing."""
    return any(passes.ranks.gather(any(isinstance(n, BackwardCFunction) for n in graph_nodes(passes.loss(piece)))))


def agree(space: ParameterSpace, a: Tensor, b: Tensor, tolerance: float) -> bool:
    """Say whether two products are equal to within `tolerance` of their norm."""
    return bool(space.norm(a - b) <= tolerance * space.norm(b))
