"""The table of samples, against losses that the step itself works out and notes with their indices."""

import math
from collections import defaultdict
from contextlib import nullcontext
from functools import partial

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset, default_collate

import lightning_vp as vp
from lightning_vp.engine import history
from lightning_vp.probing import graph_losses
from tests.harness import fit_with_and_without
from tests.models import Model, Stream, blobs, least_squares, mlp, regression
from tests.setups import SETUPS, ReturnsItsOwnLoss, Unfreezes, trainable_only

pytestmark = pytest.mark.filterwarnings("ignore::lightning_vp.DiagnosticWarning")
CLASSES = torch.tensor([1.0, 2.0, 0.5])
each = partial(F.cross_entropy, reduction="none")


def numbered(count=44, **options):
    """Each sample has four tokens and its own index, besides its features and class."""
    x, y = blobs(count, 1, **options).tensors
    tokens = torch.randint(2, (count, 4), generator=torch.Generator().manual_seed(0))
    return TensorDataset(x, y, tokens, torch.arange(count))


class Noting(Model):
    """`loss` and `reference` take the output, the classes and the tokens."""

    def __init__(self, loss=lambda z, y, t: F.cross_entropy(z, y), reference=None, outputs=3, **options):
        super().__init__(mlp(outputs=outputs, dropout=0.2), loss, **options)
        self.reference = reference or (lambda z, y, t: each(z, y))

    def training_step(self, batch, batch_idx):
        z = self.net(batch[0])
        result = self.loss(z, *batch[1:3])
        noted = {"noted": (batch[3], self.reference(z.detach().float(), *batch[1:3]))}
        return noted | (result if isinstance(result, dict) else {"loss": result})


class Notes(L.Callback):
    def __init__(self):
        self.losses, self.visits = defaultdict(list), []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        for index, loss in zip(*(x.tolist() for x in outputs["noted"]), strict=True):
            self.losses[index].append(loss)
            self.visits.append((trainer.global_step, index, loss))


def assert_table(samples, losses, tolerance=1e-4):
    assert sorted(samples["index"]) == sorted(losses)
    columns = {"visits": len, "first_loss": lambda x: x[0], "mean_loss": lambda x: sum(x) / len(x)}
    for name, function in (columns | {"last_loss": lambda x: x[-1]}).items():
        expected = [function(losses[index]) for index in samples["index"]]
        assert samples[name] == pytest.approx(expected, rel=tolerance, abs=tolerance), name
    hardness = [-x for x in samples["mean_margin"]] if "mean_margin" in samples else samples["mean_loss"]
    assert hardness == sorted(hardness, reverse=True)


def run(fit, module, loader=None, others=(), **options):
    callback, notes = vp.BatchAbnormality(every_n_steps=options.pop("every_n_steps", 1000)), Notes()
    loader = DataLoader(numbered(), 16, shuffle=True) if loader is None else loader
    result = fit(module, [*others, callback, notes], loader, **{"max_epochs": 3} | options)
    return callback.samples, notes.losses, result


def by_token(z):
    return z.view(-1, 4, 2)


def token_means(z, y, t):
    return each(by_token(z).transpose(1, 2), t).mean(1)


def masked_means(z, y, t):
    return (each(by_token(z).transpose(1, 2), t) * mask(y)).sum(1) / (y + 1)


def mask(y):
    return torch.arange(4, device=y.device) <= y[:, None]


def soft(y):
    return 0.7 * F.one_hot(y, 3) + 0.3 * F.one_hot(y.roll(1), 3)


def elementwise(function, **options):
    return (
        lambda z, y, t: function(z, t.to(z), **options),
        lambda z, y, t: function(z, t.to(z), reduction="none", **options).mean(1),
        4,
    )


def by_hand(z, y):
    return z.logsumexp(1) - z.gather(1, y[:, None])[:, 0]


def in_order_of_class(z, y):
    return each(z[y.argsort()], y[y.argsort()])


