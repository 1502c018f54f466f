"""The data, models and fitting loop that the studies and benchmarks share."""

import argparse
import contextlib
import io
import logging
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import fsspec
import lightning as L
import numpy as np
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_vp as vp


@dataclass(frozen=True)
class Data:
    """Images of shape (N, 1, side, side) with ten classes. `test` is never shown to a callback."""

    pool: TensorDataset
    test: TensorDataset

    @property
    def side(self) -> int:
        return self.pool.tensors[0].shape[-1]

    def split(self, seed: int, *sizes: int) -> list[TensorDataset]:
        """Return disjoint random parts of the pool."""
        order = torch.randperm(len(self.pool), generator=torch.Generator().manual_seed(seed))
        return [TensorDataset(*self.pool[rows]) for rows in order[: sum(sizes)].split(sizes)]


def _images(pixels: np.ndarray, labels: np.ndarray, brightest: int) -> TensorDataset:
    images = torch.tensor(np.array(pixels), dtype=torch.float32)[:, None] / brightest
    return TensorDataset((images - 0.3) / 0.35, torch.tensor(np.array(labels), dtype=torch.long))


def _idx_file(folder: Path, name: str, header: int) -> np.ndarray:
    paths = sorted(folder.glob(f"{name}*"))
    if not paths:
        raise SystemExit(f"{folder} has no file {name}[.gz]. Pass the folder of Fashion-MNIST's four idx files.")
    with fsspec.open(paths[0], compression="infer") as file:
        return np.frombuffer(file.read(), np.uint8, offset=header)


def fashion_mnist(folder: Path | None = None) -> Data:
    """Read Fashion-MNIST (Zalando Research, MIT licence) from its idx files, or download it to `data/`."""
    if folder is None:
        from torchvision.datasets import FashionMNIST

        folder = Path(FashionMNIST("data", download=True).raw_folder)
    pool, test = (
        _images(
            _idx_file(folder, f"{part}-images", 16).reshape(-1, 28, 28), _idx_file(folder, f"{part}-labels", 8), 255
        )
        for part in ("train", "t10k")
    )
    return Data(pool, test)


def digits() -> Data:
    """Return the 1,797 digits that ship with scikit-learn."""
    bundled = load_digits()
    pool, test = (_images(bundled.images[rows], bundled.target[rows], 16) for rows in (slice(1500), slice(1500, None)))
    return Data(pool, test)


def mlp(side: int, width: int = 256, regularised: bool = False) -> nn.Module:
    """One hidden layer, with BatchNorm and dropout if `regularised`."""
    middle = [nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.2)] if regularised else [nn.ReLU()]
    return nn.Sequential(nn.Flatten(), nn.Linear(side * side, width), *middle, nn.Linear(width, 10))


def cnn(side: int) -> nn.Module:
    """Two strided convolutions with BatchNorm, then dropout and a linear layer."""
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Flatten(), nn.Dropout(0.1), nn.Linear(32 * (side // 4) ** 2, 10)),
    )


class Classifier(L.LightningModule):
    """Cross-entropy and SGD on any network."""

    def __init__(self, net: nn.Module, lr: float = 0.1, **sgd: float) -> None:
        super().__init__()
        self.net, self.settings = net, {"lr": lr, **sgd}

    def training_step(self, batch, batch_idx):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), **self.settings)

    @torch.no_grad()
    def score(self, data: TensorDataset) -> tuple[float, float]:
        """Return the eval-mode loss and accuracy."""
        images, labels = (tensor.to(self.device) for tensor in data.tensors)
        logits = torch.cat([self.net.eval()(part) for part in images.split(1000)])
        self.net.train()
        return nn.functional.cross_entropy(logits, labels).item(), (logits.argmax(1) == labels).float().mean().item()


def loader(data: TensorDataset, batch_size: int, **options) -> DataLoader:
    """Return a shuffling loader of full batches."""
    return DataLoader(data, batch_size, **{"shuffle": True, "drop_last": True, **options})


def trainer(callbacks: list, log_dir: Path | str, **options) -> L.Trainer:
    """Return a Trainer that prints nothing and logs to `log_dir`."""
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning.pytorch")
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    logger = TensorBoardLogger(log_dir, "", "")
    return L.Trainer(callbacks=list(callbacks), logger=logger, **{"devices": 1, **quiet, **options})


def fit(
    module: L.LightningModule, train: DataLoader, callbacks: list, log_dir: Path | None = None, **options
) -> vp.Run:
    """Fit, and read the run back. Without `log_dir` its files are not kept."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        for stale in Path(log_dir or scratch).glob("events.out.tfevents.*"):
            stale.unlink()
        trainer(callbacks, log_dir or scratch, **options).fit(module, train)
        return vp.read_run(log_dir or scratch)


def arguments(description: str | None) -> argparse.ArgumentParser:
    """Return a parser that knows `--data`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, help="a folder of Fashion-MNIST's idx files (default: download them)")
    return parser


def print_table(header: list[str], rows: list[list]) -> None:
    """Print a Markdown table."""
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row) + " |")
    print(flush=True)
