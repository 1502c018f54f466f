"""The three sums over a trajectory: the summary [232], the information and the bound [141]."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_vp.callbacks.theorem import Coverage
from lightning_vp.core.geometry import Forms, Geometry
from lightning_vp.core.information import InformationSums, as_rates, generalization_bound
from lightning_vp.core.rate_function import RateFunction
from lightning_vp.engine.context import Context
from lightning_vp.engine.moment import Moment
from lightning_vp.probing.rounding import TOLERATED


@dataclass(frozen=True)
class Terms:
    """V and Γ of one geometry at one update: as the paper has them, and debiased where possible."""

    raw: Tensor
    debiased: tuple[Forms, Forms] | None


@dataclass(frozen=True)
class Penalties:
    """The penalty of each geometry, and a function that gives the rate function of the samples behind them.

    Attributes:
        floor: how far rounding alone may have moved a penalty.
    """

    heldout_rate: Callable[[], RateFunction | None]
    floor: float
    values: dict[str, Tensor] = field(default_factory=dict)


class Sums:
    """Joins what `GradientProxies` and `OutputSensitivity` measure. A sum at step k includes the update at k."""

    def __init__(self, context: Context, sub_gaussian: float | None, edited: bool) -> None:
        self.context, self._sub_gaussian = context, sub_gaussian
        self._information = InformationSums(context.space.device, context.first_step)
        self._coverage = Coverage(context, edited)
        self._summary: dict[str, float] = {}
        self._infinite: set[str] = set()
        self._unpublished: dict[str, Tensor] = {}
        self._complete = set(() if context.data.resumed else context.unbroken)
        self._late = set(context.unbroken) - self._complete

    def record(self, steps: Sequence[int], rates: Sequence[Sequence[float | Tensor]], applied: Tensor) -> None:
        """Add some updates' learning rates."""
        if late := ", ".join(map(repr, sorted(self._late))):
            self._late = set()
            self.context.notes.omit(
                f"The information and the bound of {late} are left out: they sum over all updates, and the run was not "
                "measured from its start."
            )
        self._information.record(steps, rates, applied)

    def measure(self, moment: Moment, terms: Mapping[str, Terms]) -> None:
        """Add the moment's terms, and work out the sums. They are published once the update has been seen."""
        penalties = moment.shared.get(Penalties)
        if not (terms or penalties or moment.update is None):
            return
        if terms and moment.update is not None and moment.applied:
            self._add(moment, terms, as_rates(moment.update.rates, self.context.space.device))
        moment.close()
        self._coverage.inspect(moment)
        sub_gaussian = self._constant(penalties) if penalties else None
        for geometry in moment.geometries:
            self._work_out(moment, geometry, sub_gaussian, penalties.values.get(geometry.name) if penalties else None)
        for tag, value in list(self._unpublished.items()) if (floor := penalties.floor if penalties else 0) else ():
            if tag.startswith(("vp_summary", "vp_bound")) and floor > TOLERATED * value.abs():
                del self._unpublished[tag]

    def _add(self, moment: Moment, measured: Mapping[str, Terms], rates: Tensor) -> None:
        matrices, added = {}, {}
        for geometry in moment.geometries:
            eta = rates[: len(raw := measured[geometry.name].raw)]
            added[geometry.name] = (2 * eta @ raw @ eta + geometry.cost).item()
        some_are_finite = any(map(math.isfinite, added.values()))
        for geometry in moment.geometries:
            name, terms = geometry.name, measured[geometry.name]
            # Where no schedule's term is finite and no covariance is to blame, the measurement is passed over.
            if not math.isfinite(added[name]) and (some_are_finite or not geometry.reference.logdet().isfinite()):
                self._give_up(name)
            if not math.isfinite(added[name]) or name in self._infinite:
                continue
            self._summary[name] = self._summary.get(name, 0.0) + added[name]
            if terms.debiased is not None:
                deviation, sensitivity = terms.debiased
                matrices[name] = deviation.reference.by_group, sensitivity.reference.by_group
                matrices[f"{name}/own"] = deviation.own.by_group, sensitivity.own.by_group
        if some_are_finite:
            self._information.measure(moment.step, matrices)

    def _give_up(self, name: str) -> None:
        self._infinite.add(name)
        self._complete.discard(name)
        self._summary.pop(name, None)
        self.context.notes.omit(
            f"The sums of {name!r} are left out from here on: a term was not finite, as when a variance falls to 0. "
            "Keep every variance well above 0."
        )

    def _constant(self, penalties: Penalties) -> Tensor | None:
        """Return R, where the bound applies."""
        if self._coverage.not_sgd or self._coverage.uncovered:
            return None
        if self.context.data.training_set_size is None:
            self.context.notes.fact("Bound", "It starts once an epoch has shown the size of the training set")
            return None
        if (rate := penalties.heldout_rate()) is None:
            return None
        given = self._sub_gaussian
        self._unpublished["vp_loss/sub_gaussian"] = (
            rate.sub_gaussian() if given is None else rate.mean.new_tensor(given)
        )
        return self._unpublished["vp_loss/sub_gaussian"]

    def _work_out(
        self, moment: Moment, geometry: Geometry, sub_gaussian: Tensor | None, penalty: Tensor | None
    ) -> None:
        name, scalars = geometry.name, self._unpublished
        if penalty is not None and name in self._summary:
            scalars[f"vp_summary/{name}"] = penalty + self._summary[name]
        if name not in self._complete or (gradient_terms := self._information.total(name)) is None:
            return
        cost = geometry.total_cost + torch.where(moment.applied, geometry.cost, 0.0)
        scalars[f"vp_information/{name}"] = gradient_terms + cost
        samples = self.context.data.training_set_size
        if penalty is None or sub_gaussian is None or samples is None:
            return
        scalars[f"vp_bound/{name}"] = generalization_bound(gradient_terms + cost, float(sub_gaussian), samples, penalty)
        own = self._information.total(f"{name}/own")
        if geometry.kappa is not None and own is not None:
            comparable = geometry.kappa * own + cost
            scalars[f"vp_bound/{name}/comparable"] = generalization_bound(
                comparable, float(sub_gaussian), samples, penalty
            )

    def publish(self, moment: Moment) -> None:
        """Add the sums to the moment's scalars, under the names that the update's true form allows."""
        self._coverage.verify()
        scalars, self._unpublished = self._unpublished, {}
        not_sgd, uncovered, notes = self._coverage.not_sgd, self._coverage.uncovered, self.context.notes
        if not_sgd:
            scalars = {
                f"{t}/sgd_proxy": v for t, v in scalars.items() if t.startswith(("vp_summary", "vp_information"))
            }
            notes.omit(
                f"vp_bound is left out, and the summary and the information are logged under /sgd_proxy: they assume "
                f"that the update is ηG, and {not_sgd}.",
                warn=False,
            )
        elif uncovered:
            notes.omit(f"vp_bound is left out, since the theorem does not cover this run: {uncovered}.", warn=False)
        moment.scalars.update(scalars)

    def state_dict(self) -> dict[str, Any]:
        """Return the sums in plain containers."""
        return {
            "information": self._information.state_dict(),
            "summary": dict(self._summary),
            "complete": sorted(self._complete),
            "not_sgd": self._coverage.not_sgd,
            "uncovered": self._coverage.uncovered,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from `state_dict`."""
        self._information.load_state_dict(state["information"])
        self._summary = dict(state["summary"])
        self._coverage.not_sgd, self._coverage.uncovered = state["not_sgd"], state["uncovered"]
        self._complete = set(self.context.unbroken).intersection(state["complete"])
        self._late = set(self.context.unbroken) - self._complete
