"""The callback that measures how the loss responds to the accumulated virtual noise."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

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
from lightning_vp.probing.hessian import hessian_product, mean_product
from lightning_vp.probing.passes import Scores
from lightning_vp.probing.pieces import Piece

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
        self._samples = {role: sample for role, sample in samples.items() if sample.possible}
        wants_layers = any(getattr(other, "by_layer", False) for other in trajectory.callbacks)
        self._layers = layers_of(self._space.names) if wants_layers else {}
        if not self._samples:
            return
        longest = max(self._samples.values(), key=lambda sample: sample.steps)
        visits = rounds(callback.draws, longest.batches) * trajectory.geometry_count
        self.cost = visits * (2 * FORWARD * longest.steps * len(self._samples) + longest.batches * data.draw_cost)
        if not any(other.kind == "BatchAbnormality" for other in trajectory.callbacks):
            self.cost += FORWARD * sum(sample.steps for sample in self._samples.values())
        if callback.curvature:
            products = (
                visits * longest.steps * len(self._samples) + _TYPICAL_LANCZOS_STEPS * self._eigenvalue_sample.steps
            )
            self.cost += HESSIAN_PRODUCT * products
            assert trajectory.first_update is not None
            self._method = self._probe.hessian_method(trajectory.first_update.batches[0])
            trajectory.card.facts["Hessian products"] = self._method.name

    def _average(
        self,
        moment: Moment,
        sets: dict[str, Scores],
        on_piece: Callable[[Scores, int], Any],
        geometries: Any,
        purpose: str,
    ) -> dict[str, dict[str, Any]]:
        """Return, by geometry and data set, the mean over ζ of what `on_piece` makes of a mini-batch."""
        integrands = [Integrand([piece.total for piece in x.pieces], partial(on_piece, x)) for x in sets.values()]
        noise, signs = (self._space.signs, [1.0]) if purpose == "curvature" else (self._space.normal, [1.0, -1.0])

        def white(visit: int, slot: int) -> Tensor:
            return noise(seed_for(self._callback.seed, moment.step, purpose, visit, slot))

        averages = average_over_noise(integrands, geometries, self._callback.draws, white, signs)
        return {name: dict(zip(sets, estimates, strict=True)) for name, estimates in averages.items()}

    def measure(self, moment: Moment) -> None:
        if not moment.geometries:
            return
        subsets = {role: pieces for role, sample in self._samples.items() if (pieces := sample.pieces)}
        if moment.update and "train" in self._samples:  # before the first update, its own batches stand in
            subsets.setdefault("train", moment.update.batches)
        scored = {role: moment.scores(self._probe, pieces, by_sample=False) for role, pieces in subsets.items()}
        if not (sets := {role: scores for role, scores in scored.items() if scores.pieces}):
            return

        def change(scores: Scores, index: int) -> Callable[[Tensor, float], Tensor]:
            loss, piece = scores.means[index], scores.pieces[index]
            return lambda zeta, sign: loss - moment.passes(self._probe).mean_loss(piece, zeta, sign)

        changes = self._average(moment, sets, change, moment.geometries, "output")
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
                moment.heldout_rate = partial(moment.rate, self._probe, subsets["heldout"])
        if self._callback.curvature:
            self._curvature(moment, sets, self._eigenvalue_sample.pieces)

    def _curvature(self, moment: Moment, sets: dict[str, Scores], few: list[Piece]) -> None:
        passes = moment.passes(self._probe, dtype=self._method.dtype)

        def quadratic(scores: Scores, index: int) -> Callable[[Tensor, float], Tensor]:
            product = hessian_product(passes, scores.pieces[index], self._method)
            return lambda zeta, sign: self._space.dots(product(zeta), zeta)

        # Tr(HΣ) is linear in Σ, so the scales of one schedule share its products.
        bases = {id(geometry.accumulated): geometry for geometry in reversed(moment.geometries)}
        traces = self._average(moment, sets, quadratic, list(bases.values()), "curvature")
        for geometry in moment.geometries:
            base, name = bases[id(geometry.accumulated)], geometry.name
            shares = {role: trace * (geometry.scale / base.scale) ** 2 for role, trace in traces[base.name].items()}
            if len(shares) == 2:
                shares["mismatch"] = shares["heldout"] - shares["train"]
            moment.figures |= {f"vp_curvature/{name}/{role}": trace.total() for role, trace in shares.items()}
            if "train" in shares:
                moment.figures |= by_layer(f"vp_layer_curvature/{name}", shares["train"], self._layers)
        if few:
            product = partial(mean_product, passes, few, self._method)
            top = largest_eigenvalue(self._space, product, seed_for(self._callback.seed, moment.step, "eigenvalue"))
            moment.figures["vp_hessian/top_eigenvalue"] = top
            for geometry in moment.geometries:
                moment.figures[f"vp_local_smoothness_control/{geometry.name}"] = (
                    top.abs() * geometry.accumulated_trace()
                )
