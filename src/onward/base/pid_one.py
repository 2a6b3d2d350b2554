"""Makes a container's command as mortal as any other process.

The first process of a PID namespace gets no signal for which it has no handler, and no SIGKILL from its own children.
"""

import os
import signal
from contextlib import suppress


def heed_sigterm() -> None:
    """Gives SIGTERM its usual effect on PID 1, or a pod that is told to stop during start-up would begin to train."""
    if os.getpid() == 1 and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        with suppress(ValueError):  # Python allows handlers on the main thread only
            signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))


def fatal_signal() -> int:
    """Gives a signal with which a child can end this process, even while the GIL is held."""
    if os.getpid() != 1:
        return signal.SIGKILL
    import ctypes

    libc = ctypes.CDLL(None)
    libc.signal(signal.SIGRTMAX, libc._exit)  # so the signal's number becomes the exit status
    return signal.SIGRTMAX
