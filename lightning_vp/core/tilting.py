"""One tail of a sample under exponential tilting, and the solver for the tilt."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_BLOCK = 1 << 18  # elements of the (points × losses) table held at once: it should stay in the cache
_MAX_ITERATIONS = 100
_GRID = 24


class _Tilted(NamedTuple):
    """A side of the distribution tilted by t ≥ 0, in units of the standard deviation."""

    cumulant: Tensor
    mean: Tensor
    rest: Tensor  # the edge minus the mean, kept apart because it can be far below the mean's rounding error
    variance: Tensor
    rate: Tensor


#: A rising function of t, and its slope in ln t.
_Curve = Callable[[Tensor, _Tilted], tuple[Tensor, Tensor]]


class Side:
    """One tail of the losses: the standardised deviations x, oriented so that the tail is at large x."""

    def __init__(self, deviations: Tensor, gaps: Tensor) -> None:
        self.edge = deviations.max()
        self.edge_rate = -(gaps == 0).double().mean().log()
        self.skewness = deviations.pow(3).mean()
        self._reach = deviations.abs().max()
        self._deviations, self._gaps = deviations, gaps
        self._log_t_max = (750 / gaps[gaps > 0].min().clamp(min=1e-150)).log()
        ones = torch.ones_like(gaps)
        self._deviation_powers = torch.stack([ones, deviations, deviations.square()], dim=1) / len(gaps)
        self._gap_powers = torch.stack([ones, gaps, gaps.square()], dim=1) / len(gaps)

    def at(self, t: Tensor) -> _Tilted:
        """Return the moments under weights exp(t·x), for a vector of t."""
        near = t * self._reach <= 1
        if len(t) == 1:
            return self._near_the_mean(t) if near else self._near_the_edge(t)
        result = t.new_empty(5, len(t))
        for rows, moments in ((near, self._near_the_mean), (~near, self._near_the_edge)):
            if rows.any():
                blocks = t[rows].split(max(1, _BLOCK // len(self._gaps)))
                result[:, rows] = torch.cat([torch.stack(moments(block)) for block in blocks], dim=1)
        return _Tilted(*result)

    def _near_the_mean(self, t: Tensor) -> _Tilted:
        excess, first, second = (torch.outer(t, self._deviations).expm1_() @ self._deviation_powers).T
        cumulant, mean = excess.log1p(), first / (1 + excess)
        variance = (1 + second) / (1 + excess) - mean.square()
        return _Tilted(cumulant, mean, self.edge - mean, variance, t * mean - cumulant)

    def _near_the_edge(self, t: Tensor) -> _Tilted:
        # The clamp keeps exp off its slow path for subnormal results.
        mass, first, second = (torch.outer(-t, self._gaps).clamp_(min=-700).exp_() @ self._gap_powers).T
        log_mass, rest = mass.log(), first / mass
        variance = (second / mass - rest.square()).clamp(min=0)
        return _Tilted(t * self.edge + log_mass, self.edge - rest, rest, variance, -t * rest - log_mass)

    def tilt_for_mean(self, mean: Tensor, rest: Tensor) -> Tensor:
        """Return the t at which the tilted mean is `mean`, which lies `rest` short of the edge."""

        def log_odds(t: Tensor, at: _Tilted) -> tuple[Tensor, Tensor]:
            return (at.mean / at.rest).log(), t * at.variance * (1 / at.mean + 1 / at.rest)

        return self._solve(log_odds, (mean / rest).log(), mean)

    def tilt_for_rate(self, rate: Tensor) -> Tensor:
        """Return the t at which the rate is `rate`."""

        def log_rate(t: Tensor, at: _Tilted) -> tuple[Tensor, Tensor]:
            return at.rate.log(), t.square() * at.variance / at.rate

        return self._solve(log_rate, rate.log(), (2 * rate).sqrt())

    def _solve(self, curve: _Curve, target: Tensor, guess: Tensor) -> Tensor:
        """Solve curve = target by Newton's method in ln t, bisecting where a step leaves the bracket or stalls.

        The curves rise and are nearly straight in ln t, whether the losses thin out fast or over many decades.
        `guess` is the Gaussian solution, which is exact to rounding when it is tiny.
        """
        log_t = guess.log()
        low = log_t - 2 * self._reach.log() - 2
        high = self._log_t_max.expand_as(log_t).clone()
        last_step = torch.full_like(log_t, math.inf)
        active = (guess * self._reach > 1e-9).nonzero()[:, 0]
        if len(active) > 2 * _GRID:
            start = self._interpolated(curve, target[active], log_t[active])
            log_t[active] = torch.where((start > low[active]) & (start < high[active]), start, log_t[active])
        for _ in range(_MAX_ITERATIONS):
            if not len(active):
                break
            here = log_t[active]
            value, slope = curve(here.exp(), self.at(here.exp()))
            error = value - target[active]
            below, above = torch.where(error < 0, here, low[active]), torch.where(error < 0, high[active], here)
            step = (-error / slope).clamp(-8, 8)
            converged = step.abs() < 1e-5  # the error after a Newton step is about its square
            trusted = (here + step > below) & (here + step < above) & (step.abs() <= last_step[active])
            step = torch.where(converged | trusted, step, ((below + above) / 2 - here).clamp(max=8))
            log_t[active], low[active], high[active], last_step[active] = here + step, below, above, step.abs()
            active = active[~converged & (above - below > 1e-13)]
        return log_t.exp()

    def _interpolated(self, curve: _Curve, target: Tensor, rough: Tensor) -> Tensor:
        """Return ln t for many targets from one coarse table of the curve, by cubic interpolation of its inverse."""
        first, last = rough.min() - 2, (rough.max() + 7).minimum(self._log_t_max)
        grid = first + (last - first) * torch.linspace(0, 1, _GRID, dtype=rough.dtype, device=rough.device)
        value, slope = curve(grid.exp(), self.at(grid.exp()))
        k = (torch.searchsorted(value.nan_to_num(math.inf), target) - 1).clamp(0, _GRID - 2)
        rise, run = value[k + 1] - value[k], grid[k + 1] - grid[k]
        x = ((target - value[k]) / rise).clamp(0, 1)
        bend = (1 - x) * (rise / slope[k] - run) - x * (rise / slope[k + 1] - run)
        return (grid[k] + x * run + x * (1 - x) * bend).clamp(grid[k], grid[k + 1])
