"""The callback that measures how the loss responds to the accumulated virtual noise."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lightning_vp.callbacks.base import Diagnostic
from lightning_vp.callbacks.by_layer import by_layer
from lightning_vp.callbacks.inputs import Sample
from lightning_vp.callbacks.meter import FORWARD, HESSIAN_PRODUCT, Meter
from lightning_vp.callbacks.moment import Moment
from lightning_vp.core import checks
from lightning_vp.core.eigenvalue import largest_eigenvalue
from lightning_vp.core.layers import layers_of
from lightning_vp.core.noise_average import DEFAULT_GROUPS, Integrand, average_over_noise, rounds
from lightning_vp.core.randomness import seed_for
from lightning_vp.probing.batches import Piece, count_of
from lightning_vp.probing.hessian import hessian_product

if TYPE_CHECKING:
    from lightning_vp.callbacks.trajectory import Trajectory

_TYPICAL_LANCZOS_STEPS = 12


class OutputSensitivity(Diagnostic):
    """Measures how sharp the loss is around the weights, on held-out and on training data.

    It logs Δ = E[L(W) − L(W+ζ)] for ζ ~ N(0, Σ_{1:t}) [230], the penalty |Δ_heldout − Δ_train| [231] and the sharpness
    −2Δ/Tr Σ_{1:t}, during training and at the final weights. Each mini-batch gets a fresh ±ζ pair. A measurement costs
    1 + 2·draws·schedules forward passes over both samples, and holds two parameter-sized vectors.

    Args:
        draws: how many passes to average over. By default there is one, with at least eight pairs, and the standard
            error is taken between groups of mini-batches.
        curvature: also log Tr(HΣ_{1:t}) by Hutchinson's method and the top Hessian eigenvalue. That costs about five
            times as much again.

    Example:
        >>> OutputSensitivity(curvature=True, train_samples=1024).curvature
        True
    """

    turn = 5

    def __init__(self, *, draws: int | None = None, curvature: bool = False, **shared: Any) -> None:
        super().__init__(**shared)
        self.draws = checks.optional_count("draws", draws)
        self.independent_draws = draws or DEFAULT_GROUPS
        self.curvature = checks.flag("curvature", curvature)

    def meter(self, trajectory: "Trajectory") -> Meter:
        return _OutputMeter(self, trajectory)


class _OutputMeter(Meter):
    def __init__(self, callback: OutputSensitivity, trajectory: "Trajectory") -> None:
        self._callback, self._trajectory, self._space = callback, trajectory, trajectory.space
        self._probe, data = trajectory.probe(callback), trajectory.data
        if callback.curvature:
            self._eigenvalue_sample = Sample(callback, trajectory, "train", data.gradient_samples)
        samples = {role: Sample(callback, trajectory, role, data.loss_samples) for role in ("heldout", "train")}
        self._samples = {role: sample for role, sample in samples.items() if sample.parts}
        wants_layers = any(getattr(other, "by_layer", False) for other in trajectory.callbacks)
        self._layers = layers_of(self._space.names) if wants_layers else {}
        if not self._samples:
            return
        longest = max(self._samples.values(), key=lambda sample: sample.steps)
        visits = rounds(callback.draws, len(longest.pieces)) * trajectory.geometry_count
        self.cost = visits * (2 * FORWARD * longest.steps * len(self._samples) + len(longest.pieces) * data.draw_cost)
        if not any(other.kind == "BatchAbnormality" for other in trajectory.callbacks):
            self.cost += FORWARD * sum(sample.steps for sample in self._samples.values())
        if callback.curvature:
            products = (
                visits * longest.steps * len(self._samples) + _TYPICAL_LANCZOS_STEPS * self._eigenvalue_sample.steps
            )
            self.cost += HESSIAN_PRODUCT * products
            self._method = self._probe.hessian_method(longest.pieces[0])
            trajectory.card.facts["Hessian products"] = self._method.name

    def _average(
        self, moment: Moment, on_piece: Callable[[list[Piece], int], Any], geometries: Any, purpose: str
    ) -> dict[str, dict[str, Any]]:
        """Return, by geometry and data set, the mean over ζ of what `on_piece` makes of a mini-batch."""
        sets = [sample.pieces for sample in self._samples.values()]
        integrands = [Integrand([piece.total for piece in pieces], partial(on_piece, pieces)) for pieces in sets]
        noise, signs = (self._space.signs, [1.0]) if purpose == "curvature" else (self._space.normal, [1.0, -1.0])

        def white(visit: int, slot: int) -> Tensor:
            return noise(seed_for(self._callback.seed, moment.step, purpose, visit, slot))

        averages = average_over_noise(integrands, geometries, self._callback.draws, white, signs)
        return {name: dict(zip(self._samples, estimates, strict=True)) for name, estimates in averages.items()}

    def measure(self, moment: Moment) -> None:
        if not (self._samples and moment.geometries):
            return

        def change(pieces: list[Piece], index: int) -> Callable[[Tensor, float], Tensor]:
            loss = moment.scores(self._probe, pieces, by_sample=False).means[index]
            return lambda zeta, sign: loss - moment.passes(self._probe).mean_loss(pieces[index], zeta, sign)

        changes = self._average(moment, change, moment.geometries, "output")
        for geometry in moment.geometries:
            name, figures, delta = geometry.name, moment.figures, changes[geometry.name]
            trace = geometry.accumulated_trace()
            if trace == 0:  # no noise has accumulated, and what is left is the rounding of two kinds of pass
                delta = {role: estimate * 0.0 for role, estimate in delta.items()}
            figures |= {f"vp_output_sensitivity/{name}/{role}": estimate for role, estimate in delta.items()}
            if "train" in delta and trace > 0:
                figures[f"vp_sharpness/{name}"] = delta["train"] * (-2 / trace)
            if len(delta) == 2:
                signed = delta["heldout"] - delta["train"]
                figures |= {f"vp_penalty/{name}": abs(signed), f"vp_penalty/{name}/signed": signed}
                moment.penalties[name] = signed.value.abs()
                moment.heldout_rate = partial(moment.rate, self._probe, self._samples["heldout"].pieces)
        if self._callback.curvature:
            self._curvature(moment)

    def _curvature(self, moment: Moment) -> None:
        passes = moment.passes(self._probe, dtype=self._method.dtype)

        def quadratic(pieces: list[Piece], index: int) -> Callable[[Tensor, float], Tensor]:
            product = hessian_product(passes, pieces[index], self._method)
            return lambda zeta, sign: self._space.dots(product(zeta), zeta)

        # Tr(HΣ) is linear in Σ, so the scales of one schedule share its products.
        bases = {id(geometry.accumulated): geometry for geometry in reversed(moment.geometries)}
        traces = self._average(moment, quadratic, list(bases.values()), "curvature")
        for geometry in moment.geometries:
            base, name = bases[id(geometry.accumulated)], geometry.name
            shares = {role: trace * (geometry.scale / base.scale) ** 2 for role, trace in traces[base.name].items()}
            if len(shares) == 2:
                shares["mismatch"] = shares["heldout"] - shares["train"]
            moment.figures |= {f"vp_curvature/{name}/{role}": trace.total() for role, trace in shares.items()}
            if "train" in shares:
                moment.figures |= by_layer(f"vp_layer_curvature/{name}", shares["train"], self._layers)
        if pieces := self._eigenvalue_sample.pieces:

            def product(vector: Tensor) -> Tensor:
                terms = (hessian_product(passes, piece, self._method)(vector) * piece.total for piece in pieces)
                return sum(terms, torch.zeros_like(vector)) / count_of(pieces)

            top = largest_eigenvalue(self._space, product, seed_for(self._callback.seed, moment.step, "eigenvalue"))
            moment.figures["vp_hessian/top_eigenvalue"] = top
            for geometry in moment.geometries:
                moment.figures[f"vp_local_smoothness_control/{geometry.name}"] = (
                    top.abs() * geometry.accumulated_trace()
                )
