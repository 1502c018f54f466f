"""Drops one update without wrapping the optimizer."""

from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lightning_vp.probing import internals
from lightning_vp.probing.environment import shadowed
from lightning_vp.probing.snapshot import SavedBuffers, load


class UpdateDropper:
    """Torch's optimizers leave a parameter and its state alone when its gradient is None.

    The gradients are cleared in place of clipping, the last hook before the step, since the user's own hooks and the
    clipping itself expect to find them.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._shadow = ExitStack()

    def drop(self, optimizer: Optimizer, buffers: SavedBuffers | None) -> None:
        """Make the coming step change nothing, and undo what its batches did to the buffers."""
        scaler = getattr(self._trainer.precision_plugin, "scaler", None)
        if scaler is not None and internals.unscales_in_step(optimizer):
            scaler.unscale_(optimizer)  # so that the scaler still learns of an overflow
        if buffers is not None:
            load(buffers.changed())

        def clear(*args: Any, **kwargs: Any) -> None:
            optimizer.zero_grad(set_to_none=True)

        self._shadow.enter_context(shadowed(self._trainer.lightning_module, "configure_gradient_clipping", clear))

    def detach(self) -> None:
        """Remove the stand-in from the module."""
        self._shadow.close()
