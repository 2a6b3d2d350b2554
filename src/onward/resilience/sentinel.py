"""A process that ends a trainer whose watchdog cannot: one that is stopped, or hangs in C with the GIL held.

This file is run as a script, and imports only the standard library. The watchdog sends it a line of JSON at every
tick, with the seconds that the current phase may take.
"""

import json
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from datetime import datetime
from typing import Any

_MARGIN = 4.0  # seconds; the trainer's own watchdog, and those of the other ranks, go first
_TICK = 0.5


class Sentinel:
    """The watchdog's side. `stacks` is the descriptor on which this process answers SIGURG with its stacks."""

    def __init__(self, stacks: int) -> None:
        reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        command = [sys.executable, "-IS", __file__, str(os.getpid()), str(stacks)]
        before = signal.pthread_sigmask(signal.SIG_BLOCK, _shielded())  # it inherits the mask
        try:
            self._process = subprocess.Popen(command, stdin=reader, pass_fds=[stacks])
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
            os.close(reader)

    def tell(self, **news: Any) -> None:
        with suppress(OSError):
            os.write(self._writer, json.dumps(news).encode() + b"\n")

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        os.close(self._writer)


def _shielded() -> list[int]:
    return [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2]


def _watch(trainer: int, stacks: int) -> None:
    """Silence is counted in ticks: if the whole job is suspended, so is the count."""
    news: dict[str, Any] = {"limit": float("inf")}
    silent, unread = 0.0, b""
    while silent < news["limit"] + _MARGIN:
        if select.select([0], [], [], _TICK)[0]:
            if not (more := os.read(0, 2**16)):
                return
            *lines, unread = (unread + more).split(b"\n")
            for line in lines:
                with suppress(ValueError):
                    news |= json.loads(line)
            silent = 0.0
        else:
            silent += _TICK
        if os.getppid() != trainer:
            return
    signal.alarm(3)  # the run folder may be what hangs
    signal.signal(signal.SIGALRM, lambda *_: os.kill(trainer, signal.SIGKILL))
    try:
        _report(trainer, stacks, news, silent)
    finally:
        os.kill(trainer, signal.SIGKILL)


def _report(trainer: int, stacks: int, news: dict[str, Any], silent: float) -> None:
    reason = (
        f"no progress for {silent:.0f} s after step {news['step']}: rank {news['rank']} is stopped, or hangs in a "
        "call that holds the GIL"
    )
    os.kill(trainer, signal.SIGURG)
    time.sleep(0.5)
    text = os.read(stacks, 2**20).decode(errors="replace") if select.select([stacks], [], [], 0)[0] else ""
    now = datetime.now().astimezone().isoformat(timespec="seconds")
    event = json.dumps({"step": news["step"], "time": now, "event": "hang", "reason": reason})
    for path, entry in ((news.get("stalls"), f"=== {now} {reason}\n\n{text}"), (news.get("timings"), event)):
        if path:
            with suppress(OSError), open(path, "a", encoding="utf-8") as file:
                print(entry, file=file)
    print(f"onward: {reason}; it is killed, and the last checkpoint stands", file=sys.stderr, flush=True)


if __name__ == "__main__":
    _watch(*map(int, sys.argv[1:]))
