"""Callbacks that plant wrong labels, and that record what Lightning's own detector makes of them."""

import random

import lightning as L
from lightning.pytorch.callbacks.spike import SpikeDetection


class Corrupter(L.Callback):
    """From step `start` on, gives `count` wrong labels to a random `share` of the batches. List it first."""

    def __init__(self, start: int, share: float, count: int, seed: int) -> None:
        self.start, self.share, self.count, self.rng = start, share, count, random.Random(seed)
        self.steps: set[int] = set()

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx) -> None:
        if trainer.global_step >= self.start and self.rng.random() < self.share:
            self.steps.add(trainer.global_step)
            for position in range(self.count):
                batch[1][position] = (batch[1][position] + self.rng.randint(1, 9)) % 10


class SpikeRecorder(SpikeDetection):
    """`SpikeDetection` with its default settings, which notes a spike where it would end the fit."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: set[int] = set()

    def _handle_spike(self, fabric, batch_idx: int) -> None:
        self.steps.add(fabric.global_step - 1)
