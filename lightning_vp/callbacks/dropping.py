"""Drops one update without wrapping the optimizer."""

from typing import Any

from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lightning_vp.probing import internals
from lightning_vp.probing.buffers import SavedBuffers

_LAST_HOOK = "configure_gradient_clipping"


class UpdateDropper:
    """Torch's optimizers leave a parameter and its state alone when its gradient is None.

    The gradients are cleared in place of clipping, the last hook before the step, since the user's own hooks and the
    clipping itself expect to find them.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._shadowed: dict[str, Any] | None = None

    def drop(self, optimizer: Optimizer, buffers: SavedBuffers | None) -> None:
        """Make the coming step change nothing, and undo what its batches did to the buffers."""
        scaler = getattr(self._trainer.precision_plugin, "scaler", None)
        if scaler is not None and internals.unscales_in_step(optimizer):
            scaler.unscale_(optimizer)  # so that the scaler still learns of an overflow
        if buffers is not None:
            buffers.load()
        attributes = vars(self._trainer.lightning_module)
        self._shadowed = {name: attributes[name] for name in attributes.keys() & {_LAST_HOOK}}
        attributes[_LAST_HOOK] = lambda *args, **kwargs: optimizer.zero_grad(set_to_none=True)

    def detach(self) -> None:
        """Remove the stand-in from the module."""
        if self._shadowed is not None:
            attributes = vars(self._trainer.lightning_module)
            del attributes[_LAST_HOOK]
            attributes.update(self._shadowed)
            self._shadowed = None
