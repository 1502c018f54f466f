"""Recovers per-sample losses from a step that returns only their reduction."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_vp.probing import internals

_MEANS = {torch.mean, Tensor.mean}
_REDUCTIONS = _MEANS | {torch.sum, Tensor.sum}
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
    """A batch's loss as Σ_k coefficients_k·Σ_i rows_ki, plus whatever is left over."""

    loss: Tensor
    rows: Tensor
    coefficients: Tensor

    @property
    def shares(self) -> Tensor:
        """What each sample adds to the loss."""
        return self.coefficients @ self.rows


@dataclass(frozen=True)
class _Term:
    """A reduction to one number that the step made. `elements` gives what was reduced and the factor on its sum."""

    value: Tensor
    elements: Callable[[], tuple[Tensor, Tensor | float]]


def _reduced(elements: Tensor, mean: bool) -> tuple[Tensor, float]:
    return elements, 1 / (elements.numel() or torch.nan) if mean else 1.0


def _unselected(elements_of: Any, mask: Tensor) -> tuple[Tensor, Tensor | float]:
    """Put elements that `mask` picked back in their places, with zeros between them."""
    elements, factor = elements_of()
    return elements.new_zeros(*mask.shape, *elements.shape[1:]).index_put((mask,), elements), factor


def _unreduced(func: Any, args: Any, kwargs: dict[str, Any], value: Tensor) -> tuple[Tensor, Tensor | float]:
    elements = func(*args, **{**kwargs, "reduction": "none"})
    if kwargs["reduction"] == "batchmean":
        return elements, 1 / len(elements)
    if kwargs["reduction"] == "mean" and func in _WEIGHTED:
        total = elements.detach().sum(dtype=torch.float64)
        return elements, torch.where(
            (total != 0) & total.isfinite(), value.detach() / total, _reduced(elements, True)[1]
        )
    if kwargs["reduction"] == "mean" and func is F.ctc_loss:
        elements = elements / torch.as_tensor(args[3], device=elements.device).clamp(min=1)
    return _reduced(elements, kwargs["reduction"] == "mean")


def _elements_of(func: Any, args: Any, kwargs: dict[str, Any], result: Tensor) -> Any:
    """Return a function that gives what a call reduced, or None if the call is no reduction."""
    if func in _REDUCTIONS and args[0].ndim:
        return partial(_reduced, args[0], func in _MEANS)
    return partial(_unreduced, func, args, kwargs, result) if kwargs.get("reduction", "none") != "none" else None


def _by_sample(elements: Tensor, size: int, time_major: bool) -> Tensor | None:
    if time_major and elements.ndim > 1 and elements.shape[1] == size:
        elements = elements.transpose(0, 1)
    elif not elements.ndim or len(elements) % size:
        return None
    elif time_major:
        elements = elements.unflatten(0, (-1, size)).transpose(0, 1)
    return elements.reshape(size, -1).sum(1, dtype=torch.float64)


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

    def _term(self, func: Any, args: Any, kwargs: dict[str, Any], result: Tensor) -> _Term | None:
        if result.numel() != 1 or not (elements := _elements_of(func, args, kwargs, result)):
            return None
        source = self._selection_among(args)
        return _Term(result, partial(_unselected, elements, source[1]) if source else elements)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not isinstance(result, Tensor) or not args:
            return result
        if self._selections or func in _SELECTIONS:
            self._follow_selection(func, args, result)
        if result.grad_fn is None:
            if self._direct and (term := self._term(func, args, kwargs, result)):
                self._terms[id(result)] = term
            return result
        if self._is_weight(args[0]) and all(self._is_weight(x) for x in args[1:] if isinstance(x, Tensor)):
            self._from_weights[id(result)] = result
            return result
        if not (term := self._term(func, args, kwargs, result)):
            return result
        self._terms[result.grad_fn] = term
        return result.clone()  # so that `loss *= c` and `loss += penalty` leave the term as it was

    def split(self, loss: Tensor, size: int, time_major: bool) -> Split:
        """Express `loss` by the recorded terms that it was computed from. Terms that were only logged drop out."""
        used = set(graph_nodes(loss, stop_at=self._terms))
        if self._direct and internals.version_of(loss) == 0:
            used.add(id(loss))
        terms, rows, factors = [], [], []
        for term in (term for node, term in self._terms.items() if node in used):
            elements, factor = term.elements()
            if (row := _by_sample(elements, size, time_major)) is not None:
                terms.append(term.value), rows.append(row), factors.append(factor)  # type: ignore[func-returns-value]
        if not terms:
            raise NotSeparable("it holds no mean or sum over the samples")
        slopes = [torch.ones_like(loss)] if self._direct else torch.autograd.grad(loss, terms, retain_graph=True)
        coefficients = [slope.double().reshape(()) * factor for slope, factor in zip(slopes, factors, strict=True)]
        return Split(loss.double(), torch.stack(rows), torch.stack(coefficients))


class NotSeparable(Exception):
    """The loss cannot be written as a mean of per-sample losses."""
