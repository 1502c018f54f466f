"""The dashboard, the run card, and the calls that read runs back."""

import math
import re
from html import unescape
from pathlib import Path

import markdown
import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader

import lightning_vp as vp
from lightning_vp.callbacks import data_findings
from lightning_vp.reporting import progress, remarks
from lightning_vp.reporting.layout import layout_for
from lightning_vp.reporting.writer import Writer
from tests import algebra
from tests.harness import CATALOGUE, assert_identical
from tests.models import Model, blob_loaders, blobs, least_squares, mlp, poisoned, regression

DEFAULT_FIGURES = {
    "0_overview",
    "1_perturbation_scale",
    "2_gradient_deviation",
    "3_gradient_sensitivity",
    "5_flatness",
    "7_summary_against_gap",
    "8_terms",
    "loss_distribution",
    "rate_function",
    "abnormality_law",
}
ODD_NAME = "_a.b* <i>$x^$ [1](2) |{}"


def events(result):
    return EventAccumulator(result.trainer.logger.log_dir, {"histograms": 0}).Reload()


def figure_names(result):
    return {tag.removeprefix("vp_figures/") for tag in events(result).Tags()["images"]}


def test_the_default_dashboard(fit, capsys):
    result = fit(Model(mlp()), vp.diagnostics(every_n_steps=2), *blob_loaders(), max_steps=4, figures=True)
    assert figure_names(result) == DEFAULT_FIGURES
    histogram = events(result).Histograms("vp_losses/heldout")[-1].histogram_value
    assert histogram.num == sum(histogram.bucket) == 128
    assert histogram.sum / 128 == pytest.approx(result.last("vp_loss/heldout"))
    assert "custom_scalars__config__" in events(result).Tags()["tensors"]
    assert "Training is stable" in capsys.readouterr().out


def test_optional_figures_and_names_that_look_like_markup(fit):
    callbacks = [
        vp.PredictableCovariance({ODD_NAME: vp.AdamLike()}, scales=[2]),
        vp.GradientProxies(by_layer=True),
        vp.OutputSensitivity(curvature=True),
        vp.BatchAbnormality(),
    ]
    result = fit(Model(mlp()), callbacks, *blob_loaders(), max_steps=3, figures=True)
    assert figure_names(result) == DEFAULT_FIGURES | {"4_covariance_cost", "6_curvature", "trade_off", "layers"}
    html = markdown.markdown(result.card, extensions=["tables"])
    assert not re.search("<(i|em|a) ?", html)
    assert f"Schedule {ODD_NAME}:" in unescape(re.sub("</?code>", "", html))
    kind, patterns = layout_for(CATALOGUE, result.tags)["2. Is the minimum sharp?"]["Sharpness"]
    matched = {tag for tag in result.tags for pattern in patterns if re.match(pattern, tag)}
    assert (kind, matched) == ("Multiline", {f"vp_sharpness/{ODD_NAME}", f"vp_sharpness/{ODD_NAME}_x2"})


