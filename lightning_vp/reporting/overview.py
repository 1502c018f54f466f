"""One picture of a run: the verdicts in words, and the curves behind them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Plot

from lightning_vp.reporting import plotting
from lightning_vp.reporting.findings import CLEAR, NOTICE, OPEN, Finding
from lightning_vp.reporting.plotting import COLOURS, Curves
from lightning_vp.reporting.reading import Curve, band_tags

#: It sorts before the other pictures.
NAME = "0_overview"
_GREY = "#777777"
#: The most points that are drawn of each kind of sample.
_POINTS = 1500


def _mark(finding: Finding) -> tuple[str, str]:
    if finding.rank < OPEN - 1:
        return ("✖", COLOURS[1]) if finding.rank < NOTICE else ("▲", COLOURS[4])
    return ("?", _GREY) if finding.rank < CLEAR - 1 or finding.verdict == "unclear" else ("✔", COLOURS[2])


def _panel(plot: Plot, place: tuple[float, float, float, float], title: str, x_label: str, y_label: str) -> Axes:
    axes = plot.add_axes(place)
    axes.set_title(title, fontsize=12, y=1.0, loc="left", fontweight="bold")
    plotting.label(axes, x_label, y_label)
    return axes


def _finish(axes: Axes, callback: str) -> None:
    if axes.lines:
        axes.legend(fontsize=9.5, framealpha=0.7, borderpad=0.3, labelspacing=0.25)
    else:
        axes.set(xticks=[], yticks=[], xlabel="", ylabel="")
        absent = f"Not measured. Add {callback},\nor else see the run card."
        axes.text(0.5, 0.5, absent, fontsize=9, ha="center", va="center", color=_GREY, transform=axes.transAxes)


def _curves(axes: Axes, curves: Curves, names: Mapping[str, str]) -> None:
    """Draw tags. The first decides on the scale. The final weights get a larger sample, and so a point of their own."""
    drawn, label = [tag for tag in names if tag in curves], "final weights, on the largest sample"
    for tag in drawn:
        style, name, (steps, values) = list(names).index(tag), names[tag], curves[tag]
        apart = len(steps) > 2 and steps[-1] - steps[-2] == 1 < steps[-2] - steps[-3]
        end, own = -1 if apart else None, (x for x in (tag, *band_tags(tag)) if x in curves)
        shown = {x: Curve(curves[x].steps[:end], curves[x].values[:end]) for x in own}
        plotting.curve(axes, shown, tag, name, style)
        if apart:
            axes.plot(
                steps[-1],
                values[-1],
                "D",
                color=COLOURS[style],
                markerfacecolor="white",
                label=label * (len(drawn) > 1 > style),
            )
    plotting.logarithmic(axes, "y", [value for tag in drawn[:1] for value in curves[tag].values])


def _by_schedule(curves: Curves, family: str) -> dict[str, str]:
    tags = [tag for tag in curves if tag.startswith(f"{family}/") and tag.count("/") == 1]
    return {tag: f"{tag.partition('/')[2]} noise" for tag in tags[:4]}


def _losses(axes: Axes, curves: Curves, values: Mapping[str, float]) -> None:
    _curves(axes, curves, {"vp_loss/heldout": "held-out data", "vp_loss/train": "training data"})
    if "onset_by" in values:
        span = values["onset_after"], values["onset_by"]
        axes.axvspan(*span, color=COLOURS[4], alpha=0.3, linewidth=0, label="the gap first shows")
    if "best_step" in values:
        label = f"lowest held-out loss: step {values['best_step']:,}"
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
            rows, name = rows[:: -(-count // _POINTS)], "the others" if verdict == "neither" else verdict
            axes.plot(mean[rows], last[rows], marker, color=colour, markersize=3, label=f"{name} ({count:,})")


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
        ("How abnormal is the gap?", "Abnormality", {"vp_abnormality/dataset": "training set"}, "BatchAbnormality"),
        ("Is the minimum sharp?", "Sharpness", _by_schedule(curves, "vp_sharpness"), "OutputSensitivity"),
        ("Does the gradient stray?", "Deviation", _by_schedule(curves, "vp_deviation"), "GradientProxies"),
    ]
    places = [(left, bottom, 0.21, 0.235) for bottom in (0.445, 0.08) for left in (0.48, 0.775)]
    for place, (question, y_label, names, callback) in zip(places, panels, strict=False):
        _curves(axes := _panel(plot, place, question, "Step", y_label), curves, names)
        _finish(axes, callback)
    axes = _panel(plot, places[3], "Which samples stand out?", "Mean loss over the fit", "Last loss")
    _samples(axes, samples)
    _finish(axes, "BatchAbnormality")
    return plot
