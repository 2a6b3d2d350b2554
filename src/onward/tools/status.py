"""How runs stand, from a glance at their folders. It writes nothing, and does not import torch."""

import json
import math
import os
import re
import sys
import time
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any

from onward.base.clock import Clock
from onward.base.durations import SUFFIXES, AnyOf, duration
from onward.base.errors import OnwardError
from onward.base.ranking import Best
from onward.store.files import INFO, LOCK
from onward.store.folder import RunFolder
from onward.store.jsonl import METRICS, TIMINGS, parse_line, read_backwards
from onward.store.locate import open_run
from onward.store.rebuilt_info import FORKED_FROM
from onward.store.remote.bucket import open_bucket
from onward.store.remote.index import HEARTBEAT
from onward.store.remote.reader import RemoteFolder
from onward.store.restarts import DIFFERS, VERIFIED, attempts, wall_seconds
from onward.store.url import is_url, without_keys

UNREADABLE, STALLED = "unreadable", "stalled"
_SILENT = 120  # seconds without a trainer's heartbeat, which comes every 5
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError)  # from JSON of the wrong shape
_DEPTH = 4  # of the search for runs: enough for a folder of sweeps, of trials, of seeds
_REASON = 100  # characters
_TAIL = 1000  # lines at the end of a log that are searched for the last one with a value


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


def statuses(paths: Iterable[str]) -> list[Status]:
    """Each run once. A folder of runs stands for the runs in it, and one that cannot be read is a row too."""
    rows: dict[str, Status] = {}
    for path in paths:
        runs = list(_runs_at(path.rstrip("/"), _DEPTH) if is_url(path) else _runs_in(os.path.expanduser(path), _DEPTH))
        if not runs:
            rows[path] = Status(path, UNREADABLE, f"there is no run in {path}, nor down to {_DEPTH} levels below it")
        for run in runs:
            if (place := run and os.path.realpath(run)) not in rows:
                rows[place] = _status_or_trouble(os.path.normpath(run) if os.path.exists(run) else run)
    return list(rows.values())


def _runs_in(path: str, depth: int) -> Iterator[str]:
    try:
        with os.scandir(path) as listing:
            entries = list(listing)
    except OSError:
        yield path  # its row gives the reason
        return
    if any(entry.name in (INFO, TIMINGS) for entry in entries):
        yield path
    elif depth:
        # Links come last, so that a run goes by its own name and not by `latest`.
        for entry in sorted(entries, key=lambda entry: (entry.is_symlink(), numbers_by_value(entry.name))):
            if not entry.name.startswith(".") and entry.name != "lost+found" and os.path.isdir(entry):
                yield from _runs_in(entry.path, depth - 1)


def _runs_at(url: str, depth: int) -> Iterator[str]:
    try:
        names = open_bucket(url).names()
    except OnwardError:
        yield url  # its row gives the reason
        return
    if INFO in names or TIMINGS in names:
        yield url
    elif depth:
        for name in sorted((name[:-1] for name in names if name.endswith("/")), key=numbers_by_value):
            if not name.startswith("."):
                yield from _runs_at(f"{url}/{name}", depth - 1)


def numbers_by_value(name: str) -> str:
    """A key that sorts `run-2` before `run-10`, and `0.05` before `0.1`."""
    return re.sub(r"([0-9]+)(\.[0-9]+)?", lambda number: number[1].zfill(20) + (number[2] or ""), name)


def _status_or_trouble(run: str) -> Status:
    try:
        return _status(open_run(run))
    except OnwardError as error:
        return Status(without_keys(run) if is_url(run) else run, UNREADABLE, str(error))
    except OSError as error:
        return Status(run, UNREADABLE, f"could not read {error.filename or run}: {error.strerror}")
    except MALFORMED as error:
        return Status(run, UNREADABLE, f"the files of {run} are not as onward wrote them ({error!r})")


