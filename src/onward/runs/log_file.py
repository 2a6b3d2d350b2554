"""Writes a log a line at a time, and keeps copies of one. No trouble with either ends a run that is under way."""

import io
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, BinaryIO

from onward.base.errors import Cause, StoreError, cause_of
from onward.runs.atomic import atomically, encoded_text
from onward.runs.folder import RunFolder
from onward.runs.formats import read_record
from onward.runs.layout import METRICS
from onward.runs.lock import FolderLostError
from onward.runs.log import Line, converted, parse_line, read_backwards, read_lines
from onward.runs.records import Record

_MOST_IN_MEMORY = 2**20  # bytes of a copy. A sweep of many short runs must not hold a file open for each


def drop_torn_line(file: BinaryIO) -> int:
    """Makes a log end with a whole line, so that the next is not glued to a torn one. Returns its length."""
    start, last = next(read_backwards(file), (0, b"\n"))
    if not last.endswith(b"\n"):
        if parse_line(last) is None:
            file.truncate(start)
        else:  # only the newline is missing, as some editors save a file
            file.seek(0, os.SEEK_END)
            file.write(b"\n")
    return file.seek(0, os.SEEK_END)


class LogFile:
    """An unbuffered log, so that a kill can tear its last line at most. A torn line is dropped on opening.

    Lines that cannot be written wait in memory, and are tried again with each later line and checkpoint. A log that is
    deleted or replaced under the run is written back at the next checkpoint.

    Attributes:
        file: For reading. If the log could not be opened, this is a file in memory.
    """

    def __init__(self, folder: RunFolder, name: str, warn: Callable[[str], None]) -> None:
        self._folder, self._name, self._warn = folder, name, warn
        self._mutex = threading.Lock()  # the thread that saves checkpoints writes too
        self._waiting = bytearray()
        self._written = 0
        self.file: BinaryIO = io.BytesIO()
        self._on_disk = self._changed_from_outside = False
        try:
            self.file = folder.open_log(name)
            self._on_disk = folder.path is not None
            self._written = drop_torn_line(self.file)
        except OSError as error:
            self._go_on_in_memory(error)

    @property
    def size(self) -> int:
        """Gives the length in bytes that it has once all that waits is written."""
        with self._mutex:
            return self._written + len(self._waiting)

    def add(self, text: str) -> None:
        with self._writing():
            self._waiting += encoded_text(text) + b"\n"
            self._write_waiting()

    def cut(self, size: int) -> None:
        """Drops all that follows the first `size` bytes."""
        if size < self._written:
            try:
                self._written = self.file.truncate(size)
            except OSError as error:
                self._go_on_in_memory(error)

    def catch_up(self) -> None:
        """Writes the lines that wait, and the whole log if another file or none now has its name."""
        with self._writing():
            self._write_waiting()
            self._write_back_if_lost()

    def sync(self) -> None:
        """Catches up, and waits until every line is on the disk."""
        self.catch_up()
        if self._on_disk:
            with self._warning_of_trouble():  # without the mutex, so that no step waits for the disk
                os.fsync(self.file.fileno())

    def close(self) -> None:
        with suppress(OSError, StoreError):  # the user has been told, or the run is failing for this very reason
            self._write_waiting()
            self._write_back_if_lost()
        with suppress(OSError):
            self.file.close()
        self._warn = lambda _: None  # no cycle with the logger may keep a finished run in memory

    def _write_waiting(self) -> None:
        if self._folder.lockless:
            self._folder.check_owner()
        if self.file.seek(0, os.SEEK_END) != self._written:
            self._folder.check_owner()
            self._written = drop_torn_line(self.file)
            self._changed_from_outside = True
        while self._waiting:  # a disk that is filling up takes part of it
            written = self.file.write(self._waiting)
            self._written += written
            del self._waiting[:written]

    def _write_back_if_lost(self) -> None:
        if not self._on_disk or self._folder.path is None:
            return
        path = self._folder.path / self._name
        if path.exists() and os.path.samestat(path.stat(), os.fstat(self.file.fileno())):
            return
        self._folder.check_owner()
        with atomically(path) as partial, partial.open("wb") as copy:
            self.file.seek(0)
            shutil.copyfileobj(self.file, copy)
        lost, self.file = self.file, self._folder.open_log(self._name)
        lost.close()

    def _go_on_in_memory(self, error: OSError) -> None:
        """Does without a file that a start cannot open or cut, unless it is the one that the results go into."""
        with suppress(OSError):
            self.file.close()
        if self._name == METRICS:
            raise StoreError(
                f"could not open {self._folder.path}/{METRICS} for writing: {error.strerror}; the run's results would "
                "be lost, so make that file writable and start again",
                Cause.STORAGE if cause_of(error) is Cause.STORAGE else Cause.REFUSAL,
            ) from error
        self.file, self._written, self._on_disk = io.BytesIO(), 0, False
        self._warn(f"could not open {self._name} for writing: {error.strerror}; the run goes on without it")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self._warning_of_trouble(), self._mutex:  # in this order, since a warning is a line of log.txt
            yield

    @contextmanager
    def _warning_of_trouble(self) -> Iterator[None]:
        try:
            yield
        except FolderLostError:
            raise
        except (OSError, StoreError) as error:
            reason = getattr(error, "strerror", None) or error
            self._warn(f"could not write {self._name}: {reason}; the run goes on, and tries its lines again later")
        if self._changed_from_outside:
            self._changed_from_outside = False
            self._warn(f"{self._name} was changed by another program while the run was writing it")


class LogCopy:
    """A private copy of lines, which are parsed only when they are read, whatever becomes of the run folder.

    A long log goes into a temporary file without a name, as far as there is room for it.
    """

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._file_size = 0
        self._rest = bytearray()

    def add(self, lines: bytes) -> None:
        self._rest += lines
        if len(self._rest) > _MOST_IN_MEMORY:
            with suppress(OSError):
                self._move_to_file()

    def _move_to_file(self) -> None:
        if self._file is None:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        self._file.seek(self._file_size)
        if self._file.write(self._rest) == len(self._rest):
            self._file_size += len(self._rest)
            self._rest.clear()
        else:  # the disk is full, and no line may be split between the file and memory
            self._file.truncate(self._file_size)

    def __iter__(self) -> Iterator[Line]:
        if self._file is not None:
            yield from read_lines(self._file)
        yield from read_lines(io.BytesIO(self._rest))

    def __reduce__(self) -> tuple[object, ...]:
        """Is copied and pickled as a list, since its file cannot be."""
        return list, (list(self),)

    def records(self) -> Iterator[Record]:
        return converted(read_record, self)
