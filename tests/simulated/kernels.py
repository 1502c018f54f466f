"""The device's operators: each CPU kernel, behind the checks that a real device makes."""

import contextlib
import re

import torch
from torch import Tensor

from tests.simulated import memory
from tests.simulated.backend import device_generators
from tests.simulated.machine import NAME, machine

_LIBRARY = torch.library.Library("aten", "IMPL")
_BAD_INDEX = re.compile(r"(?i)(index|target|idx|indices).*(out of (range|bounds)|valid range)|class values must")
_TAKE_HOST_INDICES = ("index", "index_put_", "_index_put_impl_")
#: Their generic forms are slow, or look for a vendor's library.
_WHOLE = ("convolution", "convolution_backward", "native_layer_norm", "native_group_norm", "clone")


def operator(name):
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


@contextlib.contextmanager
def _device_stream():
    """CPU kernels draw from the host's generator, so it holds the device's state while one runs."""
    host, device = torch.default_generator, machine.stream
    kept = host.get_state()
    host.set_state(device.get_state())
    try:
        yield
    finally:
        device.set_state(host.get_state())
        host.set_state(kept)


class _Kernel:
    def __init__(self, op):
        self.op, name = op, op._schema.name.removeprefix("aten::")
        arguments = op._schema.arguments
        self.names = [x.name for x in arguments]
        self.written = {x.name for x in arguments if x.alias_info and x.alias_info.is_write}
        self.indexes = name in _TAKE_HOST_INDICES
        self.takes_host_scalars = name != "cat"
        # A number in a tensor's place reaches Python as a number, and only some operators take it back.
        takes_numbers = torch._C._should_allow_numbers_as_tensors(name)
        self.wrapped = {x.name for x in arguments if str(x.type) == "Tensor" and not takes_numbers}
        self.random = torch.Tag.nondeterministic_seeded in op.tags
        self.reads = not self.indexes and bool(
            {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)
        )

    def _to_host(self, name, value, outputs):
        if isinstance(value, Tensor):
            if memory.resident(value):
                view = memory.host_view(value)
                if name in self.written:
                    outputs[id(view)] = value, view
                return view
            scalar = value.ndim == 0 and self.takes_host_scalars and name not in self.written
            if not (scalar or (self.indexes and name == "indices")):
                raise RuntimeError(f"Expected all tensors on {NAME}, but `{name}` of {self.op} is on {value.device}.")
        elif isinstance(value, list | tuple):
            return [self._to_host(name, item, outputs) for item in value]
        elif isinstance(value, torch.device):
            return memory.HOST
        elif name == "generator" and value is not None and value._cdata not in device_generators:
            raise RuntimeError(f"Expected a {NAME} generator for {self.op}, but found one on the CPU.")
        return value

    def _to_device(self, result, outputs):
        if isinstance(result, Tensor):
            return outputs[id(result)][0] if id(result) in outputs else memory.adopt(result)
        if isinstance(result, list | tuple):
            return type(result)(self._to_device(item, outputs) for item in result)
        return result

    def __call__(self, *args, **kwargs):
        machine.launch()
        outputs = {}
        given = {k: self._to_host(k, v, outputs) for k, v in (*zip(self.names, args, strict=False), *kwargs.items())}
        for name in self.wrapped:
            if isinstance(given[name], int | float | complex):
                other = next(x for x in given.values() if isinstance(x, Tensor))
                given[name] = torch.tensor(given[name], dtype=torch.result_type(other, given[name]))
        if self.reads or (self.indexes and any(x is not None and x.dtype == torch.bool for x in given["indices"])):
            machine.read()
        args = [given.pop(name) for name in self.names[: len(args)]]
        try:
            with _device_stream() if self.random else contextlib.nullcontext():
                result = self.op(*args, **given)
        except (IndexError, RuntimeError) as error:
            if _BAD_INDEX.search(str(error)):
                machine.fault = f"{self.op}: {error}"
                machine.check()
            raise
        for tensor, view in outputs.values():
            memory.follow(tensor, view)
        return self._to_device(result, outputs)


def _copy(source, target, non_blocking=False):
    machine.launch()
    if not memory.resident(target):
        memory.refuse_float64(target.dtype)  # the cast would run on the device
        machine.read()
    into, values = (memory.host_view(x) if memory.resident(x) else x for x in (target, source))
    into.copy_(values)
    return target


def _relabel(op):
    """A view reads no data, so the CPU's kernel can be given the device's tensor."""
    return lambda *args, **kwargs: op.redispatch(memory.CPU_KERNEL, *args, **kwargs)


def _biased(gates, bias, parts):
    return (gates if bias is None else gates + bias).chunk(parts, dim=1)


def _lstm_step(input_gates, hidden_gates, cx, input_bias=None, hidden_bias=None):
    i, f, g, o = map(torch.add, _biased(input_gates, input_bias, 4), _biased(hidden_gates, hidden_bias, 4))
    cy = torch.sigmoid(f) * cx + torch.sigmoid(i) * torch.tanh(g)
    return torch.sigmoid(o) * torch.tanh(cy), cy, cy.new_empty(0)


def _gru_step(input_gates, hidden_gates, hx, input_bias=None, hidden_bias=None):
    (ir, iz, ic), (hr, hz, hc) = _biased(input_gates, input_bias, 3), _biased(hidden_gates, hidden_bias, 3)
    candidate = torch.tanh(ic + torch.sigmoid(ir + hr) * hc)
    return candidate + torch.sigmoid(iz + hz) * (hx - candidate), hx.new_empty(0)


def install():
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    on_cpu = [name for name in names if torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU")]
    for op in {*map(operator, on_cpu), *map(operator, _WHOLE)}:
        relabels = op.is_view or op._schema.name in ("aten::set_", "aten::is_set_to")
        _LIBRARY.impl(op, _relabel(op) if relabels else _Kernel(op), "PrivateUse1")
    _LIBRARY.impl("_copy_from", _copy, "PrivateUse1")
    # Recurrent layers call these on every accelerator, and the CPU has no kernel for them.
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        _LIBRARY.impl("_thnn_fused_lstm_cell", _lstm_step, key)
        _LIBRARY.impl("_thnn_fused_gru_cell", _gru_step, key)
        # As on CUDA, `Module.to` then keeps each parameter's identity, and so its ties and aliases.
        _LIBRARY.impl("_has_compatible_shallow_copy_type", lambda a, b: a.layout == b.layout, key)
