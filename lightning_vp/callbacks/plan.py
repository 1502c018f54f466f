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
        self, trainer: Trainer, costs: Mapping[str, float], periods: Mapping[str, int | None], budget: float, step: int
    ) -> None:
        self._periods, self._costs, self._budget = periods, costs, budget
        self._planned = planned_steps(trainer)
        paced = {name: cost for name, cost in costs.items() if periods[name] is None}
        self._cadence = Cadence(paced, budget, self._planned, _may_stop_early(trainer))
        self.owed: set[str] = set()
        self._spent = 0.0
        self._upcoming = {name: self._next_due(name, step) for name in costs}

    def _next_due(self, name: str, step: int) -> int:
        if period := self._periods[name]:
            return step + -(step + 1) % period
        due = self._cadence.next_due(name, step)
        # The measurement at the final weights takes the place of one just before them.
        return self._next_due(name, due + 1) if name == "OutputSensitivity" and due + 1 == self._planned else due

    def reach(self, step: int) -> None:
        """Add the meters that are due at `step` to `owed`."""
        for name, due in self._upcoming.items():
            if due <= step:
                self.owed.add(name)
                self._upcoming[name] = self._next_due(name, step + 1)

    def paid(self, name: str) -> None:
        """Count one measurement."""
        self.owed.discard(name)
        if self._periods[name] is None:
            self._spent += self._costs[name]

    def describe(self, steps: int) -> str:
        """Say what the default cadence has cost over `steps` updates."""
        each = f"Measuring everything once counts as {sum(self._costs.values()):.1f} training steps. "
        if all(self._periods.values()):
            return each + "The steps are set by every_n_steps"
        share = self._spent / max(steps, 1)
        text = each + f"That came to {share:.1%} of training, against a budget of {self._budget:.1%}"
        return text + (". It is over budget because a short fit still gets five measurements" * (share > self._budget))
