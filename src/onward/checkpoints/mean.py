"""The mean of several state dicts."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from onward.base.errors import UsageError
from onward.compute.tensors import is_dense, kind_in_words, same_values


def mean_of(state_dicts: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """Averages state dicts one at a time, in double precision. What is no float, such as a counter, is the first's."""
    remaining = iter(state_dicts)
    first, count = next(remaining), 1
    offsets: dict[str, Tensor] = {}  # from the first, so that what is frozen stays exact and takes no memory
    for weights in remaining:
        count += 1
        if weights.keys() != first.keys():
            raise UsageError(f"the checkpoints have no mean, as only some hold {min(weights.keys() ^ first.keys())}")
        for key, base in first.items():
            if _is_real_or_complex(base) and not same_values(base, weights[key]):
                offsets[key] = offsets.get(key, 0) + _offset(key, weights[key], base)
    return first | {key: (_wide(first[key]) + offset / count).to(first[key].dtype) for key, offset in offsets.items()}


def _is_real_or_complex(value: object) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex() or value.is_quantized)


def _offset(key: str, value: Tensor, base: Tensor) -> Tensor:
    if not is_dense(base) or not is_dense(value) or value.shape != base.shape:
        problem = "changes its shape or kind" if is_dense(base) else f"is {kind_in_words(base)} that changes"
        raise UsageError(f"the checkpoints have no mean, as {key} {problem}")
    value, base = _wide(value), _wide(base)
    return torch.where(value == base, 0, value - base)  # a mask may hold infinity


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)
