"""P-values inside real fits, the onset of memorisation, the pipeline check and the watch."""

import math
import re

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset, default_collate

import lightning_vp as vp
from lightning_vp.callbacks import watch
from lightning_vp.core.onset import OnsetDetector
from tests.models import Model, blobs, mixup, mlp, poisoned


def heldout(count=1024, seed=1000, **options):
    return DataLoader(blobs(count, seed, **options), 256)


def test_p_values_are_calibrated_in_first_epochs_with_dropout_and_batchnorm(fit):
    low = high = total = 0
    for seed in range(8):
        train = DataLoader(blobs(64 * 50, seed, spread=2.0), 64)
        callback = vp.BatchAbnormality(every_n_steps=1, train_samples=2, heldout=heldout(512, 1000 + seed, spread=2.0))
        result = fit(Model(mlp(norm=True, dropout=0.3, seed=seed)), [callback], train, max_epochs=1)
        rare = [result["vp_abnormality/batch"][t] for t, p in result["vp_abnormality/log10_p"].items() if p < -1]
        low, high = low + sum(alpha > 0 for alpha in rare), high + sum(alpha < 0 for alpha in rare)
        total += len(result["vp_abnormality/log10_p"])
    assert total == 400
    assert 0.05 < low / total < 0.2
    assert 0.05 < high / total < 0.2


def test_the_batch_is_scored_with_the_buffers_from_before_its_own_forward_pass(fit):
    train, module = blobs(32, 1), Model(mlp(norm=True))
    expected = nn.functional.cross_entropy(mlp(norm=True).eval()(train.tensors[0]), train.tensors[1]).item()
    result = fit(module, [vp.BatchAbnormality(every_n_steps=1)], DataLoader(train, 32), heldout(), max_steps=1)
    assert result["vp_loss/batch"][0] == pytest.approx(expected, rel=1e-6)


def test_repeated_looks_keep_false_onsets_under_five_percent():
    rng, false = np.random.default_rng(0), 0
    for _ in range(400):
        detector, score, found = OnsetDetector(), rng.normal(), False
        for step in range(200):
            score = 0.9 * score + math.sqrt(1 - 0.81) * rng.normal()
            detector.look(step, math.log(math.erfc(score / math.sqrt(2)) / 2), None)
            found |= detector.onset(True, 0.0) is not None
        false += found
    assert 0 < false <= 20


@pytest.mark.parametrize("seed", range(3))
def test_the_onset_is_found_on_a_small_set_and_not_in_its_first_epoch(fit, seed):
    module = Model(mlp(128, activation=nn.ReLU), optimizer=lambda module: torch.optim.Adam(module.parameters(), 0.02))
    callback, train = vp.BatchAbnormality(every_n_steps=8), DataLoader(blobs(128, seed, spread=3.0), 16, shuffle=True)
    result = fit(module, [callback], train, heldout(256, spread=3.0), max_epochs=20, limit_val_batches=0)
    assert 8 <= callback.onset == result.last("vp_abnormality/onset") < 160
    assert re.search(rf"first showed between steps \d+ and {callback.onset}\.", result.card)


class Fresh(IterableDataset):
    """New samples in every epoch."""

    def __init__(self, seed):
        self.seed = seed

    def __iter__(self):
        self.seed += 10_000
        return iter(blobs(128, self.seed, spread=3.0))


@pytest.mark.parametrize("seed", range(3))
def test_no_onset_with_data_that_never_repeats(fit, seed):
    module = Model(mlp(128, activation=nn.ReLU), optimizer=lambda module: torch.optim.Adam(module.parameters(), 0.02))
    callback = vp.BatchAbnormality(every_n_steps=8)
    result = fit(
        module, [callback], DataLoader(Fresh(seed), 16), heldout(256, spread=3.0), max_epochs=20, limit_val_batches=0
    )
    assert "vp_abnormality/dataset" in result.tags
    assert "vp_abnormality/onset" not in result.tags


def augmented(samples):
    x, y = default_collate(samples)
    return x + 1.5 * torch.randn_like(x), y


