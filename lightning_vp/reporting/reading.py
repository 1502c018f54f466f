"""A run as plain Python data, whatever its logger was and whether or not it has ended."""

import bisect
import csv
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from lightning_vp.reporting.findings import Finding

#: The library's own folder within a run's, and the files in it.
FOLDER, CARD_FILE, FINDINGS_FILE, SAMPLES_FILE = "lightning_vp", "run_card.md", "findings.json", "samples.csv"
SCALARS = "scalars_from_"


class Curve(NamedTuple):
    """One tag's points, in order of step."""

    steps: list[int]
    values: list[float]


def band_tags(tag: str) -> tuple[str, str]:
    """Return the tags under which the edges of `tag`'s 95% band are logged, if it has one."""
    return f"vp_bands/{tag.removeprefix('vp_')}/lower", f"vp_bands/{tag.removeprefix('vp_')}/upper"


def scalars_file(first_step: int) -> str:
    """Return the name of the file with the scalars of a fit that began or resumed at a step."""
    return f"{SCALARS}{first_step:09}.json"


@dataclass(frozen=True)
class Run:
    """What one run's folder holds.

    Attributes:
        scalars: the library's scalars by tag, and the user's too if the logger was TensorBoard or CSV.
        texts: the latest Markdown under each text tag, such as `vp_run_card`.
        samples: the table of training samples by column, hardest first. It is empty if the run has none.
        findings: the latest finding on each topic, the most serious first.
    """

    scalars: dict[str, Curve]
    texts: dict[str, str]
    samples: dict[str, list[Any]] = field(default_factory=dict)
    findings: dict[str, Finding] = field(default_factory=dict)


def _rows(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines())) if path.exists() else []


def _samples(path: Path) -> dict[str, list[Any]]:
    rows, kinds = _rows(path), {"index": int, "visits": int, "verdict": str}
    return {name: [kinds.get(name, float)(row[name]) for row in rows] for name in (rows[0] if rows else ())}


def _is_a_run(folder: Path) -> bool:
    return any(folder.glob("*tfevents*")) or (folder / FOLDER / FINDINGS_FILE).exists()


def _run_folder(given: Path) -> Path:
    """Return the run that a folder is, or whose files it holds, or the only one that a logger has saved under it."""
    if _is_a_run(given) or (given / FINDINGS_FILE).exists():
        return given if _is_a_run(given) else given.resolve().parent
    children, saved = (sorted(filter(_is_a_run, given.glob(pattern))) for pattern in ("*/", "*/*/"))
    if len(saved) == 1 and not children:
        return saved[0]
    runs = sorted(children or saved, key=os.path.getmtime)
    hint = f"Pass one run's folder, such as {runs[-1]}." if runs else "Pass the folder that the fit printed at its end."
    raise FileNotFoundError(f"{given} is not the folder of a run. {hint}")


def read_run(log_dir: str | os.PathLike[str]) -> Run:
    """Read a run from its folder, such as `lightning_logs/version_0` or any callback's `folder`.

    Where a resumed fit went back to an earlier step, the points that it abandoned are left out.
    """
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    if log_dir is None:
        raise TypeError("`log_dir` is None. Pass a callback's `folder`, which a fit has if it has any logger.")
    folder, scalars = _run_folder(Path(log_dir)), dict[str, Curve]()

    def add(tag: str, points: Iterable[tuple[int, float]]) -> None:
        steps, values = scalars.setdefault(tag, Curve([], []))
        for step, value in points:
            at = bisect.bisect_left(steps, step)
            steps[at:], values[at:] = [step], [value]

    for row in _rows(folder / "metrics.csv"):
        for tag, value in row.items():
            if value and row.get("step") and tag != "step" and value[-1] in "0123456789":
                add(tag, [(int(row["step"]), float(value))])
    for path in sorted((folder / FOLDER).glob(f"{SCALARS}*.json")):
        for tag, curve in json.loads(path.read_bytes()).items():
            add(tag, zip(*curve, strict=True))
    events = EventAccumulator(str(folder), {"scalars": 0, "tensors": 0}, purge_orphaned_data=False).Reload()
    for tag in events.Tags()["scalars"]:
        add(tag, ((event.step, event.value) for event in events.Scalars(tag)))
    texts = {
        tag.removesuffix("/text_summary"): events.Tensors(tag)[-1].tensor_proto.string_val[0].decode()
        for tag in events.Tags()["tensors"]
        if tag.endswith("/text_summary")
    }
    path = folder / FOLDER / FINDINGS_FILE
    found = json.loads(path.read_bytes()) if path.exists() else {"findings": [], "texts": {}}
    return Run(
        scalars,
        texts | found["texts"],
        _samples(folder / FOLDER / SAMPLES_FILE),
        {fields["topic"]: Finding(**fields) for fields in found["findings"]},
    )
