"""Self-influence against dense algebra on least squares, where every sample's gradient is known."""

import copy

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.optim import SGD, Adam, AdamW, RMSprop
from torch.utils.data import DataLoader, TensorDataset

import lightning_vp as vp
from tests.harness import DEVICE, Recorder, fit_with_and_without, flat, messages
from tests.models import Model, Stream, blobs, half_squared_error, least_squares, mlp, regression
from tests.test_resume import FIXTURES, every_family, replaying_fit

TAG, N = "vp_self_influence", 64


class Steps(Recorder):
    """Also keeps P/η of each update, from the gradient that the optimizer used and the state that it was left in."""

    def __init__(self):
        super().__init__()
        self.gains = []

    def on_train_batch_end(self, trainer, module, *args):
        if len(self.gains) == len(self.rates):
            return
        optimizer, gains = trainer.optimizers[0], []
        for p in module.parameters():
            group = next(group for group in optimizer.param_groups if any(p is x for x in group["params"]))
            state, gain = optimizer.state.get(p), torch.full_like(p, p.grad is not None)
            if isinstance(optimizer, Adam):
                second = state["max_exp_avg_sq" if group["amsgrad"] else "exp_avg_sq"]
                gain /= (second / (1 - group["betas"][1] ** state["step"].item())).sqrt() + group["eps"]
            elif group["momentum"]:  # let a unit of gradient run its course
                unit = nn.Parameter(torch.zeros((), dtype=torch.float64))
                toy = SGD([unit], 1.0, group["momentum"], group["dampening"], nesterov=group["nesterov"])
                for step in range(100):
                    unit.grad = torch.full_like(unit, -float(step == 1))
                    toy.step()
                gain *= unit.item()
            gains.append(gain)
        gains, before = flat(gains), self.gradients[-1]
        if trainer.gradient_clip_val:
            after = flat(p.grad for p in module.parameters())
            gains *= before == after if trainer.gradient_clip_algorithm == "value" else after / before
        self.gains.append(gains)


def expected(steps, measured, parts=2, size=N, accumulate=1, summed=False):
    """The sum after each update, with the measured terms interpolated by numpy."""
    terms, shares = [], []
    for t, batches in enumerate(steps.batches):
        x, y = (torch.cat(column).double().cpu().numpy() for column in zip(*batches, strict=True))
        x = np.c_[x, np.ones(len(x))]
        gradients = x * (x @ steps.weights[t] - y)[:, None]
        means = np.stack([part.mean(0) for part in np.split(gradients, parts)])
        terms.append(steps.gains[t] * means.var(0, ddof=1) * len(x) / parts)
        shares.append((len(x) if summed else len(batches)) / accumulate)
    filled = np.stack([np.interp(range(len(terms)), measured, column) for column in np.array(terms)[measured].T], 1)
    return np.cumsum((filled * steps.rates).sum(1) * shares) / size


def check(fit, module, period=1, parts=2, size=N, summed=False, first=0, **options):
    steps, accumulate = Steps(), options.get("accumulate_grad_batches", 1)
    callbacks = [vp.GradientProxies(every_n_steps=period, subbatches=parts), steps]
    result = fit(module, callbacks, DataLoader(regression(size, 1), 16, shuffle=True), max_steps=8, **options)
    measured = [t for t in range(period - 1, 8, period) if t >= first]
    sums = expected(steps, measured, parts, size, accumulate, summed)
    assert result[TAG] == pytest.approx({t: sums[t] for t in measured} | {8: sums[-1]}, rel=3e-4)
    return result


def made(cls, lr=0.05, **settings):
    return lambda module: cls(module.parameters(), lr, **settings)


def scheduled(cls, lr=float):
    def make(module):
        optimizer = cls([{"params": [module.net.bias], "lr": lr(0.2)}, {"params": [module.net.weight]}], lr(0.03))
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: 1 / (1 + t % 3))
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    return make


class Renamed(AdamW):
    pass


class Lookalike(SGD):
    def step(self, closure=None):
        return super().step(closure)


BY_VALUE = {"gradient_clip_val": 0.2, "gradient_clip_algorithm": "value"}
CASES = {
    "sgd": (made(SGD, dampening=0.5), {}),
    "dampening": (made(SGD, momentum=0.8, dampening=0.3), {"period": 3}),
    "nesterov": (made(SGD, momentum=0.6, nesterov=True), {"period": 3, "parts": 4}),
    "groups and a scheduler": (scheduled(SGD), {"period": 3}),
    "tensor rates": (scheduled(Adam, torch.tensor), {"period": 3}),
    "adam's first step": (made(Adam, eps=0.1), {"first": 1}),
    "adam, decay, clipped": (made(Adam, weight_decay=2.0, foreach=True), {"period": 2, "gradient_clip_val": 0.5}),
    "adamw, fused": (made(Renamed, weight_decay=2.0, fused=True), {"period": 3, "parts": 4}),
    "amsgrad": (made(AdamW, 0.2, betas=(0.5, 0.5), amsgrad=True), {"period": 2}),
    "clipped by norm": (made(SGD), {"period": 2, "gradient_clip_val": 1.0}),
    "clipped by value": (made(Adam), {"period": 2, **BY_VALUE}),
    "free halves": (made(Adam), {"period": 3, "accumulate_grad_batches": 2}),
    "a short last update": (made(SGD), {"period": 2, "size": 80, "accumulate_grad_batches": 2}),
    "a short last batch": (made(SGD), {"period": 3, "size": 38}),
}


