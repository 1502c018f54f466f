"""Every private name of Lightning and torch that the library relies on. tests/test_internals.py pins each one."""

import math
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence, Sized
from functools import cache
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler
from torch.utils.data.dataloader import _BaseDataLoaderIter

#: Where the hooks that do nothing are defined, in either of Lightning's packages and in this one.
_DEFAULT_HOOKS = {"lightning_vp.engine.diagnostic"} | {
    f"{package}.{module}"
    for package in ("lightning.pytorch", "pytorch_lightning")
    for module in ("core.hooks", "core.module", "callbacks.callback")
}
_NEXT_INDEX, _MOST_PREFETCHED = _BaseDataLoaderIter._next_index, 1024
_LISTENERS: set[int] = set()


class AroundEachOperator(TorchDispatchMode):
    """Hands `around` the name and the named arguments of each operator, and a function that runs it.

    An operator that is not torch's own has the empty name.
    """

    supports_higher_order_operators = True

    def __init__(self, around: Callable[[str, dict[str, Any], Callable[[], Any]], Any]) -> None:
        super().__init__()
        self._around = around

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if types or not hasattr(func, "_schema"):
            return func(*args, **kwargs)
        name, arguments = _names(func)
        return self._around(name, dict(zip(arguments, args, strict=False)) | kwargs, lambda: func(*args, **kwargs))


@cache
def _names(operator: Any) -> tuple[str, list[str]]:
    """Return an operator's name if it is torch's own, and the names of its arguments."""
    schema = operator._schema
    return schema.name.removeprefix("aten::") * (operator.namespace == "aten"), [x.name for x in schema.arguments]


@cache
def _signature(operator: Any) -> tuple[str | None, list[tuple[int, str]]]:
    """Return the name of one of torch's operators if it makes new tensors, and the arguments that it writes to."""
    if (schema := getattr(operator, "_schema", None)) is None:
        return None, []
    undeclared = ("running_mean", "running_var")  # BatchNorm's kernels write to these without saying so
    written = [
        (place, x.name)
        for place, x in enumerate(schema.arguments)
        if (x.alias_info and x.alias_info.is_write) or x.name in undeclared
    ]
    computes = not any(x.alias_info for x in schema.arguments)
    return _names(operator)[0] * computes or None, written


class BeforeEachWrite(TorchDispatchMode):
    """Shows `notice` each tensor that an operator is about to write to. `instead` runs those that make new tensors."""

    supports_higher_order_operators = True

    def __init__(self, notice: Callable[[Tensor], None], instead: Callable[..., Any] | None) -> None:
        super().__init__()
        self._notice, self._instead = notice, instead

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        (name, written), kwargs = _signature(func), kwargs or {}
        for place, keyword in written:
            target = args[place] if place < len(args) else kwargs.get(keyword)
            for tensor in target if isinstance(target, list | tuple) else [target]:
                if isinstance(tensor, Tensor):
                    self._notice(tensor)
        return self._instead(name, func, args, kwargs) if self._instead and name else func(*args, **kwargs)


def local_part(tensor: Tensor) -> Tensor:
    """Return a DTensor's shard, without running an operator, or else the tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def share_memory(a: Tensor, b: Tensor) -> bool:
    """Say whether one tensor is a view of the other's memory."""
    return torch._C._is_alias_of(a, b)  # type: ignore[attr-defined]


def class_names(instance: object) -> set[str]:
    """Return the names of an object's classes. Lightning's two packages have distinct classes of the same names."""
    return {cls.__name__ for cls in type(instance).__mro__}


def subclasses(cls: type) -> Iterator[type]:
    """Yield every class that derives from `cls`."""
    direct: list[type] = type.__subclasses__(cls)
    for subclass in direct:
        yield subclass
        yield from subclasses(subclass)


def logger_step(trainer: Trainer) -> int:
    """Return the step at which Lightning logs the current batch."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def validation_loaders(trainer: Trainer) -> Any:
    """Return the validation loaders, also where Lightning has not set them up. This may run the user's hook."""
    source = trainer.fit_loop.epoch_loop.val_loop._data_source
    return source.dataloader() if source.is_defined() else None


