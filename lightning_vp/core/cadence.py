"""When to measure, so that the cost stays within a share of training. It counts passes and never reads a clock."""

import bisect
import math
from collections.abc import Mapping
from functools import partial

MIN_MEASUREMENTS = 5
#: Cheap figures get extra measurements only from what is left once every curve has this many points.
_GOOD_CURVE = 12
_MAX_MULTIPLE = 8
#: The k-th measurement falls at k²/(k + _RAMP) intervals: dense at first, and never more than _RAMP ahead of budget.
_RAMP = 4
#: The part of the budget kept for set-up, bookkeeping at every step and reporting.
_RESERVE = 0.1


class Cadence:
    """One clock for all figures. A cheap figure's steps include every dearer one's, so passes can be shared.

    Args:
        costs: what one measurement of each figure costs, in training steps.
        budget: the share of training that all of them may take together.
        planned: the number of steps that the fit will take at most, if that is known.
        earliest_end: the fewest that it may take, if it can stop early. The minimum is then measured before that.
    """

    def __init__(
        self, costs: Mapping[str, float], budget: float, planned: int | None, earliest_end: int | None
    ) -> None:
        allowance = budget * (1 - _RESERVE)
        dearest, total = max(costs.values(), default=1.0), sum(costs.values()) or 1.0
        spare = math.inf if planned is None else allowance * planned / _GOOD_CURVE - total
        self._multiples = {}
        for name, cost in sorted(costs.items(), key=lambda item: (item[1], item[0])):
            wanted = min(_MAX_MULTIPLE, round(dearest / cost))
            extra = wanted - 1 if cost < total / 100 else int(min(wanted - 1, max(spare, 0) / cost))
            self._multiples[name], spare, total = 1 + extra, spare - extra * cost, total + extra * cost
        self._early = (
            {max((earliest_end - 1) >> k, MIN_MEASUREMENTS - 1 - k) for k in range(MIN_MEASUREMENTS)}
            if earliest_end
            else set()
        )
        self._every_step = planned is not None and planned <= 2 * MIN_MEASUREMENTS
        if planned is None:
            self._interval = total / allowance
        else:
            count = max(int(allowance * planned / total) - len(self._early), MIN_MEASUREMENTS)
            self._interval = max(planned, 1) * (count + _RAMP) / count**2

    def _ticks(self, name: str, steps: int) -> int:
        position = steps / self._interval
        count = (position + math.sqrt(position * (position + 4 * _RAMP))) / 2
        return int(self._multiples[name] * (count + 1e-9))

    def next_due(self, name: str, step: int) -> int:
        """Return the first step from `step` on at which `name` is measured."""
        if self._every_step:
            return step
        ahead = range(step + 1, step + 3 + 2 * math.ceil(self._interval))
        tick = step + bisect.bisect_right(ahead, self._ticks(name, step), key=partial(self._ticks, name))
        return min([tick, *(early for early in self._early if early >= step)])
