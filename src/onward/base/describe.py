"""Settings and config values as plain data, for JSON and YAML."""

import dataclasses
import datetime
import inspect
import json
import math
import re
import sys
from argparse import Namespace
from collections import UserList, deque
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from enum import Enum
from functools import partial
from numbers import Number
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, SimpleNamespace
from typing import Any
from uuid import UUID

import numpy as np
import torch
import yaml
from torch import Tensor

from onward.base.durations import Duration
from onward.base.errors import MOST_LEVELS, UsageError
from onward.base.nested import subclasses_of
from onward.base.schedules import Schedule
from onward.base.secrets import masked_settings

_TEXTS = (torch.dtype, torch.device, torch.layout, torch.memory_format, np.dtype, UUID, Number)
_TIMES = (datetime.date, datetime.time, datetime.timedelta)
_LITERALS = (bytes, bytearray, range, slice)
_NAMESPACES = (Namespace, SimpleNamespace)
_LISTS = (list, tuple, deque, UserList)
_BY_VALUE = (*_TEXTS, *_TIMES, *_LITERALS, *_NAMESPACES, *_LISTS, Set, Enum, re.Pattern)

_MOST_REPEATED = 100_000
_DEEPEST_ARGUMENT, _MOST_ARGUMENTS = 4, 32
# Arguments that say where, when and on what a script runs, as a logger's do.
_OF_ONE_START = re.compile(
    r"(dir|path|file|folder|root|url|uri|name|comment|version|stamp|time|device|rank|replicas|world_size|pin_memory)s?$"
    r"|(^|_)(p?id|port|host|fd|resume|suffix|prefix|persistent_workers)$"
)
_LEAVE_OUT = "keep data in files of its own, and name those"


class _Placeholder(str):
    """Stands for a value of which only the type is stored."""

    value: Any = None


class _ClassName(str):
    """Stands beside the fields of a record, since two classes may have the same fields. config.yaml leaves it out."""


def _is_omegaconf(kind: type) -> bool:
    return "omegaconf" in sys.modules and issubclass(kind, sys.modules["omegaconf"].Container)


def _field_names(kind: type) -> list[str] | None:
    """Names the compared fields of a dataclass, or of a class of attrs or pydantic; None for any other class."""
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind) if field.compare]
    if any("__attrs_attrs__" in vars(base) for base in kind.__mro__):
        return [field.name for field in kind.__attrs_attrs__ if field.eq]  # type: ignore[attr-defined]
    if any(base.__module__ == "pydantic.main" for base in kind.__mro__):
        return list(kind.model_fields)  # type: ignore[attr-defined]
    return None


def _omegaconf_items(container: Any) -> dict[Any, Any]:
    """Gives the items with interpolations resolved. One that fails, and a missing value, stand as written."""
    omegaconf = sys.modules["omegaconf"]
    written = omegaconf.OmegaConf.to_container(container)
    items = dict(written if isinstance(written, dict) else enumerate(written or ()))
    for key in items:
        try:
            items[key] = container[key]
        except omegaconf.errors.OmegaConfBaseException:
            continue
    return items


def _named_items(value: Any) -> dict[Any, Any] | None:
    """Gives the items of a mapping, a namespace or a record; None for anything else."""
    if isinstance(value, Mapping):
        return _omegaconf_items(value) if _is_omegaconf(type(value)) else dict(value)
    if isinstance(value, _NAMESPACES):
        return dict(vars(value))
    if isinstance(value, partial):
        return {"_function": value.func, **dict(enumerate(value.args)), **value.keywords}
    if (names := _field_names(type(value))) is not None:
        return {"_class": _ClassName(type(value).__name__)} | {name: getattr(value, name, None) for name in names}
    return None


def _single(value: Any) -> Any:
    """Describes a value that is no container."""
    if isinstance(value, Enum):
        if not isinstance(value, int | float | str):
            return value.name or str(value)  # an empty set of flags has no name
        value = value.value
    if isinstance(value, float) and not math.isfinite(value):
        return repr(value)
    if value is None or isinstance(value, bool | _ClassName):
        return value
    for plain, convert in ((int, int.__int__), (float, float.__float__), (str, str.__str__)):
        if isinstance(value, plain):
            return convert(value)  # type: ignore[arg-type]
    if isinstance(value, (PurePath, *_TEXTS, *_TIMES)):
        return str(value)
    if isinstance(value, _LITERALS):
        return repr(value)
    if isinstance(value, re.Pattern):
        return f"re.compile({value.pattern!r}, {value.flags})"
    if isinstance(value, type):
        return f"class {value.__name__}"
    if isinstance(value, FunctionType | BuiltinFunctionType) and "<" not in value.__qualname__:  # no lambda or closure
        return f"function {value.__name__}"
    placeholder = _Placeholder("a function" if callable(value) else f"a {type(value).__name__}")
    placeholder.value = value
    return placeholder


class _Bounds:
    """Refuses a value that is too deep to walk, or that shared children make vast."""

    def __init__(self) -> None:
        self._met: dict[int, Any] = {}  # it holds them, so that no id is used again
        self._left = _MOST_REPEATED

    def enter(self, holder: Any, size: int, depth: int) -> None:
        self._left += -1 if id(holder) in self._met else 10 * size
        self._met[id(holder)] = holder
        if depth > MOST_LEVELS:
            raise UsageError(f"a config or a setting is nested more than {MOST_LEVELS} levels deep; {_LEAVE_OUT}")
        if self._left < 0:
            raise UsageError(
                f"the shared parts of a config expand to more than {_MOST_REPEATED:,} values; {_LEAVE_OUT}"
            )