@pytest.mark.parametrize("case", CASES)
def test_it_equals_the_dense_sum(fit, case):
    optimizer, options = CASES[case]
    result = check(fit, least_squares(optimizer=optimizer), **options)
    assert f"Self-influence is {result.last(TAG):.3g}:" in result.card


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_step_that_sums_over_its_batch(fit, accumulate):
    module = least_squares(optimizer=made(SGD, 0.01))
    module.loss = lambda module, batch: F.mse_loss(module.net(batch[0])[:, 0], batch[1], reduction="sum") / 2
    check(fit, module, period=2, size=70, summed=True, accumulate_grad_batches=accumulate)


def test_maximize_with_weight_decay(fit):
    module = least_squares(optimizer=made(Adam, weight_decay=2.0, maximize=True))
    module.loss = lambda module, batch: -half_squared_error(module, batch)
    check(fit, module, period=3)


def test_at_the_minimum_it_averages_to_the_closed_form(fit):
    """At w*, a sample's gradient is noise·(x, 1), so Tr C = σ²(d + 1)."""
    module = least_squares(optimizer=made(SGD, 1e-6, momentum=0.5))
    nn.init.constant_(module.net.weight, 5**-0.5)
    nn.init.zeros_(module.net.bias)
    callback = vp.GradientProxies(every_n_steps=10, subbatches=32, train_samples=16)
    result = fit(module, [callback], DataLoader(regression(6400, 1), 64), max_epochs=1)
    assert result.last(TAG) == pytest.approx(100 * 2e-6 * 0.5**2 * 6 / 6400, rel=0.12)


def test_a_fused_step_is_given_scaled_gradients(fit):
    def run(scale):
        plugin = MixedPrecision("16-mixed", DEVICE, torch.amp.GradScaler(DEVICE, init_scale=scale))
        module, callbacks = least_squares(optimizer=made(Adam, fused=True)), [vp.GradientProxies(every_n_steps=2)]
        return fit(module, callbacks, DataLoader(regression(N, 1), 16), max_steps=4, plugins=[plugin])[TAG]

    assert run(256.0) == pytest.approx(run(1.0), rel=1e-2)


def test_an_unfrozen_parameter_counts_from_then_on(fit):
    class Unfreezes(L.Callback):
        def on_train_batch_start(self, trainer, module, *args):
            module.net.bias.requires_grad_(trainer.global_step >= 4)

    steps = Steps()
    callbacks = [Unfreezes(), vp.GradientProxies(every_n_steps=3), steps]
    result = fit(least_squares(), callbacks, DataLoader(regression(N, 1), 16), max_steps=7)
    rates = np.array(steps.rates)
    steps.rates = rates * [1, 1, 1, 1, 1, 0]
    weights = expected(steps, [2, 5])[-1]
    steps.rates = (rates - steps.rates) * (np.arange(7) >= 4)[:, None]
    assert result.last(TAG) == pytest.approx(weights + expected(steps, [5])[-1], rel=1e-4)


@pytest.mark.parametrize("period", [2, 3], ids=["idle", "measured"])
def test_an_update_without_a_loss_does_not_count(fit, period):
    module, steps = least_squares(), Steps()
    module.loss = lambda module, batch: None if module.global_step == 2 else half_squared_error(module, batch)
    callbacks = [vp.GradientProxies(every_n_steps=period), steps]
    result = fit(module, callbacks, DataLoader(regression(N, 1), 16), max_steps=6)
    steps.rates[2] *= 0
    assert result.last(TAG) == pytest.approx(expected(steps, [1, 3, 5] if period == 2 else [5])[-1], rel=1e-4)


def test_each_optimizer_has_its_own_under_manual_optimization(fit):
    class Manual(Model):
        def training_step(self, batch, batch_idx):
            self.zero_grad()
            self.manual_backward(self.loss(self, batch))
            for optimizer in self.optimizers():
                optimizer.step()

    def run(module, **options):
        callbacks = [vp.GradientProxies(every_n_steps=2, **options)]
        return fit(module, callbacks, DataLoader(regression(N, 1), 16), max_epochs=1)

    net = least_squares().net
    module = Manual(net, half_squared_error, lambda m: [Adam([p], 0.05) for p in m.parameters()])
    module.automatic_optimization = False
    two = run(module, loss_fn=lambda module, batch: (module.net(batch[0])[:, 0] - batch[1]) ** 2 / 2)
    assert two.last(f"{TAG}/optimizer_0") != two.last(f"{TAG}/optimizer_1")
    total = two.last(f"{TAG}/optimizer_0") + two.last(f"{TAG}/optimizer_1")
    assert total == pytest.approx(run(least_squares(optimizer=made(Adam))).last(TAG), rel=0.1)


