"""Holds the tokens of many rows in two arrays, which may be mapped from a file."""

import mmap
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

WHOLE = -1  # in place of `first`, for a text that is learned whole
# `first` is the place of the first learned token, and `targets` the number of them.
ENTRY = np.dtype(
    [("line", "<i8"), ("key", "<u8"), ("start", "<i8"), ("size", "<u4"), ("first", "<i4"), ("targets", "<u4")]
)
_AT_ONCE = 512

Keys = NDArray[np.uint64]


class Example(NamedTuple):
    """The tokens of a row, or of a part of one.

    Attributes:
        key: The hash of the row's content.
        counted: Marks the tokens to be learned. It is None for a text that is learned whole.
    """

    line: int
    key: int
    tokens: NDArray[np.int32]
    counted: NDArray[np.bool_] | None

    def stored(self, start: int) -> tuple[tuple[int, ...], NDArray[np.int32]]:
        """Gives its entry, and its tokens with the bits inverted in those that are not learned."""
        line, key, tokens, counted = self
        if counted is None:
            return (line, key, start, len(tokens), WHOLE, len(tokens) - 1), tokens
        entry = (line, key, start, len(tokens), int(counted.argmax()), int(np.count_nonzero(counted)))
        return entry, np.where(counted, tokens, ~tokens)


@dataclass(frozen=True, eq=False)
class Examples:
    """A selection of examples, which costs four bytes for each.

    Attributes:
        tokens: Those of all examples, as `Example.stored` gives them.
        entries: An `ENTRY` for each of them.
        picks: The entries that are selected, in order.
        most: The tokens after which an answer is cut.
        mapping: The memory map that holds the arrays.
    """

    tokens: NDArray[np.int32]
    entries: NDArray[Any]
    picks: NDArray[np.int32]
    most: int = 2**32 - 1
    mapping: mmap.mmap | None = None

    def __len__(self) -> int:
        return len(self.picks)

    def __getitem__(self, index: int) -> Example:
        line, key, start, size, first, _ = self.entries[self.picks[index]].item()
        if first == WHOLE:
            return Example(line, key, self.tokens[start : start + size], None)
        stored = self.tokens[start : start + min(size, self.most)]
        return Example(line, key, np.maximum(stored, ~stored), stored >= 0)

    def __iter__(self) -> Iterator[Example]:
        for index in range(len(self)):
            if index % _AT_ONCE == 0:
                self._release()
            yield self[index]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"mapping": None}

    def _release(self) -> None:
        """Gives back the pages that were read, which would count as the memory of this process."""
        if self.mapping is not None and hasattr(mmap, "MADV_DONTNEED"):
            self.mapping.madvise(mmap.MADV_DONTNEED)

    def column(self, name: str) -> NDArray[Any]:
        values: NDArray[Any] = self.entries[name][self.picks]
        self._release()
        return values

    def are_texts(self) -> NDArray[np.bool_]:
        return np.asarray(self.column("first") == WHOLE)

    def is_one_text(self) -> bool:
        return len(self) == 1 and self[0].counted is None

    def sizes(self) -> NDArray[np.uint32]:
        sizes = self.column("size")
        np.minimum(sizes, self.most, out=sizes, where=~self.are_texts())
        return sizes

    def row_count(self) -> int:
        """Counts the rows. The examples of one row are neighbours."""
        lines = self.column("line")
        return int(np.count_nonzero(lines[1:] != lines[:-1])) + bool(len(lines))

    def target_count(self) -> int:
        is_cut = self.sizes() < self.column("size")
        of_cut = sum(
            np.count_nonzero(example.counted) for example in self.select(is_cut) if example.counted is not None
        )
        return int(self.column("targets")[~is_cut].sum() + of_cut)

    def select(self, chosen: NDArray[Any]) -> "Examples":
        """Gives the examples that a mask or a list of places chooses."""
        return replace(self, picks=self.picks[chosen])

    def parts(self, places: NDArray[Any], offsets: NDArray[Any], sizes: NDArray[Any]) -> "Examples":
        """Gives for each of `places` the part of that example which begins at the offset. Only a text has parts."""
        entries = self.entries[self.picks[places]]
        entries["start"] += offsets
        entries["size"] = sizes
        entries["targets"] = np.where(entries["first"] == WHOLE, entries["size"] - 1, entries["targets"])
        return replace(self, entries=entries, picks=np.arange(len(entries), dtype=np.int32))
