"""An outside clock on the library's hooks."""

import contextlib
import io
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import lightning as L
import torch

import lightning_vp as vp
from examples import common

_HOOKS = (
    "setup on_train_start on_train_batch_start on_before_zero_grad on_before_backward on_after_backward "
    "on_before_optimizer_step on_train_batch_end on_train_epoch_end on_train_end"
)


def now() -> float:
    """Read the clock once the device has finished."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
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


def timed_fit(module: L.LightningModule, train, callbacks: list, **options) -> Timing:
    """Fit with `callbacks` between two others, which time every hook. The final measurement counts as one more step."""
    inside: dict[int, float] = defaultdict(float)
    state = {"step": 0, "entered": 0.0}

    def enter(hook: str):
        def method(trainer, *args, **kwargs):
            if hook in ("on_train_batch_start", "on_train_end"):
                state["step"] = trainer.global_step
            state["entered"] = now()

        return method

    def leave(*args, **kwargs):
        inside[state["step"]] += now() - state["entered"]
        state["entered"] = now()

    def correct(*args, **kwargs):
        inside[state["step"]] -= now() - state["entered"]

    # Hooks on a class would count as the user's, which might repair gradients, and so change the work that is timed.
    before, after, control = L.Callback(), L.Callback(), L.Callback()
    vars(before).update({hook: enter(hook) for hook in _HOOKS.split()})
    # The time from `after` to `control` is what the measuring itself adds, so it is taken off.
    vars(after).update(dict.fromkeys(_HOOKS.split(), leave))
    vars(control).update(dict.fromkeys(_HOOKS.split(), correct))
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        trainer, began = common.trainer([before, *callbacks, after, control], folder, **options), now()
        trainer.fit(module, train)
        return Timing(now() - began, dict(inside), vp.read_run(folder))
