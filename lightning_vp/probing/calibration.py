"""Finds out by trial how a module's loss can be probed, and checks that its split by sample is the true one."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_vp.core.devices import wide
from lightning_vp.probing import bounds
from lightning_vp.probing.passes import Passes
from lightning_vp.probing.pieces import Piece, lined_up
from lightning_vp.probing.terms import NotSeparable, Split
from lightning_vp.probing.work import Work

_TOLERANCE = 1e-3
#: Steps keep a divisor above zero by adding a little to it.
_DIVISOR_TOLERANCE = 0.02
_LOOPED_SAMPLES = 16
#: Where a pass takes more floating-point operations than this, the trials run on a few rows.
_LARGE_PASS, _TRIED_ROWS = 5e8, 4


def _close(a: Tensor, b: Tensor, scale: Tensor, tolerance: float) -> bool:
    return a.shape == b.shape and bool(((a - b).abs() <= tolerance * scale).all())


def _obstacle(passes: Passes, trial: Callable[[], object]) -> str | None:
    """Run a trial on all processes. Return why it failed on any of them, or None."""
    try:
        with passes.ranks.together():
            trial()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return str(error) if isinstance(error, NotSeparable) else f"{type(error).__name__}: {error}"
    return None


class Trial(NamedTuple):
    """The batch that the trials run on, its loss, the rows that a cut keeps, and whether all losses are finite."""

    piece: Piece
    loss: Tensor
    few: range
    finite: bool


def survey(passes: Passes, piece: Piece) -> Trial:
    """Count a pass over a training batch, and see whether it can be cut. Raises if the loss cannot be run at all."""
    recipe, ranks = passes.recipe, passes.ranks
    recipe.summed = False
    loss = _counted_loss(passes, piece)
    finite = all(ranks.gather(bool(loss.isfinite())))
    assert recipe.work is not None
    large, smallest = any(ranks.gather(recipe.work.forward.flops > _LARGE_PASS)), min(piece.sizes)
    few = range(max(min(smallest // 2, _TRIED_ROWS if large else _LOOPED_SAMPLES), 1))
    if finite and smallest > 1:
        recipe.sliceable = recipe.sliceable and _obstacle(passes, partial(_check_cut, passes, piece, few, loss)) is None
    if large and finite and recipe.sliceable and len(few) == _TRIED_ROWS:
        part, few = lined_up([piece.taking(few)], ranks)[0], range(_TRIED_ROWS // 2)
        piece = dataclasses.replace(part, key=piece.key)
        loss = passes.loss(piece).detach()
    recipe.work.state = passes.sandbox.extent
    return Trial(piece, loss, few, finite)


def choose(passes: Passes, trial: Trial, supplied: bool) -> None:
    """Fill in the rest of `passes.recipe`."""
    recipe, (piece, loss, few, finite), smallest = passes.recipe, trial, min(trial.piece.sizes)
    if recipe.rounds:  # the survey ran in another precision
        loss = passes.loss(piece).detach()

    def without_graph() -> None:
        with torch.no_grad():
            value = passes.loss(piece)
        if finite and not _close(value, loss, loss.abs(), max(_TOLERANCE, passes.spacing)):
            raise NotSeparable

    recipe.needs_grad = _obstacle(passes, without_graph) is not None
    half = piece.taking(few) if recipe.sliceable else piece
    recipe.settled = finite
    if supplied:
        recipe.method = "given"
    elif recipe.batch_size == 1:
        recipe.method = "loop"
    elif not finite or smallest < 2:
        recipe.method, recipe.obstacle, recipe.settled = None, "", False
    else:
        _choose_method(passes, piece, half, loss)


def _counted_loss(passes: Passes, piece: Piece) -> Tensor:
    if passes.recipe.work is not None:
        return passes.loss(piece).detach()
    batch, work = passes.begin(piece), Work()
    with work.counting():
        loss = passes.run(batch, piece)
    passes.recipe.work, passes.recipe.rounds = work, any(passes.ranks.gather(work.spacing > 0))
    return wide(loss.detach()).mean()


def _check_cut(passes: Passes, piece: Piece, few: range, loss: Tensor) -> None:
    """Raise unless the step runs on part of a batch and notices the cut, which an opaque batch object escapes."""
    part, passes.wary = piece.taking(few), True
    try:
        cut_loss = passes.loss(part).detach()
        points_into_itself = _points_into_itself(passes, piece)
    finally:
        passes.wary = False
    if points_into_itself or not cut_loss.isfinite():
        raise NotSeparable
    if all(passes.ranks.gather(_close(cut_loss, loss, loss.abs(), 1e-6))):  # as they also are at some initialisations
        cut, whole = (passes.gradient([x]) for x in (part, piece.taking(range(piece.size))))
        if passes.space.norm(cut - whole) < 1e-5 * passes.space.norm(whole):
            raise NotSeparable


def _points_into_itself(passes: Passes, piece: Piece) -> bool:
    """Say whether the batch holds numbers of its own rows, such as a permutation, which no cut would keep true."""
    try:
        with passes.ranks.together():
            rows = bounds.extreme_rows(piece) or [0]
            passes.loss(piece.taking(rows * (2 if len(rows) == 1 and piece.rows > 2 else 1)))
    except Exception as error:  # the step may refuse so few rows for other reasons
        return any(passes.ranks.gather(isinstance(error, bounds.OutOfRange)))
    return False


def _choose_method(passes: Passes, piece: Piece, half: Piece, loss: Tensor) -> None:
    recipe = passes.recipe
    reseeded = passes.loss(dataclasses.replace(piece, key=("another seed",))).detach()
    random = any(passes.ranks.gather(not _close(reseeded, loss, loss.abs(), 1e-6)))
    obstacles = []
    for method in ("batch-major", "time-major"):
        obstacles.append(_obstacle(passes, partial(_check_terms, passes, piece, half, method == "time-major", random)))
        if obstacles[-1] is None:
            recipe.method = method
            with torch.no_grad():
                trial = partial(passes.split, piece, method == "time-major")
                recipe.direct = not recipe.needs_grad and _obstacle(passes, trial) is None
            return
    looped = recipe.sliceable and not random and _obstacle(passes, partial(_check_loop, passes, piece, half)) is None
    recipe.method, recipe.obstacle = "loop" if looped else None, str(obstacles[0])


def _check_terms(passes: Passes, piece: Piece, half: Piece, time_major: bool, random: bool) -> None:
    """Raise unless the recorded terms give each sample its own loss.

    Every pass is made before any verdict, so that the processes stay in lockstep.
    """
    recipe, size = passes.recipe, piece.size
    loose, tight = (max(tolerance, passes.spacing) for tolerance in (_TOLERANCE, 1e-5))
    kept = list(range(size // 2, size))
    order = [*range(1, size), 0]

    def split(part: Piece) -> Split:
        return passes.split(part, time_major).detached()

    whole, replaced = split(piece), split(piece.taking([size - 1] * (size // 2) + kept))
    rows = whole.rows
    rolled = rows[:, order] if random else split(piece.taking(order)).rows
    summed = False
    if recipe.sliceable:
        few, twice = (split(part) for part in (half, half.taking([*range(half.size)] * 2)))
        same_factor = twice.coefficients.abs().sum() > 0.99 * few.coefficients.abs().sum()
        summed = bool(same_factor and twice.shares.abs().sum() > 1.4 * few.shares.abs().sum())

    row_scale = rows.abs().amax(1, keepdim=True)
    if not _close(rolled, rows[:, order], row_scale, loose):
        raise NotSeparable("its values do not follow the samples when the batch is reordered")
    before, after = rows[:, kept], replaced.rows[:, kept]
    # A normaliser over the batch may rescale the samples that were kept, but only all alike.
    ratio = ((before * after).sum(1) / before.square().sum(1)).nan_to_num(1.0)[:, None]
    if not _close(after, before * ratio, row_scale * ratio.abs(), loose):
        raise NotSeparable("one sample's loss depends on the other samples in the batch")
    if not _close(whole.leftover, replaced.leftover, whole.shares.abs().sum() + whole.loss.abs(), tight):
        raise NotSeparable("it is not a weighted sum of terms that each belong to one sample")
    tolerance = _DIVISOR_TOLERANCE if whole.weights else loose
    if not _close(replaced.multipliers * ratio[:, 0], whole.multipliers, whole.multipliers.abs(), tolerance):
        raise NotSeparable("it is scaled by something that depends on the batch, and not by a sum over its samples")
    informative = bool(
        (rows.amax(1) - rows.amin(1) > max(10 * _TOLERANCE, 3 * loose) * row_scale[:, 0])[whole.coefficients != 0].any()
    )
    verdicts = passes.ranks.gather((summed, informative))
    recipe.summed, recipe.settled = verdicts[0][0], all(informative for _, informative in verdicts)


def _check_loop(passes: Passes, piece: Piece, half: Piece) -> None:
    """Raise unless the samples, run one at a time, give the batch's loss as their mean or their sum."""
    group = piece.taking(range(2 * half.size))
    loss = passes.loss(group).detach()
    singles = torch.stack([passes.loss(group.taking([index])).detach() for index in range(group.size)])
    scale, tight = singles.abs().mean(), max(1e-5, passes.spacing)
    summed = not _close(singles.mean(), loss, scale, tight)
    if summed and not _close(singles.sum(), loss, scale * group.size, tight):
        raise NotSeparable
    verdicts = passes.ranks.gather((summed, bool(singles.std() > 10 * _TOLERANCE * scale)))
    passes.recipe.summed, passes.recipe.settled = verdicts[0][0], all(informative for _, informative in verdicts)
