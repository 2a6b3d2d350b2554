"""Where the watchdog leaves word of a stall: standard error, the file of stacks, and the run's own records."""

import os
from contextlib import suppress
from pathlib import Path

from onward.base.errors import Cause, OnwardWarning, StoreError
from onward.compute.stacks import all_stacks
from onward.resilience.attempt import Deserted, Hang
from onward.resilience.sentinel import NOW, STACKS
from onward.runs.events import Failed, Hung, Stalled, now
from onward.runs.folder import RunFolder
from onward.runs.formats import event_line, json_line
from onward.runs.layout import INFO, TIMINGS, stalls_file
from onward.runs.records import State
from onward.writers.logger import RunLogger
from onward.writers.plain_warnings import say


def _stacks_entry(time: str, reason: str, stacks: str) -> str:
    return f"=== {time} {reason}\n\n{stacks}"


class StallLog:
    """Reports the stalls of one rank. It keeps to standard error until the run has taken its folder."""

    def __init__(self, folder: RunFolder, thread: int) -> None:
        self._folder, self._thread = folder, thread
        self._logger: RunLogger | None = None
        self._ended = False
        self.rank = 0

    def open(self, logger: RunLogger) -> None:
        self._logger = logger

    def close(self) -> None:
        self._logger = None

    @property
    def running(self) -> bool:
        return self._logger is not None and self._logger.running

    def _path(self, name: str) -> Path | None:
        return self._folder.path / name if self._logger and self._folder.path else None

    def prepared(self, reason: str, step: int) -> dict[str, str]:
        """Gives the text to append to each file after a hang in which this process can write nothing."""
        texts = {self._path(stalls_file(self.rank)): _stacks_entry(NOW, reason, STACKS)}
        if not self.rank:
            texts[self._path(TIMINGS)] = json_line(event_line(Hung(step=step, time=NOW, reason=reason)))
        return {str(path): text for path, text in texts.items() if path}

    def write_stacks(self, reason: str) -> str:
        """Writes all threads' stacks, and says where they are."""
        stacks = all_stacks(self._thread)
        if (path := self._path(stalls_file(self.rank))) and path.with_name(INFO).exists():
            with suppress(OSError, StoreError):
                self._folder.check_owner()
                with open(path, "a", encoding="utf-8", errors="backslashreplace") as file:
                    print(_stacks_entry(now(), reason, stacks), file=file)
                return f"the stacks are in {os.path.join(self._folder.name, path.name)}"
        say(f"the stacks of rank {self.rank}:\n{stacks}")
        return "the stacks are on standard error"

    def stalled(self, reason: str, step: int, timeout: float | None) -> None:
        ending = "Compute(timeout=...) would end a run that hangs" if timeout is None else "It has until its timeout"
        text = f"the run has stalled, with {reason}; {self.write_stacks(reason)}. {ending}"
        if self._logger is None:
            say(text)
            return
        with suppress(StoreError):
            self._folder.note_stall(reason)
        self._logger.time(Stalled(step=step, reason=reason))
        with suppress(OnwardWarning):  # the user's filter may make it an error, which nobody here would catch
            self._logger.warn(text)

    def moving_again(self) -> None:
        if self._logger is not None:
            with suppress(StoreError):
                self._folder.note_stall(None)

    def found(self, hang: Hang) -> None:
        text = f"{hang.reason}; {self.write_stacks(hang.reason)}"
        say(text)
        if self._logger is not None:
            self._logger.note(text)

    def ended(self, hang: Hang, step: int, *, saved: bool) -> None:
        """Records the end, once: either thread may be the one that ends the run."""
        if self._ended:
            return
        self._ended = True
        where = f"saved at step {step}" if saved else "the last checkpoint stands"
        text = f"giving up: {where}; start it again to go on"
        if not self.rank:
            say(text)
        if self._logger is not None and (info := self._folder.written) and info.status is State.RUNNING:
            with suppress(StoreError):
                self._logger.note(text)
                if isinstance(hang, Deserted):
                    self._logger.time(Failed(step=step, cause=Cause.LOST_PROCESS))
                else:
                    self._logger.time(Hung(step=step, reason=hang.reason))
                self._folder.update_info(status=State.INTERRUPTED, reason=hang.reason)

    def show_life(self) -> None:
        if self._logger is not None and not self.rank:
            self._folder.show_life()