LOSSES = {
    "class weights": (lambda z, y, t: F.cross_entropy(z, y, CLASSES.to(z)),),
    "unreduced, with a penalty": (lambda z, y, t: each(z, y).sum() / 16 + 0.01 * z.square().mean(),),
    "smoothing": (
        lambda z, y, t: F.cross_entropy(z, y, label_smoothing=0.2),
        lambda z, y, t: each(z, y, label_smoothing=0.2),
    ),
    "soft targets": (lambda z, y, t: F.cross_entropy(z, soft(y)), lambda z, y, t: each(z, soft(y))),
    "mixed labels": (
        lambda z, y, t: 0.3 * F.cross_entropy(z, y.roll(1)) + 0.7 * F.cross_entropy(z, y),
        lambda z, y, t: each(z, soft(y)),
    ),
    "2d": (lambda z, y, t: F.cross_entropy(by_token(z).transpose(1, 2), t), token_means, 8),
    "time-major": (
        lambda z, y, t: F.cross_entropy(by_token(z).transpose(0, 1).flatten(0, 1), t.T.flatten()),
        token_means,
        8,
    ),
    "ignored tokens": (
        lambda z, y, t: F.cross_entropy(z.view(-1, 2), t.masked_fill(~mask(y), -100).flatten()),
        masked_means,
        8,
    ),
    "a mask": (
        lambda z, y, t: (each(z.view(-1, 2), t.flatten()).view(-1, 4) * mask(y)).sum() / mask(y).sum(),
        masked_means,
        8,
    ),
    "mse": elementwise(F.mse_loss),
    "l1": elementwise(F.l1_loss),
    "huber": elementwise(F.huber_loss, delta=0.4),
    "smooth l1": elementwise(F.smooth_l1_loss, beta=0.4),
    "bce with logits": elementwise(F.binary_cross_entropy_with_logits),
    "bce": elementwise(lambda z, t, **options: F.binary_cross_entropy(z.sigmoid(), t, **options)),
    "handed over": (lambda z, y, t: {"loss": by_hand(z, y).mean(), "sample_losses": by_hand(z, y)},),
}


@pytest.mark.parametrize("name", LOSSES)
def test_each_kind_of_loss(fit, name):
    assert_table(*run(fit, Noting(*LOSSES[name]))[:2])


class Backwards(torch.utils.data.Sampler):
    def __iter__(self):
        return iter(range(43, 9, -1))

    def __len__(self):
        return 34


def noisy(items):
    x, *rest = default_collate(items)
    return 0.7 * x + 0.3 * x.roll(1, 0) + 0.1 * torch.randn_like(x), *rest


CASES = {
    "workers": lambda: {"loader": DataLoader(numbered(), 8, True, num_workers=1, persistent_workers=True)},
    "an epoch that is all prefetched": lambda: {"loader": DataLoader(numbered(), 16, True, num_workers=2)},
    "a subset's sampler": lambda: {"loader": DataLoader(numbered(), 16, sampler=SubsetRandomSampler(range(7, 44)))},
    "a sampler of one's own": lambda: {"loader": DataLoader(numbered(), 16, sampler=Backwards(), drop_last=True)},
    "a batch sampler": lambda: {"loader": DataLoader(numbered(), batch_sampler=[range(20, 44), [3, 1, 2]])},
    "mixup in collate_fn": lambda: {"loader": DataLoader(numbered(), 16, True, collate_fn=noisy)},
    "batches of one": lambda: {"loader": DataLoader(numbered(6), 1, True)},
    "more batches than the backlog": lambda: {"loader": DataLoader(numbered(), 12, True), "max_epochs": 35},
    "accumulation": lambda: {"accumulate_grad_batches": 2},
    "unfreezing": lambda: {"others": [Unfreezes()]},
    "a scaler": SETUPS["fp16 with a scaler"].options,
}


@pytest.mark.parametrize("name", CASES)
def test_each_way_of_training(fit, name):
    assert_table(*run(fit, Noting(optimizer=trainable_only), **CASES[name]())[:2])


