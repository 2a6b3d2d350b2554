"""Spreads a model's parameters over the processes, with FSDP2.

Under bf16 they are gathered in that type, while their gradients are reduced and applied in float32. Autocast alone
would cast each gathered block, and autograd would keep all those copies until the backward pass.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

from onward.base.errors import UsageError
from onward.base.nested import tensors_in
from onward.base.review import Review
from onward.compute.blocks import blocks_of, has_forward
from onward.compute.distributed.ddp import IdleRankMask, broadcast_tensors
from onward.compute.dtensor import is_sharded, mesh_of, row_placements

# Inputs are left to autocast: a waveform or a time step would not survive a cast to bf16.
_BF16_POLICY = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)

_AROUND = "_onward_review"
_SHARDED = "_onward_sharded"


def sharded(model: nn.Module, device: torch.device, shards: int, *, bf16: bool) -> "Sharded":
    """Shards the model within groups of `shards` processes, unless the user or an earlier call has sharded it."""
    if _SHARDED not in vars(model):
        by_user = any(map(is_sharded, model.parameters()))
        bf16 = bf16 and not by_user and not any(weight.dtype is torch.float64 for weight in model.parameters())
        if not by_user:
            _shard(model, device, _mesh(device, shards), bf16=bf16)
        vars(model)[_SHARDED] = Sharded(model, gathers_in_bf16=bf16)
    found: Sharded = vars(model)[_SHARDED]
    return found


def _mesh(device: torch.device, shards: int) -> Any:
    processes = dist.get_world_size()
    if processes % shards:
        fitting = ", ".join(str(number) for number in range(2, processes + 1) if processes % number == 0)
        raise UsageError(f"shard={shards} does not divide the {processes} processes; choose among {fitting}")
    if shards == processes:
        return init_device_mesh(device.type, (processes,))
    return init_device_mesh(device.type, (processes // shards, shards), mesh_dim_names=("replicate", "shard"))


def _shard(model: nn.Module, device: torch.device, mesh: Any, *, bf16: bool) -> None:
    """Shards each block, which is then gathered only while it runs.

    Parameters outside blocks, or tied across them, stay gathered.
    """
    before = dict(model.named_parameters())
    for name, parameter in before.items():
        if parameter.ndim == 0:
            raise UsageError(
                f"Compute(shard=True) cannot shard the 0-dimensional parameter {name}; give it the shape (1,)"
            )
    model._apply(lambda tensor: tensor if tensor.is_meta else tensor.cpu())  # it may be on another process's GPU
    for parameter in before.values():
        parameter.data = parameter.data.contiguous()
    broadcast_tensors(weight for weight in before.values() if not weight.is_meta)
    if bf16:
        _adapt_to_bf16(model, device)
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    units = [block for block in blocks_of(model) if _shares_nothing(block, uses)]
    for unit in (*units, model):
        held = {name: weight for name, weight in unit.named_parameters() if not is_sharded(weight)}
        _fully_shard(unit, mesh, _BF16_POLICY if bf16 else MixedPrecisionPolicy())
        for name, old in held.items():
            old.successor = unit.get_parameter(name)  # type: ignore[attr-defined]  # optimizers still hold the old one
            old.data = old.new_empty(0)  # at once, or all blocks would lie whole on the device


def _fully_shard(unit: nn.Module, mesh: Any, policy: MixedPrecisionPolicy) -> None:
    """Shards a unit, also a bare ModuleDict or ModuleList, which torch refuses for its lack of a `forward`."""
    if has_forward(unit):
        fully_shard(unit, mesh=mesh, mp_policy=policy)
        return
    unit.__class__ = stand_in = type(type(unit).__name__, (type(unit),), {"forward": None})
    fully_shard(unit, mesh=mesh, mp_policy=policy)
    delattr(stand_in, "forward")


def _shares_nothing(block: nn.Module, uses: Counter[int]) -> bool:
    own = Counter(id(weight) for _, weight in block.named_parameters(remove_duplicate=False))
    return all(uses[key] == count for key, count in own.items())


class _MaskedReduceScatter:
    """Reduces gradients as FSDP2 does, with those of an idle process as zeros."""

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
    """A model under FSDP2, whether onward or the user put it there. It lasts as long as the model.

    Attributes:
        has_replicas: Whether several groups of processes each hold the whole model (HSDP).
        order: A hash of the order in which the blocks have run. Where it differs between processes, they have
            gathered pieces of different blocks into one.
    """

    def __init__(self, model: nn.Module, *, gathers_in_bf16: bool) -> None:
        if not isinstance(model, FSDPModule):
            raise UsageError("parts of the model are sharded, but not the model itself; call fully_shard on it last")
        mesh = mesh_of(model)
        placements = {weight.placements for weight in model.parameters() if is_sharded(weight)}  # type: ignore[attr-defined]
        in_order = mesh.mesh.flatten().tolist() == list(range(dist.get_world_size()))
        if not in_order or placements != {row_placements(mesh)}:
            raise UsageError(
                "the model is sharded in a way of its own; onward needs fully_shard's default placements, on a mesh "
                "that init_device_mesh has made of all processes"
            )
        self._model: Any = model
        self.gathers_in_bf16, self.has_replicas = gathers_in_bf16, mesh.ndim > 1
        self.idle_mask, self.order = IdleRankMask(), 0
        self._has_run = False
        self._units: list[Any] = [module for module in model.modules() if isinstance(module, FSDPModule)]
        for number, unit in enumerate(self._units):
            unit.set_custom_reduce_scatter(_MaskedReduceScatter(self.idle_mask))
            if unit is not model:
                unit.register_forward_pre_hook(partial(self._note_call, number))
            # Every process must send the gradients of the same parameters, whichever its batch has used.
            if hasattr(unit, "set_reduce_scatter_unused_params"):
                unit.set_reduce_scatter_unused_params(True, recurse=False)
            else:
                _reduce_unused_parameters(unit)
        setattr(model, _AROUND, MethodType(lambda _, call: call(), model))
        register_fsdp_forward_method(model, _AROUND)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _note_call(self, number: int, *_: object) -> None:
        self.order = hash((self.order, number))

    def _fix_gradient_dtypes(self) -> None:
        """Gives frozen blocks their gradient dtypes, so that they can thaw.

        FSDP2 takes those from the parameters that are trainable at its first pass.
        """
        thawed = []
        for unit in self._units:
            inner = [module for module in unit.modules() if module is not unit and module in self._units]
            theirs = {id(parameter) for module in inner for parameter in module.parameters()}
            own = [weight for weight in unit.parameters() if id(weight) not in theirs]
            if not any(weight.requires_grad for weight in own):
                thawed += [weight.requires_grad_() for weight in own if weight.dtype is torch.float32]
        with torch.no_grad():
            getattr(self._model, _AROUND)(list)
        self.reshard()
        for weight in thawed:
            weight.requires_grad_(False)

    def reduce_across_replicas(self, now: bool) -> None:
        """Turns the reduction across replicas on or off. Only a step's last backward pass needs it."""
        if self.has_replicas:
            self._model.set_requires_all_reduce(now)

    def around(self, review: Callable[[], Review]) -> Review:
        """Runs a review as the model's forward pass, so that it may call any part, or read a parameter."""
        if self.gathers_in_bf16 and not self._has_run:
            self._fix_gradient_dtypes()
        self._has_run = True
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
        """Frees the parameters outside the blocks, which without a backward pass would stay gathered."""
        self._model.reshard()


