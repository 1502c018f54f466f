"""Forward and backward passes inside a sandbox, reduced over processes."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_vp.core.randomness import seed_for
from lightning_vp.core.ranks import Ranks
from lightning_vp.core.space import ParameterSpace, dense
from lightning_vp.probing import batches, environment, internals
from lightning_vp.probing.batches import Piece
from lightning_vp.probing.sandbox import Mode, Sandbox
from lightning_vp.probing.terms import NotSeparable, Split, TermRecorder

LossFunction = Callable[[Any, Any], Tensor]


@dataclass
class Recipe:
    """How to get losses out of one module. `calibration` finds it out by trial.

    Attributes:
        loss_fn: the user's per-sample loss, or None to run `training_step`.
        batch_size: the samples in a training batch on one process.
        method: how `training_step` is split by sample, or None if it cannot be, for the reason in `obstacle`.
        summed: whether the step sums over its samples where most take the mean.
        sliceable: whether the step runs on part of a batch.
        needs_grad: whether the step needs autograd even for its value.
        direct: whether the loss is one reduction, so that it can be split without a graph.
        settled: whether the trial could have shown a wrong split. Equal losses, as at some initialisations, cannot.
    """

    loss_fn: LossFunction | None
    batch_size: int
    eval_mode: Mode = "eval"
    method: Literal["given", "batch-major", "time-major", "loop"] | None = None
    obstacle: str = ""
    summed: bool = False
    sliceable: bool = True
    needs_grad: bool = False
    direct: bool = False
    settled: bool = False


@dataclass(frozen=True)
class Scores:
    """The losses of some pieces: one mean for each piece, and one loss for each sample where they can be had."""

    means: Tensor
    mean: Tensor
    samples: Tensor | None


@cache
def _takes_index(training_step: Callable[..., Any]) -> bool:
    parameters = inspect.signature(training_step).parameters.values()
    return len(parameters) > 2 or any(p.kind is p.VAR_POSITIONAL for p in parameters)


def step_loss(module: LightningModule, batch: Any, batch_index: int, loss_fn: LossFunction | None) -> Tensor:
    """Return the per-sample losses of `loss_fn`, or else the loss of `training_step`, which is NaN if it has none."""
    if loss_fn is not None:
        return loss_fn(module, batch)
    output = module.training_step(batch, *[batch_index] * _takes_index(type(module).training_step))
    loss = output.get("loss") if isinstance(output, Mapping) else output
    return torch.full((), torch.nan, device=module.device) if loss is None else loss.reshape(()) if loss.ndim else loss


class Passes:
    """The loss and its gradient as pure functions of the weights. A piece gets the same dropout masks in every pass."""

    def __init__(
        self,
        trainer: Trainer,
        space: ParameterSpace,
        sandbox: Sandbox,
        recipe: Recipe,
        ranks: Ranks,
        seed: int,
        on_pass: Callable[[], None],
    ) -> None:
        self.space, self.sandbox, self.recipe, self.ranks = space, sandbox, recipe, ranks
        self._trainer, self._seed, self._on_pass = trainer, seed, on_pass

    def placed(self, piece: Piece, offset: Tensor | None = None, sign: float = 1.0) -> Any:
        """Rewind the sandbox to the weights W + sign·offset, and return a copy of the piece's batch on the device."""
        self._on_pass()
        self.sandbox.rewind(seed_for(self._seed, piece.key, self.ranks.rank), offset, sign)
        batch = batches.clone(piece.data, self.sandbox.batch_dtype)
        if piece.placed or (self.space.device.type == "cpu" and not self.sandbox.has_transfer_hooks):
            return batch
        with environment.in_stage(self._trainer, "validate"):  # or the hooks would augment it
            batch = internals.transfer(self._trainer, batch)
        return batches.clone(batch, self.sandbox.batch_dtype) if self.sandbox.has_transfer_hooks else batch

    def _run(self, batch: Any, rows: int) -> Tensor:
        index = max(self._trainer.fit_loop.batch_idx, 0)
        result = step_loss(self._trainer.lightning_module, batch, index, self.recipe.loss_fn)
        if self.recipe.loss_fn is not None and (not isinstance(result, Tensor) or result.shape != (rows,)):
            got = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
            raise ValueError(
                f"it must return one loss per sample, in shape ({rows},), but returned {got}. Compute the loss with "
                "`reduction='none'`, and average over any other axes"
            )
        return result

    def loss(self, piece: Piece, offset: Tensor | None = None, sign: float = 1.0) -> Tensor:
        """Return this process's mean loss per sample, in float64."""
        result = self._run(self.placed(piece, offset, sign), piece.rows).double()
        return result / piece.rows if self.recipe.summed else result.mean()

    def split(self, piece: Piece, time_major: bool, offset: Tensor | None = None) -> Split:
        """Run `training_step` and express its loss by sample."""
        batch = self.placed(piece, offset)
        with TermRecorder() as recorder:
            loss = self._run(batch, piece.rows)
        try:
            return recorder.split(loss, piece.rows, time_major)
        except NotSeparable:
            if not loss.isnan():
                raise
        return Split(loss.double(), loss.double().expand(1, piece.rows), loss.double().expand(1))  # no loss this time

    def _by_sample(self, piece: Piece, offset: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return one pass's per-sample losses, and the part of them that belongs to no sample, such as a penalty."""
        if self.recipe.method == "given":
            losses = self._run(self.placed(piece, offset), piece.rows).double()
            return losses, losses.new_zeros(())
        split = self.split(piece, self.recipe.method == "time-major", offset)
        shares = split.shares
        leftover = torch.where(shares.sum().isfinite(), split.loss - shares.sum(), 0.0)  # one NaN must not spread
        if self.recipe.summed:
            return shares + leftover / self.recipe.batch_size, leftover / self.recipe.batch_size
        return shares * piece.rows + leftover, leftover

    def _singles(self, piece: Piece) -> list[Piece]:
        """Return one piece per sample, with fillers so that every process has as many."""
        whole = Piece(self.placed(piece), piece.size, piece.sizes, piece.key, True, piece.rows)
        return [whole.taking([index % piece.rows]) for index in range(max(piece.sizes))]

    def mean_loss(self, piece: Piece, offset: Tensor | None = None, sign: float = 1.0) -> Tensor:
        """Return the mean loss over all processes' parts of `piece`, without a graph."""
        with torch.set_grad_enabled(self.recipe.needs_grad):
            loss = self.loss(piece, offset, sign).detach()
        if self.ranks.size == 1:
            return loss
        return self.ranks.sum(loss * (piece.size / piece.total) if piece.size else torch.zeros_like(loss))

    def scores(self, pieces: Sequence[Piece], by_sample: bool, offset: Tensor | None = None) -> Scores:
        """Return the losses of `pieces`. Raises `NotSeparable` if the split that was calibrated no longer holds."""
        totals = [piece.total for piece in pieces]
        if not by_sample or self.recipe.method is None:
            means = torch.stack([self.mean_loss(piece, offset) for piece in pieces])
            return Scores(means, means @ means.new_tensor(totals) / sum(totals), None)
        samples, leftovers = self.space.scalar(0.0).new_zeros(sum(totals)), []
        for piece, part in zip(pieces, samples.split(totals), strict=True):
            with torch.set_grad_enabled(
                self.recipe.needs_grad or (self.recipe.method.endswith("major") and not self.recipe.direct)
            ):
                if self.recipe.method == "loop":
                    losses = torch.stack([self.loss(single, offset).detach() for single in self._singles(piece)])
                else:
                    losses, leftover = (x.detach() for x in self._by_sample(piece, offset))
                    leftovers.append(leftover)
            self._own(part, piece).copy_(losses[: piece.size])
        if len(leftovers) > 1 and (left := torch.stack(leftovers)).max() - left.min() > 1e-3 * samples.abs().max():
            raise NotSeparable("a part of it that belongs to no sample changes from batch to batch")
        samples = self.ranks.sum(samples)
        return Scores(torch.stack([part.mean() for part in samples.split(totals)]), samples.mean(), samples)

    def _own(self, values: Tensor, piece: Piece) -> Tensor:
        """Cut this process's samples out of one value per sample of `piece`."""
        start = sum(piece.sizes[: self.ranks.rank])
        return values[start : start + piece.size]

    def gradient(self, pieces: Sequence[Piece], offset: Tensor | None = None, consume: bool = False) -> Tensor:
        """Return the mean loss's gradient over `pieces` at W + offset. With `consume`, it may overwrite `offset`."""
        total = batches.count_of(pieces)
        losses = (self.loss(piece, offset) * (piece.size / total) for piece in pieces)
        if consume and offset is not None and len(pieces) == 1:
            return self._backward([next(losses)], offset.zero_())
        return self._backward(losses)

    def weighted_gradient(self, pieces: Sequence[Piece], weights: Tensor) -> Tensor:
        """Return Σ wᵢ∇ℓᵢ, for weights in the order of `Scores.samples`."""

        def objectives() -> Any:
            for piece, part in zip(pieces, weights.split([piece.total for piece in pieces]), strict=True):
                own = self._own(part, piece)
                if self.recipe.method == "loop":
                    for index, single in enumerate(self._singles(piece)):
                        yield self.loss(single) * (own[index] if index < piece.size else 0.0)
                else:
                    yield self._by_sample(piece)[0][: piece.size] @ own

        return self._backward(objectives())

    def _backward(self, objectives: Iterable[Tensor], gradient: Tensor | None = None) -> Tensor:
        """Sum the gradients of `objectives` over passes and processes, into the zero vector `gradient` if it is given.

        `backward` is used since `autograd.grad` silently misses parameters under FSDP or reentrant checkpointing.
        """
        space = self.space
        if gradient is None:
            gradient = space.zeros().to(torch.promote_types(space.dtype, self.sandbox.dtype))
        slots = list(zip(self.sandbox.parameters, space.parameters, space.split(gradient), strict=True))
        for objective in objectives:
            # Like Lightning, this drops any gradients that the step itself left, as an adversarial attack does.
            for p, original, part in slots:
                in_place = not space.sharded and p.requires_grad and p.dtype == part.dtype and p.is_contiguous()
                original.grad, p.grad = None, part if in_place else None
            if objective.requires_grad:
                (objective * self.ranks.size if space.sharded else objective).backward()  # FSDP takes the mean
            elif objective.isnan():
                gradient.fill_(torch.nan)
            self.sandbox.reshard()
            for p, original, part in slots:
                for leaf in (p,) if p is original else (p, original):
                    if leaf.grad is not None and leaf.grad is not part:
                        part += dense(leaf.grad)
                    leaf.grad = None
        return gradient if space.sharded else self.ranks.sum(gradient)
