"""Holds a diagnostic to what it declared, so that its mistakes are named and cost no other diagnostic anything."""

from collections.abc import Sequence
from functools import cache
from numbers import Real
from typing import Any

from matplotlib.figure import Figure as Plot
from torch import Tensor

from lightning_vp.core.estimate import Estimate
from lightning_vp.engine.guard import SetupError
from lightning_vp.engine.meter import Definition, Meter
from lightning_vp.engine.moment import Moment
from lightning_vp.engine.needs import Needs
from lightning_vp.probing.withheld import Withheld
from lightning_vp.reporting.findings import Finding
from lightning_vp.reporting.reading import band_tags
from lightning_vp.reporting.tags import Tag

_PLAIN = (type(None), bool, int, float, complex, str, bytes)


def _require(holds: object, rule: str, value: object, error: type[Exception] = TypeError) -> None:
    if not holds:
        shape = f" of shape {tuple(value.shape)}" if isinstance(value, Tensor) else ""
        raise error(f"{rule}, but got {type(value).__name__}{shape}.")


def check_declarations(diagnostic: Definition) -> None:
    """Refuse a diagnostic that the engine cannot run."""
    name, tags, needs = type(diagnostic).__name__, diagnostic.tags, diagnostic.needs
    if not hasattr(diagnostic, "seed"):
        raise SetupError(f"`{name}.__init__` must call `super().__init__(**shared)`.")
    if type(diagnostic).meter is Definition.meter:
        raise SetupError(f"`{name}` must define `meter(self, context)`, which returns a `vp.Meter`.")
    _require(isinstance(needs, Needs), f"`{name}.needs` must be a `vp.Needs`", needs, SetupError)
    _require(isinstance(tags, Sequence), f"`{name}.tags` must be a list or tuple of `vp.Tag`s", tags, SetupError)
    for tag in tags:
        _require(isinstance(tag, Tag), f"Each of `{name}.tags` must be a `vp.Tag`", tag, SetupError)
        two_texts = isinstance(tag.chart, tuple) and list(map(type, tag.chart)) == [str, str]
        _require(
            tag.chart is None or two_texts, f"A chart of `{name}` must be (question, title)", tag.chart, SetupError
        )
    if needs.sample_indices and not needs.batches:
        raise SetupError(f"`{name}` needs `sample_indices`, which come with the batches. Add `batches=True`.")


def check_meter(meter: Any) -> None:
    """Raise unless this can be used as a meter."""
    _require(isinstance(meter, Meter), "`meter` must return an instance of `vp.Meter`", meter)
    _require(isinstance(meter.cost, Real), "A meter's `cost` must be a number", meter.cost)


@cache
def _declares(tags: tuple[Tag, ...], tag: str) -> bool:
    return any(family.matches(tag) for family in tags)


def run_on(moment: Moment, diagnostic: Definition, meter: Meter, method: str) -> None:
    """Call a meter's method. It finds no figures in the moment, and its own join the others' once they are checked."""
    scalars, histograms, skipped = moment.scalars, moment.histograms, moment.skipped
    moment.scalars, moment.histograms = {}, {}

    def accept() -> None:
        _check_figures(moment, tuple(diagnostic.tags))
        scalars.update(moment.scalars)
        histograms.update(moment.histograms)

    try:
        if getattr(meter, method)(moment) is not None:
            raise TypeError(f"`{method}` must put its figures into `moment.scalars`, and return nothing.")
        if moment.skipped != skipped and not (diagnostic.needs.changes_training and method == "observe"):
            raise ValueError("`moment.skipped` may be set only in `observe`, with `Needs(changes_training=True)`.")
        accept()
        skipped = skipped or bool(moment.skipped)
    except Withheld:
        accept()  # what came before the first probe
        raise
    except AttributeError as error:
        if moment.update is None and error.name and error.obj is None:
            error.add_note("`moment.update` is None here. If the figures need one, declare them with `at_update=True`.")
        raise
    finally:
        moment.scalars, moment.histograms, moment.skipped = scalars, histograms, skipped


def _check_figures(moment: Moment, tags: tuple[Tag, ...]) -> None:
    for tag, scalar in moment.scalars.items():
        if not (_declares(tags, tag) or any(tag in band_tags(other) for other in moment.scalars)):
            raise ValueError(f"It logs {tag!r} without declaring it. Add `vp.Tag({tag!r})` to its `tags`.")
        value = scalar.value if isinstance(scalar, Estimate) else scalar
        number = value.ndim == 0 if isinstance(value, Tensor) else value is None or isinstance(value, Real)
        _require(number, f"The value of {tag!r} must be a number, a 0-d tensor or a `vp.Estimate` of those", value)
    for tag, values in moment.histograms.items():
        _require(values is None or isinstance(values, Tensor), f"The histogram {tag!r} must be a tensor", values)


def checked_state(state: Any, path: str = "state_dict()") -> Any:
    """Return `state` if it cannot keep a checkpoint from loading with `weights_only=True`."""
    if type(state) is dict:
        for key, value in state.items():
            checked_state(key, f"a key of {path}")
            checked_state(value, f"{path}[{key!r}]")
    elif type(state) in (list, tuple, set):
        for value in state:
            checked_state(value, f"an item of {path}")
    else:
        rule = f"A checkpoint takes tensors, Python's numbers and texts, and dicts and lists of those for {path}"
        _require(type(state) in _PLAIN or isinstance(state, Tensor), rule, state)
    return state


def checked_pairs(pairs: Any, method: str) -> list[Any]:
    """Return what a meter's `findings` or `plots` gave, if it has the right form."""
    kinds, form = {
        "findings": ((Real, str), "(rank, sentence), or `vp.Finding`s"),
        "plots": ((str, Plot), "(name, Figure)"),
    }[method]
    for pair in (pairs := list(pairs)):
        fits = isinstance(pair, tuple) and len(pair) == 2 and all(map(isinstance, pair, kinds))
        _require(
            fits or (method == "findings" and isinstance(pair, Finding)), f"`{method}` must give pairs of {form}", pair
        )
    return pairs
