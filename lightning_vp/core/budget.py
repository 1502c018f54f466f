"""What the budget buys: which figures, on how many samples, and at which steps. All costs are in training steps."""

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

#: Samples shrink until every curve has this many points. The first measurement logs nothing on some curves.
POINTS = 11
#: A fit that may end at any step spends its allowance on this many, at growing intervals.
_OPEN_POINTS = 22
#: Such a fit gets the samples of one that is this long at most.
_OPEN_HORIZON = 10_000
#: A fit is long if its share comes to this many times the allowance.
_LONG = 3
#: A figure is dropped if it cannot have this many points on a small sample. That of the losses is twice as large.
_FEWEST_POINTS, _SMALL = 3, 16
#: Losses on fewer samples than this rarely show memorisation. They get so many if it costs half as much again or less.
_TESTED, _DEARER = 256, 1.5
#: The most of the credit that is held back for the final measurement, and that the losses claim before other figures.
_FINAL_SHARE, _LEADING_SHARE = 1 / 4, 0.4
#: The k-th measurement falls at k²/(k + _RAMP) intervals, which is dense at first.
_RAMP = 4


@dataclass(frozen=True)
class Credit:
    """What may have been spent once so many steps have been made. It never falls, so any step can be the last.

    Attributes:
        share: what each step adds, once the `allowance` has been passed.
    """

    share: float
    allowance: float

    def __call__(self, steps: float) -> float:
        return max(self.allowance, self.share * steps)


@dataclass(frozen=True, eq=False)
class Job:
    """Some figures, with their costs by sample size.

    Attributes:
        each: what one measurement costs.
        once: what the first measurement at that size costs besides.
        leads: whether it has the first claim, as the losses do.
        at_rest: whether it can be measured at the final weights.
        after: a job that it cannot run without.
    """

    name: Any
    each: Mapping[int, float]
    once: Mapping[int, float]
    leads: bool = False
    at_rest: bool = False
    after: "Job | None" = None


@dataclass(frozen=True)
class Tick:
    """One measurement: its jobs with the size of each, and all that has been spent with it."""

    step: int
    sizes: Mapping[Job, int]
    spent: float
    loaded: frozenset[tuple[Job, int]] = frozenset()


@dataclass(frozen=True)
class _Allocation:
    """The size of each job that is kept. Those that do not lead take part in every `period`-th measurement."""

    sizes: dict[Job, int] = field(default_factory=dict)
    period: int = 1


def _price(sizes: Mapping[Job, int], count: float) -> float:
    return sum(job.once[size] + count * job.each[size] for job, size in sizes.items())


def _all_at(jobs: Iterable[Job], size: int) -> dict[Job, int]:
    return dict.fromkeys(jobs, size)


