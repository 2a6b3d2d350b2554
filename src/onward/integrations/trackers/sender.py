"""The process that keeps a tracker up to date with a run.

Its parent sends the job, and then the run's outcome; if the second never comes, the trainer was killed. Each line that
it answers is a warning, or if empty, a sign of progress.
"""

import sys
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from onward.child import Parent
from onward.integrations.trackers.backlog import Backlog, Say, Tracker, could_not_send
from onward.runs.lock import Lock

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
        """Tells the sender how the run has ended. Any thread may call it."""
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
                if self._failures == 1 or last_try:  # one failure may be no more than a broken connection
                    self._say(could_not_send(f"{type(error).__name__}: {error}"))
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


def _connect(job: Mapping[str, Any], say: Say) -> Tracker:
    if job["library"] == "wandb":
        from onward.integrations.trackers.to_wandb import WandBRun

        say("")  # the import takes seconds
        return WandBRun(job["run"], job["options"], Path(job["state"], "sent.jsonl"), say)
    from onward.integrations.trackers.to_mlflow import MLflowRun

    say("")
    return MLflowRun(job["run"], job["options"], say)


def serve(parent: Parent) -> None:
    """Runs in the sender's process. It outlives a killed trainer by the tracker's timeout at most."""

    def say(text: str) -> None:
        parent.answer(" ".join(text.split()))

    if (job := parent.receive()) is None:
        return
    state = Path(job["state"])
    sender = Sender(lambda: _connect(job, say), Path(job["run"]["folder"]), state / "media", say)
    threading.Thread(target=lambda: sender.end(parent.receive() or KILLED), daemon=True).start()
    with Lock(state / ".lock").held():  # the sender of a killed attempt may still be closing its run
        sys.exit(0 if sender.run() else 1)