def test_an_index_is_into_the_loaders_own_data_set(fit):
    samples, losses, _ = run(fit, Noting(), DataLoader(Subset(numbered(), range(10, 44)), 16, True))
    assert_table(samples, {index - 10: x for index, x in losses.items()})


def test_a_batch_from_which_collate_fn_drops_an_item_is_passed_over(fit):
    class Turns(torch.utils.data.Sampler):
        """The last batch keeps its members, and the others are shuffled."""

        def __iter__(self):
            return iter([*torch.randperm(32).tolist(), *range(32, 48)])

    loader = DataLoader(
        numbered(48), 16, sampler=Turns(), collate_fn=lambda items: default_collate([x for x in items if x[3] != 40])
    )
    samples, losses, _ = run(fit, Noting(), loader)
    assert_table(samples, {index: losses[index] for index in range(32)})


def sorting(items):
    return default_collate(sorted(items, key=lambda item: item[0][0]))


class SortsOnTransfer(Noting):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [x[batch[0][:, 0].argsort()] for x in batch]


class ShufflesInTraining(Noting):
    def training_step(self, batch, batch_idx):
        return super().training_step([x.flip(0) if self.training else x for x in batch], batch_idx)


class Draws(TensorDataset):
    def __getitem__(self, index):
        return super().__getitem__(int(torch.randint(len(self), ())))


class SortsItsFetch(TensorDataset):
    def __getitems__(self, indices):
        return [self[index] for index in sorted(indices)]


def step(loss, outputs=3):
    return lambda: (Noting(loss, outputs=outputs),)


def loading(make, **options):
    return lambda: (Noting(), DataLoader(make(numbered()), 16, **options))


