"""A metric's values by step, in bounded memory."""

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.float64]

_BUCKETS = 512  # at most; about one for each pixel of a chart
_MOST_WAITING = 16384


class Curve:
    """A long curve keeps its ends, and of each bucket of steps the lowest value, the highest and the first NaN.

    A bucket's width is a power of two, so that thinning again, when the run has grown, merges whole buckets.
    """

    def __init__(self) -> None:
        self._steps: list[float] = []
        self._values: list[float] = []

    def add(self, step: float, value: float) -> None:
        self._steps.append(step)
        self._values.append(value)
        if len(self._steps) > _MOST_WAITING:
            self._steps, self._values = (array.tolist() for array in self.points())

    def drop_after(self, step: float) -> None:
        while self._steps and self._steps[-1] > step:
            del self._steps[-1], self._values[-1]

    def points(self) -> tuple[Numbers, Numbers]:
        """Gives the steps and the values, of which NaN stands for all that were not finite."""
        steps, values = np.array(self._steps, float), np.array(self._values, float)
        values[np.isinf(values)] = np.nan
        if len(steps) <= 2 * _BUCKETS:
            return steps, values
        width = 2 ** int(steps.max() // _BUCKETS).bit_length()
        groups = 2 * (steps // width) + np.isnan(values)
        order = np.lexsort((values, groups))
        firsts = np.flatnonzero(np.diff(groups[order], prepend=-np.inf))
        lowest, highest = order[firsts], order[np.append(firsts[1:], len(order)) - 1]
        kept = np.unique(np.concatenate([[0, len(steps) - 1], lowest, highest[~np.isnan(values[highest])]]))
        return steps[kept], values[kept]
