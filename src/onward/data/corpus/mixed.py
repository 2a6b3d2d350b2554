"""`mixed`: one shuffled dataset that draws from several, in given shares."""

import hashlib
import math
import operator
import sys
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from fractions import Fraction
from numbers import Integral, Real
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset

from onward.base.errors import UsageError, not_among, whole_number
from onward.data.corpus.positions import (
    MOST_AT_ONCE,
    Indices,
    Tree,
    counts_before,
    shuffled,
    source_at,
    sources_from,
    tree_of,
)

Weights = Mapping[str, float]

_BLOCK = 2**14  # the positions that are worked out together when batches come in order


def mixed(
    sources: Mapping[str, Any], weights: Weights | Sequence[tuple[int, Weights]], *, size: int, seed: int = 0
) -> "Mixed":
    """Returns a weighted mixture of datasets, as one map-style dataset that is shuffled already.

    Each source gives all its samples before it repeats one, and has a new order in each pass. A sample depends on its
    position alone, so a run resumes at once, on any number of workers and processes.

    Args:
        sources: Map-style datasets by name.
        weights: The share of each source, by name. They need not add up to 1, and 0 leaves a source out. To change
            them on the way, give a list of `(first position, weights)` that begins at position 0.
        size: The length of the mix. It costs neither time nor memory, and no sample depends on it.
        seed: Chooses the order within each source.

    Example:
        >>> mix = onward.mixed({"letters": ["a", "b", "c"], "digits": [1, 2]}, {"letters": 3, "digits": 1}, size=8)
        >>> sorted(str(mix[position]) for position in range(8))
        ['1', '2', 'a', 'a', 'b', 'b', 'c', 'c']
    """
    return Mixed(sources, weights, size, seed)


@dataclass(frozen=True)
class _Phase:
    """The positions from `first` on. `drawn` is how many samples each source has given before."""

    first: int
    shares: list[Fraction]
    tree: Tree
    drawn: list[int]


class Mixed(Dataset[Any]):
    """What `mixed` returns.

    Attributes:
        sources: In the order of their names, which numbers them.
    """

    def __init__(self, sources: Mapping[str, Any], weights: Any, size: int, seed: int) -> None:
        if not isinstance(sources, Mapping) or not sources or not all(isinstance(name, str) for name in sources):
            raise UsageError("mixed needs its sources as a dict of one or more datasets, each under a name")
        self.sources = {name: sources[name] for name in sorted(sources)}
        self._size, self._seed = _count("mixed's size", size, least=1), whole_number("mixed's seed", seed, least=0)
        self._datasets = list(self.sources.values())
        self._lengths = [length_of(source, f"mixed's source {name!r}") for name, source in self.sources.items()]
        self._keys = [_key(self._seed, name) for name in self.sources]
        self._phases = _phases(weights, list(self.sources))
        self._firsts = [phase.first for phase in self._phases]
        self._in_batches = any(hasattr(source, "__getitems__") for source in self._datasets)
        self._block: tuple[int, list[int], list[int]] = (0, [], [])

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, position: int) -> Any:
        source, index = self.locate(position)
        return self._datasets[source][index]

    def __getitems__(self, positions: Sequence[int]) -> list[Any]:
        sources, indices = self._locate_batch(positions)
        datasets = self._datasets
        if not self._in_batches:
            return [datasets[source][index] for source, index in zip(sources, indices, strict=True)]
        wanted: dict[int, list[int]] = {}
        for source, index in zip(sources, indices, strict=True):
            wanted.setdefault(source, []).append(index)
        fetched = {source: iter(_fetch(datasets[source], own)) for source, own in wanted.items()}
        return [next(fetched[source]) for source in sources]

    def locate(self, position: int) -> tuple[int, int]:
        """Gives the number of the source that a position draws from, and the sample's index there."""
        position = checked_index(position, self._size)
        phase = self._phases[bisect_right(self._firsts, position) - 1]
        source, draw = source_at(phase.tree, position - phase.first)
        return source, shuffled(phase.drawn[source] + draw, self._lengths[source], self._keys[source])

    def locate_range(self, start: int, stop: int) -> tuple[Indices, Indices]:
        """Locates each position from `start` to before `stop`."""
        sources, indices = np.empty(stop - start, np.int64), np.empty(stop - start, np.int64)
        for phase, begin, end in self._stretches(start, stop):
            stretch = np.arange(begin - start, end - start, dtype=np.int64)
            for source, first, places in sources_from(phase.tree, begin - phase.first, stretch):
                draws = np.arange(len(places), dtype=np.uint64) + (phase.drawn[source] + first)
                sources[places], indices[places] = source, shuffled(draws, self._lengths[source], self._keys[source])
        return sources, indices

    def _stretches(self, start: int, stop: int) -> Iterator[tuple[_Phase, int, int]]:
        for phase, phase_end in zip(self._phases, [*self._firsts[1:], stop], strict=True):
            end = min(phase_end, stop)
            for begin in range(max(start, phase.first), end, MOST_AT_ONCE):
                yield phase, begin, min(begin + MOST_AT_ONCE, end)

    def _locate_batch(self, positions: Sequence[int]) -> tuple[list[int], list[int]]:
        start = int(positions[0]) if len(positions) else 0
        stop = start + len(positions)
        if not (0 <= start < stop - 1 < self._size and list(positions) == list(range(start, stop))):
            located = [self.locate(position) for position in positions]
            return [source for source, _ in located], [index for _, index in located]
        first, sources, indices = self._block
        if start < first or stop > first + len(sources):
            arrays = self.locate_range(start, max(stop, min(start + _BLOCK, self._size)))
            first, sources, indices = self._block = start, arrays[0].tolist(), arrays[1].tolist()
        return sources[start - first : stop - first], indices[start - first : stop - first]

    @property
    def weights_change(self) -> bool:
        return len(self._phases) > 1

    def settings(self) -> dict[str, Any]:
        """Gives all that decides which sample stands where."""
        settings: dict[str, Any] = {"size": self._size, "seed": self._seed}
        settings |= {f"{name}.length": length for name, length in zip(self.sources, self._lengths, strict=True)}
        for phase in self._phases:
            shares = {name: str(share) for name, share in zip(self.sources, phase.shares, strict=True) if share}
            settings[f"weights from {phase.first}" if phase.first else "weights"] = shares
        return settings


