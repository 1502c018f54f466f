"""What the estimators need to know of one schedule at one step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_vp.core.accumulation import AccumulatedCovariance
from lightning_vp.core.covariance import Covariance


@dataclass(frozen=True)
class Form:
    """The inner product xᵀΣ⁻¹y, split two ways.

    Attributes:
        shares: x_p·(Σ⁻¹y)_p for each parameter p. They sum to the product, and may be negative if Σ is not diagonal.
        by_group: x_gᵀΣ⁻¹y_h for optimizer groups g and h. With learning rates η, (η⊙x)ᵀΣ⁻¹(η⊙y) = ηᵀ·by_group·η.
    """

    shares: Tensor
    by_group: Tensor

    def __add__(self, other: "Form") -> "Form":
        return Form(self.shares + other.shares, self.by_group + other.by_group)

    def __mul__(self, factor: float) -> "Form":
        return Form(self.shares * factor, self.by_group * factor)


@dataclass(frozen=True)
class Forms:
    """One inner product in the schedule's own geometry and in its reference's."""

    own: Form
    reference: Form


def _form(covariance: Covariance, x: Tensor, y: Tensor) -> Form:
    space = covariance.space
    members = space.members
    if covariance.factors is None and covariance.ridge.ndim == 0:
        shares = space.dots(x, y) / covariance.ridge
    else:
        shares = space.dots(x, covariance.solve(y))
    if covariance.factors is None or members.shape[1] == 1:
        return Form(shares, (shares @ members).diag())
    columns = [space.dots(x, covariance.solve(y * space.spread(list(mask)))) @ members for mask in members.T]
    return Form(shares, torch.stack(columns, dim=1))


@dataclass(frozen=True)
class Geometry:
    """Σ_t, its reference and Σ_{1:t}, all to be read as multiplied by `scale`².

    Attributes:
        cost: the covariance cost [229] at this step, which does not depend on `scale`.
        total_cost: its sum over the updates before this one.
        kappa: the least κ ≥ 1 that has satisfied [144] so far, for scalar and diagonal covariances.
        realised: the virtual noise ξ_t, where the reference depends on it.
    """

    name: str
    scale: float
    covariance: Covariance
    reference: Covariance
    accumulated: AccumulatedCovariance
    cost: Tensor
    total_cost: Tensor
    kappa: Tensor | None
    realised: Tensor | None

    def inner(self, x: Tensor, y: Tensor) -> Forms:
        """Return xᵀΣ_t⁻¹y and xᵀΛ_t·y."""
        own = _form(self.covariance, x, y) * self.scale**-2
        if self.reference is self.covariance:
            return Forms(own, own)
        return Forms(own, _form(self.reference, x, y) * self.scale**-2)

    def accumulated_trace(self) -> Tensor:
        """Return Tr Σ_{1:t}."""
        return self.scale**2 * self.covariance.space.sum(self.accumulated.diagonal())


def perturbations(geometries: Sequence[Geometry], white: Tensor, draw: int) -> Iterator[tuple[Geometry, Tensor]]:
    """Yield each geometry with its ζ ~ N(0, Σ_{1:t}), all made from the one vector `white`, which is used up."""
    for geometry in geometries:
        zeta = geometry.accumulated.colour(white if geometry is geometries[-1] else white.clone(), draw)
        yield geometry, zeta if geometry.scale == 1 else zeta.mul_(geometry.scale)
