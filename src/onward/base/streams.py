"""Keeps a closed, broken or full standard output or error from ending a run."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

_GONE_FOR_GOOD = (errno.EPIPE, errno.EIO, errno.EBADF)  # unlike a full disk


@contextmanager
def ignoring_console_errors() -> Iterator[None]:
    """Surrounds a write to standard error. A closed stream raises ValueError, and a broken pipe OSError."""
    with suppress(OSError, ValueError):
        yield
    _flush(sys.stderr)


def flush_streams() -> None:
    """Flushes standard output and error, and drops what cannot be written."""
    _flush(sys.stdout)
    _flush(sys.stderr)


def reserve_standard_descriptors() -> None:
    """Opens the null device in the place of a closed descriptor 0, 1 or 2.

    Otherwise a log would be opened under that number, and whatever a C library prints would land in it.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def _flush(stream: TextIO) -> None:
    """Bytes that stayed in the buffer would fail every later flush, and turn the exit status into 120."""
    try:
        stream.flush()
    except (AttributeError, ValueError, BlockingIOError):  # it is None, closed, or busy for the moment
        pass
    except OSError as error:
        with suppress(AttributeError, OSError, ValueError):  # a stand-in for the stream has no descriptor
            _flush_into_null_device(stream, stay=error.errno in _GONE_FOR_GOOD)


def _flush_into_null_device(stream: TextIO, *, stay: bool) -> None:
    reserve_standard_descriptors()
    descriptor = stream.fileno()
    original, null = os.dup(descriptor), os.open(os.devnull, os.O_WRONLY)
    try:
        os.dup2(null, descriptor)
        stream.flush()
    finally:
        if not stay:
            os.dup2(original, descriptor)
        os.close(original)
        os.close(null)
