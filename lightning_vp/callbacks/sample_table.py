"""Ranks the training samples by their losses along the fit, and says which were memorised and which never learnt."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from lightning_vp.engine.context import Context
from lightning_vp.engine.history import History
from lightning_vp.engine.length import planned_steps
from lightning_vp.reporting.reading import SAMPLES_FILE
from lightning_vp.reporting.run_card import table

VERDICTS = NEITHER, MEMORISED, NEVER_LEARNT = "neither", "memorised", "never learnt"
_FEWEST_VISITS, _FEWEST_SAMPLES, _SHOWN = 3, 20, 10
_FEWEST_OF_A_CLASS = 5


@dataclass(frozen=True)
class Ranking:
    """The table at one step.

    Attributes:
        columns: arrays, hardest sample first. Those of `verdict` are places in `VERDICTS`.
        obstacle: why there is no table, and what would bring one.
    """

    columns: dict[str, np.ndarray] = field(default_factory=dict)
    obstacle: str = ""

    @cached_property
    def samples(self) -> dict[str, list[Any]]:
        """The columns as plain lists."""
        words = np.array(VERDICTS, dtype=object)
        return {name: (words[x] if name == "verdict" else x).tolist() for name, x in self.columns.items()}

    def indices(self, *verdicts: str) -> list[int]:
        """Return the samples with any of `verdicts`, hardest first. By default these are all that stand out."""
        wanted = [VERDICTS.index(verdict) for verdict in verdicts or VERDICTS[1:]]
        return self.columns["index"][np.isin(self.columns["verdict"], wanted)].tolist() if self.columns else []

    @property
    def judged(self) -> int:
        """How many samples were visited often enough to stand out. With none, the table clears nothing."""
        count = int((self.columns["visits"] >= _FEWEST_VISITS).sum()) if self.columns else 0
        return count if count >= _FEWEST_SAMPLES else 0


def _class_medians(mean: Any, labels: Any) -> Any:
    """Return for each sample the median loss of its class, or 0 where that has too few samples to tell."""
    _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    middles = mean[np.lexsort((mean, classes))][counts.cumsum() - counts // 2 - 1]
    return np.where(counts >= _FEWEST_OF_A_CLASS, middles, 0)[classes]


def _verdicts(visits: Any, mean: Any, last: Any, poor: Any, labels: Any, classifies: bool) -> np.ndarray:
    judged = visits >= _FEWEST_VISITS
    if len(usual := mean[judged & np.isfinite(mean)]) < _FEWEST_SAMPLES:
        return np.zeros(len(mean), dtype=np.int64)
    median = np.median(usual)
    if classifies:  # the second way to stand out is that of a sample which was memorised early in a long fit
        often = (poor >= np.clip(visits / 2, _FEWEST_VISITS, 10)) & (mean > 2 * median)
        high, learnt = often | ((visits * mean > 10) & (mean > 8 * np.quantile(usual, 0.75))), last < math.log(2)
        high &= mean > 2 * _class_medians(mean, labels)  # or all of a rare class would stand out
    else:
        low, upper = np.quantile(np.sqrt(usual - (floor := min(usual.min(), 0))), [0.25, 0.75])
        high = mean - floor > max((upper + 3 * (upper - low)) ** 2, 1.2 * (median - floor))
        learnt = np.isfinite(mean) & (last - floor <= np.maximum((mean - floor) * 2 / 3, upper**2))
    return (judged & high) * np.where(learnt, 1, 2)


class SampleTable:
    """Turns the history into a `Ranking`, a file and a section of the run card."""

    def __init__(self, history: History, context: Context) -> None:
        self._history, self._notes, self._written = history, context.notes, False
        self.ranking = Ranking()
        size = max(context.ranks.gather(history.size))
        rows = min(size, context.data.update_size * (planned_steps(context.trainer) or 10_000))
        #: What checking the loader and writing the file cost, in training steps.
        self.cost = (0.01 + 2.5e-6 * rows) * context.prices.second

    def refresh(self) -> Ranking:
        """Rank the samples by all visits so far. Every process must call it. It writes nothing."""
        if isinstance(totals := self._history.totals(), str):
            self.ranking = Ranking(obstacle=totals)
        elif not len(index := np.flatnonzero(totals[0].numpy())):
            self.ranking = Ranking(obstacle="no sample had a finite loss")
        else:
            visits, losses, margins, poor, first, last, labels = totals.numpy()[:, index].astype(np.float64)
            mean, margin = losses / visits, margins / visits
            columns = {"index": index, "visits": visits.astype(np.int64), "first_loss": first, "mean_loss": mean}
            columns |= {"last_loss": last} | ({} if np.isnan(margin).any() else {"mean_margin": margin})
            columns["verdict"] = _verdicts(visits, mean, last, poor, labels, self._history.classifies)
            order = np.argsort(columns.get("mean_margin", -mean), kind="stable")
            self.ranking = Ranking({name: column[order] for name, column in columns.items()})
        return self.ranking

    def publish(self) -> None:
        """Write the latest ranking to the file and the run card."""
        if self.ranking.columns or self._written:
            self._notes.file(SAMPLES_FILE, self._csv)
            self._written = True
        self._notes.section("Hardest samples", self._markdown())

    def _csv(self) -> bytes:
        samples = Ranking(self.ranking.columns).samples
        line = ",".join(["%d", "%d", *["%.7g"] * (len(samples) - 3), "%s"])
        return "\n".join([",".join(samples), *map(line.__mod__, zip(*samples.values(), strict=True)), ""]).encode()

    def _markdown(self) -> str:
        ranking, columns = self.ranking, self.ranking.columns
        if not columns:
            return f"There is no table of samples: {ranking.obstacle}."
        score = "margin" if "mean_margin" in columns else "loss"
        lines = [
            f"{len(columns['index']):,} samples are ranked by their mean {score}"
            f", from training's own {' and '.join(sorted(self._history.kinds))}. `index` is the place in the training "
            f"loader's data set. All are in `lightning_vp/{SAMPLES_FILE}`."
        ]
        for verdict, meaning in ((MEMORISED, "had fallen"), (NEVER_LEARNT, "was still high")) if ranking.judged else ():
            found = ranking.indices(verdict)
            named = f"{len(found):,} in all, starting with {', '.join(map(str, found[:_SHOWN]))}" if found else "none"
            lines.append(f"{verdict.capitalize()} (the loss stood out, and {meaning} at the last visit): {named}.")
        if not ranking.judged:
            lines.append(f"None is judged, which takes {_FEWEST_SAMPLES} samples with {_FEWEST_VISITS} visits each.")
        top = Ranking({name: column[:_SHOWN] for name, column in columns.items()}).samples
        rows = ([f"{x:.3g}" if isinstance(x, float) else x for x in row] for row in zip(*top.values(), strict=True))
        return "\n\n".join([*lines, table(list(top), rows)])