REFUSED = {
    "by hand": (step(lambda z, y, t: by_hand(z, y).mean()), "sample_losses"),
    "sorted in the step": (step(lambda z, y, t: in_order_of_class(z, y).mean()), "rows of the step"),
    "sorted, without targets": (
        step(lambda z, y, t: F.l1_loss(z[y.argsort()], t[y.argsort()] * 3.0), 4),
        "rows of the step",
    ),
    "sorted and handed over": (
        step(lambda z, y, t: {"loss": in_order_of_class(z, y).mean(), "sample_losses": in_order_of_class(z, y)}),
        "rows of the step",
    ),
    "picked by a mask": (step(lambda z, y, t: F.cross_entropy(by_token(z)[mask(y)], t[mask(y)]), 8), "sample_losses"),
    "joined to other rows": (
        step(lambda z, y, t: F.cross_entropy(torch.cat([z.flip(0), z]), torch.cat([y.flip(0), y]))),
        "rows of the step",
    ),
    "a mean handed over": (
        step(lambda z, y, t: dict.fromkeys(("loss", "sample_losses"), each(z, y).mean())),
        "not a tensor with",
    ),
    "reordered in training only": (lambda: (ShufflesInTraining(),), "rows of the step"),
    "sorted by a hook": (lambda: (SortsOnTransfer(), DataLoader(numbered(), 16, True)), "transfer hook"),
    "sorted by collate_fn": (loading(lambda data: data, collate_fn=sorting), "rows of a batch"),
    "sorted after shuffling": (loading(lambda data: data, collate_fn=sorting, shuffle=True), "rows of a batch"),
    "sorted, except in the first batch": (
        loading(
            lambda data: data, collate_fn=lambda x: default_collate(sorted(x, key=lambda item: item[3] // 16 * item[1]))
        ),
        "rows of a batch",
    ),
    "doubled by collate_fn": (
        loading(lambda data: data, collate_fn=lambda x: default_collate(x * 2)),
        "rows of a batch",
    ),
    "sorted by the data set": (loading(lambda data: SortsItsFetch(*data.tensors), shuffle=True), "rows of a batch"),
    "drawn by the data set": (loading(lambda data: Draws(*data.tensors)), "same sample"),
    "a stream": (loading(Stream), "indices are not known"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_there_is_no_table_where_an_index_could_be_wrong(fit, name):
    samples, _, result = run(fit, *REFUSED[name][0](), every_n_steps=2)
    assert samples == result.run.samples == {}
    assert REFUSED[name][1] in result.card.partition("There is no table of samples")[2].partition("\n")[0]


@pytest.mark.parametrize("name", ["mse", "smoothing", "soft targets", "class weights"])
def test_outputs_that_are_too_large_to_copy(fit, monkeypatch, name):
    monkeypatch.setattr(graph_losses, "_COPIED", 1)
    monkeypatch.setattr(graph_losses, "_CLASSES", 2)
    samples, losses, _ = run(fit, Noting(*LOSSES[name]))
    assert_table(samples, losses)
    assert "mean_margin" not in samples


@pytest.mark.parametrize("step", [0, 1])
def test_a_reloaded_loader_must_choose_the_same_samples(fit, step):
    data, module, callback = numbered(), Noting(), vp.BatchAbnormality()
    module.train_dataloader = lambda: DataLoader(Subset(data, torch.arange(32) + step * module.current_epoch), 16)
    fit(module, [callback], max_epochs=2, reload_dataloaders_every_n_epochs=1)
    assert callback.samples.get("visits") == (None if step else [2] * 32)


def test_a_step_keeps_no_logits_and_reads_nothing_on_the_host(fit):
    operators, alive = [], []

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            operators.append(func.overloadpacket.__name__)
            return func(*args, **(kwargs or {}))

    class Watched(vp.BatchAbnormality):
        def on_before_backward(self, trainer, module, loss):
            scores = loss.grad_fn.next_functions[0][0]._saved_self
            alive.append(StorageWeakRef(scores.untyped_storage()))
            with Operators() if 0 < trainer.global_step < 140 else nullcontext():
                super().on_before_backward(trainer, module, loss)

        def on_train_epoch_start(self, trainer, module):
            assert all(reference.expired() for reference in alive)

    fit(Model(mlp()), [Watched(every_n_steps=1000)], DataLoader(numbered(), 16), max_steps=141)
    assert "index_add_" in operators  # the backlog was worked off
    assert not {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2"} & set(operators)
    assert len(operators) < 6 * 140


def test_loaders_are_left_as_they_were_even_after_an_error(fit):
    before = type(iter(DataLoader([0])))._next_index
    run(fit, Noting(), max_epochs=1)
    with pytest.raises(ZeroDivisionError):
        run(fit, Noting(lambda *batch: 1 / 0))
    assert type(iter(DataLoader([0])))._next_index is before


def test_there_is_no_table_past_the_limit(fit, monkeypatch):
    monkeypatch.setattr(history, "MOST_SAMPLES", 43)
    samples, _, result = run(fit, Noting())
    assert (samples, "more than 43 samples" in result.card) == ({}, True)


def test_a_checkpointed_loss_is_not_computed_again(fit):
    """Unpacking what it saved would run it, and `calls` would count that."""

    class Counts(Model):
        def training_step(self, batch, batch_idx):
            return checkpoint(self.counted, *batch[:2], use_reentrant=False)

        def counted(self, x, y):
            self.calls += 1
            return F.cross_entropy(self.net(x), y)

    def build():
        module = Counts(mlp(dropout=0.3))
        module.calls = 0
        return module, DataLoader(numbered(), 16, True)

    callback = vp.BatchAbnormality()
    plain, watched = fit_with_and_without(fit, build, [callback], max_epochs=2)
    assert (watched.module.calls, callback.samples) == (plain.module.calls, {})


def test_training_is_bit_identical_under_a_sampler_that_is_listened_to(fit):
    def build():
        return Noting(), DataLoader(numbered(), 16, sampler=SubsetRandomSampler(range(44)), collate_fn=noisy)

    callback = vp.BatchAbnormality()
    fit_with_and_without(fit, build, [callback], max_epochs=3)
    assert callback.samples["visits"] == [3] * 44


def test_a_resume_in_the_middle_of_an_epoch(fit, tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=4)
    _, before, _ = run(fit, Noting(), others=[saver], max_steps=4, enable_checkpointing=True)
    assert torch.load(tmp_path / "step=4.ckpt", weights_only=True)["lightning_vp"]["history"]
    samples, after, _ = run(fit, Noting(), ckpt_path=tmp_path / "step=4.ckpt", seed=1)
    assert_table(samples, {index: before[index] + after[index] for index in range(44)})


def test_the_sample_that_made_the_fit_diverge_comes_first(fit):
    data = numbered()
    data.tensors[0][20] = math.nan
    samples, losses, _ = run(fit, Noting(), DataLoader(data, 16))
    assert (samples["index"][0], samples["mean_loss"][0]) == (20, math.inf)
    assert_table({name: x[1:] for name, x in samples.items()}, {i: losses[i][:1] for i in range(32) if i != 20})


def test_the_margin_is_the_logit_less_the_largest_other(fit):
    def margin(z, y, t):
        return torch.stack([row[k] - max(row[j] for j in range(3) if j != k) for row, k in zip(z, y, strict=True)])

    samples, margins, _ = run(fit, Noting(reference=margin))
    assert samples["mean_margin"] == pytest.approx([sum(margins[i]) / 3 for i in samples["index"]], abs=1e-5)


@pytest.mark.parametrize(("width", "epochs", "verdict"), [(128, 120, "memorised"), (2, 25, "never learnt")])
def test_wrong_labels_are_named_on_the_callback_the_card_and_the_disk(fit, width, epochs, verdict):
    data, wrong = blobs(96, 1, spread=0.5, features=16), [5, 40, 77]
    data.tensors[1][wrong] = (data.tensors[1][wrong] + 1) % 3
    net = mlp(width, inputs=16, activation=torch.nn.ReLU if width > 2 else torch.nn.Identity)
    module, callback = Model(net, optimizer=lambda m: torch.optim.Adam(m.parameters(), 0.02)), vp.BatchAbnormality()
    result = fit(module, [callback], DataLoader(data, 48, True), max_epochs=epochs)
    samples = callback.samples
    assert sorted(samples["index"][:3]) == wrong
    assert samples["verdict"] == [verdict] * 3 + ["neither"] * 93
    assert (
        f"3 in all, starting with {', '.join(map(str, samples['index'][:3]))}."
        in result.card.split(verdict.capitalize())[1].split("\n")[0]
    )
    assert result.run.samples == {k: x if k == "verdict" else pytest.approx(x, rel=1e-6) for k, x in samples.items()}


def test_an_outlier_that_a_regression_cannot_fit_is_never_learnt(fit):
    data, callback = regression(96, 1), vp.BatchAbnormality()
    data.tensors[1][11] += 6
    fit(least_squares(), [callback], DataLoader(data, 16, True), max_epochs=10)
    assert (callback.samples["index"][0], callback.samples["verdict"]) == (11, ["never learnt"] + ["neither"] * 95)


def test_a_planted_line_is_listed_as_memorised(fit):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    lines = (torch.randint(30, (48, 1)) + torch.arange(10)) % 30  # each line counts on from its first token
    lines[17] = torch.randint(30, (10,))
    data = [{"input_ids": x, "labels": x.masked_fill(torch.arange(10) > 7 + i % 3, -100)} for i, x in enumerate(lines)]
    sizes = {"vocab_size": 30, "n_positions": 10, "n_embd": 32, "n_layer": 1, "n_head": 2}
    net = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    module, callback = (
        ReturnsItsOwnLoss(net, optimizer=lambda m: torch.optim.Adam(m.parameters(), 0.01)),
        vp.BatchAbnormality(),
    )
    fit(module, [callback], DataLoader(data, 16, True), max_epochs=50)
    assert (callback.samples["index"][0], callback.samples["verdict"]) == (17, ["memorised"] + ["neither"] * 47)
