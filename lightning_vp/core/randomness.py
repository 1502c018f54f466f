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


class _DeviceStream:
    """An accelerator's default generator, reached through its device module."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._module = device, torch.get_device_module(device)

    def get_state(self) -> torch.Tensor:
        return self._module.get_rng_state(self._device)

    def set_state(self, state: torch.Tensor) -> None:
        self._module.set_rng_state(state, self._device)

    def manual_seed(self, seed: int) -> None:
        self.set_state(torch.Generator(self._device).manual_seed(seed).get_state())


def _torch_generators() -> list[torch.Generator | _DeviceStream]:
    """Return the host's generator and that of every accelerator in use, since a step may compute on any of them."""
    kind, module = torch.accelerator.current_accelerator(), torch.get_device_module()
    if kind is None or not getattr(module, "is_initialized", module.is_available)():
        return [torch.default_generator]
    if kind.type == "cuda":
        # Seeding or setting the generator itself would make cuDNN rebuild its dropout state. This shares its stream.
        return [torch.default_generator, *(generator.graphsafe_get_state() for generator in module.default_generators)]
    return [torch.default_generator, *(_DeviceStream(torch.device(kind.type, i)) for i in range(module.device_count()))]


def seed_global_streams(seed: int) -> None:
    """Seed the streams of torch, NumPy and Python. Call it inside `borrowed_global_streams` only."""
    for generator in _torch_generators():
        generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


class GlobalStreams:
    """The states of the streams of torch, NumPy and Python."""

    def __init__(self) -> None:
        self._torch = [(generator, generator.get_state()) for generator in _torch_generators()]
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
def borrowed_global_streams(seed: int) -> Iterator[None]:
    """Run users' code on seeded global streams, and put the streams back afterwards."""
    streams = GlobalStreams()
    try:
        seed_global_streams(seed)
        yield
    finally:
        streams.restore()
