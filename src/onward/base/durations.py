"""Spans of training. The same value serves as a limit (`reached`) and as a trigger (`due`)."""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from functools import cached_property
from numbers import Integral
from typing import ClassVar

from onward.base.clock import Clock
from onward.base.errors import UsageError, number_between, whole_number

_ROUNDING = 1e-9  # 0.3 / 0.1 must count as 3
SUFFIXES = {"T": 10**12, "B": 10**9, "M": 10**6, "k": 10**3}


class Duration(ABC):
    """A duration is a limit or an interval of training, such as `Steps(500)`.

    Wherever one is taken, text such as "500 steps", "2 epochs", "2B tokens", "10 min" or "75 %" serves too. Durations
    combine with `|`, `&` and `~`, or in text with "or", "and" and "not".

    Example:
        >>> str(onward.Epochs(2) | onward.Steps(4) & ~onward.Seconds(60))
        '2 epochs or 4 steps and not 1 min'
    """

    @abstractmethod
    def due(self, clock: Clock) -> bool:
        """Returns whether the last step completed another multiple of this duration."""

    @abstractmethod
    def reached(self, clock: Clock) -> bool:
        """Returns whether this duration has passed since the run began."""

    @abstractmethod
    def progress(self, clock: Clock) -> float:
        """Returns how many times this duration has passed, with the fraction."""

    def spans(self) -> Iterator[Span]:
        """Yields the durations of a single unit that this one is made of."""
        for part in getattr(self, "parts", ()):
            yield from part.spans()

    @cached_property
    def timed(self) -> bool:
        """This is true if the duration depends on wall time."""
        return any(isinstance(span, Seconds) for span in self.spans())

    @cached_property
    def counted(self) -> bool:
        """This is true if the duration depends on tokens or samples, which are known only after a step."""
        return any(isinstance(span, Count) for span in self.spans())

    def __or__(self, other: str | Duration) -> Duration:
        return AnyOf((self, duration(other)))

    def __and__(self, other: str | Duration) -> Duration:
        return AllOf((self, duration(other)))

    def __invert__(self) -> Duration:
        return Not((self,))


@dataclass(frozen=True)
class Span(Duration):
    """An amount of one unit."""

    amount: float

    def __post_init__(self) -> None:
        number_between(type(self).__name__, self.amount, 0, math.inf, closed=True)

    @abstractmethod
    def elapsed(self, clock: Clock) -> float:
        """Returns how much of this duration's unit has passed since the run began."""

    def _multiples(self, reading: float) -> int:
        return int(reading / self.amount + _ROUNDING)

    def due(self, clock: Clock) -> bool:
        return self._multiples(self.elapsed(clock)) > self._multiples(self.elapsed(clock.previous()))

    def reached(self, clock: Clock) -> bool:
        return self.elapsed(clock) + _ROUNDING >= self.amount

    def progress(self, clock: Clock) -> float:
        return self.elapsed(clock) / self.amount if self.amount else math.inf

    def spans(self) -> Iterator[Span]:
        yield self


class Steps(Span):
    """Counts optimizer steps, as "500 steps" does. With gradient accumulation, one step takes several batches."""

    def __post_init__(self) -> None:
        whole_number("Steps", self.amount, least=0)

    def elapsed(self, clock: Clock) -> float:
        return clock.step

    def due(self, clock: Clock) -> bool:
        return clock.step % self.amount == 0 and clock.step > 0

    def reached(self, clock: Clock) -> bool:
        return clock.step >= self.amount

    def __str__(self) -> str:
        return f"{self.amount} step" + "s" * (self.amount != 1)


class Epochs(Span):
    """Counts passes over the training data, as "2 epochs" does. A fraction needs data with a length."""

    def elapsed(self, clock: Clock) -> float:
        return clock.epochs

    def due(self, clock: Clock) -> bool:
        return self._multiples(clock.epochs) > self._multiples(clock.previous_epochs)

    def reached(self, clock: Clock) -> bool:
        return clock.epochs + _ROUNDING >= self.amount

    def __str__(self) -> str:
        return f"{self.amount:.12g} epoch" + "s" * (self.amount != 1)


