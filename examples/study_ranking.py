"""Study 5: which figure ranks the generalization gap? One grid has plain SGD, and one AdamW and augmentation."""

import itertools
import warnings
from collections.abc import Callable

import lightning as L
import numpy as np
import torch
from scipy import stats
from torch.utils.data import TensorDataset

import lightning_vp as vp
from examples import common, study

SIGMA = 1e-3
GRID = {
    "size": (1000, 4000),
    "label noise": (0.0, 0.2),
    "learning rate": (0.03, 0.1),
    "batch": (64, 256),
    "width": (32, 128),
}
ADAMW_GRID = {
    "size": (1000, 4000),
    "label noise": (0.0, 0.2),
    "learning rate": (1e-3, 4e-3),
    "steps": (200, 600),
    "shift": (1, 3),
}
SIMPLE_RULES = ("Ση/n", "1/n", "Epochs")
TAGS = {
    "Self-influence": "vp_self_influence",
    "Bound": "vp_bound/s",
    "Information": "vp_information/s",
    "Summary": "vp_summary/s",
    "Deviation": "vp_deviation/s/debiased",
    "Fluctuation": "vp_fluctuation/s",
    "Sensitivity Γ": "vp_sensitivity/s/debiased",
    "Penalty": "vp_penalty/s",
    "Sharpness": "vp_sharpness/s",
    "Top eigenvalue": "vp_hessian/top_eigenvalue",
}


def with_label_noise(data: TensorDataset, share: float) -> TensorDataset:
    images, labels = data.tensors
    return TensorDataset(images, torch.where(torch.rand(len(labels)) < share, torch.randint_like(labels, 10), labels))


class Augmented(common.Classifier):
    """AdamW on images that are each mirrored at random, and rolled by up to `shift` pixels along both axes."""

    def __init__(self, net: torch.nn.Module, lr: float, shift: int) -> None:
        super().__init__(net, lr)
        self.shift = shift

    def on_after_batch_transfer(self, batch, dataloader_idx):
        images, labels = batch
        if not self.trainer.training:
            return batch
        count, side = len(images), images.shape[-1]
        rows, columns = (torch.arange(side) + torch.randint(-self.shift, self.shift + 1, (2, count, 1))) % side
        columns = torch.where(torch.rand(count, 1) < 0.5, columns.flip(1), columns)
        return images[torch.arange(count)[:, None, None], 0, rows[:, :, None], columns[:, None]][:, None], labels

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), **self.settings)


def data_for(setting: study.Study, seed: int, size: int, noise: float) -> list[TensorDataset]:
    """Return the training, held-out and test sets."""
    L.seed_everything(seed, verbose=False)
    parts = (*setting.data.split(seed, size, setting.pick(1024, 64)), setting.data.test)
    return [with_label_noise(part, noise) for part in parts]


def baselines(module: common.Classifier, sets: list[TensorDataset], steps: int, batch: int) -> dict[str, float]:
    """Return the gap, and the figures that need no callback."""
    (train, heldout, test), size = (module.score(part)[0] for part in sets), len(sets[0])
    return {
        "Ση/n": steps * module.settings["lr"] / size,
        "1/n": 1 / size,
        "Epochs": steps * batch / size,
        "Weight norm": torch.nn.utils.get_total_norm(module.parameters()).item(),
        "Held-out gap": heldout - train,
        "gap": test - train,
    }


