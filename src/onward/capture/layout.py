"""Parts a function's inputs or results into tensors, which a graph can take anew, and the rest, which it freezes."""

from collections.abc import Hashable, Sequence
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onward.base.nested import children, map_tensors
from onward.capture.probe import is_plain

_VALUES = (int, float, str, bytes, type(None), Enum, np.generic, PurePath)


class Unfit(Exception):
    """Names a part that no graph can take or give."""


def layout_of(tree: Any, tensors: list[Tensor]) -> Hashable:
    """All but the values of its tensors, which it appends to `tensors`."""
    kind: Any = type(tree)
    if isinstance(tree, Tensor):
        if not is_plain(tree):
            raise Unfit("a sparse, nested or subclassed tensor")
        if tree.requires_grad:
            raise Unfit("a tensor that requires a gradient")
        tensors.append(tree)
        return tree.shape, tree.stride(), tree.dtype, tree.device
    if kind is tuple or kind is list:
        return kind, *[layout_of(each, tensors) for each in tree]
    if isinstance(tree, _VALUES):
        return kind, tree
    if (items := children(tree)) is None:
        raise Unfit(f"an object of the class {kind.__name__}")
    return kind, *[(key, layout_of(each, tensors)) for key, each in items.items()]


def with_tensors(tree: Any, tensors: Sequence[Tensor]) -> Any:
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), tree)


class Digest:
    """What a call gave and wrote, small enough to be compared with another call's."""

    def __init__(self, result: Any, written: Sequence[Tensor]) -> None:
        tensors: list[Tensor] = []
        self._layout = layout_of(result, tensors)
        self._sums = torch.tensor([_sum_and_norm(each) for each in (*tensors, *written)], dtype=torch.float64)

    def agrees_with(self, other: "Digest", *, exactly: bool) -> bool:
        """Kernels that are not deterministic differ from call to call, and then only the norms are compared."""
        if self._layout != other._layout:
            return False
        if exactly or not len(self._sums):
            return torch.allclose(self._sums, other._sums, rtol=0, atol=0, equal_nan=True)
        ours, theirs = self._sums[:, 1], other._sums[:, 1]
        noise = 1e-3 * float(ours.nan_to_num(0, 0, 0).median()) + 1e-6  # some gradients are rounding and no more
        return torch.allclose(ours, theirs, rtol=2e-2, atol=noise, equal_nan=True)


def _sum_and_norm(tensor: Tensor) -> list[float]:
    values = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double()
    return torch.stack([values.sum(), values.norm()]).tolist()
