"""The settings that a resumed run must share with its first start."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np
import yaml
from torch import Tensor, nn

from onward.compute.weights import plain
from onward.core.durations import Duration, Span, duration
from onward.core.errors import UsageError
from onward.core.schedules import Schedule

if TYPE_CHECKING:
    from onward.loop.run import Run

# A recipe's settings of these names say how it runs, not what it learns.
FREE = {"workers", "num_workers", "device", "compile", "tune", "shard", "cache", "save_every", "log_every", "keep"}


def described(value: Any) -> Any:
    """A value as JSON will give it back, and free of memory addresses."""
    if isinstance(value, Tensor | np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): described(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [described(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return repr(value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Duration | Schedule | PurePath):
        return re.sub(r" at 0x\w+", "", str(value))  # a schedule of the user's may hold any object
    return "a function" if callable(value) else f"a {type(value).__name__}"


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.Node:
        """PyYAML would leave 1e3 unquoted, and fold some of Unicode's line breaks into spaces."""
        doubtful = not text.isprintable() or re.fullmatch(r"[-+.0-9eE]+|[-+]?infinity", text, re.IGNORECASE)
        return self.represent_scalar("tag:yaml.org,2002:str", text, style='"' if doubtful else None)


_Dumper.add_representer(str, _Dumper.represent_text)


def to_yaml(config: Mapping[str, Any]) -> str:
    return yaml.dump(described(config), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def flat(prefix: str, config: Mapping[str, Any]) -> dict[str, Any]:
    dotted: dict[str, Any] = {}
    for key, value in config.items():
        dotted |= flat(f"{prefix}{key}.", value) if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return dotted


def settings_of(run: Run, config: Mapping[str, Any] | None) -> dict[str, Any]:
    trainer = run.trainer
    settings: dict[str, Any] = {
        **flat("config.", config or {}),
        "seed": run.seed,
        "accumulate": trainer.accumulate,
        "batches_per_step": run.stream.batches,
        "sync_batch_norm": trainer.compute.sync_batch_norm,
        "precision": trainer.compute.precision,
        "recover": trainer.recover and repr(trainer.recover),
        **run.validator.settings(),
        **run.hooks.settings(),
    }
    for learner in run.learners:
        settings |= learner.settings()
    for reader in run.stream.readers:
        feed = reader.feed
        settings[f"{reader.name}.batch_size"] = getattr(feed.batcher, "batch_size", None)
        settings |= {f"{reader.name}.sampler.{name}": number for name, number in _sampler_numbers(feed.data).items()}
        settings[f"{reader.name}.batches"] = feed.limit
        settings[f"{reader.name}.epochs_between"] = feed.period
        settings[f"{reader.name}.chunks"] = feed.chunking and vars(feed.chunking)
    for name, module in run.model.named_modules():
        if isinstance(module, nn.modules.dropout._DropoutNd):
            settings[f"model.{plain(name)}.p"] = module.p
    return {name: described(value) for name, value in settings.items()}


def _sampler_numbers(data: Any) -> dict[str, Any]:
    """The arguments that a batch sampler of the user's has in place of a `batch_size`, such as a number of tokens."""
    sampler = getattr(data, "batch_sampler", None)
    constructor = getattr(type(sampler), "__init__", None)
    if hasattr(sampler, "batch_size") or not inspect.isfunction(constructor):
        return {}
    names = [name for name in inspect.signature(constructor).parameters if not re.search("epoch|step|iter|rank", name)]
    return {name: value for name in names if isinstance(value := getattr(sampler, name, None), int | float)}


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


def changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """The old value of each setting that differs."""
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
        limits = [name for name in limits if re.search("epoch|step|iter|until|limit|time|hour|minute", name)]
    has_config = any(name.startswith("config.") for name in now)
    for name, old in changed.items():
        if name.startswith("config."):
            if name in limits or not has_config or name.rpartition(".")[2] in FREE:
                continue
        elif name == "accumulate" and before["batches_per_step"] == now["batches_per_step"]:
            continue  # it makes up for another number of processes
        label = name.removeprefix("config.")
        if name.endswith(".lr") and name.removesuffix("lr") + "initial_lr" in now:
            label += " at the start of its schedule"
        listed.append(f"{label} was {old!r} and is now {now.get(name)!r}")
    return list(dict.fromkeys(listed))
