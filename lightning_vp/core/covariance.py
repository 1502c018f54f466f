"""Covariances as immutable operators. None forms a d×d matrix, except the one that is given as such."""

from abc import ABC, abstractmethod
from functools import cached_property

import torch
from torch import Tensor

from lightning_vp.core.devices import in_float64, sent, wide
from lightning_vp.core.randomness import generator_for
from lightning_vp.core.space import ParameterSpace

MAX_DENSE_DIMENSION = 2048


def column_squares(factors: Tensor) -> Tensor:
    """Return the diagonal of FᵀF. Row by row is many times faster than a reduction down so short an axis."""
    total = factors[0].square()
    for row in factors[1:]:
        total.addcmul_(row, row)
    return total


class Covariance(ABC):
    """Σ = diag(`ridge`) + FᵀF, where F is `factors`, a stack of vectors or None.

    `ridge` is a vector, or a 0-d tensor that stands for a multiple of the identity. No method reads a value on the
    host, so a schedule can advance without waiting for the device.
    """

    def __init__(self, space: ParameterSpace, ridge: Tensor | float, factors: Tensor | None = None) -> None:
        self.space = space
        self.ridge = ridge if isinstance(ridge, Tensor) else space.scalar(ridge)
        self.factors = factors
        if self.ridge.shape not in ((), (space.size,)):
            raise ValueError(
                f"A variance must be one number or a vector of {space.size} values, one per trained parameter, "
                f"but got shape {tuple(self.ridge.shape)}."
            )

    @abstractmethod
    def solve(self, x: Tensor) -> Tensor:
        """Return Σ⁻¹x for a vector, or for each of a stack of vectors."""

    @abstractmethod
    def precision_diagonal(self) -> Tensor:
        """Return the diagonal of Σ⁻¹."""

    @abstractmethod
    def logdet(self) -> Tensor:
        """Return ln det Σ."""

    def diagonal(self) -> Tensor:
        """Return the diagonal of Σ."""
        return self.ridge if self.factors is None else column_squares(self.factors).add_(self.ridge)

    def trace(self) -> Tensor:
        """Return Tr Σ."""
        return self.space.sum(self.diagonal())

    def inverse_norm(self, x: Tensor) -> Tensor:
        """Return xᵀΣ⁻¹x, or its sum over a stack of vectors."""
        return self.space.sum(x * self.solve(x))

    def sample(self, seed: int) -> Tensor:
        """Return one draw from N(0, Σ)."""
        draw = self.space.normal(seed).mul_(self.ridge.sqrt())
        if self.factors is not None:
            mix = torch.randn(len(self.factors), generator=generator_for(seed, "factors"))
            draw += mix.to(self.factors, non_blocking=True) @ self.factors
        return draw

    def kl(self, reference: "Covariance") -> Tensor:
        """Return KL(N(0, Σ) ‖ N(0, R)) = ½[Tr(R⁻¹Σ) − d + ln det R − ln det Σ], the covariance cost [229]."""
        if all(x.factors is None or isinstance(x, LowRankCovariance) for x in (self, reference)):
            # Coordinate by coordinate, so that nearly equal covariances do not lose the result to cancellation.
            ratio = self.ridge / reference.ridge
            cost = self.space.sum((ratio - 1).sub_(ratio.log()))
            if isinstance(self, LowRankCovariance):
                cost = cost - self.added_logdet()
            if isinstance(reference, LowRankCovariance):
                cost = cost + reference.added_logdet() - self.space.sum(ratio * reference.explained())
        else:
            cost = self.space.sum(self.ridge * reference.precision_diagonal() - 1) + reference.logdet() - self.logdet()
        return (cost if self.factors is None else cost + reference.inverse_norm(self.factors)).clamp(min=0) / 2


