"""Parses a JSONL log that is in memory."""

import io

from onward.store.jsonl import Line, read_lines


def parse_lines(content: bytes) -> list[Line]:
    """Returns the sound lines of a log, which may still be growing."""
    return list(read_lines(io.BytesIO(content)))
