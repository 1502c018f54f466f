"""Memory, growth with size, and the cost through the other interfaces. As a script, it is one case's process."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import TensorDataset

import lightning_vp as vp
from benchmarks.timing import timed_fit
from benchmarks.workloads import NETWORKS, workload
from examples import common

_FAMILIES = (
    "Isotropic",
    "FixedGeometry",
    "AdaptiveScalar",
    "AdaptiveDiagonal",
    "AdamLike",
    "LowRank",
    "CurvatureAware",
    "PrefixObservable",
    "Ghost",
)


def _noise_images(count: int) -> torch.utils.data.DataLoader:
    return common.loader(TensorDataset(torch.randn(count, 1, 28, 28), torch.randint(10, (count,))), 32)


def _peak(network: str, family: str, steps: str) -> None:
    """Print the parameters, and the peak resident bytes of one fit."""
    module, callbacks = common.Classifier(NETWORKS[network](), 0.01), []
    if family != "none":
        shared = {"heldout": _noise_images(64), "every_n_steps": 2, "figures": False}
        references = {"s": vp.Ghost(vp.AdamLike(), _noise_images(64))} if family == "Ghost" else None
        schedule = getattr(vp, "AdamLike" if references else family)()
        callbacks = [
            vp.PredictableCovariance({"s": schedule}, references=references, **shared),
            *vp.diagnostics(**shared)[1:],
        ]
    run = common.fit(module, _noise_images(64), callbacks, max_steps=int(steps), accelerator="cpu")
    assert family == "none" or "vp_sharpness/s" in run.scalars
    # `ru_maxrss` would include the peak of the parent process.
    kilobytes = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    print(sum(p.numel() for p in module.parameters()), 1024 * int(kilobytes))


def _two_ranks() -> None:
    """Print the overhead of a default fit on two CPU processes."""
    logger = TensorBoardLogger(tempfile.mkdtemp(), "", "")
    callbacks = vp.diagnostics(heldout=_noise_images(2048))
    options = {"enable_progress_bar": False, "enable_checkpointing": False, "max_steps": 2000, "logger": logger}
    trainer = L.Trainer(callbacks=callbacks, accelerator="cpu", devices=2, strategy="ddp", **options)
    trainer.fit(common.Classifier(NETWORKS["MLP"]()), common.loader(_noise_images(8192).dataset, 128))
    if trainer.is_global_zero:
        print(vp.read_run(logger.log_dir).scalars["vp_overhead/fraction"].values[-1])


def child(*arguments: str, **environment: str) -> list[float]:
    done = subprocess.run(
        [sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True, check=True
    )
    return [float(word) for word in done.stdout.strip().splitlines()[-1].split()]


def _peak_of(network: str, family: str, steps: int = 4) -> list[float]:
    # With a fixed threshold glibc gives freed blocks back, so resident memory follows the live tensors.
    return child("-m", __name__, "peak", network, family, str(steps), MALLOC_MMAP_THRESHOLD_="65536")


def memory(options) -> None:
    """Peak memory above a plain fit's, in parameter-sized vectors, with 10⁷ parameters. It needs Linux."""
    size, plain = _peak_of("MLP, 10⁷", "none")
    cases = [(family, 4) for family in _FAMILIES] + [("Isotropic", 40)]
    rows = [
        [f"`{family}`", steps // 2, f"{(_peak_of('MLP, 10⁷', family, steps)[1] - plain) / (4 * size):.1f}"]
        for family, steps in cases
    ]
    common.print_table(["Schedule", "Measurements", "Vectors"], rows)


def scaling(options) -> None:
    """How much the added time grows when one size grows tenfold. 10 is linear."""

    def added(network: str = "MLP", samples: int = 2048, steps: int = 10) -> float:
        work = workload(options.fashion, network, 256, heldout=20_480)
        shared = {"heldout_samples": samples, "train_samples": samples, "every_n_steps": 10, "figures": False}
        return timed_fit(work.module, work.train, vp.diagnostics(**work.whole_samples, **shared), max_steps=steps).added

    rows = [
        ["Parameters, from 10⁶", added("MLP, 10⁷", 512) / added("MLP, 10⁶", 512)],
        ["Samples, from 2,048", added(samples=20_480) / added()],
        ["Steps, from 30", added(steps=300) / added(steps=30)],
    ]
    common.print_table(["Size", "Growth"], rows)


def interfaces(options) -> None:
    """The import, a default fit through LightningCLI on the digits (5,000 steps of 64), and two DDP ranks."""
    script = (
        "from time import perf_counter as now; t = now(); import lightning; m = now(); "
        "import lightning_vp; print((now() - t) / (m - t))"
    )
    rows = [["`import lightning_vp` over `import lightning`", min(child("-c", script)[0] for _ in range(3))]]
    with tempfile.TemporaryDirectory() as folder:
        fit = ["-m", "examples.cli", "fit", "--config", "examples/configs/defaults.yaml", "--trainer.max_epochs=500"]
        quiet = [
            "--trainer.enable_progress_bar=false",
            "--trainer.enable_checkpointing=false",
            "--trainer.limit_val_batches=0",
        ]
        subprocess.run(
            [sys.executable, *fit, *quiet, f"--trainer.default_root_dir={folder}"], capture_output=True, check=True
        )
        fraction = vp.read_run(f"{folder}/lightning_logs/version_0").scalars["vp_overhead/fraction"].values[-1]
    rows.append(["LightningCLI, by `vp_overhead/fraction`", 1 / (1 - fraction)])
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    rows.append(
        ["Two ranks, 2,000 steps of 2 × 128, the same way", 1 / (1 - child(*launch, "-m", __name__, "ranks")[0])]
    )
    common.print_table(["Interface", "Ratio"], rows)


if __name__ == "__main__":
    {"peak": _peak, "ranks": _two_ranks}[sys.argv[1]](*sys.argv[2:])
