"""Setups in which a probe could stand for something other than training. Each figure is true, or is left out."""

import dataclasses
import math

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, WeightedRandomSampler

import lightning_vp as vp
from tests.harness import fit_with_and_without, messages
from tests.models import Model, Stream, blob_loaders, blobs, cross_entropy, mlp, poisoned
from tests.setups import Manual, padded, per_sample, sentences
from tests.test_trainer_features import Gan

HELD_OUT = ("vp_loss/heldout", "vp_loss/gap", "vp_deviation", "vp_penalty", "vp_abnormality", "vp_bound", "vp_inf")
VAL = blobs(128, 2).tensors


def at_the_end(result, *prefixes):
    """The tags that begin with a prefix and have a value at one of the last two steps."""
    end = result.trainer.global_step
    return {tag for tag, values in result.ours().items() if tag.startswith(prefixes) and max(values) >= end - 1}


def true_loss(result, data=VAL):
    return cross_entropy(result.module.eval().cpu(), data).item()


# Held out means held out.


def with_copies(share, train, size=200):
    copies = round(share * size)
    return TensorDataset(*map(torch.cat, zip(train[-copies:], blobs(size - copies, 2).tensors, strict=True)))


@pytest.mark.parametrize("share", [0.03, 0.3, 1.0])
@pytest.mark.parametrize("streamed", [False, True])
def test_copied_rows_are_a_leak_and_their_share_is_reported(fit, share, streamed):
    train = blobs(4000, 1)  # more than the training sample holds
    val = with_copies(share, train)
    loaders = DataLoader(train, 100, shuffle=True), DataLoader(Stream(val) if streamed else val, 32)
    with pytest.warns(vp.DiagnosticWarning, match=f"training set: {share:.0%} of its rows") as caught:
        result = fit(Model(mlp()), vp.diagnostics(every_n_steps=20), *loaders, max_epochs=2)
    assert len(messages(caught)) == 1
    assert not at_the_end(result, *HELD_OUT)
    assert at_the_end(result, "vp_loss/train", "vp_sharpness")
    assert [result.run.findings[topic].verdict for topic in ("heldout", "memorisation")] == ["leaked", "unclear"]


def test_copies_are_found_under_other_indices_and_other_padding(fit):
    def collate(samples):
        batch = padded([sample[:2] for sample in samples])
        ids = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, 19)
        return batch | {"input_ids": ids, "index": torch.tensor([sample[2] for sample in samples])}

    def loss(module, batch):
        hidden = module.net(batch["input_ids"]) * batch["attention_mask"][..., None]
        return F.cross_entropy(hidden.sum(1), batch["labels"])

    train = [(*sample, index) for index, sample in enumerate(sentences(64, 1))]
    val = [(*sample[:2], index) for index, sample in enumerate(train[40:60] + sentences(20, 2))]
    loaders = DataLoader(train, 4, collate_fn=collate), DataLoader(val, 4, collate_fn=collate)
    with pytest.warns(vp.DiagnosticWarning, match="50% of its rows"):
        fit(Model(nn.Embedding(20, 3), loss), [vp.BatchAbnormality()], *loaders, max_epochs=1)


def test_copies_are_found_when_training_draws_with_replacement(fit):
    train = blobs(400, 1)
    loader = DataLoader(train, 20, sampler=WeightedRandomSampler(torch.ones(400), 400))
    with pytest.warns(vp.DiagnosticWarning, match="shares samples"):
        fit(Model(mlp()), [vp.BatchAbnormality()], loader, DataLoader(with_copies(1, train), 20), max_epochs=1)


@pytest.mark.parametrize("extra", [False, True], ids=["oversampled", "with an index in validation only"])
def test_copies_are_found_among_other_copies(fit, extra):
    """Each sample was tripled before the split."""
    x, y = (torch.cat([tensor] * 3) for tensor in blobs(200, 1).tensors)
    train, val = torch.randperm(600, generator=torch.Generator().manual_seed(0)).split(450)
    share = torch.isin(val % 200, train % 200).double().mean()
    loaders = (
        DataLoader(TensorDataset(x[train], y[train]), 50),
        DataLoader(TensorDataset(x[val], y[val], *[val] * extra), 50),
    )
    with pytest.warns(vp.DiagnosticWarning, match=f"training set: {share:.0%} of its rows"):
        fit(Model(mlp()), [vp.BatchAbnormality(every_n_steps=100)], *loaders, max_epochs=1)


