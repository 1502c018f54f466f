"""The verdicts on the held-out set, the batches and the single samples. What was not tested is not cleared."""

import math
from collections.abc import Callable, Mapping
from statistics import NormalDist

import torch

from lightning_vp.callbacks.pipeline_check import PipelineCheck
from lightning_vp.callbacks.sample_table import MEMORISED, Ranking
from lightning_vp.reporting.findings import ALARM, CLEAR, NOTICE, OPEN, Finding
from lightning_vp.reporting.reading import Curve

#: Fewer batches than this clear nothing.
_FEWEST_BATCHES = 50
_NAMED = 5


def heldout(
    size: int | None, leaked: float, absent: bool, pipelines: PipelineCheck, remedied: bool, augmented: bool
) -> Finding:
    """Say whether the held-out data can be trusted.

    Args:
        size: the samples that were last scored, or None before the first measurement.
        leaked: the share of them that are copies of training samples.
        remedied: whether `train_data` stands in for the training batches.
        augmented: whether training's rows change from epoch to epoch.
    """
    if leaked:
        brief = (
            f"The held-out data has leaked: {leaked:.0%} of its rows or more are training rows. Split the data again."
        )
        text = f"{brief} Until then your validation scores are too good, and memorisation cannot be measured."
        return Finding("heldout", "leaked", text, brief, ALARM, {"share": leaked})
    if size is None and not absent:
        return Finding("heldout", "unclear", "The held-out data has not been checked yet.", rank=OPEN + 1)
    if absent or not size:
        brief = "There is no held-out data. Give the fit a validation loader, or the callbacks `heldout=`."
        if not absent:
            brief = "There is no finite held-out loss. See what the run card says was left out."
        return Finding("heldout", "absent", f"{brief} Without it there is no gap to measure.", brief, OPEN - 1)
    if pipelines.differ:
        brief = f"The held-out data differs: {pipelines.difference}."
        advice = "The gap uses your `train_data`." if remedied and pipelines.harder == "training" else pipelines.remedy
        return Finding("heldout", "differs", f"{brief} {pipelines.evidence} {advice}", brief, NOTICE + 2)
    if augmented:
        brief = "No leak was seen, but augmentation would hide one. To check, pass `train_data=` without augmentation."
        return Finding("heldout", "ok", brief, rank=OPEN + 1)
    brief = f"The held-out data shows no leak: {size:,} of its rows were compared with the training rows"
    alike = "It scores like new training data, as far as was tested."
    if pipelines.unpaid:
        alike = "The budget did not pay for testing whether it scores like new training data."
    text = f"{brief}. {alike}"
    return Finding("heldout", "ok", text, f"{brief}.", CLEAR + 3)


def _beyond_chance(count: int, tested: int, level: float, least_log10_p: float, ratio: float) -> bool:
    """Say whether too many batches fell below `level`, or one fell far too low, for clean data.

    Chance is taken at its most: twice the nominal rate, on a held-out sample that is as easy as 1 in 40.
    """
    normal = NormalDist()
    chance = 2 * tested * normal.cdf(normal.inv_cdf(level) * math.sqrt(1 + ratio) + 1.96 * math.sqrt(ratio))
    poisson_tail = torch.special.gammainc(*torch.tensor([count, chance], dtype=torch.float64))
    return bool(poisson_tail < 0.01) or least_log10_p + math.log10(tested) < -4


def _beside_the_training_set(curves: Mapping[str, Curve], tag: str) -> list[float]:
    """Return the batches' log10 p, less the part of each one's excess loss that the whole training set shares."""
    none, found = Curve([], []), []
    batch, train, held = (
        dict(zip(*curves.get(f"vp_loss/{role}", none), strict=True)) for role in ("batch", "train", "heldout")
    )
    for step, log10_p in zip(*curves.get(tag, none), strict=True):
        if log10_p < -1 and step in batch and step in train and min(batch[step], train[step]) > held[step]:
            own = max(batch[step] - train[step], 0) / (batch[step] - held[step])
            score = own * NormalDist().inv_cdf(10 ** max(log10_p, -300))
            log10_p = torch.special.log_ndtr(torch.tensor(score, dtype=torch.float64)).item() / math.log(10)
        found.append(log10_p)
    return found


