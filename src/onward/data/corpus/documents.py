"""Reads the lengths and the tokens of documents, each kind of dataset in its cheapest way."""

import sys
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Mapping
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

from onward.base.errors import UsageError
from onward.data.corpus.mixed import Mixed
from onward.data.corpus.positions import Indices

Rows = slice | Indices

ALL = slice(None)
_COLUMN = "input_ids"


class Documents(ABC):
    """A map-style dataset of token sequences."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    @abstractmethod
    def lengths(self, rows: Rows) -> Indices:
        """Gives a new array with the length of each of these documents."""

    @abstractmethod
    def tokens(self, row: int) -> Any:
        """Gives one document, as something that can be sliced without reading the rest."""

    def _numbered(self, rows: Rows) -> Indices:
        return np.arange(len(self.dataset), dtype=np.int64) if isinstance(rows, slice) else rows


def documents_of(dataset: Any) -> Documents:
    if isinstance(dataset, Mixed):
        return _Mix(dataset)
    if type(dataset) is Subset:
        return _Subset(dataset)
    if type(dataset) is ConcatDataset:
        return _Concatenation(dataset)
    if isinstance(dataset, np.ndarray | Tensor) and dataset.ndim == 2:
        return _Matrix(dataset)
    if is_arrow(dataset) and dataset.format["type"] != "custom":  # a transform may make the tokens
        return _Arrow(dataset)
    return _Loaded(dataset)


def is_arrow(dataset: Any) -> bool:
    """Whether it is a `datasets.Dataset`. Whoever has one has imported that library."""
    return type(dataset) is getattr(sys.modules.get("datasets"), "Dataset", None)


def _token_field(names: list[str]) -> str:
    if _COLUMN not in names and len(names) != 1:
        raise UsageError(
            f"packed's documents have the fields ({', '.join(map(str, names))}); name the one with the tokens "
            f"{_COLUMN!r}, or leave out the others"
        )
    return _COLUMN if _COLUMN in names else names[0]


def not_tokens(what: str, found: str) -> UsageError:
    return UsageError(f"packed needs each document as a sequence of integer tokens, but {what} is {found}")


class _Loaded(Documents):
    """The documents of any dataset. Each is fetched once for its length."""

    def lengths(self, rows: Rows) -> Indices:
        listed = range(len(self.dataset)) if isinstance(rows, slice) else rows.tolist()
        return np.fromiter((len(self.tokens(row)) for row in listed), np.int64, len(listed))

    def tokens(self, row: int) -> Any:
        document = self.dataset[row]
        if type(document) is list:
            return document
        if isinstance(document, Mapping):
            document = document[_token_field(list(document))]
        if isinstance(document, str):
            raise not_tokens(f"document {row}", "text; tokenize it first")
        if isinstance(document, np.ndarray | Tensor) and document.ndim != 1:
            raise not_tokens(f"document {row}", f"an array of the shape {tuple(document.shape)}")
        if not hasattr(document, "__len__"):
            raise not_tokens(f"document {row}", f"of type {type(document).__name__}")
        return memoryview(document) if isinstance(document, bytes) else document


class _Matrix(Documents):
    """A document in each row."""

    def lengths(self, rows: Rows) -> Indices:
        return np.full(len(self.dataset if isinstance(rows, slice) else rows), self.dataset.shape[1], np.int64)

    def tokens(self, row: int) -> Any:
        return self.dataset[row]


class _Arrow(Documents):
    """A `datasets.Dataset`. Arrow keeps the lengths apart from the tokens, and gives out tokens without a copy."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        self._name = _token_field(dataset.column_names)
        kind = dataset.data.schema.field(self._name).type
        if not str(getattr(kind, "value_type", "")).startswith(("int", "uint", "null")):
            advice = "; tokenize it first" if "string" in str(kind) else ""
            raise not_tokens(f"the column {self._name!r}", f"of type {kind}{advice}")

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the column, which would go to a spawned worker by value. The dataset goes by its files' names."""
        return {"dataset": self.dataset, "_name": self._name}

    @cached_property
    def _chunks(self) -> tuple[list[Any], list[int]]:
        """Gives the column's pieces, and the row at which each begins."""
        chunks = self.dataset.data.column(self._name).chunks
        return chunks, list(accumulate(map(len, chunks), initial=0))

    @cached_property
    def _selection(self) -> Any:
        """Gives the table's row for each of the dataset's, after `shuffle`, `select` or `filter`."""
        indices = self.dataset._indices
        return None if indices is None else indices.column(0).to_numpy()

    def lengths(self, rows: Rows) -> Indices:
        chunks, starts = self._chunks
        lengths = np.empty(starts[-1], np.int64)
        for chunk, start in zip(chunks, starts, strict=False):
            fixed = getattr(chunk.type, "list_size", None)
            lengths[start : start + len(chunk)] = np.diff(chunk.offsets.to_numpy()) if fixed is None else fixed
            if chunk.null_count:
                lengths[start + np.flatnonzero(chunk.is_null())] = -1
        lengths = lengths[rows if self._selection is None else self._selection[rows]]
        if lengths.min(initial=0) < 0:
            raise not_tokens(f"document {self._numbered(rows)[lengths.argmin()]}", "None")
        return lengths

    def tokens(self, row: int) -> Any:
        chunks, starts = self._chunks
        row = row if self._selection is None else int(self._selection[row])
        number = bisect_right(starts, row) - 1
        return chunks[number][row - starts[number]].values.to_numpy(zero_copy_only=False)


class _Subset(Documents):
    def __init__(self, dataset: Subset[Any]) -> None:
        super().__init__(dataset)
        self._whole = documents_of(dataset.dataset)

    def lengths(self, rows: Rows) -> Indices:
        return self._whole.lengths(np.asarray(self.dataset.indices, np.int64)[rows])

    def tokens(self, row: int) -> Any:
        return self._whole.tokens(int(self.dataset.indices[row]) % len(self.dataset.dataset))


class _Concatenation(Documents):
    def __init__(self, dataset: ConcatDataset[Any]) -> None:
        super().__init__(dataset)
        self._parts, self._starts = [documents_of(part) for part in dataset.datasets], [0, *dataset.cumulative_sizes]

    def lengths(self, rows: Rows) -> Indices:
        return np.concatenate([part.lengths(ALL) for part in self._parts])[rows]

    def tokens(self, row: int) -> Any:
        number = bisect_right(self._starts, row) - 1
        return self._parts[number].tokens(row - self._starts[number])


class _Mix(Documents):
    def __init__(self, dataset: Mixed) -> None:
        super().__init__(dataset)
        self._parts = [documents_of(source) for source in dataset.sources.values()]

    def lengths(self, rows: Rows) -> Indices:
        if isinstance(rows, slice):
            sources, indices = self.dataset.locate_range(0, len(self.dataset))
        else:
            sources, indices = np.array([self.dataset.locate(row) for row in rows], np.int64).reshape(-1, 2).T
        lengths = np.empty(len(sources), np.int64)
        for number, part in enumerate(self._parts):
            own = sources == number
            distinct, repeats = np.unique(indices[own], return_inverse=True)
            lengths[own] = part.lengths(distinct)[repeats]
        return lengths

    def tokens(self, row: int) -> Any:
        source, index = self.dataset.locate(row)
        return self._parts[source].tokens(index)
