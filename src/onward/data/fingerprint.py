"""Tells cheaply whether data is the same as before, without loading a sample. Run folders hold these marks."""

import math
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import PurePath
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, SubsetRandomSampler

from onward.base.digest import digest, digest_of_indices
from onward.base.nested import is_readable, leaves
from onward.base.secrets import without_url_keys
from onward.compute.tensors import is_dense
from onward.data.corpus.documents import is_arrow
from onward.data.corpus.mixed import Mixed
from onward.data.source import parts_of

_ROWS = 16  # how much of a column is looked at
# What `contents` takes in of one column, so that it needs a few tenths of a second at most.
_MOST_BYTES, _SAMPLED_BYTES, _LARGE_BYTES = 2**31, 2**22, 2**26
_MOST_ROWS, _MOST_LEAVES, _MOST_ARRAYS = 100_000, 64, 5000


def is_frame(value: Any) -> bool:
    """Tells a DataFrame or a Series by its type, since a config object may answer to any attribute, or raise."""
    return hasattr(type(value), "iloc")


def members_of(part: Any) -> dict[str, Any]:
    """Gives an object's attributes, with each of a TensorDataset's tensors by itself."""
    members = {name: held for name, held in getattr(part, "__dict__", {}).items() if is_readable(held)}
    if isinstance(members.get("tensors"), tuple):
        members |= {f"tensors[{index}]": tensor for index, tensor in enumerate(members.pop("tensors"))}
    return members


def _labelled_parts(data: Any) -> Iterator[tuple[str, Any]]:
    for number, part in enumerate(parts_of(data.dataset if isinstance(data, DataLoader) else data, into_mixes=False)):
        yield f"{type(part).__name__}#{number}", part


def _columns(part: Any) -> dict[str, Any]:
    """Gives the attributes that hold one entry for each sample: indices, paths, labels, tensors, tables."""
    if isinstance(part, list | tuple):
        return {"batches": part}
    if isinstance(part, Tensor | np.ndarray):
        return {"values": part}
    known = {
        name: column
        for name, column in members_of(part).items()
        if isinstance(column, list | tuple | Tensor | np.ndarray) or is_frame(column)
    }
    return {name: column for name, column in known.items() if _length(column) == _length(part) != 0}


def _length(column: Any) -> int:
    try:
        return len(column)
    except (TypeError, RuntimeError):  # it has none, or is a nested tensor
        return 0


def _row(column: Any, index: int) -> Any:
    return np.ravel(column.iloc[index]).tolist() if is_frame(column) else column[index]


