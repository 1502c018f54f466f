"""The callback that splits the gradient into the three terms of [LD]."""

from functools import partial

import torch
from torch import Tensor

from lightning_vp.core.decomposition import decompose
from lightning_vp.engine.context import Context
from lightning_vp.engine.diagnostic import Diagnostic
from lightning_vp.engine.meter import Meter
from lightning_vp.engine.moment import Moment
from lightning_vp.engine.needs import Needs
from lightning_vp.probing.passes import Scores
from lightning_vp.probing.pieces import Piece
from lightning_vp.reporting.tags import Tag

_TERMS = ("loss", "inverse_rate", "abnormality")
_BY_SET = ("distance_to_heldout", "cosine_to_heldout", "inverse_rate_share", *(f"norm/{term}" for term in _TERMS))
#: These have no value before anything has been trained on, or where α is infinite.
_TAGS = [
    *(f"vp_decomposition/{role}/{name}" for role in ("batch", "dataset") for name in _BY_SET),
    *(f"vp_decomposition/cosine/{term}" for term in _TERMS),
]


class GradientDecomposition(Diagnostic):
    """Splits ∇L̂ = ∇L − ∇I⁻¹(α) − (dI⁻¹/ds)·∇α [11, 12], for the batch and for the training set, in eval mode.

    The terms pull towards a low held-out loss, a poorly concentrated loss and an abnormal gap. It logs their norms, and
    the cosines between the batch's and the training set's. A measurement costs three backward passes over the held-out
    sample and one over the training sample and the batch, and holds eight parameter-sized vectors.

    Example:
        >>> GradientDecomposition(every_n_steps=200, train_samples=4096).train_samples
        4096
    """

    turn = 4
    needs = Needs(batches=True)
    tags = (Tag("vp_decomposition/heldout/norm"), *(Tag(tag, at_update="/dataset/" not in tag) for tag in _TAGS))

    def meter(self, context: Context) -> Meter:
        return _DecompositionMeter(self, context)


class _DecompositionMeter(Meter):
    def __init__(self, callback: GradientDecomposition, context: Context) -> None:
        self._callback, self.context, self._probe = callback, context, context.probe
        self._heldout = context.sample("heldout")
        self._train = context.sample("train")

    @property
    def cost(self) -> float:
        prices, scoring = self.context.prices, self.context.scoring_cost
        passes = (self._train.steps + 1) * (prices.gradient + 2 * scoring)
        passes += self._heldout.steps * (3 * prices.gradient + 4 * (scoring - prices.forward) + prices.forward)
        return passes + prices.sandbox + 40 * prices.vector + 0.01 * prices.second

    def _cosine(self, a: Tensor, b: Tensor) -> Tensor:
        space = self.context.space
        return space.dot(a, b) / (space.norm(a) * space.norm(b))

    def _scores(self, moment: Moment, pieces: list[Piece]) -> Scores:
        return moment.scores(self._probe, pieces, by_sample=self._probe.recipe.splits)

    def _gradient(self, moment: Moment, pieces: list[Piece]) -> Tensor:
        """Return the gradient of the loss that is logged, which with padding is not the mean of the batches' losses."""
        scores, passes = self._scores(moment, pieces), moment.passes(self._probe, dtype=None)
        if scores.samples is None or self._probe.recipe.method == "given":
            return passes.gradient(scores.pieces)
        return passes.weighted_gradient(scores, torch.full_like(scores.samples, 1 / len(scores.samples)))

    def measure(self, moment: Moment) -> None:
        self.context.note_if_unsplit()
        heldout, norm, scalars = self._heldout.pieces, self.context.space.norm, moment.scalars
        if not heldout or self._probe.recipe.method is None or (rate := moment.rate(self._probe, heldout)) is None:
            return
        sets = {"batch": moment.update.batches if moment.update else [], "dataset": self._train.pieces}
        scores = moment.scores(self._probe, heldout)
        expected = self._gradient(moment, heldout)
        scalars["vp_decomposition/heldout/norm"] = expected_norm = norm(expected)
        scalars |= dict.fromkeys(tag for tag in _TAGS if moment.update or "/dataset/" in tag)
        terms = []
        for role, pieces in sets.items():
            if not (pieces and self._scores(moment, pieces).pieces):
                continue
            tag, gradient = f"vp_decomposition/{role}", self._gradient(moment, pieces)
            scalars[f"{tag}/distance_to_heldout"] = norm(gradient - expected)
            scalars[f"{tag}/cosine_to_heldout"] = self._cosine(gradient, expected)
            loss = self._scores(moment, pieces).mean
            split = decompose(
                rate,
                loss,
                gradient,
                expected,
                partial(moment.passes(self._probe, dtype=None).weighted_gradient, scores),
            )
            terms.append(vars(split) if split else {"loss": gradient})
            scalars |= {f"{tag}/norm/{name}": norm(term) for name, term in terms[-1].items()}
            if split:
                scalars[f"{tag}/inverse_rate_share"] = norm(split.inverse_rate) / expected_norm
        if len(terms) == 2:
            for name in sorted(terms[0].keys() & terms[1].keys()):  # every rank must reduce in the same order
                scalars[f"vp_decomposition/cosine/{name}"] = self._cosine(terms[0][name], terms[1][name])
