"""What all callbacks share: their common arguments, and hooks that hand over to one object per fit."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import lightning.pytorch as lightning
import pytorch_lightning

from lightning_vp.callbacks import checkpoint
from lightning_vp.core import checks
from lightning_vp.probing import internals

if TYPE_CHECKING:
    from lightning_vp.callbacks.fit import Fit
    from lightning_vp.callbacks.meter import Meter
    from lightning_vp.callbacks.trajectory import Trajectory


_STEP_HOOKS = {
    "on_train_batch_start",
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_train_batch_end",
    "on_validation_batch_start",
}


def _loader(name: str, value: Any) -> Any:
    if value is not None and (isinstance(value, str | Iterator) or not isinstance(value, Iterable)):
        remedy = "Wrap a data set in a `DataLoader`, and turn a generator into a list of batches."
        raise TypeError(f"`{name}` must be a loader that can be read more than once, but got {value!r:.80}. {remedy}")
    return value


class Diagnostic(lightning.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """The base of every callback. It works with both of Lightning's package names.

    Args:
        every_n_steps: measure where `(step + 1) % every_n_steps == 0`. By default measurements are spaced to keep
            within `budget`.
        budget: the share of training, counted in passes, that the callbacks without `every_n_steps` may add together.
        heldout: a loader of data that training never sees. The default, also written "val", is the first validation
            loader.
        heldout_samples: how many held-out samples a measurement uses.
        train_data: a loader of the training set without augmentation. The default is batches that were trained on.
        train_samples: how many training samples a measurement uses.
        loss_fn: `loss_fn(module, batch)` gives per-sample losses of shape (B,), whose mean is the training loss. With
            several optimizers, a list of one for each. The default is the module's `per_sample_loss(batch)` if it has
            one, else what its `training_step` computes.
        seed: seeds the library's own random draws.
        figures: draw the Matplotlib figures at the end of the fit. They are left out if any callback says False.

    Attributes:
        run_card: the last fit's run card, in Markdown.
    """

    #: The callback's place within each phase, whatever its place in the Trainer's list.
    turn = 0

    def __init__(
        self,
        *,
        every_n_steps: int | None = None,
        budget: float = 0.05,
        heldout: Any = None,
        heldout_samples: int | None = None,
        train_data: Any = None,
        train_samples: int | None = None,
        loss_fn: Callable[..., Any] | list[Callable[..., Any]] | None = None,
        seed: int = 0,
        figures: bool = True,
    ) -> None:
        self.every_n_steps = checks.optional_count("every_n_steps", every_n_steps)
        self.budget = checks.number("budget", budget)
        self.heldout = None if isinstance(heldout, str) and heldout == "val" else _loader("heldout", heldout)
        self.heldout_samples = checks.optional_count("heldout_samples", heldout_samples, least=2)
        self.train_data = _loader("train_data", train_data)
        self.train_samples = checks.optional_count("train_samples", train_samples)
        functions = loss_fn if isinstance(loss_fn, Sequence) else [loss_fn]
        if loss_fn is not None and not (functions and all(map(callable, functions))):
            raise TypeError(f"`loss_fn` must be a function `loss_fn(module, batch)`, but got {loss_fn!r:.80}.")
        self.loss_fn = loss_fn
        self.seed = checks.count("seed", seed, least=0)
        self.figures = checks.flag("figures", figures)
        self.run_card = ""
        self._fit: Fit | None = None
        self._state: dict[str, Any] | None = None

    @property
    def kind(self) -> str:
        """The name of the library's class that this is, or is a subclass of."""
        return next(cls.__name__ for cls in type(self).__mro__ if Diagnostic in cls.__bases__)

    def meter(self, trajectory: "Trajectory") -> "Meter":
        """Return the object that does this callback's work along one optimizer's trajectory."""
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        # Lightning binds `log` and `log_dict` to the module, which a copy of the callback should not drag along.
        return {name: value for name, value in vars(self).items() if name not in ("log", "log_dict")} | {"_fit": None}

    # The first of our callbacks in the Trainer's list owns the fit. In the others every hook below does nothing.

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        from lightning_vp.callbacks.fit import Fit  # it needs the callbacks, which need this class

        leads = stage == "fit" and _ours(trainer)[0] is self
        self._fit = Fit(trainer, _ours(trainer)) if leads else None
        used = self._fit.step_hooks if self._fit else ()
        internals.skip_hooks(self, _STEP_HOOKS, False)
        if (
            type(self).__module__.startswith(__package__) and stage == "fit"
        ):  # a user's subclass may have hooks of its own
            internals.skip_hooks(self, _STEP_HOOKS.difference(used), True)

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
            self._fit.before_monitors_check()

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

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.finish_after_the_other_hooks()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._fit:
            self._fit.abandon()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._fit:
            self._state = self._fit.tear_down() or self._state
        self._fit = None
        internals.skip_hooks(self, _STEP_HOOKS, False)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, saved: dict[str, Any]) -> None:
        state = self._fit.state_dict() if self._fit and self._fit.started else self._state
        if state and _ours(trainer)[0] is self:
            saved[checkpoint.KEY] = state

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, saved: dict[str, Any]) -> None:
        self._state = checkpoint.read(saved)


def _ours(trainer: Any) -> list[Diagnostic]:
    return [callback for callback in trainer.callbacks if isinstance(callback, Diagnostic)]
