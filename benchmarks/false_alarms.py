"""How often fresh batches fall below a nominal p-value."""

import lightning as L
import numpy as np
import torch
from scipy import stats

import lightning_vp as vp
from examples import common
from lightning_vp.core.comparisons import unpaired

LEVELS = np.array([0.01, 0.001])
SETS, SIMULATED_BATCHES = 400, 400_000


def _true_quantiles(population: torch.Tensor, n: int) -> tuple[np.ndarray, np.ndarray]:
    """Return normal scores, and the batch means that have them, from simulated batches."""
    blocks = (population[torch.randint(len(population), (4000, n))].mean(1) for _ in range(SIMULATED_BATCHES // 4000))
    scores = np.linspace(-4.2, 4.2, 43)
    return scores, np.quantile(torch.cat(list(blocks)).numpy(), stats.norm.cdf(scores))


def _ratios(population: torch.Tensor, n: int, size: int, quantiles: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    """Return each held-out set's true false-alarm rate over the nominal: low 1%, low 0.1%, high 1%, high 0.1%."""
    ratios, critical = [], stats.norm.isf(LEVELS)
    for _ in range(SETS):
        rate = vp.RateFunction(population[torch.randint(len(population), (size,))])
        claimed = -rate.normal_score(quantiles[1], n).clamp(-50, 50)
        ratios.append(stats.norm.sf(np.abs(np.interp([*-critical, *critical], claimed, quantiles[0]))))
    return np.array(ratios) / np.tile(LEVELS, 2)


def _populations() -> dict[str, torch.Tensor]:
    torch.manual_seed(0)
    return {
        "normal": torch.randn(10**6),
        "exponential": torch.empty(10**6).exponential_(),
        "gamma(0.3)": torch.distributions.Gamma(0.3, 1.0).sample((10**6,)),
        "lognormal(1)": torch.randn(10**6).exp(),
    }


def smallest_samples(options) -> None:
    """False alarms over nominal for batches of 2, 16 and 256, and the coverage of a true gap of half the mean loss."""
    rows = []
    for name, population in _populations().items():
        quantiles = {n: _true_quantiles(population.double(), n) for n in (2, 16, 256)}
        few, more = (
            np.array([_ratios(population, n, size, x).mean(0) for n, x in quantiles.items()]) for size in (128, 512)
        )
        rows.append([name, *(f"{x.min():.1f} to {x.max():.1f}" for x in (few[:, :2], few[:, 2:], more[:, 2:]))])
        for size in (4, 32, 256):
            pairs = population[torch.randint(len(population), (4000, 2, size))].double()
            gaps = (unpaired(a, b / 2) for a, b in pairs)
            covered = [abs(gap.value - population.mean().item() / 2) <= gap.error for gap in gaps]
            rows[-1].append(f"{np.mean(covered):.0%}")
    tails = ["Low tail, 128", "High tail, 128", "High tail, 512"]
    common.print_table(["Losses", *tails, "Gap, 4", "Gap, 32", "Gap, 256"], rows)


def known_distributions(options) -> None:
    """False alarms over nominal, pooled over 400 held-out sets of 2,048. The last columns are for single sets."""
    populations = _populations()
    if options.losses:
        losses = torch.tensor(np.load(options.losses)["heldout_losses"])
        populations |= {f"real, row {row}": losses[row] for row in (0, 3, 7, 11) if row < len(losses)}
    rows = []
    for name, population in populations.items():
        for n in (16, 64, 256, 1024):
            quantiles = _true_quantiles(population.double(), n)
            ratios = _ratios(population, n, 2048, quantiles)
            default = ratios if n <= 256 else _ratios(population, n, 8 * n, quantiles)
            spreads = ["{:.1f} to {:.1f}".format(*np.quantile(x[:, 2], [0.05, 0.95])) for x in (ratios, default)]
            rows.append([name, n, *(f"{x:.2f}" for x in ratios.mean(0)), *spreads, f"{default.mean(0)[3]:.2f}"])
    tails = ["Low 1%", "Low 0.1%", "High 1%", "High 0.1%"]
    common.print_table(
        ["Losses", "n", *tails, "High 1%, 90% of sets", "The same at the default N", "High 0.1% at the default N"], rows
    )


def first_epochs(options) -> None:
    """False alarms at 1% in first epochs of an MLP with BatchNorm and dropout: 40 splits, 128 batches of 128 each."""
    low = high = total = 0
    for seed in range(40):
        L.seed_everything(seed, verbose=False)
        train, heldout = options.fashion.split(seed, 128 * 128, 2048)
        callback = vp.BatchAbnormality(
            every_n_steps=1, heldout=common.loader(heldout, 128), train_samples=2, figures=False
        )
        run = common.fit(
            common.Classifier(common.mlp(28, 64, True)), common.loader(train, 128), [callback], max_epochs=1
        )
        alphas = dict(zip(*run.scalars["vp_abnormality/batch"], strict=True))
        p_values = dict(zip(*run.scalars.get("vp_abnormality/log10_p", ([], [])), strict=True))
        rare = [alphas[step] for step, log10_p in p_values.items() if log10_p < -2]
        low, high, total = low + sum(a > 0 for a in rare), high + sum(a < 0 for a in rare), total + len(p_values)
    common.print_table(["Batches", "Low tail", "High tail"], [[total, f"{low / total:.2%}", f"{high / total:.2%}"]])
