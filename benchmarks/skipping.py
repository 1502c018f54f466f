"""The cost of `SkipSGD` and `watch`, and what screening misses. An MLP at batch 250, with 2,048 held-out samples."""

import math

import lightning as L
import torch

import lightning_vp as vp
from benchmarks.timing import timed_fit
from examples import common


def _setting(options, size: int):
    L.seed_everything(0, verbose=False)
    train, heldout = options.fashion.split(0, size, 2048)
    return common.Classifier(common.mlp(28)), common.loader(train, 250), heldout


def cost(options) -> None:
    """3,000 steps of an MLP at batch 250. The small training set is memorised, so most calls on it are close."""
    features = {
        "`SkipSGD`": lambda data: vp.SkipSGD(heldout=data, patience=10**6),
        '`SkipSGD(tail="high")`': lambda data: vp.SkipSGD(heldout=data, tail="high"),
        "`SkipSGD(exact=True)`": lambda data: vp.SkipSGD(heldout=data, patience=10**6, exact=True),
        "`BatchAbnormality(watch=True)`": lambda data: vp.BatchAbnormality(heldout=data, watch=True),
    }
    rows = []
    for size in (57_500, 5_000):
        module, train, heldout = _setting(options, size)
        plain = timed_fit(module, train, [], max_steps=3000)
        for name, build in features.items():
            module, train, heldout = _setting(options, size)
            timing = timed_fit(module, train, [callback := build(common.loader(heldout, 250))], max_steps=3000)
            skipped = f"{callback.skipped / 3000:.1%}" if hasattr(callback, "skipped") else ""
            rows.append([f"{size:,}", name, f"{timing.ratio:.2f}", f"{timing.wall / plain.wall:.2f}", skipped])
    common.print_table(["Training set", "Feature", "By hooks", "Whole fit", "Skipped"], rows)


class _Exact(L.Callback):
    """Judges every batch as the paper does, at the weights that `skip` meets it with."""

    def __init__(self, skip: vp.SkipSGD, heldout) -> None:
        self.skip, self.heldout, self.outcomes = skip, heldout, []

    @torch.no_grad()
    def on_train_batch_start(self, trainer, module, batch, batch_idx) -> None:
        reference, own = (
            torch.nn.functional.cross_entropy(module.net(x.to(module.device)), y.to(module.device), reduction="none")
            for x, y in (self.heldout.tensors, batch)
        )
        rate = vp.RateFunction(reference)
        self.due = bool(
            rate.abnormality(own.double().mean()) * rate.effective_size(250) > math.log(1 / self.skip.threshold)
        )
        self.before = self.skip.skipped

    def on_train_batch_end(self, *args) -> None:
        self.outcomes.append((self.due, self.skip.skipped > self.before))


def missed_skips(options) -> None:
    """Screened decisions against the paper's rule at the same weights, over 2,000 steps."""
    rows = []
    for size, threshold in ((5_000, 1e-3), (10_000, 1e-2), (57_500, 0.3)):
        module, train, heldout = _setting(options, size)
        whole = common.loader(heldout, 250, drop_last=False)  # the same samples as the exact rule has
        skip = vp.SkipSGD(heldout=whole, threshold=threshold, patience=10**6)
        common.fit(module, train, [exact := _Exact(skip, heldout), skip], max_steps=2000)
        counts = [exact.outcomes.count(outcome) for outcome in ((True, True), (True, False), (False, True))]
        rows.append([f"{size:,}", threshold, *counts])
    common.print_table(["Training set", "Threshold", "Skipped", "Missed", "Wrongly skipped"], rows)
