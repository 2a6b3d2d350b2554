"""A private copy of lines of metrics.jsonl, which are parsed only when they are read."""

import io
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import IO

from onward.store.jsonl import Line, read_lines

_MOST_IN_MEMORY = 2**20  # bytes. A sweep of many short runs must not hold a file open for each


class LogCopy:
    """The bytes as they were, whatever is done to the run folder afterwards.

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
