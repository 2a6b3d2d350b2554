"""Where a pass over an iterable with a `state_dict` stands: states to go back to, and digests to confirm them by.

A state must be copied before the next batch is read, since a save may follow any step. A large one is therefore copied
only now and then, and a resume reads on from the last copy.
"""

import copy
import pickle
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from onward.base.digest import digest

_BYTES_A_BATCH = 8192  # of state, on average: some tens of microseconds
_LONGEST_GAP = 1000  # batches


class Snapshot:
    """A state as it was at one moment. It is pickled in memory, which is much faster than a deep copy."""

    def __init__(self, state: Any) -> None:
        self._pickled, self._copied = b"", None
        try:
            self._pickled = pickle.dumps(state, pickle.HIGHEST_PROTOCOL)
        except (pickle.PicklingError, AttributeError):  # it has a class that was defined in a function
            self._copied = copy.deepcopy(state)

    def state(self) -> Any:
        """Gives a copy that the caller may keep."""
        return pickle.loads(self._pickled) if self._pickled else copy.deepcopy(self._copied)

    @property
    def gap(self) -> int:
        """Gives the number of batches to read before the next snapshot."""
        return min(len(self._pickled) // _BYTES_A_BATCH + 1, _LONGEST_GAP)


@dataclass(frozen=True, slots=True)
class Progress:
    """How far one worker has read. Data without workers has the one worker 0.

    Attributes:
        last: The number of its latest batch, among its own.
        digest: Of that batch; None if it is not known.
        snapshot: Its state just before its batch number `at`; None for the start of the pass.
    """

    worker: int
    last: int
    digest: str | None
    snapshot: Snapshot | None = None
    at: int = 0


Tracked = Generator[tuple[Any, Progress], None, None]


def _digest_or_none(batch: Any) -> str | None:
    with suppress(Exception):  # a batch may hold anything
        if (found := digest(batch)) != digest(None):
            return found
    return None


def tracked(
    batches: Iterator[Any], take: Callable[[], Snapshot | None], worker: int = 0, after: Progress | None = None
) -> Tracked:
    """Yields each batch, with a snapshot from just before it where one was due.

    With `after`, the batches begin at its snapshot, and those before its last are passed over.
    """
    first, last = (0, 0) if after is None else (after.at, after.last)
    due = last + 1
    for number in count(first):
        snapshot = take() if number >= due else None
        if snapshot is not None:
            due = number + snapshot.gap
        try:
            batch = next(batches)
        except StopIteration:
            return
        if number >= last:
            yield batch, Progress(worker, number, _digest_or_none(batch), snapshot, number)


@dataclass(frozen=True, slots=True)
class Bookmark:
    """The place within a pass, once a batch has been read ahead.

    Attributes:
        began_with: The state that the pass began with.
        first: The digest of the pass's first batch.
        workers: How many the loader has.
        read: The progress of each that has given a batch. The last entry is of the batch that was read ahead.
    """

    began_with: Snapshot | None
    first: str | None = None
    workers: int = 0
    read: tuple[Progress, ...] = ()

    def after(self, new: Progress) -> "Bookmark":
        others = tuple(progress for progress in self.read if progress.worker != new.worker)
        if new.snapshot is None:
            old = self.of(new.worker)
            new = replace(new, snapshot=old.snapshot if old else None, at=old.at if old else 0)
        return Bookmark(self.began_with, self.first if self.read else new.digest, self.workers, (*others, new))

    def of(self, worker: int) -> Progress | None:
        return next((progress for progress in self.read if progress.worker == worker), None)

    def state_dict(self) -> dict[str, Any]:
        read = [
            [progress.worker, progress.last, progress.digest, _opened(progress.snapshot), progress.at]
            for progress in self.read
        ]
        return {"began_with": _opened(self.began_with), "first": self.first, "workers": self.workers, "read": read}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "Bookmark":
        read = tuple(Progress(worker, last, seen, _closed(own), at) for worker, last, seen, own, at in state["read"])
        return cls(_closed(state["began_with"]), state["first"], state["workers"], read)


def _opened(snapshot: Snapshot | None) -> list[Any]:
    """Gives the snapshot's state in a list, since a state may be None."""
    return [] if snapshot is None else [snapshot.state()]


def _closed(stored: list[Any]) -> Snapshot | None:
    return Snapshot(stored[0]) if stored else None
