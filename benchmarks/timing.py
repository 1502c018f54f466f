"""An outside clock on the library's hooks."""

import contextlib
import io
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, update_wrapper

import lightning as L
import torch
from lightning.pytorch.profilers import PassThroughProfiler

import lightning_vp as vp
from examples import common

_HOOKS = (
    "setup on_train_start on_train_batch_start on_before_zero_grad on_before_backward on_after_backward "
    "on_before_optimizer_step on_train_batch_end on_validation_batch_start on_validation_end "
    "on_train_epoch_end on_train_end"
)
_SHADOWED = ("training_step", "on_train_end")


def now() -> float:
    """Read the clock once the device has finished."""
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()


def best_time(work: Callable[[], object], repeats: int = 5) -> float:
    """Return the shortest of several timings."""
    times = []
    for _ in range(repeats):
        began = now()
        work()
        times.append(now() - began)
    return min(times)


@dataclass
class Timing:
    """One fit: its wall time, the time inside the bracketed callbacks by step, and what it logged."""

    wall: float
    inside: dict[int, float]
    run: vp.Run

    @property
    def added(self) -> float:
        return sum(self.inside.values())

    @property
    def ratio(self) -> float:
        """The fit's time over its time outside the callbacks."""
        return self.wall / (self.wall - self.added)

    @property
    def plain_step(self) -> float:
        return (self.wall - self.added) / max(self.inside)

    def typical(self, steps) -> float:
        """Return the median time inside the callbacks over `steps`."""
        return statistics.median(self.inside[step] for step in steps)


def timed_fit(module: L.LightningModule, train, callbacks: list, others=(), val_dataloaders=None, **options) -> Timing:
    """Fit with `callbacks` between clocks that time every hook. The final measurement counts as one more step.

    Two callbacks read the clock on each side. The first warms the caches, and the gap between the last two is what
    the reading itself adds.
    """
    inside: dict[int, float] = defaultdict(float)
    times: list[float] = []
    step, standing_in = 0, False

    def read(hook: str, trainer: L.Trainer, *args, **kwargs) -> None:
        nonlocal step
        times.append(now())
        if len(times) == 4:
            step = trainer.global_step if hook in ("on_train_batch_start", "on_train_end") else step
            inside[step] += (times[2] - times[1]) - (times[3] - times[2])
            times.clear()

    class AroundTheStrategy(PassThroughProfiler):
        """On some steps the library also stands in for the strategy's `training_step` or `on_train_end`."""

        def start(self, action_name: str) -> None:
            nonlocal standing_in
            if action_name.startswith("[Strategy]") and (name := action_name.rpartition(".")[2]) in _SHADOWED:
                standing_in = getattr(trainer.strategy, name) is not timed[name]
                inside[step] -= standing_in and now()

        def stop(self, action_name: str) -> None:
            if action_name.startswith("[Strategy]") and action_name.endswith(_SHADOWED):
                inside[step] += standing_in and now()

    def not_ours(method: Callable, *args, **kwargs):
        inside[step] += standing_in and now()
        result = method(*args, **kwargs)
        inside[step] -= standing_in and now()
        return result

    options["profiler"] = AroundTheStrategy()
    clocks = [L.Callback() for _ in range(4)]
    # The hooks pass for Lightning's own. A user's might edit gradients, and would so change the work that is timed.
    for clock in clocks:
        vars(clock).update({x: update_wrapper(partial(read, x), getattr(L.Callback, x)) for x in _HOOKS.split()})
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        trainer, began = common.trainer([*others, *clocks[:2], *callbacks, *clocks[2:]], folder, **options), now()
        timed = {name: partial(not_ours, getattr(trainer.strategy, name)) for name in _SHADOWED}
        vars(trainer.strategy).update(timed)
        trainer.fit(module, train, val_dataloaders)
        return Timing(now() - began, dict(inside), vp.read_run(folder) if trainer.is_global_zero else None)
