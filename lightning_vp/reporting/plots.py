"""The plots of [VN] section 11.5 and [LD] figure 1, the trade-off over scales, and the layer heat map."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from matplotlib.figure import Figure as Plot
from torch import Tensor

from lightning_vp.core.rate_function import RateFunction
from lightning_vp.reporting import plotting
from lightning_vp.reporting.plotting import Curves

Plots = Iterator[tuple[str, Plot]]
#: Each schedule's reported names, with their multiples of σ.
Schedules = Mapping[str, Mapping[str, float]]

# name: (title, y label, {legend entry: tag}). A tag with {} is drawn for each schedule.
_OVER_TIME = {
    "1_perturbation_scale": ("Accumulated virtual noise", "Total variance, Tr Σ(1:t)", {"": "vp_accumulated_trace/{}"}),
    "2_gradient_deviation": (
        "Gradient deviation and fluctuation",
        "Squared norm in Σ(t)⁻¹",
        {"deviation": "vp_deviation/{}", "fluctuation": "vp_fluctuation/{}"},
    ),
    "3_gradient_sensitivity": ("Gradient sensitivity", "Squared change under noise, Γ", {"": "vp_sensitivity/{}"}),
    "4_covariance_cost": ("Covariance cost", "Cumulative KL, nats", {"": "vp_covariance_cost/{}/cumulative"}),
    "5_flatness": ("Sharpness on the training set", "Rise of the loss per unit of noise", {"": "vp_sharpness/{}"}),
    "6_curvature": (
        "Curvature under the virtual noise",
        "Tr(HΣ(1:t))",
        {"train": "vp_curvature/{}/train", "held-out minus train": "vp_curvature/{}/mismatch"},
    ),
}
_TERMS = {
    "deviation": "vp_deviation/{}/ref",
    "sensitivity": "vp_sensitivity/{}/ref",
    "covariance cost": "vp_covariance_cost/{}",
    "penalty": "vp_penalty/{}",
}
_DASHES = ("-", "--", ":", "-.")


@dataclass(frozen=True)
class Gap:
    """The per-sample losses of one measurement: the held-out ones as their rate function, and the training ones."""

    step: int
    rate: RateFunction
    train: Tensor | None
    batch_size: int


def _either(curves: Curves, tag: str) -> str | None:
    """Return the name under which a sum was logged, which depends on whether the update is plain SGD."""
    return next((name for name in (f"{tag}/sgd_proxy", tag) if name in curves), None)


def _over_time(curves: Curves, names: list[str], title: str, y_label: str, tags: Mapping[str, str]) -> Plot | None:
    drawn = [
        (tag, ", ".join(filter(None, (name, kind))), style if len(names) > 1 else variant, _DASHES[variant])
        for style, name in enumerate(names)
        for variant, (kind, pattern) in enumerate(tags.items())
        if (tag := pattern.format(name)) in curves and any(curves[tag].values)
    ]
    if not drawn:
        return None
    plot, axes = plotting.panel(title, "Step", y_label)
    for entry in drawn:
        plotting.curve(axes, curves, *entry)
    plotting.logarithmic(axes, "y", [value for tag, *_ in drawn for value in curves[tag].values])
    plotting.legend(axes)
    return plot


def _summary_against_gap(curves: Curves, names: list[str]) -> Plot | None:
    gaps = dict(zip(*curves.get("vp_loss/gap", ([], [])), strict=True))
    summaries = {name: curves[tag] for name in names if (tag := _either(curves, f"vp_summary/{name}"))}
    points = {
        name: [(x, gaps[t]) for t, x in zip(*curve, strict=True) if t in gaps] for name, curve in summaries.items()
    }
    if not any(points.values()):
        return None
    plot, axes = plotting.panel(
        "Summary against the observed gap", "Diagnostic summary (not a bound)", "Held-out minus training loss"
    )
    for style, (name, pairs) in enumerate(points.items()):
        plotting.line(axes, [x for x, _ in pairs], [y for _, y in pairs], name, style)
    plotting.logarithmic(axes, "x", [x for pairs in points.values() for x, _ in pairs])
    plotting.legend(axes)
    return plot


def _trade_off(curves: Curves, schedules: Schedules) -> Plot | None:
    points: dict[str, list[tuple[float, float, float]]] = {}
    for schedule, scales in schedules.items():
        for name, scale in sorted(scales.items(), key=lambda item: item[1]):
            information, penalty = _either(curves, f"vp_information/{name}"), f"vp_penalty/{name}"
            if len(scales) > 1 and information and penalty in curves:
                points.setdefault(schedule, []).append(
                    (curves[penalty].values[-1], curves[information].values[-1], scale)
                )
    if not points:
        return None
    plot, axes = plotting.panel("Trade-off over multiples of σ, at the end", "Penalty", "Information, nats")
    for style, (schedule, triples) in enumerate(points.items()):
        plotting.line(axes, [x for x, _, _ in triples], [y for _, y, _ in triples], schedule, style)
        for x, y, scale in triples:
            axes.annotate(f"×{scale:g}", (x, y), xytext=(3, 3), textcoords="offset points", fontsize=8)
    for column, which in enumerate("xy"):
        plotting.logarithmic(axes, which, [triple[column] for triples in points.values() for triple in triples])
    plotting.legend(axes)
    return plot


def _layers(curves: Curves, name: str) -> Plot | None:
    shares: dict[str, dict[str, float]] = {}
    for kind in ("deviation", "sensitivity", "trace", "curvature"):
        pattern = re.compile(f"vp_layer_{kind}/{re.escape(name)}/([^/]+)")
        last = {match[1]: curves[match[0]].values[-1] for match in map(pattern.fullmatch, curves) if match}
        if total := sum(map(abs, last.values())):
            shares[kind] = {layer: value / total for layer, value in last.items()}
    if not shares:
        return None
    layers = list(next(iter(shares.values())))
    plot = Plot(figsize=(6, 1.8 + 0.22 * len(layers)), dpi=100, layout="constrained")
    axes = plot.subplots()
    cells = [[column.get(layer, 0.0) for column in shares.values()] for layer in layers]
    plot.colorbar(axes.imshow(cells, cmap="cividis", aspect="auto"), label="Share of the total")
    axes.set(title=plotting.literal(f"By layer, at the last measurement ({name})"), xlabel="Figure", ylabel="Layer")
    axes.set_xticks(range(len(shares)), list(shares))
    axes.set_yticks(range(len(layers)), [plotting.literal(layer[-40:]) for layer in layers], fontsize=8)
    return plot


def virtual_noise(curves: Curves, schedules: Schedules) -> Plots:
    """Yield, by name, each plot that the logged curves allow."""
    names = list(schedules)
    plots = {name: _over_time(curves, names, *spec) for name, spec in _OVER_TIME.items()}
    plots["7_summary_against_gap"] = _summary_against_gap(curves, names)
    plots["8_terms"] = _over_time(
        curves, names[:3], "The terms of the summary", "Size, before the learning rate", _TERMS
    )
    plots["trade_off"] = _trade_off(curves, schedules)
    plots["layers"] = _layers(curves, names[0]) if names else None
    return ((name, plot) for name, plot in plots.items() if plot is not None)


def large_deviations(gap: Gap) -> Plots:
    """Yield the loss distribution, the rate function, and the batches' abnormality beside its exponential law."""
    rate, n = gap.rate, gap.batch_size
    if not rate.variance > 0:
        return
    generator, means = torch.Generator().manual_seed(0), {}
    for name, losses in {"held-out": rate.losses, "training": gap.train}.items():
        if losses is not None and losses.isfinite().all():
            means[name] = losses[torch.randint(len(losses), (400, n), generator=generator)].mean(1).sort().values

    plot, axes = plotting.panel(f"Loss of a batch of {n}, at step {gap.step:,}", "Mean loss", "Resampled batches")
    span = min(x[0].item() for x in means.values()), max(x[-1].item() for x in means.values())
    for colour, hatch, (name, values) in zip(plotting.COLOURS, ("", "//"), means.items(), strict=False):
        axes.hist(
            values.tolist(),
            bins=40,
            range=span,
            histtype="stepfilled",
            color=colour,
            hatch=hatch,
            alpha=0.6,
            label=name,
        )
    plotting.legend(axes)
    yield "loss_distribution", plot

    spread = rate.variance.sqrt().item()
    reach = (rate.mean - rate.losses.max()).item(), (rate.mean - rate.losses.min()).item()
    deviations = torch.linspace(max(0.98 * reach[0], -spread), min(0.98 * reach[1], spread), 48, dtype=torch.float64)
    plot, axes = plotting.panel("Rate function of the held-out loss", "a: held-out minus observed loss", "I(a)")
    plotting.line(axes, deviations.tolist(), rate.rate(deviations).tolist(), "I(a)", 0)
    if "training" in means and gap.train is not None and (alpha := rate.abnormality(gap.train.mean())).isfinite():
        plotting.line(axes, [(rate.mean - gap.train.mean()).item()], [alpha.item()], "the training set", 1, "")
    plotting.legend(axes)
    yield "rate_function", plot

    plot, axes = plotting.panel("Abnormality against its exponential law", "s", "Share of batches with n·α ≥ s")
    ranks = sorted({round(400 ** (k / 23)) for k in range(24)})
    for style, (name, values) in enumerate(means.items()):
        scaled = (n * rate.abnormality(values[[rank - 1 for rank in ranks]])).clamp(min=0).tolist()
        plotting.line(axes, scaled, [rank / 400 for rank in ranks], f"{name} batches", style)
    plotting.line(axes, [0, 6], [1, 0.00248], "exp(−s), the bound for unseen data", 6, "--")
    plotting.logarithmic(axes, "y", [1 / 400, 1])
    plotting.legend(axes)
    yield "abnormality_law", plot
