"""The three terms of [LD] equation 11 against float64 finite differences of their definitions."""

import numpy as np
import pytest
import torch.nn.functional as F
from scipy import optimize
from torch.utils.data import DataLoader

import lightning_vp as vp
from tests import algebra
from tests.harness import Recorder
from tests.models import Model, blobs, mlp


def inverse_rate(losses, s):
    edge = losses.min() + 1e-3 if s > 0 else losses.max() - 1e-3
    return losses.mean() - optimize.brentq(
        lambda x: algebra.abnormality(losses, x) - s, edge, losses.mean() - 1e-9 * np.sign(s), xtol=1e-15
    )


def derivative(function, net, step=1e-5):
    result = []
    for p in net.parameters():
        for value in p.data.view(-1):
            value += step
            above = function()
            value -= 2 * step
            result.append((above - function()) / (2 * step))
            value += step
    return np.array(result)


def terms(net, heldout, data):
    def losses(x, y):
        return F.cross_entropy(net(x.double().cpu()), y.cpu(), reduction="none").detach().numpy()

    def alpha():
        return algebra.abnormality(losses(*heldout), losses(*data).mean())

    s = alpha()
    slope = (inverse_rate(losses(*heldout), s * (1 + 1e-4)) - inverse_rate(losses(*heldout), s * (1 - 1e-4))) / (
        2e-4 * s
    )
    return s, {
        "heldout": derivative(lambda: losses(*heldout).mean(), net),
        "loss": derivative(lambda: losses(*data).mean(), net),
        "inverse_rate": derivative(lambda: inverse_rate(losses(*heldout), s), net),
        "abnormality": slope * derivative(alpha, net),
    }


def cosine(a, b):
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


@pytest.mark.parametrize("loop", [False, True], ids=["split", "looped"])
@pytest.mark.parametrize("sign", [1, -1])
def test_each_term_equals_finite_differences(fit, sign, loop):
    train = blobs(48, 1, spread=0.3) if sign > 0 else blobs(48, 1, spread=8.0)
    heldout, recorder, module = blobs(40, 2), Recorder(), Model(mlp(3, norm=True, dropout=0.3))
    if loop:
        module.loss = lambda m, batch: (
            F.cross_entropy(m.net(batch[0]), batch[1], reduction="none").norm(1) / len(batch[1])
        )
    callbacks = [vp.GradientDecomposition(every_n_steps=12), recorder]
    result = fit(module, callbacks, DataLoader(train, 16), DataLoader(heldout, 40), max_steps=12, precision="64-true")
    module.load_state_dict(recorder.states[11])
    net, found = module.net.eval(), {}
    for role, data in (("batch", recorder.batches[11][0]), ("dataset", train.tensors)):
        alpha, found[role] = terms(net, heldout.tensors, data)
        assert np.sign(alpha) == sign
        t, norm = found[role], np.linalg.norm
        assert t["loss"] == pytest.approx(t["heldout"] - t["inverse_rate"] - t["abnormality"], abs=1e-6)
        expected = {f"norm/{name}": norm(t[name]) for name in ("loss", "inverse_rate", "abnormality")} | {
            "distance_to_heldout": norm(t["loss"] - t["heldout"]),
            "cosine_to_heldout": cosine(t["loss"], t["heldout"]),
            "inverse_rate_share": norm(t["inverse_rate"]) / norm(t["heldout"]),
        }
        for tag, value in expected.items():
            assert result[f"vp_decomposition/{role}/{tag}"][11] == pytest.approx(value, rel=1e-5), tag
    assert result["vp_decomposition/heldout/norm"][11] == pytest.approx(norm(t["heldout"]), rel=1e-5)
    for name in ("loss", "inverse_rate", "abnormality"):
        expected = cosine(found["batch"][name], found["dataset"][name])
        assert result[f"vp_decomposition/cosine/{name}"][11] == pytest.approx(expected, abs=1e-5)
