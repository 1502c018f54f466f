"""One optimizer's path through a fit. An update flows one way: check, decide on the skip, measure, advance, report."""

import enum
import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from matplotlib.figure import Figure as Plot
from torch import Tensor
from torch.optim import Optimizer

from lightning_vp.core.budget import Credit
from lightning_vp.core.randomness import borrowed_global_streams, seed_for
from lightning_vp.core.schedules.base import Update
from lightning_vp.core.space import default_sigma
from lightning_vp.engine import gradients, refusals
from lightning_vp.engine.capture import Capture
from lightning_vp.engine.context import Context, Notes
from lightning_vp.engine.data import FitData
from lightning_vp.engine.idle import Backlog
from lightning_vp.engine.length import planned_steps
from lightning_vp.engine.meter import Definition
from lightning_vp.engine.meters import Meters
from lightning_vp.engine.moment import Moment
from lightning_vp.engine.noises import Noises
from lightning_vp.engine.plan import Entry, Plan, credit_for
from lightning_vp.engine.prices import prices_of
from lightning_vp.engine.probes import Probes
from lightning_vp.engine.samples import Sample, Subsets
from lightning_vp.engine.state import FitState
from lightning_vp.probing.hessian import mean_product
from lightning_vp.reporting.findings import Finding

_UNPLANNED_UPDATES = 10_000
#: Meters that observe every update rely on a replay this often.
_REPLAY_PERIOD = 100


class Demand(enum.IntEnum):
    """How much of an update is needed. Each includes those before it."""

    NOTHING = enum.auto()
    GRADIENT = enum.auto()  # the schedules must see it
    MEASUREMENT = enum.auto()  # the processes work on it together
    BATCHES = enum.auto()
    REPLAY = enum.auto()


