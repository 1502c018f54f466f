"""The interface between the engine and one diagnostic's work."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure as Plot
from torch import Tensor

from lightning_vp.engine.context import Context
from lightning_vp.engine.history import History
from lightning_vp.engine.moment import Moment
from lightning_vp.engine.settings import Settings
from lightning_vp.reporting.findings import Finding
from lightning_vp.reporting.reading import Curve


class Meter:
    """One diagnostic's work along one optimizer's updates. Only `measure` must be written.

    An update calls `observe`, `count`, `measure`, `combine` and `conclude` in that order, and `findings` after a
    measurement. The end of the fit calls `finish`, `findings` and `plots`. An error in any method switches the meter
    off on all processes.

    Attributes:
        section: a key for its state beside the other meters' in a checkpoint, and not among them.
    """

    section: str | None = None

    def __init__(self, context: Context) -> None:
        self.context = context

    @property
    def cost(self) -> float:
        """What one measurement costs, in training steps. The plan reads it at each size that the samples may have."""
        return 1e-3 * self.context.prices.second

    @property
    def extras(self) -> Mapping[str, float]:
        """The further costs of the parts that a short budget may drop, by the words that name them to the user."""
        return {}

    @property
    def setup_cost(self) -> float:
        """What it spends once in a fit, outside its measurements."""
        return 0.0

    @property
    def observes_from(self) -> float:
        """The step from which `observe` needs every update's batches, measured or not. By default, the first."""
        return math.inf if type(self).observe is Meter.observe else 0

    def follow(self, history: History) -> None:
        """Take the record of every training sample's losses, once the meter is made. It needs `Needs(history=True)`."""

    def observe(self, moment: Moment) -> None:
        """Look at an update before anything is measured. This is where it can be skipped."""

    def count(self, steps: Sequence[int], rates: Sequence[Sequence[float | Tensor]], applied: Tensor) -> None:
        """Take note of some updates' learning rates, and of whether each counts. Every update is shown once."""

    def measure(self, moment: Moment) -> None:
        """Put figures into `moment.scalars`. At rest, as at the end of the fit, `moment.update` is None."""
        raise NotImplementedError

    def combine(self, moment: Moment) -> None:
        """Use what any meters have just measured."""

    def conclude(self, moment: Moment) -> None:
        """Add to a measurement's figures once its update has been made, and `moment.update` is None."""

    def finish(self) -> None:
        """Report what was held back, at the end of the fit."""

    def findings(self, curves: Mapping[str, Curve]) -> Iterable[Finding | tuple[int, str]]:
        """Return verdicts, or (rank, sentence) pairs for the run card. It must make no probe and no reduction."""
        return ()

    def plots(self, curves: Mapping[str, Curve]) -> Iterable[tuple[str, Plot]]:
        """Return plots for the Images tab, by name."""
        return ()

    def state_dict(self) -> dict[str, Any]:
        """Return what a resumed fit needs, in tensors and plain containers."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from `state_dict`. It is called only if there is a saved state."""


class Definition(Settings):
    """All that the engine knows of a diagnostic."""

    def meter(self, context: Context) -> Meter:
        """Return the object that does its work along one optimizer's updates."""
        raise NotImplementedError

    def companions(self) -> Sequence["Definition"]:
        """Return diagnostics to run beside it, unless the Trainer has one of the same name."""
        return ()
