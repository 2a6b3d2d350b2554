"""Child processes that end with their parent: ranks, the sentinel, sweep workers and the senders of trackers.

The lifeline is a pipe that only the parent can write to, so the system closes it however the parent ends. It also
carries the parent's messages, a line of JSON each. This module imports no torch, since most children need none.
"""

import importlib
import io
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, NamedTuple, Self
from weakref import WeakSet

from onward.base.errors import Cause, cause_of
from onward.base.imports import import_for_good
from onward.base.secrets import masked
from onward.base.streams import reserve_standard_descriptors

PAUSE_SIGNALS = tuple(
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGHUP") if hasattr(signal, name)
)
_LIFELINE = "ONWARD_LIFELINE"  # the variable that holds its descriptor
_CAN_BLOCK = hasattr(signal, "pthread_sigmask")
_BOOTSTRAP = (
    "import json, sys; sys.path[:], *call = json.loads(sys.argv.pop()); from onward.child import _serve; _serve(*call)"
)
_unshared: WeakSet[io.FileIO] = WeakSet()


def _close_unshared() -> None:
    """Closes a forked process's copies of the pipes, which would hide the end of their owner from the reader."""
    for pipe in list(_unshared):
        pipe.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_unshared)


class Ending(NamedTuple):
    """How a process, or a piece of work in one, has ended.

    Attributes:
        detail: The cause in a few words, for people.
        status: The exit status, as a shell would report it.
        kind: What two endings share if they are the same failure: the type of the error, or the signal.
        orderly: The process has left by itself, and was not ended by its watchdog or by a signal.
        trace: The traceback of the error.
    """

    cause: Cause
    detail: str = ""
    status: int = 1
    kind: str = ""
    orderly: bool = True
    trace: str = ""

    @classmethod
    def of_error(cls, error: BaseException) -> Self:
        kind, trace = type(error).__name__, masked("".join(traceback.format_exception(error)))
        return cls(cause_of(error), " ".join(masked(f"{kind}: {error}").split())[:500], kind=kind, trace=trace)

    @classmethod
    def of_exit(cls, code: int) -> Self:
        """Describes a process that has left no word. `code` is negative for a signal, as `subprocess` gives it."""
        if code >= 0:
            kind = f"exit status {code}"
            return cls(Cause.FAILURE if code else Cause.FINISHED, kind, code, kind)
        number, kind = -code, f"signal {-code}"
        cause = Cause.PAUSE if number in PAUSE_SIGNALS else Cause.KILL if number == signal.SIGKILL else Cause.FAILURE
        return cls(cause, f"{kind}: {signal.strsignal(number) or 'a signal'}", 128 + number, kind, orderly=False)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        cause, *rest = json.loads(text)
        return cls(Cause(cause), *rest)


@contextmanager
def pause_signals_blocked() -> Iterator[None]:
    """Surrounds the start of a child. It inherits the mask, so no pause signal can hit it before it calls `shield`."""
    if not _CAN_BLOCK:
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, PAUSE_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def shield(handler: Callable[..., None] | signal.Handlers = signal.SIG_IGN) -> None:
    """Leaves the pause signals to the parent, which still needs this process while it saves."""
    for number in PAUSE_SIGNALS:
        signal.signal(number, handler)
    if _CAN_BLOCK:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, PAUSE_SIGNALS)


def end_with_parent(wait_for_parent: Callable[[], object], *, grace: float = 0, with_group: bool = False) -> None:
    """Starts a thread that ends this process `grace` seconds after `wait_for_parent` has returned.

    The process does not unwind: as with any kill, the last checkpoint stands.
    """

    def follow() -> None:
        wait_for_parent()
        threading.Event().wait(min(grace, threading.TIMEOUT_MAX))
        if with_group:
            os.killpg(0, signal.SIGKILL)
        os._exit(1)

    threading.Thread(target=follow, name="onward-watchdog", daemon=True).start()


