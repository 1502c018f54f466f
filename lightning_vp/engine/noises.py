"""All the named schedules of one trajectory."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from lightning_vp.core.geometry import Geometry
from lightning_vp.core.schedules.admissible import Ghost
from lightning_vp.core.schedules.base import Setting, Update
from lightning_vp.core.space import ParameterSpace
from lightning_vp.core.virtual_noise import SecondTrajectory, VirtualNoise, observes_prefix, reference_of
from lightning_vp.engine.guard import SetupError
from lightning_vp.engine.state import FitState


class Noises:
    """Builds each schedule's virtual noise, and keeps one schedule's failure from the others.

    Attributes:
        unbroken: the reported names whose schedule has seen every update of the run.
        constant: whether no schedule needs to see an update.
        needs_batches: whether a schedule reads the training batches.
    """

    def __init__(
        self,
        state: FitState,
        space: ParameterSpace,
        sigma: float,
        seed: int,
        make_ghost: Callable[[str, Ghost], SecondTrajectory],
        saved: dict[str, Any] | None,
    ) -> None:
        plan, samples = state.needs.noise, max(state.needs.noise_draws, 1)
        assert plan is not None
        self._state, self._space = state, space
        self._noises: dict[str, VirtualNoise] = {}
        self._signatures: dict[str, str] = {}
        self.unbroken: set[str] = set()
        setting = Setting(space, sigma, seed)
        for name, schedule in plan.schedules.items():
            reference = reference_of(schedule, plan.references.get(name), setting)
            scales = plan.names_by_scale(name)
            # A checkpoint keeps these words, to see that a resumed schedule is the same.
            described = f"{schedule!r}, {schedule.certificate.value}; " + (
                "its own reference"
                if reference is schedule
                else f"reference {reference!r}, {reference.certificate.value}"
            )
            state.card.facts[f"Schedule {name}"] = described
            for group in [{k: v} for k, v in scales.items()] if observes_prefix(schedule, reference) else [scales]:
                key = next(iter(group))
                ghost = make_ghost(name, reference) if isinstance(reference, Ghost) else None
                try:
                    self._noises[key] = VirtualNoise(group, schedule, reference, setting, samples, ghost)
                    self._noises[key].check(state.step)
                except (TypeError, ValueError) as error:
                    raise SetupError(f"`schedules[{name!r}]` or its reference cannot be used. {error}") from error
                self._signatures[key] = described
                if self._resume(key, saved):
                    self.unbroken |= group.keys()

        self.constant = all(noise.constant for noise in self._noises.values())
        self.needs_batches = any(noise.track.schedule.needs_hessian for noise in self._noises.values())

    def _resume(self, key: str, saved: dict[str, Any] | None) -> bool:
        """Continue a noise from the checkpoint. Say whether its Σ_{1:t} covers the whole run."""
        noise, step = self._noises[key], self._state.first_step
        if saved and key in saved["noises"]:
            entry = saved["noises"][key]
            if entry["signature"] != self._signatures[key]:
                raise SetupError(
                    f"The schedule {key!r} was saved as [{entry['signature']}] and is now [{self._signatures[key]}], "
                    "so its Σ_{1:t} cannot continue. Resume with the saved settings, or use a new name."
                )
            try:
                noise.load_state_dict(entry["state"], saved["dimension"])
            except ValueError as error:
                raise SetupError(f"The schedule {key!r} cannot continue. {error}") from error
            if entry["marks"] and saved["dimension"] == self._space.dimension:
                at, marks = entry["marks"]
                if not all(map(partial(math.isclose, rel_tol=1e-4), marks, noise.marks(at))):
                    raise SetupError(
                        f"The schedule {key!r} or its reference gives another covariance than when it was saved, "
                        "so its Σ_{1:t} cannot continue. Resume with the saved settings, or use a new name."
                    )
            whole = entry["unbroken"]
        else:
            whole = step == 0 or noise.constant
            if step and whole:
                noise.repeat(self._space.scalar(step))
        if not whole:
            self._state.card.omit(
                f"The schedule {key!r} was added part of the way through the run, so its Σ_{{1:t}} counts only the "
                "updates since then, and its information and bound are left out."
            )
        return whole

    def _each(self, action: Callable[[str, VirtualNoise], object], together: bool = False) -> None:
        for key, noise in list(self._noises.items()):
            if self._state.guard.attempt(f"The schedule {key!r}", partial(action, key, noise), together=together):
                del self._noises[key]

    def geometries(self, step: int) -> list[Geometry]:
        """Return every reported name's geometry before the update at `step`. All processes must call this together."""
        found: dict[str, list[Geometry]] = {}
        self._each(lambda key, noise: found.update({key: noise.geometries(step)}), together=True)
        return [geometry for key in self._noises for geometry in found[key]]

    def advance(self, update: Update, applied: Tensor) -> None:
        """Move every schedule past an update."""
        self._each(lambda _, noise: noise.advance(update, applied))

    def repeat(self, updates: Tensor) -> None:
        """Move constant schedules past a number of applied updates."""
        self._each(lambda _, noise: noise.repeat(updates))

    def settle(self) -> None:
        """Tell every schedule that the weights have moved."""
        self._each(lambda _, noise: noise.settle())

    def state_dict(self) -> dict[str, Any]:
        """Return every schedule's state."""
        step, entries = self._state.step, {}

        def save(key: str, noise: VirtualNoise) -> None:
            marks = noise.marks(step)
            entries[key] = {
                "signature": self._signatures[key],
                "marks": (step, marks) if all(map(math.isfinite, marks)) else None,
                "unbroken": key in self.unbroken,
                "state": noise.state_dict(),
            }

        self._each(save)
        return {"dimension": self._space.dimension, "noises": entries}
