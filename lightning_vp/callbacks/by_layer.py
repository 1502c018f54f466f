"""Per-layer figures from per-parameter shares."""

from torch import Tensor

from lightning_vp.core.estimate import Estimate
from lightning_vp.reporting.writer import Scalar


def by_layer(tag: str, shares: Tensor | Estimate, layers: dict[str, list[int]]) -> dict[str, Scalar]:
    """Return one figure for each layer, under `tag`/<layer>. They sum to the total."""
    scalars: dict[str, Scalar] = {}
    for layer, members in layers.items():
        if isinstance(shares, Estimate):
            scalar: Scalar = Estimate(shares.value[members], shares.errors[:, members]).total()
        else:
            scalar = shares[members].sum()
        scalars[f"{tag}/{layer.replace('/', '_')}"] = scalar
    return scalars
