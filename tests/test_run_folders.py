"""Every run has a folder that can be read back: during the fit, after an error, and with any logger."""

import csv
import re
import subprocess
import sys
from html import unescape
from pathlib import Path

import markdown
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import lightning_vp as vp
from lightning_vp.reporting import report
from lightning_vp.reporting.overview import overview
from lightning_vp.reporting.run_card import as_text
from tests.harness import run_fit
from tests.models import Model, blob_loaders, mlp

LOGGERS = pytest.mark.parametrize("logger", [TensorBoardLogger, CSVLogger])


class At(Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step:
            self.result = self.action(trainer)


@LOGGERS
def test_a_running_fit_can_be_read_and_has_its_overview(fit, tmp_path, logger):
    def read(trainer):
        return vp.read_run(trainer.log_dir), Path(trainer.log_dir, "lightning_vp", "overview.png").exists()

    early, late = At(21, read), At(101, read)
    callbacks = [early, late, vp.BatchAbnormality(every_n_steps=20)]
    fit(Model(mlp()), callbacks, *blob_loaders(), max_steps=104, logger=logger(tmp_path), figures=True)
    assert [x.result[0].findings["memorisation"].values["step"] for x in (early, late)] == [19, 99]
    assert late.result[0].scalars["vp_loss/gap"].steps == [19, 39, 59, 79, 99]
    assert (early.result[1], late.result[1]) == (False, True)


@LOGGERS
@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_findings_and_images_are_written_after_an_error(fit, tmp_path, logger, error):
    def fail(trainer):
        raise error

    callbacks = [At(30, fail), *vp.diagnostics(every_n_steps=2)]
    with pytest.raises(SystemExit if error is KeyboardInterrupt else error):
        fit(Model(mlp()), callbacks, *blob_loaders(), max_steps=99, logger=logger(tmp_path), figures=True)
    run = vp.read_run(folder := Path(callbacks[1].folder))
    assert (run.findings["memorisation"].values["step"], set(run.samples["visits"])) == (29, {5})
    assert f"{error.__name__} ended the fit" in (folder / "run_card.md").read_text(encoding="utf-8")
    assert (folder / "overview.png").read_bytes()[1:4] == b"PNG"
    if logger is TensorBoardLogger:
        assert min(EventAccumulator(str(folder.parent)).Reload().Tags()["images"]) == "vp_figures/0_overview"


def test_the_csv_logger_gives_the_run_that_tensorboard_gives(fit, tmp_path):
    loggers = TensorBoardLogger(tmp_path / "board"), CSVLogger(tmp_path / "csv")
    fit(Model(mlp()), vp.diagnostics(every_n_steps=2), *blob_loaders(), max_steps=18, logger=loggers)
    board, ours = (vp.read_run(logger.log_dir) for logger in loggers)
    assert (ours.findings, ours.samples, ours.texts) == (board.findings, board.samples, board.texts)
    for tag in board.scalars.keys() - {"hp_metric"}:
        assert ours.scalars[tag].steps == board.scalars[tag].steps, tag
        assert ours.scalars[tag].values == pytest.approx(board.scalars[tag].values, rel=1e-6), tag
    assert "&#" not in ours.texts["vp_run_card"]


def two_runs(folder, make_logger):
    """Return each run's logger and callback."""
    for steps in (4, 6):
        logger, callback = make_logger(), vp.BatchAbnormality(every_n_steps=2)
        run_fit(folder, Model(mlp()), [callback], *blob_loaders(), max_steps=steps, logger=logger, figures=steps == 6)
        yield logger, callback, steps
        assert vp.read_run(callback.folder).scalars["vp_loss/gap"].steps[-1] == steps


def with_wandb(folder):
    import wandb
    from lightning.pytorch.loggers import WandbLogger

    folders = []
    for logger, callback, _ in two_runs(folder, lambda: WandbLogger(save_dir=folder, offline=True)):
        media = Path(logger.experiment.dir, "media")
        wandb.finish()
        folders.append(callback.folder)
    assert list(media.glob("images/vp_figures/0_overview*.png"))
    assert any("Training is stable" in path.read_text() for path in media.glob("table/vp_run_card*"))
    assert len(set(vp.compare_runs(folders).table["heldout_loss"])) == 2


def with_mlflow(folder):
    from lightning.pytorch.loggers import MLFlowLogger

    options = {"tracking_uri": f"sqlite:///{folder}/runs.db", "artifact_location": f"{folder}/artifacts"}
    runs = list(two_runs(folder, lambda: MLFlowLogger(**options)))
    logger = runs[-1][0]
    stored = {Path(x.path).name for x in logger.experiment.list_artifacts(logger.run_id, "lightning_vp")}
    assert stored >= {"0_overview.png", "run_card.md"}
    assert len(set(vp.compare_runs([callback.folder for _, callback, _ in runs]).table["heldout_loss"])) == 2


@pytest.mark.parametrize("check", ["with_wandb", "with_mlflow"])
def test_a_logger_that_takes_images_and_text_gets_them_offline(tmp_path, monkeypatch, check):
    """Each keeps threads and handlers for the life of its process, so it gets one of its own."""
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    for name, value in {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}.items():
        monkeypatch.setenv(name, value)
    script = f"import sys, {__name__} as tests; tests.{check}(sys.argv[1])"
    command = [sys.executable, "-W", "error:lightning_vp", "-c", script, tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


@settings(max_examples=500, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*"*_[]()<>&#;\\|~!:/ab ", "<b>", "&amp;", "**", "](x)", "<a href=x>"]), max_size=12))
def test_any_text_is_shown_as_it_was_written(pieces):
    text = " ".join(f"Name {''.join(pieces)}".split())
    html = markdown.markdown(as_text(text), extensions=["tables"])
    assert set(re.findall(r"</?(\w+)", html)) <= {"p", "code"}
    assert unescape(re.sub("</?(code|p)>", "", html)) == text


