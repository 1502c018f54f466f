"""Says that a long measurement is still running."""

import time

from lightning.pytorch import Trainer

_FIRST_AFTER, _THEN_EVERY = 3.0, 10.0


class Progress:
    """Prints through the Trainer's progress bar, so it keeps that bar intact and is silent when there is none."""

    def __init__(self, trainer: Trainer) -> None:
        self._bar = trainer.progress_bar_callback if trainer.is_global_zero else None
        self.restart(0)

    def restart(self, step: int) -> None:
        """Begin the work of a step."""
        self._step, self._passes, self._began, self._wait = step, 0, time.perf_counter(), _FIRST_AFTER

    def count_pass(self) -> None:
        """Note one pass over a batch."""
        self._passes += 1
        if self._bar is not None and (elapsed := time.perf_counter() - self._began) >= self._wait:
            self._wait = elapsed + _THEN_EVERY
            self._bar.print(f"lightning_vp: measuring step {self._step:,}: {self._passes:,} passes in {elapsed:.0f} s")
