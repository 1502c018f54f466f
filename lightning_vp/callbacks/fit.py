"""The one object per fit. It turns Lightning's hooks into updates on each optimizer's trajectory."""

import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar, cast

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_vp.callbacks import checkpoint, gradients, refusals
from lightning_vp.callbacks.base import Diagnostic
from lightning_vp.callbacks.capture import Capture
from lightning_vp.callbacks.data import FitData
from lightning_vp.callbacks.dropping import UpdateDropper
from lightning_vp.callbacks.leaks import Leaks
from lightning_vp.callbacks.meter import SetupError
from lightning_vp.callbacks.monitors import Monitors
from lightning_vp.callbacks.predictable_covariance import PredictableCovariance
from lightning_vp.callbacks.trajectory import Trajectory
from lightning_vp.core.ranks import Ranks
from lightning_vp.probing import internals
from lightning_vp.probing.environment import shadowed
from lightning_vp.probing.observers import HandlerError
from lightning_vp.probing.passes import loss_in
from lightning_vp.probing.pieces import Piece, lined_up
from lightning_vp.probing.replay import TrainingStep
from lightning_vp.probing.stage import Stage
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
        except HandlerError as error:
            raise error.__cause__ or error from None
        except Exception as error:
            if not self.ranks.all_know(error):  # this process goes on as if nothing were wrong, until it can tell them
                self._untold = self._untold or error
            elif any(self.ranks.gather(self._must_raise(error))):
                raise
            else:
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
        epoch: the epoch of the latest batch. At the end of a fit, the Trainer has counted past it.
        step_hooks: the hooks that it needs on every step.
        trained: whether an update has been made, so that a refusal would cost training.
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
        self.stage = stage = Stage(trainer)
        self.report = Report(trainer, lambda: stage.intact)
        self.card = self.report.card
        self.capture = Capture(trainer, any(getattr(callback, "watch", False) for callback in callbacks))
        self.step_hooks = ["on_train_batch_start", "on_before_optimizer_step", "on_train_batch_end"]
        self.step_hooks.append("on_validation_batch_start")
        if any(callback.kind == "SkipSGD" or getattr(callback, "watch", False) for callback in callbacks):
            self.step_hooks.append("on_before_backward")
        self.data: FitData | None = None
        self._coasting: Trajectory | None = None
        self.started = self.trained = self.finishing = False
        self.step = self.epoch = self._batch_index = 0
        self._dropper, self._shadows = UpdateDropper(trainer), ExitStack()
        self._trajectories: dict[int, Trajectory] = {}
        self._saved: dict[int, dict[str, Any]] = {}
        self._final_state: dict[str, Any] | None = None
        self._untold: Exception | None = None
        self._between_updates, self._keeping, self._in_step, self._ended = True, True, True, False
        self._updated: tuple[Optimizer, int] | None = None
        self._checked_at, self._off = -1, False
        self._began = self._entered = self._spent = 0.0

    def _must_raise(self, error: Exception) -> bool:
        """Say whether an error that no single callback has absorbed ends the fit.

        It does if the fit depends on the library. A refusal does so only while it costs no training.
        """
        needed = any(callback.kind == "SkipSGD" for callback in self.callbacks) or (
            self.started and bool(self.monitors)
        )
        return needed or (isinstance(error, SetupError) and not self.trained)

    @contextmanager
    def _together(self) -> Iterator[None]:
        """Run a block on all processes. An error that one of them has had since the last is raised on all."""
        with self.ranks.together():
            if self._untold is not None:
                raise self._untold
            self.ranks.roll_call()
            yield

    def _current_step(self) -> int:
        automatic = self.trainer.lightning_module.automatic_optimization
        return self.trainer.global_step if automatic else internals.logger_step(self.trainer)

    @_hook
    def start(self, state: dict[str, Any] | None) -> None:
        """Begin, from `state` if it was saved where this fit starts."""
        self._began, self.step = self._entered, self._current_step()
        with self._together():
            refusals.check_optimizers(self.trainer, self.callbacks)
            self.monitors = Monitors(self.trainer, {callback.kind for callback in self.callbacks})
        if state and self.trainer.global_step == state["global_step"] > 0:
            self._saved = dict(state["trajectories"])
        self.started = True

    @_hook
    def before_batch(self, batch: Any, batch_index: int) -> None:
        """Offer the batch to the training sample, and keep it if its update will be looked at."""
        self.epoch, self._batch_index = self.trainer.current_epoch, batch_index
        if not (self._coasting and self.step < self._coasting.quiet_until and not self._coasting.outgrown):
            self._coasting = None
            if self._between_updates:
                self._prepare_update()
        if self.data is None:
            self._meet(batch)
        assert self.data is not None
        if self._keeping:
            self.capture.keep(batch, self.data.rows_of(batch, batch_index), batch_index)
        if self.data.train.collecting:
            self.data.train.offer(batch, self.data.rows_of(batch, batch_index))

    def _meet(self, batch: Any) -> None:
        with self._together():
            self.data = FitData(self.stage, self.ranks, self.callbacks[0].seed, batch)
            self.leaks = Leaks(self.data, self.ranks, self.card, self.trainer.train_dataloader)

    def _prepare_update(self) -> None:
        self._between_updates, self.step = False, self._current_step()
        trajectories, module = self._trajectories.values(), self.trainer.lightning_module
        for trajectory in trajectories:
            trajectory.plan.reach(self.step)
        fresh = len(trajectories) < len(self.trainer.optimizers) or any(t.outgrown for t in trajectories)
        self._keeping = (
            fresh
            or bool(self.monitors.at_update)
            or not module.automatic_optimization
            or any(t.needs_batches(self.step) for t in trajectories)
        )
        self._in_step = self._keeping or any(t.plan.owed for t in trajectories)
        runs_the_step = any(callback.loss_fn is None for callback in self.callbacks) and module.automatic_optimization
        if runs_the_step and (fresh or any(t.replays(self.step) for t in trajectories)):
            self._once("training_step", self._record_step)

    def _once(self, hook: str, stand_in: Callable[..., Any]) -> None:
        """Take the place of the strategy's next call of a hook, which comes after every callback's and the module's."""

        def once(*args: Any, **kwargs: Any) -> Any:
            self._shadows.close()
            return stand_in(functools.partial(getattr(self.trainer.strategy, hook), *args, **kwargs))

        self._shadows.close()
        self._shadows.enter_context(shadowed(self.trainer.strategy, hook, once))

    def _record_step(self, training_step: Callable[[], Any]) -> Any:
        self._before_step()
        output = training_step()
        self._after_step(output)
        return output

    @_hook
    def _before_step(self) -> None:
        self.capture.step = TrainingStep(self.stage)

    @_hook
    def _after_step(self, output: Any) -> None:
        if self.capture.step:
            self.capture.step.ended(output)

    def before_backward(self, loss: Tensor) -> None:
        """Keep the loss that training computed."""
        if self._keeping:
            self.capture.losses.append(loss.detach())

    @_hook
    def before_update(self, optimizer: Optimizer) -> None:
        """Decide on the skip, measure, and advance the schedules."""
        # An optimizer that calls its closure again, as SAM does, is still making the same update.
        earlier, self._updated = self._updated, (optimizer, self.trainer.global_step)
        if earlier == self._updated:
            return
        if self._coasting:
            self._coasting.coast(self.step)
            return
        with self._together() if self._in_step else nullcontext():
            self._update(optimizer)
        self.capture.losses = []

    def _update(self, optimizer: Optimizer) -> None:
        self.report.progress.restart(self.step)
        index = next((i for i, known in enumerate(self.trainer.optimizers) if known is optimizer), None)
        if index is None:
            return
        if any(p.grad is not None for group in optimizer.param_groups for p in group["params"]):
            self.stage.batch_index = self._batch_index
        trajectory = self._trajectories.get(index)
        if self._keeping and (trajectory is None or trajectory.outgrown) and lined_up(self.capture.batches, self.ranks):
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
        if self.data and len(self.trainer.optimizers) == 1 and not trajectory.probes_anything:
            self.data.train.stop()
        return trajectory

    @_hook
    def after_batch(self, outputs: Any) -> None:
        """Report on the update, if this batch ended in one."""
        automatic = self.trainer.lightning_module.automatic_optimization
        updated, self._updated = self._updated is not None or not automatic, None
        if had_loss := not automatic or loss_in(outputs) is not None:
            self.stage.batch_index = self._batch_index
        if self.data:
            self.data.train.after_batch(had_loss, updated)
        self.step += updated
        if self._coasting or not updated:
            return
        self._dropper.detach()
        self.capture.clear()
        self._between_updates = self.trained = True
        with self._together() if self._in_step else nullcontext():
            for trajectory in self._trajectories.values():
                trajectory.after_update()
        if self.monitors and self.monitors.checked_after(self.trainer.global_step):
            self._refresh_monitors()
        # Until something is due, the hooks take a short cut that does nothing but note each update.
        if automatic and not self.monitors and 0 in self._trajectories and self._trajectories[0].can_coast(self.step):
            self._coasting, self._keeping = self._trajectories[0], False

    @_hook
    def before_validation_batch(self, batch: Any, loader_index: int) -> None:
        """Offer the batch to the held-out sample."""
        if self.data:
            self.data.offer_validation(batch, loader_index)

    @_hook
    def after_validation(self) -> None:
        """Put the held-out sample into use."""
        if self.data:
            self.data.end_validation()

    @_hook
    def after_epoch(self) -> None:
        """Close the training sample, and measure each monitored tag afresh."""
        if not self._between_updates and not self._coasting:  # the module ended the epoch before its batch ran
            self.abandon()
            self._between_updates = True
        if self.data:
            self.data.end_epoch()
        self._refresh_monitors()

    @_hook
    def before_monitors_check(self) -> None:
        """Measure each monitored tag afresh."""
        self._refresh_monitors()

    def _refresh_monitors(self) -> None:
        if not (self.started and self.monitors and self._trajectories):
            return
        self.report.progress.restart(self.step)
        with self._together():
            if self._checked_at != self.step and self.monitors.at_rest:
                for trajectory in self._trajectories.values():
                    trajectory.measure_at_rest(self.step, self.monitors.at_rest)
            self._checked_at = self.step
            self.log(self.step, {})
            self.monitors.publish(self.report.writer, self.step)

    def example(self) -> list[Piece]:
        """Return one training batch, if one is at hand."""
        assert self.data is not None
        if self.capture.batches:
            return lined_up(self.capture.batches[:1], self.ranks)
        return [part[0] for part in self.data.train.select(self.data.form.rows * self.ranks.size, 1)]

    def log(self, step: int, figures: Mapping[str, Figure]) -> None:
        """Log figures, with the library's share of the wall time so far."""
        self.report.log(step, figures)
        if not self.finishing:
            self.report.log(step, {"vp_overhead/fraction": self._overhead()})

    def _overhead(self) -> float:
        now = time.perf_counter()
        return (self._spent + now - self._entered) / (now - self._began)

    def measure_without_training(self, batch: Any, optimizer: Optimizer) -> None:
        """Measure the weights as if one update had added its Σ_t. `batch` shows what a training batch looks like."""
        self.start(None)
        self._meet(batch)
        assert self.data is not None
        self.data.train.stop()
        self.capture.keep(batch, self.data.form.rows, 0)
        self.epoch = self.trainer.current_epoch
        self.step, self.finishing, self.stage.batch_index = 1, True, 0
        Trajectory(self, 0, optimizer, None).measure_at_rest(self.step)
        self.leaks.settle()

    def _draw(self) -> None:
        covariance = self.covariance
        schedules = {name: covariance.names_by_scale(name) for name in covariance.schedules} if covariance else {}
        try:
            for trajectory in self._trajectories.values():
                self.report.draw(self.step, schedules, trajectory.suffix)
        except Exception as error:
            self.card.failed("Drawing the figures", error)

    def finish_after_the_other_hooks(self) -> None:
        """Wait for the weights that the fit ends with. Hooks at its end may swap in an average, or the best so far."""
        owners = [self.trainer.lightning_module, *self.trainer.callbacks]  # type: ignore[attr-defined]
        self._ended = True

        def finish(on_train_end: Callable[[], None]) -> None:
            on_train_end()
            self._finish()

        if not any(internals.overrides(owner, "on_fit_end") for owner in owners):
            self._once("on_train_end", finish)

    def tear_down(self) -> dict[str, Any] | None:
        """Print the summary, now that the progress bar has closed. Return the state for a further fit to start from."""
        if self._ended and not self.finishing:
            module = self.trainer.lightning_module
            device = module.device  # Lightning has moved it to the host by now
            module.to(self.trainer.strategy.root_device)
            self._finish()
            module.to(device)
        if self.report.summary:
            self.trainer.print(self.report.summary)
        return self._final_state

    @_hook
    def _finish(self) -> None:
        """Measure the final weights, and write the report."""
        self.finishing = True
        self.report.progress.restart(self.step)
        with self._together():
            if self.data is not None:
                self.leaks.settle()
            for index in range(len(self.trainer.optimizers)):
                if index in self._trajectories:
                    self._trajectories[index].finish(self.step)
                elif self.data is not None:
                    self.card.omit(f"Optimizer {index} took no step that Lightning saw, so it has no figures.")
            if self.data is not None:
                self.leaks.settle()
            self._final_state = self._state()
            if all(callback.figures for callback in self.callbacks):
                self._draw()
            self.report.log(self.step, {"vp_overhead/fraction": self._overhead()})
            card = self.report.finish(self.step, self._overhead())
        for callback in self.callbacks:
            callback.run_card = card

    def abandon(self) -> None:
        """Leave nothing attached to the module or the strategy."""
        self._dropper.detach()
        self._shadows.close()
        self.capture.clear()

    def state_dict(self) -> dict[str, Any] | None:
        """Return the state for a checkpoint. A signal handler may ask for it in the middle of another hook."""
        entered = self._entered
        try:
            return _hook(Fit._state)(self)
        finally:
            self._entered = entered

    def _state(self) -> dict[str, Any]:
        trajectories = {index: trajectory.state_dict() for index, trajectory in self._trajectories.items()}
        return {
            "format": checkpoint.FORMAT,
            "global_step": self.trainer.global_step,
            "trajectories": self._saved | trajectories,
        }
