"""A model that was built on the meta device: it gets memory once it is sharded, and values after that.

New memory is filled with a mark. What still bears the mark once a checkpoint or `start_from` has been loaded gets the
model's own initialisation, and what bears it even then is refused.
"""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from onward.base.errors import UsageError, listed
from onward.base.seeding import derive, preserved_randomness, reseed
from onward.compute.blocks import blocks_of
from onward.compute.distributed.world import current_world
from onward.compute.dtensor import local, placed_like
from onward.compute.resized_buffers import buffer_slots
from onward.compute.tensors import is_dense, kind_in_words

# For each model that waits for values: its tensors' names, with the number of times that its constructor wrote to each.
_waiting: WeakKeyDictionary[nn.Module, dict[str, int]] = WeakKeyDictionary()


def _named_tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict((*model.named_parameters(), *model.named_buffers()))


def _without_values(model: nn.Module) -> dict[str, Tensor]:
    """Gives the meta tensors by name, but for what Accelerate has offloaded, which its hooks bring in each pass."""
    hooks = (vars(module).get("_hf_hook") for module in model.modules())
    if any(getattr(link, "offload", False) for hook in hooks for link in getattr(hook, "hooks", [hook])):
        return {}
    return {name: tensor for name, tensor in _named_tensors(model).items() if tensor.is_meta}


def note_meta_tensors(model: nn.Module) -> None:
    """Notes which tensors wait for values. Call it before sharding, which replaces the parameters."""
    found = _without_values(model)
    for name, tensor in found.items():
        if not is_dense(tensor):
            raise UsageError(f"{name} is {kind_in_words(tensor)} on the meta device; build that part on the CPU")
    if found:
        _waiting[model] = {name: tensor._version for name, tensor in found.items()} | _waiting.get(model, {})


def waits_for_values(model: nn.Module) -> bool:
    return model in _waiting


@torch.no_grad()
def allocate(model: nn.Module, device: torch.device | str) -> None:
    """Gives memory to what is on the meta device. Unlike after `to_empty`, ties and the optimizers' references hold."""
    note_meta_tensors(model)
    meta = list(_without_values(model).values())
    if not meta:
        return
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module._flat_weight_refs = []  # a tensor with weak references cannot be swapped
    for old in meta:
        new = torch.empty_like(old, device=device)
        _bytes_of(new).fill_(_mark(new))
        new = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
        vars(new).update(vars(old))
        torch.utils.swap_tensors(old, new)
    model._apply(lambda tensor: tensor)  # after which FSDP2 and RNNs look up their tensors again


def _mark(tensor: Tensor) -> int:
    """Gives a byte that makes a NaN of any float, and an unlikely number of any integer."""
    return 0xFF if tensor.is_floating_point() or tensor.is_complex() else 0xA5


def _bytes_of(tensor: Tensor) -> Tensor:
    """Gives the bytes of this process's rows, in the order of memory."""
    rows = local(tensor).detach()
    return rows.as_strided((rows.numel(),), (1,)).view(torch.uint8)


def _is_marked(tensor: Tensor) -> bool:
    content, mark = _bytes_of(tensor), _mark(tensor)
    return len(content) > 0 and bool(content[0] == mark) and bool(content.min() == content.max())


@torch.no_grad()
def initialise(model: nn.Module, seed: int) -> None:
    """Fills what nothing has been loaded into. The values depend on the seed alone, and not on the processes.

    Each process initialises one whole block at a time on the CPU, and keeps its own rows.
    """
    if model not in _waiting:
        return
    tensors, writes = _named_tensors(model), _waiting[model]
    writes = {name: count for name, count in writes.items() if name in tensors}
    marked = set().union(*current_world().all_gather([name for name in writes if _is_marked(tensors[name])]))
    unfilled, differing = [], []
    with preserved_randomness():
        for number, group in enumerate(_groups(model, {name: tensors[name] for name in writes})):
            if marked.isdisjoint(group):
                continue
            reseed(derive(seed, "initialise", number))
            for name, (value, own_writes) in _initialised(model, group).items():
                if name not in marked:
                    continue
                if value.is_meta or _is_marked(value) or (value.is_floating_point() and value.isnan().any()):
                    unfilled.append(name)
                elif own_writes is not None and own_writes < writes[name]:
                    differing.append(name)
                else:
                    tensors[name].copy_(placed_like(value, tensors[name]))
    if unfilled := [*unfilled, *_meta_attributes(model)]:
        raise UsageError(
            f"the model was built on the meta device, and nothing gives values to {listed(unfilled, 5)}. Set them in a "
            "reset_parameters() or init_weights() method, build them on the CPU, or load them with start_from"
        )
    if differing:
        raise UsageError(
            f"on the meta device, what the constructor or the script did to {listed(differing, 5)} is lost. Move that "
            "code into a reset_parameters() or init_weights() method, and leave it to onward to call that; or build "
            "the model on the CPU"
        )
    del _waiting[model]


