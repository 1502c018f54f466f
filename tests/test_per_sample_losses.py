"""Per-sample losses are recovered from steps that return only a reduction, or are refused. They are never wrong."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_vp as vp
from tests.harness import spy
from tests.models import Model, blob_loaders, blobs, cross_entropy, mlp

B = 16
WEIGHTS = torch.tensor([1.0, 2.0, 5.0])


def penalty(module):
    return 0.01 * sum(p.square().sum() for p in module.parameters())  # the first layer has B rows


def none(out, y, **options):
    return F.cross_entropy(out, y, reduction="none", **options)


def hot(y):
    return F.one_hot(y, 3).float()


def tokens(out, y):
    """Four tokens a sample, with the last few of them padding."""
    steps = torch.arange(4, device=out.device)
    return out[:, None] * (1 + steps[:, None]), torch.where(steps <= y[:, None] + 1, y[:, None], -100)


def flattened(out, y, time_major=False):
    logits, targets = (x.transpose(0, 1) if time_major else x for x in tokens(out, y))
    return F.cross_entropy(logits.reshape(-1, 3), targets.reshape(-1))


def linearised(own, weights):
    """L + (w/mean w)·(m − L), for samples with own losses m and weights w."""
    weights = weights.to(own)
    loss = (own * weights).sum() / weights.sum()
    return loss + weights / weights.mean() * (own - loss)


def token_shares(out, y):
    logits, targets = tokens(out, y)
    lengths = (targets >= 0).sum(1)
    return linearised(none(logits.transpose(1, 2), targets).sum(1) / lengths, lengths)


def masked_by_hand(divide):
    def loss(module, out, y):
        logits, targets = tokens(out, y)
        return divide(none(logits.transpose(1, 2), targets), targets >= 0)

    return loss, lambda m, out, y: token_shares(out, y)


def in_place(module, out, y):
    loss = F.cross_entropy(out, y)
    loss *= 3
    loss += penalty(module)
    return loss


def logged_only(module, out, y):
    module.log("aside", F.mse_loss(out, hot(y)))
    return F.cross_entropy(out, y)


@torch.jit.script
def scripted(out, y):
    return F.cross_entropy(out, y)


def same(function, **options):
    return (
        lambda m, out, y: function(out.log_softmax(1), hot(y), **options),
        lambda m, out, y: function(out.log_softmax(1), hot(y), reduction="none").mean(1),
    )


# name: (the step's loss, each sample's loss)
SEPARABLE = {
    "cross-entropy": (lambda m, out, y: F.cross_entropy(out, y), lambda m, out, y: none(out, y)),
    "a loss module": (lambda m, out, y: nn.NLLLoss()(out.log_softmax(1), y), lambda m, out, y: none(out, y)),
    "class weights": (
        lambda m, out, y: F.cross_entropy(out, y, WEIGHTS.to(out)),
        lambda m, out, y: linearised(none(out, y), WEIGHTS[y]),
    ),
    "ignore_index": (
        lambda m, out, y: F.cross_entropy(out, y, ignore_index=0),
        lambda m, out, y: linearised(none(out, y), y != 0),
    ),
    "smoothing": (
        lambda m, out, y: F.cross_entropy(out, y, label_smoothing=0.1),
        lambda m, out, y: none(out, y, label_smoothing=0.1),
    ),
    "soft targets": (lambda m, out, y: F.cross_entropy(out, hot(y)), lambda m, out, y: none(out, y)),
    "mse": same(F.mse_loss),
    "l1": same(F.l1_loss),
    "huber": same(F.huber_loss),
    "bce": same(F.binary_cross_entropy_with_logits),
    "kl": (
        lambda m, out, y: F.kl_div(out.log_softmax(1), hot(y), reduction="batchmean"),
        lambda m, out, y: none(out, y),
    ),
    "summed": (lambda m, out, y: F.cross_entropy(out, y, reduction="sum"), lambda m, out, y: none(out, y)),
    "padded tokens": (lambda m, out, y: flattened(out, y), lambda m, out, y: token_shares(out, y)),
    "time-major tokens": (lambda m, out, y: flattened(out, y, True), lambda m, out, y: token_shares(out, y)),
    "masked by hand": masked_by_hand(lambda losses, mask: losses.sum() / mask.sum()),
    "masked, with a guard": masked_by_hand(lambda losses, mask: losses.sum() / mask.sum(1).sum().float().clamp(min=1)),
    "masked, counted on the host": masked_by_hand(lambda losses, mask: losses.sum() / mask.sum().item()),
    "masked, by means": masked_by_hand(lambda losses, mask: losses.mean() * (1 / mask.float().mean())),
    "normalised weights": masked_by_hand(lambda losses, mask: (losses * (mask / mask.sum())).sum()),
    "boolean-masked tokens": (
        lambda m, out, y: F.cross_entropy(*(x[tokens(out, y)[1] >= 0] for x in tokens(out, y))),
        lambda m, out, y: token_shares(out, y),
    ),
    "boolean-masked samples": (
        lambda m, out, y: (out[y > 0] - hot(y)[y > 0]).square().sum(1).mean(),
        lambda m, out, y: linearised((out - hot(y)).square().sum(1), y > 0),
    ),
    "masked_select, with a second term": (
        lambda m, out, y: out.masked_select(hot(y) == 0).exp().mean() + F.cross_entropy(out, y),
        lambda m, out, y: (out.exp() * (1 - hot(y))).sum(1) / 2 + none(out, y),
    ),
    "weighted sum": (
        lambda m, out, y: 0.3 * F.cross_entropy(out, y) + 2 * out.square().mean(),
        lambda m, out, y: 0.3 * none(out, y) + 2 * out.square().mean(1),
    ),
    "focal": (
        lambda m, out, y: ((1 - (-none(out, y)).exp()) ** 2 * none(out, y)).mean(),
        lambda m, out, y: (1 - (-none(out, y)).exp()) ** 2 * none(out, y),
    ),
    "l2 penalty": (lambda m, out, y: F.cross_entropy(out, y) + penalty(m), lambda m, out, y: none(out, y) + penalty(m)),
    "in place": (in_place, lambda m, out, y: 3 * none(out, y) + penalty(m)),
    "logged only": (logged_only, lambda m, out, y: none(out, y)),
}
LOOPED = {
    "torchscript": (lambda m, out, y: scripted(out, y), lambda m, out, y: none(out, y)),
    "a norm": (lambda m, out, y: (out - hot(y)).norm() ** 2, lambda m, out, y: (out - hot(y)).square().sum(1)),
}
INSEPARABLE = {
    "rmse": lambda m, out, y: F.mse_loss(out, hot(y)).sqrt(),
    "contrastive": lambda m, out, y: F.cross_entropy(out @ out.T, torch.arange(len(out), device=out.device)),
    "the hardest half": lambda m, out, y: none(out, y).topk(len(y) // 2).values.mean(),
    "a divisor that is no sum": lambda m, out, y: none(out, y).sum() / (1 + y.float().std()),
    "dice": lambda m, out, y: 1 - (out.softmax(1) * hot(y)).sum() / (out.softmax(1).square().sum() + len(y)),
}


def fit_loss(fit, loss, callbacks, net=None):
    module = Model(net or mlp(B), lambda module, batch: loss(module, module.net(batch[0]), batch[1]))
    return fit(module, callbacks, *blob_loaders(val=3 * B, batch_size=B), max_steps=4)


@pytest.mark.parametrize("name", SEPARABLE | LOOPED)
def test_recovered(fit, name):
    loss, by_sample = (SEPARABLE | LOOPED)[name]
    result = fit_loss(fit, loss, [vp.BatchAbnormality(every_n_steps=2)])
    x, y = blobs(3 * B, 2).tensors
    expected = by_sample(result.module, result.module.net(x), y).double()
    assert result.last("vp_loss/heldout") == pytest.approx(expected.mean().item(), rel=1e-5)
    assert result.last("vp_loss/heldout_variance") == pytest.approx(expected.var(correction=0).item(), rel=1e-4)
    assert ("one sample at a time" in result.card) == (name in LOOPED)


@pytest.mark.parametrize("name", INSEPARABLE)
def test_a_loss_that_cannot_be_split_costs_only_the_figures_that_need_it(fit, name):
    with pytest.warns(vp.DiagnosticWarning, match="cannot be split.*loss_fn=") as caught:
        result = fit_loss(fit, INSEPARABLE[name], vp.diagnostics(every_n_steps=2))
    assert sum(issubclass(warning.category, vp.DiagnosticWarning) for warning in caught) == 1
    assert {"vp_loss/gap", "vp_deviation/isotropic", "vp_sharpness/isotropic", "vp_summary/isotropic"} <= result.tags
    assert not [tag for tag in result.tags if tag.startswith(("vp_abnormality", "vp_bound", "vp_loss/heldout_var"))]


def test_equal_losses_at_initialisation_do_not_hide_a_wrong_split(fit):
    net = mlp(B)
    nn.init.zeros_(net[-1].weight), nn.init.zeros_(net[-1].bias)
    with pytest.warns(vp.DiagnosticWarning, match="cannot be split"):
        result = fit_loss(
            fit, lambda m, out, y: F.cross_entropy(out, y).sqrt(), [vp.BatchAbnormality(every_n_steps=2)], net
        )
    assert "vp_abnormality/batch" not in result.tags


def test_a_loss_that_gains_a_term_during_the_fit(fit):
    def loss(module, out, y):
        return F.cross_entropy(out, y) + out.square().mean() if module.global_step > 1 else F.cross_entropy(out, y)

    result, (x, y) = fit_loss(fit, loss, [vp.BatchAbnormality(every_n_steps=1)]), blobs(3 * B, 2).tensors
    expected = none(result.module.net(x), y) + result.module.net(x).square().mean(1)
    assert result.last("vp_loss/heldout_variance") == pytest.approx(expected.var(correction=0).item(), rel=1e-4)


def test_a_supplied_loss_replaces_the_step(fit):
    note, steps = spy()

    class Supplies(Model):
        def per_sample_loss(self, batch):
            return none(self.net(batch[0]), batch[1])

    def counted(module, batch):
        note(module.global_step)
        return cross_entropy(module, batch)

    def run(module, **shared):
        return fit(module, vp.diagnostics(every_n_steps=2, **shared), *blob_loaders(), max_steps=4).ours()

    automatic, by_method = run(Model(mlp())), run(Supplies(mlp(), counted))
    by_function = run(Model(mlp(), counted), loss_fn=Supplies.per_sample_loss)
    assert steps == [0, 1, 2, 3] * 2
    assert by_method == by_function
    for tag in ("vp_abnormality/batch", "vp_deviation/isotropic", "vp_loss/gap"):
        assert by_method[tag] == pytest.approx(automatic[tag], rel=1e-4)


def test_a_summed_loss_scales_the_held_out_gradient_like_the_batchs(fit):
    def run(reduction, lr):
        module = Model(
            mlp(),
            lambda module, batch: F.cross_entropy(module.net(batch[0]), batch[1], reduction=reduction),
            lambda module: torch.optim.SGD(module.parameters(), lr=lr),
        )
        return fit(module, vp.diagnostics(every_n_steps=2, heldout_samples=50), *blob_loaders(), max_steps=4)

    mean, summed = run("mean", 0.16), run("sum", 0.01)
    for tag in ("vp_deviation/isotropic", "vp_fluctuation/isotropic"):
        assert summed.last(tag) == pytest.approx(B**2 * mean.last(tag), rel=1e-4)
    assert summed.last("vp_information/isotropic") == pytest.approx(mean.last("vp_information/isotropic"), rel=1e-3)


def test_a_step_that_differentiates_its_input(fit):
    def residual(module, batch):
        x = batch[0].requires_grad_()
        (slope,) = torch.autograd.grad(module.net(x).sum(), x, create_graph=True)
        return slope.square().mean()

    data = TensorDataset(blobs(B, 2).tensors[0])
    result = fit(
        Model(mlp(), residual), vp.diagnostics(every_n_steps=2), blob_loaders()[0], DataLoader(data, B), max_steps=2
    )
    assert result.last("vp_loss/heldout") == pytest.approx(residual(result.module, data.tensors).item(), rel=1e-5)
    assert {"vp_sharpness/isotropic", "vp_abnormality/dataset"} <= result.tags


def test_a_model_that_returns_its_loss_only_in_training_mode(fit):
    class Detector(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = mlp(dropout=0.5)

        def forward(self, x, y):
            return {"loss": F.cross_entropy(self.body(x), y)} if self.training else [self.body(x)]

    module = Model(Detector(), lambda module, batch: module.net(*batch)["loss"])
    result = fit(module, [vp.BatchAbnormality()], *blob_loaders(), max_steps=2)
    x, y = blobs(128, 2).tensors
    assert result.last("vp_loss/heldout") == pytest.approx(
        F.cross_entropy(module.net.body.eval()(x), y).item(), rel=1e-5
    )
