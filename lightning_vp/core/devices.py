"""What differs between devices. Apple's GPUs, and some of Intel's, have no float64."""

from functools import cache

import torch
from torch import Tensor


@cache
def widest(device: torch.device) -> torch.dtype:
    """Return the most precise type of float that a device computes in."""
    try:
        torch.ones(1, dtype=torch.float64, device=device).sqrt_()
    except (TypeError, RuntimeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        return torch.float32
    return torch.float64


def wide(tensor: Tensor) -> Tensor:
    """Return a tensor in the `widest` type of its device."""
    return tensor.to(widest(tensor.device))


def on_host(tensor: Tensor) -> Tensor:
    """Return a tensor in float64 on the host. This waits for the device."""
    return tensor.cpu().double()


def in_float64(tensor: Tensor) -> Tensor:
    """Return a tensor in float64: on its own device if that has the type, or else on the host."""
    return tensor.double() if widest(tensor.device) == torch.float64 else on_host(tensor)


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """Return a tensor on `device`, in the `widest` type there."""
    return tensor.to(widest(device)).to(device, non_blocking=tensor.is_cpu)
