"""How runs stand, from a glance at their folders. It writes nothing, and does not import torch."""

import os
import textwrap
import time
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import islice
from typing import Any, TypeVar

from onward.base.clock import Clock
from onward.base.durations import SUFFIXES, AnyOf, Steps, duration
from onward.base.errors import OnwardError, listed
from onward.base.ranking import Best
from onward.base.secrets import masked
from onward.runs.attempts import wall_seconds
from onward.runs.events import Event, Finding, Window
from onward.runs.formats import read_event, read_record
from onward.runs.layout import METRICS, TIMINGS
from onward.runs.locate import open_run, runs_below
from onward.runs.log import Line, converted, lines_backwards
from onward.runs.records import ARGUMENT_PREFIX, CONFIG_PREFIX, CheckpointInfo, RunInfo, State
from onward.runs.remote.index import HEARTBEAT
from onward.runs.storage import Pulse
from onward.runs.stored_run import StoredRun
from onward.runs.url import is_url, without_keys

T = TypeVar("T")

UNREADABLE, STALLED = "unreadable", "stalled"
_SILENT = 120  # seconds without a trainer's heartbeat, which comes every 5
_DEPTH = 4  # of the search for runs: enough for a folder of sweeps, of trials, of seeds
_REASON = 100  # characters
_TAIL = 1000  # lines at the end of a log that are searched for the last one with a value
_VITAL = ("RUN", "STATE", "STEP", "PROGRESS", "BEST")  # the last columns to leave a narrow table
_ALWAYS = (*_VITAL, "TIME", "REASON")  # shown even if no run has a value


@dataclass(frozen=True)
class Status:
    """A row of `onward status`. docs/reports.md describes the fields."""

    run: str
    state: str
    reason: str | None = None
    step: int | None = None
    epoch: int | None = None
    until: str | None = None
    progress: float | None = None
    seconds: float | None = None
    checkpoint: int | None = None
    monitor: str | None = None
    best: Best | None = None
    test: dict[str, float | None] | None = None
    updated: str | None = None
    restarts: int | None = None
    verified: int | None = None
    differed: int | None = None
    tokens: float | None = None
    samples: int | None = None
    forked_from: dict[str, Any] | None = None
    causes: dict[str, int] | None = None
    wall_seconds: float | None = None
    goodput: float | None = None
    inexact: list[str] | None = None
    seed: int | None = None
    config: dict[str, Any] | None = None
    settings: dict[str, Any] | None = None


def statuses(paths: Iterable[str]) -> list[Status]:
    """Gives a row for each run, once. A folder stands for the runs in it, and one that cannot be read is a row too."""
    rows: dict[str, Status] = {}
    for path in paths:
        runs = list(runs_below(path.rstrip("/") if is_url(path) else os.path.expanduser(path), _DEPTH))
        if not runs:
            rows[path] = Status(path, UNREADABLE, f"there is no run in {path}, nor down to {_DEPTH} levels below it")
        for run in runs:
            if (place := run and os.path.realpath(run)) not in rows:
                rows[place] = _status_or_trouble(os.path.normpath(run) if os.path.exists(run) else run)
    return list(rows.values())


def _status_or_trouble(run: str) -> Status:
    try:
        return _status(open_run(run))
    except OnwardError as error:
        return Status(without_keys(run) if is_url(run) else run, UNREADABLE, str(error))
    except OSError as error:
        return Status(run, UNREADABLE, f"could not read {error.filename or run}: {error.strerror}")
    except Exception as error:  # whatever one folder holds, its neighbours are shown
        return Status(run, UNREADABLE, f"the files of {run} are not as onward wrote them ({masked(repr(error)):.200})")


