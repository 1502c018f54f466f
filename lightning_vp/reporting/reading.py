"""A finished run as plain Python data."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

SAMPLES_FILE = "samples.csv"


class Curve(NamedTuple):
    """One tag's points, in order of step."""

    steps: list[int]
    values: list[float]


def band_tags(tag: str) -> tuple[str, str]:
    """Return the tags under which the edges of `tag`'s 95% band are logged, if it has one."""
    return f"vp_bands/{tag.removeprefix('vp_')}/lower", f"vp_bands/{tag.removeprefix('vp_')}/upper"


@dataclass(frozen=True)
class Run:
    """What one log folder holds.

    Attributes:
        scalars: every scalar, the user's included, by tag.
        texts: the latest Markdown under each text tag, such as `vp_run_card`.
        samples: the table of training samples by column, hardest first. It is empty if the run has none.
    """

    scalars: dict[str, Curve]
    texts: dict[str, str]
    samples: dict[str, list[Any]] = field(default_factory=dict)


def _samples(path: Path) -> dict[str, list[Any]]:
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    kinds: dict[str, Any] = {"index": int, "visits": int, "verdict": str}
    columns = zip(*(line.split(",") for line in lines if line), strict=True)
    return {name: list(map(kinds.get(name, float), values)) for name, *values in columns}


def read_run(log_dir: str | os.PathLike[str]) -> Run:
    """Read the TensorBoard events in `log_dir`, such as `lightning_logs/version_0`.

    Where a resumed run logged a step again, the later value is kept.
    """
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    if not any(Path(log_dir).glob("*tfevents*")):
        runs = sorted({str(path.parent) for path in Path(log_dir).glob("*/*tfevents*")})
        hint = f"Pass one run's folder, such as {runs[-1]}." if runs else "Pass a TensorBoard logger's `log_dir`."
        raise FileNotFoundError(f"There is no TensorBoard event file in {log_dir}. {hint}")
    events = EventAccumulator(str(log_dir), {"scalars": 0, "tensors": 0}, purge_orphaned_data=False).Reload()
    scalars = {}
    for tag in events.Tags()["scalars"]:
        points = dict(sorted({event.step: event.value for event in events.Scalars(tag)}.items()))
        scalars[tag] = Curve(list(points), list(points.values()))
    texts = {
        tag.removesuffix("/text_summary"): events.Tensors(tag)[-1].tensor_proto.string_val[0].decode()
        for tag in events.Tags()["tensors"]
        if tag.endswith("/text_summary")
    }
    return Run(scalars, texts, _samples(Path(log_dir, "lightning_vp", SAMPLES_FILE)))
