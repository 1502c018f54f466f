"""All the named schedules of one trajectory."""

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor

from lightning_vp.callbacks import refusals
from lightning_vp.callbacks.meter import SetupError
from lightning_vp.core.geometry import Geometry
from lightning_vp.core.schedules.admissible import Ghost
from lightning_vp.core.schedules.base import Schedule, Setting, Update
from lightning_vp.core.virtual_noise import VirtualNoise, observes_prefix, reference_of
from lightning_vp.probing.ghost import GhostTrajectory
from lightning_vp.probing.sandbox import Subject

if TYPE_CHECKING:
    from lightning_vp.callbacks.predictable_covariance import PredictableCovariance
    from lightning_vp.callbacks.trajectory import Trajectory


class Noises:
    """Builds each schedule's virtual noise, and keeps one schedule's failure from the others.

    Attributes:
        unbroken: the reported names whose schedule has seen every update of the run.
        constant: whether no schedule needs to see an update.
        needs_batches: whether a schedule reads the training batches.
    """

    def __init__(
        self, callback: "PredictableCovariance", trajectory: "Trajectory", samples: int, saved: dict[str, Any] | None
    ) -> None:
        self._trajectory = trajectory
        self._noises: dict[str, VirtualNoise] = {}
        self._signatures: dict[str, str] = {}
        self.unbroken: set[str] = set()
        setting = Setting(trajectory.space, trajectory.sigma, callback.seed)
        for name, schedule in callback.schedules.items():
            reference = reference_of(schedule, callback.references.get(name), setting)
            scales = callback.names_by_scale(name)
            described = f"{schedule!r}, {schedule.certificate.value}; " + (
                "its own reference"
                if reference is schedule
                else f"reference {reference!r}, {reference.certificate.value}"
            )
            trajectory.card.facts[f"Schedule {name}"] = described
            for group in [{k: v} for k, v in scales.items()] if observes_prefix(schedule, reference) else [scales]:
                key = next(iter(group))
                ghost = self._ghost(callback, name, reference)
                try:
                    self._noises[key] = VirtualNoise(group, schedule, reference, setting, samples, ghost)
                    self._noises[key].check(trajectory.step)
                except (TypeError, ValueError) as error:
                    raise SetupError(f"`schedules[{name!r}]` or its reference cannot be used. {error}") from error
                self._signatures[key] = described
                if self._resume(key, saved):
                    self.unbroken |= group.keys()

        self.constant = all(noise.constant for noise in self._noises.values())
        self.needs_batches = any(noise.track.schedule.needs_hessian for noise in self._noises.values())

    def _ghost(self, callback: "PredictableCovariance", name: str, reference: Schedule) -> GhostTrajectory | None:
        if not isinstance(reference, Ghost):
            return None
        trajectory = self._trajectory
        refusals.check_ghost(trajectory, name, reference)
        subject = Subject(
            trajectory.fit.stage, trajectory.trainer.lightning_module, trajectory.space, trajectory.loss_fn(callback)
        )
        return GhostTrajectory(subject, trajectory.optimizer, reference.data, callback.seed)

    def _resume(self, key: str, saved: dict[str, Any] | None) -> bool:
        """Continue a noise from the checkpoint. Say whether its Σ_{1:t} covers the whole run."""
        noise, step = self._noises[key], self._trajectory.step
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
            if entry["marks"] and saved["dimension"] == self._trajectory.space.dimension:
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
                noise.repeat(self._trajectory.space.scalar(step))
        if not whole:
            self._trajectory.card.omit(
                f"The schedule {key!r} was added part of the way through the run, so its Σ_{{1:t}} counts only the "
                "updates since then, and its information and bound are left out."
            )
        return whole

    def _each(self, action: Callable[[VirtualNoise], object]) -> None:
        for key, noise in list(self._noises.items()):
            try:
                action(noise)
            except Exception as error:
                del self._noises[key]
                self._trajectory.card.failed(f"The schedule {key!r}", error)

    def geometries(self, step: int) -> list[Geometry]:
        """Return every reported name's geometry before the update at `step`. All processes must call this together."""
        for theirs in self._trajectory.ranks.gather(set(self._noises)):
            for key in self._noises.keys() - theirs:
                del self._noises[key]
                self._trajectory.card.failed(f"The schedule {key!r}", RuntimeError("it failed on another rank"))
        found: list[Geometry] = []
        self._each(lambda noise: found.extend(noise.geometries(step)))
        return found

    def advance(self, update: Update, applied: Tensor) -> None:
        """Move every schedule past an update."""
        self._each(lambda noise: noise.advance(update, applied))

    def repeat(self, updates: Tensor) -> None:
        """Move constant schedules past a number of applied updates."""
        self._each(lambda noise: noise.repeat(updates))

    def settle(self) -> None:
        """Tell every schedule that the weights have moved."""
        self._each(VirtualNoise.settle)

    def state_dict(self) -> dict[str, Any]:
        """Return every schedule's state."""
        step, entries = self._trajectory.fit.step, {}

        def save(key: str, noise: VirtualNoise) -> None:
            marks = noise.marks(step)
            entries[key] = {
                "signature": self._signatures[key],
                "marks": (step, marks) if all(map(math.isfinite, marks)) else None,
                "unbroken": key in self.unbroken,
                "state": noise.state_dict(),
            }

        self._each(lambda noise: save(next(key for key, x in self._noises.items() if x is noise), noise))
        return {"dimension": self._trajectory.space.dimension, "noises": entries}
