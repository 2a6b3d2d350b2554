"""Finds the place in metrics.jsonl from which a resumed run goes on."""

import os
from itertools import takewhile
from typing import IO

from onward.store.jsonl import Line, parse_line, read_backwards, read_lines


def is_as_saved(file: IO[bytes], step: int, size: int) -> bool:
    """Whether the lines up to the checkpoint of `step` still end at `size`, the length that it has recorded."""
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
        if line is not None and line["step"] <= step and not is_from_test(line):
            return start + len(text)
    return 0


def last_lines(file: IO[bytes], step: int) -> list[Line]:
    """Returns the lines of `step` at the end of the log."""
    sound = (line for _, text in read_backwards(file) if (line := parse_line(text)) is not None)
    return list(takewhile(lambda line: line["step"] == step, sound))[::-1]


def is_from_test(line: Line) -> bool:
    return "checkpoint" in line and line.get("split") != "event"
