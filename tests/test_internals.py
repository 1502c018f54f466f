"""Each private name of Lightning and torch that the library touches still does what it is relied on to do."""

import copy
import math
from datetime import timedelta

import lightning as L
import pytest
import torch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, DistributedSampler, SubsetRandomSampler, TensorDataset

from lightning_vp.probing import internals
from tests.harness import QUIET
from tests.models import Model, blob_loaders, blobs, mlp
from tests.setups import Transfers


def during_batches(fit, check, module, *loaders, **options):
    seen = []
    hook = type(
        "Hook",
        (L.Callback,),
        {"on_train_batch_start": lambda _, trainer, m, batch, i: seen.append(check(trainer, batch))},
    )
    fit(module, [hook()], *loaders, **options)
    return seen


def test_logger_step(fit):
    steps = during_batches(
        fit,
        lambda trainer, _: internals.logger_step(trainer),
        Model(mlp()),
        *blob_loaders(),
        max_steps=2,
        accumulate_grad_batches=2,
    )
    assert steps == [0, 0, 1, 1]


def test_validation_loaders_and_monitored_metrics(fit):
    def check(trainer, batch):
        internals.monitored_metrics(trainer)["mine"] = torch.ones(())
        return trainer.val_dataloaders, internals.validation_loaders(trainer), trainer.callback_metrics["mine"]

    train, val = blob_loaders()
    assert during_batches(fit, check, Model(mlp()), train, val, max_steps=1, limit_val_batches=0) == [(None, val, 1)]


def test_transfer_runs_every_hook(fit):
    def check(trainer, batch):
        return internals.transfer(trainer, {"x": torch.full((100,), 10.0), "y": torch.ones(1)})[0].mean().item()

    assert during_batches(fit, check, Model(mlp()), max_steps=1, datamodule=Transfers()) == pytest.approx([1], abs=0.02)


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"shuffle": True, "drop_last": True, "num_workers": 1}])
def test_the_running_sample_order(fit, options):
    def check(trainer, batch):
        order = orders.setdefault(trainer.current_epoch, internals.running_sample_order(trainer))
        stop = 4 * internals.batches_fetched(trainer)
        return list(order[stop - 4 : stop]) == batch[2].tolist()

    orders, data = {}, TensorDataset(*blobs(42, 1).tensors, torch.arange(42))
    assert all(during_batches(fit, check, Model(mlp()), DataLoader(data, 4, **options), max_epochs=2))


def test_a_sampler_over_part_of_a_range_shows_no_order(fit):
    def check(trainer, batch):
        return internals.running_sample_order(trainer)

    loader = DataLoader(blobs(42, 1), 4, sampler=range(10, 42))
    assert during_batches(fit, check, Model(mlp()), loader, max_steps=1) == [None]


def test_what_a_node_has_saved():
    x = torch.ones(2, requires_grad=True)
    assert internals.saved_in((x**3).grad_fn, "exponent") == 3
    assert not internals.saved_in((x**3).grad_fn, "self").requires_grad
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone), pytest.raises(LookupError):
        internals.saved_in((x**3).grad_fn, "self")


def test_an_interruption_is_seen():
    from lightning.pytorch.trainer.connectors.signal_connector import _HandlersCompose

    seen = [internals.is_interrupted()]
    _HandlersCompose(lambda *args: seen.append(internals.is_interrupted()))(10, None)
    try:
        raise KeyError
    except KeyError:
        seen.append(internals.is_interrupted())
    assert seen == [False, True, True]


def test_lightning_passes_over_a_hook_that_is_none(fit):
    calls = []
    callback = type("Hook", (L.Callback,), {"on_after_backward": lambda *args: calls.append(1)})()
    for hooks, expected in (({"on_after_backward": None}, []), ({}, [1])):
        callback.__dict__ = hooks
        fit(Model(mlp()), [callback], *blob_loaders(), max_steps=1)
        assert calls == expected


