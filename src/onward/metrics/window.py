"""What gathers between two log lines, or over one evaluation."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onward.base.errors import UsageError
from onward.base.media import Buckets, Histogram, Last, is_media
from onward.base.meters import Meters, Ratio, Row, read
from onward.compute.distributed.world import World, on_host
from onward.metrics.scorer import Costly, Scorer

Mark = tuple[int, dict[str, int]]  # how many values and outputs a window held
Scores = tuple[dict[str, float], dict[str, Any]]  # numbers and media


class Window:
    """Means, last values, histograms and outputs, in memory that does not grow with the number of batches.

    Attributes:
        last: Values that are logged as they last stood.
        media: The first of each name in this window, until it is written.
        outputs: For the metrics of training objectives, by the metric's name, each with its batch's number.
        fresh: Whether no batch has been reviewed yet.
    """

    def __init__(self) -> None:
        self.meters = Meters()
        self.last: dict[str, Tensor | float] = {}
        self.histograms: dict[str, Buckets] = {}
        self.media: dict[str, Any] = {}
        self.outputs: dict[str, list[tuple[int, Any]]] = {}
        self.fresh = True
        self._shown: list[str] = []
        self._singles: dict[str, list[Tensor]] = {}

    def add(self, name: str, value: Any, count: float) -> None:
        """Adds a scalar or media. A single number is weighted by `count`."""
        if (row := as_row(name, value, count)) is not None:
            self.meters.pending.append(row)
        elif isinstance(value, Last):
            self.last[name] = _single(name, value.value)
        elif isinstance(value, Histogram):
            self.histograms.setdefault(name, Buckets()).add(value.values)
        elif name not in self._shown:
            self._shown.append(name)
            self.media[name] = value

    def add_single_to_histogram(self, name: str, value: Tensor) -> None:
        """Keeps the value until the next drain, which counts all together: one at a time would slow the step."""
        self._singles.setdefault(name, []).append(value)

    def mark(self) -> Mark:
        outputs = {name: len(kept) for name, kept in self.outputs.items()} if self.outputs else {}
        return len(self.meters.pending), outputs

    def return_to(self, mark: Mark) -> None:
        """Forgets the values and outputs that have come since."""
        del self.meters.pending[mark[0] :]
        for name, kept in self.outputs.items():
            del kept[mark[1].get(name, 0) :]

    def drain(self) -> None:
        self.meters.drain()
        for name, values in self._singles.items():
            self.histograms.setdefault(name, Buckets()).add(torch.stack(values))
        self._singles = {}

    def summary(self, metrics: Mapping[str, Costly] | None = None) -> Scores:
        """Gives the numbers, and the media that have not been written yet."""
        self.drain()
        values: dict[str, Any] = self.meters.means()
        for name, metric in (metrics or {}).items():
            if self.outputs.get(name):
                scorer = Scorer({name: metric})
                for _, output in sorted(self.outputs[name], key=lambda pair: pair[0]):
                    scorer.add(output)
                values |= scorer.results()
        values |= zip(self.last, read(self.last.values()), strict=True)
        return split_media(values | self.media, self.histograms)

    def state_dict(self) -> dict[str, Any]:
        self.drain()
        return {
            "sums": self.meters.sums,
            "last": dict(zip(self.last, read(self.last.values()), strict=True)),
            "histograms": {name: (buckets.counts, buckets.moments) for name, buckets in self.histograms.items()},
            "outputs": self.outputs,
            "fresh": self.fresh,
            "shown": self._shown,
        }

    def go_on_from(self, state: dict[str, Any]) -> None:
        """Takes up a saved window, whose values come with `merge`."""
        self.fresh, self._shown = state["fresh"], state["shown"]

    def merge(self, state: dict[str, Any]) -> None:
        """Adds the values of a saved window, or of another process's."""
        self.meters.merge(state["sums"])
        self.last |= {name: value for name, value in state["last"].items() if name not in self.last}
        for name, outputs in state["outputs"].items():
            self.outputs.setdefault(name, []).extend(outputs)
        for name, (counts, moments) in state["histograms"].items():
            if counts is not None:
                self.histograms.setdefault(name, Buckets()).merge(counts, moments)

    def joined(self, world: World) -> "Window":
        """Gives the windows of all processes as one, with this one's media."""
        if world.size == 1:
            return self
        joined = Window()
        joined.media = self.media
        for state in world.all_gather(on_host(self.state_dict())):
            joined.merge(state)
        return joined


def as_row(name: str, value: Any, count: float) -> Row | None:
    """Gives the row of a value that is logged as a mean, and None for `Last`, histograms and media."""
    if isinstance(value, Tensor):
        if value.ndim:
            wide = torch.float32 if value.is_mps else torch.float64
            return Row(name, value.detach().sum(dtype=wide), 1, value.numel())
        return Row(name, value.detach().clone(), count, count)  # a copy, as the update may be about to change it
    if isinstance(value, int | float | np.number | np.bool_):
        return Row(name, float(value), count, count)
    if isinstance(value, Ratio):
        return Row(name, value.total.clone(), 1, value.counted.clone())
    if isinstance(value, Last | Histogram) or is_media(value):
        return None
    values = _numbers(name, value)
    if not values.ndim:  # a single number, as a loss's `numpy()` gives it
        return Row(name, float(values), count, count)
    return Row(name, float(values.sum()), 1, values.size)


def split_media(items: Mapping[str, Any], histograms: Mapping[str, Buckets]) -> Scores:
    values: dict[str, float] = {}
    media: dict[str, Any] = dict(histograms)
    for name, item in items.items():
        if isinstance(item, Histogram):
            media[name] = Buckets()
            media[name].add(item.values)
        else:
            (media if is_media(item) else values)[name] = item
    return values, media


def _numbers(name: str, value: Any) -> np.ndarray:
    if isinstance(value, list | tuple | np.ndarray):
        try:
            return np.asarray(value, dtype=np.float64)
        except (TypeError, ValueError, RuntimeError):
            pass
    raise UsageError(
        f"{name!r} is of type {type(value).__name__}, which cannot be logged; give a number, a tensor, "
        "Last, Histogram, Image, Audio, text or a matplotlib figure"
    )


def _single(name: str, value: Any) -> Tensor | float:
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.detach().reshape(()).clone()
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.flat[0]
    if isinstance(value, int | float | np.number | np.bool_):
        return value if type(value) is int else float(value)
    raise UsageError(f"the last value of {name!r} must be a single number, not {value!r}")
