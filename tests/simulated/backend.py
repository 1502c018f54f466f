"""The device as torch's Python side sees it: `torch.sim`, `torch.accelerator`, generators and storages."""

import contextlib
import types
import weakref

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tests.simulated import memory
from tests.simulated.machine import NAME, machine

_HostGenerator = torch.Generator
#: By C++ address, since a kernel is handed a new Python object around the same generator.
device_generators = weakref.WeakValueDictionary()


class DeviceGenerator(_HostGenerator):
    """It draws what a CPU generator with the same seed draws, so that figures can be compared with the CPU's."""

    def __init__(self):
        device_generators[self._cdata] = self

    @property
    def device(self):
        return torch.device(NAME, 0)


class _EitherKind(type(_HostGenerator)):
    def __instancecheck__(cls, value):
        return isinstance(value, _HostGenerator)


class Generator(_HostGenerator, metaclass=_EitherKind):
    """Stands in for `torch.Generator`, which only C++ can teach a new device."""

    def __new__(cls, device="cpu"):
        return DeviceGenerator() if torch.device(device).type == NAME else _HostGenerator(device)


def _reset_peak(device=None):
    machine.peak_bytes = machine.live_bytes


_IN_ACCELERATOR = {
    "synchronize": lambda device=None: machine.synchronize(),
    "memory_allocated": lambda device=None: machine.live_bytes,
    "max_memory_allocated": lambda device=None: machine.peak_bytes,
    "reset_peak_memory_stats": _reset_peak,
    "empty_cache": lambda: None,
}
_IN_MODULE = {
    "is_available": lambda: True,
    "is_initialized": lambda: True,
    "_is_in_bad_fork": lambda: False,
    "device_count": lambda: 1,
    "current_device": lambda: 0,
    "device": lambda device: contextlib.nullcontext(),
    "get_device_name": lambda device=None: "Simulated device",
    "get_amp_supported_dtype": lambda: [torch.bfloat16, torch.float16],
    "get_rng_state": lambda device=None: machine.stream.get_state(),
    "set_rng_state": lambda state, device=None: machine.stream.set_state(state),
    # Unlike the host's stream for the same seed, or a draw from the wrong one would go unnoticed.
    "manual_seed": lambda seed: machine.stream.manual_seed(seed ^ 0x5EED),
    "manual_seed_all": lambda seed: machine.stream.manual_seed(seed ^ 0x5EED),
}


def _allocate_storages_on_the_host():
    """`deepcopy` and `torch.load` would ask for the device's C++ allocator, and there is none."""
    clone, to = torch.UntypedStorage.clone, torch.UntypedStorage.to

    def cloned(storage):
        if storage.device.type != NAME:
            return clone(storage)
        return memory.device_storage(clone(memory.host_storage(storage)))

    def moved(storage, *, device, non_blocking=False):
        if torch.device(device).type != NAME:
            return to(storage, device=device, non_blocking=non_blocking)
        return storage if storage.device.type == NAME else memory.device_storage(clone(storage))

    torch.UntypedStorage.clone, torch.UntypedStorage.to = cloned, moved


def install():
    module = types.ModuleType(f"torch.{NAME}")
    vars(module).update(_IN_MODULE | _IN_ACCELERATOR)
    _setup_privateuseone_for_python_backend(NAME, module)
    vars(torch.accelerator).update(_IN_ACCELERATOR)
    torch.Generator = Generator
    torch.autograd.set_multithreading_enabled(False)  # the engine has no thread for a device that is written in Python
    _allocate_storages_on_the_host()
