"""The budget's promise, on settings that a seed draws. As a script, it is one fit's process."""

import json
import math
import os
import random
import re
import subprocess
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import EarlyStopping
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

import lightning_vp as vp
from benchmarks.timing import timed_fit
from examples import common

BUDGET, ALLOWANCE = 0.05, 3.0
CURVES = ("vp_loss/gap", "vp_fluctuation/isotropic", "vp_deviation/isotropic", "vp_sharpness/isotropic")
#: For each model: a sample's shape or length, its batch sizes, and roughly the seconds for a batch and for a sample.
_MODELS = {
    "MLP": ((1, 28, 28), (1, 2, 8, 32, 256, 1024), 2e-3, 2e-5),
    "CNN": ((1, 28, 28), (2, 4, 16, 64, 256, 1024), 3e-3, 8e-5),
    "Transformer": (16, (1, 4, 16, 64, 256), 8e-3, 2e-4),
    "LoRA": (64, (1, 2, 4, 8), 3e-2, 4e-2),
    "CNN, 0.6 MB samples": ((3, 224, 224), (2, 4, 16, 64), 4e-3, 3e-3),
}
_TWISTS = ("", "stream", "", "EarlyStopping", "", "two ranks")


@dataclass(frozen=True)
class Setting:
    model: str
    batch: int
    accumulation: int
    steps: int
    twist: str


def draw(seed: int, count: int, longest: float) -> list[Setting]:
    """Return settings that cover every model and twist, each of which trains for about `longest` seconds at most."""
    rng, settings = random.Random(seed), []
    while len(settings) < count:
        model, twist = list(_MODELS)[len(settings) % len(_MODELS)], _TWISTS[len(settings) % len(_TWISTS)]
        _, sizes, per_batch, per_sample = _MODELS[model]
        steps = int(float(f"{100 * 200 ** rng.random():.1g}"))
        setting = Setting(model, rng.choice(sizes), rng.choice((1, 8)), steps, twist)
        seconds = steps * setting.accumulation * (per_batch + setting.batch * per_sample) * (1 + (twist == "two ranks"))
        if seconds <= longest:
            settings.append(setting)
    return settings


class _Samples(Dataset):
    """Made on demand from a few patterns, so that the data set itself takes no memory."""

    def __init__(self, shape, indices: range) -> None:
        self.indices, generator = indices, torch.Generator().manual_seed(0)
        self.length = shape if isinstance(shape, int) else math.prod(shape)
        self.shape, size = None if isinstance(shape, int) else shape, (self.length + 200_000,)
        self.tape = (
            torch.randn(size, generator=generator) if self.shape else torch.randint(100, size, generator=generator)
        )

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int):
        x = self.tape[self.indices[index] :][: self.length]
        return x.view(self.shape) if self.shape else x, int(abs(float(x[:4].sum())) * 2) % 10


class _Stream(IterableDataset):
    def __init__(self, samples: _Samples) -> None:
        self.samples = samples

    def __iter__(self):
        return map(self.samples.__getitem__, range(len(self.samples)))


class LowRank(nn.Module):
    """A frozen linear layer with a trained correction of rank 8."""

    def __init__(self, base: nn.Module, inputs: int, outputs: int) -> None:
        super().__init__()
        self.base, self.down, self.up = base, nn.Linear(inputs, 8, bias=False), nn.Linear(8, outputs, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.base(x) + self.up(self.down(x))


class _Encoder(nn.Module):
    def __init__(self, width: int, layers: int, lora: bool) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
        self.embed, self.body = nn.Embedding(100, width), nn.TransformerEncoder(layer, layers)
        self.requires_grad_(not lora)
        for block in self.body.layers if lora else ():
            block.linear1, block.activation_relu_or_gelu = LowRank(block.linear1, width, 4 * width), 0
        self.head = nn.Linear(width, 10)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.body(self.embed(tokens)).mean(1))


def _network(model: str) -> nn.Module:
    if model in ("Transformer", "LoRA"):
        return _Encoder(512, 4, True) if model == "LoRA" else _Encoder(48, 2, False)
    if model in ("MLP", "CNN"):
        return common.mlp(28) if model == "MLP" else common.cnn(28)
    blocks = [x for a, b in ((3, 8), (8, 16), (16, 32)) for x in (nn.Conv2d(a, b, 3, 2), nn.BatchNorm2d(b), nn.ReLU())]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))