def test_the_table_of_runs(fit, tmp_path):
    results = [
        fit(Model(mlp(width)), vp.diagnostics(every_n_steps=2), *blob_loaders(), max_steps=8) for width in (4, 8)
    ]
    names = ["=HYPERLINK(1)", 'a, "b" | <i>']
    comparison = vp.compare_runs({name: result.trainer.log_dir for name, result in zip(names, results, strict=True)})
    for place, result in enumerate(results):
        row, finding = {name: x[place] for name, x in comparison.table.items()}, result.run.findings["memorisation"]
        expected = [finding.values[name] for name in ("heldout", "heldout_error", "gap", "gap_error", "best_step")]
        columns = ("heldout_loss", "heldout_loss_error", "gap", "gap_error", "best_step")
        assert [row[name] for name in columns] == pytest.approx(expected, abs=1e-6)
        assert (row["run"], row["memorisation"]) == (names[place], finding.verdict)
    assert markdown.markdown(str(comparison), extensions=["tables"]).count("<td>") == 2 * 10
    comparison.to_csv(tmp_path / "runs.csv")
    assert [row["run"] for row in csv.DictReader((tmp_path / "runs.csv").open())] == ["'=HYPERLINK(1)", names[1]]


@LOGGERS
def test_a_resume_from_an_earlier_step_drops_what_it_abandoned(fit, tmp_path, logger):
    def run(steps, *others, **options):
        callbacks, into = [vp.BatchAbnormality(every_n_steps=4), *others], logger(tmp_path, "run", 0)
        fit(
            Model(mlp()), callbacks, *blob_loaders(), max_steps=steps, logger=into, enable_checkpointing=True, **options
        )
        return vp.read_run(callbacks[0].folder)

    run(30, ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=6, save_top_k=-1))
    assert run(14, ckpt_path=tmp_path / "step=6.ckpt").scalars["vp_loss/heldout"].steps == [3, 7, 11, 14]


def test_a_fit_without_a_table_does_not_show_the_last_ones(fit, tmp_path):
    for callback, samples in ((vp.BatchAbnormality(), 96), (vp.OutputSensitivity(), 0)):
        fit(Model(mlp()), [callback], *blob_loaders(), max_epochs=1, logger=CSVLogger(tmp_path, version=0))
        assert len(vp.read_run(callback.folder).samples.get("index", ())) == samples


def test_with_two_optimizers_the_table_follows_the_most_serious_finding():
    scalars = {f"vp_loss/heldout/optimizer_{k}": vp.Curve([5], [k + 0.5]) for k in (0, 1)}
    findings = {"memorisation": vp.Finding("memorisation", "harmful", "", values={"optimizer": 1})}
    assert vp.compare_runs({"two": vp.Run(scalars, {}, findings=findings)}).table["heldout_loss"] == [1.5]


def test_a_fit_that_has_not_measured_yet_says_so_and_can_be_compared(fit):
    early = At(1, lambda trainer: vp.read_run(trainer.log_dir))
    fit(Model(mlp()), [early, *vp.diagnostics(every_n_steps=20)], *blob_loaders(), max_steps=2)
    findings = early.result.findings
    assert (findings["heldout"].verdict, "measured yet" in findings["memorisation"].text) == ("unclear", True)
    assert vp.compare_runs({"young": early.result}).table["gap"] == [None]


def test_the_overview_of_a_resumed_fit_has_the_earlier_curves(fit, tmp_path, monkeypatch):
    def run(steps, *others, **options):
        callbacks = [*vp.diagnostics(every_n_steps=4), *others]
        fit(Model(mlp()), callbacks, *blob_loaders(), max_steps=steps, enable_checkpointing=True, **options)

    plots = []
    monkeypatch.setattr(report, "overview", lambda *given: plots.append(overview(*given)) or plots[-1])
    run(12, ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=9))
    run(18, ckpt_path=tmp_path / "step=9.ckpt", figures=True)
    losses, _, sharpness, deviation, _ = (list(axes.lines[0].get_xdata()) for axes in plots[-1].axes)
    assert losses == sharpness == [*deviation, 18] == [3, 7, 11, 15, 18]
