"""Which curves share a chart, and where each thing lies in it. Places are percentages, from the top left."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_low
from typing import Any

import numpy as np

from onward.runs.locate import numbers_by_value
from onward.runs.records import is_training
from onward.tools.report.history import CLOCK, MARKED, History, Numbers, show_value

COLOURS = 10  # in page.css; the last is grey
_DIVERGED = 1000  # the ratio of a run's highest loss to the median run's from which it is cut off
_BEYOND = 8  # percent above the top, where its values are drawn instead
_LOG_FROM = 15  # the ratio of the highest value to the lowest from which an axis may be logarithmic
_MOST_DOTS = 40  # a curve of more points is a bare line


class Axis:
    """Covers the finite `values`, with a `margin` of their range at either end."""

    def __init__(self, values: Numbers, *, margin: float = 0.0, may_be_log: bool = False) -> None:
        finite = np.clip(values[np.isfinite(values)], -1e300, 1e300)
        low, high = (float(finite.min()), float(finite.max())) if len(finite) else (0.0, 1.0)
        # A loss crowds the bottom of a linear axis. An accuracy or a rate that merely starts low does not.
        self.log = may_be_log and low > 0 and high > _LOG_FROM * low and bool(np.median(finite) < high / 3)
        if self.log:
            low, high = math.log10(low), math.log10(high)
        flat = high - low <= max(1e-6 * abs(high), 1e-300)
        room = (abs(high) / 10 if abs(high) > 1e-290 else 1) if flat else margin * (high - low)
        self.low, self.high = low - room, high + room

    def place(self, values: Any) -> Any:
        """Turns values into percentages of the axis. What lies far above it is put just above it."""
        values = np.clip(values, -1e300, 1e300)
        values = np.log10(values) if self.log else values
        span = self.high - self.low
        return (np.clip(values, self.low, self.high + span * _BEYOND / 100) - self.low) / span * 100

    def ticks(self, least_gap: float = 0.0) -> list[tuple[float, str]]:
        """Gives the places and labels of up to six round numbers."""
        if self.log and self.high - self.low < 3:
            around = [
                digit * 10.0**power for power in range(math.floor(self.low), math.ceil(self.high)) for digit in (1, 3)
            ]
            values = [value for value in around if self.low <= math.log10(value) <= self.high]
        else:
            rough = max((self.high - self.low) / 5.5, 1 if self.log else least_gap)
            unit = 10.0 ** math.floor(math.log10(rough))
            gap = next(unit * digit for digit in (1, 2, 5, 10) if unit * digit >= rough)
            values = [gap * n for n in range(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)]
            values = [10.0**value for value in values] if self.log else values
        return [(round(float(self.place(value)), 2), _label(value)) for value in values]


def _label(value: float) -> str:
    for suffix, size in (("M", 1e6), ("k", 1e3)):
        if size <= abs(value) < 1e3 * size and abs(value) >= 1e4:
            return f"{value / size:.8g}{suffix}"
    return f"{value:.8g}".replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")


@dataclass(frozen=True)
class Trace:
    """A curve of the run numbered `run`."""

    run: int
    split: str
    colour: int
    steps: Numbers
    values: Numbers


def charts(runs: Sequence[History], colours: Sequence[int]) -> list[dict[str, Any]]:
    """Makes a chart for each split and metric, in the runs' `colours`. One run's splits share it if colours suffice."""
    splits = list(dict.fromkeys(split for run in runs for split, _ in run.curves))
    splits.sort(key=lambda split: (split == CLOCK, not is_training(split)))
    shared = len(runs) == 1 and len(splits) <= COLOURS
    grouped: defaultdict[tuple[str, str], list[Trace]] = defaultdict(list)
    for number, run in enumerate(runs):
        for (split, metric), curve in run.curves.items():
            trace = Trace(number, split, splits.index(split) if shared else colours[number], *curve.points())
            if len(trace.steps):
                grouped["" if shared else split, metric].append(trace)
    ends = [trace.steps.max() for group in grouped.values() for trace in group]
    x = Axis(np.array([0, 1, *ends, *(run.events[-1].step for run in runs if run.events)], float))
    monitored = {run.monitored for run in runs if run.monitored}

    def rank(key: tuple[str, str]) -> tuple[object, ...]:
        split, metric = key
        return (
            all(trace.split == CLOCK for trace in grouped[key]),
            metric.rpartition("/")[2] in ("lr", "grad_norm") or metric.startswith("lr/"),
            metric not in (name for _, name in monitored),
            metric != "loss",
            numbers_by_value(metric),
            key not in monitored,
            is_training(split),
        )

    drawn = []
    for split, metric in sorted(grouped, key=rank):
        # The grey curves come first, so that the coloured ones lie on top.
        group = sorted(grouped[split, metric], key=lambda trace: (trace.colour < COLOURS - 1, trace.colour))
        values = np.concatenate([trace.values for trace in group])
        finite = values[np.isfinite(values)]
        may_diverge = "loss" in metric or metric.endswith("grad_norm") or (split, metric) in monitored
        shown = _sane(group) if may_diverge and not shared else finite
        y = Axis(shown, margin=0.06, may_be_log=True)
        drawn.append(
            {
                "split": split,
                "metric": metric,
                "log": y.log,
                "cut": -_BEYOND if len(shown) < len(finite) else None,
                "x": x.ticks(least_gap=1),
                "y": [(round(100 - place, 2), label) for place, label in y.ticks() if len(finite)],
                "lines": [_line(trace, runs[trace.run], metric, x, y) for trace in group],
                "marks": [mark for run in sorted({trace.run for trace in group}) for mark in _marks(run, runs[run], x)],
            }
        )
    return drawn


def _sane(traces: list[Trace]) -> Numbers:
    """Gives the traces' values, without those by which a run that diverged would flatten all the others."""
    peaks = [np.nanmax(np.abs(trace.values), initial=0) for trace in traces]
    typical = median_low([peak for peak in peaks if peak] or [0])
    highest = max(peak for peak in peaks if peak / _DIVERGED <= typical)
    values: Numbers = np.concatenate([trace.values for trace in traces])
    return np.extract(values <= highest, values)


