"""A sweep's space: what varies, checked against the recipe. Each value reaches the recipe as a flag would."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from typing import Any

import numpy as np
import torch
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from onward.base.describe import described, flat
from onward.base.errors import UsageError
from onward.base.secrets import MASK, masked_settings, named_values
from onward.config.file import Bare
from onward.config.hints import only_lists, placeholder, typed
from onward.config.names import Flags, option
from onward.config.recipe import Recipe
from onward.core.settings import is_free
from onward.runs.formats import without_own_modules
from onward.tools.sweep.search import on_grid, size

_RANGES = ("uniform", "log_uniform")
_HOW = "give a list such as [0.1, 0.2], or a range such as {uniform: [0, 1]} or {log_uniform: [1e-4, 1e-1]}"
_WHOLLY_CHECKED = 200  # combinations; of a larger grid each value is checked once


class Space:
    """Turns Optuna's parameters into a recipe's config.

    Args:
        given: The space, from the file `source` or from Python.
        shared: What all trials share, as the arguments of `Recipe.resolve`.

    Attributes:
        axes: What Optuna chooses from: the ranges, and the lists of several values, each of those in JSON.
        seeds: Those that the space lists, if any.
        first: The config of the first value of each axis.
    """

    def __init__(
        self, given: Mapping[str, Any], source: str, recipe: Recipe, shared: tuple[Mapping[str, Any], str, Flags]
    ) -> None:
        self._source, self.recipe, self._shared = source, recipe, (_written(shared[0]), *shared[1:])
        self._texts: dict[str, list[str]] = {}  # a list's values, or a range's ends
        self._derived: dict[str, Callable[[dict[str, Any]], Any]] = {}
        ranges = {name: kind for name, value in self._leaves(given, "") if (kind := self._read(name, value))}
        if not self._texts:
            raise UsageError(f"{source} varies nothing; name a setting and its values, as in `lr: [1e-3, 1e-2]`")
        self.first = self._resolve({})
        self._probes = [self.first]  # by its values on these, a changed derivation is noticed
        self.axes: dict[str, BaseDistribution] = {}
        self.seeds: list[int] = []
        for name, texts in self._texts.items():
            configs = [self.first, *(self._resolve({name: text}) for text in texts[1:])]
            values = [_at(config, name) for config in configs]
            axis = self._range(name, ranges[name], values) if name in ranges else self._list(name, values)
            if name == "seed":
                self.seeds = values
            elif len(values) > 1:
                self.axes[name] = axis
                self._probes += configs[1:]
        if "seed" in ranges or "seed" in self._derived or None in self.seeds:
            raise UsageError(f"{source}: seed takes a list of whole numbers; or leave it out, and ask for more seeds")
        if not ranges and len(self.axes) > 1 and size(self.axes) <= _WHOLLY_CHECKED:
            for number in range(int(size(self.axes))):
                self.config(on_grid(self.axes, number))

    def _leaves(self, given: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for key, value in given.items():
            name = prefix + str(key).replace("-", "_")
            if isinstance(value, Mapping) and value and not any(map(_range_kind, value)):
                yield from self._leaves(value, name + ".")
            else:
                yield name, value

    def _read(self, name: str, value: Any) -> str | None:
        """Gives the kind of range, if it is one."""
        where, kind = f"{self._source}: {name}", None
        if name in self._texts or name in self._derived:
            raise UsageError(f"{where} is given twice; keep one")
        if name in dict(self._shared[2]):
            raise UsageError(f"{where} is also set for all trials by {option(name)}; keep one")
        owner = name.rpartition(".")[0]
        if placeholder(self.recipe.hint(owner)) in ("INT", "FLOAT"):
            raise UsageError(f"{self._source}: {owner} has the unknown key {name.rpartition('.')[2]!r}; {_HOW}")
        if callable(value) and not isinstance(value, type):
            self._derived[name] = value
            return None
        if isinstance(value, Mapping):
            key, ends = next(iter(value.items()), ("", None))
            if len(value) != 1 or not isinstance(ends, list | tuple) or len(ends) != 2:
                raise UsageError(f"{where} is not a range; {_HOW}")
            kind, value = _range_kind(key), ends
        values = list(value) if isinstance(value, list | tuple | range | np.ndarray) else [value]
        if not values or Bare("") in [value for value in values if isinstance(value, Bare)]:
            raise UsageError(f"{where} lacks a value; {_HOW}")
        self._texts[name] = texts = [_flag_text(_written(value)) for value in values]
        if only_lists(self.recipe.hint(name)) and any(text[:1] != "[" and text != "null" for text in texts):
            raise UsageError(f"{where} takes a list, and a space lists the values to try; write [[1, 2], [3, 4]]")
        return kind

    def _list(self, name: str, values: list[Any]) -> BaseDistribution:
        labels = [
            json.dumps(value, ensure_ascii=False)
            for value in without_own_modules(masked_settings({name: values})[name])
        ]
        if repeated := [label for label in labels if labels.count(label) > 1]:
            if MASK in repeated[0]:
                raise UsageError(
                    f"{self._source}: the values of {name} differ only in what is taken for a secret, which no trial "
                    "stores; if it is none, rename the setting"
                )
            raise UsageError(f"{self._source}: {name} lists {repeated[0]:.80} twice; keep one")
        return CategoricalDistribution(labels)

    def _range(self, name: str, kind: str, ends: list[Any]) -> BaseDistribution:
        (low, high), log = ends, kind == "log_uniform"
        if not all(type(end) in (int, float) for end in ends) or not (0 if log else -math.inf) < low < high < math.inf:
            wanted = "two numbers above 0" if log else "two numbers"
            raise UsageError(f"{self._source}: the {kind} range of {name} needs {wanted}, the lower first, not {ends}")
        whole = type(low) is type(high) is int
        return IntDistribution(low, high, log) if whole else FloatDistribution(low, high, log)

    def _resolve(self, chosen: Mapping[str, str]) -> dict[str, Any]:
        texts = {name: choices[0] for name, choices in self._texts.items()} | dict(chosen)
        config = self._with(texts)
        for name, derive in self._derived.items():
            try:
                texts[name] = _flag_text(_written(derive(config)))
            except Exception as error:
                raise UsageError(f"{self._source}: deriving {name} raised {type(error).__name__}: {error}") from error
            config = self._with(texts)
        return config

    def _with(self, texts: Mapping[str, str]) -> dict[str, Any]:
        stored, source, flags = self._shared
        flags = [(name, text) for name, text in flags if name not in texts]  # --seed is only the first of the seeds
        # A class is chosen before its arguments are set, whether here or by a flag.
        inner = {name: text for name, text in texts.items() if "." in name.removesuffix(".class_path")}
        outer = {name: text for name, text in texts.items() if name not in inner}
        flags, places = [*outer.items(), *flags, *inner.items()], {name: f"{self._source}: {name}" for name in texts}
        return self.recipe.resolve(stored, source, flags, later=self._derived, places=places)

    def _chosen(self, params: Mapping[str, Any]) -> dict[str, str]:
        chosen = {}
        for name, axis in self.axes.items():
            listed = isinstance(axis, CategoricalDistribution)
            chosen[name] = self._texts[name][int(axis.to_internal_repr(params[name]))] if listed else repr(params[name])
        return chosen

    def config(self, params: Mapping[str, Any], seed: int | None = None) -> dict[str, Any]:
        return self._resolve(self._chosen(params) | ({} if seed is None else {"seed": str(seed)}))

    def values(self, params: Mapping[str, Any], seed: int) -> dict[str, Any]:
        """Returns the settings that vary. An object is as the space wrote it, without all the defaults of its class."""
        values = {name: json.loads(str(params[name])) for name in self.axes}
        values |= {name: text for name, text in self._chosen(params).items() if _holds_object(values[name])}
        if self._derived:
            with suppress(UsageError):  # which fails the trial
                config = self.config(params, seed)
                values |= {name: _at(config, name) for name in self._derived}
        return masked_settings(values)

    def plan(self) -> dict[str, Any]:
        """Returns what all workers and all starts of a sweep must agree on, however it was spelled."""
        plan = {name: _told(axis) for name, axis in self.axes.items()}
        derived = {name: [_at(probe, name) for probe in self._probes] for name in self._derived}
        shared = {name: value for name, value in flat("", self.first).items() if not is_free(name, value)}
        return (
            dict(without_own_modules(masked_settings(shared | derived))) | plan | {"the list of axes": list(self.axes)}
        )


def _holds_object(value: Any) -> bool:
    return any(name.rpartition(".")[2] == "class_path" for name, _ in named_values(value))


def _told(axis: Any) -> str:
    if isinstance(axis, CategoricalDistribution):
        return f"[{', '.join(map(str, axis.choices))}]"
    return f"{_RANGES[axis.log]} from {axis.low} to {axis.high}"


def _range_kind(key: object) -> str | None:
    spelled = str(key).lower().replace("-", "").replace("_", "")
    return next((kind for kind in _RANGES if kind.replace("_", "") == spelled), None)


def _at(config: Any, name: str) -> Any:
    for key in name.split("."):
        if key not in config:
            config = next((config[part] for part in ("init_args", "dict_kwargs") if key in config.get(part, ())), {})
        config = config.get(key, {})
    return config


def _written(value: Any) -> Any:
    """Converts a value from Python to how a config would hold it."""
    if isinstance(value, Mapping):
        return {str(key): _written(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_written(item) for item in value]
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, type):
        return typed(f"{value.__module__}.{value.__qualname__}")
    if isinstance(value, torch.dtype | torch.device):
        return str(value)
    return value if isinstance(value, Bare) else described(value)


def _flag_text(value: Any, *, inner: bool = False) -> str:
    if isinstance(value, dict):
        items = (f"{json.dumps(key)}: {_flag_text(item, inner=True)}" for key, item in value.items())
        return "{" + ", ".join(items) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(_flag_text(item, inner=True) for item in value) + "]"
    if isinstance(value, Bare):
        if value.value() is None:
            return "null"
        if not isinstance(value.value(), str):
            return value.text
        value = value.text
    return value if isinstance(value, str) and not inner else json.dumps(value, ensure_ascii=False)
