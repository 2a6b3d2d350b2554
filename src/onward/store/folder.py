"""The run folder, and its stand-in for runs that stay in memory."""

from __future__ import annotations

import io
import json
import os
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from onward.base.errors import OnwardWarning, StoreError, storage_error
from onward.store.files import CLUTTER, FORMAT, INFO, check_format, remove_partials, to_json, write_bytes
from onward.store.lock import FolderLock
from onward.store.rebuilt_info import DamagedInfoError, facts_for_checkpoints, malformed_key, rebuilt_info
from onward.store.url import refuse_url

if TYPE_CHECKING:
    from onward.store.checkpoint_store import CheckpointStore


def _as_bytes(content: str | bytes) -> bytes:
    return content.encode(errors="backslashreplace") if isinstance(content, str) else content


class RunFolder:
    """A run on disk. Nothing in it names its own path, so it can be moved or copied."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not os.fspath(path):
            raise StoreError("the run folder's name is empty")
        self.name = os.fspath(path)
        refuse_url(self.name)
        self.path = Path(path).expanduser().absolute()  # user code may change the directory
        self.address = str(self.path)  # names it from anywhere
        self._lock = FolderLock(self.path, self.name)

    @cached_property
    def checkpoints(self) -> CheckpointStore:
        # It imports torch, which `onward status` need not wait for.
        from onward.store.checkpoint_store import CheckpointStore

        return CheckpointStore(self.path / "checkpoints", self._lock.check)

    def _stored_info(self) -> dict[str, Any] | None:
        file, shown = self.path / INFO, f"{self.address}/{INFO}"
        try:
            if not self.path.exists():
                return None
            if not self.path.is_dir():
                raise StoreError(f"{self.name} is a file, not a run folder")
            names = {entry.name for entry in self.path.iterdir()}
        except OSError as error:
            raise storage_error("read", self.name, error) from error
        found = sorted(names - CLUTTER)
        if not found:
            return None
        if INFO not in found:
            raise self._bad_info(
                f"{self.name} has no run.json",
                f"{self.name} is not a run folder: it holds other things ({', '.join(found[:3])}) and no "
                "run.json; name a run's own folder, or to train, an empty or new one",
            )
        try:
            info = json.loads(file.read_bytes())
        except OSError as error:
            raise self._bad_info(f"could not read {shown}: {error.strerror}") from error
        except ValueError as error:
            raise self._bad_info(f"{shown} is not valid JSON: {error}") from None
        if not isinstance(info, dict) or not isinstance(info.get("format"), int) or "status" not in info:
            raise self._bad_info(
                f"{shown} is not as onward wrote it",
                f"{self.name} is not a run folder: its run.json was not written by onward",
            )
        check_format(info["format"], self.address)
        return info

    def _bad_info(self, damage: str, foreign: str | None = None) -> StoreError:
        """Only checkpoints tell a run with a damaged run.json from a folder that holds something else."""
        return DamagedInfoError(damage) if self._has_checkpoints() else StoreError(foreign or damage)

    def _has_checkpoints(self) -> bool:
        return any(self.path.glob("checkpoints/step-*/manifest.json"))

    def read_info(self) -> dict[str, Any] | None:
        """Returns the content of run.json, or None where a run may begin. Any other folder is refused.

        A damaged run.json is rebuilt from the newest checkpoint, and the key `damage` then holds a warning for the
        user. Nothing is written.
        """
        try:
            info = self._stored_info()
            if info is not None and (key := malformed_key(info)):
                raise self._bad_info(
                    f"{self.address}/{INFO} is not as onward wrote it: its {key!r} is missing or altered"
                )
        except DamagedInfoError as error:
            return rebuilt_info(self.checkpoints, error.damage)
        return info

    def require_info(self, *, rebuild: bool = True) -> dict[str, Any]:
        """Returns the info of a run that must exist. It warns if that had to be rebuilt, which needs torch."""
        info = self.read_info() if rebuild else self._stored_info()
        if info is None:
            raise StoreError(f"there is no run in {self.name}" + ("" if self.path.exists() else ": no such folder"))
        if "damage" in info:
            warnings.warn(info.pop("damage"), OnwardWarning, stacklevel=1)
        return info

    def write_info(self, info: dict[str, Any]) -> None:
        """The first call under the lock takes the folder over from any earlier trainer."""
        if not self._lock.has_written_info:
            self.check_owner()
            remove_partials(self.path)  # first, as they may be what fills the disk
            remove_partials(self.path / "checkpoints")
        self.checkpoints.run_facts = facts_for_checkpoints(info)
        self._lock.write_info({"format": FORMAT} | info)

    def check_owner(self) -> None:
        """Raises `FolderLostError` if the folder that was locked is gone, or has become another trainer's."""
        self._lock.check()

    @property
    def lockless(self) -> bool:
        """Whether the file system has no locks, so that another trainer may take over at any time."""
        return self._lock.lockless

    def write(self, name: str, content: str | bytes) -> None:
        self.check_owner()
        write_bytes(self.path / name, _as_bytes(content))

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.read()

    def open(self, name: str) -> BinaryIO:
        """Opens a file for reading. One that does not exist is empty."""
        path = self.path / name
        return path.open("rb") if path.is_file() else io.BytesIO()

    def open_log(self, name: str) -> BinaryIO:
        """Opens a file for reading and for unbuffered appending."""
        return (self.path / name).open("a+b", buffering=0)

    def renew_lock(self) -> None:
        """As `check_owner`, and then puts back a lock file or a run.json that has been lost."""
        self._lock.renew()

    def locked(self) -> AbstractContextManager[None]:
        """Makes the folder and holds it. The system frees the lock of a process that is killed."""
        return self._lock.held()


class _Log(io.BytesIO):
    def close(self) -> None:
        """The next `fit` goes on with it."""


class MemoryFolder:
    """What a `RunFolder` would hold, kept by the trainer between calls of `fit`.

    Around a run folder's checkpoint store, it serves the processes that save checkpoints but write no records.
    """

    name = "memory"
    path = address = None
    lockless = False

    def __init__(self, checkpoints: CheckpointStore | None = None) -> None:
        from onward.store.checkpoint_store import MemoryCheckpointStore

        self.checkpoints = checkpoints or MemoryCheckpointStore()
        self._info: dict[str, Any] | None = None
        self._logs: dict[str, _Log] = {}

    def read_info(self) -> dict[str, Any] | None:
        return self._info

    def write_info(self, info: dict[str, Any]) -> None:
        self._info = json.loads(to_json(info))

    def write(self, name: str, content: str | bytes) -> None:
        self._logs[name] = _Log(_as_bytes(content))

    def read(self, name: str) -> bytes:
        return self._logs.get(name, _Log()).getvalue()

    def open(self, name: str) -> BinaryIO:
        return io.BytesIO(self.read(name))

    def open_log(self, name: str) -> BinaryIO:
        return self._logs.setdefault(name, _Log())

    def renew_lock(self) -> None:
        """There is none."""

    def check_owner(self) -> None:
        """No other trainer can take it."""

    @contextmanager
    def locked(self) -> Iterator[None]:
        yield


Folder = RunFolder | MemoryFolder
