"""The three terms of the empirical gradient, [LD] equations 11 and 12."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_vp.core.rate_function import RateFunction


@dataclass(frozen=True)
class Decomposition:
    """∇L̂ = ∇L − `inverse_rate` − `abnormality`.

    Attributes:
        loss: ∇L̂.
        inverse_rate: ∇I⁻¹(s) with s held at α, which is ∇L − E_ν[∇ℓ] (Propositions 12 to 14).
        abnormality: (dI⁻¹/ds)·∇α, which is E_ν[∇ℓ] − ∇L̂.
    """

    loss: Tensor
    inverse_rate: Tensor
    abnormality: Tensor


def decompose(
    rate: RateFunction,
    mean_loss: Tensor,
    gradient: Tensor,
    heldout_gradient: Tensor,
    weighted_gradient: Callable[[Tensor], Tensor],
) -> Decomposition | None:
    """Split `gradient`, the gradient of `mean_loss`. Return None where α has no derivative, beyond the losses' range.

    Args:
        weighted_gradient: maps weights w over the held-out samples to Σ wᵢ∇ℓᵢ. Here ν weights them by exp(−λ*ℓ).
    """
    tilt = rate.tilt(rate.mean - mean_loss)
    if not tilt.isfinite():
        return None
    tilted = weighted_gradient(torch.softmax(-tilt * rate.losses, dim=0))
    return Decomposition(gradient, heldout_gradient - tilted, tilted.sub_(gradient))
