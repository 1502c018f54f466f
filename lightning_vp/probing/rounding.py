"""Arithmetic that is coarser than float32: where a pass uses it, and how far it moves the pass's result."""

import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from lightning_vp.core.randomness import seed_for
from lightning_vp.probing import internals

#: What float32 kernels may be set to compute in, with the spacing of those numbers.
SHORTCUTS = {"tf32": 2.0**-10, "bf16": 2.0**-7}
#: Rounding a number twice over moves it by this much of its spacing, as a root mean square.
_SPREAD = 0.3
#: The share of a figure that its rounding floor may be. The aim is a tenth, and one pass gives only a rough floor.
TOLERATED = 0.05
#: What a dithered pass costs, in plain ones.
DITHERED = 3.0


def unresolved(figure: str) -> str:
    """Say why a figure is left out."""
    return (
        f"At some measurements the {figure} is left out: part of the step runs only in half precision, whose rounding "
        "was too large beside the effect of the virtual noise. To get it, pass a schedule with a larger σ, such as "
        "`schedules={'large': vp.Isotropic(sigma)}`, or a `loss_fn` that computes in float32."
    )


def _kernels(name: str, device: torch.device) -> Any:
    """Return the settings of the kernels behind an operator, if it is one that may take a short cut."""
    backends: Any = torch.backends
    kind = "conv" if "convolution" in name else "rnn" if "rnn" in name else "matmul" if name.endswith("mm") else None
    if kind is None or device.type not in ("cpu", "cuda", "xpu"):
        return None
    library = backends.mkldnn if device.type != "cuda" else backends.cuda if kind == "matmul" else backends.cudnn
    return getattr(library, kind)


def spacing(name: str, output: Tensor) -> float:
    """Return the relative spacing of the numbers that an operator computed in, or 0 for float32 and finer."""
    if output.dtype == torch.int8:  # quantised activations
        return 2.0**-7
    if not output.is_floating_point() or output.itemsize > 4:
        return 0.0
    if output.itemsize < 4:
        return torch.finfo(output.dtype).eps
    kernels = _kernels(name, output.device)
    return SHORTCUTS.get(kernels.fp32_precision, 0.0) if kernels else 0.0


def tensors_in(values: Any) -> list[Tensor]:
    """Return the tensors among an operator's arguments or results."""
    if isinstance(values, list | tuple):
        return [x for value in values for x in tensors_in(value)]
    return [values] if isinstance(values, Tensor) and not values.is_nested else []


def _storages(tensors: Iterable[Tensor]) -> Iterator[torch.UntypedStorage]:
    return (x.untyped_storage() for x in tensors if type(x) is Tensor and x.layout == torch.strided)


class Dependence:
    """Follows which results depend on the trained weights.

    Autograd loses sight of that under `no_grad`, and so inside a custom `Function` or a reentrant checkpoint.
    """

    def __init__(self) -> None:
        self._dependent: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def follow(self, inputs: list[Tensor], outputs: list[Tensor]) -> bool:
        """Note one operator, and say whether its results depend on them."""
        if depends := any(x.requires_grad for x in inputs) or any(x in self._dependent for x in _storages(inputs)):
            self._dependent.update(_storages(outputs))
        return depends


def dithered(seed: int) -> AbstractContextManager[Any]:
    """Return a context in which every coarse result that depends on the weights is rounded afresh, at random.

    Two passes at the same weights then differ by what rounding alone can make two passes differ by. A tiny change of
    the weights would not show that, since most roundings would fall as before.
    """
    count, dependence = itertools.count(), Dependence()

    def around(name: str, given: dict[str, Any], run: Callable[[], Any]) -> Any:
        result, inputs = run(), tensors_in(list(given.values()))
        output = result[0] if isinstance(result, tuple) and result else result
        if not dependence.follow(inputs, tensors_in(result)) or type(output) is not Tensor:
            return result
        step = spacing(name, output) if output.layout == torch.strided else 0
        if step and not any(internals.share_memory(output, x) for x in inputs):
            generator = torch.Generator(output.device).manual_seed(seed_for(seed, next(count)))
            noise = torch.empty_like(output, dtype=output.dtype if output.is_floating_point() else torch.float32)
            noise.normal_(generator=generator)
            if output.numel() == 1:  # a loss's own last digit must show in every pass
                noise.sign_().mul_(2)
            if output.is_floating_point():
                output.addcmul_(output.nan_to_num(0, 0, 0), noise, value=_SPREAD * step)
            else:
                output.copy_(noise.mul_(_SPREAD).round_().add_(output).clamp_(-128, 127))
        return result

    return internals.AroundEachOperator(around)
