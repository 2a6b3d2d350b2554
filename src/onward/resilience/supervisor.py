"""`--restarts` and `--processes`: runs a training command in child processes, and again if that may help."""

import os
import signal
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType

from onward.base.errors import Cause
from onward.compute.signals import TRY_AGAIN, handling, signals_to_handle
from onward.resilience.attempt import SLOT_BYTES, ask_for_requeue
from onward.resilience.processes import POLL, Outcome, Ranks
from onward.writers.plain_warnings import say

FIRST_DELAY, LONGEST_DELAY = 10.0, 600.0  # seconds before a restart after a storage error; it doubles each time
_MOST_STOPPED = 60.0  # seconds; it covers the start-up, before the child's own watchdog runs


class RestartPolicy:
    """Decides on restarts, from the way that each attempt has ended.

    Attributes:
        delay: The seconds to wait before the next attempt.
        bug: Whether the last failure has come back at the same step.
    """

    def __init__(self, restarts: int) -> None:
        self._restarts, self._used = restarts, 0
        self._last: dict[str, tuple[int | None, str]] = {}  # by cause: the step, and the kind of error
        self._storage_step = -1
        self.delay, self.bug = 0.0, False

    def goes_on(self, outcome: Outcome) -> bool:
        """Decides whether to start another attempt, and says why."""
        cause, detail, step = outcome.ending.cause, outcome.ending.detail, outcome.step
        if cause in (Cause.PAUSE, Cause.REFUSAL) or not self._restarts:
            return False
        what = f"a {cause} {'in start-up' if step is None else f'after step {step}'} ({detail})"
        if self._has_come_back(outcome):
            self.bug = True
            say(f"error: {what} has come back at the same place. That is a bug, which no restart will cure")
            return False
        if self._used == self._restarts:
            say(f"error: {what}, and all {self._restarts} restarts are used up")
            return False
        self._used += 1
        self._set_delay(outcome)
        say(f"{what}; restart {self._used} of {self._restarts}" + (f", in {self.delay:g} s" if self.delay else ""))
        return True

    def _has_come_back(self, outcome: Outcome) -> bool:
        """Tells whether an attempt has ended like this before, at the same step.

        All of start-up is one place, so two kills there tell nothing. A lost process follows from something else.
        """
        cause, step = outcome.ending.cause, outcome.step
        if cause in (Cause.STORAGE, Cause.LOST_PROCESS) or (cause in (Cause.KILL, Cause.HANG) and step is None):
            return False
        place = step, outcome.ending.kind
        before, self._last[cause] = self._last.get(cause), place
        return before == place

    def _set_delay(self, outcome: Outcome) -> None:
        if outcome.ending.cause != Cause.STORAGE:
            self.delay = 0.0
            return
        got_further = outcome.step is not None and outcome.step > self._storage_step
        self.delay = FIRST_DELAY if got_further or not self.delay else min(2 * self.delay, LONGEST_DELAY)
        self._storage_step = max(self._storage_step, outcome.step or 0)


class Supervisor:
    """Passes the pause signals on to the children, and starts none again after one."""

    def __init__(self, ranks: Ranks, timeout: float | None) -> None:
        self._ranks = ranks
        self._most_stopped = _MOST_STOPPED if timeout is None else timeout + 3  # the other ranks are to name it first
        self._signal: int | None = None

    def run(self, policy: RestartPolicy) -> int:
        after: str | None = None
        with self._forwarding():
            while self._signal is None:
                with self._ranks.started(after):
                    if self._signal is not None:  # not all were there to hear it
                        break
                    outcome = self._ranks.wait(self._most_stopped)
                if (status := outcome.ending.status) == 0:
                    return 0
                if self._signal is None and not policy.goes_on(outcome):
                    return 1 if policy.bug and status == TRY_AGAIN else status  # 75 would have the bug requeued
                if outcome.step is not None or after is None:  # a start-up leaves no line in the run's log
                    after = outcome.ending.cause
                deadline = time.monotonic() + policy.delay
                while self._signal is None and time.monotonic() < deadline:
                    time.sleep(POLL)
        return 128 + self._signal

    @contextmanager
    def _forwarding(self) -> Iterator[None]:
        with handling(dict.fromkeys(signals_to_handle(), self._forward) | {signal.SIGTSTP: self._suspend}):
            yield

    def _forward(self, number: int, frame: FrameType | None) -> None:
        self._signal = self._signal or number
        for child in self._ranks.children:
            child.signal(number)
            child.signal_group(signal.SIGCONT)  # one that is stopped can then save

    def _suspend(self, number: int, frame: FrameType | None) -> None:
        """Suspends the ranks along with this process, the only one that Ctrl-Z reaches."""
        for child in self._ranks.children:
            child.signal_group(signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        for child in self._ranks.children:
            child.signal_group(signal.SIGCONT)


def supervise(command: Sequence[str], *, processes: int, restarts: int, timeout: float | None) -> int:
    """Gives the exit status that one process without a supervisor would have had."""
    with tempfile.TemporaryFile(buffering=0) as slots:
        slots.write(bytes(processes * SLOT_BYTES))  # now, so that a disk that fills up later cannot fault the pages
        status = Supervisor(Ranks(command, processes, slots.fileno()), timeout).run(RestartPolicy(restarts))
    ask_for_requeue(status)
    return status
