"""An ordinary DataLoader, made to start at any batch without loading the ones before it."""

from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import count, tee
from typing import Any

import torch
from torch.utils import data as stock
from torch.utils.data import DataLoader, Subset, TensorDataset

from onward.core.nested import is_stateful
from onward.core.seeding import reseed
from onward.data import workers
from onward.data.corpus_checks import check_not_reshuffled
from onward.data.orders import Order, order_of
from onward.data.source import ABSENT, DataPosition, Reading, Source, set_epoch, with_last

# The batch's indices, its seed, the epoch to tell the dataset, and whether it is the last.
BatchRequest = tuple[Any, int, int | None, bool]


class Fetcher(stock.Dataset[Any]):
    """Turns a request into a batch, in any process. Persistent workers see nothing but their requests."""

    def __init__(self, loader: DataLoader[Any], seed: int) -> None:
        self.seed = seed
        self.dataset: Any = loader.dataset
        self.collate = loader.collate_fn
        self.batched = loader.batch_sampler is not None
        self.epoch: int | None = None
        default = self.batched and self.collate is stock.default_collate
        self.whole = default and _in_memory(self.dataset)
        self.stacks = default and not loader.num_workers  # a worker's collate writes into shared memory

    def __getitem__(self, request: BatchRequest) -> tuple[Any, bool]:
        indices, seed, epoch, last = request
        if self.whole:
            return _cut_batch(self.dataset, indices), last
        if epoch != self.epoch and epoch is not None:
            set_epoch(self.dataset, epoch, self.seed)
            self.epoch = epoch
        reseed(seed)
        dataset = self.dataset
        if not self.batched:
            return self.collate(dataset[indices]), last
        fetch_many = getattr(dataset, "__getitems__", None)
        samples = fetch_many(indices) if fetch_many else [dataset[i] for i in indices]
        return (self.stacks and _stacked(samples)) or self.collate(samples), last


def _stacked(samples: Any) -> list[torch.Tensor] | None:
    """What the default collate function makes of tuples of tensors, without its dispatch; None for all else."""
    if type(samples) is not list or not samples or type(samples[0]) is not tuple:
        return None
    for field in samples[0]:
        if type(field) is not torch.Tensor or field.is_nested or field.layout is not torch.strided:
            return None
    try:
        return [torch.stack(column) for column in zip(*samples, strict=True)]
    except (TypeError, ValueError):  # the collate function has the proper error
        return None


def _in_memory(dataset: Any) -> bool:
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return type(dataset) is TensorDataset and all(t.layout == torch.strided for t in dataset.tensors)


def _cut_batch(dataset: Any, indices: Any) -> list[torch.Tensor]:
    """The very batch that stacking its samples would give, in one operation for each tensor."""
    while type(dataset) is Subset:
        indices, dataset = [dataset.indices[i] for i in indices], dataset.dataset
    index = torch.as_tensor(indices, dtype=torch.long)
    return [tensor[index].contiguous() for tensor in dataset.tensors]


class _RequestSampler:
    """The sampler of the rebuilt loader, pointed at a new pass each time."""

    current: Iterator[BatchRequest] = iter(())

    def __iter__(self) -> Iterator[BatchRequest]:
        return self.current


class IndexedSource(Source):
    """A DataLoader over a map-style dataset. Only indices are skipped on the way to a position."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        loader = self.data
        check_not_reshuffled(loader, self.name, self.notices)
        self.order: Order = order_of(self)
        self.finds_any_batch = not self.order.remembers
        self._fetcher = Fetcher(loader, self.seed)
        self._requests = _RequestSampler()
        self._iterator: Iterator[Any] | None = None
        self._loader: DataLoader[Any] | None = None
        if loader.num_workers or (loader.pin_memory and torch.cuda.is_available()):
            self._loader = workers.rebuild_loader(
                loader,
                dataset=self._fetcher,
                batch_size=None,
                sampler=self._requests,
                collate_fn=workers.unchanged,
                worker_init_fn=workers.ShowDataset(loader.worker_init_fn),
                persistent_workers=loader.persistent_workers,
                generator=torch.Generator(),  # iter() would draw from the global one
            )

    def stateful_dataset(self) -> Any:
        """In workers its state is out of reach, and ahead of the run."""
        dataset = self.data.dataset
        stateful = is_stateful(dataset)
        if stateful and self.data.num_workers:
            self.notices.warn(f"the {self.name} dataset has a state_dict, which cannot be saved from loader workers")
        return dataset if stateful and not self.data.num_workers else None

    def state_dict(self, position: DataPosition) -> Any:
        return self.order.state_dict(position.batch)

    def load_state_dict(self, state: Any, *, alike: bool, live: bool) -> None:
        self.order.load_state_dict(state, alike=alike, live=live)

    def prepare(self, position: DataPosition) -> None:
        self.order.prepare(position.epoch, position.batch)

    def batches(self) -> int:
        return self.order.batches()

    def upcoming(self, epoch: int, number: int) -> Any:
        return self.order.first(epoch) if number == 0 and not self.ahead else super().upcoming(epoch, number)

    def _requests_from(self, position: DataPosition) -> Iterator[BatchRequest]:
        seeds = count(self.first_batch_seed(position) + position.batch)
        epoch = None if self.repeatable else position.epoch
        remaining = with_last(self.noting(self.order.indices(position.epoch, position.batch), position.batch))
        return ((indices, next(seeds), epoch, last) for indices, last in remaining)

    def read(self, position: DataPosition) -> Reading:
        with closing(self.order):
            yield from self._fetch(self._requests_from(position), position)

    def dealt(self, position: DataPosition, mine: Callable[[int, Any], bool]) -> Reading:
        """Another process's batches are not loaded here."""
        numbered = enumerate(self._requests_from(position), position.batch)
        everyones, to_fetch = tee((request, mine(number, request[0])) for number, request in numbered)
        fetched = self._fetch((request for request, own in to_fetch if own), position)
        with closing(self.order), closing(fetched):
            for request, own in everyones:
                yield next(fetched) if own else (ABSENT, request[3], None)

    def _fetch(self, requests: Iterator[BatchRequest], position: DataPosition) -> Reading:
        if self._loader is None:
            self._fetcher.epoch = position.epoch  # the order tells the dataset of this process
            for request in requests:
                yield *self._fetcher[request], None
            return
        self._requests.current = requests
        self._loader.generator.manual_seed(self.order_seed(position.epoch))
        self._iterator = workers.start(self._loader)
        try:
            while (fetched := next(self._iterator, None)) is not None:
                yield fetched[0], fetched[1], None
        finally:
            if not (self._loader.persistent_workers and self.may_keep_workers):
                self.close()

    def close(self) -> None:
        workers.stop(self._iterator)
        self._iterator = None
        if self._loader is not None:
            self._loader._iterator = None
