"""Gathers a fit's findings, and decides when they and the pictures are written out."""

import time
from collections.abc import Collection, Sequence

from lightning_vp.engine.meter import Definition
from lightning_vp.engine.state import FitState
from lightning_vp.engine.trajectory import Trajectory
from lightning_vp.reporting.findings import Finding, by_topic

#: The files are written again once the fit is this many times as long, or so many seconds later.
_GROWTH, _SECONDS = 1.25, 30.0
#: Pictures during a fit take at most this share of the budget. One takes about so many seconds.
_PICTURES, _PICTURE = 0.05, 0.5
#: With `every_n_steps` there is also one each time that the fit has grown this many times, from this step on.
_PICTURE_GROWTH, _FIRST_PICTURE = 4, 100
_RUNNING = "while the fit was running"


class Bulletin:
    """Only `check_health` may wait for another process, so `close` also works after an error on one of them."""

    def __init__(self, state: FitState, diagnostics: Sequence[Definition]) -> None:
        self._state, self._diagnostics, self._report = state, diagnostics, state.report
        self._draws, self._warned = all(x.figures for x in diagnostics), False
        self._written, self._drawn_at = (0, 0.0), 0

    def check_health(self, trajectories: Collection[Trajectory], final: bool = False) -> bool:
        """Read training's losses, and warn if it has just diverged. Say whether it has."""
        state = self._state
        state.catch_up()
        for trajectory in trajectories:
            trajectory.clear_backlog()
        state.health.look(final)
        fresh, self._warned = state.health.diverged and not self._warned, state.health.diverged
        if fresh:
            state.card.warn(state.health.finding(state.step).brief)
        return fresh

    def _gather(self, trajectories: Collection[Trajectory]) -> None:
        state, report = self._state, self._report
        found = [item for trajectory in trajectories for item in trajectory.findings()]
        findings = [state.health.finding(state.step), *(x for x in found if isinstance(x, Finding))]
        report.findings = sorted(findings, key=lambda finding: finding.rank)
        remarks = sorted((x for x in found if not isinstance(x, Finding)), key=lambda remark: remark[0])
        report.remarks = [] if state.health.diverged else [text for _, text in remarks]
        for diagnostic in self._diagnostics:
            diagnostic.findings, diagnostic.folder = by_topic(report.findings), report.folder

    def _draw(self, trajectories: Collection[Trajectory], status: str, everything: bool) -> None:
        state = self._state
        plots = (plot for trajectory in trajectories if everything for plot in trajectory.plots())
        self._drawn_at = state.step - state.first_step
        state.guard.attempt("Drawing the plots", lambda: self._report.draw(state.step, status, plots), together=False)

    def _hand_out(self, card: str) -> None:
        for diagnostic in self._diagnostics:
            diagnostic.run_card = card

    def refresh(self, trajectories: Collection[Trajectory], measured: bool) -> None:
        """Renew the findings after a measurement or a divergence, and write them out if that is due."""
        steps, urgent = self._state.step - self._state.first_step, self.check_health(trajectories)
        if not (measured or urgent):
            return
        self._gather(trajectories)
        at, when = self._written
        if not urgent and steps < _GROWTH * at and time.monotonic() < when + _SECONDS:
            return
        second = max((trajectory.steps_a_second for trajectory in trajectories), default=0)
        paid = steps - self._drawn_at >= max(_PICTURE * second / (_PICTURES * self._diagnostics[0].budget), steps / 10)
        asked = any(x.every_n_steps for x in self._diagnostics)
        if self._draws and (paid or (asked and steps >= max(_PICTURE_GROWTH * self._drawn_at, _FIRST_PICTURE))):
            self._draw(trajectories, _RUNNING, everything=False)
        self._hand_out(self._report.write(self._state.step, _RUNNING))
        self._written = steps, time.monotonic()

    def close(self, trajectories: Collection[Trajectory], status: str) -> None:
        """Write everything for the last time."""
        self._gather(trajectories)
        if self._draws:
            self._draw(trajectories, status, everything=True)
        self._hand_out(self._report.finish(self._state.step, status))
