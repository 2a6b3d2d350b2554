"""Compares the settings of a resumed run with those that it ran with."""

import re
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

from onward.base.describe import is_outdated_placeholder
from onward.base.durations import Duration, Span, duration
from onward.base.errors import UsageError

# A recipe's settings of these names say how it runs, not what it learns.
FREE = {"workers", "num_workers", "device", "compile", "tune", "shard", "cache", "save_every", "log_every", "keep"}


class Declared:
    """A trainer's settings as its user gave them. What a `fit` has done to them, as a scheduler does, is no change.

    Attributes:
        left: The settings as the last `fit` left them.
    """

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}
        self.left: dict[str, Any] = {}

    def read(self, now: dict[str, Any]) -> dict[str, Any]:
        untouched = {name for name in now.keys() & self.left.keys() if now[name] == self.left[name]}
        self._values = {name: self._values.get(name, now[name]) if name in untouched else now[name] for name in now}
        return self._values


# By optimizer, since a notebook's cell makes a new trainer around the one that the last fit has worked on.
_declared: WeakKeyDictionary[object, Declared] = WeakKeyDictionary()


def declared_for(optimizer: object) -> Declared:
    return _declared.setdefault(optimizer, Declared())


def _filled(old: Any, new: Any) -> Any:
    """`old`, with the new value wherever an earlier version stored no more than a type."""
    if old == new:
        return old
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [_filled(*pair) for pair in zip(old, new, strict=True)]
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: _filled(item, new.get(key)) for key, item in old.items()}
    return new if is_outdated_placeholder(old, new) else old


def _with_placeholders_filled(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    filled = {}
    for name, old in before.items():
        if name in now:
            filled[name] = _filled(old, now[name])
            continue
        fields = {key: value for key, value in now.items() if key.startswith(name + ".")}  # each has a name of its own
        filled |= fields if is_outdated_placeholder(old, fields or None) else {name: old}
    return filled


def changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """The old value of each setting that differs."""
    before = _with_placeholders_filled(before, now)
    changed = {name: before.get(name) for name in [*before, *now] if before.get(name) != now.get(name)}
    # An option that another version of torch adds to an optimizer, or drops, is no change by the user.
    return {
        name: old
        for name, old in changed.items()
        if (name in before and name in now) or "optimizer." not in name.replace("/", ".") or name.startswith("config.")
    }


def _sets_limit(value: Any, limit: Duration) -> bool:
    if isinstance(value, str):
        try:
            return duration(value) in (limit, *limit.spans())
        except UsageError:
            return False
    spans: list[Span] = list(limit.spans())
    return isinstance(value, int | float) and any(span.amount in (value, value * 60, value * 3600) for span in spans)


def needing_consent(
    before: Mapping[str, Any], now: Mapping[str, Any], old_limit: Duration, limit: Duration
) -> list[str]:
    """Each change, in words. A recipe's setting that is the limit itself, such as `epochs`, may change."""
    listed = []
    changed = changes(before, now)
    limits = [
        name
        for name, old in changed.items()
        if limit != old_limit and _sets_limit(old, old_limit) and _sets_limit(now.get(name), limit)
    ]
    if len(limits) > 1:  # another setting has the same values by chance
        limits = [
            name for name in limits if re.search("epoch|step|iter|token|sample|until|limit|time|hour|minute", name)
        ]
    has_config = any(name.startswith("config.") for name in now)
    for name, old in changed.items():
        if name.startswith("config."):
            if name in limits or not has_config or name.rpartition(".")[2] in FREE or name.endswith("compute.timeout"):
                continue
        elif name == "accumulate" and before["batches_per_step"] == now["batches_per_step"]:
            continue  # it makes up for another number of processes
        label = name.removeprefix("config.")
        if name.endswith(".lr") and name.removesuffix("lr") + "initial_lr" in now:
            label += " at the start of its schedule"
        listed.append(f"{label} was {old!r} and is now {now.get(name)!r}")
    return list(dict.fromkeys(listed))
