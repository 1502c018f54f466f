"""Loggers, monitors, the Tuner, several optimizers and repeated calls to one Trainer."""

import csv
import math
import pickle
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader

import lightning_vp as vp
from tests.harness import CATALOGUE, QUIET, Recorder, assert_identical, fit_with_and_without, seed_all, spy
from tests.models import Model, Stream, blob_loaders, blobs, cross_entropy, mlp
from tests.setups import SETUPS, Manual, Unfreezes, per_sample, trainable_only


def test_csv_and_tensorboard_get_the_same_scalars(fit, tmp_path):
    loggers = [TensorBoardLogger(tmp_path / "board"), CSVLogger(tmp_path / "csv")]
    result = fit(Model(mlp()), vp.diagnostics(every_n_steps=2), *blob_loaders(), max_steps=4, logger=loggers)
    with Path(loggers[1].log_dir, "metrics.csv").open() as file:
        rows = {
            int(row["step"]): float(row["vp_sharpness/isotropic"])
            for row in csv.DictReader(file)
            if row["vp_sharpness/isotropic"]
        }
    assert rows == pytest.approx(result["vp_sharpness/isotropic"])


@pytest.mark.parametrize(
    "options", [{"logger": False, "max_steps": 3}, {"fast_dev_run": 2}], ids=["no logger", "fast_dev_run"]
)
def test_without_a_logger_the_run_card_is_still_there_and_no_file_is_written(fit, options):
    callbacks = vp.diagnostics()
    result = fit(Model(mlp()), callbacks, *blob_loaders(), **options)
    assert "Sharpness (isotropic)" in callbacks[-1].run_card
    assert not list(Path(result.trainer.default_root_dir).rglob("*.*"))


class Checks(EarlyStopping):
    """Notes the value that each of its checks sees."""

    def __init__(self, monitor, **options):
        super().__init__(monitor, patience=100, **options)
        self.seen = {}

    def _run_early_stopping_check(self, trainer):
        super()._run_early_stopping_check(trainer)
        self.seen[trainer.global_step] = trainer.callback_metrics[self.monitor].item()


CADENCES = {
    "each epoch": ({}, [6, 12]),
    "mid-epoch": ({"val_check_interval": 4}, [4, 10]),
    "accumulating": ({"val_check_interval": 3, "accumulate_grad_batches": 2}, [1, 3, 4, 6]),
}


@pytest.mark.parametrize("cadence", CADENCES)
def test_any_tag_can_be_monitored_and_is_fresh_at_each_check(fit, cadence):
    def callbacks(period):
        return [*vp.diagnostics(every_n_steps=period), vp.GradientDecomposition(every_n_steps=period)]

    options, steps = CADENCES[cadence]
    dense = fit(Model(mlp()), callbacks(1), *blob_loaders(), max_epochs=2, **options)
    tags = [
        tag for tag in dense.tags if tag.startswith("vp_") and not tag.startswith(("vp_bands", "vp_abnormality/onset"))
    ]
    monitors = [Checks(tag, check_finite=False) for tag in tags]
    fit(Model(mlp()), [*monitors, *callbacks(1000)], *blob_loaders(), max_epochs=2, **options)
    for monitor in monitors:
        assert list(monitor.seen) == steps
        sums = ("vp_summary", "vp_inf", "vp_bound", "vp_self_influence")  # they depend on which steps were measured
        if not monitor.monitor.startswith((*sums, "vp_overhead", "vp_gradient/noise")):
            family = next(family for family in CATALOGUE.families if family.covers(monitor.monitor))
            lag = family.at_update and not family.with_weights_of  # a figure of the update comes from the last one
            expected = {t: dense[monitor.monitor].get(t - lag, math.nan) for t in steps}
            assert monitor.seen == pytest.approx(expected, rel=1e-6, nan_ok=True), monitor.monitor


def test_model_checkpoint_keeps_the_weights_that_scored_best(fit, tmp_path):
    best = ModelCheckpoint(tmp_path, monitor="vp_loss/heldout", every_n_train_steps=4)
    module, train = (
        Model(mlp(), optimizer=lambda m: torch.optim.SGD(m.parameters(), 2.0)),
        DataLoader(Stream(blobs(96, 1)), 16),
    )
    fit(
        module,
        [best, vp.BatchAbnormality(every_n_steps=1000)],
        train,
        blob_loaders()[1],
        max_steps=20,
        enable_checkpointing=True,
    )
    module.load_state_dict(torch.load(best.best_model_path)["state_dict"])
    assert best.best_model_score.item() == pytest.approx(cross_entropy(module, blobs(128, 2).tensors).item(), rel=1e-5)


