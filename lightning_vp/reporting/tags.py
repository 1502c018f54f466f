"""How a diagnostic declares the scalars that it logs."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

#: The questions that the Custom Scalars tab is arranged by.
MEMORISING = "1. Is the model memorising, and since when?"
SHARP = "2. Is the minimum sharp?"
BAD_DATA = "3. Is the data bad?"
RANKING = "4. Which run has the smaller gap?"
NOISY = "5. How noisy is the gradient?"
COST = "6. What does it cost?"


@dataclass(frozen=True)
class Tag:
    """A family of tags.

    Attributes:
        pattern: `<name>` stands for any text without a slash, and square brackets mark a part that may be left out.
        at_update: whether it needs an update. If not, it is measured from the weights alone.
        band: whether it gets a 95% band, if its value is an `Estimate`.
        chart: the question and the title of its chart in the Custom Scalars tab. Tags may share one.
        with_weights_of: the name of a diagnostic that must also measure the weights before it is up to date.
    """

    pattern: str
    at_update: bool = False
    band: bool = False
    chart: tuple[str, str] | None = None
    with_weights_of: str | None = None

    @cached_property
    def _expression(self) -> re.Pattern[str]:
        expression = re.escape(self.pattern).replace(r"\[", "(").replace(r"\]", ")?")
        return re.compile(re.sub(r"<\w+>", "[^/]+", expression) + r"(/optimizer_\d+)?")

    def matches(self, tag: str) -> bool:
        """Say whether `tag` belongs to this family."""
        return self._expression.fullmatch(tag) is not None

    def covers(self, tag: str) -> bool:
        """Say whether `tag` belongs to this family, or is the standard error of one that does."""
        return self.matches(tag) or self.matches(tag.removesuffix("/stderr"))


def tags(patterns: str, at_update: bool = False) -> list[Tag]:
    """Return families without a band or a chart, for patterns that are separated by spaces."""
    return [Tag(pattern, at_update) for pattern in patterns.split()]


OVERHEAD = Tag("vp_overhead/fraction", chart=(COST, "Share of the wall time"))


class Catalogue:
    """The families of one fit."""

    def __init__(self, families: Iterable[Tag]) -> None:
        self.families = [*families, OVERHEAD]
        self._banded: dict[str, bool] = {}

    def has_band(self, tag: str) -> bool:
        """Say whether a tag is declared to have one."""
        if tag not in self._banded:
            self._banded[tag] = any(family.band and family.matches(tag) for family in self.families)
        return self._banded[tag]
