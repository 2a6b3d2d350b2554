"""Everything that a run says, on its way to the files, the console and the user's writers."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from datetime import datetime
from typing import Any

from onward.compute.streams import flush_streams, ignoring_console_errors
from onward.core.errors import OnwardWarning, UsageError
from onward.store.folder import Folder
from onward.writers.console import Console, show_record, show_text
from onward.writers.lines import Lines, parse_lines
from onward.writers.writer import Record, Writer

METRICS, TIMINGS = "metrics.jsonl", "timings.jsonl"


def now() -> str:
    return datetime.now().astimezone().isoformat(timespec="seconds")


class RunLogger:
    """It touches no file before `open`, so a run that is refused changes nothing.

    Of several processes, all but the main process are `silent`.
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
        self._log: Lines | None = None
        self._early: list[Callable[[], None]] = []  # what was said before `open`
        self._warned: set[str] = set()

    def open(self, step: int | None, size: int) -> None:
        """Goes on after the checkpoint of `step`, when metrics.jsonl had `size` bytes; None is a new run."""
        self._metrics, self._timings, self._log = (self._lines(name) for name in (METRICS, TIMINGS, "log.txt"))
        if self._metrics.size < size:
            self.warn(f"{METRICS} is shorter than it was at step {step}; the missing lines stay missing")
        dropped = self._metrics.cut(size)
        if self._folder.path is not None:
            from onward.writers.tensorboard import TensorBoard  # it takes a fifth of a second to import

            self.writers.insert(0, TensorBoard(self._folder.path / "tensorboard"))
        first = 0 if step is None else step + 1
        standing = []
        if step is not None and dropped.startswith(b'{"step": %d,' % step):
            # Closing lines of this very step are void. Writers drop whole steps, so the rest is sent again.
            first, standing = step, [line for line in self.history() if line["step"] == step]
        for writer in self.writers:
            self._open.callback(getattr(writer, "close", lambda: None))
            getattr(writer, "start", lambda _: None)(first)
            for line in map(dict, standing):
                writer.write(Record(line.pop("step"), line.pop("epoch"), line.pop("split"), line))
        for say in self._early:
            say()

    def _lines(self, name: str) -> Lines:
        lines = Lines(self._folder, name)
        self._open.callback(lines.close)
        return lines

    @property
    def size(self) -> int:
        return self._metrics.size

    def history(self) -> list[dict[str, Any]]:
        return parse_lines(self._folder.read(METRICS))

    def write(self, record: Record) -> None:
        if self._silent:
            return
        if self._log is None:
            self._early.append(lambda: self.write(record))
            return
        if record.values:
            self._metrics.add_json({"step": record.step, "epoch": record.epoch, "split": record.split, **record.values})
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
        else:
            self._timings.add_json({"step": step, "time": now(), **values})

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

    def sync(self) -> None:
        self._folder.sync(METRICS)

    def close(self) -> None:
        self.console.close_bar()
        self._log = None
        self._open.close()
        flush_streams()
