"""Cuts a batch that is too large for the device into smaller ones."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from onward.base.batch_size import batch_size
from onward.base.nested import children, is_array, take_rows
from onward.data.reader import MicroBatch

_APART = 0x9E37_79B1  # between the seeds of a batch's parts


def is_out_of_memory(error: BaseException) -> bool:
    elsewhere = ("DefaultCPUAllocator", "MPS backend out of memory")
    return isinstance(error, torch.OutOfMemoryError) or any(words in str(error) for words in elsewhere)


def _sample_axis(size: int, part: Any) -> int | None:
    """Raises ValueError unless the part plainly has one entry for each sample, or is a container or a single value."""
    if is_array(part) and part.ndim:
        if (isinstance(part, torch.Tensor) and part.is_nested) or len(part) != size:
            raise ValueError
        return 0
    if type(part) in (list, tuple) and len(part) == size and all(isinstance(item, str | int | float) for item in part):
        return 0
    is_single_value = part is None or is_array(part) or isinstance(part, str | int | float)
    if not is_single_value and children(part) is None:
        raise ValueError
    return None


def smaller_limit(microbatch: MicroBatch, limit: int | None) -> int | None:
    """Gives half the samples of the micro-batch's largest part, or None if it cannot be cut further."""
    size = batch_size(microbatch.batch)
    largest = min(size, limit or size)
    return (largest + 1) // 2 if largest > 1 and len(split_batch(microbatch, 1)) > 1 else None


def with_samples(microbatch: MicroBatch, samples: list[int]) -> MicroBatch:
    """Gives a micro-batch of these samples of one that can be split. They may repeat."""
    return replace(
        microbatch, batch=take_rows(microbatch.batch, samples, partial(_sample_axis, batch_size(microbatch.batch)))
    )


def split_batch(microbatch: MicroBatch, limit: int | None) -> list[MicroBatch]:
    """Cuts it into pieces of at most `limit` samples. A chunk stays whole, since its carried state cannot be cut."""
    if limit is None or microbatch.count is not None or (size := batch_size(microbatch.batch)) <= limit:
        return [microbatch]
    try:
        return [
            replace(
                microbatch,
                batch=take_rows(microbatch.batch, slice(first, first + limit), partial(_sample_axis, size)),
                index=microbatch.index + first * _APART,
            )
            for first in range(0, size, limit)
        ]
    except ValueError:
        return [microbatch]
