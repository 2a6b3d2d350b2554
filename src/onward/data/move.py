"""Brings a batch to the device, in the containers that it came in."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onward.base.nested import as_tensor, children, rebuild
from onward.compute.tensors import is_dense

_SENT_WITH_THE_CALL = 64 << 10  # bytes; up to here, CUDA copies from ordinary memory without waiting
_WORTH_A_STREAM = 4 << 20  # below this, switching streams costs the host more than the copy costs the device


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _to_cuda(tensor: Tensor, device: torch.device) -> Tensor:
    """A large one goes on a stream of its own: the host is ahead, so it overlaps the last batch's compute."""
    if tensor.nbytes <= _SENT_WITH_THE_CALL:
        return tensor.to(device, non_blocking=True)
    pinned = tensor if tensor.is_pinned() else torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    if tensor.nbytes < _WORTH_A_STREAM:
        return pinned.to(device, non_blocking=True)
    computing, copying = torch.cuda.current_stream(device), _copy_stream(device)
    with torch.cuda.stream(copying):
        moved = pinned.to(device, non_blocking=True)
    computing.wait_stream(copying)
    moved.record_stream(computing)
    return moved


def move(batch: Any, device: torch.device) -> Any:
    """Numeric NumPy arrays become tensors, and an object with a `to` method moves itself."""
    if isinstance(batch, Tensor):
        if batch.device == device:
            return batch
        if device.type != "cuda" or not batch.is_cpu:
            return batch.to(device)
        plain = type(batch) is Tensor and is_dense(batch) and not batch.requires_grad
        return _to_cuda(batch, device) if plain else batch.to(device, non_blocking=True)  # `to` keeps a subclass
    if type(batch) in (list, tuple):
        return type(batch)([move(item, device) for item in batch])
    if isinstance(batch, np.ndarray):
        return move(as_tensor(batch), device) if batch.dtype.kind in "biufc" else batch
    if not isinstance(batch, Mapping) and callable(getattr(batch, "to", None)):
        return batch.to(device)
    items = children(batch)
    return batch if items is None else rebuild(batch, {key: move(item, device) for key, item in items.items()})
