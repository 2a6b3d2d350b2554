"""A run's attempts, as its events tell of them: why each ended, and how its check came out."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from onward.base.errors import Cause
from onward.runs.events import Ended, Event, Failed, Finding, Hung, Paused, RestartChecked, Resumed, Started


@dataclass
class Attempt:
    """One start of a run.

    Attributes:
        step: Where it began.
        began: When, as a timestamp; None if the log does not tell.
        seconds: The run's clock at that time.
        last_seconds: The run's clock at its pause or end.
        cause: Why it ended: a `Cause`, or the signal that paused it. One that has left no word was killed, or runs.
        finding: The last of its check, or None where there was nothing to compare.
    """

    step: int
    began: float | None = None
    seconds: float = 0.0
    last_seconds: float = 0.0
    cause: str = Cause.KILL
    finding: Finding | None = None


def attempts_in(events: Iterable[Event]) -> list[Attempt]:
    found: list[Attempt] = []
    for event in events:
        if isinstance(event, Started):
            if found and found[-1].cause in (Cause.KILL, Cause.LOST_PROCESS):  # a supervisor may know better
                found[-1].cause = event.after or found[-1].cause
            elif not found and isinstance(event, Resumed):  # the log has lost its beginning
                found.append(Attempt(0))
            found.append(_begun_by(event))
        elif found:
            found[-1].cause = _cause_in(event) or found[-1].cause
            if isinstance(event, RestartChecked):
                found[-1].finding = event.outcome
            elif isinstance(event, Paused | Ended) and event.seconds is not None:
                found[-1].last_seconds = event.seconds
    return found


def _begun_by(start: Started) -> Attempt:
    attempt = Attempt(start.step)
    if start.seconds is not None:
        attempt.seconds = attempt.last_seconds = start.seconds
        with suppress(ValueError):
            attempt.began = start.timestamp
    return attempt


def _cause_in(event: Event) -> str | None:
    """Tells why the attempt has ended, if this event is its end."""
    if isinstance(event, Paused | Failed):
        return event.cause
    return Cause.FINISHED if isinstance(event, Ended) else Cause.HANG if isinstance(event, Hung) else None


def wall_seconds(attempts: list[Attempt], seconds: float) -> float | None:
    """Measures from the first start to the moment when the run's clock showed `seconds` in the last attempt.

    The time between an end and a later extension does not count.
    """
    total = 0.0
    for attempt, following in zip(attempts, [*attempts[1:], None], strict=False):
        if following is None or attempt.cause == Cause.FINISHED:
            total += max(0.0, (attempt.last_seconds if following else seconds) - attempt.seconds)
        elif attempt.began is None or following.began is None:
            return None
        else:
            total += max(0.0, following.began - attempt.began)
    return total if attempts else None
