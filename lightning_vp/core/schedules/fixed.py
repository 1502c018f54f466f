"""Schedules that never look at the data, and so are their own reference."""

import math
import random
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_vp.core import checks
from lightning_vp.core.covariance import MAX_DENSE_DIMENSION, Covariance, DenseCovariance, DiagonalCovariance
from lightning_vp.core.randomness import seed_for
from lightning_vp.core.schedules.base import Certificate, Schedule, Setting, State


class Isotropic(Schedule):
    """Σ_t = σ_t²·I [214]. It keeps no vectors and makes no passes.

    Args:
        sigma: a number, or a function of the step. The function runs on global random streams that are seeded by the
            step, so it may draw from them. The default is 0.05·r/√T.
        jitter: multiplies σ_t by exp(jitter·z_t), with z_t standard normal and seeded by the step (Proposition 3).

    Example:
        >>> Isotropic(lambda step: 1e-3 / (1 + step) ** 0.5).certificate.value
        'deterministic'
    """

    certificate = Certificate.DETERMINISTIC

    def __init__(self, sigma: float | Callable[[int], float] | None = None, *, jitter: float = 0.0) -> None:
        self.sigma = sigma if callable(sigma) else checks.optional_number("sigma", sigma)
        self.jitter = checks.number("jitter", jitter, high=10, allow_low=True)
        if type(self) is Isotropic:
            self.draws_nothing = not callable(sigma)
            self.constant = self.draws_nothing and not jitter
            if jitter:
                self.certificate = Certificate.PUBLIC_RANDOMNESS

    def covariance(self, state: State, step: int, setting: Setting) -> Covariance:
        if callable(self.sigma):
            sigma = checks.number(f"sigma({step})", float(self.sigma(step)))
        else:
            sigma = self.base_sigma(setting)
        if self.jitter:
            sigma *= math.exp(random.Random(seed_for(setting.seed, step, "jitter")).gauss(0, self.jitter))
        return DiagonalCovariance(setting.space, sigma**2)


class FixedGeometry(Schedule):
    """One covariance for every step ([VN] section 8.2).

    Args:
        covariance: variances by parameter name, each a number or an array of the parameter's shape, where parameters
            that are not named get the default σ². Or a dense d×d matrix in the order of `named_parameters()`, for at
            most 2,048 parameters.

    Example:
        >>> FixedGeometry({"head.weight": 1e-6, "head.bias": 1e-4})
        FixedGeometry()
    """

    certificate = Certificate.DETERMINISTIC
    constant = True
    draws_nothing = True

    def __init__(self, covariance: Any = None) -> None:
        self._variances: dict[str, Tensor] = {}
        self._matrix: Tensor | None = None
        if isinstance(covariance, Mapping):
            self._variances = {name: _checked_variance(name, value) for name, value in covariance.items()}
        elif covariance is not None:
            self._matrix = _checked_matrix(covariance)

    def covariance(self, state: State, step: int, setting: Setting) -> Covariance:
        space = setting.space
        if self._matrix is not None:
            return DenseCovariance(space, self._matrix)
        shapes = dict(zip(space.names, space.shapes, strict=True))
        for name, variance in self._variances.items():
            if name not in shapes:
                raise ValueError(
                    f"`covariance` names {name!r}, which is not a trained parameter. Use names from "
                    f"`named_parameters()`, such as {', '.join(map(repr, space.names[:5]))}."
                )
            if variance.ndim and variance.shape != shapes[name]:
                raise ValueError(
                    f"`covariance[{name!r}]` has shape {tuple(variance.shape)}. Give one number, or an array of the "
                    f"parameter's shape, {tuple(shapes[name])}."
                )
        return DiagonalCovariance(space, space.spread([self._variances.get(name, setting.sigma**2) for name in shapes]))


def _as_tensor(name: str, value: Any) -> Tensor:
    try:
        return torch.as_tensor(value, dtype=torch.float64).detach().cpu().clone()
    except (TypeError, ValueError) as error:
        raise TypeError(f"`{name}` must hold numbers in a regular array: {error}.") from error


def _checked_variance(name: str, value: Any) -> Tensor:
    variance = _as_tensor(f"covariance[{name!r}]", value)
    if not (variance.isfinite() & (variance > 0)).all():
        raise ValueError(
            f"`covariance[{name!r}]` is not positive definite: give variances that are finite and above 0."
        )
    return variance


def _checked_matrix(value: Any) -> Tensor:
    if isinstance(value, int | float | str):
        raise TypeError(
            f"`covariance` must be a dict of variances or a matrix, but got {value!r}. For one scale use `Isotropic`."
        )
    if len(value) > MAX_DENSE_DIMENSION:
        raise ValueError(
            f"A dense `covariance` may have at most {MAX_DENSE_DIMENSION:,} rows, but got {len(value):,}. "
            "Use `LowRank`, or variances by parameter name."
        )
    matrix = _as_tensor("covariance", value)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"`covariance` must be a square matrix, but got shape {tuple(matrix.shape)}.")
    symmetric = (matrix + matrix.T) / 2
    if not (matrix - symmetric).abs().max() <= 1e-5 * matrix.abs().max() or torch.linalg.cholesky_ex(symmetric).info:
        raise ValueError("`covariance` is not symmetric positive definite. Symmetrise it and add a ridge, εI.")
    return symmetric