def _groups(model: nn.Module, tensors: dict[str, Tensor]) -> list[dict[str, Tensor]]:
    """Groups the tensors: the buffers that no checkpoint holds, and so every start must fill; each block; the rest."""
    stored = {id(module._buffers[name]) for _, module, name in buffer_slots(model)}
    members = [{id(tensor) for tensor in model.buffers()} - stored]
    members += [set(map(id, _named_tensors(module).values())) for module in (*blocks_of(model), model)]
    groups, left = [], dict(tensors)
    for identities in members:
        groups.append({name: left.pop(name) for name in list(left) if id(left[name]) in identities})
    return groups


def _initialised(model: nn.Module, group: Mapping[str, Tensor]) -> dict[str, tuple[Tensor, int | None]]:
    """Gives the group's values, and for a parameter that was filled in place, in how many writes."""
    blanks = {}
    for tensor in group.values():
        blanks[id(tensor)] = blank = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        _bytes_of(blank).fill_(_mark(blank))
    holders = {module for module in model.modules() if any(id(tensor) in blanks for _, tensor in _own_tensors(module))}
    with _substituted(model, blanks):
        before = {name: _tensor_at(model, name) for name in group}
        versions = {name: tensor._version for name, tensor in before.items()}
        for initialiser in _initialisers_of(model, holders):
            initialiser()
        after = {name: _tensor_at(model, name) for name in group}
    in_place = [name for name, tensor in after.items() if tensor is before[name] and isinstance(tensor, nn.Parameter)]
    writes = {name: after[name]._version - versions[name] for name in in_place}
    return {name: (tensor.detach(), writes.get(name)) for name, tensor in after.items()}


def _own_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    slots = (*module._parameters.items(), *module._buffers.items())
    return [(name, tensor) for name, tensor in slots if tensor is not None]


def _tensor_at(model: nn.Module, name: str) -> Tensor:
    path, _, attribute = name.rpartition(".")
    tensor: Tensor = getattr(model.get_submodule(path), attribute)
    return tensor


@contextmanager
def _substituted(model: nn.Module, blanks: Mapping[int, Tensor]) -> Iterator[None]:
    """Makes the model whole and plain for a while: it holds the blanks, and in place of all else, meta tensors."""
    slots = [(module, name, tensor) for module in model.modules() for name, tensor in _own_tensors(module)]
    twins: dict[int, Tensor] = {}
    for _, _, tensor in slots:
        twin = blanks.get(id(tensor), torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
        twins[id(tensor)] = nn.Parameter(twin, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else twin
    try:
        for module, name, tensor in slots:
            setattr(module, name, twins[id(tensor)])
        yield
    finally:
        for module, name, tensor in slots:
            setattr(module, name, tensor)


def _meta_attributes(model: nn.Module) -> list[str]:
    """Tensors that are neither parameters nor buffers. One with a history is computed anew in each forward pass."""
    return [
        f"{path}.{name}".lstrip(".")
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, Tensor) and value.is_meta and value.grad_fn is None
    ]


def _initialisers_of(model: nn.Module, holders: Collection[nn.Module]) -> Iterator[Callable[[], object]]:
    """Yields the initialisers that may reach these modules' tensors, by the conventions of torch and its libraries.

    Children come first, as in constructors.
    """
    modules = [(module, owner) for module, owner in _children_first(model, None) if _reaches(module, holders)]
    for module, _ in modules:
        if reset := _method(module, "reset_parameters") or _method(module, "_reset_parameters"):
            yield reset
    for module, owner in modules:
        if owner is not None:
            yield partial(owner._init_weights, module)
        if own := _whole_model_initialiser(module):
            yield own
    for module, _ in modules:
        if hasattr(type(module), "reset_lora_parameters"):  # peft's layers, which must begin by adding nothing
            layer: Any = module
            yield from (partial(layer.reset_lora_parameters, adapter, True) for adapter in layer.r)


def _children_first(module: nn.Module, owner: Any) -> Iterator[tuple[nn.Module, Any]]:
    """Yields each module, with the nearest one around it whose `_init_weights(module)` is to be applied to it."""
    if _method(module, "_init_weights", arguments=1) and not _whole_model_initialiser(module):
        owner = module
    for child in module.children():
        yield from _children_first(child, owner)
    yield module, owner


def _reaches(module: nn.Module, holders: Collection[nn.Module]) -> bool:
    return any(inner in holders for inner in module.modules())


def _whole_model_initialiser(module: nn.Module) -> Any:
    if hasattr(type(module), "_initialize_weights") and hasattr(type(module), "post_init"):
        return None  # transformers' own init_weights skips each module that it has met before
    return _method(module, "init_weights") or _method(module, "_init_weights")


def _method(module: nn.Module, name: str, arguments: int = 0) -> Any:
    """Gives the method if the module's class has it, and it can be called so.

    A wrapper may pass on any attribute of what it wraps.
    """
    if not callable(getattr(type(module), name, None)):
        return None
    method = getattr(module, name)
    try:
        inspect.signature(method).bind(*[None] * arguments)
    except TypeError:
        return None
    return method
