"""The information sum and the bound [141]."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_vp as vp
from lightning_vp.core.information import generalization_bound
from tests import algebra
from tests.harness import Recorder
from tests.models import Model, Stream, blob_loaders, blobs, least_squares, mlp, regression


def sums(period=1, schedules=None, references=None, **gradient):
    return [
        vp.PredictableCovariance(schedules, references=references),
        vp.GradientProxies(every_n_steps=period, **gradient),
        vp.OutputSensitivity(every_n_steps=1000),
    ]


def twice(data):
    """One sample, repeated: both halves of the held-out set are then the whole of it, and nothing needs debiasing."""
    return TensorDataset(*(tensor[:1].repeat(8, *[1] * (tensor.ndim - 1)) for tensor in data.tensors))


def mean_estimation(features, rate=0.1):
    def loss(module, batch):
        return (module.net[0] - batch[0]).square().sum(1).mean() / 2

    return Model(nn.ParameterList([torch.zeros(features)]), loss, lambda m: torch.optim.SGD(m.parameters(), lr=rate))


def signs(count, features, seed):
    return TensorDataset(torch.randint(2, (count, features), generator=torch.Generator().manual_seed(seed)) * 2.0 - 1)


def test_with_isotropic_noise_the_bound_is_equation_157(fit):
    """In mean estimation H = I on every set, so Γ = t·d·σ² in the Euclidean norm and the penalty is 0."""
    d, steps, sigma, recorder, heldout = 200, 10, 0.05, Recorder(), twice(signs(8, 200, 2))
    callbacks = [*sums(1, {"s": vp.Isotropic(sigma)}, draws=40, sub_gaussian=1.5), recorder]
    result = fit(mean_estimation(d), callbacks, DataLoader(signs(40, d, 1), 8), DataLoader(heldout, 8), max_steps=steps)
    z = heldout.tensors[0][0].numpy()
    terms = [np.sum((recorder.gradients[t] - (recorder.weights[t] - z)) ** 2) + t * d * sigma**2 for t in range(steps)]
    assert result.last("vp_bound/s") == pytest.approx(
        np.sqrt(4 * 1.5**2 / 40 * 0.1**2 / sigma**2 * sum(terms)), rel=1e-3
    )


@pytest.mark.parametrize("dense", [False, True], ids=["isotropic reference", "dense reference"])
def test_information_with_an_adaptive_schedule_a_decaying_rate_and_two_groups(fit, dense):
    def optimizer(module):
        sgd = torch.optim.SGD([{"params": [module.net.weight]}, {"params": [module.net.bias], "lr": 0.03}], lr=0.01)
        return {
            "optimizer": sgd,
            "lr_scheduler": {"scheduler": torch.optim.lr_scheduler.ExponentialLR(sgd, 0.98), "interval": "step"},
        }

    d, steps, heldout = 6, 100, twice(regression(8, 2))
    reference = 1e-4 * (np.eye(d) + 0.5 * dense)
    results, recorder = {}, None
    for period, draws in ((10, 100), (1, 30)):
        recorder, references = Recorder(), {"s": vp.FixedGeometry(reference)} if dense else None
        callbacks = [*sums(period, {"s": vp.AdamLike(0.01, 0.9, 0.5)}, references, draws=draws), recorder]
        loaders = DataLoader(regression(512, 1), 256), DataLoader(heldout, 8)
        results[period] = fit(
            least_squares(optimizer=optimizer), callbacks, *loaders, max_steps=steps, limit_val_batches=0
        )

    quadratic, precision = algebra.Quadratic(*heldout.tensors), np.linalg.inv(reference)
    sigmas, exact, sampled = algebra.adam_like(recorder.gradients, 0.01, 0.9, 0.5, 0, 1), 0, 0
    for t, eta in enumerate(recorder.rates):
        x, scaled = (
            eta * (recorder.gradients[t] - quadratic.gradient(recorder.weights[t])),
            eta[:, None] * quadratic.hessian,
        )
        exact += 2 * x @ precision @ x + algebra.kl(sigmas[t], reference)
        sampled += 2 * np.trace(scaled.T @ precision @ scaled @ sum(sigmas[:t], np.zeros((d, d))))
    # Only Γ is a Monte Carlo figure: 30 draws at each of 100 steps leave it an error of about 3%.
    assert results[1].last("vp_information/s") == pytest.approx(exact + sampled, abs=0.12 * sampled + 1e-5 * exact)
    assert results[10].last("vp_information/s") == pytest.approx(exact + sampled, rel=0.1)


@pytest.mark.parametrize("kind", ["normal", "exponential", "bernoulli", "negative skew"])
def test_r_equals_a_brute_force_search(kind):
    rng = np.random.default_rng(0)
    losses = {
        "normal": rng.normal(size=500),
        "exponential": rng.exponential(size=500),
        "bernoulli": np.r_[np.zeros(250), np.ones(250)],
        "negative skew": -rng.lognormal(size=500),
    }[kind]
    assert vp.RateFunction(losses).sub_gaussian().item() == pytest.approx(algebra.sub_gaussian(losses), rel=1e-5)


def test_a_negative_debiased_sum_gives_the_penalty_alone():
    assert generalization_bound(torch.tensor(-3.0), 1.0, 10, torch.tensor(0.25)) == 0.25


def test_on_mean_estimation_the_bound_lies_above_the_expected_gap(fit):
    d, n, steps, rate, bounds, gaps = 5, 16, 8, 0.2, [], []
    for seed in range(25):
        train = signs(n, d, seed)
        callbacks = sums(1, {"s": vp.Isotropic(0.3)})
        result = fit(
            mean_estimation(d, rate),
            callbacks,
            DataLoader(train, n),
            DataLoader(signs(64, d, 99 + seed), 64),
            max_steps=steps,
        )
        bounds.append(result.last("vp_bound/s"))
        gaps.append((result.module.net[0].cpu() @ train.tensors[0].mean(0)).item())
    expected = (1 - (1 - rate) ** steps) * d / n
    assert np.mean(gaps) == pytest.approx(expected, abs=4 * np.std(gaps) / 5)
    assert np.mean(bounds) > expected


def with_sgd(**options):
    return Model(mlp(), optimizer=lambda module: torch.optim.SGD(module.parameters(), lr=0.1, **options))


class Projects(Model):
    def on_before_optimizer_step(self, optimizer):
        self.net[0].weight.grad[:8] = 0


def on_plateau(module):
    sgd = torch.optim.SGD(module.parameters(), lr=0.1)
    return {"optimizer": sgd, "lr_scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau(sgd), "monitor": "loss"}


NOT_SGD = {
    "momentum": (lambda: with_sgd(momentum=0.9), {}),
    "weight decay": (lambda: with_sgd(weight_decay=0.1), {}),
    "Adam": (lambda: Model(mlp(), optimizer=lambda module: torch.optim.Adam(module.parameters())), {}),
    "clipped": (with_sgd, {"gradient_clip_val": 10.0}),
    "seen to move": (lambda: Projects(mlp()), {}),
}


@pytest.mark.parametrize("reason", NOT_SGD)
def test_other_updates_get_the_proxy_names_and_no_bound(fit, reason):
    build, options = NOT_SGD[reason]
    result = fit(build(), sums(2), *blob_loaders(), max_steps=4, **options)
    logged = {tag for tag in result.tags if tag.startswith(("vp_summary", "vp_information", "vp_bound"))}
    assert logged == {"vp_summary/isotropic/sgd_proxy", "vp_information/isotropic/sgd_proxy"}
    assert reason in result.card


@pytest.mark.parametrize("reason", ["buffers", "monitored metric", "size of the training set", "SkipSGD", None])
def test_the_bound_is_absent_where_the_theorem_does_not_cover_the_run(fit, reason):
    module = Model(mlp(norm=reason == "buffers"), **{"optimizer": on_plateau} if reason == "monitored metric" else {})
    train, val = blob_loaders()
    train = DataLoader(Stream(blobs(96, 1)), 16) if reason == "size of the training set" else train
    result = fit(module, sums(2) + [vp.SkipSGD(heldout="val")] * (reason == "SkipSGD"), train, val, max_steps=4)
    assert {"vp_summary/isotropic", "vp_information/isotropic"} <= result.tags
    assert ("vp_bound/isotropic" in result.tags) == (reason is None)
    assert (reason or "Nothing") in result.card.partition("What was left out")[2]


@pytest.mark.parametrize("way", ["backward", "on_after_backward", "tensor hook"])
def test_the_bound_is_absent_when_the_module_changes_its_gradient_before_the_callbacks_see_it(fit, way):
    methods = {
        "backward": {"backward": lambda self, loss: (2 * loss).backward()},
        "on_after_backward": {"on_after_backward": lambda self: self.net[0].weight.grad.zero_()},
    }
    module = type("Edits", (Model,), methods.get(way, {}))(mlp())
    if way == "tensor hook":
        module.net[0].weight.register_hook(torch.zeros_like)
    result = fit(module, sums(2), *blob_loaders(), max_steps=4)
    assert "vp_information/isotropic" in result.tags
    assert "vp_bound/isotropic" not in result.tags
    assert "may change the gradient" in result.card


def test_the_sums_are_absent_when_a_term_is_not_measured(fit):
    without_penalty = fit(Model(mlp()), [vp.GradientProxies()], *blob_loaders(), max_steps=2)
    assert {tag for tag in without_penalty.tags if tag.startswith(("vp_summary", "vp_inf", "vp_bound"))} == {
        "vp_information/isotropic"
    }
    with pytest.warns(vp.DiagnosticWarning, match="no held-out data") as caught:
        result = fit(Model(mlp()), vp.diagnostics(), blob_loaders()[0], max_steps=4)
    assert sum(issubclass(warning.category, vp.DiagnosticWarning) for warning in caught) == 1
    assert {"vp_fluctuation/isotropic", "vp_sharpness/isotropic", "vp_loss/train"} <= result.tags
    absent = ("vp_summary", "vp_inf", "vp_bound", "vp_deviation", "vp_sensitivity", "vp_penalty", "vp_abnormality")
    assert not [tag for tag in result.tags if tag.startswith(absent)]
