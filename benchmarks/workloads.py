"""The models and data that speed is measured on."""

from collections.abc import Callable
from dataclasses import dataclass

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from examples import common


class _Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
        self.embed, self.body, self.head = nn.Embedding(100, 64), nn.TransformerEncoder(layer, 2), nn.Linear(64, 10)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.body(self.embed(tokens)).mean(1))


def _resnet18() -> nn.Module:
    from torchvision.models import resnet18

    net = resnet18(num_classes=10)
    net.conv1 = nn.Conv2d(1, 64, 7, 2, 3, bias=False)
    return net


def deep_mlp(width: int) -> nn.Module:
    """About width² + 795·width parameters, in eight matrices or fewer of similar size."""
    layers = [module for _ in range(4) for module in (nn.Linear(width // 2, width // 2), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), nn.Linear(784, width // 2), nn.ReLU(), *layers, nn.Linear(width // 2, 10))


NETWORKS: dict[str, Callable[[], nn.Module]] = {
    "Small MLP": lambda: common.mlp(28, 13),
    "MLP": lambda: common.mlp(28),
    "CNN": lambda: common.cnn(28),
    "ResNet-18": _resnet18,
    "Transformer": _Transformer,
    "MLP, 10⁶": lambda: deep_mlp(830),
    "MLP, 10⁷": lambda: deep_mlp(3000),
    "MLP, 10⁸": lambda: deep_mlp(9800),
}


@dataclass
class Workload:
    module: common.Classifier
    train: DataLoader
    heldout: DataLoader

    @property
    def size(self) -> int:
        return sum(p.numel() for p in self.module.parameters())

    @property
    def whole_samples(self) -> dict[str, DataLoader]:
        """The arguments that give a fit of a few steps the samples of a long one."""
        return {"heldout": self.heldout, "train_data": common.loader(self.train.dataset, self.train.batch_size)}


def workload(data: common.Data, network: str, batch_size: int, heldout: int = 10_000) -> Workload:
    """Return a seeded model with Fashion-MNIST, or for the transformer with tokens whose largest gives the class."""
    L.seed_everything(0, verbose=False)
    if network == "Transformer":
        tokens = torch.randint(100, (60_000, 16))
        data = common.Data(TensorDataset(tokens, tokens.amax(1) % 10), data.test)
    parts = data.split(0, 60_000 - heldout, heldout)
    return Workload(common.Classifier(NETWORKS[network](), 0.05), *(common.loader(x, batch_size) for x in parts))
