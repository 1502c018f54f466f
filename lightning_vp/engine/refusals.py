"""Setups that cannot work, each refused before the first update with its cause and its remedy."""

import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lightning_vp.core.schedules.admissible import Ghost
from lightning_vp.core.space import ParameterSpace, is_sharded
from lightning_vp.engine.data import FitData
from lightning_vp.engine.guard import SetupError
from lightning_vp.engine.settings import Settings
from lightning_vp.probing.ghost import GhostTrajectory
from lightning_vp.probing.internals import class_names
from lightning_vp.probing.loaders import known_indices, shared_share
from lightning_vp.probing.sandbox import Subject

_STRATEGIES = {"SingleDeviceStrategy", "DDPStrategy", "ModelParallelStrategy"}
#: Subclasses of the above that keep weights or gradients where the library has not been run on them.
_OTHER_STRATEGIES = {"DeepSpeedStrategy", "SingleDeviceXLAStrategy", "XLAStrategy"}


def check_diagnostics(trainer: Trainer, callbacks: Sequence[Settings]) -> None:
    """Refuse what can be seen before the optimizers exist."""
    for name, count in Counter(callback.name for callback in callbacks).items():
        if count > 1:
            raise SetupError(f"The Trainer has {count} `{name}` callbacks, which would write the same tags. Keep one.")
    for pattern, count in Counter(tag.pattern for callback in callbacks for tag in callback.tags).items():
        if count > 1:
            raise SetupError(f"{count} callbacks declare the tag {pattern!r}. Give each its own.")
    for argument in ("seed", "budget", "sample_memory"):
        if len({getattr(callback, argument) for callback in callbacks}) > 1:
            given = ", ".join(f"{type(callback).__name__}: {getattr(callback, argument)}" for callback in callbacks)
            raise SetupError(f"The callbacks share one `{argument}` but disagree on it ({given}). Give all the same.")
    strategy = class_names(trainer.strategy)
    if not strategy & _STRATEGIES or strategy & _OTHER_STRATEGIES:
        raise SetupError(
            f"lightning_vp has not been run with {type(trainer.strategy).__name__}, so it cannot promise right figures "
            "or an unchanged run. Use one device, DDP, or FSDP2 through `ModelParallelStrategy`."
        )
    if (kind := trainer.strategy.root_device.type) != "cpu" and not hasattr(
        getattr(torch, kind, None), "get_rng_state"
    ):
        raise SetupError(
            f"torch has no device module for {kind}, so lightning_vp cannot keep that device's random stream as it is. "
            "Use another accelerator, or leave its callbacks out."
        )
    module = trainer.lightning_module
    if "dataloader_iter" in inspect.signature(module.training_step).parameters:
        raise SetupError(
            "`training_step` takes `dataloader_iter`, so a probe cannot hand it a batch. Take `batch` instead."
        )
    judges = [x for x in callbacks if x.needs.essential or x.needs.changes_training]
    if judges and not module.automatic_optimization:
        raise SetupError(
            f"`{judges[0].name}` cannot drop an update under manual optimization, where the module steps the "
            "optimizer. Use automatic optimization, or a diagnostic that only records."
        )


def check_optimizers(trainer: Trainer, callbacks: Sequence[Settings]) -> None:
    """Refuse optimizers that have no single gradient per update, and lists of losses that do not match them."""
    if any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in trainer.optimizers):
        raise SetupError(
            "LBFGS evaluates many gradients at moving weights within one update, so there is no G_t to analyse. "
            "Use a first-order optimizer, or leave the lightning_vp callbacks out."
        )
    for callback in callbacks:
        if isinstance(callback.loss_fn, Sequence) and len(callback.loss_fn) != len(trainer.optimizers):
            raise SetupError(
                f"`loss_fn` lists {len(callback.loss_fn)} functions and the module has {len(trainer.optimizers)} "
                "optimizers. Give one for each, in the order of `configure_optimizers`."
            )


def check_sharding(space: ParameterSpace, ranks: int) -> None:
    """Refuse any sharding but FSDP2's: every parameter cut along its first axis over all processes."""
    parameters: list[Any] = space.parameters
    for name, p in zip(space.names, parameters, strict=True):
        if space.sharded and not (is_sharded(p) and p.device_mesh.shape == (ranks,) and p.placements[0].is_shard(0)):
            raise SetupError(
                f"The parameter {name!r} is not sharded along its first axis over all ranks, and lightning_vp has been "
                "run with no other layout. Apply `fully_shard` to the whole model, with `tensor_parallel_size=1`."
            )


def follows_a_metric(trainer: Trainer) -> bool:
    """Say whether a learning rate is driven by a monitored metric, and so by the data."""
    schedulers: Any = trainer.lr_scheduler_configs
    return any(c.reduce_on_plateau or "ReduceLROnPlateau" in class_names(c.scheduler) for c in schedulers)


def checked_ghost(
    data: FitData,
    callbacks: Sequence[Settings],
    optimizer: Optimizer,
    subject: Callable[[], Subject],
    name: str,
    ghost: Ghost,
) -> GhostTrajectory:
    """Return a ghost's trajectory, unless it would not be independent of the training set."""
    real = subject()
    where, trainer = f"`references[{name!r}]`", real.stage.trainer
    others = [("training", trainer.train_dataloader, data.trained_indices)]
    for callback in callbacks:
        heldout = getattr(data.source("heldout", callback.heldout), "loader", None)
        others += [
            (role, x, known_indices(x)) for role, x in (("training", callback.train_data), ("held-out", heldout))
        ]
    own = known_indices(ghost.data)
    for role, loader, indices in others:
        by_index = own is not None and indices is not None
        same = loader is not None and getattr(loader, "dataset", loader) is getattr(ghost.data, "dataset", ghost.data)
        if shared_share(ghost.data, own or (), loader, indices or ()) if by_index else same:
            raise SetupError(
                f"The `data` of the Ghost in {where} shares samples with the {role} set, so the reference would not be "
                "independent of it. Set aside a third split for the ghost."
            )
    if follows_a_metric(trainer):
        raise SetupError(
            f"The Ghost in {where} would follow a learning rate that depends on the data. Use a fixed learning-rate "
            "schedule, or a deterministic reference."
        )
    if real.space.sharded:
        raise SetupError(f"The Ghost in {where} needs a copy of the model, which FSDP cannot give. Use DDP.")
    if not trainer.lightning_module.automatic_optimization and len(trainer.optimizers) > 1:
        raise SetupError(f"The Ghost in {where} cannot replay several optimizers. Use a deterministic reference.")
    return GhostTrajectory(real, optimizer, ghost.data, callbacks[0].seed)
