"""Tells from their contents whether held-out samples are among those that were trained on."""

import math
import zlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_vp.core.randomness import generator_for
from lightning_vp.probing import batches

#: A wide row of floats is told apart by its first columns and by every seventh of the others.
_DENSE, _STRIDE = 128, 7
#: A smaller share than this biases a gap by less than it, and public data sets have such duplicates.
NEGLIGIBLE = 0.01
_CRITICAL_Z = 3.5
_COLUMNS = 8


@lru_cache(maxsize=64)
def _multipliers(count: int, device: torch.device) -> Tensor:
    """Return odd numbers that look random. A longer list begins with the shorter, so padding with 0 adds nothing."""
    return (torch.randint(-(2**62), 2**62, (count,), generator=generator_for("contents")) * 2 + 1).to(device)


def _hashed(rows: Tensor) -> Tensor:
    if rows.is_floating_point() or rows.is_complex():
        if rows.shape[1] > 2 * _DENSE:
            rows = torch.cat([rows[:, :_DENSE], rows[:, _DENSE::_STRIDE]], dim=1)
        rows = (rows.real if rows.is_complex() else rows).float().view(torch.int32)
    elif rows.dtype.is_signed:
        rows = rows.clamp(min=0)  # negative labels are padding
    return (rows * _multipliers(1 << rows.shape[1].bit_length(), rows.device)[: rows.shape[1]]).sum(1)


def _mixed(first: Tensor, second: Tensor) -> Tensor:
    return first * 0x2545F4914F6CDD1D + second


def _numbers(leaf: Any) -> Tensor | None:
    """Return a leaf as a plain tensor. A list, or an array of texts, gives one number for each entry."""
    if isinstance(leaf, Tensor):
        return leaf.detach().as_subclass(Tensor) if leaf.layout == torch.strided and not leaf.is_nested else None
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
        return torch.from_numpy(leaf.copy())
    entries = np.atleast_1d(leaf).tolist() if isinstance(leaf, np.ndarray) else leaf
    if batches.leaves(entries):
        return torch.stack([fingerprint(entry, None).sum().cpu() for entry in entries])
    return torch.tensor([zlib.crc32(repr(entry).encode()) for entry in entries])


def fingerprint(batch: Any, rows: int | None, paths: Collection[batches.Path] | None = None) -> Tensor:
    """Return two numbers for each row, or for the batch as a whole, that are equal only for equal contents.

    The first covers the inputs. The second covers fields with one value a row: a label, or perhaps only an index.
    Nothing is read on the host.

    Args:
        paths: for held-out rows, the fields that training batches have. Some of the inputs' values are then added.
    """
    fields = {path: leaf for path, leaf in batches.leaves(batch, rows).items() if paths is None or path in paths}
    found = {path: x for path, leaf in fields.items() if (x := _numbers(leaf)) is not None}
    masks = {
        x.shape: x for path, x in found.items() if path and x.ndim > 1 and str(path[-1]).endswith("attention_mask")
    }
    device = next((x.device for x in found.values() if not x.is_cpu), torch.device("cpu"))
    hashes: tuple[list[Tensor], list[Tensor]] = [], []
    values = None
    for x in found.values():
        axis = batches.row_axis(x, rows) if rows and rows > 1 else None
        if not x.numel() or (axis is None and rows and rows > 1):
            continue
        narrow = bool(rows) and x.numel() == rows and x.dtype != torch.bool
        x = x * masks[x.shape].to(x) if x.shape in masks else x
        table = (x.movedim(axis, 0) if axis else x).reshape(rows or 1, -1)
        hashes[narrow].append(_hashed(table).to(device, non_blocking=True))
        if paths is not None and values is None and not narrow and x.is_floating_point():
            columns = [(2 * k + 1) * table.shape[1] // (2 * _COLUMNS) for k in range(_COLUMNS)]
            values = table[:, columns].float().view(torch.int32).to(device, torch.int64)
    sums = [reduce(_mixed, x or [torch.zeros(rows or 1, dtype=torch.int64, device=device)]) for x in hashes]
    if paths is None:
        return torch.stack(sums, dim=1)
    return torch.column_stack([*sums, sums[0].new_zeros(rows or 1, _COLUMNS) if values is None else values])


def _is_continuous(prints: Tensor) -> bool:
    """Say whether the inputs take so many values that no two rows can be equal by chance."""
    rows = len(prints[:, 0].unique())
    varied = sum(len(column.unique()) >= min(rows / 2, 100) for column in prints[:, 2:].T)
    return rows >= 20 and 2 * varied >= _COLUMNS


def joined(prints: Sequence[Tensor]) -> list[Tensor]:
    """Return `fingerprint`s as one tensor on the host, or none."""
    return [torch.cat([part.to(prints[0].device) for part in prints]).cpu()] if prints else []


@dataclass(frozen=True)
class Overlap:
    """The share of held-out rows that are among the training rows, and whether chance cannot explain it."""

    share: float
    leak: bool


def overlap(heldout: Sequence[Tensor], train: Sequence[Tensor]) -> Overlap:
    """Compare two sets of `fingerprint`s.

    Rows of few possible values meet by chance. A fresh row is then in the training set about as often as a training row
    is there twice, and no more often than the repeats among the held-out rows imply.
    """
    if not (heldout and train):
        return Overlap(0.0, False)
    ours, theirs = *joined(heldout), *joined(train)
    if _is_continuous(ours):
        share = torch.isin(ours[:, 0], theirs[:, 0]).double().mean().item()
        if torch.isin(ours[:, :2].sum(1), theirs[:, :2].sum(1)).double().mean() >= NEGLIGIBLE:  # labels and all
            return Overlap(share, True)
    # Values that never repeat beside the inputs are indices or names, which a copy need not share.
    labelled = len(theirs[:, 0].unique()) == 1 or 2 * len(theirs[:, 1].unique()) <= len(theirs)
    ours, theirs = (x[:, :2].sum(1) if labelled else x[:, 0] for x in (ours, theirs))
    known, counts = theirs.unique(return_counts=True)
    held_counts = ours.unique(return_counts=True)[1]
    matched, size = int(torch.isin(ours, known).sum()), len(ours)
    pairs = int((held_counts * (held_counts - 1)).sum()) // 2
    repeated = float(counts[counts > 1].sum() / len(theirs)) if len(known) > 1 else 0.0
    chance = min(repeated, len(known) * (pairs + 2 * math.sqrt(pairs) + 1) / max(math.comb(size, 2), 1))
    share = matched / size
    if known.tolist() == [0] or share - chance < NEGLIGIBLE:  # 0 stands for a batch with nothing to compare
        return Overlap(share, False)
    if not pairs and not repeated:
        across = size * len(theirs) / math.comb(size + len(theirs), 2)  # the share of all pairs that join the sets
        return Overlap(share, matched == size or across**matched < 0.01)
    pooled = (matched + chance * len(theirs)) / (size + len(theirs))
    return Overlap(share, (share - chance) ** 2 > _CRITICAL_Z**2 * pooled * (1 - pooled) * (1 / size + 2 / len(theirs)))
