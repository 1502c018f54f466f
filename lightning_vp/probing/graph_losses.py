"""Reads each sample's loss from what training's own graph has saved for its backward pass. It runs nothing again."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_vp.probing.internals import saved_in

#: By the name of a loss's node: its kind, its function, and the setting that it saves.
_LOSSES: dict[str, tuple[str, Any, str]] = {
    "NllLossBackward0": ("cross-entropy", F.nll_loss, "ignore_index"),
    "NllLoss2DBackward0": ("cross-entropy", F.nll_loss, "ignore_index"),
    "BinaryCrossEntropyBackward0": ("binary cross-entropy", F.binary_cross_entropy, ""),
    "BinaryCrossEntropyWithLogitsBackward0": ("binary cross-entropy on logits", F.binary_cross_entropy_with_logits, ""),
    "MseLossBackward0": ("squared error", F.mse_loss, ""),
    "HuberLossBackward0": ("Huber loss", F.huber_loss, "delta"),
    "SmoothL1LossBackward0": ("smooth L1 loss", F.smooth_l1_loss, "beta"),
}
_FUNCTIONS = {kind: (function, key) for kind, function, key in _LOSSES.values()}
_RESIDUALS = {"AbsBackward0": "absolute error", "PowBackward0": "squared error"}
_SOFT, HANDED = "soft cross-entropy", "losses that the step returns"
_REDUCTIONS = {f"{name}Backward{k}" for name in ("Mean", "Sum") for k in (0, 1)}
_SUMS = {f"{name}Backward{k}" for name in ("Add", "Sub") for k in (0, 1)}
#: These keep the elements in their order. The last two hand several tensors through.
_PASSING = {f"{name}Backward0" for name in ("View", "UnsafeView", "Squeeze", "Clone", "ToCopy", "Neg", "Sqrt")}
_PASSING |= {"SqueezeBackward1", "_DDPSinkBackward", "BackwardHookFunctionBackward"}
#: For each input of a node, the saved value that scales it.
_SCALING = {"MulBackward0": ("other", "self"), "MaskedFillBackward0": ("mask",)}
_SCALING |= dict.fromkeys(("MulBackward1", "DivBackward0", "DivBackward1"), ("other",))
_MOST_NODES, _SUM = 2000, 2
#: With more classes a margin would cost too much. More numbers than the second are worked out at once, and not copied.
_CLASSES, _COPIED, _WORKED = 128, 1 << 13, "worked out: "


class Term(NamedTuple):
    """One loss function that a batch's loss is a sum of.

    Attributes:
        masks: weights of its elements.
        factors, divisors: what scales it beside the other terms.
        summed: whether its elements were summed, where most are averaged.
    """

    kind: str
    output: Tensor
    target: Tensor | None = None
    setting: float = 0
    class_weights: Tensor | None = None
    masks: tuple[Tensor, ...] = ()
    factors: tuple[Any, ...] = ()
    divisors: tuple[Any, ...] = ()
    summed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        """That of its elements."""
        shape = tuple(self.output.shape)
        return shape[:1] + shape[2:] if self.kind in ("cross-entropy", _SOFT) else shape

    def classifies(self, rows: int) -> bool:
        """Say whether a sample's loss is minus the logarithm of one probability."""
        return math.prod(self.shape) == rows and "entropy" in self.kind

    def kept(self, rows: int) -> "Term":
        """Return it with small tensors of its own, so that none of training's stays alive."""
        kind, output, target, factors = self.kind, self.output, self.target, self.factors
        if kind == "cross-entropy" and target is not None and (target.numel() != rows or output.shape[1] > _CLASSES):
            output = output.gather(1, target.long().clamp(0, output.shape[1] - 1).unsqueeze(1))
        elif kind != "cross-entropy" and output.numel() > _COPIED:
            output = _elements(self, output[None], None if target is None else target[None], None)[0][0]
            kind, target = _WORKED + kind, None
            if not self.masks and output.ndim > 1 and len(output) == rows != output.shape[1]:
                output, factors = output.flatten(1).mean(1), factors + (output.numel() / rows,) * self.summed
        else:
            output = output.clone()
        target, scales = target if target is None else target.clone(), (self.masks, factors, self.divisors)
        masks, factors, divisors = map(_copies, scales) if any(scales) else scales
        return Term(kind, output, target, self.setting, self.class_weights, masks, factors, divisors, self.summed)

    @property
    def form(self) -> tuple[Any, ...]:
        """What must be equal for the terms of several batches to be worked out at once."""
        parts = (self.output, self.target, self.class_weights, *self.masks, 0, *self.factors, 0, *self.divisors)
        return (
            self.kind,
            self.setting,
            self.summed,
            *[(x.shape, x.is_cpu) if type(x) is Tensor else type(x) for x in parts],
        )


