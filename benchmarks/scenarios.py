"""Small fits whose truth is known, on images, tables and text."""

from collections.abc import Callable
from dataclasses import dataclass, field

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset, default_collate

from examples import common

#: The samples that only the judge of the truth sees.
TEST = 4000


def _cross_entropy(net, x, y):
    return F.cross_entropy(net(x), y)


class Module(L.LightningModule):
    """AdamW with a learning rate that falls to 0, or plain SGD."""

    def __init__(self, net: nn.Module, lr: float, loss=_cross_entropy, decay: float = 0.0, sgd: bool = False) -> None:
        super().__init__()
        self.net, self.lr, self.loss, self.decay, self.sgd = net, lr, loss, decay, sgd

    def training_step(self, batch, batch_idx):
        return self.loss(self.net, *batch)

    def validation_step(self, batch, batch_idx):
        pass

    def configure_optimizers(self):
        if self.sgd:
            return torch.optim.SGD(self.parameters(), self.lr)
        adam = torch.optim.AdamW(self.parameters(), self.lr, weight_decay=self.decay, fused=self.device.type == "cpu")
        falling = torch.optim.lr_scheduler.CosineAnnealingLR(adam, self.trainer.max_steps)
        return {"optimizer": adam, "lr_scheduler": {"scheduler": falling, "interval": "step"}}


@dataclass
class Case:
    """One fit. `test` comes from the same source as `val`.

    Attributes:
        expected: the verdicts that are right, by topic.
        allowed: the alarms that are true as well, without being required.
    """

    module: Module
    train: TensorDataset
    val: TensorDataset
    test: TensorDataset
    expected: dict[str, str]
    steps: int = 600
    allowed: tuple[str, ...] = ()
    collate: Callable = default_collate
    arguments: dict = field(default_factory=dict)


def _images(data: common.Data, size: int) -> list[TensorDataset]:
    parts = data.split(int(torch.randint(2**31, ())), size, 2048, TEST)
    return [TensorDataset(F.adaptive_avg_pool2d(x, 14), y) for x, y in (part.tensors for part in parts)]


def _classifier(data, size, expected, lr=1e-2, width=128, **more) -> Case:
    settings = {name: more.pop(name) for name in ("loss", "decay") if name in more}
    return Case(Module(common.mlp(14, width), lr, **settings), *_images(data, size), expected, **more)


def _mislabelled(case: Case, share: float, *parts: str) -> Case:
    for labels in (getattr(case, part).tensors[1] for part in parts):
        wrong = torch.rand(len(labels)) < share
        labels[wrong] = (labels[wrong] + torch.randint_like(labels[wrong], 1, 10)) % 10
    return case


def _leaked(case: Case, share: float) -> Case:
    count = int(share * len(case.val))
    for theirs, ours in zip(case.train.tensors, case.val.tensors, strict=True):
        ours[:count] = theirs[:count]
    return case


def _augmented(samples):
    x, y = default_collate(samples)
    x = torch.where(torch.rand(len(x), 1, 1, 1) < 0.5, x.flip(-1), x).roll(torch.randint(-1, 2, (2,)).tolist(), (2, 3))
    rows = (torch.arange(14) - torch.randint(14, (len(x), 1))).abs() < 2
    return x * ~(rows[:, None, :, None] & rows.roll(1, 0)[:, None, None, :]), y


def _mixed(x, y):
    share, targets = 1 - torch.rand(()).item() ** 4 / 2, F.one_hot(y, 10).float()
    return share * x + (1 - share) * x.roll(1, 0), share * targets + (1 - share) * targets.roll(1, 0)


def _mixup_in_the_step(net, x, y):
    x, targets = _mixed(x, y)
    return F.cross_entropy(net(x), targets)


def _corrupted(samples):
    x, y = default_collate(samples)
    return x, (y + 1) % 10 if torch.rand(()) < 0.02 else y


def _squared_error(net, x, y):
    return F.mse_loss(net(x)[:, 0], y)


def _table(size, expected, drift=0.0, lr=1e-2, sgd=False, **more) -> Case:
    def rows(count, drift):
        x = torch.randn(count, 10)
        return TensorDataset(
            x, (2 * x[:, 0]).sin() + x[:, 1] * x[:, 2] + (1 + drift) * x[:, 3] + 0.5 * torch.randn(count)
        )

    net = nn.Sequential(nn.Linear(10, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))
    module = Module(net, lr, _squared_error, sgd=sgd)
    return Case(module, rows(size, 0), rows(2048, drift), rows(TEST, drift), expected, **more)


def _with_outliers(case: Case) -> Case:
    targets = case.train.tensors[1]
    targets[(targets.abs() > 1).nonzero()[:5]] *= 100
    return case


