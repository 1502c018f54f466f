"""The three sums over a trajectory: the summary [232], the information and the bound [141]."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lightning_vp.callbacks.moment import Moment
from lightning_vp.callbacks.theorem import Coverage
from lightning_vp.core.geometry import Geometry
from lightning_vp.core.information import InformationSums, as_rates, generalization_bound

if TYPE_CHECKING:
    from lightning_vp.callbacks.trajectory import Trajectory


class Sums:
    """Joins what `GradientProxies` and `OutputSensitivity` measure. A sum at step k includes the update at k."""

    def __init__(
        self, trajectory: "Trajectory", gradients: Any, sub_gaussian: float | None, saved: dict[str, Any] | None
    ) -> None:
        self._trajectory, self._gradients, self._sub_gaussian = trajectory, gradients, sub_gaussian
        self.information = InformationSums(trajectory.space.device, trajectory.step)
        self._coverage = Coverage(trajectory, gradients.edited)
        self._summary: dict[str, float] = {}
        self._infinite: set[str] = set()
        self._unpublished: dict[str, Tensor] = {}
        self._complete = set(trajectory.noises.unbroken if trajectory.noises else ())
        trajectory.card.facts["Sums"] = (
            "They use the deviation from the held-out gradient and the sensitivity, in the reference geometry: as the "
            "paper has them in the summary, and debiased in the information and the bound. None is a certificate"
        )
        if saved:
            self.information.load_state_dict(saved["information"])
            self._summary = dict(saved["summary"])
            self._coverage.not_sgd, self._coverage.uncovered = saved["not_sgd"], saved["uncovered"]
        if trajectory.step:
            late = self._complete - set(saved["complete"] if saved else ())
            self._complete -= late
            if late:
                trajectory.card.omit(
                    f"The information and the bound of {', '.join(map(repr, sorted(late)))} are left out: they sum "
                    "over all updates, and the run was not measured from its start."
                )

    def measure(self, moment: Moment) -> None:
        """Add the moment's terms, and work out the sums. They are published once the update has been seen."""
        if not (moment.terms or moment.penalties or moment.update is None) or not self._gradients.comparable:
            return
        if moment.terms and moment.update is not None and moment.applied:
            self._add(moment, as_rates(moment.update.rates, self._trajectory.space.device))
        moment.close()
        self._coverage.inspect(moment)
        sub_gaussian = self._constant(moment)
        for geometry in moment.geometries:
            self._work_out(moment, geometry, sub_gaussian)

    def _add(self, moment: Moment, rates: Tensor) -> None:
        matrices, added = {}, {}
        for geometry in moment.geometries:
            eta = rates[: len(raw := moment.terms[geometry.name].raw)]
            added[geometry.name] = (2 * eta @ raw @ eta + geometry.cost).item()
        some_are_finite = any(map(math.isfinite, added.values()))
        for geometry in moment.geometries:
            name, terms = geometry.name, moment.terms[geometry.name]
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
            self.information.measure(moment.step, matrices)

    def _give_up(self, name: str) -> None:
        self._infinite.add(name)
        self._complete.discard(name)
        self._summary.pop(name, None)
        self._trajectory.card.omit(
            f"The sums of {name!r} are left out from here on: a term was not finite, as when a variance falls to 0. "
            "Keep every variance well above 0."
        )

    def _constant(self, moment: Moment) -> Tensor | None:
        """Return R, where the bound applies."""
        if self._coverage.not_sgd or self._coverage.uncovered or moment.heldout_rate is None:
            return None
        if self._trajectory.data.training_set_size is None:
            self._trajectory.card.facts["Bound"] = "It starts once an epoch has shown the size of the training set"
            return None
        if (rate := moment.heldout_rate()) is None:
            return None
        given = self._sub_gaussian
        self._unpublished["vp_loss/sub_gaussian"] = (
            rate.sub_gaussian() if given is None else rate.mean.new_tensor(given)
        )
        return self._unpublished["vp_loss/sub_gaussian"]

    def _work_out(self, moment: Moment, geometry: Geometry, sub_gaussian: Tensor | None) -> None:
        name, figures = geometry.name, self._unpublished
        penalty = moment.penalties.get(name)
        if penalty is not None and name in self._summary:
            figures[f"vp_summary/{name}"] = penalty + self._summary[name]
        if name not in self._complete or (gradient_terms := self.information.total(name)) is None:
            return
        cost = geometry.total_cost + torch.where(moment.applied, geometry.cost, 0.0)
        figures[f"vp_information/{name}"] = gradient_terms + cost
        samples = self._trajectory.data.training_set_size
        if penalty is None or sub_gaussian is None or samples is None:
            return
        figures[f"vp_bound/{name}"] = generalization_bound(gradient_terms + cost, sub_gaussian, samples, penalty)
        own = self.information.total(f"{name}/own")
        if geometry.kappa is not None and own is not None:
            comparable = geometry.kappa * own + cost
            figures[f"vp_bound/{name}/comparable"] = generalization_bound(comparable, sub_gaussian, samples, penalty)

    def publish(self, moment: Moment) -> None:
        """Add the sums to the moment's figures, under the names that the update's true form allows."""
        self._coverage.verify()
        figures, self._unpublished = self._unpublished, {}
        not_sgd, uncovered, card = self._coverage.not_sgd, self._coverage.uncovered, self._trajectory.card
        if not_sgd:
            figures = {
                f"{t}/sgd_proxy": v for t, v in figures.items() if t.startswith(("vp_summary", "vp_information"))
            }
            card.omit(
                f"vp_bound is left out, and the summary and the information are logged under /sgd_proxy: they assume "
                f"that the update is ηG, and {not_sgd}.",
                None,
            )
        elif uncovered:
            card.omit(f"vp_bound is left out, since the theorem does not cover this run: {uncovered}.", None)
        moment.figures.update(figures)

    def state_dict(self) -> dict[str, Any]:
        """Return the sums in plain containers."""
        return {
            "information": self.information.state_dict(),
            "summary": dict(self._summary),
            "complete": sorted(self._complete),
            "not_sgd": self._coverage.not_sgd,
            "uncovered": self._coverage.uncovered,
        }
