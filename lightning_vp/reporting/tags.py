"""The catalogue of scalar tags."""

import re
from dataclasses import dataclass

_COVARIANCE, _GRADIENT, _OUTPUT = "PredictableCovariance", "GradientProxies", "OutputSensitivity"
_ABNORMALITY, _DECOMPOSITION, _SKIP = "BatchAbnormality", "GradientDecomposition", "SkipSGD"
_PLACEHOLDERS = {"<s>": "[^/]+", "<layer>": "[^/]+", "<set>": "(batch|dataset)"}
_SUFFIXES = r"(/optimizer_\d+)?(/stderr)?"


@dataclass(frozen=True)
class Tag:
    """A family of tags. In `pattern`, square brackets mark a part that may be left out.

    Attributes:
        at_update: the callback that must measure an update for it.
        at_rest: the callback that can measure it from the weights alone.
    """

    pattern: str
    at_update: str | None = None
    at_rest: str | None = None

    def matches(self, tag: str) -> bool:
        """Say whether `tag` belongs to this family."""
        expression = self.pattern.replace("[", "(").replace("]", ")?")
        for placeholder, part in _PLACEHOLDERS.items():
            expression = expression.replace(placeholder, part)
        return re.fullmatch(expression + _SUFFIXES, tag) is not None


def _family(patterns: str, at_update: str | None = None, at_rest: str | None = None) -> list[Tag]:
    return [Tag(pattern, at_update, at_rest) for pattern in patterns.split()]


CATALOGUE = [
    *_family(
        "vp_trace/<s> vp_accumulated_trace/<s> vp_covariance_cost/<s>[/cumulative] vp_kappa/<s>", None, _COVARIANCE
    ),
    *_family(
        "vp_deviation/<s>[/ref][/debiased] vp_fluctuation/<s>[/ref] vp_sensitivity/<s>[/ref][/debiased] "
        "vp_sensitivity/<s>/realised vp_gradient/norm vp_gradient/noise_scale[/at_least] "
        "vp_information/<s>[/sgd_proxy] "
        "vp_layer_deviation/<s>/<layer> vp_layer_sensitivity/<s>/<layer> vp_layer_trace/<s>/<layer>",
        _GRADIENT,
    ),
    *_family(
        "vp_output_sensitivity/<s>/heldout vp_output_sensitivity/<s>/train vp_penalty/<s>[/signed] vp_sharpness/<s> "
        "vp_curvature/<s>/heldout vp_curvature/<s>/train vp_curvature/<s>/mismatch vp_layer_curvature/<s>/<layer> "
        "vp_hessian/top_eigenvalue vp_local_smoothness_control/<s>",
        None,
        _OUTPUT,
    ),
    *_family("vp_summary/<s>[/sgd_proxy] vp_bound/<s>[/comparable] vp_loss/sub_gaussian", _GRADIENT, _OUTPUT),
    *_family(
        "vp_loss/heldout vp_loss/train vp_loss/gap vp_loss/heldout_variance vp_abnormality/dataset[/log10_p] "
        "vp_abnormality/kl vp_abnormality/inverse_rate vp_abnormality/onset vp_abnormality/out_of_range vp_watch/count",
        None,
        _ABNORMALITY,
    ),
    *_family(
        "vp_loss/batch vp_abnormality/batch vp_abnormality/log10_p[/high] vp_abnormality/log10_bound "
        "vp_abnormality/inverse_rate/batch[/gaussian] vp_watch/log10_p",
        _ABNORMALITY,
    ),
    *_family(
        "vp_decomposition/heldout/norm vp_decomposition/<set>/norm/loss vp_decomposition/<set>/norm/inverse_rate "
        "vp_decomposition/<set>/norm/abnormality vp_decomposition/<set>/inverse_rate_share "
        "vp_decomposition/<set>/distance_to_heldout vp_decomposition/<set>/cosine_to_heldout "
        "vp_decomposition/cosine/loss vp_decomposition/cosine/inverse_rate vp_decomposition/cosine/abnormality",
        _DECOMPOSITION,
    ),
    *_family("vp_skip/count vp_skip/fraction vp_skip/out_of_range vp_skip/unjudged", None, _SKIP),
    Tag("vp_overhead/fraction"),
]


def family_of(tag: str) -> Tag | None:
    """Return the family that `tag` belongs to, if any."""
    return next((family for family in CATALOGUE if family.matches(tag)), None)
