"""What a run's logs say, read a line at a time."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from onward.metrics.names import FIGURES, PHASES
from onward.store.jsonl import METRICS, TIMINGS, read_lines
from onward.store.locate import open_run
from onward.store.restarts import DIFFERS, EVENT, FAILURE, HANG, SKIPPED
from onward.tools.report.curve import Curve
from onward.tools.status import MALFORMED, Status, show_origin

MARKED = {"back_off": "back-off", "rollback": "rollback", "restart": "restart"}
CLOCK = ""  # in the place of a split, for the curves of timings.jsonl
MOST_LISTED = 20  # events of one name in one run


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
        self.settings = _settings(self._folder.require_info(rebuild=False))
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
        self._read(METRICS, self._take_metrics)
        self._read(TIMINGS, self._take_timings)
        if origin := status.forked_from:
            self._note(
                int(origin["step"]), "fork", "; ".join([f"from {show_origin(status)}", *(origin["changes"] or [])])
            )
        self.events.sort(key=lambda event: event.step)

    def _read(self, name: str, take: Callable[[int, dict[str, Any]], None]) -> None:
        with self._folder.open(name) as file:
            for line in read_lines(file, on_damage=lambda: self.damaged.update([name])):
                try:
                    take(line.pop("step"), line)
                except MALFORMED:
                    self.damaged[name] += 1

    def _take_metrics(self, step: int, line: dict[str, Any]) -> None:
        split = str(line.pop("split"))
        del line["epoch"]
        if split == "event":
            name = str(line.pop("event"))
            known = (f"{key} {show_value(value)}" for key, value in line.items() if value is not None)
            self._note(step, name, ", ".join(known))
        elif "checkpoint" not in line:  # which only the lines of the final test have
            self._add(split, step, line)
            if (best := self.status.best) and step == best.step and not trains(split):
                for name, value in line.items():
                    if value == best.score and f"/{split}/{name}".endswith(f"/{self.status.monitor}"):
                        self.monitored = self.monitored or (split, name)

    def _add(self, split: str, step: int, values: dict[str, Any]) -> None:
        for name, value in values.items():
            self.curves[split, name].add(step, math.nan if value is None else float(value))

    def _note(self, step: int, name: str, details: str) -> None:
        self.counts[name] += 1
        if name in MARKED or self.counts[name] <= MOST_LISTED:
            self.events.append(Event(step, name, details))

    def _take_timings(self, step: int, line: dict[str, Any]) -> None:
        event, time, reason = line.pop("event", None), line.pop("time"), line.pop("reason", None)
        if event in ("start", "resume"):
            seconds = float(line.get("seconds", self._seconds))
            if self._ending is not None:
                self._restart(step, seconds, f"after {self._ending}, at {re.sub(r'[.][0-9]+', '', str(time))}")
            self._step, self._seconds, self._ending = step, seconds, "a kill or a failure"
            return
        if event == EVENT:
            self._note_check(step, line["outcome"], line.get("by"), reason)
        if "seconds" in line:
            line = self._spend(step, line)
        if event is None:
            self._add(CLOCK, step, line)
        elif event in ("pause", "end"):
            self._ending = f"a pause by {reason}" if event == "pause" else "it had finished"
        elif event in (HANG, FAILURE):
            self._ending = f"a {line.get('cause', event)}"
        if event in (HANG, "stall"):
            self._note(step, event, str(reason))

    def _spend(self, step: int, line: dict[str, Any]) -> dict[str, Any]:
        """Each line has the shares of the time since the one before. Gives those of its other values that are drawn."""
        seconds = float(line["seconds"])
        for phase, share in line.items():
            if phase in PHASES:
                self.phases[phase] += share * max(0.0, seconds - self._seconds)
        self._step, self._seconds = step, seconds
        return {name: line[name] for name in ("samples_per_second", *FIGURES) if name in line}

    def _restart(self, step: int, seconds: float, details: str) -> None:
        """The run's clock goes back to the checkpoint's reading. This log, unlike the metrics, keeps what is void."""
        if self._step > step:
            self.redone += max(0.0, self._seconds - seconds)
            details += f"; it had come to step {self._step}"
        for (split, _), curve in self.curves.items():
            if split == CLOCK:
                curve.drop_after(step)
        self._note(step, "restart", details)
        self._last_restart = len(self.events) - 1, self.events[-1]

    def _note_check(self, step: int, outcome: str, by: str | None, reason: str | None) -> None:
        """A later finding on the same restart takes the place of an earlier one."""
        if self._last_restart is not None:
            index, restart = self._last_restart
            findings = {DIFFERS: f"it differs at step {step}, where {reason}", SKIPPED: f"not checked, as {reason}"}
            finding = findings.get(outcome, f"verified by its {by}")
            self.events[index] = replace(restart, details=f"{restart.details}; {finding}")


def trains(split: str) -> bool:
    return split.partition("/")[0] == "train"


def _settings(info: dict[str, Any]) -> dict[str, Any]:
    settings = {"until": info["until"], **info["settings"]}
    groups = {group: info.get(group) for group in ("parameters", "versions", "hardware", "git")}
    groups |= {f"data.{split}": fingerprint for split, fingerprint in info["data"].items()}
    for group, values in groups.items():
        if isinstance(values, dict):
            settings |= {f"{group}.{name}": value for name, value in values.items()}
    return settings


def show_value(value: object) -> str:
    return "not finite" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
