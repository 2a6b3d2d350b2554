"""Where a run's files are: on a disk, in memory, or (in `remote.bucket`) in a bucket."""

import io
import os
import shutil
from abc import ABC, abstractmethod
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO, NamedTuple

from onward.base.errors import StoreError, storage_error
from onward.runs.atomic import withdraw, write_bytes, writing
from onward.runs.checkpoint import Checkpoint, CheckpointFolder, Ranks, Snapshot, write_checkpoint
from onward.runs.layout import CHECKPOINTS, INFO, LOCK, TIMINGS, checkpoint_folder, step_of_folder
from onward.runs.lock import is_locked
from onward.runs.url import refuse_url


class Pulse(NamedTuple):
    """The signs that a trainer is at work, with times in seconds since 1970.

    Attributes:
        locked: Whether a trainer holds the run; None where that cannot be tested.
        heartbeat: The last sign of life.
        written: When the run's records last changed.
    """

    locked: bool | None = False
    heartbeat: float = 0.0
    written: float = 0.0


def describe_other_things(place: str, names: list[str]) -> str:
    return (
        f"{place} is not a run folder: it holds other things ({', '.join(names[:3])}) and no {INFO}; "
        "name a run's own folder, or to train, an empty or new one"
    )


class Storage(ABC):
    """All that is needed to read a run. Files go by their paths within the run folder.

    Attributes:
        name: As the user gave it.
        address: Names the run from anywhere. None in memory.
        remote: Whether reading a file means downloading it.
    """

    name: str
    address: str | None = None
    remote = False

    @abstractmethod
    def names(self) -> list[str] | None:
        """Lists the top level. Gives None if the place does not exist."""

    @abstractmethod
    def open(self, name: str) -> BinaryIO:
        """Opens a file for reading. One that does not exist is empty."""

    @abstractmethod
    def steps(self) -> list[int]:
        """Lists the committed checkpoints, in rising order."""

    @abstractmethod
    def checkpoint(self, step: int) -> Checkpoint | None:
        """Opens a committed checkpoint. Gives None if there is none of that step."""

    def pulse(self) -> Pulse:
        return Pulse()

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.read()


class WritableStorage(Storage):
    """A storage that a trainer works in. A bucket is not one: it is written by the mirror of a `Disk`.

    Attributes:
        path: The folder, for those who add files of their own. None in memory.
    """

    path: Path | None = None

    @abstractmethod
    def write(self, name: str, content: bytes) -> None:
        """Replaces a file, whole or not at all."""

    @abstractmethod
    def open_log(self, name: str) -> BinaryIO:
        """Opens a file for reading and for unbuffered appending."""

    @abstractmethod
    def add(self, snapshot: Snapshot, ranks: Ranks) -> None:
        """Commits a checkpoint, whole or not at all."""

    @abstractmethod
    def delete(self, step: int) -> None: ...


class Disk(WritableStorage):
    """A folder. Nothing in it names its own path, so it can be moved or copied."""

    path: Path
    address: str

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not os.fspath(path):
            raise StoreError("the run folder's name is empty")
        self.name = os.fspath(path)
        refuse_url(self.name)
        self.path = Path(path).expanduser().absolute()  # user code may change the directory
        self.address = str(self.path)

    def names(self) -> list[str] | None:
        try:
            if not self.path.exists():
                return None
            if not self.path.is_dir():
                raise StoreError(f"{self.name} is a file, not a run folder")
            return os.listdir(self.path)
        except OSError as error:
            raise storage_error("read", self.name, error) from error

    def open(self, name: str) -> BinaryIO:
        path = self.path / name
        return path.open("rb") if path.is_file() else io.BytesIO()

    def steps(self) -> list[int]:
        found = (step_of_folder(f"{CHECKPOINTS}/{path.name}") for path in (self.path / CHECKPOINTS).glob("*"))
        return sorted(step for step in found if step is not None)

    def checkpoint(self, step: int) -> CheckpointFolder | None:
        path = self.path / checkpoint_folder(step)
        return CheckpointFolder(path) if path.is_dir() else None

    def pulse(self) -> Pulse:
        def newest(*names: str) -> float:
            return max((path.stat().st_mtime for name in names if (path := self.path / name).exists()), default=0.0)

        return Pulse(is_locked(self.path / LOCK), newest(LOCK, INFO), newest(INFO, TIMINGS))

    def write(self, name: str, content: bytes) -> None:
        write_bytes(self.path / name, content)

    def open_log(self, name: str) -> BinaryIO:
        return (self.path / name).open("a+b", buffering=0)

    def add(self, snapshot: Snapshot, ranks: Ranks) -> None:
        previous = None
        with suppress(StoreError, IndexError):
            previous = self.checkpoint(self.steps()[-1])
        write_checkpoint(snapshot, self.path / checkpoint_folder(snapshot.step), ranks, previous)

    def delete(self, step: int) -> None:
        path = self.path / checkpoint_folder(step)
        with writing(path):
            shutil.rmtree(withdraw(path), ignore_errors=True)

    def set_aside(self, step: int) -> str:
        """Renames a damaged checkpoint so that it no longer counts, and gives its new name."""
        path = self.path / checkpoint_folder(step)
        names = (path.with_name(f"damaged-{number}-{path.name}") for number in count(1))
        aside = next(name for name in names if not name.exists())
        with writing(aside):
            path.rename(aside)
        return aside.name


class _Log(io.BytesIO):
    def close(self) -> None:
        """Stays open, since the next `fit` goes on with it."""


class Memory(WritableStorage):
    """What a folder would hold, kept by a trainer between calls of `fit`."""

    name = "memory"

    def __init__(self) -> None:
        self._files: dict[str, _Log] = {}
        self._snapshots: dict[int, Snapshot] = {}

    def names(self) -> list[str]:
        return list(self._files)

    def open(self, name: str) -> BinaryIO:
        return io.BytesIO(self._files.get(name, _Log()).getvalue())

    def steps(self) -> list[int]:
        return sorted(self._snapshots)

    def checkpoint(self, step: int) -> Snapshot | None:
        return self._snapshots.get(step)

    def write(self, name: str, content: bytes) -> None:
        self._files[name] = _Log(content)

    def open_log(self, name: str) -> BinaryIO:
        return self._files.setdefault(name, _Log())

    def add(self, snapshot: Snapshot, ranks: Ranks) -> None:
        self._snapshots[snapshot.step] = snapshot

    def delete(self, step: int) -> None:
        del self._snapshots[step]
