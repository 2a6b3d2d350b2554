"""Cuts a batch along time."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from onward.base.errors import UsageError, not_among
from onward.base.nested import children, is_array, leaves, map_leaves, rebuild, take_rows


@dataclass(frozen=True)
class Chunking:
    """The arguments of `chunked`."""

    size: int | None
    dim: int
    contiguous: bool
    fields: tuple[str | int, ...] | None

    def _measure(self, batch: Any) -> tuple[Any, int, int, int]:
        """Gives the fields to cut, their length, the axis of their sequences, and the number of those."""
        items = children(batch) or {}
        for field in self.fields or ():
            if field not in items:
                raise not_among("chunked's field", field, "the fields of the batch", items)
        chosen = batch if self.fields is None else {field: items[field] for field in self.fields}
        arrays = [leaf for leaf in leaves(chosen) if is_array(leaf) and self._has_time(leaf)]
        if not arrays or not arrays[0].shape[self.dim]:
            raise UsageError(f"chunked found no array with a length along dim {self.dim} in a batch")
        shape = arrays[0].shape
        length = shape[self.dim]
        if self.fields is not None and any(array.shape[self.dim] != length for array in arrays):
            lengths = sorted({array.shape[self.dim] for array in arrays})
            raise UsageError(f"chunked's fields differ in length along dim {self.dim}: {lengths}")
        axis = 0 if self.dim else 1
        return chosen, length, axis, shape[axis] if len(shape) > axis else 1

    def share(self, batch: Any, rank: int, size: int) -> Any:
        """Gives one process's sequences of the batch, whose state it then carries; None if there are too few."""
        _, length, axis, sequences = self._measure(batch)
        first, last = (-(-sequences * number // size) for number in (rank, rank + 1))

        def sample_axis(part: Any) -> int | None:
            if is_array(part):
                if axis and part.shape[:2] == (length, sequences):
                    return 1
                return 0 if part.shape[:1] == (sequences,) and sequences > 1 else None
            if type(part) in (list, tuple) and len(part) == sequences and not any(map(is_array, leaves(part))):
                return 0
            return None

        return take_rows(batch, slice(first, last), sample_axis) if last > first else None

    def split(self, batch: Any, start: int = 0) -> Iterator[tuple[Any, float, float, int]]:
        """Yields each chunk from number `start` on, its default count, the share of the batch done, its sequences."""
        chosen, length, _, sequences = self._measure(batch)
        size = self.size or length
        for begin in range(start * size, length, size):
            end = min(begin + size, length)
            chunk = map_leaves(partial(self._cut, length, slice(begin, end)), chosen)
            if self.fields is not None:
                chunk = rebuild(batch, (children(batch) or {}) | chunk)
            yield chunk, sequences * (end - begin), end / length, sequences

    def _has_time(self, array: Any) -> bool:
        # Counted from the end, the time axis must not be the axis of the samples.
        return bool(array.ndim > abs(self.dim))

    def _cut(self, length: int, span: slice, leaf: Any) -> Any:
        if not (is_array(leaf) and self._has_time(leaf) and leaf.shape[self.dim] == length):
            return leaf
        return leaf[(slice(None),) * (self.dim % leaf.ndim) + (span,)]
