"""Everything that one fit shows its user."""

import io
from collections.abc import Callable, Mapping
from typing import Any

import fsspec
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_vp.reporting import figures, findings
from lightning_vp.reporting.findings import Gap
from lightning_vp.reporting.layout import layout_for
from lightning_vp.reporting.progress import Progress
from lightning_vp.reporting.run_card import RunCard
from lightning_vp.reporting.writer import Figure, Writer, is_board


class Report:
    """The scalars, layout, histograms, figures and run card of one fit.

    Attributes:
        losses: the latest per-sample losses, by the tag suffix of their optimizer.
        watch_threshold: the p-value at which batches were recorded, if they were watched.
        summary: the short run card, once the fit has ended.
    """

    def __init__(self, trainer: Trainer, intact: Callable[[], bool]) -> None:
        self._trainer = trainer
        self.writer = Writer(trainer)
        self.card = RunCard(trainer.is_global_zero, intact)
        self.progress = Progress(trainer)
        self.losses: dict[str, Gap] = {}
        self.watch_threshold: float | None = None
        self.summary = ""
        self._layout: tuple[int, Any] = 0, None

    def begin(self, step: int) -> None:
        """Write the settings, so that a run that is still going, or is killed, has its card."""
        self.writer.text("vp_run_card", self.card.markdown([]), step)

    def log(self, step: int, scalars: Mapping[str, Figure]) -> None:
        """Log scalars, and give any new ones their charts."""
        self.writer.log(step, scalars)
        if len(self.writer.curves) != self._layout[0]:
            layout = layout_for(self.writer.curves)
            for board in self.writer.boards() if layout != self._layout[1] else ():
                board.add_custom_scalars(layout)
            self._layout = len(self.writer.curves), layout

    def histograms(self, step: int, losses: Mapping[str, Tensor | None]) -> None:
        """Log the finite values of each tensor."""
        for tag, values in losses.items():
            if values is not None:
                self.writer.histogram(tag, values, step)

    def _folders(self) -> list[str]:
        """Return where files go for the loggers that are not TensorBoard and have a folder."""
        others = [logger for logger in self._trainer.loggers if not is_board(logger)] * self._trainer.is_global_zero
        return [f"{folder}/lightning_vp" for logger in others if (folder := logger.log_dir or logger.save_dir)]

    def _save(self, name: str, content: bytes) -> None:
        for folder in self._folders():
            with fsspec.open(f"{folder}/{name}", "wb", expand=False) as file:
                file.write(content)

    def draw(self, step: int, schedules: Mapping[str, Mapping[str, float]], suffix: str) -> None:
        """Draw one optimizer's figures, if there is anywhere to put them."""
        if not (self.writer.boards() or self._folders()):
            return
        from matplotlib.backends.backend_agg import FigureCanvasAgg
        from tensorboard.compat.proto.summary_pb2 import Summary

        drawn = list(figures.virtual_noise(self.writer.curves, schedules, suffix))
        for name, figure in drawn + list(
            figures.large_deviations(self.losses[suffix]) if suffix in self.losses else ()
        ):
            canvas, png = FigureCanvasAgg(figure), io.BytesIO()
            canvas.print_png(png, pil_kwargs={"compress_level": 1})
            width, height = canvas.get_width_height()
            image = Summary.Image(width=width, height=height, colorspace=4, encoded_image_string=png.getvalue())
            for board in self.writer.boards():
                board.file_writer.add_summary(
                    Summary(value=[Summary.Value(tag=f"vp_figures/{name}{suffix}", image=image)]), step
                )
            self._save(f"{name}{suffix.replace('/', '_')}.png", png.getvalue())

    def finish(self, step: int, overhead: float) -> str:
        """Write the final run card, and return it."""
        curves, omitted = self.writer.curves, self.writer.omitted
        if omitted:
            named = ", ".join(f"{tag} ({count})" for tag, count in omitted.most_common(5))
            self.card.omit(
                f"Values that were not finite are left out of {len(omitted)} tags, most of all {named}.", None
            )
        found = [line for suffix, gap in self.losses.items() for line in findings.memorisation(curves, gap, suffix)]
        for suffix, gap in self.losses.items():
            found += findings.bad_batches(curves, omitted, gap, suffix, step, self.watch_threshold)
        found += findings.bound(curves, step) + findings.sharpness(curves, step)
        found += findings.others(curves, self.writer.latest.get("vp_gradient/norm", (-1, 0.0))[0])
        self.card.facts["Cost"] = f"{overhead:.1%} of the wall time"
        card = self.card.markdown(found)
        self.writer.text("vp_run_card", card, step)
        self._save("run_card.md", card.encode())
        closing = f"The diagnostics took {overhead:.1%} of the time. The run card has the settings"
        closing += " and what was left out." if self.card.omissions else "."
        self.summary = "\n  ".join(["lightning_vp:", *found, closing])
        return card
