"""Recovers per-sample losses from a step that returns only their reduction."""

import dataclasses
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_vp.core.devices import wide, widest
from lightning_vp.probing import internals

_MEANS = {torch.mean, Tensor.mean}
_REDUCTIONS = _MEANS | {torch.sum, Tensor.sum}
_DIVISIONS = {torch.div, torch.true_divide, Tensor.div, Tensor.div_, Tensor.__truediv__, Tensor.__itruediv__}
_RECIPROCALS = {torch.reciprocal, Tensor.reciprocal, Tensor.__rtruediv__}
_READS = {Tensor.item, Tensor.__int__, Tensor.__float__}
_SELECTIONS = {Tensor.__getitem__, Tensor.masked_select, torch.masked_select}
#: These divide by the total class weight of the targets that are not ignored.
_WEIGHTED = {F.cross_entropy, F.nll_loss}


def graph_nodes(output: Tensor, stop_at: Collection[Any] = ()) -> Iterator[Any]:
    """Yield the autograd nodes that `output` depends on, going no further back than those in `stop_at`."""
    pending, seen = [output.grad_fn], {None, output.grad_fn}
    while pending and pending[-1] is not None:
        node: Any = pending.pop()
        yield node
        if node not in stop_at:
            earlier = {source for source, _ in node.next_functions} - seen
            seen |= earlier
            pending += earlier


@dataclass(frozen=True)
class Split:
    """A batch's loss as Σ_k coefficients_k·Σ_i rows_ki, plus whatever is left over.

    Attributes:
        weights: for each term that is a ratio, as with padding or class weights, each sample's part of the divisor.
    """

    loss: Tensor
    rows: Tensor
    coefficients: Tensor
    weights: dict[int, Tensor]

    @property
    def shares(self) -> Tensor:
        """What each sample adds to the loss."""
        return self.coefficients @ self.rows

    @property
    def leftover(self) -> Tensor:
        """The part of the loss that belongs to no sample."""
        return self.loss - self.shares.sum()

    def detached(self) -> "Split":
        """Return it without its graph."""
        return dataclasses.replace(self, loss=self.loss.detach(), rows=self.rows.detach())

    @property
    def multipliers(self) -> Tensor:
        """The coefficients without the divisors of the ratios. They are the same for every batch of one size."""
        return torch.stack(
            [c * self.weights[k].sum() if k in self.weights else c for k, c in enumerate(self.coefficients)]
        )


class _Reduced(NamedTuple):
    """What a reduction summed, the factor on that sum, and each element's weight if it divides by their total."""

    elements: Tensor
    factor: Tensor | float
    weights: Tensor | None = None


@dataclass
class _Term:
    """A reduction to one number that the step made, and what was counted for any total that the step divides it by."""

    value: Tensor
    reduced: Callable[[], _Reduced]
    counted: Callable[[], _Reduced] | None


def _reduced(elements: Tensor, mean: bool) -> _Reduced:
    return _Reduced(elements, 1 / (elements.numel() or torch.nan) if mean else 1.0)


def _unselected(reduced: Callable[[], _Reduced], mask: Tensor) -> _Reduced:
    """Put elements that `mask` picked back in their places, with zeros between them."""
    elements, factor, weights = reduced()

    def spread(picked: Tensor) -> Tensor:
        return picked.new_zeros(*mask.shape, *picked.shape[1:]).index_put((mask,), picked)

    if weights is None and factor != 1:  # a mean over what was picked
        weights = torch.ones_like(elements)
    return _Reduced(spread(elements), factor, None if weights is None else spread(weights))


def _unreduced(func: Any, args: Any, kwargs: dict[str, Any]) -> _Reduced:
    elements = func(*args, **{**kwargs, "reduction": "none"})
    if kwargs["reduction"] == "batchmean":
        return _Reduced(elements, 1 / len(elements))
    if kwargs["reduction"] == "mean" and func in _WEIGHTED and not args[1].is_floating_point():
        counted, classes = args[1] != kwargs["ignore_index"], kwargs["weight"]
        weights = counted if classes is None else classes[args[1].long() * counted] * counted
        return _Reduced(elements, 1 / weights.sum(dtype=widest(weights.device)), weights)
    if kwargs["reduction"] == "mean" and func is F.ctc_loss:
        elements = elements / torch.as_tensor(args[3], device=elements.device).clamp(min=1)
    return _reduced(elements, kwargs["reduction"] == "mean")


def _reduction(func: Any, args: Any, kwargs: dict[str, Any]) -> Callable[[], _Reduced] | None:
    """Return a function that gives what a call reduced, or None if the call is no reduction."""
    if func in _REDUCTIONS and args[0].ndim:
        return partial(_reduced, args[0], func in _MEANS)
    return partial(_unreduced, func, args, kwargs) if kwargs.get("reduction", "none") != "none" else None


def _by_sample(elements: Tensor, size: int, time_major: bool) -> Tensor | None:
    if time_major and elements.ndim > 1 and elements.shape[1] == size:
        elements = elements.transpose(0, 1)
    elif not elements.ndim or len(elements) % size:
        return None
    elif time_major:
        elements = elements.unflatten(0, (-1, size)).transpose(0, 1)
    return elements.reshape(size, -1).sum(1, dtype=widest(elements.device))


