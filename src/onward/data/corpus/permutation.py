"""A shuffle that is computed for one place at a time, in constant memory.

The functions take Python integers or NumPy arrays of uint64, and give the same numbers for both. Runs depend on these
numbers, so they must never change.
"""

import math
from typing import Any

_MASK = 2**64 - 1
_GOLDEN = 0x9E37_79B9_7F4A_7C15  # 2**64 over the golden ratio, whose multiples are spread evenly
_DOUBLE_ROUNDS = 4


def shuffled(draw: Any, size: int, key: int) -> Any:
    """The index of draw number `draw` from `size` items. Each `size` draws give every item once, in a new order."""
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
    """Of the multiply-xorshift kind, with the constants of SplitMix64. Its high bits are the good ones."""
    value = (value * 0xBF58_476D_1CE4_E5B9) & _MASK
    return ((value ^ (value >> 32)) * 0x94D0_49BB_1331_11EB) & _MASK
