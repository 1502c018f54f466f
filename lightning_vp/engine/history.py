"""Follows every training sample's losses through a fit, from training's own passes, and checks whose they are."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence, Sized
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from lightning_vp.core.ranks import Ranks
from lightning_vp.core.tally import Tally
from lightning_vp.engine.moment import Moment
from lightning_vp.probing import graph_losses, internals, loaders, row_order
from lightning_vp.probing.graph_losses import Term
from lightning_vp.probing.probe import Probe
from lightning_vp.probing.stage import Stage

MOST_SAMPLES = 2_000_000
#: The backlog is worked off at so many batches or numbers.
_BATCHES, _NUMBERS = 128, 1 << 18
#: The `row_order.support` that proves the order, and how many batches, or comparisons with the probe, may be tried.
_SUPPORT, _TRIES = 7, 16
_HAND_OVER = (
    'To get it, return {"loss": loss, "sample_losses": losses} from `training_step`, with one loss for each row of the '
    "batch, in the batch's order"
)
_UNREAD = (
    "the step's graph does not show each sample's loss, as with a loss written by hand, a compiled step or several "
    f"optimizers. {_HAND_OVER}"
)
_UNPROVEN = f"the rows of the step's loss were not shown to be those of its batch, in their order. {_HAND_OVER}"
_NO_INDICES = "the samples' indices are not known. They are for one `DataLoader` that batches a data set by index"
_NOT_ITEMS = (
    "the rows of a batch were not shown to be its items, in their order. With a `collate_fn`, `__getitems__` or "
    "transfer hook, that takes a second epoch of a shuffled loader, and one row for each item in the sampler's order"
)
_CHANGED = "an index does not stand for the same sample in every epoch. To get it, keep one data set in one order"


def _contained(method: Callable[..., None]) -> Callable[..., None]:
    """Let an error cost the table and nothing else. Its message is not kept, since it may quote a sample."""

    @functools.wraps(method)
    def contained(self: "History", *args: Any) -> None:
        if not self._obstacle:
            try:
                method(self, *args)
            except Exception as error:
                self._give_up(f"reading the losses raised {type(error).__name__}. {_HAND_OVER}")

    return contained


class History:
    """One for each fit. A step costs copies of two small tensors, and the rest is done for many steps at once.

    Attributes:
        kinds: the loss functions that were read.
        classifies: whether each loss is minus the logarithm of one probability.
    """

    def __init__(self, stage: Stage, ranks: Ranks) -> None:
        self._stage, self._trainer, self._ranks, self._obstacle = stage, stage.trainer, ranks, ""
        self._revisits = row_order.Revisits(trusted=True)
        self._tally: Tally | None = None
        self._saved: dict[str, Any] | None = None
        self._dataset: Any = None
        self._marks: list[int] = []
        self._epoch, self._time = -1, 0
        self._backlog: list[tuple[int, Sequence[int], list[Term]]] = []
        self._numbers = self._read = self._unread = self._looks = self._probes = 0
        self._support, self._idle = 0.0, _NO_INDICES  # the second says why nothing has been read
        self._handed = self._time_major = self._proven = False
        # Of the current batch: its indices, a copy if it is to be checked, its losses by the probe and in each order.
        self._indices: Sequence[int] | None = None
        self._kept: Any = None
        self._probed: Tensor | None = None
        self._losses: dict[bool, Tensor] = {}
        self._unseen = True
        # The products of training's losses and the probe's, their degrees of freedom, and the probe's method.
        self._products, self._freedom, self._method = np.zeros((2, 2)), 0, ""
        self.kinds: set[str] = set()
        self.classifies = True

    def _give_up(self, obstacle: str) -> None:
        self._obstacle, self._tally, self._saved, self._backlog = self._obstacle or obstacle, None, None, []
        self._indices = self._kept = None

    @property
    def size(self) -> int:
        """The samples that it follows."""
        return self._tally.size if self._tally else 0

    def _begin_epoch(self) -> None:
        loader: Any = self._trainer.train_dataloader
        self._epoch = self._trainer.current_epoch
        if loaders.is_stream(loader) or not isinstance(loader.dataset, Sized) or not loader.in_order:
            return self._give_up(_NO_INDICES)
        if (size := len(loader.dataset)) > MOST_SAMPLES:
            return self._give_up(f"the training set has more than {MOST_SAMPLES:,} samples")
        if type(loader).__iter__ is not DataLoader.__iter__ or loader.batch_sampler is None:
            return self._give_up(_NO_INDICES)
        if self._tally is None:
            self._dataset, self._tally = loader.dataset, Tally(size, self._trainer.strategy.root_device)
            self._marks = row_order.identity(loader.dataset)[1]
            if self._saved and self._saved["marks"] == self._marks:
                self._tally.load_state_dict(self._saved["tally"], self._ranks)
                self._time, self._proven = self._saved["time"], self._saved["proven"]
                self._time_major, self._handed = self._saved["time_major"], self._saved["handed"]
        elif loader.dataset is not self._dataset or size != self.size:
            (before, _), (now, marks) = map(row_order.identity, (self._dataset, loader.dataset))
            if now is not before or marks != self._marks:
                self._give_up(_CHANGED)

    def _check_loader(self, indices: Sequence[int]) -> None:
        loader: Any = self._trainer.train_dataloader
        if not all(isinstance(index, int | np.integer | Tensor) for index in indices):
            return self._give_up(_NO_INDICES)
        own_code = loader.collate_fn is not default_collate or row_order.fetches_in_bulk(loader.dataset)
        resumed = bool(self._saved and self._saved["marks"] == self._marks and self._saved.get("ordered"))
        self._proven |= loader.batch_size == 1
        if loader.batch_size != 1 and (own_code or self._stage.has_transfer_hooks):
            self._revisits = row_order.Revisits(resumed)

    @_contained
    def before_batch(self, batch: Any, rows: int, kept: Any, replayed: bool) -> None:
        """Note a batch's indices. `kept` is a copy from before the step, if there is one."""
        if self._epoch != self._trainer.current_epoch:
            self._begin_epoch()
        self._time += 1
        self._indices, self._probed, self._losses, self._unseen = None, None, {}, True
        self._kept = kept if replayed or (not self._proven and self._looks < _TRIES) else None
        if not self._obstacle and (indices := internals.batch_indices(self._trainer)):
            if self._idle is _NO_INDICES:
                self._idle = _NOT_ITEMS
                self._check_loader(indices)
            if len(indices) == rows and not self._obstacle:
                self._indices, self._idle = indices, _UNREAD
                self._revisits.note(indices, batch)

    @_contained
    def before_backward(self, loss: Tensor) -> None:
        """Read the batch's first loss."""
        if self._indices is not None and self._unseen and not self._handed:
            self._unseen = False
            single = len(self._trainer.optimizers) == 1
            self._take(graph_losses.terms_of(loss, len(self._indices)) if single else [])

    @_contained
    def after_batch(self, outputs: Any) -> None:
        """Take any losses that the step hands over, and compare the batch's with the probe's."""
        if self._indices is not None and isinstance(outputs, dict) and "sample_losses" in outputs:
            if not self._handed:
                self._handed, self._support, self._read, self._unread = True, 0, 0, 0
                self._start_again(backlog=True)
            losses = outputs["sample_losses"]
            if not isinstance(losses, Tensor) or losses.shape != (len(self._indices),):
                return self._give_up(f"`sample_losses` is not a tensor with one loss for each row. {_HAND_OVER}")
            self._take([Term(graph_losses.HANDED, losses.detach().to(self._trainer.strategy.root_device))])
        if self._probed is not None and self._losses:
            self._compare(self._probed)
        if self._support < 0 and not self._handed:
            self._give_up(_UNPROVEN)
        elif self._unread > _TRIES and not self._read:
            self._give_up(_UNREAD)
        self._kept = None

    def _start_again(self, backlog: bool) -> None:
        self._tally = Tally(self.size, self._trainer.strategy.root_device)
        self._backlog = [] if backlog else self._backlog

    def _take(self, terms: list[Term]) -> None:
        assert self._indices is not None
        self._read, self._unread = self._read + bool(terms), self._unread + (not terms)
        if terms:
            if self._read == 1:
                self.kinds = {term.kind for term in terms}
                self.classifies = all(term.classifies(len(self._indices)) for term in terms)
            if self._kept is not None:
                self._look(terms, len(self._indices))
            self._backlog.append((self._time, self._indices, terms := [x.kept(len(self._indices)) for x in terms]))
            self._numbers += terms[0].output.numel()
            if len(self._backlog) >= _BATCHES or self._numbers > _NUMBERS or (self._proven and self._kept is not None):
                self._drain()

    def _look(self, terms: list[Term], rows: int) -> None:
        """Compare the targets with the batch, to see that they are in its order, and whether time comes first."""
        self._looks += 1
        orders = [self._time_major] if self._proven or self._support else [False, True]
        found = {order: row_order.support(terms, self._kept, rows, order) if rows > 1 else 0 for order in orders}
        best = max(orders, key=found.__getitem__)
        if found[best] > 0:
            self._choose(best)
        self._support = self._support + found[best] if found[best] > 0 or min(found.values()) == 0 else -1
        self._proven |= self._support >= _SUPPORT
        if self._handed or not self._proven:
            self._losses = {x: graph_losses.visits_of([terms], rows, x).losses[0] for x in (False, True)}

    def _choose(self, time_major: bool) -> None:
        if time_major != self._time_major:
            self._time_major = time_major
            self._start_again(backlog=False)

    def consult(self, moment: Moment, probe: Probe) -> None:
        """Let the probe speak, if the targets have not settled the rows' order. All ranks call it."""
        method = probe.recipe.method
        if self._probes >= _TRIES or not (probe.recipe.settled and method) or probe.refusal or probe.doubt:
            return
        order = "time-major" if self._time_major else "batch-major"
        self._proven |= self._support > 0 and method == order
        settled = self._obstacle or (self._freedom >= 30 if self._handed else self._proven)
        if any(self._ranks.gather(bool(self._read) and not settled)):
            self._probes += 1
            pieces = moment.pending().batches
            scores, piece, self._method = moment.scores(probe, pieces), pieces[-1], method
            if scores.samples is not None and scores.pieces and scores.pieces[-1] is piece:
                self._probed = scores.samples[-piece.total :].split(list(piece.sizes))[self._ranks.rank]

    def _compare(self, probed: Tensor) -> None:
        if not self._proven and not self._support:
            self._choose(self._method == "time-major")
        own = self._losses[self._time_major]
        if own.shape == probed.shape and np.isfinite(pair := np.array([own.tolist(), probed.tolist()])).all():
            pair -= pair.mean(1, keepdims=True)
            if (norms := np.linalg.norm(pair, axis=1, keepdims=True)).all():
                self._products += (pair / norms) @ (pair / norms).T * (len(own) - 1)
                self._freedom += len(own) - 1
        # The probe runs samples one at a time where the step's own terms do not follow them.
        likeness = min(self._likeness, 1 - 1e-6)
        if likeness > (0.999 if self._method == "loop" else 0.5):
            self._proven |= math.atanh(likeness) * math.sqrt(max(self._freedom - 2, 0)) > 4

    @property
    def _likeness(self) -> float:
        return self._products[0, 1] / max(self._freedom, 1)

    def _drain(self) -> None:
        """Work out the backlog's losses for all batches of one form at once, and tally those of one size at once."""
        forms: dict[Any, list[Any]] = defaultdict(list)
        sizes: dict[Any, list[Any]] = defaultdict(list)
        backlog, self._backlog, self._numbers = self._backlog, [], 0
        for entry in backlog:
            forms[len(entry[1]), *[term.form for term in entry[2]]].append(entry)
        for (rows, *_), entries in forms.items():
            steps, indices, terms = zip(*entries, strict=True)
            found = graph_losses.visits_of(terms, rows, self._time_major)
            sizes[rows, found.margins is None, found.labels is None].append((steps, indices, *found))
        for entries in sizes.values():
            assert self._tally is not None
            steps, indices, *columns = zip(*entries, strict=True)
            places = np.fromiter(chain(*chain(*indices)), dtype=np.int64)
            if places.min() < 0 or places.max() >= self.size:
                return self._give_up(_NO_INDICES)
            given = torch.from_numpy(places), torch.tensor([*chain(*steps)], dtype=torch.int32)[:, None]
            visits: list[Any] = [None if x[0] is None else torch.cat(x) for x in columns]
            self._tally.add(*(x.to(visits[0].device, non_blocking=True) for x in given), *visits)

    @_contained
    def _settle(self) -> None:
        self._drain()
        if self._tally and self._tally.labels_wander():
            self._give_up(
                _NOT_ITEMS if self._revisits.doubt() == "unproven" else _CHANGED if self._proven else _UNPROVEN
            )

    def _doubt(self) -> str:
        if self._obstacle or not self._read + self._unread:
            return self._obstacle or self._idle
        if self._handed:
            return _UNPROVEN if self._method == "loop" and self._freedom >= 15 and self._likeness < 0.3 else ""
        return _UNREAD if self._unread > 0.1 * self._read or not self._read else ""

    def totals(self) -> Tensor | str:
        """Return `Tally.pool` on the host, or why there is no table. All ranks call it."""
        self._settle()
        doubts, proofs, marks = zip(
            *self._ranks.gather((self._doubt(), self._proven or self._handed, tuple(self._marks))), strict=True
        )
        # Processes that each hold a part of the data count their indices from 0.
        loader = self._trainer.train_dataloader
        if not any(doubts) and self._ranks.size > 1 and (len(set(marks)) > 1 or not internals.is_dealt_out(loader)):
            return "the processes may hold different data sets. To get it, deal one out with a `DistributedSampler`"
        orders = self._ranks.gather(self._revisits.doubt())
        if not any(doubts) and ("changed" in orders or all(orders)):
            return _CHANGED if "changed" in orders else _NOT_ITEMS
        if any(doubts) or not any(proofs) or self._tally is None:
            return max(doubts) or _UNPROVEN
        return self._tally.pool(self._ranks).cpu()

    def state_dict(self) -> dict[str, Any] | None:
        """Return what a resumed fit needs. All ranks call it, unless an error or a signal has cut the fit short."""
        self._settle()
        if not internals.is_interrupted():
            sizes = set(self._ranks.gather(self.size))
            if self._tally and len(sizes) == 1:
                self._tally.pool(self._ranks)
        if self._tally is None or self._doubt():
            return self._saved
        flags = {"time": self._time, "proven": self._proven, "time_major": self._time_major, "handed": self._handed}
        return {
            "marks": self._marks,
            "tally": self._tally.state_dict(),
            "ordered": self._revisits.doubt() is None,
            **flags,
        }

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """Continue from `state_dict` at the first batch, if the data set looks the same."""
        self._saved = state
