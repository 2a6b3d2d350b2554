"""Reads the data up to a checkpoint's position without changing the user's objects twice.

A resumed run opens its pass again: it calls `set_epoch`, starts the workers, and replays a sampler or an iterable. All
that must find the objects as they stood when the pass began, and must leave them as they stood at the checkpoint.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

from onward.base.stateful import ResumeInfo
from onward.compute.signals import Signals
from onward.core.feeding import StreamFeeder
from onward.core.undeclared import UndeclaredState, as_stored, from_stored
from onward.data.indexed import IndexedSource
from onward.data.iterated import IteratedSource
from onward.data.reader import MicroBatch, Reader
from onward.data.source import Follower, parts_of
from onward.objects.changes import SMALL, Changes, Tracker
from onward.objects.packing import MisfitError, Packer, Unpacker, UnstorableError
from onward.objects.watched import Array, Container, Root, Watched


@dataclass
class _Pass:
    """One training set's pass.

    Attributes:
        reach: What reading it may change.
        began: The changes to that when it began.
        read: How many of its batches, or their indices, have been read, which is more than the run has taken.
        ended: Whether the reading has come to its end.
        saved: What a checkpoint has of it, until it is open again.
    """

    reader: Reader
    reach: list[Watched]
    began: Changes
    read: int = 0
    ended: bool = False
    saved: Mapping[str, Any] | None = None

    @property
    def is_open(self) -> bool:
        return bool(self.reader.position.batch or self.reader.chunk)

    @property
    def goes_on(self) -> bool:
        """Tells whether it is one iterator for all epochs, which is replayed from the run's start."""
        return bool(getattr(self.reader.source, "one_shot", False))


