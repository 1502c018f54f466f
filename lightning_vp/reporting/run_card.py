"""The run card: what was found, what was measured on which data, what was left out and why."""

import re
import warnings
from collections.abc import Iterable, Sequence


class DiagnosticWarning(UserWarning):
    """Some figures are left out of this run, or need care. The message says why, and what would bring them back."""


class DiagnosticFailure(DiagnosticWarning):
    """A diagnostic raised an error and was switched off. The message says whether training is unaffected."""


#: A span of code, or else a word. Markdown would act on a word that has any of the second.
_PIECES = re.compile(r"(?<!\S)[(\"']?`[^`]+`[^\s`]*|\S+")
_MARKUP = re.compile(r"[*`\\]|~~|\][(\[:]|<[a-zA-Z/!?]|&#?\w+;|(?<![^\W_])_|_(?![^\W_])")


def as_text(text: str) -> str:
    """Return Markdown that shows `text` literally on one line, and that reads as well without being rendered.

    Names and error messages may hold anything, so a word that would be taken for markup is set as code.
    """

    def literal(match: re.Match[str]) -> str:
        piece = match[0]
        if not _MARKUP.search(re.sub("`[^`]+`", "", piece, count=1) if piece.lstrip("(\"'")[:1] == "`" else piece):
            return piece
        fence = "`" * (1 + max(map(len, re.findall("`+", piece)), default=0))
        return f"{fence} {piece} {fence}" if "`" in piece else f"`{piece}`"

    return _PIECES.sub(literal, " ".join(text.split()))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return a Markdown table whose cells are shown literally."""
    lines = [header, ["---"] * len(header), *([as_text(str(cell).replace("|", "¦")) for cell in row] for row in rows)]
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
            if category:
                self.warn(message, category)

    def warn(self, message: str, category: type[Warning] = DiagnosticWarning) -> None:
        """Warn, on the first process."""
        if self._speaks:
            warnings.warn(f"lightning_vp: {message}", category, stacklevel=3)

    def markdown(self, heading: str, findings: Sequence[str], remarks: Sequence[str]) -> str:
        """Return the card."""

        def bullets(lines: Iterable[str]) -> str:
            return "\n".join(f"- {as_text(line)}" for line in lines)

        sections = {
            heading: bullets(findings),
            **self.sections,
            "Other figures": bullets(remarks),
            "What was measured": "\n".join(f"- {as_text(name)}: {as_text(text)}" for name, text in self.facts.items()),
            "What was left out": bullets(self.omissions or ["Nothing."]),
        }
        return "\n\n".join(f"### {title}\n\n{body}" for title, body in sections.items() if body) + "\n"