class Drawn(Dataset):
    def __init__(self, fresh):
        self.fresh, self.data = fresh, blobs(64, 1)

    def __len__(self):
        return 64

    def __getitem__(self, index):
        x, y = self.data[int(torch.randint(64, ())) if self.fresh else index]
        return x + torch.randn(8), y


@pytest.mark.parametrize("fresh", [False, True], ids=["augmented copies", "a fresh sample at each call"])
def test_one_data_set_in_both_loaders(fit, recwarn, fresh):
    data = Drawn(fresh)
    result = fit(
        Model(mlp()), vp.diagnostics(), DataLoader(data, 16), DataLoader(Subset(data, range(32)), 16), max_steps=4
    )
    assert ("vp_loss/gap" in result.tags) == fresh == (not messages(recwarn))


@pytest.mark.parametrize("bits", [2, 6, 9, 12, 16])
def test_rows_that_repeat_by_chance_are_no_leak(fit, recwarn, bits):
    def rows(count, seed):
        x = torch.randint(2, (count, bits), generator=torch.Generator().manual_seed(seed)).float()
        return DataLoader(TensorDataset(x, x[:, :2].sum(1).long()), 32)

    for seed in range(0, 10, 2):
        result = fit(
            Model(mlp(inputs=bits)), [vp.BatchAbnormality()], rows(512, seed), rows(256, seed + 1), max_epochs=1
        )
        assert at_the_end(result, "vp_loss/gap")
    assert not [message for message in messages(recwarn) if "shares samples" in message]


@dataclasses.dataclass
class Graph:
    x: torch.Tensor
    y: torch.Tensor
    edges: torch.Tensor
    train_mask: torch.Tensor


def test_one_graph_with_a_mask_in_both_loaders_and_the_remedy(fit, recwarn):
    def loss(module, graph):
        hidden = graph.x.index_add(0, graph.edges[0], 0.1 * graph.x[graph.edges[1]])
        return F.cross_entropy(module.net(hidden)[graph.train_mask], graph.y[graph.train_mask])

    def loader(graph):
        return DataLoader([graph], collate_fn=lambda graphs: graphs[0])

    edges = torch.randint(100, (2, 300), generator=torch.Generator().manual_seed(0))
    graph = Graph(*blobs(100, 1, spread=3.0).tensors, edges, torch.arange(100) < 20)
    result = fit(Model(mlp(), loss), vp.diagnostics(), loader(graph), loader(graph), max_epochs=20)
    (message,) = (message for message in messages(recwarn) if "shares samples" in message)
    assert "100% of its rows" in message
    assert not [tag for tag in result.tags if tag.startswith(HELD_OUT)]
    others = dataclasses.replace(graph, train_mask=~graph.train_mask)
    result = fit(Model(mlp(), loss), vp.diagnostics(heldout=loader(others)), loader(graph), max_epochs=20)
    assert result.last("vp_loss/heldout") == pytest.approx(loss(result.module.cpu(), others).item(), rel=1e-5)


def test_skip_sgd_judges_nothing_against_a_leak(fit):
    train = blobs(512, 1, spread=3.0)

    def run(**options):
        skip = vp.SkipSGD(heldout=DataLoader(with_copies(0.3, train), 50), threshold=1e-6)
        return fit(Model(mlp()), [skip], DataLoader(train, 32, **options), max_epochs=3)

    with pytest.warns(vp.DiagnosticWarning, match="shares samples|could not judge"):
        assert run().last("vp_skip/count") == 0  # the copies come at the end of the epoch
    with pytest.raises(vp.SetupError, match=r"`SkipSGD` cannot work here.*shares samples"):
        run(sampler=list(range(512))[::-1])


# Replay.


class Carries(Model):
    """A GRU that reads sixteen sine waves in consecutive pieces, and keeps its state between them."""

    def __init__(self, as_buffer):
        super().__init__(nn.ModuleList([nn.GRUCell(1, 16), nn.Linear(16, 1)]))
        self.make_optimizer = lambda module: torch.optim.Adam(module.parameters(), 0.02)
        self.register_buffer("state", torch.zeros(16, 16)) if as_buffer else setattr(self, "state", None)

    def losses(self, batch, state):
        outputs = [self.net[1](state := self.net[0](x[:, None], state))[:, 0] for x in batch[0].T]
        return (torch.stack(outputs, 1) - batch[1]).square().mean(1), state

    def training_step(self, batch, batch_idx):
        losses, state = self.losses(batch, self.state)
        self.state = state.detach()
        self.log("loss", losses.mean())
        return losses.mean()


