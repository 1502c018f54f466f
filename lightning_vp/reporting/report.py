"""Everything that one fit shows its user."""

import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import fsspec
from lightning.pytorch import Trainer
from matplotlib.figure import Figure as Plot
from torch import Tensor

from lightning_vp.reporting.clock import Clock
from lightning_vp.reporting.layout import layout_for
from lightning_vp.reporting.progress import Progress
from lightning_vp.reporting.reading import Curve
from lightning_vp.reporting.run_card import RunCard
from lightning_vp.reporting.tags import OVERHEAD, Catalogue
from lightning_vp.reporting.writer import Scalar, Writer, is_board


class Report:
    """The scalars, layout, histograms, plots and run card of one fit.

    Attributes:
        summary: the short run card, once the fit has ended.
    """

    def __init__(self, trainer: Trainer, catalogue: Catalogue) -> None:
        self._trainer, self._catalogue = trainer, catalogue
        self.writer = Writer(trainer, catalogue)
        self.card = RunCard(speaks=trainer.is_global_zero)
        self.progress, self.clock = Progress(trainer), Clock()
        self.summary = ""
        self._layout: tuple[int, Any] = 0, None

    def curves(self, suffix: str) -> dict[str, Curve]:
        """Return the curves of the optimizer whose tags end in `suffix`, without it."""
        return {tag.replace(suffix, ""): curve for tag, curve in self.writer.curves.items() if suffix in tag}

    def log_overhead(self, step: int) -> None:
        """Log the library's share of the wall time so far."""
        if not self.clock.final:
            self.log(step, {OVERHEAD.pattern: self.clock.fraction})

    def begin(self, step: int) -> None:
        """Write the settings, so that a run that is still going, or is killed, has its card."""
        self.writer.text("vp_run_card", self.card.markdown([]), step)

    def log(self, step: int, scalars: Mapping[str, Scalar]) -> None:
        """Log scalars, and give any new ones their charts."""
        self.writer.log(step, scalars)
        if len(self.writer.curves) != self._layout[0]:
            layout = layout_for(self._catalogue, self.writer.curves)
            for board in self.writer.boards() if layout != self._layout[1] else ():
                board.add_custom_scalars(layout)
            self._layout = len(self.writer.curves), layout

    def histograms(self, step: int, losses: Mapping[str, Tensor | None]) -> None:
        """Log the finite values of each tensor."""
        for tag, values in losses.items():
            if values is not None:
                self.writer.histogram(tag, values, step)

    def _folders(self, boards: bool = False) -> list[str]:
        """Return where files go for the loggers that have a folder. TensorBoard's count only with `boards`."""
        others = [x for x in self._trainer.loggers if boards or not is_board(x)] * self._trainer.is_global_zero
        return [f"{folder}/lightning_vp" for logger in others if (folder := logger.log_dir or logger.save_dir)]

    def _save(self, name: str, content: bytes, boards: bool = False) -> None:
        for folder in self._folders(boards):
            with fsspec.open(f"{folder}/{name}", "wb", expand=False) as file:
                file.write(content)

    def save(self, name: str, content: Callable[[], bytes]) -> None:
        """Write a file for every logger that has a folder."""
        if self._folders(boards=True):
            self._save(name, content(), boards=True)

    def draw(self, step: int, plots: Iterable[tuple[str, Plot]]) -> None:
        """Draw plots, given by name, if there is anywhere to put them."""
        if not (self.writer.boards() or self._folders()):
            return
        from matplotlib.backends.backend_agg import FigureCanvasAgg
        from tensorboard.compat.proto.summary_pb2 import Summary

        for name, plot in plots:
            canvas, png = FigureCanvasAgg(plot), io.BytesIO()
            canvas.print_png(png, pil_kwargs={"compress_level": 1})
            width, height = canvas.get_width_height()
            image = Summary.Image(width=width, height=height, colorspace=4, encoded_image_string=png.getvalue())
            for board in self.writer.boards():
                board.file_writer.add_summary(
                    Summary(value=[Summary.Value(tag=f"vp_figures/{name}", image=image)]), step
                )
            self._save(f"{name.replace('/', '_')}.png", png.getvalue())

    def finish(self, step: int, found: Sequence[str]) -> str:
        """Write the final run card, and return it."""
        overhead, omitted = self.clock.fraction, self.writer.omitted
        self.log(step, {OVERHEAD.pattern: overhead})
        if omitted:
            named = ", ".join(f"{tag} ({count})" for tag, count in omitted.most_common(5))
            self.card.omit(
                f"Values that were not finite are left out of {len(omitted)} tags, most of all {named}.", None
            )
        self.card.facts["Cost"] = f"{overhead:.1%} of the wall time"
        card = self.card.markdown(found)
        self.writer.text("vp_run_card", card, step)
        self._save("run_card.md", card.encode())
        closing = f"The diagnostics took {overhead:.1%} of the time. The run card has the settings"
        closing += " and what was left out." if self.card.omissions else "."
        self.summary = "\n  ".join(["lightning_vp:", *found, closing])
        return card
