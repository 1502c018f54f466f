"""Every row of the support table: training is bit-identical, and the figures are there, finite and right."""

import re
import warnings

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from lightning_utilities.core.apply_func import apply_to_collection
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import lightning_vp as vp
from tests.harness import DEVICE, Recorder, assert_identical, fit_with_and_without, flat, seed_all
from tests.models import Model, blob_loaders, blobs, mlp
from tests.setups import HELDOUT, SETUPS, per_sample

EXPECTED = """
vp_trace/s vp_accumulated_trace/s vp_covariance_cost/s vp_deviation/s vp_deviation/s/debiased vp_fluctuation/s
vp_sensitivity/s vp_gradient/norm vp_output_sensitivity/s/heldout vp_output_sensitivity/s/train vp_penalty/s
vp_sharpness/s vp_curvature/s/train vp_loss/heldout vp_loss/train vp_loss/batch vp_loss/gap vp_loss/heldout_variance
vp_abnormality/dataset vp_decomposition/heldout/norm vp_trace/adam vp_overhead/fraction
"""
SIGMA = 1e-3


def reference_module(setup, state):
    """A fresh copy in float64, whose `step` is the module's own loss."""
    seed_all(1)
    module = setup.module().double()
    module = getattr(module, "_orig_mod", module)
    module.load_state_dict(state)
    module.log = lambda *args, **kwargs: None

    def step(batch):
        batch = apply_to_collection(batch, torch.Tensor, lambda x: x.double() if x.is_floating_point() else x)
        if not module.automatic_optimization:
            return per_sample(module, batch).mean()
        with torch.compiler.set_stance("force_eager"):
            output = module.training_step(batch, 0)
        return output["loss"] if isinstance(output, dict) else output

    return module, step


class Unscaled(Recorder):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        super().on_before_optimizer_step(trainer, module, optimizer)
        if optimizer.defaults.get("fused") and (scaler := getattr(trainer.precision_plugin, "scaler", None)):
            self.gradients[-1] /= scaler.get_scale()


@pytest.mark.parametrize("name", SETUPS)
def test_setup(fit, name):
    if name == "64-true" and DEVICE == "mps":
        pytest.skip("the device has no float64")
    setup, recorder, results = SETUPS[name], Unscaled(), []
    shared = {"every_n_steps": 2, "heldout_samples": HELDOUT, **setup.shared}
    ours = [
        vp.PredictableCovariance({"s": vp.Isotropic(SIGMA), "adam": vp.AdamLike()}, **shared),
        vp.GradientProxies(draws=1, **shared),
        vp.OutputSensitivity(draws=1, curvature=True, **shared | {"every_n_steps": 100}),
        vp.BatchAbnormality(**shared),
        vp.GradientDecomposition(**shared | {"every_n_steps": 100}),
    ]
    for callbacks in ([], [recorder, *ours]):
        seed_all(1)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore" if setup.absent else "error", vp.DiagnosticWarning)
            warnings.simplefilter("error", vp.DiagnosticFailure)
            results.append(
                fit(
                    setup.module(),
                    [*setup.others(), *callbacks],
                    setup.train(),
                    setup.val(),
                    max_epochs=2,
                    **setup.options(),
                )
            )
    plain, result = results
    assert_identical(plain.training_state(), result.training_state())
    for tag in EXPECTED.split():
        assert (tag in result.tags) != tag.startswith(setup.absent), tag
    # The writer drops what is not finite. Only α may be, for a batch whose loss lies beyond all sixteen held-out ones.
    assert not re.search(r"not finite.*vp_(?!abnormality)", result.card)

    step = max(result["vp_deviation/s"])
    gradient = recorder.gradients[step]
    assert result["vp_gradient/norm"][step] == pytest.approx(np.linalg.norm(gradient), rel=1e-4)
    if not setup.exact:
        return
    module, loss_of = reference_module(setup, recorder.states[step])
    random_layers = [m for m in module.modules() if m.training and "Dropout" in type(m).__name__ and m.p]
    batch_layers = [m for m in module.modules() if m.training and "BatchNorm" in type(m).__name__]
    module.eval()
    loss = loss_of(setup.heldout())
    loss.backward()
    assert result["vp_loss/heldout"][step] == pytest.approx(loss.item(), rel=setup.tolerance)
    if not random_layers + batch_layers:  # in which case the modes of training give the same gradient as eval mode
        expected = flat(torch.zeros_like(p) if p.grad is None else p.grad for p in module.parameters())
        assert result["vp_deviation/s"][step] == pytest.approx(
            np.sum((gradient - expected) ** 2) / SIGMA**2, rel=setup.tolerance
        )

    module, loss_of = reference_module(setup, recorder.states[-1])
    module.eval()
    loss_of(setup.heldout()).backward()
    norm = np.linalg.norm(flat(p.grad for p in module.parameters() if p.grad is not None))
    assert result.last("vp_decomposition/heldout/norm") == pytest.approx(norm, rel=setup.tolerance)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "16-true"])
