"""The ways in which a Python object holds others: items, attributes, a closure, globals. Each is a kind of `Table`."""

import dis
import operator
import weakref
from abc import ABC, abstractmethod
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, MutableSet, Sequence
from functools import lru_cache, partial
from itertools import islice, repeat
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from onward.base.nested import vars_of
from onward.objects.user_code import UserCode

ABSENT: Any = object()  # the value of an empty slot; setting it empties one
RECORDS = (SimpleNamespace, Namespace, LRScheduler)  # of a library, but holding nothing but the user's values

_REGISTRIES = ("_parameters", "_buffers", "_modules")

Undo = Callable[[], object]


def hold_on_referent(value: object) -> object:
    """Gives something that keeps a weak proxy's object alive, since what has been looked into is read again."""
    return value.__repr__ if type(value) in weakref.ProxyTypes else None


class Table(ABC):
    """The slots of one kind that one object has.

    Attributes:
        holder: What the slots are in.
        authored: Whether the user's code holds their values; None if that depends on who holds the holder.
    """

    starts_path = False  # whether a label is a whole path
    is_fixed = False  # whether the slots can never change

    def __init__(self, holder: Any, authored: bool | None = None) -> None:
        self.holder, self.authored = holder, authored
        self._referent = hold_on_referent(holder)

    @abstractmethod
    def names(self) -> Collection[Any]:
        """Returns the slots' keys."""

    @abstractmethod
    def get(self, key: Any) -> Any: ...

    def set(self, key: Any, value: Any) -> None:
        raise TypeError(f"the slots of {type(self).__name__} cannot be assigned to one by one")

    def values(self) -> Iterable[Any]:
        """Returns a view of the values, which shows them as they are each time that it is iterated."""
        return _View(self.get, list(self.names()))

    def may_have(self, key: Any) -> bool:
        """Tells whether there is such a slot, or `set` can make it."""
        return key in self.names()

    def label(self, key: Any, index: int) -> str:
        """Returns what a slot adds to the path of its holder."""
        return f".{key}"

    def variable(self, key: Any) -> str | None:
        """Returns the name by which code refers to a slot without going through its holder, if there is one."""
        return None

    def is_own(self, key: Any, holder_is_own: bool) -> bool:
        return holder_is_own if self.authored is None else self.authored

    def claim(self, claimed: MutableSet[Hashable]) -> bool:
        """Gives up the slots that a walk has met by another way, and tells whether the table is still needed."""
        return True

    def remember(self) -> Undo:
        """Returns a function that puts the present values back, and empties the slots that are new."""
        before = {key: self.get(key) for key in self.names()}

        def undo() -> None:
            for key, value in (dict.fromkeys(self.names(), ABSENT) | before).items():
                if self.get(key) is not value:
                    self.set(key, value)

        return undo


class _View:
    def __init__(self, get: Callable[..., Any], *arguments: Iterable[Any]) -> None:
        self._get, self._arguments = get, arguments

    def __iter__(self) -> Iterator[Any]:
        return map(self._get, *self._arguments)


class Items(Table):
    """The items of a dict."""

    def names(self) -> Collection[Any]:
        return dict.keys(self.holder)

    def get(self, key: Any) -> Any:
        return dict.get(self.holder, key, ABSENT)

    def set(self, key: Any, value: Any) -> None:
        _assign(self.holder, key, value)

    def values(self) -> Iterable[Any]:
        return dict.values(self.holder)

    def may_have(self, key: Any) -> bool:
        return True

    def label(self, key: Any, index: int) -> str:
        return f"[{key if isinstance(key, str | int) else index!r}]"

    def claim(self, claimed: MutableSet[Hashable]) -> bool:
        return _claim(claimed, id(self.holder))

    def remember(self) -> Undo:
        return _remember_items(self.holder)


class Registered(Items):
    """A module's parameters, buffers or submodules, which users write as its attributes."""

    def label(self, key: Any, index: int) -> str:
        return f".{key}"


