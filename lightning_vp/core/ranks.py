"""Collectives over the processes of a fit, arranged so that one process's error cannot hang the others."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


class PeerError(RuntimeError):
    """Another process failed in work that all of them do together."""


class Ranks:
    """The processes of a fit. With one process every collective is the identity."""

    def __init__(self, rank: int = 0, size: int = 1, device: torch.device | None = None) -> None:
        self.rank = rank
        self.size = size
        self._device = device
        self._depth = 0
        self._announced: BaseException | None = None

    @contextmanager
    def together(self) -> Iterator[None]:
        """Run a block that raises on every process or on none.

        Inside it, each collective starts with a roll call. A process that fails answers the next roll call with its
        error, where the others would have waited for it.
        """
        if self.size == 1:
            yield
            return
        self._depth += 1
        try:
            yield
            self.roll_call(leaving=True)
        except Exception as error:
            if error is not self._announced:
                self._errors(f"{type(error).__name__}: {error}")
                self._announced = error
            raise
        finally:
            self._depth -= 1

    def all_know(self, error: BaseException) -> bool:
        """Say whether `error` was raised on every process, as it is by `together`."""
        return self.size == 1 or error is self._announced

    def sum(self, local: Tensor) -> Tensor:
        """Return the sum over processes. `local` may be overwritten."""
        return self._reduce(local, "SUM")

    def max(self, local: Tensor) -> Tensor:
        """Return the maximum over processes. `local` may be overwritten."""
        return self._reduce(local, "MAX")

    def gather(self, local: T) -> list[T]:
        """Return every process's picklable value, by rank."""
        if self.size == 1:
            return [local]
        self.roll_call()
        return self._all_gather(local)

    def _reduce(self, local: Tensor, operation: str) -> Tensor:
        if self.size > 1:
            self.roll_call()
            reduced = local.to(self._device).contiguous()  # NCCL takes nothing from the host
            dist.all_reduce(reduced, getattr(dist.ReduceOp, operation))
            local = reduced.to(local.device)
        return local

    def _all_gather(self, local: Any) -> list[Any]:
        gathered: list[Any] = [None] * self.size
        with torch.no_grad():
            dist.all_gather_object(gathered, local)
        return gathered

    def _errors(self, own: str | None, place: int = 0) -> list[str]:
        """Return what has gone wrong on any process. If nothing has, that costs three numbers."""
        marks = torch.tensor([own is not None, place, -place], device=self._device)
        dist.all_reduce(marks, dist.ReduceOp.MAX)
        failed, highest, minus_lowest = marks.tolist()
        if failed:
            return [f"rank {rank} raised {error}" for rank, error in enumerate(self._all_gather(own)) if error]
        return ["the ranks made different calls, and all must make the same"] * (highest != -minus_lowest)

    def roll_call(self, leaving: bool = False) -> None:
        """Inside `together`, raise if another process has failed, or is leaving the block while this one is not."""
        if self._depth and (errors := self._errors(None, self._depth * leaving)):
            self._announced = PeerError(errors[0])
            raise self._announced
