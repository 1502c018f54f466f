"""The process-wide settings under which a probe runs."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_vp.probing import internals
from lightning_vp.probing.observers import ignore


def silence(module: nn.Module) -> None:
    """Make a LightningModule's `log`, `log_dict` and `print` do nothing. Other modules are left alone."""
    if internals.is_lightning_module(module):
        vars(module).update(log=ignore, log_dict=ignore, print=ignore)


@contextmanager
def temporarily(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute for the length of a block."""
    before = getattr(owner, name)
    try:
        setattr(owner, name, value)
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def shadowed(owner: object, name: str, stand_in: object) -> Iterator[None]:
    """Hide a method behind an attribute of the instance for the length of a block."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    try:
        attributes[name] = stand_in
        yield
    finally:
        del attributes[name]
        attributes.update(before)


@contextmanager
def eager() -> Iterator[None]:
    """Run with gradients and without the compiler, which a batch of another size would make compile anew."""
    with torch.compiler.set_stance("force_eager"), torch.enable_grad():
        yield


@contextmanager
def exact_arithmetic(device: torch.device, default_dtype: torch.dtype) -> Iterator[None]:
    """Run without autocast or TF32, whose rounding would swallow a small perturbation."""
    backends: Any = torch.backends
    if device.type == "cuda":
        kernels = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    else:
        kernels = [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    with ExitStack() as stack:
        for kernel in kernels:
            if kernel.fp32_precision in ("tf32", "bf16"):
                stack.enter_context(temporarily(kernel, "fp32_precision", "ieee"))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(default_dtype)
        # The fast path runs only without gradients and treats padding differently, so two passes would disagree.
        stack.callback(backends.mha.set_fastpath_enabled, backends.mha.get_fastpath_enabled())
        backends.mha.set_fastpath_enabled(False)
        if torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        yield


@contextmanager
def gradients_set_aside(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Take away the gradients and gradient hooks of leaf tensors, so that a probe's backward pass meets neither."""
    leaves = [tensor for tensor in tensors if tensor.requires_grad and tensor.is_leaf]
    gradients = [leaf.grad for leaf in leaves]
    hooks = {id(registry): dict(registry) for leaf in leaves for registry in internals.tensor_hooks(leaf)}
    try:
        for leaf in leaves:
            leaf.grad = None
            for registry in internals.tensor_hooks(leaf):
                registry.clear()
        yield
    finally:
        for leaf, gradient in zip(leaves, gradients, strict=True):
            leaf.grad = gradient
            for registry in internals.tensor_hooks(leaf):
                registry.clear()
                registry.update(hooks.get(id(registry), {}))
