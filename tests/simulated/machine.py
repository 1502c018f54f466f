"""What the device keeps count of, and the faults that it can have."""

from dataclasses import dataclass, field

import torch

NAME = "sim"


class DeviceLost(RuntimeError):
    """An index was out of range in a kernel. As on CUDA, no later operation works."""


@dataclass
class Machine:
    """Each operation queues `delay` seconds of work. The host's next read or `synchronize` adds them to `waited`."""

    stream: torch.Generator = field(default_factory=torch.Generator)
    reads: int = 0
    live_bytes: int = 0
    peak_bytes: int = 0
    delay: float = 0.0
    queued: float = 0.0
    waited: float = 0.0
    fault: str | None = None

    def check(self):
        if self.fault:
            raise DeviceLost(f"device-side assert in {self.fault}")

    def launch(self):
        self.check()
        self.queued += self.delay

    def synchronize(self):
        self.check()
        self.waited, self.queued = self.waited + self.queued, 0.0

    def read(self):
        self.synchronize()
        self.reads += 1

    def allocate(self, size):
        self.live_bytes += size
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def restart(self):
        """Stand in for a new process after a fault."""
        self.fault, self.delay, self.queued = None, 0.0, 0.0


machine = Machine()
