"""Turns a loader that was made for training into one that gives every sample, and for prediction in order."""

import copy
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

import numpy as np
from torch.utils import data as stock
from torch.utils.data import DataLoader, IterableDataset

from onward.base.errors import UsageError
from onward.data.samplers import StratifiedBatches
from onward.data.workers import is_ordinary_loader, rebuild_loader

_OVER_THE_WHOLE_SET = (
    stock.SequentialSampler,
    stock.RandomSampler,
    stock.WeightedRandomSampler,
    stock.DistributedSampler,
)
_ADVICE = "prediction needs every sample once, in order, so give a plain DataLoader(dataset, batch_size)"


def keeping_last(loader: Any, name: str) -> Any:
    """Gives the loader, or if it has `drop_last`, a copy that gives its last, short batch too."""
    if hasattr(type(loader), "_map_loaders"):  # an adapter's set of several
        return loader._map_loaders(lambda inner: keeping_last(inner, name))
    held = {key: part for key, part in getattr(loader, "__dict__", {}).items() if isinstance(part, DataLoader)}
    if len(held) == 1 and not isinstance(loader, DataLoader):  # a wrapper, such as one that moves the batches
        ((key, inner),) = held.items()
        return loader if (whole := keeping_last(inner, name)) is inner else _around(loader, key, whole)
    batchers = {key: part for key in ("batch_sampler", "sampler") if _drops(part := getattr(loader, key, None))}
    if is_ordinary_loader(loader) and type(loader.sampler) is stock.DistributedSampler:  # its twin drops no sample
        batchers.pop("sampler", None)
    batcher: Any = next(iter(batchers.values()), loader)
    if not _drops(batcher):
        return loader
    whole = _without_drop(loader, **{key: _without_drop(part) for key, part in batchers.items()})
    if is_ordinary_loader(loader) and type(batcher) is stock.BatchSampler:
        return whole
    try:  # the user's own class may have made its batches already
        samples = len(getattr(batcher, "sampler", None) or loader.dataset)
        reads_all = len(whole) > len(loader) or len(whole) * batcher.batch_size >= samples
    except (TypeError, AttributeError):
        reads_all = type(batcher) is stock.BatchSampler
    if not reads_all:
        raise UsageError(
            f"the {name} data's {type(batcher).__name__} has drop_last=True, so its last samples would not be scored; "
            "make it with drop_last=False"
        )
    return whole


def _drops(batcher: Any) -> bool:
    return getattr(batcher, "drop_last", False) is True


def _around(wrapper: Any, key: str, loader: Any) -> Any:
    twin = object.__new__(type(wrapper))  # `copy` recurses without end if `__getattr__` asks the loader
    vars(twin).update(vars(wrapper) | {key: loader})
    return twin


def _without_drop(original: Any, **parts: Any) -> Any:
    twin = copy.copy(original)
    vars(twin).update(parts, drop_last=False)  # a DataLoader refuses the assignment
    if isinstance(twin, DataLoader):
        twin._iterator = None  # persistent workers would keep to the old batches
    return twin


def in_order(data: Any, *, per_process: bool) -> tuple[Any, Iterator[int]]:
    """Gives data to read in place of `data`, and the index of each sample that it will give."""
    if isinstance(data, Iterator):
        return _Once(data), count()
    if not isinstance(data, DataLoader):
        if getattr(data, "drop_last", False) is True or getattr(data, "shuffle", False) is True:
            raise UsageError(f"this {type(data).__name__} shuffles or drops samples; {_ADVICE}")
        return data, count()
    batching: Any = data.batch_sampler
    if not is_ordinary_loader(data):
        return _checked_subclass(data), count()
    if isinstance(data.dataset, IterableDataset):
        workers = min(data.num_workers, 1)  # several would take turns, or each give all samples
        return rebuild_loader(data, batch_size=data.batch_size, num_workers=workers), count()
    if batching is None and type(data.sampler) is stock.BatchSampler:  # the dataset cuts whole batches itself
        inner, indices = _in_order(data.sampler.sampler, data.dataset, per_process)
        batches = stock.BatchSampler(inner, data.sampler.batch_size, drop_last=False)
        return rebuild_loader(data, batch_size=None, sampler=batches), indices
    if batching is None:  # each item is a batch
        sampler, _ = _in_order(data.sampler, data.dataset, per_process)
        return rebuild_loader(data, batch_size=None, sampler=sampler), count()
    if type(batching) is stock.BatchSampler:
        sampler, indices = _in_order(batching.sampler, data.dataset, per_process)
        return rebuild_loader(data, batch_size=batching.batch_size, sampler=sampler), indices
    if type(batching) is StratifiedBatches:
        return rebuild_loader(data, batch_size=batching.batch_size), count()
    return rebuild_loader(data, batch_sampler=_Watched(batching, data.dataset)), count()


def _in_order(sampler: Any, dataset: Any, per_process: bool) -> tuple[Any, Iterator[int]]:
    if per_process and type(sampler) is stock.DistributedSampler:
        sampler = range(sampler.rank, len(dataset), sampler.num_replicas)
    if type(sampler) in _OVER_THE_WHOLE_SET:
        return range(len(dataset)), count()
    if type(sampler) is stock.SubsetRandomSampler:
        sampler = sorted(map(int, sampler.indices))
    if type(sampler) in (list, range):
        return sampler, iter(sampler)
    return _Watched(sampler, dataset), count()


def _checked_subclass(loader: Any) -> Any:
    """Refuses a loader that may reorder or drop samples, since one with its own way of iterating cannot be rebuilt."""
    sampler = getattr(loader.batch_sampler, "sampler", loader.batch_sampler or loader.sampler)
    if isinstance(loader.dataset, IterableDataset):
        ordered = loader.num_workers <= 1
    else:
        ordered = type(sampler) is stock.SequentialSampler and loader.in_order
    if not ordered or getattr(loader.batch_sampler, "drop_last", False):
        raise UsageError(f"this {type(loader).__name__} may reorder or drop samples; {_ADVICE}")
    return loader


class _Once:
    """One pass is all that prediction needs, so a generator will do."""

    def __init__(self, batches: Iterable[Any]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        return iter(self._batches)


class _Watched:
    """A user's sampler or batch sampler, which is held to counting from the first sample to the last."""

    def __init__(self, sampler: Any, dataset: Any) -> None:
        self.sampler, self.size = sampler, len(dataset)

    def __iter__(self) -> Iterator[Any]:
        name, expected = type(self.sampler).__name__, 0
        for item in self.sampler:
            for index in np.ravel(item).tolist():
                if index != expected:
                    raise UsageError(f"the loader's {name} gave sample {index} in place of {expected}; {_ADVICE}")
                expected += 1
            yield item
        if expected != self.size:
            raise UsageError(f"the loader's {name} gave {expected} of the {self.size} samples; {_ADVICE}")
