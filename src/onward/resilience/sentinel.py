"""A process that ends a trainer whose watchdog cannot: one that is stopped, or hangs in C with the GIL held.

At every tick the watchdog tells it how long the current phase may take, and what to write if that time passes in
silence. The process imports this module, which must therefore stay light.
"""

import math
import os
import queue
import select
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from onward.base.pid_one import fatal_signal
from onward.child import Child, Parent

NOW, STACKS = "<<now>>", "<<stacks>>"  # in a prepared text, they stand for what is known only at the end
_MARGIN = 4.0  # seconds; the trainer's own watchdog, and those of the other ranks, go first
_TICK = 0.5
_TO_REPORT = 3.0  # seconds; the run folder may be what hangs


class _Orders(NamedTuple):
    """After `patience` seconds of silence: say the `reason`, append the `texts` to their files, and kill."""

    patience: float
    reason: str
    texts: dict[str, str]


class Sentinel:
    """Starts the sentinel and keeps it informed. This process answers SIGURG with its stacks, into `stacks`."""

    def __init__(self, stacks: int) -> None:
        self._child = Child.calling(
            f"{__name__}:watch", flags=["-IS"], shielded=True, blocking=False, pass_fds=[stacks]
        )
        self._send([os.getpid(), fatal_signal(), stacks])

    def tell(self, limit: float, step: int, rank: int, prepare: Callable[[str, int], dict[str, str]]) -> None:
        """Gives a sign of life. The phase may take `limit` seconds; `prepare` gives each file's text for a hang."""
        patience = limit + _MARGIN
        reason = (
            f"no progress for {patience:.0f} s after step {step}: rank {rank} is stopped, or hangs in a call that "
            "holds the GIL"
        )
        self._send(_Orders(patience, reason, prepare(reason, step)))

    def _send(self, message: object) -> None:
        with suppress(OSError):
            self._child.send(message)

    def close(self) -> None:
        self._child.close()


def watch(parent: Parent) -> None:
    """Runs in the sentinel. Silence is counted in ticks: if the whole job is suspended, so is the count."""
    if (first := parent.receive()) is None:
        return
    trainer, fatal, stacks = first
    orders, silent = _Orders(math.inf, "", {}), 0.0
    while silent < orders.patience:
        try:
            if (message := parent.receive(_TICK)) is None:
                return
            orders, silent = _Orders(*message), 0.0
        except queue.Empty:
            silent += _TICK
    report = threading.Thread(target=_report, args=[trainer, stacks, orders], daemon=True)
    report.start()
    report.join(_TO_REPORT)
    os.kill(trainer, fatal)


def _report(trainer: int, stacks: int, orders: _Orders) -> None:
    os.kill(trainer, signal.SIGURG)
    time.sleep(0.5)
    answer = os.read(stacks, 2**20).decode(errors="replace") if select.select([stacks], [], [], 0)[0] else ""
    now = datetime.now().astimezone().isoformat(timespec="seconds")
    for path, text in orders.texts.items():
        with suppress(OSError), open(path, "a", encoding="utf-8") as file:
            print(text.replace(NOW, now).replace(STACKS, answer), file=file)
    print(f"onward: {orders.reason}; it is killed, and the last checkpoint stands", file=sys.stderr, flush=True)
