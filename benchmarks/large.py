"""Models of the size that is trained on a GPU, from random weights and on random data."""

import contextlib
import gc
import io
import tempfile
import warnings

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_vp as vp
from benchmarks.promise import ALLOWANCE, BUDGET, LowRank, points
from benchmarks.timing import now
from examples import common


class _Module(L.LightningModule):
    def __init__(self, net: nn.Module, loss) -> None:
        super().__init__()
        self.net, self.loss = net, loss

    def training_step(self, batch, batch_idx):
        return self.loss(self.net, *batch)

    def configure_optimizers(self):
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], 1e-4)


def _resnet50():
    from torchvision.models import resnet50

    def loss(net, images, labels):
        return nn.functional.cross_entropy(net(images / 255), labels)

    data = torch.randint(256, (12_288, 3, 224, 224), dtype=torch.uint8), torch.randint(1000, (12_288,))
    return _Module(resnet50(), loss), data, 128


def _gpt2(lora: bool = False):
    from transformers import GPT2Config, GPT2LMHeadModel

    net = GPT2LMHeadModel(GPT2Config(use_cache=False)).requires_grad_(not lora)
    for block in net.transformer.h if lora else ():
        block.attn.c_attn = LowRank(block.attn.c_attn, 768, 3 * 768)
    return _Module(net, lambda net, x: net(x, labels=x).loss), (torch.randint(50_257, (12_288, 512)),), 8


_MODELS = {"ResNet-50": _resnet50, "GPT-2": _gpt2, "GPT-2 with LoRA": lambda: _gpt2(lora=True)}


def _fit(name: str, steps: int, diagnose: bool) -> tuple[float, float, vp.Run]:
    """Return a fit's seconds, its peak memory on the device in GB, and what it logged."""
    L.seed_everything(0, verbose=False)
    module, tensors, batch_size = _MODELS[name]()
    train, heldout = (TensorDataset(*(x[rows] for x in tensors)) for rows in (slice(2048, None), slice(2048)))
    train = common.loader(train, batch_size, num_workers=4, pin_memory=True, persistent_workers=True)
    callbacks = vp.diagnostics(heldout=DataLoader(heldout, batch_size)) * diagnose
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*leaves out")
        trainer, began = common.trainer(callbacks, folder, max_steps=steps, precision="bf16-mixed"), now()
        trainer.fit(module, train)
        return now() - began, torch.cuda.max_memory_allocated() / 1e9, vp.read_run(folder)


def half_precision(options) -> None:
    """Whole fits in bf16-mixed with AdamW, after a warm-up: a plain one, then one with the defaults. It needs CUDA."""
    rows = []
    for name in _MODELS:
        _fit(name, 10, False)
        (plain, plain_peak, _), (ours, peak, run) = (_fit(name, options.steps, diagnose) for diagnose in (False, True))
        used = (ours - plain) / max(BUDGET * plain, ALLOWANCE)
        fraction = f"{run.scalars['vp_overhead/fraction'].values[-1]:.1%}"
        rows.append([name, plain, f"{ours - plain:.1f}", f"{used:.2f}", fraction, points(run), plain_peak, peak])
    header = ["Model", "Plain, s", "Added, s", "Of the limit", "`vp_overhead/fraction`", "Points"]
    common.print_table([*header, "Plain peak, GB", "Ours"], rows)
