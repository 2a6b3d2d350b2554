"""Saves sooner than `save_every` once jobs have shown that they are killed before it comes."""

import math
from typing import IO

from onward.store.jsonl import parse_line, read_backwards
from onward.store.restarts import HANG, KILL, attempts


def first_early_save(timings: IO[bytes], step: int, *, saved_early: bool) -> int | None:
    """After how many steps a start from the checkpoint of `step` is to save; None if `save_every` will do.

    Args:
        timings: The log, without this start's lines.
        saved_early: That checkpoint is itself an early one, so the last attempt has not lived to see a regular one.
    """
    last = next(reversed(attempts(timings)), None)
    if last is None or last.cause not in (KILL, HANG) or not (saved_early or last.step >= step):
        return None
    reached = next((line["step"] for _, text in read_backwards(timings) if (line := parse_line(text))), step)
    return max(1, (max(reached, step) - last.step) // 4)


class EarlySaves:
    """They go by steps, on which all processes agree, and thin out: a kill costs at most a third of the attempt.

    Attributes:
        due: The step of the next one.
    """

    def __init__(self, start: int = 0, first: int | None = None) -> None:
        self._start, self._first = start, first or 0
        self.active = first is not None
        self.due = math.inf if first is None else start + first

    def advance(self, step: int) -> None:
        self.due = step + max(self._first, (step - self._start) // 2)
