"""The state that a module keeps outside its `state_dict`: counters, lists of outputs, the states of torchmetrics."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from functools import partial, reduce
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import Dataset

from onward.objects.tables import ABSENT, Registered, Table, attribute_tables, set_attribute
from onward.objects.user_code import UserCode
from onward.objects.walker import Slot, Walker

_SCALARS = (bool, int, float, str, type(None))
_SEQUENCES, _DICTS = (list, tuple, deque), (dict, OrderedDict, defaultdict)
_MOST_COMPARED_BYTES = 2**20  # a larger array counts as changed only once it is replaced
# What torch, Lightning and torchmetrics keep for themselves.
_INTERNAL = {*vars(nn.Module()), "_trainer", "_hparams", "_hparams_initial", "_defaults", "_reductions", "_persistent"}

Place = tuple[Any, str]  # an object, and the name of its attribute


def _is_storable(value: Any) -> bool:
    if type(value) in _SEQUENCES:
        return all(map(_is_storable, value))
    if type(value) in _DICTS:
        return all(type(key) in _SCALARS and _is_storable(item) for key, item in value.items())
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf" and not isinstance(value, np.memmap)
    return type(value) in (*_SCALARS, Tensor)


def mapped(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Copies a storable value's containers, with the function's result in place of each tensor."""
    if type(value) in _DICTS:
        result = copy(value)
        result.update({key: mapped(function, item) for key, item in value.items()})
        return result
    if type(value) in _SEQUENCES:
        items = [mapped(function, item) for item in value]
        return deque(items, value.maxlen) if type(value) is deque else type(value)(items)
    return function(value) if isinstance(value, Tensor) else value


class _Identity:
    """Compares by identity, and keeps its object alive so that no other can take its address."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def _mark(value: Any) -> Any:
    """Returns something that stays equal for as long as a storable value is unchanged. It copies no tensor."""
    if type(value) in _DICTS:
        return {key: _mark(item) for key, item in value.items()}
    if type(value) in _SEQUENCES:
        return [_mark(item) for item in value]
    if isinstance(value, Tensor):
        return _Identity(value), 0 if value.is_inference() else value._version
    if isinstance(value, np.ndarray):
        return value.tobytes() if value.nbytes < _MOST_COMPARED_BYTES else _Identity(value)
    return value


def scalars_of(holder: Any) -> dict[str, Any]:
    return {name: value for name, value in getattr(holder, "__dict__", {}).items() if type(value) in _SCALARS}


class Attributes:
    """The plain attributes of a module, of its submodules, and of the objects of the user's own classes in those.

    Only what training has changed is saved, so that a restart takes all else from the constructor.

    Args:
        data: Datasets and the like, by name. Only their numbers and text count, not what they hold or have cached.
    """

    def __init__(self, module: nn.Module, data: Mapping[str, Any]) -> None:
        self._module, self._data = module, data
        self._code = UserCode([module])
        self._at_start: dict[str, Any] | None = None

    def _walk(self) -> Iterator[Slot]:
        return Walker(self._enter).walk(self._module.named_modules())

    def _enter(self, slot: Slot) -> list[Table]:
        value = slot.value
        is_own = self._code.owns(type(value)) and not isinstance(value, type | Tensor | nn.Module | Dataset)
        return attribute_tables(value) if slot.parent is None or is_own else []

    def _places(self) -> Iterator[tuple[str, Place, Any]]:
        """Yields each attribute that can be stored, after its key in a checkpoint."""
        for slot in self._walk():
            if slot.parent is None or slot.key in _INTERNAL:
                continue
            holder = slot.parent.value
            is_weight = isinstance(slot.table, Registered) and slot.key not in holder._non_persistent_buffers_set
            if not is_weight and _is_storable(slot.value):
                yield f"{_path(slot.parent)}:{slot.key}", (holder, slot.key), slot.value
        for path, holder in self._data.items():
            for name, value in scalars_of(holder).items():
                yield f"<{path}>:{name}", (holder, name), value

    def mark_start(self) -> None:
        """Notes the values before training, once the module is on its device. A later call does nothing."""
        if self._at_start is None:
            self._at_start = {key: _mark(value) for key, _, value in self._places()}

    def state_dict(self) -> dict[str, Any]:
        start, devices = self._at_start or {}, set()

        def detached(tensor: Tensor) -> Tensor:
            devices.add(tensor.device.type)
            return tensor.detach()

        state = {}
        for key, _, value in self._places():
            if key not in start or start[key] != _mark(value):
                devices.clear()
                stored = mapped(detached, dict(value) if type(value) is defaultdict else value)
                state[key] = {"value": stored, "on_device": bool(devices - {"cpu"})}
        return state

    def load_state_dict(self, state: Mapping[str, Any], device: Any) -> None:
        holders = {_path(slot): slot.value for slot in self._walk() if slot.tables}
        holders |= {f"<{path}>": holder for path, holder in self._data.items()}
        for key, stored in state.items():
            path, _, name = key.rpartition(":")
            # An object that is held twice may have been stored under its other path.
            holder = holders[path] if path in holders else reduce(_attribute, path.split("."), self._module)
            if attribute_tables(holder):
                placed = partial(Tensor.to, device=device if stored["on_device"] else "cpu", copy=True)
                _put((holder, name), mapped(placed, stored["value"]))

    def remember(self) -> Callable[[], None]:
        """Returns a function that puts them all back. Only a metric's tensors are guarded against writes in place."""

        def kept(holder: Any, value: Any) -> Any:
            return mapped(Tensor.clone if is_metric(holder) else lambda tensor: tensor, value)

        before = {key: (place, kept(place[0], value), _mark(value)) for key, place, value in self._places()}

        def restore() -> None:
            now = {key: (place, value) for key, place, value in self._places()}
            for key, (place, value) in now.items():
                if key not in before:
                    set_attribute(*place, ABSENT)
                elif before[key][2] != _mark(value):
                    _put(place, before[key][1])

        return restore


def _path(slot: Slot) -> str:
    return slot.path.lstrip(".")


def _attribute(holder: Any, name: str) -> Any:
    return getattr(holder, name, None)


def _put(place: Place, value: Any) -> None:
    """Sets an attribute. A list or a dict is refilled, since others may refer to it, and it may have a default."""
    present = getattr(*place, None)
    if type(present) in _DICTS and type(value) in _DICTS:
        present.clear()  # type: ignore[union-attr]
        present.update(value)  # type: ignore[union-attr]
    elif type(present) is list and type(value) is list:
        present[:] = value
    else:
        set_attribute(*place, value)


def is_metric(value: object) -> bool:
    """Tells whether it is a metric of torchmetrics."""
    return isinstance(value, nn.Module) and "_forward_cache" in vars(value)