def _with_a_nan(case: Case) -> Case:
    case.train.tensors[0][7, 3] = torch.nan
    return case


class _Predictor(nn.Module):
    """Predicts a token from the two before it."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(21, 16), nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 21))

    def forward(self, tokens):
        codes = self.embed(tokens)
        return self.head(torch.cat([codes[:, :-2], codes[:, 1:-1]], dim=2))


def _next_token(net, tokens):
    return F.cross_entropy(net(tokens).flatten(0, 1), tokens[:, 2:].flatten(), ignore_index=0)


def _text(size, expected, **more) -> Case:
    """Padded lines from a Markov chain."""
    chain = (1.5 * torch.randn(20, 20)).softmax(1)

    def lines(count):
        tokens = [torch.randint(20, (count,))]
        for _ in range(11):
            tokens.append(torch.multinomial(chain[tokens[-1]], 1)[:, 0])
        return TensorDataset((1 + torch.stack(tokens, 1)) * (torch.arange(12) < torch.randint(6, 13, (count, 1))))

    return Case(Module(_Predictor(), 1e-2, _next_token), lines(size), lines(2048), lines(TEST), expected, **more)


FINE, NONE, HARMFUL = ({"memorisation": verdicts} for verdicts in ("none harmless", "none", "harmful"))
DIVERGED, LEAKED, SUSPECT = {"training": "diverged"}, {"heldout": "leaked"}, {"samples": "suspect"}
WATCH, DIFFERS = {"watch": True}, ("differs",)
SCENARIOS: dict[str, Callable[[common.Data], Case]] = {
    "Images: healthy": lambda data: _classifier(data, 6000, FINE, lr=3e-3),
    "Images: one pass": lambda data: _classifier(data, 38_400, NONE, lr=3e-3),
    "Images: underfitted": lambda data: _classifier(data, 6000, NONE, lr=1e-4, width=16),
    "Images: overfitted": lambda data: _classifier(data, 1000, HARMFUL),
    "Images: overfitted, measured densely": lambda data: _classifier(
        data, 1000, HARMFUL, arguments={"every_n_steps": 25}
    ),
    "Images: label smoothing": lambda data: _classifier(
        data,
        3000,
        {"memorisation": "harmless"},
        3e-3,
        loss=lambda net, x, y: F.cross_entropy(net(x), y, label_smoothing=0.1),
    ),
    "Images: 8% wrong labels in both sets": lambda data: _mislabelled(
        _classifier(data, 4000, SUSPECT, arguments=WATCH), 0.08, "train", "val", "test"
    ),
    "Images: 8% wrong labels, clean validation": lambda data: _mislabelled(
        _classifier(
            data, 4000, SUSPECT | {"memorisation": "harmless harmful unclear"}, allowed=("differs", "abnormal")
        ),
        0.08,
        "train",
    ),
    "Images: 2% of the batches corrupted": lambda data: _classifier(
        data, 38_400, {"batches": "abnormal"}, lr=3e-3, collate=_corrupted, arguments=WATCH
    ),
    "Images: 30% of validation leaked": lambda data: _leaked(_classifier(data, 2048, LEAKED), 0.3),
    "Images: all of validation leaked": lambda data: _leaked(_classifier(data, 2048, LEAKED), 1.0),
    "Images: overfitted under augmentation": lambda data: _classifier(
        data, 128, HARMFUL, steps=800, collate=_augmented, allowed=DIFFERS
    ),
    "Images: a gap under augmentation": lambda data: _classifier(
        data, 700, {"memorisation": "harmless"}, 3e-3, collate=_augmented, allowed=DIFFERS
    ),
    "Images: overfitted under mixup in `collate_fn`": lambda data: _classifier(
        data, 128, HARMFUL, collate=lambda samples: _mixed(*default_collate(samples)), allowed=DIFFERS
    ),
    "Images: mixup in the step": lambda data: _classifier(data, 128, HARMFUL, loss=_mixup_in_the_step),
    "Table: five targets times 100": lambda data: _with_outliers(
        _table(1000, HARMFUL, steps=1000, allowed=("differs", "abnormal"))
    ),
    "Table: one NaN feature": lambda data: _with_a_nan(_table(2000, DIVERGED, steps=200)),
    "Table: learning rate too high": lambda data: _table(2000, DIVERGED, lr=1.0, sgd=True, steps=200),
    "Table: a harder future": lambda data: _table(8000, {"heldout": "differs"}, drift=1.0),
    "Text: healthy": lambda data: _text(8000, FINE),
    "Text: overfitted": lambda data: _text(200, HARMFUL),
}
