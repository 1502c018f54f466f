"""One calibrated probe for each distinct loss that the callbacks use."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from torch import Tensor

from lightning_vp.callbacks import refusals
from lightning_vp.callbacks.meter import SetupError
from lightning_vp.probing.passes import LossFunction, Recipe
from lightning_vp.probing.pieces import Piece
from lightning_vp.probing.probe import Probe
from lightning_vp.probing.replay import Replay
from lightning_vp.probing.sandbox import Earlier, Subject
from lightning_vp.probing.withheld import Withheld

if TYPE_CHECKING:
    from lightning_vp.callbacks.base import Diagnostic
    from lightning_vp.callbacks.trajectory import Trajectory

_METHODS = {
    "given": "the per-sample loss that was supplied",
    "batch-major": "training_step, split by sample",
    "time-major": "training_step, split by sample (time-major)",
    "loop": "training_step, run on one sample at a time",
    None: "training_step, by batch only",
}


def _per_sample_loss(module: Any, batch: Any) -> Tensor:
    return module.per_sample_loss(batch)


def loss_fn_of(callback: "Diagnostic", trajectory: "Trajectory") -> LossFunction | None:
    """Return the per-sample loss that `callback` uses on this trajectory, or None to run `training_step`."""
    module, given = trajectory.trainer.lightning_module, callback.loss_fn
    if given is not None:
        return given[trajectory.index] if isinstance(given, Sequence) else given
    if callable(getattr(module, "per_sample_loss", None)):
        return _per_sample_loss
    if not module.automatic_optimization:
        raise refusals.manual_optimization(callback)
    return None


def new_probe(trajectory: "Trajectory", loss_fn: LossFunction | None, seed: int) -> Probe:
    """Return a probe on which nothing has been tried."""
    fit, form = trajectory.fit, trajectory.data.form
    subject = Subject(fit.stage, trajectory.trainer.lightning_module, trajectory.space, loss_fn)
    recipe = Recipe(form.rows, sliceable=form.sliceable)
    return Probe(subject, recipe, trajectory.ranks, seed, fit.report.progress.count_pass)


@contextmanager
def _refusing(trajectory: "Trajectory", probe: Probe) -> Iterator[None]:
    """Stop probing a loss that cannot be run, and say what the checks found. A supplied loss is the user's error."""
    try:
        with probe.ranks.together():
            yield
    except Exception as error:
        loss_fn = probe.subject.loss_fn
        if withheld := next(
            filter(None, probe.ranks.gather(str(error) if isinstance(error, Withheld) else None)), None
        ):
            probe.refusal = probe.refusal or Withheld(withheld)
        elif loss_fn is not None and not trajectory.fit.trained:
            name = "per_sample_loss(batch)" if loss_fn is _per_sample_loss else "loss_fn(module, batch)"
            raise SetupError(f"`{name}` cannot be used on a training batch: {error}.") from error
        else:
            cause = f"{type(error).__name__}: {error}. To go on, pass a `loss_fn` that only computes the loss."
            probe.refusal = Withheld(trajectory.card.failure("Probing the step", cause), failure=True)
    if verdict := probe.refusal or probe.doubt:
        trajectory.withhold(verdict)


def replay(trajectory: "Trajectory", probe: Probe, piece: Piece) -> Earlier:
    """Check the probe against the update's first step, if that was recorded. Return the state to probe from."""
    capture = trajectory.fit.capture
    earlier: Earlier = capture.buffers
    if capture.step and probe.subject.loss_fn is None and not probe.refusal and piece.index == capture.batches[0].index:
        with _refusing(trajectory, probe):
            other = trajectory.data.train.earlier_batch(piece)
            earlier = Replay(probe, capture.step, piece).judge(capture.buffers, other)
    return earlier


def calibrate(trajectory: "Trajectory", probe: Probe, piece: Piece) -> None:
    """Try the probe on a training batch."""
    if probe.refusal:
        return
    with _refusing(trajectory, probe):
        probe.calibrate(piece)
    loss_fn, recipe = probe.subject.loss_fn, probe.recipe
    trajectory.data.form.sliceable &= recipe.sliceable
    topic = "Loss" if loss_fn is None else f"Loss ({getattr(loss_fn, '__name__', type(loss_fn).__name__).lstrip('_')})"
    if not probe.refusal:
        trajectory.card.facts[topic] = _METHODS[recipe.method] + (", summed over each batch" if recipe.summed else "")
