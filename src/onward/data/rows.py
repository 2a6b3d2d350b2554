"""Takes some of a batch's samples, whatever containers it comes in."""

from collections.abc import Callable
from typing import Any

from onward.base.nested import children, rebuild


def take_rows(batch: Any, rows: slice, sample_axis: Callable[[Any], int | None]) -> Any:
    """The batch with only these samples.

    `sample_axis` is asked about each part of the batch, from the outside in. It gives the axis along which an array or
    a list holds the samples, or None for a container to look into and for a value that all samples share.
    """
    axis = sample_axis(batch)
    if axis == 0:
        return batch[rows]
    if axis is not None:
        return batch[(slice(None),) * axis + (rows,)]
    items = children(batch)
    if items is None:
        return batch
    return rebuild(batch, {key: take_rows(item, rows, sample_axis) for key, item in items.items()})