class Elements(Table):
    """The elements of a list, tuple, deque, set or bytearray. They are restored all together."""

    def __init__(self, holder: Any) -> None:
        super().__init__(holder)
        self.is_fixed = isinstance(holder, tuple)

    def names(self) -> Collection[Any]:
        return range(len(self.holder))

    def get(self, key: int) -> Any:
        return next(islice(self.holder, key, None), ABSENT) if isinstance(self.holder, set) else self.holder[key]

    def values(self) -> Iterable[Any]:
        return self.holder  # type: ignore[no-any-return]

    def label(self, key: int, index: int) -> str:
        return f"[{key}]"

    def remember(self) -> Undo:
        return _remember_items(self.holder)


class Attributes(Table):
    """An object's `__dict__`. It is written past the rules of a module or of a frozen dataclass."""

    def names(self) -> Collection[str]:
        return dict.keys(vars(self.holder))

    def get(self, key: str) -> Any:
        return dict.get(vars(self.holder), key, ABSENT)

    def set(self, key: str, value: Any) -> None:
        _assign(vars(self.holder), key, value)

    def values(self) -> Iterable[Any]:
        return dict.values(vars(self.holder))

    def may_have(self, key: Any) -> bool:
        return isinstance(key, str)

    def is_own(self, key: str, holder_is_own: bool) -> bool:
        if self.authored or str(key).startswith("_"):
            return bool(self.authored)
        return isinstance(self.holder, nn.Module) or (holder_is_own and isinstance(self.holder, RECORDS))

    def remember(self) -> Undo:
        holder, kind, put_back = self.holder, type(self.holder), super().remember()

        def undo() -> None:
            if type(holder) is not kind:  # lazy modules and parametrisations change their class
                object.__setattr__(holder, "__class__", kind)
            put_back()

        return undo


class Members(Table):
    """The attributes that an object's classes declare in `__slots__`."""

    def names(self) -> Collection[str]:
        declaring = [kind for kind in type(self.holder).__mro__ if "__slots__" in vars(kind)]
        return [name for kind in declaring for name, it in vars(kind).items() if isinstance(it, MemberDescriptorType)]

    def get(self, key: str) -> Any:
        try:
            return object.__getattribute__(self.holder, key)  # `__getattr__` may raise anything for an empty slot
        except AttributeError:
            return ABSENT

    def set(self, key: str, value: Any) -> None:
        if value is ABSENT:
            object.__delattr__(self.holder, key)
        else:
            object.__setattr__(self.holder, key, value)


class ClassAttributes(Table):
    """A class's own variables and methods. Of the special methods it has those in `special`, or else all."""

    def __init__(self, holder: type, special: Collection[str] | None = None) -> None:
        super().__init__(holder, authored=True)
        self._special = special

    def names(self) -> Collection[str]:
        def is_wanted(name: str, value: object) -> bool:
            if not name.startswith("__"):
                return not name.startswith("_abc_")
            return isinstance(value, FunctionType) if self._special is None else name in self._special

        return [name for name, value in vars(self.holder).items() if is_wanted(name, value)]

    def get(self, key: str) -> Any:
        return vars(self.holder).get(key, ABSENT)

    def set(self, key: str, value: Any) -> None:
        if value is ABSENT:
            type.__delattr__(self.holder, key)
        else:
            type.__setattr__(self.holder, key, value)

    def values(self) -> Iterable[Any]:
        return _View(vars(self.holder).get, self.names(), repeat(ABSENT))

    def may_have(self, key: Any) -> bool:
        return isinstance(key, str) and not key.startswith("__")


