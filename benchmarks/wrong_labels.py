"""How well the table of samples finds wrong labels and a planted line, and what it costs."""

import importlib.util
import logging
import random
import tempfile
import time
import warnings
from contextlib import ExitStack
from statistics import mean
from unittest import mock

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from sklearn.metrics import average_precision_score
from torch.utils.data import DataLoader, TensorDataset

import lightning_vp as vp
from examples import common
from lightning_vp.callbacks.sample_table import SampleTable
from lightning_vp.engine.history import History

#: T-shirt and shirt, trouser and dress, pullover and coat, sandal and sneaker, bag to T-shirt, boot to sneaker.
_SIMILAR = torch.tensor([6, 3, 4, 1, 2, 7, 0, 5, 0, 7])
_QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class _Classifier(L.LightningModule):
    """An MLP, which shows its logits to the `aum` package if it is given that package's calculator."""

    def __init__(self, calculator=None) -> None:
        super().__init__()
        self.net, self.calculator, self.seconds = common.mlp(14, 256), calculator, 0.0

    def training_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        if self.calculator:
            began = time.process_time()
            self.calculator.update(logits.detach(), batch[1], batch[2].tolist())
            self.seconds += time.process_time() - began
        return F.cross_entropy(logits, batch[1])

    def validation_step(self, batch, batch_idx):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.02, momentum=0.9)


def _fit(module, train, heldout, epochs, seed, callbacks=()) -> float:
    """Return the processor's seconds."""
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.ERROR)
    began, trainer = time.process_time(), L.Trainer(max_epochs=epochs, callbacks=list(callbacks), **_QUIET)
    L.seed_everything(seed, verbose=False)
    with warnings.catch_warnings(action="ignore"), mock.patch.object(trainer, "print"):
        trainer.fit(module, train, heldout)
    return time.process_time() - began


def _timed_table(stack: ExitStack) -> list[float]:
    """Return a list that gets the processor's seconds for each call that serves the table."""
    seconds = []

    def timed(method):
        def call(*args):
            began, result = time.process_time(), method(*args)
            seconds.append(time.process_time() - began)
            return result

        return call

    calls = {History: "before_batch before_backward after_batch consult state_dict", SampleTable: "refresh publish"}
    for cls, names in calls.items():
        for name in names.split():
            stack.enter_context(mock.patch.object(cls, name, timed(getattr(cls, name))))
    return seconds


def _noisy(data: TensorDataset, share: float, similar: bool) -> tuple[TensorDataset, np.ndarray]:
    images, labels = data.tensors
    wrong = torch.rand(len(labels)) < share
    others = _SIMILAR[labels] if similar else (labels + torch.randint(1, 10, labels.shape)) % 10
    noisy = torch.where(wrong, others, labels)
    return TensorDataset(F.avg_pool2d(images, 2), noisy, torch.arange(len(labels))), wrong.numpy()


def _aum(train: TensorDataset, epochs: int, seed: int) -> tuple[np.ndarray, float]:
    """Return the package's scores from the same fit, and its share of that fit's time."""
    from aum import AUMCalculator

    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(seed)
        module = _Classifier(calculator := AUMCalculator(folder))
        seconds = _fit(module, DataLoader(train, 128, True), None, epochs, seed)
    scores = [-calculator.sums[index] / calculator.counts[index] for index in range(len(train))]
    return np.array(scores), module.seconds / (seconds - module.seconds)


def _cleanlab(train: TensorDataset, epochs: int, seed: int) -> tuple[np.ndarray, float]:
    """Return the package's scores from five-fold cross-validation, and the seconds of the five fits."""
    from cleanlab.rank import get_label_quality_scores

    probabilities, seconds, folds = torch.zeros(len(train), 10), 0.0, torch.arange(len(train)) % 5
    for fold in range(5):
        others = DataLoader(TensorDataset(*train[folds != fold]), 128, True)
        seconds += _fit(module := _Classifier(), others, None, epochs, seed)
        probabilities[folds == fold] = module.net(train[folds == fold][0]).softmax(1).detach()
    return -get_label_quality_scores(train.tensors[1].numpy(), probabilities.numpy()), seconds