def _reduce_unused_parameters(unit: Any) -> None:
    """Reduces unused parameters too, as `set_reduce_scatter_unused_params` does from torch 2.13 on."""
    group = unit._get_fsdp_state()._fsdp_param_group
    if group is None:
        return
    post_backward = group.post_backward

    def with_zero_gradients(*args: Any) -> None:
        for parameter in group.fsdp_params:
            gathered = getattr(parameter, "_unsharded_param", None)
            if gathered is not None and gathered.requires_grad and gathered.grad is None:
                gathered.grad = torch.zeros_like(gathered)
        post_backward(*args)

    group.post_backward = with_zero_gradients


def _adapt_to_bf16(model: nn.Module, device: torch.device) -> None:
    """Lets the model run with bf16 parameters wherever it ran with float32 ones. Call it before sharding."""
    for module in model.modules():
        own = list(module.parameters(recurse=False))
        like_a_norm = own and all(weight.ndim == 1 for weight in own) and not any(True for _ in module.children())
        if like_a_norm or isinstance(module, nn.RNNBase):
            _Float32Parameters().register(module)
    _AlwaysAutocast(device).register(model)


class _Float32Parameters:
    """Widens a layer's parameters for its forward pass.

    Norm layers and RNNs refuse bf16 parameters beside float32 inputs or statistics, even under autocast.
    """

    def __init__(self) -> None:
        self._gathered: dict[str, Any] = {}

    def register(self, module: nn.Module) -> None:
        module.register_forward_pre_hook(self._widen)
        module.register_forward_hook(self._restore, always_call=True)

    def _widen(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        others = tensors_in([*args[:1], *module._buffers.values()])
        if any(tensor.dtype is torch.float32 for tensor in others):
            self._gathered = {name: weight for name, weight in module._parameters.items() if weight is not None}
            module._parameters.update({name: weight.float() for name, weight in self._gathered.items()})

    def _restore(self, module: nn.Module, args: object, output: object) -> None:
        module._parameters.update(self._gathered)
        self._gathered = {}


class _AlwaysAutocast:
    """Enters autocast for the script's own calls of the model, which give it float32 inputs outside a review."""

    def __init__(self, device: torch.device) -> None:
        self._device_type = device.type
        self._entered: list[torch.autocast | None] = []

    def register(self, model: nn.Module) -> None:
        model.register_forward_pre_hook(self._enter)
        model.register_forward_hook(self._exit, always_call=True)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _enter(self, *_: object) -> None:
        needed = not torch.is_autocast_enabled(self._device_type)
        self._entered.append(torch.autocast(self._device_type, torch.bfloat16).__enter__() if needed else None)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _exit(self, *_: object) -> None:
        if self._entered and (autocast := self._entered.pop()) is not None:
            autocast.__exit__(None, None, None)
