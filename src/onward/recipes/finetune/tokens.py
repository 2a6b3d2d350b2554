"""Turns rows into tokens, and marks those that the loss falls on."""

import bisect
import hashlib
import pickle
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, groupby
from typing import Any

import numpy as np

from onward.recipes.finetune.examples import Example
from onward.recipes.finetune.layouts import BadRowError
from onward.recipes.finetune.rows import Row
from onward.recipes.finetune.template import Template

# A tokenizer needs about a hundred times the size of its text in memory.
_PART, _BATCH = 1_000_000, 100_000  # characters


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
        self.begin = [tokenizer.bos_token_id] if tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id else []
        self.end = [tokenizer.eos_token_id]
        self._added = set(tokenizer.added_tokens_decoder)
        self._has_template = bool(tokenizer.chat_template)
        self.template = Template(tokenizer, stops, arguments or {}, begins=bool(self.begin))

    def identity(self) -> list[Any]:
        """Lists all of it that tokens depend on."""
        tokenizer = self.tokenizer
        content = tokenizer.backend_tokenizer.to_str().encode() if tokenizer.is_fast else pickle.dumps(tokenizer)
        facts = [type(tokenizer).__name__, tokenizer.special_tokens_map, tokenizer.split_special_tokens]
        own = [self.begin, self.end, self._embedded, self._has_template, self.template.identity()]
        return [hashlib.sha256(content).hexdigest(), *facts, *own]

    def examples_of(
        self, rows: Iterable[Row], refuse: Callable[[int, BadRowError], None], counts: Counter[str]
    ) -> Iterator[Example]:
        """Encodes many rows in one call, which a tokenizer spreads over the cores. `refuse` gets each bad row."""
        batch: list[tuple[Row, list[list[str]]]] = []
        size = 0
        for row in rows:
            try:
                batch.append((row, sequences := self._sequences(row)))
                counts["hidden tools"] += self.template.hides_tools(row)
                size += sum(len(piece) for pieces in sequences for piece in pieces)
            except BadRowError as error:
                refuse(row.line, error)
            if size >= _BATCH:
                yield from self._encode_batch(batch, refuse)
                batch, size = [], 0
        yield from self._encode_batch(batch, refuse)

    def _sequences(self, row: Row) -> list[list[str]]:
        """Gives the texts to encode, each as pieces that are given and learned in turn."""
        if row.text is not None:
            return [[part] for part in text_parts(row.text)]
        if row.prompt is not None:
            return [[row.prompt + row.completion], [row.prompt]]
        if not self._has_template and (row.tools or any(message.get("tool_calls") for message in row.messages)):
            raise BadRowError("it uses tools, and this model has no chat template to write them with")
        return self.template.conversations(row)

    def _encode_batch(
        self, batch: list[tuple[Row, list[list[str]]]], refuse: Callable[[int, BadRowError], None]
    ) -> Iterator[Example]:
        encoded = self._divided([pieces for _, sequences in batch for pieces in sequences])
        for row, sequences in batch:
            examples = self._examples(row, (next(encoded) for _ in sequences))
            try:
                self._require_embedded(max(int(example.tokens.max()) for example in examples))
            except BadRowError as error:
                refuse(row.line, error)
            else:
                yield from examples

    def _divided(self, sequences: list[list[str]]) -> Iterator[list[list[int]]]:
        """Divides the tokens of each joined text among its pieces. One that spans two pieces goes to the later."""
        texts = ["".join(pieces) for pieces in sequences]
        step = 1 if max(map(len, texts), default=0) >= _PART else len(texts) + 1
        for first in range(0, len(texts), step):
            options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
            encoded = self.tokenizer(texts[first : first + step], **options)
            for number, tokens in enumerate(encoded["input_ids"]):
                heads = sequences[first + number][:-1]
                if encoded.encodings:
                    text, encoding = texts[first + number], encoded.encodings[number]
                    ends = [self._tokens_before(end, text, tokens, encoding) for end in accumulate(map(len, heads))]
                else:  # a tokenizer in Python does not tell where its tokens stand
                    ends = list(accumulate((_shared(self.encode(head), tokens) for head in accumulate(heads)), max))
                yield [tokens[start:end] for start, end in zip([0, *ends], [*ends, len(tokens)], strict=True)]

    def _tokens_before(self, place: int, text: str, tokens: list[int], encoding: Any) -> int:
        """Counts the tokens that end by this place, without the spaces that a special token may swallow."""
        count = bisect.bisect_right(range(len(tokens)), place, key=lambda token: encoding.token_to_chars(token)[1])
        if count < len(tokens) and tokens[count] in self._added:
            start, end = encoding.token_to_chars(count)
            return count + (bool(text[start:place].strip()) and text[place:end].isspace())
        return count

    def _require_embedded(self, token: int) -> None:
        if self._embedded is not None and token >= self._embedded:
            raise BadRowError(
                f"it has the token {self.decode([token])!r}, which the tokenizer knows but the model has no embedding "
                "for; save the model after resize_token_embeddings, or remove the token"
            )

    def _examples(self, row: Row, encoded: Iterator[list[list[int]]]) -> list[Example]:
        key = row.key()
        if row.text is not None:
            body = np.concatenate([np.array(part, np.int32) for (part,) in encoded])
            begin, end = self.begin, self.end
            parts = [[] if body[:1].tolist() == begin else begin, body, [] if body[-1:].tolist() == end else end]
            return [Example(row.line, key, np.concatenate([np.asarray(part, np.int32) for part in parts]), None)]
        if row.prompt is not None:
            (whole,), (alone,) = encoded
            prompt, completion = self._prompt_and_completion(whole, alone, row.completion)
            end = [] if completion[-1:] == self.end else self.end
            return [joined_example(row.line, key, [self._started(prompt), completion + end])]
        return [joined_example(row.line, key, pieces) for pieces in encoded]

    def prompt(self, row: Row) -> list[int]:
        """Gives the tokens to continue."""
        if row.messages:
            tokens = self.encode(self.template.prompt(row))
        else:
            tokens = self._started(self.encode(row.text or row.prompt or ""))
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
        return (prompt if prompt[:1] == self.begin else self.begin + prompt) or self.end

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _prompt_and_completion(self, whole: list[int], prompt: list[int], completion: str) -> list[list[int]]:
        """Keeps the prompt's tokens as generation will see them, unless the text would then be another."""
        if (shared := _shared(prompt, whole)) < len(prompt):
            answer = self.encode(completion)  # to which SentencePiece adds a space
            if self.decode(prompt + answer) == self.decode(whole):
                return [prompt, answer]
        return [whole[:shared], whole[shared:]]


def _shared(head: list[int], tokens: list[int]) -> int:
    if tokens[: len(head)] == head:
        return len(head)
    return next(
        (place for place, pair in enumerate(zip(head, tokens, strict=False)) if pair[0] != pair[1]), len(tokens)
    )


def joined_example(line: int, key: int, pieces: list[list[int]]) -> Example:
    """Joins pieces that are given and learned in turn."""
    tokens, counted = list[int](), bytearray()
    for number, piece in enumerate(pieces):
        tokens += piece
        counted += bytes([number % 2]) * len(piece)
    return Example(line, key, np.array(tokens, np.int32), np.frombuffer(counted, np.bool_))


def text_parts(text: str) -> Iterator[str]:
    """Cuts a long text after line ends."""
    start = 0
    while start < len(text):
        end = text.find("\n", start + _PART) + 1 or len(text)
        yield text[start:end]
        start = end
