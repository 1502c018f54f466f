"""Large weights are neither copied nor widened whole, and are still put back if the step writes to them."""

import copy
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

import lightning_vp as vp
from lightning_vp.probing import large_weights
from tests.harness import fit_with_and_without, messages
from tests.models import Model, blobs, cross_entropy
from tests.setups import trainable_only

WIDTH = 512


class Peak(TorchDispatchMode):
    """The most bytes that tensors made inside it have held at once."""

    def __init__(self):
        super().__init__()
        self.live, self.most = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        given = {x.untyped_storage().data_ptr() for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)}
        for storage in (x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x)):
            if (address := storage.data_ptr()) not in given and address not in self.live and storage.nbytes() > 4096:
                self.live[address] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, address, None)
                self.most = max(self.most, sum(self.live.values()))
        return result


class Adapted(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.base = nn.Linear(WIDTH, WIDTH, dtype=dtype).requires_grad_(False)
        self.down, self.up = nn.Linear(WIDTH, 2, bias=False), nn.Linear(2, WIDTH, bias=False)

    def forward(self, x):
        return (2 * self.base(x) + self.up(self.down(x)) / 4).tanh()


def lora(dtype=torch.float32, layers=24):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, WIDTH), *(Adapted(dtype) for _ in range(layers)), nn.Linear(WIDTH, 3))


def dense(layers=12):
    torch.manual_seed(0)
    blocks = [x for _ in range(layers) for x in (nn.Linear(WIDTH, WIDTH), nn.Tanh())]
    return nn.Sequential(nn.Linear(8, WIDTH), *blocks, nn.Linear(WIDTH, 3))


def loaders():
    return DataLoader(blobs(16, 1), 4), DataLoader(blobs(16, 2), 4)


def sizes(net):
    trained = 4 * sum(p.numel() for p in net.parameters() if p.requires_grad)
    return trained, sum(p.numel() * p.itemsize for p in net.parameters() if not p.requires_grad)


def added_bytes(fit, build, callbacks, **options):
    peaks = []
    for extra in ([], callbacks):
        module, data = Model(build(), optimizer=trainable_only), loaders()
        with Peak() as peak:
            result = fit(module, extra, *data, max_steps=2, **options)
        peaks.append(peak.most)
    return peaks[1] - peaks[0], result


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (lora, {}),
        (lambda: lora(torch.bfloat16), {"precision": "bf16-mixed", "accumulate_grad_batches": 2}),
        (dense, {"accumulate_grad_batches": 2}),
    ],
    ids=["lora", "lora on bfloat16", "dense"],
)
def test_peak_memory_is_six_vectors_and_a_tenth_of_the_frozen_bytes(fit, build, options):
    added, result = added_bytes(fit, build, vp.diagnostics(every_n_steps=2), **options)
    vector, frozen = sizes(build())
    assert result.tags >= {"vp_sensitivity/isotropic", "vp_sharpness/isotropic", "vp_loss/gap"}
    assert 0 < added <= 6 * vector + 0.1 * frozen


def test_passes_at_the_weights_themselves_copy_none(fit):
    class Losses(vp.Diagnostic):
        needs, tags = vp.Needs(batches=True), (vp.Tag("same", at_update=True),)

        def meter(self, context):
            return Looks(context)

    class Looks(vp.Meter):
        def measure(self, moment):
            before = [p.data_ptr() for p in self.context.space.parameters]
            moment.scores(self.context.probe, moment.update.batches)
            moment.scalars["same"] = before == [p.data_ptr() for p in self.context.space.parameters]

    assert fit(Model(dense()), [Losses(every_n_steps=1)], *loaders(), max_steps=2)["same"] == {0: 1, 1: 1}


@pytest.mark.parametrize("accumulation", [1, 2])
def test_the_figures_are_those_of_a_copy_that_is_widened_whole(fit, monkeypatch, accumulation):
    def run():
        module = Model(lora(torch.bfloat16, layers=5), optimizer=trainable_only)
        options = {"precision": "bf16-mixed", "max_steps": 2, "accumulate_grad_batches": accumulation}
        callbacks = vp.diagnostics({"s": vp.Isotropic(0.01)}, every_n_steps=2, curvature=accumulation == 1)
        return fit(module, callbacks, *loaders(), **options).ours()

    ours = run()
    monkeypatch.setattr(large_weights, "_LEAST_FROZEN", 2**40)
    whole = run()
    assert ours.keys() == whole.keys() >= {"vp_sensitivity/s", "vp_sharpness/s"}
    for tag, values in whole.items():
        assert ours[tag] == pytest.approx(values, rel=5e-3, abs=1e-5), tag


def in_place(teacher, student):
    for t, s in zip(teacher, student, strict=True):
        t.data.mul_(0.5).add_(s.data, alpha=0.5)


def rebound(teacher, student):
    for t, s in zip(teacher, student, strict=True):
        t.data = (t.data + s.data) / 2


