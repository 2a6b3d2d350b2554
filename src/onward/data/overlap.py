"""Finds samples that come twice: from processes whose splits differ, and from workers that each read a whole stream."""

import copy
import inspect
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import suppress
from itertools import chain, islice, pairwise
from pathlib import PurePath
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from onward.base.digest import digest
from onward.base.errors import UsageError
from onward.base.nested import equal, is_array, is_plain, leaves
from onward.compute.distributed.world import World
from onward.compute.tensors import is_dense
from onward.data.corpus.documents import is_arrow
from onward.data.fingerprint import is_frame, members_of
from onward.data.workers import takes_shares

_VALUES = 16  # of a row, that stand for it
_FACTORS = np.random.default_rng(0).integers(2**63, size=_VALUES, dtype=np.uint64) * np.uint64(2) + np.uint64(1)
_PROBES = 256  # rows of a column that the other processes look for
_MOST_COLUMNS, _DEPTH = 64, 8
_MOST_NAMES, _MOST_OBJECTS, _MOST_BYTES = 10**7, 200_000, 2**28  # of a column that are searched
_MOST_WATCHED = 50_000  # samples of a stream
_BEYOND_CHANCE = 4  # distinct samples that two workers must have given alike
_MOST_IN_ORDER = 128  # values of a field whose order is judged
_RUN, _MOST_REGULAR = 8, 32  # counters, also nested ones, have fewer distinct runs of so many rises and falls


