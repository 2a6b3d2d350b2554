"""A run as its trainer has it: held against other trainers, written, and mirrored."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

from onward.base.errors import StoreError
from onward.runs.atomic import encoded_text, remove_partials
from onward.runs.checkpoint import Ranks, Snapshot
from onward.runs.checkpoints import Checkpoints, Retention
from onward.runs.formats import run_json
from onward.runs.layout import CHECKPOINTS, INFO, LOCK, TEST_TABLES
from onward.runs.lock import FolderLock
from onward.runs.records import RunInfo, State
from onward.runs.remote.mirror import Mirror
from onward.runs.remote.object_store import ObjectStore
from onward.runs.storage import Disk, Memory, WritableStorage
from onward.runs.stored_run import StoredRun


class RunFolder(StoredRun):
    """Writes a run to a disk or to memory; by default to memory.

    Args:
        bucket: Where to mirror the disk, which is then only a cache.
        checkpoints_in: Another storage for the checkpoints.

    Attributes:
        path: None in memory.
        written: What the present start has last put into run.json.
    """

    def __init__(
        self,
        storage: WritableStorage | None = None,
        bucket: ObjectStore | None = None,
        *,
        checkpoints_in: WritableStorage | None = None,
    ) -> None:
        self._files = storage = storage or Memory()
        super().__init__(storage)
        self.path = storage.path
        self._saved = checkpoints_in or storage
        self.checkpoints = Checkpoints(self._saved)
        self._retention = Retention(self._saved, self.checkpoints)
        self._lock = None if storage.path is None else FolderLock(storage.path, storage.name)
        self.mirror: Mirror | None = None
        if bucket is not None and isinstance(storage, Disk) and self._lock is not None:
            self.mirror = Mirror(bucket, storage, self._retention, self._lock)
            self.name, self.address = bucket.name, bucket.url
        self.written: RunInfo | None = None
        self._mutex = threading.RLock()  # the watchdog writes run.json too

    def for_other_rank(self) -> "RunFolder":
        """Gives the folder of a process that saves its share of each checkpoint, and whose records go nowhere."""
        if self.path is None:
            return self
        folder = RunFolder(checkpoints_in=self._saved)
        folder.name = self.name
        return folder

    @property
    def saves_in_memory(self) -> bool:
        return self._saved.path is None

    # Holding it.

    @contextmanager
    def held(self) -> Iterator[None]:
        """Makes the folder and locks it. A run in a bucket is downloaded first, and uploaded at the end."""
        self.written = None
        with ExitStack() as stack:
            if self.mirror is not None:
                stack.enter_context(self.mirror.held())
            elif self._lock is not None:
                stack.enter_context(self._lock.held())
            yield

    @property
    def lockless(self) -> bool:
        """Tells whether the file system has no locks, so that another trainer may take over at any time."""
        return self._lock is not None and self._lock.lockless

    def check_owner(self) -> None:
        """Raises `FolderLostError` if the folder is gone, or has become another trainer's."""
        if self._lock is not None:
            self._lock.check()
        if self.mirror is not None:
            self.mirror.check()

    def renew_lock(self) -> None:
        """Checks the owner, and puts back a lock file or a run.json that has been lost."""
        self.check_owner()
        if self._lock is not None:
            self._lock.renew()

    def show_life(self) -> None:
        """Renews the lock file's time, which tells `onward status` that the trainer is neither frozen nor gone."""
        if self.path is not None:
            with suppress(OSError):
                os.utime(self.path / LOCK)

    # Its records.

    def write_info(self, info: RunInfo) -> None:
        """Writes run.json. The first call takes the run over from any earlier trainer."""
        with self._mutex:
            is_first, self.written = self.written is None, replace(info, address=self.address)
            if self._lock is None or self.path is None:
                self.write(INFO, run_json(info))
                return
            if is_first:
                self.check_owner()
                remove_partials(self.path)  # first, as they may be what fills the disk
                remove_partials(self.path / CHECKPOINTS)
            self._lock.write_info(info)
            if self.mirror is not None:
                sound = set(self.checkpoints.steps()) - self.checkpoints.damaged.keys()
                self.mirror.publish(None if info.is_unbegun_fork else max(sound, default=None))

    def update_info(self, **fields: Any) -> None:
        with self._mutex:
            if self.written is not None:
                self.write_info(replace(self.written, **fields))

    def note_stall(self, reason: str | None) -> None:
        with self._mutex:
            if self.written is not None and self.written.status is State.RUNNING:
                self.update_info(reason=reason)

    def write(self, name: str, content: str | bytes) -> None:
        self.check_owner()
        self._files.write(name, encoded_text(content) if isinstance(content, str) else content)

    def open_log(self, name: str) -> BinaryIO:
        return self._files.open_log(name)

    def remove_tables(self, names: list[str]) -> None:
        """Deletes the test's tables of an end that no longer stands. What the user has put beside them stays."""
        if self.path is None:
            return
        tables: Path = (self.path / TEST_TABLES).resolve()
        for path in ((self.path / name).resolve() for name in names):
            with suppress(OSError):
                if path.is_relative_to(tables):
                    path.unlink()
                while (path := path.parent).is_relative_to(tables):
                    path.rmdir()

    # Its checkpoints.

    def add_checkpoint(self, snapshot: Snapshot, ranks: Ranks) -> None:
        """Writes a checkpoint, and deletes none."""
        self.check_owner()
        ranks.barrier()  # only the main process can tell whether the folder is still this run's
        self._saved.add(snapshot.with_facts(run=self.written), ranks)

    def commit(self, snapshot: Snapshot, ranks: Ranks) -> None:
        """Writes a checkpoint, deletes those that it supersedes, and has it uploaded."""
        self.add_checkpoint(snapshot, ranks)
        if ranks.is_main or self.saves_in_memory:
            self.check_owner()  # a large checkpoint takes minutes to write
            try:
                self._retention.prune()
            except StoreError:
                self.check_owner()  # which names the cause, if the folder has gone meanwhile
                raise
            if self.mirror is not None:
                self.mirror.publish(snapshot.step)

    def tidy(self) -> list[str]:
        """Sets damaged checkpoints aside, with a note on each, and deletes the superseded ones that a kill has left."""
        if not isinstance(self._saved, Disk):
            return []
        damaged = self.checkpoints.damaged
        notes = [f"{reason}; it is set aside as {self._saved.set_aside(step)}" for step, reason in damaged.items()]
        self.checkpoints.damaged = {}  # only now, or the mirror could upload one of them meanwhile
        self._retention.prune()
        return notes