class Trajectory:
    """Made at an optimizer's first update, and again whenever its set of trained parameters grows."""

    def __init__(
        self,
        state: FitState,
        data: FitData,
        diagnostics: Sequence[Definition],
        optimizer: Optimizer,
        saved: dict[str, Any] | None,
    ) -> None:
        trainer = state.trainer
        self._state, self._data, self._optimizer = state, data, optimizer
        self._diagnostics = {diagnostic.name: diagnostic for diagnostic in diagnostics}
        self._seed = diagnostics[0].seed
        self._index = [known is optimizer for known in trainer.optimizers].index(True)
        self.suffix = f"/optimizer_{self._index}" if len(trainer.optimizers) > 1 else ""
        self._notes = Notes(state, self.suffix)
        dimension = saved["noises"]["dimension"] if saved and saved["noises"] else None
        if saved and not gradients.has_parameters(trainer, optimizer, saved["parameters"], dimension):
            self._notes.fact("Parameters", "They were renamed or resized, as by pruning, so the state starts afresh")
            saved = None
        self._saved = saved or {}
        self._space = gradients.space_of(trainer, optimizer, state.ranks, self._saved.get("parameters", ()))
        refusals.check_sharding(self._space, state.ranks.size)
        self._known = set(map(id, self._space.parameters))
        self._planned = planned_steps(trainer)
        updates = self._planned or _UNPLANNED_UPDATES
        self._sigma = self._saved.get("sigma") or [default_sigma(self._space, updates), updates]
        self.probes = Probes(state, data, self._space, self._index)
        self._noises = self._make_noises()
        self._meters = Meters(state, self._diagnostics, self.probes)
        self._plan: Plan | None = None
        self._backlog = Backlog(trainer, optimizer, self._space)
        self._quiet_until, self._last_step, self.steps_a_second = 0.0, -1, math.inf
        self._unreported: Moment | None = None
        for diagnostic in diagnostics:
            if diagnostic.needs.probe:
                self.probes.of(diagnostic)

    def _make_noises(self) -> Noises | None:
        state, diagnostics = self._state, list(self._diagnostics.values())
        if state.needs.noise is None:
            return None
        self._notes.fact(
            "Default σ" + self.suffix,
            f"{self._sigma[0]:.6g}. The noise adds up to 5% of a typical weight in {self._sigma[1]:,} updates, on "
            f"{self._space.dimension:,} trained parameters. To compare runs, pass one explicit σ",
        )
        self._noise_owner = owner = next((x for x in diagnostics if x.needs.noise), diagnostics[0])
        ghost = partial(
            refusals.checked_ghost, self._data, diagnostics, self._optimizer, lambda: self.probes.subject(owner)
        )
        noises = Noises(state, self._space, self._sigma[0], owner.seed, ghost, self._saved.get("noises"))
        if noises.needs_batches:
            self.probes.of(owner)
        return noises

    def _make_meters(self, moment: Moment) -> Plan:
        state, trainer, diagnostics = self._state, self._state.trainer, self._diagnostics
        prices = prices_of(trainer, state.ranks, self._space, self.probes.work, self._data.form.items)
        self.steps_a_second = prices.second
        subsets = Subsets(state, self._data, self.probes, prices)
        credit = partial(credit_for, state, prices, plots=all(x.figures for x in diagnostics.values()))

        def context_for(diagnostic: Definition) -> Context:
            free = diagnostic.every_n_steps or diagnostic.name in state.monitors.owners
            return Context(
                *(trainer, self._optimizer, self._index, self._space, state.ranks, self._data, state.needs),
                *(
                    self._notes,
                    prices,
                    Credit(math.inf, math.inf) if free else credit(diagnostic.budget),
                ),
                *(state.step, moment.pending, self._noises.unbroken if self._noises else ()),
                self.probes.of(diagnostic) if diagnostic.needs.probe else None,
                partial(Sample, subsets, diagnostic),
            )

        self._meters.make(context_for, self._saved)
        self._saved = {}
        if state.history:
            self._meters.tell("follow", state.history)
        entries = {name: Entry(diagnostics[name], x, subsets.by_user.get(name, ())) for name, x in self._meters.items()}
        rows = self._data.form.rows * state.ranks.size
        plan = Plan(state, entries, credit, *self.probes.check_costs(prices), rows)
        for name, entry in entries.items():
            for sample in entry.samples:
                self._meters.attempt(name, sample.check)
        return plan

    @property
    def outgrown(self) -> bool:
        """Whether the optimizer has been replaced, or now trains parameters outside the space."""
        replaced = self._state.trainer.optimizers[self._index] is not self._optimizer
        return replaced or gradients.trains_others(self._optimizer, self._known)

    def demand(self, step: int) -> Demand:
        """Say what is needed of the update at `step`."""
        if self._plan is None or self.outgrown:
            return Demand.REPLAY
        if step < self._quiet_until:
            return Demand.NOTHING
        owed = self._plan.reach(step) & self._meters.keys()
        observed_from = min((meter.observes_from for meter in self._meters.values()), default=step + 1)
        probed = any(self._diagnostics[name].needs.batches for name in owed)
        last = (self._planned or 0) - 1  # the final weights are measured on the word of its replay
        if self.probes.replayable and (
            probed
            or step == last
            or (observed_from <= step and (step % _REPLAY_PERIOD == 0 or self.probes.await_replay))
        ):
            return Demand.REPLAY
        if probed or observed_from <= step or (self._noises and self._noises.needs_batches):
            return Demand.BATCHES
        if owed:
            return Demand.MEASUREMENT
        if self._noises and not self._noises.constant:
            return Demand.GRADIENT
        self._quiet_until = min(self._plan.next_step(self._meters), observed_from, *[last] * (last > step))
        return Demand.NOTHING

    @property
    def next_use_of_samples(self) -> float:
        """The next step at which a measurement is known to need samples."""
        names = [name for name in self._meters if self._diagnostics[name].needs.batches]
        return min(self._plan.next_step(names), self._planned or math.inf) if self._plan and names else math.inf

    def gradient_so_far(self) -> Tensor | None:
        """Return a copy of the gradient that has accumulated, if a meter that is due can use it."""
        due = self._plan.reach(self._state.step) if self._plan else ()
        wanted = any(self._diagnostics[name].needs.halfway for name in due)
        usable = wanted and gradients.comes_in_halves(self._state.trainer)
        return self._space.flatten([p.grad for p in self._space.parameters]) if usable else None

    def note_idle_update(self) -> None:
        """Account for an update of which nothing is needed."""
        if self._backlog.add(self._state.step):
            self.clear_backlog()

    def clear_backlog(self) -> None:
        """Account for the idle updates so far."""
        if self._backlog:
            steps, rates, applied = self._backlog.drain()
            if self._noises:
                self._noises.repeat(applied.sum())
            self._state.health.note_gradients(steps, applied)
            self._meters.tell("count", steps, rates, applied, together=False)

    def _reads(self, step: int) -> bool:
        """Say whether a meter or a replay will read on the host at this update."""
        assert self._plan is not None
        observed = any(meter.observes_from <= step for meter in self._meters.values())
        return observed or bool(self._plan.reach(step) or self._state.monitors) or step + 1 == self._planned

    @contextmanager
    def _moment(self, capture: Capture | None) -> Iterator[Moment]:
        """Stand at the update that `capture` holds, or else at rest. On the first of these, make the meters."""
        state = self._state
        if capture is None or self._plan is None or self._reads(state.step):
            state.catch_up()
        self.clear_backlog()
        update, buffers = None, capture.buffers if capture else None
        if capture:
            update = gradients.pending_update(state.trainer, self._optimizer, self._space, capture, state.ranks)
        seed = seed_for(self._seed, state.step, "moment")
        moment = self.probes.moment = Moment(state.step, state.epoch, self._space.device, seed, update, buffers)
        with borrowed_global_streams(seed):
            try:
                if capture and update and update.batches and state.step != self._last_step:
                    self.probes.check(moment, capture, update.batches[0])
                self._plan = self._plan or self._make_meters(moment)
                yield moment
            finally:
                moment.close()
                moment.update, moment.earlier = None, {}  # or they would keep their tensors alive
                self.probes.moment = state.stage.position = None

    def before_update(self, capture: Capture, forced: Collection[str]) -> bool:
        """Decide, measure and advance the schedules. Return whether the update is to be skipped."""
        self.after_update()
        with self._moment(capture) as moment:
            assert self._plan is not None
            update, step = moment.pending(), moment.step
            # Under manual optimization an optimizer may step twice in one batch, and the axis has room for one of them.
            first, self._last_step = step != self._last_step, step
            if first and update.batches:
                self._meters.show("observe", moment, [n for n, x in self._meters.items() if x.observes_from <= step])
                if self._state.needs.changes_training:
                    moment.skipped = any(self._state.ranks.gather(moment.skipped))
            self._state.health.note_gradients([step], moment.applied)
            self._meters.tell("count", [step], [update.rates], moment.applied, together=False)
            due = {*self._plan.reach(step), *forced} if first else ()
            self._measure(moment, [name for name in due if update.batches or not self._diagnostics[name].needs.batches])
            history, early = self._state.history, not self._state.trained
            for name, diagnostic in self._diagnostics.items():
                if history and diagnostic.needs.history and update.batches and (name in due or early):
                    self._meters.attempt(name, partial(history.consult, moment, self.probes.of(diagnostic)))
                    moment.close()
            if self._noises:
                curve = partial(self._curve, moment)
                self._noises.advance(Update(step, update.norm(), update.gradient, curve), moment.applied)
        self._unreported = moment
        return moment.skipped

    def _curve(self, moment: Moment, vector: Tensor) -> Tensor:
        """Return the Hessian product on this update's batches."""
        probe, pieces = self.probes.of(self._noise_owner), moment.pending().batches
        with self._state.ranks.together():
            method = probe.hessian_method(pieces[0])
            return mean_product(moment.passes(probe, dtype=method.dtype), pieces, method, vector)

    def _measure(self, moment: Moment, names: Collection[str]) -> None:
        assert self._plan is not None
        if moment_names := self._meters.keys() & names:
            moment.measured, moment.left_out = True, self._plan.left_out()
            if any(self._diagnostics[name].needs.batches for name in moment_names):
                self._data.refresh(moment.epoch)
            moment.geometries = self._noises.geometries(moment.step) if self._noises else []
            self._meters.show("measure", moment, moment_names)
            self._plan.paid(moment_names)
            self._meters.show("combine", moment)
        moment.close()

    def after_update(self) -> None:
        """Report on the update that has just been made."""
        moment, self._unreported = self._unreported, None
        if moment is not None:
            if self._noises:
                self._noises.settle()
            self._report(moment)

    def begin_at_rest(self, capture: Capture) -> None:
        """Make the meters without an update. `capture` shows what a training batch looks like."""
        with self._moment(capture):
            pass

    def measure_at_rest(self, names: Collection[str] | None = None) -> None:
        """Measure the current weights, with the named diagnostics or all that can."""
        able = [name for name, x in self._diagnostics.items() if x.at_rest]
        with self._moment(None) as moment:
            self.probes.stand_at_rest()
            self._measure(moment, [name for name in able if names is None or name in names])
        self._report(moment)

    def _report(self, moment: Moment) -> None:
        if moment.measured:
            self._state.catch_up()
            self._state.measured_at = moment.step
            self._meters.show("conclude", moment)
        self._state.report.histograms(moment.step, {tag + self.suffix: x for tag, x in moment.histograms.items()})
        if moment.scalars:
            self._notes.log(moment.step, moment.scalars)
            self._state.report.log_overhead(moment.step)

    def finish(self, measure: bool = True) -> None:
        """Measure the final weights, and let each diagnostic report what it held back."""
        if self._plan is None:
            return
        if measure:
            self.measure_at_rest(self._plan.final())
        self._meters.tell("finish")
        self._notes.settle()
        self._notes.fact("Cadence" + self.suffix, self._plan.describe())

    def findings(self) -> list[Finding | tuple[int, str]]:
        """Return the meters' findings, and their sentences with ranks."""
        whose, place = (f"Optimizer {self._index}: ", {"optimizer": self._index}) if self.suffix else ("", {})
        return [
            replace(x, text=whose + x.text, brief=whose + (x.brief or x.text), values=x.values | place)
            if isinstance(x, Finding)
            else (x[0], whose + x[1])
            for x in self._meters.collect("findings", self._state.report.curves(self.suffix))
        ]

    def plots(self) -> Iterator[tuple[str, Plot]]:
        """Yield the meters' plots, by name."""
        for name, plot in self._meters.collect("plots", self._state.report.curves(self.suffix)):
            yield name + self.suffix, plot

    def state_dict(self) -> dict[str, Any]:
        """Return all that a resumed fit needs, in plain containers and CPU tensors."""
        self.clear_backlog()
        return {
            "parameters": list(self._space.names),
            "sigma": self._sigma,
            "noises": self._noises and self._noises.state_dict(),
            **self._meters.state_dict(),
        }
