"""Tensors of which each process holds some rows. Nothing here imports torch's distributed tensors needlessly."""

import sys
from typing import Any

import torch
from torch import Tensor, nn


def is_sharded(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Tensor:
    """This process's rows, sharing their memory."""
    rows: Tensor = tensor.detach().to_local() if is_sharded(tensor) else tensor
    return rows


def whole(tensor: Any) -> Tensor:
    """All rows. Every process must ask for them."""
    gathered: Tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
    return gathered


def mesh_of(model: nn.Module) -> Any:
    """The processes that a model is sharded over, or None."""
    return next((getattr(each, "device_mesh", None) for each in model.parameters() if is_sharded(each)), None)


def rows_of(length: int, rank: int, size: int) -> range:
    """The rows that FSDP gives to a rank."""
    each = -(-length // size)
    return range(min(rank * each, length), min((rank + 1) * each, length))


def from_rows(rows: Tensor, shape: torch.Size, mesh: Any) -> Tensor:
    from torch.distributed.tensor import DTensor, Shard

    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(rows.to(mesh.device_type).contiguous(), mesh, [Shard(0)], shape=shape, stride=stride)


def placed_like(value: Any, parameter: Any) -> Any:
    """`value`, sharded if it is a whole tensor that goes with a sharded parameter."""
    if not is_sharded(parameter) or is_sharded(value) or getattr(value, "shape", None) != parameter.shape:
        return value
    mesh = parameter.device_mesh
    own = rows_of(len(value), mesh.get_rank(), mesh.size())
    return from_rows(value[own.start : own.stop].clone(), value.shape, mesh)
