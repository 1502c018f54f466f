"""A verdict on one question about a run."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from lightning_vp.core.comparisons import Difference

#: Ranks: something is wrong, something is worth a look, the question is open, and the answer is fine.
ALARM, NOTICE, OPEN, CLEAR = 10, 20, 30, 40


@dataclass(frozen=True)
class Finding:
    """The answer to one question, such as whether the model is memorising.

    Attributes:
        topic: the question: "training", "heldout", "memorisation", "batches", "samples" or "skipping".
        verdict: the answer in one word.
        text: the answer, its evidence and the next thing to do.
        brief: the same in one short line. The default is `text`.
        rank: the lowest is the most serious, and comes first.
        values: the numbers behind it, by name.
    """

    topic: str
    verdict: str
    text: str
    brief: str = ""
    rank: int = NOTICE
    values: dict[str, float] = field(default_factory=dict)


def by_topic(findings: Iterable[Finding]) -> dict[str, Finding]:
    """Return the most serious finding on each topic, the most serious first."""
    chosen: dict[str, Finding] = {}
    for finding in sorted(findings, key=lambda finding: finding.rank):
        chosen.setdefault(finding.topic, finding)
    return chosen


def suffix_of(findings: Mapping[str, Finding], tags: Iterable[str]) -> str:
    """Return how the tags end of the optimizer that the finding on memorisation is about, or else of the first."""
    index = findings["memorisation"].values.get("optimizer", 0) if "memorisation" in findings else 0
    return f"/optimizer_{index}" * any(tag.endswith(f"/optimizer_{index}") for tag in tags)


def interval(figure: Difference) -> str:
    """Return a figure with its 95% interval."""
    value, error = (f"{float(format(x, digits)):,g}" for x, digits in ((figure.value, ".3g"), (figure.error, ".2g")))
    return f"{value} ± {error}"