def test_a_monitored_tag_that_cannot_be_measured_is_named(fit):
    with pytest.raises(vp.SetupError, match="'vp_loss/gap' is measured by `BatchAbnormality`"):
        fit(Model(mlp()), [EarlyStopping("vp_loss/gap"), vp.GradientProxies()], *blob_loaders(), max_epochs=1)
    with pytest.raises(RuntimeError, match="'vp_sharpness/typo' could not be measured"):
        fit(Model(mlp()), [EarlyStopping("vp_sharpness/typo"), *vp.diagnostics()], *blob_loaders(), max_epochs=1)


def test_the_tuner_then_fit_validate_test_and_a_second_fit(tmp_path):
    class Tunable(Model):
        def __init__(self):
            super().__init__(mlp(dropout=0.2), optimizer=lambda m: torch.optim.SGD(m.parameters(), m.lr))
            self.lr, self.batch_size = 0.1, 4

        def train_dataloader(self):
            return DataLoader(blobs(96, 1), self.batch_size, shuffle=True)

        def val_dataloader(self):
            return blob_loaders()[1]

        def test_step(self, batch, batch_idx):
            self.log("test", cross_entropy(self, batch))

    def run(callbacks, folder):
        module, trainer = Tunable(), L.Trainer(callbacks=callbacks, max_epochs=1, default_root_dir=folder, **QUIET)
        seed_all(0)
        Tuner(trainer).scale_batch_size(module, max_trials=4, steps_per_trial=1, margin=0.0)
        Tuner(trainer).lr_find(module, num_training=25, max_lr=0.5, early_stop_threshold=None)
        trainer.fit(module)
        trainer.validate(module, ckpt_path="best", verbose=False)
        trainer.test(module, blob_loaders()[1], verbose=False)
        trainer.fit_loop.max_epochs = 2
        trainer.fit(module)
        return module.state_dict(), trainer

    callbacks = vp.diagnostics({"s": vp.Isotropic(1.0)}, every_n_steps=1)
    (plain, _), (state, trainer) = run([], tmp_path / "plain"), run(callbacks, tmp_path / "probed")
    assert_identical(plain, state)
    scalars = vp.read_run(trainer.logger.log_dir).scalars
    assert scalars["vp_accumulated_trace/s"].values == [
        t * scalars["vp_trace/s"].values[0] for t in range(trainer.global_step + 1)
    ]
    assert scalars["vp_bound/s"].steps[-1] == trainer.global_step
    assert pickle.loads(pickle.dumps(callbacks[0])).run_card == callbacks[0].run_card


def test_callbacks_start_afresh_in_another_trainer(fit):
    callbacks = vp.diagnostics({"s": vp.AdamLike()}, every_n_steps=2)
    first, second = (fit(Model(mlp()), callbacks, *blob_loaders(), max_steps=4) for _ in range(2))
    assert first.ours() == second.ours()


def test_unfrozen_parameters_get_noise_from_then_on(fit):
    callbacks = [Unfreezes(), *vp.diagnostics({"s": vp.Isotropic(1.0), "r": vp.LowRank()}, every_n_steps=1)]
    result = fit(Model(mlp(), optimizer=trainable_only), callbacks, *blob_loaders(), max_epochs=2)
    head, body = 16 * 3 + 3, 8 * 16 + 16
    assert result["vp_accumulated_trace/s"] == {t: t * head + max(t - 6, 0) * body for t in range(13)}
    assert 12 in result["vp_bound/r"]


def test_no_figure_depends_on_the_loss_scale(fit):
    def run(scale):
        options = SETUPS["fp16 with a scaler, fused"].options()
        options["plugins"][0].scaler._init_scale = scale
        callbacks = vp.diagnostics({"s": vp.AdamLike(0.1)}, every_n_steps=2)
        return fit(SETUPS["fp16 with a scaler, fused"].module(), callbacks, *blob_loaders(), max_steps=4, **options)

    small, large = run(256.0), run(4096.0)
    for tag in ("vp_gradient/norm", "vp_deviation/s", "vp_trace/s", "vp_summary/s/sgd_proxy"):
        assert small[tag] == pytest.approx(large[tag], rel=1e-3), tag


