"""The one walk over Python objects. What it enters, and how far it goes, is for each of its uses to say."""

import sys
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from onward.base.nested import is_readable
from onward.objects.tables import ABSENT, Elements, Items, Links, Table
from onward.objects.values import PLAIN

Roots = Iterable[tuple[str, Any]]  # objects to start from, by their paths


@dataclass(slots=True, eq=False, repr=False)
class Slot:
    """A place that holds a value: an attribute, an item, or a variable.

    Attributes:
        value: What it held when it was met, or `ABSENT`.
        parent: The slot of the object that has this one; None for a root.
        own: Whether the user's code holds the value, rather than a library's.
        in_data: Whether it was reached through the data.
        is_alias: Whether the walk has met the same object before, by a path that is no longer.
        tables: The slots inside the value that the walk goes on to.
    """

    table: Table
    key: Any
    index: int
    value: Any
    parent: "Slot | None"
    own: bool
    in_data: bool
    is_alias: bool = False
    tables: Sequence[Table] = ()

    def inside(self, table: Table, key: Any, index: int, value: Any) -> "Slot":
        """Returns a slot in one of the value's tables."""
        return Slot(table, key, index, value, self, table.is_own(key, self.own), self.in_data)

    @property
    def path(self) -> str:
        """The way here from a root, a class or a global, as in "review's variable counts[0]"."""
        return self._spelled(short=False)

    @property
    def expression(self) -> str:
        """The way here from the nearest variable, as code would write it: "counts[0]"."""
        return self._spelled(short=True)

    def _spelled(self, *, short: bool) -> str:
        labels, slot = [], self
        while not (variable := short and slot.table.variable(slot.key)):
            labels.append(slot.table.label(slot.key, slot.index))
            if slot.parent is None or slot.table.starts_path:
                break
            slot = slot.parent
        return (variable or "") + "".join(reversed(labels))


class Walker:
    """Yields slots breadth first, and enters each object once, even over several walks.

    Args:
        enter: Gives the tables to go on to, for an object that is met for the first time; see `tables_of`.
        passes_over: Tells the slots that are neither yielded nor entered, as those whose value is not readable are.
    """

    def __init__(
        self, enter: Callable[[Slot], Iterable[Table]], passes_over: Callable[[Slot], bool] = lambda slot: False
    ) -> None:
        self._enter, self._passes_over = enter, passes_over
        self._seen: dict[int, object] = {}  # holds on to each object, so that no id is given out again
        self._claimed: set[Hashable] = set()

    def walk(
        self, roots: Roots, *, breadth: int = sys.maxsize, spare: int = 0, in_data: bool = False
    ) -> Iterator[Slot]:
        """Yields the slots of the roots, and all that can be reached from them.

        Args:
            breadth: How many items of each container to visit.
            spare: How many to visit beyond that, in all containers together.
        """
        start = Links(roots, starts_path=True)
        waiting = deque(Slot(start, key, key, start.get(key), None, False, in_data) for key in start.names())
        while waiting:
            slot = waiting.popleft()
            if not is_readable(slot.value) or self._passes_over(slot):
                continue
            if id(slot.value) in self._seen:
                slot.is_alias = True
            elif not (isinstance(slot.value, PLAIN) or slot.value is ABSENT):
                self._seen[id(slot.value)] = slot.value
                slot.tables = [table for table in self._enter(slot) if table.claim(self._claimed)]
            for table in slot.tables:
                count = len(names := table.names())
                if count > breadth and type(table) in (Items, Elements):
                    more = min(count - breadth, spare)
                    count, spare = breadth + more, spare - more
                pairs = list(islice(zip(names, table.values(), strict=False), count))
                for index, (key, value) in enumerate(pairs):
                    waiting.append(slot.inside(table, key, index, value))
            yield slot
