"""What a run tells its watchdog: that it makes progress, and which phase it is in.

Both belong to the process and not to a run, so that an evaluation or a prediction inside a hook counts too.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from threading import get_ident


class Phase(StrEnum):
    """The values are how a message names them."""

    STARTING = "start-up"
    LOADING = "loading data"
    STEP = "the training step"
    EVALUATION = "evaluation"
    HOOK = "a hook"
    LOGGING = "logging"
    SAVING = "checkpointing"
    COMPILING = "compiling"
    CLOSING = "closing"


beats = 0
_phases: dict[int, Phase] = {}  # by thread, since others log and save too


def beat() -> None:
    global beats
    beats += 1


def enter(phase: Phase) -> None:
    _phases[get_ident()] = phase


def phase_of(thread: int) -> Phase:
    return _phases.get(thread, Phase.STEP)


@contextmanager
def during(phase: Phase) -> Iterator[None]:
    """Enters a phase, and afterwards the one before. `enter` is cheaper, for what happens at every step."""
    before = phase_of(get_ident())
    enter(phase)
    try:
        yield
    finally:
        enter(before)
