"""A torchmetrics `Metric` that gathers per-sample losses for a `RateFunction`."""

from typing import Any

from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from lightning_vp.core.rate_function import RateFunction


class LossConcentration(Metric):
    """Gathers per-sample losses across batches and ranks. `compute` returns their `RateFunction`.

    It keeps every loss. Keyword arguments go to `torchmetrics.Metric`.

    Example:
        >>> import torch
        >>> metric = LossConcentration()
        >>> metric.update(torch.tensor([0.0, 1.0]))
        >>> metric.update(torch.tensor([2.0]))
        >>> metric.compute().mean.item()
        1.0
    """

    is_differentiable = False
    full_state_update = False
    losses: list[Tensor]

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("losses", default=[], dist_reduce_fx="cat")

    def update(self, losses: Tensor) -> None:
        """Add one batch's losses, of shape (B,)."""
        if losses.ndim != 1:
            raise ValueError(
                f"`losses` must have shape (B,), one per sample, but got {tuple(losses.shape)}. "
                "Compute them with `reduction='none'`."
            )
        self.losses.append(losses.detach().clone())

    def compute(self) -> RateFunction:
        """Return the rate function of all losses so far."""
        if not len(self.losses):
            raise ValueError("`LossConcentration` holds no losses. Call `update` before `compute`.")
        return RateFunction(dim_zero_cat(self.losses))
