"""The verdict on memorisation. An all-clear needs evidence, as an alarm does."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lightning_vp.core.comparisons import Difference, mean_of, unpaired
from lightning_vp.core.learning_curve import LearningCurve, Look, digest
from lightning_vp.engine.context import Context
from lightning_vp.engine.moment import Moment
from lightning_vp.probing import contents
from lightning_vp.probing.passes import Scores
from lightning_vp.probing.pieces import Piece
from lightning_vp.reporting.findings import ALARM, CLEAR, NOTICE, OPEN, Finding, interval
from lightning_vp.reporting.reading import band_tags

#: Shares of the lowest held-out loss: a rise that matters, and one that must be ruled out for "it has not risen".
#: Twice the second will do where the estimate is below the first.
_RISEN, _NOT_RISEN = 0.05, 0.1
#: The lowest of several looks is low by chance too, so a rise needs more than the usual 1.96 standard errors.
_CRITICAL = 2.6
#: Where outliers blur the mean, the ranks may show the rise instead. The mean must still support them.
_SUPPORTED = 1.64
#: A small gap is below this share of the samples' spread, and of the held-out loss or else the second of its fall.
_SMALL, _SMALL_OF_THE_FALL = 0.25, 0.05
_FEWEST_LOOKS = 3
#: So large a share of training samples with outstanding losses can hide a gap.
_MANY_SUSPECTS = 0.05
#: By the set that is harder: what that does to the gap, and the remedy.
_UNLIKE = {
    "training": (
        "training batches are augmented or otherwise harder, which hides a gap",
        "Pass `train_data=` without augmentation",
    ),
    "heldout": (
        "the held-out data is harder, which makes a gap by itself",
        "Pass `heldout=` a random split of the training data",
    ),
    "unknown": ("the two sets score unlike each other", "Pass `heldout=` with the training pipeline"),
}


@dataclass(frozen=True)
class Circumstances:
    """What bears on the meaning of the gap.

    Attributes:
        harder: a key of `_UNLIKE` if the two samples are known to differ in more than being trained on.
        checked: whether the budget paid for the test of that.
        whole: whether the held-out sample is all that there is.
        onset: the steps between which the gap first showed.
        suspects: the share of training samples that stand out, as wrong labels do. Their high losses hide a gap.
    """

    harder: str | None
    checked: bool
    whole: bool
    onset: tuple[int, int] | None
    suspects: float


def unclear(reason: str, remedy: str, evidence: str = "", values: dict[str, float] | None = None) -> Finding:
    """Return the finding that the question is open."""
    head = f"Memorisation is unclear: {reason}."
    text, brief = (" ".join(filter(None, [head, middle, f"{remedy}."])) for middle in (evidence, ""))
    return Finding("memorisation", "unclear", text, brief, OPEN, values or {})


def _units(scores: Scores) -> Tensor:
    """Return independent losses: those of the samples, or of the batches where the loss cannot be split."""
    return scores.means if scores.samples is None else scores.samples


class Memorisation:
    """Follows the losses from measurement to measurement."""

    def __init__(self, context: Context) -> None:
        self._context, self._curve = context, LearningCurve()
        self._keyed: tuple[list[Piece], bool, Tensor] | None = None
        self._heldout: Difference | None = None
        self._gap: Difference | None = None
        self._spread = 0.0

    def _keys(self, scores: Scores) -> Tensor:
        """Return a number for each of the `_units`, which depends on its contents."""
        pieces, split, cut = scores.pieces, scores.samples is not None, self._context.data.form.sliceable
        if self._keyed is None or (list(map(id, self._keyed[0])), self._keyed[1]) != (list(map(id, pieces)), split):
            own = [contents.fingerprint(x.data, x.rows if split and cut else None).sum(1).cpu() for x in pieces]
            own = [keys.expand(x.rows)[: x.size] if split else keys for x, keys in zip(pieces, own, strict=True)]
            everyone = self._context.ranks.gather(own)[: None if split else 1]
            self._keyed = pieces, split, torch.cat([keys for slot in zip(*everyone, strict=True) for keys in slot])
        return self._keyed[2]

    def forget(self) -> None:
        """Begin a measurement. If it is withheld, the one before must not speak for it."""
        self._heldout = self._gap = None

    def see(self, moment: Moment, scores: dict[str, Scores]) -> None:
        """Take a measurement's losses, by role, and log their bands."""
        units = {role: _units(score) for role, score in scores.items() if role != "batch" and score.mean.isfinite()}
        figures = {role: mean_of(x)._replace(value=scores[role].mean.item()) for role, x in units.items()}
        self._heldout, train = figures.get("heldout"), None
        if len(units) == 2:
            gap = figures["heldout"].value - figures["train"].value
            self._gap = figures["gap"] = unpaired(units["heldout"], units["train"])._replace(value=gap)
            train = figures["train"].value, units["train"].median().item()
        for role, figure in figures.items():
            edges = (figure.value - figure.error, figure.upper) if figure.error < torch.inf else ()
            moment.scalars |= dict(zip(band_tags(f"vp_loss/{role}"), edges, strict=False))
        if "heldout" in units:
            losses, keys = units["heldout"], self._keys(scores["heldout"])
            samples = sum(piece.total for piece in scores["heldout"].pieces)
            self._spread = (losses.var(correction=0).item() * samples / len(losses)) ** 0.5
            self._curve.add(Look(moment.step, moment.epoch, losses.clone(), digest(keys), train), keys)

    def finding(self, circumstances: Circumstances) -> Finding:
        """Return the verdict as of the latest measurement."""
        heldout, gap, latest, best = self._heldout, self._gap, self._curve.latest, self._curve.best
        if heldout is None or latest is None or best is None:
            return unclear("there is no held-out loss", "See what the run card says was left out")
        values = {"step": latest.step, "heldout": heldout.value, "heldout_error": heldout.error}
        values |= {"best_step": best.step, "best_epoch": best.epoch} if self._curve.looks >= _FEWEST_LOOKS else {}
        evidence = f"At step {latest.step:,} your training loss function gives {interval(heldout)} on held-out data"
        if gap is not None:
            values |= {"gap": gap.value, "gap_error": gap.error}
            evidence += f" and {heldout.value - gap.value:.3g} on training data, a gap of {interval(gap)}"
        evidence += " (95%, in eval mode)."
        if onset := circumstances.onset:
            values |= {"onset_after": onset[0], "onset_by": onset[1]}
            evidence += f" The gap first showed between steps {onset[0]:,} and {onset[1]:,}."
        return self._harmful(evidence, values) or self._by_the_gap(circumstances, evidence, values)

    def _risen(self) -> bool:
        rise, lowest = self._curve.rise, self._curve.lowest
        if rise is None or lowest is None or rise.value < _RISEN * abs(lowest.losses.mean()):
            return False
        return rise.score > _CRITICAL or (rise.score > _SUPPORTED and rise.rank_score > _CRITICAL)

    def _unseen(self) -> str | None:
        """Return when the gap opened unseen, if the lowest loss may lie there."""
        (step, first, gap), best, leap = self._curve.first, self._curve.best, self._curve.leap
        if best is None or self._gap is None or not self._gap.value > self._gap.error:
            return None
        lowest = best.losses.mean().item()
        if gap > self._gap.value / 2 and lowest > first - _RISEN * abs(first):
            return f"before step {step:,}, the first measured"
        return f"between steps {leap[0]:,} and {leap[1]:,}" if leap and lowest > (1 - _NOT_RISEN) * leap[2] else None

    def _steady(self) -> bool:
        """Say whether the held-out loss is shown not to have risen."""
        rise, lowest, latest = self._curve.rise, self._curve.lowest, self._curve.latest
        if not (rise and lowest and latest) or self._curve.looks < _FEWEST_LOOKS or self._risen() or self._unseen():
            return False
        if self._curve.grown and unpaired(latest.losses, lowest.losses).score > _CRITICAL:
            return False  # the samples that both looks share have missed what the others show
        scale = abs(lowest.losses.mean().item())
        return rise.upper <= _NOT_RISEN * scale * (2 if rise.value < _RISEN * scale else 1)

    def _harmful(self, evidence: str, values: dict[str, float]) -> Finding | None:
        rise, lowest, latest = self._curve.rise, self._curve.lowest, self._curve.latest
        if not (self._risen() and rise and lowest and latest and latest.train):
            return None
        # Before the first update there is no training sample, and the held-out losses stand for it.
        mean, median = lowest.train or (lowest.losses.mean().item(), lowest.losses.median().item())
        if latest.train[0] > mean - _RISEN * abs(mean) and not 0 <= 2 * latest.train[1] < median:
            return None
        head, where = "Memorisation is harmful: the held-out loss", f"step {lowest.step:,} (epoch {lowest.epoch:,})"
        earlier = " or before" * (lowest.step == self._curve.first[0])
        brief = f"{head} has risen by {interval(rise)} since {where}. Stop near there{earlier}."
        text = (
            f"{head} was lowest at {where}{earlier}, and has since risen by {interval(rise)} while the training "
            f"loss fell. {evidence} Stop near the lowest step, as `EarlyStopping` would, or add data, augmentation "
            "or weight decay. Accuracy may still rise while a loss does, so check your own metric too."
        )
        values |= {"best_step": lowest.step, "best_epoch": lowest.epoch, "rise": rise.value, "rise_error": rise.error}
        return Finding("memorisation", "harmful", text, brief, ALARM + 1, values)

    def _by_the_gap(self, given: Circumstances, evidence: str, values: dict[str, float]) -> Finding:
        heldout, gap, harder = self._heldout, self._gap, given.harder
        if gap is None or heldout is None:
            return unclear("there is no training loss to compare with yet", "Train on", evidence, values)
        if self._risen() and harder != "heldout":
            found = unclear(
                "the held-out loss has risen, but the training loss has not fallen",
                "Lower the learning rate",
                evidence,
                values,
            )
            return replace(found, rank=NOTICE)
        by_loss = max(_SMALL * abs(heldout.value), _SMALL_OF_THE_FALL * (self._curve.first[1] - heldout.value))
        small = gap.upper <= min(_SMALL * self._spread, by_loss) and gap.rank_score < 2 * _CRITICAL
        small &= gap.score < _CRITICAL or gap.value < _RISEN * abs(heldout.value)  # a loss may have a floor
        hidden = given.suspects >= _MANY_SUSPECTS or gap.score < -_CRITICAL
        if small and given.checked and not hidden and harder in (None, "heldout"):
            brief = f"No memorisation to speak of: the gap between held-out and training loss is {interval(gap)}."
            advice = "If the loss is too high, train longer or train a larger model."
            text = f"There is no memorisation to speak of. {evidence} {advice}"
            return Finding("memorisation", "none", text, brief, CLEAR, values)
        if self._curve.rise and self._curve.lowest:
            change = f"step {self._curve.lowest.step:,}, the held-out loss has changed by {interval(self._curve.rise)}"
            evidence += f" From its lowest earlier value, at {change}."
        shown, steady = gap.value > gap.error or gap.rank_score > _CRITICAL, self._steady()
        if shown and steady and harder in (None, "training"):
            size = f"the gap is {'at least ' * bool(harder)}{interval(gap)}"
            size = size if gap.value > gap.error else "most training samples score better"
            brief = f"Memorisation is harmless so far: {size}, and the held-out loss has not risen."
            text = f"{brief} {evidence} Train on while the held-out loss falls. More data would narrow the gap."
            return Finding("memorisation", "harmless", text, brief, CLEAR - 1, values)
        return unclear(*self._obstacle(given, gap, shown, hidden), evidence, values)

    def _obstacle(self, given: Circumstances, gap: Difference, shown: bool, hidden: bool) -> tuple[str, str]:
        """Return why there is no answer, and what would bring one."""
        if hidden and not shown and (given.suspects >= _MANY_SUSPECTS or not given.harder):
            return "some training samples score so badly that they may hide a gap", "Check their labels first"
        if given.harder and not (shown and given.harder == "training"):  # or else it has not hidden the gap
            return _UNLIKE[given.harder]
        if unseen := self._unseen():
            return f"the gap, {interval(gap)}, opened {unseen}", "Measure more often there, with `every_n_steps`"
        remedy = "Raise `budget`, or pass `every_n_steps`"
        if given.whole and not self._curve.grown and self._curve.looks >= _FEWEST_LOOKS:
            split = self._keyed is not None and self._keyed[1]
            remedy = "Hold out more data" if split else "Pass a `loss_fn` that gives each sample's own loss"
        if shown:
            return f"the gap is {interval(gap)}, but the held-out loss may or may not have risen", remedy
        return f"the gap, {interval(gap)}, is too uncertain" if given.checked else "too little was measured", remedy

    def state_dict(self) -> dict[str, Any]:
        """Return what a resumed fit needs to know of the earlier losses."""
        return self._curve.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from `state_dict`."""
        self._curve.load_state_dict(state)
