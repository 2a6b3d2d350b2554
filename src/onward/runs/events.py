"""The lines of timings.jsonl, as types. As in `records`, a field's name is its stored key."""

from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import Any

from onward.base.errors import Cause
from onward.runs.records import Change


def now(precision: str = "seconds") -> str:
    return datetime.now().astimezone().isoformat(timespec=precision)


@dataclass(frozen=True, kw_only=True)
class Event:
    """What every line has.

    Attributes:
        seconds: The run's clock, where the line has a reading of it.
        figures: The line's other numbers, such as the throughput and each phase's share of the time.
    """

    step: int
    time: str = field(default_factory=now)
    seconds: float | None = None
    figures: dict[str, Any] = field(default_factory=dict)

    @property
    def timestamp(self) -> float:
        return datetime.fromisoformat(self.time).timestamp()


@dataclass(frozen=True, kw_only=True)
class Window(Event):
    """Measurements, as at the end of a log window, with the run's counts so far unless it began in format 1."""

    tokens: float | None = None
    samples: int | None = None


@dataclass(frozen=True, kw_only=True)
class Started(Event):
    """The first start of a run or of a fork.

    Attributes:
        after: Why the attempt before has ended, as its supervisor saw it.
        changes: Those that the user has accepted. They hold from the next step on.
    """

    processes: int
    after: Cause | None = None
    changes: list[Change] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Resumed(Started):
    """Any later start."""


@dataclass(frozen=True, kw_only=True)
class Paused(Event):
    """A pause in good order. `cause` is a signal's name, or else a `Cause`."""

    reason: str
    cause: str


@dataclass(frozen=True, kw_only=True)
class Ended(Event):
    """The run has finished."""


@dataclass(frozen=True, kw_only=True)
class Failed(Event):
    cause: Cause


@dataclass(frozen=True, kw_only=True)
class Stalled(Event):
    reason: str


@dataclass(frozen=True, kw_only=True)
class Hung(Event):
    reason: str


class Finding(StrEnum):
    VERIFIED = "verified"
    DIFFERS = "differs"
    SKIPPED = "skipped"


@dataclass(frozen=True, kw_only=True)
class RestartChecked(Event):
    """A comparison with the attempt before, `by` its next "step", its "weights", its "lines" or its "data"."""

    outcome: Finding
    by: str | None = None
    reason: str | None = None


@dataclass(frozen=True, kw_only=True)
class EnergyUsed(Event):
    """The sums over all attempts so far."""

    kwh: float
    kg_co2: float


# The value of each kind's key "event". A window's line has no such key.
NAMES: dict[type[Event], str] = {
    Started: "start",
    Resumed: "resume",
    Paused: "pause",
    Ended: "end",
    Failed: "failure",
    Stalled: "stall",
    Hung: "hang",
    RestartChecked: "restart_check",
    EnergyUsed: "energy",
}


def curves_of(event: Event) -> dict[str, float]:
    """Gives the numbers that a tracker draws. Those of a pause or an end cover only a part of a window."""
    if isinstance(event, EnergyUsed):
        return {"energy/kwh": event.kwh, "energy/kg_co2": event.kg_co2}
    if not isinstance(event, Window):
        return {}
    numbers = {"seconds": event.seconds, **event.figures, "tokens": event.tokens, "samples": event.samples}
    return {f"timings/{name}": value for name, value in numbers.items() if isinstance(value, int | float)}