def _described(value: Any, bounds: _Bounds, within: tuple[int, ...] = ()) -> Any:
    """Describes any value. `within` has the ids of the containers around it, which it may refer back to."""
    if type(value) in (str, int):  # such as each word of a vocabulary
        return value
    if id(value) in within:
        return _Placeholder(f"a {type(value).__name__} around it")
    within = (*within, id(value))
    if isinstance(value, Tensor | np.ndarray | np.generic):
        value = _values_of(value)
    if isinstance(value, Duration | Schedule):
        return re.sub(r" at 0x\w+", "", str(value))  # a schedule of the user's may hold any object
    if isinstance(value, Enum):
        return _single(value)
    if (items := _named_items(value)) is not None:
        bounds.enter(value, len(items), len(within))
        return {str(key): _described(item, bounds, within) for key, item in items.items()}
    if not (isinstance(value, (*_LISTS, Set)) or _is_omegaconf(type(value))):
        return _single(value)
    bounds.enter(value, len(value), len(within))
    members = _omegaconf_items(value).values() if _is_omegaconf(type(value)) else value
    plain = [_described(item, bounds, within) for item in members]
    return sorted(plain, key=json.dumps) if isinstance(value, Set) else plain  # a set's order differs by process


def _values_of(array: Any) -> Any:
    try:
        return (array.to_dense() if isinstance(array, Tensor) else array).tolist()
    except (RuntimeError, TypeError):  # a subclass, or a tensor without values
        return array


def _finished(tree: Any, *, classes: bool) -> Any:
    if isinstance(tree, dict):
        kept = {key: item for key, item in tree.items() if classes or not isinstance(item, _ClassName)}
        return {key: _finished(item, classes=classes) for key, item in kept.items()}
    if isinstance(tree, list):
        return [_finished(item, classes=classes) for item in tree]
    return str(tree) if isinstance(tree, _Placeholder | _ClassName) else tree


def described(value: Any) -> Any:
    """Gives a value as JSON will return it, without memory addresses. What has no plain form becomes "a TYPE"."""
    return _finished(_described(value, _Bounds()), classes=True)


def arguments_in(config: Mapping[str, Any]) -> dict[str, Any]:
    """Gives, by dotted names, the plain values that the config's objects were made with, as far as they keep them."""

    def walk(path: str, tree: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(tree, _Placeholder):
            yield from _arguments(path.removeprefix("."), tree.value, _DEEPEST_ARGUMENT)
        elif isinstance(tree, dict | list):
            for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
                yield from walk(f"{path}.{key}", item)

    return dict(walk("", _described(config, _Bounds())))


def _arguments(path: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    """Yields an object's attributes that are named as its constructor's parameters, or a function's closure."""
    if isinstance(value, int | float | str | Enum):
        yield path, _single(value)
        return
    members: dict[Any, Any] = {}
    with suppress(TypeError, ValueError):  # it has no attributes or no signature, or a variable is not yet set
        if type(value) in (list, tuple):
            members = dict(enumerate(value)) if len(value) <= _MOST_ARGUMENTS else {}
        elif isinstance(value, FunctionType):
            members = dict(inspect.getclosurevars(value).nonlocals)
        elif not isinstance(value, type):
            kept, names = vars(value), inspect.signature(type(value).__init__).parameters
            members = {name: kept.get(name, kept.get(f"_{name}")) for name in names}
    for name, member in members.items() if depth else ():
        if not _OF_ONE_START.search(str(name)):
            yield from _arguments(f"{path}.{name}", member, depth - 1)


def is_stored_by_value(class_name: str) -> bool | None:
    """Tells whether objects of a class with this name have a plain form. Gives None if no such class is loaded."""
    if not (named := [kind for kind in subclasses_of(object) if kind.__name__ == class_name]):
        return None
    return any(issubclass(kind, _BY_VALUE) or _is_omegaconf(kind) or _field_names(kind) is not None for kind in named)


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.Node:
        """PyYAML would leave 1e3 unquoted, and fold some of Unicode's line breaks into spaces."""
        doubtful = not text.isprintable() or re.fullmatch(r"[-+.0-9eE]+|[-+]?infinity", text, re.IGNORECASE)
        return self.represent_scalar("tag:yaml.org,2002:str", text, style='"' if doubtful else None)


_Dumper.add_representer(str, _Dumper.represent_text)


def to_yaml(config: Mapping[str, Any], *, spared: str = "") -> str:
    """Writes a config with its secrets masked, except those that stand in the text `spared`."""
    plain = masked_settings(_finished(_described(config, _Bounds()), classes=False), spared=spared)
    return yaml.dump(plain, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def flat(prefix: str, config: Mapping[str, Any]) -> dict[str, Any]:
    """Flattens nested mappings to dotted names."""
    dotted: dict[str, Any] = {}
    for key, value in config.items():
        dotted |= flat(f"{prefix}{key}.", value) if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return dotted
