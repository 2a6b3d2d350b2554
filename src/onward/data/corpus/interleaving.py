"""Says which source each position belongs to, so that every stretch of positions has the sources in their shares.

The sources are the leaves of a binary tree. Of its first n positions, a branch gives n * share to its left side,
rounded, and the rest to its right. That is a closed form, so any position is found without those before it.
"""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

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
        """How many of the first `count` positions go to the left, and the remainder of that division."""
        return divmod(count * self.numerator + self.denominator // 2, self.denominator)


Tree = _Branch | int  # a leaf is the number of a source


def tree_of(shares: Sequence[Fraction]) -> Tree:
    """Huffman's tree, in which the roundings on the way to a source add up to less than two positions."""
    heap: list[tuple[Fraction, int, Tree]] = [(share, number, number) for number, share in enumerate(shares) if share]
    heapq.heapify(heap)
    while len(heap) > 1:
        (light, number, left), (heavy, _, right) = heapq.heappop(heap), heapq.heappop(heap)
        ratio = (light / (light + heavy)).limit_denominator(_FINEST)
        heapq.heappush(heap, (light + heavy, number, _Branch(left, right, *ratio.as_integer_ratio())))
    return heap[0][2]


def source_at(tree: Tree, position: int) -> tuple[int, int]:
    """The source of a position, and how many earlier positions that source has."""
    while not isinstance(tree, int):
        before, remainder = tree.to_left(position)
        if remainder + tree.numerator >= tree.denominator:
            tree, position = tree.left, before
        else:
            tree, position = tree.right, position - before
    return tree, position


def sources_from(tree: Tree, first: int, places: Indices) -> Iterator[tuple[int, int, Indices]]:
    """As `source_at`, for a position from `first` on for each of `places`. It also gives each source its places."""
    if isinstance(tree, int):
        yield tree, first, places
        return
    before, remainder = tree.to_left(first)
    counts = (remainder + np.arange(len(places) + 1, dtype=np.int64) * tree.numerator) // tree.denominator
    goes_left = counts[1:] > counts[:-1]
    yield from sources_from(tree.left, before, places[goes_left])
    yield from sources_from(tree.right, first - before, places[~goes_left])


def counts_before(tree: Tree, position: int) -> dict[int, int]:
    """How many of the positions before this one each source has."""
    if isinstance(tree, int):
        return {tree: position}
    before, _ = tree.to_left(position)
    return counts_before(tree.left, before) | counts_before(tree.right, position - before)
