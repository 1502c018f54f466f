"""The one place where an error in the library's work is kept from ending the fit."""

import traceback
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

from lightning_vp.core.ranks import Ranks
from lightning_vp.probing.reach import is_installed
from lightning_vp.probing.withheld import Withheld
from lightning_vp.reporting.run_card import DiagnosticFailure, DiagnosticWarning, RunCard


class SetupError(ValueError):
    """Something that the user asked for cannot work. Before the first update, this ends the fit."""


def _cause(error: Exception) -> str:
    """Describe an error, with the last line of the user's own code that it passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [x for x in frames if not (is_installed(x.filename) or Path(__file__).parents[1] in Path(x.filename).parents)]
    place = f" in {Path(own[-1].filename).name}, line {own[-1].lineno}" if own else ""
    return " ".join([f"The cause{place}: {type(error).__name__}: {error}", *getattr(error, "__notes__", ())])


class Guard:
    """Gives every process the same verdict on a piece of work, and reports it once.

    Args:
        trained: says whether an update has been made, so that ending the fit would cost training.
        intact: says whether probes have put back all that they were seen to change.
    """

    def __init__(self, ranks: Ranks, card: RunCard, trained: Callable[[], bool], intact: Callable[[], bool]) -> None:
        self._ranks, self._card, self._trained, self._intact = ranks, card, trained, intact
        self._untold: dict[str, Exception] = {}

    def attempt(
        self, what: str, work: Callable[[], object], *, together: bool = True, essential: bool = False, remedy: str = ""
    ) -> Withheld | None:
        """Do `work`. If it is withheld or fails, return why. After a `failure` the caller switches `what` off.

        Args:
            together: all processes are making this call. If not, one that fails goes on as if nothing were wrong, and
                the failure counts at the next attempt on `what` that they do make together.
            essential: the fit depends on the work, so that a failure is raised.
        """
        ranks = self._ranks
        try:
            with ranks.together() if together else nullcontext():
                if together and what in self._untold:
                    raise self._untold.pop(what)
                if together:
                    ranks.roll_call()
                work()
            return None
        except Exception as error:
            if not ranks.all_know(error):
                self._untold.setdefault(what, error)
                return None
            own = (str(error), error.passing) if isinstance(error, Withheld) else ("", False)
            reasons, refusals = zip(*ranks.gather((own, isinstance(error, SetupError))), strict=True)
            reason, passing = max(reasons)
            if reason:
                if essential and not self._trained() and not passing:
                    raise SetupError(f"{what} cannot work here. {reason}") from error
                self._card.omit(reason, DiagnosticWarning)
                return Withheld(reason, passing=passing)
            if essential or (any(refusals) and not self._trained()):
                raise
            effect = "Training is unaffected" if self._intact() else "A probe changed state that could not be put back"
            message = f"{what} failed and is switched off for the rest of the fit. {effect}. {_cause(error)}{remedy}"
            self._card.omit(message, DiagnosticFailure)
            return Withheld(message, failure=True)
