"""The statistical properties of the gradient figures."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import lightning_vp as vp
from tests.harness import Recorder
from tests.models import Model, blob_loaders, blobs, cross_entropy, least_squares, mlp, regression


def frozen(module):
    return torch.optim.SGD(module.parameters(), lr=0.0)


def test_with_dropout_the_gradient_change_vanishes_with_sigma(fit):
    sigmas = {"a": 1e-2, "b": 1e-3, "c": 1e-4}
    callbacks = [
        vp.PredictableCovariance({name: vp.Isotropic(sigma) for name, sigma in sigmas.items()}),
        vp.GradientProxies(every_n_steps=1),
    ]
    result = fit(Model(mlp(dropout=0.5, norm=True)), callbacks, *blob_loaders(), max_steps=3)
    change = [sigma * result.last(f"vp_sensitivity/{name}") ** 0.5 for name, sigma in sigmas.items()]
    assert change[1] / change[0] == pytest.approx(0.1, rel=0.1)
    assert change[2] / change[1] == pytest.approx(0.1, rel=0.1)
    assert result["vp_sensitivity/a"][0] == 0


@pytest.mark.parametrize("size", [8, 32])
def test_debiased_values_average_to_the_population_value_and_raw_ones_do_not(fit, size):
    """With x ~ N(0, I) and y = x·w* + noise, the population Hessian is I and the gradient is w − w*."""
    d, errors = 12, []
    for seed in range(60):
        recorder = Recorder()
        callbacks = [
            vp.PredictableCovariance({"s": vp.Isotropic(1.0)}),
            vp.GradientProxies(every_n_steps=2, heldout_samples=size, draws=4, seed=0),
            recorder,
        ]
        loaders = (DataLoader(regression(count, 2 * seed + k, features=d), 64) for k, count in enumerate((128, size)))
        result = fit(least_squares(d), callbacks, *loaders, max_steps=2, limit_val_batches=0)
        population = recorder.weights[1] - np.r_[np.full(d, d**-0.5), 0]
        deviation = np.sum((recorder.gradients[1] - population) ** 2)
        # The seed is fixed, so every run draws the same ζ. Their mean square is read off a large held-out set below.
        errors.append(
            [result.last(f"vp_deviation/s{kind}") - deviation for kind in ("/debiased", "")]
            + [result.last(f"vp_sensitivity/s{kind}") for kind in ("/debiased", "")]
        )
    callbacks[1] = vp.GradientProxies(every_n_steps=2, heldout_samples=10**5, draws=4)
    loaders = (DataLoader(regression(count, count, features=d), 10**4) for count in (2 * 10**4, 10**5))
    sensitivity = fit(least_squares(d), callbacks, *loaders, max_steps=2, limit_val_batches=0).last("vp_sensitivity/s")
    errors = np.array(errors) - [0, 0, sensitivity, sensitivity]
    scores = errors.mean(0) / errors.std(0, ddof=1) * len(errors) ** 0.5
    assert np.abs(scores[::2]).max() < 3
    assert scores[1::2].min() > 5


def test_two_micro_batches_give_the_figures_of_one_batch_on_the_users_step_axis(fit):
    def run(batch_size, accumulate):
        loaders = DataLoader(blobs(512, 1), batch_size), DataLoader(blobs(512, 2), 100)
        callbacks = [vp.GradientProxies(every_n_steps=2, subbatches=3), vp.BatchAbnormality(every_n_steps=2)]
        options = {"accumulate_grad_batches": accumulate, "log_every_n_steps": 2}
        return fit(Model(mlp()), callbacks, *loaders, max_epochs=2, **options)

    whole, accumulated = run(128, 1), run(64, 2)
    assert list(accumulated["vp_deviation/isotropic"]) == list(accumulated["loss"]) == [1, 3, 5, 7]
    assert whole.ours().keys() == accumulated.ours().keys()
    for tag, values in whole.ours().items():
        if "noise_scale" not in tag:  # its groups are made of the batches as they came
            assert accumulated[tag] == pytest.approx(values, rel=2e-3, abs=1e-6), tag


def test_sigma_t_depends_on_neither_its_own_gradient_nor_the_held_out_data(fit):
    schedules = {
        "scalar": vp.AdaptiveScalar(0.1),
        "diagonal": vp.AdaptiveDiagonal(),
        "proportional": vp.AdamLike(),
        "inverse": vp.AdamLike(mode="inverse"),
        "low_rank": vp.LowRank(),
        "curvature": vp.CurvatureAware(every_n_steps=1),
        "prefix": vp.PrefixObservable(vp.AdaptiveScalar(0.01)),
    }

    def covariances(changed_batch=None, heldout_seed=2):
        train = blobs(96, 1)
        if changed_batch is not None:
            train.tensors[0][16 * changed_batch : 16 * (changed_batch + 1)] *= 3
        loaders = DataLoader(train, 16), DataLoader(blobs(32, heldout_seed), 32)
        result = fit(Model(mlp()), vp.diagnostics(schedules, every_n_steps=1), *loaders, max_steps=5)
        return {
            name: [(trace, result[f"vp_covariance_cost/{name}"][t]) for t, trace in result[f"vp_trace/{name}"].items()]
            for name in schedules
        }

    original, changed = covariances(), covariances(changed_batch=3)
    assert covariances(heldout_seed=3) == original
    for name in schedules:
        assert changed[name][:4] == original[name][:4], name
        assert changed[name][4] != original[name][4], name


def test_the_default_sigma(fit):
    def sigma(**options):
        net = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 3))
        for layer, value in zip(net, (0.1, 0.2, 3.0, 0.0), strict=True):
            nn.init.constant_(layer.weight, value)
        module = Model(net, optimizer=frozen)
        module.on_before_optimizer_step = lambda *args: setattr(module.trainer, "should_stop", True)
        result = fit(module, [vp.PredictableCovariance(every_n_steps=1)], *blob_loaders(), **options)
        return (result["vp_trace/isotropic"][0] / sum(p.numel() for p in net.parameters())) ** 0.5

    assert sigma(max_epochs=50, accumulate_grad_batches=3) == pytest.approx(0.05 * 0.2 / 100**0.5)
    assert sigma() == sigma(max_epochs=-1) == pytest.approx(0.05 * 0.2 / 10_000**0.5)


def test_gradients_that_the_step_leaves_behind_do_not_reach_the_figures(fit):
    def adversarial(leaves_gradients):
        def loss(module, batch):
            x = batch[0].clone().requires_grad_()
            cross_entropy(module, (x, batch[1])).backward(inputs=None if leaves_gradients else x)
            return cross_entropy(module, (batch[0] + 0.1 * x.grad.sign(), batch[1]))

        return loss

    clean, littered = (
        fit(Model(mlp(), adversarial(flag)), [vp.GradientProxies(every_n_steps=2)], *blob_loaders(), max_steps=4)
        for flag in (False, True)
    )
    assert "vp_deviation/isotropic" in clean.tags
    assert littered.ours() == clean.ours()
