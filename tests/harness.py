"""Runs real Trainers and reads back what they wrote."""

import copy
import logging
import os
import random
import uuid
from dataclasses import dataclass
from functools import cached_property

import lightning as L
import numpy as np
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from lightning_utilities.core.apply_func import apply_to_collection

import lightning_vp as vp
from lightning_vp.reporting.tags import Catalogue
from tests import simulated

#: Many tests need float64, so a device other than CUDA is used only where `TEST_DEVICE` names it, as `.ci/gpu` does.
DEVICE = os.environ.get("TEST_DEVICE") or ("cuda" if torch.cuda.is_available() else "cpu")
if DEVICE == "sim":
    simulated.install()
QUIET = {
    "accelerator": "auto" if DEVICE == "sim" else DEVICE,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}
CALLBACKS = (*map(type, vp.diagnostics()), vp.GradientDecomposition, vp.SkipSGD)
CATALOGUE = Catalogue(tag for callback in CALLBACKS for tag in callback.tags)


def seed_all(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def device_streams():
    """The state of each accelerator's random stream."""
    if DEVICE == "cpu":
        return []
    module = torch.get_device_module(DEVICE)
    return [module.get_rng_state(index) for index in range(module.device_count())]


@dataclass
class Result:
    trainer: L.Trainer
    module: L.LightningModule
    streams: tuple

    @cached_property
    def run(self):
        return vp.read_run(self.trainer.logger.log_dir)

    @property
    def tags(self):
        return set(self.run.scalars)

    @property
    def card(self):
        return self.run.texts["vp_run_card"]

    def __getitem__(self, tag):
        """A tag's values by step, as the event file has them."""
        return dict(zip(*self.run.scalars[tag], strict=True))

    def last(self, tag):
        return self.run.scalars[tag].values[-1]

    def ours(self):
        return {tag: self[tag] for tag in self.tags if tag.startswith("vp_") and not tag.startswith("vp_overhead")}

    def training_state(self):
        """Everything that the promise of bit-identity covers."""
        return {
            "module": self.module.state_dict(),
            "modes": [module.training for module in self.module.modules()],
            "optimizers": [optimizer.state_dict() for optimizer in self.trainer.optimizers],
            "streams": self.streams,
            "metrics": {k: v for k, v in self.trainer.callback_metrics.items() if not k.startswith("vp_")},
            "curves": {tag: self[tag] for tag in self.tags if not tag.startswith("vp_")},
        }


def run_fit(folder, module, callbacks, train=None, val=None, *, seed=0, ckpt_path=None, package=L.pytorch, **options):
    datamodule = options.pop("datamodule", None)
    if not options.pop("figures", False):  # they would take most of the time of a small fit
        for callback in callbacks:
            callback.figures = False
    defaults = {**QUIET, "devices": 1, "enable_checkpointing": False, "default_root_dir": folder}
    defaults["logger"] = (TensorBoardLogger if package is L.pytorch else package.loggers.TensorBoardLogger)(folder)
    trainer = package.Trainer(callbacks=list(callbacks), **{**defaults, "log_every_n_steps": 1, **options})
    seed_all(seed)
    trainer.fit(module, train, val, datamodule=datamodule, ckpt_path=ckpt_path)
    streams = torch.get_rng_state(), device_streams(), np.random.get_state()[1:], random.getstate()
    return Result(trainer, module, streams)


def assert_identical(a, b, path="state"):
    """Compare nested containers bit for bit."""
    if isinstance(a, dict):
        assert a.keys() == b.keys(), path
        for key in a:
            assert_identical(a[key], b[key], f"{path}.{key}")
    elif isinstance(a, list | tuple):
        assert len(a) == len(b), path
        for index, (x, y) in enumerate(zip(a, b, strict=True)):
            assert_identical(x, y, f"{path}[{index}]")
    elif isinstance(a, torch.Tensor):
        a, b = (x.full_tensor() if hasattr(x, "full_tensor") else x.to_dense() for x in (a, b))
        assert a.device == b.device, path
        a, b = a.cpu(), b.cpu()
        torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True, msg=lambda message: f"{path}: {message}")
    elif isinstance(a, np.ndarray):
        assert np.array_equal(a, b), path
    else:
        assert a == b or (a != a and b != b), f"{path}: {a} != {b}"


def fit_with_and_without(fit, build, callbacks, **options):
    """Fit what `build` returns twice, check that the callbacks changed nothing, and return both results."""
    results = []
    for extra in ([], callbacks):
        seed_all(1)
        module, *loaders = build()
        results.append(fit(module, extra, *loaders, **copy.deepcopy(options)))
    assert_identical(results[0].training_state(), results[1].training_state())
    return results


def spy():
    """Return a function that notes its argument, and the notes. Probes would undo an `append` that they can reach."""
    name, notes, handler = f"spy {uuid.uuid4()}", [], logging.Handler()
    handler.emit = lambda record: notes.append(record.msg)
    logging.getLogger(name).addHandler(handler)
    logging.getLogger(name).propagate = False
    return lambda value: logging.getLogger(name).critical(value), notes


def messages(caught):
    """The library's warnings among those that were caught."""
    return [str(warning.message) for warning in caught if issubclass(warning.category, vp.DiagnosticWarning)]


def flat(tensors):
    return np.concatenate([t.detach().to_dense().cpu().double().reshape(-1).numpy() for t in tensors])


def _state(module):
    """A copy that a float64 module can load, so on the host where the device may lack that type."""
    state = copy.deepcopy(module.state_dict())
    return state if DEVICE in ("cpu", "cuda") else apply_to_collection(state, torch.Tensor, torch.Tensor.cpu)


class Recorder(L.Callback):
    """Keeps each update's weights, gradient, learning rates and batches, and the final weights."""

    def __init__(self):
        self.weights, self.gradients, self.rates, self.batches, self.states = [], [], [], [], []
        self._group = []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if not self._group:
            self.states.append(_state(module))
        self._group.append(copy.deepcopy(batch))

    def on_before_optimizer_step(self, trainer, module, optimizer):
        rate = {id(p): group["lr"] for group in optimizer.param_groups for p in group["params"]}
        parameters = list(module.parameters())
        self.weights.append(flat(parameters))
        self.gradients.append(flat(torch.zeros_like(p) if p.grad is None else p.grad for p in parameters))
        self.rates.append(np.concatenate([np.full(p.numel(), float(rate.get(id(p), 0.0))) for p in parameters]))
        self.batches.append(self._group)
        self._group = []

    def on_train_end(self, trainer, module):
        self.weights.append(flat(module.parameters()))
        self.states.append(_state(module))
