"""Deviation, fluctuation and sensitivity of the gradient [221-228]."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor

from lightning_vp.core.devices import wide
from lightning_vp.core.geometry import Forms, Geometry, perturbations
from lightning_vp.core.space import ParameterSpace


@dataclass(frozen=True)
class Half:
    """One of the disjoint parts of the held-out samples.

    Attributes:
        gradient: gives the mean gradient at W plus an offset. Its second argument allows it to overwrite the offset.
    """

    size: int
    gradient: Callable[[Tensor | None, bool], Tensor]


@dataclass(frozen=True)
class Proxy:
    """A squared norm as the paper writes it, and as the product of two halves, in which their noise cancels."""

    raw: Forms
    debiased: Forms | None


class HeldOutGradient:
    """ḡ on one or two halves of the held-out samples, computed once and shared by every geometry."""

    def __init__(self, space: ParameterSpace, halves: Sequence[Half]) -> None:
        self._space = space
        self._halves = halves
        self._gradients = [half.gradient(None, False) for half in halves]

    def _square(self, differences: list[Tensor], geometries: Sequence[Geometry]) -> list[Proxy]:
        """Return the squared norms of a difference that is given on each half. `differences` is used up."""
        if len(differences) == 1:
            return [Proxy(geometry.inner(differences[0], differences[0]), None) for geometry in geometries]
        debiased = [geometry.inner(*differences) for geometry in geometries]
        first, second = self._halves
        whole = differences[0].lerp_(differences.pop(), second.size / (first.size + second.size))
        return [
            Proxy(geometry.inner(whole, whole), forms) for geometry, forms in zip(geometries, debiased, strict=True)
        ]

    def deviation(self, gradient: Callable[[], Tensor], geometries: Sequence[Geometry]) -> list[Proxy]:
        """Return ‖G − ḡ‖² [221, 222] in each geometry. `gradient` gives a fresh copy of G."""
        return self._square([gradient().sub_(mean) for mean in self._gradients], geometries)

    def change(self, offset: Tensor | None, geometries: Sequence[Geometry]) -> list[Proxy]:
        """Return ‖ḡ(W + offset) − ḡ(W)‖² in each geometry. `offset` is used up."""
        pairs = zip(self._halves, self._gradients, strict=True)
        changes = [half.gradient(offset, half is self._halves[-1]).sub_(mean) for half, mean in pairs]
        return self._square(changes, geometries)

    def sensitivity(self, geometries: Sequence[Geometry], seeds: Sequence[int]) -> dict[str, list[Proxy]]:
        """Return the terms of [227, 228] by geometry, one for each seed. One ζ serves all the batches."""
        terms: dict[str, list[Proxy]] = {geometry.name: [] for geometry in geometries}
        for draw, seed in enumerate(seeds):
            for geometry, zeta in perturbations(geometries, self._space.normal(seed), draw):
                terms[geometry.name] += self.change(zeta, [geometry])
        return terms


def fluctuation(
    subbatches: Iterable[tuple[int, Tensor]],
    geometries: Sequence[Geometry],
    squares: Callable[[Tensor], Tensor] | None = None,
) -> tuple[list[tuple[Tensor, Tensor]], Tensor | None]:
    """Return [225] in each geometry as (own, reference), from K pairs of (size, gradient), holding two at a time.

    Unequal sub-batches are weighted by size, so the result estimates the variance of a sub-batch of the mean size.
    The second result is the variance of one sample under the quadratic form `squares`, if that is given.
    """
    stream, spread = iter(subbatches), []
    (seen, mean), parts = next(stream), 1
    forms = [(wide(mean.new_zeros(())),) * 2 for _ in geometries]
    for size, gradient in stream:
        delta, weight = gradient.sub_(mean), seen * size / (seen + size)
        for index, geometry in enumerate(geometries):
            (own, reference), term = forms[index], geometry.inner(delta, delta)
            forms[index] = own + weight * term.own.shares.sum(), reference + weight * term.reference.shares.sum()
        if squares:
            spread.append(weight * squares(delta))
        seen, parts = seen + size, parts + 1
        mean.add_(delta, alpha=size / seen)
    factor = parts / (parts - 1) / seen
    variance = sum(spread[1:], spread[0]) / (parts - 1) if spread else None
    return [(own * factor, reference * factor) for own, reference in forms], variance
