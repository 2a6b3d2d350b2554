"""What the user's bytecode tells of their variables, where the values alone would not."""

import dis
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby, pairwise
from types import CodeType, FunctionType

from onward.objects.tables import code_parts, names_in
from onward.objects.user_code import UserCode

_CLOCKS = frozenset({"monotonic", "perf_counter", "default_timer"})
_WALL_CLOCKS = frozenset({"time", "time_ns", "timestamp", "now"})
_BY_NAME = frozenset({"vars", "__dict__", "getattr", "setattr", "asdict"})  # with these, any attribute may be meant
_STARTERS = ("start", "on_fit_start", "on_train_start")
_SAVERS_AND_LOADERS = (
    ("state_dict", "load_state_dict"),
    ("get_extra_state", "set_extra_state"),
    ("on_save_checkpoint", "on_load_checkpoint"),
)


@dataclass
class Clues:
    """What some functions say.

    Attributes:
        timed: The variables and attributes that are assigned from a clock that counts from the machine's start.
        dated: Those, and the keys, that are assigned a time of day.
        indexed: Those whose items are assigned to.
        literals: The floats that are written out.
        used: The attributes that are read, or may be, by a name in quotes.
        consulted: The variables of closures with which anything else is done than to append to them.
    """

    timed: set[str] = field(default_factory=set)
    dated: set[str] = field(default_factory=set)
    indexed: set[str] = field(default_factory=set)
    literals: set[float] = field(default_factory=set)
    used: set[str] = field(default_factory=set)
    consulted: set[str] = field(default_factory=set)

    def read(self, function: FunctionType) -> None:
        found = _clues_in(function.__code__)
        self.timed |= found.timed
        self.dated |= found.dated
        self.indexed |= found.indexed
        self.literals |= found.literals
        self.used |= found.used
        self.consulted |= found.consulted


@lru_cache(maxsize=4096)
def _clues_in(code: CodeType) -> Clues:
    clues = Clues(used=set(names_in(code)[1]))
    for part in code_parts(code):
        clues.literals.update(constant for constant in part.co_consts if type(constant) is float)
        clues.used.update(constant for constant in part.co_consts if type(constant) is str)
        for step, following in pairwise(dis.get_instructions(part)) if part.co_freevars else ():
            appends = following.opname in ("LOAD_ATTR", "LOAD_METHOD") and following.argval in ("append", "extend")
            if step.opname.endswith("DEREF") and not appends:
                clues.consulted.add(step.argval)
        if part.co_name == "__init__" and (_CLOCKS | _WALL_CLOCKS).isdisjoint(part.co_names):
            continue
        for _, line in groupby(dis.get_instructions(part), lambda step: step.positions and step.positions.lineno):
            steps = list(line)
            named = [step for step in steps if isinstance(step.argval, str)]
            if any(step.argval in _CLOCKS or step.argval in clues.timed for step in named):
                clues.timed.update(step.argval for step in named if step.opname.startswith("STORE"))
            is_span = any(step.opname == "BINARY_OP" and step.argrepr == "-" for step in steps)
            # A name in quotes, as in `row["time"]`, is one of the data.
            has_clock = any(step.argval in _WALL_CLOCKS and step.opname != "LOAD_CONST" for step in named)
            if not is_span and (has_clock or any(step.argval in clues.dated for step in named)):
                clues.dated.update(_assigned_names(steps))
            # In `self.bank.data[rows] = x`, the names of the target all begin in the column where it does.
            targets = {_column(step) for step in steps if step.opname in ("STORE_SUBSCR", "STORE_SLICE")}
            clues.indexed.update(step.argval for step in named if _column(step) in targets)
    return clues


def _assigned_names(steps: list[dis.Instruction]) -> Iterator[str]:
    """Yields the last name or text of each target: "at" for `self.at`, `table["at"]` and `at[0]`."""
    last = ""
    for step in steps:
        last = step.argval if isinstance(step.argval, str) else last
        if step.opname.startswith("STORE"):
            yield last


def _column(step: dis.Instruction) -> int | None:
    return step.positions.col_offset if step.positions else None


def declared_attributes(holder: object, code: UserCode) -> set[str]:
    """Names the attributes that the user's own `state_dict` and `load_state_dict`, or their like, take care of."""
    declared: set[str] = set()
    for saver, loader in _SAVERS_AND_LOADERS:
        saved, _ = attributes_used(type(holder), saver, code)
        read, written = attributes_used(type(holder), loader, code)
        if saved & _BY_NAME:
            saved |= getattr(holder, "__dict__", {}).keys()
        if saver == "state_dict" and not read & _BY_NAME:  # it may take one value from an object that has others
            saved = {name for name in saved if name in read or not _is_bare_object(holder, name, code)}
        declared |= written | (saved if saver == "state_dict" or read & _BY_NAME else saved & read)
    return declared


def set_at_start(kind: type, code: UserCode) -> set[str]:
    """Names the attributes that a class's own method for each start assigns to."""
    return {name for method in _STARTERS for name in attributes_used(kind, method, code)[1]}


def _is_bare_object(holder: object, name: str, code: UserCode) -> bool:
    value = getattr(holder, "__dict__", {}).get(name)
    return code.owns(value) and not hasattr(type(value), "state_dict")


def attributes_used(kind: type, method: str, code: UserCode) -> tuple[set[str], set[str]]:
    """Finds the names that a method reads, and those that it writes, with the methods that it calls."""
    read: set[str] = set()
    written: set[str] = set()
    methods = [method]
    for name in methods:  # which grows
        for function in _definitions(kind, name, code):
            variables, reads, writes = names_in(function.__code__)
            methods += sorted(reads.difference(methods))
            read |= reads | _BY_NAME.intersection(variables)
            written |= writes
    return read, written


def _definitions(kind: type, name: str, code: UserCode) -> Iterator[FunctionType]:
    for base in kind.__mro__:
        if isinstance(function := vars(base).get(name), FunctionType) and code.owns(base):
            yield function
