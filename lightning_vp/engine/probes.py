"""One checked probe for each distinct loss that the diagnostics use on one optimizer's parameters."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from lightning_vp.core.space import ParameterSpace
from lightning_vp.engine.capture import Capture
from lightning_vp.engine.data import FitData
from lightning_vp.engine.guard import SetupError
from lightning_vp.engine.moment import Moment
from lightning_vp.engine.prices import Prices
from lightning_vp.engine.settings import Settings
from lightning_vp.engine.state import FitState
from lightning_vp.probing.passes import LossFunction, Passes, Recipe
from lightning_vp.probing.pieces import Piece
from lightning_vp.probing.probe import Probe
from lightning_vp.probing.replay import Replay
from lightning_vp.probing.sandbox import Subject
from lightning_vp.probing.withheld import Withheld
from lightning_vp.probing.work import Work

_METHODS = {
    "given": "the per-sample loss that was supplied",
    "batch-major": "training_step, split by sample",
    "time-major": "training_step, split by sample (time-major)",
    "loop": "training_step, run on one sample at a time",
    None: "training_step, by batch only",
}


def _per_sample_loss(module: Any, batch: Any) -> Tensor:
    return module.per_sample_loss(batch)


class Probes:
    """Makes the probes, and puts them through the checks.

    Attributes:
        moment: the one that is being measured, whose sandbox a trial must close.
    """

    def __init__(self, state: FitState, data: FitData, space: ParameterSpace, index: int) -> None:
        self._state, self._data, self._space, self._index = state, data, space, index
        self._probes: dict[LossFunction | None, Probe] = {}
        self.moment: Moment | None = None

    def __bool__(self) -> bool:
        return bool(self._probes)

    @property
    def replayable(self) -> bool:
        """Whether one of them runs `training_step`."""
        return None in self._probes and not self._probes[None].refusal

    @property
    def work(self) -> Work:
        """That of the dearest loss."""
        counted = (probe.recipe.work for probe in self._probes.values() if probe.recipe.work)
        return max(counted, key=lambda work: work.forward.flops, default=Work())

    @property
    def await_replay(self) -> bool:
        """Whether a doubt stands that the next replay will lift."""
        return any(probe.doubt and probe.doubt.passing for probe in self._probes.values())

    def check_costs(self, prices: Prices) -> tuple[float, float]:
        """Return what the checks cost at the start and the end of the fit, and at each measurement."""
        batch = prices.forward / self._state.trainer.accumulate_grad_batches
        replay = (2 * prices.sandbox + 1.5 * batch) * self.replayable
        trials = sum(
            2 * prices.sandbox + 20 * prices.call + (x.recipe.trials + 1) * batch for x in self._probes.values()
        )
        return trials + 2 * replay + prices.sandbox + 400 * prices.message, replay + 60 * prices.message

    def subject(self, settings: Settings) -> Subject:
        """Return the module with the loss that a diagnostic uses."""
        module, loss_fn = self._state.trainer.lightning_module, settings.loss_fn
        if isinstance(loss_fn, Sequence):
            loss_fn = loss_fn[self._index]
        elif loss_fn is None and callable(getattr(module, "per_sample_loss", None)):
            loss_fn = _per_sample_loss
        elif loss_fn is None and not module.automatic_optimization:
            raise SetupError(
                f"Under manual optimization `training_step` updates the weights, so `{type(settings).__name__}` cannot "
                "run it as a probe. Pass `loss_fn=lambda module, batch: ...` with per-sample losses, or a list of one "
                "per optimizer."
            )
        return Subject(self._state.stage, module, self._space, loss_fn)

    def of(self, settings: Settings) -> Probe:
        """Return the probe for a diagnostic's loss. Diagnostics with the same loss get the same probe."""
        state, subject, form = self._state, self.subject(settings), self._data.form
        if subject.loss_fn not in self._probes:
            recipe, on_pass = Recipe(form.rows, sliceable=form.sliceable), state.report.progress.count_pass
            self._probes[subject.loss_fn] = Probe(subject, recipe, state.ranks, settings.seed, on_pass)
        return self._probes[subject.loss_fn]

    def check(self, moment: Moment, capture: Capture, piece: Piece) -> None:
        """Replay the update's first step if that was recorded, and finish any trial that has been inconclusive."""
        for probe in self._probes.values():
            if capture.step and probe.subject.loss_fn is None and piece.index == capture.batches[0].index:
                self._attempt(probe, self._replay, moment, capture, piece)
            if not probe.recipe.settled:
                self._attempt(probe, self._calibrate, piece)

    def _replay(self, probe: Probe, moment: Moment, capture: Capture, piece: Piece) -> None:
        assert capture.step is not None
        other = self._data.train.earlier_batch(piece)
        moment.earlier[probe] = Replay(probe, capture.step, piece).judge(capture.buffers, other)
        if probe.doubt:
            self._state.card.omit(str(probe.doubt))

    def _calibrate(self, probe: Probe, piece: Piece) -> None:
        loss_fn, recipe = probe.subject.loss_fn, probe.recipe
        try:
            probe.calibrate(piece)
        except Exception as error:
            if loss_fn is None or isinstance(error, Withheld):
                raise
            name = "per_sample_loss(batch)" if loss_fn is _per_sample_loss else "loss_fn(module, batch)"
            raise SetupError(f"`{name}` cannot be used on a training batch: {error}.") from error
        self._data.form.sliceable &= recipe.sliceable
        name = "" if loss_fn is None else f" ({getattr(loss_fn, '__name__', type(loss_fn).__name__).lstrip('_')})"
        self._state.card.facts[f"Loss{name}"] = _METHODS[recipe.method] + ", summed over each batch" * recipe.summed

    def _attempt(self, probe: Probe, check: Callable[..., None], *arguments: Any) -> None:
        remedy = ". To go on, pass a `loss_fn` that only computes the loss." * (probe.subject.loss_fn is None)
        probe.refusal = probe.refusal or self._state.guard.attempt(
            "Probing the step", lambda: check(probe, *arguments), remedy=remedy
        )

    def trial(self, probe: Probe, train: bool) -> AbstractContextManager[Passes]:
        """Open a sandbox for passes that give no figure."""
        if self.moment:
            self.moment.close()
        return probe.open(0, train=train, dtype=None, trial=True)

    def stand_at_rest(self) -> None:
        """Show the step the last epoch that ran, and the count of updates unless it has a table that ends before."""
        state, step = self._state, self._state.trainer.global_step
        state.stage.position = state.epoch, step
        try:
            with state.ranks.together():
                for part in self._data.train.select(self._data.form.rows * state.ranks.size, 1):
                    for probe in (probe for probe in self._probes.values() if not probe.refusal):
                        with self.trial(probe, train=False) as passes:
                            passes.mean_loss(part[0])
        except Exception:
            state.stage.position = state.epoch, max(step - 1, 0)
