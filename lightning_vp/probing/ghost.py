"""A second trajectory: copies of the module and its optimizer, trained on other data."""

import copy
import itertools
from collections.abc import Iterator, Sized
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.optim import Optimizer

from lightning_vp.core.randomness import borrowed_global_streams, seed_for, seed_global_streams
from lightning_vp.core.ranks import Ranks
from lightning_vp.core.schedules.base import Update
from lightning_vp.core.space import ParameterSpace
from lightning_vp.core.track import Track
from lightning_vp.probing import batches, environment, hessian, internals, loaders, observers
from lightning_vp.probing.passes import Recipe, step_loss
from lightning_vp.probing.pieces import Piece
from lightning_vp.probing.probe import Probe
from lightning_vp.probing.reach import Reach
from lightning_vp.probing.sandbox import Sandbox, Subject


class GhostTrajectory:
    """Takes one update on `data` for each of the fit's, from the same weights and with the same hyperparameters."""

    def __init__(self, real: Subject, optimizer: Optimizer, data: Any, seed: int) -> None:
        self._real, self._trainer, self._real_optimizer = real, real.stage.trainer, optimizer
        self._loader, self._seed = data, seed
        found = Reach([real.module], ())
        shared: dict[int, Any] = {id(item): item for item in (*found.opaque, *found.guarded, *found.outside)}
        shared |= {id(item): observers.Muted(item) for item in found.writers}
        shared |= {id(item): item for item in found.channels if type(item) is itertools.count}
        shared |= {id(item): observers.Closed(item) for item in found.channels if id(item) not in shared}
        shared |= {id(tensor): tensor.detach().clone() for tensor in found.tensors if not tensor.is_leaf}
        shared.pop(id(optimizer), None)
        self._module, self._optimizer, parameters = copy.deepcopy(
            (real.module, optimizer, real.space.parameters), shared
        )
        internals.attach_copy(self._module, self._trainer)
        for module in self._module.modules():
            environment.silence(module)
        if self._module.dtype in (torch.float16, torch.bfloat16):
            self._module.float()
        self._space = ParameterSpace(dict(zip(real.space.names, parameters, strict=True)))
        subject = Subject(real.stage, self._module, self._space, real.loss_fn)
        self._probe = Probe(subject, Recipe(batch_size=1), Ranks(), seed, observers.ignore)
        self._epoch, self._position = 0, 0
        self._iterator: Iterator[Any] | None = None

    def _next_batch(self) -> Any:
        for _ in range(2):
            if self._iterator is None:
                seed = seed_for(self._seed, "ghost epoch", self._epoch)
                epoch = loaders.read(self._loader, seed, ours=True)
                self._iterator = itertools.islice(epoch, self._position, None)
            for batch in self._iterator:
                self._position += 1
                return batch
            self._epoch, self._position, self._iterator = self._epoch + 1, 0, None
        raise ValueError("the ghost's `data` has no batches")

    def _next_update(self) -> Iterator[tuple[int, Any]]:
        sized = isinstance(getattr(self._loader, "dataset", self._loader), Sized)
        for _ in range(self._trainer.accumulate_grad_batches):
            batch = self._next_batch()
            yield self._position - 1, batch
            if sized and self._position == len(self._loader):
                return

    def feed(self, track: Track, step: int) -> None:
        """Take one update, and show it to `track`. A sandbox guards the user's module from the copy's closures."""
        group, pieces = list(self._next_update()), []
        with Sandbox.opened(self._real, "train") as sandbox:
            sandbox.rewind(seed_for(self._seed, "ghost", step))
            sandbox.expose()
            self._module.zero_grad()
            for number, (index, batch) in enumerate(group, start=1):
                seed_global_streams(seed_for(self._seed, "ghost", step, number))
                batch = internals.transfer(self._trainer, batches.clone(batch, self._space.dtype))
                kept = batches.clone(batch) if track.schedule.needs_hessian else None
                losses = step_loss(self._module, batch, index, self._real.loss_fn)
                if losses is not None and losses.requires_grad:
                    (losses.mean() / self._trainer.accumulate_grad_batches).backward()
                    rows = losses.numel()
                    pieces.append(Piece.placed_by_trainer(kept, rows, index).alone("ghost", number))
        gradients = [p.grad for p in self._space.parameters]
        if all(gradient is None for gradient in gradients):
            return

        def curve(vector: Tensor) -> Tensor:
            method = self._probe.hessian_method(pieces[0])
            with self._probe.open(step, train=False, dtype=method.dtype) as passes:
                return hessian.mean_product(passes, pieces, method, vector)

        norm = self._space.norm_of([gradient for gradient in gradients if gradient is not None])
        track.observe(Update(step, norm, lambda: self._space.flatten(gradients), curve), norm.isfinite())
        with borrowed_global_streams(seed_for(self._seed, "ghost update", step)):
            self._apply()

    def _apply(self) -> None:
        if limit := self._trainer.gradient_clip_val:
            by_value = self._trainer.gradient_clip_algorithm == "value"
            (torch.nn.utils.clip_grad_value_ if by_value else torch.nn.utils.clip_grad_norm_)(
                self._space.parameters, limit
            )
        for own, real in zip(self._optimizer.param_groups, self._real_optimizer.param_groups, strict=True):
            own.update({key: value for key, value in real.items() if key != "params"})
        self._optimizer.step()

    def state_dict(self) -> dict[str, Any]:
        """Return the ghost's weights, optimizer state and place in its data, with tensors on the CPU."""
        state = {
            "module": dict(self._module.state_dict()),
            "optimizer": self._optimizer.state_dict()["state"],
            "place": [self._epoch, self._position],
        }
        return apply_to_collection(state, Tensor, lambda tensor: tensor.detach().to("cpu", copy=True))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from `state_dict`."""
        self._module.load_state_dict(state["module"])
        self._optimizer.load_state_dict({**self._optimizer.state_dict(), "state": state["optimizer"]})
        self._epoch, self._position = state["place"]
