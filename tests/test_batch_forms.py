"""Batches of unusual form, and steps that take only some batches."""

import dataclasses
import types
from collections import namedtuple
from collections.abc import MutableMapping

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

import lightning_vp as vp
from tests.harness import fit_with_and_without, messages, spy
from tests.models import Model, Stream, blob_loaders, blobs, cross_entropy, mlp
from tests.setups import Encoder, keyword_loss, padded, per_sample, sentences

ALL = {"vp_loss/gap", "vp_sharpness/isotropic", "vp_deviation/isotropic", "vp_fluctuation/isotropic"}


def loaders(collate, train=96, val=64, size=16, **options):
    return [DataLoader(blobs(n, seed), size, collate_fn=collate, **options) for seed, n in ((1, train), (2, val))]


@dataclasses.dataclass(slots=True)
class Slots:
    x: torch.Tensor
    y: torch.Tensor


class Plain:
    def __init__(self, x, y):
        self.x, self.y, self.kind, self.itself = x, y, Slots, self


class Movable:
    def to(self, *args, **kwargs):
        return self


class Wrapped(Movable, MutableMapping):
    def __init__(self, x, y):
        self.store = {"x": x, "y": y}

    x, y = property(lambda self: self["x"]), property(lambda self: self["y"])

    def __getitem__(self, key):
        return self.store[key]

    def __setitem__(self, key, value):
        self.store[key] = value

    def __delitem__(self, key):
        del self.store[key]

    def __iter__(self):
        return iter(self.store)

    def __len__(self):
        return len(self.store)


class Attributes(Movable, dict):
    def __init__(self, x=None, y=None):
        super().__init__(x=x, y=y)
        self.__dict__ = self


RECORDS = [Slots, Plain, Wrapped, Attributes, namedtuple("Pair", "x y"), lambda x, y: types.SimpleNamespace(x=x, y=y)]


@pytest.mark.parametrize("record", RECORDS, ids=lambda record: record.__name__)
def test_a_record_that_the_step_scales_in_place(fit, recwarn, record):
    def build():
        module = Model(
            mlp(),
            lambda module, batch: cross_entropy(module, (batch.x.mul_(2).to(module.device), batch.y.to(module.device))),
        )
        return module, *loaders(lambda samples: record(*default_collate(samples)))

    _, result = fit_with_and_without(fit, build, vp.diagnostics(every_n_steps=2), max_epochs=1, limit_val_batches=0)
    x, y = blobs(64, 2).tensors
    assert result.last("vp_loss/heldout") == pytest.approx(
        cross_entropy(result.module.cpu(), (2 * x, y)).item(), rel=1e-5
    )
    assert result.tags >= ALL
    assert not messages(recwarn)


def test_a_batch_that_cannot_be_copied_reaches_the_step_once(fit):
    def loss(module, batch):
        note(None)
        return cross_entropy(module, [x.to(module.device) for x in batch["parts"]])

    def build():
        return Model(mlp(), loss), *loaders(lambda samples: {"parts": (x for x in default_collate(samples))})

    note, calls = spy()
    with pytest.warns(vp.DiagnosticFailure, match="holds a generator, which cannot be copied"):
        fit_with_and_without(fit, build, vp.diagnostics(), max_epochs=1)
    assert len(calls) == 2 * 6


def test_tuples_of_lists(fit, recwarn):
    def collate(samples):
        return [x[: 4 + y] for x, y in samples], [{"label": y} for _, y in samples]

    def loss(module, batch):
        inputs = torch.stack([F.pad(x, (0, 8 - len(x))) for x in batch[0]])
        return cross_entropy(module, (inputs, torch.stack([target["label"] for target in batch[1]])))

    result = fit(Model(mlp(), loss), vp.diagnostics(), *loaders(collate), max_epochs=1)
    assert result.last("vp_loss/heldout") == pytest.approx(
        loss(result.module.cpu(), collate(list(blobs(64, 2)))).item()
    )
    assert result.tags >= ALL
    assert not messages(recwarn)


