"""The callback that measures how abnormal the batch and the training set are."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from matplotlib.figure import Figure as Plot
from torch import Tensor

from lightning_vp.callbacks import data_findings
from lightning_vp.callbacks.memorisation import Circumstances, Memorisation, unclear
from lightning_vp.callbacks.pipeline_check import PipelineCheck
from lightning_vp.callbacks.sample_table import Ranking, SampleTable
from lightning_vp.callbacks.watch import AbnormalBatch, Watch
from lightning_vp.core import checks
from lightning_vp.core.onset import OnsetDetector
from lightning_vp.core.rate_function import RateFunction
from lightning_vp.engine.context import Context
from lightning_vp.engine.diagnostic import Diagnostic
from lightning_vp.engine.guard import SetupError
from lightning_vp.engine.history import History
from lightning_vp.engine.meter import Meter
from lightning_vp.engine.moment import Moment
from lightning_vp.engine.needs import Needs
from lightning_vp.probing.pieces import count_of
from lightning_vp.reporting import plots
from lightning_vp.reporting.findings import Finding
from lightning_vp.reporting.plots import Gap
from lightning_vp.reporting.reading import Curve
from lightning_vp.reporting.tags import BAD_DATA, MEMORISING, Tag, tags

#: The fewest held-out losses on which a p-value of the low tail and of the high tail is within a factor of about 2.
_LOW_TAIL, _HIGH_TAIL = 128, 512
#: Fewer than this give the mean with its interval, and nothing that depends on the shape of their distribution.
_SHAPE = 32
#: The most of the budget that ranking the samples takes during a fit.
_RANKING_SHARE = 0.05
_LN10 = math.log(10)
_ALPHA = MEMORISING, "Abnormality of the training set (near 0: it scores like new data)"
_CHANCE = BAD_DATA, "Chance of so high a loss, log10 (below -3: bad)"


class BatchAbnormality(Diagnostic):
    """Measures α = I(L − L̂) for the current batch and for the training set, where I is the held-out rate function.

    α > 0 means an abnormally low loss (memorised) and α < 0 an abnormally high one (corrupt or shifted). It also logs
    the losses, their gap, calibrated p-values and the onset of memorisation. A measurement costs one forward pass over
    both samples and the batch.

    Args:
        watch: test every batch for an abnormally high loss, and record those that are confirmed. This reads the
            training loss on the host at every step.
        watch_threshold: the p-value below which a batch is recorded.

    Attributes:
        onset: the measured step from which the training set has been abnormally low, or None. With several optimizers
            it is the earliest of theirs. The finding on memorisation gives the interval that ends there.
        abnormal_batches: what `watch` recorded: the 1,000 most abnormal for each optimizer, in order of step.
        samples: every training sample's losses by column, hardest first, or {} if they cannot be known.

    Example:
        >>> BatchAbnormality(watch=True).abnormal_batches
        []
    """

    turn = 3
    tags = (
        *(Tag(f"vp_loss/{role}", chart=(MEMORISING, "Held-out and training loss")) for role in ("heldout", "train")),
        Tag("vp_abnormality/dataset", chart=_ALPHA),
        Tag("vp_abnormality/batch", at_update=True),
        Tag("vp_loss/gap", chart=(MEMORISING, "Held-out minus training loss")),
        *(Tag(tag, at_update=True, chart=_CHANCE) for tag in ("vp_abnormality/log10_p/high", "vp_watch/log10_p")),
        Tag("vp_watch/count", chart=(BAD_DATA, "Batches flagged or skipped so far")),
        *tags("vp_abnormality/onset vp_loss/heldout_variance vp_abnormality/dataset/log10_p vp_abnormality/kl"),
        *tags("vp_abnormality/inverse_rate vp_abnormality/out_of_range"),
        *tags("vp_loss/batch vp_abnormality/log10_p vp_abnormality/log10_bound", at_update=True),
        Tag("vp_abnormality/inverse_rate/batch[/gaussian]", at_update=True),
    )

    def __init__(self, *, watch: bool = False, watch_threshold: float = 1e-3, **shared: Any) -> None:
        super().__init__(**shared)
        self.watch = checks.flag("watch", watch)
        self.watch_threshold = checks.number("watch_threshold", watch_threshold, high=1)
        self.needs = Needs(batches=True, sample_losses=True, history=True, training_loss=watch, sample_indices=watch)
        self._onsets: dict[int, int | None] = {}
        self._records: dict[int, list[AbnormalBatch]] = {}
        self._ranking = Ranking()

    @property
    def samples(self) -> dict[str, list[Any]]:
        return self._ranking.samples

    @property
    def onset(self) -> int | None:
        return min((step for step in self._onsets.values() if step is not None), default=None)

    @property
    def abnormal_batches(self) -> list[AbnormalBatch]:
        return sorted(itertools.chain(*self._records.values()), key=lambda record: (record.step, record.optimizer))

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._onsets, self._records, self._ranking = {}, {}, Ranking()

    def meter(self, context: Context) -> Meter:
        return _AbnormalityMeter(self, context)


class _AbnormalityMeter(Meter):
    def __init__(self, callback: BatchAbnormality, context: Context) -> None:
        self._callback, self.context, self._probe = callback, context, context.probe
        self._heldout = context.sample("heldout", urgent=callback.watch)
        self._train = context.sample("train")
        self._pipelines = PipelineCheck(context, self._probe, self._heldout, early=callback.watch)
        self._watch = Watch(context, self._probe, self._heldout, callback.watch_threshold) if callback.watch else None
        if self._watch and self._heldout.absent:
            raise SetupError("`watch=True` compares batches with held-out data, and there is none. Pass `heldout=`.")
        callback._records[context.index] = self._watch.records if self._watch else []
        self._onset, self._memorisation = OnsetDetector(), Memorisation(context)
        self._scored, self._whole, self._absent, self._ranked_at = 0, False, self._heldout.absent, context.first_step
        self._out_of_range, self._augmented, self._grouped = 0, False, context.data.own_sampler
        self._gap: Gap | None = None
        self._measured = False
        # P-values wait here until the pipelines are known to agree.
        self._held_back: list[tuple[int, str, float]] = []

    def follow(self, history: History) -> None:
        self._table = SampleTable(history, self.context)

    def _rank_samples(self) -> None:
        """Bring the table of samples up to date, on the callback, the run card and the disk. All ranks call it."""
        self._callback._ranking = self._table.refresh()
        self._table.publish()
        self._ranked_at = self.context.notes.step
        self.context.notes.samples(self._table.ranking.samples)

    @property
    def cost(self) -> float:
        prices, steps = self.context.prices, self._heldout.steps + self._train.steps + 1
        return steps * self.context.scoring_cost + prices.sandbox + 9e-3 * prices.second

    @property
    def setup_cost(self) -> float:
        return self._pipelines.cost + self._table.cost

    def _watching(self) -> bool:
        probe = self._probe
        return bool(
            self._watch and probe.recipe.method and not (self._pipelines.differ or probe.refusal or probe.doubt)
        )

    @property
    def observes_from(self) -> float:
        return 0 if self._watching() else self._pipelines.observes_from

    def observe(self, moment: Moment) -> None:
        assert moment.update is not None
        if self._watch and self._watching():
            self._watch.observe(moment, moment.update)
        self._pipelines.observe(moment)
        self._act_on_the_verdict(moment)

    def _act_on_the_verdict(self, moment: Moment) -> None:
        if self._pipelines.differ and self._watch:
            self._watch.records.clear()
            self._watch.count = 0
        if self._pipelines.decided and (self._held_back or self._pipelines.differ):
            moment.close()
            self._release()

    def _trusted(self, tag: str) -> bool:
        """Say whether a p-value compares like with like. `train_data` is the user's word that the training set does."""
        return not (self._pipelines.differ or self._pipelines.unpaid) or (
            "dataset" in tag and self._callback.train_data is not None and self._pipelines.harder != "heldout"
        )

    def _release(self) -> None:
        held_back, self._held_back = self._held_back, []
        for step, tag, value in held_back:
            if self._trusted(tag):
                self.context.notes.log(step, {tag: value})
        if self._pipelines.differ:
            lost, remedy = "The p-values", self._pipelines.remedy
            if self._trusted("dataset"):
                lost, remedy = "The batches' p-values", "Pass `heldout=` with the training pipeline to get them."
            watch = ", and so is the watch" * self._callback.watch
            message = f"{self._pipelines.message} {lost} are withheld{watch}. {remedy}"
            self.context.notes.omit(message, warn=self._callback.watch or not self._trusted("dataset"))
        elif self._pipelines.unpaid and self._heldout.possible:
            self.context.notes.omit(
                "P-values and the onset are left out: the budget did not pay for the check that training and held-out "
                "data score alike. To get them, raise `budget` or pass `every_n_steps`.",
                warn=False,
            )

    def _resolves(self, rate: RateFunction, loss: Tensor | None) -> bool:
        """Say whether a sample that has been cut down still shows the tail that `loss` is in, or else the high one."""
        needed = _LOW_TAIL if loss is not None and loss <= rate.mean else _HIGH_TAIL
        if len(rate.losses) >= needed or not self._heldout.shrunk:
            return True
        self.context.notes.omit(
            f"Some p-values are left out, since the held-out sample was too small. Testing a high loss takes "
            f"{_HIGH_TAIL} samples, and a low loss {_LOW_TAIL}. To get them, raise `budget` or `sample_memory`, or "
            "pass `heldout_samples`.",
            warn=False,
        )
        return False

    def _p_value(self, moment: Moment, tag: str, log_p: Tensor) -> None:
        if not self._pipelines.decided and not self.context.notes.is_monitored(tag):
            self._held_back.append((moment.step, tag, log_p.item() / _LN10))
        elif self._trusted(tag):
            moment.scalars[tag] = log_p / _LN10

    def measure(self, moment: Moment) -> None:
        scalars, update, context = moment.scalars, moment.update, self.context
        self._gap, self._scored, self._measured = None, 0, True
        self._memorisation.forget()
        if not self._heldout.possible:
            self._callback._onsets.pop(context.index, None)
        # Just after a resume the few batches that have been gathered are the freshest in the model's memory.
        typical = update is None or not context.data.resumed or self._train.full
        sets = {"heldout": self._heldout.pieces, "train": self._train.pieces if typical else []}
        sets["batch"] = update.batches if update else []
        scores = {role: moment.scores(self._probe, pieces) for role, pieces in sets.items() if pieces}
        scores = {role: score for role, score in scores.items() if score.pieces}
        scalars |= {f"vp_loss/{role}": score.mean for role, score in scores.items()}
        if "heldout" in scores and "train" in scores:
            scalars["vp_loss/gap"] = scores["heldout"].mean - scores["train"].mean
        self._memorisation.see(moment, scores)
        self._scored = (
            count_of(scores["heldout"].pieces) if "heldout" in scores and scores["heldout"].mean.isfinite() else 0
        )
        if self._callback.train_data is None and context.data.form.sliceable:
            size = context.data.training_set_size
            self._augmented = size is not None and context.data.leaks.transformed(sets["train"], size)
        self._whole, self._absent = not self._heldout.shrunk, self._heldout.absent
        if self._watching() and self._watch and "heldout" in scores:
            scalars["vp_watch/count"] = self._watch.count
        self.context.note_if_unsplit()
        if (
            "heldout" in scores
            and not scores["heldout"].mean.isfinite()
            and any(x.mean.isfinite() for x in scores.values())
        ):
            context.notes.omit(
                "The held-out loss is not finite while the training loss is, so the figures that need it are left out. "
                "Look for NaN or infinite values in the held-out data."
            )
        if "heldout" not in scores or (rate := moment.rate(self._probe, sets["heldout"])) is None:
            return
        train_losses = scores["train"].samples if "train" in scores else None
        self._gap = Gap(moment.step, rate, train_losses, context.data.update_size)
        if len(rate.losses) < _SHAPE and self._heldout.shrunk:
            return
        scalars["vp_loss/heldout_variance"] = rate.variance
        if train_losses is not None and self._callback.train_data is None and self._train.full:
            self._pipelines.compare(scores["train"], scores["heldout"])
            self._act_on_the_verdict(moment)
        tested = {
            role: (moment.loss_beside(self._probe, sets[role], scores["heldout"], score.mean), count_of(score.pieces))
            for role, score in scores.items()
            if role != "heldout"
        }
        batch_score = self._batch(moment, rate, *tested["batch"]) if "batch" in tested else None
        if "train" in tested:
            self._dataset(moment, rate, *tested["train"], batch_score)
        scalars["vp_abnormality/out_of_range"] = self._out_of_range
        moment.histograms |= {f"vp_losses/{role}": scores[role].samples for role in scores.keys() - {"batch"}}

    def _alpha(self, moment: Moment, role: str, rate: RateFunction, loss: Tensor) -> Tensor:
        alpha = moment.scalars[f"vp_abnormality/{role}"] = rate.abnormality(loss)
        self._out_of_range += not alpha.isfinite()
        return alpha

    def _batch(self, moment: Moment, rate: RateFunction, loss: Tensor, n: int) -> float | None:
        alpha, scalars = self._alpha(moment, "batch", rate, loss), moment.scalars
        if alpha.isfinite():
            scalars["vp_abnormality/inverse_rate/batch"] = rate.mean - loss  # I⁻¹(α), by the definition of α
            scalars["vp_abnormality/inverse_rate/batch/gaussian"] = (
                2 * alpha.abs() * rate.variance
            ).sqrt() * alpha.sign()
        if alpha.isfinite() and self._resolves(rate, loss):
            self._p_value(moment, "vp_abnormality/log10_p", rate.log_p_value(loss, n))
            self._p_value(moment, "vp_abnormality/log10_bound", -n * alpha.abs())
        score = rate.normal_score(loss, n)
        if self._resolves(rate, None):
            self._p_value(moment, "vp_abnormality/log10_p/high", torch.special.log_ndtr(score))
        return None if alpha.isnan() else score.item()

    def _dataset(self, moment: Moment, rate: RateFunction, loss: Tensor, n: int, batch_score: float | None) -> None:
        alpha, scalars = self._alpha(moment, "dataset", rate, loss), moment.scalars
        if alpha.isfinite():
            scalars["vp_abnormality/inverse_rate"] = rate.mean - loss
            scalars["vp_abnormality/kl"] = rate.cumulant(rate.tilt(rate.mean - loss))
        if alpha.isfinite() and self._resolves(rate, loss):
            self._p_value(moment, "vp_abnormality/dataset/log10_p", rate.log_p_value(loss, n))
        # Harder training batches can hide a gap, but cannot make one.
        comparable = self._trusted("dataset") or self._pipelines.harder == "training"
        if moment.epoch == 0 or alpha.isnan() or not (comparable and self._resolves(rate, rate.mean)):
            return
        self._onset.look(moment.step, torch.special.log_ndtr(-rate.normal_score(loss, n)).item(), batch_score)
        data = self.context.data
        onset = self._onset.onset(data.repeats, data.update_size / (data.update_size + len(rate.losses)))
        self._callback._onsets[self.context.index] = onset
        if onset is not None:
            scalars["vp_abnormality/onset"] = onset

    def conclude(self, moment: Moment) -> None:
        if (moment.step - self._ranked_at) * _RANKING_SHARE * self._callback.budget >= self._table.cost:
            self._rank_samples()

    def finish(self) -> None:
        self._release()
        self._rank_samples()
        if self._watch and not self._pipelines.differ:
            self.context.notes.text("vp_watch", self._watch.markdown())
            self.context.notes.fact("Watch", f"every batch is tested at p < {self._callback.watch_threshold:g}")

    def findings(self, curves: Mapping[str, Curve]) -> Iterable[Finding]:
        notes, pipelines, ranking = self.context.notes, self._pipelines, self._table.ranking
        leaked, remedied = self._heldout.leaked, self._callback.train_data is not None
        scored = self._scored if self._measured else None
        yield data_findings.heldout(scored, leaked, self._absent, pipelines, remedied, self._augmented)
        yield data_findings.samples(ranking)
        if notes.diverged:
            yield unclear("training diverged", "Mend that first")
            yield data_findings.untested_batches("training diverged")
            return
        if leaked or self._absent:
            yield unclear(f"the held-out data {'has leaked' if leaked else 'is missing'}", "Mend that first")
        elif not self._measured:
            yield unclear("nothing has been measured yet", "To have an answer sooner, pass `every_n_steps`")
            yield data_findings.untested_batches("nothing has been measured yet")
            return
        else:
            onset = self._callback._onsets.get(self.context.index)
            yield self._memorisation.finding(
                Circumstances(
                    harder=(None if self._trusted("dataset") else pipelines.harder)
                    or "training" * self._augmented
                    or None,
                    checked=(remedied or not pipelines.unpaid) and (self._scored >= _SHAPE or self._whole),
                    whole=self._whole,
                    onset=None if onset is None else (self._onset.before, onset),
                    suspects=len(ranking.indices()) / max(ranking.judged, 1),
                )
            )
        if self._gap is None or pipelines.differ or leaked:
            yield data_findings.untested_batches("their test needs held-out data that scores like the training data")
        else:
            ratio = self._gap.batch_size / len(self._gap.rate.losses)
            threshold = self._callback.watch_threshold if self._watching() else None
            yield data_findings.batches(curves, notes.omitted, ratio, notes.step, threshold, self._grouped)

    def plots(self, curves: Mapping[str, Curve]) -> Iterable[tuple[str, Plot]]:
        return plots.large_deviations(self._gap) if self._gap else ()

    def state_dict(self) -> dict[str, Any]:
        return {
            "onset": dataclasses.asdict(self._onset),
            "out_of_range": self._out_of_range,
            "differ": self._pipelines.verdict,
            "rank": self._pipelines.rank,
            "losses": self._memorisation.state_dict(),
            "held_back": list(self._held_back),
            "watch": self._watch and self._watch.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._onset, self._out_of_range = OnsetDetector(**state["onset"]), state["out_of_range"]
        self._pipelines.resume(state["differ"], state.get("rank"))
        if "losses" in state:
            self._memorisation.load_state_dict(state["losses"])
        self._held_back = list(state["held_back"])
        self._release()
        if self._watch and state["watch"]:
            self._watch.load_state_dict(state["watch"])
