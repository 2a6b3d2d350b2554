"""Decides which of the objects that can be reached are part of an experiment, and walks those."""

import sys
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterator
from itertools import chain
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, Dataset, Sampler

from onward.objects.tables import RECORDS, Table, tables_of
from onward.objects.user_code import UserCode
from onward.objects.values import DATA, is_plain
from onward.objects.walker import Roots, Slot, Walker

_FEW = 256  # items of each of the data's containers that are always visited
_MANY = 4096  # and more than that elsewhere
_TABLES = (dict, OrderedDict, set)  # what modules keep their hooks in
_WHOLE = (set, bytearray)  # restored as a whole; a position in one names nothing


def is_constant(value: object) -> bool:
    """Tells whether it is a short tuple of plain values. Whether two places share one then makes no difference."""
    return type(value) is tuple and len(value) <= _FEW and all(map(is_plain, value))


class ExperimentObjects(ABC):
    """The objects that training may change. A subclass says where to start.

    Other libraries' objects are entered only where they are parts of training, such as modules, datasets and
    transforms: a tracker's client or a logger has threads and files, and must be left as it is.

    Args:
        owner: What holds the roots. A hook may refer to it, but it is not entered.
    """

    def __init__(self, owner: object, code: UserCode) -> None:
        self.owner, self.code = owner, code
        self._parts: dict[type, bool] = {}

    @abstractmethod
    def roots(self) -> tuple[Roots, Roots]:
        """Returns what is trained or trains, and then the data."""

    def walk(self, spare: int = 0, *, empty: bool = True) -> Iterator[Slot]:
        """Yields each plain value and constant tuple, and each other object once, by its shortest path. Data is last.

        Args:
            spare: How many items of the data's containers to visit in all, beyond the first few of each.
            empty: Whether to visit libraries' empty containers, of which each module has a dozen.
        """
        training, data = map(list, self.roots())

        def passes_over(slot: Slot) -> bool:
            value, holder = slot.value, slot.table.holder
            if not (empty or slot.own) and (value is None or (type(value) in _TABLES and not value)):
                return True
            if not slot.in_data and isinstance(value, DATA):
                data.append((slot.path, value))
                return True
            is_workers = isinstance(holder, DataLoader) and slot.key == "_iterator"  # a run starts its own
            return value is self.owner or is_workers or isinstance(holder, _WHOLE)

        walker = Walker(self._enter, passes_over)
        slots = chain(
            walker.walk(training, breadth=_FEW + max(spare, _MANY)),
            walker.walk(data, breadth=_FEW, spare=spare, in_data=True),  # reads `data` once the first walk is over
        )
        return (slot for slot in slots if not slot.is_alias or is_constant(slot.value))

    def _enter(self, slot: Slot) -> list[Table]:
        if (kind := type(slot.value)) not in self._parts:
            self._parts[kind] = self._is_part(slot.value)
        return tables_of(slot.value, self.code, attributes=self._parts[kind])

    def _is_part(self, value: Any) -> bool:
        """Tells whether the attributes of an object of this type are part of the experiment."""
        kind = type(value)
        if isinstance(value, (nn.Module, Dataset, Sampler, DataLoader, *RECORDS)):
            return True
        module = str(kind.__module__)
        return not module.startswith("torch._") and (
            self.code.owns(kind)
            or module.startswith(("onward.", "torch.optim"))
            or hasattr(kind, "state_dict")
            or (callable(value) and module.partition(".")[0] not in sys.stdlib_module_names)
        )
