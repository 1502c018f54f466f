"""What a source of samples is, and the one that keeps the batches that training got."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lightning_vp.core.ranks import Ranks
from lightning_vp.probing import batches, contents
from lightning_vp.probing.pieces import Piece, lined_up
from lightning_vp.probing.reservoir import BatchReservoir

#: The contents of training's first rows are noted up to either limit, which bounds the time and the memory.
_NOTED_BATCHES, _NOTED_ROWS = 5_000, 1_000_000
#: Batches of fewer bytes are noted several at a time, since the calls would cost more than the work.
_SMALL_BATCH, _NOTED_TOGETHER = 2**17, 32

Parts = list[list[Piece]]


@dataclass
class BatchForm:
    """What a training batch on one process is like.

    Attributes:
        count: counts a placed batch's rows.
        items: how many items of the data set make a full batch.
        rows: the rows in a full batch.
        volume: the numbers that it holds.
        size: their bytes.
        paths: its fields.
        always_full: whether training drops a short batch, so that the step may not take one.
        sliceable: whether the step runs on any selection of rows.
    """

    count: batches.RowCounter
    items: int
    rows: int
    volume: int
    size: int
    paths: Collection[batches.Path]
    always_full: bool
    sliceable: bool


class Source(ABC):
    """Random subsets of one set of samples, split over the processes and kept on the host.

    Attributes:
        wanted: the size of the largest subset that will be asked for.
        fixed: the largest size that the user has set, which is kept whatever memory it takes.
        room: the bytes that this process may keep for it.
        version: changes whenever a subset may have.
    """

    def __init__(self, form: BatchForm, ranks: Ranks, seed: int) -> None:
        self._form, self._ranks, self._seed = form, ranks, seed
        self.wanted = self.fixed = self.version = 0
        self.room = math.inf

    def reserve(self, count: int, fixed: bool) -> None:
        """Say that a subset of this size will be asked for."""
        self.wanted, self.fixed = max(self.wanted, count), max(self.fixed, count * fixed)

    @property
    def row_bytes(self) -> float:
        """The memory that one sample takes, as far as that is known."""
        return max(self._form.size / self._form.rows, 1)

    @property
    def weight(self) -> float:
        """The size of its samples over that of the first training batch's, or 1 if they are not much larger."""
        return 1.0

    @abstractmethod
    def look(self) -> None:
        """Agree with the other processes on how large its samples are now."""

    @abstractmethod
    def fitting(self, parts: int) -> float:
        """Return the most samples that a subset may have within `room`."""

    @abstractmethod
    def select(self, count: int, parts: int) -> Parts:
        """Return `count` random samples, or all that there are so far, as up to `parts` disjoint parts."""

    def _first(self, pieces: Sequence[Piece], count: int, parts: int) -> Parts:
        """Deal whole batches into parts, until they hold `count` samples."""
        totals = itertools.accumulate(piece.total for piece in pieces)
        chosen = pieces[: max(parts, sum(total < count for total in totals) + 1)]
        return [list(chosen[part::parts]) for part in range(min(parts, len(chosen)))]