def _copies(values: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple([x.clone() if isinstance(x, Tensor) else x for x in values])


def _loss_nodes(loss: Tensor) -> list[tuple[Any, str, tuple[Any, ...], bool]]:
    """Return the nodes that `loss` is linear in, each with its name, what scales it, and whether it was summed."""
    found: list[Any] = []
    pending: list[Any] = [(loss.grad_fn, 0, (), False, False)]
    for node, place, scales, reduced, summed in pending:
        if len(pending) > _MOST_NODES:
            return []
        name = type(node).__name__
        if name in _LOSSES or name in _RESIDUALS or name == "LogSoftmaxBackward0":
            found.append((node, name, scales, summed))
        elif name in _SCALING:
            for edge, key in zip(node.next_functions, _SCALING[name], strict=False):
                if edge[0] is not None:
                    pending.append((*edge, (*scales, (node, key, name[0] == "D", reduced)), reduced, summed))
        elif name in _SUMS or name in _PASSING or name in _REDUCTIONS:
            edges = node.next_functions[slice(None) if name in _SUMS else slice(place, place + 1)]
            pending += [(*x, scales, reduced or name in _REDUCTIONS, summed or name == "SumBackward0") for x in edges]
    return found


def _term(node: Any, name: str, scales: tuple[Any, ...], summed: bool, alone: bool) -> Term | None:
    masks, factors, divisors = list[Tensor](), list[Any](), list[Any]()
    for source, key, divides, reduced in scales:
        if reduced or not alone:
            value = saved_in(source, key)
            if key == "mask" or (isinstance(value, Tensor) and value.ndim and (reduced or value.numel() > 1)):
                masks += [] if divides else [~value if key == "mask" else value]
            elif not alone:
                (divisors if divides else factors).append(value)
    target, setting, weights = None, 0, None
    if name in _LOSSES:
        kind, _, key = _LOSSES[name]
        output, target, setting = saved_in(node, "self"), saved_in(node, "target"), saved_in(node, key) if key else 0
        weights, summed = saved_in(node, "weight"), summed or (not alone and saved_in(node, "reduction") == _SUM)
        if weights is not None and kind != "cross-entropy":
            masks, weights = [*masks, weights], None
    elif name in _RESIDUALS:
        source = node.next_functions[0][0]
        if type(source).__name__ != "SubBackward0" or saved_in(node, "exponent") not in (None, 2):
            return None
        if any(hasattr(x, "variable") for x, _ in source.next_functions):  # a penalty on the weights
            return None
        kind, output = _RESIDUALS[name], saved_in(node, "self")
    else:
        kind, output = _SOFT, saved_in(node, "result")
        axis = (saved_in(node, "dim") + 2**63) % 2**64 - 2**63  # a negative one comes back unsigned
        target = next((x.movedim(axis, 1) for x in reversed(masks) if x.shape == output.shape), None)
        masks, output = [x for x in masks if x.ndim < output.ndim], output.movedim(axis, 1)
        factors += [output.shape[1]] * (target is None)  # label smoothing sums over the classes
    return Term(kind, output, target, setting, weights, tuple(masks), tuple(factors), tuple(divisors), summed)


def terms_of(loss: Tensor, rows: int) -> list[Term]:
    """Return the terms of `loss` that may belong to a batch of `rows`. They share memory with training's tensors."""
    found = _loss_nodes(loss)
    try:
        terms = [term for x in found if (term := _term(*x, alone=len(found) == 1))]
    except (LookupError, RuntimeError):
        return []
    if len(terms) == 1 and terms[0].target is not None and terms[0].target.shape[:1] == (rows,):
        return terms
    terms = [x for x in terms if (shape := x.shape) and 0 not in shape and (shape[0] % rows == 0 or rows in shape[:2])]
    if any(x.target is not None for x in terms):
        return [x for x in terms if x.target is not None or x.kind == _SOFT]
    return [x for x in terms if x.kind != _SOFT and rows in x.shape[:2]]


def by_row(x: Tensor, rows: int, time_major: bool) -> Tensor:
    """Arrange some batches' elements as (batch, row, element). An order that the shape rules out is not taken."""
    if x.ndim > 2 and x.shape[2] == rows and (time_major or x.shape[1] % rows):
        x = x.transpose(1, 2)
    elif time_major:
        x = x.unflatten(1, (-1, rows)).transpose(1, 2)
    return x.reshape(len(x), rows, -1)


class Visits(NamedTuple):
    """Some batches' samples, in tensors of shape (batch, row).

    Attributes:
        weights: the total weight of its elements, which is 0 if all are ignored.
        margins, labels: if a sample has one class, by how much its logit exceeds the largest other, and that class.
    """

    losses: Tensor
    weights: Tensor
    margins: Tensor | None
    labels: Tensor | None


def _stacked(values: Sequence[Any]) -> Any:
    if not isinstance(values[0], Tensor):
        return None if values[0] is None else torch.tensor(values)
    return values[0][None] if len(values) == 1 else torch.stack(list(values))


def _elements(term: Term, output: Tensor, target: Any, class_weights: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Return the losses of a term's elements, and their weights if they have any."""
    if term.kind == "cross-entropy":
        weights = target != term.setting
        classes = target.long() * weights
        if class_weights is not None:
            weights = weights * class_weights.gather(1, classes.flatten(1)).view_as(classes)
        own = output if output.shape[2] == 1 else output.gather(2, classes.unsqueeze(2))
        return -own.squeeze(2).float(), weights
    if term.kind == _SOFT:
        return -(output.mean(2) if target is None else (output * target).sum(2)).float(), None
    if term.kind == HANDED or term.kind.startswith(_WORKED):
        return output.float(), None
    if target is None:
        return output.float().square() if term.kind == "squared error" else output.float().abs(), None
    function, key = _FUNCTIONS[term.kind]
    return function(output.float(), target.float(), reduction="none", **{key: term.setting} if key else {}), None


def visits_of(batches: Sequence[Sequence[Term]], rows: int, time_major: bool) -> Visits:
    """Work out the losses of batches of one form: each term's mean over a sample, and the terms' weighted mean."""
    means, scales, totals, margins, labels = [], [], [], None, None
    labelled = [x for x in batches[0] if x.kind == "cross-entropy"]
    for same in zip(*batches, strict=True):
        term = same[0]
        output, target, class_weights = (_stacked([x[k] for x in same]) for k in (1, 2, 4))
        losses, weights = _elements(term, output, target, class_weights)
        for mask in map(_stacked, zip(*(x.masks for x in same), strict=True)):
            if mask.numel() == losses.numel():
                mask = mask.reshape(losses.shape)
            elif 2 < mask.ndim <= losses.ndim and all(
                a in (1, b) for a, b in zip(mask.shape, losses.shape, strict=False)
            ):
                mask = mask.reshape(*mask.shape, *[1] * (losses.ndim - mask.ndim)).expand_as(losses)
            else:  # weights of whole samples or of classes
                continue
            weights = mask if weights is None else weights * mask
        if weights is None:
            means.append(by_row(losses, rows, time_major).mean(2))
            totals.append(torch.full_like(means[-1], losses[0].numel() / rows))
        else:
            totals.append(by_row(weights := weights.float(), rows, time_major).sum(2))
            sums = by_row(torch.where(weights == 0, 0.0, losses * weights), rows, time_major).sum(2)
            means.append(sums / totals[-1].clamp(min=1e-30))
        if len(batches[0]) > 1:
            scale = totals[-1].sum(1, keepdim=True) if term.summed else losses.new_ones(())
            for power, numbers in ((1, [x.factors for x in same]), (-1, [x.divisors for x in same])):
                for factor in map(_stacked, zip(*numbers, strict=True)):
                    scale = scale * factor.float().reshape(-1, 1).to(losses.device, non_blocking=True).abs() ** power
            scales.append(scale)
        if len(labelled) == 1 and term is labelled[0] and math.prod(term.shape) == rows:
            labels, scores = (target.long() * (weights != 0)).view(-1, rows), output.reshape(len(same), rows, -1)
        if labels is not None and term is labelled[0] and scores.shape[2] > 1:
            margins = -losses.view(-1, rows) - scores.scatter(2, labels[..., None], -math.inf).amax(2).float()
    if not scales:
        return Visits(means[0], totals[0], margins, labels)
    mean: Any = sum(map(torch.mul, means, scales)) / sum(scales)
    return Visits(mean, torch.stack(totals).sum(0), margins, labels)
