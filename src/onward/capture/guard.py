"""Notices a change in any Python value that a function can reach, since a graph would go on with the old one."""

import dis
import io
import logging
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum
from functools import partial
from itertools import chain, zip_longest
from operator import attrgetter, is_
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from onward.capture.source import is_users_file, is_users_module

_PLAIN = (int, float, complex, str, bytes, type(None), Enum, np.generic, torch.dtype, torch.device)
_NOT_STATE = (ModuleType, logging.Logger, io.IOBase)
_LONG = 256  # of a longer array, or collection of plain values, only the length is watched
_MOST_OBJECTS = 200_000
_ABSENT = object()
_TORCH_TABLES = ("_modules", "_parameters", "_buffers")  # which a user does not write in a path

_requires_grad = attrgetter("requires_grad")


class _Group(NamedTuple):
    """The values that one object holds. `values` follows that object, and can be iterated over and over."""

    path: str
    labels: list[str]
    values: Iterable[Any]


class _Lookups:
    def __init__(self, get: Callable[[Any], Any], keys: Iterable[Any]) -> None:
        self._get, self._keys = get, list(keys)

    def __iter__(self) -> Iterator[Any]:
        return map(self._get, self._keys)


class Guard:
    """It walks the roots once. A check then compares identities, at about a microsecond for each module.

    It follows attributes, containers and closures, and in the user's own code also classes and global variables.

    Attributes:
        unwatchable: Says what it has met that cannot be watched, if anything.
    """

    def __init__(self, roots: Mapping[str, object]) -> None:
        self.unwatchable: str | None = None
        self._groups: list[_Group] = []
        self._readers: list[tuple[str, Callable[[], Any], Any]] = []
        self._tensors: list[Tensor] = []
        self._tensor_paths: list[str] = []
        self._waiting = deque(roots.items())
        self._walk()
        self._views = [group.values for group in self._groups]
        self._by_group = [list(view) for view in self._views]
        self._values = list(chain.from_iterable(self._by_group))
        self._places = self._tensor_places()

    def changed(self) -> str | None:
        """The path of a value that is not what it was."""
        values = list(chain.from_iterable(self._views))
        if len(values) != len(self._values) or not all(map(is_, values, self._values)):
            if (path := self._first_difference()) is not None:
                return path
            self._values = values  # numbers were only written anew
        if (places := self._tensor_places()) != self._places:
            differs = [now != before for now, before in zip(places, self._places, strict=True)]
            return self._tensor_paths[differs.index(True) % len(self._tensors)]
        return next((path for path, read, before in self._readers if read() != before), None)

    def _tensor_places(self) -> list[int]:
        return [*map(Tensor.data_ptr, self._tensors), *map(_requires_grad, self._tensors)]

    def _first_difference(self) -> str | None:
        for group, old in zip(self._groups, self._by_group, strict=True):
            for label, now, before in zip_longest(group.labels, group.values, old, fillvalue=_ABSENT):
                if not _same(now, before):
                    return group.path + ("" if label is _ABSENT else str(label))
        return None

    def _walk(self) -> None:
        seen: dict[int, object] = {}
        while self._waiting:
            path, value = self._waiting.popleft()
            if isinstance(value, _PLAIN + _NOT_STATE) or value is _ABSENT or id(value) in seen:
                continue
            seen[id(value)] = value
            if len(seen) > _MOST_OBJECTS:
                self.unwatchable = f"it can reach too many Python objects to watch, such as {path}"
                return
            self._visit(path, value)

    def _visit(self, path: str, value: Any) -> None:
        if isinstance(value, Tensor):
            if type(value) in (Tensor, torch.nn.Parameter) and value.layout is torch.strided:
                self._tensors.append(value)
                self._tensor_paths.append(path)
        elif (read := _reader_of(value)) is not None:
            self._readers.append((path, read, read()))
        elif isinstance(value, Iterator):
            self.unwatchable = f"it can reach an iterator, {path}, which a replay would not advance"
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, MethodType):
            self._waiting += [(path, value.__self__), (path, value.__func__)]
        elif isinstance(value, partial):
            self._waiting += [(path, value.func), (path + ".args", value.args), (path + ".keywords", value.keywords)]
        elif isinstance(value, staticmethod | classmethod | property):
            self._waiting.append((path, value.fget if isinstance(value, property) else value.__func__))
        elif isinstance(value, type):
            self._visit_class(value)
        else:
            self._visit_object(path, value)

    def _visit_object(self, path: str, value: Any) -> None:
        if isinstance(value, dict):
            labels = [f"[{key!r}]" if isinstance(key, _PLAIN) else "[...]" for key in value]
            if path.endswith(_TORCH_TABLES):
                self._add(path.rpartition(".")[0], [f".{key}" for key in value], dict.values(value))
            else:
                self._add(path, labels, dict.values(value))
        elif isinstance(value, list | tuple | set | deque):
            self._add(path, [f"[{index}]" for index in range(len(value))], value)
        if isinstance(attributes := getattr(value, "__dict__", None), dict):
            self._add(path, [f".{name}" for name in attributes], attributes.values())
        if slots := _slots_of(type(value)):
            self._add(path, [f".{name}" for name in slots], _Lookups(lambda name: getattr(value, name, _ABSENT), slots))
        self._waiting.append((path, type(value)))

    def _visit_class(self, kind: type) -> None:
        if is_users_module(kind.__module__):
            names = [name for name in vars(kind) if name in ("__call__", "__getitem__") or not name.startswith("__")]
            self._add(kind.__name__, [f".{name}" for name in names], _Lookups(vars(kind).get, names))
            self._waiting += [(base.__name__, base) for base in kind.__bases__]

    def _visit_function(self, function: FunctionType) -> None:
        code = function.__code__
        if cells := dict(zip(code.co_freevars, function.__closure__ or (), strict=True)):
            self._add("", list(cells), _Lookups(_content, cells.values()))
        if not is_users_file(code.co_filename):
            return
        self._waiting.append((f"the defaults of {function.__name__}", function.__defaults__))
        global_names, attribute_names = _names_in(code)
        self._add("", global_names, _Lookups(function.__globals__.get, global_names))
        for name in global_names:
            module = function.__globals__.get(name)
            if isinstance(module, ModuleType) and is_users_module(module.__name__):
                used = [each for each in attribute_names if each in vars(module)]
                self._add(name, [f".{each}" for each in used], _Lookups(vars(module).get, used))

    def _add(self, path: str, labels: list[str], values: Iterable[Any]) -> None:
        if len(labels) > _LONG and all(isinstance(each, _PLAIN) for each in values):
            self._readers.append((path, partial(len, values), len(labels)))  # type: ignore[arg-type]
            return
        if not isinstance(values, tuple):
            self._groups.append(_Group(path, labels, values))
        self._waiting += [(path + label, each) for label, each in zip(labels, values, strict=True)]


