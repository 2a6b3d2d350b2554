"""Tells cheaply whether data is the same as before, without loading a sample."""

from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, SubsetRandomSampler

from onward.base.digest import digest, digest_of_indices
from onward.data.corpus.documents import is_arrow
from onward.data.corpus.mixed import Mixed
from onward.data.source import parts_of

_ROWS = 16  # how much of a column is looked at


def _columns(part: Any) -> dict[str, Any]:
    """Gives the attributes that hold one entry for each sample: indices, paths, labels, tensors, tables."""
    if isinstance(part, list | tuple):
        return {"batches": part}
    if isinstance(part, Tensor | np.ndarray):
        return {"values": part}
    columns = dict(getattr(part, "__dict__", {}))
    if isinstance(columns.get("tensors"), tuple):
        columns |= {f"tensors[{index}]": tensor for index, tensor in enumerate(columns.pop("tensors"))}
    # Looked up on the type, as a config object may answer to any attribute, or raise anything.
    known = {
        name: column
        for name, column in columns.items()
        if isinstance(column, list | tuple | Tensor | np.ndarray) or hasattr(type(column), "iloc")
    }
    return {name: column for name, column in known.items() if _length(column) == _length(part) != 0}


def _length(column: Any) -> int:
    try:
        return len(column)
    except (TypeError, NotImplementedError):
        return 0


def _row(column: Any, index: int) -> Any:
    return np.ravel(column.iloc[index]).tolist() if hasattr(type(column), "iloc") else column[index]


def fingerprint(data: Any) -> dict[str, Any]:
    """Lengths and digests by name. Only names that two fingerprints share can be compared."""
    marks: dict[str, Any] = {}
    for number, part in enumerate(parts_of(data.dataset if isinstance(data, DataLoader) else data, into_mixes=False)):
        label = f"{type(part).__name__}#{number}"
        if isinstance(part, Mixed):  # by name, so that a new source does not renumber the others
            for name, source in part.sources.items():
                marks |= {f"{label} source {name!r}#{key}": mark for key, mark in fingerprint(source).items()}
            continue
        marks[f"{label} length"] = length = _length(part)
        if isinstance(getattr(part, "fingerprint", None), str):  # a dataset may know a digest of all its content
            marks[f"{label} fingerprint"] = part.fingerprint
        if is_arrow(part):  # as the table has them: nothing is decoded or transformed
            table = part.with_format("arrow")[range(0, length, length // _ROWS + 1)]
            marks[f"{label} rows"] = digest(table.to_pylist())
        for name, column in _columns(part).items():
            rows = [_row(column, index) for index in range(0, length, length // _ROWS + 1)]
            if all(row is not None for row in rows):  # None is a cache that is not filled yet
                marks[f"{label} {name}"] = digest(rows)
    for part in parts_of(data):
        if type(part) is SubsetRandomSampler:
            marks["SubsetRandomSampler indices"] = digest_of_indices(part.indices)
    return marks
