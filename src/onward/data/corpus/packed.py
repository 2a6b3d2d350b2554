"""`packed`: windows of a fixed number of tokens, over documents that are laid end to end."""

import hashlib
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from onward.base.errors import UsageError, whole_number
from onward.data.corpus.documents import ALL, documents_of, not_tokens
from onward.data.corpus.mixed import Mixed, checked_index, length_of
from onward.data.corpus.positions import Indices

_LARGEST_MIX = 10**9  # documents, of which the index alone takes 8 GB
_SAMPLED_WINDOWS = 16


def packed(documents: Any, length: int, *, separator: int | None = None) -> "Packed":
    """Packs documents end to end, and returns a map-style dataset of sequences of `length` tokens.

    With sequence packing no padding is needed. Every token stands in one window, but for fewer than `length` at the
    end. An item is a dict of two int64 tensors: `input_ids`, and `position_ids`, which start again from 0 at each
    document and at each window.

    Args:
        documents: A map-style dataset of token sequences, or of dicts with `input_ids`: a list, a matrix, a
            `datasets.Dataset` or a mix. One flat array, such as a memory map, is a corpus that is joined already.
        length: The tokens in a window.
        separator: A token to put after each document, such as the end of text. In a flat array nothing is put in,
            and a document ends wherever this token stands.

    Example:
        >>> window = onward.packed([[5, 6], [7, 8, 9]], 5, separator=0)[0]
        >>> window["input_ids"].tolist(), window["position_ids"].tolist()
        ([5, 6, 0, 7, 8], [0, 1, 2, 0, 1])
    """
    return Packed(documents, length, separator)


class Packed(Dataset[dict[str, Tensor]]):
    """What `packed` returns."""

    def __init__(self, documents: Any, length: int, separator: int | None) -> None:
        self.documents, self._length = documents, whole_number("packed's length", length)
        self._separator = None if separator is None else whole_number("packed's separator", separator, least=0)
        if length_of(documents, "packed's dataset of documents") > _LARGEST_MIX and isinstance(documents, Mixed):
            raise UsageError(
                f"packed keeps 8 bytes for each document, and this mix has {len(documents):,}; "
                "pack each source, and mix the packed ones"
            )
        self.is_flat = _is_flat(documents)
        self._added = int(separator is not None and not self.is_flat)  # the tokens that are put after a document
        self._reader = documents_of([documents] if self.is_flat else documents)
        ends = self._reader.lengths(ALL)
        ends += self._added
        self._ends = torch.from_numpy(np.cumsum(ends, out=ends))  # as a tensor, spawned workers share it too
        self._windows = int(ends[-1]) // self._length
        if not self._windows:
            raise UsageError(f"packed's documents have {ends[-1]} tokens in all, too few for one window of {length}")
        self[0]  # what is no tokens is refused now, rather than in a worker

    def __len__(self) -> int:
        return self._windows

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        tokens, positions = np.empty(self._length, np.int64), np.arange(self._length, dtype=np.int64)
        filled = 0
        for row, start, stop, size in self.pieces(index):
            end = filled + stop - start
            if (own := min(stop, size) - start) > 0:
                tokens[filled : filled + own] = self._read(row, start, start + own, size)
            if self._separator is not None and stop > size:
                tokens[end - 1] = self._separator
            positions[filled:end] -= filled
            filled = end
        if self.is_flat and self._separator is not None:
            positions[1:] -= np.maximum.accumulate(np.where(tokens[:-1] == self._separator, positions[1:], 0))
        return {"input_ids": torch.from_numpy(tokens), "position_ids": torch.from_numpy(positions)}

    def pieces(self, index: int) -> Iterator[tuple[int, int, int, int]]:
        """Yields each document in a window: its index, the start and the stop of its part, and its length.

        A stop beyond the length takes in the separator.
        """
        ends: Indices = self._ends.numpy()  # taken anew each time, since sharing a tensor moves its memory
        place = checked_index(index, self._windows) * self._length
        last = place + self._length
        while place < last:
            row = int(ends.searchsorted(place, "right"))
            begin, end = int(ends[row - 1]) if row else 0, int(ends[row])
            yield row, place - begin, min(end, last) - begin, end - begin - self._added
            place = end

    def _read(self, row: int, start: int, stop: int, size: int) -> Any:
        document = self._reader.tokens(row)
        if len(document) != size:
            raise UsageError(
                f"packed's document {row} had {size} tokens and now has {len(document)}; "
                "a document must be the same each time that it is read"
            )
        tokens = np.asarray(document[start:stop])
        if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
            raise not_tokens(f"document {row}", f"made of values such as {document[start]!r:.40}")
        return tokens

    def settings(self) -> dict[str, Any]:
        return {"window": self._length, "separator": self._separator}

    @cached_property
    def fingerprint(self) -> str:
        """Gives a digest of every document's length, and of some windows' tokens."""
        state = hashlib.blake2b(self._ends.numpy().data, digest_size=8)
        for index in range(0, self._windows, self._windows // _SAMPLED_WINDOWS + 1):
            state.update(self[index]["input_ids"].numpy().data)
        return state.hexdigest()


def _is_flat(documents: Any) -> bool:
    if isinstance(documents, np.ndarray):
        return documents.ndim == 1 and documents.dtype.kind in "iuf"
    return isinstance(documents, Tensor) and documents.ndim == 1
