"""The library on the simulated device. tests/test_simulated.py runs this file in a subprocess. To run one case:

TEST_DEVICE=sim pytest tests/simulated/cases.py -k "test_setup and lstm"
"""

import itertools
import math
import re
import time
import warnings
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

import lightning_vp as vp
from tests import test_devices
from tests.harness import DEVICE, assert_identical, fit_with_and_without, seed_all, spy
from tests.models import Model, blob_loaders, blobs, cross_entropy, mlp, poisoned
from tests.setups import HELDOUT, SETUPS
from tests.simulated.machine import NAME, machine
from tests.test_resume import assert_continues, every_family, replaying_fit

FIGURES = {"vp_loss/gap", "vp_deviation/isotropic", "vp_sharpness/isotropic"}
#: Why a row cannot run, and what a plain fit raises.
CANNOT_RUN = {
    "64-true": ("the device has no float64", TypeError, "float64"),
    "fp16 with a scaler": ("torch's GradScaler unscales in float64", TypeError, "float64"),
    "sparse gradients": ("the device has no sparse tensors", NotImplementedError, "Sparse"),
}


@pytest.fixture(autouse=True)
def _working_device():
    assert DEVICE == NAME, "Set TEST_DEVICE=sim."
    machine.restart()


def assert_agrees(on_device, on_cpu, rel=1e-3):
    """Each value is compared to within `rel` of the largest on its curve."""
    assert on_device.trainer.strategy.root_device.type == NAME
    assert on_cpu.trainer.strategy.root_device.type == "cpu"
    ours, expected = on_device.ours(), on_cpu.ours()
    assert ours.keys() == expected.keys() != set()
    differing = {
        tag: (ours[tag], values)
        for tag, values in expected.items()
        if ours[tag] != pytest.approx(values, abs=rel * max(map(abs, values.values())) + 1e-6)
    }
    assert not differing, "\n".join(f"{tag}: {x} against {y}" for tag, (x, y) in sorted(differing.items()))


def on_both(fit, build, callbacks, **options):
    """Fit with what `callbacks` returns on the device and on the CPU, and compare. Return the device's result."""
    results = []
    for accelerator in ("auto", "cpu"):
        module, *loaders = build()
        results.append(fit(module, callbacks(), *loaders, accelerator=accelerator, **options))
    assert_agrees(*results)
    return results[0]


def drew_on_the_device(result):
    seed_all(0)
    return not torch.equal(result.streams[1][0], machine.stream.get_state())


@pytest.mark.parametrize("name", SETUPS)
def test_setup(fit, name):
    setup = SETUPS[name]

    def run(callbacks, **options):
        seed_all(1)
        module, others = setup.module(), setup.others()
        return fit(module, others + callbacks, setup.train(), setup.val(), max_epochs=2, **setup.options(), **options)

    def ours():
        period = plain.trainer.global_step // 2 + 1  # one measurement amid training, and the final one
        shared = {"every_n_steps": period, "heldout_samples": HELDOUT, **setup.shared}
        return [
            vp.PredictableCovariance({"s": vp.Isotropic(1e-2)}, **shared),
            vp.GradientProxies(draws=1, **shared),
            vp.OutputSensitivity(draws=1, curvature=True, **shared | {"every_n_steps": 100}),
            vp.BatchAbnormality(**shared),
            vp.GradientDecomposition(**shared | {"every_n_steps": 100}),
        ]

    if name in CANNOT_RUN:
        reason, error, text = CANNOT_RUN[name]
        with pytest.raises(error, match=text):
            run([])
        pytest.skip(f"A plain fit fails too: {reason}.")
    warnings.simplefilter("ignore" if setup.absent else "error", vp.DiagnosticWarning)
    warnings.simplefilter("error", vp.DiagnosticFailure)
    plain = run([])
    result = run(ours())
    assert_identical(plain.training_state(), result.training_state())
    assert result.tags >= {"vp_loss/gap", "vp_deviation/s", "vp_sharpness/s"}
    if not drew_on_the_device(plain):
        assert_agrees(result, run(ours(), accelerator="cpu"))


