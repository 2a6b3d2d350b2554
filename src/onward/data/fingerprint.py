"""Tells cheaply whether data is the same as before, without loading a sample."""

import hashlib
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, SubsetRandomSampler

from onward.core.nested import leaves
from onward.data.corpus.documents import is_arrow
from onward.data.corpus.mixed import Mixed
from onward.data.source import parts_of

_ROWS, _VALUES = 16, 64  # how much of a column and of an array is looked at


def digest(tree: Any) -> str:
    """A short hash of the plain values in `tree`, from a spread sample of each array."""
    state = hashlib.blake2b(digest_size=8)
    for leaf in leaves(tree):
        if isinstance(leaf, Tensor) and leaf.layout == torch.strided and not (leaf.is_meta or leaf.is_nested):
            spread = torch.arange(0, leaf.numel(), leaf.numel() // _VALUES + 1, device=leaf.device)
            leaf = (tuple(leaf.shape), leaf.detach().take(spread).tolist())
        elif isinstance(leaf, np.ndarray) and leaf.dtype != object:
            leaf = (leaf.shape, leaf.flat[:: leaf.size // _VALUES + 1].tolist())
        elif isinstance(leaf, str | PurePath):
            leaf = PurePath(leaf).name  # data that has moved to another folder is the same data
        elif not isinstance(leaf, int | float | bytes | np.generic):
            continue
        state.update(repr(leaf).encode(errors="replace"))
    return state.hexdigest()


def _columns(part: Any) -> dict[str, Any]:
    """The attributes that hold one entry for each sample: indices, paths, labels, tensors, tables."""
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
            marks["SubsetRandomSampler indices"] = digest(np.asarray(part.indices))
    return marks
