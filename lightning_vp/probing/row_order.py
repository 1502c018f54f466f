"""Checks that rows keep their places: from the sampler's indices to the batch, and from the batch to the loss."""

import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

from lightning_vp.probing import batches, contents
from lightning_vp.probing.graph_losses import Term, by_row

#: So many rows are noted at their first visit, and so many of their later visits are compared with that.
_NOTED, _COMPARED = 2048, 256
#: Rows out of place must have been expected to show so often, and may show in this share of that.
_TELLING, _STRAY = 16, 0.03


def _tables(batch: Any, rows: int) -> Iterator[Tensor]:
    """Yield each plain tensor of a batch as one line for each row, along every axis that may run over the rows."""
    for leaf in batches.leaves(batch).values():
        if isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_nested and leaf.numel():
            yield from (leaf.movedim(k, 0).reshape(rows, -1) for k, size in enumerate(leaf.shape[:2]) if size == rows)


def _is_rearranged(a: Tensor, b: Tensor) -> bool:
    first, second = (contents.fingerprint(x.float(), len(x)).sum(1).cpu() for x in (a, b))
    return not first.equal(second) and first.sort().values.equal(second.sort().values)


def _arrangements(table: Tensor) -> float:
    """Return the logarithm of the number of ways in which a table's lines can be ordered."""
    counts = contents.fingerprint(table, len(table)).sum(1).cpu().unique(return_counts=True)[1].tolist()
    return math.lgamma(len(table) + 1) - sum(math.lgamma(count + 1) for count in counts)


def support(terms: Sequence[Term], batch: Any, rows: int, time_major: bool) -> float:
    """Return -1 if the targets are a batch's in another order, or −ln of the chance that they are in its own."""
    moved = False
    for term in terms:
        if term.target is None:
            continue
        target = by_row(term.target[None], rows, time_major)[0]
        ignored = target == term.setting if term.kind == "cross-entropy" else torch.zeros_like(target, dtype=torch.bool)
        for table in _tables(batch, rows):
            width, table = table.shape[1], table.to(target.device)
            if width == 1 and target.is_floating_point() and term.shape == (rows,) != term.target.shape:
                own = table.long().clamp(0, target.shape[1] - 1)  # soft targets must give the row's class a share
                if own.eq(table).all() and target.gather(1, own).gt(target.amin(1, keepdim=True)).all():
                    return _arrangements(own)
            # The targets of a language model are its tokens, moved by one.
            for shift in range(1 + (width > 2)) if 0 <= width - target.shape[1] <= (width > 2) else ():
                given = table[:, shift : shift + target.shape[1]].to(target.dtype)
                taken, skipped = target[:, : given.shape[1]], ignored[:, : given.shape[1]]
                if ((given == taken) | skipped).all():
                    return _arrangements(taken)
                moved |= _is_rearranged(given, taken)
    return -moved


def fetches_in_bulk(dataset: Any) -> bool:
    """Say whether a data set's own code decides the order of a batch's items."""
    return fetches_in_bulk(dataset.dataset) if type(dataset) is Subset else bool(getattr(dataset, "__getitems__", None))


def identity(dataset: Any) -> tuple[Any, list[int]]:
    """Return the data set behind any `Subset`, and numbers that differ if its length or the choice from it does."""
    marks = [len(dataset)]
    while isinstance(dataset, Subset):
        marks.append(zlib.crc32(np.asarray(dataset.indices, dtype=np.int64).tobytes()))
        dataset = dataset.dataset
    return dataset, marks


def _signatures(batch: Any, rows: int) -> Tensor | None:
    """Return a number for each row of each of a batch's tensors. Padding with 0 or less adds nothing."""
    tables = (
        x.float().view(torch.int32) if x.is_floating_point() else x.long().clamp(min=0)
        for x in _tables(batch, rows)
        if not x.is_complex()
    )
    sums = [table.sum(1, dtype=table.dtype).long() for table in tables]  # a wider sum would copy the batch
    return torch.stack([x.to(sums[0].device, non_blocking=True) for x in sums], dim=1) if sums else None


class Revisits:
    """Shows that the user's data code keeps rows in the sampler's order, without running that code.

    If it does, some part of an index's row, such as its label, is the same again when the index comes in another batch.

    Args:
        trusted: the order needs no proof. It is doubted only if no part stays, as when a data set reshuffles itself.
    """

    def __init__(self, trusted: bool) -> None:
        self._trusted = trusted
        self._verdict: tuple[int, str | None] | None = None
        self._first: dict[int, tuple[int, Tensor, int]] = {}
        self._pairs: list[tuple[Tensor, int, Tensor, int]] = []

    def note(self, indices: Sequence[int], batch: Any) -> None:
        """Look at a batch before its step. Nothing is read on the host."""
        if len(self._pairs) >= _COMPARED:
            return
        places = tuple(map(int, indices))
        mark, known = hash(places), [(row, self._first[x]) for row, x in enumerate(places) if x in self._first]
        again = [(row, first) for row, first in known if self._trusted or first[0] != mark]
        fresh = len(self._first) < _NOTED and len(known) < len(places)
        if (again or fresh) and (now := _signatures(batch, len(places))) is not None:
            self._pairs += [(now, row, then, at) for row, (_, then, at) in again if then.shape[1] == now.shape[1]]
            for row, index in enumerate(places if fresh else ()):
                self._first.setdefault(index, (mark, now, row))

    def doubt(self) -> str | None:
        """Return "changed" if an index has stood for other rows, or "unproven". This waits for the device."""
        if self._verdict and self._verdict[0] == len(self._pairs):
            return self._verdict[1]
        self._verdict = len(self._pairs), self._judge()
        return self._verdict[1]

    def _judge(self) -> str | None:
        telling = changed = torch.zeros(1)
        if pairs := [x for x in self._pairs if x[0].shape[1] == self._pairs[0][0].shape[1]]:
            changed = torch.stack([now[row] != then[at] for now, row, then, at in pairs]).sum(0).cpu()
            telling = torch.stack([(now != now[row]).float().mean(0) for now, row, _, _ in pairs]).sum(0).cpu()
        told = telling >= _TELLING
        if self._trusted:
            return "changed" if told.any() and (changed > telling / 2)[told].all() else None
        return None if (changed <= _STRAY * telling)[told].any() else "unproven"
