"""Forward and backward passes inside a sandbox, reduced over processes."""

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from lightning_vp.core import ratios
from lightning_vp.core.devices import on_host, sent, wide
from lightning_vp.core.randomness import seed_for
from lightning_vp.core.ranks import Ranks
from lightning_vp.core.space import dense
from lightning_vp.probing import batches, bounds, environment, internals, rounding
from lightning_vp.probing.pieces import Piece, count_of
from lightning_vp.probing.sandbox import Mode, Sandbox, Subject
from lightning_vp.probing.terms import NotSeparable, Split, TermRecorder
from lightning_vp.probing.work import Work

LossFunction = Callable[[Any, Any], Tensor]


@dataclass
class Recipe:
    """How to get losses out of one module. `calibration` finds it out by trial.

    Attributes:
        batch_size: the samples in a training batch on one process.
        method: how `training_step` is split by sample, or None if it cannot be, for the reason in `obstacle`.
        summed: whether the step sums over its samples where most take the mean.
        sliceable: whether the step runs on part of a batch.
        needs_grad: whether the step needs autograd even for its value.
        direct: whether the loss is one reduction, so that it can be split without a graph.
        rounds: whether training computes in anything coarser than float32.
        widens: whether the step runs in float32 too.
        floor: the spacing of the coarsest numbers that are left in passes at perturbed weights, or 0.
        work: what a pass over a full batch takes, once that has been counted.
        trials: what the trials so far have taken, in such passes.
        settled: whether the trial could have shown a wrong split. Equal losses, as at some initialisations, cannot.
    """

    batch_size: int
    eval_mode: Mode = "eval"
    method: Literal["given", "batch-major", "time-major", "loop"] | None = None
    obstacle: str = ""
    summed: bool = False
    sliceable: bool = True
    needs_grad: bool = False
    direct: bool = False
    settled: bool = False
    rounds: bool = False
    widens: bool = True
    floor: float = 0.0
    work: Work | None = None
    trials: float = 0.0

    @property
    def splits(self) -> bool:
        """Whether one pass gives each sample's loss."""
        return self.method not in (None, "loop")


@dataclass(frozen=True)
class Scores:
    """The losses of some pieces: one mean for each piece, and one loss for each sample where they can be had.

    They are in float64, on the host.

    Attributes:
        pieces: those for which the step gave a loss. The others are left out.
        parts: what `samples` are made of, as `core.ratios` has it.
    """

    pieces: list[Piece]
    means: Tensor
    mean: Tensor
    samples: Tensor | None = None
    parts: Tensor | None = None

    @cached_property
    def uneven(self) -> bool:
        """Whether the loss is a ratio in which samples differ in weight."""
        return self.parts is not None and bool((self.parts[2::2] != self.parts[2::2, :1]).any())

    def beside(self, reference: "Scores") -> Tensor | None:
        """Return the samples' losses on the scale of another set's, so that the two can be ranked together."""
        if self.parts is None or reference.parts is None or len(self.parts) != len(reference.parts):
            return self.samples
        return ratios.sample_losses(self.parts, reference.parts)


@cache
def _takes_index(training_step: Callable[..., Any]) -> bool:
    parameters = inspect.signature(training_step).parameters.values()
    return len(parameters) > 2 or any(p.kind is p.VAR_POSITIONAL for p in parameters)


def loss_in(output: Any) -> Tensor | None:
    """Return the loss in what `training_step` returned, if it holds one."""
    loss = output.get("loss") if isinstance(output, Mapping) else output
    return loss.reshape(()) if isinstance(loss, Tensor) and loss.ndim else loss


def step_loss(module: LightningModule, batch: Any, batch_index: int, loss_fn: LossFunction | None) -> Tensor | None:
    """Return the per-sample losses of `loss_fn`, or else the loss of `training_step`."""
    if loss_fn is not None:
        return loss_fn(module, batch)
    return loss_in(module.training_step(batch, *[batch_index] * _takes_index(type(module).training_step)))