class RereadingFeeder(StreamFeeder):
    """A `StreamFeeder` that keeps the undeclared state in step with the data."""

    _tracker: Tracker
    _passes: Mapping[Reader, _Pass] = {}

    def follow(self, undeclared: UndeclaredState) -> None:
        undeclared.passes, self._tracker = self, undeclared.tracker
        self._spared: list[str] = []
        self._arrive: Callable[[], None] | None = None
        self._replayed: dict[Reader, Changes] = {}
        self._passes = {}
        for reader in self.stream.readers:
            source = reader.source
            if reader.feed.chunking and isinstance(source, IndexedSource):  # a batch that is under way is read again
                source.seed_own_generators()
            if _opens_with_effects(reader) and (reach := self._tracker.baseline.reached_from(source.data)):
                self._passes[reader] = this = _Pass(reader, reach, Changes())
                source.follower = _Following(self, this)

    def catch_up(self, signals: Signals) -> None:
        replayed = [this for this in self._passes.values() if this.saved and (this.is_open or this.goes_on)]
        if not replayed:
            super().catch_up(signals)
            return
        now = self._tracker.take(copies=True)
        try:
            for this in replayed:
                self._return_to(this.began, this.reach)
            super().catch_up(signals)
            self._replayed = {this.reader: self._tracker.take(this.reach, copies=True) for this in replayed}
        finally:
            self._return_to(now)

    def take(self) -> list[MicroBatch]:
        if self._passes and (this := self._passes.get(self.stream.next_reader)):
            if this.saved and this.is_open:
                return self._take_again(this)
            if not (this.is_open or this.goes_on):
                this.began = self._tracker.take(this.reach, copies=True)
            this.saved = None
        return super().take()

    def _take_again(self, this: _Pass) -> list[MicroBatch]:
        """Opens the pass from where `catch_up` has brought it. The present returns when it has read as far."""
        now = self._tracker.take(copies=True)

        def arrive() -> None:
            self._arrive, this.saved = None, None
            self._return_to(now)

        self._arrive = arrive
        try:
            self._return_to(self._replayed.pop(this.reader, this.began), this.reach)
            return super().take()
        finally:
            if self._arrive is not None:
                arrive()

    def _return_to(self, changes: Changes, among: list[Watched] | None = None) -> None:
        self._tracker.return_to(changes, among, spared=self._spared if among is None else ())

    @contextmanager
    def undone(self, this: _Pass) -> Iterator[None]:
        before = self._tracker.take(this.reach, copies=True)
        try:
            yield
        finally:
            self._return_to(before, this.reach)

    def counted(self, this: _Pass, items: Iterator[Any], first: int) -> Iterator[Any]:
        """Counts what is read of a pass. One that is opened again first reads as far as it had at the checkpoint."""
        this.read, this.ended, ahead = first, False, []
        if self._arrive is not None and (saved := this.saved):
            if saved["first"] == first:
                wanted = saved["read"] - first
                ahead = list(islice(items, wanted + saved["ended"]))
                ahead = self._as_first_read(ahead[:wanted], saved) + ahead[wanted:]
            else:  # the batches have another size
                ahead = list(islice(items, 1))
            self._arrive()
        for batches in (ahead, items):
            for item in batches:
                this.read += 1
                yield item
        this.ended = True

    def _as_first_read(self, ahead: list[Any], saved: Mapping[str, Any]) -> list[Any]:
        """Gives what had been read ahead before, since training may have steered the data after its pass began."""
        unpacker = Unpacker(self._tracker.baseline, saved["made"], {})
        try:
            stored = {number: unpacker.unpack(tree) for number, tree in saved["ahead"]}
        except MisfitError:
            return ahead
        return [stored.get(number, item) for number, item in zip(count(saved["first"]), ahead)]

    def close(self) -> None:
        super().close()
        for reader in self._passes:
            reader.source.follower = Follower()

    @property
    def intact(self) -> bool:
        """A batch that has failed may have moved a dataset's generator on, which a resumed run would do again."""
        if not super().intact or _has_workers(self.stream.reader):
            return super().intact
        baseline = self._tracker.baseline
        drawn = (baseline.watched[key] for key in baseline.generators)
        return not any(watched.place.root is Root.DATA and watched.differing() for watched in drawn)

    # What the undeclared state asks.

    def pass_state(self, changes: Changes) -> dict[str, Any] | None:
        changed = {owner for owner, _ in changes.groups} | changes.lost.keys()
        for reader in self.stream.readers:
            if isinstance(reader.source, IndexedSource) and (counter := reader.source.counted_in_workers):
                path = f"data.{reader.name}.{counter}" if counter.startswith(("dataset", "collate_fn")) else counter
                changes.lost[path] = f"{path} changes in loader workers, where no checkpoint reaches it"
        states = {}
        for reader, this in self._passes.items():
            owners = {watched.place.owner for watched in this.reach}
            if owners.isdisjoint(changed) and not (this.is_open and this.began.groups):
                continue
            if this.is_open and isinstance(reader.source, IteratedSource):  # its replay makes these again
                of_data = {watched.place.owner for watched in this.reach if watched.place.root is Root.DATA}
                for owner in of_data.difference(this.began.lost):
                    changes.lost.pop(owner, None)
            states[reader.name] = this.saved or (self._state_of(this) if this.is_open else {"began": None})
        return states or None

    def _state_of(self, this: _Pass) -> dict[str, Any]:
        packer = Packer(self._tracker.baseline, {})
        packer.items, packer.size = SMALL.items * 10, SMALL.size * 4
        try:
            ahead = [[number, packer.pack(item)] for number, item in this.reader.source.ahead.items()]
        except (UnstorableError, RecursionError):
            ahead = []
            packer.forget_from(0)
        place = {"first": this.reader.position.batch, "read": this.read, "ended": this.ended}
        return {"began": as_stored(this.began), **place, "ahead": ahead, "made": packer.made}

    def resume_pass(self, state: Mapping[str, Any] | None, changes: Changes, resume: ResumeInfo) -> None:
        self._spared = changes.left
        other = tuple(f"data.{reader.name}." for reader in self.stream.readers if reader.source.known_to_differ)
        changes.groups = [group for group in changes.groups if not f"{group[0]}.".startswith(other)]
        for reader, this in self._passes.items():
            if not (saved := (state or {}).get(reader.name)) or f"data.{reader.name}." in other:
                continue
            if not changes.lost:  # what it remembers of earlier epochs is here, so it need not be tested for that
                reader.source.built_anew = False
            if not saved["began"] and this.is_open:
                continue
            this.began, this.saved = from_stored(saved["began"]), saved
            if any(name.startswith(reader.name + ".") for name in resume.changed) or not resume.same_processes:
                this.saved = {**saved, "first": None}
            stored = {key for key, _ in changes.slots()}
            for watched in this.reach:
                if isinstance(watched, Array | Container) and watched.key in stored:
                    watched.keep_copy()


@dataclass
class _Following(Follower):
    feeder: RereadingFeeder
    this: _Pass

    opens_first_pass = True  # no checkpoint has how the data stood before it was told its first epoch

    def reading(self, items: Iterator[Any], first: int) -> Iterator[Any]:
        return self.feeder.counted(self.this, items, first)

    def trial(self) -> AbstractContextManager[None]:
        return self.feeder.undone(self.this)


def _has_workers(reader: Reader) -> bool:
    return bool(getattr(reader.source.data, "num_workers", False))


def _opens_with_effects(reader: Reader) -> bool:
    """Tells whether opening a pass in its middle runs any of the user's code, or copies their objects."""
    source = reader.source
    if not source.finds_any_batch or _has_workers(reader):
        return True
    return isinstance(source, IndexedSource) and any(hasattr(part, "set_epoch") for part in parts_of(source.data))
