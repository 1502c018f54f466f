"""Runs the user's module, at any weights and in any mode, and leaves no trace of having done so."""

import copy
import itertools
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from lightning_vp.core.randomness import borrowed_global_streams, seed_global_streams
from lightning_vp.core.space import ParameterSpace, storage_of
from lightning_vp.probing import environment, internals, large_weights, observers
from lightning_vp.probing.snapshot import Extent, SavedBuffers, Snapshot, has_values, is_stale, load, needs_writing
from lightning_vp.probing.stage import Stage
from lightning_vp.probing.stores import stand_in_for
from lightning_vp.probing.withheld import Withheld

#: "train" keeps each submodule's mode as it is. "eval leaves" is for models that return a loss only when training.
Mode = Literal["train", "eval", "eval leaves"]
#: What a sandbox may start from in place of the present: the buffers from before an update, or all state.
Earlier = SavedBuffers | Snapshot | None


@dataclass
class Subject:
    """A module and the code that gives its loss.

    Attributes:
        loss_fn: the user's per-sample loss, or None to run `training_step`.
        backward_hooks: whether the hooks that modules have on their backward pass run in probes.
    """

    stage: Stage
    module: LightningModule
    space: ParameterSpace
    loss_fn: Callable[[Any, Any], Tensor] | None
    backward_hooks: bool = True