def _status(run: StoredRun) -> Status:
    info, pulse = run.require_info(rebuild=False), run.storage.pulse()
    state, reason = _state(info, pulse, remote=run.storage.remote)
    if state != info.status:  # it may have ended in good order a moment ago
        info = run.require_info(rebuild=False)
        state, reason = _state(info, pulse, remote=run.storage.remote)
    saved = latest.about if (latest := run.checkpoints.latest()) else None
    clock, attempts, outcome = _clock(run, info, saved), run.attempts(), info.outcome
    until = Steps(outcome.step) if outcome and outcome.open_ended else duration(info.until)
    progress = max(limit.progress(clock) for limit in (until.parts if isinstance(until, AnyOf) else [until]))
    findings, wall = [attempt.finding for attempt in attempts[1:]], wall_seconds(attempts, clock.seconds)
    kept = (saved.seconds if saved else 0.0) if state in (State.INTERRUPTED, State.FAILED) else clock.seconds
    kept = max(0.0, kept - attempts[0].seconds) if attempts else 0.0  # a fork begins with its parent's time
    origin, (config, settings) = info.forked_from, _config_and_settings(info)
    updated = datetime.fromtimestamp(pulse.written).astimezone() if pulse.written else None
    return Status(
        run=run.name,
        state=str(state),
        reason=reason or None,
        step=clock.step,
        epoch=clock.epoch,
        until=str(until),
        progress=round(min(1.0, progress), 4),
        seconds=round(clock.seconds, 3),
        checkpoint=saved.clock.step if saved else None,
        monitor=info.monitor,
        best=info.result.best if info.result else saved.best if saved else None,
        test=(outcome.test or None) if outcome else None,
        updated=updated.isoformat(timespec="seconds") if updated else None,
        restarts=len(findings),
        verified=findings.count(Finding.VERIFIED),
        differed=findings.count(Finding.DIFFERS),
        tokens=clock.tokens,
        samples=clock.samples,
        forked_from={"run": origin.run, "step": origin.step, "changes": origin.changes} if origin else None,
        causes=dict(Counter(str(attempt.cause) for attempt in attempts[:-1]).most_common()),
        wall_seconds=wall and round(wall, 3),
        goodput=round(min(1.0, kept / wall), 4) if wall else None,
        inexact=info.inexact,
        seed=info.seed,
        config=config,
        settings=settings,
    )


def _config_and_settings(info: RunInfo) -> tuple[dict[str, Any], dict[str, Any]]:
    """Parts the user's config, under its own names, from what onward has read off the trainer or the loop's state."""
    config, settings = {}, {}
    for name, value in info.settings.items():
        if prefix := next(filter(name.startswith, (CONFIG_PREFIX, ARGUMENT_PREFIX)), None):
            config[name.removeprefix(prefix)] = value
        elif name != "seed":
            settings[name] = value
    return config, settings


def _state(info: RunInfo, pulse: Pulse, *, remote: bool) -> tuple[str, str | None]:
    """Gives the state and its reason. A run that was killed still says "running", so its signs of life decide."""
    if info.status is not State.RUNNING:
        return info.status, info.reason
    if pulse.locked is False:
        return State.INTERRUPTED, "its process is gone"
    silent = time.time() - pulse.heartbeat
    if remote and silent > 5 * HEARTBEAT:
        return State.INTERRUPTED, f"its trainer has uploaded nothing for {show_seconds(silent)}"
    if not remote and info.heartbeat and silent > _SILENT:
        state = STALLED if pulse.locked else State.INTERRUPTED  # without locks, it has most likely been killed
        return state, f"its process has given no sign of life for {show_seconds(silent)}"
    if info.reason:
        return STALLED, info.reason
    return info.status, None if pulse.locked or remote else "its lock cannot be tested, so it may have been killed"


def _clock(run: StoredRun, info: RunInfo, saved: CheckpointInfo | None) -> Clock:
    """Works out how far the run has come, from its result, its newest checkpoint and the ends of its logs."""
    logged = _last(run, METRICS, read_record, bool)
    timed = _last(run, TIMINGS, read_event, lambda event: event.seconds is not None)
    window = _last(run, TIMINGS, read_event, _has_counts)
    clock = saved.clock if saved else Clock()
    if isinstance(window, Window) and window.step > clock.step:
        clock = replace(clock, tokens=window.tokens, samples=window.samples)
    elif saved is None and logged and logged.step:
        clock = replace(clock, tokens=None, samples=None)
    places = [(clock.step, clock.epochs), *((place.step, place.epoch) for place in (info.result, logged) if place)]
    seconds = max((timed and timed.seconds) or 0.0, saved.seconds if saved else 0.0)
    return replace(
        clock, step=max(step for step, _ in places), epochs=max(epochs for _, epochs in places), seconds=seconds
    )


def _has_counts(event: Event) -> bool:
    return isinstance(event, Window) and event.tokens is not None


def _last(run: StoredRun, name: str, convert: Callable[[Line], T], fits: Callable[[T], bool]) -> T | None:
    """Finds the last sound line of a log that `fits`, if it is near the end."""
    with run.open(name) as file:
        return next(filter(fits, converted(convert, islice(lines_backwards(file), _TAIL))), None)


