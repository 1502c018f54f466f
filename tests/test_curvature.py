"""Curvature, layers and scales against dense algebra."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from torch import nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import lightning_vp as vp
from lightning_vp.core.layers import layers_of
from tests import algebra
from tests.harness import Recorder
from tests.models import Model, blob_loaders, blobs, least_squares, mlp, regression


def dense_hessian(net, data):
    net = copy.deepcopy(net).double().cpu().eval()
    names, parameters = zip(*net.named_parameters(), strict=True)

    def loss(flat):
        parts = (
            part.view_as(p) for part, p in zip(flat.split([p.numel() for p in parameters]), parameters, strict=True)
        )
        outputs = torch.func.functional_call(net, dict(zip(names, parts, strict=True)), data.tensors[0].double())
        return F.cross_entropy(outputs, data.tensors[1])

    return torch.autograd.functional.hessian(loss, torch.cat([p.detach().reshape(-1) for p in parameters])).numpy()


def within_error(result, tag, expected, cap):
    """Within four of its standard errors, and within `cap` however large the code says that those are."""
    return abs(result.last(tag) - expected) <= min(4 * result.last(f"{tag}/stderr"), cap)


def test_on_a_quadratic_minus_two_delta_is_the_curvature_for_every_family(fit):
    ghost = vp.Ghost(vp.AdamLike(), DataLoader(regression(64, 3), 16))
    schedules = {
        "isotropic": vp.Isotropic(0.1, jitter=0.3),
        "by_name": vp.FixedGeometry({"net.weight": 0.01, "net.bias": 0.1}),
        "dense": vp.FixedGeometry(0.01 * (np.eye(6) + 0.5)),
        "scalar": vp.AdaptiveScalar(0.1),
        "diagonal": vp.AdaptiveDiagonal(0.1),
        "adam": vp.AdamLike(0.3),
        "low_rank": vp.LowRank(2, 0.1),
        "curvature": vp.CurvatureAware(0.1),
        "prefix": vp.PrefixObservable(vp.LowRank(2, 0.1)),
    }
    callbacks = [
        vp.PredictableCovariance(schedules, references={"adam": ghost}),
        vp.OutputSensitivity(every_n_steps=100, draws=300, curvature=True),
    ]
    loaders = DataLoader(regression(32, 1), 32), DataLoader(regression(32, 2, scale=2), 32)
    result = fit(least_squares(), callbacks, *loaders, max_steps=4)
    for name in schedules:
        for output, curvature in (
            (f"vp_output_sensitivity/{name}/train", "train"),
            (f"vp_penalty/{name}/signed", "mismatch"),
        ):
            trace = f"vp_curvature/{name}/{curvature}"
            error = np.hypot(2 * result.last(f"{output}/stderr"), result.last(f"{trace}/stderr"))
            assert error < 0.1 * result.last(trace)
            assert abs(-2 * result.last(output) - result.last(trace)) < 4 * error, name


def test_an_indefinite_hessian_and_its_layers(fit):
    """Maximising the cross-entropy makes the trace negative."""
    module = Model(mlp(4), lambda module, batch: -F.cross_entropy(module.net(batch[0]), batch[1]))
    module.make_optimizer = lambda module: torch.optim.SGD(module.parameters(), lr=0.01)
    callbacks = [
        vp.PredictableCovariance({"s": vp.Isotropic(0.5)}),
        vp.GradientProxies(by_layer=True, every_n_steps=100),
        vp.OutputSensitivity(curvature=True, draws=400, every_n_steps=100, train_samples=96),
    ]
    result = fit(module, callbacks, *blob_loaders(batch_size=24), max_steps=4)
    train, heldout = (-dense_hessian(module.net, blobs(*data)) for data in ((96, 1), (128, 2)))  # Σ_{1:t} = I
    eigenvalues = np.linalg.eigvalsh(train)
    cap = 4 * np.sqrt(2 * np.sum(train**2) / 400)  # four of Hutchinson's standard errors, with a whole pass a draw
    assert eigenvalues[0] < 0 < eigenvalues[-1]
    assert cap < -0.5 * np.trace(train)
    assert result.last("vp_curvature/s/train") < 0
    assert within_error(result, "vp_curvature/s/train", np.trace(train), cap)
    assert within_error(result, "vp_curvature/s/heldout", np.trace(heldout), cap)
    assert within_error(result, "vp_curvature/s/mismatch", np.trace(heldout - train), cap)
    assert within_error(result, "vp_layer_curvature/s/net.0", np.trace(train[:36, :36]), cap)
    assert within_error(result, "vp_layer_curvature/s/net.2", np.trace(train[36:, 36:]), cap)
    layers = result.last("vp_layer_curvature/s/net.0") + result.last("vp_layer_curvature/s/net.2")
    assert layers == pytest.approx(result.last("vp_curvature/s/train"), rel=1e-5)
    assert result.last("vp_hessian/top_eigenvalue") == pytest.approx(eigenvalues[0], rel=1e-4)
    assert result.last("vp_local_smoothness_control/s") == pytest.approx(-eigenvalues[0] * len(train), rel=1e-4)


class OnceDifferentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.relu() * x

    @staticmethod
    @once_differentiable
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0].relu() * gradient


class Residual(nn.Module):
    def __init__(self, branch):
        super().__init__()
        self.branch = branch

    def forward(self, x):
        return x.relu() + self.branch(x)


def squared_relu(x):
    return x.relu() * x


@pytest.mark.parametrize(
    "branch",
    [OnceDifferentiable.apply, lambda x: checkpoint(squared_relu, x, use_reentrant=True)],
    ids=["once_differentiable", "reentrant checkpointing"],
)
def test_finite_differences_stand_in_for_a_missing_double_backward(fit, branch):
    def run(branch):
        callbacks = [vp.OutputSensitivity(curvature=True, every_n_steps=100, train_samples=96)]
        return fit(Model(mlp(4, activation=lambda: Residual(branch))), callbacks, *blob_loaders(), max_steps=6)

    exact, fallback = run(squared_relu), run(branch)
    assert "double backward" in exact.card
    assert "finite differences" in fallback.card
    eigenvalues = np.linalg.eigvalsh(dense_hessian(exact.module.net, blobs(96, 1)))
    assert fallback.last("vp_hessian/top_eigenvalue") == pytest.approx(eigenvalues[-1], rel=1e-4)
    assert fallback.last("vp_curvature/isotropic/train") == pytest.approx(
        exact.last("vp_curvature/isotropic/train"), rel=1e-4
    )


def test_curvature_aware_noise_follows_the_hessian_diagonal_of_past_batches(fit):
    train, shown = regression(32, 1), []
    train.tensors[0].mul_(torch.arange(1.0, 6) / 2)

    class Shown(vp.CurvatureAware):
        def covariance(self, state, step, setting):
            shown.append(super().covariance(state, step, setting))
            return shown[-1]

    callbacks = [vp.PredictableCovariance({"s": Shown(0.1, c=2, beta=0.5, every_n_steps=1, draws=2000)})]
    fit(least_squares(), callbacks, DataLoader(train, 16), max_steps=2)
    first, second = (np.diag(algebra.Quadratic(*train[rows]).hessian) for rows in (slice(16), slice(16, 32)))
    assert shown[0].diagonal().cpu().numpy() == pytest.approx(0.01)
    assert shown[-1].diagonal().cpu().numpy() == pytest.approx(0.01 / (1 + 2 * (first + 2 * second) / 3), rel=0.06)


def test_layer_shares_in_a_dense_geometry(fit):
    class TwoLayers(nn.Module):
        """Least squares with the weight and the bias in modules of their own."""

        def __init__(self):
            super().__init__()
            self.slope, self.offset = nn.Linear(5, 1, bias=False), nn.Embedding(1, 1)

        def forward(self, x):
            return self.slope(x) + self.offset.weight

    module, recorder, sigma = least_squares(), Recorder(), 0.01 * (np.eye(6) + 0.9)
    module.net, heldout = TwoLayers(), regression(32, 2)
    callbacks = [
        vp.PredictableCovariance({"s": vp.FixedGeometry(sigma)}),
        vp.GradientProxies(by_layer=True, every_n_steps=3, draws=300),
        recorder,
    ]
    result = fit(module, callbacks, DataLoader(regression(64, 1), 16), DataLoader(heldout, 32), max_steps=3)
    quadratic = algebra.Quadratic(*heldout.tensors)
    x, hessian = recorder.gradients[2] - quadratic.gradient(recorder.weights[2]), quadratic.hessian
    deviation, sensitivity = (
        x * np.linalg.solve(sigma, x),
        np.diag(hessian @ (2 * sigma) @ hessian @ np.linalg.inv(sigma)),
    )
    for layer, rows in (("net.slope", slice(5)), ("net.offset", slice(5, 6))):
        assert result.last(f"vp_layer_deviation/s/{layer}") == pytest.approx(deviation[rows].sum(), rel=1e-4)
        assert result.last(f"vp_layer_trace/s/{layer}") == pytest.approx(2 * np.diag(sigma)[rows].sum(), rel=1e-5)
        assert within_error(result, f"vp_layer_sensitivity/s/{layer}", sensitivity[rows].sum(), 0.1 * sensitivity.sum())
    for figure in ("deviation", "sensitivity"):
        shares = sum(result.last(f"vp_layer_{figure}/s/net.{layer}") for layer in ("slope", "offset"))
        assert shares == pytest.approx(result.last(f"vp_{figure}/s"), rel=1e-5)


def test_hundreds_of_tensors_make_a_few_layers():
    def names(blocks):
        parts = [f"{part}.{kind}" for part in ("attn.q", "attn.k", "mlp.up", "mlp.down") for kind in ("weight", "bias")]
        return ["scale", "net.embed.weight", *(f"net.blocks.{i}.{part}" for i in range(blocks) for part in parts)]

    assert list(layers_of(names(24)))[:3] == ["scale", "net.embed", "net.blocks.0"]
    assert list(layers_of(names(100)))[1] == "net.blocks.2..net.blocks.5"
    for blocks in (1, 24, 100):
        layers = layers_of(names(blocks))
        assert len(layers) <= 32
        assert sorted(index for members in layers.values() for index in members) == list(range(len(names(blocks))))


def test_each_scale_equals_a_separate_run(fit):
    def run(factor, **options):
        schedules = {
            "isotropic": vp.Isotropic(0.01 * factor),
            "scalar": vp.AdaptiveScalar(0.01 * factor),
            "low_rank": vp.LowRank(2, 0.01 * factor),
            "prefix": vp.PrefixObservable(vp.AdaptiveScalar(0.01 * factor)),
        }
        callbacks = [
            vp.PredictableCovariance(schedules, every_n_steps=2, **options),
            vp.GradientProxies(every_n_steps=2),
            vp.OutputSensitivity(every_n_steps=2, curvature=True, draws=2),
        ]
        return fit(Model(mlp()), callbacks, *blob_loaders(32, 32), max_steps=4, precision="64-true")

    together, separate = run(1, scales=[3]), run(3)
    for tag, values in separate.ours().items():
        scaled = "/".join(
            part + "_x3" * (part in ("isotropic", "scalar", "low_rank", "prefix")) for part in tag.split("/")
        )
        assert together[scaled] == pytest.approx(values, rel=1e-5), tag


@pytest.mark.parametrize("draws", [None, 6])
def test_bands_cover_the_truth_about_95_percent_of_the_time(fit, draws):
    """Every step has its own seeds, and on a quadratic the sharpness is Tr H/d at all of them."""
    train, heldout = (regression(32, seed, features=30) for seed in (1, 2))
    module = least_squares(30, lambda module: torch.optim.SGD(module.parameters(), lr=0.01))
    callbacks = [
        vp.PredictableCovariance({"s": vp.Isotropic(0.01)}),
        vp.GradientProxies(every_n_steps=1, draws=6, heldout=DataLoader(heldout, 32)),
        vp.OutputSensitivity(every_n_steps=1, draws=draws, curvature=True),
    ]
    with pytest.warns(vp.DiagnosticWarning, match="no held-out data"):
        result = fit(module, callbacks, DataLoader(train, 32), max_steps=300)
    hessian, other = (algebra.Quadratic(*data.tensors).hessian for data in (train, heldout))
    truths = {
        "sharpness/s": lambda t: np.trace(hessian) / 31,
        "curvature/s/train": lambda t: 1e-4 * t * np.trace(hessian),
        "sensitivity/s": lambda t: t * np.trace(other @ other),
    }
    for tag, truth in truths.items():
        lower, upper = (result[f"vp_bands/{tag}/{edge}"] for edge in ("lower", "upper"))
        covered = sum(lower[t] <= truth(t) <= upper[t] for t in range(1, 300))
        assert stats.binomtest(covered, 299, 0.95).pvalue > 1e-3, (tag, covered)
