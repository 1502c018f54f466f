"""A Monte Carlo figure with its standard error."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor


@cache
def student_quantile(degrees: int, coverage: float = 0.95) -> float:
    """Return the half-width, in standard errors, of Student's central interval."""
    # With t = √ν·tan θ the density is proportional to cos^(ν−1) θ on a finite range.
    angles = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(degrees)), 4001)
    density = np.cos(angles) ** (degrees - 1)
    mass = np.cumsum(density) - (density + density[0]) / 2
    return math.sqrt(degrees) * math.tan(np.interp(coverage * mass[-1], mass, angles))


@dataclass(frozen=True)
class Estimate:
    """A weighted mean over independent draws.

    `errors` holds each draw's weighted residual, so differences of estimates that share their draws get the right,
    paired, standard error. The value may be a vector with one share per parameter.
    """

    value: Tensor
    errors: Tensor

    @staticmethod
    def of(draws: Sequence[Tensor | float]) -> "Estimate":
        """Return the plain mean of `draws`."""
        values = torch.stack([x if isinstance(x, Tensor) else torch.tensor(x, dtype=torch.float64) for x in draws])
        return Estimate(values.mean(0), (values - values.mean(0)) / len(values))

    @cached_property
    def stderr(self) -> Tensor | None:
        """The standard error, given two draws or more."""
        draws = len(self.errors)
        return (self.errors.square().sum(0) * draws / (draws - 1)).sqrt() if draws > 1 else None

    @property
    def half_width(self) -> Tensor | None:
        """Half the width of the 95% band."""
        stderr = self.stderr
        return None if stderr is None else stderr * student_quantile(len(self.errors) - 1)

    def total(self) -> "Estimate":
        """Return the sum of the shares."""
        return Estimate(self.value.sum(-1), self.errors.sum(-1))

    def __sub__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.value - other.value, self.errors - other.errors)

    def __mul__(self, factor: Tensor | float) -> "Estimate":
        return Estimate(self.value * factor, self.errors * factor)

    def __abs__(self) -> "Estimate":
        return Estimate(self.value.abs(), self.errors)
