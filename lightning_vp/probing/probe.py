"""One module and one loss as a pure function of the weights."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_vp.core.randomness import seed_for
from lightning_vp.core.ranks import Ranks
from lightning_vp.core.space import ParameterSpace
from lightning_vp.probing import hessian
from lightning_vp.probing.batches import Piece
from lightning_vp.probing.buffers import SavedBuffers
from lightning_vp.probing.calibration import calibrate
from lightning_vp.probing.passes import Passes, Recipe, Scores
from lightning_vp.probing.sandbox import Sandbox
from lightning_vp.probing.terms import NotSeparable


class Probe:
    """Opens sandboxes on the module, and remembers what trials have shown about its loss."""

    def __init__(
        self,
        trainer: Trainer,
        space: ParameterSpace,
        recipe: Recipe,
        ranks: Ranks,
        seed: int,
        on_pass: Callable[[], None],
    ) -> None:
        self._on_pass = on_pass
        self.space = space
        self.recipe = recipe
        self._trainer, self._ranks, self._seed = trainer, ranks, seed
        self._hessian_method: hessian.HessianMethod | None = None

    @contextmanager
    def open(
        self, step: int, *, train: bool, buffers: SavedBuffers | None = None, dtype: torch.dtype = torch.float32
    ) -> Iterator[Passes]:
        """Open a sandbox in the modes of training, or in eval mode, with random streams that depend on `step`."""
        mode = "train" if train else self.recipe.eval_mode
        with Sandbox.opened(self._trainer, self.space, mode, buffers, dtype) as sandbox:
            yield Passes(
                self._trainer, self.space, sandbox, self.recipe, self._ranks, seed_for(self._seed, step), self._on_pass
            )

    def calibrate(self, piece: Piece) -> None:
        """Learn the recipe from a training batch. Raises the step's own error if it cannot be run in eval mode."""
        try:
            with self._ranks.together(), self.open(0, train=False) as passes:
                calibrate(passes, piece)
        except Exception as error:
            self.recipe.eval_mode = "eval leaves"
            with suppress(Exception), self._ranks.together(), self.open(0, train=False) as passes:
                return calibrate(passes, piece)
            raise error

    def scores(self, passes: Passes, pieces: Sequence[Piece], by_sample: bool, offset: Tensor | None = None) -> Scores:
        """Return the losses of `pieces`. If a way of splitting them no longer holds, give it up for good."""
        try:
            with self._ranks.together():
                return passes.scores(pieces, by_sample, offset)
        except Exception as error:
            if not any(self._ranks.gather(isinstance(error, NotSeparable))):
                raise
            if not self.recipe.direct:
                self.recipe.method, self.recipe.obstacle, self.recipe.settled = None, str(error), True
            self.recipe.direct = False
            return self.scores(passes, pieces, by_sample, offset)

    def gradient(self, step: int, pieces: Sequence[Piece]) -> Tensor:
        """Return the gradient on `pieces` in the modes of training, with the random streams of `step`."""
        with self.open(step, train=True) as passes:
            return passes.gradient(pieces)

    def unreached(self, piece: Piece, trained: Sequence[bool]) -> list[str]:
        """Return the parameters that training gave a gradient and that this loss does not reach."""
        with self.open(0, train=True) as passes:
            if (loss := passes.loss(piece)).requires_grad:
                loss.backward()
            passes.sandbox.reshard()
            pairs = zip(self.space.names, passes.sandbox.parameters, self.space.parameters, trained, strict=True)
            return [name for name, p, original, used in pairs if used and p.grad is None and original.grad is None]

    def hessian_method(self, piece: Piece) -> hessian.HessianMethod:
        """Return the first way to a Hessian product that runs here and passes its check."""
        if self._hessian_method is None:
            self._hessian_method = self._choose_hessian_method(piece)
        return self._hessian_method

    def open_for_hessian(self, step: int, piece: Piece, buffers: SavedBuffers | None) -> AbstractContextManager[Passes]:
        """Open an eval-mode sandbox in the precision that `hessian_method` needs."""
        return self.open(step, train=False, buffers=buffers, dtype=self.hessian_method(piece).dtype)

    def _choose_hessian_method(self, piece: Piece) -> hessian.HessianMethod:
        if self.space.sharded:  # FSDP leaves no graph on gradients, and its shards cannot be widened
            return hessian.COARSE_DIFFERENCES
        direction = self.space.signs(seed_for(self._seed, "hessian check"))

        def product(method: hessian.HessianMethod) -> Tensor | None:
            with suppress(Exception), self._ranks.together(), self.open(0, train=False, dtype=method.dtype) as passes:
                return hessian.hessian_product(passes, piece, method)(direction)
            return None

        exact = product(hessian.DOUBLE_BACKWARD)
        with self.open(0, train=False) as passes:
            if exact is not None and not hessian.has_custom_backward(passes, piece):
                return hessian.DOUBLE_BACKWARD
        method = hessian.FINE_DIFFERENCES
        estimate, longer = product(method), product(dataclasses.replace(method, step=3e-8))
        # A step that casts to float32 on the way turns the fine difference into rounding noise.
        if estimate is None or longer is None or not hessian.agree(self.space, estimate, longer, 1e-2):
            method = hessian.COARSE_DIFFERENCES
            estimate = product(method)
        if exact is not None and estimate is not None and hessian.agree(self.space, exact, estimate, 1e-2):
            return hessian.DOUBLE_BACKWARD
        return method
