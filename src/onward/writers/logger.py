"""Everything that a run says, on its way to the files, the console and the user's writers."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import datetime
from typing import Any

from onward.base.errors import OnwardWarning, StoreError, UsageError
from onward.base.streams import flush_streams, ignoring_console_errors
from onward.compute.distributed.world import SOLO, World
from onward.store.folder import Folder
from onward.store.jsonl import METRICS as METRICS
from onward.store.jsonl import TIMINGS as TIMINGS
from onward.store.jsonl import count_damaged, describe_damage, read_blocks
from onward.store.run_info import RunInfo
from onward.writers.console import Console, show_record, show_text
from onward.writers.log_copy import LogCopy
from onward.writers.log_file import LogFile, json_line
from onward.writers.resumed_log import end_of_step, is_as_saved, last_lines
from onward.writers.writer import Record, Writer, send_lines


def now(precision: str = "seconds") -> str:
    return datetime.now().astimezone().isoformat(timespec=precision)


class RunLogger:
    """It touches no file before `open`, so a run that is refused changes nothing.

    Of several processes, all but the main process are `silent`. A log that cannot be written gets a warning, and the
    run goes on.
    """

    def __init__(
        self, folder: Folder, writers: Sequence[Writer] = (), progress: bool = False, *, silent: bool = False
    ) -> None:
        for writer in writers:
            if not callable(getattr(writer, "write", None)):
                raise UsageError(f"the writer {writer!r} has no write method; subclass onward.Writer")
        self.console = Console(progress and not silent)
        self.writers = [] if silent else list(writers)
        self._silent = silent
        self._folder = folder
        self._open = ExitStack()
        self._log: LogFile | None = None
        self._early: list[Callable[[], None]] = []  # what was said before `open`
        self._warned: set[str] = set()

    def open(self, step: int | None, size: int, info: RunInfo) -> LogCopy:
        """Goes on after the checkpoint of `step`, when metrics.jsonl had `size` bytes; None is a new run.

        Returns the lines that the log had beyond that checkpoint.
        """
        self._metrics, self._timings, self._log = (self._log_file(name) for name in (METRICS, TIMINGS, "log.txt"))
        dropped = LogCopy()
        if step is None:
            self._metrics.cut(0)
        elif not self._silent:
            dropped = self._cut_metrics(step, size)
        if self._folder.path is not None:
            from onward.writers.tensorboard import TensorBoard  # it takes a fifth of a second to import

            self.writers.insert(0, TensorBoard(self._folder.path / "tensorboard", self.warn))
        first = 0 if step is None else step + 1
        standing = []
        if step is not None and next(iter(dropped), {}).get("step") == step:
            # Closing lines of this very step are void. Writers drop whole steps, so the rest is sent again.
            first, standing = step, last_lines(self._metrics.file, step)
        for writer in self.writers:
            self._open.callback(getattr(writer, "close", lambda: None))
            self._describe_to(writer, info)
            getattr(writer, "start", lambda _: None)(first)
            send_lines(writer, standing)
        if step is not None and any(line.get("split", "").startswith("train") for line in standing):
            for line in [each for each in last_lines(self._timings.file, step) if "event" not in each][-1:]:
                self._send_timings(line)
        early, self._early = self._early, []
        for say in early:
            say()
        return dropped

    def describe(self, info: RunInfo) -> None:
        """In place of `open`, for a run that is finished already. A tracker may have yet to catch up with it."""
        for writer in self.writers:
            self._describe_to(writer, info)

    def _describe_to(self, writer: Writer, info: RunInfo) -> None:
        if describe := getattr(writer, "onward_describe", None):
            describe(info.description())
        if take_outcome := getattr(writer, "onward_outcome", None):
            self._open.callback(lambda: take_outcome(info.outcome()))

    def _log_file(self, name: str) -> LogFile:
        file = LogFile(self._folder, name, self.warn)
        self._open.callback(file.close)
        return file

    def _cut_metrics(self, step: int, size: int) -> LogCopy:
        """Drops the lines beyond the checkpoint, and returns them."""
        file, dropped = self._metrics.file, LogCopy()
        with self.going_on_without(f"the earlier lines of {METRICS}"):
            if not is_as_saved(file, step, size):
                size, saved_size = end_of_step(file, step), size
                if size < saved_size:
                    self.warn(f"{METRICS} is shorter than it was at step {step}; the missing lines stay missing")
                else:
                    self.warn(f"{METRICS} was changed after step {step} was saved; its lines up to that step stay")
            for block in read_blocks(file, size):
                dropped.add(block)
            self._metrics.cut(size)
            if damaged := count_damaged(self._metrics.file):
                self.warn(describe_damage(damaged))
        return dropped

    @property
    def size(self) -> int:
        return self._metrics.size

    def history(self, world: World = SOLO) -> LogCopy:
        """Copies the main process's metrics.jsonl to each process of `world`, a block at a time."""
        copy, blocks = LogCopy(), self._metrics_blocks()
        while block := world.broadcast(next(blocks, b"")):
            copy.add(block)
        return copy

    def _metrics_blocks(self) -> Iterator[bytes]:
        with self.going_on_without(f"the lines of {METRICS}"), self._folder.open(METRICS) as file:
            if damaged := count_damaged(file):
                self.warn(describe_damage(damaged))
            yield from read_blocks(file)

    def write(self, record: Record) -> None:
        if self._silent:
            return
        if self._log is None:
            self._early.append(lambda: self.write(record))
            return
        if record.values:
            line = {"step": record.step, "epoch": record.epoch, "split": record.split, **record.values}
            self._metrics.add(json_line(line))
            self.console.write(record)
            if record.split.partition("/")[0] != "train":
                self.note(show_record(record))
        for name, item in record.media.items():
            if isinstance(item, str) and record.split.partition("/")[0] != "train":
                self.inform(f"step {record.step}  {record.split}: {name}\n{show_text(item)}")
        if record.values or record.media:
            for writer in self.writers:
                writer.write(record)

    def time(self, step: int, values: dict[str, Any]) -> None:
        if self._silent:
            return
        if self._log is None:
            self._early.append(lambda: self.time(step, values))
            return
        line = {"step": step, "time": now(), **values}
        self._timings.add(json_line(line))
        self._send_timings(line)

    def _send_timings(self, line: dict[str, Any]) -> None:
        for writer in self.writers:
            if take_timings := getattr(writer, "onward_timings", None):
                take_timings(line)

    def note(self, text: str) -> None:
        if self._log is None:
            self._early.append(lambda: self.note(text))
        else:
            self._log.add(f"{now()} {text}")

    def inform(self, text: str) -> None:
        self.note(text)
        self.console.say(text)

    def warn(self, text: str) -> None:
        if text not in self._warned and not self._silent:
            self._warned.add(text)
            self.note(f"warning: {text}")
            with ignoring_console_errors():
                warnings.warn(text, OnwardWarning, stacklevel=2)

    @contextmanager
    def going_on_without(self, what: str) -> Iterator[None]:
        """Surrounds the use of a file that the run does not depend on, and turns its failure into a warning."""
        self._folder.check_owner()
        try:
            yield
        except (OSError, StoreError) as error:
            self._folder.check_owner()
            self.warn(f"{error}; the run goes on without {what}")

    def sync(self) -> None:
        """Puts the logs on the disk. It raises only if the folder is no longer this trainer's."""
        self._folder.renew_lock()
        if self._log is not None:
            self._metrics.sync()
            self._timings.catch_up()
            self._log.catch_up()

    def close(self) -> None:
        self.console.close_bar()
        self._log = None
        self._open.close()
        self.writers = []  # TensorBoard's refers to this logger, and a cycle would keep the others in memory
        flush_streams()
