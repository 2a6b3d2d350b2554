"""Converts between the records and the JSON that is stored, and upgrades older JSON as it is read.

Format 1 has no files of frozen tensors, and lacks some keys. Format 2 has other keys in a bucket, for which
`remote.contents` looks too. No other module knows how an earlier version stored anything.
"""

import ast
import hashlib
import json
import math
import re
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import MISSING, Field, fields, is_dataclass
from enum import Enum
from functools import cache
from types import NoneType, UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from onward.base import schedules
from onward.base.clock import Clock
from onward.base.durations import Duration, duration
from onward.base.errors import MOST_LEVELS, Cause, StoreError
from onward.base.schedules import Schedule
from onward.runs import events
from onward.runs.events import Event, Failed, Paused, Started, Window
from onward.runs.records import EVENT, CheckpointInfo, Manifest, Record, RunInfo, State, Witness

FORMAT = 3
# What JSON of the wrong shape raises.
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)

T = TypeVar("T")
Json = dict[str, Any]

_KINDS = {name: kind for kind, name in events.NAMES.items()}
# What changes during a run, and so is in no checkpoint.
_CHANGING: Json = {"status": State.INTERRUPTED, "reason": None, "result": None, "settings": {}, "code": {}}
_OWN_CLASS = re.compile(r'(?<![^"])onward(?!\.recipes)(?:\.[a-z_]+)+\.(_?[A-Z]\w*)(?![^"])')  # whole, or in quotes


class MalformedKeyError(ValueError):
    def __init__(self, key: str) -> None:
        super().__init__(f"its {key!r} is missing or altered")


def check_format(version: object, place: object) -> None:
    if isinstance(version, int) and version > FORMAT:
        raise StoreError(
            f"{place} has format version {version}, and this onward reads up to version {FORMAT}; upgrade onward"
        )


# Any record.


def strict(value: Any) -> Any:
    """Puts null in place of the numbers that JSON lacks."""
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def to_json(value: Any) -> str:
    return json.dumps(strict(value), indent=2, ensure_ascii=False) + "\n"


def json_line(values: Mapping[str, Any]) -> str:
    return json.dumps(strict(dict(values)), ensure_ascii=False)


@cache
def _fields_of(kind: type) -> list[tuple[Field[Any], Any]]:
    hints = get_type_hints(kind, localns={"Duration": Duration})
    return [(field, hints[field.name]) for field in fields(kind)]


def _is_default(field: Field[Any], value: Any) -> bool:
    return bool(value == field.default or (field.default_factory in (list, dict) and not value))


def stored(value: Any) -> Any:
    """Converts a record to plain data, without the fields that are no part of its value."""
    if isinstance(value, Clock):
        return {field.name: getattr(value, field.name) for field in fields(value) if field.name != "horizon"}
    if is_dataclass(value):
        held = ((field, getattr(value, field.name)) for field in fields(value) if field.compare)
        return {field.name: stored(item) for field, item in held if not _is_default(field, item)}
    if isinstance(value, list):
        return [stored(item) for item in value]
    if isinstance(value, dict):
        return {key: stored(item) for key, item in value.items()}
    return value.value if isinstance(value, Enum) else value


def _record(kind: type[T], content: Json) -> T:
    """Builds a record from the keys that it knows. A missing key gives the default, or None if the type allows it."""
    values = {}
    for field, hint in _fields_of(kind):  # type: ignore[arg-type]
        if field.name in content or (field.default is MISSING and field.default_factory is MISSING):
            try:
                values[field.name] = _typed(hint, content.get(field.name))
            except MALFORMED:
                raise MalformedKeyError(field.name) from None
    return kind(**values)


def _typed(hint: Any, value: Any) -> Any:
    if hint is Any:
        return value
    if isinstance(hint, UnionType):
        return None if value is None and NoneType in hint.__args__ else _typed(hint.__args__[0], value)
    if isinstance(value, (int | float) if hint is float else hint if isinstance(hint, type) else ()):
        return value
    if get_origin(hint) is list and isinstance(value, list):
        return [_typed(get_args(hint)[0], item) for item in value]
    if get_origin(hint) is dict:
        return {key: _typed(get_args(hint)[1], item) for key, item in value.items()}
    if isinstance(value, dict):
        return _record(hint, value)
    if issubclass(hint, Enum):
        return hint(value)
    raise TypeError(hint)


# run.json


def is_run_json(content: object) -> bool:
    """Tells onward's run.json, however damaged otherwise, from another program's file of that name."""
    return isinstance(content, dict) and isinstance(content.get("format"), int) and "status" in content


def read_run_json(content: Json, place: str) -> RunInfo:
    check_format(content["format"], place)
    for key, value in content.items():
        if _depth(value) > 2 * MOST_LEVELS:
            raise MalformedKeyError(key)
    info = _run_info(content)
    if info.status is State.FINISHED and info.result is None:
        raise MalformedKeyError("result")
    return info


def sound_run_json(text: bytes | None, place: object) -> RunInfo | None:
    """Gives None for a run.json that is missing or damaged."""
    with suppress(*MALFORMED):
        if is_run_json(content := json.loads(text or b"")):
            return read_run_json(content, str(place))
    return None