def test_every_family_and_a_resume(tmp_path):
    """`every_family` includes `watch` and `SkipSGD`, and one batch an epoch is bad."""

    def run(name, accelerator, **options):
        callbacks = every_family(6)
        result = replaying_fit(tmp_path / name, callbacks, accelerator=accelerator, max_epochs=2, **options)
        assert result.last("vp_skip/count") == result.last("vp_watch/count") == 2
        return result, [(x.step, x.samples[0].index) for x in callbacks[3].abnormal_batches]

    (whole, flagged), (on_cpu, expected) = run("whole", "auto"), run("cpu", "cpu")
    assert_agrees(whole, on_cpu)
    assert flagged == expected
    for accelerator, rel in (("auto", 1e-5), ("cpu", 1e-3)):
        resumed, _ = run(f"resumed on {accelerator}", accelerator, ckpt_path=tmp_path / "whole" / "epoch=0.ckpt")
        assert_continues(resumed, whole, rel)


def test_covariance_costs_of_a_hundred_thousand_parameters(fit):
    """A cost is a small difference between sums over all parameters, which float32 could lose."""

    def build():
        return Model(mlp(8192), optimizer=lambda m: torch.optim.SGD(m.parameters(), 1e-3)), *blob_loaders(64, 32)

    def schedules():
        return {
            "random": vp.Isotropic(jitter=1e-3),
            "scalar": vp.AdaptiveScalar(),
            "diagonal": vp.AdaptiveDiagonal(),
            "adam": vp.AdamLike(),
            "low_rank": vp.LowRank(2),
            "curvature": vp.CurvatureAware(every_n_steps=2),
        }

    def callbacks():
        references = {"adam": vp.Ghost(vp.AdamLike(), DataLoader(blobs(80, 3), 16))}
        return [
            vp.PredictableCovariance(schedules(), references=references, every_n_steps=2),
            vp.GradientProxies(every_n_steps=4, draws=1),
        ]

    result = on_both(fit, build, callbacks, max_steps=8)
    for name in schedules().keys() - {"random"}:
        assert result.last(f"vp_covariance_cost/{name}") > 0, name


def test_watch_leaves_training_with_dropout_alone(fit):
    def build():
        train = DataLoader(poisoned(blobs(128, 1, spread=0.5), 16, [6]), 16)
        return Model(mlp(dropout=0.1)), train, DataLoader(blobs(128, 2, spread=0.5), 64)

    callbacks = [vp.BatchAbnormality(every_n_steps=4, watch=True), vp.SkipSGD(heldout="val", tail="high", dry_run=True)]
    result = fit_with_and_without(fit, build, callbacks, max_epochs=3)[1]
    assert drew_on_the_device(result)
    assert {x.batch_index for x in callbacks[0].abnormal_batches} == {6}
    assert callbacks[1].skipped == 3


def test_a_monitored_tag(fit, tmp_path):
    savers = []

    def callbacks():
        savers.append(ModelCheckpoint(tmp_path / str(len(savers)), monitor="vp_loss/heldout"))
        return [savers[-1], *vp.diagnostics(every_n_steps=100)]

    on_both(fit, lambda: (Model(mlp()), *blob_loaders()), callbacks, max_epochs=2, enable_checkpointing=True)
    assert savers[0].best_model_score.item() == pytest.approx(savers[1].best_model_score.item(), rel=1e-5)


def test_diagnose(tmp_path):
    expected = vp.diagnose(Model(mlp(norm=True)), *blob_loaders())
    module = Model(mlp(norm=True)).to(NAME)
    torch.save(module.state_dict(), tmp_path / "weights.pt")
    stream = machine.stream.get_state()
    for path in (None, tmp_path / "weights.pt"):
        assert vp.diagnose(module, *blob_loaders(), ckpt_path=path) == pytest.approx(expected, rel=1e-3, abs=1e-6)
    assert module.device.type == NAME
    assert torch.equal(machine.stream.get_state(), stream)


def test_rate_function_and_loss_concentration():
    def figures(rate, device):
        x = torch.tensor([0.05, 0.2], device=device)
        values = rate.cumulant(x), rate.rate(x), rate.inverse(x), rate.abnormality(x), rate.p_value(x + 0.9, 16)
        return [value.tolist() for value in (*values, rate.mean, rate.sub_gaussian())]

    losses = torch.randn(200, generator=torch.Generator().manual_seed(0)).square()
    metric = vp.LossConcentration().to(NAME)
    for part in losses.to(NAME).split(64):
        metric.update(part)
    for rate in (vp.RateFunction(losses.to(NAME)), metric.compute()):
        assert figures(rate, NAME) == figures(vp.RateFunction(losses), "cpu")


SELF_INDEXING = {
    "a permutation": (test_devices.with_a_permutation, test_devices.mixed),
    "in-batch labels": (test_devices.with_positions, test_devices.in_batch_labels),
    "a merged graph": (test_devices.with_positions, test_devices.pooled),
}


