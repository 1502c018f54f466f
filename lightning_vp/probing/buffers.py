"""A module's buffers as they were before a forward pass changed them."""

import torch
from torch import Tensor, nn

from lightning_vp.core.space import storage_of
from lightning_vp.probing import internals


class SavedBuffers:
    """Copies of the buffers, such as BatchNorm's statistics, taken before an update's first batch."""

    def __init__(self, module: nn.Module) -> None:
        self._saved = [
            (holder, name, buffer.detach().clone())
            for holder, name, buffer in internals.buffer_slots(module)
            if buffer.layout == torch.strided and not nn.parameter.is_lazy(buffer)
        ]

    def _pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Pair each buffer's storage with its saved value. One that has changed shape is a cache, and is left."""
        current = [(holder[name] if name in holder else None, value) for holder, name, value in self._saved]  # noqa: SIM401
        return [
            (storage_of(now), storage_of(value))
            for now, value in current
            if now is not None and now.shape == value.shape
        ]

    def differ(self) -> bool:
        """Say whether any buffer has changed. This waits for the device."""
        return not all(torch.equal(now, value) for now, value in self._pairs())

    def load(self) -> None:
        """Write the saved values back into the buffers."""
        with torch.inference_mode():
            for now, value in self._pairs():
                # A broadcast view cannot be written to, and so cannot have changed.
                if all(stride or size == 1 for stride, size in zip(now.stride(), now.shape, strict=True)):
                    now.copy_(value)
