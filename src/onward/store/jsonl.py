"""Reads a run's JSONL logs, which may be long, damaged, or still growing. It does not import torch."""

import json
import os
from collections.abc import Callable, Iterator
from typing import IO, Any

METRICS, TIMINGS = "metrics.jsonl", "timings.jsonl"
_BLOCK_BYTES = 2**18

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


def read_events(file: IO[bytes]) -> Iterator[Line]:
    """Yields the lines that have an `event`, without parsing the many others."""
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
