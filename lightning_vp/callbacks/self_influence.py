"""Self-influence, Σ Tr(P_t C_t)/n: to first order, how far the training samples have lowered their own losses."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from lightning_vp.core.influence import InfluenceSum, Preconditioner, is_known
from lightning_vp.engine.context import Context
from lightning_vp.engine.moment import Moment
from lightning_vp.probing import internals
from lightning_vp.reporting.reading import Curve

SELF_INFLUENCE = "vp_self_influence"
_LATE = "it sums over all updates, and the run was not measured from its start"


class SelfInfluence:
    """Works on the fluctuation's sub-batch gradients. Its value at step k includes the update at k.

    Args:
        distrust: says why those gradients do not stand for what the optimizer is given, if they do not.
    """

    def __init__(self, context: Context, distrust: Callable[[], str | None]) -> None:
        self.context, self._distrust, trainer = context, distrust, context.trainer
        self._sum, self._obstacle = InfluenceSum(context.space, context.first_step), None
        if not is_known(context.optimizer):
            self._obstacle = f"it knows the steps of SGD, Adam and AdamW, and not {type(context.optimizer).__name__}'s"
        elif internals.overrides(type(trainer.lightning_module), "configure_gradient_clipping"):
            self._obstacle = "the module clips gradients in its own way"
        late = context.data.resumed or (context.first_step > 0 and len(trainer.optimizers) == 1)
        self._missed = self._obstacle or (_LATE if late else None)
        # An epoch's last update may have fewer micro-batches than the others, and its last batch fewer samples.
        batches, size = trainer.num_training_batches, context.data.training_set_size
        self._last_batches = 0 if math.isinf(batches) else (batches - 1) % trainer.accumulate_grad_batches + 1
        lacking = batches - math.ceil(size / context.ranks.size) / context.data.form.items if size else 0
        self._lacking = lacking if 0 < lacking < 1 else 0

    def record(self, steps: Sequence[int], rates: Sequence[Sequence[float | Tensor]], applied: Tensor) -> None:
        """Add some updates' learning rates. Lightning divides a short update's loss as it does a full one's."""
        if not self._missed:
            context, period = self.context, self.context.data.updates_per_epoch
            batches = self._last_batches - self._lacking * context.probe.recipe.summed
            last = batches / context.trainer.accumulate_grad_batches
            self._sum.record(steps, rates, [1.0 if (step + 1) % period else last for step in steps], applied)

    def _reason(self) -> str | None:
        """Say why it is withheld, if it is."""
        probe = self.context.probe
        if reason := self._missed or self._distrust():
            return reason
        if probe.refusal or probe.doubt or probe.recipe.method is None:
            return "it needs a loss that probes can run and split by sample"
        return None

    def squares(self, moment: Moment) -> Callable[[Tensor], Tensor] | None:
        """Return the quadratic form of the pending update's P/η, if it is to be measured."""
        if self._reason():
            return None
        moment.close()  # a sandbox sets training's gradients aside
        trainer, optimizer, space = self.context.trainer, self.context.optimizer, self.context.space
        unscale = shrink = space.scalar(1.0)
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        if scaler is not None and internals.unscales_in_step(optimizer):
            unscale = 1 / scaler.scale(unscale)
        clip, by_value = trainer.gradient_clip_val or None, trainer.gradient_clip_algorithm == "value"
        if clip and not by_value:
            shrink = (clip / (moment.pending().norm() + 1e-6)).clamp(max=1)
        preconditioner = Preconditioner(optimizer, space, unscale, shrink, clip if by_value else None)
        return preconditioner.squares if preconditioner.ready else None

    def measure(self, moment: Moment, variances: Tensor | None) -> None:
        """Take each parameter's variance of one row's gradient under `squares`, and log the sum so far."""
        recipe, form = self.context.probe.recipe, self.context.data.form
        if variances is not None and moment.applied & variances.isfinite().all():
            # A summed step's gradients are B times the mean's. One factor B belongs to P, and the other is undone.
            scale = form.items / form.rows / (recipe.batch_size if recipe.summed else 1)
            self._sum.measure(moment.step, variances * scale)
        if (value := self._value()) is not None:
            moment.scalars[SELF_INFLUENCE] = value

    def _value(self) -> Tensor | None:
        total, size = self._sum.total(), self.context.data.training_set_size
        return None if total is None or not size or self._reason() else total / size

    def finish(self) -> None:
        """Log it at the final weights, or say why there is none."""
        notes = self.context.notes
        if (value := self._value()) is not None:
            return notes.log(notes.step, {SELF_INFLUENCE: value})
        unmeasured = "no update was measured in sub-batches, other than Adam's first"
        reason = unmeasured if self.context.data.training_set_size else "the size of the training set is not known"
        notes.omit(f"{SELF_INFLUENCE} is left out: {self._reason() or reason}.", warn=False)

    def findings(self, curves: Mapping[str, Curve]) -> list[str]:
        """Give its value at the final weights."""
        curve = curves.get(SELF_INFLUENCE)
        if not curve or curve.steps[-1] < self.context.notes.measured_at:
            return []
        return [f"Self-influence is {curve.values[-1]:.3g}: use it to rank runs, and not as an estimate of the gap."]

    def state_dict(self) -> dict[str, Any]:
        """Return the sum in plain containers, if it covers every update."""
        return {} if self._missed else {"self_influence": self._sum.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a state that includes `state_dict`. One that does not cannot be continued."""
        self._missed = self._obstacle or (None if "self_influence" in state else _LATE)
        if not self._missed:
            self._sum.load_state_dict(state["self_influence"])
