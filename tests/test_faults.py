"""A diagnostic that fails, or a run that diverges, never costs the user the fit."""

import gc
import math

import lightning as L
import markdown
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import lightning_vp as vp
from tests.harness import Recorder, assert_identical, fit_with_and_without, flat
from tests.models import Model, blob_loaders, blobs, cross_entropy, mlp
from tests.setups import Unfreezes, trainable_only


def failing_at_perturbed_weights(error):
    """A module whose step raises in eval mode, at step 3, when its weights are not the training weights."""

    def moved(module):
        return module.trainer.global_step == 3 and not torch.equal(module.weight, module.net[0].weight)

    class Fails(Model):
        def on_train_batch_start(self, *args):
            self.weight = self.net[0].weight.detach().clone()

        def training_step(self, batch, batch_idx):
            loss = cross_entropy(self, batch)
            if not self.training and moved(self):
                raise error
            return loss

    return Fails(mlp(norm=True, dropout=0.3))


@pytest.mark.parametrize("error", [KeyError("<b>*odd*</b>"), torch.OutOfMemoryError("no memory")], ids=["error", "oom"])
def test_a_failing_diagnostic_is_reported_once_and_switched_off(fit, error):
    def build():
        return failing_at_perturbed_weights(error), *blob_loaders(64, shuffle=True)

    with pytest.warns(vp.DiagnosticFailure, match="`OutputSensitivity` failed") as caught:
        _, result = fit_with_and_without(fit, build, vp.diagnostics(every_n_steps=2), max_steps=8)
    assert sum(warning.category is vp.DiagnosticFailure for warning in caught) == 1
    assert list(result["vp_sharpness/isotropic"]) == [1]
    assert list(result["vp_deviation/isotropic"]) == [1, 3, 5, 7]
    assert type(error).__name__ in result.card
    assert "<b>" not in markdown.markdown(result.card)


def test_ctrl_c_in_a_probe_restores_everything_and_is_raised_again(fit):
    class Before(Recorder):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            self.state = snapshot(module)

        def on_exception(self, trainer, module, exception):
            self.exception, self.after = exception, snapshot(module)

    def snapshot(module):
        tensors = [*module.state_dict().values(), *(p.grad for p in module.parameters())]
        return flat(tensors), [m.training for m in module.modules()], torch.get_rng_state(), sorted(vars(module))

    recorder = Before()
    with pytest.raises(SystemExit):  # what Lightning turns Ctrl-C into
        fit(
            failing_at_perturbed_weights(KeyboardInterrupt()),
            [recorder, *vp.diagnostics(every_n_steps=2)],
            *blob_loaders(),
            max_steps=8,
        )
    assert isinstance(recorder.exception, KeyboardInterrupt)
    assert_identical(recorder.state, recorder.after)


def test_a_failing_schedule_leaves_the_others_running(fit):
    schedules = {"good": vp.Isotropic(), "bad": vp.Isotropic(lambda step: 1.0 if step < 2 else -1.0)}
    with pytest.warns(vp.DiagnosticFailure, match=r"'bad' failed.*sigma\(2\)"):
        result = fit(Model(mlp()), vp.diagnostics(schedules, every_n_steps=2), *blob_loaders(), max_steps=4)
    assert (list(result["vp_bound/bad"]), list(result["vp_bound/good"])) == ([1], [1, 3, 4])


def test_a_schedule_that_cannot_follow_an_unfreezing_does_not_end_the_fit(fit):
    callbacks = [Unfreezes(), *vp.diagnostics({"dense": vp.FixedGeometry(torch.eye(51))})]
    with pytest.warns(vp.DiagnosticFailure, match=r"Every diagnostic failed.*shape \(195, 195\)"):
        result = fit(Model(mlp(), optimizer=trainable_only), callbacks, *blob_loaders(), max_epochs=2)
    assert result.trainer.global_step == 12


def test_a_diverged_run_ends_normally_and_logs_only_finite_numbers(fit):
    def build():
        module = Model(mlp(activation=nn.ReLU), optimizer=lambda module: torch.optim.SGD(module.parameters(), lr=1e9))
        return module, *blob_loaders()

    schedules = {
        "a": vp.AdamLike(),
        "r": vp.LowRank(),
        "c": vp.CurvatureAware(every_n_steps=1),
        "p": vp.PrefixObservable(),
    }
    callbacks = [
        vp.PredictableCovariance(schedules, every_n_steps=1),
        vp.GradientProxies(every_n_steps=1),
        vp.OutputSensitivity(every_n_steps=1, curvature=True),
        vp.BatchAbnormality(every_n_steps=1, watch=True),
        vp.GradientDecomposition(every_n_steps=1),
    ]
    _, result = fit_with_and_without(fit, build, callbacks, max_steps=8)
    assert math.isnan(result.last("loss"))
    assert all(math.isfinite(value) for values in result.ours().values() for value in values.values())
    assert max(result["vp_loss/heldout"]) < 6
    assert max(result["vp_information/a"]) < 6
    assert "not finite" in result.card


