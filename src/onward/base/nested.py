"""Walks over batches, outputs and carried state, whatever containers they come in."""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from numbers import Number
from pathlib import PurePath
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch import Tensor


def is_readable(value: object) -> bool:
    """Tells whether one may look at an object. Even `isinstance` raises for a proxy that is dead or not yet bound."""
    try:
        return issubclass(type(value), Tensor) or not isinstance(value, Tensor)  # torch takes no proxy of a tensor
    except Exception:
        return False


def vars_of(value: object) -> Mapping[str, Any]:
    """Gives an object's `__dict__`, or an empty mapping. Without one, its `__getattr__` may raise anything."""
    try:
        return vars(value)
    except Exception:
        return MappingProxyType({})


def is_record(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def is_array(value: object) -> bool:
    return isinstance(value, Tensor | np.ndarray)


def as_tensor(values: Any) -> Tensor:
    """Converts as `torch.as_tensor` does, also a NumPy array that is flipped, read-only or of the other byte order."""
    if isinstance(values, np.ndarray):
        usable = values.flags.writeable and values.dtype.isnative and min(values.strides, default=0) >= 0
        values = values if usable else values.astype(values.dtype.newbyteorder("="))
    return torch.as_tensor(values)


def is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def subclasses_of(base: type) -> list[type]:
    """Lists every loaded class that derives from `base`. Those of one parent come in the order of their definition."""
    found: dict[int, type] = {}
    queue = [base]
    while queue:
        derived: list[type] = type.__subclasses__(queue.pop())
        for kind in derived:
            if id(kind) not in found:
                found[id(kind)] = kind
                queue.append(kind)
    return list(found.values())


def children(tree: Any) -> dict[Any, Any] | None:
    """Gives a container's items by key, field name or position; None for anything else."""
    if isinstance(tree, Mapping):
        return dict(tree)
    if isinstance(tree, list | tuple):
        return dict(zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True))
    if is_record(tree):
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    return None


def rebuild(like: Any, items: dict[Any, Any]) -> Any:
    """Builds a container of the same type as `like`, holding `items`."""
    if type(like) is dict:
        return items
    if isinstance(like, MutableMapping):
        twin = _independent_copy(like)
        for key, value in items.items():
            twin[key] = value
        return twin
    if isinstance(like, Mapping):
        return type(like)(items)  # type: ignore[call-arg]
    if isinstance(like, list | tuple):
        return getattr(like, "_make", type(like))(list(items.values()))
    twin = copy.copy(like)
    for name, value in items.items():
        object.__setattr__(twin, name, value)  # frozen dataclasses too
    return twin


def _independent_copy(mapping: MutableMapping[Any, Any]) -> MutableMapping[Any, Any]:
    """Copies a mapping so that setting an item does not reach the original, as it would through a dict inside."""
    twin, attributes = copy.copy(mapping), getattr(mapping, "__dict__", None)
    if attributes is mapping:  # its items are its attributes
        twin.__dict__ = twin  # type: ignore[assignment]
    elif attributes and not (isinstance(mapping, dict) or hasattr(type(mapping), "__copy__")):
        vars(twin).update({name: copy.copy(held) for name, held in attributes.items() if isinstance(held, dict)})
    return twin


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Applies `function` to everything in `tree` that is not a container."""
    items = None if isinstance(tree, Tensor) else children(tree)
    if items is None:
        return function(tree)
    return rebuild(tree, {key: map_leaves(function, item) for key, item in items.items()})


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, tree)


def leaves(tree: Any) -> Iterator[Any]:
    items = None if isinstance(tree, Tensor) else children(tree)
    if items is None:
        yield tree
    else:
        for item in items.values():
            yield from leaves(item)


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def equal(first: Any, second: Any) -> bool:
    """Whether two trees hold the same values."""
    if is_array(first) or is_array(second):
        same_form = type(first) is type(second) and first.shape == second.shape
        return same_form and bool((first == second).all())
    if type(first) is list and type(second) is list and set(map(type, first)) <= {int}:
        return first == second  # a million indices, without a walk
    ours, theirs = children(first), children(second)
    if ours is None or theirs is None:
        return bool(first == second)
    return ours.keys() == theirs.keys() and all(equal(item, theirs[key]) for key, item in ours.items())


def is_opaque(value: object) -> bool:
    """Whether this leaf is of a class of the user's, which may hold any number of samples."""
    return not (is_array(value) or isinstance(value, str | bytes | Number | np.generic | PurePath | None))


def is_plain(tree: Any) -> bool:
    """Whether it holds nothing of a class of the user's."""
    return not any(is_opaque(leaf) and not isinstance(leaf, set | deque) for leaf in leaves(tree))


def take_rows(batch: Any, rows: slice | list[int], sample_axis: Callable[[Any], int | None]) -> Any:
    """Gives the batch with only these samples.

    `sample_axis` is asked about each part of the batch, from the outside in. It gives the axis along which an array or
    a list holds the samples, or None for a container to look into and for a value that all samples share.
    """
    axis = sample_axis(batch)
    if axis == 0:
        is_listed = isinstance(rows, list) and isinstance(batch, list | tuple)
        return type(batch)(batch[row] for row in rows) if is_listed else batch[rows]  # type: ignore[union-attr]
    if axis is not None:
        return batch[(slice(None),) * axis + (rows,)]
    items = children(batch)
    if items is None:
        return batch
    return rebuild(batch, {key: take_rows(item, rows, sample_axis) for key, item in items.items()})
