"""The gradient noise scale and its interval, against the exact value on the whole training set."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_vp as vp
from lightning_vp.core.noise_scale import noise_scale
from lightning_vp.core.ranks import Ranks
from lightning_vp.core.space import ParameterSpace
from tests import algebra
from tests.harness import Recorder
from tests.models import Model, blobs, least_squares, mlp, regression

pytestmark = pytest.mark.filterwarnings("ignore:.*no held-out data")
TAG, BAND = "vp_gradient/noise_scale", "vp_bands/gradient/noise_scale"


def interval(result, step):
    curves = result.ours()
    if step in curves.get(TAG, ()):
        return curves[f"{BAND}/lower"][step], curves[f"{BAND}/upper"][step]
    return curves.get(f"{TAG}/at_least", {}).get(step, math.nan), math.inf


def test_the_interval_covers_the_exact_value_early_and_near_the_optimum(fit):
    covered, resolved = np.zeros(3), np.zeros(3)
    for seed in range(100):
        train, recorder = regression(512, seed, features=10), Recorder()
        callbacks = [vp.GradientProxies(every_n_steps=5, seed=seed), recorder]
        loader = DataLoader(train, 32, shuffle=True)
        result = fit(least_squares(10, seed=seed), callbacks, loader, max_steps=60, seed=seed, log_every_n_steps=60)
        for index, step in enumerate((4, 19, 59)):
            gradients = algebra.Quadratic(*train.tensors).gradients(recorder.weights[step])
            lower, upper = interval(result, step)
            covered[index] += lower <= gradients.var(0).sum() / np.sum(gradients.mean(0) ** 2) <= upper
            resolved[index] += math.isfinite(upper)
    assert covered.min() >= 90
    assert resolved[0] >= 95
    assert resolved[2] <= 10


def test_a_large_sample_gives_the_closed_form_and_the_card_its_interval(fit):
    """For ℓ = ½‖w − z‖² with z ~ N(μ, s²I) at w = 0, it is d·s²/‖μ‖²."""

    def loss(module, batch):
        return (module.net[0] - batch[0]).square().sum(1).mean() / 2

    module = Model(nn.ParameterList([torch.zeros(400)]), loss, lambda m: torch.optim.SGD(m.parameters(), lr=0.0))
    data = TensorDataset(0.5 + 2 * torch.randn(64 * 40, 400, generator=torch.Generator().manual_seed(0)))
    result = fit(module, [vp.GradientProxies(every_n_steps=40, train_samples=2048)], DataLoader(data, 64), max_epochs=1)
    lower, upper = interval(result, 39)
    assert result.last(TAG) == pytest.approx(16, rel=0.08)
    assert 0.85 * 16 < lower < 16 < upper < 1.15 * 16
    assert f"(95%: {lower:.2g} to {upper:.2g})" in result.card


def test_an_old_value_is_not_quoted_once_the_mean_gradient_is_lost(fit):
    result = fit(
        least_squares(), [vp.GradientProxies(every_n_steps=5)], DataLoader(regression(512, 1), 32), max_steps=100
    )
    assert 4 in result[TAG]
    assert 99 not in result[TAG]
    assert "At step 99 the gradient noise scale is at least" in result.card


def test_long_gradients_are_folded_without_bias():
    space, generator = ParameterSpace({"w": torch.zeros(100_000)}), torch.Generator().manual_seed(0)
    groups = ((4, 0.5 + torch.randn(100_000, generator=generator)) for _ in range(8))
    assert noise_scale(space, groups, math.inf, 0, Ranks()).value == pytest.approx(4 / 0.25, rel=0.05)


@pytest.mark.parametrize("samples", [None, 512])
def test_batches_of_one_class_each_give_no_noise_scale(fit, samples):
    data = blobs(960, 1)
    groups = [
        rows for label in range(3) for rows in (data.tensors[1] == label).nonzero()[:288, 0].view(-1, 32).tolist()
    ]
    loader = DataLoader(data, batch_sampler=[groups[i % 3 * 9 + i // 3] for i in range(27)])
    module = Model(mlp(), optimizer=lambda module: torch.optim.SGD(module.parameters(), lr=0.001))
    result = fit(module, [vp.GradientProxies(every_n_steps=9, train_samples=samples)], loader, max_epochs=2)
    assert "vp_fluctuation/isotropic" in result.tags
    assert not [tag for tag in result.tags if "noise_scale" in tag]