def stand_at(trainer: Trainer, epoch: int, step: int) -> None:
    """Set what `current_epoch` and `global_step` return."""
    loop = trainer.fit_loop.epoch_loop
    trainer.fit_loop.epoch_progress.current.completed = epoch
    if trainer.lightning_module.automatic_optimization:
        loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
    else:
        loop.manual_optimization.optim_step_progress.total.completed = step


def last_epoch(progress: Trainer | dict[str, Any]) -> int:
    """Return the last epoch that ran, in a Trainer or a checkpoint. `current_epoch` counts past it at its end."""
    if isinstance(progress, dict):
        counts = progress["loops"]["fit_loop"]["epoch_progress"]["current"]
    else:
        counts = vars(progress.fit_loop.epoch_progress.current)
    return counts["completed"] if counts["ready"] > counts["completed"] else max(counts["completed"] - 1, 0)


def monitored_metrics(trainer: Trainer) -> dict[str, Tensor]:
    """Return the dict behind `callback_metrics`, without making Lightning compute the user's metrics early."""
    return trainer._logger_connector._callback_metrics


def steps_between_checkpoints(callback: object) -> int:
    """Return a `ModelCheckpoint`'s `every_n_train_steps`, 1 if it saves by the clock, or else 0."""
    return 1 if getattr(callback, "_train_time_interval", None) else getattr(callback, "_every_n_train_steps", 0)


def transfer(trainer: Trainer, batch: Any) -> Any:
    """Run the transfer hooks, which move a batch to the device."""
    return trainer.strategy.batch_to_device(trainer.lightning_module._on_before_batch_transfer(batch))


def claim_dtype(module: nn.Module, dtype: torch.dtype) -> None:
    """Make a LightningModule's `dtype` property return `dtype`."""
    if "_dtype" in vars(module):
        vars(module)["_dtype"] = dtype


def trainer_of(module: LightningModule) -> Trainer | None:
    """Return the Trainer that last ran a module, if any."""
    return module._trainer


def attach_copy(module: LightningModule, trainer: Trainer) -> None:
    """Let a copy of the user's module read the Trainer, and drop compiled methods, which are bound to the original."""
    module._trainer = trainer
    if module._compiler_ctx is not None:
        del module.forward, module.training_step


def stand_at_first_batch(
    trainer: Trainer, module: LightningModule, optimizer: Optimizer, loader: Any, batches: float
) -> None:
    """Make a new Trainer answer as it would at the start of a fit, without running any of the module's hooks."""
    trainer.strategy.connect(module)
    trainer._data_connector.attach_data(module, train_dataloaders=loader)
    trainer.optimizers, trainer.training = [optimizer], True
    trainer.fit_loop._combined_loader, trainer.fit_loop.max_batches = CombinedLoader(loader), batches


def overrides(owner: object, *hooks: str) -> bool:
    """Say whether a module, a data module, a callback or a class of these has the user's code in any of the hooks."""
    definers = (getattr(getattr(owner, hook), "__module__", "") or "" for hook in hooks if getattr(owner, hook))
    return any(definer not in _DEFAULT_HOOKS for definer in definers)


def unscales_in_step(optimizer: Optimizer) -> bool:
    """Say whether gradients are still multiplied by the loss scale when the optimizer is about to step."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def tensor_hooks(tensor: Tensor) -> list[dict[int, Any]]:
    """Return the dicts that hold a tensor's gradient hooks."""
    return [hooks for hooks in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks) if hooks is not None]


def backward_hooks(module: nn.Module) -> list[dict[int, Any]]:
    """Return the dicts that hold the hooks on a module's backward pass."""
    return [module._backward_hooks, module._backward_pre_hooks]


def is_lightning_module(module: nn.Module) -> bool:
    """Say whether a module is a LightningModule, of either package."""
    return "_trainer" in vars(module)


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy many tensors in one call."""
    torch._foreach_copy_(list(targets), list(sources))


def add_each(targets: Sequence[Tensor], terms: Sequence[Tensor], factor: float = 1.0) -> None:
    """Add to many tensors in one call."""
    torch._foreach_add_(list(targets), list(terms), alpha=factor)


def version_of(tensor: Tensor) -> float:
    """Return the count of in-place writes to `tensor`, or NaN if it keeps none."""
    return math.nan if tensor.is_inference() else tensor._version


def own_tables(module: nn.Module) -> list[Any]:
    """Return the dicts that hold a module's own parameters and buffers."""
    return [vars(module).get(name) for name in ("_parameters", "_buffers")]


