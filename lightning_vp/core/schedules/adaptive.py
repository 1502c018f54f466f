"""Scalar and diagonal schedules that follow past gradients.

With an explicit scale each is the paper's formula. Without one it starts at σ²I and multiplies σ² by its statistic over
that statistic's running mean, clamped to [0.1, 10], so that it suits gradients of any size.
"""

import torch
from torch import Tensor

from lightning_vp.core import checks
from lightning_vp.core.covariance import Covariance, DiagonalCovariance
from lightning_vp.core.schedules.base import (
    Schedule,
    Setting,
    State,
    Update,
    relative,
    running_mean_state,
    startup_weight,
    with_running_mean,
)


class AdaptiveScalar(Schedule):
    """Σ_t = σ²(1 + c·q)·I [215], where q starts at 0 and after each update q ← βq + (1−β)‖G‖. It keeps no vectors.

    Without `sigma`, Σ_t = σ²(1 + c·(q/q̄ − 1))·I, clamped, where q̄ is the running mean of q.

    Example:
        >>> AdaptiveScalar(sigma=1e-3, c=0.5)
        AdaptiveScalar(sigma=0.001, c=0.5, beta=0.9)
    """

    draws_nothing = True

    def __init__(self, sigma: float | None = None, c: float = 1.0, beta: float = 0.9) -> None:
        self.sigma = checks.optional_number("sigma", sigma)
        self.c = checks.number("c", c, allow_low=True)
        self.beta = checks.number("beta", beta, high=1, allow_low=True)

    def init(self, setting: Setting) -> State:
        return {"q": setting.space.scalar(0.0), **running_mean_state(setting.space)}

    def covariance(self, state: State, step: int, setting: Setting) -> Covariance:
        if self.sigma is None:
            factor = relative(state["q"] / startup_weight(self.beta, state["updates"]), state, self.c)
        else:
            factor = 1 + self.c * state["q"]
        return DiagonalCovariance(setting.space, self.base_sigma(setting) ** 2 * factor)

    def update(self, state: State, past: Update, setting: Setting) -> State:
        q = state["q"].lerp(past.norm, 1 - self.beta)
        return {"q": q, **with_running_mean(state, q / startup_weight(self.beta, state["updates"] + 1), setting.space)}


class AdaptiveDiagonal(Schedule):
    """Σ_t = diag(σ²·s + ridge) [216], where s is each coordinate's running gradient variance. It keeps two vectors.

    m and s start at 0. After each update, with δ = G − m: m ← m + (1−β)δ and s ← β(s + (1−β)δ²). `ridge` defaults to
    σ². Without `sigma`, Σ_t = diag(σ²·s/s̄ + ridge), clamped, and `ridge` defaults to 0.

    Example:
        >>> AdaptiveDiagonal(sigma=1e-2, ridge=1e-8)
        AdaptiveDiagonal(sigma=0.01, beta=0.99, ridge=1e-08)
    """

    draws_nothing = True

    def __init__(self, sigma: float | None = None, beta: float = 0.99, ridge: float | None = None) -> None:
        self.sigma = checks.optional_number("sigma", sigma)
        self.beta = checks.number("beta", beta, high=1)
        self.ridge = checks.optional_number("ridge", ridge)

    def init(self, setting: Setting) -> State:
        return {"mean": setting.space.zeros(), "variance": setting.space.zeros(), **running_mean_state(setting.space)}

    def covariance(self, state: State, step: int, setting: Setting) -> Covariance:
        if self.sigma is not None:
            variance = (self.sigma**2 * state["variance"]).add_(self.ridge or self.sigma**2)
        else:
            statistic = state["variance"] / startup_weight(self.beta, state["updates"])
            variance = relative(statistic, state).mul_(setting.sigma**2).add_(self.ridge or 0.0)
        return DiagonalCovariance(setting.space, variance)

    def update(self, state: State, past: Update, setting: Setting) -> State:
        delta = past.gradient - state["mean"]
        variance = state["variance"].addcmul(delta, delta, value=1 - self.beta).mul_(self.beta)
        level = setting.space.sum(variance) / setting.space.dimension / startup_weight(self.beta, state["updates"] + 1)
        return {
            "mean": state["mean"].add(delta, alpha=1 - self.beta),
            "variance": variance,
            **with_running_mean(state, level, setting.space),
        }


class AdamLike(Schedule):
    """Noise shaped by Adam's second moment: v starts at 0, and after each update v ← βv + (1−β)G² [217].

    `"proportional"` gives Σ_t = diag(ρ²(√v + ε) + ridge) [218] and `"inverse"` gives diag(ρ²/(√v + ε) + ridge) [219].
    Without `rho`, √v + ε is divided by its running mean and clamped, and ρ is the default σ. It keeps one vector.

    Example:
        >>> AdamLike(mode="inverse")
        AdamLike(beta=0.999, eps=1e-08, ridge=0.0, mode='inverse')
    """

    draws_nothing = True

    def __init__(
        self,
        rho: float | None = None,
        beta: float = 0.999,
        eps: float = 1e-8,
        ridge: float = 0.0,
        mode: str = "proportional",
    ) -> None:
        self.rho = checks.optional_number("rho", rho)
        self.beta = checks.number("beta", beta, high=1, allow_low=True)
        self.eps = checks.number("eps", eps, allow_low=mode == "proportional" and ridge != 0)
        self.ridge = checks.number("ridge", ridge, allow_low=True)
        self.mode = checks.choice("mode", mode, ("proportional", "inverse"))

    def base_sigma(self, setting: Setting) -> float:
        return self.rho or setting.sigma

    def init(self, setting: Setting) -> State:
        return {"v": setting.space.zeros(), **running_mean_state(setting.space)}

    def _corrected_root(self, v: Tensor, updates: Tensor) -> Tensor:
        return (v / startup_weight(self.beta, updates)).sqrt_().add_(self.eps)

    def covariance(self, state: State, step: int, setting: Setting) -> Covariance:
        if self.rho is None:
            shape = relative(self._corrected_root(state["v"], state["updates"]), state)
        else:
            shape = state["v"].sqrt().add_(self.eps)
        if self.mode == "inverse":
            shape.reciprocal_()
        return DiagonalCovariance(setting.space, shape.mul_(self.base_sigma(setting) ** 2).add_(self.ridge))

    def update(self, state: State, past: Update, setting: Setting) -> State:
        v = torch.mul(state["v"], self.beta).addcmul_(past.gradient, past.gradient, value=1 - self.beta)
        if self.rho is not None:
            return {**state, "v": v}
        return {"v": v, **with_running_mean(state, self._corrected_root(v, state["updates"] + 1), setting.space)}
