"""The loss and the data that one callback measures with."""

import math
from typing import TYPE_CHECKING

from torch import Tensor

from lightning_vp.callbacks.meter import SetupError
from lightning_vp.probing import contents
from lightning_vp.probing.passes import Passes
from lightning_vp.probing.pieces import Piece, count_of
from lightning_vp.probing.sources import SCAN, LoaderSamples, Parts, Source
from lightning_vp.probing.withheld import Withheld

if TYPE_CHECKING:
    from lightning_vp.callbacks.base import Diagnostic
    from lightning_vp.callbacks.trajectory import Trajectory

LOSS_FN_REMEDY = (
    "If each sample has a loss of its own, pass those to get them: "
    "loss_fn=lambda module, batch: F.cross_entropy(module(batch[0]), batch[1], reduction='none')."
)
_NAMES = {"heldout": ("held-out", "heldout"), "train": ("training", "train_data")}


class Sample:
    """A random subset of the held-out or the training data. It is empty while that data is absent or unusable.

    A default loader that cannot be used costs the figures that need it. One that the user passed is an error.

    Args:
        parts: more than one are for gradients, in the modes of training.
        urgent: do not wait for the validation loop to show the data, if it can be read safely before.
    """

    def __init__(
        self,
        callback: "Diagnostic",
        trajectory: "Trajectory",
        role: str,
        default_count: int,
        parts: int = 1,
        urgent: bool = False,
    ) -> None:
        self._trajectory, self._role, self._parts, self._user = trajectory, role, parts, callback.kind
        self._probe = trajectory.probe(callback)
        self._loader = callback.heldout if role == "heldout" else callback.train_data
        self._count = (callback.heldout_samples if role == "heldout" else callback.train_samples) or default_count
        self._urgent = urgent or bool(trajectory.fit.monitors)
        self._usable = True
        if (source := self._source) is None:
            trajectory.card.omit(
                "There is no held-out data, so the figures that need it are left out. To get them, give the fit a "
                "validation loader, or pass `heldout=`."
            )
        else:
            source.reserve(self._count)
        self._expected = self.size or self._count

    @property
    def _source(self) -> Source | None:
        return self._trajectory.data.source(self._role, self._loader) if self._usable else None

    @property
    def possible(self) -> bool:
        """Whether it has samples, or may have later."""
        return (source := self._source) is not None and not self._trajectory.fit.leaks.found(source)

    @property
    def full(self) -> bool:
        """Whether it has stopped growing. The training sample is gathered during an epoch."""
        train = self._trajectory.data.train
        return self._source is not train or train.complete or self.size >= self._count

    @property
    def population(self) -> float:
        """How many samples it was drawn from."""
        source, data = self._source, self._trajectory.data
        if isinstance(source, LoaderSamples):
            return len(source.indices) if source.indices else math.inf
        return sum(self._trajectory.ranks.gather(data.train.rows))

    @property
    def parts(self) -> Parts:
        """The disjoint parts of the subset, each as batches."""
        trajectory, source = self._trajectory, self._source
        if source is None or self._probe.refusal or trajectory.fit.stage.batch_index is None:
            return []
        if isinstance(source, LoaderSamples) and (self._urgent or trajectory.fit.finishing):
            source.stop_waiting()
        key = id(self._loader), self._role, self._probe, self._count, self._parts
        if trajectory.subsets.get(key, (None,))[:2] != (source, source.version):
            trajectory.subsets[key] = source, source.version, self._select(source)
        parts = trajectory.subsets[key][2]
        self._describe(source, parts)
        return [] if self._role == "heldout" and trajectory.fit.leaks.found(source) else parts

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
        data = self._trajectory.data
        rows = data.form.rows * self._trajectory.ranks.size
        expected = min(
            self._expected, data.updates_per_epoch * data.update_size if self._source is data.train else math.inf
        )
        return math.ceil(expected / rows) if self.possible else 0

    @property
    def steps(self) -> float:
        """That size, in updates."""
        return self.batches / self._trajectory.trainer.accumulate_grad_batches

    def _select(self, source: Source) -> Parts:
        if not isinstance(source, LoaderSamples):
            return source.select(self._count, self._parts)
        trajectory, (name, argument) = self._trajectory, _NAMES[self._role]
        try:
            with trajectory.ranks.together():
                for multiple in (1, 2, 4):  # the step may give no loss for some batches
                    parts = source.select(multiple * self._count, self._parts)
                    if not parts:
                        if source.passes_by and not trajectory.fit.finishing:
                            return []
                        raise ValueError("the validation loop has not run" if source.passes_by else "it has no samples")
                    usable = self._usable_parts(source, parts)
                    if len(usable) == len(parts):
                        break
                if not usable:
                    raise ValueError("the step gives no loss for its batches")
                return usable
        except Withheld:
            raise
        except Exception as error:
            cause = f"The loss cannot be computed on the {name} data ({type(error).__name__}: {error})."
            remedy = f"Pass `{argument}=` a loader of its own whose batches look like the training batches"
            if self._loader is not None and not trajectory.fit.trained:
                raise SetupError(f"{cause} {remedy}, or a `loss_fn`.") from error
            trajectory.card.omit(f"{cause} The figures that need it are left out. {remedy}.")
            self._usable = False
            return []

    def _usable_parts(self, source: LoaderSamples, parts: Parts) -> Parts:
        """Leave out the batches that the step does not take, and hand the contents of all to the check for leaks."""
        trajectory, pieces = self._trajectory, [piece for part in parts for piece in part]
        with trajectory.trial(self._probe, train=self._parts > 1) as passes:
            passes.placed(pieces[0])
            prints = [self._fingerprint(passes, piece) for piece in pieces if piece.size]
            by_shape = {piece.sizes: piece for piece in reversed(pieces)}
            errors = {}
            for piece in pieces if self._parts > 1 else by_shape.values():
                try:
                    with trajectory.ranks.together():
                        passes.mean_loss(piece)
                except Withheld:
                    raise
                except Exception as error:  # a step that needs full batches refuses the remainder
                    errors[piece.sizes] = error
            lossless = set().union(*trajectory.ranks.gather(passes.lossless))
        if len(errors) == len(by_shape):
            raise next(iter(errors.values()))
        trajectory.fit.leaks.add(source, self._role, prints)
        kept = [[piece for piece in part if piece.sizes not in errors and piece.key not in lossless] for part in parts]
        return list(filter(None, kept))

    def _fingerprint(self, passes: Passes, piece: Piece) -> Tensor:
        batch = self._trajectory.trainer.precision_plugin.convert_input(passes.transferred(piece))
        form = self._trajectory.data.form
        if not form.sliceable:
            return contents.fingerprint(batch, None)
        rows = form.count(batch, piece.rows)
        return contents.fingerprint(batch, rows)[: rows * piece.size // piece.rows]

    def _describe(self, source: Source, parts: Parts) -> None:
        name, argument = _NAMES[self._role]
        if isinstance(source, LoaderSamples):
            whole = f"{len(source.indices):,}" if source.indices is not None else f"at most the first {SCAN:,}"
            origin = f"random samples of {whole} in " + (
                "the validation loader" if self._loader is None else f"`{argument}`"
            )
        else:
            origin = "samples in random batches that were trained on"
        self._trajectory.card.facts[f"{self._user}: {name} data"] = f"{sum(map(count_of, parts)):,} {origin}"


def note_if_unsplit(trajectory: "Trajectory", callback: "Diagnostic") -> None:
    """Say, once, which figures are lost because the loss cannot be split by sample."""
    recipe = (probe := trajectory.probe(callback)).recipe
    if recipe.method is None and recipe.obstacle:
        trajectory.note_limit(
            probe,
            f"The loss cannot be split by sample: {recipe.obstacle}. Abnormality, the held-out variance, the gradient "
            f"decomposition, the noise scale and the bound are left out. {LOSS_FN_REMEDY}",
        )
