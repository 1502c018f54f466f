"""Study 5: which figure ranks the generalization gap? Plain SGD, no BatchNorm, one explicit σ."""

import itertools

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
TAGS = {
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


def one_run(
    setting: study.Study, seed: int, size: int, noise: float, lr: float, batch: int, width: int
) -> dict[str, float]:
    L.seed_everything(seed, verbose=False)
    size, batch, steps = setting.pick((size, batch, 600), (size // 10, batch // 4, 2))
    parts = (*setting.data.split(seed, size, setting.pick(1024, 64)), setting.data.test)
    train, heldout, test = (with_label_noise(part, noise) for part in parts)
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
        "Γ/n": figures["Sensitivity Γ"] / size,
        "Plain sharpness, Tr H": study.last(run, "vp_curvature/s/train") / (steps * SIGMA**2),
        "Weight norm": torch.nn.utils.get_total_norm(module.parameters()).item(),
        "gap": module.score(test)[0] - module.score(train)[0],
    }


def tau_with_interval(figure: np.ndarray, gap: np.ndarray) -> str:
    """Kendall's τ with a 95% bootstrap interval over runs."""
    resamples = np.random.default_rng(0).integers(len(gap), size=(500, len(gap)))
    taus = [stats.kendalltau(figure[rows], gap[rows], nan_policy="omit").statistic for rows in resamples]
    return "{:.2f} ({:.2f} to {:.2f})".format(
        stats.kendalltau(figure, gap, nan_policy="omit").statistic, *np.nanquantile(taus, [0.025, 0.975])
    )


def tau_along(axis: int, settings: list[tuple], figure: np.ndarray, gap: np.ndarray) -> str:
    """τ over the pairs of runs that differ in one setting alone, with its exact 95% interval."""
    signs = [
        np.sign((figure[i] - figure[j]) * (gap[i] - gap[j]))
        for i, j in itertools.combinations(range(len(settings)), 2)
        if [k for k, (a, b) in enumerate(zip(settings[i], settings[j], strict=True)) if a != b] == [axis]
    ]
    signs = [sign for sign in signs if np.isfinite(sign)]
    if not signs:
        return ""
    interval = stats.binomtest(signs.count(1), len(signs)).proportion_ci()
    return f"{np.mean(signs):.1f} ({2 * interval.low - 1:.1f} to {2 * interval.high - 1:.1f})"


def main(argv: list[str] | None = None) -> None:
    setting = study.start(__doc__, "ranking", argv)
    settings = list(itertools.product(*GRID.values()))[:: setting.pick(1, 4)]
    runs = [one_run(setting, seed, *values) for seed, values in enumerate(settings)]
    columns = {name: np.array([run[name] for run in runs]) for name in runs[0]}
    gap = columns.pop("gap")
    rows = [
        [name, tau_with_interval(figure, gap), *(tau_along(axis, settings, figure, gap) for axis in range(len(GRID)))]
        for name, figure in columns.items()
    ]
    common.print_table(
        ["Figure", f"All {len(runs)} runs", *(name.capitalize() for name in GRID)],
        sorted(rows, key=lambda row: -float(row[1].split()[0])),
    )
    bound = columns["Bound"]
    print(f"Gaps: {gap.min():.2g} to {gap.max():.2g}. Bounds: {bound.min():,.0f} to {bound.max():,.0f}.")
    print(
        f"The bound was {(bound / gap.clip(1e-9)).min():,.0f} to {(bound / gap.clip(1e-9)).max():,.0f} times the gap."
    )


if __name__ == "__main__":
    main()
