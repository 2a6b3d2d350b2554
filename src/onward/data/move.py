"""Brings a batch to the device, in the containers that it came in."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onward.base.host_work import Labels, sent_labels
from onward.base.nested import as_tensor, children, rebuild
from onward.compute.devices import refuse_float64
from onward.compute.host_buffers import pinned_copy
from onward.compute.tensors import is_dense

_SENT_WITH_THE_CALL = 64 << 10  # bytes; up to here, CUDA copies from ordinary memory without waiting
_WORTH_A_STREAM = 4 << 20  # below this, switching streams costs the host more than the copy costs the device
_INTEGERS = frozenset({torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8})
_NO_TENSOR = torch.empty(0)


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _to_cuda(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies without a wait. A large tensor goes on a stream of its own, where it overlaps the last batch's compute."""
    if tensor.nbytes <= _SENT_WITH_THE_CALL:
        return tensor.to(device, non_blocking=True)
    pinned = pinned_copy(tensor)
    if tensor.nbytes < _WORTH_A_STREAM:
        return pinned.to(device, non_blocking=True)
    computing, copying = torch.cuda.current_stream(device), _copy_stream(device)
    with torch.cuda.stream(copying):
        moved = pinned.to(device, non_blocking=True)
    computing.wait_stream(copying)
    moved.record_stream(computing)
    return moved


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies a tensor to the device, without a wait where CUDA allows that."""
    if tensor.device == device:
        return tensor
    if device.type != "cuda" or not tensor.is_cpu:
        refuse_float64([tensor], device, "a batch")
        return tensor.to(device)
    plain = type(tensor) is Tensor and is_dense(tensor) and not tensor.requires_grad
    return _to_cuda(tensor, device) if plain else tensor.to(device, non_blocking=True)  # `to` keeps a subclass


def move(batch: Any, device: torch.device) -> Any:
    """Moves a whole batch. Numeric NumPy arrays become tensors, and an object with a `to` method moves itself."""
    sent = sent_labels.get()
    if sent:
        sent.clear()
    return _moved(batch, device, sent)


def _moved(batch: Any, device: torch.device, sent: list[Labels] | None) -> Any:
    if isinstance(batch, Tensor):
        moved = batch if batch.device == device else send(batch, device)
        if sent is not None and batch.dtype in _INTEGERS and _has_one_for_each_sample(batch, moved):
            sent.append(Labels(moved, moved._version, batch.is_cpu and bool(batch.numpy().min() >= 0)))
        return moved
    if type(batch) in (list, tuple):
        return type(batch)([_moved(item, device, sent) for item in batch])
    if isinstance(batch, np.ndarray):
        return _moved(as_tensor(batch), device, sent) if batch.dtype.kind in "biufc" else batch
    if not isinstance(batch, Mapping) and callable(getattr(batch, "to", None)):
        if sent is not None:  # whatever labels it holds go unseen
            sent.append(Labels(_NO_TENSOR, 0, natural=False))
        moved = batch.to(device)
        return batch if moved is None else moved  # it may move itself in place
    items = children(batch)
    return batch if items is None else rebuild(batch, {key: _moved(item, device, sent) for key, item in items.items()})


def _has_one_for_each_sample(given: Tensor, moved: Tensor) -> bool:
    plain = type(given) is Tensor and is_dense(given) and not moved.is_inference()  # which would have no version
    return plain and given.ndim > 0 and 0 < len(given) == given.numel()