class DiagonalCovariance(Covariance):
    """Σ = diag(`variance`), where `variance` is a number or a vector."""

    def __init__(self, space: ParameterSpace, variance: Tensor | float) -> None:
        super().__init__(space, variance)

    def solve(self, x: Tensor) -> Tensor:
        return x / self.ridge

    def inverse_norm(self, x: Tensor) -> Tensor:
        return self.space.sum(column_squares(torch.atleast_2d(x)).div_(self.ridge))

    def precision_diagonal(self) -> Tensor:
        return 1 / wide(self.ridge)

    def logdet(self) -> Tensor:
        return self.space.sum(wide(self.ridge).log())


class LowRankCovariance(Covariance):
    """Σ = diag(`ridge`) + FᵀF for a few rows F, inverted by Woodbury's identity."""

    factors: Tensor

    def __init__(self, space: ParameterSpace, ridge: Tensor | float, factors: Tensor) -> None:
        if factors.ndim != 2 or not space.holds(factors):
            raise ValueError(f"`factors` must have shape (rank, {space.size}), but got {tuple(factors.shape)}.")
        super().__init__(space, ridge, factors)

    @cached_property
    def _cholesky(self) -> Tensor:
        """The factor of I + F·diag(1/ridge)·Fᵀ."""
        capacitance = self.space.products(self.factors, self.factors, self.ridge)
        capacitance.diagonal().add_(1)
        return torch.linalg.cholesky_ex(capacitance).L

    def _whiten(self, x: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self._cholesky, x, upper=False)

    def solve(self, x: Tensor) -> Tensor:
        rows = torch.atleast_2d(x)
        projection = self._whiten(self.space.products(self.factors, rows, self.ridge))
        mix = torch.linalg.solve_triangular(self._cholesky.T, projection, upper=True).T
        result = torch.empty_like(rows)
        for chunk in self.space.chunks():
            result[:, chunk] = wide(rows[:, chunk]) - mix @ wide(self.factors[:, chunk])
        return result.div_(self.ridge).view_as(x)

    def inverse_norm(self, x: Tensor) -> Tensor:
        rows = torch.atleast_2d(x)
        explained = self._whiten(self.space.products(self.factors, rows, self.ridge)).square().sum()
        return self.space.products(rows, rows, self.ridge).trace() - explained

    def explained(self) -> Tensor:
        """Return the share by which the factors lower each entry on the diagonal of Σ⁻¹."""
        columns = (self._whiten(wide(self.factors[:, chunk])) for chunk in self.space.chunks())
        return torch.cat([part.square().sum(0) for part in columns]) / self.ridge

    def added_logdet(self) -> Tensor:
        """Return what the factors add to ln det Σ."""
        return 2 * self._cholesky.diagonal().log().sum()

    def precision_diagonal(self) -> Tensor:
        return (1 - self.explained()) / self.ridge

    def logdet(self) -> Tensor:
        return self.space.sum(wide(self.ridge).log()) + self.added_logdet()


class DenseCovariance(Covariance):
    """Σ given as a symmetric positive definite d×d matrix, for d up to 2,048."""

    factors: Tensor

    def __init__(self, space: ParameterSpace, matrix: Tensor) -> None:
        if space.sharded or space.dimension > MAX_DENSE_DIMENSION:
            raise ValueError(
                f"A dense `covariance` serves unsharded models of at most {MAX_DENSE_DIMENSION:,} parameters, and "
                f"this one has {space.dimension:,}. Use `LowRank`, or variances by parameter name."
            )
        if matrix.shape != (space.size, space.size):
            raise ValueError(
                f"`covariance` must have shape ({space.size}, {space.size}), one row per trained parameter in the "
                f"order of `named_parameters()`, but got {tuple(matrix.shape)}."
            )
        self.matrix = sent(matrix, space.device)
        self._root = torch.linalg.cholesky_ex(in_float64(matrix)).L.T
        super().__init__(space, 0.0, sent(self._root, space.device))

    @cached_property
    def _precision(self) -> Tensor:
        return sent(torch.cholesky_inverse(self._root, upper=True), self.space.device)

    def solve(self, x: Tensor) -> Tensor:
        return (wide(x) @ self._precision).to(x.dtype)

    def precision_diagonal(self) -> Tensor:
        return self._precision.diagonal()

    def logdet(self) -> Tensor:
        return 2 * self.factors.diagonal().log().sum()
