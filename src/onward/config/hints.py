"""Reads the scalars of a config by the types of their settings, which YAML knows nothing of."""

import os
import pkgutil
import sys
import types
import typing
from collections.abc import Mapping, Sequence
from contextlib import suppress
from enum import Enum
from typing import Annotated, Any, Literal, get_args, get_origin

from onward.config.file import Bare
from onward.runs.formats import without_own_modules

_TRUTH = {"yes": True, "on": True, "1": True, "no": False, "off": False, "0": False}


def alternatives(hint: Any) -> list[Any]:
    if get_origin(hint) is Annotated:
        return alternatives(get_args(hint)[0])
    if get_origin(hint) in (typing.Union, types.UnionType):
        return [kind for member in get_args(hint) for kind in alternatives(member)]
    return [hint]


def _is_text(hint: Any, text: str) -> bool:
    if get_origin(hint) is Literal:
        return text in get_args(hint)
    return isinstance(hint, type) and issubclass(hint, str | os.PathLike | Enum)


def takes_text(hint: Any, text: str) -> bool:
    return any(_is_text(kind, text) for kind in alternatives(hint))


def typed(value: Any, hint: Any = Any) -> Any:
    """Gives `value` without any `Bare`. Where `hint` says nothing, a scalar is what it looks like."""
    kinds = alternatives(hint)
    if isinstance(value, Bare | str) and (public := _public_path(value.text if isinstance(value, Bare) else value)):
        return public
    if isinstance(value, bool) or (isinstance(value, str) and _only_numbers(kinds)):
        value = Bare(value if isinstance(value, str) else str(value).lower())
    if isinstance(value, Bare):
        return _scalar(value, hint)
    if isinstance(value, list):
        return [typed(item, _item_hint(kinds, index)) for index, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    if "init_args" in value and isinstance(path := typed(value.get("class_path")), str):
        fields = _fields(path)
        return {
            key: {name: typed(item, fields.get(name, Any)) for name, item in entry.items()}
            if key == "init_args" and isinstance(entry, dict)
            else typed(entry)
            for key, entry in value.items()
        }
    fields = {name: field for kind in kinds if isinstance(kind, type) for name, field in _fields(kind).items()}
    mappings = [get_args(kind) for kind in kinds if _holds(kind, Mapping) and len(get_args(kind)) == 2]
    return {key: typed(item, fields.get(key, mappings[0][1] if mappings else Any)) for key, item in value.items()}


def _public_path(text: str) -> str | None:
    """Gives the lasting name of a public class of onward's that is named by a module, which may have moved."""
    short: str = without_own_modules(text)
    return short if short != text and hasattr(sys.modules["onward"], short.removeprefix("onward.")) else None


def _only_numbers(kinds: list[Any]) -> bool:
    return all(kind in (int, float, bool, type(None)) for kind in kinds)


def _scalar(bare: Bare, hint: Any) -> Any:
    kinds, found = alternatives(hint), bare.value()
    if found is None or (type(found) in kinds and not isinstance(found, str)):
        return found
    if takes_text(hint, bare.text) and not (type(found) is int and float in kinds):
        return bare.text
    if bare.text == "None" and type(None) in kinds:
        return None
    if bool in kinds and _only_numbers(kinds) and bare.text.lower() in _TRUTH:
        return _TRUTH[bare.text.lower()]
    for number in (int, float):
        if number in kinds:
            with suppress(ValueError):
                return number(bare.text)  # 007, 10_000, inf
    return int(found) if int in kinds and isinstance(found, float) and found.is_integer() else found  # 1e5 steps


def _holds(hint: Any, container: type) -> bool:
    origin = get_origin(hint)
    return isinstance(origin, type) and issubclass(origin, container)


def _item_hint(kinds: list[Any], index: int) -> Any:
    for kind in kinds:
        items = get_args(kind)
        if get_origin(kind) is tuple and Ellipsis not in items:
            return items[index] if index < len(items) else Any
        if items and _holds(kind, typing.Iterable) and not _holds(kind, Mapping):
            return items[0]
    return Any


def _fields(owner: str | type) -> dict[str, Any]:
    with suppress(ImportError, AttributeError, NameError, TypeError, ValueError):  # jsonargparse reports what matters
        found = pkgutil.resolve_name(owner) if isinstance(owner, str) else owner
        return typing.get_type_hints(found.__init__ if isinstance(found, type) else found)  # type: ignore[misc]
    return {}


def only_lists(hint: Any) -> bool:
    return all((get_origin(kind) or kind) in (list, tuple, set, Sequence, type(None)) for kind in alternatives(hint))


def only_words(hint: Any) -> list[str]:
    """Lists the words of a `Literal`, if the setting takes nothing else but None."""
    kinds = [kind for kind in alternatives(hint) if kind is not type(None)]
    words = [word for kind in kinds for word in (get_args(kind) if get_origin(kind) is Literal else [kind])]
    return words if all(isinstance(word, str) for word in words) else []


def is_plain_list(value: Any, hint: Any) -> bool:
    """Tells whether the value is a list of text or whole numbers that fits `hint` as it stands."""
    wanted = [get_args(kind) for kind in alternatives(hint) if get_origin(kind) in (list, Sequence)]
    return isinstance(value, list) and any(
        (kind,) in wanted and all(type(item) is kind for item in value) for kind in (str, int)
    )


def placeholder(hint: Any) -> str:
    """Gives what `--help` shows in place of a value."""
    return "|".join(dict.fromkeys(_name(kind) for kind in alternatives(hint) if kind is not type(None)))


def _name(hint: Any) -> str:
    if get_origin(hint) is Literal:
        return "{" + ",".join(map(str, get_args(hint))) + "}"
    kind = get_origin(hint) or hint
    if not isinstance(kind, type) or kind is Any or kind.__module__.startswith("jsonargparse"):
        return "VALUE"
    if issubclass(kind, Enum):
        return "{" + ",".join(kind.__members__) + "}"
    if kind.__module__ == "torch" and kind.__name__ in ("device", "dtype"):
        return kind.__name__.upper()
    names = {bool: "BOOL", int: "INT", float: "FLOAT", str: "TEXT", os.PathLike: "PATH", Mapping: "DICT"}
    return next((name for base, name in (names | {typing.Iterable: "LIST"}).items() if issubclass(kind, base)), "CLASS")
