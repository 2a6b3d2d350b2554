"""Finds the classes that a checkpoint names. Nothing is ever imported for that.

A class that is loaded already may have an instance filled with stored values, without any of its code being run. Only
what `torch.load(weights_only=True)` would call is called: that which `add_safe_globals` has been given.
"""

import sys
from collections import namedtuple
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from onward.base.errors import StoreError
from onward.base.nested import subclasses_of
from onward.runs.formats import without_own_modules


def full_name(named: Any) -> str:
    return f"{named.__module__}.{named.__qualname__}"


def _is_same_name(present: str, stored: str) -> bool:
    return bool(without_own_modules(present) == without_own_modules(stored))


def find_class(name: str, base: type, fits: Callable[[type], bool] = lambda _: True) -> Any:
    """Finds the loaded subclass of `base` with this name, or None. Of several, as a notebook makes, the newest."""
    module, _, plain_name = name.rpartition(".")
    found = getattr(sys.modules.get(module), "__dict__", {}).get(plain_name)
    if isinstance(found, type) and issubclass(found, base) and full_name(found) == name and fits(found):
        return found
    named = [kind for kind in subclasses_of(base) if fits(kind) and _is_same_name(full_name(kind), name)]
    return named[-1] if named else None


def not_loaded(name: str) -> StoreError:
    return StoreError(
        f"the checkpoint holds a {name}, which this process has not loaded. Reading a checkpoint imports nothing, so "
        "import the module that defines it first, if you trust it"
    )


def safe_name(value: object) -> str | None:
    """Names a class or function that is among torch's safe globals."""
    for entry in torch.serialization.get_safe_globals():
        if (entry[0] if isinstance(entry, tuple) else entry) is value:
            return entry[1] if isinstance(entry, tuple) else full_name(entry)
    return None


def safe_global(name: str) -> Any:
    for entry in torch.serialization.get_safe_globals():
        if _is_same_name(entry[1] if isinstance(entry, tuple) else full_name(entry), name):
            return entry[0] if isinstance(entry, tuple) else entry
    raise StoreError(
        f"the checkpoint holds a {name}, which is not among torch's safe globals. If you trust it, import it and "
        "pass it to torch.serialization.add_safe_globals"
    )


def set_state(instance: Any, state: Any) -> None:
    """Gives an instance of a safe class what its `__getstate__` gave, as `torch.load` does."""
    if hasattr(instance, "__setstate__"):
        instance.__setstate__(state)
        return
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    if attributes:
        vars(instance).update(attributes)
    for name, value in slots.items():
        setattr(instance, name, value)


def rebuild_record(name: str, is_tuple: bool, fields: dict[str, Any]) -> Any:
    """Rebuilds a named tuple or a dataclass; or a plain stand-in with the same fields, if its class is not loaded."""
    if is_tuple:
        found = find_class(name, tuple, lambda kind: hasattr(kind, "_fields"))
        return tuple.__new__(found or namedtuple("Record", fields), fields.values())
    found = find_class(name, object, lambda kind: hasattr(kind, "__dataclass_fields__"))
    if found is None:
        return SimpleNamespace(**fields)
    record = object.__new__(found)
    for field, value in fields.items():
        object.__setattr__(record, field, value)
    return record
