"""Cuts a batch that is too large for the device into smaller ones."""

from dataclasses import replace
from typing import Any

import torch

from onward.core.nested import batch_size, children, is_array, rebuild
from onward.data.reader import MicroBatch

_APART = 0x9E37_79B1  # between the seeds of a batch's parts


def is_out_of_memory(error: BaseException) -> bool:
    elsewhere = ("DefaultCPUAllocator", "MPS backend out of memory")
    return isinstance(error, torch.OutOfMemoryError) or any(words in str(error) for words in elsewhere)


def _rows(tree: Any, size: int, span: slice) -> Any:
    """Raises ValueError unless every field plainly has one entry for each sample, or is a single value."""
    if is_array(tree) and tree.ndim:
        if len(tree) != size:
            raise ValueError
        return tree[span]
    items = children(tree)
    if items is None:
        if not (tree is None or is_array(tree) or isinstance(tree, str | int | float)):
            raise ValueError
        return tree
    if type(tree) in (list, tuple) and len(tree) == size and all(isinstance(each, str | int | float) for each in tree):
        return tree[span]
    return rebuild(tree, {key: _rows(item, size, span) for key, item in items.items()})


def smaller_limit(microbatch: MicroBatch, limit: int | None) -> int | None:
    """Half the samples of the micro-batch's largest part, or None if it cannot be cut further."""
    size = batch_size(microbatch.batch)
    largest = min(size, limit or size)
    return (largest + 1) // 2 if largest > 1 and len(split_batch(microbatch, 1)) > 1 else None


def split_batch(microbatch: MicroBatch, limit: int | None) -> list[MicroBatch]:
    """Pieces of at most `limit` samples. A chunk stays whole, as nothing tells how to cut its carried state."""
    if limit is None or microbatch.count is not None or (size := batch_size(microbatch.batch)) <= limit:
        return [microbatch]
    try:
        return [
            replace(
                microbatch,
                batch=_rows(microbatch.batch, size, slice(first, first + limit)),
                index=microbatch.index + first * _APART,
            )
            for first in range(0, size, limit)
        ]
    except ValueError:
        return [microbatch]
