import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

import lightning_vp as vp
from lightning_vp.engine import checkpoint
from tests.harness import assert_identical, run_fit
from tests.models import Model, blob_loaders, blobs, mlp, poisoned

FIXTURES = Path(__file__).parent / "fixtures"
FORMAT_1 = FIXTURES / "format_1.ckpt"
#: These rest on the training sample, which no checkpoint holds. It is whole again an epoch after a resume.
GATHERED_AGAIN = re.compile(
    r"vp_(bands/)?(sharpness|penalty|output_sensitivity/\w+/train|summary|loss/(train|gap)|gradient/noise_scale"
    r"|curvature/\w+/(train|mismatch)|layer_curvature|hessian|local_smoothness|decomposition/(dataset|cosine)"
    r"|abnormality/(dataset|kl|inverse_rate$|onset))"
)


def every_family(period=2):
    schedules = {
        "isotropic": vp.Isotropic(),
        "random": vp.Isotropic(jitter=0.2),
        "fixed": vp.FixedGeometry({"net.0.bias": 1e-4}),
        "dense": vp.FixedGeometry(1e-4 * (torch.eye(31) + 0.5)),
        "scalar": vp.AdaptiveScalar(),
        "diagonal": vp.AdaptiveDiagonal(),
        "adam": vp.AdamLike(),
        "low_rank": vp.LowRank(2),
        "curvature": vp.CurvatureAware(every_n_steps=2),
        "prefix": vp.PrefixObservable(vp.AdamLike()),
    }
    references = {"adam": vp.Ghost(vp.AdamLike(), DataLoader(blobs(80, 3), 16, shuffle=True))}
    return [
        vp.PredictableCovariance(schedules, references=references, every_n_steps=period),
        vp.GradientProxies(every_n_steps=period, draws=1),
        vp.OutputSensitivity(every_n_steps=period, draws=1, train_samples=32, heldout_samples=32),
        vp.BatchAbnormality(every_n_steps=period, watch=True),
        vp.SkipSGD(heldout="val", tail="high", every_n_steps=period),
    ]


def replaying_fit(folder, callbacks, **options):
    """No shuffling or dropout, so that a resume at the end of an epoch repeats the run. One batch an epoch is bad."""
    module = Model(mlp(2, norm=True), optimizer=lambda module: torch.optim.SGD(module.parameters(), 0.3, momentum=0.5))
    train = DataLoader(poisoned(blobs(128, 1, spread=0.5), 16, [6]), 16)
    saver = ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    options = {"max_epochs": 3, "enable_checkpointing": True, "accelerator": "cpu", **options}
    return run_fit(folder, module, [*callbacks, saver], train, DataLoader(blobs(128, 2, spread=0.5), 64), **options)


def assert_continues(resumed, whole, rel, without=()):
    """Each value is compared to within `rel` of the largest on its curve."""

    def later(result):
        curves = {
            tag: {t: v for t, v in values.items() if t >= (16 if GATHERED_AGAIN.match(tag) else 8)}
            for tag, values in result.ours().items()
        }
        return {tag: values for tag, values in curves.items() if values}

    ours, expected = later(resumed), {tag: x for tag, x in later(whole).items() if tag not in without}
    assert ours.keys() == expected.keys()
    for tag, values in expected.items():
        assert ours[tag] == pytest.approx(values, abs=rel * max(map(abs, values.values()))), tag


@pytest.mark.parametrize("period", [2, None], ids=["every_n_steps", "default cadence"])
def test_every_curve_equals_the_uninterrupted_runs(tmp_path, period):
    first, second = every_family(period), every_family(period)
    whole = replaying_fit(tmp_path / "whole", first)
    resumed = replaying_fit(tmp_path / "resumed", second[::-1], ckpt_path=tmp_path / "whole" / "epoch=0.ckpt")
    assert whole.last("vp_skip/count") == whole.last("vp_watch/count") == 3
    assert_continues(resumed, whole, rel=1e-6)
    assert min(resumed["vp_loss/train"]) >= 16  # before that, the sample would be the batches last trained on
    assert first[3].abnormal_batches == second[3].abnormal_batches


@pytest.mark.parametrize("number", range(1, checkpoint.FORMAT + 1))
def test_a_checkpoint_of_each_format_continues(tmp_path, number):
    """A fixture is `epoch=0.ckpt` of `replaying_fit` with `every_family()`. It must never be regenerated."""
    path = FIXTURES / f"format_{number}.ckpt"
    assert torch.load(path, weights_only=True)["lightning_vp"]["format"] == number
    whole = replaying_fit(tmp_path / "whole", every_family())
    resumed = replaying_fit(tmp_path / "resumed", every_family(), ckpt_path=path)
    # Another machine's kernels round differently, and formats 1 and 2 hold no self-influence.
    assert_continues(resumed, whole, rel=2e-2, without={"vp_self_influence"} if number < 3 else ())


