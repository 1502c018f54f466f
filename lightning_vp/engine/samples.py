"""The samples that one diagnostic measures with."""

import bisect
import itertools
import math
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from lightning_vp.core.budget import POINTS
from lightning_vp.engine.data import FitData
from lightning_vp.engine.guard import SetupError
from lightning_vp.engine.length import planned_steps
from lightning_vp.engine.prices import Prices
from lightning_vp.engine.probes import Probes
from lightning_vp.engine.settings import Settings
from lightning_vp.engine.state import FitState, Phase
from lightning_vp.probing import bounds, contents
from lightning_vp.probing.loader_samples import SCAN, Larger, LoaderSamples
from lightning_vp.probing.passes import Passes
from lightning_vp.probing.pieces import Piece, count_of
from lightning_vp.probing.probe import Probe
from lightning_vp.probing.sources import Parts, Source
from lightning_vp.probing.withheld import Withheld

#: No sample is smaller than the first. One that needs more gets up to the second, however large its items.
FEWEST, _FEW = 4, 16
#: How often a subset is made smaller because its samples have turned out larger.
_ATTEMPTS = 6
_AFTER_VALIDATION = "They start after the first validation. To have them sooner, pass `heldout=` a loader of its own"
_NAMES = {"heldout": ("held-out", "heldout"), "train": ("training", "train_data")}


@dataclass(frozen=True)
class Subsets:
    """What one trajectory's samples share. Those with equal settings get the same batches, and so share passes."""

    state: FitState
    data: FitData
    probes: Probes
    prices: Prices
    by_user: dict[str, list["Sample"]] = field(default_factory=dict)
    selected: dict[tuple[Any, ...], tuple[Any, ...]] = field(default_factory=dict)


