"""The verdicts: on scenarios with a known truth, and their statistics against scipy."""

import math
import warnings
from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from scipy import stats
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

import lightning_vp as vp
from benchmarks.scenarios import SCENARIOS
from benchmarks.verdicts import outcome
from examples.common import Data
from lightning_vp.core import comparisons
from lightning_vp.core.learning_curve import LearningCurve, Look, digest
from lightning_vp.core.onset import OnsetDetector
from tests.harness import DEVICE, messages, spy
from tests.models import Model, blob_loaders, blobs, cross_entropy, least_squares, mlp, regression


@cache
def pictures(contrast):
    """Ten noisy patterns, in place of Fashion-MNIST."""
    generator = torch.Generator().manual_seed(0)
    labels, patterns = (
        torch.randint(10, (46_000,), generator=generator),
        torch.randn(10, 1, 14, 14, generator=generator),
    )
    pool = TensorDataset(contrast * patterns[labels] + torch.randn(len(labels), 1, 14, 14, generator=generator), labels)
    return Data(pool, pool)


@pytest.mark.parametrize("name", SCENARIOS)
def test_each_scenario_in_its_quick_form(name):
    result = outcome(pictures(0.25 if "a gap under" in name else 0.2), name, seed=0)  # else it learns too little
    assert (result.false_all_clear, result.false_alarm) == (False, False), result
    assert result.right or not result.plain, result
    assert [x.rank for x in result.findings.values()] == sorted(x.rank for x in result.findings.values())
    assert all(len(x.brief or x.text) <= 150 for x in result.findings.values())


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.integers(0, 10**6), st.integers(12, 200))
def test_differences_agree_with_scipy(seed, size):
    a, b = np.random.default_rng(seed).lognormal(size=(2, size))
    paired, unpaired = (f(torch.tensor(a), torch.tensor(b)) for f in (comparisons.paired, comparisons.unpaired))
    assert paired.upper == pytest.approx(stats.ttest_rel(a, b).confidence_interval().high, rel=1e-4, abs=1e-5)
    assert 2 * stats.norm.sf(abs(paired.rank_score)) == pytest.approx(stats.wilcoxon(a, b, method="approx").pvalue)
    expected = stats.mannwhitneyu(a, b, use_continuity=False, alternative="greater", method="asymptotic").pvalue
    assert stats.norm.sf(unpaired.rank_score) == pytest.approx(expected)


def test_looks_are_paired_as_far_as_their_samples_are_the_same():
    keys, base = torch.arange(200), 10 * torch.rand(200, dtype=torch.float64)

    def rise(later_keys):
        curve = LearningCurve()
        curve.add(Look(1, 0, base[:50], digest(keys[:50]), None), keys[:50])
        curve.add(Look(2, 0, base + 0.1, digest(later_keys), None), later_keys)
        return curve.rise

    assert rise(keys)[:2] == pytest.approx((0.1, 0))
    assert rise(keys + 1).error > 0.5


@pytest.mark.parametrize("period", [1, 5, 25, 200])
def test_the_onset_is_an_interval_that_denser_looks_do_not_lose(period):
    detector = OnsetDetector()
    for step in range(period, 1001, period):
        detector.look(step, math.log(0.5 if step < 574 else 4e-4 if step % 7 else 0.01), None)
    assert detector.before < 574 <= detector.onset(True, 0.0) <= 574 + period


def overfitting():
    module = Model(mlp(128, activation=nn.ReLU), optimizer=lambda module: torch.optim.Adam(module.parameters(), 0.003))
    return module, DataLoader(blobs(128, 1, spread=2.5), 16, shuffle=True), DataLoader(blobs(512, 2, spread=2.5), 64)


def test_harmful_names_the_lowest_step_and_the_summary_is_six_short_lines(fit, capsys):
    callbacks = vp.diagnostics(every_n_steps=20)
    result = fit(*overfitting()[:1], callbacks, *overfitting()[1:], max_steps=400, limit_val_batches=0)
    losses, finding = result["vp_loss/heldout"], callbacks[0].findings["memorisation"]
    best = min(losses, key=losses.get)
    assert (finding.verdict, next(iter(callbacks[0].findings))) == ("harmful", "memorisation")
    assert f"lowest at step {best} (epoch {best // 8})" in finding.text
    assert finding.values["rise"] == pytest.approx(losses[400] - losses[best], rel=1e-4)
    assert all(callback.findings == result.run.findings for callback in callbacks)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) <= 6
    assert lines[1].strip() == finding.brief
    assert not any(word in " ".join(lines[1:]) for word in ("bound", "harpness", "noise scale"))


