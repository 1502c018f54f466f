"""Drops one update without wrapping the optimizer."""

from contextlib import AbstractContextManager

from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lightning_vp.probing import internals
from lightning_vp.probing.environment import shadowed
from lightning_vp.probing.snapshot import SavedBuffers, load


def dropping(trainer: Trainer, optimizer: Optimizer, buffers: SavedBuffers | None) -> AbstractContextManager[None]:
    """Undo what the batches did to the buffers, and return a context in which the optimizer's step changes nothing.

    Torch's optimizers leave a parameter and its state alone when its gradient is None. The gradients are cleared in
    place of clipping, the last hook before the step, since the user's own hooks and the clipping expect to find them.
    """
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    if scaler is not None and internals.unscales_in_step(optimizer):
        scaler.unscale_(optimizer)  # so that the scaler still learns of an overflow
    if buffers is not None:
        load(buffers.undoing())
    module = trainer.lightning_module
    return shadowed(module, "configure_gradient_clipping", lambda *_, **__: optimizer.zero_grad(set_to_none=True))
