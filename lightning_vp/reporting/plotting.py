"""The look of every plot: Okabe and Ito's colours, which colour-blind readers can tell apart, and line styles."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure as Plot
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from lightning_vp.reporting.reading import Curve, band_tags

Curves = Mapping[str, Curve]
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_STYLES = list(itertools.product("os^v", COLOURS))


def literal(text: str) -> str:
    """Keep Matplotlib from reading a user's name as mathematics, or hiding it for a leading underscore."""
    return text.replace("$", r"\$").replace("_", " _", text.startswith("_"))


def panel(title: str, x_label: str, y_label: str) -> tuple[Plot, Axes]:
    """Return a plot with one labelled plot. Its margins are fixed, since fitting them doubles the time to draw."""
    plot = Plot(figsize=(4.125, 3.1), dpi=160)
    axes = plot.add_axes((0.22, 0.155, 0.75, 0.75))
    axes.set_title(literal(title), fontsize=10, y=1.0, loc="right")
    label(axes, x_label, y_label)
    return plot, axes


def label(axes: Axes, x_label: str, y_label: str) -> None:
    """Name the axes, and thin out their ticks."""
    axes.set(xlabel=literal(x_label), ylabel=literal(y_label))
    axes.spines[["top", "right"]].set_visible(False)
    for axis in (axes.xaxis, axes.yaxis):
        whole = axis is axes.xaxis and x_label == "Step"
        axis.set(major_locator=MaxNLocator(4, integer=whole), major_formatter=FuncFormatter(lambda x, _: f"{x:,.5g}"))


def logarithmic(axes: Axes, which: str, values: Sequence[float]) -> None:
    """Give an axis a log scale if its non-zero `values` are positive and span more than a decade."""
    values = [value for value in values if value]
    if values and min(values) > 0 and max(values) > 20 * min(values):
        for drawn in axes.lines:  # a band that reaches 0 runs off the edge, and a point there is left out
            getattr(drawn, f"set_{which}data")([x or math.nan for x in getattr(drawn, f"get_{which}data")()])
        getattr(axes, f"set_{which}scale")("log", nonpositive="clip")
        getattr(axes, f"{which}axis").set(
            major_locator=LogLocator(numticks=5),
            minor_locator=NullLocator(),
            major_formatter=FuncFormatter(lambda x, _: f"{x:g}"),
        )


def line(axes: Axes, x: Any, y: Any, name: str, style: int, dashes: str = "-") -> str:
    """Draw one curve in the given style, and return its colour."""
    marker, colour = _STYLES[style % len(_STYLES)]
    axes.plot(x, y, dashes, color=colour, marker=marker if len(x) <= 40 else None, markersize=3, label=literal(name))
    return colour


def curve(axes: Axes, curves: Curves, tag: str, name: str, style: int, dashes: str = "-", final: str = "") -> None:
    """Draw a tag's curve, with its 95% band if it has a narrow enough one to be read.

    The final weights may get a larger sample, so their point stands apart, under the name `final`.
    """
    (steps, values), edges = curves[tag], band_tags(tag)
    end = -1 if len(steps) > 2 and steps[-1] - steps[-2] == 1 < steps[-2] - steps[-3] else None
    colour = line(axes, steps[:end], values[:end], name, style, dashes)
    if end:
        axes.plot(steps[-1], values[-1], "D", color=colour, markerfacecolor="white", markersize=5, label=final)
    if all(edge in curves and curves[edge].steps == steps for edge in edges):
        lower, upper = (curves[edge].values for edge in edges)
        if max(high - low for low, high in zip(lower, upper, strict=True)) < 50 * max(map(abs, values)):
            axes.fill_between(steps[:end], lower[:end], upper[:end], color=colour, alpha=0.15, linewidth=0)
            if end:
                axes.vlines(steps[-1], lower[-1], upper[-1], color=colour, alpha=0.4)


def legend(axes: Axes) -> None:
    """Add a compact legend."""
    axes.legend(fontsize=7.5, framealpha=0.6, ncols=1 + (len(axes.lines) > 6))