def test_checkpoint_periods():
    callbacks = (
        ModelCheckpoint(every_n_train_steps=7),
        ModelCheckpoint(train_time_interval=timedelta(1)),
        ModelCheckpoint(),
    )
    assert list(map(internals.steps_between_checkpoints, callbacks)) == [7, 1, 0]


def test_copies_of_a_module():
    original, trainer = torch.compile(Model(mlp()), backend="eager"), L.Trainer(logger=False, **QUIET)
    module = copy.deepcopy(L.pytorch.utilities.compile.from_compiled(original))
    internals.attach_copy(module, trainer)
    internals.claim_dtype(module, torch.float64)
    assert (module.trainer, module.dtype, module.training_step.__self__) == (trainer, torch.float64, module)


def test_standing_at_the_first_batch():
    trainer, module, loader = L.Trainer(logger=False, max_steps=1, **QUIET), Model(mlp()), blob_loaders()[0]
    internals.stand_at_first_batch(trainer, module, torch.optim.SGD(module.parameters()), loader, math.inf)
    assert (module.trainer, trainer.train_dataloader, trainer.training) == (trainer, loader, True)
    assert (trainer.num_training_batches, trainer.estimated_stepping_batches) == (math.inf, 1)
    assert internals.trainer_of(module) is trainer


@pytest.mark.parametrize("automatic", [True, False])
def test_standing_at_another_step(automatic):
    trainer, module = L.Trainer(logger=False, **QUIET), Model(mlp())
    module.automatic_optimization = automatic
    trainer.strategy.connect(module)
    internals.stand_at(trainer, 3, 17)
    assert (trainer.current_epoch, trainer.global_step) == (3, 17)


@pytest.mark.parametrize("limit", [{"max_epochs": 2}, {"max_steps": 8}])
def test_the_last_epoch_that_ran(fit, tmp_path, limit):
    saver = ModelCheckpoint(tmp_path, "during", save_on_train_epoch_end=True, enable_version_counter=False)
    trainer = fit(Model(mlp()), [saver], *blob_loaders(), enable_checkpointing=True, **limit).trainer
    trainer.save_checkpoint(tmp_path / "after.ckpt")
    saved = [torch.load(tmp_path / f"{name}.ckpt") for name in ("during", "after")]
    assert [internals.last_epoch(x) for x in (trainer, *saved)] == [1, 1, 1]


def test_tensors_optimizers_and_buffers():
    p = torch.nn.Parameter(torch.ones(2))
    assert [internals.unscales_in_step(torch.optim.Adam([p], fused=fused)) for fused in (False, True)] == [False, True]
    p.register_hook(abs), p.register_post_accumulate_grad_hook(id)
    assert [list(hooks.values()) for hooks in internals.tensor_hooks(p)] == [[abs], [id]]
    layer = torch.nn.Linear(1, 1)
    layer.register_full_backward_hook(max), layer.register_full_backward_pre_hook(min)
    assert [list(hooks.values()) for hooks in internals.backward_hooks(layer)] == [[max], [min]]
    before = internals.version_of(p)
    p.detach().add_(1)
    assert internals.version_of(p) == before + 1
    assert [name for _, name, _ in internals.buffer_slots(mlp(norm=True))] == [
        "running_mean",
        "running_var",
        "num_batches_tracked",
    ]


def test_loaders_and_samplers():
    assert internals.unsharded_sampler(DistributedSampler(range(5), 2, 0)) == range(5)
    inner = SubsetRandomSampler([3, 4])
    assert internals.unsharded_sampler(DistributedSamplerWrapper(inner, num_replicas=2, rank=0)) is inner


def test_views_and_a_modules_own_tables():
    x, norm = torch.zeros(4), torch.nn.BatchNorm1d(2)
    assert internals.share_memory(x, x[1:])
    assert not internals.share_memory(x, x.clone())
    parameters, buffers = internals.own_tables(norm)
    assert parameters["weight"] is norm.weight
    assert buffers["running_mean"] is norm.running_mean