def _status(folder: RunFolder) -> Status:
    info = folder.require_info(rebuild=False)
    if isinstance(folder, RemoteFolder):
        folder.fetch_newest_manifest()
        info |= _heartbeat_in_bucket(folder, info) if info["status"] == "running" else {}
    elif info["status"] == "running" and (found := _signs_of_life(folder.path / LOCK, info)):
        info = folder.require_info(rebuild=False)  # it may have ended in good order a moment ago
        if info["status"] == "running":
            info |= found
    saved = _newest_manifest(folder.path)
    result, origin = info["result"] or {}, info.get(FORKED_FROM)
    logged = _last_line(folder, METRICS, "step", "epoch")
    stored = saved.get("clock", {})
    timed = _last_line(folder, TIMINGS, "step", "tokens", "samples")
    counted: dict[str, Any] = timed if timed.get("step", 0) > stored.get("step", 0) else stored
    unknown = None if counted.get("step") or logged.get("step") else 0  # the first release did not count
    clock = Clock(
        max(int(each.get("step", 0)) for each in (result, logged, stored)),
        max(result.get("epoch", 0), logged.get("epoch", 0), stored.get("epochs", 0)),
        max(_last_line(folder, TIMINGS, "seconds").get("seconds", 0.0), saved.get("seconds", 0.0)),
        tokens=counted.get("tokens", unknown),
        samples=counted.get("samples", unknown),
    )
    until = duration(info["until"])
    progress = max(limit.progress(clock) for limit in (until.parts if isinstance(until, AnyOf) else [until]))
    best = (result or saved).get("best")
    written = max(file.stat().st_mtime for name in (INFO, TIMINGS) if (file := folder.path / name).exists())
    with folder.open(TIMINGS) as timings:
        starts = attempts(timings)
    restarts = [each.outcome for each in starts[1:]]
    wall = wall_seconds(starts, clock.seconds)
    kept = saved.get("seconds", 0.0) if info["status"] in ("interrupted", "failed") else clock.seconds
    kept = max(0.0, kept - starts[0].seconds) if starts else 0.0  # a fork begins with its parent's time
    return Status(
        run=folder.name,
        state=str(info["status"]),
        reason=str(info["reason"]) if info["reason"] else None,
        step=clock.step,
        epoch=clock.epoch,
        until=info["until"],
        progress=round(min(1.0, progress), 4),
        seconds=round(clock.seconds, 3),
        checkpoint=stored.get("step"),
        monitor=dict(info["settings"]).get("validate.monitor"),
        best=Best(int(best["step"]), int(best["epoch"]), float(best["score"])) if best else None,
        test=dict(result["test"]) if result.get("test") else None,
        updated=datetime.fromtimestamp(written).astimezone().isoformat(timespec="seconds"),
        restarts=len(restarts),
        verified=restarts.count(VERIFIED),
        differed=restarts.count(DIFFERS),
        tokens=clock.tokens,
        samples=clock.samples,
        forked_from=origin and {key: origin.get(key) for key in ("run", "step", "changes")},
        causes=dict(Counter(each.cause for each in starts[:-1]).most_common()),
        wall_seconds=wall and round(wall, 3),
        goodput=round(min(1.0, kept / wall), 4) if wall else None,
    )


def _heartbeat_in_bucket(folder: RemoteFolder, info: dict[str, Any]) -> dict[str, str]:
    """What to correct in a run.json that says "running". A lost machine frees no lock; it only falls silent."""
    if folder.index.time is None:  # the folder was copied there
        return {"status": "interrupted", "reason": "its process is gone"}
    if (silent := time.time() - folder.index.time) > 5 * HEARTBEAT:
        return {"status": "interrupted", "reason": f"its trainer has uploaded nothing for {show_seconds(silent)}"}
    return {"status": STALLED} if info["reason"] else {}


def _signs_of_life(lock: Path, info: dict[str, Any]) -> dict[str, str]:
    """What to correct in a run.json that says "running", by the lock and by the time of the last heartbeat."""
    found = _test_lock(lock)
    if "status" in found:
        return found
    with suppress(OSError):
        silent = time.time() - max(each.stat().st_mtime for each in (lock, lock.with_name(INFO)))
        if info.get("heartbeat") and silent > _SILENT:
            state = "interrupted" if found else STALLED  # where there are no locks, it has most likely been killed
            return {"status": state, "reason": f"its process has given no sign of life for {show_seconds(silent)}"}
    return {"status": STALLED} if info["reason"] else found


