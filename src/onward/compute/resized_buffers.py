"""Buffers that a model makes or regrows as it goes, such as a table of positions or a memory bank.

A model often keeps such a buffer's length in a plain attribute, which no state dict holds. Where onward gives the
buffer another size, that attribute must follow, or the model would index past the buffer's end.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from onward.compute.tensors import copy_to, is_dense, is_same_kind, kind_of


@dataclass
class _Seen:
    """What has been seen of one buffer.

    Attributes:
        was_none: It has been None.
        lengths: By attribute and axis, up to two lengths of the buffer that the attribute has been equal to. One may
            be chance; two show that the attribute keeps the length.
    """

    was_none: bool = False
    lengths: dict[tuple[str, int], set[int]] = field(default_factory=dict)


_NO_LENGTHS = (0, 0, 0, 0)  # of a buffer that is None, along whichever axis it will grow
_seen: WeakKeyDictionary[nn.Module, dict[str, _Seen]] = WeakKeyDictionary()


def buffer_slots(model: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """Yields the key, module and name of each buffer that a state dict holds, or will hold once it is not None."""
    for path, module in model.named_modules(remove_duplicate=False):
        caches = getattr(module, "_non_persistent_buffers_set", ())
        for name, _ in module._buffers.items():
            if name not in caches:
                yield f"{path}.{name}" if path else name, module, name


def shape_of(buffer: Tensor | None) -> tuple[int, ...] | None:
    if buffer is None:
        return None
    return () if is_lazy(buffer) or buffer.is_nested else tuple(buffer.shape)


def note_sizes(model: nn.Module) -> None:
    """Notes which attributes are equal to a length of their module's buffers now."""
    for _, module, name in buffer_slots(model):
        seen = _seen.setdefault(module, {}).setdefault(name, _Seen())
        shape = shape_of(module._buffers[name])
        seen.was_none |= shape is None
        numbers = [(attribute, value) for attribute, value in vars(module).items() if type(value) is int]
        for attribute, value in numbers:
            for axis, length in enumerate(_NO_LENGTHS if shape is None else shape):
                if value == length and len(lengths := seen.lengths.setdefault((attribute, axis), set())) < 2:
                    lengths.add(length)


def may_be_none(module: nn.Module, name: str) -> bool:
    """Whether the model makes this buffer only once it needs it. A norm layer without statistics never does."""
    return _seen[module][name].was_none and not isinstance(module, nn.modules.batchnorm._NormBase)


def make_room(module: nn.Module, name: str, value: Tensor | None, device: torch.device) -> None:
    """Gives a buffer the size of the value that is about to be loaded into it. `device` is for one that is None."""
    buffer = module._buffers[name]
    before, after = shape_of(buffer), shape_of(value)
    if buffer is None or value is None:
        module._buffers[name] = copy_to(device, value)
    elif is_lazy(buffer) or (before == after and not buffer.is_nested):
        return
    elif is_dense(value) and kind_of(buffer) in ("dense", "subclass"):
        buffer.data = torch.empty_like(value, device=buffer.device)
    elif is_same_kind(buffer, value):
        module._buffers[name] = copy_to(buffer.device, value)
    for (attribute, axis), lengths in _seen[module][name].lengths.items():
        if len(lengths) > 1 and vars(module).get(attribute) == _length(before, axis):
            setattr(module, attribute, _length(after, axis))


def _length(shape: tuple[int, ...] | None, axis: int) -> int:
    return shape[axis] if shape is not None and axis < len(shape) else 0


class SavedAttributes:
    """The plain attributes and the caches of a model's modules, to be put back along with a resized buffer."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._saved = {module: (vars(module).copy(), dict(module._buffers.items())) for module in modules}

    def restore(self, owner: nn.Module, before: tuple[int, ...] | None, now: tuple[int, ...] | None) -> None:
        """Restores the module that owns the buffer, and in the others each number that has followed its length."""
        attributes, buffers = self._saved[owner]
        vars(owner).update({name: value for name, value in attributes.items() if _is_plain(name, value)})
        for name, buffer in buffers.items():
            owner._buffers[name] = buffer
        lengths = zip(before or _NO_LENGTHS, now or _NO_LENGTHS, strict=False)
        changes = [pair for pair in lengths if pair[0] != pair[1]]
        for module, (attributes, _) in self._saved.items():
            vars(module).update(_followers(attributes, vars(module), changes))


def _is_plain(name: str, value: Any) -> bool:
    return name != "training" and isinstance(value, int | float | tuple | Tensor | None)


def _followers(before: Mapping[str, Any], now: Mapping[str, Any], changes: list[tuple[int, int]]) -> dict[str, int]:
    numbers = {name: value for name, value in before.items() if type(value) is int and type(now.get(name)) is int}
    return {name: value for name, value in numbers.items() if (value, now[name]) in changes}
