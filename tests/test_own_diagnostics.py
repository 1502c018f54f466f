"""Diagnostics that are written outside the package, beginning with the manual's."""

import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader

import lightning_vp as vp
from tests import algebra
from tests.harness import Recorder, assert_identical, fit_with_and_without
from tests.models import Model, blob_loaders, least_squares, mlp, regression

PAGE = (Path(__file__).parents[1] / "docs" / "extending.md").read_text(encoding="utf-8")
exec(re.search(r"```python\n(.*?)\nstop = ", PAGE, re.DOTALL)[1], names := {})
LongerStep = names["LongerStep"]


def loaders():
    return DataLoader(regression(64, 1), 16), DataLoader(regression(32, 2), 16)


def test_its_figure_is_the_closed_form_and_has_its_chart(fit):
    recorder = Recorder()
    result = fit(least_squares(), [LongerStep(every_n_steps=1), recorder], *loaders(), max_steps=6)
    for step, value in result["step/gain"].items():
        batch, move = algebra.Quadratic(*recorder.batches[step][0]), -0.1 * recorder.gradients[step]
        once, twice = (batch.losses(recorder.weights[step] + k * move).mean() for k in (1, 2))
        assert value == pytest.approx(once - twice, rel=1e-4)
    assert len(result["step/gain"]) == 6
    layout = EventAccumulator(result.trainer.logger.log_dir).Reload().Tensors("custom_scalars__config__")[-1]
    assert b"Gain from a doubled step" in layout.tensor_proto.string_val[0]


def test_it_leaves_training_and_the_other_figures_alone(fit):
    def build():
        return Model(mlp(norm=True, dropout=0.3)), *blob_loaders(shuffle=True)

    callbacks = [LongerStep(every_n_steps=1), *vp.diagnostics(every_n_steps=2)]
    beside = fit(build()[0], callbacks, *build()[1:], max_steps=6)
    _, alone = fit_with_and_without(fit, build, callbacks[1:], max_steps=6)
    assert alone.ours() == beside.ours()
    assert_identical(*([x.module.state_dict(), x.streams] for x in (alone, beside)))


def test_early_stopping_on_its_tag(fit):
    stop = EarlyStopping("step/gain", stopping_threshold=0.01, patience=100)
    dense = fit(least_squares(), [LongerStep(every_n_steps=1)], *loaders(), max_epochs=20)["step/gain"]
    result = fit(least_squares(), [LongerStep(), stop], *loaders(), max_epochs=20)
    expected = next(step for step in range(3, 80, 4) if dense[step] < 0.01)
    assert 4 < result.trainer.global_step == expected + 1 < 80


def test_its_state_continues_across_a_resume(fit, tmp_path):
    def run(*others, **options):
        return fit(least_squares(), [LongerStep(every_n_steps=1), *others], *loaders(), max_epochs=3, **options)

    whole = run(ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1), enable_checkpointing=True)
    resumed = run(ckpt_path=tmp_path / "epoch=0.ckpt")
    assert whole["step/too_short"][3] > 0
    assert resumed["step/too_short"] == {step: x for step, x in whole["step/too_short"].items() if step >= 4}


class Shrunk(vp.Diagnostic):
    """The held-out loss at a multiple of the weights, by batch."""

    needs = vp.Needs(batches=True)

    def __init__(self, factor, **shared):
        super().__init__(**shared)
        self.factor, self.tags = factor, [vp.Tag(f"shrunk/{factor}", band=True)]

    def meter(self, context):
        return ShrunkMeter(self, context)


class ShrunkMeter(vp.Meter):
    def __init__(self, callback, context):
        super().__init__(context)
        self.factor, self.sample = callback.factor, context.sample("heldout")

    def measure(self, moment):
        offset = (self.factor - 1) * moment.weights(self.context.space)
        losses = [moment.loss(self.context.probe, [piece], offset) for piece in self.sample.pieces]
        moment.scalars[f"shrunk/{self.factor}"] = vp.Estimate.of(losses)


