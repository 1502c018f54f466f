"""Whether a run is the plain SGD that [VN]'s sums assume, and whether its theorem covers the run."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lightning_vp.callbacks import refusals
from lightning_vp.callbacks.moment import Moment
from lightning_vp.core.space import storage_of
from lightning_vp.probing import internals

if TYPE_CHECKING:
    from lightning_vp.callbacks.trajectory import Trajectory

_SGD_OPTIONS = {"momentum": "momentum", "weight_decay": "weight decay", "maximize": "`maximize`"}


class Coverage:
    """Collects the first reason against each of the two. A reason, once found, holds for the rest of the run.

    Args:
        edited: whether a callback was seen to change the gradient before the library read it.

    Attributes:
        not_sgd: why the update is not ηG, or None.
        uncovered: why else [141] does not apply, or None.
    """

    def __init__(self, trajectory: "Trajectory", edited: bool) -> None:
        self._trajectory, self._edited = trajectory, edited
        self._expected: tuple[Tensor, Tensor] | None = None
        self.not_sgd: str | None = None
        self.uncovered: str | None = None

    def inspect(self, moment: Moment) -> None:
        """Look at the settings, and note where plain SGD would take the weights. The sandbox must be closed."""
        self.not_sgd = self.not_sgd or self._departure()
        if self.not_sgd:
            return
        self.uncovered = self.uncovered or self._exclusion(moment)
        space, update = self._trajectory.space, moment.update
        if update is not None and moment.applied:
            expected = update.gradient()
            for part, group in zip(space.split(expected), space.groups, strict=True):
                part *= -float(update.rates[group])
            length = space.norm(expected)
            torch._foreach_add_(space.split(expected), [storage_of(p) for p in space.parameters])
            self._expected = expected, length

    def verify(self) -> None:
        """Compare the weights after the update with plain SGD's. This finds hooks that clip, mask or project."""
        if self._expected is None:
            return
        (expected, length), self._expected, space = self._expected, None, self._trajectory.space
        rounding = max(torch.finfo(p.dtype).eps for p in space.parameters) * (space.norm(expected) + length)
        torch._foreach_sub_(space.split(expected), [storage_of(p) for p in space.parameters])
        if space.norm(expected) > 1e-3 * length + 2 * rounding:
            self.not_sgd = "the weights were seen to move by something other than ηG"

    def _departure(self) -> str | None:
        trainer, optimizer = self._trajectory.trainer, self._trajectory.optimizer
        if not isinstance(optimizer, torch.optim.SGD):
            return f"the optimizer is {type(optimizer).__name__}"
        for option, words in _SGD_OPTIONS.items():
            if any(group[option] for group in optimizer.param_groups):
                return f"the optimizer uses {words}"
        own_clipping = internals.overrides(type(trainer.lightning_module), "configure_gradient_clipping")
        if trainer.gradient_clip_val or own_clipping:
            return "gradients are clipped"
        return None

    def _exclusion(self, moment: Moment) -> str | None:
        trajectory = self._trajectory
        callbacks: list[Any] = list(trajectory.callbacks)
        if any(callback.kind == "SkipSGD" and not callback.dry_run for callback in callbacks):
            return "`SkipSGD` chooses the updates by the data"
        if refusals.follows_a_metric(trajectory.trainer):
            return "the learning rate follows a monitored metric"
        if not trajectory.trainer.lightning_module.automatic_optimization:
            return "under manual optimization the module decides on the updates"
        hooked = any(any(internals.tensor_hooks(p)) for p in trajectory.space.parameters)
        if (
            hooked
            or self._edited
            or internals.overrides(trajectory.trainer.lightning_module, "backward", "on_after_backward")
        ):
            return "`backward`, a hook after it or a tensor hook may change the gradient, and probes run none"
        if not trajectory.data.repeats:
            return "the size of the training set is not known"
        if moment.buffers is not None and any(trajectory.ranks.gather(bool(moment.buffers.changed()))):
            return "the model has buffers that follow the data, as BatchNorm's do"
        return None
