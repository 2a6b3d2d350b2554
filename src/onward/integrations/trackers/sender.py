"""The process that keeps a tracker up to date with a run.

Its standard input brings the job, and then the run's outcome, as a line of JSON each. If it ends without the second,
the trainer was killed. Each line of its standard output is a warning, or if empty, a sign of progress.
"""

import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import filelock

from onward.integrations.trackers.backlog import Backlog, Say, Tracker

_POLL_SECONDS, _LONGEST_PAUSE = 1, 60
_ROWS_AT_ONCE = 200
KILLED = {"status": "killed", "reason": None, "result": None}


class Sender:
    """Sends until the run has an outcome. `connect` opens the run in the tracker, and finds out what that has."""

    def __init__(self, connect: Callable[[], Tracker], folder: Path, spool: Path, say: Say) -> None:
        self._connect, self._folder, self._spool, self._say = connect, folder, spool, say
        self._outcome: Mapping[str, Any] | None = None
        self._ended = threading.Event()
        self._failures = 0

    def end(self, outcome: Mapping[str, Any]) -> None:
        """From any thread."""
        self._outcome = outcome
        self._ended.set()

    def run(self) -> bool:
        """Tells whether the tracker has everything. Once the run has ended, it tries only once more."""
        while True:
            last_try = self._ended.is_set()
            try:
                self._follow(self._connect())
                return True
            except Exception as error:  # each library has many of its own, and so have the layers beneath
                if not self._failures:
                    reason = f"{type(error).__name__}: {error}"[:400]
                    self._say(f"could not send ({reason}); the run goes on, and the tracker catches up later")
                if last_try:
                    return False
                self._ended.wait(min(_POLL_SECONDS * 2**self._failures, _LONGEST_PAUSE))
                self._failures = min(self._failures + 1, 10)

    def _follow(self, tracker: Tracker) -> None:
        backlog = Backlog(self._folder, self._spool, tracker)
        # After a kill the logs may already be the next attempt's.
        while (outcome := self._outcome) is not KILLED:
            rows = list(backlog.take(outcome["status"] if outcome else None).items())
            for start in range(0, len(rows), _ROWS_AT_ONCE):
                tracker.send(dict(rows[start : start + _ROWS_AT_ONCE]))
                self._failures = 0
                if self._ended.is_set():
                    self._say("")
            if outcome is not None:
                break
            self._ended.wait(_POLL_SECONDS)
        tracker.finish(outcome or KILLED)


def _connector(job: Mapping[str, Any], say: Say) -> Callable[[], Tracker]:
    def connect() -> Tracker:
        if job["library"] == "wandb":
            from onward.integrations.trackers.to_wandb import WandBRun

            say("")
            return WandBRun(job["run"], job["options"], Path(job["state"], "sent.jsonl"), say)
        from onward.integrations.trackers.to_mlflow import MLflowRun

        say("")
        return MLflowRun(job["run"], job["options"], say)

    return connect


def main() -> None:
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2"):  # the trainer pauses at these, and then has more to send
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    messages = os.dup(1)
    with suppress(OSError):
        os.dup2(2, 1)  # what the libraries print

    def say(text: str) -> None:
        with suppress(OSError):
            os.write(messages, " ".join(text.split()).encode(errors="replace") + b"\n")

    orders = os.fdopen(os.dup(0), "rb")  # a thread that reads sys.stdin would abort the interpreter's exit
    if not (first := orders.readline()).endswith(b"\n"):
        return
    job = json.loads(first)
    state = Path(job["state"])
    sender = Sender(_connector(job, say), Path(job["run"]["folder"]), state / "media", say)

    def listen() -> None:
        line = orders.readline()
        sender.end(json.loads(line) if line.endswith(b"\n") else KILLED)
        orders.read()
        time.sleep(job["timeout"])  # the trainer is gone, and nobody else would end a sender that hangs
        os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
    with filelock.FileLock(state / ".lock"):  # the sender of a killed attempt may still be closing its run
        sys.exit(0 if sender.run() else 1)


if __name__ == "__main__":
    main()
