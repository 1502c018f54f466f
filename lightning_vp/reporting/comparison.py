"""Several runs in one table and one plot."""

import csv
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure as Plot

from lightning_vp.reporting import plotting, run_card
from lightning_vp.reporting.findings import suffix_of
from lightning_vp.reporting.reading import FOLDER, Run, band_tags, read_run

Source = Run | str | os.PathLike[str]

_DEFAULT_TAGS = {
    "vp_loss/heldout": "Held-out loss",
    "vp_loss/gap": "Held-out minus training loss",
    "vp_abnormality/dataset": "Abnormality of the training set",
    "vp_sharpness/isotropic": "Sharpness",
}
_TOPICS = ("training", "heldout", "memorisation", "batches", "samples")


class Comparison(Plot):
    """A Matplotlib figure that also holds a table. `print` shows the table.

    Attributes:
        table: values by column, with a row for each run, so that `pandas.DataFrame(table)` works. An `_error` is half
            the width of a 95% interval. What a run lacks is None.
    """

    table: dict[str, list[Any]]

    def __str__(self) -> str:
        def shown(row: dict[str, Any], name: str) -> str:
            value, error = row[name], row.get(f"{name}_error")
            return "" if value is None else f"{value:.3g}" + ("" if error is None else f" ± {error:.2g}")

        rows = [dict(zip(self.table, values, strict=True)) for values in zip(*self.table.values(), strict=True)]
        cells = (
            [
                row["run"],
                "" if row["step"] is None else row["step"],
                shown(row, "heldout_loss"),
                shown(row, "gap"),
                *("" if row[x] is None else row[x] for x in ("best_step", *_TOPICS)),
            ]
            for row in rows
        )
        return run_card.table(
            ("Run", "At step", "Held-out loss", "Gap", "Best step", *map(str.capitalize, _TOPICS)), cells
        )

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Save the table. A name that a spreadsheet would run as a formula gets an apostrophe in front."""
        names = ["'" * name.lstrip().startswith(("=", "+", "-", "@")) + name for name in self.table["run"]]
        with open(path, "w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([list(self.table), *zip(*(self.table | {"run": names}).values(), strict=True)])


def _with_plain_tags(run: Run) -> Run:
    """Let one of several optimizers answer to the tags without a suffix."""
    suffix = suffix_of(run.findings, run.scalars)
    return replace(run, scalars=run.scalars | {tag.replace(suffix, ""): x for tag, x in run.scalars.items()})


def _row(name: str, run: Run) -> dict[str, Any]:
    row: dict[str, Any] = {"run": name}
    row["step"] = run.scalars["vp_loss/heldout"].steps[-1] if "vp_loss/heldout" in run.scalars else None
    for column, tag in (("heldout_loss", "vp_loss/heldout"), ("gap", "vp_loss/gap")):
        curve, upper = run.scalars.get(tag), run.scalars.get(band_tags(tag)[1])
        row[column] = curve.values[-1] if curve else None
        row[f"{column}_error"] = (
            upper.values[-1] - row[column] if curve and upper and upper.steps[-1] == curve.steps[-1] else None
        )
    row["best_step"] = run.findings["memorisation"].values.get("best_step") if "memorisation" in run.findings else None
    return row | {topic: run.findings[topic].verdict if topic in run.findings else None for topic in _TOPICS}


def compare_runs(
    runs: Mapping[str, Source] | Sequence[str | os.PathLike[str]], tags: Sequence[str] | None = None
) -> Comparison:
    """Return a plot with a panel for each tag and a curve for each run, which also holds a table of the runs.

    Args:
        runs: the runs' folders, or results of `read_run`, by the name to show. A list of folders uses theirs.
        tags: the default is the held-out loss, the gap, the abnormality and the sharpness, where the runs have them.
    """
    if isinstance(runs, str | os.PathLike) or isinstance(tags, str) or not len(runs):
        raise TypeError(
            "`runs` must be a list or a dict of log folders, and `tags` a list. Put a single one in a list."
        )
    if not isinstance(runs, Mapping):
        paths = [path.parent if path.name == FOLDER else path for path in map(Path, runs)]
        distinct = len({path.name for path in paths}) == len(runs)
        runs = {path.name if distinct else str(path): folder for path, folder in zip(paths, runs, strict=True)}
    read = {str(name): _with_plain_tags(run if isinstance(run, Run) else read_run(run)) for name, run in runs.items()}
    known = sorted({tag for run in read.values() for tag in run.scalars})
    if missing := [tag for tag in tags or () if tag not in known]:
        raise ValueError(f"No run has the tag {missing[0]!r}. Pass `tags=` from: {', '.join(known)}.")
    tags = tags or [tag for tag in _DEFAULT_TAGS if tag in known] or ["vp_loss/train"]  # which may have no point yet
    columns = 2 if len(tags) == 4 else min(len(tags), 3)
    rows = -(-len(tags) // columns)
    plot = Comparison(figsize=(3.4 * columns, 2.6 * rows + 0.4), dpi=200, layout="constrained")
    table = [_row(name, run) for name, run in read.items()]
    plot.table, handles = {column: [row[column] for row in table] for column in table[0]}, {}
    for index, tag in enumerate(tags, start=1):
        axes = plot.add_subplot(rows, columns, index)
        plotting.label(axes, "Step", _DEFAULT_TAGS.get(tag, tag.removeprefix("vp_")))
        having = [(style, name, run.scalars) for style, (name, run) in enumerate(read.items()) if tag in run.scalars]
        for style, name, curves in having:
            first = len(axes.lines)
            plotting.curve(axes, curves, tag, name, style)
            handles[name] = axes.lines[first]
        plotting.logarithmic(axes, "y", [value for _, _, curves in having for value in curves[tag].values])
    plot.legend(handles=list(handles.values()), loc="outside upper center", ncols=min(len(handles), 4), frameon=False)
    return plot
