"""Which meters measure at which step, and on how many samples."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from lightning_vp.core.budget import Budget, Credit, Job, Tick
from lightning_vp.engine.length import planned_steps, sure_steps
from lightning_vp.engine.meter import Meter
from lightning_vp.engine.prices import Prices
from lightning_vp.engine.samples import FEWEST, Sample
from lightning_vp.engine.settings import Settings
from lightning_vp.engine.state import FitState

#: In seconds: the allowance, the plots, and the hooks on a batch without a measurement.
_ALLOWANCE, _PLOTS, _IDLE = 2.7, 0.8, 0.22e-3
#: What following every sample's losses adds to those hooks.
_HISTORY = 0.1e-3
#: The part of the budget that is kept for errors in the prices.
_MARGIN = 0.1
#: Where idle steps alone would use up the credit, this part of it is spent all the same.
_LEAST_CREDIT = 0.25


def credit_for(state: FitState, prices: Prices, budget: float, plots: bool) -> Credit:
    """Return one optimizer's part of the budget and of the allowance, less what is spent outside measurements."""
    trainer = state.trainer
    share, allowance, planned = budget * (1 - _MARGIN), _ALLOWANCE * prices.second, planned_steps(trainer)
    hooks = _IDLE + _HISTORY * state.needs.history
    idle, drawn = hooks * trainer.accumulate_grad_batches * prices.second, _PLOTS * prices.second * plots
    # The least is left at the step where the share overtakes the allowance. Only a fit that ends near it must care.
    steps, sure = min(planned or math.inf, allowance / share), sure_steps(trainer, state.needs)
    idling = max(idle * min(steps, sure) * (sure < 2 * allowance / share), min(idle * steps, 0.2 * allowance))
    left = max(1 - (drawn + idling) / allowance, _LEAST_CREDIT)
    net = max(share - idle - drawn / max(planned or 0, allowance / share), _LEAST_CREDIT * share)
    optimizers = len(trainer.optimizers)
    return Credit(net / optimizers, left * _ALLOWANCE * prices.slack / optimizers)


def _sample_sizes(rows: int, most: int) -> list[int]:
    """Return sizes that grow by about √2: parts of a batch of `rows`, and then whole batches."""
    multiples = {round(2 ** (k / 2)) for k in range(2 * math.ceil(math.log2(max(most / rows, 1))) + 1)}
    parts = {2**k for k in range(rows.bit_length()) if 2**k <= rows / 2}
    sizes = {size for size in parts | {rows * k for k in multiples} if FEWEST <= size < most}
    return sorted({*sizes, math.ceil(most / rows) * rows})


@dataclass(frozen=True)
class Entry:
    """A meter with its diagnostic's settings and the samples that it asked for."""

    settings: Settings
    meter: Meter
    samples: Sequence[Sample]


