"""Tensors of which each process holds some rows. Nothing here imports torch's distributed tensors needlessly.

A mesh has one dimension, over which tensors are sharded, or two: replicas, and the shards within each (HSDP).
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn


def is_sharded(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Tensor:
    """Gives this process's rows, sharing their memory."""
    rows: Tensor = tensor.detach().to_local() if is_sharded(tensor) else tensor
    return rows


def whole(tensor: Any) -> Tensor:
    """Gathers all rows. Every process must ask for them."""
    gathered: Tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
    return gathered


def mesh_of(model: nn.Module) -> Any:
    """Gives the processes that a model is sharded over, or None."""
    return next((getattr(weight, "device_mesh", None) for weight in model.parameters() if is_sharded(weight)), None)


def row_placements(mesh: Any) -> tuple[Any, ...]:
    """Gives FSDP2's placements of a parameter."""
    from torch.distributed.tensor import Replicate, Shard

    return (*[Replicate()] * (mesh.ndim - 1), Shard(0))


def own_shard(mesh: Any) -> tuple[int, int]:
    """Gives the number of this process's shard, and how many there are."""
    return mesh.get_local_rank(mesh.ndim - 1), mesh.size(mesh.ndim - 1)


def rows_of(length: int, shard: int, shards: int) -> range:
    from torch.distributed.tensor import Shard

    size, offset = Shard(0)._local_shard_size_and_offset(length, shards, shard)
    return range(offset, offset + size)


def from_rows(rows: Tensor, shape: torch.Size, mesh: Any) -> Tensor:
    from torch.distributed.tensor import DTensor

    stride = torch.empty(shape, device="meta").stride()
    rows = rows.to(mesh.device_type).contiguous()
    return DTensor.from_local(rows, mesh, row_placements(mesh), shape=shape, stride=stride)


def placed_like(value: Any, parameter: Any) -> Any:
    """Shards `value` if it is a whole tensor that goes with a sharded parameter, and otherwise gives it as it is.

    It touches only this process's rows, where `distribute_tensor` would first bring all of them to the device.
    """
    if not is_sharded(parameter) or is_sharded(value) or getattr(value, "shape", None) != parameter.shape:
        return value
    mesh = parameter.device_mesh
    own = rows_of(len(value), *own_shard(mesh))
    return from_rows(value[own.start : own.stop].clone(), value.shape, mesh)
