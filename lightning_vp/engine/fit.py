"""The one object per fit. It turns Lightning's hooks into updates on each optimizer's trajectory."""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, TypeVar, cast

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_vp.engine import checkpoint, contract, gradients, refusals
from lightning_vp.engine.bulletin import Bulletin
from lightning_vp.engine.capture import Capture, SampleOrder
from lightning_vp.engine.data import FitData
from lightning_vp.engine.dropping import dropping
from lightning_vp.engine.meter import Definition
from lightning_vp.engine.needs import Needs
from lightning_vp.engine.state import FitState, Phase
from lightning_vp.engine.trajectory import Demand, Trajectory
from lightning_vp.probing import internals
from lightning_vp.probing.environment import shadowed
from lightning_vp.probing.observers import HandlerError
from lightning_vp.probing.passes import loss_in
from lightning_vp.probing.pieces import lined_up
from lightning_vp.probing.replay import TrainingStep
from lightning_vp.reporting.report import ENDED
from lightning_vp.reporting.tags import Catalogue

Hook = TypeVar("Hook", bound=Callable[..., Any])


def _hook(together: Callable[["Fit"], bool] = lambda fit: False) -> Callable[[Hook], Hook]:
    """Count a hook's time towards `vp_overhead/fraction`, and let an error in it switch all diagnostics off.

    Args:
        together: says whether the processes work together in this call.
    """

    def decorate(hook: Hook) -> Hook:
        @functools.wraps(hook)
        def guarded(self: "Fit", *args: Any) -> None:
            state = self.state
            if state.phase is Phase.OFF:
                return
            essential = state.needs.essential or bool(state.monitors)
            try:
                with state.report.clock:
                    work = functools.partial(hook, self, *args)
                    verdict = state.guard.attempt(
                        "Every diagnostic", work, together=together(self), essential=essential
                    )
            except HandlerError as error:
                raise error.__cause__ or error from None
            if verdict and verdict.failure:
                state.phase, self._trajectories, self._saved = Phase.OFF, {}, {}
                self.abandon()

        return cast(Hook, guarded)

    return decorate


def _always(fit: "Fit") -> bool:
    return True


def _if_measured(fit: "Fit") -> bool:
    return fit.state.ranks.size > 1 and fit.demand >= Demand.MEASUREMENT


