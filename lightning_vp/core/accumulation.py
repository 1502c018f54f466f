"""The accumulated covariance Σ_{1:t}, in memory that does not grow with t."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_vp.core.covariance import Covariance, DenseCovariance, column_squares
from lightning_vp.core.devices import in_float64, wide
from lightning_vp.core.space import ParameterSpace


class AccumulatedCovariance:
    """A running sum of covariances that can be sampled.

    Diagonal and dense terms are summed exactly. A sum of low-rank terms gains rank without end, so of
    those it keeps the exact diagonal and `samples` running draws, each an exact draw from the sum.
    """

    def __init__(self, space: ParameterSpace, samples: int) -> None:
        self.space = space
        self.samples = samples
        self._sums = {"ridge": space.scalar(0.0)}
        self._root: Tensor | None = None

    def add(self, covariance: Covariance, weight: Tensor, seed: int) -> None:
        """Add `covariance` `weight` times. For a low-rank one, `weight` must be 0 or 1."""
        self._root = None
        self._add("ridge", covariance.ridge, weight)
        if isinstance(covariance, DenseCovariance):
            self._add("dense", covariance.matrix, weight)
        elif (factors := covariance.factors) is not None:
            self._add("low_rank_diagonal", column_squares(factors), weight)
            # NumPy fills row by row, so draw j is the same however many draws are kept.
            mix = torch.from_numpy(np.random.default_rng(seed).standard_normal((self.samples, len(factors))))
            if "low_rank_draws" not in self._sums:
                self._sums["low_rank_draws"] = self.space.zeros(self.samples)
            self._sums["low_rank_draws"].addmm_(
                mix.to(factors.dtype).to(factors.device, non_blocking=True) * weight, factors
            )

    def _add(self, name: str, term: Tensor, weight: Tensor) -> None:
        total = self._sums.get(name)
        if total is not None and total.ndim >= term.ndim:
            total.addcmul_(term, weight)
        else:
            self._sums[name] = wide(term) * weight + (0 if total is None else total)

    def diagonal(self) -> Tensor:
        """Return the diagonal of the sum: a vector, or a 0-d tensor if it is constant."""
        diagonal = self._sums["ridge"] + self._sums.get("low_rank_diagonal", 0)
        return diagonal + self._sums["dense"].diagonal() if "dense" in self._sums else diagonal

    def colour(self, white: Tensor, draw: int) -> Tensor:
        """Overwrite noise of unit covariance with noise of this one. Calls that differ in `draw` are independent."""
        if self._root is None:
            self._root = self._square_root()
        noise = white @ self._root if self._root.ndim == 2 else white.mul_(self._root)
        if "low_rank_draws" in self._sums:
            noise += self._sums["low_rank_draws"][draw]
        return noise

    def _square_root(self) -> Tensor:
        ridge = self._sums["ridge"]
        if "dense" not in self._sums:
            return ridge.sqrt().to(self.space.dtype)
        values, vectors = torch.linalg.eigh(in_float64(self._sums["dense"] + ridge.expand(self.space.size).diag()))
        return ((vectors * values.clamp(min=0).sqrt()) @ vectors.T).to(self.space.dtype).to(self.space.device)

    def state_dict(self) -> dict[str, Any]:
        """Return the sums as CPU tensors."""
        return {name: self.space.export(total) for name, total in self._sums.items()}

    def load_state_dict(self, state: dict[str, Any], dimension: int) -> None:
        """Continue from sums over the first `dimension` coordinates. The others have received no noise yet."""
        state = dict(state)
        if dimension < self.space.dimension:
            state["ridge"] = state["ridge"].expand(dimension)
        if (draws := state.get("low_rank_draws")) is not None:
            if len(draws) < self.samples:
                raise ValueError(
                    f"The checkpoint holds {len(draws)} running draws of a low-rank Σ_{{1:t}}, and the callbacks now "
                    f"ask for {self.samples}. Resume with `draws={len(draws)}` or fewer."
                )
            self.samples = len(draws)
        self._sums = {name: self.space.adopt(total, dimension) for name, total in state.items()}
        self._root = None