def waves(seed, pieces):
    phase = 6 * torch.rand(16, 1, generator=torch.Generator().manual_seed(seed))
    wave = torch.sin(phase + 0.7 * torch.arange(2 * pieces + 1))
    return DataLoader([(wave[:, t : t + 2], wave[:, t + 1 : t + 3]) for t in range(0, 2 * pieces, 2)], None)


@pytest.mark.parametrize("as_buffer", [False, True], ids=["attribute", "buffer"])
def test_state_that_is_carried_from_batch_to_batch(fit, as_buffer):
    def build():
        return Carries(as_buffer), waves(1, 120), waves(2, 4)

    with pytest.warns(vp.DiagnosticWarning, match="carries state.*fresh state") as caught:
        _, result = fit_with_and_without(fit, build, vp.diagnostics(every_n_steps=1), max_epochs=1)
    assert len(messages(caught)) == 1
    assert result["vp_loss/batch"] == pytest.approx({t: result["loss"][t] for t in result["vp_loss/batch"]}, rel=1e-4)
    assert not at_the_end(result, "vp_loss", "vp_sharpness", *HELD_OUT)
    assert "Sharpness" not in result.card

    def loss_fn(module, batch):
        return module.losses(batch, None)[0]

    result = fit(Carries(as_buffer), vp.diagnostics(loss_fn=loss_fn), *build()[1:], max_epochs=1)
    expected = torch.cat([loss_fn(result.module.cpu(), batch) for batch in waves(2, 4)]).mean().item()
    assert result.last("vp_loss/heldout") == pytest.approx(expected, rel=1e-5)


def test_the_final_weights_are_not_measured_on_the_word_of_the_first_update(fit):
    with pytest.warns(vp.DiagnosticWarning, match="carries state"):
        result = fit(Carries(False), vp.diagnostics(every_n_steps=1000), waves(1, 120), waves(2, 4), max_epochs=1)
    assert "vp_loss/heldout" not in result.tags


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_a_hook_that_edits_the_batch(fit, dropout):
    class Normalises(Model):
        def on_train_batch_start(self, batch, batch_idx):
            batch[0].mul_(0.2)

    with pytest.warns(vp.DiagnosticWarning, match="did not give the loss that training got") as caught:
        result = fit(Normalises(mlp(dropout=dropout)), vp.diagnostics(every_n_steps=2), *blob_loaders(), max_epochs=2)
    assert len(messages(caught)) == 1
    assert not [tag for tag in result.tags if tag.startswith(("vp_loss", "vp_sharpness", *HELD_OUT))]

    class Remedied(Model):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return 0.2 * batch[0], batch[1]

    result = fit(Remedied(mlp(dropout=dropout)), vp.diagnostics(), *blob_loaders(), max_epochs=2)
    assert result.last("vp_loss/heldout") == pytest.approx(true_loss(result, (0.2 * VAL[0], VAL[1])), rel=1e-5)


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_after_batch_transfer"])
def test_values_that_a_hook_leaves_for_the_step(fit, hook):
    def leave(module, batch, *args):
        module.targets = batch[0][:, :3].tanh()
        return batch

    def loss_fn(module, batch):
        return (module.net(batch[0]) - batch[0][:, :3].tanh()).square().mean(1)

    def build():
        return type("Leaves", (Model,), {hook: leave})(mlp(), lambda m, batch: F.mse_loss(m.net(batch[0]), m.targets))

    with pytest.warns(vp.DiagnosticWarning) as caught:
        result = fit(build(), vp.diagnostics(every_n_steps=2), *blob_loaders(), max_epochs=2)
    assert sum("a hook has left" in message for message in messages(caught)) == 1
    assert not [tag for tag in result.tags if tag.startswith(("vp_loss", "vp_sharpness", *HELD_OUT))]
    result = fit(build(), vp.diagnostics(loss_fn=loss_fn), *blob_loaders(), max_epochs=2)
    assert result.last("vp_loss/heldout") == pytest.approx(loss_fn(result.module.cpu(), VAL).mean().item(), rel=1e-5)


