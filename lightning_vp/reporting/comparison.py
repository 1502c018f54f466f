"""Several runs in one plot."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure as Plot

from lightning_vp.reporting import plotting
from lightning_vp.reporting.reading import Run, read_run

Source = Run | str | os.PathLike[str]
_DEFAULT_TAGS = ("vp_loss/gap", "vp_abnormality/dataset", "vp_sharpness/isotropic")


def compare_runs(
    runs: Mapping[str, Source] | Sequence[str | os.PathLike[str]], tags: Sequence[str] | None = None
) -> Plot:
    """Return a Matplotlib plot with a panel for each tag and a curve for each run, with 95% bands where logged.

    Args:
        runs: log folders, or results of `read_run`, by the name that the legend shows. A list of folders uses theirs.
        tags: the default is the gap, the training set's abnormality and the sharpness, where the runs have them.
    """
    if isinstance(runs, str | os.PathLike) or isinstance(tags, str):
        raise TypeError(
            "`runs` must be a list or a dict of log folders, and `tags` a list. Put a single one in a list."
        )
    if not isinstance(runs, Mapping):
        distinct = len({Path(folder).name for folder in runs}) == len(runs)
        runs = {Path(folder).name if distinct else str(folder): folder for folder in runs}
    scalars = {name: (run if isinstance(run, Run) else read_run(run)).scalars for name, run in runs.items()}
    known = sorted({tag for curves in scalars.values() for tag in curves})
    tags = tags or [tag for tag in _DEFAULT_TAGS if tag in known] or _DEFAULT_TAGS
    if missing := [tag for tag in tags if tag not in known]:
        raise ValueError(f"No run has the tag {missing[0]!r}. Pass `tags=` from: {', '.join(known)}.")
    columns = min(len(tags), 3)
    rows = -(-len(tags) // columns)
    plot = Plot(figsize=(3.4 * columns, 2.6 * rows + 0.4), dpi=200, layout="constrained")
    handles = {}
    for index, tag in enumerate(tags, start=1):
        axes = plot.add_subplot(rows, columns, index)
        plotting.label(axes, "Step", tag.removeprefix("vp_"))
        for style, (name, curves) in enumerate(scalars.items()):
            if tag in curves:
                plotting.curve(axes, curves, tag, name, style)
                handles[name] = axes.lines[-1]
        plotting.logarithmic(axes, "y", [x for curves in scalars.values() if tag in curves for x in curves[tag].values])
    plot.legend(handles=list(handles.values()), loc="outside upper center", ncols=min(len(handles), 4), frameon=False)
    return plot
