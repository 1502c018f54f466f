"""Private random streams: each draw is seeded by what it is for, and the global streams are left as found."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_for(*purpose: object) -> int:
    """Return a 63-bit seed that depends on `purpose` alone, in every process."""
    return int.from_bytes(hashlib.blake2b(repr(purpose).encode(), digest_size=8).digest(), "little") >> 1


def generator_for(*purpose: object) -> torch.Generator:
    """Return a CPU generator seeded by `purpose`."""
    return torch.Generator().manual_seed(seed_for(*purpose))


def _torch_generators(device: torch.device) -> list[torch.Generator]:
    if device.type == "cuda":
        # Seeding or setting the generator itself would make cuDNN rebuild its dropout state. This shares its stream.
        return [torch.default_generator, torch.cuda.default_generators[device.index].graphsafe_get_state()]
    return [torch.default_generator]


def seed_global_streams(seed: int, device: torch.device) -> None:
    """Seed the streams of torch, NumPy and Python. Call it inside `borrowed_global_streams` only."""
    for generator in _torch_generators(device):
        generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


class GlobalStreams:
    """The states of the streams of torch, NumPy and Python."""

    def __init__(self, device: torch.device) -> None:
        self._torch = [(generator, generator.get_state()) for generator in _torch_generators(device)]
        self._numpy, self._python = np.random.get_state(), random.getstate()

    def restore(self) -> None:
        """Put the streams back."""
        for generator, state in self._torch:
            generator.set_state(state)
        np.random.set_state(self._numpy)
        random.setstate(self._python)

    def torch_agrees(self) -> bool:
        """Say whether torch's streams now stand where they stood then."""
        return all(torch.equal(generator.get_state(), state) for generator, state in self._torch)


@contextmanager
def borrowed_global_streams(seed: int, device: torch.device) -> Iterator[None]:
    """Run users' code on seeded global streams, and put the streams back afterwards."""
    streams = GlobalStreams(device)
    try:
        seed_global_streams(seed, device)
        yield
    finally:
        streams.restore()
