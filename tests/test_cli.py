"""Every callback and schedule from YAML and from the command line."""

import sys
from pathlib import Path

import pytest

import lightning_vp as vp
from examples import cli

CONFIGS = Path(cli.__file__).parent / "configs"


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(*arguments):
        trainer = cli.main(["fit", *map(str, arguments), "--trainer.max_steps=3", "--trainer.devices=1"]).trainer
        scalars = vp.read_run(trainer.log_dir).scalars
        return trainer, {tag: curve for tag, curve in scalars.items() if tag != "vp_overhead/fraction"}

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["cli.py"])
    for seeded in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):  # so that LightningCLI's values are removed afterwards
        monkeypatch.setenv(seeded, "0")
    return run


def test_everything_from_yaml_and_the_saved_config_reproduces_the_run(run):
    trainer, scalars = run("--config", CONFIGS / "everything.yaml")
    for name in ("isotropic", "fixed", "scalar", "diagonal", "adam", "low_rank", "curvature", "prefix"):
        assert f"vp_curvature/{name}_x2/mismatch" in scalars
    assert {"vp_skip/count", "vp_watch/count", "vp_decomposition/cosine/loss"} <= scalars.keys()
    assert run("--config", Path(trainer.log_dir, "config.yaml"))[1] == scalars


def test_callbacks_are_added_configured_and_left_out_on_the_command_line(run):
    _, defaults = run("--config", CONFIGS / "defaults.yaml")
    _, own = run(
        "--trainer.callbacks+=lightning_vp.PredictableCovariance",
        "--trainer.callbacks.schedules.mine=lightning_vp.Isotropic",
        "--trainer.callbacks.schedules.mine.init_args.sigma=0.5",
        "--trainer.callbacks+=lightning_vp.OutputSensitivity",
        "--trainer.callbacks.every_n_steps=2",
    )
    assert {"vp_deviation/isotropic", "vp_sharpness/isotropic", "vp_loss/gap"} <= defaults.keys()
    assert own["vp_trace/mine"].values[0] == 0.25 * (65 * 64 + 65 * 10)
    assert own["vp_sharpness/mine"].steps == [1, 3]
    assert not [tag for tag in own if tag.startswith(("vp_deviation", "vp_loss"))]
    assert not [
        tag
        for tag in run(
            "--config", CONFIGS / "defaults.yaml", "--trainer.callbacks=[]", "--trainer.log_every_n_steps=1"
        )[1]
        if "vp_" in tag
    ]
