"""Where the watchdog leaves word of a stall: standard error, stalls.txt, and the run's own records."""

import os
import sys
from contextlib import suppress
from pathlib import Path

from onward.base.errors import OnwardWarning, StoreError
from onward.base.streams import ignoring_console_errors
from onward.compute.stacks import all_stacks
from onward.resilience.attempt import Hang
from onward.store.files import INFO, LOCK
from onward.store.folder import Folder
from onward.store.jsonl import TIMINGS
from onward.store.restarts import HANG
from onward.store.run_info import RunInfo
from onward.writers.logger import RunLogger, now


def say(text: str) -> None:
    if sys.stderr is not None:
        with ignoring_console_errors():
            print(f"onward: {text}", file=sys.stderr)


class StallLog:
    """It keeps to standard error until the run has taken its folder."""

    def __init__(self, folder: Folder, thread: int) -> None:
        self._folder, self._thread = folder, thread
        self._logger: RunLogger | None = None
        self._info: RunInfo | None = None
        self._ended = False
        self.rank = 0

    def open(self, logger: RunLogger, info: RunInfo) -> None:
        self._logger, self._info = logger, info

    def close(self) -> None:
        self._logger = self._info = None

    def paths(self) -> dict[str, str | None]:
        """The files that a stall of this rank goes into."""
        folder = self._folder.path if self._info else None
        name = f"stalls-rank-{self.rank}.txt" if self.rank else "stalls.txt"
        return {
            "stalls": str(folder / name) if folder else None,
            "timings": str(folder / TIMINGS) if folder and not self.rank else None,
        }

    def write_stacks(self, reason: str) -> str:
        """Says where they are."""
        stacks = all_stacks(self._thread)
        if (path := self.paths()["stalls"]) and Path(path).with_name(INFO).exists():
            with suppress(OSError, StoreError):
                self._folder.check_owner()
                with open(path, "a", encoding="utf-8", errors="backslashreplace") as file:
                    file.write(f"=== {now()} {reason}\n\n{stacks}\n")
                return f"the stacks are in {os.path.join(self._folder.name, os.path.basename(path))}"
        say(f"the stacks of rank {self.rank}:\n{stacks}")
        return "the stacks are on standard error"

    def stalled(self, reason: str, step: int, timeout: float | None) -> None:
        ending = "Compute(timeout=...) would end a run that hangs" if timeout is None else "It has until its timeout"
        text = f"the run has stalled, with {reason}; {self.write_stacks(reason)}. {ending}"
        if self._logger is None or self._info is None:
            say(text)
            return
        with suppress(StoreError):
            self._info.note_stall(reason)
        self._logger.time(step, {"event": "stall", "reason": reason})
        with suppress(OnwardWarning):  # the user's filter may make it an error, which nobody here would catch
            self._logger.warn(text)

    def moving_again(self) -> None:
        if self._info is not None:
            with suppress(StoreError):
                self._info.note_stall(None)

    def found(self, hang: Hang) -> None:
        text = f"{hang.reason}; {self.write_stacks(hang.reason)}"
        say(text)
        if self._logger is not None:
            self._logger.note(text)

    def ended(self, hang: Hang, step: int, *, saved: bool) -> None:
        """Either thread may be the one that ends the run."""
        if self._ended:
            return
        self._ended = True
        where = f"saved at step {step}" if saved else "the last checkpoint stands"
        text = f"giving up: {where}; start it again to go on"
        if not self.rank:
            say(text)
        if self._logger is not None and self._info is not None and self._info.now["status"] == "running":
            with suppress(StoreError):
                self._logger.note(text)
                self._logger.time(step, {"event": HANG, "reason": hang.reason})
                self._info.record("interrupted", hang.reason)

    def show_life(self) -> None:
        """The lock file's time tells `onward status` that this process is neither frozen nor gone."""
        if self._info is not None and self._folder.path is not None and not self.rank:
            with suppress(OSError):
                os.utime(self._folder.path / LOCK)
