"""Σ 2η²(V + Γ) over all updates [141], from V and Γ at the measured ones."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_vp.core.devices import sent, widest


def _padded(matrix: Tensor, size: int) -> Tensor:
    """Grow a matrix over optimizer groups with zeros, for groups that were added later."""
    return torch.nn.functional.pad(matrix, (0, size - matrix.shape[-1]) * 2)


def _paired(a: Tensor, b: Tensor) -> Tensor:
    size = max(len(a), len(b))
    return (_padded(a, size) * _padded(b, size)).sum()


def as_rates(rates: Sequence[float | Tensor], device: torch.device) -> Tensor:
    """Return learning rates, which optimizers hold as numbers or tensors, as one vector."""
    if any(isinstance(rate, Tensor) for rate in rates):
        return torch.stack(
            [
                sent(torch.as_tensor(rate, dtype=None if isinstance(rate, Tensor) else torch.float64), device).reshape(
                    ()
                )
                for rate in rates
            ]
        )
    return sent(torch.tensor(rates, dtype=torch.float64), device)


class InformationSums:
    """Sums the learning rates exactly, at every update, and interpolates V and Γ linearly between measurements.

    V and Γ come as matrices over optimizer groups (`Form.by_group`), under any number of keys. Before the first
    measurement V is held constant and Γ rises from 0, as Σ_{1:t} does. After the last, both are held constant.
    """

    def __init__(self, device: torch.device, first_step: int) -> None:
        self._device = device
        self._anchor = first_step
        # Σηηᵀ and Σ(t − anchor)·ηηᵀ over the updates since the anchor.
        self._moments = torch.zeros(2, 1, 1, dtype=widest(device), device=device)
        self._latest: dict[str, Tensor] = {}
        self._totals: dict[str, Tensor] = {}

    def record(self, steps: Sequence[int], rates: Sequence[Sequence[float | Tensor]], applied: Tensor) -> None:
        """Add some updates' learning rates, one for each group. An update counts only where `applied` is true."""
        groups = max(map(len, rates))
        eta = as_rates([rate for row in rates for rate in (*row, *[0.0] * (groups - len(row)))], self._device)
        eta = eta.view(len(steps), groups) * applied.view(-1, 1)
        elapsed = as_rates([step - self._anchor for step in steps], self._device)
        self._moments = _padded(self._moments, groups) + torch.stack([eta.T @ eta, (eta.T * elapsed) @ eta])

    def measure(self, step: int, terms: Mapping[str, tuple[Tensor, Tensor]]) -> None:
        """Take (V, Γ) by key at `step`, whose update has been recorded."""
        level, slope = self._moments[0], self._moments[1] / max(step - self._anchor, 1)
        for key, (deviation, sensitivity) in terms.items():
            now = deviation + sensitivity
            before = self._latest.get(key, deviation if step > self._anchor else now)
            added = _paired(level - slope, before) + _paired(slope, now)
            self._totals[key], self._latest[key] = self._totals.get(key, 0) + 2 * added, now
        self._anchor, self._moments = step, torch.zeros_like(self._moments)

    def total(self, key: str) -> Tensor | None:
        """Return the sum over the updates recorded so far, or None if `key` was never measured."""
        if key not in self._totals:
            return None
        return self._totals[key] + 2 * _paired(self._moments[0], self._latest[key])

    def state_dict(self) -> dict[str, Any]:
        """Return the state as plain numbers and lists."""
        return {
            "anchor": self._anchor,
            "moments": self._moments.tolist(),
            "sums": {key: [self._totals[key].item(), self._latest[key].tolist()] for key in self._totals},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from `state_dict`."""
        self._anchor = state["anchor"]
        self._moments = self._moments.new_tensor(state["moments"])
        for key, values in state["sums"].items():
            self._totals[key], self._latest[key] = map(self._moments.new_tensor, values)


def generalization_bound(information: Tensor, sub_gaussian: Tensor | float, samples: int, penalty: Tensor) -> Tensor:
    """Return √(2R²·information/n) + penalty [141]. A debiased sum that came out negative counts as 0."""
    return (2 * sub_gaussian**2 * information.clamp(min=0) / samples).sqrt() + penalty