class Seconds(Span):
    """Counts wall time in `fit`, summed over restarts, as "10 min" does."""

    def elapsed(self, clock: Clock) -> float:
        return clock.seconds

    def due(self, clock: Clock) -> bool:
        return clock.seconds // self.amount > clock.previous_seconds // self.amount

    def __str__(self) -> str:
        for unit, size in (("h", 3600), ("min", 60)):
            if self.amount >= size and self.amount % size == 0:
                return f"{self.amount / size:.12g} {unit}"
        return f"{self.amount:.12g} s"


class Count(Span):
    """A number of things that the clock adds up, under the name of the `unit`."""

    unit: ClassVar[str]

    def __post_init__(self) -> None:
        is_whole = isinstance(self.amount, float) and self.amount.is_integer()  # as 2e9 is
        amount = whole_number(type(self).__name__, int(self.amount) if is_whole else self.amount, least=0)
        object.__setattr__(self, "amount", amount)

    def elapsed(self, clock: Clock) -> float:
        reading: float | None = getattr(clock, self.unit)
        if reading is None:
            raise UsageError(
                f"'{self}' cannot be used in this run: onward 0.1 began it, and its checkpoints do not say how many "
                f"{self.unit} it has seen. Give the duration in steps, or begin a new run from it with start_from"
            )
        return reading

    def _multiples(self, reading: float) -> int:
        return int(reading // self.amount)

    def __str__(self) -> str:
        for suffix, size in SUFFIXES.items():
            if self.amount >= size and self.amount % (size // 100) == 0:
                return f"{self.amount / size:.15g}{suffix} {self.unit}"
        return f"{self.amount} {self.unit.removesuffix('s') if self.amount == 1 else self.unit}"


class Tokens(Count):
    """Counts the tokens trained on, over all processes: the sum of the reviews' `count`.

    With several objectives it is the count of the first, and of a dict of counts that of the first term.

    Example:
        >>> str(onward.Tokens(2.5e9))
        '2.5B tokens'
    """

    unit = "tokens"


class Samples(Count):
    """Counts the samples trained on, over all processes: the sum of the batch sizes."""

    unit = "samples"


class Percent(Span):
    """Counts hundredths of the run as it was planned at its first start, as "75 %" does."""

    def elapsed(self, clock: Clock) -> float:
        return 100 * clock.fraction

    def __str__(self) -> str:
        return f"{self.amount:.12g} %"


@dataclass(frozen=True)
class AnyOf(Duration):
    parts: tuple[Duration, ...]

    def due(self, clock: Clock) -> bool:
        return any(part.due(clock) for part in self.parts)

    def reached(self, clock: Clock) -> bool:
        return any(part.reached(clock) for part in self.parts)

    def progress(self, clock: Clock) -> float:
        # Wall time is a safety net beside a counted limit; it must not bend the schedules.
        counted = [part for part in self.parts if not part.timed]
        return max(part.progress(clock) for part in counted or self.parts)

    def __str__(self) -> str:
        return " or ".join(map(str, self.parts))


@dataclass(frozen=True)
class AllOf(Duration):
    parts: tuple[Duration, ...]

    def due(self, clock: Clock) -> bool:
        return all(part.due(clock) for part in self.parts)

    def reached(self, clock: Clock) -> bool:
        return all(part.reached(clock) for part in self.parts)

    def progress(self, clock: Clock) -> float:
        return min(part.progress(clock) for part in self.parts)

    def __str__(self) -> str:
        return " and ".join(f"({part})" if isinstance(part, AnyOf) else str(part) for part in self.parts)


@dataclass(frozen=True)
class Not(Duration):
    parts: tuple[Duration]

    def due(self, clock: Clock) -> bool:
        return clock.step > 0 and not self.parts[0].due(clock)

    def reached(self, clock: Clock) -> bool:
        return not self.parts[0].reached(clock)

    def progress(self, clock: Clock) -> float:
        return float(self.reached(clock))

    def __str__(self) -> str:
        return f"not {self.parts[0]}" if isinstance(self.parts[0], Span) else f"not ({self.parts[0]})"


_SECONDS = {
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600),
    **dict.fromkeys(["d", "day", "days"], 86400),
}
_WHOLE_UNITS: dict[str, type[Steps | Tokens | Samples]] = {"step": Steps, "token": Tokens, "sample": Samples}
_FACTORS = {suffix.lower(): size for suffix, size in SUFFIXES.items()}
_TOKEN = re.compile(r"(?:\d[\d_]*\.?\d*|\.\d+)(?:e[+-]?\d+)?|[a-z]+|\S")


def _parse(tokens: list[str], word: str = "or") -> Duration:
    """Consumes `tokens`. `and` binds tighter than `or`, as in Python."""
    parts = []
    while True:
        parts.append(_parse(tokens, "and") if word == "or" else _parse_operand(tokens))
        if tokens[:1] != [word]:
            return parts[0] if len(parts) == 1 else (AnyOf if word == "or" else AllOf)(tuple(parts))
        del tokens[0]


def _parse_operand(tokens: list[str]) -> Duration:
    token = tokens.pop(0)
    if token == "not":
        return ~_parse_operand(tokens)
    if token == "(":
        inner = _parse(tokens)
        if tokens.pop(0) != ")":
            raise ValueError(token)
        return inner
    amount, unit = float(token), tokens.pop(0)
    if not math.isfinite(amount):
        raise ValueError(token)
    factor, counted = (_FACTORS[unit], tokens.pop(0)) if unit in _FACTORS else (1, unit)
    exact = Decimal(token) * factor  # as floats, 4.1 * 1e6 is no whole number
    if counted.removesuffix("s") in _WHOLE_UNITS and exact == int(exact):
        return _WHOLE_UNITS[counted.removesuffix("s")](int(exact))
    if unit in ("epoch", "epochs"):
        return Epochs(amount)
    return Percent(amount) if unit == "%" else Seconds(amount * _SECONDS[unit])


def duration(value: object, name: str = "the duration") -> Duration:
    """Reads a duration as users write it. `name` is the setting, for the error."""
    if isinstance(value, Duration):
        return value
    if isinstance(value, timedelta):
        return Seconds(value.total_seconds())
    if isinstance(value, int) and value == 0:
        return Steps(0)
    if isinstance(value, str):
        tokens = _TOKEN.findall(value.lower())
        try:
            parsed = _parse(tokens)
        except (ValueError, LookupError, RecursionError):
            pass
        else:
            if not tokens:
                return parsed
    raise UsageError(
        f"{name} is {value!r}, which is not a duration; write a number and its unit, "
        "such as '500 steps', '1 epoch', '2B tokens', '10 min' or '24 h', or join several with 'or' and 'and'"
    )


def interval(value: object, name: str) -> Duration:
    """Parses a duration that repeats, and so cannot be zero."""
    parsed = duration(value, name)
    if any(span.amount == 0 for span in parsed.spans()):
        raise UsageError(f"{name} is '{parsed}', but an interval must be longer than zero")
    return parsed


def steps_or_interval(value: object, name: str) -> Duration:
    """Parses an interval, for which a bare number counts steps."""
    return interval(Steps(whole_number(name, value, least=0)) if isinstance(value, Integral) else value, name)


def save_interval(value: object) -> Duration | None:
    """Parses `save_every`, for which None leaves the interval to what a save costs."""
    return None if value is None else steps_or_interval(value, "save_every")


def single_span(value: object, name: str) -> Span:
    """Parses a duration that marks one place in the run."""
    parsed = duration(value, name)
    if not isinstance(parsed, Span):
        raise UsageError(f"{name} is '{parsed}', but it must be a single duration, without 'or', 'and' or 'not'")
    return parsed


def wall_time(value: object, name: str) -> float:
    """Parses a duration in wall time, and gives its seconds."""
    parsed = duration(value, name)
    if not isinstance(parsed, Seconds):
        raise UsageError(f"{name} is '{parsed}', but it must be a wall time, such as '30 min' or '24 h'")
    return parsed.amount


def share_between(start: Span, end: Span, clock: Clock) -> float:
    """Gives where the clock stands between two places: 0 at `start` and 1 at `end`, going on beyond it."""
    if not start.reached(clock):
        return 0.0
    if type(start) is type(end) or start.amount == 0:
        begin = start.amount
    else:  # every unit grows in step with every other, so the clock gives the rate of exchange
        begin = end.elapsed(clock) / start.progress(clock)
    if end.amount <= begin:
        return 1.0
    return max(0.0, (end.elapsed(clock) - begin) / (end.amount - begin))
