"""Half precision: what runs in which type, and that a figure is near float32's or absent."""

import copy
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import lightning_vp as vp
from tests.harness import DEVICE, fit_with_and_without, messages, spy
from tests.models import Model, blobs, cross_entropy, mlp

#: The virtual noise over the weights' size, from far below bfloat16's spacing to far above it.
SCHEDULES = {name: vp.Isotropic(sigma) for name, sigma in {"tiny": 3e-6, "a": 3e-4, "b": 3e-3, "large": 0.05}.items()}
PERTURBED = re.compile("vp_(sensitivity|output_sensitivity|sharpness|penalty|information|summary|bound|curvature)")
COMPARED = re.compile(
    f"{PERTURBED.pattern}|vp_(loss/(heldout|train|batch)|deviation|fluctuation|gradient/norm|hessian)"
)


class HalfOnly(torch.autograd.Function):
    """Stands for flash attention: a kernel that refuses float32 and has no second derivative."""

    @staticmethod
    def forward(ctx, x):
        if x.dtype == torch.float32:
            raise RuntimeError("This kernel takes float16 and bfloat16 only.")
        ctx.save_for_backward(y := x.tanh())
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        return gradient * (1 - ctx.saved_tensors[0].square())


def flash(module, batch):
    return F.cross_entropy(module.net[2](HalfOnly.apply(module.net[0](batch[0]))), batch[1])


def casts(module, batch):
    first, _, last = module.net
    hidden = F.linear(batch[0].bfloat16(), first.weight.bfloat16(), first.bias.bfloat16()).tanh()
    return F.cross_entropy(last(hidden.float()), batch[1])


def checkpointed(module, batch):
    def block(x):
        return (2 * x).bfloat16().tanh().float()

    hidden = module.net[0](batch[0]) / 2
    hidden = checkpoint(block, hidden, use_reentrant=True) if hidden.requires_grad else block(hidden)
    return F.cross_entropy(module.net[2](hidden), batch[1])


def own_autocast(module, batch):
    with torch.autocast(DEVICE, torch.bfloat16):
        return cross_entropy(module, batch)


def standing_still(loss, seed=0):
    """Weights and data that bfloat16 holds exactly, and that training does not move."""
    net = mlp(32, seed=seed)
    for p in net.parameters():
        p.data.copy_((2 * p).bfloat16())
    sets = [blobs(128, seed) for seed in (1, 2)]
    for data in sets:
        data.tensors[0].copy_(data.tensors[0].bfloat16())
    return Model(net, loss, lambda m: torch.optim.SGD(m.parameters(), 0.0)), *(DataLoader(x, 32) for x in sets)


def callbacks(**more):
    return vp.diagnostics(SCHEDULES, every_n_steps=4, **more)


CASES = {
    "bf16-mixed": (cross_entropy, "bf16-mixed", True),
    "bf16-true": (cross_entropy, "bf16-true", True),
    "autocast in the step": (own_autocast, "32-true", True),
    "casts in the step": (casts, "32-true", False),
    "casts that autograd does not see": (checkpointed, "32-true", False),
    "flash, mixed": (flash, "bf16-mixed", False),
    "flash, true": (flash, "bf16-true", False),
}


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("case", CASES)
def test_every_logged_figure_is_within_its_error_bar_or_a_tenth_of_float32s(fit, case, seed):
    loss, precision, runs_in_float32 = CASES[case]
    module, *loaders = standing_still(cross_entropy, seed)
    full = fit(module, callbacks(), *loaders, max_steps=8).ours()
    with warnings.catch_warnings():
        warnings.simplefilter("error", vp.DiagnosticWarning)
        options = {"max_steps": 8, "precision": precision}
        result = fit_with_and_without(fit, lambda: standing_still(loss, seed), callbacks(), **options)[1]
    half = result.ours()
    for tag in (tag for tag in half if COMPARED.match(tag) and not tag.endswith("stderr")):
        for step, value in half[tag].items():
            error = 2 * half.get(f"{tag}/stderr", {}).get(step, 0)
            # Float32 has a rounding floor too, far below.
            if "tiny" not in tag or not runs_in_float32:
                assert value == pytest.approx(full[tag][step], rel=0.1, abs=error + 1e-9), (tag, step)
    assert half.keys() >= {"vp_loss/gap", "vp_deviation/tiny", "vp_sensitivity/large", "vp_sharpness/large"}
    for tag in ("vp_sensitivity/tiny", "vp_sharpness/tiny", "vp_sensitivity/a", "vp_sharpness/a"):
        assert (tag in half) == runs_in_float32, tag
    assert ("runs only in half precision" in result.card) != runs_in_float32


def test_only_passes_at_perturbed_weights_run_in_float32(fit):
    note, types = spy()

    def loss(module, batch):
        note((module.global_step, (logits := module.net(batch[0])).dtype))
        return F.cross_entropy(logits, batch[1])

    def types_after_the_first_update(callback):
        types.clear()
        module, *loaders = standing_still(loss)
        fit(module, [callback], *loaders, max_steps=4, precision="bf16-mixed")
        return {dtype for step, dtype in types if step}

    assert types_after_the_first_update(vp.BatchAbnormality(every_n_steps=2)) == {torch.bfloat16}
    assert types_after_the_first_update(vp.OutputSensitivity(every_n_steps=2)) == {torch.bfloat16, torch.float32}


