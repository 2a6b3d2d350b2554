"""Data that is not addressed by sample: lists of batches, and iterables that can only be read again."""

import time
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from itertools import chain, count, islice
from typing import Any

from torch.utils.data import DataLoader

from onward.base.digest import digest
from onward.base.errors import UsageError
from onward.base.heartbeat import beat
from onward.base.seeding import reseed
from onward.compute.signals import Interrupted
from onward.data import workers
from onward.data.feed import is_of_accelerate, is_one_shot
from onward.data.overlap import refusing_repeats
from onward.data.source import ABSENT, DataPosition, Reading, Source, with_last

_REPORT_EVERY = 10  # seconds of a replay

# As a `Reading`, with None in front, which it gives when it has come to the position.
Approach = Generator[tuple[Any, bool, Any] | None, None, None]


class ListSource(Source):
    finds_any_batch = True

    def read(self, position: DataPosition) -> Reading:
        length = self.length() or 0
        for number in range(position.batch, length):
            yield self.data[number], number == length - 1, None

    def upcoming(self, epoch: int, number: int) -> Any:
        return self.data[number] if number < (self.length() or 0) else ABSENT


class IteratedSource(Source):
    """Data that may have to be read for a long time to come to a position."""

    _arrived: Approach | None = None
    _stop: Callable[[], bool] | None = None
    _unrepeated = False  # whether a pass has shown that the workers do not repeat each other

    @abstractmethod
    def _approach(self, position: DataPosition) -> Approach: ...

    def _is_far(self, position: DataPosition) -> bool:
        return position.batch > 0

    def catch_up(self, position: DataPosition, stop: Callable[[], bool]) -> None:
        if self._arrived is None and self._is_far(position):
            approach, self._stop = self._approach(position), stop
            try:
                next(approach)
            finally:
                self._stop = None
            self._arrived = approach

    def read(self, position: DataPosition) -> Reading:
        approach, self._arrived = self._arrived or self._approach(position), None
        with closing(approach):
            yield from filter(None, approach)

    def noting(self, items: Iterator[Any], first: int) -> Iterator[Any]:
        if first or self._unrepeated:
            yield from super().noting(items, first)
        else:
            yield from super().noting(refusing_repeats(items, self.data, self.name), first)
            self._unrepeated = True

    def close(self) -> None:
        if self._arrived is not None:
            self._arrived.close()
            self._arrived = None

    def _replay(self, batches: Iterator[Any], number: int) -> None:
        """Reads and drops that many batches, and says now and then how far it has come."""
        reported = time.monotonic()
        for done, _ in enumerate(islice(batches, number), 1):
            if self._stop is not None and self._stop():
                raise Interrupted
            if time.monotonic() - reported >= _REPORT_EVERY:
                reported = time.monotonic()
                self.notices.inform(f"replayed {done:,} of {number:,} batches of the {self.name} data")

    def _announce_replay(self, batches: int) -> None:
        self.notices.inform(f"the {self.name} data cannot seek: replaying {batches} batches to reach its position")

    def _warn_of_other_start(self) -> None:
        self.known_to_differ = True
        self.notices.not_exact(
            f"the {self.name} data does not begin this epoch as it did before the restart, so the run will not equal "
            f"an unbroken one; seed the data, and keep its number of workers. {_IF_IT_REMEMBERS}"
        )

    def _seeded(self, data: Any, position: DataPosition, first: int = 0) -> Generator[Any, None, None]:
        """Yields the batches that `iter(data)` gives, numbered from `first`, each made under its own seed."""
        reseed(self.order_seed(position.epoch))
        if is_of_accelerate(data) and (shuffler := getattr(data, "synchronized_generator", None)) is not None:
            shuffler.manual_seed(self.order_seed(position.epoch))  # it shuffles by this one on several processes
        iterator = workers.start(data)
        seed = self.first_batch_seed(position)
        try:
            for number in count(first):
                reseed(seed + number)
                try:
                    batch = next(iterator)
                except StopIteration:
                    return
                beat()  # a batch that is only replayed is progress too
                yield batch
        finally:
            workers.end_pass(data, iterator)

    def _rebuilt(self) -> Any:
        """Gives the data to iterate: of a plain DataLoader, a copy with new workers that outlast a pause signal."""
        loader = self.data
        if type(loader) is not DataLoader:
            return loader
        initialise = workers.Shielded(loader.worker_init_fn)
        return workers.rebuild_loader(
            loader, batch_size=loader.batch_size, drop_last=loader.drop_last, worker_init_fn=initialise
        )

    def _remembers(self, position: DataPosition) -> bool:
        """Whether it begins the same pass otherwise a second time."""
        if type(self.data) is DataLoader and self.data.num_workers:  # each pass has new workers, with new copies
            return False
        starts = set()
        with self.follower.trial():
            for _ in range(2):
                self.set_epoch(position.epoch)
                with closing(self._seeded(self._rebuilt(), position)) as batches:
                    starts.add(digest(next(batches, None)))
        return len(starts) > 1


_IF_IT_REMEMBERS = (
    "If it reshuffles itself or counts its epochs, give a generator function that builds it anew for each epoch, "
    "or give it set_epoch, or state_dict and load_state_dict"
)


class ReplaySource(IteratedSource):
    """Reads any iterable. It cannot seek, so it is read again from the start of the epoch.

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

    def _is_far(self, position: DataPosition) -> bool:
        return position.batch > 0 or (self.one_shot and position.batches_before > 0)

    def _earlier_epochs(self) -> Iterator[Any]:
        """Draws the batches of earlier epochs from a generator, which goes on from epoch to epoch."""
        for seed in count(self.first_batch_seed(DataPosition())):
            reseed(seed)
            beat()
            yield next(self.data, None)

    def _approach(self, position: DataPosition) -> Approach:
        fresh, self._fresh = self._fresh, False
        earlier = position.batches_before if self.one_shot and fresh else 0
        if earlier or position.batch:
            self._announce_replay(earlier + position.batch)
        self._replay(self._earlier_epochs(), earlier)
        if not position.batch:
            yield None
            # No checkpoint knows how an epoch was to begin, so the data itself is asked.
            if fresh and position.epoch and self.built_anew and not self.one_shot and self._remembers(position):
                self.known_to_differ = True
                self.notices.not_exact(
                    f"the {self.name} data begins otherwise each time that it is read, and no checkpoint holds what it "
                    f"remembers of earlier epochs, so the run will not equal an unbroken one. {_IF_IT_REMEMBERS}",
                    lost=True,
                )
        self.set_epoch(position.epoch)
        with closing(self._seeded(self._rebuilt(), position)) as seeded:
            head = list(islice(seeded, 1))
            first = digest(head[0]) if head and not self.repeatable else None
            batches = islice(chain(iter(head), seeded), self.limit)
            del head  # which would keep its batch in memory
            if position.batch:
                if first not in (None, position.loader_state):
                    self._warn_of_other_start()
                self._replay(batches, position.batch)
                yield None
            for batch, last in self._with_last(self.noting(batches, position.batch)):
                yield batch, last, first

    def _with_last(self, batches: Iterator[Any]) -> Iterator[tuple[Any, bool]]:
        """Reads no batch ahead of a user's loop that has Accelerate end its accumulation with the loader's last."""
        if self.as_given and self.limit is None and is_of_accelerate(self.data):
            return ((batch, self.data.end_of_dataloader) for batch in batches)
        return with_last(batches)
