"""Averages over ζ ~ N(0, Σ_{1:t}) with a fresh ζ for each mini-batch: output sensitivity and curvature."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_vp.core.devices import sent
from lightning_vp.core.estimate import Estimate
from lightning_vp.core.geometry import Geometry, perturbations

#: The number of independent draws that the default, `draws=None`, deals the mini-batches into.
DEFAULT_GROUPS = 8


@dataclass(frozen=True)
class Integrand:
    """A function of ζ and its sign on each mini-batch of a data set. `on_batch(index)` does what needs no ζ."""

    sizes: Sequence[int]
    on_batch: Callable[[int], Callable[[Tensor, float], Tensor]]


def rounds(draws: int | None, batches: int) -> int:
    """Return how many times each mini-batch is visited."""
    return draws or math.ceil(DEFAULT_GROUPS / batches)


def average_over_noise(
    integrands: Sequence[Integrand],
    geometries: Sequence[Geometry],
    draws: int | None,
    white: Callable[[int, int], Tensor],
    signs: Sequence[float],
) -> dict[str, list[Estimate]]:
    """Return, by geometry, the mean of each integrand over its samples and over ζ.

    The data sets are walked side by side and get the same ζ, so that its noise cancels in their difference. A shorter
    one starts over. With `draws`, each draw is a whole pass, and the standard error is that of the noise alone.
    Without it, the mini-batches are dealt into eight groups, and it covers the choice of samples as well.

    Args:
        white: gives noise of unit covariance for a (round, mini-batch) pair.
        signs: what each term is averaged over. With both, the first order of [230] cancels.
    """
    slots = max(len(integrand.sizes) for integrand in integrands)
    visits = rounds(draws, slots)
    values: dict[str, list[list[Tensor]]] = {geometry.name: [[] for _ in integrands] for geometry in geometries}
    groups = []
    for slot in range(slots):
        functions = [integrand.on_batch(slot % len(integrand.sizes)) for integrand in integrands]
        for visit in range(visits):
            groups.append(visit if draws else (visit * slots + slot) % DEFAULT_GROUPS)
            for geometry, zeta in perturbations(geometries, white(visit, slot), groups[-1]):
                # All data sets are visited at one sign before the next, so that the weights move once for each.
                terms = [[function(zeta, sign) for function in functions] for sign in signs]
                for collected, first, *others in zip(values[geometry.name], *terms, strict=True):
                    collected.append(sum(others, first) / len(signs))
        del functions
    weights = [_weights(integrand.sizes, slots, visits) for integrand in integrands]
    return {
        name: [_grouped(torch.stack(v), w, groups) for v, w in zip(collected, weights, strict=True)]
        for name, collected in values.items()
    }


def _weights(sizes: Sequence[int], slots: int, visits: int) -> Tensor:
    batches = [slot % len(sizes) for slot in range(slots)]
    uses, total = Counter(batches), sum(sizes)
    shares = [sizes[batch] / (total * uses[batch] * visits) for batch in batches]
    return torch.tensor(shares, dtype=torch.float64).repeat_interleave(visits)


def _grouped(values: Tensor, weights: Tensor, groups: list[int]) -> Estimate:
    weights = sent(weights, values.device).view(-1, *[1] * (values.ndim - 1))
    mean = (weights * values).sum(0)
    errors = values.new_zeros(max(groups) + 1, *mean.shape)
    return Estimate(mean, errors.index_add_(0, torch.tensor(groups, device=values.device), weights * (values - mean)))