def test_a_resumed_fit_remembers_the_lowest_step(fit, tmp_path):
    def run(**options):
        module, *loaders = overfitting()
        callbacks = [
            vp.BatchAbnormality(every_n_steps=20),
            ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=320),
        ]
        fit(module, callbacks, *loaders, max_steps=400, limit_val_batches=0, enable_checkpointing=True, **options)
        return callbacks[0].findings["memorisation"]

    whole, resumed = run(), run(ckpt_path=tmp_path / "step=320.ckpt")
    assert resumed.verdict == "harmful"
    assert resumed.values["best_step"] == whole.values["best_step"] < 320


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("poison", ["loss", "gradient"])
def test_diverged_names_the_first_bad_step_and_warns_before_the_fit_ends(fit, poison, accumulation):
    def loss(module, batch):
        zero = module.net[2].bias.sum() * 0
        bad = zero * torch.nan if poison == "loss" else zero.sqrt()
        return cross_entropy(module, batch) + (bad if module.global_step == 70 else 0)

    module, heard = Model(mlp(), loss), []
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_: heard.append((str(message), module.global_step))
        callbacks = vp.diagnostics(every_n_steps=50)
        result = fit(module, callbacks, *blob_loaders(), max_steps=120, accumulate_grad_batches=accumulation)
    ((message, step),) = (x for x in heard if "diverged" in x[0])
    assert "diverged at step 70" in message
    assert step <= 72
    verdicts = {topic: finding.verdict for topic, finding in result.run.findings.items()}
    assert verdicts == {
        "training": "diverged",
        "memorisation": "unclear",
        "batches": "unclear",
        "heldout": "absent",
        "samples": "unclear",
    }
    assert next(iter(verdicts)) == "training"
    assert "noise scale is" not in result.card


def test_a_loss_that_explodes_and_stays_finite(fit):
    module = least_squares(optimizer=lambda module: torch.optim.SGD(module.parameters(), 2.0))
    with pytest.warns(vp.DiagnosticWarning, match="diverged at step .*: its loss went from"):
        result = fit(module, [vp.PredictableCovariance()], DataLoader(regression(64, 1), 64), max_steps=30)
    assert module.net.weight.isfinite().all()
    assert result.run.findings["training"].verdict == "diverged"


@pytest.mark.parametrize(
    ("losses", "verdict", "step"),
    [
        ([1] * 30 + ([1000] * 14 + [1]) * 4, "diverged", 30),
        ([1] * 30 + [1000] * 15 + [1] * 45, "ok", None),
    ],
    ids=["easy batches after an explosion", "a spike that passes"],
)
def test_a_divergence_ends_only_when_most_batches_are_back(fit, losses, verdict, step):
    module = Model(nn.Linear(1, 1), lambda module, batch: batch[0].mean() + 0 * module.net.weight.sum())
    loader = DataLoader(TensorDataset(torch.tensor(losses).float().repeat_interleave(16)), 16)
    callback = vp.PredictableCovariance()
    with warnings.catch_warnings(action="ignore", category=vp.DiagnosticWarning):
        fit(module, [callback], loader, max_epochs=1)
    finding = callback.findings["training"]
    assert (finding.verdict, finding.values.get("step")) == (verdict, step)


def test_updates_that_a_scaler_skips_are_no_divergence(fit, recwarn):
    plugin = MixedPrecision("16-mixed", DEVICE, torch.amp.GradScaler(DEVICE, init_scale=2.0**40))
    result = fit(Model(mlp()), [vp.PredictableCovariance()], *blob_loaders(), max_steps=12, plugins=[plugin])
    assert plugin.scaler.get_scale() == 2.0**28
    assert (result.run.findings["training"].verdict, messages(recwarn)) == ("ok", [])