def test_a_constant_that_the_step_caches_for_each_batch_size_is_no_such_value(fit, recwarn):
    def loss(module, batch):
        if len(getattr(module, "ramp", ())) != len(batch[1]):
            module.ramp = torch.linspace(1, 2, len(batch[1]), device=module.device)
        return (per_sample(module, batch) * module.ramp).mean()

    result = fit(Model(mlp(), loss), vp.diagnostics(every_n_steps=2), *blob_loaders(), max_epochs=2)
    assert len(result["vp_loss/heldout"]) == 7
    assert not [message for message in messages(recwarn) if "carries state" in message]


def test_an_autocast_block_in_the_step_does_not_round_the_noise_away(fit):
    def run(enabled):
        def loss(module, batch):
            with torch.autocast(module.device.type, torch.bfloat16, enabled):
                return cross_entropy(module, batch)

        module = Model(mlp(), loss, lambda module: torch.optim.SGD(module.parameters(), lr=0.0))
        return fit(module, vp.diagnostics({"s": vp.Isotropic(1e-3)}), *blob_loaders(), max_steps=4)["vp_sharpness/s"]

    assert run(True) == run(False)


def test_a_teacher_that_the_step_updates_is_replayed_from_its_earlier_weights(fit, recwarn):
    def loss(module, batch):
        value = cross_entropy(module, batch) + (module.net(batch[0]) - module.teacher(batch[0])).square().mean()
        for theirs, ours in zip(module.teacher.parameters(), module.net.parameters(), strict=True):
            theirs.data.lerp_(ours.data, 0.02)
        return value

    def build():
        module = Model(mlp(), loss)
        module.teacher = mlp(seed=1).requires_grad_(False)
        return module, *blob_loaders()

    _, result = fit_with_and_without(fit, build, vp.diagnostics(every_n_steps=1), max_epochs=2)
    assert result["vp_loss/batch"] == pytest.approx(result["loss"], rel=1e-5)
    assert not messages(recwarn)


def test_dropout_that_cannot_be_replayed_is_allowed_for(fit, recwarn):
    def backend(graph, inputs):
        """Like a real compiler, it draws its masks from a stream that eager code does not follow."""
        return lambda *args: torch.rand(3) is None or graph(*args)

    torch.compiler.reset()
    result = fit(
        Model(torch.compile(mlp(dropout=0.5), backend=backend)),
        vp.diagnostics(every_n_steps=1),
        *blob_loaders(),
        max_epochs=2,
    )
    assert len(result["vp_loss/batch"]) == 12
    assert not messages(recwarn)


# Eval means eval.


def test_a_step_that_calls_train(fit):
    module = Model(
        mlp(dropout=0.5, norm=True), lambda module, batch: F.cross_entropy(module.net.train()(batch[0]), batch[1])
    )
    result = fit(module, vp.diagnostics(), *blob_loaders(), max_epochs=1)
    assert result.last("vp_loss/heldout") == pytest.approx(true_loss(result), rel=1e-5)


def test_a_step_that_sets_the_flag_itself(fit):
    def loss(module, batch):
        module.net[2].training = True
        return cross_entropy(module, batch)

    with pytest.warns(vp.DiagnosticWarning, match="cannot be had in eval mode.*`loss_fn`") as caught:
        result = fit(Model(mlp(dropout=0.5), loss), vp.diagnostics(), *blob_loaders(), max_epochs=1)
    assert len(messages(caught)) == 1
    assert "vp_loss/heldout" not in result.tags
    result = fit(Model(mlp(dropout=0.5), loss), vp.diagnostics(loss_fn=per_sample), *blob_loaders(), max_epochs=1)
    assert result.last("vp_loss/heldout") == pytest.approx(true_loss(result), rel=1e-5)


NOISES = {
    "torch": (lambda: torch.Generator().manual_seed(0), lambda g: torch.rand((), generator=g).item()),
    "numpy": (lambda: np.random.default_rng(0), lambda g: g.random()),
    "sobol": (lambda: torch.quasirandom.SobolEngine(1, True, 0), lambda g: g.draw(1).item()),
}


@pytest.mark.parametrize("kind", NOISES)
def test_each_pass_gets_its_own_noise_from_the_modules_generator(fit, kind):
    """A batch's loss is one uniform number, so 128 batches average to a half."""
    make, draw = NOISES[kind]
    module = Model(mlp(), lambda module, batch: (0 * module.net(batch[0]) + draw(module.generator)).mean())
    module.generator = make()
    result = fit(module, [vp.BatchAbnormality(every_n_steps=1)], *blob_loaders(val=2048), max_steps=6)
    assert list(result["vp_loss/heldout"].values()) == pytest.approx([0.5] * 7, abs=4 / math.sqrt(12 * 128))