class Budget:
    """Spends a credit so that it is never overdrawn, but for `setup` and the final losses on the smallest sample.

    Args:
        sizes: the sample sizes to choose from, in rising order.
        setup: what has been spent before the first measurement.
        shared: what any measurement costs besides its jobs.
        planned: the most steps that the fit will take, if that is known.
        may_stop: whether it is likely to take fewer.

    Attributes:
        kept: the jobs that are measured during the fit.
    """

    def __init__(
        self,
        jobs: Sequence[Job],
        sizes: Sequence[int],
        credit: Credit,
        setup: float,
        shared: float,
        planned: int | None,
        may_stop: bool,
    ) -> None:
        self._sizes, self._credit, self._setup, self._shared, self._planned = sizes, credit, setup, shared, planned
        self._small, self._small_leading = (next((x for x in sizes if x >= k * _SMALL), sizes[-1]) for k in (1, 2))
        self._leading = [job for job in jobs if job.leads]
        self._others = sorted(
            (job for job in jobs if not job.leads), key=lambda x: (bool(x.after), x.each[self._small])
        )
        self._horizon = min(planned or math.inf, _OPEN_HORIZON) if may_stop or not planned else planned
        # A long fit too spends its allowance on its first steps, where its share has not yet paid for anything.
        self._open = may_stop or not planned or credit.share * planned > _LONG * credit.allowance
        at_rest = _all_at((job for job in self._others if job.at_rest), self._small)
        self._whole_final = _price(at_rest | _all_at(self._leading, sizes[-1]), 1)
        self._least_final = _price(_all_at(self._leading, sizes[0]), 1)
        self._allocation = self._allocate(self._horizon, POINTS)
        self.kept = set(self._allocation.sizes)

    def _spendable(self, steps: float) -> float:
        free = self._credit(steps) - self._setup
        return free - max(min(_FINAL_SHARE * free, self._whole_final), self._least_final)

    def _largest(self, jobs: Sequence[Job], count: float, room: float, least: int, most: float = math.inf) -> int:
        fitting = (size for size in self._sizes if least <= size <= most and _price(_all_at(jobs, size), count) <= room)
        return max(fitting, default=least)

    def _allocate(self, steps: float, points: int) -> _Allocation:
        """Give the losses their share, then keep the other jobs that fit, and only then let their samples grow."""
        small, leading, spendable = self._small, self._leading, self._spendable(steps)
        points = min(points, self._planned or points)
        fewest, room = min(_FEWEST_POINTS, points), spendable - points * self._shared
        least = _all_at(leading, self._small_leading)
        if fewest * self._shared + _price(least, fewest) > spendable:
            return _Allocation()
        claim, rest = _LEADING_SHARE * room, room - _price(_all_at(self._others, small), points)
        size = self._largest(leading, points, claim, self._small_leading)
        if self._credit(steps) == self._credit.allowance and rest >= _price(least, points):
            # The allowance is there to give every curve its points, but not at the price of the losses' tests.
            smaller = self._largest(leading, points, min(claim, rest), self._small_leading)
            size = size if smaller < _TESTED <= size else smaller
        tested = next((x for x in self._sizes if x >= _TESTED), self._sizes[-1])
        if _price(_all_at(leading, tested), points) <= min(_DEARER * _price(_all_at(leading, size), points), room):
            size = max(size, tested)
        left = room - _price(_all_at(leading, size), points) if leading else spendable - fewest * self._shared
        others: list[Job] = []
        for job in self._others:
            if job.after in (None, *others) and _price(_all_at([*others, job], small), fewest) <= left:
                others.append(job)
        period = next((n for n in range(1, points) if _price(_all_at(others, small), -(-points // n)) <= left), points)
        count = -(-points // period)
        sizes = _all_at(others, self._largest(others, count, left, small, size if leading else math.inf))
        size = self._largest(leading, points, room - _price(sizes, count), size)
        return _Allocation(_all_at(leading, size) | sizes, period if leading else 1)

    def _count(self, allocation: _Allocation, room: float) -> int:
        """Return how many measurements fit into `room`."""
        leading = {job: size for job, size in allocation.sizes.items() if job.leads}
        others = {job: size for job, size in allocation.sizes.items() if not job.leads}

        def price(count: int) -> float:
            return count * self._shared + _price(leading, count) + _price(others, -(-count // allocation.period))

        return bisect.bisect_right(range(1, 1 + (self._planned or _OPEN_HORIZON)), room, key=price) * bool(
            allocation.sizes
        )

    @cached_property
    def _early(self) -> _Allocation:
        """What the allowance alone buys: the most points that every job can have, or else the usual number."""
        tried = [self._allocate(0, points) for points in range(_OPEN_POINTS, POINTS - 1, -1)]
        return next((x for x in tried if x.period == 1 and x.sizes.keys() >= self.kept), tried[-1])

    def _wishes(self) -> Iterator[tuple[float, _Allocation, int]]:
        """Yield the fewest steps before each measurement, its allocation, and how many of its kind are to follow."""
        allocation, credit = self._allocation, self._credit
        if not self._open:
            # The allowance buys `POINTS` and no more. Further ones must be paid from the share.
            spendable = self._spendable(self._horizon)
            by_share = self._count(allocation, spendable - credit(self._horizon) + credit.share * self._horizon)
            count = max(min(self._count(allocation, spendable), POINTS), by_share)
            for k in range(1, count + 1):
                yield self._horizon * k**2 / (k + _RAMP) * (count + _RAMP) / count**2, allocation, count - k
            return
        reach = max(min(self._horizon, _OPEN_HORIZON, credit.allowance / credit.share), 1)
        early = self._early
        count = min(self._count(early, self._spendable(0)), _OPEN_POINTS)
        for later in reversed(range(count)):
            yield reach / min(3, reach ** (1 / count)) ** later, early, later
        for k in itertools.count(1) if allocation.sizes else ():
            yield reach * (1 + k / _OPEN_POINTS), allocation, 1 - k

    def ticks(self) -> Iterator[Tick]:
        """Yield the measurements during the fit. Each waits until the steps so far have paid for it."""
        tick = Tick(-1, {}, 0.0)
        for steps, allocation, later in self._wishes():
            sizes = {job: size for job, size in allocation.sizes.items() if job.leads or not later % allocation.period}
            spent = tick.spent + self._shared + self._price_after(tick, sizes)
            step = max(tick.step + 1, math.ceil(steps - 1e-6) - 1)
            end = self._planned or 2**62
            step += bisect.bisect_left(range(step + 1, end + 1), spent * (1 - 1e-9), key=self._spendable)
            if step >= end:
                return
            yield (tick := Tick(step, sizes, spent, tick.loaded | set(sizes.items())))

    def _price_after(self, tick: Tick, sizes: Mapping[Job, int]) -> float:
        return sum(job.each[size] + job.once[size] * ((job, size) not in tick.loaded) for job, size in sizes.items())

    def final(self, steps: float, last: Tick | None) -> dict[Job, int]:
        """Return the jobs of the final measurement with their sizes, from what is left after `last`."""
        last = last or Tick(-1, {}, 0.0)
        left = self._credit(steps) - self._setup - last.spent
        so_far = {job: max(size for other, size in last.loaded if other is job) for job, _ in last.loaded}
        sizes = {job: so_far.get(job, self._sizes[0]) for job in self._leading}
        if self._price_after(last, sizes) > left:
            sizes = _all_at(self._leading, self._sizes[0])
        for job in self._others:
            if job.at_rest and job in so_far and self._price_after(last, sizes | {job: so_far[job]}) <= left:
                sizes[job] = so_far[job]
        for size in self._sizes:
            larger = sizes | {job: max(size, sizes[job]) for job in self._leading}
            sizes = larger if self._price_after(last, larger) <= left else sizes
        return sizes

    def largest_sizes(self) -> dict[Job, int]:
        """Return the most that each job will be given, which is what must be kept for it."""
        top = self._largest(self._leading, 1, self._credit(self._planned or math.inf) - self._setup, self._sizes[0])
        early = self._early.sizes if self._open else {}
        sizes = {job: max(size, early.get(job, 0)) for job, size in self._allocation.sizes.items()}
        return early | sizes | _all_at(self._leading, top)
