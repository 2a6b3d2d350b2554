"""Metrics over a whole set of outputs, from functions or torchmetrics-style objects."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
from torch import Tensor, nn

from onward.base.errors import UsageError, whole_number
from onward.base.media import is_media
from onward.base.nested import children, leaves, map_tensors
from onward.compute.switches import assigned
from onward.metrics.outputs import host_copy, joined_batches

RESERVED = frozenset({"step", "epoch", "split", "event", "checkpoint", "loss", "lr", "grad_norm"})


def check_name(name: object, what: str = "metric") -> None:
    if not isinstance(name, str) or not name or "\0" in name:
        raise UsageError(f"a {what}'s name must be text, not {name!r}")
    if name in RESERVED:
        raise UsageError(f"the {what} name {name!r} is reserved, as onward logs that itself; choose another")


class Costly:
    """Wraps an expensive metric, so that it is computed less often.

    Args:
        metric: A function or an object, as in `Validate(metrics=...)`.
        every: It is computed at every n-th validation only, or from every n-th training step.
    """

    def __init__(self, metric: Any, every: int) -> None:
        self.metric, self.every = metric, whole_number("Costly's every", every)
        self.streams = all(callable(getattr(metric, method, None)) for method in ("update", "compute", "reset"))
        if not self.streams and not callable(metric):
            raise UsageError(f"a metric is a function, or has update, compute and reset methods; {metric!r} is neither")


def as_metrics(metrics: Mapping[str, Any] | None) -> dict[str, Costly]:
    if metrics is not None and not hasattr(metrics, "items"):
        raise UsageError(f"metrics must be a dict of functions or metric objects by name, not {metrics!r}")
    named = dict(metrics.items()) if metrics is not None else {}
    for name in named.keys() - {""}:
        check_name(name)
    return {name: metric if isinstance(metric, Costly) else Costly(metric, 1) for name, metric in named.items()}


def _call(function: Any, output: Any) -> Any:
    if isinstance(output, tuple):
        return function(*output)
    return function(**output) if isinstance(output, Mapping) else function(output)


class Scorer:
    """Feeds one set's outputs to metrics. Objects take them as they come; for functions they are kept."""

    def __init__(self, metrics: Mapping[str, Costly]) -> None:
        self.metrics = metrics
        objects = {id(costly.metric): costly.metric for costly in metrics.values() if costly.streams}
        self._objects = list(objects.values())
        self.keeps = not all(costly.streams for costly in metrics.values())
        self._outputs: list[Any] = []
        self._fed = False
        for metric in self._objects:
            metric.reset()

    def add(self, output: Any) -> None:
        if output is None:
            return
        for metric in self._objects:
            if not self._fed and isinstance(metric, nn.Module):
                metric.to(next((leaf.device for leaf in leaves(output) if isinstance(leaf, Tensor)), "cpu"))
            _call(metric.update, output)
        if self.keeps:
            self._outputs.append(map_tensors(host_copy, output))
        self._fed = True

    def results(self) -> dict[str, Any]:
        """Numbers and media by name. A metric that gives a dict or a vector has a name for each entry."""
        if self.metrics and not self._fed:
            raise UsageError(
                f"the metrics ({', '.join(self.metrics)}) were given nothing; "
                "return Review(output=(predictions, targets)) from the review"
            )
        whole = joined_batches(self._outputs) if self.keeps else None
        results: dict[str, Any] = {}
        for name, costly in self.metrics.items():
            results |= _flattened(name, _computed(costly.metric) if costly.streams else _call(costly.metric, whole))
        for metric in self._objects:
            metric.reset()
        return results


def _computed(metric: Any) -> Any:
    """Computes the metric without a sync between processes, since it has been given the outputs of all."""
    with ExitStack() as undo:
        for part in metric.modules() if isinstance(metric, nn.Module) else ():
            if getattr(part, "_to_sync", False):
                undo.enter_context(assigned(part, "_to_sync", False))
        return metric.compute()


def _flattened(name: str, value: Any) -> dict[str, Any]:
    if is_media(value):
        return {name: value}
    value = value.tolist() if isinstance(value, Tensor | np.ndarray | np.generic) else value
    items = children(value)
    if items is not None:
        prefix = name and name + "/"
        return {
            key: item for part, inner in items.items() for key, item in _flattened(f"{prefix}{part}", inner).items()
        }
    if name != "loss":  # a metric under the name "" names its entries itself, and may give the loss
        check_name(name)
    if not isinstance(value, int | float):
        raise UsageError(f"the metric {name!r} gave {value!r}; it must give a number, a dict of them, or media")
    return {name: float(value)}