@pytest.mark.parametrize(
    "fault", ["repaired by the module", "repaired by a callback", "repaired by a LambdaCallback", "diverges"]
)
def test_a_non_finite_gradient_between_measurements_adds_no_noise(fit, fault):
    def loss(module, batch):
        """At step 3 the largest tensor gets a NaN gradient. In a run that diverges, all do."""
        weight, value = module.net[0].weight, cross_entropy(module, batch)
        if module.global_step != 3:
            return value
        return value * math.nan if fault == "diverges" else value + (weight - weight.detach()).square().sum().sqrt()

    def repair(*args):
        module.net[0].weight.grad.nan_to_num_()

    hooks = {"on_before_optimizer_step": repair}
    module = type("Module", (Model,), hooks if fault == "repaired by the module" else {})(mlp(), loss)
    other = type("Other", (L.Callback,), hooks if fault == "repaired by a callback" else {})()
    other = L.pytorch.callbacks.LambdaCallback(**hooks) if fault == "repaired by a LambdaCallback" else other
    covariance = vp.PredictableCovariance({"s": vp.Isotropic(1.0)}, every_n_steps=100)
    result = fit(module, [covariance, other], *blob_loaders(), max_steps=10)
    counted = result.last("vp_accumulated_trace/s") / result.last("vp_trace/s")
    assert counted == (3 if fault == "diverges" else 9)


@pytest.mark.parametrize("fault", ["no loss", "non-finite gradient"])
@pytest.mark.parametrize("at", [0, 2])
def test_an_update_without_a_usable_gradient_adds_nothing(fit, fault, at):
    class Faulty(Model):
        def training_step(self, batch, batch_idx):
            loss = cross_entropy(self, batch)
            return loss if batch_idx != at else None if fault == "no loss" else loss * math.inf

        def configure_gradient_clipping(self, optimizer, *args, **kwargs):
            if self.global_step == at:
                optimizer.zero_grad()

    result = fit(
        Faulty(mlp()), vp.diagnostics({"s": vp.AdamLike(0.1, 0.5)}, every_n_steps=1), *blob_loaders(), max_steps=5
    )
    trace, total = result["vp_trace/s"], result["vp_accumulated_trace/s"]
    assert trace[at + 1] == trace[at] != trace[at + 2]
    assert total[5] == pytest.approx(sum(trace[t] for t in range(5) if t != at))
    assert list(result["vp_deviation/s"]) == list(result["vp_abnormality/batch"]) == [t for t in range(5) if t != at]
    assert 5 in result["vp_information/s/sgd_proxy"]


def test_memory_is_flat_and_nothing_stays_attached_between_batches(fit):
    class Census(L.Callback):
        def __init__(self):
            self.bytes, self.attributes = {}, set()

        def on_train_batch_end(self, trainer, module, *args):
            hooks = [(m._forward_hooks, m._forward_pre_hooks) for m in module.modules()]
            self.attributes.add(repr([sorted(vars(module)), hooks, [p._backward_hooks for p in module.parameters()]]))
            if trainer.global_step in (20, 220):
                gc.collect()
                tensors = (x for x in gc.get_objects() if type(x) is torch.Tensor)
                self.bytes[trainer.global_step] = sum(x.numel() * x.element_size() for x in tensors)

    plain, census = Census(), Census()
    loaders = DataLoader(blobs(32, 1), 16), DataLoader(blobs(100, 2), 50)
    fit(Model(mlp()), [plain], *loaders, max_steps=1)
    callbacks = [
        *vp.diagnostics({"r": vp.LowRank()}, every_n_steps=1),
        vp.SkipSGD(heldout="val", threshold=0.3, patience=1000),
    ]
    callbacks[2] = vp.OutputSensitivity(every_n_steps=1, draws=1)
    result = fit(Model(mlp()), [*callbacks, census], *loaders, max_steps=220, limit_val_batches=0)
    assert 0 < result.last("vp_skip/count") < 220
    assert census.bytes[220] <= census.bytes[20] + 1000
    assert census.attributes == plain.attributes


def test_steps_that_are_accounted_for_in_bulk_equal_those_taken_one_by_one(fit):
    """With constant schedules alone, unmeasured steps wait in a backlog. An adaptive one prevents that."""

    class Gaps(Model):
        def training_step(self, batch, batch_idx):
            return None if batch_idx == 2 else cross_entropy(self, batch)

    def run(**others):
        schedules, references = {"s": vp.Isotropic(0.01), **others}, {"s": vp.Isotropic(0.02)}
        callbacks = [
            vp.PredictableCovariance(schedules, references=references, every_n_steps=100),
            *vp.diagnostics(every_n_steps=100)[1:],
        ]
        return fit(Gaps(mlp()), callbacks, *blob_loaders(), max_steps=204, limit_val_batches=0)

    bulk, single = run(), run(other=vp.AdaptiveScalar())
    assert bulk.last("vp_accumulated_trace/s") == pytest.approx(170 * bulk.last("vp_trace/s"))
    for tag, values in bulk.ours().items():
        assert values == pytest.approx(single[tag], rel=1e-6), tag
