"""Schedules: pure functions from the clock to a factor. They multiply, and they hold no state."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise

from onward.base.clock import Clock
from onward.base.durations import Duration, Span, Steps, share_between, single_span
from onward.base.errors import UsageError

Curve = Callable[[Clock], float]


class Schedule(ABC):
    """A learning rate schedule gives a factor on the optimizer's learning rate, as a function of the `Clock`.

    It has no state to lose in a restart. Any function of the clock serves too, and `*` multiplies schedules. Give one
    to `Objective(schedule=...)`, or to `Anneal` for another hyperparameter.

    Example:
        >>> schedule = onward.Warmup("10 steps") * onward.Linear("110 steps", start="10 steps")
        >>> [schedule(onward.Clock(step)) for step in (0, 5, 10, 60, 110)]
        [0.0, 0.5, 1.0, 0.5, 0.0]
    """

    @abstractmethod
    def __call__(self, clock: Clock) -> float: ...

    def __mul__(self, other: Curve) -> Schedule:
        return Product([self, other])

    def __rmul__(self, other: Curve) -> Schedule:
        return Product([other, self])

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={_show(value)}" for name, value in vars(self).items())
        return f"{type(self).__name__}({fields})"


def _show(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_show, value))}]"
    return "<function>" if callable(value) and not isinstance(value, Schedule) else str(value)


def _in_order(name: str, places: Sequence[Span]) -> None:
    for earlier, later in pairwise(places):
        if type(earlier) is type(later) and later.amount < earlier.amount:
            raise UsageError(f"{name} has '{later}' after '{earlier}'; give its places in the order of the run")


class Product(Schedule):
    """Multiplies several schedules, as `a * b` does. This form is for config files."""

    def __init__(self, factors: Sequence[Schedule | Curve]) -> None:
        for factor in factors:
            if not callable(factor):
                raise UsageError(f"a schedule multiplies with another, or with a function, not with {factor!r}")
        self.factors = list(factors)

    def __call__(self, clock: Clock) -> float:
        return math.prod(factor(clock) for factor in self.factors)


class Piecewise(Schedule):
    """A piecewise linear schedule joins (duration, factor) points by straight lines, and is flat after the last.

    It starts at the factor 1, unless a point at 0 is given.

    Example:
        >>> onward.Piecewise({"0 steps": 0, "5 steps": 1, "10 steps": 0})(onward.Clock(step=6))
        0.8
    """

    def __init__(self, points: Mapping[str, float] | Sequence[tuple[str | Duration, float]]) -> None:
        pairs = points.items() if isinstance(points, Mapping) else points
        self.points = [(single_span(place, "a schedule's place"), float(factor)) for place, factor in pairs]
        if not self.points or self.points[0][0].amount:
            self.points.insert(0, (Steps(0), 1.0))
        _in_order(type(self).__name__, [place for place, _ in self.points])

    def __call__(self, clock: Clock) -> float:
        for (start, first), (end, last) in pairwise(self.points):
            if not end.reached(clock):
                return first + (last - first) * share_between(start, end, clock)
        return self.points[-1][1]


class Warmup(Piecewise):
    """A linear warmup raises the factor from `initial` to 1 at `end`, and then holds it."""

    def __init__(self, end: str | Duration, initial: float = 0.0) -> None:
        super().__init__([(Steps(0), initial), (end, 1.0)])


class Linear(Piecewise):
    """A linear decay holds the factor at 1 until `start`, lowers it to `final` at `end`, and then holds it.

    With `start="80 %"` and a `Warmup`, it makes a warmup-stable-decay (WSD) schedule.
    """

    def __init__(self, end: str | Duration = "100 %", final: float = 0.0, *, start: str | Duration = "0 steps") -> None:
        super().__init__([(start, 1.0), (end, final)])


class Cosine(Schedule):
    """Cosine annealing lowers the factor from 1 at `start` to `final` at `end`, along half a cosine.

    The factor is `final + (1 - final) * (1 + cos(pi * u)) / 2`, where u goes from 0 to 1. After `end` it holds `final`.
    With `restarts` it makes warm restarts instead, each cycle `stretch` times as long as the one before (Loshchilov and
    Hutter, SGDR, 2017).

    Example:
        >>> [round(onward.Cosine("100 steps", final=0.1)(onward.Clock(step)), 2) for step in (0, 50, 100)]
        [1.0, 0.55, 0.1]
    """

    def __init__(
        self,
        end: str | Duration = "100 %",
        final: float = 0.0,
        *,
        start: str | Duration = "0 steps",
        restarts: bool = False,
        stretch: float = 1.0,
    ) -> None:
        self.start, self.end = single_span(start, "Cosine's start"), single_span(end, "Cosine's end")
        _in_order("Cosine", [self.start, self.end])
        if stretch < 1:
            raise UsageError(f"Cosine's stretch must be at least 1, not {stretch!r}")
        self.final, self.restarts, self.stretch = float(final), restarts, float(stretch)

    def __call__(self, clock: Clock) -> float:
        share = share_between(self.start, self.end, clock)
        if not self.restarts:
            share = min(share, 1.0)
        elif self.stretch == 1:
            share -= int(share + 1e-9)
        else:
            length = 1.0
            while share + 1e-9 >= length:
                share, length = share - length, length * self.stretch
            share /= length
        return self.final + (1 - self.final) * (1 + math.cos(math.pi * share)) / 2


class Milestones(Schedule):
    """A step decay multiplies by `factor` at each of the durations in `at`, as torch's `MultiStepLR` does."""

    def __init__(self, at: Sequence[str | Duration], factor: float = 0.1) -> None:
        places = [at] if isinstance(at, str) else at
        self.at = [single_span(place, "a milestone") for place in places]
        self.factor = float(factor)

    def __call__(self, clock: Clock) -> float:
        return self.factor ** sum(place.reached(clock) for place in self.at)