# Data that changes.


class Scaled(Dataset):
    def __init__(self, data):
        self.data, self.scale = data, 1.0

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return self.scale * self.data[index][0], self.data[index][1]


@pytest.mark.parametrize("streamed", [False, True])
def test_samples_follow_a_curriculum(fit, streamed):
    class Scales(Model):
        def on_train_epoch_start(self):
            train.scale = val.scale = 1 / (1 + self.current_epoch)

    train, val = Scaled(blobs(96, 1)), Scaled(blobs(128, 2))
    loaders = DataLoader(train, 16, shuffle=True), DataLoader(Stream(val) if streamed else val, 32)
    result = fit(Scales(mlp()), [vp.BatchAbnormality(every_n_steps=1000)], *loaders, max_epochs=6)
    for role, data in (("train", train), ("heldout", val)):
        x, y = data.data.tensors
        assert result.last(f"vp_loss/{role}") == pytest.approx(true_loss(result, (x / 6, y)), rel=1e-5)


def test_a_held_out_row_that_is_not_finite_is_pointed_out(fit):
    train, val = blob_loaders()
    val.dataset.tensors[0][5] = math.nan
    with pytest.warns(vp.DiagnosticWarning, match="held-out loss is not finite while"):
        assert "vp_loss/gap" not in fit(Model(mlp()), vp.diagnostics(), train, val, max_steps=2).tags


def test_p_values_hold_for_small_batches_with_class_weights_and_smoothing(fit):
    def loss(module, batch):
        weights = torch.tensor([0.2, 1.0, 5.0], device=module.device)
        return F.cross_entropy(module.net(batch[0]), batch[1], weights, label_smoothing=0.1)

    loaders = DataLoader(blobs(16 * 600, 1), 16), DataLoader(blobs(1024, 2), 256)
    trained = fit(Model(mlp(), loss), [], loaders[0], max_steps=200).module
    trained.make_optimizer = lambda module: torch.optim.SGD(module.parameters(), lr=0.0)
    callback = vp.BatchAbnormality(every_n_steps=1, train_samples=2, heldout_samples=512)
    high = fit(trained, [callback], *loaders, max_steps=400)["vp_abnormality/log10_p/high"]
    assert len(high) == 400
    assert sum(value < -2 for value in high.values()) <= 10  # four are expected


# The end of the fit.


def by_epoch(module, batch):
    return cross_entropy(module, batch) * [1.0, 2.0, 3.0][module.current_epoch]


def test_the_final_measurement_sees_the_last_epoch_that_ran(fit):
    result = fit(Model(mlp(), by_epoch), vp.diagnostics(), *blob_loaders(), max_epochs=3)
    assert result.last("vp_loss/heldout") == pytest.approx(3 * true_loss(result), rel=1e-5)
    assert result.trainer.current_epoch == 3


def test_a_table_by_step_ends_before_the_final_count(fit):
    module = Model(mlp(), lambda module, batch: cross_entropy(module, batch) * [1.0, 1.1, 1.2][module.global_step])
    result = fit(module, vp.diagnostics(), *blob_loaders(), max_steps=3)
    assert result["vp_loss/heldout"][3] == pytest.approx(1.2 * true_loss(result), rel=1e-5)


@pytest.mark.parametrize("owner", ["module", "callback"])
@pytest.mark.parametrize("hook", ["on_train_end", "on_fit_end"])
def test_the_final_measurement_sees_weights_that_are_swapped_in_at_the_end(fit, owner, hook):
    def swap(*args):
        module.net[2].weight.data.mul_(2)

    module = type("Swaps", (Model,), {hook: swap} if owner == "module" else {})(mlp())
    callback = type("Swaps", (L.Callback,), {hook: swap} if owner == "callback" else {})()
    result = fit(module, [*vp.diagnostics(), callback], *blob_loaders(), max_epochs=1)
    assert result.last("vp_loss/heldout") == pytest.approx(true_loss(result), rel=1e-5)
    assert result.run.findings["memorisation"].values["heldout"] == pytest.approx(true_loss(result), rel=1e-4)
    assert not vars(result.trainer.strategy).keys() & {"on_train_end", "training_step"}