@pytest.mark.parametrize("name", SELF_INDEXING)
def test_a_batch_that_holds_indices_into_itself(fit, name):
    collate, loss = SELF_INDEXING[name]

    def build():
        return Model(mlp(), loss), *(DataLoader(blobs(48, seed), 16, collate_fn=collate) for seed in (1, 2))

    warnings.simplefilter("ignore", vp.DiagnosticWarning)
    warnings.simplefilter("error", vp.DiagnosticFailure)
    result = fit_with_and_without(fit, build, vp.diagnostics(every_n_steps=4), max_epochs=2)[1]
    assert machine.fault is None
    assert result.tags >= FIGURES


class Offloaded(Model):
    """Its weights stay on the host, and visit the device for each step."""

    def to(self, *args, **kwargs):
        return self


def visiting_loss(module, batch):
    weights = {name: p.to("sim") for name, p in module.net.named_parameters()}
    logits = torch.func.functional_call(module.net, weights, batch[0].to("sim"))
    return nn.functional.cross_entropy(logits, batch[1].to("sim")).to(batch[0].device)


@pytest.mark.parametrize("accelerator", ["auto", "cpu"])
def test_weights_on_the_host_and_dropout_on_the_device(fit, accelerator):
    def build():
        return Offloaded(mlp(dropout=0.3), visiting_loss), *blob_loaders(48, 32)

    callbacks = vp.diagnostics(every_n_steps=4)
    result = fit_with_and_without(fit, build, callbacks, max_epochs=2, accelerator=accelerator)[1]
    assert drew_on_the_device(result)
    assert result.tags >= FIGURES


@pytest.mark.parametrize("width", ["8", "16"])
def test_a_measurement_makes_few_reads_whatever_the_depth(fit, width):
    """Batches have 16 rows, so at that width a layer's buffers look like one value for each sample."""

    def reads_of_one_period(blocks, callbacks):
        note, reads = spy()

        class Counts(L.Callback):
            def on_train_batch_start(self, *args):
                note(machine.reads)

        torch.manual_seed(0)
        sizes = itertools.pairwise([8, *[int(width)] * blocks])
        layers = [nn.Sequential(nn.Linear(a, b), nn.BatchNorm1d(b), nn.Tanh()) for a, b in sizes]
        module = Model(nn.Sequential(*layers, nn.Linear(int(width), 3)))
        result = fit(module, [Counts(), *callbacks], *blob_loaders(32, 32), max_steps=5)
        assert not callbacks or all(len(result[tag]) >= 2 for tag in FIGURES)
        return reads[4] - reads[2]

    shallow, deep = (
        reads_of_one_period(n, vp.diagnostics(every_n_steps=2)) - reads_of_one_period(n, []) for n in (2, 20)
    )
    assert 0 < shallow == deep <= 30


class Queues(Model):
    """Each operation of its backward pass takes the device a second."""

    def backward(self, *args, **kwargs):
        machine.delay = 1.0
        super().backward(*args, **kwargs)
        machine.delay = 0.0


@pytest.mark.parametrize("work", ["measurements", "watch", "an adaptive schedule"])
def test_the_overhead_is_not_charged_with_queued_work(fit, monkeypatch, work):
    """The clock moves only by a microsecond for each look at it, and while the host waits for the device."""
    arguments = {"watch": {"watch": True}, "an adaptive schedule": {"schedules": {"s": vp.AdaptiveScalar()}}}
    looks, before = itertools.count(), machine.waited
    monkeypatch.setattr(time, "perf_counter", lambda: machine.waited + 1e-6 * next(looks))
    callbacks = vp.diagnostics(every_n_steps=3, **arguments.get(work, {}))
    result = fit(Queues(mlp(), cross_entropy), callbacks, *blob_loaders(32), max_steps=6)
    assert machine.waited - before > 6
    assert 0 < max(result["vp_overhead/fraction"].values()) < 0.01


def test_the_first_snippet_of_the_readme(tmp_path, monkeypatch):
    snippet = re.search(r"```python\n(.*?)```", (Path(__file__).parents[2] / "README.md").read_text(), re.DOTALL)[1]
    names = dict(zip(("model", "train_loader", "val_loader"), (Model(mlp()), *blob_loaders()), strict=True))
    monkeypatch.chdir(tmp_path)
    exec(snippet, names)
    assert names["trainer"].strategy.root_device.type == NAME
    assert math.isfinite(vp.read_run(names["trainer"].log_dir).scalars["vp_loss/gap"].values[-1])
