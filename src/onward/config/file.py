"""Reads YAML and JSON configs, strictly and within bounds."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from onward.base.errors import MOST_LEVELS, UsageError
from onward.base.secrets import masked

# The limits are for what users give, where a wrong path may name a checkpoint. A run's own may be larger.
_MOST_BYTES = 64 << 20
_MOST_LEVELS = 32
_MOST_EXPANDED = 100_000  # values that aliases may make of a short file

_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be"]
_MARKED_ENCODINGS = ["utf_8", "utf_16"]  # this UTF-16 needs a byte order mark, so no file can be taken for the other

_WORDS = dict.fromkeys(("", "~", "null", "Null", "NULL")) | {
    spelling: word == "true" for word in ("true", "false") for spelling in (word, word.title(), word.upper())
}
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,99})")
_FLOAT = re.compile(r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?")
_NON_FINITE = re.compile(r"[-+]?(\.inf|\.nan|Infinity)", re.IGNORECASE)


@dataclass(frozen=True)
class Bare:
    """A scalar without quotes. Only the type of its setting can tell whether `1.10` is a number or text."""

    text: str

    def value(self) -> Any:
        """Reads the text as YAML 1.2 does, except that `007` is text; `no`, `12:30` and dates are too."""
        if _INTEGER.fullmatch(self.text):
            return int(self.text)
        if _FLOAT.fullmatch(self.text):
            return float(self.text)
        if _NON_FINITE.fullmatch(self.text):
            return float(self.text.replace(".", ""))
        return _WORDS.get(self.text, self.text)


class FileKind(NamedTuple):
    """How messages speak of a file of settings: its name, a line that it might hold, and the cure if it is empty."""

    noun: str
    example: str
    if_empty: str


_CONFIG = FileKind("config", "epochs: 10", "leave --config out to use the defaults")


def read_config(path: str | Path, kind: FileKind = _CONFIG) -> dict[str, Any]:
    """Reads the settings in a file of the user's, with each unquoted scalar as a `Bare`."""
    name = f"the {kind.noun} {path}"
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise UsageError(f"could not read {name}: {error.strerror}") from None
    if len(content) > _MOST_BYTES:
        raise UsageError(f"{name} is larger than 64 MiB; keep data in files of its own, and name those")
    text = _decoded(content, name, _ENCODINGS)
    if not text.strip():  # as a failed export leaves it
        raise UsageError(f"{name} is empty; {kind.if_empty}")
    return _settings(parse(text, str(path)), name, kind.example)


def read_own_config(content: bytes, path: str) -> tuple[dict[str, Any], str]:
    """Gives the settings and the text of a run's config.yaml, which is as large and as deep as its recipe made it."""
    name = f"the config {path}"
    text = _decoded(content, name, _MARKED_ENCODINGS)
    return _settings(parse(text, path, most_levels=2 * MOST_LEVELS), name, _CONFIG.example), text


def _decoded(content: bytes, name: str, encodings: list[str]) -> str:
    from charset_normalizer import from_bytes  # `--help` need not wait for it

    # Any finite threshold would refuse some configs for looking too little like prose.
    match = from_bytes(content, cp_isolation=encodings, threshold=math.inf, preemptive_behaviour=False).best()
    if match is None:
        raise UsageError(f"{name} is not text in UTF-8 or UTF-16; save it as UTF-8")
    return str(match)


def _settings(tree: Any, name: str, example: str) -> dict[str, Any]:
    if isinstance(tree, Bare) and tree.value() is None:
        return {}
    if not isinstance(tree, dict):
        raise UsageError(f"{name} must map names to values, as in `{example}`, in UTF-8 or UTF-16 text")
    return tree


