"""Finds the samples in a module's inputs and outputs where they are of unequal length.

They then come as a PackedSequence, a nested tensor, or a list with an array for each, and no axis runs over them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, unpack_sequence

from onward.base.batch_size import size_of
from onward.base.nested import children, is_array


@dataclass(frozen=True)
class Samples:
    """Those of one batch.

    Attributes:
        count: How many there are.
        listed: The batch has them in a list. Otherwise a list holds fields, even if its length is `count`.
    """

    count: int
    listed: bool = False

    def parts(self, tree: Any) -> Iterator[Any]:
        """The dense tensors in a tree, and as one part each whatever holds samples of unequal length."""
        if self.are_in(tree) or (isinstance(tree, Tensor) and tree.layout == torch.strided and not tree.is_nested):
            yield tree
        elif not isinstance(tree, Tensor | PackedSequence):
            for item in (children(tree) or {}).values():
                yield from self.parts(item)

    def are_in(self, part: Any) -> bool:
        if isinstance(part, PackedSequence):
            return int(part.batch_sizes[0]) == self.count
        if isinstance(part, Tensor):
            return part.is_nested and part.size(0) == self.count
        if not (self.listed and isinstance(part, list | tuple) and len(part) == self.count):
            return False
        dense = all(isinstance(each, Tensor) and each.layout == torch.strided and each.ndim for each in part)
        return dense and len({(each.ndim, each.dtype) for each in part}) == 1


def unequal_samples(batch: Any) -> Samples | None:
    """None if the batch's first arrays are dense, with an axis that runs over the samples."""
    if (size := size_of(batch)).by_list:
        return Samples(size.count, listed=True)
    first = next(_arrays(batch), None)
    if isinstance(first, PackedSequence):
        return Samples(int(first.batch_sizes[0]))
    return Samples(first.size(0)) if isinstance(first, Tensor) and first.is_nested else None


def _arrays(tree: Any) -> Iterator[Any]:
    if isinstance(tree, PackedSequence) or (is_array(tree) and tree.ndim):
        yield tree
    else:
        for item in (children(tree) or {}).values():
            yield from _arrays(item)


def each_sample(part: Any) -> list[Tensor]:
    """Of a part that `Samples.are_in`, in the order of the batch."""
    if isinstance(part, PackedSequence):
        return unpack_sequence(part)
    return list(part.unbind() if isinstance(part, Tensor) else part)


def replace_sample(part: Any, sample: int, donor: int) -> None:
    """Gives one sample the values of another, in place. They are repeated or cut, so that all lengths stay."""
    samples = each_sample(part)
    shape, source = samples[sample].shape, samples[donor].flatten()
    values = source[torch.arange(shape.numel()) % len(source)].view(shape)
    if isinstance(part, PackedSequence):  # whose samples are copies
        rows = unpack_sequence(part._replace(data=torch.arange(len(part.data), device=part.data.device)))
        part.data[rows[sample]] = values
    else:
        samples[sample].copy_(values)
