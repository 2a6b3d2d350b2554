"""Turns the signals that end a job into a request to pause at the next step boundary."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import FrameType

from onward.child import PAUSE_SIGNALS
from onward.compute.distributed.world import SOLO, World

TRY_AGAIN = 75  # EX_TEMPFAIL, which batch systems can be told to requeue on


class Interrupted(BaseException):
    """Cuts an evaluation short. Not an Exception, so that no `except Exception` in user code holds it up."""


def signals_to_handle() -> list[signal.Signals]:
    """Lists the pause signals, without SIGHUP if the process ignores it, as under nohup, or has its own use for it."""
    return [number for number in PAUSE_SIGNALS if number.name != "SIGHUP" or _is_free(signal.getsignal(number))]


def _is_free(handler: object) -> bool:
    return handler == signal.SIG_DFL or isinstance(getattr(handler, "__self__", None), Signals)


@contextmanager
def handling(handlers: Mapping[signal.Signals, Callable[[int, FrameType | None], None]]) -> Iterator[None]:
    """Installs the handlers for a while."""
    before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, signal.SIG_DFL if previous is None else previous)


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def interactive() -> bool:
    return in_notebook() or hasattr(sys, "ps1")


class Signals:
    """Holds the request to pause, which a signal or a time limit makes.

    Attributes:
        heard: This process's own reason and exit code.
        reason: What all processes have agreed to pause for, or None while the run may go on.
        code: What they are to exit with.
        abandoned: The exception with which the watchdog has broken off a step. Nothing may be saved after it.
    """

    def __init__(self) -> None:
        self.heard: tuple[str, int] | None = None
        self.reason: str | None = None
        self.code = TRY_AGAIN
        self.abandoned: BaseException | None = None
        self._world = SOLO
        self._process = os.getpid()
        self._interrupts = 0
        self._other_children = set(multiprocessing.active_children())

    def share_with(self, world: World) -> None:
        self._world = world
        if world.size > 1:
            self.reason, self.code = None, TRY_AGAIN

    def request(self, reason: str, code: int = TRY_AGAIN) -> None:
        """Asks for a pause. A signal outranks a job's time limit."""
        if self.heard is None or self.heard[1] == TRY_AGAIN != code:
            self.heard = (reason, code)
        if self._world.size == 1:
            self.adopt([self.heard])

    def adopt(self, heard: Iterable[tuple[str, int] | None]) -> None:
        """Settles on the most urgent of the requests that the processes have heard."""
        if loudest := max(filter(None, heard), key=lambda pair: pair[1], default=None):
            self.reason, self.code = loudest

    def urgent(self) -> bool:
        """Whether this process should not wait for an evaluation to end."""
        return self.code != TRY_AGAIN or (self.heard is not None and self.heard[1] != TRY_AGAIN)

    def interrupt(self) -> None:
        """Raises `Interrupted` on all processes if any has heard a signal."""
        self.adopt(self._world.all_gather(self.heard))
        if self.code != TRY_AGAIN:
            raise Interrupted

    @contextmanager
    def installed(self) -> Iterator[None]:
        on_main = threading.current_thread() is threading.main_thread()  # Python allows handlers nowhere else
        with handling(dict.fromkeys(signals_to_handle() if on_main else (), self._handle)):
            yield

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:  # a process that user code forked expects the usual effect
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)
            return
        self._interrupts += number == signal.SIGINT
        if self._interrupts > 1:
            if interactive():
                raise KeyboardInterrupt
            for child in set(multiprocessing.active_children()) - self._other_children:
                child.kill()
            os._exit(128 + number)  # as with any kill, the last checkpoint stands
        self.request(signal.Signals(number).name, 128 + number)