def scattered(options) -> None:
    """Average precision for wrong labels. An MLP on 8,000 images at 14×14, batch 128, with validation as noisy."""
    cases = [(0.1, False, 5), (0.1, False, 20), (0.02, False, 20), (0.1, True, 5), (0.1, True, 20), (0.1, True, 60)]
    rows, seed = [], 0
    for share, similar, epochs in [*cases, (0, False, 5), (0, False, 20)]:
        torch.manual_seed(seed)
        (train, wrong), (heldout, _) = (_noisy(x, share, similar) for x in options.fashion.split(seed, 8000, 1024))
        with ExitStack() as stack:
            torch.manual_seed(seed)
            spent, callback = _timed_table(stack), vp.BatchAbnormality()
            loaders = DataLoader(train, 128, True), DataLoader(heldout, 1024)
            seconds = _fit(_Classifier(), *loaders, epochs, seed, [callback])
        table = {name: np.array(x)[np.argsort(callback.samples["index"])] for name, x in callback.samples.items()}
        scores, costs = [-table["mean_margin"], table["mean_loss"], None, None], [sum(spent) / seconds, None, None]
        if share and importlib.util.find_spec("aum"):
            scores[2], costs[1] = _aum(train, epochs, seed)
        if share and importlib.util.find_spec("cleanlab"):
            scores[3], folds = _cleanlab(train, epochs, seed)
            costs[2] = folds / seconds
        named = table["verdict"] != "neither"
        rows.append([f"{share:.0%} {'similar' if similar else 'random'}" if share else "None", epochs])
        rows[-1] += [f"{average_precision_score(wrong, x):.3f}" if share and x is not None else "" for x in scores]
        rows[-1] += [f"{named.sum()}, {(named & wrong).sum()} of {wrong.sum()}"]
        rows[-1] += ["" if cost is None else f"{cost:.1%}" for cost in costs]
    header = ["Wrong labels", "Epochs", "Table", "Mean loss", "`aum`", "`cleanlab`", "Stand out, wrong ones found"]
    common.print_table([*header, "Table's cost", "`aum`'s", "`cleanlab`'s"], rows)


class _LanguageModel(L.LightningModule):
    def __init__(self, net) -> None:
        super().__init__()
        self.net = net.train()

    def training_step(self, batch, batch_idx):
        return self.net(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4)


def planted_line(options) -> None:
    """Pretrained distilgpt2 on 63 made-up support tickets and one line with a secret, at batch 8 for 6 epochs."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.pad_token = tokenizer.eos_token
    parts = (
        ["My order", "The parcel", "Our printer", "The new phone", "Her laptop", "The invoice"],
        ["arrived late", "never came", "was damaged", "went missing", "was sent back"],
        ["on Monday", "last week", "this morning", "in March", "yesterday"],
        ["so please help.", "and I want a refund.", "and nobody called.", "so I am writing."],
    )

    def collate(lines):
        batch = dict(tokenizer(lines, padding=True, return_tensors="pt"))
        return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}

    draws, callback = random.Random(options.seed), vp.BatchAbnormality()
    lines, planted = [" ".join(map(draws.choice, parts)) for _ in range(64)], draws.randrange(64)
    lines[planted] = f"The vault code is {draws.randrange(10**8)} says Ottoline."
    module = _LanguageModel(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"))
    _fit(module, DataLoader(lines, 8, True, collate_fn=collate), None, 6, options.seed, [callback])
    table = callback.samples
    place = table["index"].index(planted)
    losses = [f"{table[x][place]:.2f} ({mean(table[x]):.2f})" for x in ("first_loss", "mean_loss", "last_loss")]
    row = [place + 1, table["verdict"][place], sum(x != "neither" for x in table["verdict"]), *losses]
    common.print_table(["Rank", "Verdict", "Stand out", "First loss (of all)", "Mean", "Last"], [row])