def test_another_logger_gets_files(fit, tmp_path):
    logger = CSVLogger(tmp_path / "runs [a]*")
    fit(Model(mlp()), vp.diagnostics(), *blob_loaders(), max_steps=3, logger=logger, figures=True)
    folder = Path(logger.log_dir, "lightning_vp")
    assert {path.stem for path in folder.glob("*.png") if path.read_bytes()[1:4] == b"PNG"} == DEFAULT_FIGURES - {
        "0_overview"
    } | {"overview"}
    assert "### Findings" in (folder / "run_card.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("values", [[], [math.nan], [math.inf, 1.0], [2.0, 2.0], [1e300]])
def test_histograms_of_unusable_input(fit, values):
    result = fit(Model(mlp()), [], *blob_loaders(), max_steps=1)
    Writer(result.trainer, CATALOGUE).histogram("h", torch.tensor(values, dtype=torch.float64), 0)
    result.trainer.logger.finalize("success")
    finite = sum(abs(value) < 1e38 for value in values)
    assert events(result).Tags()["histograms"] == ["h"] * bool(finite)


@pytest.mark.parametrize("enabled", [True, False])
def test_a_long_measurement_shows_progress_only_beside_a_progress_bar(fit, capsys, monkeypatch, enabled):
    monkeypatch.setattr(progress, "_FIRST_AFTER", 0.0)
    fit(Model(mlp()), vp.diagnostics(every_n_steps=2), *blob_loaders(), max_steps=2, enable_progress_bar=enabled)
    assert ("measuring step 1:" in capsys.readouterr().out) == enabled


@pytest.mark.parametrize(("last", "verdict"), [(1.1, "shows no clear change"), (2.0, "rose"), (0.2, "fell")])
def test_a_trend_is_claimed_only_where_the_bands_are_apart(last, verdict):
    offsets = {"vp_sharpness/s": 0, "vp_bands/sharpness/s/lower": -0.1, "vp_bands/sharpness/s/upper": 0.1}
    curves = {tag: vp.Curve([0, 1, 2], [1 + x, 1 + x, last + x]) for tag, x in offsets.items()}
    (sentence,) = remarks.sharpness(curves, 2)
    assert f"is {last:.3g} ± 0.1 (95%), and {verdict}" in sentence


@pytest.mark.parametrize(
    ("count", "least", "bad"), [(0, None, False), (50, -5, False), (100, -5, True), (1, -9, True), (1, -math.inf, True)]
)
def test_bad_data_is_claimed_only_beyond_chance(count, least, bad):
    curves, omitted = {"vp_watch/count": vp.Curve([0], [count])}, {"vp_watch/log10_p": least == -math.inf}
    if least and math.isfinite(least):
        curves["vp_watch/log10_p"] = vp.Curve([0], [least])
    assert data_findings.batches(curves, omitted.get, 64 / 2048, 10_000, 1e-3).verdict == (
        "abnormal" if bad else "none"
    )


def test_a_bound_from_a_negative_sum_is_not_quoted():
    (sentence,) = remarks.bound({"vp_bound/s": vp.Curve([0], [0.25]), "vp_information/s": vp.Curve([0], [-3.0])}, 0)
    assert "lost in the noise" in sentence
    assert "0.25" not in sentence


def test_memorised_batches_are_not_shown_as_bad_data(fit):
    loaders = DataLoader(blobs(64, 1, spread=3.0), 32), DataLoader(blobs(256, 2, spread=3.0), 64)
    result = fit(Model(mlp(64)), vp.diagnostics(every_n_steps=60), *loaders, max_steps=300, limit_val_batches=0)
    assert result.last("vp_abnormality/log10_p") < -3
    ((_, (pattern,)),) = layout_for(CATALOGUE, result.tags)["3. Is the data bad?"].values()
    (shown,) = (tag for tag in result.tags if re.match(pattern, tag))
    assert min(result[shown].values()) > -1
    assert result.run.findings["batches"].verdict == "unclear"
    assert "only 5 were tested" in result.card
    assert f"The bound (isotropic) is {float(format(result.last('vp_bound/isotropic'), '.2g')):,g}." in result.card


def test_a_measured_batch_with_wrong_labels_is_reported_without_the_watch(fit):
    train = DataLoader(poisoned(blobs(64 * 100, 1, spread=0.6), 64, [79], count=16), 64)
    callbacks = [vp.BatchAbnormality(every_n_steps=20)]
    result = fit(Model(mlp()), callbacks, train, DataLoader(blobs(2048, 2, spread=0.6), 256), max_epochs=1)
    assert "Some batches are abnormal: 1 of 5 measured batches" in result.card


@pytest.mark.parametrize(("train", "verdict"), [(1.0, "abnormal"), (1.3, "unclear")])
def test_batches_are_not_abnormal_for_what_the_whole_training_set_shares(train, verdict):
    values = {"vp_loss/heldout": 1.0, "vp_loss/train": train, "vp_loss/batch": 1.4, "vp_abnormality/log10_p/high": -4}
    curves = {tag: vp.Curve([1, 2, 3], [value] * 3) for tag, value in values.items()}
    assert data_findings.batches(curves, lambda tag: 0, 64 / 2048, 3, None).verdict == verdict


def test_comparing_runs(fit, tmp_path):
    first, second = (fit(Model(mlp(width)), vp.diagnostics(), *blob_loaders(), max_steps=3) for width in (4, 8))
    figure = vp.compare_runs({"narrow": first.trainer.logger.log_dir, ODD_NAME: second.run})
    assert [axes.get_ylabel() for axes in figure.axes] == [
        "Held-out loss",
        "Held-out minus training loss",
        "Abnormality of the training set",
        "Sharpness",
    ]
    assert [list(line.get_ydata()) for line in figure.axes[1].lines] == [
        list(r["vp_loss/gap"].values()) for r in (first, second)
    ]
    assert len(figure.legends[0].texts) == 2
    figure.savefig(tmp_path / "comparison.pdf")
    with pytest.raises(ValueError, match=r"No run has the tag 'typo'.*vp_loss/gap"):
        vp.compare_runs([first.trainer.logger.log_dir], ["typo"])
    with pytest.raises(FileNotFoundError, match=r"Pass one run's folder, such as .*version_0"):
        vp.read_run(Path(first.trainer.logger.log_dir).parent)


def test_diagnosing_a_module_without_fitting_it():
    module, train, heldout = least_squares(), regression(64, 1), regression(64, 2, scale=1.5)
    module.freeze()
    before = [torch.get_rng_state(), [p.clone() for p in module.parameters()], sorted(vars(module))]
    figures = vp.diagnose(
        module, DataLoader(train, 16, shuffle=True), DataLoader(heldout, 16), sigma=0.1, draws=30, train_samples=64
    )
    assert_identical(before, [torch.get_rng_state(), list(module.parameters()), sorted(vars(module))])
    assert (module.training, module.net.weight.requires_grad) == (False, False)
    weights = torch.cat([module.net.weight[0], module.net.bias]).numpy()
    train, heldout = algebra.Quadratic(*train.tensors), algebra.Quadratic(*heldout.tensors)
    expected = algebra.abnormality(heldout.losses(weights), train.losses(weights).mean())
    assert figures["vp_abnormality/dataset"] == pytest.approx(expected, rel=1e-5)
    assert figures["vp_hessian/top_eigenvalue"] == pytest.approx(np.linalg.eigvalsh(train.hessian)[-1], rel=1e-4)
    # Hutchinson's variance is twice the squared off-diagonal of each batch's Hessian, which is about 30/16 here.
    error = 4 * 0.01 * math.sqrt(2 * 30 / 16 / (4 * 30))
    assert figures["vp_curvature/isotropic/train"] == pytest.approx(0.01 * train.hessian.trace(), abs=error)
    assert 0 < figures["vp_curvature/isotropic/train/stderr"] < error / 2


def test_diagnosing_inside_inference_mode():
    module, loaders = Model(mlp()), blob_loaders()
    expected = vp.diagnose(module, *loaders)
    with torch.inference_mode():
        assert vp.diagnose(module, *loaders) == expected


def test_diagnosing_a_checkpoint(fit, tmp_path):
    trained = fit(Model(mlp(norm=True)), [vp.BatchAbnormality()], *blob_loaders(), max_steps=6)
    trained.trainer.save_checkpoint(tmp_path / "trained.ckpt")
    module = Model(mlp(norm=True))
    figures = vp.diagnose(module, DataLoader(blobs(96, 1), 16), blob_loaders()[1], ckpt_path=tmp_path / "trained.ckpt")
    assert figures["vp_loss/gap"] == pytest.approx(trained.last("vp_loss/gap"), rel=1e-4)
    assert_identical(module.state_dict(), Model(mlp(norm=True)).state_dict())
