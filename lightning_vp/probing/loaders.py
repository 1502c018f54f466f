"""What a loader's settings say without its being run, and how to read one without disturbing the fit."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils import data
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler, SequentialSampler, Subset

from lightning_vp.core.randomness import borrowed_global_streams, seed_for
from lightning_vp.probing import batches, internals, observers
from lightning_vp.probing.generators import SavedGenerators
from lightning_vp.probing.isolation import NotIsolated, isolated
from lightning_vp.probing.reach import Reach

_END = object()


def loaders_in(collection: Any) -> list[Any]:
    """Return the loaders in a nest of lists and dicts, as Lightning reads one."""
    collection = getattr(collection, "flattened", collection)
    if isinstance(collection, Mapping):
        collection = list(collection.values())
    if isinstance(collection, list | tuple):
        return [loader for item in collection for loader in loaders_in(item)]
    return [collection]


def nominal_batch_size(loader: Any) -> int | None:
    """Return how many items a loader's full batches are made of, if that is fixed."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    return batch_sampler.batch_size if type(batch_sampler) is BatchSampler else None


def is_stream(loader: Any) -> bool:
    """Say whether a loader has no data set that can be indexed."""
    return not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset)


def known_indices(loader: Any) -> Sequence[int] | None:
    """Return the indices that a plain `DataLoader` draws from on all processes, if its sampler is one of torch's."""
    if is_stream(loader) or type(loader).__iter__ is not DataLoader.__iter__ or not nominal_batch_size(loader):
        return None
    sampler = internals.unsharded_sampler(loader.batch_sampler.sampler)
    if type(sampler) in (SequentialSampler, RandomSampler):
        return range(len(sampler.data_source))
    if type(sampler) is data.SubsetRandomSampler:
        sampler = torch.as_tensor(sampler.indices).tolist()
    return sampler if isinstance(sampler, range) else sorted(sampler) if isinstance(sampler, list) else None


def shuffles(loader: Any) -> bool:
    """Say whether a loader has one of torch's samplers that draw at random."""
    if is_stream(loader) or not nominal_batch_size(loader):
        return False
    sampler = internals.unsharded_sampler(own := loader.batch_sampler.sampler)
    random = RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler
    return type(sampler) in random or (type(own) is data.DistributedSampler and own.shuffle)


def trained_indices(loader: Any, batches_in_all: float) -> Sequence[int] | None:
    """Return the indices that training draws from, if they are known, where an epoch ends after so many batches."""
    if is_stream(loader) or not (size := nominal_batch_size(loader)):
        return None
    sampler = internals.unsharded_sampler(loader.batch_sampler.sampler)
    if type(sampler) is data.WeightedRandomSampler:
        return sampler.weights.nonzero()[:, 0].tolist()
    indices = known_indices(loader)
    in_order = isinstance(sampler, SequentialSampler | range) and not getattr(loader.sampler, "shuffle", False)
    return indices[: int(min(batches_in_all * size, len(indices)))] if indices and in_order else indices


def shared_share(loader: Any, indices: Sequence[int], other: Any, others: Sequence[int]) -> float:
    """Return the share of one loader's `indices` that address the same items as the other's, through any `Subset`."""
    sides = []
    for dataset, rows in ((loader.dataset, indices), (other.dataset, others)):
        while isinstance(dataset, Subset):
            rows, dataset = torch.as_tensor(dataset.indices)[list(rows)].tolist(), dataset.dataset
        tensors = dataset.tensors if type(dataset) is data.TensorDataset else None
        sides.append(((tensors[0].data_ptr(), tensors[0].stride()) if tensors else id(dataset), rows))
    if sides[0][0] != sides[1][0] or not indices:
        return 0.0
    return torch.isin(*(torch.as_tensor(rows) for _, rows in sides)).double().mean().item()


def is_inert(dataset: Any) -> bool:
    """Say whether reading a data set runs none of the user's code."""
    if type(dataset) is Subset:
        return is_inert(dataset.dataset)
    if type(dataset) is data.ConcatDataset:
        return all(map(is_inert, dataset.datasets))
    return type(dataset) in (data.TensorDataset, list, tuple, torch.Tensor)


def _private(loader: Any, groups: Sequence[Sequence[int]] | None) -> Any:
    """Return a loader that has workers of its own, and gives a batch for each of `groups` if they are given."""
    if groups is not None:
        return DataLoader(
            loader.dataset,
            batch_sampler=[list(group) for group in groups],
            collate_fn=loader.collate_fn,
            num_workers=min(loader.num_workers, len(groups)),
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context,
        )
    if isinstance(loader, DataLoader):
        loader = copy.copy(loader)
        vars(loader).update(persistent_workers=False, pin_memory=False)
    return loader


def _runs_no_code_here(loader: Any) -> bool:
    """Say whether reading a loader runs none of the user's code in this process, and draws on none of their state."""
    if type(loader) is not DataLoader:
        return type(loader) in (list, tuple)
    sampler = getattr(loader.batch_sampler, "sampler", None)
    if loader.generator or getattr(sampler, "generator", None):
        return False
    order_is_safe = is_stream(loader) or isinstance(loader.batch_sampler, list) or known_indices(loader) is not None
    inert = is_inert(loader.dataset) and loader.collate_fn in (data.default_collate, data.default_convert)
    return order_is_safe and (loader.num_workers > 0 or inert)


@contextmanager
def _seeded(generators: SavedGenerators, seed: int) -> Iterator[None]:
    with observers.unobserved(), borrowed_global_streams(seed):
        generators.seed(seed)
        try:
            yield
        finally:
            generators.restore()


def _batches(loader: Any, seed: int, own_generators: bool) -> Iterator[Any]:
    """Yield copies of a loader's batches, with the random streams borrowed while each is made."""
    generators = Reach([loader], ("dataset", "collate_fn", "sampler", "generator")).generators if own_generators else ()
    running = None
    for number in itertools.count():
        with _seeded(SavedGenerators(generators), seed_for(seed, number) if number else seed):
            running = iter(loader) if running is None else running
            batch = next(running, _END)
        if batch is _END:
            return
        if batch is not None:
            # A view would bring its whole data set along, and a worker's its descriptor.
            yield batches.clone(batch, device=torch.device("cpu"))


def read(loader: Any, seed: int, *, ours: bool, groups: Sequence[Sequence[int]] | None = None) -> Iterator[Any]:
    """Yield a loader's batches, or one for each of `groups` of indices.

    Data code runs in another process, so that nothing hidden in it can advance. Raises `NotIsolated` if it cannot.

    Args:
        ours: the Trainer does not read this loader, so it may be read here if there is no other way.
    """
    private = _private(loader, groups)
    if _runs_no_code_here(private):
        yield from _batches(private, seed, own_generators=False)
        return
    produce: Callable[[], Iterable[Any]] = lambda: _batches(private, seed, False)  # noqa: E731
    given = 0
    try:
        for batch in isolated(produce):
            given += 1
            yield batch
    except NotIsolated:
        if not ours:
            raise
        yield from itertools.islice(_batches(private, seed, own_generators=True), given, None)
