"""Everything that one fit shows its user."""

import dataclasses
import io
import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from lightning.pytorch import Trainer
from matplotlib.figure import Figure as Plot
from torch import Tensor

from lightning_vp.reporting import folders
from lightning_vp.reporting.clock import Clock
from lightning_vp.reporting.findings import Finding, by_topic, suffix_of
from lightning_vp.reporting.layout import layout_for
from lightning_vp.reporting.overview import NAME, is_drawn, overview
from lightning_vp.reporting.progress import Progress
from lightning_vp.reporting.reading import CARD_FILE, FINDINGS_FILE, SAMPLES_FILE, SCALARS, Curve, scalars_file
from lightning_vp.reporting.run_card import RunCard
from lightning_vp.reporting.tags import OVERHEAD, Catalogue
from lightning_vp.reporting.writer import Scalar, Writer, is_board

#: The printed summary has a line for so many findings, and one more.
_PRINTED = 5
_POINTS_SAVED = 200
ENDED = "the end of the fit"


def _of_optimizer(curves: Mapping[str, Curve], suffix: str) -> dict[str, Curve]:
    return {tag.replace(suffix, ""): curve for tag, curve in curves.items() if suffix in tag}


def _thinned(curve: Curve) -> list[Any]:
    return [column[:: -(-len(column) // _POINTS_SAVED)] for column in curve]


class Report:
    """The scalars, layout, histograms, plots, findings and run card of one fit.

    Attributes:
        findings: the latest, the most serious first.
        remarks: sentences on the other figures, for the run card.
        samples: the latest table of training samples, by column.
        earlier: the overview's curves from before a resume, as `state_dict` gave them.
        summary: what is printed once the fit has ended.
    """

    def __init__(self, trainer: Trainer, catalogue: Catalogue) -> None:
        self._trainer, self._catalogue = trainer, catalogue
        self.writer = Writer(trainer, catalogue)
        self.card = RunCard(speaks=trainer.is_global_zero)
        self.progress, self.clock = Progress(trainer), Clock()
        self.findings: Sequence[Finding] = ()
        self.remarks: Sequence[str] = ()
        self.samples: Mapping[str, Any] = {}
        self.earlier: Mapping[str, Sequence[Any]] = {}
        self.summary, self.first_step = "", 0
        self._layout: tuple[int, Any] = 0, None
        self._texts: dict[str, str] = {}

    def curves(self, suffix: str) -> dict[str, Curve]:
        """Return the curves of the optimizer whose tags end in `suffix`, without it."""
        return _of_optimizer(self.writer.curves, suffix)

    def _whole_curves(self) -> dict[str, Curve]:
        """Return the overview's curves since the first step, through any resume."""
        points = {tag: dict(zip(*curve, strict=True)) for tag, curve in self.earlier.items()}
        for tag in filter(is_drawn, self.writer.curves):
            points.setdefault(tag, {}).update(zip(*self.writer.curves[tag], strict=True))
        return {tag: Curve(list(x), list(x.values())) for tag, x in points.items()}

    def state_dict(self) -> dict[str, list[Any]]:
        """Return the overview's curves, thinned out to a bounded size."""
        return {tag: _thinned(curve) for tag, curve in self._whole_curves().items()}

    def log_overhead(self, step: int) -> None:
        """Log the library's share of the wall time so far."""
        if not self.clock.final:
            self.log(step, {OVERHEAD.pattern: self.clock.fraction})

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

    @property
    def _outlets(self) -> list[tuple[Any, str]]:
        """Each logger with its folder, on the process that writes."""
        loggers = self._trainer.loggers if self._trainer.is_global_zero else []
        return [(logger, folder) for logger in loggers if (folder := folders.folder_of(self._trainer, logger))]

    @property
    def folder(self) -> str | None:
        """Where the first logger's files are."""
        return next((folder for _, folder in self._outlets), None)

    def save(self, name: str, content: Callable[[], bytes]) -> None:
        """Write a file for every logger. `content` is called only if there is one."""
        data = content() if self._outlets else b""
        for _, folder in self._outlets:
            folders.write(folder, name, data)

    def clear(self) -> None:
        """Remove what an earlier fit in the same folder has left and this one might not replace."""
        own = scalars_file(self.first_step)

        def stale(name: str) -> bool:
            return name in (SAMPLES_FILE, "overview.png") or (name.startswith(SCALARS) and name > own)

        for _, folder in self._outlets:
            folders.remove(folder, stale)

    def text(self, tag: str, markdown: str, step: int) -> None:
        """Give Markdown to every logger that takes it."""
        self._texts[tag] = markdown
        for logger, _ in self._outlets:
            folders.send_text(logger, tag, markdown, step)

    def draw(self, step: int, status: str, plots: Iterable[tuple[str, Plot]] = ()) -> None:
        """Draw the overview, and other plots, given by name."""
        if not self._outlets:
            return
        from matplotlib.backends.backend_agg import FigureCanvasAgg

        findings = by_topic(self.findings)
        suffix = suffix_of(findings, curves := self._whole_curves())
        title = f"The run at step {step:,}, {status}" + suffix.replace("/optimizer_", ". The curves are of optimizer ")
        first = overview(title, _of_optimizer(curves, suffix), list(findings.values())[:_PRINTED], self.samples)
        for name, plot in [(NAME, first), *plots]:
            FigureCanvasAgg(plot).print_png(png := io.BytesIO(), pil_kwargs={"compress_level": 1})
            for logger, folder in self._outlets:
                folders.send_image(logger, name, png.getvalue(), step)
                if name == NAME or not is_board(logger):
                    folders.write(
                        folder, f"{'overview' if name == NAME else name.replace('/', '_')}.png", png.getvalue()
                    )

    def write(self, step: int, status: str) -> str:
        """Write the run card and all that `read_run` needs, and return the card."""
        self.card.facts["Cost"] = f"{self.clock.fraction:.1%} of the wall time"
        card = self.card.markdown(f"Findings at step {step:,}, {status}", [x.text for x in self.findings], self.remarks)
        self.text("vp_run_card", card, step)
        self.save(CARD_FILE, card.encode)
        found = {"findings": list(map(dataclasses.asdict, by_topic(self.findings).values())), "texts": self._texts}
        self.save(FINDINGS_FILE, lambda: json.dumps(found, indent=1).encode())
        for logger, folder in self._outlets:
            if is_board(logger):
                logger.experiment.flush()
            else:
                folders.write(folder, scalars_file(self.first_step), json.dumps(self.writer.curves).encode())
        return card

    def finish(self, step: int, status: str) -> str:
        """Write the last run card and return it, and make the summary."""
        overhead, omitted = self.clock.fraction, self.writer.omitted
        self.log(step, {OVERHEAD.pattern: overhead})
        if omitted:
            named = ", ".join(f"{tag} ({count})" for tag, count in omitted.most_common(5))
            self.card.omit(
                f"Values that were not finite are left out of {len(omitted)} tags, most of all {named}.", None
            )
        where = "any callback's `run_card`" if self.folder is None else self.folder.removeprefix(os.getcwd() + os.sep)
        head = f"took {self.clock.seconds:,.1f} s, {overhead:.0%} of the fit"
        head += "" if status == ENDED else f", up to step {step:,}, {status}"
        lines = [finding.brief or finding.text for finding in by_topic(self.findings).values()][:_PRINTED]
        self.summary = "\n  ".join([f"lightning_vp {head}. Details: {where}", *lines])
        return self.write(step, status)
