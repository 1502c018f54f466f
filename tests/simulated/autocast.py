"""`torch.autocast` on the device, for the commonest operators of CUDA's two lists."""

import torch

from tests.simulated import memory
from tests.simulated.kernels import operator
from tests.simulated.machine import NAME

_HALF = "linear matmul mm bmm addmm baddbmm conv1d conv2d scaled_dot_product_attention"
_SINGLE = "layer_norm group_norm softmax.int log_softmax.int cross_entropy_loss nll_loss mse_loss exp log"
_KEY = "AutocastPrivateUse1"
_WITHOUT = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, _KEY))
_LISTED, _OTHERS = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")


def _casting(op, half):
    def cast(x):
        if isinstance(x, torch.Tensor) and x.is_floating_point() and memory.resident(x):
            return x.to(torch.get_autocast_dtype(NAME) if half else torch.float32)
        return x

    def kernel(*args, **kwargs):
        with torch._C._ExcludeDispatchKeyGuard(_WITHOUT):
            return op(*map(cast, args), **{name: cast(x) for name, x in kwargs.items()})

    return kernel


def install():
    _OTHERS.fallback(torch.library.fallthrough_kernel, _KEY)
    for names, half in ((_HALF, True), (_SINGLE, False)):
        for op in map(operator, names.split()):
            _LISTED.impl(op, _casting(op, half), _KEY)
