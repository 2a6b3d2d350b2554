"""Takes the place of the classes and functions that a pickle names, so that none is imported or called."""

import io
import pickletools
import zipfile
from collections import OrderedDict
from collections.abc import Iterable
from pathlib import Path
from typing import Any


class Unread:
    """Takes the place of a class or function that a pickle names, so that none is imported or called."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


# torch's safe reader puts items into real dicts and lists only. These make one, and mark it as unread.
class _UnreadDict:
    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict({Unread: Unread})


class _UnreadList:
    def __new__(cls, *arguments: object) -> Any:
        return [Unread]


_FILLED_BY = {"SETITEM": _UnreadDict, "SETITEMS": _UnreadDict, "APPEND": _UnreadList, "APPENDS": _UnreadList}
_READ: dict[str, Any] = {
    "collections.defaultdict": lambda *_: {},
    "_io.BytesIO": io.BytesIO,  # the extra state of Transformer Engine's layers
}


def stand_ins(names: Iterable[str], archive: Path | None) -> list[Any]:
    """Gives the argument for `safe_globals`. With the file of `torch.save`, it covers containers of any class."""
    chosen = (_containers(archive) if archive else {}) | _READ
    return [(chosen.get(name, Unread), name) for name in names]


def _containers(archive: Path) -> dict[str, Any]:
    """Finds the classes whose instances are given items, by following the pickle's stack with names for objects."""
    with zipfile.ZipFile(archive) as opened:
        program = opened.read(next(name for name in opened.namelist() if name.endswith("/data.pkl")))
    stack: list[Any] = []
    memo, found = {}, {}
    for opcode, argument, _ in pickletools.genops(program):
        if opcode.name == "GLOBAL":
            stack.append(str(argument).replace(" ", "."))
        elif opcode.name.endswith("PUT"):
            memo[argument] = stack[-1]
        elif opcode.name.endswith("GET"):
            stack.append(memo[argument])
        else:
            operands = opcode.stack_before
            if pickletools.markobject in operands:
                while stack.pop() is not pickletools.markobject:
                    pass
                operands = operands[: operands.index(pickletools.markobject)]
            taken = [stack.pop() for _ in operands]
            if opcode.name in _FILLED_BY:
                found[taken[-1]] = _FILLED_BY[opcode.name]
            stack += taken[-1:] if opcode.name in ("REDUCE", "NEWOBJ", "BUILD", *_FILLED_BY) else opcode.stack_after
    return found
