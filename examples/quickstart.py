"""Train a small CNN on scikit-learn's digits with the diagnostics on. Then: `tensorboard --logdir lightning_logs`."""

import lightning as L
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import lightning_vp as vp


class Classifier(L.LightningModule):
    """An ordinary LightningModule. It knows nothing of lightning_vp."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(32 * 4 * 4, 10),
        )

    def training_step(self, batch, batch_idx):
        images, labels = batch
        loss = nn.functional.cross_entropy(self.net(images), labels)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        images, labels = batch
        self.log("val_accuracy", (self.net(images).argmax(1) == labels).float().mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def main() -> None:
    L.seed_everything(0)
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
    # A small training set, so that there is memorisation to see.
    train, validation = random_split(TensorDataset(images, torch.tensor(digits.target)), [512, len(images) - 512])

    trainer = L.Trainer(accelerator="auto", max_steps=3000, check_val_every_n_epoch=10, callbacks=vp.diagnostics())
    trainer.fit(Classifier(), DataLoader(train, batch_size=64, shuffle=True), DataLoader(validation, batch_size=256))


if __name__ == "__main__":
    main()
