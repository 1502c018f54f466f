"""Σ Tr(P_t C_t) over all updates: the covariance of one sample's gradient, in the geometry of the optimizer."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, Optimizer

from lightning_vp.core.space import ParameterSpace, dense, storage_of


def is_known(optimizer: Optimizer) -> bool:
    """Say whether it makes the step of torch's SGD, Adam or AdamW. torch wraps `step` anew in every subclass."""
    step = inspect.unwrap(type(optimizer).step)
    return any(isinstance(optimizer, cls) and step is inspect.unwrap(cls.step) for cls in (SGD, Adam))


class Preconditioner:
    """P/η at the update that is about to be made: how far the optimizer moves, in all, for a unit of gradient.

    Make it while the parameters hold training's weights and gradients. It copies neither.

    Args:
        unscale: what turns those gradients into G.
        shrink: the factor by which clipping by norm multiplies G.
        limit: the value that G's coordinates are clipped to, if any.

    Attributes:
        ready: false at Adam's first step for any parameter. That step is ±η whatever the size of the gradient.
    """

    def __init__(
        self, optimizer: Optimizer, space: ParameterSpace, unscale: Tensor, shrink: Tensor, limit: float | None
    ) -> None:
        self._space, self._adam, self._limit = space, isinstance(optimizer, Adam), limit
        self._unscale, self._shrink = unscale, shrink
        groups = {id(p): group for group in optimizer.param_groups for p in group["params"]}
        self._moved = {
            index: (groups[id(p)], optimizer.state.get(p, {}), storage_of(p), p.grad)
            for index, p in enumerate(space.parameters)
            if p.grad is not None and id(p) in groups
        }
        self.ready = not self._adam or all("exp_avg_sq" in state for _, state, _, _ in self._moved.values())

    def squares(self, vector: Tensor) -> Tensor:
        """Return each parameter's part of xᵀ(P/η)x."""
        parts = enumerate(self._space.split(vector))
        own = [self._square(x, *self._moved[i]) if i in self._moved else x.new_zeros(()) for i, x in parts]
        return self._space.joined(torch.stack(own).sqrt()[:, None]).square() * self._shrink

    def _square(self, x: Tensor, group: dict[str, Any], state: dict[str, Any], weight: Tensor, grad: Tensor) -> Tensor:
        if self._limit is not None:
            x = x * (self._gradient(grad).abs_() <= self._limit)
        if not self._adam:  # Nesterov's step is longer at first, and as long in all
            gain = (1 - group["dampening"]) / (1 - group["momentum"]) if group["momentum"] < 1 else torch.inf
            return (gain if group["momentum"] else 1) * self._space.part_norms([x])[0].square()
        # What follows is the v̂ that this step will divide by, so it includes G.
        seen, beta = self._gradient(grad).mul_(-self._shrink if group["maximize"] else self._shrink), group["betas"][1]
        if self._limit is not None:
            seen.clamp_(-self._limit, self._limit)
        if group["weight_decay"] and not group["decoupled_weight_decay"]:
            seen.add_(weight, alpha=group["weight_decay"])
        second = seen.square_().mul_(1 - beta).add_(storage_of(state["exp_avg_sq"]), alpha=float(beta))
        if group["amsgrad"]:
            second.clamp_(min=storage_of(state["max_exp_avg_sq"]))
        divisor = second.div_(1 - float(beta) ** (state["step"] + 1)).sqrt_().add_(group["eps"])
        return torch.div(x, divisor, out=divisor).mul_(x).sum()

    def _gradient(self, grad: Tensor) -> Tensor:
        return dense(grad).to(self._space.dtype, copy=True).mul_(self._unscale)


class InfluenceSum:
    """Sums each parameter's learning rate exactly, and interpolates its Tr(PC)/η linearly between measurements.

    Before a parameter's first measurement and after its last, that term is held constant.
    """

    def __init__(self, space: ParameterSpace, first_step: int) -> None:
        self._anchor, self._width = first_step, max(space.groups) + 1
        self._groups = torch.tensor(space.groups, device=space.device)
        self._total, self._latest = space.scalar(0.0), space.scalar(0.0).new_zeros(0)
        # Ση and Σ(t − anchor)·η over the updates since the anchor.
        self._moments = self._total.new_zeros(2, len(space.groups))

    def _tensor(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, dtype=self._total.dtype).to(self._total.device, non_blocking=True)

    def record(
        self,
        steps: Sequence[int],
        rates: Sequence[Sequence[float | Tensor]],
        shares: Sequence[float],
        applied: Tensor,
    ) -> None:
        """Add some updates' learning rates by group. Each counts by its share of a full update, if it was `applied`."""
        table = [row[group] if group < len(row) else 0.0 for row in rates for group in range(self._width)]
        if any(isinstance(rate, Tensor) for rate in table):
            eta = torch.stack([torch.as_tensor(x, dtype=self._total.dtype).to(self._total).reshape(()) for x in table])
        else:
            eta = self._tensor(table)
        weights = self._tensor([shares, [x * (t - self._anchor) for t, x in zip(steps, shares, strict=True)]])
        self._moments += ((weights * applied) @ eta.view(len(steps), -1))[:, self._groups]

    def measure(self, step: int, terms: Tensor) -> None:
        """Take each parameter's term at `step`, whose update has been recorded."""
        level, slope = self._moments[0], self._moments[1] / max(step - self._anchor, 1)
        before = torch.cat([self._latest, terms[len(self._latest) :]])
        self._total = self._total + (level - slope) @ before + slope @ terms
        self._anchor, self._latest, self._moments = step, terms, torch.zeros_like(self._moments)

    def total(self) -> Tensor | None:
        """Return the sum over the updates recorded so far, or None before the first measurement."""
        return self._total + self._moments[0, : len(self._latest)] @ self._latest if len(self._latest) else None

    def state_dict(self) -> dict[str, Any]:
        """Return the state as plain numbers and lists."""
        return {"anchor": self._anchor, "sums": [x.tolist() for x in (self._total, self._latest, self._moments)]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from `state_dict`. Parameters that have been unfrozen since come last in the space."""
        self._anchor = state["anchor"]
        self._total, self._latest, moments = map(self._tensor, state["sums"])
        self._moments[:, : moments.shape[1]] = moments
