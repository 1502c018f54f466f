"""Plain sentences about a run. Each claims only what its error bar or p-value supports."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import NormalDist

import torch
from torch import Tensor

from lightning_vp.core.estimate import student_quantile
from lightning_vp.core.rate_function import RateFunction
from lightning_vp.reporting.reading import Curve, band_tags

Curves = Mapping[str, Curve]
NOISE_SCALE = "vp_gradient/noise_scale"


@dataclass(frozen=True)
class Gap:
    """The per-sample losses of one measurement: the held-out ones as their rate function, and the training ones.

    Attributes:
        comparable: whether the two come through the same pipeline, as far as is known.
        tested: whether the budget paid for a test of their difference.
    """

    step: int
    rate: RateFunction
    train: Tensor | None
    batch_size: int
    comparable: bool
    tested: bool = True


def _last(curves: Curves, tag: str, step: int | None = None) -> float | None:
    """Return a tag's last value, provided that it was logged at `step` if that is given."""
    curve = curves.get(tag)
    return curve.values[-1] if curve and step in (None, curve.steps[-1]) else None


def _rounded(value: float) -> str:
    return f"{float(format(value, '.2g')):,g}"


def gap_error(heldout: Tensor, train: Tensor) -> float:
    """Return the half-width of the gap's 95% interval. Student's factor is that of the smaller sample."""
    degrees = min(len(heldout), len(train)) - 1
    variance = sum(x.var().item() / len(x) for x in (heldout, train)) if degrees else math.inf
    return student_quantile(max(degrees, 1)) * math.sqrt(variance)


def memorisation(curves: Curves, gap: Gap) -> list[str]:
    """Say whether the training set's loss is abnormally low, and since when."""
    if gap.train is None or not gap.train.isfinite().all():
        return []
    if not gap.comparable:
        return ["Memorisation cannot be judged, since the training and held-out pipelines differ."]
    heldout, train = gap.rate.mean.item(), gap.train.mean().item()
    error = gap_error(gap.rate.losses, gap.train)
    evidence = (
        f"at step {gap.step:,} the held-out loss is {heldout:.3g} and the training loss {train:.3g}, a gap of "
        f"{heldout - train:.2g} ± {error:.2g} (95%)"
    )
    onset = _last(curves, "vp_abnormality/onset", gap.step)
    if onset is not None:
        return [f"The model is memorising, and has been since step {int(onset):,}: {evidence}."]
    if heldout - train > error:
        return [
            f"The training loss is below the held-out loss, but no onset of memorisation is established: {evidence}."
        ]
    if not gap.tested:
        return [f"The budget paid for no test of memorisation: {evidence}."]
    return [f"There is no sign of memorisation: {evidence}."]


def sharpness(curves: Curves, step: int) -> list[str]:
    """Give each schedule's sharpness at the final `step`, and a trend only where the 95% bands are apart."""
    sentences = []
    for tag, curve in curves.items():
        names = band_tags(tag)
        if not tag.startswith("vp_sharpness/") or names[0] not in curves or curve.steps[-1] != step:
            continue
        lower, upper = (curves[name].values for name in names)
        if len(lower) != len(curve.steps) or len(upper) != len(curve.steps):
            continue
        middle = (len(lower) - 1) // 2
        trend = (
            "rose" if lower[-1] > upper[middle] else "fell" if upper[-1] < lower[middle] else "shows no clear change"
        )
        sentences.append(
            f"Sharpness ({tag.removeprefix('vp_sharpness/')}) is {curve.values[-1]:.3g} "
            f"± {upper[-1] - curve.values[-1]:.2g} (95%)"
            + (f", and {trend} from {curve.values[middle]:.3g} at step {curve.steps[middle]:,}." if middle else ".")
        )
    return sentences


def bound(curves: Curves, step: int) -> list[str]:
    """Give the bound at the final `step`, for the first schedule that has one."""
    current = (tag for tag in curves if tag.startswith("vp_bound/") and curves[tag].steps[-1] == step)
    name = next((tag.removeprefix("vp_bound/") for tag in current), None)
    if name is None:
        return []
    if not (_last(curves, f"vp_information/{name}") or 0) > 0:
        return [f"The bound ({name}) is lost in the noise of the held-out gradient. Raise heldout_samples."]
    return [
        f"The bound ({name}) is {_rounded(curves[f'vp_bound/{name}'].values[-1])}. It is no estimate of the gap: "
        "use it to rank runs that share one explicit σ."
    ]


def _beyond_chance(count: int, tested: int, level: float, least_log10_p: float, gap: Gap) -> bool:
    """Say whether too many batches fell below `level`, or one fell far too low, for clean data.

    Chance is taken at its most: twice the nominal rate, on a held-out sample that is as easy as 1 in 40.
    """
    ratio, normal = gap.batch_size / len(gap.rate.losses), NormalDist()
    chance = 2 * tested * normal.cdf(normal.inv_cdf(level) * math.sqrt(1 + ratio) + 1.96 * math.sqrt(ratio))
    poisson_tail = torch.special.gammainc(*torch.tensor([count, chance], dtype=torch.float64))
    return bool(poisson_tail < 0.01) or least_log10_p + math.log10(tested) < -4


def bad_batches(
    curves: Curves, omitted: Callable[[str], int], gap: Gap, watched: int, threshold: float | None
) -> list[str]:
    """Say whether batches had an abnormally high loss: of all `watched` ones, or else of those that were measured."""
    total = _last(curves, "vp_watch/count") if threshold else None
    tag = "vp_abnormality/log10_p/high" if total is None else "vp_watch/log10_p"
    # A p-value is left out of its curve when the loss is not finite, or above every held-out loss.
    log10_ps = [*curves.get(tag, Curve([], [])).values, *[-math.inf] * omitted(tag)]
    if total is not None and threshold:
        count, tested, level = int(total), watched, threshold
        batches, advice = "batches", " The vp_watch text lists their worst samples." * bool(total)
    else:
        count, tested, level = sum(x < -3 for x in log10_ps), len(log10_ps), 1e-3
        batches, advice = "measured batches", " Pass watch=True to test every batch."
    if not tested:
        return []
    evidence = f"{count:,} of {tested:,} {batches} had an abnormally high loss (p < {level:g})"
    bad = count and _beyond_chance(count, tested, level, min(log10_ps, default=0), gap)
    return [f"{'Some data looks bad' if bad else 'There is no clear sign of bad data'}: {evidence}.{advice}"]


def noise_scale(curves: Curves, step: int) -> list[str]:
    """Report the noise scale, if there is one from `step`, at which gradients were last measured."""
    sentences = []
    if (scale := _last(curves, NOISE_SCALE, step)) is not None:
        lower, upper = (_rounded(_last(curves, tag) or math.inf) for tag in band_tags(NOISE_SCALE))
        sentences.append(
            f"At step {step:,} the gradient noise scale is {_rounded(scale)} samples (95%: {lower} to {upper})."
        )
    elif (least := _last(curves, f"{NOISE_SCALE}/at_least", step)) is not None:
        sentences.append(
            f"At step {step:,} the gradient noise scale is at least {_rounded(least)} samples: the mean gradient is "
            "lost in noise."
        )
    return sentences