def foreach(teacher, student):
    torch._foreach_lerp_([t.data for t in teacher], [s.data for s in student], 0.5)


def through_out(teacher, student):
    for t, s in zip(teacher, student, strict=True):
        torch.lerp(t.data, s.data, 0.5, out=t.data)


def through_numpy(teacher, student):
    for t in teacher:
        values = t.detach().cpu().numpy()
        values *= 0.999


@pytest.mark.parametrize("period", [1, 3])
@pytest.mark.parametrize("update", [in_place, rebound, foreach, through_out, through_numpy])
def test_a_teacher_that_the_step_updates(fit, update, period):
    def loss(module, batch):
        if module.global_step % period == period - 1:
            update(list(module.teacher.parameters()), list(module.net.parameters()))
        return cross_entropy(module, batch) + F.mse_loss(module.net(batch[0]), module.teacher(batch[0]))

    def build():
        module = Model(dense(3), loss, trainable_only)
        module.teacher = copy.deepcopy(module.net).requires_grad_(False)
        return module, *loaders()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = fit_with_and_without(fit, build, vp.diagnostics(every_n_steps=3), max_steps=6)[1]
    assert all("first seen there to change large frozen tensors" in message for message in messages(caught))
    assert {5, 6} <= result["vp_sharpness/isotropic"].keys()


def test_a_step_that_writes_to_large_trained_weights(fit):
    def loss(module, batch):
        module.net[1].weight.data.mul_(0.99)
        return cross_entropy(module, batch)

    result = fit_with_and_without(
        fit, lambda: (Model(dense(5), loss), *loaders()), vp.diagnostics(every_n_steps=2), max_steps=4
    )
    assert "vp_sensitivity/isotropic" in result[1].tags


class Packed(nn.Parameter):
    """Bytes under a float's type, as bitsandbytes keeps them with `quant_storage=torch.bfloat16`."""


def test_packed_bytes_are_not_widened(fit):
    def loss(module, batch):
        weight = module.packed.data.view(torch.int8).view(8, 8) / 64
        return cross_entropy(module, (batch[0] @ weight.to(batch[0]), batch[1]))

    def build():
        module = Model(dense(1), loss, trainable_only)
        module.packed = Packed(torch.arange(-32, 32, dtype=torch.int8).view(torch.bfloat16), requires_grad=False)
        return module, *loaders()

    result = fit_with_and_without(fit, build, vp.diagnostics(every_n_steps=2), max_steps=2)[1]
    assert result.tags >= {"vp_sensitivity/isotropic", "vp_sharpness/isotropic", "vp_loss/gap"}


def test_large_batchnorm_statistics_are_put_back(fit):
    def build():
        torch.manual_seed(0)
        module = Model(nn.Sequential(nn.Linear(8, 1 << 14), nn.BatchNorm1d(1 << 14), nn.Linear(1 << 14, 3)))
        module.register_buffer("table", torch.zeros(1 << 20))
        return module, *loaders()

    result = fit_with_and_without(fit, build, vp.diagnostics(every_n_steps=2), max_steps=4)[1]
    assert "vp_sensitivity/isotropic" in result.tags


def test_skip_sgd_waits_for_a_large_teacher_to_be_known(fit):
    def loss(module, batch):
        in_place(module.teacher.parameters(), module.net.parameters())
        return cross_entropy(module, batch) + F.mse_loss(module.net(batch[0]), module.teacher(batch[0]))

    module = Model(dense(3), loss, trainable_only)
    module.teacher = nn.Sequential(*map(copy.deepcopy, module.net)).requires_grad_(False)
    for p in module.teacher.parameters():
        p.mul_(-3)
    data = DataLoader(blobs(64, 1), 8), DataLoader(blobs(256, 2), 64)
    with pytest.warns(vp.DiagnosticWarning, match="first seen there"):
        result = fit(module, [vp.SkipSGD(heldout="val", dry_run=True)], *data, max_steps=6)
    assert any(5 in result[tag] for tag in result.tags if tag.startswith("vp_skip"))


@pytest.mark.parametrize(
    "product",
    [
        lambda w, x: F.linear(x[:, :-1], w),
        lambda w, x: w @ x.flatten(0, 1).T,
        lambda w, x: torch.einsum("bti,eoi->bteo", x, w.view(4, -1, WIDTH)),
    ],
    ids=["rows that are not contiguous", "matrix on the left", "stacked experts"],
)
def test_products_widen_a_frozen_matrix_in_blocks(product):
    torch.manual_seed(0)
    weight, x = torch.randn(4096, WIDTH).bfloat16(), torch.randn(4, 3, WIDTH)
    with Peak() as peak, large_weights.Warden([weight], torch.float32).watching():
        result = product(weight, x)
    torch.testing.assert_close(result, product(weight.float(), x), atol=1e-3, rtol=1e-4)
    assert peak.most < weight.numel() / 2
