"""What a training process tells whoever has started it: how far it has come, and how it has ended.

An exit status is too little. A hang and a time limit both give 75, and torchrun turns every status into 1.
"""

import json
import mmap
import os
import signal
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from onward.base.errors import Cause, OnwardError
from onward.child import Ending
from onward.compute.distributed.world import is_from_peer
from onward.compute.signals import TRY_AGAIN

VARIABLE = "ONWARD_ATTEMPT"
REQUEUE_FILE = "ONWARD_REQUEUE_FILE"
SLOT_BYTES = mmap.ALLOCATIONGRANULARITY


class Hang(SystemExit):
    """Ends a run that makes no progress. It is no Exception, so that no `except Exception` holds it up."""

    def __init__(self, reason: str, code: int, seconds: float) -> None:
        super().__init__(code)
        self.reason, self.status, self.seconds = reason, code, seconds


class Deserted(Hang):
    """Ends a process that has stalled after another has gone."""


def ending_of(error: BaseException) -> Ending:
    """Describes the end of an attempt from the exception that has left it."""
    if isinstance(error, Deserted):
        return Ending(Cause.LOST_PROCESS, error.reason)
    if isinstance(error, Hang) and error.status == TRY_AGAIN:
        return Ending(Cause.HANG, error.reason)
    if isinstance(error, SystemExit | KeyboardInterrupt):  # also a `sys.exit` of the user's
        return Ending(Cause.PAUSE)
    ending = Ending.of_error(error)
    lost_contact = is_from_peer(error) and not isinstance(error, OnwardError)
    return ending._replace(cause=Cause.LOST_PROCESS) if lost_contact else ending


class Slot:
    """A page of memory that one process shares with its supervisor. What it has written outlasts a SIGKILL."""

    def __init__(self, descriptor: int, rank: int) -> None:
        self._page = mmap.mmap(descriptor, SLOT_BYTES, offset=rank * SLOT_BYTES)

    def clear(self) -> None:
        self._page[:] = bytes(SLOT_BYTES)

    @property
    def step(self) -> int | None:
        """Gives the completed steps; None during start-up."""
        stored = int.from_bytes(self._page[:8], "little")
        return stored - 1 if stored else None

    @step.setter
    def step(self, step: int) -> None:
        self._page[:8] = (step + 1).to_bytes(8, "little")

    @property
    def ending(self) -> Ending | None:
        with suppress(ValueError):
            return Ending.from_json(self._page[8:].rstrip(b"\0"))
        return None

    @ending.setter
    def ending(self, ending: Ending) -> None:
        short = ending._replace(detail=ending.detail[:250], kind=ending.kind[:60], trace="")  # 12 bytes each at most
        self._page[8:] = json.dumps(short).encode().ljust(SLOT_BYTES - 8, b"\0")


class Supervised(NamedTuple):
    """This process's link to its supervisor.

    Attributes:
        after: Why the attempt before this one has ended, if there was one.
        began: When the first attempt did, by `time.monotonic`.
    """

    slot: Slot
    after: str | None
    began: float


@cache
def supervised() -> Supervised | None:
    """Returns the link to the supervisor, if there is one. What this process starts does not inherit it."""
    if VARIABLE not in os.environ:
        return None
    descriptor, rank, after, began = json.loads(os.environ.pop(VARIABLE))
    slot = Slot(descriptor, rank)
    os.close(descriptor)
    return Supervised(slot, after, began)


def report_hang(hang: Hang) -> None:
    """Tells the supervisor and the batch script of a hang, for a process that ends without unwinding."""
    if (link := supervised()) is not None:
        link.slot.ending = ending_of(hang)._replace(orderly=False)
    ask_for_requeue(hang.status)


def ask_for_requeue(status: object) -> None:
    """Writes the exit status where a batch script wants it, after a time limit, a hang or a scheduler's warning."""
    warnings = [128 + getattr(signal, name) for name in ("SIGUSR1", "SIGUSR2") if hasattr(signal, name)]
    if status in (TRY_AGAIN, *warnings) and (path := os.environ.get(REQUEUE_FILE)):
        with suppress(OSError):
            Path(path).write_text(f"{status}\n")
