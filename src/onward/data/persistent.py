"""Loaders with persistent workers that the user's code iterates itself, as in a validation or within a wrapper.

torch seeds such workers once, so what they draw depends on how many passes this process has made. No checkpoint reaches
that, and torch has no hook for the start of a pass, so `DataLoader.__iter__` is replaced while a run is open.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils.data import DataLoader

from onward.compute.switches import assigned
from onward.data.indexed import Fetcher, RequestSampler, fetching_loader, is_indexed_loader, seeded_requests


class _Pass(Iterator[Any]):
    def __init__(self, loader: DataLoader[Any], fetched: Iterator[Any]) -> None:
        self._loader, self._fetched = loader, fetched

    def __next__(self) -> Any:
        return next(self._fetched)[0]

    def __len__(self) -> int:
        return len(self._loader)


@contextmanager
def seeding_persistent_workers() -> Iterator[None]:
    """Has each pass over such a loader draw from a seed that torch's generator gives then, as with new workers."""
    stock = DataLoader.__iter__
    twins: WeakKeyDictionary[DataLoader[Any], Any] = WeakKeyDictionary()

    def iterate(loader: DataLoader[Any]) -> Iterator[Any]:
        if not loader.persistent_workers or isinstance(loader.dataset, Fetcher):
            return stock(loader)
        if not is_indexed_loader(loader):  # only a request for indices can carry a seed, so its workers begin anew
            loader._iterator = None
            return stock(loader)
        if loader not in twins:
            twins[loader] = _twin_of(loader)
        twins[loader].sampler.current = seeded_requests(loader)
        return _Pass(loader, stock(twins[loader]))

    try:
        with assigned(DataLoader, "__iter__", iterate):
            yield
    finally:
        twins.clear()  # which ends the workers, unless the user's code still holds a pass


def _twin_of(loader: DataLoader[Any]) -> DataLoader[Any]:
    fetcher = Fetcher(loader, 0)
    fetcher.seeds_own = True
    # Only its first pass draws from its generator, so that must not be the global one.
    generator = torch.Generator().manual_seed(0)
    return fetching_loader(loader, fetcher, RequestSampler(), persistent_workers=True, generator=generator)
