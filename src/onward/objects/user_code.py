"""Tells the user's code from that of libraries."""

import inspect
import os
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from functools import cache, partial
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch

_OURS = tuple(str(Path(file).parent) + os.sep for file in (Path(__file__).parent, torch.__file__))
_INSTALLED = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib", "purelib", "platlib"))
_LIBRARIES = {"onward", "torch", "numpy", *sys.stdlib_module_names}


def is_installed_file(file: str) -> bool:
    """Tells whether a file is part of Python or of an installed package, other than onward and torch."""
    installed = file.startswith(_INSTALLED) or "site-packages" in file or "dist-packages" in file
    return installed and not file.startswith(_OURS)


@cache
def is_users_file(file: str) -> bool:
    return not (file.startswith((*_OURS, "<frozen")) or is_installed_file(file))


class UserCode:
    """The user's code: whatever is not installed, and the installed packages that `authored` come from.

    Args:
        authored: Functions, classes or objects that users write themselves, such as a review or a hook. A model is
            none, since it often comes from a library.
    """

    def __init__(self, authored: Iterable[object] = ()) -> None:
        self._packages = {_package(_namespace(_unwrapped(value))) for value in authored} - _LIBRARIES | {"__main__"}

    def owns(self, value: object) -> bool:
        """Tells whether this module, class or function, or this object's class, is the user's."""
        return self.owns_namespace(_namespace(value))

    def owns_namespace(self, namespace: Mapping[str, Any]) -> bool:
        package, file = _package(namespace), namespace.get("__file__")
        return package in self._packages or (
            is_users_file(file) if isinstance(file, str) else package not in _LIBRARIES
        )


def _unwrapped(value: Any) -> Any:
    """Returns the function that a partial, a method or a decorator's wrapper calls."""
    while isinstance(value, partial | MethodType):
        value = value.func if isinstance(value, partial) else value.__func__
    return inspect.unwrap(value) if isinstance(value, FunctionType) else value


def _namespace(value: Any) -> Mapping[str, Any]:
    """Returns the globals of the module that defines a value."""
    if isinstance(value, FunctionType):
        return value.__globals__  # unlike `__module__`, a decorator does not copy them to its wrapper
    if isinstance(value, ModuleType):
        return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]  # a lazy one stays unloaded
    name = str(getattr(value if isinstance(value, type) else type(value), "__module__", "builtins"))
    module = sys.modules.get(name)
    return _namespace(module) if isinstance(module, ModuleType) else {"__name__": name}


def _package(namespace: Mapping[str, Any]) -> str:
    return str(namespace.get("__name__")).partition(".")[0]
