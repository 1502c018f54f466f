"""One point on a trajectory, with the passes that the callbacks share there."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lightning_vp.core.geometry import Geometry, perturbations
from lightning_vp.core.randomness import seed_for
from lightning_vp.core.rate_function import RateFunction
from lightning_vp.core.space import ParameterSpace
from lightning_vp.probing.passes import Passes, Scores
from lightning_vp.probing.pieces import Piece
from lightning_vp.probing.probe import Probe
from lightning_vp.probing.sandbox import Earlier
from lightning_vp.probing.snapshot import SavedBuffers
from lightning_vp.reporting.writer import Scalar


@dataclass(frozen=True)
class PendingUpdate:
    """The update that the optimizer is about to make.

    Attributes:
        norm: returns ‖G‖, which is NaN if there is no gradient.
        gradient: returns a fresh copy of G.
        rates: the learning rate of each of the optimizer's groups.
        present: for each parameter, whether training gave it a gradient.
        batches: the micro-batches, if this step keeps them.
        origins: by a micro-batch's index in the epoch, its samples' indices in the data set, if known.
        loss: returns the loss that training computed, as the mean over the micro-batches, on the host.
        halves: returns, once, the gradients of the two halves of the micro-batches, or none if they are not known.
    """

    norm: Callable[[], Tensor]
    gradient: Callable[[], Tensor]
    present: Sequence[bool]
    rates: Sequence[float | Tensor]
    batches: list[Piece]
    origins: Mapping[int | None, Sequence[int] | None]
    loss: Callable[[], float]
    halves: Callable[[], list[Tensor]]


def _precision(probe: Probe, dtype: torch.dtype | None) -> torch.dtype | None:
    """Give one name to the precisions that are the same for this step, so that they share their passes."""
    return None if not probe.recipe.widens else dtype if probe.recipe.rounds else dtype or torch.float32


@dataclass
class Moment:
    """The weights after `step` updates, before the next one or at rest.

    Attributes:
        seed: the same on all processes, and another at each step.
        buffers: the buffers as they were before this update's batches, which loss probes use.
        earlier: for a probe that needs more than that to give training's loss, all state from before them.
        update: the update that is about to be made, or None at rest.
        skipped: set it in `observe` to drop that update.
        geometries: the virtual noise, once for each name that it is reported under.
        scalars, histograms: what the meter that is being called logs, by tag.
        shared: what meters leave for each other, under keys of their own choosing.
        left_out: the meters' `extras` that the budget does not pay for here.
        measured: whether any meter was due.
    """

    step: int
    epoch: int
    device: torch.device
    seed: int
    update: PendingUpdate | None
    buffers: SavedBuffers | None
    skipped: bool = False
    earlier: dict[Probe, Earlier] = field(default_factory=dict)
    geometries: list[Geometry] = field(default_factory=list)
    scalars: dict[str, Scalar] = field(default_factory=dict)
    histograms: dict[str, Tensor | None] = field(default_factory=dict)
    shared: dict[object, Any] = field(default_factory=dict)
    left_out: Collection[str] = ()
    measured: bool = False
    _cache: dict[tuple[object, ...], Any] = field(default_factory=dict)
    _stack: ExitStack | None = None
    _open: tuple[tuple[object, ...], Passes] | None = None

    def weights(self, space: ParameterSpace) -> Tensor:
        """Return a copy of training's weights. While a probe is open, the module itself may hold others."""
        self.close()
        return space.weights()

    def noise(self, draw: int = 0) -> dict[str, Tensor]:
        """Return one ζ ~ N(0, Σ_{1:t}) for each name that the virtual noise is reported under."""
        if not self.geometries:
            raise ValueError("The virtual noise is there in `measure`, for a diagnostic with `Needs(noise_draws=1)`.")
        white = self.geometries[0].covariance.space.normal(seed_for(self.seed, draw))
        return {geometry.name: zeta for geometry, zeta in perturbations(self.geometries, white, draw)}

    def pending(self) -> PendingUpdate:
        """Return the update, where there must be one."""
        assert self.update is not None
        return self.update

    @cached_property
    def applied(self) -> Tensor:
        """Whether the update counts: it is finite and not skipped. A 0-d bool, to be read after the decision."""
        if self.update is None or self.skipped:
            return torch.zeros((), dtype=torch.bool, device=self.device)
        return self.update.norm().isfinite()

    def passes(self, probe: Probe, train: bool = False, dtype: torch.dtype | None = torch.float32) -> Passes:
        """Return passes in the modes of training or in eval mode. They are valid until others are asked for.

        Args:
            dtype: None for training's own precision, which is faster, and too coarse for a small offset.
        """
        dtype = _precision(probe, dtype)
        if self._open is None or self._open[0] != (probe, train, dtype):
            self.close()
            self._stack = ExitStack()
            opened = probe.open(self.step, train=train, earlier=self.earlier.get(probe, self.buffers), dtype=dtype)
            self._open = (probe, train, dtype), self._stack.enter_context(opened)
        return self._open[1]

    def close(self) -> None:
        """Give the module back to training."""
        stack, self._stack, self._open = self._stack, None, None
        if stack is not None:
            stack.close()

    def scores(
        self, probe: Probe, pieces: list[Piece], by_sample: bool = True, dtype: torch.dtype | None = None
    ) -> Scores:
        """Return the eval-mode losses of `pieces`, computed once for all callbacks."""
        if (dtype := _precision(probe, dtype)) == _precision(probe, None) and not probe.recipe.floor:
            by_sample = by_sample or probe.recipe.method != "loop"  # the other methods cost no further pass
        key = "scores", probe, by_sample, dtype, *map(id, pieces)
        if key not in self._cache:
            self._cache[key] = probe.scores(self.passes(probe, dtype=dtype), pieces, by_sample), list(pieces)
        return self._cache[key][0]

    def loss(
        self, probe: Probe, pieces: list[Piece], offset: Tensor | None = None, dtype: torch.dtype | None = torch.float32
    ) -> Tensor:
        """Return the eval-mode loss of `pieces` at the weights plus `offset`, by the cheapest pass."""
        return self.passes(probe, dtype=dtype).scores(pieces, False, offset).mean

    def loss_beside(self, probe: Probe, pieces: list[Piece], heldout: Scores, loss: Tensor) -> Tensor:
        """Return what is to be tested against the held-out losses: `loss` itself, unless it is a ratio.

        A small batch's divisor is noisy too. The mean of its losses on the held-out scale has no divisor of its own.
        """
        samples = self.scores(probe, pieces).beside(heldout) if heldout.uneven else None
        return loss if samples is None else samples.mean()

    def rate(self, probe: Probe, pieces: list[Piece]) -> RateFunction | None:
        """Return the rate function of the losses of `pieces`, if they are known by sample and finite."""
        key = "rate", probe, *map(id, pieces)
        if key not in self._cache:
            samples = self.scores(probe, pieces).samples if pieces else None
            usable = samples is not None and len(samples) > 1 and samples.isfinite().all()
            self._cache[key] = RateFunction(samples) if usable else None
        return self._cache[key]
