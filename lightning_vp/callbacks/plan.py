"""How long a fit is planned to be, and which callbacks measure at which step."""

import math
from collections.abc import Mapping

from lightning.pytorch import Trainer

from lightning_vp.callbacks.refusals import class_names
from lightning_vp.core.cadence import Cadence

#: Lightning writes this into `max_epochs`, before any hook runs, when the user has set no limit.
_UNSET_EPOCHS = 1000


def planned_steps(trainer: Trainer) -> int | None:
    """Return the number of updates that the user's limits allow, or None if they set no finite one."""
    if trainer.max_epochs == _UNSET_EPOCHS and trainer.max_steps == -1:
        return None
    steps = trainer.estimated_stepping_batches
    return int(steps) if 0 < steps < math.inf else None


def _may_stop_early(trainer: Trainer) -> bool:
    stoppers = any(class_names(callback) & {"EarlyStopping", "Timer", "SkipSGD"} for callback in trainer.callbacks)  # type: ignore[attr-defined]
    open_ended = math.isinf(trainer.num_training_batches) and trainer.max_epochs != -1
    return stoppers or open_ended or (len(trainer.optimizers) > 1 and trainer.max_steps != -1)


class Plan:
    """Says which meters are due. A measurement whose step passes without an update is owed to the next update."""

    def __init__(
        self, trainer: Trainer, costs: Mapping[str, float], periods: Mapping[str, int | None], budget: float
    ) -> None:
        self._periods, self._costs, self._budget = periods, costs, budget
        self._planned = planned_steps(trainer)
        paced = {name: cost for name, cost in costs.items() if periods[name] is None}
        self._cadence = Cadence(paced, budget, self._planned, _may_stop_early(trainer))
        self.owed: set[str] = set()
        self._spent = 0.0

    def reach(self, step: int) -> None:
        """Add the meters that are due at `step` to `owed`."""
        for name, period in self._periods.items():
            # The measurement at the final weights takes the place of one just before them.
            superseded = name == "OutputSensitivity" and step + 1 == self._planned
            if (step + 1) % period == 0 if period else self._cadence.due(name, step) and not superseded:
                self.owed.add(name)

    def paid(self, name: str) -> None:
        """Count one measurement."""
        self.owed.discard(name)
        if self._periods[name] is None:
            self._spent += self._costs[name]

    def describe(self, steps: int) -> str:
        """Say what the default cadence has cost over `steps` updates."""
        if all(self._periods.values()):
            return "set by every_n_steps"
        share = self._spent / max(steps, 1)
        text = f"{share:.1%} of training by the count of passes, against a budget of {self._budget:.1%}"
        return text + (". It is over budget because a short fit still gets five measurements" * (share > self._budget))
