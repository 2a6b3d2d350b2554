"""The loop's own variables, which no checkpoint holds: names those that may matter, and keeps `enumerate` counting."""

import ctypes
import gc
import inspect
import sys
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from types import FrameType, GeneratorType
from typing import Any

import numpy as np
from torch import Tensor

from onward.base.digest import digest
from onward.base.errors import listed
from onward.objects.user_code import is_users_file

_ITERATOR = "an iterator"  # in place of a digest, as its position cannot be read
_MONTH, _IMPORTED = 30 * 86400, time.monotonic()
_FEW = 16  # items of a container that are looked at


def instances_of(*kinds: type) -> list[Any]:
    """Finds all that the process holds. It goes by their types, as `isinstance` would wake a lazy proxy."""
    objects = gc.get_objects()
    wanted = {kind for kind in set(map(type, objects)) if any(base in kinds for base in kind.__mro__)}
    return [value for value in objects if type(value) in wanted]


def loop_variables() -> dict[str, str]:
    """Gives a digest of each variable with numbers or a position in it, in the user's functions that are running."""
    found: dict[str, str] = {}
    for key, value in _variables():
        if mark := _mark(value):
            found.setdefault(key, mark)
    return found


def _variables() -> list[tuple[str, Any]]:
    """Lists them by function and name, the innermost first."""
    found: list[tuple[str, Any]] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if is_users_file(frame.f_code.co_filename):
            variables = frame.f_locals
            for name, value in [*variables.items(), *_numbers_of(variables.get("self"))]:
                if not name.startswith("__"):
                    found.append((f"{frame.f_code.co_name} {name}", value))
            if frame.f_code.co_flags & inspect.CO_OPTIMIZED and type(variables) is dict:
                variables.clear()  # a copy, which would keep the last batch in memory
        frame = frame.f_back
    return found


def _numbers_of(owner: object) -> list[tuple[str, Any]]:
    """Lists the numbers that a trainer class keeps as attributes, as a plain loop would keep them in variables."""
    attributes = getattr(owner, "__dict__", {})
    return [(f"self.{name}", value) for name, value in attributes.items() if type(value) in (int, float)]


def not_restored(marks: Mapping[str, str]) -> list[str]:
    """Names the variables that had these marks, and now have others. One that has no value yet cannot matter."""
    now = loop_variables()
    differing = (key for key, mark in marks.items() if key in now and (now[key] != mark or mark == _ITERATOR))
    return list(dict.fromkeys(key.rpartition(" ")[2] for key in differing))


def step_counters(marks: Mapping[str, str], step: int) -> dict[str, int]:
    """Picks the variables that had the number of steps, from 0 or from 1, and gives the others that they have now."""
    counts = {digest(step), digest(step + 1)}
    now = whole_numbers([key for key, mark in marks.items() if mark in counts])
    return {key: value for key, value in now.items() if digest(value) != marks[key]}


def whole_numbers(keys: Collection[str]) -> dict[str, int]:
    """Gives the values that these variables have now."""
    return {key: value for key, value in reversed(_variables()) if key in keys and type(value) is int} if keys else {}


def raised_by_one(before: Mapping[str, int]) -> list[str]:
    """Names the variables that a step has counted up. The others had the number of steps by chance."""
    now = whole_numbers(before)
    return [key.rpartition(" ")[2] for key in now if now[key] == before[key] + 1]


def advice(names: list[str]) -> str:
    return (
        f"the cause may be that the loop carries {listed(names, 8)} from step to step, and no checkpoint holds a "
        "variable. Count with run.step, keep other values in a dict that is in the Run's state, and fetch each batch "
        "within its step"
    )


def _mark(value: Any, depth: int = 2) -> str | None:
    kind = type(value)
    if kind is float and (0 <= time.time() - value < _MONTH or _IMPORTED - 60 < value <= time.monotonic()):
        return None  # a reading of a clock
    if kind in (int, float, bool, type(None), Tensor, np.ndarray) or issubclass(kind, np.generic):
        with suppress(Exception):  # a tensor may be of a kind that cannot be read
            return digest(value)
    elif kind in (list, tuple, dict) and depth:
        items = islice(reversed(value.values() if kind is dict else value), _FEW)
        return digest([len(value), *((_mark(item, depth - 1) or "").encode() for item in items)])
    elif issubclass(kind, Iterator) and not hasattr(kind, "fileno") and not _is_being_read(value):
        return _ITERATOR
    return None


def _is_being_read(iterator: Any, depth: int = 4) -> bool:
    """Tells whether this is, or wraps, a generator that is running: the one that is about to give the next batch."""
    if type(iterator) is GeneratorType:
        return iterator.gi_running
    held = [*gc.get_referents(iterator)]
    held += [item for part in held if type(part) in (tuple, dict) for item in gc.get_referents(part)]
    return depth > 0 and any(_is_being_read(part, depth - 1) for part in held if issubclass(type(part), Iterator))


def _counters() -> list[Any]:
    return sorted(filter(_is_being_read, instances_of(enumerate)), key=_count_of)


def _count_of(counter: Any) -> int:
    count: int = counter.__reduce__()[1][1]
    return count


def counts() -> list[int]:
    """Gives the next number of each `enumerate` that is asking for a batch."""
    return list(map(_count_of, _counters()))


def set_counts(numbers: list[int]) -> None:
    """Has each `enumerate` that is asking for a batch go on from its number.

    Loops accumulate and schedule by `i` in `enumerate(loader)`, so it must not begin at 0 in the middle of an epoch.
    Python has no way to set it, and one around a progress bar cannot be advanced from within. Its count is the first
    field of the C struct, which is checked before it is written.
    """
    probe = enumerate([0], 0x5EED)
    if _field_of(probe).value == _count_of(probe):
        for counter, number in zip(_counters(), numbers, strict=False):
            _field_of(counter).value = number


def _field_of(counter: Any) -> ctypes.c_ssize_t:
    return ctypes.c_ssize_t.from_address(id(counter) + object.__basicsize__)
