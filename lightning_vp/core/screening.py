"""Deciding whether a batch is abnormal without rescoring the held-out set at every step."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from lightning_vp.core.rate_function import RateFunction

_MAX_AGE = 100
_REMEMBERED_DRIFTS = 16
_DRIFT_SAFETY = 1.5


@dataclass(frozen=True)
class Limits:
    """The batch losses between which a batch is ordinary, and the standard error of a batch's loss."""

    low: float
    high: float
    unit: float


def skip_limits(rate: RateFunction, n: int, threshold: float, tail: str) -> Limits:
    """Return the losses beyond which |α|·n·N/(n+N) > ln(1/threshold), on the given tail or tails."""
    size = rate.effective_size(n)
    critical = math.log(1 / threshold) / size
    low = (rate.mean - rate.inverse(critical)).item() if tail != "high" else -math.inf
    high = (rate.mean - rate.inverse(-critical)).item() if tail != "low" else math.inf
    return Limits(low, high, math.sqrt(rate.variance.item() / size))


@dataclass
class Screen:
    """Clears batches that lie well inside the last limits. It never condemns one: that takes fresh limits.

    How far the limits may have moved is judged from how far they moved between recent rescorings.
    """

    limits: tuple[float, float, float] | None = None
    batch_size: int = 0
    age: int = 0
    drifts: list[float] = field(default_factory=list)

    def clears(self, loss: float, n: int) -> bool:
        """Say whether a batch of n samples is ordinary beyond doubt."""
        if self.limits is None or n != self.batch_size or self.age > _MAX_AGE or len(self.drifts) < 4:
            return False
        low, high, unit = self.limits
        margin = unit / 4 + _DRIFT_SAFETY * max(self.drifts) * self.age**0.25
        return low + margin < loss < high - margin

    def limits_for(self, n: int, compute: Callable[[], Limits]) -> Limits:
        """Return limits at the current weights, computing them unless the weights have stood still."""
        if self.limits is not None and self.age == 0 and n == self.batch_size:
            return Limits(*self.limits)
        fresh = compute()
        if self.limits is not None and n == self.batch_size:
            inward = (fresh.low - self.limits[0], self.limits[1] - fresh.high, 0.0)  # only these can hide a batch
            drift = max(filter(math.isfinite, inward)) / self.age**0.25
            self.drifts = [*self.drifts, drift][-_REMEMBERED_DRIFTS:]
        self.limits, self.batch_size, self.age = (fresh.low, fresh.high, fresh.unit), n, 0
        return fresh


@dataclass
class SpikeFilter:
    """Picks out training losses that stand above their recent level. It costs no pass."""

    level: float = 0.0
    trend: float = 0.0
    spread: float = 0.0
    count: int = 0

    def suspects(self, loss: float) -> bool:
        """Say whether `loss` deserves a closer look. Until the level is known, every loss does."""
        return self.count < 10 or not loss <= self.level + 2 * self.spread

    def absorb(self, loss: float) -> None:
        """Follow the losses of ordinary batches."""
        if not math.isfinite(loss):
            return
        self.count += 1
        if self.count == 1:
            self.level = loss
            return
        # Holt's smoothing, with a least-squares line's gains at first. A plain average would lag a falling loss.
        error, pairs = loss - self.level, self.count * (self.count + 1)
        self.spread += (abs(error) - self.spread) * max(0.1, 1 / (self.count - 1))
        self.trend += error * max(0.02, 6 / pairs)
        self.level += error * max(0.25, (4 * self.count - 2) / pairs) + self.trend
