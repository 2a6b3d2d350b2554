"""One run in Weights & Biases, with a journal of what it was given."""

import html
import json
import os
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import wandb

from onward.integrations.trackers.backlog import Media, Row, Say, Sent, could_not_send, discard
from onward.runs.log import Tail

_MOST_BINS = 512  # W&B's limit
_ROWS_AT_RISK = 500  # Their media stay in the spool. A kill loses W&B's buffer, which offline holds up to 32 kB.
_POLL_SECONDS, _POLLS_OF_AN_OUTAGE = 1, 10


class Journal:
    """The rows that were handed to W&B, each under W&B's own step, which only goes up.

    W&B cannot be asked for its points, only for how far it has got. A kill loses the rows in its buffers.

    Attributes:
        next_step: The lowest step of W&B's that is still free.
        file: Where the last attempt's offline run was written.
        outcome: What that attempt has closed its run with, if it has.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self.rows: list[dict[str, Any]] = []
        self._sent: dict[tuple[str, int], Sent] = {}
        self._unlisted = range(0)
        self.next_step = self.first_step = 0
        self.file: str | None = None
        self.outcome: Any = None
        for line in Tail(path).read():
            self._apply(line)

    def add(self, kind: str, step: int, **more: Any) -> None:
        line = {"step": step, "kind": kind, "time": time.time(), **more}
        with self._path.open("a", encoding="utf-8") as file:
            file.write("\n" * (kind == "open") + json.dumps(line) + "\n")  # a kill may have torn the line before
        self._apply(line)

    def _apply(self, line: dict[str, Any]) -> None:
        step = line["step"]
        if line["kind"] == "row":
            self.rows.append(line)
            self._remember(line)
            self.next_step = step + 1
        elif line["kind"] == "close":
            self.outcome = line["outcome"]
        else:
            if step > self.next_step:  # the journal is older than W&B's copy, so all is taken to be there
                self._unlisted = range(self._unlisted.start if self._unlisted else self.next_step, step)
            elif step < self.next_step:
                self.rows, self._sent = [row for row in self.rows if row["step"] < step], {}
                self._unlisted = range(self._unlisted.start, min(self._unlisted.stop, step))
                for row in self.rows:
                    self._remember(row)
            self.next_step = self.first_step = step
            self.file, self.outcome = line["file"], None

    def _remember(self, row: Mapping[str, Any]) -> None:
        self._sent |= {(name, row["of"]): Sent(value, row["time"]) for name, value in row["values"].items()}

    def sent(self, name: str, step: int) -> Sent | None:
        return self._sent.get((name, step), Sent(None, 0) if step in self._unlisted else None)


def next_step_offline(journal: Journal) -> int:
    """Finds the next free step in a killed attempt's file, as W&B does not resume offline. A lost file is empty."""
    if journal.outcome is not None or journal.file is None:
        return journal.next_step
    next_step = journal.first_step
    if os.path.isfile(journal.file):
        command = [sys.executable, "-P", "-m", "wandb", "leet", "inspect", "--json", journal.file]
        offline = os.environ | {"WANDB_MODE": "offline"}
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=offline) as reader:
            for record in map(json.loads, reader.stdout or ()):
                if record["type"] == "history":
                    next_step = record["history"]["item"]["_step"] + 1
    return next_step


def _disconnect() -> None:
    """Drops a connection that has failed. W&B would keep it, although a signal to the whole job ends its service."""
    with suppress(Exception):
        wandb.finish(exit_code=1)
    with suppress(Exception, SystemExit):  # it exits with the service's status
        wandb.teardown(exit_code=1)


def _stage_somewhere_writable(root: str) -> None:
    """Has W&B copy tables beside its runs in `root`, if their usual place in the home folder is read-only."""
    folder = wandb.env.get_data_dir()
    with suppress(OSError):
        os.makedirs(folder, exist_ok=True)
    if not os.access(folder, os.W_OK):
        os.environ["WANDB_DATA_DIR"] = os.path.abspath(os.path.join(root, "wandb"))


def uploads(run: Any) -> Iterator[Any]:
    """Yields each second what W&B's service is at work on, as its own progress bar asks for it, until it is gone."""
    interface = run._interface
    with suppress(Exception):
        while True:
            yield interface.deliver_poll_exit().wait_or(timeout=None).response.poll_exit_response
            time.sleep(_POLL_SECONDS)


def _flattened(operations: Iterable[Any]) -> list[Any]:
    return [task for operation in operations for task in (operation, *_flattened(operation.subtasks))]


def report_uploads(states: Iterable[Any], finishing: threading.Event, say: Say) -> None:
    """Warns of an outage, and gives signs of progress at the end. `log` only queues, and `finish` waits in silence."""
    before, failing = None, 0
    for state in states:
        tasks = _flattened(state.operation_stats.operations)
        errors = [task.error_status for task in tasks if task.error_status]
        failing = failing + 1 if errors else 0
        if failing == _POLLS_OF_AN_OUTAGE:
            say(could_not_send(errors[0]))
        now = state.pusher_stats.uploaded_bytes, [(task.desc, task.progress) for task in tasks]
        if finishing.is_set() and now != before and not errors:
            say("")
        before = now


