"""What goes wrong on an accelerator alone. Each test runs on CUDA where there is one, and else on the CPU."""

import contextlib
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

import lightning_vp as vp
from lightning_vp.probing import bounds
from tests.harness import DEVICE, fit_with_and_without
from tests.models import Model, blob_loaders, blobs, cross_entropy, mlp

FIGURES = {"vp_loss/gap", "vp_deviation/isotropic", "vp_sharpness/isotropic"}
on_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="needs CUDA")


def heldout_loss(result, loader):
    module = result.module.eval()
    with torch.no_grad():
        return sum(module.loss(module, batch).item() * len(batch[0]) for batch in loader) / len(loader.dataset)


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn, self.head = kind(2, 8, num_layers=2, dropout=0.3, batch_first=True), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.rnn(x.view(-1, 4, 2))[0][:, -1])


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("precision", ["32-true", pytest.param("bf16-mixed", marks=on_cuda)])
def test_dropout_between_recurrent_layers(fit, kind, precision):
    def build():
        return Model(Recurrent(kind)), *blob_loaders()

    callbacks = vp.diagnostics(every_n_steps=2)
    result = fit_with_and_without(fit, build, callbacks, max_epochs=2, precision=precision)[1]
    assert result.tags >= FIGURES
    assert result.last("vp_loss/heldout") == pytest.approx(heldout_loss(result, blob_loaders()[1]), rel=1e-2)


def with_a_permutation(samples):
    return *default_collate(samples), torch.arange(len(samples)).roll(1)


def with_positions(samples):
    return *default_collate(samples), torch.arange(len(samples))


def mixed(module, batch):
    x, y, partners = batch
    logits = module.net(0.7 * x + 0.3 * x[partners])
    return 0.7 * F.cross_entropy(logits, y) + 0.3 * F.cross_entropy(logits, y.gather(0, partners))


def in_batch_labels(module, batch):
    codes = module.net(batch[0])
    return F.cross_entropy(codes @ codes.T, batch[2])


def pooled(module, batch):
    logits = module.net(batch[0])
    return F.cross_entropy(torch.zeros_like(logits).index_add(0, batch[2], logits), batch[1])


@pytest.mark.parametrize(
    ("collate", "loss"), [(with_a_permutation, mixed), (with_positions, in_batch_labels), (with_positions, pooled)]
)
def test_a_batch_that_holds_indices_into_itself(fit, collate, loss):
    def loaders():
        return [DataLoader(blobs(96, seed), 16, collate_fn=collate) for seed in (1, 2)]

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", vp.DiagnosticWarning)
        warnings.simplefilter("error", vp.DiagnosticFailure)
        callbacks = vp.diagnostics(every_n_steps=2)
        result = fit_with_and_without(fit, lambda: (Model(mlp(), loss), *loaders()), callbacks, max_epochs=2)[1]
    assert result.tags >= FIGURES


def test_a_held_out_label_that_the_step_cannot_take(fit):
    def build():
        x, y = blobs(128, 2).tensors
        y[77] = 255
        return Model(mlp()), blob_loaders()[0], DataLoader(TensorDataset(x, y), 32)

    with pytest.warns(vp.DiagnosticWarning, match="loss cannot be computed on the held-out data.*255"):
        result = fit_with_and_without(fit, build, vp.diagnostics(every_n_steps=2), max_epochs=2)[1]
    assert "vp_loss/heldout" not in result.tags
    assert result.tags >= {"vp_loss/train", "vp_sharpness/isotropic"}


