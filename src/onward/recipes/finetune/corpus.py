"""Turns a file into checked examples, and holds some of them out."""

import hashlib
import warnings
from pathlib import Path
from typing import NamedTuple

from tqdm.auto import tqdm

from onward import OnwardWarning, UsageError
from onward.recipes.finetune.rows import BadRowError, Problems, read_rows
from onward.recipes.finetune.tokens import Encoder, Example

_USUAL_LENGTH, _MOST_LENGTH = 512, 4096
_MOST_HELD_OUT, _LEAST_EXCERPT = 250_000, 32  # tokens
_KEY_BYTES = 8


class Corpus(NamedTuple):
    """A file's examples, the most tokens that the model is to see at once, and whether any row is a chat."""

    examples: list[Example]
    length: int
    chat: bool


def read_corpus(path: Path, encoder: Encoder, length: int | None, limit: int | None, *, cuts: bool) -> Corpus:
    """Without a `length`, it is enough for the longest prompt with its answer, up to the model's `limit`.

    A longer row is refused, unless the user has asked for `cuts`.
    """
    problems = Problems(path)
    rows, examples = read_rows(problems), []
    for row in tqdm(rows, "tokens", unit="row", delay=2, leave=False, disable=None):
        try:
            examples += encoder.examples(row)
        except BadRowError as error:
            problems.add(row.line, error)
    if length is None:
        longest = max((len(each.tokens) - 1 for each in examples if each.counted is not None), default=0)
        length = min(max(longest, _USUAL_LENGTH), limit or _MOST_LENGTH, _MOST_LENGTH)
    cut = []
    for index, (line, tokens, counted) in enumerate(examples):
        if counted is not None and len(tokens) > length + 1:  # the last token is only a target
            examples[index] = Example(line, tokens[: length + 1], counted[: length + 1])
            cut.append(line)
            if not counted[: length + 1].any():
                cure = "shorten it" if length == limit else "shorten it, or raise length"
                problems.add(line, f"its prompt leaves no room for an answer in {length} tokens; {cure}")
            elif not cuts:
                cure = "shorten it" if length == limit else "shorten it, raise length"
                problems.add(line, f"it has more than {length} tokens; {cure}, or set length to {length} to cut it")
    problems.raise_if_any()
    if not examples:
        raise UsageError(f"{path} holds no row")
    if lines := list(dict.fromkeys(cut)):
        warnings.warn(
            f"in {path}, {len(lines)} of the rows have more than {length} tokens and lose their end, "
            f"the first at {problems.unit} {lines[0]}",
            OnwardWarning,
            stacklevel=2,
        )
    return Corpus(examples, length, any(row.messages for row in rows))


def key_of(example: Example) -> bytes:
    return hashlib.blake2b(example.tokens.tobytes(), digest_size=_KEY_BYTES).digest()


def keys_in(joined: bytes) -> set[bytes]:
    return {joined[start : start + _KEY_BYTES] for start in range(0, len(joined), _KEY_BYTES)}


def without_rows(examples: list[Example], keys: set[bytes], source: Path, why: str) -> list[Example]:
    """Leaves out each row that has an example with one of these keys. `why` says what those are."""
    lines = {example.line for example in examples if key_of(example) in keys}
    kept = [example for example in examples if example.line not in lines]
    if not kept:
        raise UsageError(f"every row of {source} is {why}; give files with different rows")
    if lines:
        warnings.warn(f"{len(lines)} of the rows of {source} are {why}, and are left out", OnwardWarning, stacklevel=2)
    return kept


def refuse_excerpt(examples: list[Example], held_out: list[Example], source: Path, held_source: Path) -> None:
    """Refuses a plain text that is a part of the one to train on. Its ends may have other tokens there."""
    if len(examples) == len(held_out) == 1 and examples[0].counted is None:
        inner = held_out[0].tokens[4:-4]
        if len(inner) >= _LEAST_EXCERPT and inner.tobytes() in examples[0].tokens.tobytes():
            raise UsageError(f"the text of {held_source} is also in {source}, and would be trained on; cut it out")


def hold_out(examples: list[Example], share: float, source: Path) -> tuple[list[Example], list[Example]]:
    """The examples to train on, and those to validate on: the end of a single text, or else whole rows.

    Rows are chosen by a hash of their tokens. So copies stay on one side, and no seed or order plays a part.
    """
    wanted = min(round(share * sum(len(each.tokens) for each in examples)), _MOST_HELD_OUT)
    if len(examples) == 1 and examples[0].counted is None and len(examples[0].tokens) > max(wanted, 1) + 1:
        line, tokens, _ = examples[0]
        cut = len(tokens) - max(wanted, 1)
        return [Example(line, tokens[:cut], None)], [Example(line, tokens[cut - 1 :], None)]
    keys = {each.line: key_of(each) for each in examples}
    sizes = dict.fromkeys(sorted(keys.values()), 0)
    for each in examples:
        sizes[keys[each.line]] += len(each.tokens)
    if len(sizes) < 2:
        raise UsageError(f"{source} has too little to both train and validate on; add rows, or give val_data")
    held: set[bytes] = set()
    total = 0
    for key, size in list(sizes.items())[:-1]:
        if not held or total < wanted:
            held.add(key)
            total += size
    trained = [each for each in examples if keys[each.line] not in held]
    return trained, [each for each in examples if keys[each.line] in held]
