"""The samples that one diagnostic measures with."""

import math
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from lightning_vp.engine.data import FitData
from lightning_vp.engine.guard import SetupError
from lightning_vp.engine.probes import Probes
from lightning_vp.engine.settings import Settings
from lightning_vp.engine.state import FitState, Phase
from lightning_vp.probing import bounds, contents
from lightning_vp.probing.loader_samples import SCAN, LoaderSamples
from lightning_vp.probing.passes import Passes
from lightning_vp.probing.pieces import Piece, count_of
from lightning_vp.probing.probe import Probe
from lightning_vp.probing.sources import Parts, Source
from lightning_vp.probing.withheld import Withheld

_NAMES = {"heldout": ("held-out", "heldout"), "train": ("training", "train_data")}


@dataclass(frozen=True)
class Subsets:
    """What one trajectory's samples share. Those with equal settings get the same batches, and so share passes."""

    state: FitState
    data: FitData
    probes: Probes
    selected: dict[object, tuple[Any, ...]] = field(default_factory=dict)


class Sample:
    """A random subset of the held-out or the training data. It is empty while that data is absent or unusable.

    A default loader that cannot be used costs the figures that need it. One that the user passed is an error.
    """

    def __init__(
        self, subsets: Subsets, settings: Settings, probe: Probe, role: str, count: int, parts: int, urgent: bool
    ) -> None:
        self._state, self._data, self._subsets = subsets.state, subsets.data, subsets
        self._probe, self._role, self._parts, self._user = probe, role, parts, settings.name
        self._loader = settings.heldout if role == "heldout" else settings.train_data
        self._count = (settings.heldout_samples if role == "heldout" else settings.train_samples) or count
        self._urgent = urgent or bool(self._state.monitors)
        self._usable = True
        if (source := self._source) is None:
            self._state.card.omit(
                "There is no held-out data, so the figures that need it are left out. To get them, give the fit a "
                "validation loader, or pass `heldout=`."
            )
        else:
            source.reserve(self._count)
        self._expected = self.size or self._count

    @property
    def _source(self) -> Source | None:
        return self._data.source(self._role, self._loader) if self._usable else None

    @property
    def absent(self) -> bool:
        """Whether the fit has no such data, or none that can be used."""
        return self._source is None

    @property
    def possible(self) -> bool:
        """Whether it has samples, or may have later."""
        return (source := self._source) is not None and not self._data.leaks.found(source)

    @property
    def full(self) -> bool:
        """Whether it has stopped growing. The training sample is gathered during an epoch."""
        train = self._data.train
        return self._source is not train or train.complete or self.size >= self._count

    @property
    def population(self) -> float:
        """How many samples it was drawn from."""
        source, data = self._source, self._data
        if isinstance(source, LoaderSamples):
            return source.size if source.indices else math.inf
        return sum(self._state.ranks.gather(data.train.rows))

    @property
    def parts(self) -> Parts:
        """The disjoint parts of the subset, each as batches."""
        source, selected = self._source, self._subsets.selected
        if source is None or self._probe.refusal or self._state.stage.batch_index is None:
            return []
        if isinstance(source, LoaderSamples) and (self._urgent or self._state.phase is Phase.FINAL):
            source.stop_waiting()
        key = id(self._loader), self._role, self._probe, self._count, self._parts
        if selected.get(key, (None,))[:2] != (source, source.version):
            selected[key] = source, source.version, self._select(source)
        parts = selected[key][2]
        self._describe(source, parts)
        return [] if self._role == "heldout" and self._data.leaks.found(source) else list(map(list, parts))

    @property
    def pieces(self) -> list[Piece]:
        """The batches of a subset that has one part."""
        return next(iter(self.parts), [])

    @property
    def size(self) -> int:
        """The number of samples."""
        return sum(map(count_of, self.parts))

    @property
    def batches(self) -> int:
        """How many batches it is expected to have once it is full."""
        data = self._data
        rows = data.form.rows * self._state.ranks.size
        expected = min(
            self._expected, data.updates_per_epoch * data.update_size if self._source is data.train else math.inf
        )
        return math.ceil(expected / rows) if self.possible else 0

    @property
    def steps(self) -> float:
        """That size, in updates."""
        return self.batches / self._state.trainer.accumulate_grad_batches

    def _select(self, source: Source) -> Parts:
        if not isinstance(source, LoaderSamples):
            return source.select(self._count, self._parts)
        name, argument = _NAMES[self._role]
        try:
            with suppress(*[Exception] * (self._parts > 1)):  # halves may be smaller than the step or the loader allows
                return self._tried(source, self._parts)
            return self._tried(source, 1)
        except Withheld:
            raise
        except Exception as error:
            cause = f"The loss cannot be computed on the {name} data ({type(error).__name__}: {error})."
            remedy = f"Pass `{argument}=` a loader of its own whose batches look like the training batches"
            if self._loader is not None and not self._state.trained:
                raise SetupError(f"{cause} {remedy}, or a `loss_fn`.") from error
            self._state.card.omit(f"{cause} The figures that need it are left out. {remedy}.")
            self._usable = False
            return []

    def _tried(self, source: LoaderSamples, count_of_parts: int) -> Parts:
        with self._state.ranks.together():
            for multiple in (1, 2, 4):  # the step may give no loss for some batches
                parts = source.select(multiple * self._count, count_of_parts)
                if not parts:
                    if source.passes_by and self._state.phase < Phase.FINAL:
                        return []
                    raise ValueError("the validation loop has not run" if source.passes_by else "it has no samples")
                if len(usable := self._usable_parts(source, parts)) == len(parts):
                    break
            if not usable:
                raise ValueError("the step gives no loss for its batches")
            return usable

    def _usable_parts(self, source: LoaderSamples, parts: Parts) -> Parts:
        """Leave out the batches that the step does not take, and hand the contents of all to the check for leaks."""
        pieces = [piece for part in parts for piece in part]
        with self._subsets.probes.trial(self._probe, train=self._parts > 1) as passes:
            passes.placed(pieces[0])
            prints = [self._fingerprint(passes, piece) for piece in pieces if piece.size]
            by_shape = {piece.sizes: place for place, piece in reversed(list(enumerate(pieces)))}
            untried = set(by_shape.values()).union(*self._state.ranks.gather(bounds.extreme_pieces(pieces)))
            errors: dict[tuple[int, ...], Exception] = {}
            taken = set()
            for place in sorted(untried) + [x for x in range(len(pieces)) if self._parts > 1 and x not in untried]:
                piece, passes.wary = pieces[place], place in untried
                try:
                    with self._state.ranks.together():
                        passes.mean_loss(piece)
                    taken.add(piece.sizes)
                except Withheld:
                    raise
                except Exception as error:  # a step that needs full batches refuses the remainder
                    if piece.sizes in taken:
                        raise
                    errors[piece.sizes] = error
            lossless = set().union(*self._state.ranks.gather(passes.lossless))
        if len(errors) == len(by_shape):
            raise next(iter(errors.values()))
        self._data.leaks.add(source, self._role, prints)
        kept = [[piece for piece in part if piece.sizes not in errors and piece.key not in lossless] for part in parts]
        return list(filter(None, kept))

    def _fingerprint(self, passes: Passes, piece: Piece) -> Tensor:
        batch = self._state.trainer.precision_plugin.convert_input(passes.transferred(piece))
        form = self._data.form
        if not form.sliceable:
            return contents.fingerprint(batch, None)
        rows = form.count(batch, piece.rows)
        return contents.fingerprint(batch, rows, form.paths)[: rows * piece.size // piece.rows]

    def _describe(self, source: Source, parts: Parts) -> None:
        name, argument = _NAMES[self._role]
        if isinstance(source, LoaderSamples):
            whole = f"{source.size:,}" if source.indices is not None else f"at most the first {SCAN:,}"
            origin = f"random samples of {whole} in " + (
                "the validation loader" if self._loader is None else f"`{argument}`"
            )
        else:
            origin = "samples in random batches that were trained on"
        self._state.card.facts[f"{self._user}: {name} data"] = f"{sum(map(count_of, parts)):,} {origin}"
