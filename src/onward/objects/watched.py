"""Mutable objects, each with what it held when it was first seen, so that its changes can be told and undone."""

import copy
import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from itertools import islice
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from onward.compute.dtensor import local
from onward.compute.tensors import is_dense
from onward.objects.tables import (
    ABSENT,
    Attributes,
    ClassAttributes,
    Registered,
    Table,
    hold_on_referent,
    identical,
    items_of,
    pairs_of,
    refill,
)
from onward.objects.values import comparable_state, generator_state, is_plain, set_generator_state

WHOLE: Any = object()  # the key for all of a container, an array or a generator
UNKNOWN: Any = object()  # the first value of what was too large to copy

_LONG = 50_000  # items, beyond which a container is watched by its length and a sample
_SHORT = 64  # items, up to which a list is taken for a record of separate values
_SAMPLE = 1021  # elements; a prime, so that they do not fall into one column
_FEW = 127  # the same for a long container, or an array of the data
_SUMMED, _SUMMED_IN_DATA = 2**20, 2**16  # bytes of an array that are always read whole


class Root(IntEnum):
    """Through what an object was first reached."""

    MODEL = 0
    SCORING = 1
    OTHER = 2
    DATA = 3


@dataclass(slots=True)
class Place:
    """Where an object was found.

    Attributes:
        path: Names it alike in every process that runs the script.
        owner: The path of the nearest object that is no mere container. One owner's changes belong together.
        holder: That object.
        name: The attribute or variable by which the owner has it.
        own: Whether the owner is of the user's code.
        watched: Whether changes in the owner's containers count.
        cut: Whether it is in a container that was too long to be walked to its end.
    """

    path: str
    owner: str
    holder: Any
    name: str
    root: Root
    own: bool = True
    watched: bool = True
    cut: bool = False


class Watched(ABC):
    """The slots of one object. Its values are compared by identity, since those that can change are watched too.

    Attributes:
        kept: The slots that count as changed whatever they hold, as a checkpoint has had them.
        from_start: What the code that runs at each start has put into slots.
        remade: The slots whose values are no state, as each start makes them anew.
    """

    def __init__(self, value: Any, place: Place, suffix: str = "") -> None:
        self.value, self.place, self.key = value, place, place.path + suffix
        self._referent = hold_on_referent(value)
        self.kept: set[Any] = set()
        self.from_start: dict[Any, Any] = {}
        self.remade: list[Any] = []

    @abstractmethod
    def note(self) -> None:
        """Takes what it holds now for its first values."""

    @abstractmethod
    def differing(self) -> list[Any]:
        """Lists the keys whose values are not the first ones."""

    @abstractmethod
    def get(self, key: Any) -> Any: ...

    @abstractmethod
    def put(self, values: Mapping[Any, Any]) -> None: ...

    @abstractmethod
    def first(self, key: Any) -> Any:
        """Returns the first value, as `put` takes it, or `UNKNOWN`."""

    def adopt(self, key: Any) -> None:
        """Takes one slot's present value for its first."""
        self.note()

    def changed(self) -> list[Any]:
        keys = self.differing()
        if self.kept:
            keys = keys + sorted(self.kept.difference(keys), key=repr)
        return [WHOLE] if len(keys) > 1 and any(key is WHOLE for key in keys) else keys

    def reset(self, keys: Iterable[Any]) -> None:
        if values := {key: value for key in keys if (value := self.first(key)) is not UNKNOWN}:
            self.put(values)

    def as_it_stands(self) -> Self:
        """Returns a twin whose first values are the present ones."""
        twin = copy.copy(self)
        twin.kept = set()
        twin.note()
        return twin

    def held(self, key: Any) -> Any:
        """Returns the object in a slot. For `WHOLE` that is the watched one itself, where `get` gives its content."""
        return self.value if key is WHOLE else self.get(key)

    def name_of(self, key: Any) -> str:
        return key if isinstance(key, str) else self.place.name

    def path_of(self, key: Any) -> str:
        return self.place.path if key is WHOLE else f"{self.place.path}[{key!r}]"


