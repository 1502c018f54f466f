"""Small modules and data sets, none of which knows of the library."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate


def sgd(module):
    return torch.optim.SGD(module.parameters(), lr=0.1)


def cross_entropy(module, batch):
    return F.cross_entropy(module.net(batch[0]), batch[1])


def half_squared_error(module, batch):
    return F.mse_loss(module.net(batch[0])[:, 0], batch[1]) / 2


class Model(L.LightningModule):
    """Any network, loss and optimizer."""

    def __init__(self, net, loss=cross_entropy, optimizer=sgd):
        super().__init__()
        self.net, self.loss, self.make_optimizer = net, loss, optimizer

    def training_step(self, batch, batch_idx):
        loss = self.loss(self, batch)
        if loss is not None:
            self.log("loss", loss, batch_size=1)
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("seen", 1.0, batch_size=1)

    def configure_optimizers(self):
        return self.make_optimizer(self)


def mlp(width=16, *, norm=False, dropout=0.0, activation=nn.Tanh, inputs=8, outputs=3, seed=0):
    torch.manual_seed(seed)
    layers = [nn.Linear(inputs, width), *[nn.BatchNorm1d(width)] * norm, activation()]
    return nn.Sequential(*layers, *[nn.Dropout(dropout)] * bool(dropout), nn.Linear(width, outputs))


def blobs(count, seed, *, spread=1.0, features=8, classes=3):
    """Gaussian classes. Their centres are the same for every seed."""
    centres = torch.randn(classes, features, generator=torch.Generator().manual_seed(1234))
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(classes, (count,), generator=generator)
    return TensorDataset(centres[labels] + spread * torch.randn(count, features, generator=generator), labels)


def blob_loaders(train=96, val=128, batch_size=16, **options):
    return DataLoader(blobs(train, 1), batch_size, **options), DataLoader(blobs(val, 2), 32)


def regression(count, seed, *, features=5, scale=1.0, noise=0.5):
    """y = x·1/√d + noise, with x ~ N(0, scale²·I)."""
    generator = torch.Generator().manual_seed(seed)
    x = scale * torch.randn(count, features, generator=generator)
    return TensorDataset(x, x.sum(1) / features**0.5 + noise * torch.randn(count, generator=generator))


def least_squares(features=5, optimizer=sgd, seed=0):
    torch.manual_seed(seed)
    return Model(nn.Linear(features, 1), half_squared_error, optimizer)


class Stream(IterableDataset):
    """A data set without a length or indices."""

    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return iter(self.data)


def poisoned(data, batch_size, batches, count=None):
    """Give wrong labels to the first `count` samples, or all, of each of the given unshuffled batches."""
    for batch in batches:
        rows = slice(batch * batch_size, batch * batch_size + (count or batch_size))
        data.tensors[1][rows] = (data.tensors[1][rows] + 1) % 3
    return data


def mixup(samples):
    x, y = default_collate(samples)
    return 0.6 * x + 0.4 * x.roll(1, 0), y
