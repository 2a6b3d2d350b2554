"""Settings and config values as plain data, for JSON and YAML."""

import math
import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import yaml
from torch import Tensor

from onward.core.durations import Duration
from onward.core.schedules import Schedule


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