def test_half_precision_weights_and_state(fit):
    def run(precision):
        module, callbacks = least_squares(optimizer=made(Adam, amsgrad=True)), [vp.GradientProxies(every_n_steps=2)]
        return fit(module, callbacks, DataLoader(regression(N, 1), 16), max_steps=4, precision=precision)[TAG]

    assert run("bf16-true") == pytest.approx(run("32-true"), rel=0.05)


def test_complex_and_sparse_parameters_equal_real_and_dense_ones(fit):
    def run(net, loss, optimizer):
        data = TensorDataset(torch.arange(N) % 5, regression(N, 1).tensors[1])
        module = Model(copy.deepcopy(net), lambda m, batch: F.mse_loss(loss(m.net, batch[0]), batch[1]), optimizer)
        return fit(module, [vp.GradientProxies(every_n_steps=2)], DataLoader(data, 16), max_steps=4)[TAG]

    table, pairs = nn.Embedding(5, 2), nn.Module()
    pairs.weight = nn.Parameter(torch.view_as_complex(table.weight.detach()))
    real = run(table, lambda net, x: net(x).prod(1), made(Adam))
    assert run(pairs, lambda net, x: net.weight[x].real * net.weight[x].imag, made(Adam)) == pytest.approx(real)
    dense = run(table, lambda net, x: net(x).prod(1), made(SGD, momentum=0.5))
    table.sparse = True
    assert run(table, lambda net, x: net(x).prod(1), made(SGD, momentum=0.5)) == pytest.approx(dense)


def test_training_and_the_optimizers_state_are_untouched(fit):
    def build():
        module = Model(mlp(norm=True, dropout=0.2), optimizer=made(Adam, weight_decay=0.1, amsgrad=True))
        module.unused = nn.Parameter(torch.ones(2))
        return module, DataLoader(blobs(N, 1), 16, shuffle=True)

    callbacks = [vp.GradientProxies(every_n_steps=1)]
    _, result = fit_with_and_without(fit, build, callbacks, max_steps=4, gradient_clip_val=0.1)
    assert list(result[TAG]) == [1, 2, 3, 4]


def test_a_resume_between_two_measurements_continues_the_sum(fit, tmp_path):
    def run(*callbacks, **options):
        callbacks = [vp.GradientProxies(every_n_steps=3), *callbacks]
        loader = DataLoader(regression(N, 1), 16)
        return fit(least_squares(optimizer=scheduled(AdamW)), callbacks, loader, max_epochs=2, **options)[TAG]

    whole = run(ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1), enable_checkpointing=True)
    assert run(ckpt_path=tmp_path / "epoch=0.ckpt") == {t: whole[t] for t in (5, 8)}


def test_a_checkpoint_without_the_sum_gives_none(tmp_path):
    result = replaying_fit(tmp_path, every_family(), ckpt_path=FIXTURES / "format_2.ckpt", max_epochs=2)
    assert TAG not in result.tags
    assert f"{TAG} is left out: it sums over all updates" in result.card


class OwnClipping(Model):
    def configure_gradient_clipping(self, optimizer, **settings):
        self.clip_gradients(optimizer, 0.1)


class Halves(L.Callback):
    def on_after_backward(self, trainer, module):
        for p in module.parameters():
            p.grad /= 2


def test_dropout_is_not_taken_for_a_callback_that_edits_the_gradient(fit):
    reads = L.pytorch.callbacks.LambdaCallback(on_after_backward=lambda *args: None)
    module, callbacks = Model(mlp(64, dropout=0.8)), [vp.GradientProxies(every_n_steps=2), reads]
    assert TAG in fit(module, callbacks, DataLoader(blobs(96, 1), 16, shuffle=True), max_steps=4).tags


@pytest.mark.parametrize(
    ("module", "wrap", "others", "reason"),
    [
        (least_squares(optimizer=made(RMSprop)), None, [], "and not RMSprop's"),
        (least_squares(optimizer=made(Lookalike)), None, [], "and not Lookalike's"),
        (OwnClipping(nn.Linear(5, 1), half_squared_error), None, [], "clips gradients in its own way"),
        (least_squares(), None, [Halves()], "is not that of the loss"),
        (least_squares(), Stream, [], "the size of the training set is not known"),
    ],
    ids=["another optimizer", "another step", "own clipping", "an edited gradient", "a stream"],
)
def test_it_is_withheld_with_a_reason_and_no_warning(fit, recwarn, module, wrap, others, reason):
    data = regression(N, 1)
    loader = DataLoader(wrap(data) if wrap else data, 16)
    result = fit(module, [vp.GradientProxies(every_n_steps=2), *others], loader, max_steps=4)
    assert TAG not in result.tags
    assert "vp_fluctuation/isotropic" in result.tags
    assert any(f"{TAG} is left out" in line and reason in line for line in result.card.splitlines())
    assert not [message for message in messages(recwarn) if TAG in message]
