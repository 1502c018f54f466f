"""Training is bit-identical with and without the callbacks, whatever state the module keeps."""

import collections
import dataclasses
import itertools
import random

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

import lightning_vp as vp
from tests.harness import assert_identical, fit_with_and_without, spy
from tests.models import Model, blob_loaders, blobs, cross_entropy, mlp

CORE_TAGS = {"vp_deviation/isotropic", "vp_sharpness/isotropic", "vp_abnormality/batch", "vp_penalty/isotropic"}


def everything():
    return [
        vp.PredictableCovariance({"isotropic": vp.Isotropic(), "adam": vp.AdamLike()}, every_n_steps=3),
        vp.GradientProxies(every_n_steps=3, by_layer=True),
        vp.OutputSensitivity(every_n_steps=3, curvature=True, draws=1),
        vp.BatchAbnormality(every_n_steps=3, watch=True),
        vp.GradientDecomposition(every_n_steps=3),
    ]


class Meter:
    def __init__(self):
        self.total, self.history = 0.0, []


@dataclasses.dataclass(slots=True)
class Slotted:
    calls: int = 0


class Stateful(L.LightningModule):
    """Its step changes every kind of state, and each of them feeds back into the loss."""

    def __init__(self):
        super().__init__()
        self.net = mlp(norm=True, dropout=0.3)
        self.accuracy = torchmetrics.classification.MulticlassAccuracy(3)
        self.auroc = torchmetrics.classification.MulticlassAUROC(3)
        self.register_buffer("average", torch.zeros(8))
        self.teacher = nn.Parameter(torch.zeros(3), requires_grad=False)
        self.counter, self.outputs, self.recent = 0, [], collections.deque(maxlen=3)
        self.by_class, self.array, self.tensor = collections.defaultdict(list), np.zeros(3), torch.zeros(())
        self.meter, self.slotted, self.ticks = Meter(), Slotted(), itertools.count()
        self.generators = torch.Generator().manual_seed(5), np.random.default_rng(5), random.Random(5)

    def training_step(self, batch):
        x, y = batch
        self.counter += 1
        self.slotted.calls += 1
        self.tensor += 1
        self.array[0] += 1
        self.average.data.mul_(0.9).add_(x.mean(0), alpha=0.1)
        self.teacher.data = 0.9 * self.teacher.data + 0.1 * self.net[-1].bias.data
        shift = torch.rand((), generator=self.generators[0]).item() + self.generators[1].random()
        shift += self.generators[2].random() + np.random.rand() + random.random() + next(self.ticks) % 2
        x += 0.01 * (shift + self.counter % 3)
        logits = self.net(x) + self.teacher
        loss = F.cross_entropy(logits, y)
        self.outputs.append(loss.detach())
        self.recent.append(self.counter)
        self.by_class[int(y[0])].append(self.counter)
        self.meter.total += loss.item()
        self.meter.history.append(self.counter)
        self.accuracy(logits, y)
        self.auroc.update(logits.detach(), y)
        self.log_dict({"loss": loss, "accuracy": self.accuracy}, on_step=True, on_epoch=True)
        self.logger.experiment.add_scalar("direct", self.counter, self.counter)
        return {"loss": loss}

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", cross_entropy(self, batch) + np.random.rand())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.net.parameters(), lr=0.01)

    def extras(self):
        generators = self.generators[0].get_state(), self.generators[1].random(), self.generators[2].random()
        containers = self.outputs, list(self.recent), dict(self.by_class), vars(self.meter), self.auroc.preds
        return [self.counter, self.slotted.calls, self.tensor, self.array, next(self.ticks), generators, containers]


@pytest.mark.parametrize(
    "options",
    [{}, {"precision": "bf16-mixed", "accumulate_grad_batches": 2, "gradient_clip_val": 0.5}],
    ids=["plain", "bf16, accumulation and clipping"],
)
def test_a_stateful_module(fit, options):
    plain, probed = fit_with_and_without(
        fit, lambda: (Stateful(), *blob_loaders(shuffle=True)), everything(), max_epochs=2, **options
    )
    assert_identical(plain.module.extras(), probed.module.extras())
    assert vars(plain.module).keys() == vars(probed.module).keys()
    assert probed.tags >= CORE_TAGS


def test_weights_that_a_forward_pass_changes(fit):
    def build():
        net = nn.Sequential(nn.Embedding(40, 8, max_norm=1.0), nn.utils.spectral_norm(nn.Linear(8, 3)))
        train, val = ([(i, i % 3) for i in words] for words in (range(20), range(20, 40)))
        return Model(net), DataLoader(train, 4), DataLoader(val, 4)

    _, probed = fit_with_and_without(fit, build, vp.diagnostics(every_n_steps=2), max_epochs=1)
    assert probed.tags >= CORE_TAGS
    assert probed.module.net[0].weight[20:].norm(dim=1).min() > 1  # held-out rows were never renormalised


