"""Lets the watchdog hear signals that a blocked main thread cannot, and raise an exception in that thread."""

import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Any

from onward.child import PAUSE_SIGNALS
from onward.compute.signals import handling
from onward.resilience.phases import is_waiting

_INTERRUPT: Any = getattr(signal, "SIGVTALRM", None)  # one that hardly any program uses
_listening = False


def _stop_listening() -> None:
    """Stops listening in a forked process, whose signals are none to the trainer."""
    if _listening:
        signal.set_wakeup_fd(-1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_listening)


class Interrupter:
    """Hears signals for the watchdog, and raises its exceptions in the main thread.

    For a run on another thread, where Python allows no handlers, it does neither.

    Attributes:
        worker_death: torch's error about a loader worker that has died, until it is raised.
    """

    def __init__(self) -> None:
        self.worker_death: BaseException | None = None
        self._pending: tuple[BaseException, Callable[[], None]] | None = None
        self._armed = True
        self._undo = ExitStack()
        self._heard: socket.socket | None = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        with self._undo:
            if _INTERRUPT is not None and threading.current_thread() is threading.main_thread():
                self._undo.enter_context(handling({_INTERRUPT: self._raise}))
                self._listen()
            yield
        self.worker_death = self._pending = None  # their tracebacks hold the model

    def _listen(self) -> None:
        """Has each signal written to a socket at once, since a handler in Python would wait for the main thread."""
        global _listening
        self._heard, wakeup = map(self._undo.enter_context, socket.socketpair())
        self._heard.setblocking(False)
        wakeup.setblocking(False)
        if (other := signal.set_wakeup_fd(wakeup.fileno(), warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(other)  # an event loop's
            return
        _listening = True
        self._undo.callback(globals().update, _listening=False)
        self._undo.callback(signal.set_wakeup_fd, -1)

    def heard(self) -> int | None:
        """Gives a pause signal that has come since the last call."""
        if self._heard is not None:
            with suppress(OSError):
                return next((number for number in self._heard.recv(2**16) if number in PAUSE_SIGNALS), None)
        return None

    def defer_worker_deaths(self) -> None:
        """Holds back torch's error about a dead worker, which would come in mid-step, when nothing can be saved."""
        from torch.utils.data._utils.signal_handling import _set_SIGCHLD_handler

        if self._heard is None:
            return
        _set_SIGCHLD_handler()
        if callable(torchs := signal.getsignal(signal.SIGCHLD)):

            def defer(number: int, frame: FrameType | None) -> None:
                try:
                    torchs(number, frame)
                except RuntimeError as error:
                    self.worker_death = error.with_traceback(None)

            self._undo.enter_context(handling({signal.SIGCHLD: defer}))

    def interrupt(self, error: BaseException, on_raise: Callable[[], None] = lambda: None) -> None:
        """Raises the error in the main thread, once that runs Python or a system call that a signal cuts short."""
        if self._heard is not None:
            self._pending = error, on_raise
            signal.pthread_kill(threading.main_thread().ident or 0, _INTERRUPT)

    def disarm(self) -> None:
        """Raises nothing from now on: the main thread is on its way out, and must not be disturbed as it saves."""
        self._armed = False

    def _raise(self, number: int, frame: FrameType | None) -> None:
        pending, self._pending = self._pending, None
        if pending and self._armed and not is_waiting(frame):  # half an exchange would put the ranks out of step
            error, on_raise = pending
            on_raise()
            raise error
