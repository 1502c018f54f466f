"""Compares samples by their contents: whether held-out data is held out, and whether training data comes again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_vp.core.ranks import Ranks
from lightning_vp.probing import contents, loaders
from lightning_vp.probing.loader_samples import LoaderSamples
from lightning_vp.probing.pieces import Piece
from lightning_vp.probing.sources import TrainingBatches
from lightning_vp.reporting.run_card import RunCard

#: Comparing is not free, so the next comparison waits until training has shown this many times as many rows.
_GROWTH = 1.1


@dataclass
class _Finding:
    prints: list[Tensor] = field(default_factory=list)
    compared: int = -1
    share: float = 0.0
    leak: bool = False
    whole: bool = False
    said: bool = False


class Leaks:
    """Compares each held-out sample with what has been trained on so far, and with any `train_data`.

    Until a leak shows, the model has not seen the copies, so what was logged before it is right.
    """

    def __init__(
        self,
        train: TrainingBatches,
        ranks: Ranks,
        card: RunCard,
        loader: Any,
        indices: Callable[[], Sequence[int] | None],
    ) -> None:
        self._train, self._ranks, self._card, self._train_loader, self._indices = train, ranks, card, loader, indices
        self._findings: dict[LoaderSamples, _Finding] = {}
        self._given: list[Tensor] = []
        self._transformed: bool | None = None

    def add(self, source: LoaderSamples, role: str, prints: list[Tensor]) -> None:
        """Take the fingerprints of a subset. Of each source's subsets the largest is kept."""
        prints = self._everyones(prints)
        if role == "train":
            self._given = max(self._given, prints, key=_rows)
        else:
            if source not in self._findings:
                self._findings[source] = self._by_index(source)
            self._findings[source].prints = max(self._findings[source].prints, prints, key=_rows)
        for finding in self._findings.values():
            finding.compared = -1

    def _everyones(self, prints: list[Tensor]) -> list[Tensor]:
        return [x for theirs in self._ranks.gather(contents.joined(prints)) for x in theirs]

    def _by_index(self, source: LoaderSamples) -> _Finding:
        """Find copies that augmentation would hide, where both loaders address one data set."""
        trained, share = self._indices(), 0.0
        if trained is not None and source.indices is not None:
            share = loaders.shared_share(source.loader, source.indices, self._train_loader, trained)
        share = min(self._ranks.gather(share))
        leak = share >= contents.NEGLIGIBLE and all(self._ranks.gather(source.follows_its_indices()))
        return _Finding(share=share * leak, leak=leak, whole=leak)

    def found(self, source: object, last: bool = False) -> bool:
        """Say whether a source is known to hold training samples. With `last`, no more training rows will come."""
        if not isinstance(source, LoaderSamples) or (finding := self._findings.get(source)) is None:
            return False
        train = self._train
        last = last or finding.whole or (train.watching and not train.noting)
        due = train.noted_batches > finding.compared and (last or train.noted_batches >= _GROWTH * finding.compared)
        if due and not finding.whole:
            finding.compared = train.noted_batches
            for side in (self._everyones(train.noted), self._given):
                overlap = contents.overlap(finding.prints, side)
                if overlap.leak:
                    finding.share, finding.leak = max(finding.share, overlap.share), True
        if finding.leak and not finding.said and (last or finding.share == 1):
            finding.said = True
            exact = finding.whole or finding.share == 1 or train.noted_all
            self._card.omit(
                f"The held-out data shares samples with the training set: {'' if exact else 'at least '}"
                f"{finding.share:.0%} of its rows are copies of training rows. The figures that need held-out data are "
                "left out. To get them, pass `heldout=` with samples that training never sees. If the step picks its "
                "rows from a batch, as by a mask, give it batches in which that picks the held-out rows."
            )
        return finding.leak

    def transformed(self, pieces: Sequence[Piece], size: int) -> bool:
        """Say whether a later epoch's batches hold rows that the first did not, as under augmentation.

        Args:
            size: that of the training set. After a resume the first epoch may have shown only a part of it.
        """
        train = self._train
        if self._transformed is None and all(self._ranks.gather(train.renewed and bool(pieces))):
            sides = [contents.fingerprint(piece.data, piece.rows) for piece in pieces[:8]], train.noted
            now, first = (torch.cat(self._everyones(side)).sum(1) for side in sides)
            noted = min(len(first) / max(sum(self._ranks.gather(train.rows)), size), 1)
            expected = 0.8 * noted * len(now)  # some rows are left over in each epoch
            self._transformed = bool(torch.isin(now, first).sum() < expected - 3 * (expected * (1 - noted)) ** 0.5)
        return bool(self._transformed)

    def share(self, source: object) -> float:
        """Return the share of a source's rows that have been found to be copies, if that is a leak."""
        finding = self._findings.get(source) if isinstance(source, LoaderSamples) else None
        return finding.share if finding and finding.leak else 0.0

    def settle(self) -> None:
        """Make the last comparison, and report any leak."""
        for source in self._findings:
            self.found(source, last=True)


def _rows(prints: list[Tensor]) -> int:
    return sum(map(len, prints))
