"""The callback that keeps the virtual noise's covariances."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from lightning_vp.callbacks.base import Diagnostic
from lightning_vp.callbacks.meter import Meter
from lightning_vp.callbacks.moment import Moment
from lightning_vp.core import checks
from lightning_vp.core.schedules.base import Certificate, Schedule
from lightning_vp.core.schedules.fixed import Isotropic

if TYPE_CHECKING:
    from lightning_vp.callbacks.trajectory import Trajectory


def _named_schedules(argument: str, given: Any) -> dict[str, Schedule]:
    if not isinstance(given, Mapping):
        raise TypeError(f"`{argument}` must map names to schedules, as in {{'adam': AdamLike()}}, but got {given!r}.")
    for name, schedule in given.items():
        if not isinstance(name, str) or not name.strip() or "/" in name:
            raise ValueError(f"The name {name!r} in `{argument}` goes into tags, so it must be text without '/'.")
        if not isinstance(schedule, Schedule):
            raise TypeError(f"`{argument}[{name!r}]` must be a schedule such as `Isotropic()`, but got {schedule!r}.")
    return dict(given)


class PredictableCovariance(Diagnostic):
    """Keeps Σ_t, Σ_{1:t} and the reference of each named schedule, all on one trajectory.

    It logs their traces, the covariance cost ½[Tr(ΛΣ_t) − d − ln det ΛΣ_t] [229] and κ [144]. It makes no passes of its
    own. Schedules advance at every update; each states its own cost.

    Args:
        schedules: schedules by name. The default is `{"isotropic": Isotropic()}`.
        references: an admissible reference for any of those names. A data-dependent schedule without one gets
            isotropic noise at its base scale.
        scales: further multiples of σ. Each gives every figure again under the name `<s>_x<multiple>`.

    Example:
        >>> import lightning_vp as vp
        >>> callback = PredictableCovariance({"fixed": vp.Isotropic(1e-4), "adam": vp.AdamLike()}, scales=[0.5, 2])
        >>> list(callback.names_by_scale("adam"))
        ['adam', 'adam_x0.5', 'adam_x2']
    """

    turn = 1

    def __init__(
        self,
        schedules: dict[str, Schedule] | None = None,
        *,
        references: dict[str, Schedule] | None = None,
        scales: list[float] | None = None,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        self.schedules = _named_schedules("schedules", {"isotropic": Isotropic()} if schedules is None else schedules)
        self.references = _named_schedules("references", {} if references is None else references)
        if isinstance(scales, int | float | str):
            raise TypeError(f"`scales` must be a list of multiples of σ, such as [0.5, 2], but got {scales!r}.")
        self.scales = [checks.number("scales", scale) for scale in (() if scales is None else scales)]
        if not self.schedules:
            raise ValueError("`schedules` is empty. Name at least one schedule, or leave the argument out.")
        for name, schedule in self.schedules.items():
            if schedule.certificate is Certificate.GHOST:
                raise ValueError(
                    f"`schedules[{name!r}]` is a `Ghost`, which is a reference only. Put it in `references`."
                )
            if clash := (self.names_by_scale(name).keys() - {name}) & self.schedules.keys():
                raise ValueError(
                    f"`scales` makes the name {clash.pop()!r}, which `schedules` has too. Rename that one."
                )
        for name, reference in self.references.items():
            if name not in self.schedules:
                raise ValueError(f"`references` names {name!r}, which is not in `schedules`: {list(self.schedules)}.")
            if reference.certificate is Certificate.DATA_DEPENDENT:
                raise ValueError(
                    f"`references[{name!r}]` is {reference!r}, which depends on the training data, so it is not "
                    "admissible. Wrap it as `Ghost(schedule, data)` or `PrefixObservable(schedule)`, or use a "
                    "deterministic schedule."
                )

    def names_by_scale(self, name: str) -> dict[str, float]:
        """Return the names under which a schedule is reported, with their multiples of σ."""
        return {name: 1.0} | {f"{name}_x{scale:g}": scale for scale in self.scales if scale != 1}

    def meter(self, trajectory: "Trajectory") -> Meter:
        return _Traces()


class _Traces(Meter):
    def measure(self, moment: Moment) -> None:
        for geometry in moment.geometries:
            name, figures = geometry.name, moment.figures
            figures[f"vp_trace/{name}"] = geometry.scale**2 * geometry.covariance.trace()
            figures[f"vp_accumulated_trace/{name}"] = geometry.accumulated_trace()
            figures[f"vp_covariance_cost/{name}"] = geometry.cost
            counted = torch.where(moment.applied, geometry.cost, 0.0)
            figures[f"vp_covariance_cost/{name}/cumulative"] = geometry.total_cost + counted
            if geometry.kappa is not None:
                figures[f"vp_kappa/{name}"] = geometry.kappa
