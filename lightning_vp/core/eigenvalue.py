"""The extreme eigenvalue of an operator that is known only through its products."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from lightning_vp.core.space import ParameterSpace


def largest_eigenvalue(
    space: ParameterSpace, product: Callable[[Tensor], Tensor], seed: int, tolerance: float = 1e-3, limit: int = 40
) -> Tensor:
    """Return the eigenvalue of largest magnitude, with its sign, by Lanczos iteration in three vectors.

    It stops when the residual is within `tolerance` of the eigenvalue, whose own error is about the square of that.
    """
    vector, previous = space.normal(seed), space.zeros()
    vector /= space.norm(vector)
    tridiagonal = torch.zeros(limit + 1, limit + 1, dtype=torch.float64)
    coupling, value = 0.0, tridiagonal[0, 0]
    for k in range(min(limit, space.dimension)):
        following = product(vector).sub_(previous.mul_(coupling))
        along = space.dot(following, vector)
        tridiagonal[k, k], coupling = torch.stack([along, space.norm(following.sub_(vector * along))]).tolist()
        if not math.isfinite(coupling):
            return value.new_tensor(coupling)
        values, vectors = torch.linalg.eigh(tridiagonal[: k + 1, : k + 1])
        top = values.abs().argmax()
        value = values[top]
        if coupling * vectors[k, top].abs() <= tolerance * value.abs():
            break
        tridiagonal[k + 1, k] = coupling
        previous, vector = vector, following.div_(coupling)
    return value
