"""Turns any of the user's values into lists of plain values and tensors, and back.

Reading those imports and runs nothing. Only unpacking makes objects, without their constructors, and only of classes
that are loaded and are the user's own or mere holders of values.
"""

import os
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable
from datetime import datetime
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import cached_property
from itertools import chain
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from onward.base import secrets
from onward.base.nested import is_readable, subclasses_of
from onward.compute.dtensor import is_sharded
from onward.compute.tensors import attributes_of, exact_copy, kind_of
from onward.objects.baseline import Baseline, address_of, is_running_iterator, own_getstate
from onward.objects.tables import ABSENT, RECORDS, items_of, refill, set_attribute
from onward.objects.user_code import UserCode
from onward.objects.values import GENERATORS, generator_state, is_handle, set_generator_state

Tree = Any  # a plain value, or a list that begins with its kind

_AS_THEY_ARE = frozenset({type(None), bool, int, float})
_LEAVES = (bytes, complex, PurePath, torch.dtype, torch.device, torch.Size, np.number, np.bool_, np.str_)
_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "Fraction": Fraction,
    "Decimal": Decimal,
    "datetime": datetime.fromisoformat,
}
_CONTAINERS = {kind.__name__: kind for kind in (OrderedDict, defaultdict, Counter, dict, list, deque, set, bytearray)}
_BUILTINS = {kind.__name__: kind for kind in (int, float, bool, str, tuple, *_CONTAINERS.values())}
_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
_HOLDERS = (*RECORDS, nn.Module, torch.optim.Optimizer, torch.distributions.Distribution)
_SHORT_TEXT = 300
_TENSOR_ITEMS = 10  # a tensor takes as long to store as this many numbers


class UnstorableError(Exception):
    """A value cannot be stored. The message follows its path."""


class HandleError(UnstorableError):
    """The value belongs to this process or this machine, or is a secret."""


class TooLargeError(UnstorableError):
    """The value exceeds what the `Packer` may still spend."""


class MisfitError(Exception):
    """A stored value refers to something that this script lacks."""


def is_secret(name: Any, value: Any) -> bool:
    """Tells a secret by its name. A short text is taken for data, such as a vocabulary's entry for "secret"."""
    if not (issubclass(type(name), str) and issubclass(type(value), str | bytes) and len(value) > 7):
        return False
    return secrets.is_secret(name, value.decode("latin-1") if isinstance(value, bytes) else value, guess=False)


def _may_be_made(kind: type, code: UserCode) -> bool:
    """Tells whether filling an empty instance makes a whole one, and runs nothing of a library's."""
    if hasattr(kind, "__del__") or issubclass(kind, Tensor | np.ndarray | type):
        return False
    plain = kind.__new__ is object.__new__ or issubclass(kind, (*_CONTAINERS.values(), *RECORDS))
    return plain and (code.owns(kind) or issubclass(kind, _HOLDERS) or hasattr(kind, "__dataclass_fields__"))


def _may_be_named(value: Any, code: UserCode) -> bool:
    return code.owns(value) or value.__module__ in ("torch.nn.functional", "torch._C._nn")


def _name(named: Any) -> str:
    return f"{named.__module__}:{named.__qualname__}"


def _global(name: str) -> Any:
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


