"""A run's attempts in timings.jsonl: why each ended, and how its check came out. It does not import torch."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import IO

from onward.store.jsonl import Line, read_events

EVENT = "restart_check"
VERIFIED, DIFFERS, SKIPPED = "verified", "differs", "skipped"
# Why an attempt has ended. A pause by a signal has that signal's name.
KILL, HANG, FAILURE, STORAGE, LOST_PROCESS = "kill", "hang", "failure", "storage error", "lost process"
TIME_LIMIT, FINISHED = "time limit", "extension"


@dataclass
class Attempt:
    """One start of a run.

    Attributes:
        step: Where it began.
        began: When, as a timestamp; None if the line does not tell.
        seconds: The run's clock at that time.
        last_seconds: The run's clock at its pause or end.
        cause: Why it ended. One that has left no word was killed, or is still running.
        outcome: The last finding of its check, or None where there was nothing to compare.
    """

    step: int
    began: float | None = None
    seconds: float = 0.0
    last_seconds: float = 0.0
    cause: str = KILL
    outcome: str | None = None


def attempts(timings: IO[bytes]) -> list[Attempt]:
    found: list[Attempt] = []
    for line in read_events(timings):
        if line["event"] in ("start", "resume"):
            if found and found[-1].cause in (KILL, LOST_PROCESS):  # a supervisor may know better
                found[-1].cause = str(line.get("after", found[-1].cause))
            elif not found and line["event"] == "resume":  # the log has lost its beginning
                found.append(Attempt(0))
            found.append(_attempt(line))
        elif found:
            _take_event(found[-1], line)
    return found


def _attempt(line: Line) -> Attempt:
    attempt = Attempt(line["step"])
    with suppress(ValueError, LookupError, TypeError):
        attempt.seconds = attempt.last_seconds = float(line["seconds"])
        attempt.began = datetime.fromisoformat(line["time"]).timestamp()
    return attempt


def _take_event(attempt: Attempt, line: Line) -> None:
    event, reason = line["event"], str(line.get("reason"))
    if event == EVENT:
        attempt.outcome = str(line.get("outcome"))
    elif event == "pause":
        attempt.cause = reason if reason.startswith("SIG") else TIME_LIMIT if "time limit" in reason else "pause"
    elif event in ("end", HANG, FAILURE):
        attempt.cause = FINISHED if event == "end" else str(line.get("cause", event))
    if event in ("pause", "end") and isinstance(line.get("seconds"), int | float):
        attempt.last_seconds = line["seconds"]


def wall_seconds(run: list[Attempt], seconds: float) -> float | None:
    """From the first start to the moment when the run's clock showed `seconds` in the last attempt.

    The time between an end and a later extension does not count.
    """
    total = 0.0
    for attempt, following in zip(run, [*run[1:], None], strict=True):
        if following is None or attempt.cause == FINISHED:
            total += max(0.0, (attempt.last_seconds if following else seconds) - attempt.seconds)
        elif attempt.began is None or following.began is None:
            return None
        else:
            total += max(0.0, following.began - attempt.began)
    return total if run else None
