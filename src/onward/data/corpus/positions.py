"""Says which source and which sample stand at a position of a mix, without the positions before it.

The sources are the leaves of a binary tree. Of its first n positions, a branch gives n * share to its left side,
rounded, and the rest to its right. So every stretch of positions has the sources in their shares.

A source's shuffle is computed for one place at a time, in constant memory, and is the same for Python integers and for
NumPy arrays of uint64. Runs depend on these numbers, so they must never change.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MASK = 2**64 - 1
_GOLDEN = 0x9E37_79B9_7F4A_7C15  # 2**64 over the golden ratio, whose multiples are spread evenly
_DOUBLE_ROUNDS = 4

Indices = NDArray[np.int64]

MOST_AT_ONCE = 2**16  # so that this many times a share's denominator fits into 64 bits
_FINEST = 2**44


@dataclass(frozen=True)
class _Branch:
    left: "Tree"
    right: "Tree"
    numerator: int
    denominator: int

    def to_left(self, count: int) -> tuple[int, int]:
        """Counts how many of the first `count` positions go to the left, and the remainder of that division."""
        return divmod(count * self.numerator + self.denominator // 2, self.denominator)


Tree = _Branch | int  # a leaf is the number of a source


def tree_of(shares: Sequence[Fraction]) -> Tree:
    """Builds Huffman's tree, in which the roundings on the way to a source add up to less than two positions."""
    heap: list[tuple[Fraction, int, Tree]] = [(share, number, number) for number, share in enumerate(shares) if share]
    heapq.heapify(heap)
    while len(heap) > 1:
        (light, number, left), (heavy, _, right) = heapq.heappop(heap), heapq.heappop(heap)
        ratio = (light / (light + heavy)).limit_denominator(_FINEST)
        heapq.heappush(heap, (light + heavy, number, _Branch(left, right, *ratio.as_integer_ratio())))
    return heap[0][2]


def source_at(tree: Tree, position: int) -> tuple[int, int]:
    """Gives the source of a position, and how many earlier positions that source has."""
    while not isinstance(tree, int):
        before, remainder = tree.to_left(position)
        if remainder + tree.numerator >= tree.denominator:
            tree, position = tree.left, before
        else:
            tree, position = tree.right, position - before
    return tree, position


def sources_from(tree: Tree, first: int, places: Indices) -> Iterator[tuple[int, int, Indices]]:
    """Does what `source_at` does, from position `first` on for each of `places`, and gives each source its places."""
    if isinstance(tree, int):
        yield tree, first, places
        return
    before, remainder = tree.to_left(first)
    counts = (remainder + np.arange(len(places) + 1, dtype=np.int64) * tree.numerator) // tree.denominator
    goes_left = counts[1:] > counts[:-1]
    yield from sources_from(tree.left, before, places[goes_left])
    yield from sources_from(tree.right, first - before, places[~goes_left])


def counts_before(tree: Tree, position: int) -> dict[int, int]:
    """Counts how many of the positions before this one each source has."""
    if isinstance(tree, int):
        return {tree: position}
    before, _ = tree.to_left(position)
    return counts_before(tree.left, before) | counts_before(tree.right, position - before)


def shuffled(draw: Any, size: int, key: int) -> Any:
    """Gives the index of draw number `draw` from `size` items.

    Each `size` draws give every item once, in a new order.
    """
    keys = _hash((key + (draw // size) * _GOLDEN) & _MASK)
    index = _feistel(draw % size, size, keys)
    # The grid has a few cells more than there are items. Going on from those keeps it a permutation (cycle walking).
    if isinstance(index, int):
        while index >= size:
            index = _feistel(index, size, keys)
    else:
        while (outside := (index >= size).nonzero()[0]).size:
            index[outside] = _feistel(index[outside], size, keys[outside])
    return index


def _feistel(cell: Any, size: int, key: Any) -> Any:
    """Permutes the cells of a grid that is about square: moves each column by a keyed amount, then each row."""
    rows = math.isqrt(size - 1) + 1
    columns = -(-size // rows)
    row, column = cell // columns, cell % columns
    for _ in range(_DOUBLE_ROUNDS):
        row = (row + (_hash(key ^ column) >> 32)) % rows
        key = (key + _GOLDEN) & _MASK
        column = (column + (_hash(key ^ row) >> 32)) % columns
        key = (key + _GOLDEN) & _MASK
    return row * columns + column


def _hash(value: Any) -> Any:
    """Hashes by multiply and xorshift, with the constants of SplitMix64. The high bits are the good ones."""
    value = (value * 0xBF58_476D_1CE4_E5B9) & _MASK
    return ((value ^ (value >> 32)) * 0x94D0_49BB_1331_11EB) & _MASK
