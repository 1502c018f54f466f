"""Plain sentences about a run. Each claims only what its error bar or p-value supports."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from lightning_vp.core.rate_function import RateFunction
from lightning_vp.reporting.reading import Curve, band_tags

Curves = Mapping[str, Curve]


@dataclass(frozen=True)
class Gap:
    """The per-sample losses of one measurement: the held-out ones as their rate function, and the training ones."""

    step: int
    rate: RateFunction
    train: Tensor | None
    batch_size: int
    comparable: bool


def _last(curves: Curves, tag: str, step: int | None = None) -> float | None:
    """Return a tag's last value, provided that it was logged at `step` if that is given."""
    curve = curves.get(tag)
    return curve.values[-1] if curve and step in (None, curve.steps[-1]) else None


def memorisation(curves: Curves, gap: Gap, suffix: str) -> list[str]:
    """Say whether the training set's loss is abnormally low, and since when."""
    if gap.train is None or not gap.train.isfinite().all():
        return []
    if not gap.comparable:
        return ["Memorisation cannot be judged, since the training and held-out pipelines differ."]
    heldout, train = gap.rate.mean.item(), gap.train.mean().item()
    error = 1.96 * math.sqrt(
        gap.rate.variance.item() / len(gap.rate.losses) + gap.train.var(correction=0).item() / len(gap.train)
    )
    evidence = (
        f"at step {gap.step:,} the held-out loss is {heldout:.3g} and the training loss {train:.3g}, a gap of "
        f"{heldout - train:.2g} ± {error:.2g} (95%)"
    )
    onset = _last(curves, f"vp_abnormality/onset{suffix}", gap.step)
    if onset is not None:
        return [f"The model is memorising, and has been since step {int(onset):,}: {evidence}."]
    if heldout - train > error:
        return [
            f"The training loss is below the held-out loss, but no onset of memorisation is established: {evidence}."
        ]
    return [f"There is no sign of memorisation: {evidence}."]


def sharpness(curves: Curves) -> list[str]:
    """Give each schedule's last sharpness, and a trend only where the 95% bands are apart."""
    sentences = []
    for tag, curve in curves.items():
        names = band_tags(tag)
        if not tag.startswith("vp_sharpness/") or names is None or names[0] not in curves or tag.endswith("/stderr"):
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


def bad_batches(curves: Curves, steps: int, threshold: float | None) -> list[str]:
    """Compare the number of abnormally high batches with what chance would give."""
    count = _last(curves, "vp_watch/count")
    if count is None or threshold is None:
        return []
    chance = 2 * threshold * steps  # the false-alarm rate is calibrated to within a factor of 2
    evidence = (
        f"{int(count):,} of {steps:,} batches had an abnormally high loss, "
        f"where chance gives about {threshold * steps:.2g}"
    )
    if count > chance + 3 * math.sqrt(chance) + 1:
        return [f"Some data looks bad: {evidence}. The vp_watch text lists their worst samples."]
    return [f"No more batches look bad than chance explains: {evidence}."]


def others(curves: Curves) -> list[str]:
    """Report the noise scale and the skips."""
    sentences = []
    if (scale := _last(curves, "vp_gradient/noise_scale")) is not None:
        sentences.append(
            f"The gradient noise scale is roughly {float(format(scale, '.2g')):,g} samples. It has no error bar."
        )
    if (count := _last(curves, "vp_skip/count")) is not None:
        sentences.append(f"SkipSGD found {int(count):,} updates abnormal.")
    return sentences