def _test_lock(lock: Path) -> dict[str, str]:
    """What to correct in a run.json that says "running": nothing, if a trainer holds the lock.

    `FileLock` would create the file and shut others out. A shared lock needs only the right to read, does not
    look like a trainer to another reader, and is gone long before a trainer that starts has ceased to wait.
    """
    try:
        with lock.open("rb") as file:
            if sys.platform == "win32":
                raise OSError("no shared locks")
            import fcntl

            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return {}
    except FileNotFoundError:
        pass
    except OSError:
        return {"reason": "its lock cannot be tested, so it may have been killed"}
    return {"status": "interrupted", "reason": "its process is gone"}


def _newest_manifest(run: Path) -> dict[str, Any]:
    for path in sorted(run.glob("checkpoints/step-*"), key=lambda path: numbers_by_value(path.name), reverse=True):
        with suppress(OSError, *MALFORMED):  # damaged, or just deleted by the trainer
            return dict(json.loads((path / "manifest.json").read_bytes())["about"])
    return {}


def _last_line(folder: RunFolder, name: str, *keys: str) -> dict[str, float]:
    """The values of the last sound line that has a number for each key."""
    with folder.open(name) as file:
        for _, text in islice(read_backwards(file), _TAIL):
            line = parse_line(text) or {}
            with suppress(*MALFORMED):
                if all(math.isfinite(line[key]) for key in keys):
                    return {key: line[key] for key in keys}
    return {}


def printable(text: object) -> str:
    """On one line, and with nothing that a terminal would act on or that would reorder the text around it."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(text))


def show_seconds(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.1f} s"


def show_progress(status: Status) -> str:
    return "" if status.progress is None else f"{int(100 * status.progress + 1e-6)} % of {status.until}"


def _show_count(count: float) -> str:
    """Rounded down to three digits, with the suffixes that durations take."""
    whole = int(count)
    rounded = whole - whole % 10 ** max(len(str(whole)) - 3, 0)
    return next((f"{rounded / size:g}{suffix}" for suffix, size in SUFFIXES.items() if whole >= size), str(whole))


def show_tokens(status: Status) -> str:
    """A review without a count has one for each sample, and nobody would call those tokens."""
    told = status.tokens != status.samples or "token" in (status.until or "")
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
    """Its first line, and of a long one the beginning."""
    line = (status.reason or "").strip().partition("\n")[0]
    return line if len(line) <= _REASON or status.state == UNREADABLE else line[: _REASON - 3] + "..."


def show_table(rows: Sequence[Status]) -> str:
    of_restarts = ["GOODPUT", "RESTARTS", "CAUSES"]
    table = [
        ["RUN", "STATE", "STEP", "TOKENS", "SAMPLES", "PROGRESS", "TIME", "BEST", *of_restarts, "FORKED FROM", "REASON"]
    ]
    for row in rows:
        cells = [
            row.run,
            row.state,
            "" if row.step is None else row.step,
            show_tokens(row),
            show_samples(row) if "sample" in (row.until or "") else "",
            show_progress(row),
            "" if row.seconds is None else show_seconds(row.seconds),
            f"{row.monitor} {row.best.score:.4g} at step {row.best.step}" if row.best else "",
            show_goodput(row) if row.restarts else "",
            show_restarts(row),
            show_causes(row),
            show_origin(row),
            show_reason(row),
        ]
        table.append([printable(cell) or "-" for cell in cells])
    for name in ("TOKENS", "SAMPLES", *of_restarts, "FORKED FROM"):
        column = table[0].index(name)
        if all(line[column] == "-" for line in table[1:]):
            table = [line[:column] + line[column + 1 :] for line in table]
    return "\n".join(aligned(table))


def aligned(table: Sequence[Sequence[str]]) -> list[str]:
    """A line for each row, with the cells in columns."""
    widths = [max(map(_width, column)) for column in zip(*table, strict=True)]
    return [
        "  ".join(cell + " " * (width - _width(cell)) for cell, width in zip(line, widths, strict=True)).rstrip()
        for line in table
    ]


def _width(text: str) -> int:
    return sum(0 if unicodedata.combining(each) else 1 + (unicodedata.east_asian_width(each) in "WF") for each in text)