class TermRecorder(TorchFunctionMode):
    """Notes each loss function and each `mean` or `sum` to one number that runs inside it. Values are unchanged.

    Without a graph it can split only a loss that is itself one such term, as most are.
    """

    def __init__(self) -> None:
        super().__init__()
        self._terms: dict[Any, _Term] = {}
        self._direct = not torch.is_grad_enabled()
        # Tensors made from weights alone, such as those of an L2 penalty, have no sample axis whatever their shape.
        self._from_weights: dict[int, Tensor] = {}
        # Tensors whose first axis is what a boolean mask picked, as in `logits[labels >= 0]`, each with that mask.
        self._selections: dict[int, tuple[Tensor, Tensor]] = {}
        # Totals such as `mask.sum()`, and tensors that have been divided by one, each with what was counted.
        self._totals: dict[object, tuple[object, Any]] = {}
        self._divided: dict[int, tuple[Tensor, Any]] = {}

    def _is_weight(self, value: Any) -> bool:
        if isinstance(value, list | tuple):
            return bool(value) and all(map(self._is_weight, value))
        return isinstance(value, nn.Parameter) or id(value) in self._from_weights

    def _selection_among(self, args: Any) -> tuple[Tensor, Tensor] | None:
        return next((self._selections[id(x)] for x in args if id(x) in self._selections), None)

    def _follow_selection(self, func: Any, args: Any, result: Tensor) -> None:
        mask = args[-1] if func in _SELECTIONS else None
        if isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.shape == args[0].shape[: mask.ndim]:
            self._selections[id(result)] = result, mask
        elif (source := self._selection_among(args)) and result.shape[:1] == source[0].shape[:1]:
            self._selections[id(result)] = result, source[1]

    def _follow_totals(self, func: Any, args: Any, result: Tensor) -> Any:
        """Return what was counted for a total that `result` has been divided by, if there is one."""
        divisor = args[-1] if func in _DIVISIONS else args[0] if func in _RECIPROCALS else None
        key = ("read", divisor) if isinstance(divisor, int | float) else id(divisor)
        found = self._totals.get(key) or next((self._divided[id(x)] for x in args if id(x) in self._divided), None)
        if found is None:
            total = next((self._totals[id(x)] for x in args if id(x) in self._totals), None)
            if total is not None and result.numel() == 1 and result.grad_fn is None:  # as in `total.clamp(min=1)`
                self._totals[id(result)] = result, total[1]
        elif result.numel() > 1 or result.grad_fn is None:
            self._divided[id(result)] = result, found[1]
        else:
            for node in graph_nodes(result, stop_at=self._terms):
                if node in self._terms:
                    self._terms[node].counted = self._terms[node].counted or found[1]
        return found and found[1]

    def _term(self, func: Any, args: Any, kwargs: dict[str, Any], result: Tensor, counted: Any) -> _Term | None:
        if result.numel() != 1 or not (reduced := _reduction(func, args, kwargs)):
            return None
        source = self._selection_among(args)
        return _Term(result, partial(_unselected, reduced, source[1]) if source else reduced, counted)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func in _READS and id(args[0]) in self._totals and result > 10:  # a smaller divisor may be any constant
            self._totals["read", result] = self._totals[id(args[0])]
        if not isinstance(result, Tensor) or not args:
            return result
        if self._selections or func in _SELECTIONS:
            self._follow_selection(func, args, result)
        counted = self._follow_totals(func, args, result) if self._totals else None
        if result.grad_fn is None:
            if term := self._term(func, args, kwargs, result, counted):
                self._totals[id(result)] = result, term.reduced
                if self._direct:
                    self._terms[id(result)] = term
            return result
        if self._is_weight(args[0]) and all(self._is_weight(x) for x in args[1:] if isinstance(x, Tensor)):
            self._from_weights[id(result)] = result
            return result
        if not (term := self._term(func, args, kwargs, result, counted)):
            return result
        self._terms[result.grad_fn] = term
        return result.clone()  # so that `loss *= c` and `loss += penalty` leave the term as it was

    def split(self, loss: Tensor, size: int, time_major: bool) -> Split:
        """Express `loss` by the recorded terms that it was computed from. Terms that were only logged drop out."""
        used = set(graph_nodes(loss, stop_at=self._terms))
        if self._direct and internals.version_of(loss) == 0:
            used.add(id(loss))
        terms: list[Tensor] = []
        rows, factors, weights = [], [], {}
        for term in (term for node, term in self._terms.items() if node in used):
            elements, factor, counted = term.reduced()
            if counted is None and term.counted is not None:
                counted = term.counted().elements
            if (row := _by_sample(elements, size, time_major)) is None:
                continue
            if counted is not None and (weight := _by_sample(counted, size, time_major)) is not None:
                weights[len(terms)] = weight
            terms.append(term.value), rows.append(row), factors.append(factor)  # type: ignore[func-returns-value]
        if not terms:
            raise NotSeparable("it holds no mean or sum over the samples")
        slopes = [torch.ones_like(loss)] if self._direct else torch.autograd.grad(loss, terms, retain_graph=True)
        coefficients = [wide(slope).reshape(()) * factor for slope, factor in zip(slopes, factors, strict=True)]
        return Split(wide(loss), torch.stack(rows), torch.stack(coefficients), weights)


class NotSeparable(Exception):
    """The loss cannot be written as a mean of per-sample losses."""
