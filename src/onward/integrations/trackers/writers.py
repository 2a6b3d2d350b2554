"""The `WandB` and `MLflow` writers, which start and end a sender."""

import json
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from onward.api import OnwardWarning, Record, UsageError, Writer
from onward.child import Child
from onward.extras import require
from onward.integrations.trackers.spool import spool
from onward.runs.formats import record_line
from onward.runs.layout import METRICS, TIMINGS, TRACKERS


class _Tracker(Writer):
    """Hands a run to the sender of `library`. No failure here or there reaches the trainer, other than as a warning."""

    def __init__(self, library: str, options: Mapping[str, Any], timeout: float) -> None:
        self._title, self._library, self._timeout = type(self).__name__, library, timeout
        require(self._title, library, extra=library)
        if not isinstance(timeout, int | float) or not timeout >= 0:
            raise UsageError(f"{self._title}'s timeout is a number of seconds, not {timeout!r}")
        try:
            given = {name: value for name, value in options.items() if value is not None}
            self._options = json.loads(json.dumps(given, default=os.fspath))
        except TypeError:
            raise UsageError(f"{self._title} takes text, numbers, paths, lists and dicts, not {given!r}") from None
        self._sender: Child | None = None
        self._messages: TextIO | None = None
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        self._warned: set[str] = set()

    def onward_describe(self, run: Mapping[str, Any]) -> None:
        self._in_memory, self._warned = run["folder"] is None, set()
        with self._warning_of_trouble():
            if self._in_memory:  # the sender needs logs to follow
                self._scratch = self._scratch or tempfile.TemporaryDirectory(prefix="onward-")
                self._folder = Path(self._scratch.name, run["id"])
            else:
                self._folder = run["folder"]
            self._state = self._folder / TRACKERS / f"{self._library}-{run['id']}"
            self._state.mkdir(parents=True, exist_ok=True)
            self._sender = self._start_sender()
            self._sender.send(
                {
                    "library": self._library,
                    "options": self._options,
                    "state": self._state,
                    "run": {**run, "folder": self._folder, "program": sys.argv[0], "pid": os.getpid()},
                }
            )

    def _start_sender(self) -> Child:
        messages = self._state / "messages.txt"
        messages.unlink(missing_ok=True)
        with messages.open("ab") as output:
            self._messages = messages.open(encoding="utf-8", errors="replace")
            serve = "onward.integrations.trackers.sender:serve"
            return Child.calling(serve, shielded=True, grace=self._timeout, stdout=output)

    def write(self, record: Record) -> None:
        if self._sender is None:
            return
        with self._warning_of_trouble():
            if self._in_memory and record.values:
                self._append(METRICS, record_line(record))
            for name, item in record.media.items():
                spool(self._state / "media", record.step, f"{record.split}/{name}", item)
            self._pass_on_warnings()
        if self._sender.process.poll() is not None:
            self._warn("its sender has ended early; the next start of this run sends what is missing")

    def onward_timings(self, line: Mapping[str, Any]) -> None:
        if self._sender is not None and self._in_memory:
            with self._warning_of_trouble():
                self._append(TIMINGS, line)

    def _append(self, name: str, line: Mapping[str, Any]) -> None:
        with (self._folder / name).open("a", encoding="utf-8") as file:
            file.write(json.dumps(line, default=str) + "\n")

    def onward_outcome(self, outcome: Mapping[str, Any]) -> None:
        if (sender := self._sender) is None:
            return
        try:
            with self._warning_of_trouble():
                sender.send(outcome)
                self._wait(sender, while_it_progresses=outcome["status"] == "finished")
        finally:
            ending = sender.close()
            self._sender = None
            if self._messages is not None:
                self._messages.close()
        if ending.status:
            cure = "" if self._in_memory else "; start the run again, also if it is finished, to send the rest"
            self._warn(f"it does not have the whole run{cure}")

    def _wait(self, sender: Child, *, while_it_progresses: bool) -> None:
        deadline = time.monotonic() + self._timeout
        while sender.process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.02)
            if self._pass_on_warnings() and while_it_progresses:
                deadline = time.monotonic() + self._timeout
        self._pass_on_warnings()

    def _pass_on_warnings(self) -> bool:
        """Repeats the sender's warnings, and tells whether it has given a sign of progress: an empty line."""
        lines = self._messages.read().splitlines() if self._messages else []
        for line in filter(None, lines):
            self._warn(line)
        return "" in lines

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            warnings.warn(f"{self._title}: {text}", OnwardWarning, stacklevel=2)

    @contextmanager
    def _warning_of_trouble(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._warn(f"could not hand records to its sender: {error.strerror or error}; the run goes on")


class WandB(_Tracker):
    """This logger sends a run's config, metrics, media, timings and status to Weights & Biases (W&B).

    However often the run is killed or moved, it is one run there, with each step once. What is not given here follows
    W&B's own environment variables, such as `WANDB_PROJECT` and `WANDB_MODE`.

    Args:
        project: The W&B project.
        name: The run's name there; by default that of its folder.
        timeout: When `fit` is over, the seconds to wait for a tracker that does not answer.
        options: More arguments of `wandb.init`, such as `entity`, `group`, `tags`, `mode` or `dir`.

    Example:
        trainer.fit("runs/first", writers=[onward.WandB("speech", tags=["baseline"])])
    """

    def __init__(
        self, project: str | None = None, *, name: str | None = None, timeout: float = 30, **options: Any
    ) -> None:
        if taken := sorted(options.keys() & {"config", "resume", "resume_from", "fork_from", "reinit"}):
            raise UsageError(f"WandB sets {taken[0]!r} itself, from the run; a config goes to fit(config=...)")
        super().__init__("wandb", {"project": project, "name": name, **options}, timeout)


class MLflow(_Tracker):
    """This logger sends a run's config, metrics, media, timings and status to MLflow.

    However often the run is killed or moved, it is one run there, with each step once. What is not given here follows
    MLflow's own environment variables, such as `MLFLOW_TRACKING_URI` and `MLFLOW_EXPERIMENT_NAME`.

    Args:
        experiment: The name of the experiment, which is created if need be.
        tracking_uri: The server or the database.
        name: The run's name there; by default that of its folder.
        tags: More tags for the run.
        timeout: When `fit` is over, the seconds to wait for a tracker that does not answer.

    Example:
        trainer.fit("runs/first", writers=[onward.MLflow("speech", tracking_uri="sqlite:///mlflow.db")])
    """

    def __init__(
        self,
        experiment: str | None = None,
        *,
        tracking_uri: str | os.PathLike[str] | None = None,
        name: str | None = None,
        tags: Mapping[str, Any] | None = None,
        timeout: float = 30,
    ) -> None:
        if not isinstance(tags, Mapping | None):
            raise UsageError(f"MLflow's tags are a dict, not {tags!r}")
        options = {"experiment": experiment, "tracking_uri": tracking_uri, "name": name, "tags": tags and dict(tags)}
        super().__init__("mlflow", options, timeout)
