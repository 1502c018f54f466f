"""Whether training batches that the model has not yet seen score like held-out data."""

import math
import statistics
from collections.abc import Sequence

import torch
from torch import Tensor

_CRITICAL_Z = 3.2
#: How many batches of a window must fall on the same side. One bad batch is a finding, not a different pipeline.
_AGREEMENT = 0.75


def mean_rank(losses: Tensor, sorted_heldout: Tensor) -> float:
    """Return the chance that a held-out loss is below one of `losses`, ties counting half. It is ½ for like data."""
    below = torch.searchsorted(sorted_heldout, losses) + torch.searchsorted(sorted_heldout, losses, right=True)
    return below.double().mean().item() / (2 * len(sorted_heldout))


def consistent_shift(ranks: Sequence[float], batch_size: int, heldout_size: int) -> tuple[float, float] | None:
    """Return the median of the batches' `mean_rank` and its standard error, if it is clearly not ½.

    A few poisoned batches cannot move a median.
    """
    shift = statistics.median(ranks) - 0.5
    error = math.sqrt((math.pi / 2 / (len(ranks) * batch_size) + 1 / heldout_size) / 12)
    agreeing = sum((rank - 0.5) * shift > 0 for rank in ranks)
    return (0.5 + shift, error) if abs(shift) > _CRITICAL_Z * error and agreeing >= _AGREEMENT * len(ranks) else None


def scores_higher(train: Sequence[Tensor], heldout: Tensor) -> tuple[float, float] | None:
    """Return the same for the training set, if it ranks above the held-out set. Memorisation cannot explain that.

    The highest and the lowest tenth of the batches are left out, so that a poisoned one does not decide.
    """
    ordered = heldout.sort().values
    ranks = sorted((mean_rank(losses, ordered), len(losses)) for losses in train)
    trimmed = math.ceil(len(ranks) / 10) if len(ranks) > 3 else 0
    kept = ranks[trimmed : len(ranks) - trimmed]
    shift = sum(rank * size for rank, size in kept) / sum(size for _, size in kept) - 0.5
    error = math.sqrt((1 / sum(map(len, train)) + 1 / len(heldout)) / 12)
    return (0.5 + shift, error) if shift > (_CRITICAL_Z + 0.5) * error else None