def test_several_with_one_base_class_run_side_by_side(fit):
    class Norm(LongerStep):
        tags = (vp.Tag("own/norm", at_update=True),)

        def meter(self, context):
            measure = {"measure": lambda self, moment: moment.scalars.update({"own/norm": moment.update.norm()})}
            return type("NormMeter", (vp.Meter,), measure)(context)

    recorder = Recorder()
    callbacks = [LongerStep(), Norm(every_n_steps=4), Shrunk(0.5), Shrunk(2), recorder]
    result = fit(least_squares(), callbacks, *loaders(), max_steps=4)
    assert "step/gain" in result.tags
    assert result.last("own/norm") == pytest.approx(np.linalg.norm(recorder.gradients[3]))
    for factor in (0.5, 2):
        expected = algebra.Quadratic(*regression(32, 2).tensors).losses(factor * recorder.weights[4]).mean()
        assert result[f"shrunk/{factor}"][4] == pytest.approx(expected, rel=1e-5)
        assert result.last(f"vp_bands/shrunk/{factor}/lower") < expected


def test_one_that_needs_noise_gets_it_without_a_covariance_callback(fit):
    class Trace(vp.Diagnostic):
        needs, tags = vp.Needs(noise_draws=1), (vp.Tag("own/trace"),)

        def meter(self, context):
            measure = {"measure": lambda self, m: m.scalars.update({"own/trace": m.geometries[0].accumulated_trace()})}
            return type("TraceMeter", (vp.Meter,), measure)(context)

    own, built_in = (fit(least_squares(), [x], *loaders(), max_steps=4) for x in (Trace(), vp.PredictableCovariance()))
    assert own.last("own/trace") == built_in.last("vp_accumulated_trace/isotropic") > 0


def test_mistakes_are_explained(fit):
    with pytest.raises(vp.SetupError, match=r"2 callbacks declare the tag 'step/gain'"):
        fit(
            least_squares(),
            [LongerStep(), type("Twin", (LongerStep,), {"tags": LongerStep.tags})()],
            *loaders(),
            max_steps=1,
        )
    with pytest.warns(vp.DiagnosticFailure, match=r"must declare `needs = Needs\(batches=True\)`"):
        result = fit(least_squares(), [type("Bare", (LongerStep,), {"needs": vp.Needs()})()], *loaders(), max_steps=2)
    assert torch.isfinite(result.module.net.weight).all()


def own(needs=None, tags=None, **methods):
    """Return a diagnostic whose meter has these methods."""
    meter = type("OwnMeter", (vp.Meter,), {"measure": lambda self, moment: None} | methods)
    declared = {"needs": needs or vp.Needs(batches=True), "tags": tags or (vp.Tag("own/x", at_update=True),)}
    return type("Own", (vp.Diagnostic,), declared | {"meter": lambda self, context: meter(context)})(every_n_steps=2)


def logs(value, tag="own/x"):
    return {"measure": lambda self, moment: moment.scalars.update({tag: value})}


def noisy_model():
    return Model(mlp(norm=True, dropout=0.3)), *blob_loaders(shuffle=True)


def test_a_meter_that_draws_and_runs_the_module_itself_leaves_training_alone(fit):
    def draw(self, *arguments):
        torch.rand(3), np.random.rand(), random.random()

    def measure(self, moment):
        offset = 0.01 * torch.randn(self.context.space.size, device=moment.device)
        inputs, _ = moment.passes(self.context.probe, train=True).placed(moment.update.batches[0], offset)
        moment.scalars["own/x"] = self.context.trainer.lightning_module.net(inputs).mean()

    hooks = dict.fromkeys(("observe", "count", "conclude", "finish"), draw)
    plain, result = (
        fit(module, callbacks, *data, max_steps=6)
        for callbacks in ([], [own(measure=measure, **hooks)])
        for module, *data in [noisy_model()]
    )
    assert_identical(*([x.module.state_dict(), x.streams] for x in (plain, result)))
    assert list(result["own/x"]) == [1, 3, 5]


def overwrites(self, moment):
    moment.scalars = {"own/x": moment.update.norm().mul_(0)}
    self.context.sample("heldout").pieces.pop()