def fingerprint(data: Any) -> dict[str, Any]:
    """Gives lengths and digests by name. Only names that two fingerprints share can be compared."""
    marks: dict[str, Any] = {}
    for label, part in _labelled_parts(data):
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
            with suppress(Exception):  # a column may hold anything, and no run may fail for the sake of a check
                rows = [_row(column, index) for index in range(0, length, length // _ROWS + 1)]
                if all(row is not None for row in rows):  # None is a cache that is not filled yet
                    marks |= _mark_of_rows(f"{label} {name}", rows)
    for part in parts_of(data):
        if type(part) is SubsetRandomSampler:
            marks["SubsetRandomSampler indices"] = digest_of_indices(part.indices)
    return marks


def _mark_of_rows(name: str, rows: list[Any]) -> dict[str, str]:
    """Digests rows without what signs a URL, which is renewed. Such a mark has its own name, as 0.2 kept that in."""
    unsigned = [without_url_keys(leaf, schemeless=False) if isinstance(leaf, str) else leaf for leaf in leaves(rows)]
    is_signed = any(isinstance(leaf, str) and leaf != bare for leaf, bare in zip(leaves(rows), unsigned, strict=True))
    return {f"{name}#unsigned" if is_signed else name: digest(unsigned if is_signed else rows)}


def contents(data: Any) -> dict[str, Any]:
    """Gives a mark of the whole of each column that is in memory, under the name that `fingerprint` samples it by."""
    marks: dict[str, Any] = {}
    for label, part in _labelled_parts(data):
        if not isinstance(part, Mixed):  # whose sources are too large
            for name, column in _columns(part).items():
                with suppress(Exception):  # as in `fingerprint`
                    if (mark := _Contents().of(column)) is not None:
                        marks[f"{label} {name}"] = mark
    return marks


def differ_by_rounding(first: Any, second: Any) -> bool:
    """Tells whether two of those marks are alike but for the last digits of their floats."""
    if not (isinstance(first, list) and isinstance(second, list)):
        return False
    return bool(first[0] == second[0] and abs(first[2] - second[2]) <= 1e-5 * max(first[3], second[3]))


class _Contents:
    """Takes in one column. Of one that would take too long, it takes evenly spread rows and blocks."""

    def __init__(self) -> None:
        self._exact = self._floats = 0  # checksums
        self._weighted = self._size = 0.0  # of the floats: a sum that tells their order, and that of their magnitudes
        self._arrays = 0

    def of(self, column: Any) -> list[Any] | None:
        """Gives None for a cache that is not filled yet."""
        if is_frame(column):
            column = column.to_numpy()
        if _is_of_values(column):
            self._add_array(column, _MOST_BYTES)
        else:
            size = len(_leaves(_listed(column[:1])))
            rows = _listed(column[:: len(column) * size // _MOST_ROWS + 1])
            if any(row is None for row in rows):
                return None
            self._add_rows(rows)
        return [self._exact, self._floats, self._weighted, self._size] if math.isfinite(self._size) else None

    def _add_rows(self, rows: list[Any]) -> None:
        values = [leaf for row in rows for leaf in ([row] if type(row) in (int, str, float) else _leaves(row))]
        arrays = [value for value in values if _is_of_values(value)]
        plain = [_plain(value) for value in values if isinstance(value, int | str | bytes | PurePath | np.integer)]
        self._exact = zlib.crc32(ascii(plain).encode(), self._exact)
        self._add_array(np.array([value for value in values if isinstance(value, float | np.floating)]), _MOST_BYTES)
        for array in arrays[:: len(arrays) // _MOST_ARRAYS + 1]:
            self._add_array(array, _MOST_BYTES // min(len(arrays), _MOST_ARRAYS), summed=32)

    def _add_array(self, array: Any, most_bytes: int, summed: int = 4096) -> None:
        if isinstance(array, Tensor) and (not is_dense(array) or array.is_meta):
            return
        if array.nbytes > most_bytes or isinstance(array, np.memmap):  # which is not in memory
            rows = max(1, len(array) * min(most_bytes, _SAMPLED_BYTES) // max(array.nbytes, 1))
            array = array[:: max(1, len(array) // rows)]
        if isinstance(array, Tensor):
            array = array.detach().cpu().resolve_conj()
            array = (array.float() if array.is_floating_point() and array.itemsize < 4 else array).numpy()
        flat = np.ascontiguousarray(array).reshape(-1)
        if flat.dtype.kind == "U":
            self._add_rows(flat[:: flat.size // _MOST_ROWS + 1].tolist())
        elif flat.dtype.kind != "f":
            self._exact = _checksum(flat, self._exact)
        elif flat.size:
            self._floats, self._arrays = _checksum(flat, self._floats), self._arrays + 1
            spread = np.nan_to_num(flat[:: flat.size // summed + 1].astype(np.float64), posinf=0, neginf=0)
            self._weighted += math.fsum(spread * np.cos(np.arange(self._arrays, self._arrays + spread.size)).round(3))
            self._size += math.fsum(np.abs(spread))


def _is_of_values(array: Any) -> bool:
    """Tells whether it is an array that holds its values itself, rather than Python's objects."""
    return isinstance(array, Tensor) or (isinstance(array, np.ndarray) and not array.dtype.hasobject)


def _listed(rows: Any) -> list[Any]:
    return list(rows.tolist() if isinstance(rows, np.ndarray) else rows)


def _leaves(row: Any) -> list[Any]:
    return list(islice(leaves(row), _MOST_LEAVES))


def _plain(value: Any) -> Any:
    """Takes the name of a path, since data that has moved to another folder is the same data."""
    if isinstance(value, str):
        may_be_path = value.startswith(("/", "~", ".")) or " " not in value
        return value.partition("?")[0].rpartition("/")[2] if may_be_path else value
    return value.name if isinstance(value, PurePath) else int(value) if isinstance(value, np.integer) else value


def _checksum(flat: np.ndarray[Any, Any], start: int) -> int:
    """Of a large array it takes the sum of each block of 4 kB, which is as quick as memory can be read."""
    content = flat.view(np.uint8)
    if content.size > _LARGE_BYTES:
        whole = content.size // 4096 * 4096
        start = zlib.crc32(content[:whole].view(np.uint64).reshape(-1, 512).sum(1).data, start)
        content = content[whole:]
    return zlib.crc32(content.data, start)