class Gan(L.LightningModule):
    """The generator steps on every third batch only."""

    def __init__(self):
        super().__init__()
        self.generator, self.critic, self.automatic_optimization = nn.Linear(8, 8), mlp(outputs=1), False

    def critic_losses(self, batch):
        fake = self.generator(batch[0].flip(1)).detach()
        return (F.softplus(-self.critic(batch[0])) + F.softplus(self.critic(fake)))[:, 0]

    def generator_losses(self, batch):
        return F.softplus(-self.critic(self.generator(batch[0].flip(1))))[:, 0]

    def training_step(self, batch, batch_idx):
        for optimizer, losses in zip(self.optimizers(), (self.critic_losses, self.generator_losses), strict=True):
            if losses == self.critic_losses or batch_idx % 3 == 0:
                with self.toggled_optimizer(optimizer):
                    optimizer.zero_grad()
                    self.manual_backward(loss := losses(batch).mean())
                    optimizer.step()
        self.log("loss", loss)

    def configure_optimizers(self):
        return [torch.optim.SGD(net.parameters(), lr=0.1) for net in (self.critic, self.generator)]


def test_both_networks_of_a_gan_get_figures(fit):
    def build():
        return Gan(), *blob_loaders()

    class Before(Recorder):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            if optimizer is trainer.optimizers[1]:
                batch, heldout = self._group[-1], [x.to(module.device) for x in blobs(128, 2).tensors]
                own, held = (
                    torch.autograd.grad(module.generator_losses(b).mean(), module.generator.parameters())
                    for b in (batch, heldout)
                )
                self.gradients.append(sum((a - b).square().sum().item() for a, b in zip(own, held, strict=True)))

    recorder, losses = Before(), [Gan.critic_losses, Gan.generator_losses]
    callbacks = vp.diagnostics({"s": vp.Isotropic(1.0)}, every_n_steps=2, loss_fn=losses, heldout_samples=128)
    _, result = fit_with_and_without(fit, build, [*callbacks, recorder], max_epochs=2)
    assert list(result["vp_deviation/s/optimizer_0"]) == list(result["loss"])[1::2]
    assert result["vp_deviation/s/optimizer_1"] == pytest.approx(
        dict(zip((3, 6, 9), recorder.gradients[1:], strict=True)), rel=1e-4
    )
    assert result.last("vp_accumulated_trace/s/optimizer_1") == 4 * 72
    assert {"vp_sharpness/s/optimizer_0", "vp_sharpness/s/optimizer_1"} <= result.tags
    with pytest.raises(vp.SetupError, match=r"'generator\.weight' a gradient.*one per optimizer"):
        fit(Gan(), vp.diagnostics(loss_fn=Gan.critic_losses), *blob_loaders(), max_epochs=1)


def test_an_optimizer_that_steps_behind_lightnings_back_is_pointed_out(fit):
    class Raw(Manual):
        def optimizers(self):
            return super().optimizers(use_pl_optimizer=False)

    with pytest.warns(vp.DiagnosticWarning, match="Optimizer 0 took no step that Lightning saw"):
        fit(Raw(), vp.diagnostics(loss_fn=per_sample), *blob_loaders(), max_epochs=1)


def test_perturbed_probes_run_in_full_precision_and_put_the_setting_back(fit, request):
    def loss(module, batch):
        note((module.training, kernel.fp32_precision, torch.is_autocast_enabled(module.device.type)))
        return cross_entropy(module, batch)

    note, seen = spy()
    kernel = torch.backends.cuda.matmul if torch.cuda.is_available() else torch.backends.mkldnn.matmul
    request.addfinalizer(partial(setattr, kernel, "fp32_precision", kernel.fp32_precision))
    kernel.fp32_precision = "tf32"
    fit(Model(mlp(), loss), [vp.OutputSensitivity()], *blob_loaders(), max_steps=2, precision="bf16-mixed")
    assert set(seen) == {(training, *mode) for training in (True, False) for mode in (("tf32", True), ("ieee", False))}
