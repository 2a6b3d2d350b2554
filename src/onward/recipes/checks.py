"""Checks a recipe's settings before any data is read, and reports what is wrong with its data."""

import math
from collections.abc import Iterable

from onward import UsageError

# In a dict of arguments, no type says that these words are meant as booleans. So they arrive as text, which is true.
TRUTH = dict.fromkeys(("yes", "on", "true"), True) | dict.fromkeys(("no", "off", "false"), False)


def require_positive(**settings: float | None) -> None:
    for name, value in settings.items():
        if value is not None and not 0 < value < math.inf:
            raise UsageError(f"{name} must be above 0, not {value!r}")


def require_not_negative(**settings: float | None) -> None:
    for name, value in settings.items():
        if value is not None and not 0 <= value < math.inf:
            raise UsageError(f"{name} must be 0 or more, not {value!r}")


def require_below_one(**settings: float) -> None:
    for name, value in settings.items():
        if not value < 1:
            raise UsageError(f"{name} is a share, such as 0.1, so it must be below 1, not {value!r}")


def problems_in(source: object, lines: Iterable[str], count: int) -> UsageError:
    listed = "".join(f"\n  {line}" for line in lines)
    return UsageError(f"{source} has {'1 problem' if count == 1 else f'{count} problems'} to mend first:{listed}")
