"""What keeps an update without a measurement cheap: hooks that are not called, and accounting in bulk."""

from collections.abc import Sequence
from itertools import islice

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from lightning_vp.core.space import ParameterSpace
from lightning_vp.engine.gradients import learning_rates
from lightning_vp.engine.needs import Needs
from lightning_vp.probing import internals

_LONGEST_BACKLOG = 64
_USED_HOOKS = ("on_train_batch_start", "on_before_optimizer_step", "on_train_batch_end", "on_validation_batch_start")
_HOOKS = (*_USED_HOOKS, "on_before_backward", "on_before_zero_grad", "on_after_backward")


def skip_unused_hooks(callback: object, needs: Needs | None, accumulates: bool) -> None:
    """Make Lightning pass over the hooks that would do nothing. It calls only those that are callable.

    Args:
        needs: those of the fit, if this callback owns it.
    """
    restore_hooks(callback)
    sees_losses = bool(needs and (needs.training_loss or needs.history or (needs.halfway and accumulates)))
    used = [*_USED_HOOKS, *["on_before_backward"] * sees_losses] if needs else []
    vars(callback).update(
        {hook: None for hook in _HOOKS if hook not in used and not internals.overrides(callback, hook)}
    )


def restore_hooks(callback: object) -> None:
    """Undo `skip_unused_hooks`."""
    for hook in _HOOKS:
        if vars(callback).get(hook, hook) is None:
            del vars(callback)[hook]


def _may_recover(trainer: Trainer, optimizer: Optimizer) -> bool:
    """Say whether anything could keep a gradient that is not finite from reaching the weights."""
    step = "on_before_optimizer_step"
    return (
        type(optimizer) not in (SGD, Adam, AdamW)
        or getattr(trainer.precision_plugin, "scaler", None) is not None
        or trainer.gradient_clip_algorithm == "value"
        or internals.overrides(type(trainer.lightning_module), step, "configure_gradient_clipping", "optimizer_step")
        or any(internals.overrides(callback, step) for callback in trainer.callbacks)  # type: ignore[attr-defined]
    )


class Backlog:
    """Costs one operation an update, and works out the rest for many updates at once.

    A training step evicts the library's code from the processor's caches, so each separate operation afterwards costs
    some tens of microseconds. The gradient's smallest tensor stands for the whole, unless something could repair
    it: any other entry that is not finite spoils the weights, and so every later gradient.
    """

    def __init__(self, trainer: Trainer, optimizer: Optimizer, space: ParameterSpace) -> None:
        self._optimizer, self._space = optimizer, space
        self._parameters = sorted(space.parameters, key=lambda p: p.numel())
        self._width = len(self._parameters) if _may_recover(trainer, optimizer) else 1
        self._updates: list[tuple[int, Sequence[float | Tensor], Sequence[Tensor]]] = []

    def __len__(self) -> int:
        return len(self._updates)

    def add(self, step: int) -> bool:
        """Note the update that is about to be made. Say whether it is time to `drain`."""
        gradients = list(islice((gradient for p in self._parameters if (gradient := p.grad) is not None), self._width))
        norms = self._space.part_norms(gradients) if gradients else ()
        self._updates.append((step, learning_rates(self._optimizer), norms))
        return len(self._updates) >= _LONGEST_BACKLOG

    def drain(self) -> tuple[list[int], list[Sequence[float | Tensor]], Tensor]:
        """Return the steps, their learning rates, and for each whether it had a finite gradient."""
        updates, self._updates, space = self._updates, [], self._space
        width, zero = self._width, torch.zeros((), dtype=space.dtype, device=space.device)
        absent = zero + torch.nan
        rows = [[*norms, *[zero if norms else absent] * (width - len(norms))] for _, _, norms in updates]
        norms = torch.stack([norm for row in rows for norm in row]).view(len(updates), width)
        return [step for step, _, _ in updates], [rates for _, rates, _ in updates], space.joined(norms).isfinite()