def _depth(value: Any) -> int:
    level, depth = [value], 0
    while holders := [node for node in level if isinstance(node, dict | list)]:
        level = [item for holder in holders for item in (holder.values() if isinstance(holder, dict) else holder)]
        depth += 1
    return depth


def _run_info(content: Json) -> RunInfo:
    if not (isinstance(content.get("id"), str) and re.fullmatch("[0-9a-f]{32}", content["id"])):  # as in format 1
        lasting = ascii([content.get("started"), content.get("settings")])
        content = content | {"id": uuid.uuid5(uuid.NAMESPACE_OID, lasting).hex}
    if isinstance(content.get("result"), dict):
        content = content | {"result": {"tables": []} | content["result"]}
    return _record(RunInfo, content)


def run_json(info: RunInfo, owner: str | None = None) -> str:
    """Gives the file's text. `owner` names the start that may write to the folder."""
    return to_json({"format": FORMAT, **stored(info), **({"owner": owner} if owner else {})})


def owner_in(text: bytes) -> str | None:
    """Reads the owner alone, also from a run.json that is otherwise damaged."""
    try:
        owner = json.loads(text)["owner"]
    except MALFORMED:
        return None
    return owner if isinstance(owner, str) else None


def rebuilt_run_info(about: CheckpointInfo, settings: Json) -> RunInfo:
    """Gives the info of a run that was interrupted at this checkpoint. One of format 1 has only the settings."""
    unknown = {"seed": settings["seed"], "until": "", "horizon": "", "versions": {}, "hardware": {}, "data": {}}
    return _run_info((stored(about.run) or unknown) | _CHANGING | {"settings": settings})


# A checkpoint.


def _seal(content: Json) -> str:
    sealed = {key: value for key, value in content.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(sealed, sort_keys=True).encode()).hexdigest()


def manifest_json(step: int, about: CheckpointInfo, files: Mapping[str, str]) -> str:
    facts = stored(about)
    if about.run is not None:
        facts["run"] = {key: value for key, value in facts["run"].items() if key not in _CHANGING}
    content = json.loads(json.dumps({"format": FORMAT, "step": step, "about": facts, "files": files}))
    return json.dumps(content | {"sha256": _seal(content)}, indent=2)


def read_manifest(text: bytes, place: object) -> Manifest | None:
    """Gives None for a manifest that is not as it was written."""
    try:
        content = json.loads(text)
        if content["sha256"] != _seal(content):
            return None
        check_format(content["format"], place)
        about = content["about"]
        uncounted = None if content["step"] else 0  # format 1 counts neither tokens nor samples
        counts = dict.fromkeys(("tokens", "samples", "previous_tokens", "previous_samples"), uncounted)
        about["clock"] = counts | about["clock"]
        about["run"] = _run_info(about["run"] | _CHANGING) if about.get("run") else None
        return _record(Manifest, content)
    except MALFORMED:
        return None


def plain_entry(tree: Any, *keys: str) -> Any:
    """Decodes an entry of nested dicts in state.json that holds nothing but dicts, lists, text and finite numbers."""
    for key in keys:
        tree = {name: value for name, value in tree["dict"] if isinstance(name, str)}[key]
    if isinstance(tree, list):
        return [plain_entry(item) for item in tree]
    return {key: plain_entry(value) for key, value in tree["dict"]} if isinstance(tree, dict) else tree


def with_plain_entry(tree: Any, key: str, value: Any) -> Any:
    """Replaces an entry of a dict in state.json by a value of the kind that `plain_entry` reads."""

    def encoded(item: Any) -> Any:
        if isinstance(item, dict):
            return {"dict": [[name, encoded(inner)] for name, inner in item.items()]}
        return [encoded(inner) for inner in item] if isinstance(item, list) else item

    return {"dict": [[name, encoded(value) if name == key else old] for name, old in tree["dict"]]}


def filled_entries(tree: Any) -> list[str]:
    """Names the entries of a dict in state.json that are not empty."""
    return [name for name, value in tree["dict"] if value and value != {"dict": []}]


