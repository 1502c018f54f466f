"""Tags that `EarlyStopping`, `ModelCheckpoint` or a learning-rate scheduler monitors."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_vp.core.devices import widest
from lightning_vp.engine.guard import SetupError
from lightning_vp.engine.settings import Settings
from lightning_vp.probing import internals
from lightning_vp.reporting.tags import OVERHEAD
from lightning_vp.reporting.writer import Writer


class Monitors:
    """Knows which callbacks must measure before a check, and hands the fresh values to Lightning.

    Attributes:
        at_update: the callbacks that must measure the last update before a check.
        at_rest: those that must measure the weights at the check.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._checked_at = trainer, -1
        self._fresh_at_rest: dict[str, bool] = {}
        self._periods: list[int] = []
        self.at_update: set[str] = set()
        self.at_rest: set[str] = set()

    def find(self, diagnostics: Sequence[Settings]) -> None:
        """Look for monitors of the diagnostics' tags. Raises if one waits for a diagnostic that is not there."""
        families = [(x.name, tag) for x in diagnostics for tag in x.tags] + [("", OVERHEAD)]
        families += [
            (cls.__name__, tag)
            for cls in internals.subclasses(Settings)
            if isinstance(tags := vars(cls).get("tags"), Sequence)
            for tag in tags
        ]
        watchers: list[Any] = [*self._trainer.callbacks, *self._trainer.lr_scheduler_configs]  # type: ignore[attr-defined]
        for watcher in watchers:
            tag = getattr(watcher, "monitor", None)
            if not (isinstance(tag, str) and (found := next((x for x in families if x[1].covers(tag)), None))):
                continue
            owner, family = found
            at_update, at_rest = (owner, family.with_weights_of) if family.at_update else (None, owner)
            if missing := {at_update, at_rest} - {None, "", *(x.name for x in diagnostics)}:
                if not tag.startswith("vp_"):  # it may as well be the user's own
                    continue
                raise SetupError(
                    f"The monitored tag {tag!r} is measured by `{missing.pop()}`. Add that callback to the Trainer."
                )
            self._fresh_at_rest[tag] = bool(at_rest)
            self.at_update.update(filter(None, [at_update]))
            self.at_rest.update(filter(None, [at_rest]))
            stepwise = getattr(watcher, "interval", None) == "step"
            self._periods.append(watcher.frequency if stepwise else internals.steps_between_checkpoints(watcher))

    @property
    def owners(self) -> set[str]:
        """The callbacks that measure for a check in either way."""
        return self.at_rest | self.at_update

    def __bool__(self) -> bool:
        return bool(self._fresh_at_rest)

    def __contains__(self, tag: str) -> bool:
        return tag in self._fresh_at_rest

    def is_stale(self, step: int) -> bool:
        """Say whether the weights at `step` must be measured for a check."""
        return bool(self.at_rest) and step != self._checked_at

    def checked_after(self, steps: int) -> bool:
        """Say whether a monitor checks at the end of the batch that brings the count of steps to `steps`."""
        return any(period and steps % period == 0 for period in self._periods)

    def check_follows(self, step: int) -> bool:
        """Say whether a monitor may check between the update at `step` and the next."""
        trainer = self._trainer
        if (
            trainer.is_last_batch
            or trainer.should_stop
            or step + 1 == trainer.max_steps
            or self.checked_after(step + 1)
        ):
            return True
        loop, period = trainer.fit_loop, trainer.val_check_batch
        if period is None:  # validation runs by the clock
            return True
        done = (loop.total_batch_idx if trainer.check_val_every_n_epoch is None else loop.batch_idx) + 1
        if loop.batch_idx + 1 == trainer.num_training_batches:
            return True
        return not math.isinf(period) and -done % period < trainer.accumulate_grad_batches

    def publish(self, writer: Writer, step: int) -> None:
        """Give Lightning each monitored value. Raises if one could not be measured."""
        self._checked_at = step
        for tag, at_rest in self._fresh_at_rest.items():
            measured_at, value = writer.latest.get(tag, (None, math.nan))
            if measured_at is None or (at_rest and measured_at != step):
                raise RuntimeError(
                    f"The monitored tag {tag!r} could not be measured at step {step}. Check the schedule's name, and "
                    "see the warnings and the run card for what was left out and why."
                )
            device = self._trainer.strategy.root_device
            internals.monitored_metrics(self._trainer)[tag] = torch.tensor(value, dtype=widest(device), device=device)
