"""Keeps the copies of a model alike by broadcast: its first weights, and its buffers."""

import zlib
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn

from onward.compute.distributed.world import current_world
from onward.compute.resized_buffers import shape_of
from onward.compute.tensors import copy_to, dense_parts, form_of, is_dense, overwrite
from onward.compute.weights import state_buffers

_BROADCAST_BYTES = 2**26
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)


def broadcast_tensors(tensors: Iterable[Tensor]) -> None:
    listed = list(tensors)
    dense = [tensor for tensor in listed if is_dense(tensor)]
    others = [tensor for tensor in listed if not is_dense(tensor)]
    if others and not _are_alike_everywhere(others):
        for tensor in others:
            overwrite(tensor, _of_main_process(tensor))
        others = []
    _broadcast_parts([*dense, *others])


def digest_of_resizable_buffers(model: nn.Module) -> int:
    """Gives a digest of the buffers' shapes and types, or 0 if there are none but those of norm layers."""
    return _digest([buffer for module, _, buffer in state_buffers(model) if type(module) not in _NORMS])


def broadcast_buffers(model: nn.Module, *, known_alike: bool = False) -> None:
    """Copies the main process's buffers to all. One may have grown, unless their forms are `known_alike`."""
    if not (held := list(state_buffers(model))):
        return
    if not known_alike and not _are_alike_everywhere([buffer for _, _, buffer in held]):
        shapes = current_world().broadcast([shape_of(buffer) for _, _, buffer in held])
        for (module, name, buffer), shape in zip(held, shapes, strict=True):
            if not is_dense(buffer):
                module._buffers[name] = copy_to(buffer.device, _of_main_process(buffer))
            elif buffer.shape != shape:
                module._buffers[name] = buffer.new_empty(shape or ())
        held = list(state_buffers(model))
    _broadcast_parts([buffer for _, _, buffer in held])


def _are_alike_everywhere(tensors: list[Tensor]) -> bool:
    """Whether they differ between the processes in nothing but the values of their dense parts."""
    return len(set(current_world().all_gather(_digest(tensors)))) == 1


def _digest(tensors: list[Tensor]) -> int:
    return zlib.crc32("".join(repr(form_of(tensor)) for tensor in tensors).encode())


def _of_main_process(tensor: Tensor) -> Tensor:
    copied: Tensor = current_world().broadcast(copy_to("cpu", tensor))
    return copied


def _broadcast_parts(tensors: list[Tensor]) -> None:
    """Broadcasts the tensors' dense parts.

    What is on the host goes over gloo, which a group that the user has made may lack. gloo knows no 8-bit floats.
    """
    parts = [part.detach() for tensor in tensors for part in dense_parts(tensor)]
    parts = [part.view(torch.uint8) if part.is_floating_point() and part.itemsize == 1 else part for part in parts]
    for on_host, group in ((True, current_world().group), (False, dist.group.WORLD)):
        if some := [part for part in parts if part.is_cpu == on_host]:
            dist._broadcast_coalesced(group, some, _BROADCAST_BYTES, 0)  # type: ignore[attr-defined, arg-type]


class IdleRankMask:
    """Marks a process that has no batch that counts, but must run the forward and backward passes, which communicate.

    Attributes:
        forward: Its batch is another process's, and is to add nothing to shared statistics.
        backward: Its gradients, which may be NaN, are to count as zero.
    """

    forward = backward = False