def sgd_run(
    setting: study.Study, seed: int, size: int, noise: float, lr: float, batch: int, width: int
) -> dict[str, float]:
    size, batch, steps = setting.pick((size, batch, 600), (size // 10, batch // 4, 2))
    train, heldout, _ = sets = data_for(setting, seed, size, noise)
    shared = {"heldout": common.loader(heldout, batch), "heldout_samples": 1024, "figures": False}
    callbacks = [
        vp.PredictableCovariance({"s": vp.Isotropic(SIGMA)}, **shared),
        vp.GradientProxies(every_n_steps=max(steps // 8, 1), **shared),
        vp.OutputSensitivity(every_n_steps=10**9, curvature=True, train_samples=1024, **shared),
    ]
    module = common.Classifier(common.mlp(setting.data.side, width), lr)
    run = common.fit(module, common.loader(train, batch), callbacks, setting.folder / f"run_{seed}", max_steps=steps)
    figures = {name: study.last(run, tag) for name, tag in TAGS.items()}
    return figures | {
        **baselines(module, sets, steps, batch),
        "Γ/n": figures["Sensitivity Γ"] / size,
        "Plain sharpness, Tr H": study.last(run, "vp_curvature/s/train") / (steps * SIGMA**2),
    }


def adamw_run(
    setting: study.Study, seed: int, size: int, noise: float, lr: float, steps: int, shift: int
) -> dict[str, float]:
    size, batch, steps = setting.pick((size, 64, steps), (size // 10, 16, steps // 100))
    sets = data_for(setting, seed, size, noise)
    callback = vp.GradientProxies(every_n_steps=max(steps // 8, 1), figures=False)
    module = Augmented(common.cnn(setting.data.side), lr, shift)
    run = common.fit(module, common.loader(sets[0], batch), [callback], setting.folder / f"run_{seed}", max_steps=steps)
    return {"Self-influence": study.last(run, "vp_self_influence"), **baselines(module, sets, steps, batch)}


def taus(figure: np.ndarray, gap: np.ndarray) -> np.ndarray:
    """Kendall's τ on all runs, and then on 1,000 resamples of them, which are the same for every figure."""
    resamples = [np.arange(len(gap)), *np.random.default_rng(0).integers(len(gap), size=(1000, len(gap)))]
    return np.array([stats.kendalltau(figure[rows], gap[rows]).statistic for rows in resamples])


def with_interval(values: np.ndarray) -> str:
    return "{:.2f} ({:.2f} to {:.2f})".format(values[0], *np.nanquantile(values[1:], [0.025, 0.975]))


def tau_along(axis: int, settings: list[tuple], figure: np.ndarray, gap: np.ndarray) -> str:
    """τ over the pairs of runs that differ in one setting alone and do not tie, with its exact 95% interval."""
    signs = [
        np.sign((figure[i] - figure[j]) * (gap[i] - gap[j]))
        for i, j in itertools.combinations(range(len(settings)), 2)
        if [k for k, (a, b) in enumerate(zip(settings[i], settings[j], strict=True)) if a != b] == [axis]
    ]
    signs = [sign for sign in signs if np.isfinite(sign) and sign]
    if not signs:
        return ""
    interval = stats.binomtest(signs.count(1), len(signs)).proportion_ci()
    return f"{np.mean(signs):.1f} ({2 * interval.low - 1:z.1f} to {2 * interval.high - 1:.1f})"


def rank(setting: study.Study, grid: dict[str, tuple], one_run: Callable[..., dict], first_seed: int) -> None:
    settings = list(itertools.product(*grid.values()))[:: setting.pick(1, 5)]
    runs = [one_run(setting, seed, *values) for seed, values in enumerate(settings, first_seed)]
    columns = {name: np.array([run[name] for run in runs]) for name in runs[0]}
    gap = columns.pop("gap")
    tau = {name: taus(figure, gap) for name, figure in columns.items()}
    common.print_table(
        ["Figure", f"All {len(runs)} runs", *(name.capitalize() for name in grid)],
        [
            [name, with_interval(tau[name]), *(tau_along(k, settings, columns[name], gap) for k in range(len(grid)))]
            for name in sorted(tau, key=lambda name: -tau[name][0])
        ],
    )
    rivals = [name for name in (*SIMPLE_RULES, "Bound", "Held-out gap") if name in tau]
    common.print_table(
        ["Self-influence's τ minus that of", "Difference"],
        [[name, with_interval(tau["Self-influence"] - tau[name])] for name in rivals],
    )
    print(f"Gaps: {gap.min():.2g} to {gap.max():.2g}.")
    for name in sorted(columns.keys() & {"Self-influence", "Bound"}):
        least, median, most = np.quantile(columns[name] / gap.clip(1e-9), [0, 0.5, 1])
        print(f"{name} was {least:,.1f} to {most:,.1f} times the gap, with a median of {median:,.1f}.\n")


def main(argv: list[str] | None = None) -> None:
    setting = study.start(__doc__, "ranking", argv)
    rank(setting, GRID, sgd_run, 0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*There is no held-out data")  # self-influence needs none
        rank(setting, ADAMW_GRID, adamw_run, 100)


if __name__ == "__main__":
    main()
