"""Lays examples out as the rows of batches: each by itself, or packed."""

import bisect
import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

import onward
from onward.recipes.finetune.examples import Example, Examples
from onward.recipes.finetune.tokens import Encoder

IGNORED = -100  # cross_entropy's ignore_index

Item = dict[str, Tensor]  # input_ids, position_ids, and as labels the token after each input


def batches(
    examples: Examples, encoder: Encoder, length: int, size: int, *, pack: bool, shuffle: bool
) -> DataLoader[Item]:
    """Gives a loader. Packed texts are cut wherever a row is full, but an answer always stays with its prompt."""
    dataset: Dataset[Item]
    if pack and examples.are_texts().all() and examples.sizes().sum() >= length > 1:
        dataset = PackedTexts(examples, length, encoder)
    else:
        pieces = _pieces(examples, length)
        if pack or not shuffle:  # neighbours of one length need no padding
            pieces = pieces.select(np.argsort(~pieces.sizes(), kind="stable"))
        dataset = Sequences(encoder, *_best_fit(pieces, length)) if pack else Sequences(encoder, pieces)
    return DataLoader(dataset, size, shuffle=shuffle, collate_fn=collate)


def _pieces(examples: Examples, length: int) -> Examples:
    """Cuts texts to the length. Neighbours share a token, so that every token but the first is a target once."""
    are_texts, sizes = examples.are_texts(), examples.column("size")
    if not (are_texts & ((sizes > length + 1) | (sizes < 2))).any():
        return examples
    counts = np.where(are_texts, (sizes.astype(np.int64) - 2) // length + 1, 1)
    places = np.repeat(np.arange(len(examples)), counts)
    offsets = (np.arange(len(places)) - (counts.cumsum() - counts)[places]) * length
    rest = sizes[places] - offsets
    return examples.parts(places, offsets, np.where(are_texts[places], np.minimum(rest, length + 1), rest))


def _best_fit(examples: Examples, length: int) -> tuple[Examples, NDArray[np.int64]]:
    """Best-fit decreasing: from the longest down, each goes into the fullest sequence that has room for it.

    Gives the examples in the order of their sequences, and where each of those begins and ends.
    """
    sizes, count = examples.sizes() - 1, 0
    numbers = np.empty(len(sizes), np.int32)
    room: list[tuple[int, int]] = []  # of each sequence that has enough, with its number, from the least up
    for index, size in enumerate(map(int, sizes)):
        place = bisect.bisect_left(room, (size, 0))
        left, number = room.pop(place) if place < len(room) else (length, count)
        numbers[index], count = number, max(count, number + 1)
        if left - size >= sizes[-1]:
            bisect.insort(room, (left - size, number))
    return examples.select(np.argsort(numbers, kind="stable")), np.append(0, np.bincount(numbers).cumsum())


def fingerprint_of(examples: Iterable[Example]) -> str:
    state = hashlib.blake2b(digest_size=8)
    for *_, tokens, counted in examples:
        state.update(tokens.tobytes() + (b"" if counted is None else counted.tobytes()))
    return state.hexdigest()


class Sequences(Dataset[Item]):
    """Each item is one example, or those between two `bounds`, whose positions each count from 0."""

    def __init__(self, encoder: Encoder, examples: Examples, bounds: NDArray[np.int64] | None = None) -> None:
        self._encoder, self._examples = encoder, examples
        self._bounds = range(len(examples) + 1) if bounds is None else bounds
        self.fingerprint = fingerprint_of(examples)

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def _row(self, index: int) -> list[Example]:
        index = range(len(self))[index]
        return [self._examples[place] for place in range(self._bounds[index], self._bounds[index + 1])]

    def as_text(self, index: int) -> str:
        return "\n".join(map(self._encoder.marked, self._row(index)))

    def __getitem__(self, index: int) -> Item:
        row = self._row(index)
        labels = [tokens if counted is None else np.where(counted, tokens, IGNORED) for *_, tokens, counted in row]
        fields: dict[str, list[Any]] = {
            "input_ids": [example.tokens[:-1] for example in row],
            "position_ids": [np.arange(len(example.tokens) - 1) for example in row],
            "labels": [part[1:] for part in labels],
        }
        return {name: torch.from_numpy(np.concatenate(parts, dtype=np.int64)) for name, parts in fields.items()}


class _Documents(Dataset[NDArray[np.int32]]):
    def __init__(self, examples: Examples) -> None:
        self._examples = examples

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: int) -> NDArray[np.int32]:
        return self._examples[index].tokens


class PackedTexts(Dataset[Item]):
    """The windows of `onward.packed`, with labels. No token is predicted from another text."""

    def __init__(self, examples: Examples, length: int, encoder: Encoder) -> None:
        self._encoder = encoder
        self._windows = onward.packed(_Documents(examples), length)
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
    """Pads at the end, where a causal model needs no mask for it. `sparse` says that many labels are ignored."""
    labels = pad_sequence([item["labels"] for item in items], batch_first=True, padding_value=IGNORED)
    batch: dict[str, Any] = {
        "input_ids": pad_sequence([item["input_ids"] for item in items], batch_first=True),
        "labels": labels,
        "sparse": int((labels == IGNORED).sum()) > labels.numel() // 10,
    }
    if any((item["position_ids"][1:] == 0).any() for item in items):
        batch["position_ids"] = pad_sequence([item["position_ids"] for item in items], batch_first=True)
    return batch
