"""The large-deviation rate function of a sample of losses ([LD] section 2)."""

import math
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_vp.core import checks
from lightning_vp.core.devices import in_float64
from lightning_vp.core.tilting import Side


def _as_float64(value: Any) -> Tensor:
    return in_float64(value.detach()) if isinstance(value, Tensor) else torch.as_tensor(value, dtype=torch.float64)


class _Saddle(NamedTuple):
    rate: Tensor
    tilt: Tensor
    variance: Tensor


class RateFunction:
    """The cumulant J(λ) = ln mean exp(λ(L − ℓ)) of per-sample losses ℓ with mean L, and its Legendre transform.

    Each method takes a number or a tensor and returns a float64 tensor of that shape, on the device of the losses, or
    on the host if that device has no float64. A point costs about six passes over the losses.

    Example:
        >>> rate = RateFunction([0.0, 1.0, 0.0, 1.0])
        >>> round(rate.abnormality(0.25).item(), 4)  # KL(0.25 ‖ 0.5), positive as the loss is low
        0.1308
        >>> rate.abnormality(2.0).item()  # beyond the range of the losses
        -inf
    """

    def __init__(self, losses: Any) -> None:
        self.losses = losses = _as_float64(losses)
        if losses.ndim != 1 or not len(losses):
            raise ValueError(
                f"`losses` must hold one loss per sample, in shape (N,) with N ≥ 1, but got {tuple(losses.shape)}. "
                "Compute them with `reduction='none'`."
            )
        if not losses.isfinite().all():
            raise ValueError(
                f"{int((~losses.isfinite()).sum())} of the `losses` are NaN or infinite, so they have no rate "
                "function. Check whether the model has diverged."
            )
        self._lowest, self._highest = losses.aminmax()
        #: L, the mean loss.
        self.mean = losses.mean().clamp(self._lowest, self._highest)
        #: σ², the mean squared deviation from L.
        self.variance = (losses - self.mean).square().mean()
        self._latest: tuple[tuple[float, float], _Saddle] | None = None
        self._constant = bool(self.variance == 0)
        self._unit = torch.ones_like(self.mean) if self._constant else self.variance.sqrt()

    @cached_property
    def _low_side(self) -> Side:
        return Side((self.mean - self.losses) / self._unit, (self.losses - self._lowest) / self._unit)

    @cached_property
    def _high_side(self) -> Side:
        return Side((self.losses - self.mean) / self._unit, (self._highest - self.losses) / self._unit)

    def _tensor(self, value: Any) -> Tensor:
        return _as_float64(value).to(self.losses.device)

    def _sides(self, signed: Tensor) -> list[tuple[Side, Tensor]]:
        """Pair each side that is needed with the mask of the entries that fall on it."""
        if self._constant:
            return []
        low, high = signed > 0, signed < 0
        return ([(self._low_side, low)] if low.any() else []) + ([(self._high_side, high)] if high.any() else [])

    def _saddle(self, a: Tensor, mean_loss: Tensor) -> _Saddle:
        """Return |I|, |λ*| and the tilted variance, the last two in units of the standard deviation."""
        if a.ndim:
            return self._solve(a, mean_loss)
        # α, the p-value and the tilt of one loss are usually asked for in a row.
        if self._latest is None or self._latest[0] != (a.item(), mean_loss.item()):
            self._latest = (a.item(), mean_loss.item()), self._solve(a, mean_loss)
        return self._latest[1]

    def _solve(self, a: Tensor, mean_loss: Tensor) -> _Saddle:
        edge = torch.where(a > 0, self._lowest, self._highest)
        rest = (mean_loss - edge) * a.sign()
        # A mean of losses that all sit at the edge can round to just past it.
        at_edge = (rest <= 0) & (rest >= -4 * torch.finfo(torch.float64).eps * edge.abs().maximum(self.mean.abs()))
        rate = torch.where((a == 0) | at_edge, 0.0, torch.where(a.isnan(), a, math.inf))
        tilt, variance = rate.clone(), torch.ones_like(rate)
        for side, mask in self._sides(a):
            rate[mask & at_edge], tilt[mask & at_edge] = side.edge_rate, math.inf
            inside = mask & (rest > 0)
            mean, gap = a[inside].abs() / self._unit, rest[inside] / self._unit
            t = side.tilt_for_mean(mean, gap)
            at = side.at(t)
            slack = torch.where(mean < gap, mean - at.mean, at.rest - gap)
            rate[inside], tilt[inside], variance[inside] = (at.rate + t * slack).clamp(min=0), t, at.variance
        return _Saddle(rate, tilt, variance)

    def _saddle_at_deviation(self, a: Tensor) -> _Saddle:
        at_lowest, at_highest = a == self.mean - self._lowest, a == self.mean - self._highest
        return self._saddle(
            a, torch.where(at_lowest, self._lowest, torch.where(at_highest, self._highest, self.mean - a))
        )

    def cumulant(self, lam: Any) -> Tensor:
        """Return J(λ) = ln mean exp(λ(L − ℓ))."""
        lam = self._tensor(lam)
        result = torch.where(lam.isnan(), lam, 0.0)
        for side, mask in self._sides(lam):
            result[mask] = side.at(lam[mask].abs() * self._unit).cumulant.nan_to_num(math.inf, math.inf)
        return result

    def rate(self, a: Any) -> Tensor:
        """Return I(a) = sign(a)·sup(λa − J(λ)) [1]. It is ±∞ where L − a lies outside the range of the losses."""
        a = self._tensor(a)
        return self._saddle_at_deviation(a).rate.copysign(a)

    def tilt(self, a: Any) -> Tensor:
        """Return λ*, the λ at which the supremum of I(a) is reached. It is ±∞ at the edge of the range and beyond."""
        a = self._tensor(a)
        return (self._saddle_at_deviation(a).tilt / self._unit).copysign(a)

    def inverse(self, s: Any) -> Tensor:
        """Return I⁻¹(s). Past the largest finite rate, it is the deviation of the lowest or the highest loss."""
        s = self._tensor(s)
        result = torch.where(s.isnan(), s, 0.0)
        for side, mask in self._sides(s):
            result[mask] = side.edge
            inside = mask & (s.abs() < side.edge_rate)
            result[inside] = side.at(side.tilt_for_rate(s[inside].abs())).mean
        return (result * self._unit).copysign(s).clamp(self.mean - self._highest, self.mean - self._lowest)

    def abnormality(self, mean_loss: Any) -> Tensor:
        """Return α = I(L − `mean_loss`): positive for an abnormally low loss, negative for an abnormally high one."""
        mean_loss = self._tensor(mean_loss)
        return self._saddle(self.mean - mean_loss, mean_loss).rate.copysign(self.mean - mean_loss)

    def effective_size(self, n: int) -> float:
        """Return n·N/(n+N), which replaces n because the N losses here are a sample too."""
        n = checks.count("n", n)
        return n * len(self.losses) / (n + len(self.losses))

    def normal_score(self, mean_loss: Any, n: int) -> Tensor:
        """Return z such that a mean of n fresh losses falls below `mean_loss` with probability Φ(−z).

        This is Barndorff-Nielsen's saddlepoint approximation, w + ln(u/w)/w with w² = 2n|α| and u = λ*·√(n·J″(λ*)). It
        is smooth through zero deviation.
        """
        mean_loss, size = self._tensor(mean_loss), self.effective_size(n)
        a = self.mean - mean_loss
        saddle = self._saddle(a, mean_loss)
        w, u = (2 * size * saddle.rate).sqrt(), saddle.tilt * (size * saddle.variance).sqrt()
        # At the edge of the range the approximation has no limit, and the exact tail is the Chernoff bound.
        chernoff = -torch.special.ndtri((-size * saddle.rate).exp())
        floor = torch.where(chernoff.isfinite() | (w < 1), chernoff, w)
        score = torch.where(saddle.tilt.isinf() | (u == 0), floor, (w + (u / w).log() / w).maximum(floor)) * a.sign()
        if self._constant:
            return torch.where(w == 0, 0.0, score)
        return torch.where(w < 1e-4, w * a.sign() + self._low_side.skewness / (6 * math.sqrt(size)), score)

    def log_p_value(self, mean_loss: Any, n: int) -> Tensor:
        """Return the natural logarithm of `p_value`, which stays finite far below the smallest float."""
        mean_loss = self._tensor(mean_loss)
        score = self.normal_score(mean_loss, n)
        result = torch.special.log_ndtr(torch.where(mean_loss <= self.mean, -score, score))
        return torch.where(score == 0, 0.0, result) if self._constant else result

    def p_value(self, mean_loss: Any, n: int) -> Tensor:
        """Return the chance that a mean of n fresh losses deviates from L this far or further, on the same side."""
        return self.log_p_value(mean_loss, n).exp()

    def chernoff_bound(self, mean_loss: Any, n: int) -> Tensor:
        """Return the paper's exp(−n|α|) [8]: an upper bound on the tail, which takes these losses as the population."""
        return (-checks.count("n", n) * self.abnormality(mean_loss).abs()).exp()

    def sub_gaussian(self) -> Tensor:
        """Return the smallest R with J(λ) ≤ λ²R²/2 for every λ."""
        best = torch.ones_like(self.mean)
        for side, _ in self._sides(self._tensor([1.0, -1.0])):
            # J(t) ≤ t·edge, so past t = 2·edge the ratio is below its value of 1 at the origin.
            low, high = 1e-4, 2 * side.edge.item()
            for points in (48, 21, 21):
                t = self._tensor(torch.logspace(math.log10(low), math.log10(high), points, dtype=torch.float64))
                ratio, peak = (2 * side.at(t).cumulant / t.square()).max(dim=0)
                low, high = t[max(int(peak) - 1, 0)].item(), t[min(int(peak) + 1, points - 1)].item()
                best = best.maximum(ratio)
        return (best * self.variance).sqrt()
