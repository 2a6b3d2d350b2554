"""Turns rows into tokens, and marks those that the loss falls on."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onward.recipes.finetune.rows import BadRowError, Row
from onward.recipes.finetune.template import Template

_PART = 1_000_000  # characters: a tokenizer needs about a hundred times their size in memory


class Example(NamedTuple):
    """The tokens of a row, or of a part of one.

    Attributes:
        key: The hash of the row's content.
        counted: Marks the tokens to be learned. It is None for a text that is learned whole.
    """

    line: int
    key: bytes
    tokens: NDArray[np.int32]
    counted: NDArray[np.bool_] | None


class Encoder:
    """A tokenizer, with the rules that make training and generation see the same tokens."""

    def __init__(
        self,
        tokenizer: Any,
        stops: Sequence[int] = (),
        arguments: Mapping[str, Any] | None = None,
        embedded: int | None = None,
    ) -> None:
        """`stops` end the model's generation, `arguments` are for its template, and it has `embedded` tokens."""
        self.tokenizer, self._embedded = tokenizer, embedded
        self._begin = [tokenizer.bos_token_id] if tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id else []
        self._end = [tokenizer.eos_token_id]
        self._has_template = bool(tokenizer.chat_template)
        self.template = Template(tokenizer, stops, arguments or {}, begins=bool(self._begin))

    def examples(self, row: Row) -> list[Example]:
        examples = self._examples(row)
        self._require_embedded(max(int(example.tokens.max()) for example in examples))
        return examples

    def _require_embedded(self, token: int) -> None:
        if self._embedded is not None and token >= self._embedded:
            raise BadRowError(
                f"it has the token {self.decode([token])!r}, which the tokenizer knows but the model has no embedding "
                "for; save the model after resize_token_embeddings, or remove the token"
            )

    def _examples(self, row: Row) -> list[Example]:
        key = row.key()
        if row.text is not None:
            body = np.concatenate([np.array(self._encode(part), np.int32) for part in _parts(row.text)])
            begin, end = (self._begin, self._end)
            parts = [[] if body[:1].tolist() == begin else begin, body, [] if body[-1:].tolist() == end else end]
            return [Example(row.line, key, np.concatenate([np.asarray(part, np.int32) for part in parts]), None)]
        if row.prompt is not None:
            prompt, completion = self._prompt_and_completion(row.prompt, row.completion)
            end = [] if completion[-1:] == self._end else self._end
            return [_example(row.line, key, [self._started(prompt), completion + end])]
        if not self._has_template and (row.tools or any(message.get("tool_calls") for message in row.messages)):
            raise BadRowError("it uses tools, and this model has no chat template to write them with")
        return [_example(row.line, key, self._encode_joined(turns)) for turns in self.template.conversations(row)]

    def prompt(self, row: Row) -> list[int]:
        """Gives the tokens to continue."""
        if row.messages:
            tokens = self._encode(self.template.prompt(row))
        else:
            tokens = self._started(self._encode(row.text or row.prompt or ""))
        self._require_embedded(max(tokens, default=0))
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def marked(self, example: Example) -> str:
        """Decodes an example, with each learned part between [[ and ]]."""
        tokens = example.tokens.tolist()
        counted = [False, *[True] * (len(tokens) - 1)] if example.counted is None else example.counted.tolist()
        text, end, before = "", 0, ""
        for learned, run in groupby(counted):
            end += len(list(run))
            whole = self.decode(tokens[:end])  # decoded by itself, a part may lose its leading space
            text += f"[[{whole[len(before) :]}]]" if learned else whole[len(before) :]
            before = whole
        return text

    def _started(self, prompt: list[int]) -> list[int]:
        """Puts the first token before a prompt that lacks it. An empty prompt still needs a token to go on from."""
        return (prompt if prompt[:1] == self._begin else self._begin + prompt) or self._end

    def _encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _prompt_and_completion(self, prompt: str, completion: str) -> list[list[int]]:
        """Keeps the prompt's tokens as generation will see them, unless the text would then be another."""
        given, learned = self._encode_joined([prompt, completion])
        if given != (alone := self._encode(prompt)):
            answer = self._encode(completion)  # to which SentencePiece adds a space
            if self.decode(alone + answer) == self.decode(given + learned):
                return [alone, answer]
        return [given, learned]

    def _encode_joined(self, pieces: list[str]) -> list[list[int]]:
        """Divides the tokens of the joined text among its pieces. One that spans two pieces goes to the later."""
        *heads, whole = accumulate(pieces)
        tokens = self._encode(whole)
        ends = list(accumulate((_shared_length(self._encode(head), tokens) for head in heads), max))
        return [tokens[start:end] for start, end in zip([0, *ends], [*ends, len(tokens)], strict=True)]


def _shared_length(head: list[int], tokens: list[int]) -> int:
    if tokens[: len(head)] == head:
        return len(head)
    return next(
        (place for place, pair in enumerate(zip(head, tokens, strict=False)) if pair[0] != pair[1]), len(tokens)
    )


def _example(line: int, key: bytes, pieces: list[list[int]]) -> Example:
    """Joins pieces that are given and learned in turn."""
    counted = np.repeat(np.arange(len(pieces)) % 2 == 1, [len(piece) for piece in pieces])
    return Example(line, key, np.array([token for piece in pieces for token in piece], np.int32), counted)


def _parts(text: str) -> Iterator[str]:
    """Cuts a long text after line ends."""
    start = 0
    while start < len(text):
        end = text.find("\n", start + _PART) + 1 or len(text)
        yield text[start:end]
        start = end
