"""On least squares every figure has a closed form. Each tag is read from the event file and compared with it."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import lightning_vp as vp
from lightning_vp.core.randomness import generator_for
from tests import algebra
from tests.harness import Recorder, run_fit
from tests.models import least_squares, regression

D, STEPS, PERIOD, BATCH, RATE = 24, 6, 3, 32, 0.1
MEASURED = (2, 5)
ROOT = np.random.default_rng(0).normal(size=(D, D))
DENSE = 0.01 * (ROOT @ ROOT.T / D + np.eye(D))
WEIGHT_VARIANCES = np.linspace(0.01, 0.02, D - 1)


def constant(matrix):
    return lambda gradients: [matrix] * (STEPS + 1)


def isotropic(sigma):
    return constant(sigma**2 * np.eye(D))


# name: (schedule, its covariances from the gradients, its reference's if that is another)
FAMILIES = {
    "isotropic": (vp.Isotropic(0.1), isotropic(0.1), None),
    "decaying": (
        vp.Isotropic(lambda step: 0.1 / (1 + step)),
        lambda gradients: [(0.1 / (1 + t)) ** 2 * np.eye(D) for t in range(STEPS + 1)],
        None,
    ),
    "fixed": (
        vp.FixedGeometry({"net.weight": WEIGHT_VARIANCES[None], "net.bias": 0.03}),
        constant(np.diag([*WEIGHT_VARIANCES, 0.03])),
        isotropic(0.2),
    ),
    "dense": (vp.FixedGeometry(DENSE), constant(DENSE), None),
    "scalar": (vp.AdaptiveScalar(0.1, 2, 0.5), lambda g: algebra.adaptive_scalar(g, 0.1, 2, 0.5), isotropic(0.1)),
    "diagonal": (
        vp.AdaptiveDiagonal(0.3, 0.5, 0.01),
        lambda g: algebra.adaptive_diagonal(g, 0.3, 0.5, 0.01),
        isotropic(0.3),
    ),
    "proportional": (
        vp.AdamLike(0.2, 0.5, 0.1, 0.01),
        lambda g: algebra.adam_like(g, 0.2, 0.5, 0.1, 0.01, 1),
        isotropic(0.2),
    ),
    "inverse": (
        vp.AdamLike(0.05, 0.5, 0.1, 0.001, "inverse"),
        lambda g: algebra.adam_like(g, 0.05, 0.5, 0.1, 0.001, -1),
        constant(DENSE),
    ),
    "low_rank": (vp.LowRank(2, 0.1, 0.01), lambda g: algebra.low_rank(g, 2, 0.1, 0.01), isotropic(0.1)),
}


class Experiment:
    def __init__(self, folder):
        train, heldout = regression(128, 1, features=D - 1), regression(128, 2, features=D - 1, scale=1.5)
        loader, self.recorder = DataLoader(heldout, 50), Recorder()
        shared = {"every_n_steps": PERIOD, "heldout_samples": 128}
        callbacks = [
            vp.PredictableCovariance(
                {name: family[0] for name, family in FAMILIES.items()},
                references={"fixed": vp.Isotropic(0.2), "inverse": vp.FixedGeometry(DENSE)},
                **shared,
            ),
            vp.GradientProxies(draws=400, **shared),
            vp.OutputSensitivity(draws=200, **shared),
            vp.BatchAbnormality(**shared),
            self.recorder,
        ]
        train_loader = DataLoader(train, BATCH, shuffle=True)
        self.result = run_fit(folder, least_squares(D - 1), callbacks, train_loader, loader, max_steps=STEPS)
        self.heldout = algebra.Quadratic(*heldout.tensors)
        # The training sample is what has been trained on, and an epoch has four batches.
        trained = {t: [group[0] for group in self.recorder.batches[: min(t, 4)]] for t in (*MEASURED, STEPS)}
        self.train = {
            t: algebra.Quadratic(*map(torch.cat, zip(*batches, strict=True))) for t, batches in trained.items()
        }
        # Which samples fall in which half is the library's choice. What follows from that choice is not.
        order = torch.randperm(128, generator=generator_for(0, "heldout", "subset"))
        self.halves = [algebra.Quadratic(*heldout[rows]) for rows in order.split(64)]
        self.unchecked = {tag for tag in self.result.ours() if not tag.startswith("vp_bands")}
        self.unchecked -= {"vp_gradient/noise_scale", "vp_gradient/noise_scale/at_least"}  # see test_noise_scale.py

    def exact(self, tag, expected):
        self.unchecked.discard(tag)
        assert self.result[tag] == pytest.approx(expected, rel=1e-5, abs=1e-7), tag

    def monte_carlo(self, tag, expected):
        self.unchecked -= {tag, f"{tag}/stderr"}
        assert self.result[tag].keys() == expected.keys(), tag
        for step, value in expected.items():
            stderr = self.result[f"{tag}/stderr"][step]
            assert stderr < 0.03 * abs(value), (tag, step)
            assert abs(self.result[tag][step] - value) < 4 * stderr, (tag, step)


@pytest.fixture(scope="module")
def experiment(tmp_path_factory):
    return Experiment(tmp_path_factory.mktemp("closed_forms"))


def check_schedule(e, name):
    weights, gradients = e.recorder.weights, e.recorder.gradients
    _, own, reference = FAMILIES[name]
    sigmas, references = own(gradients), (reference or own)(gradients)
    total = [sum(sigmas[:t], np.zeros((D, D))) for t in range(STEPS + 1)]
    costs = [algebra.kl(s, r) for s, r in zip(sigmas, references, strict=True)]
    everywhere = (*MEASURED, STEPS)
    e.exact(f"vp_trace/{name}", {t: np.trace(sigmas[t]) for t in everywhere})
    e.exact(f"vp_accumulated_trace/{name}", {t: np.trace(total[t]) for t in everywhere})
    e.exact(f"vp_covariance_cost/{name}", {t: costs[t] for t in everywhere})
    cumulative = {t: sum(costs[: min(t + 1, STEPS)]) for t in everywhere}
    e.exact(f"vp_covariance_cost/{name}/cumulative", cumulative)
    if name not in ("dense", "inverse", "low_rank"):
        ratios = [(np.diag(s) / np.diag(r)).max() for s, r in zip(sigmas, references, strict=True)]
        e.exact(f"vp_kappa/{name}", {t: max(1, *ratios[: t + 1]) for t in everywhere})

    for suffix, covariances in (("", sigmas), ("/ref", references)):
        precision = [np.linalg.inv(covariance) for covariance in covariances]
        for debiased, (a, b) in (("", (e.heldout, e.heldout)), ("/debiased", e.halves)):
            differences = {t: [gradients[t] - half.gradient(weights[t]) for half in (a, b)] for t in MEASURED}
            e.exact(
                f"vp_deviation/{name}{suffix}{debiased}", {t: x @ precision[t] @ y for t, (x, y) in differences.items()}
            )
            e.monte_carlo(
                f"vp_sensitivity/{name}{suffix}{debiased}",
                {t: np.trace(a.hessian @ precision[t] @ b.hessian @ total[t]) for t in MEASURED},
            )
        gaps = {t: np.subtract(*subbatch_gradients(e, t)) for t in MEASURED}
        e.exact(f"vp_fluctuation/{name}{suffix}", {t: gap @ precision[t] @ gap / 2 for t, gap in gaps.items()})

    heldout = {t: -np.trace(e.heldout.hessian @ total[t]) / 2 for t in everywhere}
    train = {t: -np.trace(e.train[t].hessian @ total[t]) / 2 for t in everywhere}
    e.monte_carlo(f"vp_output_sensitivity/{name}/heldout", heldout)
    e.monte_carlo(f"vp_output_sensitivity/{name}/train", train)
    e.monte_carlo(f"vp_penalty/{name}/signed", {t: heldout[t] - train[t] for t in everywhere})
    e.monte_carlo(f"vp_penalty/{name}", {t: abs(heldout[t] - train[t]) for t in everywhere})
    e.monte_carlo(f"vp_sharpness/{name}", {t: -2 * train[t] / np.trace(total[t]) for t in everywhere})
    check_sums(e, name, costs, cumulative)


def check_sums(e, name, costs, cumulative):
    """The sums follow exactly from the logged terms, which have been checked above."""
    log, everywhere = e.result, (*MEASURED, STEPS)
    penalty, sub_gaussian = log[f"vp_penalty/{name}"], log["vp_loss/sub_gaussian"]
    terms = {
        t: 2 * RATE**2 * (log[f"vp_deviation/{name}/ref"][t] + log[f"vp_sensitivity/{name}/ref"][t]) + costs[t]
        for t in MEASURED
    }
    e.exact(f"vp_summary/{name}", {t: sum(v for s, v in terms.items() if s <= t) + penalty[t] for t in everywhere})

    def gradient_terms(suffix):
        deviation, sensitivity = (log[f"vp_{x}/{name}{suffix}/debiased"] for x in ("deviation", "sensitivity"))
        curve = np.interp(range(STEPS), MEASURED, list(deviation.values()))
        curve += np.interp(range(STEPS), (0, *MEASURED), [0, *sensitivity.values()])
        return {t: 2 * RATE**2 * curve[: t + 1].sum() for t in everywhere}

    def bound(sums):
        return {t: np.sqrt(2 * sub_gaussian[t] ** 2 * max(sums[t], 0) / 128) + penalty[t] for t in everywhere}

    information = {t: value + cumulative[t] for t, value in gradient_terms("/ref").items()}
    e.exact(f"vp_information/{name}", information)
    e.exact(f"vp_bound/{name}", bound(information))
    if f"vp_kappa/{name}" in log.tags:
        kappa = log[f"vp_kappa/{name}"]
        e.exact(
            f"vp_bound/{name}/comparable",
            bound({t: kappa[t] * v + cumulative[t] for t, v in gradient_terms("").items()}),
        )


def subbatch_gradients(e, step):
    gradients = algebra.Quadratic(*e.recorder.batches[step][0]).gradients(e.recorder.weights[step])
    return gradients[: BATCH // 2].mean(0), gradients[BATCH // 2 :].mean(0)


def check_losses(e):
    weights, everywhere = e.recorder.weights, (*MEASURED, STEPS)
    heldout = {t: e.heldout.losses(weights[t]) for t in everywhere}
    train = {t: e.train[t].losses(weights[t]).mean() for t in everywhere}
    batch = {t: algebra.Quadratic(*e.recorder.batches[t][0]).losses(weights[t]).mean() for t in MEASURED}
    gap = {t: heldout[t].mean() - train[t] for t in everywhere}
    alpha = {t: algebra.abnormality(heldout[t], batch[t]) for t in MEASURED}
    expected = {
        "vp_loss/heldout": {t: losses.mean() for t, losses in heldout.items()},
        "vp_loss/heldout_variance": {t: losses.var() for t, losses in heldout.items()},
        "vp_loss/sub_gaussian": {t: algebra.sub_gaussian(losses) for t, losses in heldout.items()},
        "vp_loss/train": train,
        "vp_loss/batch": batch,
        "vp_loss/gap": gap,
        "vp_abnormality/batch": alpha,
        "vp_abnormality/dataset": {t: algebra.abnormality(heldout[t], train[t]) for t in everywhere},
        "vp_abnormality/inverse_rate": gap,
        "vp_abnormality/inverse_rate/batch": {t: heldout[t].mean() - batch[t] for t in MEASURED},
        "vp_abnormality/inverse_rate/batch/gaussian": {
            t: np.sign(a) * heldout[t].std() * np.sqrt(2 * abs(a)) for t, a in alpha.items()
        },
        "vp_abnormality/kl": {t: algebra.cumulant(heldout[t], algebra.tilt(heldout[t], train[t])) for t in everywhere},
        "vp_abnormality/log10_p": {t: algebra.log_p(heldout[t], batch[t], BATCH) / np.log(10) for t in MEASURED},
        "vp_abnormality/log10_bound": {t: -BATCH * abs(a) / np.log(10) for t, a in alpha.items()},
        "vp_abnormality/dataset/log10_p": {
            t: algebra.log_p(heldout[t], train[t], BATCH * min(t, 4)) / np.log(10) for t in everywhere
        },
        "vp_abnormality/out_of_range": dict.fromkeys(everywhere, 0),
        # The held-out inputs are wider, so both looks after the first epoch find the training loss low.
        "vp_abnormality/onset": {STEPS: 5},
        "vp_gradient/norm": {t: np.linalg.norm(e.recorder.gradients[t]) for t in MEASURED},
    }
    expected["vp_abnormality/log10_p/high"] = {
        t: x if alpha[t] < 0 else np.log10(1 - 10**x) for t, x in expected["vp_abnormality/log10_p"].items()
    }
    for tag, values in expected.items():
        e.exact(tag, values)


def test_every_tag_equals_dense_algebra(experiment):
    check_losses(experiment)
    for name in FAMILIES:
        check_schedule(experiment, name)
    terms = [BATCH / 4 * np.sum(np.subtract(*subbatch_gradients(experiment, t)) ** 2) for t in MEASURED]
    sums = np.cumsum(0.1 * np.interp(range(STEPS), MEASURED, terms)) / 128
    experiment.exact("vp_self_influence", {t: sums[min(t, STEPS - 1)] for t in (*MEASURED, STEPS)})
    assert not experiment.unchecked
