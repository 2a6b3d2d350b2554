"""Exact weighted means that never make the training step wait for its device."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

MOST_PENDING = 4096  # values that may wait on the device, however rare the log lines are
PART = "\0"  # "loss\0a" is a part of "loss" with a count of its own; the means of the parts add up


def read(values: Iterable[Tensor | float]) -> list[float]:
    """Brings single numbers to the host, in one transfer for each device and dtype."""
    numbers: list[Any] = list(values)
    places = defaultdict(list)
    for index, value in enumerate(numbers):
        if isinstance(value, Tensor):
            places[value.device, value.dtype].append(index)
    for indices in places.values():
        for index, number in zip(indices, torch.stack([numbers[i] for i in indices]).tolist(), strict=True):
            numbers[index] = number
    return numbers


class Ratio(NamedTuple):
    """A value that is logged as the sum of its totals over the sum of its counts."""

    total: Tensor
    counted: Tensor


class Row(NamedTuple):
    """Adds `value * factor` to the total of its name, and `count` to the count. A `step` says it must be finite."""

    name: str
    value: Tensor | float
    factor: float
    count: Tensor | float  # type: ignore[assignment]
    step: int | None = None


class Meters:
    """Named means. Values wait on their device until `drain` adds them up, one by one, in float64.

    The order of those additions does not depend on when the drains fall, so a timed save changes no digit.

    Attributes:
        pending: The rows that have not been added yet.
        first_bad: The step and name of the first value that had to be finite and was not.
    """

    def __init__(self) -> None:
        self.pending: list[Row] = []
        self.sums: dict[str, list[float]] = {}
        self.first_bad: tuple[int, str] | None = None

    def drain(self) -> None:
        rows, self.pending = self.pending, []
        counts = iter(read(row.count for row in rows if type(row.count) is Tensor))
        for (name, _, factor, count, step), value in zip(rows, read(row.value for row in rows), strict=True):
            if step is not None and self.first_bad is None and not math.isfinite(value):
                self.first_bad = (step, name)
            sums = self.sums.setdefault(name, [0.0, 0.0])
            sums[0] += value * factor
            sums[1] += next(counts) if type(count) is Tensor else count  # type: ignore[assignment]

    def merge(self, sums: Mapping[str, Sequence[float]]) -> None:
        for name, (total, count) in sums.items():
            own = self.sums.setdefault(name, [0.0, 0.0])
            own[:] = own[0] + total, own[1] + count

    def means(self) -> dict[str, float]:
        self.drain()
        means: dict[str, float] = {}
        for name, (total, count) in self.sums.items():
            if count:
                whole = name.partition(PART)[0]
                means[whole] = means.get(whole, 0.0) + total / count
        return means