def test_a_fresh_checkpoint_opens_without_the_library(tmp_path):
    replaying_fit(tmp_path, every_family(), max_epochs=1)
    script = (
        "import sys, torch; sys.modules['lightning_vp'] = None; print(len(torch.load(sys.argv[1], weights_only=True)))"
    )
    assert int(subprocess.check_output([sys.executable, "-c", script, tmp_path / "epoch=0.ckpt"])) > 5


def killed_fit(folder):
    """Run in a process of its own, which dies without any clean-up after step 9."""
    import os
    import signal

    module = Model(mlp(dropout=0.3))
    module.on_train_batch_start = lambda *args: (
        os.kill(os.getpid(), signal.SIGKILL) if module.global_step == 9 else None
    )
    callbacks = [*vp.diagnostics(every_n_steps=2), ModelCheckpoint(folder, "{step}", every_n_train_steps=8)]
    run_fit(folder, module, callbacks, *blob_loaders(shuffle=True), max_steps=16, enable_checkpointing=True)


def test_a_killed_fit_resumes_mid_epoch(fit, tmp_path):
    script = f"from tests.test_resume import killed_fit; killed_fit({str(tmp_path)!r})"
    assert subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[1], check=False).returncode == -9
    saved = torch.load(tmp_path / "step=8.ckpt")["lightning_vp"]["trajectories"][0]

    def resume(callbacks):
        return fit(
            Model(mlp(dropout=0.3)),
            callbacks,
            *blob_loaders(shuffle=True),
            max_steps=20,
            ckpt_path=tmp_path / "step=8.ckpt",
        )

    plain, resumed = resume([]), resume(vp.diagnostics(every_n_steps=2))
    assert_identical(plain.training_state(), resumed.training_state())
    trace = 195 * saved["sigma"][0] ** 2  # σ is kept although the planned length has changed
    assert resumed["vp_accumulated_trace/isotropic"] == pytest.approx(
        {t: t * trace for t in (9, 11, 13, 15, 17, 19, 20)}
    )
    assert resumed["vp_summary/isotropic"][9] > saved["sums"]["summary"]["isotropic"] > 0
    assert resumed["vp_information/isotropic"][9] > saved["sums"]["information"]["sums"]["isotropic"][0] > 0


def test_adding_callbacks_at_a_resume(tmp_path):
    replaying_fit(tmp_path, [], max_epochs=1)
    callbacks = vp.diagnostics({"fixed": vp.Isotropic(1.0), "adam": vp.AdamLike()}, every_n_steps=2)
    with pytest.warns(vp.DiagnosticWarning) as caught:
        result = replaying_fit(tmp_path / "resumed", callbacks, ckpt_path=tmp_path / "epoch=0.ckpt")
    messages = " ".join(str(warning.message) for warning in caught)
    assert "'adam' was added part of the way" in messages
    assert "not measured from its start" in messages
    assert result.last("vp_accumulated_trace/fixed") == 24 * 31
    assert {"vp_sharpness/adam", "vp_summary/fixed/sgd_proxy"} <= result.tags
    assert not [tag for tag in result.tags if tag.startswith("vp_information")]


@pytest.mark.parametrize(
    "make",
    [lambda x: vp.FixedGeometry({"net.0.bias": x}), lambda x: vp.Isotropic(lambda step: x)],
    ids=["variances", "a function"],
)
def test_settings_that_no_repr_shows_are_compared_at_a_resume(tmp_path, make):
    def run(value, **options):
        return replaying_fit(tmp_path, [vp.PredictableCovariance({"s": make(value)})], **options)

    run(1e-6, max_epochs=1)
    assert run(1e-6, ckpt_path=tmp_path / "epoch=0.ckpt").trainer.global_step == 24
    with pytest.raises(vp.SetupError, match=r"'s' or its reference gives another covariance.*new name"):
        run(1.0, ckpt_path=tmp_path / "epoch=0.ckpt")


def test_state_that_cannot_continue_says_why(tmp_path):
    def resume(callbacks, path=FORMAT_1):
        replaying_fit(tmp_path, callbacks, ckpt_path=path)

    with pytest.raises(vp.SetupError, match=r"'scalar' was saved as \[AdaptiveScalar.*is now \[LowRank.*new name"):
        resume([vp.PredictableCovariance({"scalar": vp.LowRank()})])
    with pytest.raises(ValueError, match="Resume with `draws=1`"):
        resume([vp.PredictableCovariance({"low_rank": vp.LowRank(2)}), vp.GradientProxies(draws=5)])
    future = torch.load(FORMAT_1)
    future["lightning_vp"]["format"] = 99
    torch.save(future, tmp_path / "future.ckpt")
    with pytest.raises(ValueError, match=r"format 99.*Upgrade"):
        resume(vp.diagnostics(), tmp_path / "future.ckpt")
