"""How reliably memorisation, differing pipelines and wrong labels are found."""

import warnings

import lightning as L
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

import lightning_vp as vp
from examples import common
from examples.corruption import Corrupter, SpikeRecorder


class _NeverRepeats(IterableDataset):
    """Each epoch takes the next `per_epoch` samples."""

    def __init__(self, data: TensorDataset, per_epoch: int) -> None:
        self.data, self.per_epoch, self.position = data, per_epoch, 0

    def __iter__(self):
        self.position += self.per_epoch
        return zip(*self.data[self.position - self.per_epoch : self.position], strict=True)


def _fit(seed: int, train: DataLoader, heldout: TensorDataset, every_n_steps: int, size: int, **options) -> vp.Run:
    L.seed_everything(seed, verbose=False)
    shared = {"every_n_steps": every_n_steps, "heldout_samples": size, "train_samples": size, "figures": False}
    callback = vp.BatchAbnormality(heldout=common.loader(heldout, 256), **shared)
    with warnings.catch_warnings(action="ignore", category=vp.DiagnosticWarning):
        return common.fit(common.Classifier(common.mlp(28, 64)), train, [callback], **options)


def onset(options) -> None:
    """Runs that report an onset at any step. An MLP at batch 128, with 8 batches an epoch and a look after each."""
    rows = []
    for size in (2048, 128):
        fresh, onsets = 0, []
        for seed in range(100):
            train, heldout = options.fashion.split(seed, 1024 * 12, 2048)
            run = _fit(seed, DataLoader(_NeverRepeats(train, 1024), 128), heldout, 8, size, max_epochs=12)
            fresh += "vp_abnormality/onset" in run.scalars
        for seed in range(20):
            train, heldout = options.fashion.split(seed, 1024, 2048)
            run = _fit(seed, common.loader(train, 128), heldout, 8, size, max_epochs=40)
            onsets += [int(found.values[-1])] if (found := run.scalars.get("vp_abnormality/onset")) else []
        rows.append([size, f"{fresh} of 100", f"{len(onsets)} of 20, at steps {min(onsets)} to {max(onsets)}"])
    common.print_table(["Samples", "12 epochs that never repeat a sample", "40 epochs on 1,024 samples"], rows)


def _mixup(samples):
    images, labels = default_collate(samples)
    share, targets = torch.distributions.Beta(1.0, 1.0).sample(), torch.nn.functional.one_hot(labels, 10).float()
    return share * images + (1 - share) * images.roll(1, 0), share * targets + (1 - share) * targets.roll(1, 0)


def _strong_augmentation(samples):
    images, labels = default_collate(samples)
    shifted = [image.roll(torch.randint(-4, 5, (2,)).tolist(), (1, 2)) for image in images]
    return torch.stack(shifted) + 0.3 * torch.randn_like(images), labels


def _poisoned(samples):
    images, labels = default_collate(samples)
    return images, (labels + 1) % 10 if torch.rand(()) < 0.01 else labels


def pipelines(options) -> None:
    """Runs in which the pipelines are said to differ. An MLP, one epoch of 100 batches of 64."""
    cases = {
        "Matched": (None, 100),
        "1% of batches poisoned": (_poisoned, 40),
        "Mixup": (_mixup, 20),
        "Shifts and noise": (_strong_augmentation, 20),
    }
    rows = []
    for name, (collate, runs) in cases.items():
        rows.append([name])
        for size in (2048, 32):
            fired = 0
            for seed in range(runs):
                train, heldout = options.fashion.split(seed, 6400, 2048)
                run = _fit(seed, common.loader(train, 64, collate_fn=collate), heldout, 1000, size, max_epochs=1)
                fired += "pipelines differ" in run.texts["vp_run_card"]
            rows[-1].append(f"{fired} of {runs}")
    common.print_table(["Training pipeline", "Said to differ, on 2,048 samples", "On 32"], rows)


def wrong_labels(options) -> None:
    """Four wrong labels in 5% of the batches of 64, in the third and fourth epoch of a CNN. Three seeds."""
    outcomes: dict[str, list[tuple[bool, bool]]] = {}
    for seed in range(3):
        L.seed_everything(seed, verbose=False)
        train, heldout = options.fashion.split(seed, 57_952, 2048)
        epoch = len(train) // 64
        corrupter, spikes = Corrupter(2 * epoch, 0.05, 4, seed), SpikeRecorder()
        watch = vp.BatchAbnormality(watch=True, watch_threshold=5e-3, heldout=common.loader(heldout, 256))
        module = common.Classifier(common.cnn(28), 0.02, momentum=0.9)
        common.fit(module, common.loader(train, 64), [corrupter, watch, spikes], max_epochs=4)
        flagged = {
            f"`watch` at {level:g}": {r.step for r in watch.abnormal_batches if r.p_value < level}
            for level in (1e-3, 5e-3)
        } | {"`SpikeDetection`": spikes.steps}
        for name, steps in flagged.items():
            outcomes.setdefault(name, []).extend(
                (t in corrupter.steps, t in steps) for t in range(2 * epoch, 4 * epoch)
            )
    rows = []
    for name, pairs in outcomes.items():
        bad, clean = ([flag for corrupt, flag in pairs if corrupt == wanted] for wanted in (True, False))
        rows.append(
            [name, f"{sum(bad) / len(bad):.1%} of {len(bad)}", f"{sum(clean) / len(clean):.2%} of {len(clean):,}"]
        )
    common.print_table(["Detector", "Found", "False alarms"], rows)
