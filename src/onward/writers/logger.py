"""Everything that a run says, on its way to the files, the console and the user's writers."""

import json
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import PurePath
from typing import Any

from onward.base.errors import OnwardWarning, StoreError, UsageError
from onward.base.heartbeat import Phase, during
from onward.base.secrets import masked
from onward.base.streams import flush_streams, ignoring_console_errors
from onward.base.warned import listening
from onward.compute.distributed.world import SOLO, World
from onward.runs import formats, log
from onward.runs.checkpoint import Checkpoint
from onward.runs.events import Event, Window, now
from onward.runs.folder import RunFolder
from onward.runs.layout import METRICS, TENSORBOARD, TEXT_LOG, TIMINGS, WITNESSES
from onward.runs.log_file import LogCopy, LogFile
from onward.runs.records import CONFIG_PREFIX, Record, RunInfo, State, Witness, config_in, is_training
from onward.writers.console import Console, show_record, show_text
from onward.writers.writer import Writer


class RunLogger:
    """Writes a run's logs. It touches no file before `open`, so a run that is refused changes nothing.

    Of several processes, all but the main process are `silent`. A log that cannot be written gets a warning, and the
    run goes on.
    """

    def __init__(
        self, folder: RunFolder, writers: Sequence[Writer] = (), progress: bool = False, *, silent: bool = False
    ) -> None:
        for writer in writers:
            if not isinstance(writer, Writer):
                raise UsageError(f"{writer!r} is not a writer; pass an instance of a subclass of onward.Writer")
        self.console = Console(progress and not silent)
        self.writers = [] if silent else list(writers)
        self._silent = silent
        self._folder = folder
        self._open = ExitStack()
        self._log: LogFile | None = None
        self._early: list[Callable[[], None]] = []  # what was said before `open`
        self._warned: set[str] = set()
        self._noted: set[str] = set()
        self._open.enter_context(listening(self._note_warning))

    @property
    def running(self) -> bool:
        """Whether this process has begun the run, and has not yet recorded its end."""
        return (info := self._folder.written) is not None and info.status is State.RUNNING

    def open(self, saved: Checkpoint | None, info: RunInfo) -> Iterator[Record]:
        """Goes on after a checkpoint, or begins anew. Returns the lines that the log had beyond that checkpoint."""
        self._metrics, self._timings, self._log = (self._log_file(name) for name in (METRICS, TIMINGS, TEXT_LOG))
        self._witnesses, dropped = self._log_file(WITNESSES), LogCopy()
        self._open.callback(setattr, self, "_log", None)  # after the writers, which may warn as they close
        if saved is None:
            self._metrics.cut(0)
            self._witnesses.cut(0)
        elif not self._silent:
            dropped = self._cut_metrics(saved.step, saved.about.metrics_bytes)
        if self._folder.path is not None:
            from onward.writers.tensorboard import TensorBoard  # it takes a fifth of a second to import

            self.writers.insert(0, TensorBoard(self._folder.path / TENSORBOARD, self.warn))
        # Closing lines of the checkpoint's very step are void. Writers drop whole steps, so the rest is sent again.
        if saved is not None and (first := next(dropped.records(), None)) and first.step == saved.step:
            self._start_writers(info, saved.step, resend=True)
        else:
            self._start_writers(info, 0 if saved is None else saved.step + 1, resend=False)
        early, self._early = self._early, []
        for say in early:
            say()
        return dropped.records()

    def _start_writers(self, info: RunInfo, step: int, *, resend: bool) -> None:
        standing = list(log.converted(formats.read_record, log.last_lines(self._metrics.file, step))) if resend else []
        for writer in self.writers:
            self._open.callback(writer.close)
            self._describe_to(writer, info)
            writer.start(step)
            for record in standing:
                writer.write(record)
        if any(is_training(record.split) for record in standing):
            events = log.converted(formats.read_event, log.last_lines(self._timings.file, step))
            for window in [event for event in events if isinstance(event, Window)][-1:]:
                self._send_timings(formats.event_line(window))

    def describe(self, info: RunInfo) -> None:
        """Tells the writers of a run that is finished already, in place of `open`. A tracker may have to catch up."""
        for writer in self.writers:
            self._describe_to(writer, info)

    def _describe_to(self, writer: Writer, info: RunInfo) -> None:
        writer.onward_describe(_description(self._folder, info))
        self._open.callback(lambda: writer.onward_outcome(_outcome(self._folder.written or info)))

    def _log_file(self, name: str) -> LogFile:
        file = LogFile(self._folder, name, self.warn)
        self._open.callback(file.close)
        return file

    def _cut_metrics(self, step: int, size: int) -> LogCopy:
        """Drops the lines beyond the checkpoint, and returns them."""
        file, dropped = self._metrics.file, LogCopy()
        with self.going_on_without(f"the earlier lines of {METRICS}"):
            if not log.is_as_saved(file, step, size):
                size, saved_size = log.end_of_step(file, step), size
                if size < saved_size:
                    self.warn(f"{METRICS} is shorter than it was at step {step}; the missing lines stay missing")
                else:
                    self.warn(f"{METRICS} was changed after step {step} was saved; its lines up to that step stay")
            for block in log.read_blocks(file, size):
                dropped.add(block)
            self._metrics.cut(size)
            if damaged := log.count_damaged(self._metrics.file):
                self.warn(log.describe_damage(damaged))
        return dropped

    @property
    def size(self) -> int:
        return self._metrics.size

    def history(self, world: World = SOLO) -> LogCopy:
        """Copies the main process's metrics.jsonl to each process of `world`, a block at a time."""
        copy, blocks = LogCopy(), self._metrics_blocks()
        with during(Phase.SAVING):
            while block := world.broadcast(next(blocks, b"")):
                copy.add(block)
        return copy

    def _metrics_blocks(self) -> Iterator[bytes]:
        with self.going_on_without(f"the lines of {METRICS}"), self._folder.open(METRICS) as file:
            if damaged := log.count_damaged(file):
                self.warn(log.describe_damage(damaged))
            yield from log.read_blocks(file)

    def write(self, record: Record) -> None:
        if self._silent:
            return
        if self._log is None:
            self._early.append(lambda: self.write(record))
            return
        with during(Phase.LOGGING):
            if record.values:
                self._metrics.add(formats.json_line(formats.record_line(record)))
                self.console.write(record)
            if not is_training(record.split):
                self._show(record)
            if record.values or record.media:
                for writer in self.writers:
                    writer.write(record)

    def _show(self, record: Record) -> None:
        if record.values:
            self.note(show_record(record))
        for name, item in record.media.items():
            if isinstance(item, str):
                self.inform(f"step {record.step}  {record.split}: {name}\n{show_text(item)}")

    def time(self, event: Event) -> None:
        """Adds a line to timings.jsonl."""
        if self._silent:
            return
        if self._log is None:
            self._early.append(lambda: self.time(event))
            return
        with during(Phase.LOGGING):
            line = formats.event_line(event)
            self._timings.add(formats.json_line(line))
            self._send_timings(line)

    def witness(self, witness: Witness) -> None:
        if self._log is None:
            self._early.append(lambda: self.witness(witness))
        else:
            self._witnesses.add(formats.json_line(formats.stored(witness)))
            if self._folder.mirror is not None:
                self._folder.mirror.publish_witnesses()

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Drops what is logged meanwhile, as by a step that is taken only to be read."""
        before, self._silent = self._silent, True
        try:
            yield
        finally:
            self._silent = before

    def _send_timings(self, line: dict[str, Any]) -> None:
        for writer in self.writers:
            writer.onward_timings(line)

    def note(self, text: str) -> None:
        """Adds a line to log.txt alone."""
        if self._log is None:
            self._early.append(lambda: self.note(text))
        else:
            self._log.add(f"{now()} {masked(text)}")

    def inform(self, text: str) -> None:
        self.note(text)
        self.console.say(text)

    def warn(self, warning: str | OnwardWarning) -> None:
        if (text := str(warning)) not in self._warned and not self._silent:
            self._warned.add(text)
            self._note_warning(text)
            with ignoring_console_errors():
                warnings.warn(warning, OnwardWarning, stacklevel=2)

    def _note_warning(self, text: str) -> None:
        if (text := masked(text)) not in self._noted and not self._silent:
            self._noted.add(text)
            self.note(f"warning: {text}")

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
        with during(Phase.SAVING):
            self._folder.renew_lock()
            if self._log is not None:
                self._metrics.sync()
                for file in (self._timings, self._witnesses, self._log):
                    file.catch_up()

    def close(self) -> None:
        self.console.close_bar()
        self._open.close()
        self.writers = []  # TensorBoard's refers to this logger, and a cycle would keep the others in memory
        flush_streams()


def _description(folder: RunFolder, info: RunInfo) -> dict[str, Any]:
    """Describes the run as `Writer.onward_describe` documents it."""
    stored, origin = json.loads(formats.run_json(info)), info.forked_from
    settings = stored.pop("settings")
    config = config_in(settings)
    return {
        "id": info.id,
        "name": PurePath(folder.name).name or (folder.path.name if folder.path else folder.name),
        "folder": folder.path,
        "status": info.status.value,
        "config": {name.removeprefix(CONFIG_PREFIX): value for name, value in config.items()},
        "settings": {"until": info.until} | {name: value for name, value in settings.items() if name not in config},
        "parent": origin and {"id": origin.id, "name": PurePath(origin.run).name, "step": origin.step},
        "info": stored,
    }


def _outcome(info: RunInfo) -> dict[str, Any]:
    """Says how `fit` has ended. A run that is still marked as running has failed before its first step."""
    status = State.FAILED if info.status is State.RUNNING else info.status
    return {"status": status.value, "reason": info.reason, "result": formats.strict(formats.stored(info.result))}
