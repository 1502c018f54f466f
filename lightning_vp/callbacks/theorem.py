"""Whether a run is the plain SGD that [VN]'s sums assume, and whether its theorem covers the run."""

import torch
from torch import Tensor

from lightning_vp.core.space import storage_of
from lightning_vp.engine import refusals
from lightning_vp.engine.context import Context
from lightning_vp.engine.diagnostic import Diagnostic
from lightning_vp.engine.moment import Moment
from lightning_vp.probing import internals

_SGD_OPTIONS = {"momentum": "momentum", "weight_decay": "weight decay", "maximize": "`maximize`"}


class Coverage:
    """Collects the first reason against each of the two. A reason, once found, holds for the rest of the run.

    Args:
        edited: whether a callback was seen to change the gradient before the library read it.

    Attributes:
        not_sgd: why the update is not ηG, or None.
        uncovered: why else [141] does not apply, or None.
    """

    def __init__(self, context: Context, edited: bool) -> None:
        self.context, self._edited = context, edited
        self._expected: tuple[Tensor, Tensor] | None = None
        self.not_sgd: str | None = None
        self.uncovered: str | None = None

    def inspect(self, moment: Moment) -> None:
        """Look at the settings, and note where plain SGD would take the weights. The sandbox must be closed."""
        self.not_sgd = self.not_sgd or self._departure()
        if self.not_sgd:
            return
        self.uncovered = self.uncovered or self._exclusion(moment)
        space, update = self.context.space, moment.update
        if update is not None and moment.applied:
            expected = update.gradient()
            for part, group in zip(space.split(expected), space.groups, strict=True):
                part *= -float(update.rates[group])
            length = space.norm(expected)
            internals.add_each(space.split(expected), [storage_of(p) for p in space.parameters])
            self._expected = expected, length

    def verify(self) -> None:
        """Compare the weights after the update with plain SGD's. This finds hooks that clip, mask or project."""
        if self._expected is None:
            return
        (expected, length), self._expected, space = self._expected, None, self.context.space
        rounding = max(torch.finfo(p.dtype).eps for p in space.parameters) * (space.norm(expected) + length)
        internals.add_each(space.split(expected), [storage_of(p) for p in space.parameters], -1.0)
        if space.norm(expected) > 1e-3 * length + 2 * rounding:
            self.not_sgd = "the weights were seen to move by something other than ηG"

    def _departure(self) -> str | None:
        trainer, optimizer = self.context.trainer, self.context.optimizer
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
        context = self.context
        for callback in context.trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, Diagnostic) and callback.needs.changes_training:
                return f"`{callback.name}` chooses the updates by the data"
        if refusals.follows_a_metric(context.trainer):
            return "the learning rate follows a monitored metric"
        if not context.trainer.lightning_module.automatic_optimization:
            return "under manual optimization the module decides on the updates"
        hooked = any(any(internals.tensor_hooks(p)) for p in context.space.parameters)
        if (
            hooked
            or self._edited
            or internals.overrides(context.trainer.lightning_module, "backward", "on_after_backward")
        ):
            return "`backward`, a hook after it or a tensor hook may change the gradient, and probes run none"
        if not context.data.repeats:
            return "the size of the training set is not known"
        if moment.buffers is not None and any(context.ranks.gather(moment.buffers.changed())):
            return "the model has buffers that follow the data, as BatchNorm's do"
        return None
