"""Notices a change in any Python value that a function can reach, since a graph would go on with the old one."""

import io
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from functools import partial
from itertools import chain, zip_longest
from operator import attrgetter, is_
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from onward.objects.block_state import BlockWatch
from onward.objects.tables import ABSENT, ClassAttributes, Elements, Items, Table, tables_of
from onward.objects.user_code import UserCode
from onward.objects.values import GENERATORS, PLAIN, comparable_state, is_plain
from onward.objects.walker import Slot, Walker
from onward.objects.watched import same

_NOT_STATE = (ModuleType, logging.Logger, io.IOBase, BlockWatch)
_SPECIAL_METHODS = ("__call__", "__getitem__")  # that a step may run; what only `__init__` names cannot matter
_LONG = 256  # of a longer array, or collection of plain values, only the length is watched
_MOST_OBJECTS = 200_000

_requires_grad = attrgetter("requires_grad")


class _Watched(NamedTuple):
    """One table of the object in `slot`, with the keys and values that it had, and a view of those that it has."""

    slot: Slot
    table: Table
    keys: list[Any]
    values: list[Any]
    view: Iterable[Any]


class Guard:
    """Walks the roots once. A check then compares identities, at about a microsecond for each module.

    It follows attributes, containers and closures, and in the user's own code also classes and global variables. The
    package of the root "review" is the user's even if it is installed.

    Attributes:
        unwatchable: Says what it has met that cannot be watched, if anything.
    """

    def __init__(self, roots: Mapping[str, object]) -> None:
        self.unwatchable: str | None = None
        self._code = UserCode([roots.get("review")])
        self._readers: list[tuple[Slot, Callable[[], Any], Any]] = []
        self._tensor_slots: list[Slot] = []
        self._watched: list[_Watched] = []
        self._walk(roots)
        views = [watched.view for watched in self._watched]
        # Most are a module's empty tables of hooks, whose length is read faster than they are iterated.
        self._empty = [view for view in views if isinstance(view, Sized) and not len(view)]
        self._views = [view for view in views if not isinstance(view, Sized) or len(view)]
        self._values = [value for watched in self._watched for value in watched.values]
        self._tensors = [slot.value for slot in self._tensor_slots]
        self._places = self._tensor_places()

    def changed(self) -> str | None:
        """Returns the path of a value that is not what it was, if there is one."""
        values = list(chain.from_iterable(self._views))
        if any(self._empty) or len(values) != len(self._values) or not all(map(is_, values, self._values)):
            if (path := self._first_difference()) is not None:
                return path
            self._values = values  # numbers were only written anew
        if (places := self._tensor_places()) != self._places:
            differs = [now != before for now, before in zip(places, self._places, strict=True)]
            return self._tensor_slots[differs.index(True) % len(self._tensors)].expression
        return next((slot.expression for slot, read, before in self._readers if read() != before), None)

    def _tensor_places(self) -> list[int]:
        return [*map(Tensor.data_ptr, self._tensors), *map(_requires_grad, self._tensors)]

    def _first_difference(self) -> str | None:
        for slot, table, keys, old, view in self._watched:
            for index, (now, before) in enumerate(zip_longest(view, old, fillvalue=ABSENT)):
                if not same(now, before):
                    is_new = index >= len(keys)
                    return (slot if is_new else slot.inside(table, keys[index], index, now)).expression
        return None

    def _walk(self, roots: Mapping[str, object]) -> None:
        walker = Walker(self._enter, lambda slot: isinstance(slot.value, (*PLAIN, *_NOT_STATE)))
        objects = (slot for slot in walker.walk(roots.items()) if not slot.is_alias)
        for count, slot in enumerate(objects):
            if count == _MOST_OBJECTS:
                self.unwatchable = f"it can reach too many Python objects to watch, such as {slot.expression}"
                return
            for table in slot.tables:
                if not table.is_fixed:
                    view = table.values()
                    self._watched.append(_Watched(slot, table, list(table.names()), list(view), view))

    def _enter(self, slot: Slot) -> Iterator[Table]:
        """Yields the tables to watch, and notes how to read the state that is in none."""
        value = slot.value
        if type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided:
            self._tensor_slots.append(slot)
        elif isinstance(value, np.ndarray):
            self._read(slot, value.tobytes if value.size <= _LONG else lambda: value.shape)
        elif isinstance(value, GENERATORS):
            self._read(slot, partial(comparable_state, value))
        elif isinstance(value, Iterator):
            self.unwatchable = f"it can reach an iterator, {slot.expression}, which a replay would not advance"
        else:
            for table in tables_of(value, self._code):
                if isinstance(table, ClassAttributes):
                    yield ClassAttributes(value, _SPECIAL_METHODS)
                elif _is_long_and_plain(table):
                    self._read(slot, partial(len, value))
                else:
                    yield table

    def _read(self, slot: Slot, read: Callable[[], Any]) -> None:
        self._readers.append((slot, read, read()))


def _is_long_and_plain(table: Table) -> bool:
    is_long = type(table) in (Items, Elements) and len(table.names()) > _LONG
    return is_long and all(map(is_plain, table.values()))
