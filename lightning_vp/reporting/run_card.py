"""The run card: what was found, what was measured on which data, what was left out and why."""

import re
import warnings
from collections.abc import Iterable, Sequence


class DiagnosticWarning(UserWarning):
    """Some figures are left out of this run, or need care. The message says why, and what would bring them back."""


class DiagnosticFailure(DiagnosticWarning):
    """A diagnostic raised an error and was switched off. The message says whether training is unaffected."""


def as_text(text: str) -> str:
    """Return Markdown that shows `text` literally, on one line. Names and error messages may hold anything."""
    return re.sub(r"[&<>\\`*\[\]|~]|(?<![^\W_])_|_(?![^\W_])", lambda m: f"&#{ord(m[0])};", " ".join(text.split()))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return a Markdown table whose cells are shown literally."""
    lines = [header, ["---"] * len(header), *([as_text(str(cell)) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


class RunCard:
    """Collects plain sentences during a fit.

    Attributes:
        facts: what was measured and how, by topic.
        omissions: what was left out and why.
        sections: further Markdown, by title.
    """

    def __init__(self, speaks: bool) -> None:
        self.facts: dict[str, str] = {}
        self.omissions: list[str] = []
        self.sections: dict[str, str] = {}
        self._speaks = speaks

    def omit(self, message: str, category: type[Warning] | None = DiagnosticWarning) -> None:
        """Record that something is left out, and warn of it the first time unless `category` is None."""
        if message not in self.omissions:
            self.omissions.append(message)
            if category and self._speaks:
                warnings.warn(f"lightning_vp: {message}", category, stacklevel=2)

    def markdown(self, findings: Sequence[str]) -> str:
        """Return the card."""

        def bullets(lines: Iterable[str]) -> str:
            return "\n".join(f"- {as_text(line)}" for line in lines)

        sections = {
            "Findings": bullets(findings),
            **self.sections,
            "What was measured": table(("Topic", "Setting"), self.facts.items()),
            "What was left out": bullets(self.omissions or ["Nothing."]),
        }
        return "\n\n".join(f"### {title}\n\n{body}" for title, body in sections.items() if body)
