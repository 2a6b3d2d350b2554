"""Data that is not addressed by sample: lists of batches, loaders with a state, and plain iterables."""

import copy
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from itertools import count, islice
from typing import Any

from torch.utils.data import DataLoader

from onward.core.errors import UsageError
from onward.core.seeding import reseed
from onward.data import workers
from onward.data.feed import is_one_shot
from onward.data.fingerprint import digest
from onward.data.source import ABSENT, DataPosition, Reading, Source, with_last


class ListSource(Source):
    def read(self, position: DataPosition) -> Reading:
        length = self.length() or 0
        for number in range(position.batch, length):
            yield self.data[number], number == length - 1, None

    def upcoming(self, epoch: int, number: int) -> Any:
        return self.data[number] if number < (self.length() or 0) else ABSENT


class _IteratedSource(Source):
    def _seeded(self, data: Any, position: DataPosition) -> Generator[Any, None, None]:
        """The batches that `iter(data)` gives, numbered from `place`, each made under its own seed."""
        reseed(self.order_seed(position.epoch))
        iterator = workers.start(data)
        seed = self.first_batch_seed(position)
        try:
            for number in islice(count(), position.batch, self.limit):
                reseed(seed + number)
                try:
                    yield next(iterator)
                except StopIteration:
                    return
        finally:
            workers.stop(iterator)


class ReplaySource(_IteratedSource):
    """Any iterable. It cannot seek, so it is read again from the start of the epoch.

    Its `loader_state` is a digest of the epoch's first batch, which tells whether the replay gives the same data.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.one_shot = is_one_shot(self.data)
        if self.one_shot and self.repeatable:
            raise UsageError(
                f"the {self.name} data is a generator, which is spent after one pass; "
                "give the function that makes it, a list or a DataLoader"
            )
        self._fresh = True

    def _rebuilt(self) -> Any:
        loader = self.data
        if type(loader) is not DataLoader:
            return loader
        initialise = workers.Shielded(loader.worker_init_fn)
        return workers.rebuild_loader(
            loader, batch_size=loader.batch_size, drop_last=loader.drop_last, worker_init_fn=initialise
        )

    def read(self, position: DataPosition) -> Reading:
        earlier = position.batches_before if self.one_shot and self._fresh else 0
        self._fresh = False
        if earlier or position.batch:
            self.notices.inform(
                f"the {self.name} data cannot seek: replaying {earlier + position.batch} batches to reach its position"
            )
        for number in range(earlier):  # a generator goes on from epoch to epoch
            reseed(self.first_batch_seed(DataPosition()) + number)
            next(self.data, None)
        self.set_epoch(position.epoch)
        loader_state = None
        with closing(self._seeded(self._rebuilt(), replace(position, batch=0))) as batches:
            for number, (batch, last) in enumerate(with_last(self.noting(batches, 0))):
                if number == 0 and not self.repeatable:
                    loader_state = digest(batch)
                    if position.batch and loader_state != position.loader_state:
                        self.known_to_differ = True
                        self.notices.warn(
                            f"the {self.name} data does not begin this epoch as it did before the restart, so "
                            "the run will not equal an unbroken one; seed the data and keep its number of workers"
                        )
                if number >= position.batch:
                    yield batch, last, loader_state
                else:
                    del self.ahead[number]


class StatefulSource(_IteratedSource):
    """A loader with `state_dict` and `load_state_dict`. Its position holds that state, from before reading ahead."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        reseed(self.order_seed(0))  # some loaders start their iterator to tell their state
        self._initial = self._state(self.data)

    @staticmethod
    def _state(loader: Any) -> Any:
        return copy.deepcopy(loader.state_dict())

    def read(self, position: DataPosition) -> Reading:
        loader = copy.copy(self.data) if self.repeatable else self.data
        # Every pass begins by loading a state, so that the first after a restart is like any other.
        loader.load_state_dict(copy.deepcopy(self._initial if position.loader_state is None else position.loader_state))
        self.set_epoch(position.epoch)
        # A limit may have cut the last pass at the loader's very end. It then needs an empty pass to start anew.
        for _ in range(2 if self.limit and not position.batch else 1):
            with closing(self._seeded(loader, position)) as batches:
                noted = self.noting(batches, position.batch)
                marked = ((batch, None if self.repeatable else self._state(loader)) for batch in noted)
                for (batch, state), last in with_last(marked):
                    yield batch, last, self._state(loader) if last and not self.repeatable else state
                    if last:
                        return