class Closure(Table):
    """The variables that a function shares with the function around it."""

    def __init__(self, function: FunctionType, authored: bool) -> None:
        super().__init__(function, authored)
        self._cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))

    def names(self) -> Collection[str]:
        return self._cells.keys()

    @property
    def cells(self) -> Iterable[CellType]:
        return self._cells.values()

    def get(self, key: str) -> Any:
        return _content(self._cells[key])

    def set(self, key: str, value: Any) -> None:
        if value is ABSENT:
            del self._cells[key].cell_contents
        else:
            self._cells[key].cell_contents = value

    def values(self) -> Iterable[Any]:
        return _View(_content, self._cells.values())

    def label(self, key: str, index: int) -> str:
        return f"'s variable {key}"

    def variable(self, key: str) -> str:
        return key

    def claim(self, claimed: MutableSet[Hashable]) -> bool:
        self._cells = {name: cell for name, cell in self._cells.items() if _claim(claimed, id(cell))}
        return bool(self._cells)


class Globals(Table):
    """The variables of a module that a function names. It writes `prefix` before them, as in "settings."."""

    starts_path = True

    def __init__(self, namespace: dict[str, Any], names: Sequence[str], prefix: str = "") -> None:
        super().__init__(namespace, authored=True)
        self._names, self._prefix = names, prefix
        self._ambiguous: Collection[str] = ()  # names that the walk has met in another module too

    def names(self) -> Collection[str]:
        return self._names

    def get(self, key: str) -> Any:
        return self.holder.get(key, ABSENT)

    def set(self, key: str, value: Any) -> None:
        _assign(self.holder, key, value)

    def values(self) -> Iterable[Any]:
        return _View(self.holder.get, self._names, repeat(ABSENT))

    def label(self, key: str, index: int) -> str:
        prefix = f"{self.holder.get('__name__')}." if key in self._ambiguous else self._prefix
        return f"the global {prefix}{key}"

    def variable(self, key: str) -> str:
        return self._prefix + key

    def claim(self, claimed: MutableSet[Hashable]) -> bool:
        self._names = [name for name in self._names if _claim(claimed, (id(self.holder), name))]
        self._ambiguous = [name for name in self._names if not _claim(claimed, self.variable(name))]
        return bool(self._names)


class Links(Table):
    """References that cannot be assigned to, such as from a method to its object, as pairs of label and value."""

    is_fixed = True

    def __init__(self, links: Iterable[tuple[str, Any]], authored: bool | None = None, *, starts_path: bool = False):
        super().__init__(list(links), authored)
        self.starts_path = starts_path

    def names(self) -> Collection[int]:
        return range(len(self.holder))

    def get(self, key: int) -> Any:
        return self.holder[key][1]

    def label(self, key: int, index: int) -> str:
        return str(self.holder[key][0])


def tables_of(value: Any, code: UserCode, *, attributes: bool = True) -> list[Table]:
    """Lists the ways in which a value holds others. Classes and globals are followed only in the user's code.

    Args:
        attributes: If false, an object's attributes are left alone, and only what it contains is listed.
    """
    if type(value) in (dict, list, tuple, set):  # most are, and have no attributes
        return [Items(value) if type(value) is dict else Elements(value)]
    if isinstance(value, Tensor | ModuleType):
        return []
    if isinstance(value, FunctionType):
        return _of_function(value, code)
    if isinstance(value, type):
        return [ClassAttributes(value), _own_classes(value.__mro__[1:], code)] if code.owns(value) else []
    if isinstance(value, MethodType):
        return [Links([("", value.__self__), ("", value.__func__)])]
    if isinstance(value, partial):
        return [Links([("", value.func), (".args", value.args), (".keywords", value.keywords)])]
    if isinstance(value, staticmethod | classmethod | property):
        return [Links([("", value.fget if isinstance(value, property) else value.__func__)])]
    tables: list[Table] = []
    if issubclass(type(value), dict):  # a proxy only passes for one
        tables.append(Items(value))
    elif isinstance(value, list | tuple | deque | set | bytearray):
        tables.append(Elements(value))
    if attributes:
        authored = code.owns(value)
        tables += attribute_tables(value, authored)
        if authored:
            tables.append(_own_classes([type(value)], code))
    return tables


