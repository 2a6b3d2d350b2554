"""Keeps the rows that a run trains on apart from those that it is scored on, at every start."""

import warnings
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from onward import OnwardWarning, UsageError
from onward.recipes.finetune.examples import Examples, Keys

_MOST_HELD_OUT, _LEAST_EXCERPT = 250_000, 32  # tokens
TRAINED, HELD_OUT = "trained rows", "held-out rows"  # the keys of rows that a run remembers

Split = tuple[Examples, Examples]


def recalled(remembered: Mapping[str, bytes], name: str) -> Keys:
    """Gives the keys of rows that a run remembers under a name, sorted."""
    return np.frombuffer(remembered.get(name, b""), ">u8").astype(np.uint64)


def remember(remembered: dict[str, bytes], name: str, keys: Keys) -> None:
    known = recalled(remembered, name)
    if len(new := keys[~among(keys, known)]) or name not in remembered:
        remembered[name] = distinct(np.concatenate([known, new]) if len(known) else new).byteswap(True).tobytes()


def distinct(keys: Keys) -> Keys:
    """Sorts the keys in place, and gives each once. NumPy's `unique` and `isin` take several times the memory."""
    keys.sort()
    is_first = np.ones(len(keys), np.bool_)
    is_first[1:] = keys[1:] != keys[:-1]
    return keys[is_first]


def among(keys: Keys, in_order: Keys) -> NDArray[np.bool_]:
    found = np.zeros(len(keys), np.bool_)
    for start in range(0, len(keys) if len(in_order) else 0, 2**16):
        part = keys[start : start + 2**16]
        found[start : start + 2**16] = in_order.take(in_order.searchsorted(part), mode="clip") == part
    return found


def without_rows(examples: Examples, keys: Keys, source: object, why: str) -> Examples:
    """Leaves out the rows with these keys, which must be sorted. `why` says what those are."""
    found = among(examples.column("key"), keys)
    if found.all():
        raise UsageError(f"every row of {source} is {why}; give files with different rows")
    if count := examples.select(found).row_count():
        warnings.warn(f"{count} of the rows of {source} are {why}, and are left out", OnwardWarning, stacklevel=2)
    return examples.select(~found)


def refuse_excerpt(examples: Examples, held_out: Examples, source: object, held_source: object) -> None:
    """Refuses a plain text that is a part of the one to train on. Its ends may have other tokens there."""
    if examples.is_one_text() and len(held_out) == 1:
        inner = held_out[0].tokens[4:-4]
        if len(inner) >= _LEAST_EXCERPT and inner.tobytes() in examples[0].tokens.tobytes():
            raise UsageError(f"the text of {held_source} is also in {source}, and would be trained on; cut it out")


def wanted_tokens(share: float, total: int) -> int:
    return min(round(share * total), _MOST_HELD_OUT)


def hold_out(examples: Examples, share: float, source: object, remembered: dict[str, bytes]) -> Split:
    """Gives the examples to train on, and those to validate on: the end of a single text, or else whole rows.

    Rows are chosen by a hash of their content, so copies stay on one side, and no seed, order or template plays a
    part. A row stays on the side that the run remembers.
    """
    sizes = examples.sizes()
    wanted = wanted_tokens(share, total := int(sizes.sum()))
    if examples.is_one_text() and total > max(wanted, 1) + 1:
        cut = total - max(wanted, 1)
        parts = examples.parts(np.array([0, 0]), np.array([0, cut - 1]), np.array([cut, total - cut + 1]))
        return parts.select(np.array([0])), parts.select(np.array([1]))
    keys = examples.column("key")
    is_held = drawn(keys, sizes, wanted, among(keys, recalled(remembered, HELD_OUT)), recalled(remembered, TRAINED))
    if is_held.all() or not is_held.any():
        what = "too little" if TRAINED not in remembered else "too few rows that are new to this run"
        raise UsageError(f"{source} has {what} to both train and validate on; add rows, or give val_data")
    remember(remembered, HELD_OUT, keys[is_held])
    return examples.select(~is_held), examples.select(is_held)


def drawn(keys: Keys, sizes: NDArray[np.uint32], wanted: int, held: NDArray[np.bool_], used: Keys) -> NDArray[np.bool_]:
    """Adds rows to the `held` ones, by the order of their keys and none of the `used`, up to `wanted` tokens."""
    missing = wanted - int(sizes[held].sum())
    if held.any() and missing <= 0:
        return held
    is_used = among(keys, used) & ~held
    free = distinct(keys[~held & ~is_used])
    free = free[: min(max(missing, 1), len(free) - (not is_used.any()))].copy()  # one row is left to train on
    is_free = among(keys, free)
    totals = np.bincount(free.searchsorted(keys[is_free]), sizes[is_free]).cumsum()
    return held | among(keys, free[: totals.searchsorted(missing) + 1])