@pytest.mark.parametrize("source", ["the module", "a checkpoint"])
def test_diagnose_sees_the_step_and_the_epoch_at_the_end(fit, tmp_path, source):
    def loss(module, batch):
        return by_epoch(module, batch) + 0.01 * module.global_step + module.current_epoch / module.trainer.max_epochs

    result = fit(Model(mlp(), loss), [], *blob_loaders(), max_epochs=3)
    result.trainer.save_checkpoint(path := tmp_path / "end.ckpt")
    module, options = (result.module, {}) if source == "the module" else (Model(mlp(), loss), {"ckpt_path": path})
    figures = vp.diagnose(module, *blob_loaders(), curvature=False, **options)
    assert figures["vp_loss/heldout"] == pytest.approx(3 * true_loss(result) + 0.18 + 2 / 3, rel=1e-5)
    assert result.module.trainer is result.trainer


def test_diagnose_takes_a_state_dict_and_explains_bad_input(tmp_path):
    (train, val), other, empty = blob_loaders(), Model(mlp(seed=1)), DataLoader(Subset(blobs(4, 1), []), 4)
    torch.save(other.state_dict(), tmp_path / "weights.pt")
    torch.save(other.net.state_dict(), tmp_path / "net.pt")
    figures = vp.diagnose(Model(mlp()), train, val, ckpt_path=tmp_path / "weights.pt")
    assert figures["vp_loss/heldout"] == pytest.approx(cross_entropy(other, VAL).item(), rel=1e-5)
    with pytest.raises(ValueError, match="none of the module's weights"):
        vp.diagnose(other, train, val, ckpt_path=tmp_path / "net.pt")
    with pytest.raises(ValueError, match="`train` gives no batches"):
        vp.diagnose(other, empty, val)
    with pytest.raises(ValueError, match=r"held-out data.*no samples"):
        vp.diagnose(other, train, empty)
    with pytest.warns(vp.DiagnosticWarning, match="100% of its rows"):
        assert "vp_loss/gap" not in vp.diagnose(other, train, blob_loaders()[0])


# Updates and sums.


@pytest.mark.parametrize("period", [1, 100], ids=["measured", "between measurements"])
def test_an_optimizer_that_calls_its_closure_twice_makes_one_update(fit, period):
    class SharpnessAware(torch.optim.SGD):
        def step(self, closure):
            closure()
            ascent = [(p, 0.05 * p.grad) for p in self.param_groups[0]["params"]]
            for sign in (1, -1):
                for p, offset in ascent:
                    p.data.add_(offset, alpha=sign)
                closure() if sign > 0 else super().step()

    def build():
        return Model(mlp(), optimizer=lambda module: SharpnessAware(module.parameters(), 0.1)), *blob_loaders()

    callbacks = vp.diagnostics({"s": vp.Isotropic(1.0)}, every_n_steps=period)
    _, result = fit_with_and_without(fit, build, callbacks, max_steps=12)
    assert result.last("vp_accumulated_trace/s") == 12 * 195


@pytest.mark.parametrize("order", [1, -1])
def test_a_variance_that_falls_to_zero_costs_only_its_own_sums(fit, order):
    class Vanishes(vp.Schedule):
        certificate = vp.Certificate.DETERMINISTIC

        def covariance(self, state, step, setting):
            return vp.DiagonalCovariance(setting.space, 1e-4 * (step < 4))

    def run(*schedules):
        return fit(Model(mlp()), vp.diagnostics(dict(schedules), every_n_steps=2), *blob_loaders(), max_steps=12)

    good = ("good", vp.Isotropic(0.01))
    with pytest.warns(vp.DiagnosticWarning, match="sums of 'bad' are left out"):
        both = run(*[good, ("bad", Vanishes())][::order])
    assert both["vp_information/good"] == run(good)["vp_information/good"]
    assert list(both["vp_information/bad"]) == [1, 3]


def test_a_bound_that_has_lapsed_is_not_quoted(fit):
    class Switches(Model):
        def on_train_batch_start(self, *args):
            self.optimizers().param_groups[0]["momentum"] = 0.9 * (self.global_step >= 4)

    result = fit(Switches(mlp()), vp.diagnostics(every_n_steps=2), *blob_loaders(), max_steps=8)
    assert list(result["vp_bound/isotropic"]) == [1, 3]
    assert "uses momentum" in result.card
    assert "The bound (" not in result.card


