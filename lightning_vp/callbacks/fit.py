"""The one object per fit. It turns Lightning's hooks into updates on each optimizer's trajectory."""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_vp.callbacks import checkpoint, gradients, refusals
from lightning_vp.callbacks.base import Diagnostic
from lightning_vp.callbacks.capture import Capture
from lightning_vp.callbacks.data import FitData
from lightning_vp.callbacks.dropping import UpdateDropper
from lightning_vp.callbacks.meter import SetupError
from lightning_vp.callbacks.monitors import Monitors
from lightning_vp.callbacks.predictable_covariance import PredictableCovariance
from lightning_vp.callbacks.trajectory import Trajectory
from lightning_vp.core.ranks import Ranks
from lightning_vp.probing import internals
from lightning_vp.reporting.report import Report
from lightning_vp.reporting.writer import Figure

Hook = TypeVar("Hook", bound=Callable[..., Any])


def _hook(hook: Hook) -> Hook:
    """Count a hook's wall time towards `vp_overhead/fraction`, and keep its errors from ending the fit."""

    @functools.wraps(hook)
    def guarded(self: "Fit", *args: Any) -> Any:
        if self._off:
            return None
        self._entered = time.perf_counter()
        try:
            return hook(self, *args)
        except Exception as error:
            if self._must_raise(error):
                raise
            self._off, self._keeping, self._trajectories, self._saved = True, False, {}, {}
            self.abandon()
            self.card.failed("Every diagnostic", error)
            return None
        finally:
            self._spent += time.perf_counter() - self._entered

    return cast(Hook, guarded)


