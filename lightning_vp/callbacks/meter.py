"""The interface between a fit and one callback's work."""

import math
from typing import Any

from lightning_vp.callbacks.moment import Moment

#: The cost of a probe's passes over one training batch, in training steps. A step also loads, logs and updates.
FORWARD, GRADIENT = 0.27, 0.9
#: The cost of replaying an update, with the check for carried state.
REPLAY = 1.0
#: The cost of a Hessian product, its share of the graph included.
HESSIAN_PRODUCT = 2.0


class SetupError(ValueError):
    """Something that the user asked for cannot work. Unlike a diagnostic's failure, this ends the fit."""


class Meter:
    """One callback's work along one optimizer's trajectory.

    Attributes:
        cost: what one measurement costs, in training steps.
        at_rest: whether it can measure weights without an update, as at the end of the fit.
        essential: whether it changes training, so that its failure must end the fit.
    """

    cost = 0.01
    at_rest = True
    essential = False

    @property
    def observes_from(self) -> float:
        """The step from which `observe` needs every update's batches, measured or not."""
        return math.inf

    def observe(self, moment: Moment) -> None:
        """Look at an update before anything is measured. This is where it can be skipped."""

    def measure(self, moment: Moment) -> None:
        """Add this callback's figures to `moment`."""
        raise NotImplementedError

    def finish(self) -> None:
        """Report what was held back, at the end of the fit."""

    def state_dict(self) -> dict[str, Any]:
        """Return what a resumed fit needs, in plain containers."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from `state_dict`."""
