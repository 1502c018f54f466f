"""The gradient noise scale Tr C/‖g‖², with its 95% interval, from the gradients of a few disjoint groups of samples."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_vp.core.devices import on_host
from lightning_vp.core.estimate import student_quantile
from lightning_vp.core.ranks import Ranks
from lightning_vp.core.space import ParameterSpace

GROUPS, FEWEST_GROUPS = 8, 4
#: A longer gradient is folded to this length, which changes a product by about 1% of the norms' product.
_SKETCH = 16_381


class NoiseScale(NamedTuple):
    """`value` and `upper` are None where the mean gradient is lost in noise, and `lower` is then all that is known."""

    value: float | None
    lower: float
    upper: float | None


#: The result where batches are beyond doubt made of similar samples, so that nothing is known.
GROUPED = NoiseScale(None, 0.0, None)


def _sketch(space: ParameterSpace, gradient: Tensor, seed: int) -> Tensor:
    """Add a vector's stretches together with random signs, which keeps products right on average. It is used up."""
    if space.size <= _SKETCH:
        return gradient
    gradient, whole = gradient.mul_(space.signs(seed)), space.size // _SKETCH * _SKETCH
    folded = gradient[:whole].view(-1, _SKETCH).sum(0)
    folded[: space.size - whole] += gradient[whole:]
    return folded


def _amplitude(gram: Tensor) -> Tensor:
    """Return the length of the groups' mean gradient, in standard deviations of one group's."""
    groups = len(gram)
    return (gram.mean() / ((gram.trace() - groups * gram.mean()) / (groups - 1))).clamp(min=0).sqrt()


def noise_scale(
    space: ParameterSpace,
    groups: Iterable[tuple[int, Tensor]],
    population: float,
    seed: int,
    ranks: Ranks,
    shuffled: bool = True,
) -> NoiseScale | None:
    """Return the noise scale in samples, or None if too few gradients are finite or the groups are not independent.

    The interval is a jackknife's on the amplitude, which is nearly normal whether or not the mean gradient stands out.

    Args:
        groups: the size and the mean gradient of each.
        population: how many samples the groups were drawn from, without replacement.
        shuffled: whether batches are known to hold independent samples. If not, the groups are tested in pairs, which
            are the halves of a batch.
    """
    sizes, sketches = zip(*((size, _sketch(space, gradient, seed)) for size, gradient in groups), strict=True)
    gram = (stack := on_host(torch.stack(sketches))) @ stack.T
    gram = ranks.sum(gram) if space.sharded else gram
    kept = gram.diagonal().isfinite().nonzero()[:, 0].tolist()
    if (count := len(kept)) < FEWEST_GROUPS:
        return None
    distances = gram.diagonal() + gram.diagonal()[:, None] - 2 * gram
    excess = distances.sum() / (len(gram) * (len(gram) - 1)) / distances.diagonal(1)[::2].mean()
    if not shuffled and excess > 2:
        return GROUPED if excess > 6 else None
    amplitude = _amplitude(gram[kept][:, kept]).item()
    without = torch.stack([_amplitude(gram[rest][:, rest]) for i in kept for rest in [[j for j in kept if j != i]]])
    reach = student_quantile(count - 1) * without.std(correction=0).item() * math.sqrt(count - 1)
    if not math.isfinite(amplitude + reach):
        return None
    size = count / sum(1 / sizes[i] for i in kept)
    # These are ‖g‖²/Tr C. Samples that exhaust their population show less noise in their mean than fresh ones would.
    least, ratio, most = (
        (max(x, 0) ** 2 - 1 / count) / size for x in (amplitude - reach, amplitude, amplitude + reach)
    )
    ratio, most = ratio + 1 / population, most + 1 / population
    if most <= 0:
        return None
    return NoiseScale(1 / ratio, 1 / most, 1 / least) if least > 0 else NoiseScale(None, 1 / most, None)
