"""The callback that drops the updates of abnormal batches."""

import dataclasses
import math
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

from lightning_vp.callbacks.pipeline_check import PipelineCheck
from lightning_vp.core import checks
from lightning_vp.core.screening import Limits, Screen, skip_limits
from lightning_vp.engine.context import Context
from lightning_vp.engine.diagnostic import Diagnostic
from lightning_vp.engine.guard import SetupError
from lightning_vp.engine.meter import Meter
from lightning_vp.engine.moment import Moment, PendingUpdate
from lightning_vp.engine.needs import Needs
from lightning_vp.probing.passes import Scores
from lightning_vp.probing.pieces import count_of
from lightning_vp.probing.withheld import Withheld
from lightning_vp.reporting.findings import NOTICE, Finding
from lightning_vp.reporting.reading import Curve
from lightning_vp.reporting.tags import BAD_DATA, Tag, tags

MIN_HELDOUT = 100
_RECENT = 100
_PATIENCE_WITHOUT_EPOCHS = 1000


class SkipSGD(Diagnostic):
    """SKIP-SGD: drops an update when α(B)·n·N/(n+N) > ln(1/threshold). The only callback that changes training.

    A skipped update leaves the weights, the optimizer's state and the buffers as they were. The step count, the
    schedulers and the module's own attributes still advance. Every batch costs one more forward pass, and the held-out
    sample is rescored when a call is close.

    Args:
        heldout: a loader of data that is set aside for this. It steers training, so it is held out no longer. Pass
            "val" to use the validation loader, and accept that validation scores become optimistic.
        threshold: the Chernoff bound on a batch's probability, below which it is skipped.
        tail: "low" skips memorised batches, as the paper does. "high" skips corrupt ones, and any whose loss is not
            finite. "both" skips either.
        exact: rescore the held-out sample after every applied update.
        dry_run: log what would be skipped, and skip nothing.
        patience: stop the fit after this many skips in a row. The default is one epoch, or 1,000 for a stream.

    Attributes:
        skipped: the number of updates that were skipped, or would have been.

    Example:
        >>> SkipSGD(heldout="val", tail="high").threshold
        0.001
    """

    turn = 0
    tags = (
        Tag("vp_skip/count", chart=(BAD_DATA, "Batches flagged or skipped so far")),
        *tags("vp_skip/fraction vp_skip/out_of_range vp_skip/unjudged"),
    )

    def __init__(
        self,
        *,
        heldout: Any = None,
        threshold: float = 1e-3,
        tail: str = "low",
        exact: bool = False,
        dry_run: bool = False,
        patience: int | None = None,
        **shared: Any,
    ) -> None:
        if heldout is None:
            raise ValueError(
                "`SkipSGD` needs `heldout=`. That data decides which updates are made, so it leaks into the model and "
                "scores on it become optimistic. Pass a loader that is set aside for this, or `heldout='val'` to "
                "accept that for the validation set. Never pass the test set."
            )
        super().__init__(heldout=heldout, **shared)
        checks.optional_count("heldout_samples", self.heldout_samples, least=MIN_HELDOUT)
        self.threshold = checks.number("threshold", threshold, high=1)
        self.tail = checks.choice("tail", tail, ("low", "high", "both"))
        self.exact = checks.flag("exact", exact)
        self.dry_run = checks.flag("dry_run", dry_run)
        self.patience = checks.optional_count("patience", patience)
        self.needs = Needs(training_loss=True, essential=True, changes_training=not dry_run, may_stop=True)
        self.skipped = 0

    def meter(self, context: Context) -> Meter:
        return _SkipMeter(self, context)


class _Unjudged(Exception):
    """There are no usable held-out losses, and so no limits."""


