"""The figures that need no trajectory, for a module that has already been trained."""

import os
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_vp.callbacks.batch_abnormality import BatchAbnormality
from lightning_vp.callbacks.fit import Fit
from lightning_vp.callbacks.gradient_decomposition import GradientDecomposition
from lightning_vp.callbacks.output_sensitivity import OutputSensitivity
from lightning_vp.callbacks.predictable_covariance import PredictableCovariance
from lightning_vp.callbacks.refusals import class_names
from lightning_vp.core.schedules.fixed import Isotropic
from lightning_vp.probing import batches, internals, streams
from lightning_vp.probing.snapshot import Snapshot
from lightning_vp.probing.sources import undisturbed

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
    sharpness and the curvature, by tag. Noise is isotropic, with Σ_{1:t} = σ²I.

    Args:
        train: a loader of the data that it was trained on, without augmentation.
        heldout: a loader of data that it has not seen.
        ckpt_path: a Lightning checkpoint whose weights are measured in place of the module's own.
        sigma: the default, 0.05·r, is the total that a fit with the default schedule accumulates.
        shared: `heldout_samples`, `train_samples`, `loss_fn` or `seed`, as for the callbacks.
    """
    if "LightningModule" not in class_names(module):
        raise TypeError(
            f"`module` must be a LightningModule, but got a {type(module).__name__}. Wrap the network in one whose "
            "`training_step` returns the loss."
        )
    shared |= {"heldout": heldout, "train_data": train}
    callbacks = [
        PredictableCovariance({"isotropic": Isotropic(sigma)}, **shared),
        OutputSensitivity(draws=draws, curvature=curvature, **shared),
        BatchAbnormality(**shared),
        GradientDecomposition(**shared),
    ]
    device, snapshot = module.device, Snapshot([module])
    trainer = Trainer(
        accelerator=device.type,
        devices=[device.index] if device.type == "cuda" else 1,
        precision="64-true" if module.dtype == torch.float64 else "32-true",
        max_steps=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    try:
        if ckpt_path is not None:
            module.load_state_dict(torch.load(ckpt_path, map_location=device, weights_only=True)["state_dict"])
        if not any(p.requires_grad for p in module.parameters()):  # as after `freeze()`
            module.requires_grad_(True)
        optimizer = torch.optim.SGD(module.parameters())
        internals.stand_at_first_batch(trainer, module, optimizer, train)
        with undisturbed([train], 0, device):
            batch = internals.transfer(trainer, batches.clone(next(iter(streams.private_copy(train)))))
        fit = Fit(trainer, callbacks)
        fit.measure_without_training(batch, optimizer)
    finally:
        snapshot.restore()
    return {tag: x.values[-1] for tag, x in fit.report.writer.curves.items() if not tag.startswith(_NEED_A_TRAJECTORY)}
