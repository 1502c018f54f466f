"""Per-layer figures from per-parameter shares."""

from torch import Tensor

from lightning_vp.core.estimate import Estimate
from lightning_vp.reporting.writer import Figure


def by_layer(tag: str, shares: Tensor | Estimate, layers: dict[str, list[int]]) -> dict[str, Figure]:
    """Return one figure for each layer, under `tag`/<layer>. They sum to the total."""
    figures: dict[str, Figure] = {}
    for layer, members in layers.items():
        if isinstance(shares, Estimate):
            figure: Figure = Estimate(shares.value[members], shares.errors[:, members]).total()
        else:
            figure = shares[members].sum()
        figures[f"{tag}/{layer.replace('/', '_')}"] = figure
    return figures
