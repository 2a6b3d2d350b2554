"""The settings of a run: its config.yaml, which users may edit, made whole by the record in run.json."""

import os
import re
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from onward.base.describe import flat, to_yaml
from onward.base.errors import OnwardWarning, UsageError, storage_error
from onward.base.secrets import MASK, masked_settings, named_values
from onward.config.file import Bare, parse, read_own_config
from onward.config.hints import typed
from onward.config.names import Flags, option
from onward.runs.layout import CONFIG
from onward.runs.locate import open_run
from onward.runs.records import CONFIG_PREFIX, config_in

RUN_THE_SCRIPT = "run its script again, or read its weights with onward.load_weights"
_OWN_LOOP = f"it ran in a loop of its own, without onward's Trainer, so {RUN_THE_SCRIPT}"


@dataclass(frozen=True)
class Lost:
    """Stands for a setting that config.yaml has lost in whole or in part, and holds the value in run.json."""

    value: Any


def stored_config(run: str | os.PathLike[str], instead: str = RUN_THE_SCRIPT) -> tuple[str, dict[str, Any]]:
    """Gives the name of a run's recipe, and its config for `Recipe.resolve`. `instead` advises a script's user."""
    folder = open_run(run)
    info = folder.require_info()
    settings, instead = info.settings, _OWN_LOOP if info.is_own_loop else instead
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


def with_secrets(
    stored: Mapping[str, Any], flags: Flags, defaults: Callable[[], Mapping[str, Any]], source: str
) -> dict[str, Any]:
    """Fills in each masked value from a flag, the environment or the recipe's default, or asks for it."""
    given = {_short(name): text for name, text in flags}

    def filled(value: Any, name: str) -> Any:
        if isinstance(value, dict) and not any(MASK in key for key in value):
            return {key: filled(item, f"{name}.{key}") for key, item in value.items()}
        if not any(MASK in f"{key} {item}" for key, item in named_values(value)):
            return value
        short = _short(name)
        variable = "ONWARD_" + re.sub(r"\W", "_", short).upper()
        if (text := given.get(short) or os.environ.get(variable)) is not None:
            return parse(text, variable) if isinstance(value, list | dict) else Bare(text)
        if any(short.startswith(f"{flag}.") for flag in given) and not isinstance(value, list):
            return value  # a flag replaces what holds it
        default = flat("", defaults()).get(name)
        if default is not None and masked_settings({name: default})[name] == typed(value):
            return default
        raise UsageError(f"{source} has masked a secret in {short}; give {option(short)}, or set {variable}")

    overridden = {name for name, value in stored.items() if name in given and not isinstance(value, dict)}
    return {
        name: filled(value, name) for name, value in stored.items() if not (name in overridden and MASK in str(value))
    }


def _short(name: str) -> str:
    return name.replace("-", "_").replace(".init_args.", ".")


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
