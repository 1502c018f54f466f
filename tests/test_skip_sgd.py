import itertools
import math

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader, Subset

import lightning_vp as vp
from tests import algebra
from tests.harness import Recorder, assert_identical, fit_with_and_without
from tests.models import Model, blobs, mixup, mlp, poisoned

B = 32
OPTIMIZERS = {
    "sgd": lambda p, **options: torch.optim.SGD(p, lr=0.05, momentum=0.9, weight_decay=0.01, **options),
    "adam": lambda p, **options: torch.optim.Adam(p, lr=0.03, **options),
    "adamw": lambda p, **options: torch.optim.AdamW(p, lr=0.03, **options),
}


def heldout(count=512, **options):
    return DataLoader(blobs(count, 1000, **options), 128)


def scaler_plugin(**options):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return MixedPrecision("16-mixed", device, torch.amp.GradScaler(device, **{"init_scale": 64.0, **options}))


class ReadsGradients(Model):
    def on_before_optimizer_step(self, optimizer):
        self.log("gradient", self.net[0].weight.grad.norm())


CASES = [
    case
    for case in itertools.product(OPTIMIZERS, ("foreach", "fused"), (None, "norm", "value"), (1, 2), (False, True))
    if not (case[1] == "fused" and case[2] and case[4])  # Lightning refuses to clip a fused optimizer under a scaler
]


@pytest.mark.parametrize(("optimizer", "kernel", "clipping", "accumulate", "scaler"), CASES)
def test_a_skipped_update_is_as_if_its_batches_had_never_been(fit, optimizer, kernel, clipping, accumulate, scaler):
    n = B * accumulate
    data = poisoned(blobs(n * 16, 1, spread=0.7), n, [12], count=B)  # the first micro-batch only

    def run(train, callbacks):
        module = ReadsGradients(
            mlp(norm=True), optimizer=lambda m: OPTIMIZERS[optimizer](m.parameters(), **{kernel: True})
        )
        options = {"accumulate_grad_batches": accumulate, "plugins": [scaler_plugin()] if scaler else None}
        options |= {"gradient_clip_val": 0.5, "gradient_clip_algorithm": clipping} if clipping else {}
        result = fit(module, callbacks, DataLoader(train, B), max_epochs=1, **options)
        return module.state_dict(), result.trainer.optimizers[0].state_dict(), sorted(vars(module))

    skip = vp.SkipSGD(heldout=heldout(256, spread=0.7), tail="high", threshold=1e-6)
    assert_identical(run(data, [skip]), run(Subset(data, [*range(12 * n), *range(13 * n, 16 * n)]), []))
    assert skip.skipped == 1


@pytest.mark.parametrize("fused", [False, True])
def test_the_scaler_still_backs_off_when_a_skipped_update_overflows(fit, fused):
    data, plugin = blobs(B * 8, 1), scaler_plugin()
    data.tensors[0][4 * B] = math.inf
    module = Model(mlp(norm=True), optimizer=lambda module: torch.optim.Adam(module.parameters(), fused=fused))
    result = fit(
        module, [vp.SkipSGD(heldout=heldout(), tail="high")], DataLoader(data, B), max_epochs=1, plugins=[plugin]
    )
    assert plugin.scaler.get_scale() == 32
    assert result.last("vp_skip/count") == result.last("vp_skip/out_of_range") == 1
    assert result.trainer.optimizers[0].state_dict()["state"][0]["step"] == 7
    assert all(value.isfinite().all() for value in module.state_dict().values())


def memorising():
    module = Model(mlp(64, activation=nn.ReLU, norm=True), optimizer=lambda m: torch.optim.SGD(m.parameters(), lr=0.1))
    return module, DataLoader(blobs(256, 1, spread=2.5), B, shuffle=True)


def losses(net, x, y):
    return F.cross_entropy(net.eval()(x.cpu()), y.cpu(), reduction="none").detach().double().numpy()


def is_abnormal(net, batch, reference, threshold=0.05):
    size = B * len(reference) / (B + len(reference))
    alpha = algebra.abnormality(losses(net, *reference.tensors), losses(net, *batch).mean())
    return alpha * size > math.log(1 / threshold)


class Decisions(L.Callback):
    def __init__(self, skip):
        self.skip, self.made, self.before = skip, [], 0

    def on_train_batch_end(self, *args):
        self.made.append(self.skip.skipped > self.before)
        self.before = self.skip.skipped


