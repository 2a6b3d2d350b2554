"""Picks exactly n smallest values among many tensors. Of equal values, those that come first are picked."""

import torch
from torch import Tensor

from onward.compute.distributed.world import World


def all_but_smallest(sizes: list[Tensor], count: int) -> list[Tensor]:
    """Gives for each tensor a mask that is true where its values are not picked."""
    flat = torch.cat([size.flatten().to(sizes[0].device) for size in sizes])
    keep = torch.ones_like(flat, dtype=torch.bool)
    if count:
        # On a GPU, kthvalue takes a hundred times as long as a whole sort.
        threshold = flat.kthvalue(count).values if flat.is_cpu else flat.sort().values[count - 1]
        below, tied = flat < threshold, flat == threshold
        keep = ~(below | (tied & (tied.cumsum(0) <= count - below.sum())))
    parts = keep.split([size.numel() for size in sizes])
    return [part.view(size.shape) for part, size in zip(parts, sizes, strict=True)]


def all_but_smallest_shared(sizes: list[Tensor], count: int, world: World, shards: int) -> list[Tensor]:
    """Gives the masks of `all_but_smallest` where each process has some rows of each tensor, and none holds them all.

    The first `shards` processes hold each row once. Any others hold replicas.

    Floats of one sign sort as their bits do, so bisecting the bits finds the threshold exactly. The only negative
    value is the one that marks what is gone already.
    """
    wide = any(size.dtype is torch.float64 for size in sizes)
    bits = [(size.double().view(torch.int64) if wide else size.view(torch.int32)).clamp(min=-1) for size in sizes]
    low, high = -1, torch.iinfo(bits[0].dtype).max

    def number_up_to(value: int) -> int:
        return sum(world.all_gather(int(sum((part <= value).sum() for part in bits)))[:shards])

    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if number_up_to(middle) >= count else (middle + 1, high)
    left = count - number_up_to(low - 1)
    ties = world.all_gather([int((part == low).sum()) for part in bits])[:shards]
    kept = []
    for index, part in enumerate(bits):
        own_turn = left - sum(counts[index] for counts in ties[: world.rank % shards])
        tied = part == low
        kept.append(~((part < low) | (tied & (tied.flatten().cumsum(0).view(part.shape) <= own_turn))))
        left -= sum(counts[index] for counts in ties)
    return kept