class WandBRun:
    """The `Tracker` for W&B.

    A row goes under its own step. W&B would drop one of a step that it has passed, as after an accepted change, so such
    a row takes the next free one. Each row also has its true `step`, which the charts go by.
    """

    whole_steps = True

    def __init__(self, run: Mapping[str, Any], options: Mapping[str, Any], journal: Path, say: Say) -> None:
        self._say = say
        self._description, self._options, self._journal = run, options, Journal(journal)
        self._handed_over: deque[list[Media]] = deque()  # by row
        self._run: Any = None
        self._finishing = threading.Event()
        os.environ.pop("WANDB_SERVICE", None)  # that of the user's own runs, which ends with their process
        _disconnect()
        _stage_somewhere_writable(options.get("dir") or wandb.setup().settings.root_dir)
        # A finished run that is started again must not leave an empty offline folder each time.
        offline = (options.get("mode") or wandb.setup().settings.mode) == "offline"
        if run["status"] == "running" or self._journal.outcome is None or not offline:
            self._open()

    def _open(self) -> None:
        run, journal = self._description, self._journal
        defaults = {name: run[name] for name in ("id", "name")}
        for name, variable in (("id", "WANDB_RUN_ID"), ("name", "WANDB_NAME")):
            defaults[name] = os.environ.get(variable) or defaults[name]
        settings = {"console": "off", "program": run["program"], "x_stats_pid": run["pid"]}
        settings["git_remote"] = ""  # W&B would send its URL, with a token that stands for the user's name
        options = {**defaults, **self._options} | {"settings": settings | self._options.get("settings", {})}
        self._run = wandb.init(resume="allow", **options)
        threading.Thread(
            target=report_uploads, args=(uploads(self._run), self._finishing, self._say), daemon=True
        ).start()
        if self._run.offline:
            journal.add("open", next_step_offline(journal), file=os.path.abspath(self._run.settings.sync_file))
        else:
            journal.add("open", 0 if self._run.disabled else self._run.step, file=None)
        facts = {name: run["info"].get(name) for name in ("versions", "hardware", "parameters", "git")}
        own = {"trainer": run["settings"], "onward": {"id": run["id"], "parent": run["parent"], **facts}}
        self._run.config.update(own | run["config"], allow_val_change=True)
        self._run.define_metric("*", step_metric="step")
        self._run.summary["status"] = run["status"]

    def sent(self, name: str, step: int) -> Sent | None:
        return self._journal.sent(name, step)

    def send(self, rows: Mapping[int, Row]) -> None:
        if self._run is None:
            self._open()
        for step, row in rows.items():
            media = {name: value for name, value in row.items() if isinstance(value, Media)}
            shown = {name: self._converted(name, item) for name, item in media.items()}
            values = {name: value for name, value in (row | shown).items() if value is not None}
            free = max(step, self._journal.next_step)
            self._journal.add("row", free, of=step, values=row | dict.fromkeys(media))
            self._run.log(values | {"step": step}, step=free, commit=True)
            self._handed_over.append(list(media.values()))
            if self._run.offline and len(self._handed_over) > _ROWS_AT_RISK:  # online, only `finish` tells
                for item in self._handed_over.popleft():
                    discard(item)

    def _converted(self, name: str, media: Media) -> Any:
        try:
            return _shown(media)
        except Exception as error:  # it would fail again at each try, and keep the metrics back
            self._say(f"left out the {media.kind} {name!r} ({type(error).__name__}: {error})")
            return None

    def finish(self, outcome: Mapping[str, Any]) -> None:
        if self._run is None and self._journal.outcome == outcome:
            return
        if self._run is None:
            self._open()
        best = (outcome["result"] or {}).get("best")
        self._run.summary.update({"status": outcome["status"], "reason": outcome["reason"], "best": best})
        if outcome["status"] in ("interrupted", "killed"):
            self._run.mark_preempting()
        self._finishing.set()
        self._run.finish(exit_code=0 if outcome["status"] == "finished" else 1)
        self._journal.add("close", self._journal.next_step, outcome=outcome)
        for media in chain.from_iterable(self._handed_over):
            discard(media)


def _shown(media: Media) -> Any:
    if media.kind == "image":
        return wandb.Image(str(media.path))
    if media.kind == "audio":
        return wandb.Audio(str(media.path))
    text = media.path.read_text(encoding="utf-8")
    if media.kind == "text":
        return wandb.Html(f"<pre>{html.escape(text)}</pre>", inject=False, data_is_not_path=True)
    content = json.loads(text)
    if media.kind == "table":
        columns = [[*column] for column in zip_longest(content["columns"], *content["data"], fillvalue="")]
        header, *rows = map(list, zip(*columns, strict=True)) if columns else [[]]
        return wandb.Table([str(name) for name in header], rows, allow_mixed_types=True)
    counts, edges = content["counts"], content["edges"]
    if not counts:
        return None
    width = -(-len(counts) // _MOST_BINS)
    counts = [sum(counts[start : start + width]) for start in range(0, len(counts), width)]
    return wandb.Histogram(np_histogram=(np.array(counts), np.array([*edges[:-1:width], edges[-1]])))
