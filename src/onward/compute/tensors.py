"""Copies and compares tensors of any kind, through the dense tensors that they are made of.

A subclass may implement next to no operators, and those that it has need not be exact: torchao's NF4 quantises again
in `clone`. So nothing here calls one, and a tensor is taken apart as `torch.save` does it, by its attributes.
"""

import copy
from collections.abc import Callable, Mapping
from types import MemberDescriptorType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from onward.base.errors import UsageError
from onward.base.nested import equal, map_leaves, map_tensors, tensors_in
from onward.compute.dtensor import is_sharded, local, whole

# What torch itself notes on a tensor: that it is a parameter or a buffer, and the caches of its compiler.
_TORCHS_ATTRIBUTES = ("_is_param", "_is_buffer", "_dynamo_", "_has_dynamo_", "_sym_")
_COMPRESSED = (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
_SPARSE_KINDS = {torch.sparse_coo: "coo", **dict.fromkeys(_COMPRESSED, "compressed")}


def is_wrapper(tensor: Tensor) -> bool:
    """Whether it is of a subclass that has no memory of its own, and keeps other tensors in attributes."""
    if type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ or is_sharded(tensor):
        return False
    with torch._C.DisableTorchFunctionSubclass():
        return not tensor.is_nested and tensor.data_ptr() == 0


def kind_of(tensor: Tensor) -> str:
    """Gives one of "dense", "wrapper", "subclass", "coo", "compressed", "jagged", "nested" and "quantized".

    Parameters and sharded tensors count as dense, since torch's operators are exact on them.
    """
    if type(tensor) not in (Tensor, nn.Parameter):
        if is_lazy(tensor) or is_sharded(tensor):
            return "dense"
        if is_wrapper(tensor):
            return "wrapper"
        if not issubclass(type(tensor), nn.Parameter) and not type(tensor).__module__.startswith("torch.nested"):
            return "subclass"
    if tensor.is_nested:
        return "jagged" if tensor.layout == torch.jagged else "nested"
    return "quantized" if tensor.is_quantized else _SPARSE_KINDS.get(tensor.layout, "dense")


def is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and kind_of(value) == "dense"


def is_arithmetic(parameter: Tensor) -> bool:
    """Whether one can compute with its values one by one. A quantised or sparse weight has hardly any operator."""
    return kind_of(parameter) in ("dense", "subclass")


def require_arithmetic(parameters: Mapping[str, Tensor], who: str, way_out: str) -> None:
    for name, parameter in parameters.items():
        if not is_arithmetic(parameter):
            raise UsageError(f"{who} cannot work on {name}, which is {kind_in_words(parameter)}; {way_out}")


def kind_in_words(tensor: Tensor) -> str:
    kind = kind_of(tensor)
    if kind in ("wrapper", "subclass"):
        return f"a {type(tensor).__name__}"
    return "a sparse tensor" if kind in ("coo", "compressed") else f"a {kind} tensor"


def attributes_of(holder: object) -> dict[str, Any]:
    """Gives what is in an object's `__dict__` and its slots."""
    state: Any = object.__getstate__(holder)
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    return {**(attributes or {}), **slots}


def take_apart(tensor: Tensor) -> dict[str, Any]:
    """Gives the tensors and plain values that `put_together` needs to make a tensor again that is not dense."""
    kind = kind_of(tensor)
    if kind in ("wrapper", "subclass"):
        return _subclass_apart(tensor, kind)
    source: Any = tensor.detach()
    if kind == "coo":
        coalesced = source.is_coalesced()
        return {"indices": source._indices(), "values": source._values(), "shape": source.shape, "coalesced": coalesced}
    if kind == "compressed":
        by_rows = source.layout in (torch.sparse_csr, torch.sparse_bsr)
        return {
            "compressed": source.crow_indices() if by_rows else source.ccol_indices(),
            "plain": source.col_indices() if by_rows else source.row_indices(),
            "values": source.values(),
            "shape": source.shape,
            "layout": source.layout,
        }
    if kind == "jagged":
        offsets, lengths = source.offsets(), source.lengths()
        return {"values": source.values(), "offsets": offsets, "lengths": lengths, "jagged_dim": source._ragged_idx}
    if kind == "nested":
        return {"tensors": list(source.unbind()), "dtype": source.dtype}
    if source.qscheme() == torch.per_tensor_affine:
        return {"codes": source.int_repr(), "scale": source.q_scale(), "zero_point": source.q_zero_point()}
    return {
        "codes": source.int_repr(),
        "scale": source.q_per_channel_scales(),
        "zero_point": source.q_per_channel_zero_points(),
        "axis": source.q_per_channel_axis(),
    }


def _subclass_apart(tensor: Tensor, kind: str) -> dict[str, Any]:
    attributes = {key: value for key, value in attributes_of(tensor).items() if not key.startswith(_TORCHS_ATTRIBUTES)}
    parts: dict[str, Any] = {"class": type(tensor), "attributes": attributes}
    with torch._C.DisableTorchFunctionSubclass():
        if kind == "subclass":
            with torch._C._DisableTorchDispatch():
                return parts | {"data": Tensor.detach(tensor)}
        return parts | {"shape": tensor.shape, "stride": tensor.stride(), "dtype": tensor.dtype}


def put_together(kind: str, parts: dict[str, Any]) -> Tensor:
    """Undoes `take_apart`. It calls nothing of a subclass, not even its constructor."""
    if kind == "coo":
        return torch.sparse_coo_tensor(
            parts["indices"], parts["values"], parts["shape"], is_coalesced=parts["coalesced"], check_invariants=True
        )
    if kind == "compressed":
        compressed, plain, values = (parts[name].contiguous() for name in ("compressed", "plain", "values"))
        return torch.sparse_compressed_tensor(
            compressed, plain, values, parts["shape"], layout=parts["layout"], check_invariants=True
        )
    if kind == "jagged":
        return torch.nested.nested_tensor_from_jagged(**parts)
    if kind == "nested":
        return torch.nested.nested_tensor(parts["tensors"], dtype=parts["dtype"])
    if kind == "quantized":
        if "axis" not in parts:
            return torch._make_per_tensor_quantized_tensor(parts["codes"], parts["scale"], parts["zero_point"])
        return torch._make_per_channel_quantized_tensor(
            parts["codes"], parts["scale"], parts["zero_point"], parts["axis"]
        )
    if kind == "subclass":
        tensor: Tensor = parts["data"].as_subclass(parts["class"])
    else:
        devices = [part.device for inner in tensors_in(parts) for part in dense_parts(inner) if not part.is_cpu]
        device = devices[0] if devices else torch.device("cpu")
        tensor = Tensor._make_wrapper_subclass(
            parts["class"], parts["shape"], parts["stride"], dtype=parts["dtype"], device=device
        )
    for name, value in parts["attributes"].items():
        _set_attribute(tensor, name, value)
    return tensor


def _set_attribute(tensor: Tensor, name: str, value: Any) -> None:
    if isinstance(getattr(type(tensor), name, None), MemberDescriptorType):  # a slot
        object.__setattr__(tensor, name, value)
    else:
        vars(tensor)[name] = value


def dense_parts(tensor: Tensor) -> list[Tensor]:
    """Gives the dense tensors that hold its values, not copied. A dense tensor is its own only part."""
    if kind_of(tensor) == "dense":
        return [tensor]
    return [part for inner in tensors_in(take_apart(tensor)) for part in dense_parts(inner)]


def map_dense(function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """Gives a tensor of the same kind, made of `function` of each dense part."""
    kind = kind_of(tensor)
    if kind == "dense":
        return function(tensor)
    return put_together(kind, map_tensors(lambda inner: map_dense(function, inner), take_apart(tensor)))


def exact_copy(tree: Any) -> Any:
    """Gives a deep copy of a tensor or of nested state, cut off from autograd."""
    if type(tree) is Tensor and is_dense(tree):  # under Skip, each buffer is copied at every step
        return tree.detach().clone()
    return _copied(tree, lambda part: part.detach().clone())


def _copied(tree: Any, copy_part: Callable[[Tensor], Tensor]) -> Any:
    def copied(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return copy.deepcopy(leaf)
        if is_lazy(leaf):
            return leaf
        twin = map_dense(copy_part, leaf)
        return nn.Parameter(twin, leaf.requires_grad) if type(leaf) is nn.Parameter and is_dense(leaf) else twin

    return map_leaves(copied, tree)


def contiguous(value: Any) -> Any:
    """Gives a dense tensor in the usual order of memory. Anything else stays as it is."""
    return value.contiguous() if is_dense(value) else value


def same_values(first: Tensor, second: Tensor) -> bool:
    """Whether they are of one kind and hold the same. Of sharded tensors, this process's rows are compared."""
    if kind_of(first) != kind_of(second):
        return False
    if kind_of(first) != "dense":
        pairs = zip(dense_parts(first), dense_parts(second), strict=True)
        return equal(form_of(first), form_of(second)) and all(same_values(*pair) for pair in pairs)
    first, second = local(first), local(second)
    if first.itemsize == 1 and first.dtype == second.dtype:  # most 8-bit floats have no comparison
        first, second = first.view(torch.uint8), second.view(torch.uint8)
    return torch.equal(first, second.to(first.device))


def form_of(tensor: Tensor) -> Any:
    """Gives all about a tensor but for the values in its dense parts.

    A class counts by name, as it may be defined again.
    """
    if kind_of(tensor) == "dense":
        return [tuple(tensor.shape), tensor.dtype]
    parts = take_apart(tensor)
    if "class" in parts:
        parts["class"] = parts["class"].__qualname__
    return map_tensors(form_of, parts)


def _sizes(tensor: Tensor) -> list[Any]:
    return [form_of(part) for part in dense_parts(tensor)]


def is_same_kind(first: Tensor, second: Tensor) -> bool:
    kind = kind_of(first)
    if kind in ("wrapper", "subclass") and type(first).__qualname__ != type(second).__qualname__:
        return False
    return kind == kind_of(second) and first.layout == second.layout


@torch.no_grad()
def overwrite(target: Tensor, source: Tensor) -> bool:
    """Makes `target` hold exactly what `source` holds, in place. Gives False where that cannot be done."""
    kind = kind_of(target)
    if not is_same_kind(target, source) or kind in ("nested", "jagged") or target.shape != source.shape:
        return False
    if kind in ("wrapper", "subclass"):
        own, given = take_apart(target), take_apart(source)
        if kind == "subclass" and not overwrite(own["data"], given["data"]):
            return False
        for name, value in given["attributes"].items():
            held = own["attributes"].get(name)
            fits = isinstance(held, Tensor) and isinstance(value, Tensor) and held.dtype == value.dtype
            if not (fits and overwrite(held, value)):
                _set_attribute(target, name, copy_to(target.device, value))
        return True
    if kind == "compressed":
        target.resize_as_sparse_(source)  # the number of values may differ
    target.copy_(source)
    return True


def copy_to(device: torch.device | str, tree: Any) -> Any:
    """Makes an `exact_copy` with every tensor on this device."""
    return _copied(tree, lambda part: part.detach().to(device, copy=True))


def load_tensor(target: Tensor, source: Tensor) -> None:
    """Copies as `load_state_dict` does, but exactly, and also where a subclass has no `copy_`."""
    if is_wrapper(target) and is_same_kind(target, source) and not equal(form_of(target), form_of(source)):
        try:
            target.copy_(source)  # its class may convert from another block size, or refuse other settings
        except (NotImplementedError, TypeError):
            pass
        else:
            if _sizes(target) != _sizes(source):
                return
    if not overwrite(target, source):
        target.copy_(source)


def count_non_zero(tensor: Tensor) -> int:
    """Counts the values that are not zero.

    All of a wrapper's count, since only its class knows which codes stand for zero.
    """
    kind = kind_of(tensor)
    if kind in ("coo", "compressed"):
        return int(take_apart(tensor)["values"].count_nonzero())
    if kind in ("dense", "subclass") and not (tensor.is_floating_point() and tensor.itemsize == 1):
        return int(whole(tensor.detach()).count_nonzero())
    return tensor.numel()


def same_tensors(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Tells whether each tensor of the first has its like in the second."""
    pairs = [(value, second.get(key)) for key, value in first.items() if isinstance(value, Tensor)]
    return all(isinstance(other, Tensor) and same_values(value, other) for value, other in pairs)
