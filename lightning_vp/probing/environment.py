"""The process-wide settings under which a probe runs."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from inspect import signature
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_vp.core.ranks import Ranks
from lightning_vp.probing import internals
from lightning_vp.probing.observers import ignore
from lightning_vp.probing.rounding import SHORTCUTS

_COLLECTIVES = ("all_gather", "all_gather_into_tensor", "all_gather_object", "all_reduce", "broadcast", "barrier")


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
def shadowed_on_class(cls: type, name: str, stand_in: object) -> Iterator[None]:
    """Hide a method that a class may have inherited for the length of a block."""
    inherited = name not in vars(cls)
    with temporarily(cls, name, stand_in):
        yield
    if inherited:
        delattr(cls, name)


@contextmanager
def plain_execution(device: torch.device) -> Iterator[None]:
    """Run with gradients, and without whatever the code around the probe has switched on."""
    mha: Any = torch.backends.mha
    with ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # a batch of another size would be compiled anew
        stack.enter_context(torch.enable_grad())
        # The fast path runs only without gradients and treats padding differently, so two passes would disagree.
        stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        # Autocast's cache would hand one pass's weights to the next, and to training.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        yield


def _put_back(kernel: Any, precision: str, changed: bool) -> None:
    """Give a kernel its precision again, as an inherited one if that has the same value."""
    if changed or kernel.fp32_precision != precision:
        kernel.fp32_precision = "none"
        if kernel.fp32_precision != precision:
            kernel.fp32_precision = precision


@contextmanager
def _without_tf32(device: torch.device) -> Iterator[None]:
    """Switch through both of torch's interfaces. The older one raises when it is read and the two disagree."""
    backends: Any = torch.backends
    library = backends.cudnn if device.type == "cuda" else backends.mkldnn
    kernels = [backends.cuda.matmul, backends.mkldnn.matmul, library.conv, library.rnn]
    with ExitStack() as stack:
        for kernel in kernels:
            stack.callback(_put_back, kernel, kernel.fp32_precision, kernel.fp32_precision in SHORTCUTS)
        with suppress(RuntimeError):
            if (before := torch.get_float32_matmul_precision()) != "highest":
                stack.callback(torch.set_float32_matmul_precision, before)
                torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            if library is backends.cudnn and library.allow_tf32:
                stack.enter_context(temporarily(library, "allow_tf32", False))
        for kernel in kernels:
            if kernel.fp32_precision in SHORTCUTS:
                kernel.fp32_precision = "ieee"
        yield


@contextmanager
def exact_arithmetic(device: torch.device, default_dtype: torch.dtype) -> Iterator[None]:
    """Run without autocast or TF32, whose rounding would swallow a small perturbation."""
    with ExitStack() as stack:
        stack.enter_context(_without_tf32(device))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(default_dtype)
        enable: Any = torch.set_autocast_enabled
        prober = threading.get_ident()

        def keep_off(*args: Any) -> None:  # for a step that has an autocast block of its own
            enable(*args[:-1], args[-1] and threading.get_ident() != prober)

        stack.enter_context(temporarily(torch, "set_autocast_enabled", keep_off))
        yield


@contextmanager
def roll_calls(ranks: Ranks) -> Iterator[None]:
    """Begin the step's own collectives with a roll call, or one process's error would leave the others in them."""
    calling: list[object] = []

    def preceded(collective: Any, *args: Any, **kwargs: Any) -> Any:
        group = signature(collective).bind(*args, **kwargs).arguments.get("group")
        if calling or (group is not None and dist.get_world_size(group) != ranks.size):
            return collective(*args, **kwargs)
        calling.append(collective)
        try:
            ranks.roll_call()
            return collective(*args, **kwargs)
        finally:
            calling.clear()

    with ExitStack() as stack:
        for name in _COLLECTIVES:
            stack.enter_context(temporarily(dist, name, partial(preceded, getattr(dist, name))))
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
