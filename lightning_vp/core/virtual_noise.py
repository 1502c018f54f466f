"""The virtual noise of one named schedule along a trajectory: Σ_t, its reference, Σ_{1:t} and the covariance cost."""

from collections.abc import Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from lightning_vp.core.accumulation import AccumulatedCovariance
from lightning_vp.core.covariance import Covariance, LowRankCovariance
from lightning_vp.core.geometry import Geometry
from lightning_vp.core.randomness import seed_for
from lightning_vp.core.schedules.base import Certificate, Schedule, Setting, Update
from lightning_vp.core.schedules.fixed import Isotropic
from lightning_vp.core.track import Track


class SecondTrajectory(Protocol):
    """The training run that feeds a `Ghost` reference."""

    def feed(self, track: Track, step: int) -> None:
        """Take one update and show it to `track`."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


def reference_of(schedule: Schedule, given: Schedule | None, setting: Setting) -> Schedule:
    """Return the admissible reference in force: the given one, the schedule itself, or isotropic noise at its scale."""
    if given is not None:
        return given
    if schedule.certificate is Certificate.DATA_DEPENDENT:
        return Isotropic(schedule.base_sigma(setting))
    return schedule


def observes_prefix(*schedules: Schedule) -> bool:
    """Say whether any of `schedules` depends on the realised noise, and so on its scale."""
    return any(schedule.certificate is Certificate.PREFIX_OBSERVABLE for schedule in schedules)


class VirtualNoise:
    """Advances a schedule and its reference at every update, without reading a value on the host.

    Args:
        scales: the multiple of σ for each name under which this noise is reported. Noise that observes its own prefix
            can serve one scale only.
        samples: how many independent draws from Σ_{1:t} a measurement may ask for.
    """

    def __init__(
        self,
        scales: Mapping[str, float],
        schedule: Schedule,
        reference: Schedule,
        setting: Setting,
        samples: int,
        ghost: SecondTrajectory | None = None,
    ) -> None:
        space = setting.space
        self._scales = scales
        self._setting = setting
        self._ghost = ghost
        self.track = Track(schedule, setting)
        self.reference = self.track if reference is schedule else Track(reference, setting)
        self._tracks = [self.track] if reference is schedule else [self.track, self.reference]
        self._accumulated = AccumulatedCovariance(space, samples)
        self._totals = {"cost": space.scalar(0.0), "kappa": space.scalar(1.0)}
        if observes_prefix(schedule, reference):
            self._totals["realised"] = space.zeros()
        self._compared: tuple[Covariance, Covariance, Tensor, Tensor | None] | None = None
        self._in_flight: tuple[int, Tensor, Tensor, Tensor] | None = None

    def _compare(self, step: int) -> tuple[Covariance, Covariance, Tensor, Tensor | None]:
        """Return Σ_t, the reference, the cost [229] and the largest ratio of their variances."""
        covariance, reference = self.track.covariance(step), self.reference.covariance(step)
        if self._compared is None or self._compared[0] is not covariance or self._compared[1] is not reference:
            space = self._setting.space
            cost = space.scalar(0.0) if reference is covariance else covariance.kl(reference)
            diagonal = covariance.factors is None and reference.factors is None
            ratio = space.max(covariance.ridge / reference.ridge) if diagonal else None
            self._compared = covariance, reference, cost, ratio
        return self._compared

    def geometries(self, step: int) -> list[Geometry]:
        """Return the state before the update at `step`, once for each scale."""
        covariance, reference, cost, ratio = self._compare(step)
        kappa = None if ratio is None else self._totals["kappa"].maximum(ratio)
        total_cost, realised = self._totals["cost"], self._totals.get("realised")
        return [
            Geometry(name, scale, covariance, reference, self._accumulated, cost, total_cost, kappa, realised)
            for name, scale in self._scales.items()
        ]

    def advance(self, update: Update, applied: Tensor) -> None:
        """Use Σ_t, and only then show the update to the schedule. Call `settle` once the weights have moved."""
        space, seed = self._setting.space, seed_for(self._setting.seed, update.step, "virtual noise")
        covariance, reference, cost, ratio = self._compare(update.step)
        self._accumulated.add(covariance, applied, seed)
        if reference is not covariance:
            self._totals["cost"] = self._totals["cost"] + torch.where(applied, cost, 0.0)
            if ratio is not None:
                self._totals["kappa"] = self._totals["kappa"].maximum(torch.where(applied, ratio, 1.0))
        if "realised" in self._totals:
            (scale,) = self._scales.values()
            noise = covariance.sample(seed).mul_(applied).mul_(scale)
            self._totals["realised"] = self._totals["realised"] + noise
            self._in_flight = update.step, space.weights(), noise, applied
        if self.track.schedule.certificate is Certificate.DATA_DEPENDENT:
            self.track.observe(update, applied)
        if self._ghost is not None:
            self._ghost.feed(self.reference, update.step)

    def settle(self) -> None:
        """Show the last increment of W + ξ to the schedules that observe the virtual path."""
        if self._in_flight is None:
            return
        (step, before, noise, applied), self._in_flight = self._in_flight, None
        increment = self._setting.space.weights().sub_(before).add_(noise)
        norm = self._setting.space.norm(increment)
        for track in self._tracks:
            if observes_prefix(track.schedule):
                track.observe(Update(step, norm, lambda: increment), applied & norm.isfinite())

    @property
    def constant(self) -> bool:
        """Whether every update adds the same, so that `repeat` can stand in for `advance`."""
        constant = all(track.schedule.constant for track in self._tracks)
        return constant and not isinstance(self.track.covariance(0), LowRankCovariance)

    def repeat(self, updates: Tensor) -> None:
        """Account for a number of applied updates at once. The noise must be `constant`."""
        covariance, _, cost, _ = self._compare(0)
        self._accumulated.add(covariance, updates, seed=0)
        self._totals["cost"] = self._totals["cost"] + cost * updates

    def check(self, step: int) -> None:
        """Raise unless both covariances are positive definite."""
        for track in self._tracks:
            track.check(step)

    def marks(self, step: int) -> list[float]:
        """Return numbers that depend on Σ_t and on the reference, and so show whether their settings have changed."""
        covariances = [track.covariance(step) for track in self._tracks]
        space = self._setting.space
        marks = [x for c in covariances for x in (space.sums(c.diagonal()), (c.logdet() / space.dimension).exp()[None])]
        return torch.cat(marks).tolist()

    def state_dict(self) -> dict[str, Any]:
        """Return the state as plain containers and CPU tensors."""
        return {
            "tracks": [track.state_dict() for track in self._tracks],
            "accumulated": self._accumulated.state_dict(),
            "totals": {name: self._setting.space.export(total) for name, total in self._totals.items()},
            "ghost": self._ghost and self._ghost.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any], dimension: int) -> None:
        """Continue from a state that was saved when the space had `dimension` coordinates."""
        for track, saved in zip(self._tracks, state["tracks"], strict=True):
            track.load_state_dict(saved, dimension)
        self._accumulated.load_state_dict(state["accumulated"], dimension)
        self._totals = {name: self._setting.space.adopt(total, dimension) for name, total in state["totals"].items()}
        if self._ghost is not None:
            self._ghost.load_state_dict(state["ghost"])
