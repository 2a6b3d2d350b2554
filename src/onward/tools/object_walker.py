"""Walks over the Python objects that a trainer can reach: attributes, closures, globals and class attributes."""

import random
import sys
import sysconfig
from argparse import Namespace
from collections import OrderedDict, deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import PurePath
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, Sampler

from onward.loop.hook import default_name
from onward.loop.trainer import Trainer

PLAIN = (bool, int, float, complex, str, bytes, type(None), np.generic, PurePath)
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)
_OPEN = (SimpleNamespace, Namespace, LRScheduler)  # of a library, but holding nothing but the user's values
_FEW = 256  # items of a container that are always visited
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")})


@dataclass(frozen=True, slots=True)
class Global:
    """One variable of a module."""

    namespace: dict[str, Any]
    name: str


@dataclass(frozen=True, slots=True)
class Reached:
    """An object, with the way to it.

    Attributes:
        own: Whether the user's code holds it, rather than a library's.
        in_data: Whether it is part of the data.
    """

    path: str
    value: Any
    own: bool
    in_data: bool


def attributes(value: Any) -> dict[str, Any]:
    """What an instance or a class holds, in its dict or its slots."""
    if isinstance(value, type):
        return {name: item for name, item in vars(value).items() if not name.startswith("_abc")}
    found = dict(getattr(value, "__dict__", {}))
    for kind in type(value).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if isinstance(slot, MemberDescriptorType) and hasattr(value, name):
                found[name] = getattr(value, name)
    return found


