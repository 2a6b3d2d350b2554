"""What a run's logs say, read a line at a time into curves that take bounded memory."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import IO, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from onward.metrics.names import FIGURES, PHASES
from onward.runs import events
from onward.runs.formats import MALFORMED, stored
from onward.runs.layout import METRICS, TIMINGS
from onward.runs.locate import open_run
from onward.runs.log import read_records, read_timings
from onward.runs.records import EVENT, Incident, Record, RunInfo, event_name, is_from_test, is_training
from onward.tools.status import Status, show_origin

Numbers = NDArray[np.float64]

_BUCKETS = 512  # at most; about one for each pixel of a chart
_MOST_WAITING = 16384
T = TypeVar("T")

MARKED = {Incident.BACK_OFF: "back-off", Incident.ROLLBACK: "rollback", "restart": "restart"}
CLOCK = ""  # in the place of a split, for the curves of timings.jsonl
MOST_LISTED = 20  # events of one name in one run


class Curve:
    """A long curve keeps its ends, and of each bucket of steps the lowest value, the highest and the first NaN.

    A bucket's width is a power of two, so that thinning again, when the run has grown, merges whole buckets.
    """

    def __init__(self) -> None:
        self._steps: list[float] = []
        self._values: list[float] = []

    def add(self, step: float, value: float) -> None:
        self._steps.append(step)
        self._values.append(value)
        if len(self._steps) > _MOST_WAITING:
            self._steps, self._values = (array.tolist() for array in self.points())

    def drop_after(self, step: float) -> None:
        while self._steps and self._steps[-1] > step:
            del self._steps[-1], self._values[-1]

    def points(self) -> tuple[Numbers, Numbers]:
        """Gives the steps and the values, of which NaN stands for all that were not finite."""
        steps, values = np.array(self._steps, float), np.array(self._values, float)
        values[np.isinf(values)] = np.nan
        if len(steps) <= 2 * _BUCKETS:
            return steps, values
        width = 2 ** int(steps.max() // _BUCKETS).bit_length()
        groups = 2 * (steps // width) + np.isnan(values)
        order = np.lexsort((values, groups))
        firsts = np.flatnonzero(np.diff(groups[order], prepend=-np.inf))
        lowest, highest = order[firsts], order[np.append(firsts[1:], len(order)) - 1]
        kept = np.unique(np.concatenate([[0, len(steps) - 1], lowest, highest[~np.isnan(values[highest])]]))
        return steps[kept], values[kept]


@dataclass(frozen=True)
class Event:
    step: int
    name: str
    details: str


class History:
    """A run, as far as it has come.

    Attributes:
        settings: With the limit, the versions, the hardware and the fingerprints of the data.
        curves: By split and metric.
        monitored: The key of the curve that has the best score.
        events: All that are marked on the curves, and the first few of any other name.
        counts: How many events of each name there were.
        phases: The seconds that each has taken, in all attempts.
        redone: The seconds of those whose work a restart had to do again.
        damaged: How many lines of each log made no sense.
    """

    def __init__(self, status: Status) -> None:
        self.status, self._folder = status, open_run(status.run)
        self.info = self._folder.require_info(rebuild=False)
        self.settings = _settings(self.info)
        self.curves: defaultdict[tuple[str, str], Curve] = defaultdict(Curve)
        self.monitored: tuple[str, str] | None = None
        self.events: list[Event] = []
        self.counts: Counter[str] = Counter()
        self.phases: defaultdict[str, float] = defaultdict(float)
        self.redone = 0.0
        self.damaged: Counter[str] = Counter()
        self._step, self._seconds = 0, 0.0
        self._ending: str | None = None  # how the attempt so far would have ended, if a start came next
        self._last_restart: tuple[int, Event] | None = None  # with its place in `events`
        self._read(METRICS, read_records, self._take_metrics)
        self._read(TIMINGS, read_timings, self._take_timings)
        if origin := status.forked_from:
            self._note(
                int(origin["step"]), "fork", "; ".join([f"from {show_origin(status)}", *(origin["changes"] or [])])
            )
        for reason in self.info.inexact:
            self._note(status.step or 0, "not exact", reason)
        self.events.sort(key=lambda event: event.step)

    def _read(
        self, name: str, read: Callable[[IO[bytes], Callable[[], None]], Iterator[T]], take: Callable[[T], None]
    ) -> None:
        with self._folder.open(name) as file:
            for line in read(file, lambda: self.damaged.update([name])):
                try:
                    take(line)
                except MALFORMED:
                    self.damaged[name] += 1

    def _take_metrics(self, record: Record) -> None:
        step, split, values = record.step, record.split, record.values
        if event := event_name(record):
            known = (
                f"{key} {show_value(value)}" for key, value in values.items() if value is not None and key != EVENT
            )
            self._note(step, event, ", ".join(known))
        elif not is_from_test(record):
            self._add(split, step, values)
            if (best := self.status.best) and step == best.step and not is_training(split):
                for name, value in values.items():
                    if value == best.score and f"/{split}/{name}".endswith(f"/{self.status.monitor}"):
                        self.monitored = self.monitored or (split, name)

    def _add(self, split: str, step: int, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            self.curves[split, name].add(step, math.nan if value is None else float(value))

    def _note(self, step: int, name: str, details: str) -> None:
        self.counts[name] += 1
        if name in MARKED or self.counts[name] <= MOST_LISTED:
            self.events.append(Event(step, name, details))

    def _take_timings(self, event: events.Event) -> None:
        step, drawn = event.step, event.figures
        if isinstance(event, events.Started):
            seconds = self._seconds if event.seconds is None else event.seconds
            if self._ending is not None:
                self._restart(step, seconds, f"after {self._ending}, at {re.sub(r'[.][0-9]+', '', event.time)}")
            self._step, self._seconds, self._ending = step, seconds, "a kill or a failure"
            return
        if event.seconds is not None:
            drawn = self._spend(step, event.seconds, event.figures)
        match event:
            case events.Window():
                self._add(CLOCK, step, drawn)
            case events.RestartChecked():
                self._note_check(event)
            case events.Paused():
                self._ending = f"a pause by {event.reason}"
            case events.Ended():
                self._ending = "it had finished"
            case events.Failed():
                self._ending = f"a {event.cause}"
            case events.Hung():
                self._ending = "a hang"
                self._note(step, "hang", event.reason)
            case events.Stalled():
                self._note(step, "stall", event.reason)

    def _spend(self, step: int, seconds: float, figures: dict[str, Any]) -> dict[str, Any]:
        """Divides the time since the line before by this one's shares. Gives its other figures that are drawn."""
        for phase, share in figures.items():
            if phase in PHASES:
                self.phases[phase] += share * max(0.0, seconds - self._seconds)
        self._step, self._seconds = step, seconds
        return {name: figures[name] for name in ("samples_per_second", *FIGURES) if name in figures}

    def _restart(self, step: int, seconds: float, details: str) -> None:
        """Takes the clock back to the checkpoint's reading. This log, unlike the metrics, keeps what is void."""
        if self._step > step:
            self.redone += max(0.0, self._seconds - seconds)
            details += f"; it had come to step {self._step}"
        for (split, _), curve in self.curves.items():
            if split == CLOCK:
                curve.drop_after(step)
        self._note(step, "restart", details)
        self._last_restart = len(self.events) - 1, self.events[-1]

    def _note_check(self, check: events.RestartChecked) -> None:
        """Adds the finding to the last restart, in place of an earlier one."""
        if self._last_restart is not None:
            index, restart = self._last_restart
            finding = {
                events.Finding.DIFFERS: f"it differs at step {check.step}, where {check.reason}",
                events.Finding.SKIPPED: f"not checked, as {check.reason}",
                events.Finding.VERIFIED: f"verified by its {check.by}",
            }[check.outcome]
            self.events[index] = replace(restart, details=f"{restart.details}; {finding}")


def _settings(info: RunInfo) -> dict[str, Any]:
    settings = {"until": info.until, **info.settings}
    groups = {
        "parameters": stored(info.parameters),
        "versions": info.versions,
        "hardware": info.hardware,
        "git": info.git,
    }
    groups |= {f"data.{split}": fingerprint for split, fingerprint in info.data.items()}
    for group, values in groups.items():
        settings |= {f"{group}.{name}": value for name, value in (values or {}).items()}
    return settings


def show_value(value: object) -> str:
    return "not finite" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
