"""What a diagnostic asks of the engine."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields

from lightning_vp.core.schedules.base import Schedule
from lightning_vp.core.schedules.fixed import Isotropic


@dataclass(frozen=True)
class NoisePlan:
    """The schedules of the virtual noise, their references, and the further multiples of σ to report each under."""

    schedules: Mapping[str, Schedule] = field(default_factory=lambda: {"isotropic": Isotropic()})
    references: Mapping[str, Schedule] = field(default_factory=dict)
    scales: tuple[float, ...] = ()

    def names_by_scale(self, name: str) -> dict[str, float]:
        """Return the names under which a schedule is reported, with their multiples of σ."""
        return {name: 1.0} | {f"{name}_x{scale:g}": scale for scale in self.scales if scale != 1}

    @property
    def names(self) -> dict[str, dict[str, float]]:
        """`names_by_scale` for each schedule."""
        return {name: self.names_by_scale(name) for name in self.schedules}


@dataclass(frozen=True)
class Needs:
    """The engine does only what some diagnostic has asked for here.

    Attributes:
        batches: it measures with the update's batches, with samples or with the probe.
        training_loss: it reads the loss that training computed.
        halfway: it reads the gradient of the first half of an update's micro-batches.
        sample_indices: it reads the data set indices of the update's samples.
        noise_draws: how many independent draws of the virtual noise a measurement takes.
        noise: the schedules that it sets for all diagnostics. Without any, the noise is isotropic.
        by_layer: it asks all diagnostics for their figures by layer.
        sample_losses: it scores both default samples at the weights, and so has the first claim on the budget.
        history: it follows every training sample's losses, in `Meter.follow`.
        essential: it judges updates with the probe, and its failure ends the fit.
        changes_training: it may drop updates.
        may_stop: it may end the fit early.
    """

    batches: bool = False
    training_loss: bool = False
    halfway: bool = False
    sample_indices: bool = False
    noise_draws: int = 0
    noise: NoisePlan | None = None
    by_layer: bool = False
    sample_losses: bool = False
    history: bool = False
    essential: bool = False
    changes_training: bool = False
    may_stop: bool = False

    @property
    def probe(self) -> bool:
        """Whether it runs the loss."""
        return self.batches or self.essential or self.history

    @staticmethod
    def of_all(each: Iterable["Needs"]) -> "Needs":
        """Return what several diagnostics need together."""
        each = list(each)
        joined = {f.name: max(getattr(x, f.name) for x in each) for f in fields(Needs) if f.name != "noise"}
        noise = next((x.noise for x in each if x.noise), NoisePlan() if joined["noise_draws"] else None)
        return Needs(**joined, noise=noise)
