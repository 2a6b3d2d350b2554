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

from onward.base.errors import Cause, OnwardError, cause_of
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


class Ending(NamedTuple):
    """Why a process has ended, and the same in a few words.

    Attributes:
        orderly: The process has left `fit` by itself, and was not ended by its watchdog or by a signal.
    """

    cause: Cause
    detail: str
    orderly: bool = True


def ending_of(error: BaseException) -> Ending:
    if isinstance(error, Hang) and error.status == TRY_AGAIN:
        return Ending(Cause.HANG, error.reason)
    if isinstance(error, SystemExit | KeyboardInterrupt):  # also a `sys.exit` of the user's
        return Ending(Cause.PAUSE, "")
    detail = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    lost_contact = is_from_peer(error) and not isinstance(error, OnwardError)
    return Ending(Cause.LOST_PROCESS if lost_contact else cause_of(error), detail)


class Slot:
    """A page of memory that one process shares with its supervisor. What it has written outlasts a SIGKILL."""

    def __init__(self, descriptor: int, rank: int) -> None:
        self._page = mmap.mmap(descriptor, SLOT_BYTES, offset=rank * SLOT_BYTES)

    def clear(self) -> None:
        self._page[:] = bytes(SLOT_BYTES)

    @property
    def step(self) -> int | None:
        """Completed steps; None during start-up."""
        stored = int.from_bytes(self._page[:8], "little")
        return stored - 1 if stored else None

    @step.setter
    def step(self, step: int) -> None:
        self._page[:8] = (step + 1).to_bytes(8, "little")

    @property
    def ending(self) -> Ending | None:
        with suppress(ValueError):
            cause, *rest = json.loads(self._page[8:].rstrip(b"\0"))
            return Ending(Cause(cause), *rest)
        return None

    @ending.setter
    def ending(self, ending: Ending) -> None:
        self._page[8:] = json.dumps(ending._replace(detail=ending.detail[:300])).encode().ljust(SLOT_BYTES - 8, b"\0")


class Supervised(NamedTuple):
    """This process's link to its supervisor.

    Attributes:
        after: Why the attempt before this one has ended, if there was one.
        began: When the first attempt did, by `time.monotonic`.
    """

    supervisor: int
    slot: Slot
    after: str | None
    began: float


@cache
def supervised() -> Supervised | None:
    """The variable is taken out of the environment, as it is not meant for what this process starts."""
    if VARIABLE not in os.environ:
        return None
    supervisor, descriptor, rank, after, began = json.loads(os.environ.pop(VARIABLE))
    slot = Slot(descriptor, rank)
    os.close(descriptor)
    return Supervised(supervisor, slot, after, began)


def report_hang(hang: Hang) -> None:
    """For a process that ends without unwinding."""
    if (link := supervised()) is not None:
        link.slot.ending = ending_of(hang)._replace(orderly=False)
    ask_for_requeue(hang.status)


def ask_for_requeue(status: object) -> None:
    """After a time limit, a hang or a scheduler's warning, it writes the exit status where a batch script wants it."""
    warnings = [128 + getattr(signal, name) for name in ("SIGUSR1", "SIGUSR2") if hasattr(signal, name)]
    if status in (TRY_AGAIN, *warnings) and (path := os.environ.get(REQUEUE_FILE)):
        with suppress(OSError):
            Path(path).write_text(f"{status}\n")
