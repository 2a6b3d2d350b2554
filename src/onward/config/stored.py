"""The settings of a run: its config.yaml, which users may edit, made whole by the record in run.json."""

import os
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from onward.base.describe import flat, to_yaml
from onward.base.errors import OnwardWarning, UsageError, storage_error
from onward.config.file import read_own_config
from onward.config.hints import typed
from onward.config.names import option
from onward.runs.layout import CONFIG
from onward.runs.locate import open_run
from onward.runs.records import CONFIG_PREFIX, config_in

RUN_THE_SCRIPT = "run its script again, or read its weights with onward.load_weights"


@dataclass(frozen=True)
class Lost:
    """Stands for a setting that config.yaml has lost in whole or in part, and holds the value in run.json."""

    value: Any


def stored_config(run: str | os.PathLike[str], instead: str = RUN_THE_SCRIPT) -> tuple[str, dict[str, Any]]:
    """Gives the name of a run's recipe, and its config for `Recipe.resolve`. `instead` advises a script's user."""
    folder = open_run(run)
    settings = folder.require_info().settings
    recorded = _recorded_config(settings)
    file = f"{folder.address}/{CONFIG}"
    try:
        stored, text = read_own_config(content, file) if (content := folder.read(CONFIG)) else ({}, "")
    except OSError as error:
        raise storage_error("read", file, error) from None
    except UsageError as error:
        if "recipe" not in recorded:
            raise
        raise UsageError(f"{error}. Mend the file, or delete it to use the settings in run.json") from None
    last = next(reversed(stored), "")
    if last in recorded and (_ends_within(text, last, recorded[last]) or _lacks_last_keys(stored, last, settings)):
        del stored[last]
    stored |= {key: Lost(value) for key, value in recorded.items() if key not in stored}
    given = stored.get("recipe")
    name = given.value if isinstance(given, Lost) else typed(given, str)
    if not isinstance(name, str):
        raise UsageError(f"{folder.name} names no recipe, as `onward train` did not make it; {instead}")
    return name, stored


def with_lost_settings(stored: Mapping[str, Any], wanted: Collection[str], source: str) -> dict[str, Any]:
    """Puts back the lost settings that are `wanted`. The others may be gone because the recipe no longer has them."""
    lost = {key: value.value for key, value in stored.items() if isinstance(value, Lost) and key in wanted}
    for key, value in lost.items():
        if _may_have_dotted_keys(value):
            raise UsageError(
                f"{source} has lost the setting {key}; put it back, or give {option(key)}. The run's run.json lists "
                f"its values as config.{key}.*"
            )
    if lost:
        warnings.warn(
            f"{source} has lost {', '.join(lost)}, so the values in the run's run.json are used",
            OnwardWarning,
            stacklevel=1,
        )
    return {key: value for key, value in stored.items() if not isinstance(value, Lost)} | lost


def _recorded_config(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Nests the config again that run.json holds under dotted names."""
    config: dict[str, Any] = {}
    for name, value in config_in(settings).items():
        _insert(config, name.removeprefix(CONFIG_PREFIX), value)
    return config


def _insert(mapping: dict[str, Any], name: str, value: Any) -> None:
    key, dot, rest = name.partition(".")
    if dot and isinstance(mapping.setdefault(key, {}), dict):
        _insert(mapping[key], rest, value)
    else:
        mapping.setdefault(name, value)  # "a" after "a.b" must not hide that there was a dotted key


def _may_have_dotted_keys(value: Any) -> bool:
    """Tells whether nesting may have been wrong: run.json has one name for {"a.b": 1} and {"a": {"b": 1}}.

    Only an object's arguments are surely nested.
    """
    if not isinstance(value, dict):
        return False
    if "class_path" in value:
        return any(map(_may_have_dotted_keys, value.get("init_args", {}).values())) or "dict_kwargs" in value
    return any(
        isinstance(item, dict) and ("class_path" not in item or _may_have_dotted_keys(item)) for item in value.values()
    )


def _ends_within(text: str, key: str, value: Any) -> bool:
    """Tells whether the file stops part of the way through this setting, as onward wrote it."""
    written = to_yaml({key: value}).rstrip("\n")
    rest = f"{key}:" + f"\n{text}".rpartition(f"\n{key}:")[2]
    return rest != written and written.startswith(rest)


def _lacks_last_keys(stored: Mapping[str, Any], key: str, settings: Mapping[str, Any]) -> bool:
    """Tells whether the file stops within a mapping with dots in its keys, whose text cannot be written again."""
    present = list(flat(CONFIG_PREFIX, {key: stored[key]}))
    recorded = [name for name in settings if name.startswith(f"{CONFIG_PREFIX}{key}.")]
    return len(present) < len(recorded) and present == recorded[: len(present)]
