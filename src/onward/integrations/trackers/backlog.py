"""Works out what a run has recorded and its tracker does not have yet."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from onward.runs.events import Resumed, curves_of
from onward.runs.formats import read_event, read_record
from onward.runs.layout import METRICS, TIMINGS
from onward.runs.log import Tail, converted
from onward.runs.records import EVENT, event_name
from onward.runs.url import without_keys


class Media(NamedTuple):
    """A spooled file, and its kind: "image", "audio", "text", "table" or "histogram"."""

    kind: str
    path: Path


class Sent(NamedTuple):
    """A point that the tracker has, and when it got it. Media have no value."""

    value: float | None
    time: float


Row = dict[str, float | Media]  # one step's values, by names such as "train/loss"
Say = Callable[[str], None]  # takes a warning, or an empty text as a sign of progress


class Tracker(Protocol):
    """A connection to one run of a tracker. After any error, the sender makes a new one.

    Attributes:
        whole_steps: Whether a step must be sent in one piece.
    """

    whole_steps: bool

    def sent(self, name: str, step: int) -> Sent | None: ...

    def send(self, rows: Mapping[int, Row]) -> None: ...

    def finish(self, outcome: Mapping[str, Any]) -> None: ...


def could_not_send(reason: str) -> str:
    return f"could not send ({without_keys(reason)[:400]}); the run goes on, and the tracker catches up later"


def numbers(prefix: str, values: Mapping[str, Any]) -> dict[str, float]:
    """Selects the numbers among the values of a line, in which null stands for one that is not finite."""
    return {
        f"{prefix}/{name}": math.nan if value is None else value
        for name, value in values.items()
        if isinstance(value, int | float | None)
    }


class Backlog:
    """Follows the logs and the spooled media from their start.

    A step that is redone after a kill is not sent again, whatever its values: on a GPU they may differ by rounding.
    Only a change that the user has accepted outdates what was sent of the steps after it.
    """

    def __init__(self, folder: Path, spool: Path, tracker: Tracker) -> None:
        self._metrics, self._timings = Tail(folder / METRICS), Tail(folder / TIMINGS)
        self._spool, self._tracker = spool, tracker
        self._rows: defaultdict[int, Row] = defaultdict(dict)
        self._measured: set[str] = set()  # the names that come from timings.jsonl
        self._changes: list[tuple[int, float]] = []  # the step and the time of each accepted change
        self._entries: set[tuple[Path, int]] = set()  # those that have been read, each with its time
        self._newest = 0

    def take(self, status: str | None = None) -> dict[int, Row]:
        """Gives the rows to send now, in order. `status` is that of a run whose `fit` is over.

        The metrics are read first: all else of the steps before their newest has then been written too.
        """
        self._read_metrics()
        self._read_timings()
        self._read_media()
        # Beyond the newest step wait the timings and media of an attempt that was killed.
        last = self._newest - (status is None and self._tracker.whole_steps)
        rows = {}
        for step in sorted(step for step in self._rows if step <= last or status == "finished"):
            if row := {name: value for name, value in self._rows.pop(step).items() if self._is_due(name, step, value)}:
                rows[step] = row
        return rows

    def _read_metrics(self) -> None:
        for record in converted(read_record, self._metrics.read()):
            self._newest, row = record.step, self._rows[record.step]
            if name := event_name(record):
                row |= {f"{EVENT}/{name}": 1, **numbers(f"{EVENT}/{name}", record.values)}
            else:
                row |= {**numbers(record.split, record.values), "epoch": record.epoch}

    def _read_timings(self) -> None:
        for event in converted(read_event, self._timings.read()):
            if isinstance(event, Resumed) and event.changes:
                self._changes.append((event.step, event.timestamp))
            if values := curves_of(event):
                self._rows[event.step] |= values
                self._measured.update(values)

    def _read_media(self) -> None:
        seen, self._entries = self._entries, {(path, path.stat().st_mtime_ns) for path in self._spool.glob("*.entry")}
        for path, _ in self._entries - seen:
            try:
                entry = json.loads(path.read_bytes())
                (file := path.with_suffix(entry["suffix"])).stat()
            except (ValueError, FileNotFoundError):  # as a power cut may leave it
                path.unlink()
                continue
            name = entry["name"] + ("/histogram" if entry["kind"] == "histogram" else "")  # beside its mean
            self._rows[entry["step"]][name] = Media(entry["kind"], file)

    def _is_due(self, name: str, step: int, value: float | Media) -> bool:
        if (sent := self._tracker.sent(name, step)) is None:
            return True
        if name in self._measured or sent.value == value:
            return False
        # A line's time is rounded down to the second.
        outdated = any(step >= changed and sent.time < time + 1 for changed, time in self._changes)
        if isinstance(value, Media) and not outdated:
            discard(value)
        return outdated


def discard(media: Media) -> None:
    """Deletes a spooled file."""
    media.path.with_suffix(".entry").unlink(missing_ok=True)
    media.path.unlink(missing_ok=True)
