"""A wrong argument fails in the constructor, and a setup that cannot work fails before the first update."""

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.strategies import SingleDeviceStrategy, Strategy
from torch import nn
from torch.utils.data import DataLoader

import lightning_vp as vp
from tests.harness import flat
from tests.models import Model, blob_loaders, blobs, cross_entropy, mlp
from tests.setups import Manual, contrastive_loss, per_sample
from tests.test_bound import on_plateau

ARGUMENTS = [
    (lambda: vp.diagnostics(every_n_steps=0), "`every_n_steps` must be a whole number of at least 1"),
    (lambda: vp.diagnostics(every_n_steps=2.5), "`every_n_steps`"),
    (lambda: vp.diagnostics(budget=-0.1), "`budget`"),
    (lambda: vp.diagnostics(heldout="test"), "`heldout` must be a loader"),
    (lambda: vp.diagnostics(heldout=(batch for batch in [])), "read more than once"),
    (lambda: vp.diagnostics(train_data=blobs(4, 0)), "`train_data`.*`DataLoader`"),
    (lambda: vp.diagnostics(heldout_samples=1), "`heldout_samples`"),
    (lambda: vp.diagnostics(loss_fn="cross_entropy"), "`loss_fn`"),
    (lambda: vp.diagnostics(seed=None), "`seed`"),
    (lambda: vp.diagnostics(evry_n_steps=3), "evry_n_steps"),
    (lambda: vp.GradientProxies(draws=0), "`draws`"),
    (lambda: vp.GradientProxies(subbatches=1), "`subbatches`"),
    (lambda: vp.GradientProxies(by_layer="false"), "`by_layer` must be True or False"),
    (lambda: vp.BatchAbnormality(watch_threshold=1), "`watch_threshold`"),
    (lambda: vp.PredictableCovariance({}), "`schedules` is empty"),
    (lambda: vp.PredictableCovariance(vp.Isotropic()), "`schedules` must map names"),
    (lambda: vp.PredictableCovariance({"a": vp.Isotropic}), r"`schedules\['a'\]` must be a schedule"),
    (lambda: vp.PredictableCovariance({"a/b": vp.Isotropic()}), "without '/'"),
    (lambda: vp.PredictableCovariance(references={"other": vp.Isotropic()}), "`references` names 'other'"),
    (lambda: vp.PredictableCovariance(references={"isotropic": vp.AdamLike()}), "`references.*not admissible.*Ghost"),
    (lambda: vp.PredictableCovariance({"a": vp.Ghost(vp.AdamLike(), [0])}), "reference only"),
    (lambda: vp.PredictableCovariance(scales=[0]), "`scales`"),
    (lambda: vp.Isotropic(0), "`sigma`"),
    (lambda: vp.Isotropic(float("nan")), "`sigma`"),
    (lambda: vp.AdaptiveScalar(beta=1), "`beta`"),
    (lambda: vp.AdamLike(mode="reverse"), "`mode` must be one of"),
    (lambda: vp.AdamLike(eps=0), "`eps`"),
    (lambda: vp.LowRank(0), "`rank`"),
    (lambda: vp.FixedGeometry({"w": -1.0}), r"`covariance\['w'\]` is not positive definite"),
    (lambda: vp.FixedGeometry([[1, 2], [2, 1]]), "`covariance` is not symmetric positive definite"),
    (lambda: vp.FixedGeometry([[1, 0.5], [0, 1]]), "`covariance` is not symmetric"),
    (lambda: vp.FixedGeometry([1, 2]), "`covariance` must be a square matrix"),
    (lambda: vp.FixedGeometry(np.broadcast_to(1.0, (10**6, 10**6))), "at most 2,048 rows.*`LowRank`"),
    (lambda: vp.PrefixObservable(vp.CurvatureAware()), "`schedule`.*Ghost"),
    (lambda: vp.Ghost(vp.AdamLike(), None), "`data`"),
    (lambda: vp.SkipSGD(), "needs `heldout=`.*leaks"),
    (lambda: vp.SkipSGD(heldout="val", threshold=0), r"`threshold` must be a number in \(0, 1\)"),
    (lambda: vp.SkipSGD(heldout="val", threshold=1.5), "`threshold`"),
    (lambda: vp.SkipSGD(heldout="val", tail="left"), "`tail` must be one of 'low', 'high', 'both'"),
    (lambda: vp.SkipSGD(heldout="val", heldout_samples=99), "at least 100"),
]


@pytest.mark.parametrize(("construct", "message"), ARGUMENTS, ids=[message for _, message in ARGUMENTS])
def test_wrong_arguments(construct, message):
    with pytest.raises((TypeError, ValueError), match=message):
        construct()


class TakesAnIterator(Model):
    def training_step(self, dataloader_iter):
        return cross_entropy(self, next(dataloader_iter)[0])


class Singular(vp.Schedule):
    def covariance(self, state, step, setting):
        return vp.DiagonalCovariance(setting.space, setting.space.zeros())


def plain():
    return Model(mlp())


def schedule(schedule, **options):
    return [vp.PredictableCovariance({"s": schedule}, **options)]