class Fit:
    """Owns the order of the phases, so that the order of the callbacks cannot matter and no pass is paid for twice.

    Attributes:
        step: the step of the update that is being prepared, or of the weights between updates.
        epoch: the epoch that the weights at rest come from. At the end of a fit, the Trainer has counted past it.
        step_hooks: the hooks that it needs on every step.
    """

    def __init__(self, trainer: Trainer, callbacks: Sequence[Diagnostic]) -> None:
        refusals.check_callbacks(trainer, callbacks)
        self.trainer = trainer
        self.covariance = next((c for c in callbacks if isinstance(c, PredictableCovariance)), None)
        user = next((c for c in callbacks if hasattr(c, "independent_draws")), None)
        if self.covariance is None and user is not None:
            self.covariance = PredictableCovariance(
                every_n_steps=user.every_n_steps, budget=user.budget, seed=user.seed
            )
            callbacks = [*callbacks, self.covariance]
        self.callbacks = sorted(callbacks, key=lambda callback: callback.turn)
        self.ranks = Ranks(trainer.global_rank, trainer.world_size, trainer.strategy.root_device)
        self.report = Report(trainer)
        self.card = self.report.card
        self.capture = Capture(trainer, any(getattr(callback, "watch", False) for callback in callbacks))
        self.step_hooks = ["on_train_batch_start", "on_before_optimizer_step", "on_train_batch_end"]
        if any(callback.kind == "SkipSGD" or getattr(callback, "watch", False) for callback in callbacks):
            self.step_hooks.append("on_before_backward")
        self.data: FitData | None = None
        self._coasting: Trajectory | None = None
        self.started = False
        self.step = self.epoch = 0
        self._dropper = UpdateDropper(trainer)
        self._trajectories: dict[int, Trajectory] = {}
        self._saved: dict[int, dict[str, Any]] = {}
        self._between_updates, self._keeping, self._updated = True, True, False
        self._checked_at, self._finishing, self._off, self._trained = -1, False, False, False
        self._began = self._entered = self._spent = 0.0

    def _must_raise(self, error: Exception) -> bool:
        """Say whether an error that no single callback has absorbed ends the fit.

        It does if the fit depends on the library, or if other ranks would be left waiting. A refusal does so only while
        it costs no training.
        """
        needed = any(callback.kind == "SkipSGD" for callback in self.callbacks) or (
            self.started and bool(self.monitors)
        )
        return needed or self.ranks.size > 1 or (isinstance(error, SetupError) and not self._trained)

    def _current_step(self) -> int:
        automatic = self.trainer.lightning_module.automatic_optimization
        return self.trainer.global_step if automatic else internals.logger_step(self.trainer)

    @_hook
    def start(self, state: dict[str, Any] | None) -> None:
        """Begin, from `state` if it was saved where this fit starts."""
        self._began, self.step = self._entered, self._current_step()
        refusals.check_optimizers(self.trainer, self.callbacks)
        self.monitors = Monitors(self.trainer, {callback.kind for callback in self.callbacks})
        if state and self.trainer.global_step == state["global_step"] > 0:
            self._saved = dict(state["trajectories"])
        self.started = True

    @_hook
    def before_batch(self, batch: Any, batch_index: int) -> None:
        """Keep the batch if its update will be looked at."""
        if self._coasting and self.step < self._coasting.quiet_until and not self._coasting.outgrown:
            return
        self._coasting = None
        if self._between_updates:
            self._between_updates, self.step = False, self._current_step()
            trajectories = self._trajectories.values()
            for trajectory in trajectories:
                trajectory.plan.reach(self.step)
            self._keeping = (
                len(trajectories) < len(self.trainer.optimizers)
                or bool(self.monitors.at_update)
                or not self.trainer.lightning_module.automatic_optimization
                or any(t.outgrown or t.needs_batches(self.step) for t in trajectories)
            )
        if self.data is None:
            self.data = FitData(self.trainer, self.ranks, self.callbacks[0].seed, batch)
        if self._keeping:
            self.capture.keep(batch, batch_index)

    def before_backward(self, loss: Tensor) -> None:
        """Keep the loss that training computed."""
        if self._keeping:
            self.capture.losses.append(loss.detach())

    @_hook
    def before_update(self, optimizer: Optimizer) -> None:
        """Decide on the skip, measure, and advance the schedules."""
        self._updated = True
        if self._coasting:
            self._coasting.coast(self.step)
            return
        self.report.progress.restart(self.step)
        index = next((i for i, known in enumerate(self.trainer.optimizers) if known is optimizer), None)
        if index is None:
            return
        trajectory = self._trajectories.get(index)
        if self.capture.batches and (trajectory is None or trajectory.outgrown):
            trajectory = self._begin(index, optimizer, trajectory)
        if trajectory is None:
            return
        forced = self.monitors.at_update if self.monitors and self.monitors.check_follows(self.step) else ()
        if trajectory.before_update(self.step, forced):
            self._dropper.drop(optimizer, self.capture.buffers)

    def _begin(self, index: int, optimizer: Optimizer, earlier: Trajectory | None) -> Trajectory | None:
        """Start a trajectory, or carry one over to a set of trained parameters that has grown."""
        if earlier is None and not gradients.trains_others(optimizer, ()):
            return None
        saved = earlier.state_dict() if earlier else self._saved.pop(index, None)
        trajectory = self._trajectories[index] = Trajectory(self, index, optimizer, saved)
        if earlier is None:
            self.report.begin(self.step)
        return trajectory

    @_hook
    def after_batch(self) -> None:
        """Report on the update, if this batch ended in one."""
        if self._coasting:
            self.step, self._updated = self.step + self._updated, False
            return
        automatic = self.trainer.lightning_module.automatic_optimization
        if automatic and not self._updated:
            return
        self._dropper.detach()
        for trajectory in self._trajectories.values():
            trajectory.after_update()
        self.capture.clear()
        self._between_updates, self._updated = True, False
        self.step, self._trained = self.step + 1, True
        if self.monitors and self.monitors.checked_after(self.trainer.global_step):
            self._refresh_monitors()
        # Until something is due, the hooks take a short cut that does nothing but note each update.
        if automatic and not self.monitors and 0 in self._trajectories and self._trajectories[0].can_coast(self.step):
            self._coasting, self._keeping = self._trajectories[0], False

    @_hook
    def before_monitors_check(self) -> None:
        """Measure each monitored tag afresh."""
        self.epoch = self.trainer.current_epoch
        if self.started and self.monitors and self._trajectories:
            self._refresh_monitors()

    def _refresh_monitors(self) -> None:
        self.epoch = self.trainer.current_epoch
        self.report.progress.restart(self.step)
        if self._checked_at != self.step and self.monitors.at_rest:
            for trajectory in self._trajectories.values():
                trajectory.measure_at_rest(self.step, self.monitors.at_rest)
        self._checked_at = self.step
        self.log(self.step, {})
        self.monitors.publish(self.report.writer, self.step)

    def log(self, step: int, figures: Mapping[str, Figure]) -> None:
        """Log figures, with the library's share of the wall time so far."""
        self.report.log(step, figures)
        if not self._finishing:
            self.report.log(step, {"vp_overhead/fraction": self._overhead()})

    def _overhead(self) -> float:
        now = time.perf_counter()
        return (self._spent + now - self._entered) / (now - self._began)

    def measure_without_training(self, batch: Any, optimizer: Optimizer) -> None:
        """Measure the weights as if one update had added its Σ_t. `batch` shows what a training batch looks like."""
        self.start(None)
        self.before_batch(batch, 0)
        self.step = 1
        Trajectory(self, 0, optimizer, None).measure_at_rest(self.step)

    def _draw(self) -> None:
        covariance = self.covariance
        schedules = {name: covariance.names_by_scale(name) for name in covariance.schedules} if covariance else {}
        try:
            for trajectory in self._trajectories.values():
                self.report.draw(self.step, schedules, trajectory.suffix)
        except Exception as error:
            self.card.failed("Drawing the figures", error)

    @_hook
    def finish(self) -> dict[str, Any]:
        """Measure the final weights, write the report, and return the state that a further fit would start from."""
        self._finishing = True
        self.report.progress.restart(self.step)
        for index in range(len(self.trainer.optimizers)):
            if index in self._trajectories:
                self._trajectories[index].finish(self.step)
            elif self.data is not None:
                self.card.omit(f"Optimizer {index} took no step that Lightning saw, so it has no figures.")
        state = self.state_dict()
        if all(callback.figures for callback in self.callbacks):
            self._draw()
        self.report.log(self.step, {"vp_overhead/fraction": self._overhead()})
        card = self.report.finish(self.step, self._overhead())
        for callback in self.callbacks:
            callback.run_card = card
        return state

    def abandon(self) -> None:
        """Leave nothing attached to the module after an exception."""
        self._dropper.detach()
        self.capture.clear()

    def state_dict(self) -> dict[str, Any]:
        """Return the state for a checkpoint."""
        trajectories = {index: trajectory.state_dict() for index, trajectory in self._trajectories.items()}
        return {
            "format": checkpoint.FORMAT,
            "global_step": self.trainer.global_step,
            "trajectories": self._saved | trajectories,
        }
