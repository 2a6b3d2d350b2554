"""Brings a batch to the device, in the containers that it came in."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onward.compute.tensors import is_dense
from onward.core.nested import as_tensor, children, rebuild


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _to_cuda(tensor: Tensor, device: torch.device) -> Tensor:
    """From pinned memory, on a stream of its own: the host is ahead, so it overlaps the last batch's compute."""
    pinned = tensor if tensor.is_pinned() else torch.empty_like(tensor, pin_memory=True).copy_(tensor)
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
        plain = batch.is_cpu and is_dense(batch) and not batch.requires_grad
        return _to_cuda(batch, device) if plain and device.type == "cuda" else batch.to(device)
    if type(batch) in (list, tuple):
        return type(batch)([move(item, device) for item in batch])
    if isinstance(batch, np.ndarray):
        return move(as_tensor(batch), device) if batch.dtype.kind in "biufc" else batch
    if not isinstance(batch, Mapping) and callable(getattr(batch, "to", None)):
        return batch.to(device)
    items = children(batch)
    return batch if items is None else rebuild(batch, {key: move(item, device) for key, item in items.items()})