class Passes:
    """The loss and its gradient as pure functions of the weights. A piece gets the same dropout masks in every pass.

    Args:
        seeds: of the random streams, for an update's own batches and for those of a sample.

    Attributes:
        lossless: the keys of the pieces for which the step returned None. Their loss is NaN.
        rows: how many it has run the step on.
        wary: whether the step's indices are checked before they reach the device, as for a batch of an untried kind.
        dither: a seed with which the step's coarse results are rounded afresh, or None.
    """

    def __init__(
        self,
        subject: Subject,
        sandbox: Sandbox,
        recipe: Recipe,
        ranks: Ranks,
        seeds: tuple[int, int],
        on_pass: Callable[[], None],
    ) -> None:
        self.space, self.sandbox, self.recipe, self.ranks = subject.space, sandbox, recipe, ranks
        self._subject, self._seeds, self._on_pass = subject, seeds, on_pass
        self.lossless: set[object] = set()
        self.wary = False
        self.rows = 0
        self.dither: int | None = None
        self._loss_spacing = 0.0

    @property
    def spacing(self) -> float:
        """That of the coarsest numbers in these passes, or 0."""
        return self.recipe.floor if self.sandbox.dtype or not self.recipe.work else self.recipe.work.spacing

    def placed(self, piece: Piece, offset: Tensor | None = None, sign: float = 1.0) -> Any:
        """Return what `begin` does. Until the next pass, the caller may run the module itself."""
        batch = self.begin(piece, offset, sign)
        self.sandbox.expose()
        return batch

    def begin(self, piece: Piece, offset: Tensor | None = None, sign: float = 1.0) -> Any:
        """Rewind the sandbox to the weights W + sign·offset, and return a copy of the piece's batch on the device."""
        self._on_pass()
        self.sandbox.rewind(seed_for(self._seeds[piece.index is None], piece.key, self.ranks.rank), offset, sign)
        return self.transferred(piece)

    def transferred(self, piece: Piece) -> Any:
        """Return a copy of the piece's batch on the device."""
        stage, dtype = self._subject.stage, self.sandbox.batch_dtype
        device, hooks = stage.trainer.strategy.root_device, self.sandbox.has_transfer_hooks
        if piece.placed:
            return batches.clone(piece.data, dtype, device, piece.stays)
        batch = batches.clone(piece.data, dtype)
        batch = batch if dtype else stage.trainer.precision_plugin.convert_input(batch)
        if device.type == "cpu" and not hooks:
            return batch
        with stage.running("validate"), self.sandbox.watching():  # or the hooks would augment it
            batch = internals.transfer(stage.trainer, batch)
        return batches.clone(batch, dtype) if hooks else batch

    def run(self, batch: Any, piece: Piece) -> Tensor:
        """Return what the step or the supplied loss makes of the piece's placed batch."""
        subject, self.rows = self._subject, self.rows + piece.rows
        index = (subject.stage.batch_index or 0) if piece.index is None else piece.index
        roll_calls = self.ranks.size > 1 and not self.space.sharded
        with (
            environment.roll_calls(self.ranks) if roll_calls else nullcontext(),
            self.sandbox.running(),
            bounds.checked() if self.wary else nullcontext(),
            nullcontext() if self.dither is None else rounding.dithered(self.dither),
        ):
            result = step_loss(subject.module, batch, index, subject.loss_fn)
        self.sandbox.check_modes()
        if result is None:
            self.lossless.add(piece.key)
            return torch.full((piece.rows,) if subject.loss_fn else (), torch.nan, device=self.space.device)
        if subject.loss_fn is not None and (not isinstance(result, Tensor) or result.shape != (piece.rows,)):
            got = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
            raise ValueError(
                f"it must return one loss per sample, in shape ({piece.rows},), but returned {got}. Compute the loss "
                "with `reduction='none'`, and average over any other axes"
            )
        self._loss_spacing = rounding.spacing("", result)
        return result.to(self.space.device)

    def loss(self, piece: Piece, offset: Tensor | None = None, sign: float = 1.0) -> Tensor:
        """Return this process's mean loss per sample."""
        if 0 < piece.size < piece.rows and self.recipe.splits:
            return ratios.sample_losses(self._parts(piece, offset, sign)[0][:, : piece.size]).mean()
        result = _plain(self.run(self.begin(piece, offset, sign), piece))
        return result / piece.rows if self.recipe.summed else result.mean()

    def split(self, piece: Piece, time_major: bool, offset: Tensor | None = None, sign: float = 1.0) -> Split:
        """Run `training_step` and express its loss by sample."""
        batch = self.begin(piece, offset, sign)
        with TermRecorder() as recorder:
            loss = self.run(batch, piece)
        try:
            with self.sandbox.running():
                split = recorder.split(loss, piece.rows, time_major)
            weights = {k: _plain(x) for k, x in split.weights.items()}
            return Split(_plain(split.loss), _plain(split.rows), _plain(split.coefficients), weights)
        except NotSeparable:
            if not loss.isnan():
                raise
        loss = _plain(loss)
        return Split(loss, loss.expand(1, piece.rows), loss.expand(1), {})

    def _parts(self, piece: Piece, offset: Tensor | None = None, sign: float = 1.0) -> tuple[Tensor, Tensor]:
        """Return one pass's losses as `core.ratios` has them, and what in them is no sample's, such as a penalty."""
        if self.recipe.method == "given":
            losses = _plain(self.run(self.begin(piece, offset, sign), piece))
            return losses[None], losses.new_zeros(())
        split = self.split(piece, self.recipe.method == "time-major", offset, sign)
        shares = split.coefficients[:, None] * split.rows
        leftover = torch.where(shares.sum().isfinite(), split.leftover, 0.0)  # one NaN must not spread
        if self._loss_spacing:  # what is left over may be nothing but the loss's own last digit
            leftover = leftover * (leftover.abs() > self._loss_spacing * split.loss.abs())
        if self.recipe.summed:
            shares, leftover = shares / piece.rows, leftover / self.recipe.batch_size
        plain = sum((share * piece.rows for k, share in enumerate(shares) if k not in split.weights), leftover)
        pairs = [part for k, weights in split.weights.items() for part in (shares[k] * weights.sum(), weights)]
        return torch.stack([plain.expand(piece.rows), *pairs]), leftover

    def _singles(self, piece: Piece) -> list[Piece]:
        """Return one piece per sample, with fillers so that every process has as many."""
        if not piece.placed:
            placed = Piece.placed_by_trainer(self.begin(piece), piece.rows)
            piece = dataclasses.replace(piece, data=placed.data, placed=True, stays=placed.stays)
        return [piece.taking([index % piece.rows]) for index in range(max(piece.sizes))]

    def mean_loss(self, piece: Piece, offset: Tensor | None = None, sign: float = 1.0) -> Tensor:
        """Return the mean loss over all processes' parts of `piece`, without a graph."""
        with torch.set_grad_enabled(self._needs_graph(by_sample=piece.size < piece.rows)):
            loss = self.loss(piece, offset, sign).detach()
        if self.ranks.size == 1:
            return loss
        return self.ranks.sum(loss * (piece.size / piece.total) if piece.size else torch.zeros_like(loss))

    def _needs_graph(self, by_sample: bool) -> bool:
        recipe = self.recipe
        return (
            recipe.needs_grad
            or self.dither is not None
            or (by_sample and str(recipe.method).endswith("major") and not recipe.direct)
        )

    def scores(self, pieces: Sequence[Piece], by_sample: bool, offset: Tensor | None = None) -> Scores:
        """Return the losses of `pieces`. Raises `NotSeparable` if the split that was calibrated no longer holds."""
        by_sample = by_sample and self.recipe.method is not None
        self.lossless.clear()
        results: list[Any] = [(self._losses if by_sample else self.mean_loss)(piece, offset) for piece in pieces]
        height = max((len(parts) for parts, _ in results), default=0) if by_sample else 0
        lossless, heights = zip(*self.ranks.gather((self.lossless, height)), strict=True)
        kept = [(p, result) for p, result in zip(pieces, results, strict=True) if all(p.key not in x for x in lossless)]
        if not kept:
            return Scores([], (nan := torch.tensor(torch.nan, dtype=torch.float64)).expand(0), nan)
        pieces, totals = [piece for piece, _ in kept], [piece.total for piece, _ in kept]
        if not by_sample:
            means = on_host(torch.stack([mean for _, mean in kept]))
            return Scores(pieces, means, means @ means.new_tensor(totals) / sum(totals))
        # The first row has each piece's losses on that piece's own scale, so that their mean is what the step returned.
        table = self.space.scalar(0.0).new_zeros(1 + max(heights), sum(totals))
        for (piece, (parts, _)), columns in zip(kept, table.split(totals, dim=1), strict=True):
            own, parts = self._own(columns, piece), parts[:, : piece.size]
            own[0], own[1 : 1 + len(parts)] = ratios.sample_losses(parts), parts
        left = torch.stack([leftover for _, (_, leftover) in kept])
        drift = left.max() - left.min() > max(1e-3, 2 * self.spacing) * table[0].abs().max()
        numbers = on_host(self.ranks.sum(torch.cat([table.flatten(), drift[None]])))
        if numbers[-1]:
            raise NotSeparable("a part of it that belongs to no sample changes from batch to batch")
        table = numbers[:-1].view(table.shape)
        means, samples = torch.stack([part.mean() for part in table[0].split(totals)]), ratios.sample_losses(table[1:])
        return Scores(pieces, means, samples.mean(), samples, table[1:])

    def _losses(self, piece: Piece, offset: Tensor | None) -> Any:
        with torch.set_grad_enabled(self._needs_graph(by_sample=True)):
            if self.recipe.method != "loop":
                return tuple(x.detach() for x in self._parts(piece, offset))
            losses = torch.stack([self.loss(single, offset).detach() for single in self._singles(piece)])
            return losses[None], losses.new_zeros(())

    def _own(self, values: Tensor, piece: Piece) -> Tensor:
        """Cut this process's samples out of one value per sample of `piece`."""
        start = sum(piece.sizes[: self.ranks.rank])
        return values[..., start : start + piece.size]

    def gradient(self, pieces: Sequence[Piece], offset: Tensor | None = None, consume: bool = False) -> Tensor:
        """Return the mean loss's gradient over `pieces` at W + offset. With `consume`, it may overwrite `offset`."""
        if not pieces:
            raise ValueError("There is no gradient without batches. A sample's `pieces` are empty until it has some.")
        total = count_of(pieces)
        losses = (self.loss(piece, offset) * (piece.size / total) for piece in pieces)
        if consume and offset is not None and (len(pieces) == 1 or self.sandbox.holds_weights):
            first = next(losses)
            with environment.temporarily(self.sandbox, "pinned", True):
                return self._backward(itertools.chain([first], losses), offset.zero_())
        return self._backward(losses)

    def weighted_gradient(self, scores: Scores, weights: Tensor) -> Tensor:
        """Return Σ wᵢ∇ℓᵢ, for weights in the order of `scores.samples`."""
        assert scores.parts is not None
        slopes = torch.autograd.functional.vjp(ratios.sample_losses, scores.parts, on_host(weights))[1]
        slopes = sent(slopes, self.space.device)

        def objectives() -> Any:
            pieces = scores.pieces
            for piece, columns in zip(pieces, slopes.split([piece.total for piece in pieces], dim=1), strict=True):
                own = self._own(columns, piece)
                if self.recipe.method == "loop":
                    for index, single in enumerate(self._singles(piece)):
                        yield self.loss(single) * (own[0, index] if index < piece.size else 0.0)
                else:
                    parts = self._parts(piece)[0][:, : piece.size]
                    yield (parts * own[: len(parts)]).sum()

        return self._backward(objectives())

    def _backward(self, objectives: Iterable[Tensor], gradient: Tensor | None = None) -> Tensor:
        """Sum the gradients of `objectives` over passes and processes, into the zero vector `gradient` if it is given.

        `backward` is used since `autograd.grad` silently misses parameters under FSDP or reentrant checkpointing.
        """
        space = self.space
        if gradient is None:
            gradient = space.zeros().to(torch.promote_types(space.dtype, self.sandbox.dtype or space.dtype))
        slots = list(zip(self.sandbox.parameters, space.parameters, space.split(gradient), strict=True))
        # Float16 gradients underflow unless they are scaled as training's are. A part of a batch needs some headroom.
        scaler = None if self.sandbox.dtype else getattr(self._subject.stage.trainer.precision_plugin, "scaler", None)
        scale = None if scaler is None else scaler.scale(space.scalar(1 / 16))
        for objective in objectives:
            # Like Lightning, this drops any gradients that the step itself left, as an adversarial attack does.
            for p, original, part in slots:
                in_place = not space.sharded and p.requires_grad and p.dtype == part.dtype and p.is_contiguous()
                original.grad, p.grad = None, part if in_place else None
            if objective.requires_grad:
                objective = objective * self.ranks.size if space.sharded else objective  # FSDP takes the mean
                with self.sandbox.watching():
                    (objective if scale is None else objective * scale).backward()
            elif objective.isnan():
                gradient.fill_(torch.nan)
            self.sandbox.reshard()
            for p, original, part in slots:
                for leaf in (p,) if p is original else (p, original):
                    if leaf.grad is not None and leaf.grad is not part:
                        part += dense(leaf.grad)
                    leaf.grad = None
        gradient = gradient if scale is None else gradient.div_(scale)
        return gradient if space.sharded else self.ranks.sum(gradient)


def _plain(losses: Tensor) -> Tensor:
    """Widen losses, and drop a subclass that they have from the batch. MONAI's would take them for images."""
    return wide(losses if type(losses) is Tensor else losses.as_subclass(Tensor))
