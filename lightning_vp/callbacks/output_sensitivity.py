"""The callback that measures how the loss responds to the accumulated virtual noise."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_vp.callbacks.by_layer import by_layer
from lightning_vp.callbacks.predictable_covariance import default_covariance
from lightning_vp.callbacks.sums import Penalties
from lightning_vp.core import checks
from lightning_vp.core.eigenvalue import largest_eigenvalue
from lightning_vp.core.estimate import Estimate
from lightning_vp.core.layers import layers_of
from lightning_vp.core.noise_average import DEFAULT_GROUPS, Integrand, average_over_noise, rounds
from lightning_vp.core.randomness import seed_for
from lightning_vp.engine.context import Context
from lightning_vp.engine.diagnostic import Diagnostic
from lightning_vp.engine.meter import Meter
from lightning_vp.engine.moment import Moment
from lightning_vp.engine.needs import Needs
from lightning_vp.engine.samples import Sample
from lightning_vp.probing.environment import temporarily
from lightning_vp.probing.hessian import hessian_product, mean_product
from lightning_vp.probing.passes import Scores
from lightning_vp.probing.pieces import Piece, lined_up
from lightning_vp.probing.rounding import DITHERED, TOLERATED, unresolved
from lightning_vp.probing.withheld import Withheld
from lightning_vp.reporting import remarks
from lightning_vp.reporting.reading import Curve
from lightning_vp.reporting.tags import SHARP, Tag, tags

_TYPICAL_LANCZOS_STEPS = 12
#: What a Hessian product costs in gradients, its share of the graph included.
_HESSIAN_PRODUCT = 2.2
#: The batches of each sample on which the rounding floor is measured.
_FLOOR_BATCHES = 4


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
    tags = (
        Tag("vp_sharpness/<s>", band=True, chart=(SHARP, "Sharpness")),
        Tag("vp_penalty/<s>/signed", band=True),
        Tag("vp_hessian/top_eigenvalue", chart=(SHARP, "Top Hessian eigenvalue")),
        Tag("vp_penalty/<s>", band=True),
        *(Tag(f"vp_output_sensitivity/<s>/{role}", band=True) for role in ("heldout", "train")),
        *(Tag(f"vp_curvature/<s>/{role}", band=True) for role in ("heldout", "train", "mismatch")),
        *tags("vp_layer_curvature/<s>/<layer> vp_local_smoothness_control/<s>"),
    )

    def __init__(self, *, draws: int | None = None, curvature: bool = False, **shared: Any) -> None:
        super().__init__(**shared)
        self.draws = checks.optional_count("draws", draws)
        self.needs = Needs(batches=True, noise_draws=draws or DEFAULT_GROUPS)
        self.curvature = checks.flag("curvature", curvature)

    def companions(self) -> Sequence[Diagnostic]:
        return default_covariance(self)

    def meter(self, context: Context) -> Meter:
        return _OutputMeter(self, context)


class _OutputMeter(Meter):
    def __init__(self, callback: OutputSensitivity, context: Context) -> None:
        self._callback, self.context, self._space = callback, context, context.space
        self._probe, data = context.probe, context.data
        if callback.curvature:
            self._eigenvalue_sample = context.sample("train", data.gradient_samples)
        self._cuts = self._probe.recipe.splits and data.form.sliceable and not callback.draws
        least = DEFAULT_GROUPS * context.ranks.size * (min(2, data.form.rows) if self._cuts else data.form.rows)
        samples = {role: context.sample(role, least=0 if callback.draws else least) for role in ("heldout", "train")}
        self._samples = {role: sample for role, sample in samples.items() if sample.possible}
        self._layers = layers_of(self._space.names) if context.needs.by_layer else {}
        self._normalised = any("Norm" in type(x).__name__ for x in context.trainer.lightning_module.modules())
        self._curved = bool(self._samples) and callback.curvature
        if self._curved:
            try:
                self._method = self._probe.hessian_method(context.first_update().batches[0])
                context.notes.fact("Hessian products", self._method.name)
            except Withheld as reason:
                self._curved = False
                context.notes.omit(str(reason))

    @property
    def cost(self) -> float:
        if not self._samples:
            return super().cost
        prices, sets = self.context.prices, len(self._samples)
        longest = max(self._samples.values(), key=lambda sample: sample.steps)
        batches = max(longest.batches, DEFAULT_GROUPS if self._cuts and longest.shrunk else 1)
        one_pass = sets * (longest.steps * prices.forward + (batches - longest.batches) * prices.call)
        widening, recipe = prices.float32 if self._probe.recipe.widens else 1, self._probe.recipe
        floor = DITHERED * one_pass * _FLOOR_BATCHES / batches * bool(recipe.floor)
        one_pass *= widening
        visits = rounds(self._callback.draws, batches) * self.context.geometry_count
        cost = floor + one_pass + visits * (2 * one_pass + batches * (prices.draw + 4 * prices.vector))
        if self._curved:
            products = visits * longest.steps * sets + _TYPICAL_LANCZOS_STEPS * self._eigenvalue_sample.steps
            cost += _HESSIAN_PRODUCT * products * prices.gradient * widening
        return cost + prices.sandbox + 2e-3 * prices.second

    def _batches(self, sample: Sample) -> list[Piece]:
        """Cut a shrunken sample into enough batches for the standard error to cover the choice of its samples."""
        pieces = sample.pieces
        if not (self._cuts and 0 < len(pieces) < DEFAULT_GROUPS and sample.shrunk):
            return pieces
        rows = max(sum(min(piece.sizes) for piece in pieces) // (2 * DEFAULT_GROUPS), 1) * 2
        spans = [(x, range(at, min(at + rows, x.size))) for x in pieces for at in range(0, min(x.sizes), rows)]
        return lined_up([piece.taking(span) for piece, span in spans], self.context.ranks, "group")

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
        subsets = {role: pieces for role, sample in self._samples.items() if (pieces := self._batches(sample))}
        if moment.update and "train" in self._samples:  # before the first update, its own batches stand in
            subsets.setdefault("train", moment.update.batches)
        scored = {role: moment.scores(self._probe, pieces, False, torch.float32) for role, pieces in subsets.items()}
        if not (sets := {role: scores for role, scores in scored.items() if scores.pieces}):
            return

        def change(scores: Scores, index: int) -> Callable[[Tensor, float], Tensor]:
            loss, piece = scores.means[index].item(), scores.pieces[index]
            return lambda zeta, sign: loss - moment.passes(self._probe).mean_loss(piece, zeta, sign)

        changes = self._average(moment, sets, change, moment.geometries, "output")
        floors = {role: self._floor(moment, scores) for role, scores in sets.items()}
        traces = torch.stack([geometry.accumulated_trace() for geometry in moment.geometries]).tolist()
        for geometry, trace in zip(moment.geometries, traces, strict=True):
            name, scalars, delta = geometry.name, moment.scalars, changes[geometry.name]
            if trace == 0:  # no noise has accumulated, and what is left is the rounding of two kinds of pass
                delta = {role: estimate * 0.0 for role, estimate in delta.items()}
            resolved = {role: x for role, x in delta.items() if not trace or self._stands_out(x, floors[role])}
            scalars |= {f"vp_output_sensitivity/{name}/{role}": estimate for role, estimate in resolved.items()}
            if "train" in resolved and trace > 0:
                scalars[f"vp_sharpness/{name}"] = resolved["train"] * (-2 / trace)
            if len(delta) == 2:
                signed, floor = delta["heldout"] - delta["train"], math.hypot(*floors.values())
                if not trace or (len(resolved) == 2 and self._stands_out(signed, floor)):
                    scalars |= {f"vp_penalty/{name}": abs(signed), f"vp_penalty/{name}/signed": signed}
                heldout_rate = partial(moment.rate, self._probe, subsets["heldout"])
                moment.shared.setdefault(Penalties, Penalties(heldout_rate, floor)).values[name] = signed.value.abs()
        if self._curved:
            self._curvature(moment, sets, self._eigenvalue_sample.pieces)

    def _floor(self, moment: Moment, scores: Scores) -> float:
        """Return how far rounding alone moves a batch's loss. The weights' share of that never averages out."""
        if not self._probe.recipe.floor:
            return 0.0
        passes, changes = moment.passes(self._probe), []
        for number in range(_FLOOR_BATCHES):
            index = number % len(scores.pieces)
            with temporarily(passes, "dither", seed_for(moment.seed, number)):
                changes.append(passes.mean_loss(scores.pieces[index]) - scores.means[index].item())
        return torch.stack(changes).square().mean().sqrt().item()

    def _stands_out(self, figure: Estimate, floor: float) -> bool:
        """Say whether rounding is small beside a figure, or beside its error bar."""
        if (
            not floor
            or floor <= TOLERATED * figure.value.abs()
            or (figure.stderr is not None and floor <= figure.stderr)
        ):
            return True
        self.context.notes.omit(unresolved("sharpness or the penalty"), warn=False)
        return False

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
            moment.scalars |= {f"vp_curvature/{name}/{role}": trace.total() for role, trace in shares.items()}
            if "train" in shares:
                moment.scalars |= by_layer(f"vp_layer_curvature/{name}", shares["train"], self._layers)
        if few:
            product = partial(mean_product, passes, few, self._method)
            top = largest_eigenvalue(self._space, product, seed_for(self._callback.seed, moment.step, "eigenvalue"))
            moment.scalars["vp_hessian/top_eigenvalue"] = top
            for geometry in moment.geometries:
                moment.scalars[f"vp_local_smoothness_control/{geometry.name}"] = (
                    abs(top.item()) * geometry.accumulated_trace()
                )

    def findings(self, curves: Mapping[str, Curve]) -> Iterable[tuple[int, str]]:
        return [(3, text) for text in remarks.sharpness(curves, self.context.notes.measured_at, self._normalised)]
