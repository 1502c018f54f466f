"""PyTorch Lightning callbacks that show, while a model trains, why it does or does not generalize.

In the docstrings, [VN] is "Information-Theoretic Generalization Bounds for Stochastic Gradient Descent with Predictable
Virtual Noise", [LD] is "A Large Deviation Theory Analysis on the Implicit Bias of SGD", and numbers in brackets are
their equations.
"""

from inspect import signature
from typing import Any

from lightning_vp.callbacks.batch_abnormality import BatchAbnormality
from lightning_vp.callbacks.diagnose import diagnose
from lightning_vp.callbacks.gradient_decomposition import GradientDecomposition
from lightning_vp.callbacks.gradient_proxies import GradientProxies
from lightning_vp.callbacks.output_sensitivity import OutputSensitivity
from lightning_vp.callbacks.predictable_covariance import PredictableCovariance
from lightning_vp.callbacks.skip_sgd import SkipSGD
from lightning_vp.callbacks.watch import AbnormalBatch, SuspectSample
from lightning_vp.core.concentration import LossConcentration
from lightning_vp.core.covariance import Covariance, DenseCovariance, DiagonalCovariance, LowRankCovariance
from lightning_vp.core.estimate import Estimate
from lightning_vp.core.rate_function import RateFunction
from lightning_vp.core.schedules.adaptive import AdamLike, AdaptiveDiagonal, AdaptiveScalar
from lightning_vp.core.schedules.admissible import Ghost, PrefixObservable
from lightning_vp.core.schedules.base import Certificate, Schedule, Setting, Update
from lightning_vp.core.schedules.curvature_aware import CurvatureAware
from lightning_vp.core.schedules.fixed import FixedGeometry, Isotropic
from lightning_vp.core.schedules.low_rank import LowRank
from lightning_vp.engine.context import Context
from lightning_vp.engine.diagnostic import Diagnostic
from lightning_vp.engine.guard import SetupError
from lightning_vp.engine.meter import Meter
from lightning_vp.engine.moment import Moment
from lightning_vp.engine.needs import Needs
from lightning_vp.reporting.comparison import compare_runs
from lightning_vp.reporting.findings import Finding
from lightning_vp.reporting.reading import Curve, Run, read_run
from lightning_vp.reporting.run_card import DiagnosticFailure, DiagnosticWarning
from lightning_vp.reporting.tags import Tag

__all__ = [
    "AbnormalBatch",
    "AdamLike",
    "AdaptiveDiagonal",
    "AdaptiveScalar",
    "BatchAbnormality",
    "Certificate",
    "Context",
    "Covariance",
    "CurvatureAware",
    "Curve",
    "DenseCovariance",
    "Diagnostic",
    "DiagnosticFailure",
    "DiagnosticWarning",
    "DiagonalCovariance",
    "Estimate",
    "Finding",
    "FixedGeometry",
    "Ghost",
    "GradientDecomposition",
    "GradientProxies",
    "Isotropic",
    "LossConcentration",
    "LowRank",
    "LowRankCovariance",
    "Meter",
    "Moment",
    "Needs",
    "OutputSensitivity",
    "PredictableCovariance",
    "PrefixObservable",
    "RateFunction",
    "Run",
    "Schedule",
    "Setting",
    "SetupError",
    "SkipSGD",
    "SuspectSample",
    "Tag",
    "Update",
    "compare_runs",
    "diagnose",
    "diagnostics",
    "read_run",
]


def diagnostics(schedules: dict[str, Schedule] | None = None, **arguments: Any) -> list[Any]:
    """Return the four callbacks that are meant to stay on. None of them changes training.

    Args:
        schedules: passed to `PredictableCovariance`.
        arguments: each goes to those of the four that take it, so the arguments of `Diagnostic` go to all.

    Example:
        >>> covariance, gradient, output, abnormality = diagnostics(every_n_steps=100, watch=True)
        >>> gradient.every_n_steps, abnormality.every_n_steps, abnormality.watch
        (100, 100, True)
    """
    classes = PredictableCovariance, GradientProxies, OutputSensitivity, BatchAbnormality
    takes = {cls: {*signature(cls).parameters, *signature(Diagnostic).parameters} - {"shared"} for cls in classes}
    known = set().union(*takes.values())
    if unknown := arguments.keys() - known:
        raise TypeError(f"`diagnostics` has no argument {min(unknown)!r}. It takes {', '.join(sorted(known))}.")
    arguments["schedules"] = schedules
    return [cls(**{name: value for name, value in arguments.items() if name in takes[cls]}) for cls in classes]