def origin(dataset: Any, index: Any) -> tuple[list[str], Any, Any]:
    """Gives the names of the sources on the way, the dataset at its end, and the sample's index there."""
    names = []
    while isinstance(index, Integral):
        index = int(index)
        if isinstance(dataset, Mixed):
            number, index = dataset.locate(index)
            name, dataset = list(dataset.sources.items())[number]
            names.append(name)
        elif type(dataset) is Subset:
            dataset, index = dataset.dataset, int(dataset.indices[index])
        elif type(dataset) is ConcatDataset:
            starts = [0, *dataset.cumulative_sizes]
            number = bisect_right(starts, index % len(dataset)) - 1
            dataset, index = dataset.datasets[number], index % len(dataset) - starts[number]
            names.append(f"part {number}")
        else:
            break
    return names, dataset, index


def _phases(weights: Any, names: list[str]) -> list[_Phase]:
    pairs = [(0, weights)] if isinstance(weights, Mapping) else weights
    if not (isinstance(pairs, Sequence) and pairs and all(map(_is_change, pairs))):
        raise UsageError(
            f"mixed's weights must be a dict by the sources' names, or a list of (first position, dict), "
            f"not {weights!r:.200}"
        )
    phases: list[_Phase] = []
    for position, given in pairs:
        first, drawn = _count("a position in mixed's weights", position, least=0), [0] * len(names)
        if not phases and first:
            raise UsageError(f"mixed's first weights are for position {first}; begin the list with (0, weights)")
        if phases:
            last = phases[-1]
            if first <= last.first:
                raise UsageError(f"mixed's weights have position {first} after {last.first}; give them in rising order")
            counts = counts_before(last.tree, first - last.first)
            drawn = [count + counts.get(source, 0) for source, count in enumerate(last.drawn)]
        shares = _shares(given, names, f" from position {first}" if len(pairs) > 1 else "")
        phases.append(_Phase(first, shares, tree_of(shares), drawn))
    return phases


def _is_change(pair: Any) -> bool:
    return isinstance(pair, Sequence) and len(pair) == 2 and isinstance(pair[1], Mapping)


def _shares(weights: Mapping[str, Any], names: list[str], where: str) -> list[Fraction]:
    for name, weight in weights.items():
        if name not in names:
            raise not_among(f"in mixed's weights{where}, the name", name, "its sources", names)
        if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise UsageError(f"mixed's weight of {name!r}{where} must be a number of at least 0, not {weight!r}")
    for name in names:
        if name not in weights:
            raise UsageError(f"mixed's source {name!r} has no weight{where}; give it one, or 0 to leave it out")
    # As they were typed, so that 0.1 and 0.3 make the same mix as 1 and 3.
    given = [weights[name] for name in names]
    exact = [weight if isinstance(weight, Fraction) else Fraction(repr(float(weight))) for weight in given]
    if not (total := sum(exact)):
        raise UsageError(f"mixed's weights{where} are all 0; at least one source must have a share")
    return [weight / total for weight in exact]


def _count(name: str, value: Any, least: int) -> int:
    """Checks a count, which may be written as 1e9."""
    count = whole_number(name, int(value) if isinstance(value, float) and value.is_integer() else value, least)
    if count > sys.maxsize:
        raise UsageError(f"{name} is {count}, but no dataset can be longer than {sys.maxsize}")
    return count


def _key(seed: int, name: str) -> int:
    return int.from_bytes(hashlib.blake2b(ascii((seed, name)).encode(), digest_size=8).digest(), "little")


def _fetch(dataset: Any, indices: list[int]) -> Any:
    fetch_many = getattr(dataset, "__getitems__", None)
    return fetch_many(indices) if fetch_many else [dataset[index] for index in indices]


def length_of(dataset: Any, what: str) -> int:
    """Refuses all but a map-style dataset that has something in it."""
    indexed = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
    splits = isinstance(dataset, Mapping) and 0 not in dataset
    if not indexed or splits or isinstance(dataset, str | bytes | IterableDataset):
        hint = f"; choose one of its parts ({', '.join(map(str, dataset)):.100})" if splits else ""
        raise UsageError(
            f"{what} is of type {type(dataset).__name__}, but it must be a map-style dataset, with a length and an "
            f"item for each index{hint}"
        )
    if not len(dataset):
        raise UsageError(f"{what} is empty")
    return len(dataset)


def checked_index(index: int, length: int) -> int:
    """Checks an index as a list does: a negative one counts from the end."""
    index = operator.index(index)
    if not -length <= index < length:
        raise IndexError(f"index {index} is out of range for a dataset of {length}")
    return index % length