class Child:
    """Starts a process, and holds its lifeline. The process takes the other end by making a `Parent`.

    Args:
        shares_input: It reads this process's standard input, which otherwise is the lifeline. Not on Windows.
        blocking: Whether `send` waits for room in the pipe, or raises BlockingIOError.
        options: More arguments of `subprocess.Popen`.
    """

    def __init__(
        self,
        command: Sequence[str],
        *,
        env: Mapping[str, str] = os.environ,
        pass_fds: Sequence[int] = (),
        shares_input: bool = False,
        blocking: bool = True,
        **options: Any,
    ) -> None:
        reserve_standard_descriptors()
        reader, writer = os.pipe()
        self._lifeline = _unshared_pipe(writer)
        if not blocking:
            os.set_blocking(writer, False)
        try:
            self.process = subprocess.Popen(
                command,
                env={**env, _LIFELINE: str(reader if shares_input else 0)},
                stdin=None if shares_input else reader,
                pass_fds=[*pass_fds, reader] if shares_input else pass_fds,
                **options,
            )
        except BaseException:
            self._lifeline.close()
            raise
        finally:
            os.close(reader)

    @classmethod
    def calling(
        cls, function: str, *, flags: Sequence[str] = (), shielded: bool = False, grace: float = 0, **options: Any
    ) -> Self:
        """Starts a Python that calls `function`, given as "module:name", with its `Parent`.

        Its standard output brings what it gives to `Parent.answer`; all that it prints goes to standard error.

        Args:
            flags: Options of the interpreter.
            shielded: It ignores the pause signals, from its birth.
            grace: The seconds for which it may outlive this process.
        """
        root = os.path.dirname(os.path.dirname(__file__))  # under -S, no import hook of an editable install finds it
        call = json.dumps([[*sys.path, root], function, shielded, grace], default=str)
        with pause_signals_blocked() if shielded else nullcontext():
            return cls([sys.executable, "-P", *flags, "-c", _BOOTSTRAP, call], **options)

    def send(self, message: object) -> None:
        """Sends a message to `Parent.receive`. Raises OSError if the child has gone."""
        _write_line(self._lifeline, json.dumps(message, default=str))

    def close(self) -> Ending:
        """Kills the process if it still runs, and waits for it."""
        self.process.kill()
        code = self.process.wait()
        for pipe in filter(None, (self._lifeline, self.process.stdout)):
            pipe.close()
        return Ending.of_exit(code)


class Parent:
    """The child's end of the lifeline. From its making, this process ends with its parent; see `end_with_parent`."""

    def __init__(self, *, answers: int | None = None, grace: float = 0, with_group: bool = False) -> None:
        given = int(os.environ.pop(_LIFELINE))
        # A thread that waits on sys.stdin would hang forked loader workers, and abort the interpreter's exit.
        self._lifeline = os.dup(given)
        os.close(given)
        reserve_standard_descriptors()
        self._answers = None if answers is None else _unshared_pipe(answers)
        self._messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
        end_with_parent(self._listen, grace=grace, with_group=with_group)

    def _listen(self) -> None:
        with open(self._lifeline, "rb") as lines:
            for line in lines:
                with suppress(ValueError):  # cut short by a kill, or by a full pipe
                    self._messages.put(json.loads(line))
        self._messages.put(None)

    def receive(self, timeout: float | None = None) -> Any:
        """Returns the next message, or None if the parent has ended. Raises `queue.Empty` after `timeout` seconds."""
        return self._messages.get(timeout=timeout)

    def answer(self, line: str) -> None:
        """Writes a line to the parent, if it still listens."""
        if self._answers is not None:
            with suppress(OSError):
                _write_line(self._answers, line)


def _unshared_pipe(descriptor: int) -> io.FileIO:
    pipe = io.FileIO(descriptor, "w")
    _unshared.add(pipe)
    return pipe


def _write_line(pipe: io.FileIO, line: str) -> None:
    if pipe.closed:
        raise BrokenPipeError
    rest = line.encode(errors="replace") + b"\n"
    while rest:
        rest = rest[os.write(pipe.fileno(), rest) :]


def _serve(function: str, shielded: bool, grace: float) -> None:
    """Runs in the process that `Child.calling` starts. The lifeline comes before an import that may take seconds."""
    if shielded:
        shield()
    reserve_standard_descriptors()
    parent = Parent(answers=os.dup(1), grace=grace)
    os.dup2(2, 1)
    module, _, name = function.partition(":")
    import_for_good(module)
    getattr(importlib.import_module(module), name)(parent)
