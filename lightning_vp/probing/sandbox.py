"""Runs the user's module, at any weights and in any mode, and leaves no trace of having done so."""

import copy
import itertools
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any, Literal

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from lightning_vp.core.randomness import borrowed_global_streams, seed_global_streams
from lightning_vp.core.space import ParameterSpace, storage_of
from lightning_vp.probing import environment, internals
from lightning_vp.probing.buffers import SavedBuffers
from lightning_vp.probing.snapshot import Snapshot

#: "train" keeps each submodule's mode as it is. "eval leaves" is for models that return a loss only when training.
Mode = Literal["train", "eval", "eval leaves"]
_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


class _Withheld:
    """Stands in for an iterator of the user's, since an item taken from it could not be put back."""

    def __iter__(self) -> "_Withheld":
        return self

    def __next__(self) -> None:
        raise RuntimeError("the step reads from an iterator that the module holds, which a probe must not advance")


def _has_transfer_hooks(owner: object) -> bool:
    return owner is not None and internals.overrides(owner, *_TRANSFER_HOOKS)


def _roots(trainer: Trainer) -> list[object]:
    roots: list[object] = [trainer.lightning_module]
    roots += [optimizer.param_groups for optimizer in trainer.optimizers]
    roots += [config.scheduler for config in trainer.lr_scheduler_configs]
    datamodule = getattr(trainer, "datamodule", None)
    if _has_transfer_hooks(datamodule):
        roots.append(vars(datamodule))
    return roots


