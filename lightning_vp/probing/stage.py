"""What a probe's step sees of the Trainer: where the fit stands, and loggers that lead nowhere."""

import itertools
import os
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers.logger import DummyLogger
from torch import Tensor, nn

from lightning_vp.probing import internals, observers
from lightning_vp.probing.environment import shadowed, temporarily
from lightning_vp.probing.snapshot import Snapshot

_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_MIRRORED_FOLDERS = 200


class _QuietLogger(DummyLogger):
    """Has the real logger's name and version, and scratch folders in place of its own, so that paths can be built."""

    def __init__(self, real: Any, mirror: Callable[[str | None], str | None]) -> None:
        super().__init__()
        self._real, self._mirror = real, mirror

    name = property(lambda self: self._real.name)
    version = property(lambda self: self._real.version)
    log_dir = property(lambda self: self._mirror(self._real.log_dir))
    save_dir = property(lambda self: self._mirror(self._real.save_dir))
    root_dir = property(lambda self: self._mirror(self._real.root_dir))


@dataclass
class Stage:
    """The fit as probes see it.

    Attributes:
        batch_index: the `batch_idx` of the latest batch for which the step gave a loss, if there has been one.
        position: the epoch and the step to show in place of the Trainer's, which counts past the last that ran.
        intact: whether nothing has been seen that probes changed and could not put back.
        row_state: hashes of the tensors with an entry for each row of a batch, as they were last seen.
        written: the ids of the large frozen tensors that a step has been seen to write to.
    """

    trainer: Trainer
    batch_index: int | None = None
    position: tuple[int, int] | None = None
    intact: bool = True
    row_state: Collection[int] = ()
    written: set[int] = field(default_factory=set)

    @property
    def has_transfer_hooks(self) -> bool:
        """Whether the user's code runs when a batch is moved to the device."""
        owners = self.trainer.lightning_module, getattr(self.trainer, "datamodule", None)
        return any(owner is not None and internals.overrides(owner, *_TRANSFER_HOOKS) for owner in owners)

    def snapshot(self, module: nn.Module, loss_fn: object, unsaved: Iterable[Tensor], *others: object) -> Snapshot:
        """Save what `loss_fn`, or else the module's step, can reach. The values of `unsaved` are left out."""
        entries = ["per_sample_loss" if loss_fn else "training_step"]
        if self.has_transfer_hooks:
            entries += ["datamodule", *_TRANSFER_HOOKS]
        # A copy of the module may hold closures over the original.
        groups = [optimizer.param_groups for optimizer in self.trainer.optimizers]
        roots = [*others, groups, loss_fn, self.trainer, self.trainer.lightning_module, module]
        return Snapshot(roots, entries, set(map(id, unsaved)), self.written)

    def running(self, stage: str) -> Any:
        """Make `trainer.training` and `trainer.validating` answer as in the stage "train" or "validate"."""
        # Each of Lightning's two packages has its own enum.
        stages: Any = type(self.trainer.state.stage)
        return temporarily(self.trainer.state, "stage", stages(stage))

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Let the step reach no logger, file or checkpoint through the Trainer, and undo any request to stop."""
        trainer = self.trainer
        with ExitStack() as stack:

            @cache
            def mirror(folder: str | None) -> str | None:
                if folder is None:
                    return None
                scratch = stack.enter_context(tempfile.TemporaryDirectory())
                for path, _, _ in itertools.islice(os.walk(folder), _MIRRORED_FOLDERS):
                    os.makedirs(os.path.join(scratch, os.path.relpath(path, folder)), exist_ok=True)
                return scratch

            stack.enter_context(temporarily(trainer, "loggers", [_QuietLogger(x, mirror) for x in trainer.loggers]))
            stack.enter_context(temporarily(trainer, "should_stop", trainer.should_stop))
            save = observers.after_the_probe(trainer.save_checkpoint, observers.ignore)
            stack.enter_context(shadowed(trainer, "save_checkpoint", save))
            stack.enter_context(self.running("train"))
            if self.position is not None:
                stack.callback(internals.stand_at, trainer, trainer.current_epoch, trainer.global_step)
                internals.stand_at(trainer, *self.position)
            yield
