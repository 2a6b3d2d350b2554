"""Samples that cannot be read: finds their indices, and for `tolerant` leaves them out and counts them."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from onward.base.errors import UsageError
from onward.base.secrets import masked

_LISTED = 100  # samples that an error names
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")  # in an object's repr; it would differ from one start to the next


class LeftOut(NamedTuple):
    """A sample's index in the loader's dataset, or in a `source` of its mix, and the error that reading it gave."""

    sample: int | str
    error: str
    source: str = ""

    def __str__(self) -> str:
        return f"sample {self.sample!r}" + (self.source and f" of {self.source!r}")

    def stored(self) -> list[int | str]:
        return list(self if self.source else self[:2])

    def logged(self) -> dict[str, int | str]:
        return {**({"source": self.source} if self.source else {}), "index": self.sample, "error": self.error}


def plain_index(index: Any) -> int | str:
    index = index.tolist() if hasattr(index, "tolist") else index
    return index if isinstance(index, int) else str(index)


def _left_out(index: Any, error: Exception) -> LeftOut:
    return LeftOut(plain_index(index), masked(_ADDRESS.sub("", f"{type(error).__name__}: {error}"))[:500])


def read_each(read: Callable[[Any], Any], indices: Iterable[Any], left_out: list[LeftOut] | None) -> list[Any]:
    """Gives the samples. One that fails is added to `left_out`; without that list, its error names it."""
    samples = []
    for index in indices:
        try:
            samples.append(read(index))
        except Exception as error:
            if left_out is None or isinstance(error, MemoryError):
                error.add_note(f"while reading sample {plain_index(index)!r} of the dataset")
                raise
            left_out.append(_left_out(index, error))
    return samples


def read_together(read_many: Callable[[Any], Any], indices: Sequence[Any], left_out: list[LeftOut] | None) -> Any:
    """Does what `read_each` does, for a dataset with `__getitems__`. Gives None if every sample is left out."""
    try:
        return read_many(indices)
    except Exception as error:

        def check(index: Any) -> Any:
            read_many([index])
            return index

        found: list[LeftOut] = []
        readable = [] if isinstance(error, MemoryError) else read_each(check, indices, found)
        if not found:
            error.add_note(f"while reading the samples {show_indices(indices)} of the dataset")
            raise
        if left_out is None:
            error.add_note(f"while reading sample {found[0].sample!r} of the dataset")
            raise
    left_out += found
    return read_many(readable) if readable else None


def show_indices(indices: Any) -> str:
    listed = indices.tolist() if hasattr(indices, "tolist") else indices
    listed = listed if isinstance(listed, list) else [listed]
    return ", ".join(repr(plain_index(index)) for index in listed[:_LISTED]) + (", ..." if listed[_LISTED:] else "")


def within_limit(known: list[LeftOut], new: Iterable[LeftOut], most: int, name: str) -> list[LeftOut]:
    """Gives the distinct samples among both, and raises with their list if there are more than `most`."""
    distinct = list({(sample.source, sample.sample): sample for sample in (*known, *new)}.values())
    if len(distinct) > most:
        listed = "; ".join(f"{sample} ({sample.error})" for sample in distinct[-_LISTED:])
        earlier = f"; and {len(distinct) - _LISTED} before those" if len(distinct) > _LISTED else ""
        raise UsageError(
            f"{len(distinct)} of the {name} data's samples cannot be read, and tolerant allows {most}; mend them, or "
            f"allow more: {listed}{earlier}"
        )
    return distinct
