"""The callback that measures the gradient's deviation, fluctuation and sensitivity."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial, reduce
from operator import add
from typing import Any, TypeVar

import torch
from torch import Tensor

from lightning_vp.callbacks.by_layer import by_layer
from lightning_vp.callbacks.predictable_covariance import default_covariance
from lightning_vp.callbacks.self_influence import SELF_INFLUENCE, SelfInfluence
from lightning_vp.callbacks.sums import Sums, Terms
from lightning_vp.core import checks
from lightning_vp.core.estimate import Estimate
from lightning_vp.core.geometry import Form, Forms, Geometry
from lightning_vp.core.gradient_estimators import Half, HeldOutGradient, Proxy, fluctuation
from lightning_vp.core.layers import layers_of
from lightning_vp.core.noise_scale import FEWEST_GROUPS, GROUPED, GROUPS, noise_scale
from lightning_vp.core.randomness import seed_for
from lightning_vp.engine.context import Context
from lightning_vp.engine.diagnostic import Diagnostic
from lightning_vp.engine.gradients import comes_in_halves
from lightning_vp.engine.guard import SetupError
from lightning_vp.engine.meter import Meter
from lightning_vp.engine.moment import Moment, PendingUpdate
from lightning_vp.engine.needs import Needs
from lightning_vp.probing import internals
from lightning_vp.probing.environment import temporarily
from lightning_vp.probing.internals import class_names
from lightning_vp.probing.pieces import Piece, count_of, halved, paired, partition
from lightning_vp.probing.rounding import DITHERED, TOLERATED, unresolved
from lightning_vp.probing.withheld import Withheld
from lightning_vp.reporting import remarks
from lightning_vp.reporting.reading import Curve, band_tags
from lightning_vp.reporting.remarks import NOISE_SCALE
from lightning_vp.reporting.tags import NOISY, RANKING, Tag, tags

T = TypeVar("T")
Groups = Iterator[tuple[int, Tensor]]
_NOISE, _DEVIATION = "the noise scale", "the gradient's deviation and sensitivity"
_of_update = partial(Tag, at_update=True)
_sum = partial(_of_update, with_weights_of="OutputSensitivity")


class GradientProxies(Diagnostic):
    """Measures how noisy the gradient is, and how much the accumulated virtual noise would change it.

    With ḡ the held-out gradient and ‖x‖² = xᵀΣ_t⁻¹x, it logs the deviation ‖G − ḡ‖² [221], the fluctuation between
    sub-batches [225] and the sensitivity E‖ḡ(W+ζ) − ḡ(W)‖² [227], with the gradient noise scale and the information.
    For SGD, Adam and AdamW it logs the self-influence, which ranks runs by their gap without held-out data.
    A measurement makes 5 + 2·(1 + draws·schedules) gradient passes by default, and holds five parameter-sized vectors.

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
    tags = (
        _of_update(SELF_INFLUENCE, chart=(RANKING, "Self-influence (it ranks runs, and lies above the gap)")),
        *map(_sum, ("vp_bound/<s>[/comparable]", "vp_summary/<s>[/sgd_proxy]", "vp_loss/sub_gaussian")),
        _of_update("vp_sensitivity/<s>/debiased"),
        _of_update("vp_information/<s>[/sgd_proxy]", chart=(RANKING, "Information")),
        _of_update(NOISE_SCALE, band=True, chart=(NOISY, "Noise scale, in samples")),
        _of_update(f"{NOISE_SCALE}/at_least"),
        _of_update("vp_deviation/<s>", chart=(NOISY, "Deviation from the held-out gradient")),
        _of_update("vp_sensitivity/<s>", band=True),
        *tags("vp_deviation/<s>/debiased vp_deviation/<s>/ref[/debiased]", at_update=True),
        _of_update("vp_fluctuation/<s>[/ref]"),
        *tags("vp_sensitivity/<s>/ref[/debiased] vp_sensitivity/<s>/realised vp_gradient/norm", at_update=True),
        *(_of_update(f"vp_layer_{kind}/<s>/<layer>") for kind in ("deviation", "sensitivity", "trace")),
    )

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
        self.draws = checks.count("draws", draws)
        self.subbatches = checks.count("subbatches", subbatches, least=2)
        self.by_layer = checks.flag("by_layer", by_layer)
        self.sub_gaussian = checks.optional_number("sub_gaussian", sub_gaussian)
        self.needs = Needs(batches=True, halfway=subbatches == 2, noise_draws=draws, by_layer=by_layer)

    def companions(self) -> Sequence[Diagnostic]:
        return default_covariance(self)

    def meter(self, context: Context) -> Meter:
        return _GradientMeter(self, context)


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
    section = "sums"

    def __init__(self, callback: GradientProxies, context: Context) -> None:
        self._callback, self.context, data = callback, context, context.data
        self._probe = context.probe
        self._matches, self._edited, self._last_step, self._trials = True, False, -1, 0
        if not (self._probe.refusal or self._probe.doubt):
            self._check_gradient(context.first_update())
        self._sums = Sums(context, callback.sub_gaussian, self._edited)
        pair = 2 * data.form.rows * context.ranks.size  # smaller batches would give BatchNorm other statistics
        self._heldout = context.sample("heldout", data.gradient_samples, parts=2, least=pair)
        self._train = context.sample("train", max(2 * data.gradient_samples, 2 * GROUPS), least=max(pair, 2 * GROUPS))
        self._layers = layers_of(context.space.names) if callback.by_layer else {}
        modules = context.trainer.lightning_module.modules()
        self._least = 2 if any("BatchNorm" in name for module in modules for name in class_names(module)) else 1
        self._cuts, self._grouped = "freely", False
        self._influence = SelfInfluence(context, self._distrust)

    def _distrust(self) -> str | None:
        if self._edited or not self._matches:
            return "the gradient that the optimizer is given is not that of the loss"
        return "the samples of a batch resemble each other, so shuffle them" if self._grouped else None

    @property
    def cost(self) -> float:
        prices, parts = self.context.prices, self._callback.subbatches
        vectors = (parts * (2 + self.context.geometry_count) + 12 * (parts - 1)) * prices.vector
        free = parts == 2 and comes_in_halves(self.context.trainer)
        return (
            prices.sandbox + (not free) * (prices.gradient + 2 * parts * prices.call) + vectors + 2e-3 * prices.second
        )

    @property
    def extras(self) -> Mapping[str, float]:
        prices, perturbed = self.context.prices, self._callback.draws * self.context.geometry_count
        groups = GROUPS * (2 * prices.call + 8 * prices.vector) + 1e-3 * prices.second
        extras = {_NOISE: self._train.steps * prices.gradient + groups}
        if self._heldout.possible:
            recipe = self._probe.recipe
            widened = (1 + perturbed) * (prices.float32 if recipe.widens else 1) + DITHERED * bool(recipe.floor)
            passes = (widened + (recipe.rounds and recipe.widens)) * self._heldout.steps * prices.gradient
            passes += (1 + perturbed) * 6 * prices.vector
            extras[_DEVIATION] = passes + perturbed * prices.draw + 7e-3 * prices.second
        return extras

    @property
    def setup_cost(self) -> float:
        return self._trials * (self.context.prices.gradient + self.context.prices.sandbox)

    def count(self, steps: Sequence[int], rates: Sequence[Sequence[float | Tensor]], applied: Tensor) -> None:
        self._sums.record(steps, rates, applied)
        self._influence.record(steps, rates, applied)

    def combine(self, moment: Moment) -> None:
        if self._matches and not (self._probe.refusal or self._probe.doubt) and self._heldout.possible:
            self._sums.measure(moment, moment.shared.get(Terms, {}))

    def conclude(self, moment: Moment) -> None:
        self._sums.publish(moment)

    def finish(self) -> None:
        self._influence.finish()

    def findings(self, curves: Mapping[str, Curve]) -> Iterable[tuple[int, str]]:
        yield from ((2, text) for text in self._influence.findings(curves))
        yield from ((2, text) for text in remarks.bound(curves, self.context.notes.measured_at))
        yield from ((4, text) for text in remarks.noise_scale(curves, self._last_step))

    def state_dict(self) -> dict[str, Any]:
        return self._sums.state_dict() | self._influence.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sums.load_state_dict(state)
        self._influence.load_state_dict(state)

    def _check_gradient(self, update: PendingUpdate) -> None:
        """Compare a probe's gradient with G, where a supplied loss or another callback could make them differ."""
        context, space, trainer = self.context, self.context.space, self.context.trainer
        supplied = self._probe.subject.loss_fn is not None
        if supplied and (names := self._probe.unreached(update.batches[0], update.present)):
            raise SetupError(
                f"Training gives {names[0]!r} a gradient and the supplied per-sample loss does not reach it, so the "
                "two gradients cannot be compared. Make `loss_fn` the whole training loss, or give one per optimizer."
            )
        others = trainer.callbacks  # type: ignore[attr-defined]
        hooked = any(internals.overrides(other, "on_after_backward", "on_before_optimizer_step") for other in others)
        if not ((supplied or hooked) and trainer.lightning_module.automatic_optimization and any(update.present)):
            return
        scale = len(update.batches) / trainer.accumulate_grad_batches
        scale *= self._probe.recipe.batch_size if self._probe.recipe.summed else 1
        ours = self._probe.gradient(0, update.batches).mul_(scale)
        size, error = space.norm(ours), ours.sub_(update.gradient())
        excess = space.norm(error) - 0.25 * size  # the share allows for half precision
        self._trials, differs = 1, bool(excess > 0)
        if differs:  # a second seed shows what dropout alone can account for
            again = self._probe.gradient(1, update.batches).mul_(scale).sub_(update.gradient())
            self._trials, differs = 2, bool(excess > 5 * space.norm(again.sub_(error)))
        self._matches, self._edited = not (differs and supplied), differs and hooked
        if not self._matches:
            context.notes.omit(
                f"The supplied per-sample loss does not give training's gradient: on the first batch their norms are "
                f"{size:.3g} and {update.norm():.3g}. The losses and the findings use it all the same, "
                "which is right if the step adds something such as mixup. The deviation, the sensitivity and the sums "
                "need the very loss that training minimises, and are left out."
            )

    def _gradient(
        self,
        moment: Moment,
        pieces: list[Piece],
        offset: Tensor | None = None,
        consume: bool = False,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """Return g on `pieces`, on the scale of a training batch's gradient."""
        gradient = moment.passes(self._probe, True, dtype).gradient(pieces, offset, consume)
        return gradient.mul_(self._probe.recipe.batch_size) if self._probe.recipe.summed else gradient

    def measure(self, moment: Moment) -> None:
        update, self._last_step = moment.pending(), moment.step
        moment.scalars["vp_gradient/norm"] = update.norm()
        if self._layers:
            for geometry in moment.geometries:
                shares = geometry.scale**2 * self.context.space.sums(geometry.accumulated.diagonal())
                moment.scalars |= by_layer(f"vp_layer_trace/{geometry.name}", shares, self._layers)
        halves = [] if _DEVIATION in moment.left_out else self._heldout.parts
        sample = None if _NOISE in moment.left_out else self._train.pieces
        self._fluctuation(moment, update)
        if sample is not None:
            self._noise_scale(moment, sample)
        if halves and moment.geometries and self._matches:
            self._against_heldout(moment, update, halves)

    def _on_groups(
        self, moment: Moment, pieces: list[Piece], parts: int, work: Callable[[Groups], T], in_pairs: bool = False
    ) -> T | None:
        """Give `work` the size and the gradient of each of `parts` disjoint groups of samples, if they can be formed.

        Batches are cut if the step takes any size. If not, they are cut and filled up again, or else kept whole.
        """
        recipe, ranks = self._probe.recipe, self.context.ranks
        if self._cuts == "freely" and not recipe.sliceable:
            self._cuts = "filled"
        if self._cuts == "filled" and not str(recipe.method).endswith("major"):
            self._cuts = "whole"
        smallest = min(map(sum, zip(*(piece.sizes for piece in pieces), strict=True)), default=0)
        if self._cuts == "whole" or smallest < parts * self._least:
            groups = [pieces[part::parts] for part in range(parts)]
        elif in_pairs and 2 * len(pieces) > parts and min(min(piece.sizes) for piece in pieces) >= 2 * self._least:
            groups = paired(pieces, parts // 2, ranks, filled=self._cuts == "filled")
        else:
            groups = partition(pieces, parts, ranks, filled=self._cuts == "filled")
        if not all(groups):
            return None
        try:
            with ranks.together():
                return work((count_of(group), self._gradient(moment, group)) for group in groups)
        except Exception as error:
            if self._cuts == "whole" or any(ranks.gather(isinstance(error, Withheld | torch.OutOfMemoryError))):
                raise
            self._cuts = "filled" if self._cuts == "freely" else "whole"
            return self._on_groups(moment, pieces, parts, work, in_pairs)

    def _fluctuation(self, moment: Moment, update: PendingUpdate) -> None:
        context, parts = self.context, self._callback.subbatches
        work = partial(fluctuation, geometries=moment.geometries, squares=self._influence.squares(moment))
        forms: list[tuple[Tensor, Tensor]] | None
        if halves := update.halves():
            forms, variances = work((count_of(update.batches) // 2, halves.pop()) for _ in range(2))
        else:
            moment.passes(self._probe, train=True, dtype=None)
            forms, variances = self._on_groups(moment, update.batches, parts, work) or (None, None)
        self._influence.measure(moment, variances)
        if forms is None and count_of(update.batches) >= context.data.update_size:
            context.notes.limit(
                self._probe,
                f"The fluctuation is left out: a batch cannot be cut into {parts} sub-batches that the step accepts. "
                f"With `accumulate_grad_batches={parts}` the micro-batches would serve instead.",
            )
        for geometry, (own, reference) in zip(moment.geometries, forms or (), strict=False):
            moment.scalars[f"vp_fluctuation/{geometry.name}"] = own
            moment.scalars[f"vp_fluctuation/{geometry.name}/ref"] = reference

    def _noise_scale(self, moment: Moment, sample: list[Piece]) -> None:
        context = self.context
        self.context.note_if_unsplit()
        moment.scalars |= dict.fromkeys((NOISE_SCALE, f"{NOISE_SCALE}/at_least"), None)
        if self._probe.recipe.method is None or self._grouped:
            return
        seed = seed_for(self._callback.seed, moment.step, "noise scale")
        shuffled = self._callback.train_data is not None or context.data.shuffled
        work = partial(
            noise_scale,
            context.space,
            population=self._train.population,
            seed=seed,
            ranks=context.ranks,
            shuffled=shuffled,
        )
        parts = GROUPS if self._cuts != "whole" else min(GROUPS, max(len(sample), FEWEST_GROUPS))
        result = self._on_groups(moment, sample, parts, work, in_pairs=not shuffled)
        if result is GROUPED:
            self._grouped = True
            context.notes.omit(
                "The noise scale is left out: the samples of a batch resemble each other, so they do not show one "
                "sample's variance. To get it, pass `train_data=` a loader of the training set.",
                warn=False,
            )
        elif result is not None and result.value is not None and result.upper is not None:
            edges = dict(zip(band_tags(NOISE_SCALE), (result.lower, result.upper), strict=True))
            moment.scalars |= {NOISE_SCALE: result.value, **edges}
        elif result is not None:
            moment.scalars[f"{NOISE_SCALE}/at_least"] = result.lower

    def _heldout_gradient(self, moment: Moment, parts: list[list[Piece]], dtype: torch.dtype | None) -> HeldOutGradient:
        recipe = self._probe.recipe
        if dtype and recipe.splits and recipe.sliceable and self._cuts == "freely" and self._least == 1:
            # Half a batch keeps about as much for its backward pass in float32 as a whole one does in training.
            parts = [halved(pieces, self.context.ranks) for pieces in parts]
        halves = [Half(count_of(pieces), partial(self._gradient, moment, pieces, dtype=dtype)) for pieces in parts]
        return HeldOutGradient(self.context.space, halves)

    def _against_heldout(self, moment: Moment, update: PendingUpdate, parts: list[list[Piece]]) -> None:
        recipe, geometries = self._probe.recipe, moment.geometries
        heldout = self._heldout_gradient(moment, parts, None)
        deviations = heldout.deviation(update.gradient if any(update.present) else self._absent, geometries)
        if recipe.rounds and recipe.widens:  # ḡ(W) must be rounded as ḡ(W+ζ) is
            del heldout
            heldout = self._heldout_gradient(moment, parts, torch.float32)
        seeds = [
            seed_for(self._callback.seed, moment.step, "sensitivity", draw) for draw in range(self._callback.draws)
        ]
        sensitivities, floors = heldout.sensitivity(geometries, seeds), None
        if recipe.floor:
            with temporarily(moment.passes(self._probe, train=True), "dither", seeds[0]):
                floors = heldout.change(None, geometries)
        terms = {}
        for number, (geometry, deviation) in enumerate(zip(geometries, deviations, strict=True)):
            draws, floor = sensitivities[geometry.name], floors and floors[number]
            self._log(moment, geometry, deviation, draws, floor or None)
            if geometry.realised is not None:  # the reference depends on ξ_t, so a fresh ζ will not do [125]
                draws = heldout.change(geometry.realised.clone(), [geometry])
                realised = draws[0].raw.reference.shares.sum()
                if not floor or floor.raw.reference.shares.sum() <= TOLERATED * realised:
                    moment.scalars[f"vp_sensitivity/{geometry.name}/realised"] = realised
            raw = deviation.raw.reference + _mean([draw.raw for draw in draws]).reference
            crossed = [draw.debiased for draw in draws if draw.debiased]
            debiased = (deviation.debiased, _mean(crossed)) if deviation.debiased else None
            if not floor or floor.raw.reference.shares.sum() <= TOLERATED * raw.shares.sum():
                terms[geometry.name] = Terms(raw.by_group, debiased)
        if len(terms) == len(geometries):
            moment.shared[Terms] = terms

    def _absent(self) -> Tensor:
        """Stand in for the gradient of a step that returned no loss, so that no deviation is logged."""
        return self.context.space.zeros().fill_(math.nan)

    def _log(
        self, moment: Moment, geometry: Geometry, deviation: Proxy, draws: Sequence[Proxy], floor: Proxy | None
    ) -> None:
        name, scalars, variants = geometry.name, moment.scalars, [_variants(draw) for draw in draws]
        lost = False
        for suffix, form in _variants(deviation).items():
            scalars[f"vp_deviation/{name}{suffix}"] = form.shares.sum()
            if not suffix:
                scalars |= by_layer(f"vp_layer_deviation/{name}", form.shares, self._layers)
            sensitivity = Estimate.of([forms[suffix].shares for forms in variants])
            total = sensitivity.total()
            if floor and not _variants(floor)[suffix].shares.sum().abs() <= TOLERATED * total.value.abs():
                lost |= "debiased" not in suffix
                self.context.notes.omit(unresolved("gradient's sensitivity"), warn=False)
            elif not lost:
                scalars[f"vp_sensitivity/{name}{suffix}"] = total
                if not suffix:
                    scalars |= by_layer(f"vp_layer_sensitivity/{name}", sensitivity, self._layers)
