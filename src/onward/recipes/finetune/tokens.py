"""Turns rows into tokens, and marks those that the loss falls on."""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onward.recipes.finetune.rows import BadRowError, Message, Row

_PART = 1_000_000  # characters: a tokenizer needs about a hundred times their size in memory

# For a model that has no chat template of its own.
_PLAIN_CHAT = (
    "{% for message in messages %}{{ message['role'] | capitalize }}: {{ message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


class Example(NamedTuple):
    """The tokens of a row. `counted` marks those to be learned, and is None for a text that is learned whole."""

    line: int
    tokens: NDArray[np.int32]
    counted: NDArray[np.bool_] | None


class Encoder:
    """A tokenizer, with the rules that make training and generation see the same tokens."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._begin = [tokenizer.bos_token_id] if tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id else []
        self._end = [tokenizer.eos_token_id]
        self._has_template = bool(tokenizer.chat_template)

    def ensure_chat_template(self) -> None:
        if not self.tokenizer.chat_template:
            self.tokenizer.chat_template = "{{ bos_token }}" * len(self._begin) + _PLAIN_CHAT

    def examples(self, row: Row) -> list[Example]:
        if row.text is not None:
            parts = [self._begin, *(np.array(self._encode(part), np.int32) for part in _parts(row.text)), self._end]
            return [Example(row.line, np.concatenate([np.asarray(part, np.int32) for part in parts]), None)]
        if row.prompt is not None:
            prompt, completion = self._encode_in_turn([row.prompt, row.completion])
            return [_example(row.line, [self._started(prompt), completion + self._end])]
        if not self._has_template and (row.tools or any("tool_calls" in each for each in row.messages)):
            raise BadRowError("it uses tools, and this model has no chat template to write them with")
        return [_example(row.line, self._encode_in_turn(turns)) for turns in self._conversations(row)]

    def prompt(self, row: Row) -> list[int]:
        """The tokens to continue."""
        if row.messages:
            return self._encode(self._render(row.messages, row.tools, to_answer=True))
        return self._started(self._encode(row.text or row.prompt or ""))

    def stop_tokens(self) -> list[int]:
        """The end of text, and the special token with which the chat template ends an answer."""
        chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
        with suppress(BadRowError):
            last = self._encode(self._render(chat, None).rstrip())[-1:] if self.tokenizer.chat_template else []
            return self._end + [token for token in last if token in self.tokenizer.added_tokens_decoder]
        return self._end

    def _started(self, prompt: list[int]) -> list[int]:
        """An empty prompt still needs a token to go on from."""
        return self._begin + prompt or self._end

    def _encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _encode_in_turn(self, pieces: list[str]) -> list[list[int]]:
        """Each piece's tokens in the joined text; its own, where a token would reach back into the piece before."""
        encoded: list[list[int]] = []
        before: list[int] = []
        for piece, text in zip(pieces, accumulate(pieces), strict=True):
            tokens = self._encode(text)
            encoded.append(tokens[len(before) :] if tokens[: len(before)] == before else self._encode(piece))
            before = tokens
        return encoded

    def _conversations(self, row: Row) -> Iterator[list[str]]:
        """Lists of text that is given and text that is learned, in turn.

        Each answer follows just the text that the model would be prompted with. Some templates rewrite earlier
        turns, as by dropping their reasoning, and the next answer then begins a new list.
        """
        turns: list[str] = []
        for number, message in enumerate(row.messages):
            if message["role"] != "assistant" or number < row.context:
                continue
            whole = self._render(row.messages[: number + 1], row.tools).rstrip()
            prompt = self._render(row.messages[:number], row.tools, to_answer=True)
            asked = os.path.commonprefix([prompt, whole])  # noqa: RUF071 (these are no paths)
            if len(asked) == len(whole):
                raise BadRowError(f"the model's chat template leaves out message {number + 1}")
            if not asked.startswith("".join(turns)):
                yield turns
                turns = []
            turns += [asked[sum(map(len, turns)) :], whole[len(asked) :]]
        yield turns

    def _render(self, messages: list[Message], tools: Any, *, to_answer: bool = False) -> str:
        self.ensure_chat_template()
        try:
            return str(
                self.tokenizer.apply_chat_template(messages, tools, add_generation_prompt=to_answer, tokenize=False)
            )
        except Exception as error:  # a template is a program of the model's, and may raise anything
            raise BadRowError(f"the model's chat template refuses it: {error}") from None


def _example(line: int, pieces: list[list[int]]) -> Example:
    """The pieces are given and learned in turn."""
    counted = np.repeat(np.arange(len(pieces)) % 2 == 1, [len(piece) for piece in pieces])
    return Example(line, np.array([token for piece in pieces for token in piece], np.int32), counted)


def _parts(text: str) -> Iterator[str]:
    """A long text is cut after line ends."""
    start = 0
    while start < len(text):
        end = text.find("\n", start + _PART) + 1 or len(text)
        yield text[start:end]
        start = end
