"""Tags that `EarlyStopping`, `ModelCheckpoint` or a learning-rate scheduler monitors."""

import math
from collections.abc import Collection
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_vp.callbacks.meter import SetupError
from lightning_vp.probing import internals
from lightning_vp.reporting.tags import Tag, family_of
from lightning_vp.reporting.writer import Writer


class Monitors:
    """Knows which callbacks must measure before a check, and hands the fresh values to Lightning.

    Attributes:
        at_update: the callbacks that must measure the last update before a check.
        at_rest: those that must measure the weights at the check.
    """

    def __init__(self, trainer: Trainer, present: Collection[str]) -> None:
        self._trainer = trainer
        self._families: dict[str, Tag] = {}
        self._periods = []
        watchers: list[Any] = [*trainer.callbacks, *trainer.lr_scheduler_configs]  # type: ignore[attr-defined]
        for watcher in watchers:
            tag = getattr(watcher, "monitor", None)
            if not (isinstance(tag, str) and tag.startswith("vp_") and (family := _family(tag, present))):
                continue
            self._families[tag] = family
            stepwise = getattr(watcher, "interval", None) == "step"
            self._periods.append(watcher.frequency if stepwise else internals.steps_between_checkpoints(watcher))
        self.at_update = {family.at_update for family in self._families.values() if family.at_update}
        self.at_rest = {family.at_rest for family in self._families.values() if family.at_rest}

    def __bool__(self) -> bool:
        return bool(self._families)

    def __contains__(self, tag: str) -> bool:
        return tag in self._families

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
        for tag, family in self._families.items():
            measured_at, value = writer.latest.get(tag, (None, math.nan))
            if measured_at is None or (family.at_rest and measured_at != step):
                raise RuntimeError(
                    f"The monitored tag {tag!r} could not be measured at step {step}. Check the schedule's name, and "
                    "see the warnings and the run card for what was left out and why."
                )
            device = self._trainer.strategy.root_device
            internals.monitored_metrics(self._trainer)[tag] = torch.tensor(value, dtype=torch.float64, device=device)


def _family(tag: str, present: Collection[str]) -> Tag | None:
    """Return a monitored tag's family, or None if the tag is the user's own."""
    family = family_of(tag)
    if family is not None:
        for name in {family.at_update, family.at_rest} - {None, *present}:
            raise SetupError(f"The monitored tag {tag!r} is measured by `{name}`. Add that callback to the Trainer.")
    return family