def test_mild_augmentation_gives_no_all_clear_and_its_remedy_works_at_the_first_try(fit):
    def jittered(samples):
        x, y = default_collate(samples)
        return x + 0.01 * torch.randn_like(x), y

    def finding(collate, **arguments):
        callback = vp.BatchAbnormality(every_n_steps=32, **arguments)
        loaders = DataLoader(blobs(2048, 1), 64, True, collate_fn=collate), DataLoader(blobs(2048, 2), 256)
        fit(Model(mlp()), [callback], *loaders, max_epochs=4, limit_val_batches=0)
        return callback.findings["memorisation"]

    assert finding(default_collate).verdict == "none"
    assert (hidden := finding(jittered)).verdict == "unclear"
    assert "`train_data=`" in hidden.brief
    assert finding(jittered, train_data=DataLoader(blobs(2048, 1), 64)).verdict == "none"


def test_mixup_in_the_step_gets_advice_that_is_not_taken_back(fit):
    def mixed(module, batch):
        x, y = batch
        logits = module.net(0.6 * x + 0.4 * x.roll(1, 0))
        return 0.6 * F.cross_entropy(logits, y) + 0.4 * F.cross_entropy(logits, y.roll(1, 0))

    def said(**arguments):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            callbacks = vp.diagnostics(every_n_steps=32, **arguments)
            loaders = DataLoader(blobs(2048, 1), 64, True), DataLoader(blobs(2048, 2), 256)
            fit(Model(mlp(), mixed), callbacks, *loaders, max_epochs=4, limit_val_batches=0)
        return messages(caught), callbacks[0].findings["memorisation"].verdict

    (advice,), _ = said()
    assert "loss_fn=" in advice
    later, verdict = said(
        loss_fn=lambda module, batch: F.cross_entropy(module.net(batch[0]), batch[1], reduction="none")
    )
    assert verdict == "none"
    assert not any("To get" in message for message in later)


def test_without_held_out_data_nothing_is_cleared(fit):
    with pytest.warns(vp.DiagnosticWarning, match="no held-out data"):
        found = fit(Model(mlp()), vp.diagnostics(), blob_loaders()[0], max_epochs=4).run.findings
    assert [found[topic].verdict for topic in ("heldout", "memorisation", "batches")] == [
        "absent",
        "unclear",
        "unclear",
    ]


@pytest.mark.parametrize("norm", [False, True])
def test_the_card_says_when_sharpness_follows_the_weights_scale(fit, norm):
    card = fit(Model(mlp(norm=norm)), vp.diagnostics(every_n_steps=2), *blob_loaders(), max_steps=4).card
    assert "Sharpness (isotropic) is" in card
    assert ("follows the weights' scale" in card) == norm


def verdicts(result):
    return {topic: finding.verdict for topic, finding in result.run.findings.items()}


@pytest.mark.parametrize("offset", [0.0, -20.0])
def test_a_run_that_learns_and_then_collapses(fit, offset):
    module = Model(mlp(), lambda module, batch: cross_entropy(module, batch) + offset)

    def wreck(batch, index):
        if module.global_step == 100:
            module.net[2].weight.data.zero_()
            module.trainer.optimizers[0].param_groups[0]["lr"] = 0.0

    module.on_train_batch_start = wreck
    loaders = DataLoader(blobs(2048, 1, spread=0.5), 64, True), DataLoader(blobs(1024, 2, spread=0.5), 256)
    with pytest.warns(vp.DiagnosticWarning, match="diverged at step 100: its loss fell to"):
        result = fit(module, [vp.BatchAbnormality(every_n_steps=30)], *loaders, max_steps=150, limit_val_batches=0)
    assert (verdicts(result)["training"], verdicts(result)["memorisation"]) == ("diverged", "unclear")


def test_a_gap_that_opened_before_the_first_measurement_is_not_called_harmless(fit, tmp_path):
    module, *loaders = overfitting()
    fit(module, [], *loaders, max_steps=800, limit_val_batches=0).trainer.save_checkpoint(tmp_path / "late.ckpt")
    callback = vp.BatchAbnormality(every_n_steps=8)
    fit(overfitting()[0], [callback], *loaders, max_steps=832, ckpt_path=tmp_path / "late.ckpt", limit_val_batches=0)
    assert callback.findings["memorisation"].verdict == "unclear"
    assert "opened before step 807" in callback.findings["memorisation"].brief