class _Module(common.Classifier):
    """Its monitored value stops improving after `stop` steps."""

    def __init__(self, net: nn.Module, stop: int) -> None:
        super().__init__(net, 0.01)
        self.stop = stop

    def validation_step(self, batch, batch_idx):
        self.net(batch[0])
        self.log("progress", -float(min(self.global_step, self.stop)), batch_size=1)


def points(run: vp.Run) -> str:
    """Return how many points each of `CURVES` has."""
    return ", ".join(str(len(run.scalars[tag].steps) if tag in run.scalars else 0) for tag in CURVES)


def _resident(kind: str) -> float:
    return int(re.findall(rf"{kind}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1e3


def _fit(setting: Setting, diagnose: bool) -> None:
    """Print one fit's figures as JSON. A plain fit is cut short, since only its memory is wanted."""
    L.seed_everything(0, verbose=False)
    shape, ranks = _MODELS[setting.model][0], 1 + (setting.twist == "two ranks")
    steps, update = setting.steps, setting.batch * setting.accumulation * ranks
    size = min(max(steps // 4, 25) * update, 150_000 // update * update)
    sets = [_Samples(shape, range(size)), _Samples(shape, range(150_000, 160_000))]
    stream = setting.twist == "stream"
    train, val = (DataLoader(_Stream(x) if stream else x, setting.batch, not stream and x is sets[0]) for x in sets)
    checks = max(steps // 4, 1)
    options = {"max_steps": steps if diagnose else 3, "accumulate_grad_batches": setting.accumulation}
    options |= {"val_check_interval": checks * setting.accumulation, "check_val_every_n_epoch": None}
    options |= {"limit_val_batches": max(checks * setting.accumulation // 5, 1), "num_sanity_val_steps": 0}
    others = [EarlyStopping("progress", patience=1)] * (setting.twist == "EarlyStopping" and diagnose)
    options |= {"max_steps": 20 * steps} if others else {}
    options |= {"devices": 2, "strategy": "ddp"} if ranks > 1 else {}
    module = _Module(_network(setting.model), steps - checks)
    timing = timed_fit(
        module, train, vp.diagnostics() * diagnose, others, val_dataloaders=val, accelerator="cpu", **options
    )
    if not int(os.environ.get("RANK", 0)):
        scalars, card = timing.run.scalars, timing.run.texts.get("vp_run_card", "")
        sharp = [scalars[tag].values[-1] for part in ("", "/stderr") if (tag := CURVES[3] + part) in scalars]
        figures = {
            "plain": timing.wall - timing.added,
            "added": timing.added,
            "points": points(timing.run),
            "gap": next(iter(re.findall(r"gap of \S+ ± (\S+)", card)), ""),
            "sharpness": f"{sharp[1] / abs(sharp[0]):.0%}" if sharp else "",
            "peak": _resident("VmHWM"),
        }
        print(json.dumps(figures))


def run(setting: Setting, diagnose: bool) -> dict:
    """Return the figures of a fit in a process of its own."""
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = [
        sys.executable,
        *launch * (setting.twist == "two ranks"),
        "-m",
        __name__,
        json.dumps([asdict(setting), diagnose]),
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{setting} failed: {done.stderr[-2000:]}")
    return json.loads(done.stdout.strip().splitlines()[-1])


def grid(options) -> None:
    """Default diagnostics on 24 settings, the worst first. The limit is 5% of the plain fit or 3 s. It needs Linux."""
    rows = []
    for setting in draw(options.seed, 24, options.longest):
        ours, plain = run(setting, True), run(setting, False)
        used = ours["added"] / max(BUDGET * ours["plain"], ALLOWANCE)
        cells = [f"{ours['plain']:.0f}", f"{ours['added']:.1f}", f"{used:.2f}", ours["points"]]
        rows.append(
            [*asdict(setting).values(), *cells, ours["gap"], ours["sharpness"], round(ours["peak"] - plain["peak"])]
        )
    header = ["Model", "Batch", "Accumulation", "Steps", "With", "Plain, s", "Added, s", "Of the limit", "Points"]
    rows.sort(key=lambda row: -float(row[7]))
    common.print_table([*header, "Gap, ±", "Sharpness error", "Memory, MB"], rows)


if __name__ == "__main__":
    given, diagnose = json.loads(sys.argv[1])
    _fit(Setting(**given), diagnose)
