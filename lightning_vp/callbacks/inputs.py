"""The loss and the data that one callback measures with."""

from typing import TYPE_CHECKING

from lightning_vp.callbacks.meter import SetupError
from lightning_vp.probing.batches import Piece, count_of
from lightning_vp.probing.sources import HELDOUT_SCAN, TRAIN_SCAN

if TYPE_CHECKING:
    from lightning_vp.callbacks.base import Diagnostic
    from lightning_vp.callbacks.trajectory import Trajectory

LOSS_FN_REMEDY = (
    "To get them, pass per-sample losses: "
    "loss_fn=lambda module, batch: F.cross_entropy(module(batch[0]), batch[1], reduction='none')."
)
_NAMES = {"heldout": ("held-out", "heldout", HELDOUT_SCAN), "train": ("training", "train_data", TRAIN_SCAN)}


class Sample:
    """A fixed random subset of the held-out or the training data. It is empty if that data is absent or unusable.

    A default loader that cannot be used costs the figures that need it. One that the user passed is an error.
    """

    def __init__(
        self, callback: "Diagnostic", trajectory: "Trajectory", role: str, default_count: int, parts: int = 1
    ) -> None:
        self._trajectory, self._role, self._parts = trajectory, role, parts
        self._probe = trajectory.probe(callback)
        self._loader = callback.heldout if role == "heldout" else callback.train_data
        self._count = (callback.heldout_samples if role == "heldout" else callback.train_samples) or default_count
        self._usable = self._try(callback.kind)

    @property
    def parts(self) -> list[list[Piece]]:
        """The disjoint parts of the subset, each as batches of the training size."""
        source = self._trajectory.data.source(self._role, self._loader) if self._usable else None
        return source.select(self._count, self._trajectory.data.batch_size, self._parts) if source else []

    @property
    def pieces(self) -> list[Piece]:
        """The batches of a subset that has one part."""
        return self.parts[0] if self._usable else []

    @property
    def size(self) -> int:
        """The number of samples."""
        return sum(map(count_of, self.parts))

    @property
    def steps(self) -> float:
        """Its size, in updates."""
        return sum(map(len, self.parts)) / self._trajectory.trainer.accumulate_grad_batches

    def _try(self, user: str) -> bool:
        trajectory, (name, argument, scan) = self._trajectory, _NAMES[self._role]
        card, self._usable = trajectory.card, True
        try:
            with trajectory.ranks.together():
                source = trajectory.data.source(self._role, self._loader)
                if source is None:
                    card.omit(
                        "There is no held-out data, so the figures that need it are left out. To get them, give the "
                        "fit a validation loader, or pass `heldout=`."
                    )
                    return False
                piece = self.parts[0][0]
                if (self._probe, source) not in trajectory.tried:
                    with self._probe.open(0, train=False) as passes:
                        passes.mean_loss(piece)
                    trajectory.tried.add((self._probe, source))
        except Exception as error:
            cause = f"The loss cannot be computed on the {name} data ({type(error).__name__}: {error})."
            remedy = f"Pass `{argument}=` a loader whose batches look like the training batches, or a `loss_fn`."
            if self._loader is not None:
                raise SetupError(f"{cause} {remedy}") from error
            card.omit(f"{cause} The figures that need it are left out. {remedy}")
            return False
        origin = f"`{argument}`" if self._loader is not None else "the validation loader"
        if self._role == "train" and self._loader is None:
            origin = "the training loader"
        whole = f"{source.size:,}" if source.size is not None else f"at most the first {max(scan, self._count):,}"
        card.facts[f"{user}: {name} data"] = f"{self.size:,} random samples of {whole} in {origin}"
        if self._role == "heldout" and source.overlaps(trajectory.data.source("train")):
            card.omit(
                "The held-out data shares samples with the training set, so gaps and abnormality are understated."
            )
        return True


def note_if_unsplit(trajectory: "Trajectory", callback: "Diagnostic") -> None:
    """Say, once, which figures are lost because the loss cannot be split by sample."""
    recipe = trajectory.probe(callback).recipe
    if recipe.method is None and recipe.obstacle:
        trajectory.card.omit(
            f"The loss cannot be split by sample: {recipe.obstacle}. Abnormality, the held-out variance, the gradient "
            f"decomposition, the noise scale and the bound are left out. {LOSS_FN_REMEDY}"
        )