@pytest.mark.parametrize("supplied", [False, True])
def test_several_rows_an_item(fit, recwarn, supplied):
    def crops(samples):
        x, y = default_collate(samples)
        return torch.cat([x + shift for shift in (0, 0.1, 0.2, 0.3)]), y.repeat(4)

    callbacks = vp.diagnostics(loss_fn=per_sample if supplied else None)
    result = fit(Model(mlp()), callbacks, *loaders(crops, 22, 18, size=4), max_epochs=1)
    expected = per_sample(result.module.cpu(), crops(list(blobs(18, 2))))
    assert result.last("vp_loss/heldout") == pytest.approx(expected.mean().item(), rel=1e-5)
    assert result.last("vp_loss/heldout_variance") == pytest.approx(expected.var(correction=0).item(), rel=1e-4)
    assert not messages(recwarn)


@dataclasses.dataclass(slots=True)
class Merged:
    nodes: torch.Tensor
    graph: torch.Tensor
    y: torch.Tensor


def merged(samples):
    """Each sample is a graph of a few equal nodes."""
    x, y = default_collate(samples)
    graph = torch.arange(len(y)).repeat_interleave(y + 2)
    return Merged(x[graph], graph, y)


def graph_losses(module, batch):
    pooled = batch.nodes.new_zeros(len(batch.y), 3).index_add(0, batch.graph, module.net(batch.nodes))
    return F.cross_entropy(pooled, batch.y, reduction="none")


def test_merged_graphs_and_both_remedies(fit):
    def run(callbacks, **options):
        module = Model(mlp(), lambda module, batch: graph_losses(module, batch).mean())
        result = fit(module, callbacks, *loaders(merged, 100, 70), max_epochs=2, **options)
        for role, data in (("train", blobs(100, 1)), ("heldout", blobs(70, 2))):
            losses = graph_losses(module.cpu(), merged(list(data)))
            assert result.last(f"vp_loss/{role}") == pytest.approx(losses.mean().item(), rel=1e-5)
        return result, losses

    with pytest.warns(vp.DiagnosticWarning, match="accumulate_grad_batches=2|loss_fn=") as caught:
        result, _ = run(vp.diagnostics())
    assert len(messages(caught)) == 2
    assert ALL - result.tags == {"vp_fluctuation/isotropic"}
    result, losses = run(vp.diagnostics(loss_fn=graph_losses), accumulate_grad_batches=2)
    assert result.last("vp_loss/heldout_variance") == pytest.approx(losses.var(correction=0).item(), rel=1e-4)
    assert result.tags >= ALL
    assert result.card.endswith("Nothing.\n")


def only_full(module, batch):
    assert len(batch[1]) == 18
    return cross_entropy(module, batch)


def only_even(module, batch):
    assert len(batch[1]) % 2 == 0
    return cross_entropy(module, batch)


def with_a_queue(module, batch):
    """Its keys go into a ring of negatives, whose length is a multiple of the batch's."""
    assert len(module.ring) % len(batch[1]) == 0
    keys = F.normalize(module.net(batch[0]))
    negatives = (keys @ module.ring.clone().T).logsumexp(1).mean()
    module.ring.copy_(torch.cat([module.ring[len(keys) :], keys.detach()]))
    return cross_entropy(module, batch) + negatives


@pytest.mark.parametrize("loss", [only_full, only_even, with_a_queue])
@pytest.mark.parametrize("val_drops", [False, True])
def test_steps_that_need_full_or_even_batches(fit, recwarn, loss, val_drops):
    def run(loss):
        module = Model(mlp(), loss)
        module.register_buffer("ring", torch.zeros(18 * 8, 3))
        data = DataLoader(blobs(101, 1), 18, drop_last=True), DataLoader(blobs(77, 2), 18, drop_last=val_drops)
        return fit(module, vp.diagnostics(every_n_steps=2), *data, max_epochs=2)

    result = run(loss)
    assert result.tags >= ALL | {"vp_abnormality/batch"}
    assert "72 random samples of 77" in result.card
    assert not messages(recwarn)
    if loss is not with_a_queue:
        assert result["vp_fluctuation/isotropic"] == pytest.approx(
            run(cross_entropy)["vp_fluctuation/isotropic"], rel=1e-4
        )


@pytest.mark.parametrize("loss", [cross_entropy, only_full])
def test_held_out_data_of_one_full_batch(fit, loss):
    data = (DataLoader(blobs(count, count), 18, drop_last=True) for count in (54, 20))
    tags = fit(Model(mlp(), loss), vp.diagnostics(), *data, max_epochs=1).tags
    assert "vp_deviation/isotropic" in tags
    assert ("vp_deviation/isotropic/debiased" in tags) == (loss is cross_entropy)


