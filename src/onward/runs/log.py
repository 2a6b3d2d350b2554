"""Reads a run's JSONL logs, which may be long, damaged, or still growing."""

import io
import json
import os
from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import IO, Any, TypeVar

from onward.runs.events import Event
from onward.runs.formats import MALFORMED, read_event, read_record
from onward.runs.layout import METRICS
from onward.runs.records import Record, is_from_test

_BLOCK_BYTES = 2**18

T = TypeVar("T")
Line = dict[str, Any]


def parse_line(text: bytes) -> Line | None:
    """Returns the object on one line, or None if the line is damaged. Every line that onward writes has a step."""
    try:
        line = json.loads(text.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return None
    return line if isinstance(line, dict) and type(line.get("step")) is int else None


def read_lines(file: IO[bytes], start: int = 0, on_damage: Callable[[], None] = lambda: None) -> Iterator[Line]:
    """Yields the sound lines from the offset `start` on, and calls `on_damage` for each of the others.

    A last line without its newline is no damage: a kill has torn it, or it is being written just now.
    """
    for block in read_blocks(file, start):
        for text in block.split(b"\n"):
            if not text.strip():
                continue
            line = parse_line(text)
            if line is not None:
                yield line
            elif block.endswith(b"\n"):
                on_damage()


def converted(
    convert: Callable[[Line], T], lines: Iterable[Line], on_damage: Callable[[], None] = lambda: None
) -> Iterator[T]:
    """Converts each line by `read_record` or `read_event`, and passes over those of the wrong shape."""
    for line in lines:
        try:
            typed = convert(line)
        except MALFORMED:
            on_damage()
        else:
            yield typed


def read_records(file: IO[bytes], on_damage: Callable[[], None] = lambda: None) -> Iterator[Record]:
    """Yields the sound lines of metrics.jsonl."""
    return converted(read_record, read_lines(file, on_damage=on_damage), on_damage)


def read_timings(file: IO[bytes], on_damage: Callable[[], None] = lambda: None) -> Iterator[Event]:
    """Yields the sound lines of timings.jsonl."""
    return converted(read_event, read_lines(file, on_damage=on_damage), on_damage)


def read_events(file: IO[bytes]) -> Iterator[Event]:
    """Yields the lines of timings.jsonl but for the many of log windows, which it does not even parse."""
    return converted(read_event, _lines_of_events(file))


def _lines_of_events(file: IO[bytes]) -> Iterator[Line]:
    for block in read_blocks(file):
        found = block.find(b'"event"')
        while found >= 0:
            start = block.rfind(b"\n", 0, found) + 1
            end = block.find(b"\n", found) + 1 or len(block)
            line = parse_line(block[start:end])
            if line is not None and "event" in line:
                yield line
            found = block.find(b'"event"', end)


def count_damaged(file: IO[bytes], start: int = 0) -> int:
    """Counts the damaged lines quickly. It parses only the blocks in which a line does not look like onward's."""
    damaged = 0
    for block in read_blocks(file, start):
        well_formed = (b"}\n" + block + b'{"step": ').count(b'}\n{"step": ') == block.count(b"\n") + 1
        if b"\0" in block or not well_formed:
            damaged += sum(parse_line(text) is None for text in block.split(b"\n")[:-1] if text.strip())
    return damaged


def describe_damage(count: int) -> str:
    lines = "a damaged line, which is" if count == 1 else f"{count} damaged lines, which are"
    return f"{METRICS} has {lines} left out of the history; the training is not affected"


def read_backwards(file: IO[bytes], end: int | None = None) -> Iterator[tuple[int, bytes]]:
    """Yields the offset and the bytes of each line before the offset `end`, from the last line to the first."""
    start = file.seek(0, os.SEEK_END) if end is None else end
    text = b""  # from `start` up to the line that was yielded last
    while start:
        size = min(start, max(_BLOCK_BYTES, len(text)))
        start = file.seek(start - size)
        text = file.read(size) + text
        stop = len(text)
        while (newline := text.rfind(b"\n", 0, stop - 1)) >= 0:
            yield start + newline + 1, text[newline + 1 : stop]
            stop = newline + 1
        text = text[:stop]
    if text:
        yield 0, text


def read_blocks(file: IO[bytes], start: int = 0) -> Iterator[bytes]:
    """Yields the file, as long as it is now, in blocks of whole lines. Only the last may lack its newline."""
    left = max(0, file.seek(0, os.SEEK_END) - start)
    file.seek(start)
    text = b""
    while more := file.read(min(left, max(_BLOCK_BYTES, len(text)))):
        left -= len(more)
        text += more
        if whole := text.rfind(b"\n") + 1:
            yield text[:whole]
            text = text[whole:]
    if text:
        yield text


def lines_backwards(file: IO[bytes]) -> Iterator[Line]:
    """Yields the sound lines from the last to the first."""
    return (line for _, text in read_backwards(file) if (line := parse_line(text)) is not None)


def last_lines(file: IO[bytes], step: int) -> list[Line]:
    """Returns the lines of `step` at the end of the log."""
    return list(takewhile(lambda line: line["step"] == step, lines_backwards(file)))[::-1]


def is_as_saved(file: IO[bytes], step: int, size: int) -> bool:
    """Tells whether the lines up to the checkpoint of `step` still end at `size`, the length that it has recorded."""
    if size > file.seek(0, os.SEEK_END):
        return False
    _, before = next(read_backwards(file, size), (0, b"\n"))
    if not before.endswith(b"\n"):
        return False
    last = parse_line(before)
    following = next(read_lines(file, size), None)
    return (last is None or last["step"] <= step) and (following is None or following["step"] >= step)


def end_of_step(file: IO[bytes], step: int) -> int:
    """Returns the offset after the last line up to `step`, for a log whose length no longer tells.

    The lines of a final test are provisional, and never belong to a checkpoint.
    """
    for start, text in read_backwards(file):
        line = parse_line(text)
        if line is not None and line["step"] <= step and not any(map(is_from_test, converted(read_record, [line]))):
            return start + len(text)
    return 0


def with_lines_of_step(log: bytes, step: int, count: int) -> bytes:
    """Cuts a log after the first `count` lines of `step`."""
    end = end_of_step(io.BytesIO(log), step - 1)
    following = log[end:].split(b"\n", count)[:count]
    return log[:end] + b"".join(text + b"\n" for text in following if (parse_line(text) or {}).get("step") == step)


class Tail:
    """Reads the lines that a log gains. One that was replaced or cut is read anew."""

    def __init__(self, path: Path) -> None:
        self._path, self._inode, self._offset = path, 0, 0

    def read(self) -> Iterator[Line]:
        if not self._path.is_file():
            return
        with self._path.open("rb") as file:
            status = os.fstat(file.fileno())
            if status.st_ino != self._inode or status.st_size < self._offset:
                self._inode, self._offset = status.st_ino, 0
            file.seek(self._offset)
            while self._offset < status.st_size and (text := file.readline()).endswith(b"\n"):
                self._offset += len(text)
                if (line := parse_line(text)) is not None:
                    yield line
