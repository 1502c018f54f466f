"""What a meter is given to work with. Nothing in it leads back to the fit."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lightning_vp.core import checks
from lightning_vp.core.ranks import Ranks
from lightning_vp.core.space import ParameterSpace
from lightning_vp.engine.data import FitData
from lightning_vp.engine.moment import PendingUpdate
from lightning_vp.engine.needs import Needs
from lightning_vp.engine.prices import Prices
from lightning_vp.engine.samples import Sample
from lightning_vp.engine.state import FitState
from lightning_vp.probing.probe import Probe
from lightning_vp.reporting.run_card import DiagnosticWarning
from lightning_vp.reporting.writer import Scalar


class Notes:
    """Speaks to the user for one optimizer's meters."""

    def __init__(self, state: FitState, suffix: str) -> None:
        self._state, self._suffix = state, suffix
        self._waiting: dict[str, Probe] = {}

    def fact(self, topic: str, text: str) -> None:
        """Put a setting on the run card."""
        self._state.card.facts[topic] = text

    def omit(self, message: str, warn: bool = True) -> None:
        """Say, once, what is left out and why."""
        self._state.card.omit(message, DiagnosticWarning if warn else None)

    def limit(self, probe: Probe, message: str) -> None:
        """Say what a loss does not allow. If carried state may be behind that, wait for the verdict on it."""
        if probe.remembers:
            self._waiting[message] = probe
        else:
            self.omit(message)

    def settle(self) -> None:
        """Say what was waiting, unless a failed check has said more."""
        for message, probe in self._waiting.items():
            if not probe.doubt:
                self.omit(message)

    def log(self, step: int, scalars: Mapping[str, Scalar]) -> None:
        """Log figures at any step."""
        self._state.report.log(step, {tag + self._suffix: scalar for tag, scalar in scalars.items()})

    def text(self, tag: str, markdown: str) -> None:
        """Write to the Text tab, or to any other logger that takes text."""
        self._state.report.text(tag + self._suffix, markdown, self._state.step)

    def section(self, title: str, markdown: str) -> None:
        """Put a section of its own on the run card."""
        self._state.card.sections[title] = markdown

    def file(self, name: str, content: Callable[[], bytes]) -> None:
        """Write a file into every logger's folder. `content` is called only where there is one."""
        self._state.report.save(name, content)

    def samples(self, columns: Mapping[str, Any]) -> None:
        """Show a table of training samples in the overview."""
        self._state.report.samples = columns

    def is_monitored(self, tag: str) -> bool:
        """Say whether `EarlyStopping` or the like waits for a tag."""
        return tag + self._suffix in self._state.monitors

    def omitted(self, tag: str) -> int:
        """Return how many of a tag's values were not finite, and so are not on its curve."""
        return self._state.report.writer.omitted[tag + self._suffix]

    @property
    def step(self) -> int:
        """The number of updates so far."""
        return self._state.step

    @property
    def measured_at(self) -> int:
        """The step of the latest measurement."""
        return self._state.measured_at

    @property
    def diverged(self) -> bool:
        """Whether training is known to have broken down."""
        return self._state.health.diverged


@dataclass(frozen=True)
class Context:
    """One diagnostic's view of one optimizer.

    Attributes:
        index: the optimizer's place among the Trainer's.
        space: the trained parameters. A vector is one flat tensor in their order.
        data: the form and the size of the training data.
        needs: those of all diagnostics together.
        prices: what passes and vectors cost here.
        credit: what all meters may have spent after so many steps. A meter with `every_n_steps` has no limit.
        first_step: the step at which the meter is made.
        first_update: gives the update at that step, while the meter is being made.
        unbroken: the names of the virtual noises that have seen every update of the run.
    """

    trainer: Trainer
    optimizer: Optimizer
    index: int
    space: ParameterSpace
    ranks: Ranks
    data: FitData
    needs: Needs
    notes: Notes
    prices: Prices
    credit: Callable[[float], float]
    first_step: int
    first_update: Callable[[], PendingUpdate]
    unbroken: Collection[str]
    _probe: Probe | None
    _sample: Callable[..., Sample]

    @property
    def probe(self) -> Probe:
        """The module's loss as a function of its weights, for `Moment`'s methods."""
        if self._probe is None:
            raise AttributeError("A diagnostic that runs the loss must declare `needs = Needs(batches=True)`.")
        return self._probe

    def sample(
        self,
        role: Literal["heldout", "train"],
        count: int | None = None,
        parts: int = 1,
        urgent: bool = False,
        least: int = 0,
    ) -> Sample:
        """Return a sample. Call it while the meter is being made.

        Args:
            count: its size unless the user has set one. The default suits statistics of the loss. The budget may
                cut it down to `least`.
            parts: more than one are for gradients, in the modes of training.
            urgent: do not wait for the validation loop to show the data, if it can be read safely before. The
                budget does not cut such a sample.
        """
        checks.choice("role", role, ("heldout", "train"))
        return self._sample(self.probe, role, count or self.data.loss_samples, parts, urgent, least)

    @property
    def geometry_count(self) -> int:
        """The number of names that the virtual noise is reported under."""
        return sum(map(len, self.needs.noise.names.values())) if self.needs.noise else 0

    @property
    def scoring_cost(self) -> float:
        """What the per-sample losses of one update's batches cost."""
        prices, loops = self.prices, self.probe.recipe.method == "loop"
        splitting = (self.data.form.rows - 0.7) * prices.call if loops else 0.4e-3 * prices.second
        return prices.forward + self.trainer.accumulate_grad_batches * splitting

    def note_if_unsplit(self) -> None:
        """Say, once, which figures are lost if the loss cannot be split by sample."""
        if self.probe.recipe.method is None and (obstacle := self.probe.recipe.obstacle):
            self.notes.limit(
                self.probe,
                f"The loss cannot be split by sample: {obstacle}. Abnormality, the held-out variance, the gradient "
                "decomposition, the noise scale and the bound are left out. If each sample has a loss of its own, pass "
                "those to get them: loss_fn=lambda module, batch: F.cross_entropy(module(batch[0]), batch[1], "
                "reduction='none').",
            )