def attribute_tables(value: Any, authored: bool = False) -> list[Table]:
    """Lists the tables that hold an object's attributes."""
    tables: list[Table] = []
    if isinstance(own := vars_of(value), dict):
        tables.append(Attributes(value, authored))
        if isinstance(value, nn.Module):
            tables += [Registered(own[name], True) for name in _REGISTRIES if isinstance(own.get(name), dict)]
    if (members := Members(value, authored)).names():
        tables.append(members)
    return tables


def set_attribute(holder: Any, name: str, value: Any) -> None:
    """Sets an attribute in the table that has it, or else in the `__dict__`."""
    tables = attribute_tables(holder)
    next((table for table in tables if name in table.names()), tables[0]).set(name, value)


def _own_classes(kinds: Iterable[type], code: UserCode) -> Links:
    return Links([(kind.__name__, kind) for kind in kinds if code.owns(kind)], True, starts_path=True)


def _of_function(function: FunctionType, code: UserCode) -> list[Table]:
    authored = code.owns(function)
    tables: list[Table] = [Closure(function, authored)]
    if authored or vars(function):
        tables.append(Attributes(function, authored))
    if not authored:
        return tables
    variables, read, written = names_in(function.__code__)
    tables.append(Links([("'s defaults", function.__defaults__), ("'s defaults", function.__kwdefaults__)], True))
    namespaces, entered = [Globals(function.__globals__, variables)], set()
    for table in namespaces:  # which grows by each module of the user's that the function names
        for name in table.names():
            module = table.get(name)
            if issubclass(type(module), ModuleType) and module not in entered and code.owns(module):
                entered.add(module)
                used = sorted(written | (read & vars(module).keys()))
                namespaces.append(Globals(vars(module), used, f"{table.variable(name)}."))
    return [*tables, *namespaces]


def code_parts(code: CodeType) -> Iterator[CodeType]:
    """Yields a function's code, and that of the functions and classes inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_parts(constant)


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> tuple[tuple[str, ...], frozenset[str], frozenset[str]]:
    """Finds the global variables that a function uses, the attributes that it reads, and those that it writes."""
    steps = [step for part in code_parts(code) for step in dis.get_instructions(part)]

    def used_by(*operations: str) -> list[str]:
        return list(dict.fromkeys(step.argval for step in steps if step.opname in operations))

    variables = used_by("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME")
    return tuple(variables), frozenset(used_by("LOAD_ATTR", "LOAD_METHOD")), frozenset(used_by("STORE_ATTR"))


def _content(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return ABSENT


def _assign(mapping: dict[Any, Any], key: Any, value: Any) -> None:
    if value is ABSENT:
        mapping.pop(key, None)
    else:
        mapping[key] = value


def _claim(claimed: MutableSet[Hashable], identity: Hashable) -> bool:
    is_new = identity not in claimed
    claimed.add(identity)
    return is_new


def items_of(container: Any) -> list[Any]:
    """Lists a container's items; of a dict, the keys and then the values."""
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def pairs_of(items: list[Any]) -> dict[Any, Any]:
    half = len(items) // 2
    return dict(zip(items[:half], items[half:], strict=True))


def refill(container: Any, items: list[Any]) -> None:
    """Gives a container, in place, the items that `items_of` has listed."""
    if isinstance(container, dict):
        container.clear()
        for key, value in pairs_of(items).items():
            container[key] = value
    elif isinstance(container, set | deque | list):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)
    else:
        del container[:]
        container.extend(items)


def identical(first: list[Any], second: list[Any]) -> bool:
    """Tells whether two lists hold the very same objects, in the same order."""
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _remember_items(container: Any) -> Undo:
    items = items_of(container)
    return lambda: None if identical(items_of(container), items) else refill(container, items)
