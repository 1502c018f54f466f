"""What every sample's visits add up to, in a few numbers for each that stay on the device."""

from typing import Any

import torch
from torch import Tensor

from lightning_vp.core.ranks import Ranks

#: At this loss a sample's own class gets a probability of 5%.
_POOR = 3.0


class Tally:
    """Each process adds its own visits. It takes 36 bytes a sample.

    Attributes:
        sums: four rows: the visits, their losses, their margins, and how many of them had a poor loss.
        ends: the losses of the first and of the last visit.
        times: when those were, the first negated, so that the largest counts in both.
    """

    def __init__(self, size: int, device: torch.device) -> None:
        self.size = size  # one more column takes the visits that do not count
        self.sums = torch.zeros(4, size + 1, dtype=torch.float32, device=device)
        self.ends = torch.zeros(2, size + 1, dtype=torch.float32, device=device)
        self.times = torch.full((2, size + 1), -(2**31), dtype=torch.int32, device=device)
        self._labels = torch.full((size + 1,), -1, dtype=torch.int32, device=device)
        self._labelled = torch.zeros(2, dtype=torch.int64, device=device)  # visits, and those with another label

    def add(
        self, indices: Tensor, times: Tensor, losses: Tensor, weights: Tensor, margins: Tensor | None, labels: Any
    ) -> None:
        """Add batches, given as (batch, row). One without any finite loss says nothing about its samples."""
        finite, counted = losses.isfinite(), weights != 0
        counted = (counted & (finite & counted).any(1, keepdim=True)).flatten()
        indices, times = torch.where(counted, indices.flatten(), self.size), times.expand_as(losses).flatten()
        losses = torch.where(finite, losses, torch.inf).flatten()
        margins = losses * torch.nan if margins is None else torch.where(finite, margins, -torch.inf).flatten()
        self.sums.index_add_(
            1, indices, torch.stack([torch.ones_like(losses), losses, margins, losses.gt(_POOR).float()])
        )
        for end, latest, time in zip(self.ends, self.times, (-times, times), strict=True):
            latest.scatter_reduce_(0, indices, time, "amax")
            end.scatter_(0, torch.where(latest.gather(0, indices) == time, indices, self.size), losses)
        if labels is not None:
            labels = labels.flatten().int()
            self._labels.scatter_(0, torch.where(self._labels.gather(0, indices) < 0, indices, self.size), labels)
            self._labelled += torch.stack([counted, counted & (self._labels.gather(0, indices) != labels)]).sum(1)

    def labels_wander(self) -> bool:
        """Say whether an index's label changes between visits about as if the index meant nothing."""
        known = self._labels[:-1].cpu()
        counts, (visits, changes) = known[known >= 0].bincount(), self._labelled.tolist()
        chance = 1 - float((counts / counts.sum()).square().sum())
        return changes >= 8 and changes > chance / 2 * (visits - int(counts.sum()))

    def pool(self, ranks: Ranks) -> Tensor:
        """Return all processes' `sums`, `ends` and labels as seven rows. The first process keeps the sums."""
        if ranks.size > 1:
            latest = ranks.max(self.times.clone())
            self.ends, self.times = ranks.max(torch.where(self.times == latest, self.ends, -torch.inf)), latest
        pooled = torch.cat([ranks.sum(self.sums), self.ends, ranks.max(self._labels.clone())[None].float()])[:, :-1]
        if ranks.rank:
            self.sums.zero_()
        return pooled

    def state_dict(self) -> dict[str, Tensor]:
        """Return this process's part. The labels are the user's data, and stay out."""
        return {name: getattr(self, name).to("cpu", copy=True) for name in ("sums", "ends", "times")}

    def load_state_dict(self, state: dict[str, Tensor], ranks: Ranks) -> None:
        """Continue from the first process's `state_dict`."""
        for name in state.keys() - ({"sums"} if ranks.rank else set()):
            getattr(self, name).copy_(state[name])
