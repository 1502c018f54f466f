"""Adaptive schedules made admissible by feeding them something other than the training set's gradients."""

from collections.abc import Iterable, Iterator
from typing import Any

from lightning_vp.core.covariance import Covariance
from lightning_vp.core.schedules.adaptive import AdaptiveScalar
from lightning_vp.core.schedules.base import Certificate, Schedule, Setting, State, Update


class _Redirected(Schedule):
    """Another schedule, unchanged except for where its updates come from."""

    def __init__(self, schedule: Schedule | None) -> None:
        self.schedule = AdaptiveScalar() if schedule is None else schedule
        if not isinstance(self.schedule, Schedule) or isinstance(self.schedule, _Redirected):
            raise TypeError(f"`schedule` must be a plain schedule such as `AdamLike()`, but got {schedule!r}.")
        self.draws_nothing = self.schedule.draws_nothing
        self.needs_hessian = self.schedule.needs_hessian

    def init(self, setting: Setting) -> State:
        return self.schedule.init(setting)

    def covariance(self, state: State, step: int, setting: Setting) -> Covariance:
        return self.schedule.covariance(state, step, setting)

    def update(self, state: State, past: Update, setting: Setting) -> State:
        return self.schedule.update(state, past, setting)

    def base_sigma(self, setting: Setting) -> float:
        return self.schedule.base_sigma(setting)


class Ghost(_Redirected):
    """A reference only: `schedule` run on a second trajectory that is trained on `data` (Proposition 5).

    The ghost is a copy of the module and its optimizer, made before the first update. It follows the fit's learning
    rates, accumulation and clipping, and takes one step for each of the fit's, so it doubles time and memory.

    Args:
        schedule: the rule to run, usually the one that this is the reference of.
        data: a loader over samples from the training distribution that are in neither the training nor the held-out
            set.
    """

    certificate = Certificate.GHOST

    def __init__(self, schedule: Schedule, data: Any) -> None:
        super().__init__(schedule)
        if not isinstance(data, Iterable) or isinstance(data, Iterator | str):
            raise TypeError(f"`data` must be a loader that can be read more than once, but got {type(data).__name__}.")
        self.data = data


class PrefixObservable(_Redirected):
    """`schedule` run on the increments of the virtual path W + ξ in place of gradients (Proposition 4).

    As a schedule it is its own reference, at no covariance cost. As a reference it observes the virtual path of the
    schedule that it serves. It keeps the realised noise ξ, and draws d normals at every update.

    Example:
        >>> PrefixObservable(AdaptiveScalar()).certificate.value
        'prefix-observable'
    """

    certificate = Certificate.PREFIX_OBSERVABLE

    def __init__(self, schedule: Schedule | None = None) -> None:
        super().__init__(schedule)
        if self.needs_hessian:
            raise ValueError(
                f"`schedule` is {schedule!r}, which reads training batches, and the virtual path does not show them. "
                "Use `Ghost` as its reference."
            )
