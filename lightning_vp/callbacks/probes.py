"""One calibrated probe for each distinct loss that the callbacks use."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from lightning_vp.callbacks import refusals
from lightning_vp.callbacks.meter import SetupError
from lightning_vp.probing.batches import Piece
from lightning_vp.probing.passes import LossFunction, Recipe
from lightning_vp.probing.probe import Probe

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


def calibrated_probe(trajectory: "Trajectory", loss_fn: LossFunction | None, seed: int, piece: Piece) -> Probe:
    """Return a probe that has been tried on a training batch. A supplied loss that fails is the user's error."""
    data = trajectory.data
    recipe = Recipe(loss_fn, data.batch_size, sliceable=data.sliceable)
    probe = Probe(
        trajectory.trainer, trajectory.space, recipe, trajectory.ranks, seed, trajectory.fit.report.progress.count_pass
    )
    try:
        probe.calibrate(piece)
    except Exception as error:
        if loss_fn is None:
            raise RuntimeError(
                f"`training_step` cannot be run as a probe ({type(error).__name__}: {error}). Pass `loss_fn`."
            ) from error
        name = "per_sample_loss(batch)" if loss_fn is _per_sample_loss else "loss_fn(module, batch)"
        raise SetupError(f"`{name}` cannot be used on a training batch: {error}.") from error
    topic = "Loss" if loss_fn is None else f"Loss ({getattr(loss_fn, '__name__', type(loss_fn).__name__).lstrip('_')})"
    trajectory.card.facts[topic] = _METHODS[recipe.method] + (", summed over each batch" if recipe.summed else "")
    return probe
