"""Lays examples out as the rows of batches: each by itself, or packed."""

import bisect
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

import onward
from onward.recipes.finetune.tokens import Encoder, Example

IGNORED = -100  # cross_entropy's ignore_index

Item = dict[str, Tensor]  # input_ids, position_ids, and as labels the token after each input


def batches(
    examples: list[Example], encoder: Encoder, length: int, size: int, *, pack: bool, shuffle: bool
) -> DataLoader[Item]:
    """Packed texts are cut wherever a row is full. An answer always stays with its prompt."""
    dataset: Dataset[Item]
    only_texts = all(each.counted is None for each in examples)
    if pack and only_texts and sum(len(each.tokens) for each in examples) >= length > 1:
        dataset = PackedTexts(examples, length, encoder)
    else:
        pieces = [piece for each in examples for piece in _pieces(each, length)]
        if not shuffle:  # neighbours of one length need no padding
            pieces.sort(key=lambda piece: -len(piece.tokens))
        dataset = Sequences(_best_fit(pieces, length) if pack else [[piece] for piece in pieces], encoder)
    return DataLoader(dataset, size, shuffle=shuffle, collate_fn=collate)


def _pieces(example: Example, length: int) -> Iterator[Example]:
    """Neighbours share a token, so that every token but the first is a target once."""
    if example.counted is not None:
        yield example
        return
    for start in range(0, len(example.tokens) - 1, length):
        yield example._replace(tokens=example.tokens[start : start + length + 1])


def _best_fit(examples: Sequence[Example], length: int) -> list[list[Example]]:
    """Best-fit decreasing: from the longest down, each goes into the fullest row that has room for it."""
    rows: list[list[Example]] = []
    room: list[tuple[int, int]] = []  # of each row, with its number, from the least up
    for example in sorted(examples, key=lambda each: -len(each.tokens)):
        size = len(example.tokens) - 1
        place = bisect.bisect_left(room, (size, 0))
        left, number = room.pop(place) if place < len(room) else (length, len(rows))
        if number == len(rows):
            rows.append([])
        rows[number].append(example)
        bisect.insort(room, (left - size, number))
    return rows


class Sequences(Dataset[Item]):
    """Each item is one or more whole examples, whose positions each count from 0."""

    def __init__(self, rows: list[list[Example]], encoder: Encoder) -> None:
        self._sequences, self._encoder = rows, encoder
        state = hashlib.blake2b(digest_size=8)
        for example in (example for row in rows for example in row):
            state.update(example.tokens.tobytes() + (b"" if example.counted is None else example.counted.tobytes()))
        self.fingerprint = state.hexdigest()

    def __len__(self) -> int:
        return len(self._sequences)

    def as_text(self, index: int) -> str:
        return "\n".join(map(self._encoder.marked, self._sequences[index]))

    def __getitem__(self, index: int) -> Item:
        row = self._sequences[index]
        labels = [tokens if counted is None else np.where(counted, tokens, IGNORED) for *_, tokens, counted in row]
        fields: dict[str, list[Any]] = {
            "input_ids": [each.tokens[:-1] for each in row],
            "position_ids": [np.arange(len(each.tokens) - 1) for each in row],
            "labels": [each[1:] for each in labels],
        }
        return {name: torch.from_numpy(np.concatenate(parts, dtype=np.int64)) for name, parts in fields.items()}


class PackedTexts(Dataset[Item]):
    """The windows of `onward.packed`, with labels. No token is predicted from another text."""

    def __init__(self, examples: list[Example], length: int, encoder: Encoder) -> None:
        self._encoder = encoder
        self._windows = onward.packed([each.tokens for each in examples], length)
        self.fingerprint = self._windows.fingerprint

    def __len__(self) -> int:
        return len(self._windows)

    def as_text(self, index: int) -> str:
        return self._encoder.decode(self._windows[index]["input_ids"].tolist())

    def __getitem__(self, index: int) -> Item:
        window = self._windows[index]
        next_starts_a_text = window["position_ids"].roll(-1) == 0
        return window | {"labels": window["input_ids"].roll(-1).masked_fill(next_starts_a_text, IGNORED)}


def collate(items: list[Item]) -> dict[str, Any]:
    """Padding comes last, where a causal model needs no mask for it. `sparse` says that many labels are ignored."""
    labels = pad_sequence([item["labels"] for item in items], batch_first=True, padding_value=IGNORED)
    batch: dict[str, Any] = {
        "input_ids": pad_sequence([item["input_ids"] for item in items], batch_first=True),
        "labels": labels,
        "sparse": int((labels == IGNORED).sum()) > labels.numel() // 10,
    }
    if any((item["position_ids"][1:] == 0).any() for item in items):
        batch["position_ids"] = pad_sequence([item["position_ids"] for item in items], batch_first=True)
    return batch