class _SkipMeter(Meter):
    def __init__(self, callback: SkipSGD, context: Context) -> None:
        self._callback, self.context, self._probe = callback, context, context.probe
        self._require_split()
        self._heldout = context.sample("heldout", urgent=True)
        if (verdict := self._probe.refusal or self._probe.doubt) and not verdict.passing:
            raise verdict
        if not (self._heldout.possible or self._heldout.absent):
            raise Withheld("Its `heldout` shares samples with the training set. Pass samples that training never sees.")
        if self._heldout.size < MIN_HELDOUT and (self._heldout.size or not self._heldout.possible):
            raise SetupError(
                f"`SkipSGD` needs at least {MIN_HELDOUT} usable held-out samples to judge a tail, and `heldout` gives "
                f"{self._heldout.size}. Pass a larger loader."
            )
        self._pipelines = PipelineCheck(context, self._probe, self._heldout, early=True)
        self._screen = Screen()
        self._reference: Scores | None = None
        self._recent: deque[bool] = deque(maxlen=_RECENT)
        self._counts = {"count": 0, "out_of_range": 0, "unjudged": 0, "in_a_row": 0}
        self._range = -math.inf, math.inf
        epoch = context.data.updates_per_epoch
        self._patience = callback.patience or (_PATIENCE_WITHOUT_EPOCHS if math.isinf(epoch) else int(epoch))
        callback.skipped = 0
        context.notes.fact(
            "SkipSGD",
            (
                f"{callback.tail} tail at {callback.threshold:g}, {'exact' if callback.exact else 'screened'}"
                + (
                    ", as a dry run"
                    if callback.dry_run
                    else ". Its held-out data steers training, so scores on it are optimistic"
                )
            ),
        )

    def _require_split(self) -> None:
        if self._probe.recipe.method is None and self._probe.recipe.obstacle:
            raise SetupError(
                f"`SkipSGD` needs per-sample losses, and this loss cannot be split: {self._probe.recipe.obstacle}. "
                "Pass `loss_fn=lambda module, batch: ...` with one loss per sample."
            )

    @property
    def observes_from(self) -> float:
        return math.inf if self._pipelines.differ else 0

    def observe(self, moment: Moment) -> None:
        assert moment.update is not None
        self._pipelines.observe(moment)
        if self._pipelines.differ:
            self._say_pipelines_differ()
            return
        abnormal = any(moment.update.present) and self._is_abnormal(moment, moment.update)
        self._require_split()
        self._recent.append(abnormal)
        self._callback.skipped = self._counts["count"] = self._counts["count"] + abnormal
        self._counts["in_a_row"] = self._counts["in_a_row"] + 1 if abnormal else 0
        if not abnormal or self._callback.dry_run:
            self._screen.age += 1
            return
        moment.skipped = True
        if self._counts["in_a_row"] >= self._patience:
            moment.close()
            self.context.trainer.should_stop = True
            self.context.notes.omit(
                f"`SkipSGD` asked the fit to stop after {self._patience:,} skips in a row, its `patience`. On the low "
                "tail this means that the model has memorised the training set. To go on, lower `threshold`."
            )

    def _say_pipelines_differ(self) -> None:
        self.context.notes.omit(
            f"{self._pipelines.message} `SkipSGD` skips nothing from here on. "
            "Pass it `heldout=` with the training pipeline."
        )

    def _is_abnormal(self, moment: Moment, update: PendingUpdate) -> bool:
        own, n = moment.loss(self._probe, update.batches, dtype=None), count_of(update.batches)
        loss = own.item()
        if not math.isfinite(loss + update.loss()):
            self._counts["out_of_range"] += 1
            return self._callback.tail != "low"
        if not self._callback.exact and self._screen.clears(loss, n):
            return False
        try:
            limits = self._screen.limits_for(n, lambda: self._limits(moment, n))
        except _Unjudged:
            self._counts["unjudged"] += 1
            self.context.notes.omit(
                "`SkipSGD` kept updates that it could not judge: held-out losses were not finite, or not to be had."
            )
            return False
        if self._reference:
            loss = moment.loss_beside(self._probe, update.batches, self._reference, own).item()
        self._counts["out_of_range"] += not self._range[0] <= loss <= self._range[1]
        return not limits.low <= loss <= limits.high

    def _limits(self, moment: Moment, n: int) -> Limits:
        if (rate := moment.rate(self._probe, self._heldout.pieces)) is None or len(rate.losses) < MIN_HELDOUT:
            raise _Unjudged
        self._reference = moment.scores(self._probe, self._heldout.pieces)
        self._range = rate.losses.min().item(), rate.losses.max().item()
        return skip_limits(rate, n, self._callback.threshold, self._callback.tail)

    def measure(self, moment: Moment) -> None:
        moment.scalars |= {f"vp_skip/{name}": self._counts[name] for name in ("count", "out_of_range", "unjudged")}
        moment.scalars["vp_skip/fraction"] = (
            0.0 if self._pipelines.differ else sum(self._recent) / (len(self._recent) or 1)
        )

    def findings(self, curves: Mapping[str, Curve]) -> Iterable[Finding]:
        count, done = self._counts["count"], "would have skipped" if self._callback.dry_run else "skipped"
        text, verdict = f"SkipSGD found {count:,} updates abnormal, and {done} them.", "skipped" if count else "none"
        return [Finding("skipping", verdict, text, rank=NOTICE + 5, values={"count": count})]

    def state_dict(self) -> dict[str, Any]:
        return {
            "counts": dict(self._counts),
            "recent": list(self._recent),
            "range": self._range,
            "screen": dataclasses.asdict(self._screen),
            "differ": self._pipelines.differ,
            "rank": self._pipelines.rank,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._counts, self._range, self._screen = dict(state["counts"]), state["range"], Screen(**state["screen"])
        self._screen.age += 1  # the held-out data may have changed with the resume
        self._callback.skipped = self._counts["count"]
        self._recent.extend(state["recent"])
        self._pipelines.resume(state["differ"], state.get("rank"))
        if self._pipelines.differ:
            self._say_pipelines_differ()