@pytest.mark.parametrize("rule", ["by content", "by index"])
def test_a_step_that_sometimes_returns_none(fit, recwarn, rule):
    class Skips(Model):
        def training_step(self, batch, batch_idx):
            skipped = batch[0][:, 0].isnan().any() if rule == "by content" else batch_idx % 3 == 2
            return None if skipped else cross_entropy(self, batch)

    train, val = blobs(96, 1), TensorDataset(*(x.expand(320, *x.shape[1:]).clone() for x in blobs(1, 2).tensors))
    if rule == "by content":
        train.tensors[0][[40, 90], 0] = val.tensors[0][::30, 0] = torch.nan
    result = fit(
        Skips(mlp()), vp.diagnostics(every_n_steps=1), DataLoader(train, 16), DataLoader(val, 16), max_epochs=2
    )
    trained = train[[*range(32), *range(48, 80)]]
    for role, data in (("train", trained), ("heldout", val[1:2])):
        assert result[f"vp_loss/{role}"][12] == pytest.approx(cross_entropy(result.module.cpu(), data).item(), rel=1e-5)
    assert len(result["vp_loss/heldout"]) == 13
    assert len(result["vp_deviation/isotropic"]) == 8
    assert 12 in result["vp_sharpness/isotropic"]
    assert not messages(recwarn)


def test_an_empty_training_batch(fit):
    def collate(samples):
        return default_collate(samples) if samples else (torch.zeros(0, 8), torch.zeros(0, dtype=torch.long))

    def build():
        groups = [[], range(5), [], range(5, 20), range(20, 29), []]
        module = Model(mlp(), lambda module, batch: per_sample(module, batch).sum() / 10)
        return module, DataLoader(blobs(29, 1), batch_sampler=groups, collate_fn=collate), blob_loaders()[1]

    _, result = fit_with_and_without(fit, build, vp.diagnostics(every_n_steps=1), max_epochs=2)
    assert 12 in result["vp_loss/gap"]


def test_larger_validation_samples_keep_their_own_batch_size(fit):
    def loss(module, batch):
        note(batch[0].shape[:2])
        return cross_entropy(module, (batch[0].mean(1), batch[1]))

    def images(count, seed, pixels):
        x, y = blobs(count, seed).tensors
        return TensorDataset(x[:, None].expand(-1, pixels, -1), y)

    note, shapes = spy()
    fit(
        Model(mlp(), loss),
        vp.diagnostics(),
        DataLoader(images(64, 1, 3), 16),
        DataLoader(images(20, 2, 50), 1),
        max_steps=2,
    )
    assert {rows for rows, pixels in shapes if pixels == 50} == {1}


def test_a_validation_stream_is_read_by_the_trainer_alone(fit):
    class Counted(Stream):
        def __iter__(self):
            return (note(None) or sample for sample in self.data)

    note, loaded = spy()
    val = DataLoader(Counted(blobs(10_000, 2)), 32)
    options = {"max_epochs": 2, "limit_val_batches": 2, "num_sanity_val_steps": 0}
    fit(Model(mlp()), [], blob_loaders()[0], val, **options)
    plain = len(loaded)
    result = fit(Model(mlp()), vp.diagnostics(), blob_loaders()[0], val, **options)
    assert len(loaded) == 2 * plain
    assert result.last("vp_loss/heldout") == pytest.approx(
        cross_entropy(result.module.cpu(), val.dataset.data[:64]).item()
    )


def test_a_ghost_with_attention_has_its_curvature(fit):
    def loader(seed):
        return DataLoader(sentences(16, seed), 8, collate_fn=padded)

    schedule = vp.CurvatureAware(every_n_steps=1)
    covariance = vp.PredictableCovariance({"s": schedule}, references={"s": vp.Ghost(schedule, loader(3))})
    module = Model(Encoder(), keyword_loss)
    assert isinstance(module.net.body.layers[0].self_attn, nn.MultiheadAttention)
    assert fit(module, [covariance], loader(1), max_steps=3).last("vp_covariance_cost/s") > 0
