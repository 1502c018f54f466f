"""One schedule's running state."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from lightning_vp.core.covariance import Covariance
from lightning_vp.core.randomness import borrowed_global_streams, seed_for
from lightning_vp.core.schedules.base import Schedule, Setting, Update


class Track:
    """Runs a schedule in the one order that is predictable: Σ_t is produced, and only then is update t observed."""

    def __init__(self, schedule: Schedule, setting: Setting) -> None:
        self.schedule = schedule
        self._setting = setting
        self._latest: tuple[int, Covariance] | None = None
        with self._private_streams("init"):
            self._state = schedule.init(setting)
        if not isinstance(self._state, dict) or not all(isinstance(value, Tensor) for value in self._state.values()):
            raise TypeError(f"`{type(schedule).__name__}.init` must return a dict of tensors.")

    def _private_streams(self, *purpose: object) -> AbstractContextManager[None]:
        if self.schedule.draws_nothing:
            return nullcontext()
        return borrowed_global_streams(seed_for(self._setting.seed, "schedule", *purpose))

    def covariance(self, step: int) -> Covariance:
        """Return Σ_t for the update that follows `step` others."""
        if self._latest is None or (self._latest[0] != step and not self.schedule.constant):
            with self._private_streams(step):
                self._latest = step, self.schedule.covariance(self._state, step, self._setting)
        return self._latest[1]

    def check(self, step: int) -> None:
        """Raise unless the schedule gives a positive definite covariance. This waits for the device."""
        covariance, name = self.covariance(step), type(self.schedule).__name__
        if not isinstance(covariance, Covariance):
            raise TypeError(
                f"`{name}.covariance` returned {type(covariance).__name__}. Return a `DiagonalCovariance`, a "
                "`LowRankCovariance` or a `DenseCovariance`."
            )
        if not covariance.logdet().isfinite():
            raise ValueError(f"`{name}.covariance` is not positive definite. Keep every variance finite and above 0.")

    def observe(self, past: Update, applied: Tensor) -> None:
        """Move past an update, or stay put where the 0-d bool `applied` is false."""
        with self._private_streams(past.step, "update"):
            state = self.schedule.update(self._state, past, self._setting)
        self._latest = None
        self._state = {
            name: old if state[name] is old else torch.where(applied, state[name], old)
            for name, old in self._state.items()
        }

    def state_dict(self) -> dict[str, Any]:
        """Return the state as CPU tensors."""
        return {name: self._setting.space.export(value) for name, value in self._state.items()}

    def load_state_dict(self, state: dict[str, Any], dimension: int) -> None:
        """Continue from a state that was saved when the space had `dimension` coordinates."""
        self._latest = None
        self._state = {
            name: self._setting.space.adopt(state[name], dimension).to(fresh.dtype)
            for name, fresh in self._state.items()
        }