def skipping_run(fit, **options):
    skip, recorder = (
        vp.SkipSGD(heldout=heldout(256, spread=2.5), threshold=0.05, patience=10_000, **options),
        Recorder(),
    )
    decisions, (module, train) = Decisions(skip), memorising()
    fit(module, [skip, recorder, decisions], train, max_steps=900, accelerator="cpu")
    return decisions.made, recorder, module


def test_exact_mode_makes_the_decisions_of_a_plain_loop(fit):
    made, recorder, module = skipping_run(fit, exact=True)
    net, reference, expected = memorising()[0].net, blobs(256, 1000, spread=2.5), []
    sgd = torch.optim.SGD(net.parameters(), lr=0.1)
    for (batch,) in recorder.batches:
        expected.append(is_abnormal(net, batch, reference))
        if not expected[-1]:
            sgd.zero_grad()
            F.cross_entropy(net.train()(batch[0]), batch[1]).backward()
            sgd.step()
    assert 200 <= sum(expected) <= len(expected) - 200
    assert made == expected
    assert_identical(module.net.state_dict(), net.state_dict())


def test_screening_misses_few_skips_and_adds_none(fit):
    made, recorder, module = skipping_run(fit)
    reference, missed, due = blobs(256, 1000, spread=2.5), 0, 0
    for skipped, state, (batch,) in zip(made, recorder.states, recorder.batches, strict=False):
        module.load_state_dict(state)
        abnormal = is_abnormal(module.net, batch, reference)
        assert abnormal or not skipped
        missed, due = missed + (abnormal and not skipped), due + abnormal
    assert due >= 200
    assert missed <= 0.01 * due


@pytest.mark.parametrize(("tail", "steps"), [("low", [30]), ("high", [20, 25]), ("both", [20, 25, 30])])
def test_tails_and_losses_that_are_not_finite(fit, tail, steps):
    data = poisoned(blobs(B * 34, 1), B, [20])
    centres = blobs(B, 5, spread=0.0)
    data.tensors[0][30 * B : 31 * B], data.tensors[1][30 * B : 31 * B] = 3 * centres.tensors[0], centres.tensors[1]
    if tail != "low":
        data.tensors[0][25 * B] = math.nan
    skip = vp.SkipSGD(heldout=heldout(), tail=tail, threshold=1e-4, every_n_steps=1)
    decisions = Decisions(skip)
    callbacks = [skip, decisions, vp.PredictableCovariance({"s": vp.Isotropic(1.0)}, every_n_steps=1)]
    result = fit(Model(mlp(activation=nn.ReLU)), callbacks, DataLoader(data, B), max_epochs=1)
    assert [step for step, skipped in enumerate(decisions.made) if skipped] == steps
    assert result.last("vp_skip/fraction") == pytest.approx(len(steps) / 34)
    assert result.last("vp_accumulated_trace/s") == (34 - len(steps)) * result.last("vp_trace/s")


def test_a_dry_run_counts_and_changes_nothing(fit):
    skip = vp.SkipSGD(heldout=heldout(256, spread=2.5), threshold=0.05, dry_run=True, patience=1)
    _, result = fit_with_and_without(fit, memorising, [skip], max_steps=500)
    assert result.last("vp_skip/count") == skip.skipped > 10


def test_patience_stops_the_fit_and_says_why(fit):
    module, train = memorising()
    with pytest.warns(vp.DiagnosticWarning, match="after 8 skips in a row"):
        result = fit(module, [vp.SkipSGD(heldout=heldout(256, spread=2.5), threshold=0.5)], train, max_steps=2000)
    assert result.trainer.global_step < 2000
    assert "memorised" in result.card


def test_nothing_is_skipped_when_the_pipelines_differ(fit):
    skip, train = vp.SkipSGD(heldout="val", tail="both"), DataLoader(blobs(64 * 60, 1), 64, collate_fn=mixup)
    module = Model(mlp(), optimizer=lambda module: torch.optim.SGD(module.parameters(), lr=0.01))
    with pytest.warns(vp.DiagnosticWarning, match="pipelines differ.*heldout="):
        fit(module, [skip], train, heldout(2048), max_epochs=2)
    assert skip.skipped == 0


def test_a_failing_skip_rule_ends_the_fit(fit):
    def loss_fn(module, batch):
        if module.global_step == 2:
            raise KeyError("broken")
        return F.cross_entropy(module.net(batch[0]), batch[1], reduction="none")

    with pytest.raises(KeyError, match="broken"):
        fit(Model(mlp()), [vp.SkipSGD(heldout=heldout(), loss_fn=loss_fn)], DataLoader(blobs(256, 1), B), max_epochs=1)
