"""Models of the size that is trained on a GPU, from random weights and on random data."""

import contextlib
import gc
import io
import math
import tempfile
import time
import traceback
import warnings
from dataclasses import dataclass
from functools import partial

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import lightning_vp as vp
from benchmarks.promise import ALLOWANCE, BUDGET, LowRank, points
from examples import common

_HEADER = [
    *("Model", "Plain, s", "Added, s", "Of the limit", "`vp_overhead/fraction`", "Points"),
    *("Plain peak, GB", "Ours", "One measurement, steps", "Its peak, GB"),
]
#: The batches in each sample of the timed measurement, and so the steps that gather the training sample.
_SAMPLE = 2


class _Module(L.LightningModule):
    def __init__(self, net: nn.Module, loss) -> None:
        super().__init__()
        self.net, self.loss = net, loss

    def training_step(self, batch, batch_idx):
        return self.loss(self.net, *batch)

    def configure_optimizers(self):
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], 1e-4)


class _Windows(Dataset):
    """Overlapping windows on one random tape, which are all different and take no time to build."""

    def __init__(self, shape: tuple, values: int, count: int, seed: int) -> None:
        self.shape, self.count, generator = shape, count, torch.Generator().manual_seed(seed)
        tape = torch.randint(values, (math.prod(shape) + count,), generator=generator)
        self.tape = tape.byte() if values <= 256 else tape

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int):
        return self.tape[index : index + math.prod(self.shape)].view(self.shape), index % 1000


def _resnet50(tiny: bool):
    from torchvision.models.resnet import Bottleneck, ResNet, resnet50

    def loss(net, images, labels):
        return nn.functional.cross_entropy(net(images / 255), labels)

    if not tiny:
        return _Module(resnet50(), loss), partial(_Windows, (3, 224, 224), 256), 128
    net = ResNet(Bottleneck, [1, 1, 1, 1], width_per_group=2)
    net.layer2, net.layer3, net.layer4, net.fc = nn.Identity(), nn.Identity(), nn.Identity(), nn.Linear(256, 1000)
    return _Module(net, loss), partial(_Windows, (3, 8, 8), 256), 8


def _gpt2(tiny: bool, lora: bool = False):
    from transformers import GPT2Config, GPT2LMHeadModel

    small = {"vocab_size": 300, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    config = GPT2Config(use_cache=False, bos_token_id=0, eos_token_id=0, **(small if tiny else {}))
    net = GPT2LMHeadModel(config).requires_grad_(not lora)
    for block in net.transformer.h if lora else ():
        block.attn.c_attn = LowRank(block.attn.c_attn, config.n_embd, 3 * config.n_embd)
    data = partial(_Windows, (8 if tiny else 512,), config.vocab_size)
    return _Module(net, lambda net, x, _: net(x, labels=x).loss), data, 8


_MODELS = {"ResNet-50": _resnet50, "GPT-2": _gpt2, "GPT-2 with LoRA": partial(_gpt2, lora=True)}


def _now() -> float:
    torch.accelerator.synchronize()
    return time.perf_counter()


def _peak_since_last_asked() -> float:
    """Return GB, or NaN on a device whose allocator keeps no peak."""
    try:
        peak = torch.accelerator.max_memory_allocated()
        torch.accelerator.reset_peak_memory_stats()
    except RuntimeError:
        return math.nan
    return peak / 1e9


class _Stopwatch(L.Callback):
    """Times the mean step, leaving out the first `_SAMPLE` and the last, which hold what happens only once."""

    def on_train_batch_start(self, trainer, *args) -> None:
        if trainer.global_step == _SAMPLE:
            self.began = _now()
        elif trainer.global_step == trainer.max_steps - 1:
            self.seconds = (_now() - self.began) / (trainer.global_step - _SAMPLE)


@dataclass
class _Fit:
    seconds: float
    peak: float
    run: vp.Run


def _fit(name: str, tiny: bool, steps: int, callbacks=lambda heldout: []) -> _Fit:
    L.seed_everything(0, verbose=False)
    module, data, batch_size = _MODELS[name](tiny)
    workers = {} if tiny else {"num_workers": 4, "pin_memory": True, "persistent_workers": True}
    train = common.loader(data(64 if tiny else 10_240, seed=1), batch_size, **workers)
    heldout = DataLoader(data(16 if tiny else 2048, seed=2), batch_size)
    gc.collect()
    _peak_since_last_asked()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*leaves out")
        warnings.simplefilter("error", vp.DiagnosticFailure)
        trainer = common.trainer(callbacks(heldout), folder, max_steps=steps, precision="bf16-mixed")
        began = _now()
        trainer.fit(module, train)
        return _Fit(_now() - began, _peak_since_last_asked(), vp.read_run(folder))


def _row(name: str, steps: int, tiny: bool) -> list:
    fit, without, within = partial(_fit, name, tiny), _Stopwatch(), _Stopwatch()
    cheaper = {"draws": 1, "figures": False} if tiny else {}

    def measuring(heldout: DataLoader) -> list:
        sizes = dict.fromkeys(("heldout_samples", "train_samples"), _SAMPLE * heldout.batch_size)
        return [within, *vp.diagnostics(heldout=heldout, every_n_steps=_SAMPLE, **sizes | cheaper | {"figures": False})]

    fit(1 if tiny else 10)
    plain = fit(steps, lambda heldout: [without])
    ours = fit(steps, lambda heldout: vp.diagnostics(heldout=heldout, **cheaper))
    measured, added = fit(2 * _SAMPLE + 1, measuring), ours.seconds - plain.seconds
    return [
        *(name, plain.seconds, f"{added:.1f}", f"{added / max(BUDGET * plain.seconds, ALLOWANCE):.2f}"),
        *(f"{ours.run.scalars['vp_overhead/fraction'].values[-1]:.1%}", points(ours.run), plain.peak, ours.peak),
        *(f"{_SAMPLE * (within.seconds / without.seconds - 1):.0f}", measured.peak),
    ]


def half_precision(options) -> None:
    """Whole fits in bf16-mixed with AdamW, after a warm-up: a plain one, then one with the defaults.

    The last two columns are for one measurement by all four callbacks under `every_n_steps`, on two batches of
    held-out data and two of training data. It needs an accelerator.
    """
    if not torch.accelerator.is_available():
        raise SystemExit("The benchmark `large` needs an accelerator.")
    rows = []
    for name in _MODELS:
        try:
            rows.append(_row(name, options.steps, options.tiny))
        except Exception:  # the other models may still work
            traceback.print_exc()
            continue
        cells = (f"{cell:.3g}" if isinstance(cell, float) else cell for cell in rows[-1])
        print("; ".join(f"{title}: {cell}" for title, cell in zip(_HEADER, cells, strict=True)), flush=True)
    print(f"\n{device_name()}, torch {torch.__version__}, {options.steps} steps{', tiny models' * options.tiny}:\n")
    common.print_table(_HEADER, rows)
    if len(rows) < len(_MODELS):
        raise SystemExit("Some models failed.")


def device_name() -> str:
    """Return the name of the accelerator, or its type where torch knows no name."""
    module = torch.get_device_module()
    return (
        module.get_device_name() if hasattr(module, "get_device_name") else str(torch.accelerator.current_accelerator())
    )
