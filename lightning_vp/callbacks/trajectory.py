"""One optimizer's path through a fit. An update flows one way: decide on the skip, measure, advance, report."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_vp.callbacks import gradients, probes, refusals
from lightning_vp.callbacks.backlog import LONGEST_BACKLOG, Backlog
from lightning_vp.callbacks.base import Diagnostic
from lightning_vp.callbacks.meter import REPLAY, Meter, SetupError
from lightning_vp.callbacks.moment import Moment, PendingUpdate
from lightning_vp.callbacks.noises import Noises
from lightning_vp.callbacks.plan import Plan, planned_steps, weight_traffic
from lightning_vp.callbacks.sums import Sums
from lightning_vp.core.schedules.base import Update
from lightning_vp.core.space import default_sigma
from lightning_vp.probing.hessian import mean_product
from lightning_vp.probing.passes import LossFunction, Passes
from lightning_vp.probing.pieces import Piece
from lightning_vp.probing.probe import Probe
from lightning_vp.probing.sandbox import Earlier
from lightning_vp.probing.withheld import Withheld
from lightning_vp.reporting.run_card import DiagnosticFailure, DiagnosticWarning

if TYPE_CHECKING:
    from lightning_vp.callbacks.fit import Fit

_UNPLANNED_UPDATES = 10_000


class Trajectory:
    """Made at an optimizer's first update, and again whenever its set of trained parameters grows."""

    def __init__(self, fit: "Fit", index: int, optimizer: Optimizer, saved: dict[str, Any] | None) -> None:
        assert fit.data is not None
        self.fit, self.index, self.optimizer = fit, index, optimizer
        self.trainer, self.card, self.ranks, self.data = fit.trainer, fit.card, fit.ranks, fit.data
        self.callbacks, self.step = fit.callbacks, fit.step
        self.suffix = f"/optimizer_{index}" if len(self.trainer.optimizers) > 1 else ""
        dimension = saved["noises"]["dimension"] if saved and saved["noises"] else None
        if saved and not gradients.has_parameters(self.trainer, optimizer, saved["parameters"], dimension):
            self.card.facts["Parameters"] = "They were renamed or resized, as by pruning, so the state starts afresh"
            saved = None
        self.space = gradients.space_of(self.trainer, optimizer, self.ranks, saved["parameters"] if saved else ())
        refusals.check_sharding(self.space, self.ranks.size)
        self._known = set(map(id, self.space.parameters))
        updates = planned_steps(self.trainer) or _UNPLANNED_UPDATES
        self.sigma: float = saved["sigma"][0] if saved else default_sigma(self.space, updates)
        self._sigma_updates: int = saved["sigma"][1] if saved else updates
        self.subsets: dict[object, tuple[Any, ...]] = {}
        self.moment: Moment | None = None
        self.noises: Noises | None = None
        self.meters: dict[str, Meter] = {}
        self.first_update: PendingUpdate | None = self._pending_update()
        self._probes: dict[LossFunction | None, Probe] = {}
        self._earlier: dict[Probe, Earlier] = {}
        self._limits: dict[str, Probe] = {}
        self._last_planned = (planned_steps(self.trainer) or 0) - 1
        self._sums: Sums | None = None
        self._unreported: Moment | None = None
        self._backlog = Backlog(self.space, thorough=gradients.may_recover(self.trainer, optimizer))
        self.quiet_until = 0.0
        self._last_step = -1
        self._build(saved or {})
        self.first_update = None

    def _build(self, saved: dict[str, Any]) -> None:
        by_name: dict[str, Any] = {callback.kind: callback for callback in self.callbacks}
        if covariance := self.fit.covariance:
            self.card.facts["Default σ" + self.suffix] = (
                f"{self.sigma:.6g}, from 0.05·r/√T with T = {self._sigma_updates:,}, for {self.space.dimension:,} "
                "trained parameters. To compare runs, pass one explicit σ"
            )
            samples = max(getattr(callback, "independent_draws", 1) for callback in self.callbacks)
            self.noises = Noises(covariance, self, samples, saved.get("noises"))
            if self.noises.needs_batches:
                self.probe(covariance)
        for name, callback in by_name.items():
            self._guarded(name, partial(self._add_meter, name, callback, saved), essential=name == "SkipSGD")
        if "GradientProxies" in self.meters:
            self._sums = Sums(
                self, self.meters["GradientProxies"], by_name["GradientProxies"].sub_gaussian, saved.get("sums")
            )
        costs = {name: meter.cost * weight_traffic(self.space) for name, meter in self.meters.items()}
        if probing := [name for name, meter in self.meters.items() if meter.cost > Meter.cost]:
            costs[min(probing, key=costs.__getitem__)] += REPLAY  # the cheapest is measured whenever any other is
        periods = {name: by_name[name].every_n_steps for name in self.meters}
        self.plan = Plan(
            self.trainer, costs, periods, self.callbacks[0].budget / len(self.trainer.optimizers), self.step
        )
        self.plan.reach(self.step)

    def _add_meter(self, name: str, callback: Diagnostic, saved: dict[str, Any]) -> None:
        self.meters[name] = callback.meter(self)
        if name in saved.get("meters", ()):
            self.meters[name].load_state_dict(saved["meters"][name])

    @property
    def outgrown(self) -> bool:
        """Whether the optimizer has been replaced, or now trains parameters outside the space."""
        return self.trainer.optimizers[self.index] is not self.optimizer or gradients.trains_others(
            self.optimizer, self._known
        )

    @property
    def geometry_count(self) -> int:
        """The number of names that the schedules are reported under."""
        covariance = self.fit.covariance
        return sum(len(covariance.names_by_scale(name)) for name in covariance.schedules) if covariance else 0

    def scoring_cost(self, probe: Probe, cost: float) -> float:
        """Return what a pass of `cost` comes to when it must give per-sample losses."""
        return cost * (max(self.data.form.rows / 4, 1) if probe.recipe.method == "loop" else 1)

    def loss_fn(self, callback: Diagnostic) -> LossFunction | None:
        """Return the per-sample loss that `callback` uses, or None for `training_step`."""
        return probes.loss_fn_of(callback, self)

    def probe(self, callback: Diagnostic) -> Probe:
        """Return the probe for `callback`'s loss. Callbacks with the same loss get the same probe."""
        loss_fn = self.loss_fn(callback)
        if loss_fn not in self._probes:
            assert self.first_update is not None
            piece = self.first_update.batches[0]
            probe = probes.new_probe(self, loss_fn, callback.seed)
            self._earlier[probe] = probes.replay(self, probe, piece)
            probes.calibrate(self, probe, piece)
            self._probes[loss_fn] = probe
        return self._probes[loss_fn]

    @property
    def probes_anything(self) -> bool:
        """Whether any callback or schedule runs the loss."""
        return bool(self._probes)

    def trial(self, probe: Probe, train: bool) -> AbstractContextManager[Passes]:
        """Open a sandbox for passes that give no figure."""
        if self.moment:
            self.moment.close()
        return probe.open(0, train=train, trial=True)

    def withhold(self, verdict: Withheld) -> None:
        """Say, once, why figures are left out."""
        self.card.omit(str(verdict), DiagnosticFailure if verdict.failure else DiagnosticWarning)

    def note_limit(self, probe: Probe, message: str) -> None:
        """Say what a loss does not allow. If carried state may be behind it, wait for the verdict on that."""
        if probe.remembers:
            self._limits[message] = probe
        else:
            self.card.omit(message)

    def _guarded(self, name: str, work: Callable[[], object], essential: bool = False) -> bool:
        """Do a callback's work on all processes. If it fails anywhere, switch the callback off everywhere.

        Work that is withheld ends early, and the callback stays on.
        """
        try:
            with self.ranks.together():
                work()
        except Exception as error:
            if self.moment:
                self.moment.close()
            verdict = (str(error), error.failure) if isinstance(error, Withheld) else None
            verdicts, refused = zip(*self.ranks.gather((verdict, isinstance(error, SetupError))), strict=True)
            if (verdict := next(filter(None, verdicts), None)) and not (essential and not self.fit.trained):
                self.withhold(Withheld(*verdict))
                return True
            if verdict:
                raise SetupError(f"`{name}` cannot judge batches. {verdict[0]}") from error
            if essential or any(refused):
                raise
            self.meters.pop(name, None)
            if name == "GradientProxies":
                self._sums = None
            self.card.failed(f"`{name}`", error)
            return False
        return True

    def _pending_update(self) -> PendingUpdate:
        return gradients.pending_update(self.trainer, self.optimizer, self.space, self.fit.capture, self.ranks)

    def replays(self, step: int) -> bool:
        """Say whether the update at `step` is to be replayed: it is measured, or the last before the final weights."""
        if None not in self._probes or self._probes[None].refusal:
            return False
        owed = any(
            self.meters[name].cost > Meter.cost or self.meters[name].essential
            for name in self.plan.owed & self.meters.keys()
        )
        return owed or step == self._last_planned

    def needs_batches(self, step: int) -> bool:
        """Say whether the update at `step` must be kept for a callback or a schedule."""
        for name, meter in self.meters.items():
            if meter.observes_from <= step or (name in self.plan.owed and meter.cost > Meter.cost):
                return True
        return self.replays(step) or (self.noises is not None and self.noises.needs_batches)

    def before_update(self, step: int, forced: Collection[str]) -> bool:
        """Decide, measure and advance the schedules. Return whether the update is to be skipped."""
        self.after_update()
        self._clear_backlog()
        update = self._pending_update()
        moment = self.moment = Moment(step, self.fit.epoch, self.space.device, update, self.fit.capture.buffers)
        # Under manual optimization an optimizer may step twice in one batch, and the axis has room for one of them.
        first, self._last_step = step != self._last_step, step
        try:
            if first and update.batches:
                self._check_probes(moment, update.batches[0])
                for name, meter in list(self.meters.items()):
                    if meter.observes_from <= step:
                        self._guarded(name, partial(meter.observe, moment), meter.essential)
            if self._sums:
                self._sums.information.record([step], [update.rates], moment.applied)
            if first:
                self._measure(moment, {*self.plan.owed, *forced})
            moment.close()
            if self.noises:
                self.noises.advance(
                    Update(step, update.norm(), update.gradient, partial(self._curve, moment)), moment.applied
                )
        finally:
            moment.close()
        moment.update, moment.earlier, self.moment = None, {}, None  # or they would keep their tensors alive
        self._unreported = moment
        return moment.skipped

    def can_coast(self, step: int) -> bool:
        """Say whether `coast` can stand in for `before_update` from `step` up to `quiet_until`, and set that."""
        if self.plan.owed or (self.noises and not self.noises.constant):
            return False
        self.quiet_until = min([self.plan.next_step, *(meter.observes_from for meter in self.meters.values())])
        if step <= self._last_planned:
            self.quiet_until = min(self.quiet_until, self._last_planned)
        return step < self.quiet_until

    def coast(self, step: int) -> None:
        """Note an update that nothing needs to see."""
        if self.noises:
            self._backlog.add(step, gradients.learning_rates(self.optimizer))
            if len(self._backlog) >= LONGEST_BACKLOG:
                self._clear_backlog()

    def _clear_backlog(self) -> None:
        if self._backlog and self.noises:
            steps, rates, applied = self._backlog.drain()
            self.noises.repeat(applied.sum())
            if self._sums:
                self._sums.information.record(steps, rates, applied)

    def _check_probes(self, moment: Moment, piece: Piece) -> None:
        """Replay the update, unless the probes were made at this one, and finish any trial that was inconclusive."""
        moment.earlier, self._earlier = self._earlier, {}
        for probe in self._probes.values():
            if probe not in moment.earlier:
                moment.earlier[probe] = probes.replay(self, probe, piece)
                if not probe.recipe.settled:
                    probes.calibrate(self, probe, piece)

    def _curve(self, moment: Moment, vector: Tensor) -> Tensor:
        """Return the Hessian product on this update's batches."""
        assert self.fit.covariance is not None
        assert moment.update is not None
        probe, pieces = self.probe(self.fit.covariance), moment.update.batches
        with self.ranks.together():
            method = probe.hessian_method(pieces[0])
            return mean_product(moment.passes(probe, dtype=method.dtype), pieces, method, vector)

    def _measure(self, moment: Moment, names: Collection[str]) -> None:
        due = [name for name in self.meters if name in names]
        self.plan.owed &= self.meters.keys()
        if not due:
            return
        moment.geometries = self.noises.geometries(moment.step) if self.noises else []
        for name in due:
            meter = self.meters[name]
            if moment.update is None or moment.update.batches or meter.cost <= Meter.cost:
                self._guarded(name, partial(meter.measure, moment), meter.essential)
                self.plan.paid(name)
        if self._sums and not self._guarded("The sums", partial(self._sums.measure, moment)):
            self._sums = None

    def after_update(self) -> None:
        """Report on the update that has just been made."""
        moment, self._unreported = self._unreported, None
        if moment is not None:
            if self.noises:
                self.noises.settle()
            self._report(moment)

    def measure_at_rest(self, step: int, names: Collection[str] | None = None) -> None:
        """Measure the current weights, with the named callbacks or all that can."""
        self._clear_backlog()
        moment = self.moment = Moment(step, self.fit.epoch, self.space.device, None, None)
        try:
            self._stand_at_rest()
            self._measure(moment, [name for name, m in self.meters.items() if m.at_rest and name in (names or [name])])
        finally:
            moment.close()
            self.moment = self.fit.stage.position = None
        self._report(moment)

    def _stand_at_rest(self) -> None:
        """Show the step the last epoch that ran, and the count of updates unless it has a table that ends before."""
        stage, step = self.fit.stage, self.trainer.global_step
        stage.position = self.fit.epoch, step
        try:
            with self.ranks.together():
                for probe in self._probes.values():
                    for piece in () if probe.refusal else self.fit.example():
                        with self.trial(probe, train=False) as passes:
                            passes.mean_loss(piece)
        except Exception:
            stage.position = self.fit.epoch, max(step - 1, 0)

    def _report(self, moment: Moment) -> None:
        if self._sums and moment.geometries:
            self._sums.publish(moment)
        self.fit.report.histograms(moment.step, {tag + self.suffix: x for tag, x in moment.histograms.items()})
        if moment.figures:
            self.fit.log(moment.step, {tag + self.suffix: figure for tag, figure in moment.figures.items()})

    def finish(self, step: int) -> None:
        """Measure the final weights, and let each callback report what it held back."""
        self.measure_at_rest(step)
        for name, meter in list(self.meters.items()):
            self._guarded(name, meter.finish)
        for message, probe in self._limits.items():
            if not probe.doubt:
                self.card.omit(message)
        self.card.facts["Cadence" + self.suffix] = self.plan.describe(step - self.step)

    def state_dict(self) -> dict[str, Any]:
        """Return all that a resumed fit needs, in plain containers and CPU tensors."""
        self._clear_backlog()
        return {
            "parameters": list(self.space.names),
            "sigma": [self.sigma, self._sigma_updates],
            "noises": self.noises and self.noises.state_dict(),
            "sums": self._sums and self._sums.state_dict(),
            "meters": {name: meter.state_dict() for name, meter in self.meters.items()},
        }