def test_a_rare_class_does_not_stand_out_as_a_whole(fit):
    def data(seed):
        x = torch.randn(1000, 8, generator=torch.Generator().manual_seed(seed))
        return TensorDataset(x, (torch.arange(1000) % 50 == 0).long())

    callback = vp.BatchAbnormality()
    fit(Model(mlp()), [callback], DataLoader(data(1), 50, True), DataLoader(data(2), 250), max_epochs=10)
    assert {index % 50 for index in callback.samples["index"][:20]} == {0}
    assert set(callback.samples["verdict"]) == {"neither"}


def test_a_data_set_of_numbers_that_reshuffles_itself_gets_no_table(fit):
    data, module, callback = regression(64, 1), least_squares(), vp.BatchAbnormality()

    def reshuffle():
        order = torch.randperm(64)
        for tensor in data.tensors:
            tensor.copy_(tensor[order])

    module.on_train_epoch_end = reshuffle
    result = fit(module, [callback], DataLoader(data, 16), DataLoader(regression(64, 2), 16), max_epochs=3)
    assert callback.samples == {}
    assert "does not stand for the same sample" in result.card


def test_batches_that_a_sampler_groups_by_difficulty_are_no_alarm(fit):
    data = blobs(2048, 1, spread=1.5)
    hard = (data.tensors[0] - blobs(2048, 1, spread=0.0).tensors[0]).norm(dim=1).argsort()
    groups = [*hard[:1984][torch.randperm(1984)].view(-1, 64).tolist(), hard[1984:].tolist()]
    data.tensors[1][hard[1984:]] = (data.tensors[1][hard[1984:]] + 1) % 3
    loaders = DataLoader(data, batch_sampler=groups), DataLoader(blobs(2048, 2, spread=1.5), 256)
    finding = fit(Model(mlp()), [vp.BatchAbnormality(watch=True)], *loaders, max_epochs=3).run.findings["batches"]
    assert (finding.verdict, "your sampler may group" in finding.text) == ("unclear", True)


def test_augmentation_is_not_blamed_for_a_gap_that_opened_before_the_first_measurement():
    finding = outcome(pictures(0.2), "Images: a gap under augmentation", seed=0).findings["memorisation"]
    assert (finding.verdict, "the first measured" in finding.brief) == ("unclear", True)


def test_a_lowest_loss_between_two_measurements_is_not_called_harmless():
    result = outcome(pictures(0.25), "Images: overfitted", seed=0)
    assert result.rise > 0.1
    assert result.said in ("harmful", "unclear")


def test_a_loss_that_has_tripled_is_not_called_stable(fit):
    module = Model(mlp(), lambda module, batch: 0 * cross_entropy(module, batch) + 1 + min(module.global_step, 20) / 10)
    result = fit(module, vp.diagnostics(every_n_steps=50), *blob_loaders(), max_steps=50)
    assert verdicts(result)["training"] == "unclear"
    assert "from 1 to 3" in result.run.findings["training"].text


@pytest.mark.parametrize(("factor", "verdict"), [(1, "harmless"), (3, "unclear")])
def test_a_small_sample_that_missed_a_rise_gives_no_all_clear(fit, factor, verdict):
    (note, seen), values = spy(), 1 + torch.rand(2048, generator=torch.Generator().manual_seed(0))

    def loss_fn(module, batch):
        index, held = batch[0][:, 0].long().cpu(), batch[1].cpu().bool()
        note(index[held].tolist())
        losses = values[index] * torch.where(held, 1 + 1 / (1 + module.global_step / 50), 2 - module.global_step / 500)
        return losses.to(module.device) + 0 * module.net(batch[0])[:, 0]

    def raise_the_unseen(*_):
        values[sorted(set(range(2048)).difference(*seen))] *= factor

    def loader(held, count):
        inputs = torch.arange(count)[:, None] + torch.rand(count, 8) / 2
        return DataLoader(TensorDataset(inputs, torch.full((count,), held)), 2, shuffle=not held)

    module = Model(mlp(), lambda module, batch: loss_fn(module, batch).mean())
    callbacks = [vp.BatchAbnormality(loss_fn=loss_fn), LambdaCallback(on_train_end=raise_the_unseen)]
    run = fit(module, callbacks, loader(0, 64), loader(1, 2048), max_steps=900, limit_val_batches=0).run
    finding = run.findings["memorisation"]
    assert (finding.verdict, "Hold out more" in finding.text) == (verdict, False), finding.text