def buffer_slots(module: nn.Module) -> Iterator[tuple[dict[str, Any], str, Tensor]]:
    """Yield each buffer with the dict and the key that hold it."""
    for submodule in module.modules():
        for name, buffer in submodule._buffers.items():
            if buffer is not None:
                yield submodule._buffers, name, buffer


def is_dealt_out(loader: Any) -> bool:
    """Say whether a loader's sampler deals one data set out over the processes."""
    return isinstance(getattr(loader, "sampler", None), DistributedSampler)


def unsharded_sampler(sampler: Any) -> Any:
    """Return the indices that a `DistributedSampler` deals out, without its padding. Other samplers pass through."""
    if not isinstance(sampler, DistributedSampler):
        return sampler
    return getattr(sampler.dataset, "_sampler", None) or range(len(sampler.dataset))  # type: ignore[arg-type]


def _running_iterator(trainer: Trainer) -> Any:
    combined: Any = trainer.fit_loop._combined_loader
    return combined._iterator.iterators[0]


def batches_fetched(trainer: Trainer) -> int:
    """Return how many batches the running training iterator has handed to the loop."""
    fetcher: Any = trainer.fit_loop._data_fetcher
    return _running_iterator(trainer)._num_yielded - len(fetcher.batches)


def running_sample_order(trainer: Trainer) -> Any:
    """Return this epoch's data set indices in order, read from the running sampler without advancing it, or None."""
    loader: Any = trainer.train_dataloader
    if type(loader) is not DataLoader or type(loader.batch_sampler) is not BatchSampler or not loader.in_order:
        return None
    frame = _running_iterator(trainer)._sampler_iter.gi_frame
    indices = frame and frame.f_locals.get("sampler_iter")
    indices = getattr(indices, "gi_yieldfrom", indices)
    if type(indices).__name__ not in ("list_iterator", "range_iterator"):
        return None
    order = indices.__reduce__()[1][0]
    if isinstance(order, range):  # it may hold only what is left
        order = range(order.stop if order.step == 1 else 0)
    return order if len(order) == len(loader.batch_sampler.sampler) else None  # type: ignore[arg-type]


def _next_index_noted(iterator: Any) -> Any:
    indices = _NEXT_INDEX(iterator)
    if iterator._auto_collation and isinstance(indices, Sized):
        number, noted = getattr(iterator, "_send_idx", iterator._num_yielded), vars(iterator).setdefault("noted", {})
        noted[number] = list(indices)  # type: ignore[call-overload]
        noted.pop(number - _MOST_PREFETCHED, None)
    return indices


def note_indices(listener: object, on: bool) -> None:
    """While anyone listens, let every loader's iterator keep the latest indices that pass from its sampler.

    Workers are sent their first indices as the iterator is made, before any hook could reach that one iterator.
    """
    (_LISTENERS.add if on else _LISTENERS.discard)(id(listener))
    _BaseDataLoaderIter._next_index = _next_index_noted if _LISTENERS else _NEXT_INDEX  # type: ignore[method-assign]


def batch_indices(trainer: Trainer) -> Sequence[int] | None:
    """Return the indices that were noted for the current batch of a single training loader."""
    return vars(_running_iterator(trainer)).get("noted", {}).pop(batches_fetched(trainer) - 1, None)


def saved_in(node: Any, name: str) -> Any:
    """Return what an autograd node has saved, or None. Raises LookupError where reading it would run a hook."""
    if getattr(raw := getattr(node, f"_raw_saved_{name}", None), "unpack_hook", raw) is not None:
        raise LookupError(name)
    value = getattr(node, f"_saved_{name}", None)
    return value.data if isinstance(value, Tensor) and value.requires_grad else value


def is_interrupted() -> bool:
    """Say whether an exception or one of Lightning's signals is being handled, perhaps on this process alone."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
    return sys.exception() is not None or any(file.endswith("signal_connector.py") for file in files)
