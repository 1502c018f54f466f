"""The callback that keeps the virtual noise's covariances."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from matplotlib.figure import Figure as Plot

from lightning_vp.core import checks
from lightning_vp.core.schedules.base import Certificate, Schedule
from lightning_vp.core.schedules.fixed import Isotropic
from lightning_vp.engine.context import Context
from lightning_vp.engine.diagnostic import Diagnostic
from lightning_vp.engine.meter import Meter
from lightning_vp.engine.moment import Moment
from lightning_vp.engine.needs import Needs, NoisePlan
from lightning_vp.reporting import plots
from lightning_vp.reporting.reading import Curve
from lightning_vp.reporting.tags import tags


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
    tags = (*tags("vp_trace/<s> vp_accumulated_trace/<s> vp_covariance_cost/<s>[/cumulative] vp_kappa/<s>"),)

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
        self._plan = NoisePlan(self.schedules, self.references, tuple(self.scales))
        self.needs = Needs(noise=self._plan)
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
        return self._plan.names_by_scale(name)

    def meter(self, context: Context) -> Meter:
        return _Traces(context)


def default_covariance(settings: Diagnostic) -> list[PredictableCovariance]:
    """Return the companion of a diagnostic that needs virtual noise."""
    shared = ("every_n_steps", "budget", "sample_memory", "seed")
    return [PredictableCovariance(**{name: getattr(settings, name) for name in shared})]


class _Traces(Meter):
    def measure(self, moment: Moment) -> None:
        for geometry in moment.geometries:
            name, scalars = geometry.name, moment.scalars
            scalars[f"vp_trace/{name}"] = geometry.scale**2 * geometry.covariance.trace()
            scalars[f"vp_accumulated_trace/{name}"] = geometry.accumulated_trace()
            scalars[f"vp_covariance_cost/{name}"] = geometry.cost
            counted = torch.where(moment.applied, geometry.cost, 0.0)
            scalars[f"vp_covariance_cost/{name}/cumulative"] = geometry.total_cost + counted
            if geometry.kappa is not None:
                scalars[f"vp_kappa/{name}"] = geometry.kappa

    def plots(self, curves: Mapping[str, Curve]) -> Iterable[tuple[str, Plot]]:
        assert self.context.needs.noise is not None
        return plots.virtual_noise(curves, self.context.needs.noise.names)
