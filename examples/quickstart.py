"""Train a small CNN on scikit-learn's digits, with a few wrong labels planted. The diagnostics find them."""

import lightning as L
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_vp as vp


class Classifier(L.LightningModule):
    """An ordinary LightningModule. It knows nothing of lightning_vp."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), nn.GELU(), nn.Flatten(), nn.Linear(16 * 8 * 8, 10))

    def training_step(self, batch, batch_idx):
        images, labels = batch
        loss = nn.functional.cross_entropy(self.net(images), labels)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        images, labels = batch
        self.log("val_accuracy", (self.net(images).argmax(1) == labels).float().mean())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=2e-2)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def main() -> None:
    L.seed_everything(0)
    digits = load_digits()
    order = torch.randperm(len(digits.target))
    images = torch.tensor(digits.images, dtype=torch.float32)[order, None] / 16
    labels = torch.tensor(digits.target)[order]
    planted = [111, 222, 333, 444, 555]
    labels[planted] = (labels[planted] + 5) % 10
    train = DataLoader(TensorDataset(images[:640], labels[:640]), batch_size=32, shuffle=True)
    validation = DataLoader(TensorDataset(images[640:], labels[640:]), batch_size=256)

    trainer = L.Trainer(accelerator="auto", devices=1, max_epochs=60, callbacks=vp.diagnostics())
    trainer.fit(Classifier(), train, validation)
    print(f"The wrong labels were planted at {planted}. To see the curves: tensorboard --logdir lightning_logs")


if __name__ == "__main__":
    main()