def without_own_modules(value: Any) -> Any:
    """Shortens "onward.core.schedules.Cosine" to "onward.Cosine", at any depth and also within the text of JSON.

    States, configs and sweeps name onward's classes by their modules, which move between versions.
    """
    if isinstance(value, dict):
        return {key: without_own_modules(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_own_modules(item) for item in value]
    return _OWN_CLASS.sub(r"onward.\1", value) if isinstance(value, str) and "onward." in value else value


# mirror.json


def upgraded_index(content: Json) -> Json:
    """Format 2 lists the key and the checksum of each file of each checkpoint, and no unfinished steps."""
    if content["format"] > 2:
        return content | {"keys": {}}
    entries = content["checkpoints"]
    keys = {sha: key for entry in entries.values() for key, sha in entry["files"].values()}
    kept = {step: entry["permanent"] for step, entry in entries.items()}
    return content | {"checkpoints": kept, "unfinished": [], "keys": keys}


# The logs.


def record_line(record: Record) -> Json:
    return {"step": record.step, "epoch": record.epoch, "split": record.split, **record.values}


def read_record(line: Json) -> Record:
    values = dict(line)
    return Record(values.pop("step"), _typed(int, values.pop("epoch")), _typed(str, values.pop("split")), values)


def read_witness(line: Json) -> Witness:
    return _record(Witness, line)


def event_line(event: Event) -> Json:
    content: Json = stored(event)
    figures = content.pop("figures", {})
    if isinstance(event, Started) and event.changes:
        content["changes"] = [change.text for change in event.changes]
        content["changed"] = [change.setting for change in event.changes]
    name = {} if isinstance(event, Window) else {EVENT: events.NAMES[type(event)]}
    return {"step": event.step, "time": event.time, **name, **content, **figures}


def read_event(line: Json) -> Event:
    """An event of a kind that this version does not know is a plain `Event`."""
    kind = _KINDS.get(line[EVENT], Event) if EVENT in line else Window
    content = {"time": line["time"]} | _upgraded_event(kind, line)
    known = {EVENT, "changed", *(field.name for field, _ in _fields_of(kind))}  # type: ignore[arg-type]
    return _record(kind, content | {"figures": {key: value for key, value in line.items() if key not in known}})


def _upgraded_event(kind: type[Event], line: Json) -> Json:
    """Older lines have some facts only within their sentences."""
    if issubclass(kind, Started):
        texts = line.get("changes", [])
        names = line.get("changed") or [text.removeprefix("the number of ").partition(" ")[0] for text in texts]
        changes = [{"setting": name, "text": text} for name, text in zip(names, texts, strict=True)]
        return {"processes": 1} | line | {"changes": changes}
    if kind is Paused:
        reason = str(line.get("reason"))
        cause = reason if reason.startswith("SIG") else Cause.TIME_LIMIT if "time limit" in reason else Cause.PAUSE
        return {"cause": cause} | line
    return {"cause": Cause.FAILURE} | line if kind is Failed else line


# Settings.


def upgraded_settings(
    before: Mapping[str, Any], now: Mapping[str, Any], by_value: Callable[[str], bool | None]
) -> Json:
    """Fills in the present value wherever format 1 stored no more than a type, as "a Namespace".

    Args:
        by_value: Tells whether objects of the class with that name are now stored by value; None if none is loaded.
            A prompt such as "a cat" looks like such a placeholder, and so does an object that still has no plain form.
    """

    def is_outdated(old: Any, new: Any) -> bool:
        if not isinstance(old, str) or not re.fullmatch(r"a \S+", old):
            return False
        if old == "a function":  # which any callable was
            return isinstance(new, dict) or (isinstance(new, str) and new.startswith(("function ", "class ")))
        known = by_value(old.removeprefix("a "))
        return not isinstance(new, str | None) if known is None else known

    def filled(old: Any, new: Any) -> Any:
        if old == new:
            return old
        if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
            return [filled(*pair) for pair in zip(old, new, strict=True)]
        if isinstance(old, dict) and isinstance(new, dict):
            return {key: filled(item, new.get(key)) for key, item in old.items()}
        return new if is_outdated(old, new) or without_own_modules(old) == without_own_modules(new) else old

    upgraded = {}
    for name, old in before.items():
        if name in now:
            upgraded[name] = filled(old, now[name])
        else:  # each of its fields may now have a name of its own
            parts = {key: value for key, value in now.items() if key.startswith(name + ".")}
            upgraded |= parts if is_outdated(old, parts or None) else {name: old}
    return upgraded


def upgraded_sweep_plan(before: Mapping[str, Any], now: Mapping[str, Any]) -> Json:
    """Fills in the settings that a sweep's plan used to leave out for their last word, and drops two that it had."""
    words = ("device", "compile", "tune", "shard", "cache", "keep")
    left_out = {name: value for name, value in now.items() if name.rpartition(".")[2] in words}
    dropped = (".timeout", ".deterministic")
    kept = {name: value for name, value in before.items() if name in now or not name.endswith(dropped)}
    return left_out | {name: without_own_modules(value) for name, value in kept.items()}


def read_schedule(text: str) -> Schedule | None:
    """Rebuilds a built-in schedule from its setting. Gives None for a function, a torch scheduler or a user's class."""
    quoted = re.sub(r"\d[\w.+-]* [a-z%]+", r"'\g<0>'", text)  # its durations
    try:
        schedule = _schedule_value(ast.parse(quoted, mode="eval").body)
    except (SyntaxError, ValueError):
        return None
    return schedule if isinstance(schedule, Schedule) and repr(schedule) == text else None


def _schedule_value(node: ast.expr) -> Any:
    match node:
        case ast.Call(ast.Name(name), [], keywords):
            kind = getattr(schedules, name, None)
            if not (isinstance(kind, type) and issubclass(kind, Schedule)):
                raise ValueError(name)
            schedule = object.__new__(kind)
            vars(schedule).update({str(keyword.arg): _schedule_value(keyword.value) for keyword in keywords})
            return schedule
        case ast.List(items):
            return [_schedule_value(item) for item in items]
        case ast.Constant(str(text)):
            return duration(text)
    return ast.literal_eval(node)
