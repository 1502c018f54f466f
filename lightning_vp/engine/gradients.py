"""Reads the trained parameters and their gradient G from an optimizer, without changing either."""

from collections.abc import Collection, Sequence
from functools import cache

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_vp.core.ranks import Ranks
from lightning_vp.core.space import ParameterSpace
from lightning_vp.engine.capture import Capture
from lightning_vp.engine.moment import PendingUpdate
from lightning_vp.probing import internals
from lightning_vp.probing.pieces import lined_up


def trains_others(optimizer: Optimizer, known: Collection[int]) -> bool:
    """Say whether the optimizer can move a tensor whose id is not in `known`, such as one that was just unfrozen."""
    for group in optimizer.param_groups:
        for p in group["params"]:
            if id(p) not in known and p.requires_grad and p.numel():
                return True
    return False


def _named(trainer: Trainer, optimizer: Optimizer) -> dict[str, Tensor]:
    held = [p for group in optimizer.param_groups for p in group["params"]]
    named: dict[str, Tensor] = dict(trainer.lightning_module.named_parameters())
    inside = set(map(id, named.values()))
    return named | {f"optimizer.{n}": p for n, p in enumerate(held) if id(p) not in inside}


def has_parameters(trainer: Trainer, optimizer: Optimizer, names: Sequence[str], dimension: int | None) -> bool:
    """Say whether the module still has parameters of these names, with so many coordinates if that is given."""
    named = _named(trainer, optimizer)
    if not named.keys() >= set(names):
        return False
    return dimension in (None, sum(named[name].numel() * (1 + named[name].is_complex()) for name in names))


def space_of(trainer: Trainer, optimizer: Optimizer, ranks: Ranks, known: Sequence[str]) -> ParameterSpace:
    """Return the space of the `known` parameters, frozen since or not, followed by any others that are trained."""
    held = {id(p): (p, index) for index, group in enumerate(optimizer.param_groups) for p in group["params"]}
    named = _named(trainer, optimizer)
    trained = [name for name, p in named.items() if id(p) in held and p.requires_grad and p.numel()]
    parameters = {name: named[name] for name in (*known, *trained)}
    return ParameterSpace(parameters, [held.get(id(p), (p, 0))[1] for p in parameters.values()], ranks)


def comes_in_halves(trainer: Trainer) -> bool:
    """Say whether the gradient halfway through an update's micro-batches is plainly the sum of theirs."""
    owners = [trainer.lightning_module, *trainer.callbacks]  # type: ignore[attr-defined]
    edited = any(internals.overrides(x, "on_after_backward", "on_before_optimizer_step") for x in owners)
    scaled = getattr(trainer.precision_plugin, "scaler", None) is not None
    return trainer.accumulate_grad_batches % 2 == 0 and trainer.world_size == 1 and not (edited or scaled)


def pending_update(
    trainer: Trainer, optimizer: Optimizer, space: ParameterSpace, capture: Capture, ranks: Ranks
) -> PendingUpdate:
    """Describe the update that is about to be made: accumulated, averaged over ranks, unscaled and not yet clipped."""
    gradients = [p.grad for p in space.parameters]
    present = [gradient for gradient in gradients if gradient is not None]
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    unscale: Tensor | None = None
    if scaler is not None and internals.unscales_in_step(optimizer):
        unscale = 1 / scaler.scale(space.scalar(1.0))  # reads the scale without waiting for the device
    losses = list(capture.losses)

    @cache
    def norm() -> Tensor:
        scaled = space.norm_of(present) if present else space.scalar(float("nan"))
        return scaled if unscale is None else scaled * unscale

    def gradient() -> Tensor:
        flat = space.flatten(gradients)
        return flat if unscale is None else flat.mul_(unscale)

    def loss() -> float:
        if not losses and present:
            raise ValueError("A diagnostic that reads training's loss must declare `Needs(training_loss=True)`.")
        # Lightning has divided each by the number of micro-batches in a full update.
        full = trainer.accumulate_grad_batches / max(len(losses), 1) if trainer.accumulate_grad_batches > 1 else 1
        total = sum(ranks.gather(full * sum(map(float, losses)))) / ranks.size
        return total if scaler is None else total / scaler.get_scale()

    def halves() -> list[Tensor]:
        first, capture.halfway = capture.halfway, None
        whole = len(losses) == trainer.accumulate_grad_batches and len({piece.size for piece in pieces}) == 1
        if first is None or not whole or len(first) != space.size:
            return []
        second = gradient().sub_(first)
        return [first.mul_(2), second.mul_(2)]

    pieces = lined_up(capture.batches, ranks, "batch") if capture.batches else []
    rates = learning_rates(optimizer)
    given = [gradient is not None for gradient in gradients]
    return PendingUpdate(lambda: norm().clone(), gradient, given, rates, pieces, capture.origins, loss, halves)


def learning_rates(optimizer: Optimizer) -> list[Tensor | float]:
    """Return rates that later steps cannot change. An optimizer that sets its own step size has none, so NaN."""
    rates = [group.get("lr") for group in optimizer.param_groups]
    return [lr.clone() if isinstance(lr, Tensor) else float("nan") if lr is None else lr for lr in rates]