PIPELINES = {
    "mixup": lambda: DataLoader(blobs(64 * 40, 1), 64, collate_fn=mixup),
    "augmentation": lambda: DataLoader(blobs(64 * 40, 1), 64, collate_fn=augmented),
    "easier data": lambda: DataLoader(blobs(64 * 40, 1, spread=0.3), 64),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_differing_pipelines_withhold_p_values_and_the_onset(fit, name):
    callback = vp.BatchAbnormality(every_n_steps=10, watch=True)
    with pytest.warns(vp.DiagnosticWarning, match="pipelines differ"):
        result = fit(Model(mlp()), [callback], PIPELINES[name](), heldout(), max_epochs=2)
    assert "vp_abnormality/batch" in result.tags
    assert not [tag for tag in result.tags if tag.startswith("vp_abnormality") and ("log10" in tag or "onset" in tag)]
    assert not callback.abnormal_batches
    assert (callback.findings["heldout"].verdict, callback.findings["memorisation"].verdict) == ("differs", "unclear")
    assert ("`heldout=` a random" if name == "easier data" else "`train_data=`") in callback.findings["heldout"].text


def test_augmentation_is_found_after_a_first_epoch_too_short_to_show_it(fit):
    train = DataLoader(blobs(512, 1), 256, collate_fn=augmented)
    with pytest.warns(vp.DiagnosticWarning, match="pipelines differ"):
        result = fit(
            Model(mlp()), [vp.BatchAbnormality(every_n_steps=40)], train, heldout(), max_steps=80, limit_val_batches=0
        )
    assert "vp_abnormality/log10_p" not in result.tags


def test_matching_data_brings_the_p_values_back(fit):
    callback = vp.BatchAbnormality(train_data=DataLoader(blobs(64 * 40, 1), 64))
    result = fit(Model(mlp()), [callback], PIPELINES["mixup"](), heldout(), max_epochs=1)
    assert "batches' p-values are withheld" in result.card
    assert "vp_abnormality/dataset/log10_p" in result.tags
    assert "vp_abnormality/log10_p" not in result.tags
    callback = vp.BatchAbnormality(heldout=DataLoader(blobs(1024, 2), 64, collate_fn=mixup))
    assert "vp_abnormality/log10_p" in fit(Model(mlp()), [callback], PIPELINES["mixup"](), max_epochs=1).tags


@pytest.mark.parametrize("accumulate", [1, 2])
def test_watch_records_poisoned_batches_and_they_are_not_taken_for_another_pipeline(fit, accumulate):
    train, callback = poisoned(blobs(64 * 100, 1, spread=0.6), 64, (50, 90), count=8), vp.BatchAbnormality(watch=True)
    options = {"max_epochs": 1, "accumulate_grad_batches": accumulate}
    result = fit(
        Model(mlp(norm=True, dropout=0.1)), [callback], DataLoader(train, 64), heldout(2048, spread=0.6), **options
    )
    assert "pipelines differ" not in result.card
    assert [(r.step, r.epoch, r.batch_index) for r in callback.abnormal_batches] == [
        (b // accumulate, 0, b) for b in (50, 90)
    ]
    for record in callback.abnormal_batches:
        assert record.p_value < 1e-3
        assert (
            len({s.index for s in record.samples} & set(range(64 * record.batch_index, 64 * record.batch_index + 8)))
            >= 7
        )
        assert result["vp_watch/log10_p"][record.step] == pytest.approx(record.log10_p)
        assert str(record.samples[0].index) in result.run.texts["vp_watch"]
    assert result.last("vp_watch/count") == 2


@pytest.mark.parametrize("loader", ["shuffled", "workers", "subset sampler"])
def test_watch_names_samples_by_data_set_index_where_the_loader_allows(fit, loader):
    train, callback = blobs(16 * 40, 1), vp.BatchAbnormality(watch=True)
    train.tensors[0][123] = math.nan
    options = {
        "shuffled": {"shuffle": True},
        "workers": {"shuffle": True, "num_workers": 1, "persistent_workers": True},
        "subset sampler": {"sampler": SubsetRandomSampler(range(640))},
    }[loader]
    module = Model(mlp(), optimizer=lambda module: torch.optim.SGD(module.parameters(), lr=0.0))
    module.configure_gradient_clipping = lambda optimizer, *args, **kwargs: optimizer.zero_grad()
    fit(module, [callback], DataLoader(train, 16, **options), heldout(), max_epochs=3)
    worst = [(r.epoch, r.samples[0].index) for r in callback.abnormal_batches if math.isnan(r.loss)]
    assert worst == [(epoch, None if loader == "subset sampler" else 123) for epoch in range(3)]


def test_the_record_keeps_the_worst_within_its_limit(fit, monkeypatch):
    monkeypatch.setattr(watch, "MAX_RECORDS", 2)
    train, callback = blobs(64 * 100, 1, spread=0.6), vp.BatchAbnormality(watch=True)
    for batch, count in ((50, 30), (65, 10), (80, 20)):
        poisoned(train, 64, [batch], count)
    result = fit(Model(mlp()), [callback], DataLoader(train, 64), heldout(2048, spread=0.6), max_epochs=1)
    assert [record.step for record in callback.abnormal_batches] == [50, 80]
    assert result.last("vp_watch/count") == 3


def test_an_infinite_alpha_is_left_out_and_counted(fit):
    train = blobs(64, 1)
    train = TensorDataset(train.tensors[0] * torch.tensor([1.0] * 32 + [1e4] * 32)[:, None], train.tensors[1])
    module = Model(mlp(activation=nn.ReLU), optimizer=lambda module: torch.optim.SGD(module.parameters(), lr=0.0))
    result = fit(
        module,
        [vp.BatchAbnormality(every_n_steps=1, train_data=heldout(seed=3))],
        DataLoader(train, 32),
        heldout(),
        max_epochs=1,
    )
    assert list(result["vp_loss/batch"]) == [0, 1]
    assert list(result["vp_abnormality/batch"]) == [0]
    assert result["vp_abnormality/out_of_range"] == {0: 0, 1: 1, 2: 1}
