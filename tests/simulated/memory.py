"""Device tensors as labels on host memory."""

import torch

from tests.simulated.machine import NAME, machine

HOST = torch.device("cpu")
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_SET = torch.ops.aten.set_.source_Storage_storage_offset


class _Allocation:
    """Keeps host memory alive, and on the books, for as long as a device storage points at it."""

    def __init__(self, memory):
        self.memory, self.size = memory, memory.nbytes()
        machine.allocate(self.size)

    def __del__(self):
        machine.live_bytes -= self.size


def resident(tensor):
    return not (tensor.is_cpu or tensor.is_meta)


def refuse_float64(dtype):
    if dtype in (torch.float64, torch.complex128):
        raise TypeError(f"The {NAME} device does not support {dtype}.")


def device_storage(memory):
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), torch.device(NAME, 0), memory.nbytes())
    storage.allocation = _Allocation(memory)
    return storage


def host_storage(storage):
    return storage.allocation.memory if hasattr(storage, "allocation") else torch.UntypedStorage()


def _layout(tensor):
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def host_view(tensor):
    """A CPU tensor on the same memory."""
    view = torch.empty(0, dtype=tensor.dtype, device=HOST)
    view.set_(host_storage(tensor.untyped_storage()), *_layout(tensor))
    if tensor.is_conj() or tensor.is_neg():
        torch._C._set_conj(view, tensor.is_conj())
        torch._C._set_neg(view, tensor.is_neg())
    return view


def adopt(host):
    """A device tensor that takes over the memory of a kernel's result."""
    refuse_float64(host.dtype)
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    _SET.redispatch(CPU_KERNEL, tensor, device_storage(host.untyped_storage()), *_layout(host))
    return tensor


def follow(tensor, view):
    """Give a device tensor the size that a kernel gave its host view."""
    storage, memory = tensor.untyped_storage(), view.untyped_storage()
    if storage.nbytes() != memory.nbytes():
        _SET.redispatch(CPU_KERNEL, tensor, device_storage(memory), *_layout(view))
    elif _layout(tensor) != _layout(view):
        _SET.redispatch(CPU_KERNEL, tensor, storage, *_layout(view))
