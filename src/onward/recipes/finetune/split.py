"""Keeps the rows that a run trains on apart from those that it is scored on, at every start."""

import hashlib
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from onward import OnwardWarning, UsageError
from onward.recipes.finetune.rows import KEY_BYTES
from onward.recipes.finetune.tokens import Example

_MOST_HELD_OUT, _LEAST_EXCERPT = 250_000, 32  # tokens
TRAINED, _HELD_OUT = "trained rows", "held-out rows"  # the keys of rows that a run remembers

Split = tuple[list[Example], list[Example]]


def recalled(remembered: Mapping[str, bytes], name: str) -> set[bytes]:
    joined = remembered.get(name, b"")
    return {joined[start : start + KEY_BYTES] for start in range(0, len(joined), KEY_BYTES)}


def remember(remembered: dict[str, bytes], name: str, examples: Iterable[Example]) -> None:
    remembered[name] = b"".join(sorted(recalled(remembered, name).union(example.key for example in examples)))


def without_rows(examples: list[Example], keys: set[bytes], source: Path, why: str) -> list[Example]:
    """Leaves out the rows with these keys. `why` says what those are."""
    kept = [example for example in examples if example.key not in keys]
    if not kept:
        raise UsageError(f"every row of {source} is {why}; give files with different rows")
    if lines := {example.line for example in examples if example.key in keys}:
        warnings.warn(f"{len(lines)} of the rows of {source} are {why}, and are left out", OnwardWarning, stacklevel=2)
    return kept


def refuse_excerpt(examples: list[Example], held_out: list[Example], source: Path, held_source: Path) -> None:
    """Refuses a plain text that is a part of the one to train on. Its ends may have other tokens there."""
    if len(examples) == len(held_out) == 1 and examples[0].counted is None:
        inner = held_out[0].tokens[4:-4]
        if len(inner) >= _LEAST_EXCERPT and inner.tobytes() in examples[0].tokens.tobytes():
            raise UsageError(f"the text of {held_source} is also in {source}, and would be trained on; cut it out")


def hold_out(
    examples: list[Example], share: float, source: Path, remembered: Any, fingerprint: Callable[[list[Example]], str]
) -> Split:
    """Gives the examples to train on, and those to validate on: the end of a single text, or else whole rows.

    Rows are chosen by a hash of their content, so copies stay on one side, and no seed, order or template plays a
    part. A row stays on the side that the run remembers. `fingerprint` gives that of a validation set.
    """
    wanted = min(round(share * sum(len(example.tokens) for example in examples)), _MOST_HELD_OUT)
    if len(examples) == 1 and examples[0].counted is None and len(examples[0].tokens) > max(wanted, 1) + 1:
        (text,) = examples
        cut = len(text.tokens) - max(wanted, 1)
        return [text._replace(tokens=text.tokens[:cut])], [text._replace(tokens=text.tokens[cut - 1 :])]
    if remembered.fingerprints and TRAINED not in remembered and _HELD_OUT not in remembered:
        trained, held = _drawn_by_tokens(examples, wanted)
        if not held or fingerprint(held) not in remembered.fingerprints:
            raise UsageError(
                f"this run has not stored which rows of {source} it holds out, and they cannot be found again, as the "
                "rows or their tokens have changed. If the chat template writes the date, set date to the run's first "
                "day; or else begin a new run, with start_from for its weights"
            )
    else:
        keys = {example.line: example.key for example in examples}
        trained, held = _drawn(examples, keys, wanted, recalled(remembered, _HELD_OUT), recalled(remembered, TRAINED))
    if not (trained and held):
        what = "too little" if TRAINED not in remembered else "too few rows that are new to this run"
        raise UsageError(f"{source} has {what} to both train and validate on; add rows, or give val_data")
    remember(remembered, _HELD_OUT, held)
    remember(remembered, TRAINED, trained)
    return trained, held


def _drawn(examples: list[Example], keys: dict[int, bytes], wanted: int, held: set[bytes], used: set[bytes]) -> Split:
    """Adds rows to the `held` ones, by the order of their keys and none of the `used`, up to `wanted` tokens."""
    sizes = dict.fromkeys(sorted(keys.values()), 0)
    for example in examples:
        sizes[keys[example.line]] += len(example.tokens)
    held = held & sizes.keys()
    total = sum(sizes[key] for key in held)
    for key, size in sizes.items():
        if key not in held and key not in used and (not held or total < wanted) and len(held) < len(sizes) - 1:
            held.add(key)
            total += size
    trained = [example for example in examples if keys[example.line] not in held]
    return trained, [example for example in examples if keys[example.line] in held]


def _drawn_by_tokens(examples: list[Example], wanted: int) -> Split:
    """Draws the split of a run of onward 0.2, which did not store it."""
    keys = {example.line: hashlib.blake2b(example.tokens.tobytes(), digest_size=8).digest() for example in examples}
    return _drawn(examples, keys, wanted, set(), set())
