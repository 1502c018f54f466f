"""Less noise where the loss curves sharply."""

import torch

from lightning_vp.core import checks
from lightning_vp.core.covariance import Covariance, DiagonalCovariance
from lightning_vp.core.randomness import seed_for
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


class CurvatureAware(Schedule):
    """Σ_t = diag(σ²/(1 + c·|h|)), where h is the Hessian's diagonal on past training batches ([VN] section 9.5).

    On every `every_n_steps`-th update, starting with the first, z ⊙ Hz is averaged over `draws` sign vectors z on that
    update's batch. h is the moving average of those, with decay β and corrected for its start at 0. Without `sigma`,
    Σ_t = diag(σ²/(1 + c·(|h|/h̄ − 1))), clamped. It keeps one vector, and each draw costs about two training steps.

    Example:
        >>> CurvatureAware(every_n_steps=20)
        CurvatureAware(c=1.0, beta=0.9, every_n_steps=20, draws=1)
    """

    draws_nothing = True
    needs_hessian = True

    def __init__(
        self, sigma: float | None = None, c: float = 1.0, beta: float = 0.9, every_n_steps: int = 100, draws: int = 1
    ) -> None:
        self.sigma = checks.optional_number("sigma", sigma)
        self.c = checks.number("c", c, allow_low=True)
        self.beta = checks.number("beta", beta, high=1, allow_low=True)
        self.every_n_steps = checks.count("every_n_steps", every_n_steps)
        self.draws = checks.count("draws", draws)

    def init(self, setting: Setting) -> State:
        return {"diagonal": setting.space.zeros(), **running_mean_state(setting.space)}

    def covariance(self, state: State, step: int, setting: Setting) -> Covariance:
        size = state["diagonal"].abs()
        damping = relative(size, state, self.c) if self.sigma is None else size.mul_(self.c).add_(1)
        return DiagonalCovariance(setting.space, damping.reciprocal_().mul_(self.base_sigma(setting) ** 2))

    def update(self, state: State, past: Update, setting: Setting) -> State:
        if past.step % self.every_n_steps:
            return state
        assert past.hessian_product is not None
        space, estimate = setting.space, setting.space.zeros()
        for draw in range(self.draws):
            signs = space.signs(seed_for(setting.seed, past.step, "hessian diagonal", draw))
            estimate.addcmul_(signs, past.hessian_product(signs), value=1 / self.draws)
        if not space.sum(estimate).isfinite():
            return state
        share = (1 - self.beta) / startup_weight(self.beta, state["updates"] + 1)
        diagonal = torch.lerp(state["diagonal"], estimate, share.to(estimate.dtype))
        return {"diagonal": diagonal, **with_running_mean(state, diagonal.abs(), space)}