class Sample:
    """A random subset of the held-out or the training data. It is empty while that data is absent or unusable.

    A default loader that cannot be used costs the figures that need it. One that the user passed is an error.

    Attributes:
        limit: the most samples that the budget allows, counted in samples of the training data's size.
    """

    def __init__(
        self,
        subsets: Subsets,
        settings: Settings,
        probe: Probe,
        role: str,
        count: int,
        parts: int,
        urgent: bool,
        least: int,
    ) -> None:
        self._state, self._data, self._subsets = subsets.state, subsets.data, subsets
        self._probe, self._role, self._parts, self._user = probe, role, parts, settings.name
        self._loader = settings.heldout if role == "heldout" else settings.train_data
        self._given = settings.heldout_samples if role == "heldout" else settings.train_samples
        self._asked, self._rigid = self._given or count, bool(urgent or self._given or settings.every_n_steps)
        self._rows = self._data.form.rows * self._state.ranks.size
        # A loss that does not split by sample may mean something else on a smaller batch.
        cuts = probe.recipe.method and self._data.form.sliceable
        self._fewest, self._least = FEWEST if cuts else self._rows * parts, least
        self._urgent = urgent or bool(self._state.monitors)
        self._usable = self._strict = True
        self._sizes: set[int] = set()
        self.limit = math.inf
        subsets.by_user.setdefault(settings.name, []).append(self)
        if (source := self._source) is None:
            self._state.card.omit(
                "There is no held-out data, so the figures that need it are left out. To get them, give the fit a "
                "validation loader, or pass `heldout=`."
            )
        else:
            source.look()
        if self._rigid:
            self.reserve()
            self.check()

    def reserve(self) -> None:
        """Have samples kept for it, at the present `limit`."""
        if source := self._source:
            source.reserve(self._count, fixed=bool(self._given))

    def check(self) -> None:
        """Read the sample now if a fault in it is an error, or if the budget has no say in it."""
        if self._rigid or self._loader is not None:
            _ = self.parts

    @property
    def _count(self) -> int:
        if self._given or (source := self._source) is None:
            return self._asked
        few = min(self._least, _FEW)
        paid = math.inf if self._rigid else max(max(self.limit, self._least) / source.weight, few)
        most = min(paid, source.fitting(self._parts))
        most = most // self._rows * self._rows if self._rows <= most < math.inf and most != self._least else most
        return int(min(self._asked, max(most, self._floor(source))))

    def _floor(self, source: Source) -> float:
        return max(self._fewest / source.weight, FEWEST, 2 * self._parts)

    @property
    def _population(self) -> float:
        source, data = self._source, self._data
        if isinstance(source, LoaderSamples):
            return source.known_size * (1 if source.indices is not None else self._state.ranks.size)
        return data.updates_per_epoch * data.update_size

    @property
    def shrunk(self) -> bool:
        """Whether the budget or the memory has made it smaller than it would be."""
        return self._count < min(self._asked, max(self._state.ranks.gather(self._population)))

    @property
    def full_size(self) -> int:
        """The `limit` from which the budget no longer cuts it."""
        source = self._source
        return 0 if source is None or self._rigid else math.ceil(self._asked * source.weight)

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
    def leaked(self) -> float:
        """The share of its rows that are known to be copies of training rows."""
        return self._data.leaks.share(self._source)

    @property
    def full(self) -> bool:
        """Whether it is drawn from enough data. The training sample is gathered during an epoch."""
        train = self._data.train
        if self._source is not train or train.complete:
            return True
        return min(self._state.ranks.gather(train.rows)) * self._state.ranks.size >= self._asked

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
        source.look()
        for attempt in itertools.count():
            self._strict = attempt < _ATTEMPTS
            key = id(self._loader), self._role, self._probe, self._parts, self._count
            with suppress(Larger):
                if selected.get(key, (None,))[:2] != (source, source.version):
                    selected[key] = source, source.version, self._part_of_a_larger(source, key) or self._select(source)
                break
        parts = selected[key][2]
        self._describe(source, parts)
        return [] if self._role == "heldout" and self._data.leaks.found(source) else list(map(list, parts))

    def _part_of_a_larger(self, source: Source, key: tuple[Any, ...]) -> Parts:
        """Return the first batches of a larger subset. Forget the smaller ones, which can share the next."""
        selected, count = self._subsets.selected, key[-1]
        if self._given or not isinstance(source, LoaderSamples):
            return []
        for other, (owner, version, parts) in list(selected.items()):
            if other[:-1] != key[:-1]:
                continue
            if (owner, version) != (source, source.version) or (other[-1] < count and not self._rigid):
                del selected[other]
            elif other[-1] > count and self._parts == len(parts) == 1:
                totals = list(itertools.accumulate(piece.total for piece in parts[0]))
                if count in totals or totals[-1] < count:
                    return [parts[0][: bisect.bisect_left(totals, count) + 1]]
        return []

    @property
    def pieces(self) -> list[Piece]:
        """The batches of a subset that has one part."""
        return next(iter(self.parts), [])

    @property
    def size(self) -> int:
        """The number of samples."""
        return sum(map(count_of, self.parts))

    @property
    def _expected(self) -> float:
        """Its size once it is full, in training batches."""
        source = self._source if self.possible else None
        return min(self._count, self._population) * source.weight / self._rows if source else 0.0

    @property
    def batches(self) -> int:
        """How many batches it is expected to have once it is full."""
        return math.ceil(self._expected)

    @property
    def steps(self) -> float:
        """A pass over it, as a multiple of a pass over one update's batches."""
        prices = self._subsets.prices
        calls = (self.batches - self._expected) * prices.call / prices.forward
        return self._expected / self._state.trainer.accumulate_grad_batches + calls

    @property
    def loading_cost(self) -> float:
        """What reading it and trying the step on it cost, in training steps."""
        if not isinstance(source := self._source, LoaderSamples):
            return 0.0
        prices, samples = self._subsets.prices, min(self._count, self._population) / self._state.ranks.size
        tried = self.steps * (1 if self._parts > 1 else min(1, 2 / max(self.batches, 1)))
        seconds = source.seconds[0] + samples * source.seconds[1] + 0.3e-3 * self.batches
        return prices.sandbox + tried * prices.forward + 4 * prices.call + seconds * prices.second

    @property
    def upkeep(self) -> tuple[Source | None, float]:
        """Its source, and what a measurement pays on average for that to follow the data from epoch to epoch."""
        source, data, seconds = self._source, self._data, 0.0
        planned = planned_steps(self._state.trainer) or sys.maxsize
        if isinstance(source, LoaderSamples) and source.indices:
            seconds = source.seconds[0] + source.loader.batch_sampler.batch_size * source.seconds[1]
        elif source is data.train:  # a reservoir copies some three times what it keeps
            rows = min(3 * self._count, self._population, planned * data.update_size) / self._state.ranks.size
            seconds = rows * (0.6e-9 * source.row_bytes + 60e-6 / data.form.rows)
        epochs = max(planned / data.updates_per_epoch, source is data.train)
        return source, min(1, epochs / POINTS) * seconds * self._subsets.prices.second

    def _select(self, source: Source) -> Parts:
        if not isinstance(source, LoaderSamples):
            return source.select(self._count, self._parts)
        name, argument = _NAMES[self._role]
        shrinks = self._strict and not self._given and self._count > self._floor(source)
        expected = source.row_bytes / self._state.ranks.size
        # A step that gives no loss for some batches has up to four times the count loaded.
        source.most_bytes = expected * min(source.fitting(self._parts), 5 * self._count) if shrinks else math.inf
        try:
            try:
                return self._tried(source, self._parts)
            except Exception as error:  # halves may be smaller than the step or the loader allows
                if self._parts == 1 or isinstance(error, Larger):
                    raise
            return self._tried(source, 1)
        except (Withheld, Larger):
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
                        self._state.card.facts["Held-out figures"] = _AFTER_VALIDATION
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
            passes.begin(pieces[0])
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
        self._sizes.add(sum(map(count_of, parts)))
        sizes = " to ".join(f"{size:,}" for size in sorted({min(self._sizes), max(self._sizes)}))
        self._state.card.facts[f"{self._user}: {name} data"] = f"{sizes} {origin}"