class Variables(Watched):
    """Attributes, the variables of a closure, or globals, apart from those that are `ignored`."""

    def __init__(self, table: Table, place: Place, suffix: str = "", ignored: Collection[str] = ()) -> None:
        super().__init__(table.holder, place, suffix)
        self.table, self.ignored = table, ignored
        self.note()

    def _read(self) -> dict[Any, Any]:
        return dict(zip(self.table.names(), self.table.values(), strict=False))

    def note(self) -> None:
        self._first = self._read()
        self._last = self._glance()  # while these stand, nothing differs

    def _glance(self) -> list[Any]:
        table = self.table
        return list(vars(table.holder).values() if type(table) is ClassAttributes else table.values())

    def adopt(self, key: Any) -> None:
        self._first = self._first | {key: self.get(key)}
        self._last = [UNKNOWN]

    def differing(self) -> list[Any]:
        return [] if identical(self._glance(), self._last) else self._compare(self._read())

    def _compare(self, now: dict[Any, Any]) -> list[Any]:
        first, ignored = self._first, self.ignored
        keys = [key for key in first | now if key not in ignored]
        if not (keys := [key for key in keys if not same(first.get(key, ABSENT), now.get(key, ABSENT))]):
            self._last = self._glance()
        return keys

    def get(self, key: Any) -> Any:
        return self.table.get(key)

    def first(self, key: Any) -> Any:
        return self._first.get(key, ABSENT)

    def put(self, values: Mapping[Any, Any]) -> None:
        for key, value in values.items():
            if self.table.get(key) is not value:
                self.table.set(key, value)

    def path_of(self, key: Any) -> str:
        return ("" if self.table.starts_path else self.place.path) + self.table.label(key, 0)


class Buffers(Variables):
    """Those buffers of a module that its state dict leaves out."""

    def __init__(self, module: Any, place: Place, ignored: Collection[str]) -> None:
        self._transient: set[str] = module._non_persistent_buffers_set
        super().__init__(Registered(module._buffers), place, ":buffers", ignored)

    def differing(self) -> list[Any]:
        return [key for key in super().differing() if key in self._transient] if self._transient else []

    def put(self, values: Mapping[Any, Any]) -> None:
        super().put(values)
        self._transient.update(values)
        self._transient.difference_update(key for key, value in values.items() if value is ABSENT)


class Pickled(Variables):
    """The attributes of an object whose `__getstate__` says what its state is."""

    _OPAQUE = "__state__"  # the one key of a state that is no dict

    def _read(self) -> dict[Any, Any]:
        try:
            state = self.value.__getstate__()
        except Exception as error:  # which stands for a state that cannot be stored
            state = error
        return dict(state) if isinstance(state, dict) else {self._OPAQUE: state}

    def note(self) -> None:
        super().note()
        self._attributes = dict(vars(self.value))

    def differing(self) -> list[Any]:
        state, attributes = self._read(), vars(self.value)
        keys = [key for key in self._compare(state) if not _shallow_copy(self.first(key), state.get(key))]
        if hasattr(self.value, "__setstate__"):
            return keys
        withheld = [key for key, value in attributes.items() if state.get(key) is None and value is not None]
        if any(self._attributes.get(key) is None for key in withheld):  # a flag may tell that it is there
            return [key for key in keys if type(state.get(key)) is not bool]
        return keys

    def get(self, key: Any) -> Any:
        return self._read().get(key, ABSENT)

    def put(self, values: Mapping[Any, Any]) -> None:
        if not hasattr(self.value, "__setstate__"):
            super().put(values)
            return
        state = {key: value for key, value in (self._read() | dict(values)).items() if value is not ABSENT}
        self.value.__setstate__(state.get(self._OPAQUE, state))