class Packer:
    """Packs values that may share objects. Those of the baseline and the weights are only referred to.

    Args:
        copies: Whether tensors and arrays are copied. Else the trees hold the live ones.
        from_start: Objects by id that a start has made, and that are therefore filled in place.
        portable: Whether to refuse what tells of this machine or this folder.

    Attributes:
        made: The mutable objects, to which trees refer by number.
        items: How many more values may be packed.
        size: How many more bytes.
    """

    def __init__(
        self, baseline: Baseline, from_start: dict[int, Any], *, copies: bool = False, portable: bool = False
    ) -> None:
        self._baseline, self._code, self._from_start = baseline, baseline.scope.code, from_start
        self._copies, self._portable = copies, portable
        self.made: list[Any] = []
        self.objects: list[Any] = []
        self._numbers: dict[int, int] = {}
        self.items = self.size = sys.maxsize

    @cached_property
    def _weights(self) -> dict[int, str]:
        return {id(weight): name for name, weight in reversed(self._baseline.scope.weights().items())}

    def forget_from(self, count: int) -> None:
        """Drops the objects that were packed after the first `count`."""
        for value in self.objects[count:]:
            del self._numbers[id(value)]
        del self.made[count:], self.objects[count:]

    def spend(self, items: int, size: int = 0) -> None:
        self.items, self.size = self.items - items, self.size - size
        if self.items < 0 or self.size < 0:
            raise TooLargeError("is too large to be saved with each checkpoint")

    def pack(self, value: Any) -> Tree:
        kind = type(value)
        if kind in _AS_THEY_ARE:
            return value
        if not is_readable(value):
            raise HandleError(f"holds a {kind.__name__} that cannot be read")
        if kind is str or isinstance(value, _LEAVES):
            return self._leaf(value)
        if value is ABSENT:
            return ["absent"]
        if (path := self._baseline.paths.get(id(value))) is not None:
            return ["at", path]
        if isinstance(value, Tensor) and id(value) in self._weights:
            return ["weight", self._weights[id(value)]]
        if (tree := self._immutable(value)) is not None:
            return tree
        if id(value) not in self._numbers:
            number = self._numbers[id(value)] = len(self.made)
            self.objects.append(value)
            self.made.append(None)
            self.made[number] = [id(value) in self._from_start, *self._mutable(value)]
        return ["made", self._numbers[id(value)]]

    def _quotes_secret(self, text: str) -> bool:
        """Looks for a secret in a text. A long one is a document, in which `password=...` may be what is learnt."""
        if len(text) < _SHORT_TEXT:
            return secrets.masked(text, self._known_secrets) != text
        in_url = "://" in text and secrets.without_url_keys(text) != text
        return in_url or any(secret in text for secret in self._known_secrets)

    @cached_property
    def _known_secrets(self) -> list[str]:
        return secrets.known_secrets()

    def _leaf(self, value: Any) -> Tree:
        if isinstance(value, str | bytes):
            self.spend(0, len(value))
        if isinstance(value, str) and len(value) > 5 and self._quotes_secret(value):
            raise HandleError("holds a secret")
        local = isinstance(value, PurePath | torch.device) or (isinstance(value, str) and os.sep in value)
        if self._portable and local:
            raise HandleError("names a place")
        return value if type(value) is str else ["value", value]

    def pack_items(self, items: list[Any], *, of_dict: bool = False) -> Tree:
        self.spend(len(items))
        if of_dict and any(map(is_secret, items, items[len(items) // 2 :])):
            raise HandleError("holds a secret")
        if len(items) > 64 and (kinds := set(map(type, items))) in ({float}, {int}):
            numbers = np.array(items)
            if numbers.dtype.kind == ("f" if float in kinds else "i"):
                return ["numbers", numbers]
        return ["items", [self.pack(item) for item in items]]

    def pack_array(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            if value.dtype.hasobject or value.dtype.fields:
                raise UnstorableError("holds an array of objects or records, which no checkpoint can")
            self.spend(_TENSOR_ITEMS, value.nbytes)
            return value.copy() if self._copies else value
        if is_lazy(value) or is_sharded(value) or value.is_meta or kind_of(value) not in ("dense", "coo"):
            raise UnstorableError(f"holds a {type(value).__name__} that only a state_dict can save")
        if not value.is_sparse and address_of(value) is None:
            raise HandleError("holds a tensor of a pass that is over")
        self.spend(_TENSOR_ITEMS, (value._values() if value.is_sparse else value).nbytes)
        return exact_copy(value.detach()) if self._copies else value.detach()

    def _immutable(self, value: Any) -> Tree:
        kind = type(value)
        if kind in (tuple, frozenset):
            return [kind.__name__, self.pack_items(list(value))]
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            return ["namedtuple", self.pack_items(list(value)), _name(kind), " ".join(kind._fields)]
        if kind in (range, slice):
            return [kind.__name__, self.pack_items([value.start, value.stop, value.step])]
        if isinstance(value, Enum) and value.name in kind.__members__:
            return ["enum", _name(kind), value.name]
        if kind in (Fraction, Decimal) or (kind is datetime and not self._portable):
            return ["text", kind.__name__, str(value)]
        if isinstance(value, MethodType) and self._code.owns(value.__func__):
            by_name = getattr(type(value.__self__), value.__name__, None) is value.__func__
            return ["method", self.pack(value.__self__), value.__name__] if by_name else None
        if not isinstance(value, type | FunctionType | BuiltinFunctionType):
            return None
        if value in _BUILTINS.values():
            return ["builtin", value.__name__]
        return ["global", _name(value)] if _global(_name(value)) is value and _may_be_named(value, self._code) else None

    def _mutable(self, value: Any) -> list[Any]:
        kind = type(value)
        if isinstance(value, Tensor):
            return ["tensor", self.pack_array(value), kind is nn.Parameter, value.requires_grad and value.is_leaf]
        if kind is np.ndarray:
            return ["array", self.pack_array(value)]
        if kind in GENERATORS:
            device = str(value.device) if kind is torch.Generator else kind.__name__
            return ["generator", device, generator_state(value)]
        is_builtin = _CONTAINERS.get(kind.__name__) is kind
        if not is_builtin and not _may_be_made(kind, self._code):
            if is_running_iterator(value, self._code):
                raise UnstorableError("holds an iterator, whose place no checkpoint can hold")
            handle = is_handle(value) or kind is datetime or (self._code.owns(kind) and hasattr(kind, "__del__"))
            raise (HandleError if handle else UnstorableError)(f"holds a {kind.__name__}, which no checkpoint can")
        items = extra = None
        if isinstance(value, dict | list | deque | set | bytearray):
            if len(value) > self.items:
                self.spend(len(value))
            items = self.pack_items(items_of(value), of_dict=isinstance(value, dict))
            if isinstance(value, defaultdict | deque):
                extra = self.pack(value.maxlen if isinstance(value, deque) else value.default_factory)
        return ["object", kind.__name__ if is_builtin else _name(kind), items, extra, self._state(value, is_builtin)]

    def _state(self, value: Any, is_builtin: bool) -> Tree:
        if is_builtin:
            return None
        state = attributes_of(value)
        if own_getstate(type(value), self._code):
            try:
                state = value.__getstate__()
            except Exception as error:
                raise HandleError(f"holds a {type(value).__name__}, which refuses to be saved") from error
        return (
            self.pack_items(items_of(state), of_dict=True) if isinstance(state, dict) else ["state", self.pack(state)]
        )


class Unpacker:
    """Rebuilds packed values, in memory of their own.

    Args:
        from_start: Is given, by id, the objects that a start had made.
        in_place: Whether objects that stand in a value's place may be filled with it.
    """

    def __init__(
        self, baseline: Baseline, made: list[Any], from_start: dict[int, Any], *, in_place: bool = True
    ) -> None:
        self._in_place = in_place
        self._baseline, self._code, self._made, self._from_start = baseline, baseline.scope.code, made, from_start
        self._objects: dict[int, Any] = {}
        self._filled: set[int] = set()
        self._classes: dict[tuple[str, str | None], Any] = {}

    @cached_property
    def _weights(self) -> dict[str, Tensor]:
        return self._baseline.scope.weights()

    def unpack(self, tree: Tree, present: Any = None, *, near: bool = False) -> Any:
        """Returns the value. An object that stands in its place may be filled with it, as others may refer to that.

        Args:
            near: The place is a variable or an attribute, rather than an item, which may be a sample of the data.
        """
        if not isinstance(tree, list):
            return tree
        present = present if is_readable(present) else None
        match tree:
            case ["made", number]:
                return self._objects[number] if number in self._objects else self._make(number, present, near)
            case ["value", value]:
                return value
            case ["absent"]:
                return ABSENT
            case ["at", path]:
                return _needed(self._baseline.objects.get(path), path)
            case ["weight", name]:
                return _needed(self._weights.get(name), name)
            case ["tuple", items]:
                return tuple(self.unpack_items(items, present if type(present) is tuple else ()))
            case ["frozenset", items]:
                return frozenset(self.unpack_items(items))
            case ["range" | "slice" as kind, items]:
                return (range if kind == "range" else slice)(*self.unpack_items(items))
            case ["namedtuple", items, name, fields]:
                return tuple.__new__(self._class(name, tuple, fields), self.unpack_items(items))
            case ["enum", name, member]:
                return _needed(self._class(name, Enum).__members__.get(member), f"{name}.{member}")
            case ["text", kind, text]:
                return _FROM_TEXT[kind](text)
            case ["builtin", name]:
                return _BUILTINS[name]
            case ["method", holder, name]:
                holder = self.unpack(holder)
                function = getattr(type(holder), name, None)
                own = isinstance(function, FunctionType) and self._code.owns(function)
                return MethodType(_needed(function if own else None, name), holder)
            case ["global", name]:
                found = _global(name)
                return _needed(found if callable(found) and _may_be_named(found, self._code) else None, name)
        raise MisfitError(f"a value of the kind {tree[0]!r}")

    def unpack_items(self, tree: Tree, present: Any = (), *, near: bool = False) -> list[Any]:
        kind, items = tree
        if kind == "numbers":
            return list(items.tolist())
        if isinstance(present, dict):
            keys = [self.unpack(item) for item in items[: len(items) // 2]]
            pairs = zip(keys, items[len(keys) :], strict=True)
            return keys + [self.unpack(item, dict.get(present, key), near=near) for key, item in pairs]
        olds = iter(present)
        return [self.unpack(item, next(olds, None)) for item in items]

    def _make(self, number: int, present: Any, near: bool) -> Any:
        from_start, kind, *parts = self._made[number]
        is_free = id(present) not in self._baseline.paths and id(present) not in self._filled
        if not (self._in_place and is_free and (from_start or (near and kind in ("object", "generator")))):
            present = None
        if kind == "object":
            value = self._objects[number] = self._empty(parts[0], parts[2], present)
        elif kind == "generator":
            value = _generator(parts[0], parts[1], present)
        else:
            value = self._array(present, *parts)
        self._objects[number] = value
        self._filled.add(id(value))
        if from_start:
            self._from_start[id(value)] = value
        if kind == "object":
            self._fill(value, parts[1], parts[3])
        return value

    def _array(self, present: Any, stored: Any, is_parameter: bool = False, requires_grad: bool = False) -> Any:
        if isinstance(stored, np.ndarray):
            fits = type(present) is np.ndarray and (present.shape, present.dtype) == (stored.shape, stored.dtype)
            if not (fits and present.flags.writeable):
                return stored.copy()
            np.copyto(present, stored)
            return present
        dense = isinstance(present, Tensor) and not (present.is_sparse or stored.is_sparse)
        if dense and (present.shape, present.dtype) == (stored.shape, stored.dtype):
            if not torch.equal(present, stored.to(present.device)):  # it may be a view that cannot be written to
                present.detach().copy_(stored)
            return present
        tensor = exact_copy(stored)
        return nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)

    def _empty(self, name: str, extra: Tree, present: Any) -> Any:
        same_name = name not in _CONTAINERS and type(present).__qualname__ == name.partition(":")[2]
        kind: Any = _CONTAINERS.get(name) or (type(present) if same_name else self._class(name, object))
        extra = self.unpack(extra)
        if type(present) is kind and (not isinstance(present, deque) or present.maxlen == extra):
            return present
        base: Any = next((base for base in (*_CONTAINERS.values(), RECORDS[0]) if issubclass(kind, base)), object)
        value = base.__new__(kind)
        if isinstance(value, deque):
            deque.__init__(value, (), extra)
        elif isinstance(value, defaultdict):
            value.default_factory = extra
        return value

    def _fill(self, value: Any, items: Tree, state: Tree) -> None:
        if items is not None:
            refill(value, self.unpack_items(items, value))
        if state is None:
            return
        if state[0] == "state":
            given = self.unpack(state[1])
        else:
            refill(given := {}, self.unpack_items(state, attributes_of(value), near=True))
        definer = next((base for base in type(value).__mro__ if "__setstate__" in vars(base)), None)
        if definer is not None and self._code.owns(definer):
            value.__setstate__(given)
        elif isinstance(given, dict):
            for name, item in given.items():
                set_attribute(value, name, item)

    def _class(self, name: str, base: type, fields: str | None = None) -> Any:
        if (name, fields) not in self._classes:
            self._classes[name, fields] = self._find_class(name, base, fields)
        return self._classes[name, fields]

    def _find_class(self, name: str, base: type, fields: str | None) -> Any:
        """Finds a loaded class: by its full name, or the newest that has its own name, as a script may be imported."""

        def fits(kind: Any) -> bool:
            if fields is not None:
                return getattr(kind, "_fields", None) == tuple(fields.split())
            return base is Enum or _may_be_made(kind, self._code)

        found = _global(name)
        if isinstance(found, type) and issubclass(found, base) and fits(found):
            return found
        known = [value for value in self._baseline.objects.values() if isinstance(value, type)]
        for kinds in chain([known], map(subclasses_of, [base])):
            named = [kind for kind in kinds if kind.__qualname__ == name.partition(":")[2]]
            if named := [kind for kind in named if issubclass(kind, base) and fits(kind)]:
                return max(reversed(named), key=lambda kind: _name(kind) == name)
        if fields is None:
            raise MisfitError(f"the class {name}")
        return namedtuple("Record", fields, rename=True)


def _needed(found: Any, name: str) -> Any:
    if found is None:
        raise MisfitError(name)
    return found


def _generator(name: str, state: Any, present: Any) -> Any:
    generator: Any
    if isinstance(state, Tensor):
        generator = torch.Generator(name)
    elif name == "Random":
        generator = random.Random()
    elif state["bit_generator"] in _BIT_GENERATORS:
        bits = getattr(np.random, state["bit_generator"])()
        generator = np.random.RandomState(bits) if name == "RandomState" else np.random.Generator(bits)
    else:
        raise MisfitError(f"the generator {state['bit_generator']}")
    generator = present if type(present) is type(generator) else generator
    set_generator_state(generator, state)
    return generator