class Sandbox:
    """The user's module between `opened` and its exit. Every pass starts with `rewind`, from the same state.

    Attributes:
        parameters: the tensors that stand for the space's parameters in here.
        dtype: the least precision that tensors have in here, or None for training's own.
        batch_dtype: the least that batches have.
        pinned: whether the weights stay where they are, whatever offset a pass names. See `holds_weights`.
    """

    def __init__(self, subject: Subject, mode: Mode, earlier: Earlier, dtype: torch.dtype | None) -> None:
        self.dtype = dtype
        self.batch_dtype = torch.float64 if dtype and subject.stage.trainer.precision == "64-true" else dtype
        self.has_transfer_hooks = subject.stage.has_transfer_hooks
        self._subject, self._space, self._mode = subject, subject.space, mode
        self._earlier = earlier if isinstance(earlier, Snapshot) else None
        self._buffers = earlier.undoing() if isinstance(earlier, SavedBuffers) else []
        replaced = self._earlier.structure.held() if self._earlier else ()
        self._snapshot = self._start = subject.stage.snapshot(
            subject.module, subject.loss_fn, self._space.parameters, *replaced
        )
        self._modules = self._snapshot.reach.modules
        self._sharded = [module for module in self._modules if self._space.sharded and hasattr(module, "reshard")]
        self._evaluated: list[nn.Module] = []
        self._passes, self.pinned, self._borrowed, self._exposed = 0, False, False, ExitStack()
        self._warden = large_weights.Warden(self._snapshot.uncopied, dtype)
        large = self._warden or large_weights.size_of(self._space.parameters) >= large_weights.LEAST_TRAINED
        #: Whether the weights are watched, so that they need not be written afresh for each pass.
        self.holds_weights = bool(large) and not self._space.sharded
        self._position: tuple[weakref.ref[Tensor], float, float] | None = None
        self._last_versions: list[float] = []
        self._check_signals: Callable[[], None] = observers.ignore

    def _set_up(self, stack: ExitStack) -> None:
        """Change the module into the one that probes run. `stack` undoes that."""
        module = self._subject.module
        stack.callback(self._restore)
        if self._earlier:
            self._earlier.structure.restore(additions=False)
        vars(module)["state_dict"] = observers.after_the_probe(module.state_dict, module.state_dict)
        self._weights = [storage_of(p) for p in self._space.parameters]
        self._in_place, self._twins = self._shares_memory(), self._make_twins()
        self.parameters = [self._twins[id(p)][1] if id(p) in self._twins else p for p in self._space.parameters]
        self._aliases = self._note_memory()
        stack.callback(self._give_back, self._aliases)
        if not self.holds_weights:
            self._borrow_weights()
        self._snapshot.replace(self._stand_ins())
        self._set_modes(stack)
        self._start = self._snapshot.from_now()
        stack.callback(self._exposed.close)

    def _note_memory(self) -> list[tuple[Tensor, Tensor, bool]]:
        tensors = {id(p): p for p in (*self._space.parameters, *self.parameters)}.values()
        self._warden.watch(tensors if self.holds_weights else ())
        return [(p, p.data, p.requires_grad) for p in tensors]

    def _shares_memory(self) -> bool:
        """Say whether something else points into the weights' memory, as FSDP does."""
        parameters = self._space.parameters
        if not all(type(p) is nn.Parameter for p in parameters):
            return True
        tensors = [x for x in self._snapshot.reach.tensors if type(x) in (Tensor, nn.Parameter) and has_values(x)]
        trained = {weight.untyped_storage().data_ptr() for weight in self._weights}
        return not sum(x.untyped_storage().data_ptr() in trained for x in tensors) == len(trained) == len(parameters)

    def _borrow_weights(self) -> None:
        """Give the parameters memory of their own, so that what training holds is never written.

        Where that memory is shared, they stay in it and are written back.
        """
        if self._in_place:
            self._weights = [weight.clone() for weight in self._weights]
        for p, stand_in in () if self._in_place else zip(self._space.parameters, self.parameters, strict=True):
            if stand_in.dtype == p.dtype:
                stand_in.data = p.data = p.data.clone()
            elif not self.holds_weights:
                p.data = p.data.clone()
        self._borrowed, self._aliases = True, self._note_memory()

    def _give_back(self, aliases: list[tuple[Tensor, Tensor, bool]]) -> None:
        self._warden.restore()
        self._subject.stage.written |= self._warden.written & set(map(id, self._snapshot.uncopied))
        self._aliases = aliases
        self._reset_parameters()
        if self._in_place and self._borrowed:
            pairs = zip(map(storage_of, self._space.parameters), self._weights, strict=True)
            load([pair for pair in pairs if needs_writing(*pair)])

    def _make_twins(self) -> dict[int, tuple[Tensor, Tensor]]:
        """Make stand-ins for tensors that are too coarse, and for parameters whose gradients DDP would act on.

        Large frozen matrices are widened as they are used. A subclass may hold packed bytes under a float's type.
        """
        replicated = self._subject.stage.trainer.world_size > 1 and not self._space.sharded
        piecewise = set(map(id, filter(large_weights.is_half_matrix, self._snapshot.uncopied)))
        twins = {}
        for tensor in self._snapshot.reach.tensors:
            dtype = self.dtype or tensor.dtype
            dtype = dtype.to_complex() if tensor.is_complex() else dtype
            coarse = (tensor.is_floating_point() or tensor.is_complex()) and 1 < tensor.itemsize < dtype.itemsize
            coarse &= type(tensor) in (Tensor, nn.Parameter) or tensor.requires_grad
            coarse = coarse and id(tensor) not in piecewise and not is_stale(tensor)
            if coarse or (replicated and tensor.requires_grad and tensor.is_leaf):
                twin = tensor.data.to(dtype) if coarse else tensor.data
                if isinstance(tensor, nn.Parameter):
                    twin = nn.Parameter(twin, tensor.requires_grad)
                vars(twin).update(vars(tensor))
                twins[id(tensor)] = tensor, twin
        return twins

    def _stand_ins(self) -> dict[int, Any]:
        reach = self._snapshot.reach
        stand_ins: dict[int, Any] = {key: twin for key, (_, twin) in self._twins.items()}
        stand_ins |= {id(writer): observers.Muted(writer) for writer in reach.writers}
        stand_ins |= {id(table): copy.deepcopy(table) for table in reach.tables}
        for channel in reach.channels:
            stand_ins[id(channel)] = (
                _Counter(channel) if type(channel) is itertools.count else observers.Closed(channel)
            )
        for array in reach.guarded:
            if isinstance(array, np.ndarray):
                stand_ins[id(array)] = view = array.view()
                view.flags.writeable = False
        self._stores = [stand_in_for(store) for store in reach.stores.values()]
        stand_ins |= zip(reach.stores, self._stores, strict=True)
        self._counters = [stand_in for stand_in in stand_ins.values() if isinstance(stand_in, _Counter)]
        return stand_ins

    def _set_modes(self, stack: ExitStack) -> None:
        # The flag is set directly, since an overridden `train` may do more, such as merge weights.
        for module in self._modules:
            environment.silence(module)
            if self._twins and self.dtype:
                internals.claim_dtype(module, torch.promote_types(self.dtype, self._space.dtype))
            for hooks in () if self._subject.backward_hooks else internals.backward_hooks(module):
                hooks.clear()
            if self._mode == "train":
                continue
            vars(module)["train"] = partial(_stay, module)
            if self._mode == "eval" or not any(module.children()):
                self._evaluated.append(module)
                if "training" in vars(module):
                    vars(module)["training"] = False
                else:  # TorchScript keeps the flag outside Python.
                    stack.enter_context(environment.temporarily(module, "training", False))

    @cached_property
    def weight_norm(self) -> float:
        """‖W‖, whatever offset is in force."""
        return self._space.norm_of(self._weights).item()

    def rewind(self, seed: int, offset: Tensor | None = None, sign: float = 1.0) -> None:
        """Undo the last pass, seed every random stream and set the weights to W + sign·offset."""
        self._check_signals()
        self._exposed.close()
        if self._passes:
            self._warden.restore()
            self._reset_parameters()
            self._start.restore(thorough=self._passes == 1)
        trained = set(map(id, self._space.parameters))
        with self._warden.watching() if self._buffers or self._earlier else nullcontext():
            load(self._buffers)
            if self._earlier:
                self._earlier.restore_values(thorough=not self._passes, but=trained)
        for key, (original, twin) in self._twins.items():
            if key not in trained and twin.dtype != original.dtype:
                twin.data.copy_(original.data)
        for counter in self._counters:
            counter.rewind()
        for store in self._stores:
            store.rewind()
        seed_global_streams(seed)
        self._snapshot.generators.seed(seed)
        if not self._stands_at(offset, sign):
            self._move(offset, sign)
        self._passes, self._last_versions = self._passes + 1, self._versions()

    def watching(self) -> AbstractContextManager[None]:
        """Return the context for any of the user's code, and for a backward pass."""
        return self._warden.watching()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Run a forward pass in this sandbox's precision."""
        plugin = self._subject.stage.trainer.precision_plugin
        with self.watching(), nullcontext() if self.dtype else plugin.train_step_context():
            yield

    def expose(self) -> None:
        """Stay `running` until the next pass, for code that calls the module itself."""
        self._exposed.enter_context(self.running())

    @property
    def tensors(self) -> list[Tensor]:
        """Those that a pass can reach."""
        return self._snapshot.reach.tensors

    @property
    def extent(self) -> Extent:
        """How much state it guards."""
        return self._snapshot.extent._replace(watched=bool(self._warden))

    def was_written(self) -> bool:
        """Say whether the last pass left anything for the next to find, were there no `rewind` between them."""
        return self._warden.touched or self._start.changed() or any(store.touched for store in self._stores)

    def check_modes(self) -> None:
        """Raise if the last pass put a module back into training mode, which it can do only by setting the flag."""
        if any(module.training for module in self._evaluated):
            raise Withheld(
                "The step sets `training` on a module itself, so its loss cannot be had in eval mode. The figures "
                "that need a probe are left out. To get them, pass a `loss_fn` that leaves the modes alone."
            )

    def _stands_at(self, offset: Tensor | None, sign: float) -> bool:
        if self.pinned:
            return True
        if (
            self._passes
            and not self.holds_weights
            and (self._mode == "train" or self._versions() != self._last_versions)
        ):
            return False
        if offset is None or self._position is None:
            return offset is None and self._position is None
        return self._position[0]() is offset and self._position[1:] == (internals.version_of(offset), sign)

    def _move(self, offset: Tensor | None, sign: float) -> None:
        if not self._borrowed:
            self._borrow_weights()
        self._position = None if offset is None else (weakref.ref(offset), internals.version_of(offset), sign)
        if offset is None:
            internals.copy_each([storage_of(p) for p in self.parameters], self._weights)
            return
        for p, weight, part in zip(self.parameters, self._weights, self._space.split(offset), strict=True):
            torch.add(weight, part, alpha=sign, out=storage_of(p))

    def _versions(self) -> list[float]:
        """Tell whether a pass wrote to the weights, as `Embedding(max_norm=...)` does."""
        return list(map(internals.version_of, self.parameters))

    def reshard(self) -> None:
        """Make FSDP drop the weights that it gathered, which would otherwise serve the next forward pass."""
        for module in self._sharded:
            module.reshard()  # type: ignore[operator]

    def _reset_parameters(self) -> None:
        self.reshard()
        for p, alias, requires_grad in self._aliases:
            if not self._space.sharded and p.data_ptr() != alias.data_ptr():
                p.data = alias
            if p.requires_grad != requires_grad:
                p.requires_grad_(requires_grad)

    def _restore(self) -> None:
        stage = self._subject.stage
        intact, stage.intact = stage.intact, False
        self._snapshot.restore()
        if changed := self._snapshot.unrestorable():
            raise RuntimeError(f"a probe changed {changed}")
        stage.intact = intact

    @classmethod
    @contextmanager
    def opened(
        cls, subject: Subject, mode: Mode, earlier: Earlier = None, dtype: torch.dtype | None = torch.float32
    ) -> Iterator["Sandbox"]:
        """Open a sandbox. Whatever ends the block, Ctrl-C included, the module and the random streams are restored.

        Args:
            earlier: state for the module to have in here, in place of its current one.
            dtype: tensors with less precision are replaced by copies that have this one. None keeps training's own.
        """
        device = subject.stage.trainer.strategy.root_device
        with ExitStack() as stack:
            check_signals = stack.enter_context(observers.unobserved())
            stack.enter_context(subject.stage.entered())
            sandbox = cls(subject, mode, earlier, dtype)
            sandbox._check_signals = check_signals
            stack.enter_context(borrowed_global_streams(0))
            stack.enter_context(environment.plain_execution(device))
            if sandbox.batch_dtype is not None:
                default_dtype = torch.promote_types(torch.get_default_dtype(), sandbox.batch_dtype)
                stack.enter_context(environment.exact_arithmetic(device, default_dtype))
            if any(isinstance(x, nn.RNNBase) and (mode != "train" or x.dropout) for x in sandbox._modules):
                # cuDNN refuses a backward pass through an RNN in eval mode, and its dropout state cannot be put back.
                stack.enter_context(environment.temporarily(torch.backends.cudnn, "enabled", False))
            stack.enter_context(environment.gradients_set_aside(sandbox._snapshot.reach.tensors))
            sandbox._set_up(stack)
            yield sandbox


def _stay(module: nn.Module, mode: bool = True) -> nn.Module:
    """Stand in for `train`, so that a step cannot leave eval mode by calling it."""
    return module


class _Counter(Iterator[Any]):
    """Stands in for an `itertools.count`, the one iterator that can be read without being advanced."""

    def __init__(self, original: Iterator[Any]) -> None:
        self._original = original

    def rewind(self) -> None:
        self._copy = copy.copy(self._original)

    def __next__(self) -> Any:
        return next(self._copy)
