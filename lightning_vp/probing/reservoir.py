"""Seeded random samples of batches that pass by once."""

import bisect
import dataclasses
import math
import random
from collections.abc import Callable

import torch
from torch import Tensor

from lightning_vp.core.randomness import generator_for
from lightning_vp.probing import batches
from lightning_vp.probing.pieces import Piece


class BatchReservoir:
    """Gives each batch a random key and keeps those with the smallest, so any first few of `pieces` are a sample too.

    Processes that share `seed` keep the batches of the same steps.
    """

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)
        self._keys: list[float] = []
        self._bar, self._bytes = 1.0, 0
        self.pieces: list[Piece] = []

    def draw(self, capacity: float) -> float | None:
        """Return the next batch's key if it is to be kept. Only then need it be copied."""
        key = self._random.random()
        return key if key < self._bar and (len(self._keys) < capacity or key < self._keys[-1]) else None

    def add(self, key: float, piece: Piece, capacity: float) -> None:
        """Keep a batch under the key that it drew."""
        place = bisect.bisect(self._keys, key)
        self._keys.insert(place, key)
        self.pieces.insert(place, piece)
        self._bytes += batches.size_in_bytes(piece.data)
        while len(self._keys) > capacity:
            self._drop_last()

    def trim(self, room: float, rows: float) -> None:
        """Drop batches until the rest take `room` bytes, but keep one, and at least so many `rows`."""
        while self._bytes > room and sum(piece.rows for piece in self.pieces[:-1]) >= max(rows, 1):
            self._bar = self._drop_last()

    def _drop_last(self) -> float:
        self._bytes -= batches.size_in_bytes(self.pieces.pop().data)
        return self._keys.pop()


class RowReservoir:
    """Keeps random rows, since held-out data is often sorted, or whole batches where those cannot be mixed.

    Args:
        spare: whether there is room for two batches more, in case some are short.
    """

    def __init__(self, count: int, seed: int, mixes: bool, spare: bool) -> None:
        self._spare = spare
        self._count, self._generator = count, generator_for(seed, "rows")
        self._whole, self._capacity = BatchReservoir(seed), math.inf
        self._rows: list[tuple[Piece, Tensor]] | None = [] if mixes else None
        self._bar = 1.0
        self.passed = 0

    def offer(self, rows: int, borrowed: Callable[[], Piece]) -> None:
        """Consider a batch. `borrowed` gives it uncopied."""
        if not rows:
            return
        if not self.passed:
            self._capacity = math.ceil(self._count / rows) + 2 * (self._count > 8 * rows or self._spare)
        self.passed += rows
        if (key := self._whole.draw(self._capacity)) is not None:
            self._whole.add(key, borrowed().on_host(), self._capacity)
        keys = torch.rand(rows, generator=self._generator, dtype=torch.float64)
        if self._rows is not None and (chosen := (keys < self._bar).nonzero()[:, 0].tolist()):
            self._rows.append((borrowed().taking(chosen).on_host(), keys[chosen]))
            if sum(len(keys) for _, keys in self._rows) >= 2 * self._count:
                self._merge()

    def _merge(self) -> None:
        assert self._rows
        keys = torch.cat([keys for _, keys in self._rows])
        try:
            joined = batches.concatenate([(piece.data, piece.rows) for piece, _ in self._rows])
        except ValueError:  # padded batches of different lengths cannot be mixed
            self._rows = None
            return
        best = keys.argsort()[: self._count]
        pool = dataclasses.replace(self._rows[0][0], data=joined, rows=len(keys))
        self._rows = [(pool.taking(best.tolist()), keys[best])]
        self._bar = keys[best[-1]].item() if len(best) == self._count else 1.0

    def result(self) -> Piece | list[Piece]:
        """Return the rows as one batch in random order, or else the whole batches."""
        if self._rows:
            self._merge()
        return self._rows[0][0] if self._rows else self._whole.pieces