class Sandbox:
    """The user's module between `opened` and its exit. Every pass starts with `rewind`, from the same state.

    Attributes:
        parameters: the tensors that stand for the space's parameters in here.
        dtype: the least precision that tensors have in here.
        batch_dtype: the least that batches have.
        has_transfer_hooks: whether the user's code runs when a batch is moved to the device.
    """

    def __init__(
        self, trainer: Trainer, space: ParameterSpace, mode: Mode, buffers: SavedBuffers | None, dtype: torch.dtype
    ) -> None:
        self.dtype = dtype
        self.batch_dtype = torch.float64 if trainer.precision == "64-true" else dtype
        self.has_transfer_hooks = any(
            map(_has_transfer_hooks, (trainer.lightning_module, getattr(trainer, "datamodule", None)))
        )
        self._space, self._mode, self._buffers = space, mode, buffers
        self._snapshot = Snapshot(_roots(trainer), unsaved=set(map(id, space.parameters)))
        self._storages = [storage_of(p) for p in space.parameters]
        self._weights = [storage.clone() for storage in self._storages]
        self._aliases = [(p, p.data, p.requires_grad) for p in space.parameters]
        self._modes = [(module, module.training) for module in self._snapshot.modules]
        self._sharded = [module for module in self._snapshot.modules if space.sharded and hasattr(module, "reshard")]
        self._passes = 0
        self._position: tuple[weakref.ref[Tensor], float, float] | None = None
        self._last_versions: list[float] = []
        self._twins = self._make_twins(replicated=trainer.world_size > 1 and not space.sharded)
        self._iterators = {id(iterator): iterator for iterator in self._snapshot.iterators}
        replaced = self._twins.keys() | self._iterators.keys()
        self._slots = self._snapshot.slots_holding(replaced) if replaced else []
        self.parameters = [self._twins[id(p)][1] if id(p) in self._twins else p for p in space.parameters]

    def _make_twins(self, replicated: bool) -> dict[int, tuple[Tensor, Tensor]]:
        """Make stand-ins for tensors that are too coarse, and for parameters whose gradients DDP would act on."""
        twins = {}
        for tensor in self._snapshot.tensors:
            dtype = self.dtype.to_complex() if tensor.is_complex() else self.dtype
            coarse = (tensor.is_floating_point() or tensor.is_complex()) and tensor.dtype.itemsize < dtype.itemsize
            if coarse or (replicated and tensor.requires_grad and tensor.is_leaf):
                twin = tensor.data.to(dtype) if coarse else tensor.data
                if isinstance(tensor, nn.Parameter):
                    twin = nn.Parameter(twin, tensor.requires_grad)
                twins[id(tensor)] = tensor, twin
        return twins

    @cached_property
    def weight_norm(self) -> float:
        """‖W‖, whatever offset is in force."""
        return self._space.norm_of(self._weights).item()

    def rewind(self, seed: int, offset: Tensor | None = None, sign: float = 1.0) -> None:
        """Undo the last pass, seed the random streams and set the weights to W + sign·offset."""
        if self._passes:
            self._undo(thorough=self._passes == 1)
        if self._buffers is not None:
            self._buffers.load()
        self._swap_in_stand_ins()
        self._set_modes()
        seed_global_streams(seed, self._space.device)
        if not self._stands_at(offset, sign):
            self._move(offset, sign)
        self._passes, self._last_versions = self._passes + 1, self._versions()

    def _stands_at(self, offset: Tensor | None, sign: float) -> bool:
        if self._passes and (self._mode == "train" or self._versions() != self._last_versions):
            return False
        if offset is None or self._position is None:
            return offset is None and self._position is None
        return self._position[0]() is offset and self._position[1:] == (internals.version_of(offset), sign)

    def _move(self, offset: Tensor | None, sign: float) -> None:
        self._position = None if offset is None else (weakref.ref(offset), internals.version_of(offset), sign)
        if offset is None:
            torch._foreach_copy_([storage_of(p) for p in self.parameters], self._weights)
            return
        for p, weight, part in zip(self.parameters, self._weights, self._space.split(offset), strict=True):
            torch.add(weight, part, alpha=sign, out=storage_of(p))

    def _versions(self) -> list[float]:
        """Tell whether a pass wrote to the weights, as `Embedding(max_norm=...)` does."""
        return list(map(internals.version_of, self.parameters))

    def _swap_in_stand_ins(self) -> None:
        for original, twin in self._twins.values():
            if not isinstance(twin, nn.Parameter):
                twin.data.copy_(original.data)
        for container, key, identity in self._slots:
            if identity in self._twins:
                container[key] = self._twins[identity][1]
            else:
                iterator = self._iterators[identity]
                container[key] = copy.copy(iterator) if isinstance(iterator, itertools.count) else _Withheld()

    def _set_modes(self) -> None:
        # The flag is set directly, since an overridden `train` may do more, such as merge weights.
        for module, training in self._modes:
            environment.silence(module)
            if self._twins:
                internals.claim_dtype(module, torch.promote_types(self.dtype, self._space.dtype))
            if training and (self._mode == "eval" or (self._mode != "train" and not any(module.children()))):
                _set_mode(module, False)

    def reshard(self) -> None:
        """Make FSDP drop the weights that it gathered, which would otherwise serve the next forward pass."""
        for module in self._sharded:
            module.reshard()  # type: ignore[operator]

    def _undo(self, thorough: bool) -> None:
        self.reshard()
        self._snapshot.restore(thorough)
        if not self._space.sharded:
            for p, alias, _ in self._aliases:
                if p.data_ptr() != alias.data_ptr():
                    p.data = alias

    def _close(self) -> None:
        try:
            self._undo(thorough=True)
        finally:
            torch._foreach_copy_(self._storages, self._weights)
            for p, _, requires_grad in self._aliases:
                p.requires_grad_(requires_grad)
            for module, training in self._modes:
                _set_mode(module, training)

    @classmethod
    @contextmanager
    def opened(
        cls,
        trainer: Trainer,
        space: ParameterSpace,
        mode: Mode,
        buffers: SavedBuffers | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> Iterator["Sandbox"]:
        """Open a sandbox. Whatever ends the block, Ctrl-C included, the module and the random streams are restored.

        Args:
            buffers: values for the buffers to have in here, in place of their current ones.
            dtype: tensors with less precision are replaced by copies that have this one.
        """
        sandbox = cls(trainer, space, mode, buffers, dtype)
        default_dtype = torch.promote_types(torch.get_default_dtype(), sandbox.batch_dtype)
        with ExitStack() as stack:
            stack.enter_context(borrowed_global_streams(0, space.device))
            stack.enter_context(environment.muted(trainer))
            stack.enter_context(environment.in_stage(trainer, "train"))
            stack.enter_context(environment.exact_arithmetic(space.device, default_dtype))
            if mode != "train" and any(isinstance(module, nn.RNNBase) for module in sandbox._snapshot.modules):
                # cuDNN refuses a backward pass through an RNN in eval mode.
                stack.enter_context(environment.temporarily(torch.backends.cudnn, "enabled", False))
            stack.enter_context(environment.gradients_set_aside(sandbox._snapshot.tensors))
            stack.callback(sandbox._close)
            yield sandbox


def _set_mode(module: Any, training: bool) -> None:
    attributes = vars(module)
    if "training" in attributes:
        attributes["training"] = training
    else:
        module.training = training  # TorchScript keeps the flag outside Python.