def _line(trace: Trace, run: History, metric: str, x: Axis, y: Axis) -> dict[str, Any]:
    across, down, finite = x.place(trace.steps), 100 - y.place(trace.values), np.isfinite(trace.values)
    path, dots = [], []
    for index in np.flatnonzero(finite):
        point = f"{10 * across[index]:.0f} {10 * down[index]:.0f}"  # the path's box is 1000 units each way
        path.append(f" {point}" if index and finite[index - 1] else f"M{point}l0 0L{point}")
        if len(finite) <= _MOST_DOTS:
            dots.append((f"{across[index]:.1f}", f"{down[index]:.1f}", int(trace.steps[index]), trace.values[index]))
    best, ring = run.status.best, None
    if best and run.monitored == (trace.split, metric):
        ring = (f"{x.place(best.step):.1f}", f"{100 - y.place(best.score):.1f}", best.step, best.score)
    holes = {round(float(across[index])): index for index in np.flatnonzero(~finite)[::-1]}
    return {
        "run": trace.run,
        "split": trace.split,
        "colour": trace.colour,
        "path": "".join(path),
        "dots": dots,
        "best": ring,
        "holes": [(f"{across[index]:.1f}", int(trace.steps[index])) for index in holes.values()],
        "last": show_value(float(trace.values[-1]) if finite[-1] else None),
    }


def _marks(number: int, run: History, x: Axis) -> list[dict[str, Any]]:
    """Places a run's events. Those of one name that would hide each other are marked once."""
    marked = {(event.name, round(2 * x.place(event.step))): event for event in run.events[::-1] if event.name in MARKED}
    return [{"run": number, "event": event, "x": f"{x.place(event.step):.1f}"} for event in marked.values()]
