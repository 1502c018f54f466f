"""One module and one loss as a pure function of the weights."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from lightning_vp.core.randomness import seed_for
from lightning_vp.core.ranks import Ranks
from lightning_vp.probing import calibration, hessian, internals
from lightning_vp.probing.passes import Passes, Recipe, Scores
from lightning_vp.probing.pieces import Piece
from lightning_vp.probing.sandbox import Earlier, Mode, Sandbox, Subject
from lightning_vp.probing.terms import NotSeparable
from lightning_vp.probing.withheld import Withheld
from lightning_vp.probing.work import Work

_TOO_COARSE = (
    "Hessian products are left out: part of the step runs only in half precision, and has no second derivative that "
    "can be trusted there. To get them, pass a `loss_fn` that computes in float32."
)


class Probe:
    """Opens sandboxes on the module, and remembers what trials have shown about its loss.

    Attributes:
        refusal: why the loss must never be run again, or None.
        doubt: why the latest replay showed that probes do not stand for training, or None.
        remembers: whether the loss has been seen to depend on the batch before it, if only a little.
    """

    def __init__(self, subject: Subject, recipe: Recipe, ranks: Ranks, seed: int, on_pass: Callable[[], None]) -> None:
        self.subject, self.space, self.recipe, self.ranks = subject, subject.space, recipe, ranks
        self._seed, self._on_pass = seed, on_pass
        self._hessian_method: hessian.HessianMethod | None = None
        self.refusal: Withheld | None = None
        self.doubt: Withheld | None = None
        self.remembers = False

    @contextmanager
    def open(
        self,
        step: int,
        *,
        train: bool,
        earlier: Earlier = None,
        dtype: torch.dtype | None = torch.float32,
        trial: bool = False,
    ) -> Iterator[Passes]:
        """Open a sandbox in the modes of training, or in eval mode, with random streams that depend on `step`.

        Raises `Withheld` if the probe has failed a check. A `trial` gives no figure, and so may run despite a doubt.

        Args:
            dtype: None for training's own precision, which is also used where the step takes no other.
        """
        if verdict := self.refusal or (None if trial else self.doubt):
            raise Withheld(str(verdict), passing=verdict.passing)
        mode: Mode = "train" if train else self.recipe.eval_mode
        with Sandbox.opened(self.subject, mode, earlier, dtype if self.recipe.widens else None) as sandbox:
            # A sample's eval-mode loss draws the same numbers at every step, so that they cancel between two steps.
            seeds = seed_for(self._seed, step), seed_for(self._seed, step * train)
            yield Passes(self.subject, sandbox, self.recipe, self.ranks, seeds, self._on_pass)

    def calibrate(self, piece: Piece) -> None:
        """Learn the recipe from a training batch. Raises the step's own error if it cannot be run in eval mode."""

        supplied, first = self.subject.loss_fn is not None, self.recipe.work is None

        def attempt() -> None:
            with self._trial(train=False, dtype=None) as passes:
                trial = calibration.survey(passes, piece)
                if not self.recipe.rounds:
                    return calibration.choose(passes, trial, supplied)
            if first:
                self._try_float32(trial.piece)
            with self._trial(train=False) as passes:
                calibration.choose(passes, trial, supplied)

        self._try_backward_hooks(piece)
        try:
            attempt()
        except Exception as error:
            if not self.subject.stage.intact:
                raise
            self.recipe.eval_mode = "eval leaves"
            with suppress(Exception):
                return attempt()
            raise error

    @contextmanager
    def _trial(self, train: bool, dtype: torch.dtype | None = torch.float32) -> Iterator[Passes]:
        with self.ranks.together(), self.open(0, train=train, dtype=dtype, trial=True) as passes:
            yield passes
            self.recipe.trials += passes.rows / self.recipe.batch_size

    def _try_float32(self, piece: Piece) -> None:
        """Find out whether a step that trains in a coarser type runs in float32, and what it still rounds there."""
        recipe, left, own = self.recipe, Work(), self.recipe.work or Work()
        module, mixed = self.subject.module, "mixed" in str(self.subject.stage.trainer.precision)
        # FSDP picks the type of the weights that it gathers, and cannot recover from a pass that fails.
        halved = not mixed or any(p.itemsize < 4 for p in module.parameters())
        recipe.widens = not (self.space.sharded and halved and own.in_half)
        try:
            for train in (True, False) * recipe.widens:
                with self._trial(train) as passes, left.counting():
                    passes.gradient([piece]) if train else passes.mean_loss(piece)
        except Exception:
            if not self.subject.stage.intact:
                raise
            recipe.widens = False
        recipe.floor = max(self.ranks.gather((left if recipe.widens else own).sensitive_spacing))

    def _try_backward_hooks(self, piece: Piece) -> None:
        """Go without the modules' backward hooks if they refuse a second backward pass before the update."""
        if any(hooks for module in self.subject.module.modules() for hooks in internals.backward_hooks(module)):
            try:
                with self.ranks.together():
                    self.gradient(0, [piece])
            except Exception:
                self.subject.backward_hooks = False

    def scores(self, passes: Passes, pieces: Sequence[Piece], by_sample: bool, offset: Tensor | None = None) -> Scores:
        """Return the losses of `pieces`. If a way of splitting them no longer holds, give it up for good."""
        try:
            with self.ranks.together():
                return passes.scores(pieces, by_sample, offset)
        except Exception as error:
            if not any(self.ranks.gather(isinstance(error, NotSeparable))):
                raise
            if not self.recipe.direct:
                self.recipe.method, self.recipe.obstacle, self.recipe.settled = None, str(error), True
            self.recipe.direct = False
            return self.scores(passes, pieces, by_sample, offset)

    def gradient(self, step: int, pieces: Sequence[Piece]) -> Tensor:
        """Return the gradient on `pieces` in the modes of training, with the random streams of `step`."""
        with self.open(step, train=True, dtype=None, trial=True) as passes:
            return passes.gradient(pieces)

    def unreached(self, piece: Piece, trained: Sequence[bool]) -> list[str]:
        """Return the parameters that training gave a gradient and that this loss does not reach."""
        with self.open(0, train=True, dtype=None, trial=True) as passes:
            if (loss := passes.loss(piece)).requires_grad:
                with passes.sandbox.watching():
                    loss.backward()
            passes.sandbox.reshard()
            pairs = zip(self.space.names, passes.sandbox.parameters, self.space.parameters, trained, strict=True)
            return [name for name, p, original, used in pairs if used and p.grad is None and original.grad is None]

    def hessian_method(self, piece: Piece) -> hessian.HessianMethod:
        """Return the first way to a Hessian product that runs here and passes its check, or raise `Withheld`."""
        if self._hessian_method is None:
            self._hessian_method = self._choose_hessian_method(piece)
        return self._hessian_method

    def _choose_hessian_method(self, piece: Piece) -> hessian.HessianMethod:
        floor = self.recipe.floor
        if floor and (self.space.sharded or floor < torch.finfo(torch.bfloat16).eps):  # float16 underflows
            raise Withheld(_TOO_COARSE)
        if self.space.sharded:  # FSDP leaves no graph on gradients, and its shards cannot be widened
            return hessian.COARSE_DIFFERENCES
        direction = self.space.signs(seed_for(self._seed, "hessian check"))

        def product(method: hessian.HessianMethod) -> Tensor | None:
            opened = self.open(0, train=False, dtype=method.dtype, trial=True)
            with suppress(Exception), self.ranks.together(), opened as passes:
                return hessian.hessian_product(passes, piece, method)(direction)
            return None

        exact = product(hessian.DOUBLE_BACKWARD)
        with self.open(0, train=False, trial=True) as passes:
            if exact is not None and not hessian.has_custom_backward(passes, piece):
                return hessian.DOUBLE_BACKWARD
        if floor:
            raise Withheld(_TOO_COARSE)
        method = hessian.FINE_DIFFERENCES
        estimate, longer = product(method), product(dataclasses.replace(method, step=3e-8))
        # A step that casts to float32 on the way turns the fine difference into rounding noise.
        if estimate is None or longer is None or not hessian.agree(self.space, estimate, longer, 1e-2):
            method = hessian.COARSE_DIFFERENCES
            estimate = product(method)
        if exact is not None and estimate is not None and hessian.agree(self.space, exact, estimate, 1e-2):
            return hessian.DOUBLE_BACKWARD
        return method
