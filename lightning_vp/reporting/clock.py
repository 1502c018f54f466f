"""The library's share of a fit's wall time."""

import time

import torch


class Clock:
    """Adds up the time inside `with` blocks, which may nest.

    Attributes:
        final: whether the fit has ended, so that the share is logged once more and no sooner.
    """

    def __init__(self) -> None:
        self._began = self._entered = time.perf_counter()
        self._spent, self._depth, self.final = 0.0, 0, False

    def start(self) -> None:
        """Count the fit from the block that is running."""
        self._began, self._spent = self._entered, 0.0

    def wait_for(self, device: torch.device) -> None:
        """Let the device finish what training has queued, off the clock. Call it before a read on the host."""
        began = time.perf_counter()
        torch.get_device_module(device).synchronize()
        self._entered += time.perf_counter() - began

    def __enter__(self) -> None:
        if not self._depth:
            self._entered = time.perf_counter()
        self._depth += 1

    def __exit__(self, *error: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._spent += time.perf_counter() - self._entered

    @property
    def seconds(self) -> float:
        """The time so far, read inside a block."""
        return self._spent + time.perf_counter() - self._entered

    @property
    def fraction(self) -> float:
        """Its share of the fit."""
        return self.seconds / (time.perf_counter() - self._began)
