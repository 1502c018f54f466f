"""What every schedule shares: its interface, its certificate and the default scale."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lightning_vp.core.covariance import Covariance
from lightning_vp.core.space import ParameterSpace

State = dict[str, Tensor]


class Certificate(Enum):
    """Why a covariance may serve as a reference ([VN] section 7.7). `DATA_DEPENDENT` means that it may not."""

    DETERMINISTIC = "deterministic"
    PUBLIC_RANDOMNESS = "public randomness"
    PREFIX_OBSERVABLE = "prefix-observable"
    GHOST = "ghost trajectory"
    DATA_DEPENDENT = "data-dependent"


@dataclass(frozen=True)
class Setting:
    """What a schedule may know before training starts: the parameters, the default σ and the library's seed."""

    space: ParameterSpace
    sigma: float
    seed: int = 0


class Update:
    """A past update, as a schedule sees it once Σ_t has been used.

    Attributes:
        step: the number of updates before this one.
        norm: ‖G‖, a 0-d tensor.
        hessian_product: v ↦ Hv on this update's batch, for a schedule that sets `needs_hessian`.
    """

    def __init__(
        self,
        step: int,
        norm: Tensor,
        gradient: Callable[[], Tensor],
        hessian_product: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.step = step
        self.norm = norm
        self.hessian_product = hessian_product
        self._gradient = gradient

    @cached_property
    def gradient(self) -> Tensor:
        """G as one flat vector, copied on first use. Schedules share it, so do not write to it."""
        return self._gradient()


class Schedule(ABC):
    """A rule for Σ_t. Subclass it to add your own.

    A schedule holds settings only. Its running state is a dict of tensors that the library stores, checkpoints and
    hands back. `covariance` sees nothing but that state, and `update` is called after Σ_t has been used, so Σ_t cannot
    depend on G_t. Return new tensors from `update`: the library drops them if the update was skipped or not finite.

    A subclass counts as data-dependent unless its own body sets `certificate`. One that is declared deterministic or
    publicly random is never shown an update.

    Example:
        >>> import lightning_vp as vp
        >>> class FollowsTheNorm(vp.Schedule):
        ...     def init(self, setting):
        ...         return {"norm": setting.space.scalar(0.0)}
        ...     def covariance(self, state, step, setting):
        ...         return vp.DiagonalCovariance(setting.space, setting.sigma**2 * (1 + state["norm"]))
        ...     def update(self, state, past, setting):
        ...         return {"norm": past.norm}
        >>> FollowsTheNorm().certificate.value
        'data-dependent'
    """

    certificate = Certificate.DATA_DEPENDENT
    #: Whether `update` calls `Update.hessian_product`.
    needs_hessian = False
    #: Whether Σ_t is the same at every step, so that it can be built once.
    constant = False
    #: Whether the methods are known to leave the global random streams alone. If not, they run on private ones.
    draws_nothing = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for claim in ("certificate", "constant", "draws_nothing"):
            if claim not in vars(cls):
                setattr(cls, claim, vars(Schedule)[claim])

    def init(self, setting: Setting) -> State:
        """Return the state before the first update."""
        return {}

    @abstractmethod
    def covariance(self, state: State, step: int, setting: Setting) -> Covariance:
        """Return Σ_t, where `step` counts the updates so far."""

    def update(self, state: State, past: Update, setting: Setting) -> State:
        """Return the state after `past`."""
        return state

    def base_sigma(self, setting: Setting) -> float:
        """Return the scale of the isotropic reference that a data-dependent schedule gets by default."""
        sigma = getattr(self, "sigma", None)
        return float(sigma) if isinstance(sigma, int | float) else setting.sigma

    def __repr__(self) -> str:
        def show(value: object) -> str:
            return repr(value) if isinstance(value, int | float | str | Schedule) else f"<{type(value).__name__}>"

        shown = {
            name: value
            for name, value in vars(self).items()
            if value is not None and not name.startswith("_") and not hasattr(Schedule, name)
        }
        return f"{type(self).__name__}({', '.join(f'{name}={show(value)}' for name, value in shown.items())})"


def running_mean_state(space: ParameterSpace) -> State:
    """Return the state that `with_running_mean` continues."""
    return {"updates": space.scalar(0.0), "running_mean": space.scalar(0.0)}


def with_running_mean(state: State, statistic: Tensor, space: ParameterSpace) -> State:
    """Return the mean of `statistic` over coordinates and over the updates so far, with the count of updates."""
    updates, mean = state["updates"] + 1, state["running_mean"]
    return {"updates": updates, "running_mean": mean + (space.sum(statistic) / space.dimension - mean) / updates}


def relative(statistic: Tensor, state: State, strength: float = 1.0) -> Tensor:
    """Return `statistic` over its running mean, clamped to [0.1, 10]. It is 1 until the mean is positive."""
    mean = state["running_mean"]
    known = mean > 0
    slope = torch.where(known, strength / mean, 0.0).clamp(max=torch.finfo(statistic.dtype).max)
    return (statistic * slope).add_(torch.where(known, 1 - strength, 1.0)).clamp_(0.1, 10.0)


def startup_weight(beta: float, updates: Tensor) -> Tensor:
    """Return 1 − βᵗ, the weight that a moving average started at zero has gathered. It is 1 before any update."""
    return torch.where(updates > 0, 1 - beta**updates, 1.0)