@pytest.mark.parametrize("owner", ["a class named LightningModule", "a callback"])
def test_halved_gradients_get_no_bound(fit, owner):
    def halve(*args):
        for p in module.parameters():
            p.grad /= 2

    halve.__qualname__ = "LightningModule.on_after_backward"
    hooks = [{"on_after_backward": halve}, {}][:: 1 if owner != "a callback" else -1]
    module, callback = type("LightningModule", (Model,), hooks[0])(mlp()), type("Callback", (L.Callback,), hooks[1])()
    result = fit(module, [callback, *vp.diagnostics()], *blob_loaders(), max_steps=4)
    assert "vp_bound/isotropic" not in result.tags
    assert "may change the gradient" in result.card


def test_each_optimizers_watch_keeps_its_record(fit):
    class Twins(Gan):
        def __init__(self):
            super().__init__()
            self.generator, self.critic = mlp(), mlp(seed=1)

        def critic_losses(self, batch):
            return F.cross_entropy(self.critic(batch[0]), batch[1], reduction="none")

        def generator_losses(self, batch):
            return F.cross_entropy(self.generator(batch[0]), batch[1], reduction="none")

    watch = vp.BatchAbnormality(watch=True, watch_threshold=1e-6, loss_fn=[Twins.critic_losses, Twins.generator_losses])
    loaders = DataLoader(poisoned(blobs(32 * 70, 1), 32, [59, 66]), 32), DataLoader(blobs(512, 2), 64)
    fit(Twins(), [watch], *loaders, max_epochs=1)
    assert [(record.step, record.optimizer) for record in watch.abnormal_batches] == [(59, 0), (66, 0), (66, 1)]


def test_an_optimizer_whose_first_update_comes_late_has_missed_none(fit, recwarn):
    class Accumulates(Manual):
        def training_step(self, batch, batch_idx):
            self.manual_backward(cross_entropy(self, batch) / 3)
            if batch_idx % 3 == 2:
                self.optimizers().step(), self.optimizers().zero_grad()

    result = fit(
        Accumulates(), vp.diagnostics({"s": vp.Isotropic(1.0)}, loss_fn=per_sample), *blob_loaders(), max_epochs=2
    )
    assert result.last("vp_accumulated_trace/s") == 4 * 195
    assert not messages(recwarn)


def test_train_prune_and_continue(tmp_path):
    module, options = Model(mlp()), {"default_root_dir": tmp_path, "enable_checkpointing": False, "devices": 1}
    trainer = L.Trainer(callbacks=vp.diagnostics(figures=False), max_epochs=1, enable_progress_bar=False, **options)
    trainer.fit(module, *blob_loaders())
    prune.l1_unstructured(module.net[0], "weight", 0.5)
    trainer.fit_loop.max_epochs = 2
    with pytest.warns(vp.DiagnosticWarning, match="not measured from its start"):
        trainer.fit(module, *blob_loaders())
    steps, values = vp.read_run(trainer.log_dir).scalars["vp_loss/heldout"]
    assert (steps[-1], values[-1]) == (12, pytest.approx(cross_entropy(module, VAL).item(), rel=1e-5))


def test_an_optimizer_that_is_replaced_during_the_fit(fit):
    class Replaces(Model):
        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                self.trainer.optimizers = [torch.optim.Adam(self.parameters())]

    result = fit(Replaces(mlp()), vp.diagnostics(every_n_steps=4), *blob_loaders(), max_epochs=2)
    assert list(result["vp_bound/isotropic"]) == [3]
    assert "the optimizer is Adam" in result.card


def test_a_monitor_on_a_validation_stream_has_its_first_value_in_time(fit):
    stop, val = EarlyStopping("vp_loss/heldout"), DataLoader(Stream(blobs(128, 2)), 32)
    result = fit(Model(mlp()), [stop, *vp.diagnostics()], blob_loaders()[0], val, max_epochs=1)
    assert stop.best_score.item() == pytest.approx(true_loss(result), rel=1e-5)


def test_a_schedule_named_like_a_suffix_gets_its_bands(fit):
    names = ["reference", "ref", "debiased", "stderr"]
    result = fit(Model(mlp()), vp.diagnostics(dict.fromkeys(names, vp.Isotropic())), *blob_loaders(), max_steps=2)
    assert {f"vp_bands/sensitivity/{name}/lower" for name in names} == {
        tag for tag in result.tags if tag.startswith("vp_bands/sensitivity") and tag.endswith("lower")
    }
