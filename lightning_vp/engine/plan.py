"""How long a fit is planned to be, and which callbacks measure at which step."""

import math
from collections.abc import Collection, Mapping, Sequence

from lightning.pytorch import Trainer

from lightning_vp.core.cadence import Cadence
from lightning_vp.core.space import ParameterSpace
from lightning_vp.engine.settings import Settings
from lightning_vp.engine.state import FitState
from lightning_vp.probing.internals import class_names

#: Lightning writes this into `max_epochs`, before any hook runs, when the user has set no limit.
_UNSET_EPOCHS = 1000
#: A fit that may end at any step has had its minimum of measurements after this many.
_ANY_TIME = 17


def planned_steps(trainer: Trainer) -> int | None:
    """Return the number of updates that the user's limits allow, or None if they set no finite one."""
    if trainer.max_epochs == _UNSET_EPOCHS and trainer.max_steps == -1:
        return None
    steps = trainer.estimated_stepping_batches
    return int(steps) if 0 < steps < math.inf else None


def weight_traffic(space: ParameterSpace) -> float:
    """Return the factor on the count of passes for copying and perturbing the weights.

    That adds half again on large matrices, which a batch uses once, and little on convolutions or small models.
    """
    in_matrices = sum(p.numel() for p in space.parameters if p.ndim <= 2)
    return 1 + 0.5 * in_matrices / max(space.dimension, 1e7)


def _earliest_end(trainer: Trainer, may_stop: bool) -> int | None:
    """Return the step at which the fit may first stop, or None if it will run as planned."""
    callbacks = set().union(*map(class_names, trainer.callbacks))  # type: ignore[attr-defined]
    open_ended = math.isinf(trainer.num_training_batches) and trainer.max_epochs != -1
    shared_limit = len(trainer.optimizers) > 1 and trainer.max_steps != -1
    if planned_steps(trainer) is None or open_ended or shared_limit or "Timer" in callbacks:
        return _ANY_TIME
    if may_stop or "EarlyStopping" in callbacks:
        first_check = min(trainer.val_check_batch or math.inf, trainer.num_training_batches)
        return _ANY_TIME if math.isinf(first_check) else math.ceil(first_check / trainer.accumulate_grad_batches)
    return None


class Plan:
    """Says which meters are due. A measurement whose step passes without an update is owed to the next update."""

    def __init__(self, state: FitState, costs: Mapping[str, float], diagnostics: Sequence[Settings]) -> None:
        trainer, self._costs = state.trainer, costs
        self._periods = {x.name: x.every_n_steps for x in diagnostics}
        self._budget = min((x.budget for x in diagnostics), default=1.0) / len(trainer.optimizers)
        self._of_weights = {x.name for x in diagnostics if x.needs.batches and not any(t.at_update for t in x.tags)}
        self._planned = planned_steps(trainer)
        paced = {name: cost for name, cost in costs.items() if self._periods[name] is None}
        self._cadence = Cadence(paced, self._budget, self._planned, _earliest_end(trainer, state.needs.may_stop))
        self._owed: set[str] = set()
        self._spent = 0.0
        self._upcoming = {name: self._next_due(name, state.step) for name in costs}

    def _next_due(self, name: str, step: int) -> int:
        if period := self._periods[name]:
            return step + -(step + 1) % period
        due = self._cadence.next_due(name, step)
        # The measurement at the final weights takes the place of one just before them.
        return self._next_due(name, due + 1) if name in self._of_weights and due + 1 == self._planned else due

    def reach(self, step: int) -> set[str]:
        """Return the meters that are due at `step`, or have been since they were last `paid`."""
        for name, due in self._upcoming.items():
            if due <= step:
                self._owed.add(name)
                self._upcoming[name] = self._next_due(name, step + 1)
        return self._owed

    def next_step(self, names: Collection[str]) -> float:
        """Return the next step at which any of these meters is due."""
        return min((self._upcoming[name] for name in names), default=math.inf)

    def paid(self, names: Collection[str]) -> None:
        """Count one measurement of each."""
        self._owed = self._owed.difference(names)
        self._spent += sum(self._costs[name] for name in sorted(names) if self._periods[name] is None)

    def describe(self, steps: int) -> str:
        """Say what the default cadence has cost over `steps` updates."""
        each = f"Measuring everything once counts as {sum(self._costs.values()):.1f} training steps. "
        if all(self._periods.values()):
            return each + "The steps are set by every_n_steps"
        share = self._spent / max(steps, 1)
        text = each + f"That came to {share:.1%} of training, against a budget of {self._budget:.1%}"
        return text + (". It is over budget because a short fit still gets five measurements" * (share > self._budget))
