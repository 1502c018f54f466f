"""A second trajectory: copies of the module and its optimizer, trained on other data."""

import copy
import itertools
from collections.abc import Iterator, Sized
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.optim import Optimizer

from lightning_vp.core.randomness import seed_for, seed_global_streams
from lightning_vp.core.schedules.base import Update
from lightning_vp.core.space import ParameterSpace, cast_like
from lightning_vp.core.track import Track
from lightning_vp.probing import batches, environment, internals, streams
from lightning_vp.probing.passes import LossFunction, step_loss
from lightning_vp.probing.sandbox import Sandbox
from lightning_vp.probing.snapshot import Snapshot


class GhostTrajectory:
    """Takes one update on `data` for each of the fit's, from the same weights and with the same hyperparameters."""

    def __init__(
        self,
        trainer: Trainer,
        optimizer: Optimizer,
        space: ParameterSpace,
        data: Any,
        loss_fn: LossFunction | None,
        seed: int,
    ) -> None:
        self._trainer, self._real_optimizer, self._real_space = trainer, optimizer, space
        self._loss_fn, self._seed = loss_fn, seed
        found = Snapshot([trainer.lightning_module], unsaved=set(map(id, space.parameters)))
        shared: dict[int, Any] = {id(item): item for item in found.unsearched if item is not optimizer}
        shared |= {id(tensor): tensor.detach().clone() for tensor in found.tensors if not tensor.is_leaf}
        self._module, self._optimizer, parameters = copy.deepcopy(
            (trainer.lightning_module, optimizer, space.parameters), shared
        )
        internals.attach_copy(self._module, trainer)
        for module in self._module.modules():
            environment.silence(module)
        if self._module.dtype in (torch.float16, torch.bfloat16):
            self._module.float()
        self._space = ParameterSpace(dict(zip(space.names, parameters, strict=True)))
        self._loader = streams.private_copy(data)
        self._epoch, self._position = 0, 0
        self._iterator: Iterator[Any] | None = None

    def _next_batch(self) -> Any:
        for _ in range(2):
            if self._iterator is None:
                seed_global_streams(seed_for(self._seed, "ghost epoch", self._epoch), self._space.device)
                self._iterator = itertools.islice(self._loader, self._position, None)
            for batch in self._iterator:
                self._position += 1
                return batch
            self._epoch, self._position, self._iterator = self._epoch + 1, 0, None
        raise ValueError("the ghost's `data` has no batches")

    def _loss(self, batch: Any, step: int, index: int) -> Tensor:
        seed_global_streams(seed_for(self._seed, "ghost", step, index), self._space.device)
        batch = internals.transfer(self._trainer, batches.clone(batch, self._space.dtype))
        return step_loss(self._module, batch, self._position - 1, self._loss_fn).mean()

    def feed(self, track: Track, step: int) -> None:
        """Take one update, and show it to `track`. A sandbox guards the user's module from the copy's closures."""
        with Sandbox.opened(self._trainer, self._real_space, "train") as sandbox:
            sandbox.rewind(seed_for(self._seed, "ghost", step))
            self._module.zero_grad()
            accumulate = self._trainer.accumulate_grad_batches
            group: list[Any] = []
            while len(group) < accumulate:
                group.append(self._next_batch())
                if (loss := self._loss(group[-1], step, len(group))).requires_grad:
                    (loss / accumulate).backward()
                if isinstance(getattr(self._loader, "dataset", self._loader), Sized) and self._position == len(
                    self._loader
                ):
                    break
            gradients = [p.grad for p in self._space.parameters]
            if all(gradient is None for gradient in gradients):
                return
            norm = self._space.norm_of([gradient for gradient in gradients if gradient is not None])
            update = Update(step, norm, lambda: self._space.flatten(gradients), lambda v: self._curve(group, step, v))
            track.observe(update, norm.isfinite())
            self._apply()

    def _curve(self, group: list[Any], step: int, vector: Tensor) -> Tensor:
        """Return the Hessian product on this update's batches, in eval mode."""
        snapshot = Snapshot([self._module], unsaved=set(map(id, self._space.parameters)))
        try:
            for module in self._module.modules():
                module.training = False
            loss = torch.stack([self._loss(batch, step, index) for index, batch in enumerate(group)]).mean()
            first = torch.autograd.grad(loss, self._space.parameters, create_graph=True, materialize_grads=True)
            pairs = zip(first, self._space.split(vector), strict=True)
            slope = sum((g.to_dense() * cast_like(part, g).conj()).sum().real for g, part in pairs)
            return self._space.flatten(torch.autograd.grad(slope, self._space.parameters, allow_unused=True))  # type: ignore[arg-type]
        finally:
            snapshot.restore()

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
