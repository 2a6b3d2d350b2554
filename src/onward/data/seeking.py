"""Iterables with a `state_dict`. A resume loads it, confirms where that has led, and replays if it has led astray."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import chain, islice
from typing import Any

from onward.base.errors import IncompleteStateWarning
from onward.base.seeding import reseed
from onward.data.bookmark import Bookmark, Progress, Snapshot, Tracked, tracked
from onward.data.iterated import Approach, IteratedSource
from onward.data.source import DataPosition, with_last

INCOMPLETE_STATE = "state_dict does not hold all of its position"


class Pass:
    """Gives the batches, and keeps the bookmark of the last that it gave. `ahead` is one that was read already."""

    def __init__(self, reads: Tracked, bookmark: Bookmark, ahead: list[Any]) -> None:
        self._reads, self.bookmark, self._ahead = reads, bookmark, ahead
        self.close = reads.close

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if self._ahead:
            return self._ahead.pop()
        batch, progress = next(self._reads)
        self.bookmark = self.bookmark.after(progress)
        return batch


class SeekingSource(IteratedSource):
    """A source that can seek. Within a pass, its `loader_state` is a `Bookmark`."""

    _workers = 0

    @abstractmethod
    def _bookmark(self, position: DataPosition) -> Bookmark:
        """Makes a bookmark for a position that has none: the start of a pass, or one that onward 0.1 has saved."""

    @abstractmethod
    def _from_start(self, position: DataPosition, began_with: Snapshot | None) -> Tracked: ...

    @abstractmethod
    def _from_bookmark(self, position: DataPosition, bookmark: Bookmark) -> Tracked:
        """Yields once more the last batch of each worker that has given one, and then the rest of the pass."""

    @abstractmethod
    def _state_after_pass(self) -> Any: ...

    @abstractmethod
    def _tell_of_incomplete_state(self) -> None: ...

    def _can_seek(self, bookmark: Bookmark) -> bool:
        return any(progress.snapshot is not None for progress in bookmark.read)

    def _approach(self, position: DataPosition) -> Approach:
        saved = position.loader_state
        bookmark = saved if isinstance(saved, Bookmark) else self._bookmark(position)
        if not position.batch:
            yield None
        with closing(self._reach(position, bookmark) if position.batch else self._start(position, bookmark)) as batches:
            if position.batch:
                yield None
            remaining = islice(batches, self.limit and max(self.limit - position.batch, 0))
            for batch, last in with_last(self.noting(remaining, position.batch)):
                yield batch, last, self._state_after_pass() if last else batches.bookmark

    def _start(self, position: DataPosition, bookmark: Bookmark) -> Pass:
        reads = self._from_start(position, bookmark.began_with)
        return Pass(reads, Bookmark(bookmark.began_with, workers=self._workers), [])

    def _reach(self, position: DataPosition, bookmark: Bookmark) -> Pass:
        """Reaches the position by seeking, unless only a replay is exact."""
        sought = None
        if self._can_seek(bookmark):
            sought, confirmed = self._seek(position, bookmark)
            if sought is not None and confirmed:
                return sought
            if sought is not None:
                sought.close()
        replayed = self._start(position, bookmark)
        try:
            next(replayed, None)
            repeats = replayed.bookmark.first == bookmark.first
            if not repeats and sought is not None:  # the check of the restart tells that the next batch is another
                replayed.close()
                return self._seek(position, bookmark)[0] or replayed
            if not repeats:
                self._warn_of_other_start()
            elif sought is not None:
                self._tell_of_incomplete_state()
            self._announce_replay(position.batch)
            self._replay(replayed, position.batch - 1)
        except BaseException:
            replayed.close()
            raise
        return replayed

    def _seek(self, position: DataPosition, bookmark: Bookmark) -> tuple[Pass | None, bool]:
        """Gives the pass from the bookmark on, and whether each worker has given its last batch again."""
        reads = self._from_bookmark(position, bookmark)
        again = {progress.worker: (batch, progress.digest) for batch, progress in islice(reads, len(bookmark.read))}
        confirmed = all(
            progress.digest is None or (progress.worker in again and again[progress.worker][1] == progress.digest)
            for progress in bookmark.read
        )
        ahead = [again[progress.worker][0] for progress in bookmark.read[-1:] if progress.worker in again]
        return Pass(reads, bookmark, ahead), confirmed

    def _tracked(
        self, data: Any, position: DataPosition, take: Callable[[], Snapshot | None], after: Progress | None = None
    ) -> Tracked:
        """Reads and tracks the batches in this process."""
        with closing(self._seeded(data, position, after.at if after else 0)) as batches:
            yield from tracked(batches, take, after=after)


class StatefulSource(SeekingSource):
    """A loader with `state_dict` and `load_state_dict`. Between two passes, its `loader_state` is that state."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        reseed(self.order_seed(0))  # some loaders start their iterator to tell their state
        self._initial = Snapshot(self.data.state_dict())

    def _take(self) -> Snapshot | None:
        return None if self.repeatable else Snapshot(self.data.state_dict())

    def _bookmark(self, position: DataPosition) -> Bookmark:
        snapshot = self._initial if position.loader_state is None else Snapshot(position.loader_state)
        if not position.batch:
            return Bookmark(snapshot)
        return Bookmark(self._initial, read=(Progress(0, position.batch, None, snapshot, position.batch),))

    def _loaded(self, snapshot: Snapshot | None, position: DataPosition) -> Any:
        loader = copy.copy(self.data) if self.repeatable else self.data
        loader.load_state_dict((snapshot or self._initial).state())
        self.set_epoch(position.epoch)
        return loader

    def _from_start(self, position: DataPosition, began_with: Snapshot | None) -> Tracked:
        # Every pass begins by loading a state, so that the first after a restart is like any other.
        loader = self._loaded(began_with, position)
        # A limit may have cut the last pass at the loader's very end. It then needs an empty pass to start anew.
        for _ in range(2 if self.limit else 1):
            with closing(self._tracked(loader, position, self._take)) as reads:
                for first in reads:
                    yield from chain([first], reads)
                    return

    def _from_bookmark(self, position: DataPosition, bookmark: Bookmark) -> Tracked:
        progress = bookmark.read[0]
        return self._tracked(self._loaded(progress.snapshot, position), position, self._take, progress)

    def _state_after_pass(self) -> Any:
        snapshot = self._take()
        return snapshot and snapshot.state()

    def _tell_of_incomplete_state(self) -> None:
        self.notices.warn(
            IncompleteStateWarning(
                f"the {self.name} data's {INCOMPLETE_STATE}: after loading it, other batches come, as happens with a "
                "shuffle buffer or with random numbers drawn in workers. To stay exact, each resume replays the epoch"
            )
        )