class Plan:
    """Says which meters are due. A measurement whose step passes without an update is owed to the next update.

    Args:
        credit: gives the credit under any `budget`.
        setup, shared: what the checks of the probes cost at the start, and at each measurement.
        rows: those of a training batch, over all processes.
    """

    def __init__(
        self,
        state: FitState,
        entries: Mapping[str, Entry],
        credit: Callable[[float], Credit],
        setup: float,
        shared: float,
        rows: int,
    ) -> None:
        self._state, self._entries, self._planned = state, entries, planned_steps(state.trainer)
        self._periods = {name: x.settings.every_n_steps for name, x in entries.items() if x.settings.every_n_steps}
        self._paced = {name: entry for name, entry in entries.items() if name not in self._periods}
        self._monitored = state.monitors.owners
        self._share = next((x.settings.budget for x in entries.values()), 1.0)
        most = max((sample.full_size for x in self._paced.values() for sample in x.samples), default=1)
        sizes = _sample_sizes(rows, max(state.ranks.gather(most)))
        self._jobs = [job for name in self._paced for job in self._jobs_of(name, sizes)]
        setup += sum(x.meter.setup_cost for x in self._paced.values())
        upkeep = sorted((x.upkeep for entry in self._paced.values() for x in entry.samples), key=lambda pair: pair[1])
        setup, shared = state.ranks.gather((setup, shared + sum(dict(upkeep).values())))[0]
        probes = any(x.settings.needs.batches for x in self._paced.values())
        may_stop = sure_steps(state.trainer, state.needs) < (self._planned or math.inf)

        def budget_at(share: float) -> Budget:
            costs = setup * probes, shared * probes
            return Budget(self._jobs, sizes, credit(share), *costs, self._planned, may_stop)

        self._budget, self._setup = budget_at(self._share), setup * probes
        self._tell_what_is_left_out(budget_at)
        self._largest = self._budget.largest_sizes()
        self._apply(self._largest)
        for sample in (sample for entry in entries.values() for sample in entry.samples):
            sample.reserve()
        self._ticks, self._last = self._budget.ticks(), None
        self._next: Tick | None = next(self._ticks, None)
        self._due: set[Job] = set()
        self._owed: set[str] = set()
        while self._next and self._next.step < state.step:
            self._last, self._next = self._next, next(self._ticks, None)
        self._upcoming = {name: self._next_period(name, state.step) for name in self._periods}
        self._apply(self._next.sizes if self._next else {}, or_else=sizes[0])

    def _jobs_of(self, name: str, sizes: Sequence[int]) -> list[Job]:
        """Ask a meter what it would cost at each size. The first process's answer holds for all."""
        entry, tables = self._paced[name], []
        for size in sizes:
            self._limit(name, size)
            tables.append((entry.meter.cost, dict(entry.meter.extras), sum(x.loading_cost for x in entry.samples)))
        costs, extras, loading = (
            dict(zip(sizes, column, strict=True)) for column in zip(*self._state.ranks.gather(tables)[0], strict=True)
        )
        free = dict.fromkeys(sizes, 0.0)
        leads = entry.settings.needs.sample_losses or not entry.settings.needs.batches
        parts = list(extras[sizes[0]])
        main = Job((name, None), costs, free if parts else loading, leads, entry.settings.at_rest)
        once = {size: cost / max(len(parts), 1) for size, cost in loading.items()}
        return [main, *(Job((name, x), {size: extras[size][x] for size in sizes}, once, after=main) for x in parts)]

    def _without(self, measured: Collection[Job]) -> str:
        """Name the figures of the probing jobs that are not among `measured`."""
        jobs = (job for job in self._jobs if job not in measured and job.name[0] not in self._monitored)
        missing = [job for job in jobs if self._entries[job.name[0]].settings.needs.batches]
        named = (job for job in missing if job.after not in missing)
        return ", ".join(job.name[1] or f"`{job.name[0]}`" + " before the final weights" * job.leads for job in named)

    def _tell_what_is_left_out(self, budget_at: Callable[[float], Budget]) -> None:
        if missing := self._without(self._budget.kept):
            shares = (float(f"{self._share * 1.2**k:.2g}") for k in range(1, 100))
            # What a meter spends once may grow with the budget too.
            enough = next((share for share in shares if not self._without(budget_at(share / 1.2).kept)), None)
            remedy = f"`budget={enough:g}`, which allows {enough:,.0%} more time, or " if enough else ""
            self._state.card.omit(
                f"A budget of {self._share:.3g} leaves out {missing} in this fit. For at least three points of each, "
                f"pass {remedy}`every_n_steps`."
            )

    def _limit(self, name: str, size: int) -> None:
        """Keep a meter's samples within `size`, unless a monitor waits for its figures."""
        for sample in self._paced[name].samples:
            sample.limit = math.inf if name in self._monitored else size

    def _apply(self, sizes: Mapping[Job, int], or_else: int = 0) -> None:
        for name in self._paced:
            size = max((size for job, size in sizes.items() if job.name[0] == name), default=or_else)
            self._limit(name, size)

    def _next_period(self, name: str, step: int) -> int:
        return step + -(step + 1) % self._periods[name]

    def reach(self, step: int) -> set[str]:
        """Return the meters that are due at `step`, or have been since they were last `paid`."""
        for name, due in self._upcoming.items():
            if due <= step:
                self._owed.add(name)
                self._upcoming[name] = self._next_period(name, step + 1)
        while self._next and self._next.step <= step:
            self._last, self._next = self._next, next(self._ticks, None)
            self._due.update(self._last.sizes)
            self._apply(dict(sorted(self._last.loaded, key=lambda pair: pair[1])))
            for name in {job.name[0] for job in self._last.sizes}:
                settings = self._entries[name].settings
                # The measurement at the final weights takes the place of one just before them.
                of_weights = settings.needs.batches and not any(tag.at_update for tag in settings.tags)
                self._owed |= set() if of_weights and step + 1 == self._planned else {name}
        return self._owed

    def left_out(self) -> set[str]:
        """Return the `extras` that the measurement which is due goes without."""
        jobs = (job for job in self._jobs if job not in self._due and job.name[0] not in self._monitored)
        return {job.name[1] for job in jobs if job.after}

    def next_step(self, names: Collection[str]) -> float:
        """Return the next step at which any of these meters may be due."""
        steps = [self._upcoming[name] for name in names if name in self._upcoming]
        return min([*steps, self._next.step if self._next and self._paced.keys() & names else math.inf])

    def paid(self, names: Collection[str]) -> None:
        """Count one measurement of each."""
        self._owed = self._owed.difference(names)
        self._due = {job for job in self._due if job.name[0] not in names}

    def final(self) -> set[str]:
        """Size the samples for the final weights, and return the meters that can be afforded there."""
        measured = {job for job, _ in self._last.loaded} if self._last else set()
        if missing := self._without(measured | (set(self._jobs) - self._budget.kept)):
            self._state.card.omit(
                f"The fit ended before the budget had paid for {missing}. To have them sooner, pass `every_n_steps`.",
                None,
            )
        sizes = self._budget.final(self._state.step, self._last)
        self._apply({job: min(size, self._largest[job]) for job, size in sizes.items()})
        return {*self._periods, *self._monitored, *(job.name[0] for job in sizes)}

    def describe(self) -> str:
        """Say how the measurements were paced."""
        if not self._paced:
            return "The steps are set by every_n_steps"
        spent = self._setup + (self._last.spent if self._last else 0)
        return (
            f"Paced by a budget of {self._share:.1%}. Measuring before the end cost about {spent:,.0f} training steps"
        )
