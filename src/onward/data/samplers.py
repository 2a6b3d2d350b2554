"""Batches that keep the shares of the classes."""

import math
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Sampler

from onward.base.errors import UsageError, whole_number


class StratifiedBatches(Sampler[list[int]]):
    """This `batch_sampler` for stratified sampling gives each batch the class shares of the whole set.

    Every sample comes once an epoch. In each batch, a class has its exact share, rounded up or down. The order is drawn
    from torch's global generator, which the trainer seeds for each epoch.

    Args:
        labels: Each sample's class, as numbers or names. A row of several labels counts as one combination.
        batch_size: The largest batch. Samples are spread evenly, so batches differ in size by one at most.

    Example:
        >>> labels = ["cat"] * 6 + ["dog"] * 2
        >>> [sorted(labels[index] for index in batch) for batch in onward.StratifiedBatches(labels, 4)]
        [['cat', 'cat', 'cat', 'dog'], ['cat', 'cat', 'cat', 'dog']]
    """

    def __init__(self, labels: Iterable[Any], batch_size: int) -> None:
        self.batch_size = whole_number("batch_size", batch_size)
        if isinstance(labels, str) or not isinstance(labels, Iterable):
            raise UsageError(f"StratifiedBatches needs a label for each sample, not {labels!r}")
        numbers: dict[Hashable, int] = {}
        listed = labels.tolist() if isinstance(labels, Tensor | np.ndarray) else labels
        self._classes = torch.tensor([numbers.setdefault(_key(label), len(numbers)) for label in listed])
        self._class_count = len(numbers)
        if not numbers:
            raise UsageError("StratifiedBatches was given no labels")

    def __len__(self) -> int:
        return math.ceil(len(self._classes) / self.batch_size)

    def __iter__(self) -> Iterator[list[int]]:
        shuffled = torch.randperm(len(self._classes))
        positions = torch.randperm(self._class_count)[self._classes[shuffled]]
        by_class = shuffled[positions.argsort(stable=True)]
        # Dealt like cards: a class is one run of the pack, so each hand gets as many of it as any other, or one more.
        for hand in torch.randperm(len(self)).tolist():
            yield _shuffled(by_class[hand :: len(self)])


def _shuffled(indices: Tensor) -> list[int]:
    """Shuffles the indices, so that any part of a batch, such as one process's, is not sorted by class."""
    return indices[torch.randperm(len(indices))].tolist()


def _key(label: Any) -> Hashable:
    label = label.tolist() if isinstance(label, Tensor | np.ndarray | np.generic) else label
    if isinstance(label, list | tuple):
        return tuple(map(_key, label))
    if isinstance(label, set):
        return frozenset(label)
    if not isinstance(label, Hashable) or label != label:
        raise UsageError(f"StratifiedBatches cannot take {label!r} for a class; give numbers or names")
    return label