def ghost():
    return schedule(vp.AdamLike(), references={"s": vp.Ghost(vp.AdamLike(), DataLoader(blobs(32, 3), 16))})


SETUPS = [
    (
        lambda: Model(mlp(), optimizer=lambda m: torch.optim.LBFGS(m.parameters())),
        vp.diagnostics(),
        "LBFGS.*first-order",
    ),
    (lambda: TakesAnIterator(mlp()), vp.diagnostics(), "`dataloader_iter`.*Take `batch`"),
    (Manual, vp.diagnostics(), "manual optimization.*`loss_fn="),
    (Manual, [vp.SkipSGD(heldout="val", loss_fn=per_sample)], "`SkipSGD` cannot drop.*manual"),
    (plain, [vp.GradientProxies(seed=1), vp.OutputSensitivity()], "`seed` but disagree"),
    (plain, [vp.GradientProxies(budget=0.1), vp.OutputSensitivity()], "`budget` but disagree"),
    (plain, [*vp.diagnostics(), vp.GradientProxies()], "2 `GradientProxies`.*Keep one"),
    (plain, vp.diagnostics(loss_fn=cross_entropy), r"`loss_fn.*shape \(16,\), but returned shape \(\).*reduction"),
    (plain, vp.diagnostics(loss_fn=[per_sample] * 2), "2 functions.*1 optimizers"),
    (plain, vp.diagnostics(loss_fn=lambda m, batch: m.net[0](batch[0]).mean(1)), "'net.2.weight' a gradient"),
    (plain, vp.diagnostics(heldout=[]), "held-out data.*no samples"),
    (plain, schedule(vp.FixedGeometry({"net.9.weight": 1.0})), "`covariance` names 'net.9.weight'.*'net.0.weight'"),
    (plain, schedule(vp.FixedGeometry({"net.0.bias": [1.0, 2.0]})), r"`covariance\['net.0.bias'\]` has shape \(2,\)"),
    (plain, schedule(vp.FixedGeometry(np.eye(3))), r"`covariance` must have shape \(195, 195\)"),
    (lambda: Model(mlp(1000)), schedule(vp.FixedGeometry(np.eye(3))), "at most 2,048 parameters.*`LowRank`"),
    (plain, schedule(Singular()), r"`schedules\['s'\]`.*not positive definite"),
    (lambda: Model(mlp(), optimizer=on_plateau), ghost(), "learning rate that depends on the data"),
    (plain, [vp.SkipSGD(heldout=DataLoader(blobs(99, 2)))], "at least 100.*gives 99"),
    (lambda: Model(mlp(), contrastive_loss), [vp.SkipSGD(heldout="val")], "needs per-sample losses.*`loss_fn="),
]


@pytest.mark.parametrize(("build", "callbacks", "message"), SETUPS, ids=[message for *_, message in SETUPS])
def test_setups_that_cannot_work(fit, build, callbacks, message):
    module = build()
    before = flat(module.parameters())
    with pytest.raises(vp.SetupError, match=message):
        fit(module, callbacks, *blob_loaders(), max_steps=2)
    assert np.array_equal(flat(module.parameters()), before)


def test_a_strategy_that_has_not_been_run(fit):
    methods = {name: member for name, member in vars(SingleDeviceStrategy).items() if not name.startswith("_")}

    class Unknown(Strategy):
        vars().update(methods)
        _root_device, global_rank, local_rank, world_size = torch.device("cpu"), 0, 0, 1

    with pytest.raises(vp.SetupError, match=r"not been run with Unknown.*DDP"):
        fit(plain(), vp.diagnostics(), *blob_loaders(), max_steps=1, strategy=Unknown(), accelerator="cpu")


def test_a_module_whose_parameters_are_made_by_its_first_batch(fit):
    module = Model(nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.Linear(8, 3)))
    assert "vp_sharpness/isotropic" in fit(module, vp.diagnostics(), *blob_loaders(), max_steps=2).tags


def test_a_single_callback_may_be_passed_bare_to_either_trainer():
    import pytorch_lightning

    for package in (L, pytorch_lightning):
        callback = vp.BatchAbnormality()
        assert callback in package.Trainer(callbacks=callback, logger=False).callbacks


def test_diagnostics_names_the_arguments_that_it_takes():
    with pytest.raises(TypeError, match=r"no argument 'wach'.* watch,"):
        vp.diagnostics(wach=True)


def test_diagnose_needs_a_lightning_module():
    with pytest.raises(TypeError, match="must be a LightningModule, but got a Sequential"):
        vp.diagnose(mlp(), *blob_loaders())


@pytest.mark.parametrize("dropout", [0.0, 0.2])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_supplied_loss_whose_mean_is_not_the_training_loss_is_reported(fit, recwarn, reduction, dropout):
    def loss(module, batch, reduction=reduction):
        return torch.nn.functional.cross_entropy(module.net(batch[0]), batch[1], reduction=reduction)

    callback = vp.GradientProxies(loss_fn=lambda module, batch: loss(module, batch, "none"))
    fit(Model(mlp(dropout=dropout), loss), [callback], *blob_loaders(), max_steps=1, accumulate_grad_batches=2)
    assert any("does not give training's gradient" in str(w.message) for w in recwarn) == (reduction == "sum")
