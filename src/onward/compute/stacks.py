"""Gets the stacks of this process and of its loader workers, even of one that hangs in C with the GIL held.

A process that is asked by a signal writes them into a pipe, from faulthandler's handler in C.
"""

import faulthandler
import gc
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from multiprocessing.connection import Connection
from types import FrameType
from typing import Any, TypeVar

from onward.base.secrets import masked

T = TypeVar("T")

REQUEST = getattr(signal, "SIGURG", None)  # a process that does not expect it ignores it. Windows has none
_PATIENCE = 0.5  # seconds for a worker to begin its answer


@cache
def _pipe(process: int) -> tuple[Any, Any]:
    """Returns a pipe's ends to read and to write. A forked process gets its own, or it would read its parent's."""
    reader, writer = multiprocessing.Pipe(duplex=False)
    if REQUEST is not None:
        os.set_blocking(writer.fileno(), False)  # a full pipe must not hold up the process that answers
    return reader, writer


def answers() -> Connection:
    reader: Connection = _pipe(os.getpid())[0]
    return reader


def channel() -> Connection:
    """Where this process's workers are to answer. It can be sent to one under any start method."""
    writer: Connection = _pipe(os.getpid())[1]
    return writer


def answer_into(writer: Connection) -> None:
    if REQUEST is not None:
        faulthandler.register(REQUEST, writer.fileno(), all_threads=True, chain=True)


@contextmanager
def answering() -> Iterator[None]:
    """Makes this process, and any that it forks meanwhile, answer requests for its stacks."""
    answer_into(channel())
    try:
        yield
    finally:
        if REQUEST is not None:
            faulthandler.unregister(REQUEST)


def of_each_thread(describe: Callable[[FrameType], T]) -> dict[int, T]:
    """Describes the stack of each thread from its innermost frame, with the garbage collector paused.

    Python 3.11 may collect in the midst of `f_back`. A finaliser can then let the other thread go on and leave that
    frame, which ends the process with a segmentation fault.
    """
    collects = gc.isenabled()
    gc.disable()
    try:
        # No frame is kept in a variable: this one would then refer to itself, and hold the others with their tensors.
        return {identifier: describe(frame) for identifier, frame in sys._current_frames().items()}
    finally:
        if collects:
            gc.enable()


def all_stacks(first: int | None) -> str:
    """Formats the stacks of every thread, beginning with the thread `first`, and of every child process."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    threads = of_each_thread(lambda frame: "".join(traceback.format_stack(frame)))
    sections = [
        f"Thread {names.get(identifier, identifier)} (most recent call last):\n{threads[identifier]}"
        for identifier in sorted(threads, key=lambda other: other != first)
        if not names.get(identifier, "").startswith("onward-watchdog")
    ]
    for child in sorted(multiprocessing.active_children(), key=lambda child: child.pid or 0):
        stacks = _ask(child.pid or 0) or "It does not answer: it is stopped, in the kernel, or no loader worker.\n"
        sections.append(f"Worker process {child.pid}:\n{stacks}")
    return masked("\n".join(sections))


def _ask(process: int) -> str:
    if REQUEST is None:
        return ""
    _read(0)  # what nobody has asked for
    with suppress(ProcessLookupError):
        os.kill(process, REQUEST)
    return _read(_PATIENCE)


def _read(patience: float) -> str:
    reader, text = answers(), b""
    while reader.poll(0.02 if text else patience):
        text += os.read(reader.fileno(), 2**16)
    return text.decode(errors="replace")
