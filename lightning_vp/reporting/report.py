"""Everything that one fit shows its user."""

from collections.abc import Mapping

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_vp.reporting import findings
from lightning_vp.reporting.findings import Gap
from lightning_vp.reporting.run_card import RunCard
from lightning_vp.reporting.writer import Writer


class Report:
    """The scalars, histograms and run card of one fit.

    Attributes:
        losses: the latest per-sample losses, by the tag suffix of their optimizer.
        watch_threshold: the p-value at which batches were recorded, if they were watched.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.writer = Writer(trainer)
        self.card = RunCard(speaks=trainer.is_global_zero)
        self.losses: dict[str, Gap] = {}
        self.watch_threshold: float | None = None

    def begin(self, step: int) -> None:
        """Write the settings, so that a run that is still going, or is killed, has its card."""
        self.writer.text("vp_run_card", self.card.markdown([]), step)

    def histograms(self, step: int, losses: Mapping[str, Tensor | None]) -> None:
        """Log the finite values of each tensor."""
        for tag, values in losses.items():
            if values is not None:
                self.writer.histogram(tag, values, step)

    def finish(self, step: int) -> str:
        """Write the final run card, and return it."""
        curves, omitted = self.writer.curves, self.writer.omitted
        if omitted:
            named = ", ".join(f"{tag} ({count})" for tag, count in omitted.most_common(5))
            self.card.omit(
                f"Values that were not finite are left out of {len(omitted)} tags, most of all {named}.", None
            )
        found = [
            sentence for suffix, gap in self.losses.items() for sentence in findings.memorisation(curves, gap, suffix)
        ]
        found += findings.sharpness(curves) + findings.bad_batches(curves, step, self.watch_threshold)
        card = self.card.markdown(found + findings.others(curves))
        self.writer.text("vp_run_card", card, step)
        return card