def test_hessian_products_are_left_out_where_they_would_be_rounding_noise(fit):
    module, *loaders = standing_still(flash)
    with pytest.warns(vp.DiagnosticWarning) as caught:
        result = fit(module, callbacks(curvature=True), *loaders, max_steps=4, precision="bf16-mixed")
    assert [message[:44] for message in messages(caught)] == ["lightning_vp: Hessian products are left out:"]
    assert "vp_sharpness/large" in result.tags
    assert not [tag for tag in result.tags if tag.startswith(("vp_curvature", "vp_hessian"))]


def test_float16_gradients_are_scaled_so_that_they_do_not_underflow(fit):
    def run(**options):
        module, *loaders = standing_still(lambda module, batch: 1e-6 * cross_entropy(module, batch))
        return fit(module, [vp.GradientProxies(every_n_steps=2)], *loaders, max_steps=4, **options)

    half = run(plugins=[MixedPrecision("16-mixed", DEVICE, torch.amp.GradScaler(DEVICE, init_scale=2.0**24))])
    for tag in ("vp_deviation/isotropic", "vp_fluctuation/isotropic"):
        assert half[tag] == pytest.approx(run()[tag], rel=0.02)


def test_the_replay_sees_an_edit_that_moves_the_loss_by_one_percent(fit):
    module, *loaders = standing_still(lambda module, batch: cross_entropy(module, batch) * batch[2].mean())
    loaders = [[[*batch, torch.ones(32)] for batch in loader] for loader in loaders]
    loaders = [DataLoader(batches, None, collate_fn=copy.deepcopy) for batches in loaders]
    module.on_train_batch_start = lambda batch, index: (batch[2].mul_(1.01), None)[1]
    with pytest.warns(vp.DiagnosticWarning, match="did not give the loss that training got"):
        result = fit(module, vp.diagnostics(every_n_steps=1), *loaders, max_steps=4, precision="bf16-mixed")
    assert "vp_loss/heldout" not in result.tags


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_compiled_kernels_may_round_in_their_own_way(fit, precision):
    def build():
        torch.compiler.reset()
        torch.manual_seed(0)
        blocks = [x for _ in range(3) for x in (nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU())]
        net = nn.Sequential(nn.Linear(8, 32), *blocks, nn.Linear(32, 3))
        net.compile(backend="aot_eager_decomp_partition")
        return Model(net), *standing_still(None)[1:]

    with warnings.catch_warnings():
        warnings.simplefilter("error", vp.DiagnosticWarning)
        callback = vp.BatchAbnormality(every_n_steps=1)
        result = fit_with_and_without(fit, build, [callback], max_steps=16, precision=precision)[1]
    assert list(result["vp_loss/heldout"]) == list(range(17))


def test_a_stale_output_of_a_cuda_graph_that_the_module_keeps(fit):
    def build():
        module, *loaders = standing_still(cross_entropy)
        module.kept = torch.ones(32, 3, dtype=torch.bfloat16)
        torch._C._set_storage_access_error_msg(module.kept, "accessing tensor output of CUDAGraphs")
        return module, *loaders

    result = fit_with_and_without(fit, build, callbacks(), max_steps=4)[1]
    assert result.tags >= {"vp_loss/gap", "vp_sensitivity/large", "vp_sharpness/large"}


@pytest.mark.parametrize("precision", ["bf16-true", "bf16-mixed", None])
def test_diagnose_takes_a_module_in_half_precision(fit, precision):
    full = vp.diagnose(*standing_still(cross_entropy), curvature=False)
    module, *loaders = standing_still(flash if precision == "bf16-mixed" else cross_entropy)
    fit(module, [], *loaders, max_steps=1, precision=precision) if precision else module.bfloat16()
    half = vp.diagnose(module, *loaders, curvature=False)
    for tag in ("vp_loss/heldout", "vp_loss/train"):
        assert half[tag] == pytest.approx(full[tag], rel=0.01)


class Annotated(torch.Tensor):
    """Like MONAI's tensors, which look up their metadata by row, it refuses to index a scalar."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is torch.Tensor.__getitem__ and args[0].ndim == 0:
            raise TypeError("A scalar has no rows.")
        return super().__torch_function__(func, types, args, kwargs)


def test_losses_of_a_tensor_subclass_give_the_same_figures(fit):
    def gap(loss):
        module, *loaders = standing_still(loss)
        return fit(module, callbacks(), *loaders, max_steps=4)["vp_loss/gap"]

    annotated = gap(lambda module, batch: cross_entropy(module, (batch[0].as_subclass(Annotated), batch[1])))
    assert annotated == pytest.approx(gap(cross_entropy), abs=1e-5)
