"""The callback that measures how abnormal the batch and the training set are."""

import dataclasses
import itertools
import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lightning_vp.callbacks.base import Diagnostic
from lightning_vp.callbacks.inputs import Sample, note_if_unsplit
from lightning_vp.callbacks.meter import FORWARD, Meter, SetupError
from lightning_vp.callbacks.moment import Moment
from lightning_vp.callbacks.pipeline_check import DIFFERENT, PipelineCheck
from lightning_vp.callbacks.watch import AbnormalBatch, Watch
from lightning_vp.core import checks
from lightning_vp.core.onset import OnsetDetector
from lightning_vp.core.rate_function import RateFunction
from lightning_vp.probing.pieces import count_of
from lightning_vp.reporting.findings import Gap

if TYPE_CHECKING:
    from lightning_vp.callbacks.trajectory import Trajectory

_LN10 = math.log(10)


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
        onset: the step from which the training set has been consistently abnormally low, or None. With several
            optimizers it is the earliest of theirs.
        abnormal_batches: what `watch` recorded: the 1,000 most abnormal for each optimizer, in order of step.

    Example:
        >>> BatchAbnormality(watch=True).abnormal_batches
        []
    """

    turn = 3

    def __init__(self, *, watch: bool = False, watch_threshold: float = 1e-3, **shared: Any) -> None:
        super().__init__(**shared)
        self.watch = checks.flag("watch", watch)
        self.watch_threshold = checks.number("watch_threshold", watch_threshold, high=1)
        self._onsets: dict[int, int | None] = {}
        self._records: dict[int, list[AbnormalBatch]] = {}

    @property
    def onset(self) -> int | None:
        return min((step for step in self._onsets.values() if step is not None), default=None)

    @property
    def abnormal_batches(self) -> list[AbnormalBatch]:
        return sorted(itertools.chain(*self._records.values()), key=lambda record: (record.step, record.optimizer))

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._onsets, self._records = {}, {}

    def meter(self, trajectory: "Trajectory") -> Meter:
        return _AbnormalityMeter(self, trajectory)


class _AbnormalityMeter(Meter):
    def __init__(self, callback: BatchAbnormality, trajectory: "Trajectory") -> None:
        self._callback, self._trajectory, self._probe = callback, trajectory, trajectory.probe(callback)
        self._heldout = Sample(callback, trajectory, "heldout", trajectory.data.loss_samples, urgent=callback.watch)
        self._train = Sample(callback, trajectory, "train", trajectory.data.loss_samples)
        self._pipelines = PipelineCheck(trajectory, self._probe, self._heldout, early=callback.watch)
        self._watch = (
            Watch(trajectory, self._probe, self._heldout, callback.watch_threshold) if callback.watch else None
        )
        if self._watch and trajectory.data.source("heldout", callback.heldout) is None:
            raise SetupError("`watch=True` compares batches with held-out data, and there is none. Pass `heldout=`.")
        callback._records[trajectory.index] = self._watch.records if self._watch else []
        self._onset = OnsetDetector()
        self._out_of_range = 0
        # P-values wait here until the pipelines are known to agree.
        self._held_back: list[tuple[int, str, float]] = []
        self.cost = (self._heldout.steps + self._train.steps + 1) * trajectory.scoring_cost(self._probe, FORWARD)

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
        return not self._pipelines.differ or ("dataset" in tag and self._callback.train_data is not None)

    def _release(self) -> None:
        held_back, self._held_back = self._held_back, []
        for step, tag, value in held_back:
            if self._trusted(tag):
                self._trajectory.fit.report.log(step, {tag + self._trajectory.suffix: value})
        if self._pipelines.differ:
            lost = "The batches' p-values" if self._callback.train_data is not None else "P-values and the onset"
            self._trajectory.card.omit(
                f"{DIFFERENT} {lost} are withheld{', and so is the watch' * self._callback.watch}. Pass `train_data=` "
                "without augmentation for the onset, or `heldout=` with the training pipeline for all of them."
            )

    def _p_value(self, moment: Moment, tag: str, log_p: Tensor) -> None:
        if not self._pipelines.decided and tag + self._trajectory.suffix not in self._trajectory.fit.monitors:
            self._held_back.append((moment.step, tag, log_p.item() / _LN10))
        elif self._trusted(tag):
            moment.figures[tag] = log_p / _LN10

    def measure(self, moment: Moment) -> None:
        figures, update, trajectory = moment.figures, moment.update, self._trajectory
        trajectory.fit.report.losses.pop(trajectory.suffix, None)
        if not self._heldout.possible:
            self._callback._onsets.pop(trajectory.index, None)
        # Just after a resume the few batches that have been gathered are the freshest in the model's memory.
        typical = update is None or not trajectory.data.resumed or self._train.full
        sets = {"heldout": self._heldout.pieces, "train": self._train.pieces if typical else []}
        sets["batch"] = update.batches if update else []
        scores = {role: moment.scores(self._probe, pieces) for role, pieces in sets.items() if pieces}
        scores = {role: score for role, score in scores.items() if score.pieces}
        figures |= {f"vp_loss/{role}": score.mean for role, score in scores.items()}
        if "heldout" in scores and "train" in scores:
            figures["vp_loss/gap"] = scores["heldout"].mean - scores["train"].mean
        if self._watching() and self._watch and "heldout" in scores:
            figures["vp_watch/count"] = self._watch.count
        note_if_unsplit(self._trajectory, self._callback)
        if "heldout" not in scores or (rate := moment.rate(self._probe, sets["heldout"])) is None:
            return
        figures["vp_loss/heldout_variance"] = rate.variance
        train_losses = scores["train"].samples if "train" in scores else None
        if train_losses is not None and self._callback.train_data is None and self._train.full:
            self._pipelines.compare(scores["train"], scores["heldout"])
            self._act_on_the_verdict(moment)
        batch = scores.get("batch")
        batch_score = self._batch(moment, rate, batch.mean, count_of(batch.pieces)) if batch else None
        if "train" in scores:
            self._dataset(moment, rate, scores["train"].mean, count_of(scores["train"].pieces), batch_score)
        figures["vp_abnormality/out_of_range"] = self._out_of_range
        self._trajectory.fit.report.losses[self._trajectory.suffix] = Gap(
            moment.step, rate, train_losses, self._trajectory.data.update_size, self._trusted("dataset")
        )
        moment.histograms |= {f"vp_losses/{role}": scores[role].samples for role in scores.keys() - {"batch"}}

    def _alpha(self, moment: Moment, role: str, rate: RateFunction, loss: Tensor) -> Tensor:
        alpha = moment.figures[f"vp_abnormality/{role}"] = rate.abnormality(loss)
        self._out_of_range += not alpha.isfinite()
        return alpha

    def _batch(self, moment: Moment, rate: RateFunction, loss: Tensor, n: int) -> float | None:
        alpha, figures = self._alpha(moment, "batch", rate, loss), moment.figures
        if alpha.isfinite():
            figures["vp_abnormality/inverse_rate/batch"] = rate.mean - loss  # I⁻¹(α), by the definition of α
            figures["vp_abnormality/inverse_rate/batch/gaussian"] = (
                2 * alpha.abs() * rate.variance
            ).sqrt() * alpha.sign()
            self._p_value(moment, "vp_abnormality/log10_p", rate.log_p_value(loss, n))
            self._p_value(moment, "vp_abnormality/log10_bound", -n * alpha.abs())
        score = rate.normal_score(loss, n)
        self._p_value(moment, "vp_abnormality/log10_p/high", torch.special.log_ndtr(score))
        return None if alpha.isnan() else score.item()

    def _dataset(self, moment: Moment, rate: RateFunction, loss: Tensor, n: int, batch_score: float | None) -> None:
        alpha, figures = self._alpha(moment, "dataset", rate, loss), moment.figures
        if alpha.isfinite():
            figures["vp_abnormality/inverse_rate"] = rate.mean - loss
            figures["vp_abnormality/kl"] = rate.cumulant(rate.tilt(rate.mean - loss))
            self._p_value(moment, "vp_abnormality/dataset/log10_p", rate.log_p_value(loss, n))
        if moment.epoch == 0 or alpha.isnan() or not self._trusted("dataset"):
            return
        self._onset.look(moment.step, torch.special.log_ndtr(-rate.normal_score(loss, n)).item(), batch_score)
        data = self._trajectory.data
        onset = self._onset.onset(data.repeats, data.update_size / (data.update_size + len(rate.losses)))
        self._callback._onsets[self._trajectory.index] = onset
        if onset is not None:
            figures["vp_abnormality/onset"] = onset

    def finish(self) -> None:
        self._release()
        if self._watch and not self._pipelines.differ:
            fit = self._trajectory.fit
            fit.report.writer.text("vp_watch" + self._trajectory.suffix, self._watch.markdown(), fit.step)
            fit.card.facts["Watch"] = f"every batch is tested at p < {self._callback.watch_threshold:g}"
            fit.report.watch_threshold = self._callback.watch_threshold

    def state_dict(self) -> dict[str, Any]:
        return {
            "onset": dataclasses.asdict(self._onset),
            "out_of_range": self._out_of_range,
            "differ": self._pipelines.differ,
            "held_back": list(self._held_back),
            "watch": self._watch and self._watch.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._onset, self._out_of_range = OnsetDetector(**state["onset"]), state["out_of_range"]
        self._pipelines.resume(state["differ"])
        self._held_back = list(state["held_back"])
        self._release()
        if self._watch and state["watch"]:
            self._watch.load_state_dict(state["watch"])
