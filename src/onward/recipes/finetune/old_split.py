"""Finds the rows that a run of onward 0.2 holds out. It did not store them, but drew them by a hash of their tokens.

So this makes the tokens as 0.2 did, with its faults. They are used for nothing else.
"""

import hashlib
import os
from collections.abc import Collection, Iterator
from itertools import accumulate
from typing import Any

import numpy as np

from onward.recipes.finetune.batches import fingerprint_of
from onward.recipes.finetune.examples import Example
from onward.recipes.finetune.files import DataFiles, Problems, read_values
from onward.recipes.finetune.layouts import KNOWN, BadRowError
from onward.recipes.finetune.rows import Row
from onward.recipes.finetune.split import drawn, wanted_tokens
from onward.recipes.finetune.tokens import Encoder, joined_example, text_parts


def old_held_out(
    source: DataFiles, encoder: Encoder, length: int, share: float, fingerprints: Collection[str]
) -> list[int] | None:
    """Lists the held-out lines, or gives None unless they have one of the run's `fingerprints`."""
    try:
        examples = [
            example
            for line, value in read_values(Problems(source), KNOWN)
            for example in _examples(line, value, encoder, length)
        ]
    except (BadRowError, LookupError, TypeError, AttributeError):  # 0.2 would have refused such a file
        return None
    digests = {example.line: hashlib.blake2b(example.tokens.tobytes(), digest_size=8) for example in examples}
    keys = np.array([int.from_bytes(digests[example.line].digest()) for example in examples], np.uint64)
    sizes = np.array([len(example.tokens) for example in examples], np.uint32)
    is_held = drawn(keys, sizes, wanted_tokens(share, int(sizes.sum())), np.zeros(len(keys), np.bool_), keys[:0])
    held = [examples[place] for place in np.flatnonzero(is_held)]
    pieces = [
        example._replace(tokens=example.tokens[start : start + length + 1])
        for example in held
        for start in range(0, len(example.tokens) - 1, length)
    ]
    pieces.sort(key=lambda piece: -len(piece.tokens))
    return [example.line for example in held] if fingerprint_of(pieces) in fingerprints else None


def _examples(line: int, value: dict[str, Any], encoder: Encoder, length: int) -> Iterator[Example]:
    given = {key: item for key, item in value.items() if item is not None}
    if "messages" in given or isinstance(given.get("prompt"), list):
        context = [] if "messages" in given else given["prompt"]
        messages = [_message(message) for message in context + (given.get("messages") or given["completion"])]
        row = Row(line, messages=messages, tools=given.get("tools"), context=len(context))
        sequences = [_in_turn(pieces, encoder) for pieces in _conversations(row, encoder)]
    elif "completion" in given:
        prompt, completion = _in_turn([given["prompt"], given["completion"]], encoder)
        sequences = [[encoder.begin + prompt or encoder.end, completion + encoder.end]]
    else:
        body = [token for part in text_parts(given["text"]) for token in encoder.encode(part)]
        yield Example(line, 0, np.array(encoder.begin + body + encoder.end, np.int32), None)
        return
    for sequence in sequences:
        *_, tokens, counted = joined_example(line, 0, sequence)
        yield Example(line, 0, tokens[: length + 1], None if counted is None else counted[: length + 1])


def _message(given: dict[str, Any]) -> dict[str, Any]:
    message = {key: item for key, item in given.items() if item is not None}
    return message | {"role": given["role"].strip().lower(), "content": message.get("content", "")}


def _conversations(row: Row, encoder: Encoder) -> Iterator[list[str]]:
    pieces: list[str] = []
    for number, message in enumerate(row.messages):
        if message["role"] == "assistant" and number >= row.context:
            whole = encoder.template.render(row, row.messages[: number + 1]).rstrip()
            prompt = encoder.template.render(row, row.messages[:number], to_answer=True)
            asked = os.path.commonprefix([prompt, whole])  # noqa: RUF071 (these are no paths)
            if not asked.startswith("".join(pieces)):
                yield pieces
                pieces = []
            pieces += [asked[sum(map(len, pieces)) :], whole[len(asked) :]]
    yield pieces


def _in_turn(pieces: list[str], encoder: Encoder) -> list[list[int]]:
    encoded, before = [], list[int]()
    for piece, text in zip(pieces, accumulate(pieces), strict=True):
        tokens = encoder.encode(text)
        encoded.append(tokens[len(before) :] if tokens[: len(before)] == before else encoder.encode(piece))
        before = tokens
    return encoded
