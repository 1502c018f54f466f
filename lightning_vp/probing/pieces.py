"""The batches that probes run on, lined up over processes so that all make the same passes."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lightning_vp.core.ranks import Ranks
from lightning_vp.probing import batches


@dataclass(frozen=True)
class Piece:
    """This process's part of one probe batch.

    Attributes:
        rows: the rows in `data`.
        size: how many of the first rows count. The others are fillers, which keep the batch at a size that is needed.
        sizes: every process's `size`, by rank.
        key: what seeds the random streams of a pass over it.
        placed: whether the transfer hooks have run.
        stays: the paths of the tensors that those hooks left on the host.
        index: the `batch_idx` that training gave it, if the step is to see that one.
    """

    data: Any
    rows: int
    size: int
    sizes: tuple[int, ...] = ()
    key: tuple[object, ...] = ()
    placed: bool = True
    stays: frozenset[batches.Path] = frozenset()
    index: int | None = None

    @staticmethod
    def placed_by_trainer(batch: Any, rows: int, index: int | None = None) -> "Piece":
        """Wrap a batch on which the transfer hooks have run. It is not copied."""
        stays = frozenset(path for path, leaf in batches.leaves(batch).items() if torch.is_tensor(leaf) and leaf.is_cpu)
        return Piece(batch, rows, rows, stays=stays, index=index)

    def alone(self, *key: object) -> "Piece":
        """Return it as a whole probe batch, for passes that one process makes by itself."""
        return dataclasses.replace(self, sizes=(self.size,), key=key)

    @property
    def total(self) -> int:
        """The samples over all processes."""
        return sum(self.sizes)

    def on_host(self) -> "Piece":
        """Return it as a member of a sample, which outlives its update and takes none of the device's memory."""
        return dataclasses.replace(self, data=batches.clone(self.data, device=torch.device("cpu")), index=None)

    def taking(self, indices: Sequence[int], rows: int = 0) -> "Piece":
        """Return the rows at `indices`, for this process alone, repeated as fillers until there are `rows`."""
        size, order = len(indices), list(itertools.islice(itertools.cycle(indices or [0]), max(len(indices), rows)))
        data = batches.take(self.data, self.rows, order)
        return dataclasses.replace(self, data=data, rows=len(order), size=size, sizes=(size,))


def count_of(pieces: Iterable[Piece]) -> int:
    """Return the samples in `pieces` over all processes."""
    return sum(piece.total for piece in pieces)


def lined_up(local: Sequence[Piece], ranks: Ranks, *key: object) -> list[Piece]:
    """Pair each process's pieces with the others'. One that has no partner, or no rows, is left out."""
    slots = zip(*ranks.gather([(piece.size, piece.rows) for piece in local]), strict=False)
    return [
        dataclasses.replace(piece, sizes=tuple(size for size, _ in slot), key=(*key, number))
        for number, (piece, slot) in enumerate(zip(local, slots, strict=False))
        if all(rows for _, rows in slot)
    ]


def partition(pieces: Sequence[Piece], parts: int, ranks: Ranks, filled: bool = False) -> list[list[Piece]]:
    """Cut micro-batches into `parts` consecutive sub-batches of nearly equal size.

    Args:
        filled: keep every piece at its number of rows, for a step that needs full batches.
    """
    edges = list(itertools.accumulate((piece.size for piece in pieces), initial=0))
    cuts = [edges[-1] * part // parts for part in range(parts + 1)]
    if edges[-1] >= 4 * parts:  # a lone sample cut off a micro-batch would fail in BatchNorm
        cuts = [
            next((edge for edge in edges if abs(edge - cut) == 1), cut) if cut not in edges else cut for cut in cuts
        ]
    subbatches = []
    for part, (start, stop) in enumerate(itertools.pairwise(cuts)):
        spans = [
            (p, range(max(start - edge, 0), min(stop - edge, p.size))) for p, edge in zip(pieces, edges, strict=False)
        ]
        local = [p if len(span) == p.size else p.taking(span, p.rows * filled) for p, span in spans if span]
        subbatches.append(lined_up(local, ranks, "sub-batch", part))
    return subbatches


def paired(pieces: Sequence[Piece], pairs: int, ranks: Ranks, filled: bool = False) -> list[list[Piece]]:
    """Deal batches into pairs of sub-batches, so that each pair holds the two halves of the same batches."""
    halves = [partition([piece], 2, ranks, filled) for piece in pieces]
    sides = ([x for both in halves[pair::pairs] for x in both[side]] for pair in range(pairs) for side in (0, 1))
    return [lined_up(side, ranks, "sub-batch", part) for part, side in enumerate(sides)]


def halved(pieces: Sequence[Piece], ranks: Ranks) -> list[Piece]:
    """Cut each batch in two, unless it is tiny."""
    cut = (partition([x], 2, ranks) if min(x.sizes) > 1 else [[x]] for x in pieces)
    return lined_up([half for halves in cut for (half,) in halves], ranks, *pieces[0].key)
