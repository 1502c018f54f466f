"""Where a fit stands, and what all parts of the engine share."""

import enum

from lightning.pytorch import Trainer

from lightning_vp.core.ranks import Ranks
from lightning_vp.engine.guard import Guard
from lightning_vp.engine.health import Health
from lightning_vp.engine.history import History
from lightning_vp.engine.monitors import Monitors
from lightning_vp.engine.needs import Needs
from lightning_vp.probing.stage import Stage
from lightning_vp.reporting.report import Report
from lightning_vp.reporting.tags import Catalogue


class Phase(enum.IntEnum):
    """A fit goes through these in order. A failure leads from any of them to `OFF`."""

    SET_UP = enum.auto()
    TRAINING = enum.auto()
    ENDED = enum.auto()  # training is over, and hooks may still change the weights
    FINAL = enum.auto()  # the last measurement and the report
    OFF = enum.auto()


class FitState:
    """One for each fit.

    Attributes:
        needs: those of all its diagnostics.
        step: the step of the update that is being prepared, or of the weights between updates.
        epoch: the epoch of the latest batch. At the end of a fit, the Trainer has counted past it.
        first_step: the step at which this fit began.
        measured_at: the step of the latest measurement.
    """

    def __init__(self, trainer: Trainer, needs: Needs, catalogue: Catalogue) -> None:
        self.trainer, self.needs = trainer, needs
        self.ranks = Ranks(trainer.global_rank, trainer.world_size, trainer.strategy.root_device)
        self.stage, self.report, self.monitors = Stage(trainer), Report(trainer, catalogue), Monitors(trainer)
        self.card = self.report.card
        self.guard = Guard(self.ranks, self.card, lambda: self.trained, lambda: self.stage.intact)
        self.history = History(self.stage, self.ranks) if needs.history else None
        self.health, self.phase = Health(trainer), Phase.SET_UP
        self.step = self.first_step = self.epoch = 0
        self.measured_at = -1

    def catch_up(self) -> None:
        """Wait for training's queued work, whose time a read on the host would otherwise be charged with."""
        self.report.clock.wait_for(self.trainer.strategy.root_device)

    @property
    def trained(self) -> bool:
        """Whether an update has been made."""
        return self.step > self.first_step