MISTAKES = {
    "value of 'own/x' must be a number.* shape \\(3,\\)": logs(torch.ones(3)),
    "value of 'own/x' must be a number.* but got str": logs("1"),
    "logs 'vp_loss/heldout' without declaring": logs(0.0, "vp_loss/heldout"),
    "histogram 'h' must be a tensor": {"measure": lambda self, moment: moment.histograms.update(h=[1.0])},
    "must put its figures into": {"measure": lambda self, moment: {"own/x": 1.0}},
    "`moment.skipped` may be set only": {"observe": lambda self, moment: setattr(moment, "skipped", True)},
    r"must declare `Needs\(training_loss=True": {"measure": lambda self, moment: moment.update.loss()},
    "no gradient without batches": {"measure": lambda self, moment: moment.passes(self.context.probe).gradient([])},
    "`cost` must be a number": {"cost": "1"},
    r"`findings` must give pairs": {"findings": lambda self, curves: ["text"]},
    r"for state_dict\(\)\['mean'\], but got float64": {"state_dict": lambda self: {"mean": np.float64(1)}},
    r"in test_own_diagnostics.py, line \d+.*`at_update=True`": {
        "measure": lambda self, moment: moment.scalars.update({"own/x": moment.update.norm()}),
        "tags": (vp.Tag("own/x"),),
    },
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named_and_costs_nothing_else(fit, tmp_path, message):
    def run(*others):
        module, *data = noisy_model()
        return fit(module, [*others, *vp.diagnostics(every_n_steps=2, figures=False)], *data, max_steps=4)

    with pytest.warns(vp.DiagnosticFailure, match=f"`Own` failed.*{message}"):
        beside = run(own(**MISTAKES[message]))
    alone = run()
    assert beside.ours() == alone.ours()
    assert_identical(beside.module.state_dict(), alone.module.state_dict())
    beside.trainer.save_checkpoint(tmp_path / "last.ckpt")
    saved = torch.load(tmp_path / "last.ckpt", weights_only=True)["lightning_vp"]
    assert "onset" in saved["trajectories"][0]["meters"]["BatchAbnormality"]


def test_what_a_meter_does_to_its_copies_reaches_no_other(fit):
    first = own(measure=overwrites)
    first.turn = -1
    beside, alone = (
        fit(least_squares(), [*others, *vp.diagnostics(every_n_steps=2)], *loaders(), max_steps=4)
        for others in ([first], [])
    )
    assert beside["own/x"] == {1: 0, 3: 0}
    assert beside.ours() == alone.ours()


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"tags": ("own/x",)}, "must be a `vp.Tag`"),
        ({"tags": vp.Tag("own/x")}, "list or tuple"),
        ({"tags": (vp.Tag("own/x", chart="text"),)}, r"\(question, title\)"),
        ({"needs": vp.Needs(sample_indices=True)}, "Add `batches=True`"),
        ({"__init__": lambda self: None}, r"must call `super\(\).__init__"),
        ({"meter": vp.Diagnostic.meter}, "must define `meter"),
    ],
)
def test_wrong_declarations_are_refused(fit, declared, message):
    with pytest.raises(vp.SetupError, match=message):
        fit(least_squares(), [type("Wrong", (LongerStep,), declared)()], *loaders(), max_steps=1)


def test_the_training_loss_is_the_mean_also_over_a_short_last_update(fit):
    recorder = Recorder()
    measure = {"observe": lambda self, moment: moment.scalars.update({"own/x": moment.update.loss()})}
    callbacks = [own(vp.Needs(training_loss=True), **measure), recorder]
    result = fit(least_squares(), callbacks, *loaders(), max_epochs=1, accumulate_grad_batches=3)
    for step in (0, 1):
        means = [algebra.Quadratic(*batch).losses(recorder.weights[step]).mean() for batch in recorder.batches[step]]
        assert len(means) == (3, 1)[step]
        assert result["own/x"][step] == pytest.approx(np.mean(means), rel=1e-5)


def test_draws_of_the_noise_have_its_covariance_at_each_scale(fit):
    def measure(self, moment):
        draws = [moment.noise(draw)["isotropic_x2"].square().sum().item() for draw in range(2000)]
        moment.scalars["own/x"] = vp.Estimate.of(draws)

    callbacks = [
        own(vp.Needs(noise_draws=1), measure=measure),
        vp.PredictableCovariance({"isotropic": vp.Isotropic(0.1)}, scales=[2]),
    ]
    result = fit(module := least_squares(), callbacks, *loaders(), max_steps=4)
    dimension = sum(p.numel() for p in module.parameters())
    assert result["own/x"][3] == pytest.approx(3 * dimension * 0.2**2, rel=0.05)