def test_half_precision_gives_the_figures_of_float32_at_the_same_weights(fit, precision):
    class Rounds(Callback):
        """Starts both fits from weights that every half format holds exactly."""

        def on_fit_start(self, trainer, module):
            for p in module.parameters():
                p.data.copy_(weights.pop(0))

    def run(precision):
        module = SETUPS["clipping"].module()
        weights.extend((p.detach() * 64).round() / 64 for p in module.parameters())
        module.make_optimizer = lambda module: torch.optim.SGD(module.parameters(), lr=0.0)
        callbacks = [Rounds(), *vp.diagnostics({"s": vp.Isotropic(SIGMA)}, every_n_steps=2)]
        train, val = SETUPS["clipping"].train(), SETUPS["clipping"].val()
        train.dataset.tensors[0].mul_(16).round_().div_(16)  # the training sample is what the step was given
        return fit(module, callbacks, train, val, max_steps=4, precision=precision)

    weights = []
    full, half = run("32-true"), run(precision)
    for tag in ("vp_sensitivity/s", "vp_output_sensitivity/s/heldout", "vp_output_sensitivity/s/train"):
        assert half[tag] == pytest.approx(full[tag], rel=1e-5), tag
    assert min(full["vp_sensitivity/s"].values()) > 0


class Spectral(torch.nn.Module):
    """Scales each frequency of its input by a weight that is kept either as a complex number or as two real ones."""

    def __init__(self, complex_weight):
        super().__init__()
        weight = torch.randn(5, 2, generator=torch.Generator().manual_seed(0))
        self.weight = torch.nn.Parameter(torch.view_as_complex(weight) if complex_weight else weight)

    def forward(self, x):
        weight = self.weight if self.weight.is_complex() else torch.view_as_complex(self.weight)
        return torch.fft.irfft(torch.fft.rfft(x) * weight.conj())


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_complex_parameter_counts_as_two_real_ones(fit, checkpointed):
    def loss(module, batch):
        """Reentrant checkpointing has no double backward, so the curvature comes from finite differences."""
        x = module.net[0](batch[0])
        logits = checkpoint(module.net[1], x, use_reentrant=True) if checkpointed else module.net[1](x)
        return torch.nn.functional.cross_entropy(logits, batch[1])

    def run(complex_weight):
        schedules = {"s": vp.Isotropic(0.01), "c": vp.CurvatureAware(0.01, every_n_steps=1)}
        ghosts = None if checkpointed else {"c": vp.Ghost(schedules["c"], DataLoader(blobs(32, 3), 16))}
        callbacks = [
            vp.PredictableCovariance(schedules, references=ghosts),
            vp.GradientProxies(every_n_steps=3),
            vp.OutputSensitivity(curvature=True, every_n_steps=3),
            vp.GradientDecomposition(every_n_steps=3),
        ]

        def build():
            return Model(torch.nn.Sequential(Spectral(complex_weight), mlp()), loss), *blob_loaders()

        return fit_with_and_without(fit, build, callbacks, max_steps=6)[1].ours()

    real, ours = run(False), run(True)
    assert ours.keys() == real.keys() >= {"vp_bound/s", "vp_curvature/c/train"}
    for tag, values in real.items():
        assert ours[tag] == pytest.approx(values, rel=1e-3, abs=1e-6), tag
