"""Extra noise along the most recent gradients."""

import torch

from lightning_vp.core import checks
from lightning_vp.core.covariance import Covariance, LowRankCovariance
from lightning_vp.core.schedules.base import (
    Schedule,
    Setting,
    State,
    Update,
    relative,
    running_mean_state,
    with_running_mean,
)


class LowRank(Schedule):
    """Σ_t = ridge·I + (σ²/rank)·Σ_k G_k G_kᵀ over the last `rank` gradients ([VN] section 11.4).

    `ridge` defaults to σ². Without `sigma`, each past gradient adds variance σ²·‖G‖²/mean‖G‖², clamped, along its own
    direction. It keeps `rank` vectors, and Σ_{1:t} keeps one more for each Monte Carlo draw. An update costs
    O(rank²·d).

    Example:
        >>> LowRank(rank=8)
        LowRank(rank=8)
    """

    draws_nothing = True

    def __init__(self, rank: int = 4, sigma: float | None = None, ridge: float | None = None) -> None:
        self.rank = checks.count("rank", rank)
        self.sigma = checks.optional_number("sigma", sigma)
        self.ridge = checks.optional_number("ridge", ridge)

    def init(self, setting: Setting) -> State:
        return {"factors": setting.space.zeros(self.rank), **running_mean_state(setting.space)}

    def covariance(self, state: State, step: int, setting: Setting) -> Covariance:
        return LowRankCovariance(setting.space, self.ridge or self.base_sigma(setting) ** 2, state["factors"])

    def update(self, state: State, past: Update, setting: Setting) -> State:
        square = past.norm.square()
        running = with_running_mean(state, square, setting.space)
        if self.sigma is None:
            newest = past.gradient * (setting.sigma * relative(square, running).sqrt() / past.norm.clamp(min=1e-30))
        else:
            newest = past.gradient * (self.sigma / self.rank**0.5)
        return {"factors": torch.cat([newest[None], state["factors"][:-1]]), **running}