def parse(text: str, where: str, most_levels: int = _MOST_LEVELS) -> Any:
    """Builds the tree of a JSON or YAML text. `where` names the text in errors."""
    most_values = max(_MOST_EXPANDED, len(text))  # only aliases give more values than there are characters
    problem: str | None
    line: int | None
    try:
        # YAML would be enough, but for JSON's tabs and its escapes of characters beyond 16 bits.
        try:
            tree = json.loads(text, object_pairs_hook=_unique, parse_int=Bare, parse_float=Bare, parse_constant=Bare)
        except json.JSONDecodeError:
            if where.lower().endswith(".json"):
                raise
            tree = _Composer(text, most_levels, most_values).document()
        return _bounded(tree, most_levels, most_values)
    except json.JSONDecodeError as error:
        problem, line = f"this is not valid JSON: {error.msg}", error.lineno
    except RecursionError:
        problem, line = _too_deep(most_levels).problem, None
    except yaml.MarkedYAMLError as error:
        problem = ", ".join(filter(None, (error.context, error.problem)))
        line = error.problem_mark.line + 1 if error.problem_mark else None
    except yaml.YAMLError as error:
        problem, line = str(error).partition("\n")[0], None
    if not line:
        raise UsageError(f"{where}: {problem}")
    # It is masked before it is cut, and its repr shows invisible characters.
    quoted = masked("".join(text.split("\n")[line - 1 : line]).rstrip("\r")[:10_000])[:60]
    raise UsageError(f"{where}, line {line}{f' ({quoted!r})' if quoted else ''}: {problem}")


def _refusal(problem: str, event: Any = None) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=event and event.start_mark)


def _too_deep(most_levels: int) -> yaml.MarkedYAMLError:
    return _refusal(f"it is nested more than {most_levels} levels deep")


def _too_many() -> yaml.MarkedYAMLError:
    return _refusal(f"its aliases expand to more than {_MOST_EXPANDED:,} values")


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise _refusal(f"the key {key!r} is given twice; keep one")
        mapping[key] = value
    return mapping


def _bounded(tree: Any, most_levels: int, most_values: int) -> Any:
    """Refuses a tree that is too deep or too large. Aliases can make one vast to walk that was small to build."""
    level, count = [tree], 0
    for _ in range(most_levels + 1):
        holders = [node for node in level if isinstance(node, dict | list)]
        count += sum(map(len, holders))
        if count > most_values:
            raise _too_many()
        if not holders:
            return tree
        level = [item for holder in holders for item in (holder.values() if isinstance(holder, dict) else holder)]
    raise _too_deep(most_levels)


class _Composer:
    """Builds a tree from YAML's events. PyYAML's own loaders drop repeated keys and the spelling of scalars."""

    def __init__(self, text: str, most_levels: int, most_values: int) -> None:
        # The fast parser refuses these escapes, which PyYAML writes for a file name that is not valid UTF-8.
        fast = yaml.__with_libyaml__ and not re.search(r"\\uD[89A-F]", text)
        self._events: Iterator[Any] = yaml.parse(text, yaml.CSafeLoader if fast else yaml.SafeLoader)
        self._most_levels, self._most_values = most_levels, most_values
        self._anchors: dict[str, Any] = {}
        self._count = 0

    def document(self) -> Any:
        trees = []
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                tree = self._node(event, 0)
                if tree != Bare(""):
                    trees.append(tree)
                if len(trees) > 1:
                    raise _refusal("a second document begins here; a config is one", event)
        return trees[0] if trees else Bare("")

    def _spend(self, values: int) -> None:
        self._count += values
        if self._count > 2 * self._most_values:  # keys count here too
            raise _too_many()

    def _node(self, event: Any, depth: int) -> Any:
        self._spend(1)
        if depth > self._most_levels:
            raise _too_deep(self._most_levels)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise _refusal(f"the alias *{event.anchor} refers to nothing that is complete before it", event)
            return self._anchors[event.anchor]
        tag = (event.tag or "").replace("tag:yaml.org,2002:", "!!")
        if tag not in ("", "!!str", "!!int", "!!float", "!!bool", "!!null", "!!seq", "!!map"):
            raise _refusal(f"the tag {tag} is not read; name an object by its class_path", event)
        node: Any
        if isinstance(event, yaml.ScalarEvent):
            node = event.value if tag == "!!str" or (event.style and not tag) else Bare(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = [self._node(item, depth + 1) for item in self._members()]
        else:
            node = self._mapping(depth + 1)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _members(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _mapping(self, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for event in self._members():
            key, value = self._node(event, depth), self._node(next(self._events), depth)
            if key == Bare("<<"):
                for source in value if isinstance(value, list) else [value]:
                    if not isinstance(source, dict):
                        raise _refusal("only mappings can be merged with <<", event)
                    self._spend(len(source) + len(merged))
                    merged = source | merged
                continue
            name = key.text if isinstance(key, Bare) else key
            if not isinstance(name, str):
                raise _refusal("a key must be a name", event)
            if name in own:
                raise _refusal(f"the key {name!r} is given twice; keep one", event)
            own[name] = value
        return merged | own