def _same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if type(first) is type(second) is tuple:
        return len(first) == len(second) and all(map(_same, first, second))
    return type(first) is type(second) and isinstance(first, _PLAIN) and bool(first == second)


def _reader_of(value: Any) -> Callable[[], Any] | None:
    """For an object that keeps its state out of Python's sight."""
    if isinstance(value, np.ndarray):
        return value.tobytes if value.size <= _LONG else lambda: value.shape
    if isinstance(value, random.Random):
        return value.getstate
    if isinstance(value, torch.Generator):
        return lambda: value.get_state().numpy().tobytes()
    if isinstance(value, np.random.Generator | np.random.RandomState):
        return lambda: repr(value._bit_generator.state)  # type: ignore[union-attr]
    return None


def _content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return _ABSENT


def _slots_of(kind: type) -> list[str]:
    members = [each for base in kind.__mro__ if "__slots__" in vars(base) for each in vars(base).values()]
    return [each.__name__ for each in members if isinstance(each, MemberDescriptorType)]


def _names_in(code: CodeType) -> tuple[list[str], list[str]]:
    """The global variables that it or a function inside it uses, and all other names."""
    codes = [code]
    for each in codes:
        codes += [constant for constant in each.co_consts if isinstance(constant, CodeType)]
    used = {op.argval for each in codes for op in dis.get_instructions(each) if op.opname.endswith("_GLOBAL")}
    return sorted(used), sorted({name for each in codes for name in each.co_names} - used)
