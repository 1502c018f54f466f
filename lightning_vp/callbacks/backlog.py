"""Updates of which nothing is needed yet but their learning rates and whether their gradient was finite."""

from collections.abc import Sequence
from itertools import islice

import torch
from torch import Tensor

from lightning_vp.core.space import ParameterSpace

LONGEST_BACKLOG = 64


class Backlog:
    """Costs one operation an update, and works out the rest for many updates at once.

    A training step evicts the library's code from the processor's caches, so each separate operation afterwards costs
    some tens of microseconds.

    Args:
        thorough: read the whole gradient. Otherwise its smallest tensor stands for it, which is right when any entry
            that is not finite spoils the weights, and so every later gradient.
    """

    def __init__(self, space: ParameterSpace, thorough: bool) -> None:
        self._space = space
        self._parameters = sorted(space.parameters, key=lambda p: p.numel())
        self._width = len(self._parameters) if thorough else 1
        self._updates: list[tuple[int, Sequence[float | Tensor], Sequence[Tensor]]] = []

    def __len__(self) -> int:
        return len(self._updates)

    def add(self, step: int, rates: Sequence[float | Tensor]) -> None:
        """Note the update that is about to be made."""
        gradients = list(islice((gradient for p in self._parameters if (gradient := p.grad) is not None), self._width))
        self._updates.append((step, rates, self._space.part_norms(gradients) if gradients else ()))

    def drain(self) -> tuple[list[int], list[Sequence[float | Tensor]], Tensor]:
        """Return the steps, their learning rates, and for each whether it had a finite gradient."""
        updates, self._updates, space = self._updates, [], self._space
        width, zero = self._width, torch.zeros((), dtype=space.dtype, device=space.device)
        absent = zero + torch.nan
        rows = [[*norms, *[zero if norms else absent] * (width - len(norms))] for _, _, norms in updates]
        norms = torch.stack([norm for row in rows for norm in row]).view(len(updates), width)
        return [step for step, _, _ in updates], [rates for _, rates, _ in updates], space.joined(norms).isfinite()
