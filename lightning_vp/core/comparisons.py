"""Differences between two sets of losses, each with its 95% interval."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_vp.core.estimate import student_quantile


class Difference(NamedTuple):
    """A mean or a difference of means.

    Attributes:
        error: half the width of its 95% interval.
        rank_score: how far the ranks speak for a difference above 0, in standard errors. Outliers cannot move it.
    """

    value: float
    error: float
    rank_score: float = 0.0

    @property
    def upper(self) -> float:
        """The interval's upper edge."""
        return self.value + self.error

    @property
    def score(self) -> float:
        """How far the mean lies above 0, on the scale of a normal deviate."""
        return (
            1.96 * self.value / self.error if self.error else math.copysign(math.inf, self.value) if self.value else 0
        )


def _error(*samples: Tensor) -> float:
    """Student's factor is that of the smallest sample."""
    if (degrees := min(map(len, samples)) - 1) < 1:
        return math.inf
    return student_quantile(degrees) * math.sqrt(sum(x.var().item() / len(x) for x in samples))


def _ranks(values: Tensor) -> Tensor:
    """Return ranks from 1, with ties sharing theirs."""
    ordered = values.sort().values
    return (torch.searchsorted(ordered, values) + torch.searchsorted(ordered, values, right=True) + 1).double() / 2


def mean_of(losses: Tensor) -> Difference:
    """Return the mean of independent losses."""
    return Difference(losses.mean().item(), _error(losses))


def unpaired(higher: Tensor, lower: Tensor) -> Difference:
    """Return the difference of two independent samples' means, with Mann and Whitney's score."""
    m, n = len(higher), len(lower)
    excess = _ranks(torch.cat([higher, lower]))[:m].sum().item() - m * (m + n + 1) / 2
    score = excess / math.sqrt(m * n * (m + n + 1) / 12)
    return Difference((higher.mean() - lower.mean()).item(), _error(higher, lower), score)


def paired(higher: Tensor, lower: Tensor) -> Difference:
    """Return the mean difference between two losses of the same samples, with Wilcoxon's score."""
    signed = _ranks((changes := higher - lower).abs()) * changes.sign()
    return Difference(changes.mean().item(), _error(changes), (signed.sum() / signed.norm().clamp(min=1)).item())
