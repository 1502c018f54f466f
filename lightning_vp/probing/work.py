"""Counts the work in one forward pass, and in the backward pass that would follow it."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from lightning_vp.probing import internals
from lightning_vp.probing.rounding import Dependence, spacing, tensors_in
from lightning_vp.probing.snapshot import Extent

_PRODUCTS = {"mm": "self", "bmm": "self", "mv": "self", "addmm": "mat1", "baddbmm": "batch1", "_grouped_mm": "self"}


@dataclass
class Count:
    """Operators that were called, floating-point operations in products, and numbers that were read or written."""

    operators: float = 0.0
    flops: float = 0.0
    numbers: float = 0.0

    def add(self, flops: float, numbers: float, times: float = 1.0) -> None:
        """Count an operator."""
        self.operators += times
        self.flops += times * flops
        self.numbers += times * numbers


def _flops(name: str, given: dict[str, Any], output: Tensor) -> float:
    if name in _PRODUCTS:
        return 2 * output.numel() * given[_PRODUCTS[name]].shape[-1]
    if name == "convolution":
        return 2 * (given["input"] if given["transposed"] else output).numel() * math.prod(given["weight"].shape[1:])
    if "attention" in name and "query" in given:
        return 4 * given["query"].numel() * given["key"].shape[-2]
    if "rnn" in name:
        weights = tensors_in(
            [value for key, value in given.items() if key.startswith("weight") and key != "weight_buf"]
        )
        return 2 * math.prod(given["input"].shape[:-1]) * sum(x.numel() for x in weights)
    return 0.0


@dataclass
class Work:
    """A backward pass repeats an operator for each input that needs a gradient, so frozen layers cost it less.

    Attributes:
        spacing: that of the coarsest numbers that the pass computed in, or 0 for float32 and finer.
        sensitive_spacing: the same among the results that depend on the trained weights.
        in_half: whether any result was in a half-precision type, and not just computed in one.
    """

    forward: Count = field(default_factory=Count)
    backward: Count = field(default_factory=Count)
    state: Extent = field(default_factory=Extent)
    spacing: float = 0.0
    sensitive_spacing: float = 0.0
    in_half: bool = False

    def counting(self) -> AbstractContextManager[Any]:
        """Return a context whose operators are added."""
        return internals.AroundEachOperator(partial(self._count, Dependence()))

    def _count(self, dependence: Dependence, name: str, given: dict[str, Any], run: Callable[[], Any]) -> Any:
        result, inputs = run(), tensors_in(list(given.values()))
        if outputs := tensors_in(result):
            flops, written = _flops(name, given, outputs[0]), sum(x.numel() for x in outputs)
            is_view = not name.endswith("_") and any(internals.share_memory(outputs[0], x) for x in inputs[:1])
            read = written if flops or name == "embedding" else sum(min(x.numel(), 64 * written) for x in inputs)
            numbers = 0 if is_view else written + read
            depends = dependence.follow(inputs, outputs)
            if not is_view and (depends or outputs[0].is_floating_point()) and (coarse := spacing(name, outputs[0])):
                self.spacing, self.in_half = max(self.spacing, coarse), self.in_half or outputs[0].itemsize < 4
                self.sensitive_spacing = max(self.sensitive_spacing, coarse * depends)
            self.forward.add(flops, numbers)
            self.backward.add(flops, numbers, min(sum(x.requires_grad and x.ndim != 1 for x in inputs), 2))
        return result