class Fit:
    """Owns the order of the phases, so that the order of the callbacks cannot matter and no pass is paid for twice.

    Attributes:
        demand: what is needed of the current update.
        final_state: what a further fit starts from.
    """

    def __init__(self, trainer: Trainer, diagnostics: Sequence[Definition]) -> None:
        for diagnostic in diagnostics:
            contract.check_declarations(diagnostic)
        refusals.check_diagnostics(trainer, diagnostics)
        companions = {other.name: other for x in reversed(diagnostics) for other in x.companions()}
        everyone = companions | {diagnostic.name: diagnostic for diagnostic in diagnostics}
        self._diagnostics = sorted(everyone.values(), key=lambda diagnostic: (diagnostic.turn, diagnostic.name))
        needs = Needs.of_all(diagnostic.needs for diagnostic in self._diagnostics)
        self.state = FitState(trainer, needs, Catalogue(tag for x in self._diagnostics for tag in x.tags))
        self._trainer, self._automatic = trainer, trainer.lightning_module.automatic_optimization
        self._data: FitData | None = None
        self._trajectories: dict[int, Trajectory] = {}
        self._saved: dict[int, dict[str, Any]] = {}
        self._order = SampleOrder(trainer) if needs.sample_indices else None
        self._capture: Capture | None = None
        self._stand_ins = ExitStack()
        self._bulletin = Bulletin(self.state, self._diagnostics)
        self._saved_health: dict[str, Any] | None = None
        self.demand = Demand.REPLAY
        self.final_state: dict[str, Any] | None = None

    def listen(self, on: bool) -> None:
        """Start or stop noting which indices the loaders fetch, if that is needed."""
        if self.state.history:
            internals.note_indices(self, on)

    def _current_step(self) -> int:
        return self._trainer.global_step if self._automatic else internals.logger_step(self._trainer)

    @_hook(_always)
    def start(self, saved: dict[str, Any] | None) -> None:
        """Begin, from `saved` if that was saved where this fit starts."""
        state = self.state
        state.report.clock.start()
        state.step = state.first_step = state.report.first_step = self._current_step()
        refusals.check_optimizers(self._trainer, self._diagnostics)
        state.monitors.find(self._diagnostics)
        state.report.clear()
        if saved and self._trainer.global_step == saved["global_step"] > 0:
            self._saved, self._saved_health = dict(saved["trajectories"]), saved.get("health")
            state.report.earlier = saved.get("curves", {})
            if state.history:
                state.history.load_state_dict(saved.get("history"))
        state.phase = Phase.TRAINING

    @_hook(lambda fit: fit._data is None)
    def before_batch(self, batch: Any, batch_index: int) -> None:
        """Offer the batch to the training sample, and keep it if its update will be looked at."""
        state = self.state
        state.epoch = self._trainer.current_epoch
        capture = self._capture = self._capture or self._prepare_update()
        capture.batch_index = batch_index
        if (data := self._data) is None:
            data = self._data = FitData(state.stage, state.ranks, state.card, self._diagnostics, batch)
            state.health.start(data.form.rows, self._saved_health)
        if not (state.history or data.train.collecting or self.demand >= Demand.BATCHES):
            return
        rows = data.rows_of(batch, batch_index)
        if self.demand >= Demand.BATCHES:
            if 2 * len(capture.batches) == self._trainer.accumulate_grad_batches and 0 in self._trajectories:
                capture.halfway = self._trajectories[0].gradient_so_far()
            capture.keep(state, batch, rows, self._order)
        if state.history:
            kept = capture.batches[-1].data if self.demand >= Demand.BATCHES else None
            state.history.before_batch(batch, rows, kept, self.demand is Demand.REPLAY)
        if data.train.collecting:
            data.train.offer(batch, rows, state.catch_up)

    def _prepare_update(self) -> Capture:
        step = self.state.step = self._current_step()
        demands = [trajectory.demand(step) for trajectory in self._trajectories.values()]
        if len(demands) < len(self._trainer.optimizers):
            demands.append(Demand.REPLAY)
        if self.state.monitors.at_update or not self._automatic:
            demands.append(Demand.BATCHES)
        self.demand = max(demands, default=Demand.NOTHING)
        if self.demand is Demand.REPLAY and self._automatic and any(x.loss_fn is None for x in self._diagnostics):
            self._once("training_step", self._record_step)
        return Capture()

    def _once(self, hook: str, stand_in: Callable[..., Any]) -> None:
        """Take the place of the strategy's next call of a hook, which comes after every callback's and the module's."""

        def once(*args: Any, **kwargs: Any) -> Any:
            self._stand_ins.close()
            return stand_in(functools.partial(getattr(self._trainer.strategy, hook), *args, **kwargs))

        self._stand_ins.enter_context(shadowed(self._trainer.strategy, hook, once))

    def _record_step(self, training_step: Callable[[], Any]) -> Any:
        self._before_step()
        self._after_step(output := training_step())
        return output

    @_hook()
    def _before_step(self) -> None:
        if self._capture:
            self._capture.step = TrainingStep(self.state.stage)

    @_hook()
    def _after_step(self, output: Any) -> None:
        if self._capture and self._capture.step:
            self._capture.step.ended(output)

    def before_backward(self, loss: Tensor) -> None:
        """Keep the loss that training computed, and each sample's."""
        needs = self.state.needs
        if self._capture and (needs.training_loss or (needs.halfway and self._trainer.accumulate_grad_batches > 1)):
            self._capture.losses.append(loss.detach())
        if self._capture and self.state.history:
            with self.state.report.clock:
                self.state.history.before_backward(loss)

    @_hook(_if_measured)
    def before_update(self, optimizer: Optimizer) -> None:
        """Decide on the skip, measure, and advance the schedules."""
        state, capture, update = self.state, self._capture, (optimizer, self._trainer.global_step)
        # An optimizer that calls its closure again, as SAM does, is still making the same update.
        if capture is None or capture.update == update:
            return
        capture.update = update
        if self.demand is Demand.NOTHING:
            return self._trajectories[0].note_idle_update()
        if (index := next((i for i, known in enumerate(self._trainer.optimizers) if known is optimizer), None)) is None:
            return
        state.report.progress.restart(state.step)
        if any(p.grad is not None for group in optimizer.param_groups for p in group["params"]):
            state.stage.batch_index = capture.batch_index
        if self.demand is Demand.REPLAY and lined_up(capture.batches, state.ranks):
            self._begin(index, optimizer)
        if trajectory := self._trajectories.get(index):
            forced = state.monitors.at_update if state.monitors and state.monitors.check_follows(state.step) else ()
            if trajectory.before_update(capture, forced):
                self._stand_ins.enter_context(dropping(self._trainer, optimizer, capture.buffers))
        capture.losses = []

    def _begin(self, index: int, optimizer: Optimizer) -> None:
        """Start a trajectory if it has none, or carry one over to a set of trained parameters that has grown."""
        assert self._data is not None
        earlier = self._trajectories.get(index)
        if earlier.outgrown if earlier else gradients.trains_others(optimizer, ()):
            self.state.catch_up()
            saved = earlier.state_dict() if earlier else self._saved.pop(index, None)
            self._trajectories[index] = Trajectory(self.state, self._data, self._diagnostics, optimizer, saved)
            if not self._trajectories[index].probes:
                self._data.train.stop()

    @_hook(_if_measured)
    def after_batch(self, outputs: Any) -> None:
        """Report on the update, if this batch ended in one."""
        state, capture = self.state, self._capture
        if capture is None or self._data is None:
            return
        if state.history:
            state.history.after_batch(outputs)
        updated = capture.update is not None or not self._automatic
        loss = loss_in(outputs) if self._automatic else None
        unread = loss is not None and state.health.note_loss(state.step, loss)
        if had_loss := not self._automatic or loss is not None:
            state.stage.batch_index = capture.batch_index
        if updated:
            self.abandon()
            state.step += 1
        self._data.train.after_batch(had_loss, updated)
        if updated and self.demand is not Demand.NOTHING:
            for trajectory in self._trajectories.values():
                trajectory.after_update()
        if updated and state.monitors and state.monitors.checked_after(self._trainer.global_step):
            self.refresh_monitors()
        if updated and (unread or state.step - 1 in (state.measured_at, state.first_step)):
            self._bulletin.refresh(self._trajectories.values(), state.step - 1 in (state.measured_at, state.first_step))

    @_hook()
    def before_validation_batch(self, batch: Any, loader_index: int) -> None:
        """Offer the batch to the held-out sample."""
        if self._data:
            self._data.offer_validation(batch, loader_index, self.state.catch_up)

    @_hook()
    def after_validation(self) -> None:
        """Put the held-out sample into use."""
        if self._data:
            self._data.end_validation()

    @_hook()
    def after_epoch(self) -> None:
        """Close the training sample, and see whether training has diverged."""
        self.abandon()  # the module may have ended the epoch before its batch ran
        if self._data:
            uses = [trajectory.next_use_of_samples - self.state.step for trajectory in self._trajectories.values()]
            self._data.end_epoch(0 if self.state.monitors else min(uses, default=0))
            self._bulletin.refresh(self._trajectories.values(), measured=False)

    @_hook(lambda fit: bool(fit.state.monitors))
    def refresh_monitors(self) -> None:
        """Measure each monitored tag afresh."""
        state = self.state
        if state.monitors and self._trajectories:
            state.report.progress.restart(state.step)
            for trajectory in self._trajectories.values() if state.monitors.is_stale(state.step) else ():
                trajectory.measure_at_rest(state.monitors.at_rest)
            state.report.log_overhead(state.step)
            state.monitors.publish(state.report.writer, state.step)

    def measure_without_training(self, batch: Any, optimizer: Optimizer) -> None:
        """Measure the weights as if one update had added its Σ_t. `batch` shows what a training batch looks like."""
        state, capture = self.state, Capture()
        self.start(None)
        data = FitData(state.stage, state.ranks, state.card, self._diagnostics, batch)
        data.train.stop()
        capture.keep(state, batch, data.form.rows, None)
        state.step = state.first_step = 1
        state.epoch, state.stage.batch_index, state.phase = self._trainer.current_epoch, 0, Phase.FINAL
        trajectory = Trajectory(state, data, self._diagnostics, optimizer, None)
        trajectory.begin_at_rest(capture)
        trajectory.measure_at_rest()
        data.leaks.settle()

    def finish_after_the_other_hooks(self) -> None:
        """Wait for the weights that the fit ends with. Hooks at its end may swap in an average, or the best so far."""
        owners = [self._trainer.lightning_module, *self._trainer.callbacks]  # type: ignore[attr-defined]
        self.state.phase = max(self.state.phase, Phase.ENDED)
        if not any(internals.overrides(owner, "on_fit_end") for owner in owners):
            self._once("on_train_end", lambda on_train_end: (on_train_end(), self._finish()))

    def tear_down(self) -> None:
        """Finish if that had to wait, and print the summary now that the progress bar has closed."""
        if self.state.phase is Phase.ENDED:
            module = self._trainer.lightning_module
            device = module.device  # Lightning has moved it to the host by now
            module.to(self._trainer.strategy.root_device)
            self._finish()
            module.to(device)
        if self.state.report.summary:
            self._trainer.print(self.state.report.summary)

    @_hook(_always)
    def _finish(self) -> None:
        """Measure the final weights, and write the report."""
        state, trajectories = self.state, self._trajectories.values()
        state.phase, state.report.clock.final = Phase.FINAL, True
        state.catch_up()
        state.report.progress.restart(state.step)
        if self._data is not None:
            self._data.leaks.settle()
            for trajectory in trajectories:
                trajectory.finish()
            self._data.leaks.settle()  # a sample may have been read only now
            for index in sorted(set(range(len(self._trainer.optimizers))) - self._trajectories.keys()):
                state.card.omit(
                    f"Optimizer {index} took no step that Lightning saw, so it has no figures. To get them, step it "
                    "through `self.optimizers()` with `use_pl_optimizer=True`."
                )
        self._bulletin.check_health(trajectories, final=True)
        self._bulletin.close(trajectories, ENDED)
        self.final_state = self.state_dict()

    def interrupt(self, error: BaseException) -> None:
        """Write what is known after Ctrl-C or an error. No probe runs, and no process waits for another."""
        self.abandon()
        state = self.state
        if state.phase in (Phase.TRAINING, Phase.ENDED) and state.trained:
            state.phase = Phase.FINAL
            with state.report.clock, suppress(Exception):  # the user's own error is the one to be seen
                if state.ranks.size == 1:
                    self._bulletin.check_health(self._trajectories.values(), final=True)
                    for trajectory in self._trajectories.values():
                        trajectory.finish(measure=False)
                self._bulletin.close(self._trajectories.values(), f"where a {type(error).__name__} ended the fit")
                self._trainer.print(state.report.summary)

    def abandon(self) -> None:
        """Forget the current update, and leave nothing attached to the module or the strategy."""
        self._stand_ins.close()
        self._capture = None

    def state_dict(self) -> dict[str, Any]:
        """Return the state for a checkpoint. It is empty if the diagnostics are off."""
        saved: dict[str, Any] = {}
        self._save(saved)
        return saved

    @_hook()
    def _save(self, saved: dict[str, Any]) -> None:
        self.state.catch_up()
        trajectories = self._saved | {index: x.state_dict() for index, x in self._trajectories.items()}
        saved.update(format=checkpoint.FORMAT, global_step=self._trainer.global_step, trajectories=trajectories)
        self._bulletin.check_health(self._trajectories.values())
        saved.update(health=self.state.health.state_dict(), curves=self.state.report.state_dict())
        if self.state.history:
            saved["history"] = self.state.history.state_dict()
