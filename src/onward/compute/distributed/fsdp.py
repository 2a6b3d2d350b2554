"""Spreads a model's parameters over the processes, with FSDP2."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method

from onward.compute.distributed.ddp import IdleRankMask
from onward.compute.dtensor import mesh_of
from onward.core.errors import UsageError
from onward.core.review import Review

_AROUND = "_onward_review"


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The items of the outermost ModuleLists and Sequentials, which is where a large model repeats itself."""
    listing = isinstance(module, nn.ModuleList | nn.Sequential)
    for child in module.children():
        if listing and type(child).forward is not nn.Module.forward:
            yield child
        else:
            yield from _blocks(child)


def shard(model: nn.Module, device: torch.device) -> None:
    """Each block is gathered only while it runs. Parameters outside blocks, or tied across them, stay gathered."""
    before = dict(model.named_parameters())
    for name, parameter in before.items():
        if parameter.ndim == 0:
            raise UsageError(
                f"Compute(shard=True) cannot shard the 0-dimensional parameter {name}; give it the shape (1,)"
            )
        parameter.data = parameter.data.contiguous()
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    uses = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
    for block in list(_blocks(model)):
        own = Counter(id(each) for _, each in block.named_parameters(remove_duplicate=False))
        if own and all(uses[key] == count for key, count in own.items()):
            fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    for name, parameter in model.named_parameters():
        before[name].successor = parameter  # type: ignore[attr-defined]  # optimizers still hold the old one
        before[name].data = before[name].new_empty(0)


class _MutableReduceScatter:
    def __init__(self, idle_mask: IdleRankMask) -> None:
        self._idle_mask = idle_mask

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False) -> Any:
        if self._idle_mask.backward:
            input_tensor.zero_()
        reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        return reduce_scatter(output_tensor, input_tensor, op=op, group=group, async_op=async_op)


class Sharded:
    """A model under FSDP2, whether `shard` or the user put it there."""

    def __init__(self, model: nn.Module, idle_mask: IdleRankMask) -> None:
        if not isinstance(model, FSDPModule):
            raise UsageError("parts of the model are sharded, but not the model itself; call fully_shard on it last")
        self._model: Any = model
        mesh = mesh_of(model)
        if mesh.ndim != 1 or mesh.size() != dist.get_world_size():
            raise UsageError("the model is sharded over a mesh of its own; onward shards over all processes alike")
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.set_custom_reduce_scatter(_MutableReduceScatter(idle_mask))  # type: ignore[arg-type]
        if hasattr(model, "set_reduce_scatter_unused_params"):  # or batches that use different ones would hang
            model.set_reduce_scatter_unused_params(True)
        if not hasattr(model, _AROUND):
            setattr(model, _AROUND, MethodType(lambda _, call: call(), model))
            register_fsdp_forward_method(model, _AROUND)

    def around(self, review: Callable[[], Review]) -> Review:
        """Runs a review as the model's forward pass, so that it may call any part, or read a parameter."""
        given: list[Any] = []

        def call() -> list[Any]:
            given.append(review())
            return [getattr(given[0], "loss", None), *(getattr(given[0], "losses", None) or {}).values()]

        getattr(self._model, _AROUND)(call)
        if not torch.is_grad_enabled():
            self.reshard()
        result: Review = given.pop()
        return result

    def reshard(self) -> None:
        """Without a backward pass, the parameters outside the blocks would stay gathered."""
        self._model.reshard()
