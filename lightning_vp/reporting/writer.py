"""Sends finished numbers to the Trainer's loggers. Nothing else leaves the device."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_vp.core.devices import wide
from lightning_vp.core.estimate import Estimate
from lightning_vp.reporting.reading import Curve, band_tags
from lightning_vp.reporting.tags import Catalogue

#: None stands for a figure that was measured and has no value this time. A monitor sees it as NaN.
Scalar = Tensor | float | Estimate | None
_BINS = 60
_LARGEST = torch.finfo(torch.float32).max  # TensorBoard stores anything larger as inf


def _numbers(scalars: Mapping[str, Scalar], catalogue: Catalogue) -> dict[str, float]:
    """Expand estimates into their tags, and fetch all values in one transfer."""
    flat: dict[str, Tensor | float] = {}
    for tag, scalar in scalars.items():
        flat[tag] = scalar.value if isinstance(scalar, Estimate) else math.nan if scalar is None else scalar
        if isinstance(scalar, Estimate) and (stderr := scalar.stderr) is not None:
            flat[f"{tag}/stderr"] = stderr
            if catalogue.has_band(tag) and (width := scalar.half_width) is not None:
                flat.update(zip(band_tags(tag), (scalar.value - width, scalar.value + width), strict=True))
    tensors = {tag: wide(x.detach()) for tag, x in flat.items() if isinstance(x, Tensor) and not x.is_cpu}
    if tensors:
        flat.update(zip(tensors, torch.stack(list(tensors.values())).tolist(), strict=True))
    return {tag: float(value.item() if isinstance(value, Tensor) else value) for tag, value in flat.items()}


def is_board(logger: object) -> bool:
    """Say whether `logger` is the TensorBoard logger of either of Lightning's packages."""
    return any(cls.__name__ == "TensorBoardLogger" for cls in type(logger).__mro__)


def _bin_counts(values: Tensor) -> list[int]:
    low, high = values.aminmax()
    bins = ((values - low) / (high - low) * _BINS).nan_to_num(0).long().clamp(max=_BINS - 1)
    return bins.bincount(minlength=_BINS).tolist()


class Writer:
    """Logs each tag at most once a step, and never a value that is not finite.

    Attributes:
        curves: everything that was logged, by tag.
        latest: each tag's last (step, value), finite or not.
        omitted: how many values were left out of each tag.
    """

    def __init__(self, trainer: Trainer, catalogue: Catalogue) -> None:
        self._trainer, self._catalogue = trainer, catalogue
        self.curves: dict[str, Curve] = {}
        self.latest: dict[str, tuple[int, float]] = {}
        self.omitted: Counter[str] = Counter()

    def boards(self) -> list[Any]:
        """Return the `SummaryWriter` of each TensorBoard logger, on the process that writes."""
        if not self._trainer.is_global_zero:
            return []
        loggers: list[Any] = self._trainer.loggers
        return [logger.experiment for logger in loggers if is_board(logger)]

    def log(self, step: int, scalars: Mapping[str, Scalar]) -> None:
        """Log `scalars` at `step`."""
        fresh = {}
        for tag, value in _numbers(scalars, self._catalogue).items():
            if tag in self.latest and self.latest[tag][0] == step:
                continue
            self.latest[tag] = step, value
            if abs(value) <= _LARGEST:
                fresh[tag] = value
                curve = self.curves.setdefault(tag, Curve([], []))
                curve.steps.append(step)
                curve.values.append(value)
            elif scalars.get(tag, value) is not None and not tag.startswith("vp_bands/"):
                self.omitted[tag] += 1
        if fresh and self._trainer.is_global_zero:
            for logger in self._trainer.loggers:
                shown = {tag: x for tag, x in fresh.items() if is_board(logger) or not tag.startswith("vp_bands/")}
                logger.log_metrics(shown, step=step)

    def histogram(self, tag: str, values: Tensor, step: int) -> None:
        """Log a histogram of the finite values, if there are any."""
        values = values[values.abs() <= _LARGEST]
        for board in self.boards() if len(values) else ():
            summary = torch.stack([*values.aminmax(), values.sum(), values.square().sum()])
            (low, high, total, squares), counts = summary.tolist(), _bin_counts(values)
            edges = [low + (high - low) * (k + 1) / _BINS for k in range(_BINS)]
            board.add_histogram_raw(tag, low, high, len(values), total, squares, edges, counts, step)
