"""The callback that measures the gradient's deviation, fluctuation and sensitivity."""

import dataclasses
import math
from collections.abc import Sequence
from functools import partial, reduce
from operator import add
from typing import TYPE_CHECKING, Any

from torch import Tensor

from lightning_vp.callbacks.base import Diagnostic
from lightning_vp.callbacks.by_layer import by_layer
from lightning_vp.callbacks.inputs import Sample, note_if_unsplit
from lightning_vp.callbacks.meter import GRADIENT, Meter, SetupError
from lightning_vp.callbacks.moment import Moment, PendingUpdate, Terms
from lightning_vp.callbacks.refusals import class_names
from lightning_vp.core import checks
from lightning_vp.core.estimate import Estimate
from lightning_vp.core.geometry import Form, Forms, Geometry
from lightning_vp.core.gradient_estimators import Half, HeldOutGradient, NoiseScale, Proxy, fluctuation
from lightning_vp.core.layers import layers_of
from lightning_vp.core.randomness import seed_for
from lightning_vp.probing.batches import Piece, count_of, partition

if TYPE_CHECKING:
    from lightning_vp.callbacks.trajectory import Trajectory


class GradientProxies(Diagnostic):
    """Measures how noisy the gradient is, and how much the accumulated virtual noise would change it.

    With ḡ the held-out gradient and ‖x‖² = xᵀΣ_t⁻¹x, it logs the deviation ‖G − ḡ‖² [221], the fluctuation between
    sub-batches [225] and the sensitivity E‖ḡ(W+ζ) − ḡ(W)‖² [227], with the gradient noise scale and the information.
    A measurement makes 1 + 2·(1 + draws·schedules) gradient passes by default, and holds five parameter-sized vectors,
    or six with gradient accumulation.

    Args:
        draws: how many ζ ~ N(0, Σ_{1:t}) the sensitivity is averaged over.
        subbatches: K, the number of parts that the update's batch is cut into for the fluctuation.
        by_layer: also log the deviation, the sensitivity, Tr Σ_{1:t} and any curvature by layer.
        sub_gaussian: R in the bound [141]. The default is the smallest that the held-out losses allow.

    Example:
        >>> GradientProxies(draws=8, by_layer=True, every_n_steps=100).draws
        8
    """

    turn = 2

    def __init__(
        self,
        *,
        draws: int = 2,
        subbatches: int = 2,
        by_layer: bool = False,
        sub_gaussian: float | None = None,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        self.draws = self.independent_draws = checks.count("draws", draws)
        self.subbatches = checks.count("subbatches", subbatches, least=2)
        self.by_layer = checks.flag("by_layer", by_layer)
        self.sub_gaussian = checks.optional_number("sub_gaussian", sub_gaussian)

    def meter(self, trajectory: "Trajectory") -> Meter:
        return _GradientMeter(self, trajectory)


def _variants(proxy: Proxy) -> dict[str, Form]:
    """Return a proxy's forms by the suffix of their tag."""
    forms = {"": proxy.raw.own, "/ref": proxy.raw.reference}
    if proxy.debiased is not None:
        forms |= {"/debiased": proxy.debiased.own, "/ref/debiased": proxy.debiased.reference}
    return forms


def _mean(draws: Sequence[Forms]) -> Forms:
    own, reference = (
        reduce(add, forms) * (1 / len(draws)) for forms in zip(*((d.own, d.reference) for d in draws), strict=True)
    )
    return Forms(own, reference)


class _GradientMeter(Meter):
    at_rest = False

    def __init__(self, callback: GradientProxies, trajectory: "Trajectory") -> None:
        self._callback, self._trajectory = callback, trajectory
        self._probe = trajectory.probe(callback)
        if self._probe.recipe.loss_fn is not None and trajectory.first_update is not None:
            self._check_supplied_loss(trajectory.first_update)
        self._heldout = Sample(callback, trajectory, "heldout", trajectory.data.gradient_samples, parts=2)
        self._layers = layers_of(trajectory.space.names) if callback.by_layer else {}
        self._noise_scale = NoiseScale()
        modules = trajectory.trainer.lightning_module.modules()
        self._least = 2 if any("BatchNorm" in name for module in modules for name in class_names(module)) else 1
        perturbed = callback.draws * trajectory.geometry_count
        self.cost = GRADIENT * (1 + self._heldout.steps * (1 + perturbed)) + perturbed * trajectory.data.draw_cost

    def _check_supplied_loss(self, update: PendingUpdate) -> None:
        if names := self._probe.unreached(update.batches[0], update.present):
            raise SetupError(
                f"Training gives {names[0]!r} a gradient and the supplied per-sample loss does not reach it, so the "
                "two gradients cannot be compared. Make `loss_fn` the whole training loss, or give one per optimizer."
            )
        trajectory, space = self._trajectory, self._trajectory.space
        if not (trajectory.trainer.lightning_module.automatic_optimization and any(update.present)):
            return
        ours, again = (self._probe.gradient(seed, update.batches) for seed in (0, 1))
        randomness, size = space.norm(again.sub_(ours)), space.norm(ours)
        # The share allows for half precision, and two seeds show what dropout alone can account for.
        if space.norm(ours.sub_(update.gradient())) > 0.25 * size + 5 * randomness:
            trajectory.card.omit(
                f"The supplied per-sample loss does not give training's gradient: on the first batch their norms are "
                f"{size:.3g} and {update.norm():.3g}. The deviation and the sums include that difference. Make the "
                "mean of `loss_fn` the loss that `training_step` returns."
            )

    def _gradient(
        self, moment: Moment, pieces: list[Piece], offset: Tensor | None = None, consume: bool = False
    ) -> Tensor:
        """Return g on `pieces`, on the scale of a training batch's gradient."""
        gradient, recipe = moment.passes(self._probe, train=True).gradient(pieces, offset, consume), self._probe.recipe
        return gradient.mul_(recipe.batch_size) if recipe.summed else gradient

    def measure(self, moment: Moment) -> None:
        assert moment.update is not None
        moment.figures["vp_gradient/norm"] = moment.update.norm()
        self._fluctuation(moment, moment.update)
        if self._layers:
            for geometry in moment.geometries:
                shares = geometry.scale**2 * self._trajectory.space.sums(geometry.accumulated.diagonal())
                moment.figures |= by_layer(f"vp_layer_trace/{geometry.name}", shares, self._layers)
        if self._heldout.parts and moment.geometries:
            self._against_heldout(moment, moment.update)

    def _fluctuation(self, moment: Moment, update: PendingUpdate) -> None:
        trajectory, parts = self._trajectory, self._callback.subbatches
        smallest = min(map(sum, zip(*(piece.sizes for piece in update.batches), strict=True)))
        if not self._probe.recipe.sliceable or smallest < parts * self._least:
            if not self._probe.recipe.sliceable or count_of(update.batches) >= trajectory.data.update_size:
                trajectory.card.omit(
                    f"The fluctuation and the noise scale are left out: a batch cannot be cut into {parts} sub-batches "
                    "that the step accepts. Use larger batches, or fewer `subbatches`."
                )
            return
        subbatches = partition(update.batches, parts, trajectory.ranks)
        gradients = ((count_of(pieces), self._gradient(moment, pieces)) for pieces in subbatches)
        result = fluctuation(trajectory.space, gradients, moment.geometries)
        for geometry, (own, reference) in zip(moment.geometries, result.forms, strict=True):
            moment.figures[f"vp_fluctuation/{geometry.name}"] = own
            moment.figures[f"vp_fluctuation/{geometry.name}/ref"] = reference
        note_if_unsplit(trajectory, self._callback)
        variance, signal = result.variance.item(), result.signal.item()
        if self._probe.recipe.method and math.isfinite(variance + signal):
            scale = self._noise_scale.update(moment.step, variance, signal)
            moment.figures["vp_gradient/noise_scale"] = math.nan if scale is None else scale

    def _against_heldout(self, moment: Moment, update: PendingUpdate) -> None:
        halves = [Half(count_of(pieces), partial(self._gradient, moment, pieces)) for pieces in self._heldout.parts]
        heldout = HeldOutGradient(self._trajectory.space, halves)
        deviations = heldout.deviation(update.gradient if any(update.present) else self._absent, moment.geometries)
        seeds = [
            seed_for(self._callback.seed, moment.step, "sensitivity", draw) for draw in range(self._callback.draws)
        ]
        sensitivities = heldout.sensitivity(moment.geometries, seeds)
        for geometry, deviation in zip(moment.geometries, deviations, strict=True):
            draws = sensitivities[geometry.name]
            self._log(moment, geometry, deviation, draws)
            if geometry.realised is not None:  # the reference depends on ξ_t, so a fresh ζ will not do [125]
                draws = [heldout.sensitivity_at(geometry.realised.clone(), geometry)]
                moment.figures[f"vp_sensitivity/{geometry.name}/realised"] = draws[0].raw.reference.shares.sum()
            raw = deviation.raw.reference + _mean([draw.raw for draw in draws]).reference
            crossed = [draw.debiased for draw in draws if draw.debiased]
            debiased = (deviation.debiased, _mean(crossed)) if deviation.debiased else None
            moment.terms[geometry.name] = Terms(raw.by_group, debiased)

    def _absent(self) -> Tensor:
        """Stand in for the gradient of a step that returned no loss, so that no deviation is logged."""
        return self._trajectory.space.zeros().fill_(math.nan)

    def _log(self, moment: Moment, geometry: Geometry, deviation: Proxy, draws: Sequence[Proxy]) -> None:
        name, figures, variants = geometry.name, moment.figures, [_variants(draw) for draw in draws]
        for suffix, form in _variants(deviation).items():
            figures[f"vp_deviation/{name}{suffix}"] = form.shares.sum()
            sensitivity = Estimate.of([forms[suffix].shares for forms in variants])
            figures[f"vp_sensitivity/{name}{suffix}"] = sensitivity.total()
            if not suffix:
                figures |= by_layer(f"vp_layer_deviation/{name}", form.shares, self._layers)
                figures |= by_layer(f"vp_layer_sensitivity/{name}", sensitivity, self._layers)

    def state_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self._noise_scale)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._noise_scale = NoiseScale(**state)