class Container(Watched):
    """A dict, list, deque, set or bytearray. One that has kept its form changes item by item, as settings do."""

    def __init__(self, value: Any, place: Place, suffix: str = "") -> None:
        super().__init__(value, place, suffix)
        self.note()

    def _marks(self) -> list[Any]:
        """Lists the items, or some of very many."""
        value = self.value
        if len(value) <= _LONG:
            return items_of(value)
        if isinstance(value, list):
            return list.__getitem__(value, slice(None, None, len(value) // _FEW))
        return list(islice(value.values() if isinstance(value, dict) else value, _FEW))

    def note(self) -> None:
        self._length, self._first = len(self.value), self._marks()
        self._copy = UNKNOWN

    def keep_copy(self) -> None:
        """Makes the first items of a long one known, if it still has them."""
        if self._length > _LONG and not self.differing():
            self._copy = items_of(self.value)

    def adopt(self, key: Any) -> None:
        if key is WHOLE:
            self.note()
        elif isinstance(self.value, dict):
            self._first = items_of(pairs_of(self._first) | {key: self.get(key)})
            self._length = len(self._first) // 2
        else:
            self._first = [*self._first[:key], self.get(key), *self._first[key + 1 :]]

    @property
    def began_empty(self) -> bool:
        return all(item is None for item in self._first)

    def differing(self) -> list[Any]:
        first, now, value = self._first, self._marks(), self.value
        if len(value) == self._length and (identical(now, first) or all(map(same, now, first))):
            return []
        if max(len(value), self._length) > _LONG or not first:
            return [WHOLE]
        if isinstance(value, dict):
            before, after = pairs_of(first), pairs_of(now)
            in_order = len(after) >= len(before) and all(map(same, after, before))
            if in_order and len(after) <= len(before) + _SHORT and all(type(key) in (str, int) for key in after):
                return [key for key, item in after.items() if not same(before.get(key, ABSENT), item)]
        elif isinstance(value, list) and len(now) == len(first) <= _SHORT:
            return [index for index, item in enumerate(now) if not same(item, first[index])]
        return [WHOLE]

    def get(self, key: Any) -> Any:
        if key is WHOLE:
            return items_of(self.value)
        if isinstance(self.value, dict):
            return dict.get(self.value, key, ABSENT)
        return self.value[key] if key < len(self.value) else ABSENT

    def first(self, key: Any) -> Any:
        if key is WHOLE:
            return self._first if self._length <= _LONG else self._copy
        return pairs_of(self._first).get(key, ABSENT) if isinstance(self.value, dict) else self._first[key]

    def put(self, values: Mapping[Any, Any]) -> None:
        for key, value in values.items():
            if key is WHOLE:
                refill(self.value, value)
            elif value is ABSENT:
                self.value.pop(key, None)
            else:
                self.value[key] = value


class Array(Watched):
    """A tensor or an array, for writes in place.

    A tensor counts its writes, but not those through `.data`, and an array none. So some of its values are compared
    too, and all of them where it is small, or where `thorough` says that the user's code assigns to its items.
    """

    def __init__(self, value: Any, place: Place) -> None:
        super().__init__(value, place)
        self.size: int = (local(value) if isinstance(value, Tensor) else value).nbytes if self._is_readable() else 0
        self.copied = self.thorough = False

    def _is_readable(self) -> bool:
        value = self.value
        return not isinstance(value, Tensor) or (is_dense(value) and value.layout == torch.strided)

    def note(self) -> None:
        self._version, self._first_marks = self._writes(), self._marks()
        self._copy = self.get(WHOLE) if self.copied and self.size else UNKNOWN

    def keep_copy(self) -> None:
        """Makes its first values known, if it still has them."""
        if self._copy is UNKNOWN and self.size and not self.differing():
            self._copy = self.get(WHOLE)

    def _writes(self) -> int:
        return self.value._version if isinstance(self.value, Tensor) and not self.value.is_inference() else 0

    def _marks(self) -> object:
        value = self.value
        if not self.size:
            return None
        if isinstance(value, Tensor):
            return marks_of(value, whole=self.thorough)
        value, in_data = np.asarray(value), self.place.root is Root.DATA  # a masked one has no view as bytes
        if value.flags.c_contiguous and (self.thorough or self.size <= (_SUMMED_IN_DATA if in_data else _SUMMED)):
            return value.shape, zlib.crc32(value.reshape(-1).view(np.uint8).data)
        count = _FEW if in_data else _SAMPLE
        return value.shape, value.flat[:: value.size // count | 1].tobytes()

    def differing(self) -> list[Any]:
        if not isinstance(self.value, Tensor):
            return [] if self._marks() == self._first_marks else [WHOLE]
        if self._writes() == self._version:
            if self.place.root is Root.DATA and self.place.path.endswith("]") and not self.thorough:  # one of many
                return []
        elif not self.size or not (self.thorough or self.value.numel() <= _SAMPLE):
            return [WHOLE]
        return [] if self._marks() == self._first_marks else [WHOLE]

    def get(self, key: Any) -> Any:
        return local(self.value).detach().clone() if isinstance(self.value, Tensor) else self.value.copy()

    def first(self, key: Any) -> Any:
        return self._copy

    def put(self, values: Mapping[Any, Any]) -> None:
        given = values[WHOLE]
        if not isinstance(self.value, Tensor):
            np.copyto(self.value, given)
            return
        own = local(self.value)
        with torch.inference_mode(own.is_inference()), torch.no_grad():
            if own is self.value and (own.shape, own.dtype) != (given.shape, given.dtype):
                own.data = given.to(own.device, copy=True)
            else:
                own.copy_(given)


class RandomGenerator(Watched):
    def __init__(self, value: Any, place: Place) -> None:
        super().__init__(value, place)
        self.note()

    def note(self) -> None:
        self._first, self._compared = generator_state(self.value), comparable_state(self.value)

    def differing(self) -> list[Any]:
        return [] if comparable_state(self.value) == self._compared else [WHOLE]

    def get(self, key: Any) -> Any:
        return generator_state(self.value)

    def first(self, key: Any) -> Any:
        return self._first

    def put(self, values: Mapping[Any, Any]) -> None:
        set_generator_state(self.value, values[WHOLE])


def attributes_by_getstate(holder: object, place: Place, ignored: Collection[str]) -> Variables:
    """Watches what an object's own `__getstate__` gives, or its attributes if that raises."""
    try:
        holder.__getstate__()
    except Exception:  # it refuses to be pickled, which says nothing of its state
        return Variables(Attributes(holder), place, ignored=ignored)
    return Pickled(Attributes(holder), place, ignored=ignored)


def withheld_by_getstate(holder: object) -> set[str]:
    """Names the attributes that an object leaves out of its state, or gives in another form."""
    try:
        state = holder.__getstate__()
    except Exception:
        return set()
    given = state if isinstance(state, dict) else {}
    return {name for name, value in vars(holder).items() if given.get(name) is not value}


def marks_of(tensor: Tensor, *, whole: bool = False) -> object:
    """Returns a checksum of a dense tensor's values: of all, or of some that are spread over it."""
    values = local(tensor).detach()
    if not whole and values.numel() > _SAMPLE:
        while not values.is_contiguous() and values.ndim > 1 and values.numel() > _SUMMED:
            values = values[0]
        values = values.reshape(-1)[:: values.numel() // _SAMPLE | 1]
    flat = values.resolve_conj().resolve_neg().cpu().reshape(-1)
    raw = flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)
    return tensor.shape, zlib.crc32(raw.view(torch.uint8).numpy().data)


def same(first: Any, second: Any) -> bool:
    """Tells whether two values are one object, or equal ones that cannot change."""
    if first is second:
        return True
    if type(first) is type(second) is tuple:
        return len(first) == len(second) and all(map(same, first, second))
    return type(first) is type(second) and is_plain(first) and bool(first == second)


def _shallow_copy(first: Any, second: Any) -> bool:
    alike = type(first) is type(second) and type(first) in (list, dict)
    return alike and identical(items_of(first), items_of(second))