def test_tensor_hooks_do_not_fire_in_probes(fit):
    note, calls = spy()

    def build():
        module = Model(mlp())
        module.net[0].weight.register_hook(lambda gradient: note("hook"))
        module.net[0].bias.register_post_accumulate_grad_hook(lambda p: note("accumulated"))
        return module, *blob_loaders()

    fit_with_and_without(fit, build, everything(), max_steps=6)
    assert collections.Counter(calls) == {"hook": 12, "accumulated": 12}


def test_an_overridden_train_method_is_never_called_and_frozen_modes_stay(fit):
    class Merging(nn.Linear):
        def train(self, mode=True):
            note(mode)
            return super().train(mode)

    def build():
        net = nn.Sequential(Merging(8, 8), nn.BatchNorm1d(8).eval(), mlp(norm=True))
        return Model(net), *blob_loaders()

    note, switches = spy()
    _, probed = fit_with_and_without(fit, build, everything(), max_steps=3, limit_val_batches=0)
    assert not switches
    assert probed.tags >= CORE_TAGS
    assert not probed.module.net[1].training


class Noisy(Dataset):
    """Augments from its own generator and from all the global ones."""

    def __init__(self, count, seed):
        self.data, self.rng = blobs(count, seed), np.random.default_rng(seed)

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        x, y = self.data[index]
        return x + 0.1 * (self.rng.random() + random.random() + np.random.rand() + torch.rand(())), y


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("own_generator", [False, True])
def test_data_order_and_augmentation_are_unchanged(fit, workers, own_generator):
    class Validates(Model):
        def validation_step(self, batch, batch_idx):
            self.log("val_input", batch[0].mean())

    def build():
        generator = torch.Generator().manual_seed(3) if own_generator else None
        options = {"shuffle": True, "generator": generator, "num_workers": workers, "persistent_workers": bool(workers)}
        return Validates(mlp()), DataLoader(Noisy(48, 1), 16, **options), DataLoader(Noisy(32, 2), 16, **options)

    callbacks = vp.diagnostics(every_n_steps=2)
    _, probed = fit_with_and_without(fit, build, callbacks, max_epochs=3, num_sanity_val_steps=0)
    assert probed.tags >= CORE_TAGS


class OneShot(IterableDataset):
    def __init__(self, seed):
        self.samples = (sample for sample in blobs(64, seed))

    def __iter__(self):
        return self.samples


def test_a_one_shot_stream_loses_no_batch(fit):
    def build():
        return Model(mlp()), DataLoader(OneShot(1), 16), DataLoader(OneShot(2), 16)

    _, probed = fit_with_and_without(fit, build, vp.diagnostics(every_n_steps=1), max_epochs=1, num_sanity_val_steps=0)
    assert list(probed["vp_fluctuation/isotropic"]) == [0, 1, 2, 3]
    for role, seed in (("train", 1), ("heldout", 2)):
        expected = cross_entropy(probed.module, blobs(64, seed).tensors).item()
        assert probed.last(f"vp_loss/{role}") == pytest.approx(expected, rel=1e-5)


def test_an_iterator_that_the_step_reads_is_not_advanced(fit):
    def build():
        module = Model(mlp(), lambda module, batch: cross_entropy(module, batch) * next(module.factors))
        module.factors = iter([1.0, 2.0, 3.0, 4.0])
        return module, *blob_loaders()

    with pytest.warns(vp.DiagnosticFailure, match="iterator that the module holds"):
        fit_with_and_without(fit, build, vp.diagnostics(every_n_steps=1), max_steps=4)


def test_schedules_that_draw_random_numbers(fit):
    def callbacks():
        schedules = {"random": vp.Isotropic(lambda step: 0.1 + torch.rand(()).item() + np.random.rand())}
        return [vp.PredictableCovariance(schedules, every_n_steps=1)]

    def build():
        return Model(mlp(dropout=0.5)), *blob_loaders(shuffle=True)

    first, second = (fit_with_and_without(fit, build, callbacks(), max_steps=4)[1] for _ in range(2))
    assert first["vp_trace/random"] == second["vp_trace/random"]
    assert len(set(first["vp_trace/random"].values())) == 5


def test_a_compiled_module_is_not_recompiled(fit):
    (note, graphs), builds = spy(), []

    def backend(graph, inputs):
        note(len(builds))
        return graph.forward

    def build():
        torch.compiler.reset()
        builds.append(None)
        return Model(torch.compile(mlp(), backend=backend)), *blob_loaders(val=50)

    _, probed = fit_with_and_without(fit, build, everything(), max_steps=6)
    assert graphs == [1, 2]
    assert "vp_curvature/isotropic/train" in probed.tags


SUBSETS = [subset for size in range(1, 6) for subset in itertools.combinations(range(5), size)]


def test_any_subset_in_any_order_gives_the_same_values(fit):
    def run(callbacks):
        return fit(Model(mlp(norm=True, dropout=0.2)), callbacks, *blob_loaders(shuffle=True), max_steps=6).ours()

    whole = run(everything())
    for subset in SUBSETS:
        callbacks = everything()
        part = run([callbacks[index] for index in (subset if sum(subset) % 2 else reversed(subset))])
        assert part
        for tag, values in part.items():
            assert values == whole[tag], (subset, tag)