class TrainingBatches(Source):
    """Copies of the batches that the Trainer handed to the step in one epoch. None of the user's data code is run.

    Attributes:
        watching: whether there is a fit to watch.
        noting: whether the contents of further batches will be noted, to compare held-out data with.
        noted_batches: how many have been.
        noted_all: whether those are a whole epoch's.
        rows: how many rows this process has had in the first epoch.
        complete: whether an epoch has been seen to its end.
        renewed: whether the sample is from a later epoch than the one that was noted.
    """

    def __init__(self, form: BatchForm, ranks: Ranks, seed: int) -> None:
        super().__init__(form, ranks, seed)
        self._reservoir = BatchReservoir(seed)
        self._filling: BatchReservoir | None = self._reservoir
        self._waiting: list[tuple[float, Piece]] = []
        self._trained: list[tuple[float, Piece]] = []
        self._before: Piece | None = None
        self._capacity, self._weighed = math.inf, (0, 1.0)
        self._by_row: list[Tensor] = []
        self._small: list[tuple[Any, int]] = []
        self._by_batch: list[Tensor] = []
        self.watching = self.noting = True
        self.rows, self.noted_batches, self.noted_all, self.complete, self.renewed = 0, 0, False, False, False

    @property
    def noted(self) -> list[Tensor]:
        """The fingerprints of the rows or, where a batch cannot be cut into rows, of the batches."""
        self._note_small_batches()
        return self._by_row if self._form.sliceable else self._by_batch

    def look(self) -> None:
        if self._weighed[0] != self.version:
            pieces = self._reservoir.pieces[:4]
            size = sum(batches.size_in_bytes(x.data) for x in pieces) / max(sum(x.rows for x in pieces), 1)
            self._weighed = self.version, max(self._ranks.gather(size / self.row_bytes))

    @property
    def weight(self) -> float:
        return self._weighed[1] if self._weighed[1] > 2 else 1.0  # they may have grown since the first batch

    def fitting(self, parts: int) -> float:
        return self.room / 2 / self.row_bytes * self._ranks.size  # the next epoch's sample is gathered beside this one

    def stop(self) -> None:
        """Keep nothing more."""
        self._filling, self.watching, self.noting = None, False, False

    @property
    def collecting(self) -> bool:
        """Whether it needs to be offered every batch."""
        return self._filling is not None

    def offer(self, batch: Any, rows: int, before_reading: Callable[[], None]) -> None:
        """Consider a batch that is about to be trained on."""
        assert self._filling is not None
        key = self._filling.draw(self._capacity)
        if key is not None:
            before_reading()
        self.rows += 0 if self.complete else rows
        if self.noting:
            self.noted_batches += 1
            most = min(_NOTED_BATCHES, _NOTED_ROWS / (self._form.rows * self._ranks.size))
            self.noting = self.noted_batches < most
            if rows and self._form.sliceable and self._form.size < _SMALL_BATCH and math.isfinite(self._capacity):
                self._small.append((batches.clone(batch), rows))
                if len(self._small) == _NOTED_TOGETHER or not self.noting:
                    self._note_small_batches()
            elif rows and self._form.sliceable:
                self._by_row.append(contents.fingerprint(batch, rows))
            if rows and (math.isinf(self._capacity) or not self._form.sliceable):  # the first update will tell
                self._by_batch.append(contents.fingerprint(batch, None))
        self._waiting = [] if key is None else [(key, self._copy(Piece.placed_by_trainer(batch, rows)))]

    def _note_small_batches(self) -> None:
        small, self._small = self._small, []
        with suppress(ValueError):  # they may differ in shape
            small = [(batches.concatenate(small), sum(rows for _, rows in small))] if len(small) > 2 else small
        self._by_row += itertools.starmap(contents.fingerprint, small)

    def _copy(self, piece: Piece) -> Piece:
        """Return a batch on the host, or as much of it as there is room for."""
        most = max(self.fitting(1) / 2, self.fixed) / self._ranks.size
        cut = self._form.sliceable and math.isfinite(self._capacity) and piece.rows > most
        return (piece.taking(range(max(int(most), 2))) if cut else piece).on_host()

    def earlier_batch(self, like: Piece) -> Piece | None:
        """Return a batch of the same size that was trained on, but not just before the current one."""
        pieces = [piece for piece in self._reservoir.pieces if piece is not self._before]
        found = next((piece for piece in pieces if piece.rows == like.rows), None)
        return found.alone("earlier") if all(self._ranks.gather(found is not None)) and found else None

    def after_batch(self, had_loss: bool, updated: bool) -> None:
        """Admit the batches of an update once it has been made."""
        self._trained += self._waiting * had_loss
        self._before = self._waiting[0][1] if self._waiting else None
        self._waiting = []
        if updated and self._filling is not None:
            first = math.isinf(self._capacity)
            self._capacity = math.ceil(self.wanted / (self._form.rows * self._ranks.size)) + 2
            for key, piece in self._trained:
                piece = self._copy(piece) if first else piece  # only now is it known whether a batch can be cut
                self._filling.add(key, piece, self._capacity)
                self._filling.trim(self.room / 2, self.fixed / self._ranks.size)
            self.version += self._filling is self._reservoir  # on every process, whichever of them kept a batch
            self._trained = []

    def end_epoch(self, again: bool, whole: bool) -> None:
        """Put the epoch's sample into use. With `again`, gather another in the next."""
        if self._filling is not None and self._filling.pieces:
            self.renewed = self._filling is not self._reservoir
            self.version += self.renewed
            self.noted_all |= self.noting and whole
            self._reservoir, self._filling, self.complete, self.noting = self._filling, None, True, False
        if again and self.watching and self._filling is None:
            self._filling = BatchReservoir(self._seed)

    def select(self, count: int, parts: int) -> Parts:
        chosen = self._first(lined_up(self._reservoir.pieces, self._ranks, "train"), count, 1)
        pieces = chosen[0] if chosen else []
        if len(pieces) == 1 and self._form.sliceable and pieces[0].total > count:
            few = range(min(max(count // self._ranks.size, 2), *pieces[0].sizes))
            pieces = lined_up([pieces[0].taking(few)], self._ranks, "train")
        return [pieces[part::parts] for part in range(min(parts, len(pieces)))]