def untested_batches(reason: str) -> Finding:
    """Return the finding that the batches are not cleared."""
    return Finding("batches", "unclear", f"Bad batches are not ruled out: {reason}.", rank=CLEAR + 4)


def batches(
    curves: Mapping[str, Curve],
    omitted: Callable[[str], int],
    ratio: float,
    watched: int,
    threshold: float | None,
    grouped: bool = False,
) -> Finding:
    """Say whether batches had an abnormally high loss: of all `watched` ones, or else of those that were measured.

    Args:
        ratio: the size of a batch over that of the held-out sample.
        grouped: whether a sampler of the user's own makes the batches.
    """
    total = curves["vp_watch/count"].values[-1] if threshold and "vp_watch/count" in curves else None
    tag = "vp_abnormality/log10_p/high" if total is None else "vp_watch/log10_p"
    finite = _beside_the_training_set(curves, tag) if total is None else curves.get(tag, Curve([], [])).values
    # A p-value is left out of its curve when the loss is not finite, or above every held-out loss.
    log10_ps = [*finite, *[-math.inf] * omitted(tag)]
    if total is not None and threshold:
        count, tested, level, kind = int(total), watched, threshold, "batches"
        advice = "Look at `abnormal_batches`, or the vp_watch text"
    else:
        count, tested, level, kind = sum(x < -3 for x in log10_ps), len(log10_ps), 1e-3, "measured batches"
        advice = "`vp.diagnostics(watch=True)` tests them all"
    evidence = f"{count:,} of {tested:,} {kind} had an abnormally high loss"
    chance = f"At p < {level:g}, chance alone gives about {tested * level:.2g}."
    if count and _beyond_chance(count, tested, level, min(log10_ps, default=0), ratio):
        if grouped:
            return untested_batches(f"{evidence}, but your sampler may group hard samples, as by length")
        brief = f"Some batches are abnormal: {evidence}. {advice}."
        return Finding("batches", "abnormal", f"{brief} {chance}", brief, ALARM + 2, {"count": count, "tested": tested})
    if total is None or tested < _FEWEST_BATCHES:
        few = f"only {tested:,} were" if tested > 1 else "only one was" if tested else "none was"
        return untested_batches(f"{few} tested. {advice if total is None else 'Train on'}")
    brief = f"No batch stands out beyond chance: {evidence}."
    text = f"{brief} {chance} This says nothing of wrong labels that are scattered over all batches: see the samples."
    return Finding("batches", "none", text, brief, CLEAR + 1, {"count": count, "tested": tested})


def samples(ranking: Ranking) -> Finding:
    """Name the training samples that stand out."""
    if not ranking.columns:
        text = f"There is no table of samples: {ranking.obstacle or 'the samples are ranked later in the fit'}."
        brief = "There is no table of samples. The run card says why." if ranking.obstacle else text
        return Finding("samples", "unclear", text, brief, CLEAR + 5)
    found, total = ranking.indices(), len(ranking.columns["index"])
    first = ", ".join(map(str, (found or ranking.columns["index"].tolist())[:_NAMED]))
    if not found:  # a model that fits wrong labels early leaves none that stands out, so this clears nothing
        reason = (
            "No training sample stands far out"
            if ranking.judged
            else "The training samples were seen too few times to judge"
        )
        return Finding("samples", "unclear", f"{reason}. If you doubt the labels, start with {first}.", rank=CLEAR + 1)
    memorised, verb = len(ranking.indices(MEMORISED)), "stands" if len(found) == 1 else "stand"
    brief = f"{len(found):,} of {total:,} training samples {verb} out. Check the labels, starting with {first}."
    fates = {"memorised": memorised, "never learnt": len(found) - memorised}
    fate = " and ".join(f"{fate} {count:,}" for fate, count in fates.items() if count)
    text = (
        f"{brief} Their losses stayed far above the others' for much of the fit. In the end the model {fate} of them. "
        "They may be hard, and not wrong."
    )
    return Finding("samples", "suspect", text, brief, NOTICE + 1, {"count": len(found), "memorised": memorised})
