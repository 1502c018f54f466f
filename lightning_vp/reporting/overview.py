"""One picture of a run: the verdicts in words, and the curves behind them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Plot

from lightning_vp.reporting import plotting
from lightning_vp.reporting.findings import CLEAR, NOTICE, OPEN, Finding
from lightning_vp.reporting.plotting import COLOURS, Curves

#: It sorts before the other pictures.
NAME = "0_overview"
_GREY = "#777777"
#: The most points that are drawn of each kind of sample.
_POINTS = 1500
_SLIGHT = 0.05
_DRAWN = re.compile(
    r"vp_(bands/)?(loss/(heldout|train)|abnormality/dataset|(sharpness|deviation)/[^/]+)(/optimizer_\d+)?(/lower|/upper)?"
)


def _mark(finding: Finding) -> tuple[str, str]:
    if finding.rank < OPEN - 1:
        return ("✖", COLOURS[1]) if finding.rank < NOTICE else ("▲", COLOURS[4])
    return ("?", _GREY) if finding.rank < CLEAR - 1 or finding.verdict == "unclear" else ("✔", COLOURS[2])


def _panel(plot: Plot, place: tuple[float, float, float, float], title: str, x_label: str, y_label: str) -> Axes:
    axes = plot.add_axes(place)
    axes.set_title(title, fontsize=12, y=1.0, loc="left", fontweight="bold")
    plotting.label(axes, x_label, y_label)
    return axes


def is_drawn(tag: str) -> bool:
    """Say whether the picture shows a tag's curve or band."""
    return bool(_DRAWN.fullmatch(tag))


def _finish(axes: Axes, callback: str) -> None:
    """Add a legend in room of its own above the curves, or say that there are none."""
    if entries := len(axes.get_legend_handles_labels()[1]):
        columns = min(entries, 2)
        height = 0.036 * (0.5 - (-entries // columns)) / axes.get_position().height
        low, high = (scale := axes.yaxis.get_transform()).transform(axes.get_ylim())
        axes.set_ylim(*scale.inverted().transform([low, low + (high - low) / (1 - 0.8 * height)]))
        spacing = {"borderpad": 0.3, "borderaxespad": 0, "columnspacing": 0.8, "handlelength": 1.4}
        axes.legend(fontsize=9, loc="upper right", ncols=columns, framealpha=1, **spacing)
    else:
        axes.set(xticks=[], yticks=[], xlabel="", ylabel="")
        absent = f"Nothing from {callback}.\nIf you use it, the run card says why."
        axes.text(0.5, 0.5, absent, fontsize=9, ha="center", va="center", color=_GREY, transform=axes.transAxes)


def _curves(axes: Axes, curves: Curves, names: Mapping[str, str]) -> None:
    """Draw tags. The first decides on the scale."""
    drawn = [tag for tag in names if tag in curves]
    for tag in drawn:
        style = list(names).index(tag)
        plotting.curve(axes, curves, tag, names[tag], style, final="final weights" * (len(drawn) > 1 > style))
    plotting.logarithmic(axes, "y", [value for tag in drawn[:1] for value in curves[tag].values])


def _abnormality(axes: Axes, curves: Curves) -> None:
    """Draw it on a linear scale that is wide enough for chance to look small."""
    if (tag := "vp_abnormality/dataset") in curves:
        plotting.curve(axes, curves, tag, "training set", 0)
        axes.axhline(0, color=_GREY, linestyle=":", label="like new data")
        axes.set_ylim(top=max(axes.get_ylim()[1], _SLIGHT))


def _by_schedule(curves: Curves, family: str) -> dict[str, str]:
    tags = [tag for tag in curves if tag.startswith(f"{family}/") and tag.count("/") == 1]
    return {tag: tag.partition("/")[2] + " virtual noise" * (len(tags) == 1) for tag in tags[:4]}


def _losses(axes: Axes, curves: Curves, values: Mapping[str, float]) -> None:
    _curves(axes, curves, {"vp_loss/heldout": "held-out data", "vp_loss/train": "training data"})
    if "onset_by" in values:
        span = values["onset_after"], values["onset_by"]
        axes.axvspan(*span, color=COLOURS[4], alpha=0.3, linewidth=0, label="the gap first shows")
    if "best_step" in values:
        label = f"lowest: step {values['best_step']:,}"
        axes.axvline(values["best_step"], color=COLOURS[2], linestyle="--", label=label)


def _samples(axes: Axes, samples: Mapping[str, Any]) -> None:
    if not samples:
        return
    mean, last, verdicts = (np.asarray(samples[name]) for name in ("mean_loss", "last_loss", "verdict"))
    finite = np.isfinite(mean + last)
    for verdict, colour, marker in (
        ("neither", "#BBBBBB", "."),
        ("memorised", COLOURS[1], "o"),
        ("never learnt", COLOURS[0], "^"),
    ):
        if count := len(rows := np.flatnonzero(finite & (verdicts == verdict))):
            rows, name = rows[:: -(-count // _POINTS)], "others" if verdict == "neither" else f"{verdict} ({count:,})"
            axes.plot(mean[rows], last[rows], marker, color=colour, markersize=3, label=name)


def overview(title: str, curves: Curves, findings: Sequence[Finding], samples: Mapping[str, Any]) -> Plot:
    """Return the picture, in the shape of a slide. Its margins are fixed, since fitting them doubles the time."""
    plot = Plot(figsize=(12.8, 7.2), dpi=125)
    plot.text(0.02, 0.955, title, fontsize=16, fontweight="bold")
    for line, finding in enumerate(findings):
        height, words = 0.908 - 0.036 * line, (finding.brief or finding.text).replace("`", "")
        mark, colour = _mark(finding)
        plot.text(0.028, height, mark, color=colour, fontsize=12, fontweight="bold", ha="center")
        plot.text(0.042, height, plotting.literal(words), fontsize=min(12, 1660 / max(len(words), 1)))
    values = {finding.topic: finding.values for finding in findings}
    axes = _panel(plot, (0.065, 0.08, 0.33, 0.6), "Is it memorising?", "Step", "Loss, with 95% bands")
    _losses(axes, curves, values.get("memorisation", {}))
    if "step" in values.get("training", {}):
        axes.axvline(values["training"]["step"], color="black", linestyle=":", label="training diverged")
    _finish(axes, "BatchAbnormality")
    panels = [
        ("How sharp is the minimum?", "Sharpness", _by_schedule(curves, "vp_sharpness"), "OutputSensitivity"),
        ("How far does the gradient stray?", "Deviation", _by_schedule(curves, "vp_deviation"), "GradientProxies"),
    ]
    places = [(left, bottom, 0.21, 0.235) for bottom in (0.445, 0.08) for left in (0.48, 0.775)]
    _abnormality(axes := _panel(plot, places[0], "How abnormal is the gap?", "Step", "Abnormality"), curves)
    _finish(axes, "BatchAbnormality")
    for place, (question, y_label, names, callback) in zip(places[1:], panels, strict=False):
        _curves(axes := _panel(plot, place, question, "Step", y_label), curves, names)
        _finish(axes, callback)
    axes = _panel(plot, places[3], "Which samples stand out?", "Mean loss over the fit", "Last loss")
    _samples(axes, samples)
    _finish(axes, "BatchAbnormality")
    return plot
