"""The figures that need no trajectory, for a module that has already been trained."""

import math
import os
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import SingleDeviceStrategy

from lightning_vp.callbacks.batch_abnormality import BatchAbnormality
from lightning_vp.callbacks.gradient_decomposition import GradientDecomposition
from lightning_vp.callbacks.output_sensitivity import OutputSensitivity
from lightning_vp.callbacks.predictable_covariance import PredictableCovariance
from lightning_vp.core.randomness import borrowed_global_streams
from lightning_vp.core.schedules.fixed import Isotropic
from lightning_vp.core.space import ParameterSpace, default_sigma
from lightning_vp.engine.fit import Fit
from lightning_vp.probing import internals, loaders
from lightning_vp.probing.internals import class_names
from lightning_vp.probing.snapshot import Snapshot

_TRUE = {torch.float64: "64-true", torch.bfloat16: "bf16-true", torch.float16: "16-true"}
_NEED_A_TRAJECTORY = ("vp_trace", "vp_covariance_cost", "vp_kappa", "vp_overhead", "vp_bands")


@torch.inference_mode(False)
def diagnose(
    module: Any,
    train: Any,
    heldout: Any,
    *,
    ckpt_path: str | os.PathLike[str] | None = None,
    sigma: float | None = None,
    curvature: bool = True,
    draws: int | None = None,
    **shared: Any,
) -> dict[str, float]:
    """Measure a LightningModule where it stands, on its own device, and leave it as it was.

    Returns the losses, the training set's abnormality, the gradient decomposition, the output sensitivity, the
    sharpness and the curvature, by tag. Noise is isotropic, with Σ_{1:t} = σ²I. The step sees the epoch and the
    `global_step` of the checkpoint, or else those at which the module's last fit ended.

    Args:
        train: a loader of the data that it was trained on, without augmentation.
        heldout: a loader of data that it has not seen.
        ckpt_path: a Lightning checkpoint or a saved state dict, to be measured in place of the module's own weights.
        sigma: the default, 0.05·r, is the total that a fit with the default schedule accumulates.
        shared: `heldout_samples`, `train_samples`, `loss_fn` or `seed`, as for the callbacks.
    """
    if "LightningModule" not in class_names(module):
        raise TypeError(
            f"`module` must be a LightningModule, but got a {type(module).__name__}. Wrap the network in one whose "
            "`training_step` returns the loss."
        )
    shared |= {"heldout": heldout, "train_data": train, "every_n_steps": 1}
    callbacks = [
        OutputSensitivity(draws=draws, curvature=curvature, **shared),
        BatchAbnormality(**shared),
        GradientDecomposition(**shared),
    ]
    snapshot = Snapshot([module], written=None if ckpt_path else ())
    try:
        saved = {} if ckpt_path is None else _load(module, ckpt_path)
        if not any(p.requires_grad for p in module.parameters()):  # as after `freeze()`
            module.requires_grad_(True)
        if sigma is None:
            sigma = default_sigma(ParameterSpace({n: p for n, p in module.named_parameters() if p.requires_grad}), 1)
        covariance = PredictableCovariance({"isotropic": Isotropic(sigma)}, **shared)
        optimizer = torch.optim.SGD(module.parameters())
        trainer = _trainer_at_the_end(module, optimizer, train, saved)
        if (batch := next(loaders.read(train, 0, ours=True), None)) is None:
            raise ValueError("`train` gives no batches. Pass a loader of the data that the module was trained on.")
        fit = Fit(trainer, [covariance, *callbacks])
        with borrowed_global_streams(0), fit.state.stage.running("validate"):
            batch = internals.transfer(trainer, trainer.precision_plugin.convert_input(batch))
        fit.measure_without_training(batch, optimizer)
    finally:
        snapshot.restore()
    return {
        tag: x.values[-1] for tag, x in fit.state.report.writer.curves.items() if not tag.startswith(_NEED_A_TRAJECTORY)
    }


def _load(module: Any, path: str | os.PathLike[str]) -> dict[str, Any]:
    """Load the weights in a file, and return its contents if it is a Lightning checkpoint."""
    saved = torch.load(path, map_location="cpu", weights_only=True)
    weights = saved.get("state_dict", saved) if isinstance(saved, Mapping) else {}
    if not weights.keys() & module.state_dict().keys():
        raise ValueError(
            f"`ckpt_path` holds none of the module's weights, such as {next(iter(module.state_dict()))!r}. Pass a "
            "Lightning checkpoint or the LightningModule's own `state_dict()`, or load the weights yourself."
        )
    module.load_state_dict(weights)
    return saved if "global_step" in saved else {}


def _precision(module: Any, last: Trainer | None) -> Any:
    """Return the precision that the module's weights call for, which is mixed if its last fit was."""
    dtypes = {p.dtype for p in module.parameters() if p.is_floating_point()}
    if len(dtypes) == 1 and (own := _TRUE.get(*dtypes)):
        return own
    fitted = str(last.precision) if last else ""
    if torch.float16 in dtypes or fitted == "16-mixed":
        return "bf16-mixed" if module.device.type == "cpu" else "16-mixed"
    return "bf16-mixed" if torch.bfloat16 in dtypes or fitted == "bf16-mixed" else "32-true"


def _trainer_at_the_end(module: Any, optimizer: Any, train: Any, saved: dict[str, Any]) -> Trainer:
    """Return a Trainer that stands where the checkpoint was saved, or else where the module's last fit ended."""
    device, last = module.device, internals.trainer_of(module)
    epoch, step = (internals.last_epoch(last), last.global_step) if last else (0, 0)
    if saved:
        epoch, step = internals.last_epoch(saved) if "loops" in saved else saved["epoch"], saved["global_step"]
    trainer = Trainer(
        accelerator=device.type if device.type in ("cuda", "mps") else "cpu",  # only the strategy's device is read
        devices=1,
        strategy=SingleDeviceStrategy(device),
        precision=_precision(module, last),
        max_epochs=last.max_epochs if last else epoch + 1,
        max_steps=last.max_steps if last else max(step, 1),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    batches = last.num_training_batches / last.accumulate_grad_batches if last else math.inf
    internals.stand_at_first_batch(trainer, module, optimizer, train, batches or math.inf)
    internals.stand_at(trainer, epoch, step)
    vars(trainer)["datamodule"] = getattr(last, "datamodule", None)
    return trainer