def _row_keys(array: Any) -> list[Any]:
    """Hashes a spread of the values in each row."""
    flat = array.reshape(len(array), -1)
    values = flat[:, :: flat.shape[1] // _VALUES + 1]
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        values = (values.real if values.is_complex() else values).double().numpy()
    if values.dtype.kind not in "biuf":
        return [row[0] if values.dtype.kind == "U" and len(row) == 1 else repr(row) for row in values.tolist()]
    bits = np.ascontiguousarray(values, np.float64).view(np.uint64)
    return list(((bits ^ (bits >> np.uint64(32))) @ _FACTORS[: bits.shape[1]]).tolist())


def _has_rows(value: Any) -> bool:
    readable = is_dense(value) if isinstance(value, Tensor) else is_array(value)
    return bool(readable and value.ndim and all(value.shape))


def _key(sample: Any) -> tuple[Any, ...]:
    """Gives values that tell a sample from others, as far as it is made of arrays, numbers and text."""
    key: list[Any] = []
    for leaf in islice(leaves(sample), 4 * _VALUES):
        if _has_rows(leaf):
            key += _row_keys(leaf[None])
        elif isinstance(leaf, int | float | str | bytes | PurePath | np.generic) and leaf == leaf:
            key.append(leaf)
    return tuple(key)


def _sample_keys(batch: Any) -> list[tuple[Any, ...]]:
    """Gives a key for each row of a batch's arrays; or one for the batch, if it has no such rows."""
    arrays = [leaf for leaf in islice(leaves(batch), 4 * _VALUES) if _has_rows(leaf)]
    fields = [_row_keys(array) for array in arrays if len(array) == len(arrays[0])]
    return list(zip(*fields, strict=True)) if fields else [_key(batch)]


# Processes.


def has_own_shares(data: Any, name: str, world: World) -> bool:
    """Tells whether the processes hold different samples, as far as what is in memory shows.

    Shares that are apart from each other are sound. Two draws of an unseeded split overlap, and are refused.
    """
    columns: dict[str, Any] = {}
    with suppress(Exception):  # the user's objects may raise anything, and no run may fail for the sake of a check
        columns.update(islice(_columns(data, "data", set(), _DEPTH), _MOST_COLUMNS))

    def keys(path: str, stride: int) -> list[Hashable]:
        """Gives none of a column that does not tell the samples apart, as one of labels."""
        with suppress(Exception):
            found = _keys(columns[path], stride, of_batches=columns[path] is data)
            return found if len(set(found)) > max(0.9 * len(found), 1) else []
        return []

    probes = world.all_gather(
        {path: keys(path, len(column) // _PROBES + 1)[:_PROBES] for path, column in columns.items()}
    )
    wanted = {path: set(first) for path, first in probes[0].items() if first}
    differing = [path for path in wanted if any(own.get(path) not in (None, [], probes[0][path]) for own in probes)]
    if not differing:
        return False
    found = world.all_gather(
        {path: wanted[path].intersection(() if world.is_main else keys(path, 1)) for path in differing}
    )
    # Shares may be padded to one length, and a set may hold a few samples twice.
    if all(
        len(set().union(*(own[path] for own in found))) >= max(len(wanted[path]) / 10, world.size) for path in differing
    ):
        raise UsageError(
            f"the {name} data differs between the processes, which have only some samples in common or have them in "
            f"other orders ({differing[0]}), so one may train on what another holds out. Seed the split alike on all, "
            "as with random_split(..., generator=torch.Generator().manual_seed(0)); or if each is to read all of its "
            "own, say so with onward.per_process(data)"
        )
    # The same files may lie in another folder on each machine.
    return any(digest(own.get(path)) != digest(probes[0][path]) for own in probes for path in differing)


def _columns(part: Any, path: str, seen: set[int], depth: int) -> Iterator[tuple[str, Any]]:
    """Yields what may list the samples: the lists, arrays and tables in a loader, its samplers and its datasets."""
    if id(part) in seen or not depth:
        return
    seen.add(id(part))
    if _is_column(part) and not _holds_samples(part):
        yield path, part
        return
    members: dict[Any, Any]
    if inspect.isfunction(part):
        reached = inspect.getclosurevars(part)
        members = {**reached.globals, **reached.nonlocals}
    else:
        members = dict(enumerate(part)) if isinstance(part, list | tuple) else members_of(part)
    sized = isinstance(part, Dataset) and not isinstance(part, IterableDataset) and hasattr(part, "__len__")
    for name, member in members.items():
        if name in ("dataset", "sampler", "batch_sampler", "function") or _holds_samples(member):
            yield from _columns(member, f"{path}.{name}", seen, depth - 1)
        elif _is_column(member) and (not sized or len(member) == len(part)):
            yield f"{path}.{name}", member


def _holds_samples(value: Any) -> bool:
    first = value[0] if type(value) in (list, tuple) and value else value
    return isinstance(first, Dataset | Sampler | DataLoader)


def _is_column(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or _has_rows(value) or is_frame(value) or is_arrow(value)


def _keys(column: Any, stride: int, *, of_batches: bool) -> list[Any]:
    """Gives the key of every `stride`-th row, up to a limit."""
    if is_frame(column):
        column = column.to_numpy()
    if is_array(column) and column.dtype != object:
        return _row_keys(column[::stride][:_MOST_NAMES])
    if is_arrow(column):  # as the table has them: nothing is decoded or transformed
        most = min(_MOST_OBJECTS, _MOST_BYTES * len(column.data) // max(column.data.nbytes, 1) + 1)
        column, stride = column.with_format("arrow")[range(len(column))[::stride][:most]].to_pylist(), 1
    rows = column[::stride]
    if of_batches:
        return list(islice(chain.from_iterable(map(_sample_keys, rows)), _MOST_OBJECTS))
    if isinstance(rows[0], int | str | PurePath):
        return list(rows[:_MOST_NAMES])
    return list(map(_key, rows[:_MOST_OBJECTS]))


# Workers.


def refusing_repeats(batches: Iterator[Any], loader: Any, name: str) -> Iterator[Any]:
    """Passes on a pass's batches, and refuses a stream that each of the loader's workers gives whole."""
    workers = loader.num_workers if isinstance(loader, DataLoader) else 0
    if workers < 2 or not isinstance(loader.dataset, IterableDataset):
        return batches
    return _watched(batches, loader, name)


def _watched(batches: Iterator[Any], loader: DataLoader[Any], name: str) -> Iterator[Any]:
    turns = _Turns(loader.num_workers)
    for batch in batches:
        if is_repeat := turns.shows_repeat(batch):
            _refuse_unless_shared(loader, name)
        yield batch
        if is_repeat or turns.samples > _MOST_WATCHED:
            del batch, turns
            yield from batches
            return
    if turns.gave_the_same():
        _refuse_unless_shared(loader, name)


def _refuse_unless_shared(loader: DataLoader[Any], name: str) -> None:
    """Raises unless the stream takes shares. Those are alike too, where the data has each sample several times."""
    if not takes_shares(loader):
        raise UsageError(
            f"each of the {name} loader's {loader.num_workers} workers gives the whole of its "
            f"{type(loader.dataset).__name__}, so every sample comes {loader.num_workers} times. Set num_workers=1, or "
            "give each worker its share in __iter__: info = torch.utils.data.get_worker_info(); "
            "itertools.islice(samples, info.id, None, info.num_workers)"
        )


class _Turns:
    """Compares what a loader's workers give. The loader takes a batch from each in turn."""

    def __init__(self, workers: int) -> None:
        self._workers, self._batches, self.samples = workers, 0, 0
        self._counts: Counter[int] = Counter()
        self._of_first: set[int] = set()
        self._previous: Any = None
        self._in_step = True
        self._sums: dict[int, list[float]] = {}  # of the first worker's latest rows, by field
        self._alike: dict[int, list[float]] | None = None  # of all rows, for the fields that the second has repeated

    def shows_repeat(self, batch: Any) -> bool:
        """Notes the next batch. Under random augmentation, only a field such as the labels comes again."""
        keys, worker = _sample_keys(batch), self._batches % self._workers
        self._counts.update(map(hash, keys))
        self._batches, self.samples = self._batches + 1, self.samples + len(keys)
        if worker == 0:
            self._of_first.update(map(hash, keys))
            self._sums = _row_sums(batch) if self._alike != {} else {}
            # Training may write into the batch.
            self._previous = copy.deepcopy(batch) if self._in_step and is_plain(batch) else None
        if worker != 1:
            return False
        self._in_step, self._previous = self._previous is not None and _same(self._previous, batch), None
        sums = _row_sums(batch) if self._sums else {}
        earlier = {field: [] for field in sums} if self._alike is None else self._alike
        self._alike = {
            field: (earlier[field] + rows)[-_MOST_IN_ORDER:]
            for field, rows in sums.items()
            if field in earlier and rows == self._sums.get(field)
        }
        is_copy = self._in_step and len(self._of_first) >= _BEYOND_CHANCE
        return is_copy or any(map(_is_irregular, self._alike.values()))

    def gave_the_same(self) -> bool:
        """Tells, after the pass, whether all workers gave the same samples, each in an order of its own."""
        counts = self._counts
        return len(self._of_first) == len(counts) >= _BEYOND_CHANCE and set(counts.values()) == {self._workers}


def _row_sums(batch: Any) -> dict[int, list[float]]:
    """Gives a number for each row of the batch's tensors, by the tensor's place."""
    fields = enumerate(islice(leaves(batch), 4 * _VALUES))
    return {
        place: leaf.reshape(len(leaf), -1).sum(1).real.tolist()
        for place, leaf in fields
        if isinstance(leaf, Tensor) and _has_rows(leaf)
    }


def _is_irregular(values: list[float]) -> bool:
    """Tells whether they rise and fall as data does. Workers that make up their samples may well count alike."""
    moves = [(after > before) - (after < before) for before, after in pairwise(values)]
    return len({tuple(moves[start : start + _RUN]) for start in range(len(moves) - _RUN)}) > _MOST_REGULAR


def _same(first: Any, second: Any) -> bool:
    with suppress(Exception):  # as for a sparse tensor
        return equal(first, second)
    return False
