"""Switch diagnostics on from YAML or the command line.

python -m examples.cli fit --config examples/configs/defaults.yaml
python -m examples.cli fit --trainer.max_epochs=20 --trainer.callbacks+=lightning_vp.BatchAbnormality
"""

import lightning as L
from lightning.pytorch.cli import ArgsType, LightningCLI
from torch.utils.data import DataLoader

from examples import common


class DigitsModel(common.Classifier):
    def __init__(self, width: int = 64, lr: float = 0.1) -> None:
        super().__init__(common.mlp(8, width), lr)

    def validation_step(self, batch, batch_idx):
        self.log("val_accuracy", (self.net(batch[0]).argmax(1) == batch[1]).float().mean())


class Digits(L.LightningDataModule):
    def __init__(self, batch_size: int = 64) -> None:
        super().__init__()
        self.batch_size = batch_size
        self.train, self.validation = common.digits().split(0, 640, 512)

    def train_dataloader(self):
        return common.loader(self.train, self.batch_size)

    def val_dataloader(self):
        return DataLoader(self.validation, 256)


class SpareDigits(DataLoader):
    """Digits in neither split. YAML can name it as a `Ghost`'s data or as `heldout`."""

    def __init__(self, batch_size: int = 64) -> None:
        super().__init__(common.digits().split(0, 640, 512, 348)[2], batch_size, shuffle=True)


def main(args: ArgsType = None) -> LightningCLI:
    return LightningCLI(DigitsModel, Digits, seed_everything_default=0, args=args)


if __name__ == "__main__":
    main()
