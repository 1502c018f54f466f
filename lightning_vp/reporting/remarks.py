"""Sentences for the run card on figures that need no verdict. Each claims only what its error bar supports."""

import math
from collections.abc import Mapping

from lightning_vp.reporting.reading import Curve, band_tags

Curves = Mapping[str, Curve]

NOISE_SCALE = "vp_gradient/noise_scale"


def _last(curves: Curves, tag: str, step: int | None = None) -> float | None:
    """Return a tag's last value, provided that it was logged at `step` if that is given."""
    curve = curves.get(tag)
    return curve.values[-1] if curve and step in (None, curve.steps[-1]) else None


def _rounded(value: float) -> str:
    return f"{float(format(value, '.2g')):,g}"


def sharpness(curves: Curves, step: int, normalised: bool = False) -> list[str]:
    """Give each schedule's sharpness at `step`, and a trend only where the 95% bands are apart.

    Args:
        normalised: whether the model has normalisation layers.
    """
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
    caveat = (
        "This model has normalisation layers, so its sharpness follows the weights' scale: larger weights compute the "
        "same function and look flatter. Compare it only between runs whose weights are of similar size."
    )
    return sentences + [caveat] * bool(sentences and normalised)


def bound(curves: Curves, step: int) -> list[str]:
    """Give the bound at the final `step`, for the first schedule that has one."""
    current = (tag for tag in curves if tag.startswith("vp_bound/") and curves[tag].steps[-1] == step)
    name = next((tag.removeprefix("vp_bound/") for tag in current), None)
    if name is None:
        return []
    if not (_last(curves, f"vp_information/{name}") or 0) > 0:
        return [f"The bound ({name}) is lost in the noise of the held-out gradient. Raise heldout_samples."]
    return [
        f"The bound ({name}) is {_rounded(curves[f'vp_bound/{name}'].values[-1])}. It is far above the gap, and no "
        "estimate of it."
    ]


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
