"""Short hashes that tell cheaply whether data is the same as before. Run folders hold them, so they must not change."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onward.base.nested import leaves

_VALUES = 64  # how much of an array is looked at


def digest(tree: Any) -> str:
    """Gives a short hash of the plain values in `tree`, from a spread sample of each array."""
    return _hash(_plain_values(tree))


def _plain_values(tree: Any) -> Iterator[Any]:
    for leaf in leaves(tree):
        if isinstance(leaf, Tensor) and leaf.layout == torch.strided and not (leaf.is_meta or leaf.is_nested):
            leaf = (tuple(leaf.shape), _spread(leaf.detach()).tolist())
        elif isinstance(leaf, np.ndarray) and leaf.dtype != object:
            leaf = (leaf.shape, leaf.flat[:: leaf.size // _VALUES + 1].tolist())
        elif isinstance(leaf, str | PurePath):
            leaf = PurePath(leaf).name  # data that has moved to another folder is the same data
        elif not isinstance(leaf, int | float | bytes | np.generic):
            continue
        yield leaf


def _spread(tensor: Tensor) -> Tensor:
    step = tensor.numel() // _VALUES + 1
    try:
        return tensor.take(torch.arange(0, tensor.numel(), step, device=tensor.device))
    except RuntimeError:  # `take` copies less, but lacks dtypes such as uint16
        return tensor.reshape(-1)[::step]


def digest_of_indices(indices: Any) -> str:
    """Gives the digest that an array of them has, without making a long list into one."""
    if isinstance(indices, list | tuple | range) and indices and isinstance(indices[0], int):
        return _hash([((len(indices),), np.asarray(indices[:: len(indices) // _VALUES + 1]).tolist())])
    return digest(np.asarray(indices))


def _hash(values: Iterable[Any]) -> str:
    state = hashlib.blake2b(digest_size=8)
    for value in values:
        state.update(repr(value).encode(errors="replace"))
    return state.hexdigest()