@pytest.mark.parametrize("precision", ["highest", "high"])
def test_a_step_may_use_the_older_tf32_switches(fit, request, precision):
    def loss(module, batch):
        with torch.backends.cudnn.flags(enabled=False):  # as Hugging Face's CTC loss does
            assert torch.backends.cuda.matmul.allow_tf32 in (True, False)
            assert torch.get_float32_matmul_precision() in ("highest", "high")
            return cross_entropy(module, batch)

    def settings():
        backends = torch.backends
        kernels = backends.cuda.matmul, backends.cudnn, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul
        return torch.get_float32_matmul_precision(), backends.cudnn.allow_tf32, [x.fp32_precision for x in kernels]

    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision(precision)
    fit(Model(mlp(), loss), [], *blob_loaders(), max_steps=1)
    before = settings()
    assert fit(Model(mlp(), loss), vp.diagnostics(every_n_steps=2), *blob_loaders(), max_steps=4).tags >= FIGURES
    assert settings() == before


@on_cuda
@pytest.mark.parametrize("options", [{"pin_memory": True}, {"pin_memory": True, "num_workers": 2}])
def test_pinned_loaders(fit, options):
    def build():
        loaders = (
            DataLoader(blobs(96, seed), 16, collate_fn=lambda x: default_collate(x), **options) for seed in (1, 2)
        )
        return Model(mlp(dropout=0.2)), *loaders

    assert fit_with_and_without(fit, build, vp.diagnostics(every_n_steps=2), max_epochs=2)[1].tags >= FIGURES


@on_cuda
@pytest.mark.parametrize("plain", [True, False])
def test_data_that_lives_on_the_device(fit, plain):
    class Own(TensorDataset):
        pass

    def build():
        sets = ((TensorDataset if plain else Own)(*(x.cuda() for x in blobs(96, seed).tensors)) for seed in (1, 2))
        return Model(mlp(dropout=0.2)), *(DataLoader(data, 16) for data in sets)

    result = fit_with_and_without(fit, build, vp.diagnostics(every_n_steps=2), max_epochs=2)[1]
    assert result.last("vp_loss/heldout") == pytest.approx(heldout_loss(result, DataLoader(blobs(96, 2), 16)), rel=1e-4)


@on_cuda
def test_cuda_graphs(fit):
    def build():
        torch.compiler.reset()
        net = mlp(dropout=0.2)
        net.compile(mode="reduce-overhead")
        return Model(net), *blob_loaders()

    assert fit_with_and_without(fit, build, vp.diagnostics(every_n_steps=2), max_epochs=2)[1].tags >= FIGURES


X, ROWS = torch.zeros(4, 3), torch.tensor([0, 1, 2, 3])
LOOKUPS = {
    "rows": lambda i: X[i],
    "columns": lambda i: X.T[:, i],
    "after a mask": lambda i: X.T.expand(2, 2, 3, 4)[torch.ones(2, 2, dtype=torch.bool), :, i],
    "assignment": lambda i: X.clone().__setitem__(i, 1.0),
    "index_select": lambda i: X.index_select(0, i),
    "index_add": lambda i: X.index_add(0, i, X),
    "index_fill": lambda i: X.index_fill(0, i, 1.0),
    "gather": lambda i: X.T.gather(-1, i[None]),
    "scatter_reduce": lambda i: X[:, 0].scatter_reduce(0, i, X[:, 0], "amax"),
    "take": lambda i: X[:, 0].take(i),
    "embedding": lambda i: F.embedding(i, X),
    "embedding_bag": lambda i: F.embedding_bag(i[None], X),
    "cross_entropy": lambda i: F.cross_entropy(X @ X.T, i, ignore_index=-1),
    "pixel labels": lambda i: F.cross_entropy(torch.zeros(1, 4, 2, 2), i.view(1, 2, 2)),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_indices_are_stopped_exactly_where_the_cpu_would_raise(name):
    for value in range(-6, 6):
        index = ROWS.clone()
        index[2] = value
        try:
            LOOKUPS[name](index)
            expected = contextlib.nullcontext()
        except (IndexError, RuntimeError):
            expected = pytest.raises(bounds.OutOfRange, match=f"index {value} ")
        with expected, bounds.checked():
            LOOKUPS[name](index)
