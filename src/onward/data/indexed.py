"""An ordinary DataLoader, made to start at any batch without loading the ones before it."""

import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import count, tee
from typing import Any

import numpy as np
import torch
from torch.utils import data as stock
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from onward.base.errors import OnwardWarning
from onward.base.nested import is_stateful
from onward.base.seeding import reseed
from onward.data import workers
from onward.data.corpus_checks import check_not_reshuffled, located
from onward.data.move import send
from onward.data.orders import Order, index_sampler, order_of
from onward.data.own_state import OwnState
from onward.data.source import (
    ABSENT,
    PLAIN_STATE,
    DataPosition,
    Reading,
    Source,
    has_plain_state,
    parts_of,
    set_epoch,
    with_last,
)
from onward.data.unreadable import LeftOut, read_each, read_together, show_indices, within_limit

# The batch's indices, its seed, the epoch to tell the dataset, and whether it is the last.
BatchRequest = tuple[Any, int, int | None, bool]
# The batch, whether it is the last, the samples that it lacks, and a number that a worker's dataset keeps changing.
# If it lacks all samples, the batch is None.
Fetched = tuple[Any, bool, list[LeftOut] | None, str | None]


def is_indexed_loader(data: Any) -> bool:
    return workers.is_ordinary_loader(data) and not isinstance(data.dataset, IterableDataset)


class Fetcher(stock.Dataset[Any]):
    """Turns a request into a batch, in any process. Persistent workers see nothing but their requests.

    Attributes:
        seeds_own: Whether the generators that the dataset has of its own are seeded for each batch, as the global ones
            are. No save reaches those in a worker, and each worker would repeat the others' draws.
    """

    def __init__(self, loader: DataLoader[Any], seed: int) -> None:
        self.seed = seed
        self.dataset: Any = loader.dataset
        self.collate = loader.collate_fn
        self.batched = loader.batch_sampler is not None
        self.epoch: int | None = None
        self.tolerant = self.seeds_own = False
        self._own: OwnState | None = None
        default = self.batched and self.collate is stock.default_collate
        self.whole = default and _in_memory(self.dataset)
        self.stacks = default and not loader.num_workers  # a worker's collate writes into shared memory

    def __getitem__(self, request: BatchRequest) -> Fetched:
        indices, seed, epoch, last = request
        if self.whole:
            return _cut_batch(self.dataset, indices), last, None, None
        if epoch != self.epoch and epoch is not None:
            set_epoch(self.dataset, epoch, self.seed)
            self.epoch, self._own = epoch, None
        reseed(seed)
        if self.seeds_own:
            self._own = self._own or OwnState(self.dataset, self.collate)  # `worker_init_fn` may have changed it
            self._own.seed(seed)
        left_out: list[LeftOut] | None = [] if self.tolerant else None
        batch = self._batch(indices, left_out)
        left_out = left_out and located(left_out, self.dataset)
        return batch, last, left_out, self._own.counter() if self._own and stock.get_worker_info() else None

    def _batch(self, indices: Any, left_out: list[LeftOut] | None) -> Any:
        dataset = self.dataset
        if not self.batched:
            samples = read_each(dataset.__getitem__, [indices], left_out)
            return self.collate(samples[0]) if samples else None
        if read_many := getattr(dataset, "__getitems__", None):
            samples = read_together(read_many, indices, left_out)
        else:
            samples = read_each(dataset.__getitem__, indices, left_out)
        if left_out and len(left_out) == len(indices):
            return None
        return (self.stacks and _stacked(samples)) or self.collate(samples)


def seeded_requests(loader: DataLoader[Any]) -> Iterator[BatchRequest]:
    """Asks for one pass in the loader's own order, with seeds that follow from torch's generator."""
    seed = int(torch.randint(2**31, (), device="cpu"))
    return ((indices, seed + number, None, False) for number, indices in enumerate(index_sampler(loader)))


def readable_batches(loader: Any, most: int) -> Iterator[Any]:
    """Reads a `tolerant` loader in a loop of the user's own, and warns of each sample that is left out."""
    fetcher = Fetcher(loader, 0)
    fetcher.tolerant = True
    known: list[LeftOut] = []
    for batch, _, left_out, _ in fetching_loader(loader, fetcher, seeded_requests(loader)):
        known = within_limit(known, left_out or (), most, "given")
        for sample in left_out or ():
            warnings.warn(f"{sample} is left out: {sample.error}", OnwardWarning, stacklevel=3)
        if batch is not None:
            yield batch


def fetching_loader(loader: DataLoader[Any], fetcher: Fetcher, requests: Any, **changes: Any) -> DataLoader[Any]:
    """Builds a loader with the user's workers, which hands each of the `requests` to the fetcher."""
    return workers.rebuild_loader(
        loader,
        dataset=fetcher,
        batch_size=None,
        sampler=requests,
        collate_fn=workers.unchanged,
        worker_init_fn=workers.ShowDataset(loader.worker_init_fn),
        **changes,
    )


def _stacked(samples: Any) -> list[torch.Tensor] | None:
    """Stacks tuples of tensors as the default collate function does, without its dispatch. Gives None for all else."""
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
    """Gives the very batch that stacking its samples would give, in one operation for each tensor."""
    while type(dataset) is Subset:
        indices, dataset = [dataset.indices[i] for i in indices], dataset.dataset
    index = torch.from_numpy(np.fromiter(indices, np.int64))
    sent = {index.device: index}  # indexing with one from the host would wait for the device
    for tensor in dataset.tensors:
        if tensor.device not in sent:
            sent[tensor.device] = send(index, tensor.device)
    return [_rows(tensor, sent[tensor.device]) for tensor in dataset.tensors]