def printable(text: object) -> str:
    """Escapes line breaks, and all that a terminal would act on or that would reorder the text around it."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def show_seconds(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.1f} s"


def show_progress(status: Status) -> str:
    return "" if status.progress is None else f"{int(100 * status.progress + 1e-6)} % of {status.until}"


def _show_count(count: float) -> str:
    """Rounds down to three digits, with the suffixes that durations take."""
    whole = int(count)
    rounded = whole - whole % 10 ** max(len(str(whole)) - 3, 0)
    return next((f"{rounded / size:g}{suffix}" for suffix, size in SUFFIXES.items() if whole >= size), str(whole))


def show_tokens(status: Status) -> str:
    """Shows the tokens, unless there are none, as for a `Run`, or they only repeat the samples."""
    told = status.tokens not in (0, status.samples) or "token" in (status.until or "")
    return _show_count(status.tokens) if told and status.tokens is not None else ""


def show_samples(status: Status) -> str:
    return "" if status.samples is None else _show_count(status.samples)


def show_restarts(status: Status) -> str:
    if not status.restarts:
        return ""
    text = f"{status.restarts} restart{'s' if status.restarts > 1 else ''}, {status.verified} verified"
    return f"{text}, {status.differed} differed" if status.differed else text


def show_origin(status: Status) -> str:
    return f"{status.forked_from['run']} at step {status.forked_from['step']}" if status.forked_from else ""


def show_causes(status: Status) -> str:
    return ", ".join(f"{count} {cause}" for cause, count in (status.causes or {}).items())


def show_goodput(status: Status) -> str:
    return "" if status.goodput is None else f"{100 * status.goodput:.0f} %"


def show_reason(status: Status) -> str:
    """Gives the reason's first line, and of a long one the beginning."""
    line = (status.reason or "").strip().partition("\n")[0]
    return line if len(line) <= _REASON or status.state == UNREADABLE else line[: _REASON - 3] + "..."


def _cells(row: Status) -> dict[str, str]:
    cells = {
        "RUN": row.run,
        "STATE": row.state,
        "STEP": "" if row.step is None else row.step,
        "TOKENS": show_tokens(row),
        "SAMPLES": show_samples(row) if "sample" in (row.until or "") else "",
        "PROGRESS": show_progress(row),
        "TIME": "" if row.seconds is None else show_seconds(row.seconds),
        "BEST": f"{row.monitor} {row.best.score:.4g} at step {row.best.step}" if row.best else "",
        "GOODPUT": show_goodput(row) if row.restarts else "",
        "RESTARTS": show_restarts(row),
        "CAUSES": show_causes(row),
        "FORKED FROM": show_origin(row),
        "NOT EXACT": listed(row.inexact or [], 1),
        "REASON": show_reason(row),
    }
    return {name: printable(cell) for name, cell in cells.items()}


def show_table(rows: Sequence[Status], width: int | None = None) -> str:
    """Gives a line for each run. The columns that do not fit into `width` become a note below that line."""
    table = list(map(_cells, rows))
    columns = [name for name in table[0] if name in _ALWAYS or any(cells[name] for cells in table)]

    def lines() -> list[str]:
        return aligned([columns, *([cells[name] or "-" for name in columns] for cells in table)])

    if not width:
        return "\n".join(lines())
    while len(columns) > 1 and max(map(_width, lines())) > width:
        columns.remove(next((name for name in reversed(columns) if name not in _VITAL), columns[-1]))
    header, *starts = lines()
    shown = [header]
    for row, cells, start in zip(rows, table, starts, strict=True):
        if row.reason == f"reached {row.until}":  # as the progress says
            cells["REASON"] = ""
        note = "; ".join(f"{name.lower()}: {cell}" for name, cell in cells.items() if cell and name not in columns)
        shown += _wrapped(start, width, "") + _wrapped(note, width, "  ")
    return "\n".join(shown)


def _wrapped(text: str, width: int, indent: str) -> list[str]:
    """Wraps at fewer characters until the lines fit, since some take two cells of a terminal."""
    for characters in range(max(width - len(indent), 1), 0, -1):
        lines = [indent + line for line in textwrap.wrap(text, characters, break_on_hyphens=False)]
        if all(_width(line) <= width for line in lines):
            break
    return lines


def aligned(table: Sequence[Sequence[str]]) -> list[str]:
    """Gives a line for each row, with the cells in columns."""
    widths = [max(map(_width, column)) for column in zip(*table, strict=True)]
    return [
        "  ".join(cell + " " * (width - _width(cell)) for cell, width in zip(line, widths, strict=True)).rstrip()
        for line in table
    ]


def _width(text: str) -> int:
    return sum(0 if unicodedata.combining(char) else 1 + (unicodedata.east_asian_width(char) in "WF") for char in text)
