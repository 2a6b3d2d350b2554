"""Turns a file into checked examples."""

import warnings
from pathlib import Path
from typing import NamedTuple

from tqdm.auto import tqdm

from onward import OnwardWarning, UsageError
from onward.recipes.finetune.rows import BadRowError, Problems, read_rows
from onward.recipes.finetune.tokens import Encoder, Example

_USUAL_LENGTH, _MOST_LENGTH = 512, 4096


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
    for index, (line, key, tokens, counted) in enumerate(examples):
        if counted is not None and len(tokens) > length + 1:  # the last token is only a target
            examples[index] = Example(line, key, tokens[: length + 1], counted[: length + 1])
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
