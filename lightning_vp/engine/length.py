"""How long a fit will be."""

import math
from typing import Any

from lightning.pytorch import Trainer

from lightning_vp.engine.needs import Needs
from lightning_vp.probing.internals import class_names

#: Lightning writes this into `max_epochs`, before any hook runs, when the user has set no limit.
_UNSET_EPOCHS = 1000


def planned_steps(trainer: Trainer) -> int | None:
    """Return the number of updates that the user's limits allow, or None if they set no finite one."""
    if trainer.max_epochs == _UNSET_EPOCHS and trainer.max_steps == -1:
        return None
    steps = trainer.estimated_stepping_batches
    return int(steps) if 0 < steps < math.inf else None


def sure_steps(trainer: Trainer, needs: Needs) -> float:
    """Return how many updates the fit will make at least, unless something that was not foreseen ends it."""
    callbacks: list[Any] = trainer.callbacks  # type: ignore[attr-defined]
    open_ended = math.isinf(trainer.num_training_batches) and trainer.max_epochs != -1
    shared_limit = len(trainer.optimizers) > 1 and trainer.max_steps != -1
    if open_ended or shared_limit or needs.may_stop or any("Timer" in class_names(x) for x in callbacks):
        return 0
    between = min(trainer.val_check_batch or math.inf, trainer.num_training_batches) / trainer.accumulate_grad_batches
    checks = min((x.patience + 1 for x in callbacks if "EarlyStopping" in class_names(x)), default=math.inf)
    return min(planned_steps(trainer) or 0, checks * between)
