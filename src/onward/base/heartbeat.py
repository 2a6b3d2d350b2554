"""What a run tells its watchdog: that it makes progress, and which phase it is in.

Both belong to a thread, so that an evaluation inside a hook counts too, and one that runs beside the `fit` does not.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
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


_beats: defaultdict[int, int] = defaultdict(int)
_phases: dict[int, Phase] = {}


def beat() -> None:
    _beats[get_ident()] += 1


def beat_of_this_thread() -> Callable[[], None]:
    """Gives a `beat` that counts for the calling thread, to be called by the threads that it waits for."""
    thread = get_ident()

    def beat() -> None:
        _beats[thread] += 1

    return beat


def beats_of(thread: int) -> int:
    return _beats[thread]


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