def code_parts(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_parts(constant)


class ObjectWalker:
    """The objects of one trainer.

    Other libraries' objects are entered only where they are parts of training, such as modules, datasets and
    transforms: a tracker's client or a logger has threads and files, and must be left as it is.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        authored = [*(each.review for each in trainer.objectives.values()), *map(type, trainer.hooks)]
        packages = {str(getattr(each, "__module__", "")).partition(".")[0] for each in authored}
        self._packages = packages - {"torch", *sys.stdlib_module_names} | {"__main__"}  # the user's, if installed
        self._verdicts: dict[str, bool] = {}

    def is_own(self, value: Any) -> bool:
        """Whether this module, class or function, or this instance's class, is the user's code."""
        holder = value if isinstance(value, type | FunctionType) else type(value)
        name = value.__name__ if isinstance(value, ModuleType) else str(holder.__module__)
        if name not in self._verdicts:
            package, file = name.partition(".")[0], getattr(sys.modules.get(name), "__file__", None) or ""
            installed = file.startswith(_INSTALLED) or "site-packages" in file or "dist-packages" in file
            library = installed or package in ("torch", "numpy", *sys.stdlib_module_names)
            self._verdicts[name] = package != "onward" and (package in self._packages or not library)
        return self._verdicts[name]

    def enters(self, value: Any) -> bool:
        """Whether this object's attributes are part of the experiment."""
        kind = type(value)
        if isinstance(value, type):
            return self.is_own(value)
        if isinstance(value, nn.Module | Dataset | Sampler | DataLoader | FunctionType):
            return True
        if isinstance(value, ModuleType | Tensor | Global | MethodType) or kind.__module__.startswith("torch._"):
            return False
        return (
            self.is_own(value)
            or kind.__module__.startswith(("onward.", "torch.optim"))
            or isinstance(value, _OPEN)
            or hasattr(kind, "state_dict")
            or (callable(value) and kind.__module__.partition(".")[0] not in sys.stdlib_module_names)
        )

    def walk(self, spare: int = 0, *, empty: bool = True) -> Iterator[Reached]:
        """Each object once, by its shortest path.

        Args:
            spare: How many items of the data's containers to visit in all, beyond the first few of each.
            empty: Whether to visit libraries' empty containers, of which each module has a dozen.
        """
        trainer = self._trainer
        training: list[tuple[str, Any]] = [("model", trainer.model)]
        training += [(f"model.{name}", each) for name, each in trainer.model.state_dict(keep_vars=True).items()]
        training += [(f"hooks.{getattr(hook, 'name', None) or default_name(hook)}", hook) for hook in trainer.hooks]
        for name, objective in trainer.objectives.items():
            prefix = name and name + "."
            training += [(prefix + "review", objective.review), (prefix + "optimizer", objective.optimizer)]
            training += [(prefix + "objective", objective)]
        data: list[tuple[str, Any]] = [
            ("data", trainer.data),
            ("validate", trainer.validations),
            ("test", trainer.test),
        ]
        data += [(f"trainer.{name}", each) for name, each in vars(trainer).items() if name[0] != "_"]
        seen: dict[object, Any] = {id(trainer): trainer}  # holds on to each, so that no id is given out again
        self._spare = spare
        for roots, in_data in ((training, False), (data, True)):
            queue = deque((path, value, False) for path, value in roots)
            while queue:
                path, value, own = queue.popleft()
                key = (id(value.namespace), value.name) if isinstance(value, Global) else id(value)
                if isinstance(value, PLAIN):
                    yield Reached(path, value, own, in_data)
                elif isinstance(value, Dataset | DataLoader) and not in_data:
                    data.append((path, value))
                elif key not in seen:
                    seen[key] = value
                    yield Reached(path, value, own, in_data)
                    inside = self._inside(path, value, own, in_data)
                    queue.extend(each for each in inside if empty or each[2] or not _is_empty(each[1]))

    def _inside(self, path: str, value: Any, own: bool, in_data: bool) -> Iterator[tuple[str, Any, bool]]:
        if isinstance(value, dict | list | tuple | deque):
            most = _FEW + self._spare if in_data else _FEW + max(self._spare, 4096)
            self._spare = max(0, self._spare - max(0, len(value) - _FEW) * in_data)
            for index, (key, item) in enumerate(islice(_items(value), most)):
                yield f"{path}[{key if isinstance(key, str | int) else index!r}]", item, own
        if isinstance(value, Global):
            if value.name in value.namespace:
                yield path, value.namespace[value.name], True
        elif isinstance(value, CellType):
            with suppress(ValueError):  # an empty one
                yield path, value.cell_contents, own
        elif isinstance(value, MethodType):
            yield from ((path, part, own) for part in (value.__self__, value.__func__))
        elif isinstance(value, staticmethod | classmethod | property):
            yield path, value.fget if isinstance(value, property) else value.__func__, own
        elif isinstance(value, partial):
            yield from ((path, part, own) for part in (value.func, value.args, value.keywords))
        elif self.enters(value):
            yield from self._held_by(path, value, own)

    def _held_by(self, path: str, value: Any, own: bool) -> Iterator[tuple[str, Any, bool]]:
        authored = self.is_own(value)
        has_settings = isinstance(value, nn.Module) or (own and isinstance(value, _OPEN))
        for name, item in attributes(value).items():
            if name in ("_modules", "_parameters", "_buffers") and isinstance(item, dict):
                yield from ((f"{path}.{key}", each, True) for key, each in item.items())
            if name != "_iterator" or not isinstance(value, DataLoader):  # persistent workers, which a run never uses
                yield f"{path}.{name}", item, authored or (name[0] != "_" and has_settings)
        if not isinstance(value, FunctionType):
            kinds = value.__mro__[1:] if isinstance(value, type) else [type(value)]
            yield from ((kind.__name__, kind, True) for kind in kinds if self.is_own(kind))
            return
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            yield f"{path}'s variable {name}", cell, authored
        yield from ((f"{path}'s defaults", each, authored) for each in (value.__defaults__, value.__kwdefaults__))
        if authored:
            names = list(dict.fromkeys(name for code in code_parts(value.__code__) for name in code.co_names))
            used = [value.__globals__.get(name) for name in names]
            modules = [vars(each) for each in used if isinstance(each, ModuleType) and self.is_own(each)]
            for namespace in (value.__globals__, *modules):
                yield from ((f"the global {name}", Global(namespace, name), True) for name in names)


def _is_empty(value: Any) -> bool:
    return value is None or (type(value) in (dict, OrderedDict, set) and not value)


def _items(container: Any) -> Iterator[tuple[Any, Any]]:
    return iter(dict.items(container)) if isinstance(container, dict) else enumerate(container)