def _rows(tensor: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """Takes these rows. `index_select` is twice as fast, but only the CPU safely refuses a negative index."""
    if tensor.is_cpu:
        try:
            return tensor.index_select(0, index)
        except (IndexError, RuntimeError):
            pass
    return tensor[index].contiguous()


class RequestSampler:
    """The sampler of the rebuilt loader, pointed at a new pass each time.

    Attributes:
        unanswered: The indices of each batch that the workers have been asked for and have not delivered.
    """

    def __init__(self) -> None:
        self.current: Iterator[BatchRequest] = iter(())
        self.unanswered: deque[Any] = deque()

    def __iter__(self) -> Iterator[BatchRequest]:
        self.unanswered.clear()
        for request in self.current:
            self.unanswered.append(request[0])
            yield request


class IndexedSource(Source):
    """A DataLoader over a map-style dataset. Only indices are skipped on the way to a position.

    Attributes:
        counted_in_workers: The path of a number that the dataset keeps changing in a worker, if one has been seen.
    """

    counted_in_workers: str | None = None

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        loader = self.data
        check_not_reshuffled(loader, self.name, trains=not self.repeatable)
        self._stateful = {} if self.repeatable else self._savable_datasets()
        self.order: Order = order_of(self)
        self.finds_any_batch = not self.order.remembers
        self._fetcher = Fetcher(loader, self.seed)
        # The workers of an evaluation begin each pass with the same generators, unless they persist.
        self._fetcher.seeds_own = bool(loader.num_workers) and (loader.persistent_workers or not self.repeatable)
        self._requests = RequestSampler()
        self._iterator: Iterator[Any] | None = None
        self._loader: DataLoader[Any] | None = None
        if loader.num_workers or (loader.pin_memory and torch.accelerator.is_available()):
            self._loader = fetching_loader(
                loader,
                self._fetcher,
                self._requests,
                persistent_workers=loader.persistent_workers,
                generator=torch.Generator(),  # iter() would draw from the global one
            )
            self._loader.worker_init_fn = workers.Shielded(self._loader.worker_init_fn)

    def tolerate(self) -> None:
        """Puts samples that cannot be read into `left_out` from here on."""
        self._fetcher.tolerant = True

    def seed_own_generators(self) -> None:
        """Makes each batch independent of those before it, as far as the dataset's own generators go."""
        self._fetcher.seeds_own = True

    def survives_failure(self, position: DataPosition) -> bool:
        """Says no for a dataset with a state of its own, which has seen a part of the batch that failed."""
        return not self._stateful

    def stateful_datasets(self) -> dict[str, Any]:
        return self._stateful

    def _savable_datasets(self) -> dict[str, Any]:
        """Looks into a Subset or a ConcatDataset too. In workers, a state is out of reach and ahead of the run."""
        found = {}
        for number, part in enumerate(parts_of(self.data.dataset, into_mixes=False)):
            if not is_stateful(part):
                continue
            reason = f"the {self.name} dataset has a state_dict, which cannot be"
            if self.data.num_workers:
                cure = "work its state out from the index and the epoch, or set num_workers=0"
                self.cannot_save(f"{reason} saved from loader workers", cure)
            elif number and not has_plain_state(part):
                self.cannot_save(f"{reason} taken or stored", PLAIN_STATE)
            else:
                found[f"{self.name}#{number}" if number else self.name] = part
        return found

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
        epoch = None if self.repeatable or self.as_given else position.epoch
        remaining = with_last(self.noting(self.order.indices(position.epoch, position.batch), position.batch))
        return ((indices, next(seeds), epoch, last) for indices, last in remaining)

    @contextmanager
    def _open_pass(self) -> Iterator[None]:
        """Closes the pass, except after a failure in training: the checkpoint that follows needs its state."""
        try:
            yield
        except BaseException as error:
            if self.repeatable or isinstance(error, GeneratorExit):
                self.order.close()
            raise
        self.order.close()

    def read(self, position: DataPosition) -> Reading:
        with self._open_pass():
            yield from self._fetch(self._requests_from(position), position)

    def dealt(self, position: DataPosition, mine: Callable[[int, Any], bool]) -> Reading:
        """Reads this process's batches, without loading those of the others."""
        numbered = enumerate(self._requests_from(position), position.batch)
        everyones, to_fetch = tee((request, mine(number, request[0])) for number, request in numbered)
        fetched = self._fetch((request for request, own in to_fetch if own), position)
        with self._open_pass(), closing(fetched):
            for request, own in everyones:
                yield next(fetched) if own else (ABSENT, request[3], None)

    def _fetch(self, requests: Iterator[BatchRequest], position: DataPosition) -> Reading:
        if self._loader is None:
            self._fetcher.epoch = position.epoch  # the order tells the dataset of this process
            for request in requests:
                yield self._received(self._fetcher[request])
            return
        self._requests.current = requests
        self._loader.generator.manual_seed(self.order_seed(position.epoch))
        self._iterator = workers.start(self._loader)
        try:
            while (fetched := next(self._iterator, None)) is not None:
                self._requests.unanswered.popleft()
                yield self._received(fetched)
        except Exception as error:
            if self._requests.unanswered:  # a worker that has died or timed out cannot name its sample
                error.add_note(f"while waiting for the samples {show_indices(self._requests.unanswered[0])}")
            raise
        finally:
            if not (self._loader.persistent_workers and self.may_keep_workers):
                self.close()

    def _received(self, fetched: Fetched) -> tuple[Any, bool, None]:
        batch, last, left_out, counter = fetched
        self.counted_in_workers = self.counted_in_workers or counter
        if left_out:
            self.left_out += left_out
            batch = ABSENT if batch is None else batch
        return batch, last, None

    def close(self) -> None:
        workers.stop(self._iterator)
        self._iterator = None
        if self._loader is not None:
            self._loader._iterator = None
