"""The base of every diagnostic: a Lightning callback whose hooks hand over to one object per fit."""

from typing import Any

import lightning.pytorch as lightning
import pytorch_lightning

from lightning_vp.engine import checkpoint, idle
from lightning_vp.engine.fit import Fit
from lightning_vp.engine.meter import Definition
from lightning_vp.engine.state import Phase


class Diagnostic(Definition, lightning.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """The base of every callback, and of your own. It works with both of Lightning's package names.

    A subclass declares its `needs` and its `tags`, and returns a `Meter` from `meter`. `Settings` has its arguments.
    """

    _fit: Fit | None = None
    _state: dict[str, Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        # Lightning binds `log` and `log_dict` to the module, which a copy of the callback should not drag along.
        return {name: value for name, value in vars(self).items() if name not in ("log", "log_dict")} | {"_fit": None}

    # The first of our callbacks in the Trainer's list owns the fit. In the others every hook below does nothing.

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._fit = Fit(trainer, _ours(trainer)) if stage == "fit" and _ours(trainer)[0] is self else None
        if self._fit:
            self._fit.listen(True)
        if stage == "fit":
            idle.skip_unused_hooks(
                self, self._fit.state.needs if self._fit else None, trainer.accumulate_grad_batches > 1
            )

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.start(self._state)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._fit:
            self._fit.before_batch(batch, batch_idx)

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Any) -> None:
        if self._fit:
            self._fit.before_backward(loss)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        if self._fit:
            self._fit.before_update(optimizer)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._fit:
            self._fit.after_batch(outputs)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit and not trainer.sanity_checking:
            self._fit.refresh_monitors()

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._fit and not trainer.sanity_checking:
            self._fit.before_validation_batch(batch, dataloader_idx)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.after_validation()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.after_epoch()
            self._fit.refresh_monitors()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.finish_after_the_other_hooks()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._fit:
            self._fit.interrupt(exception)
            self._fit.listen(False)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._fit:
            self._fit.listen(False)
            self._fit.tear_down()
            self._state = self._fit.final_state or self._state
        self._fit = None
        idle.restore_hooks(self)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, saved: dict[str, Any]) -> None:
        running = self._fit and self._fit.state.phase > Phase.SET_UP
        state = self._fit.state_dict() if self._fit and running else self._state
        if state and _ours(trainer)[0] is self:
            saved[checkpoint.KEY] = state

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, saved: dict[str, Any]) -> None:
        self._state = checkpoint.read(saved)


def _ours(trainer: Any) -> list[Diagnostic]:
    return [callback for callback in trainer.callbacks if isinstance(callback, Diagnostic)]
