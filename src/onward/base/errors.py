"""The library's own errors. Each says what is wrong, where, and what to do."""

import errno
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from enum import StrEnum
from numbers import Integral, Real

from onward.base.secrets import masked
from onward.base.warned import tell

MOST_LEVELS = 100  # of a config that is stored. Python could not walk one of several hundred


class Cause(StrEnum):
    """Why an attempt at a run has ended, which decides whether it is started again. The values are stored."""

    KILL = "kill"
    HANG = "hang"
    FAILURE = "failure"
    STORAGE = "storage error"  # a disk or a bucket has failed, and may work later
    LOST_PROCESS = "lost process"  # another rank has failed
    REFUSAL = "refusal"  # the same command would be refused again
    PAUSE = "pause"
    TIME_LIMIT = "time limit"
    FINISHED = "extension"  # users see it only beside a later start


class OnwardError(Exception):
    """Every error that onward raises on purpose derives from this class."""

    cause = Cause.FAILURE

    def __str__(self) -> str:
        return masked(super().__str__())


class UsageError(OnwardError, ValueError):
    """A setting, a review or the data is not what onward needs."""

    cause = Cause.REFUSAL


class MonitorError(UsageError):
    """The monitored score is missing, or is not what its reader needs."""


class StoreError(OnwardError):
    """A run folder or checkpoint cannot be read or written."""

    def __init__(self, message: str, cause: Cause = Cause.REFUSAL) -> None:
        super().__init__(message)
        self.cause = cause


class NonFiniteError(OnwardError, FloatingPointError):
    """Training produced NaN or infinity, or diverged beyond recovery. `step` is where, if that is known."""

    def __init__(self, finding: str, step: int | None = None, advice: str = "") -> None:
        super().__init__(f"{finding}; {advice}" if advice else finding)
        self.finding, self.step = finding, step


class OnwardWarning(UserWarning):
    """Warns that the run goes on, but perhaps not as its author meant."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*arguments)
        tell(str(self))  # `warnings.warn` makes the object before it asks any filter

    def __str__(self) -> str:
        return masked(super().__str__())


class IncompleteStateWarning(OnwardWarning):
    """The data's `state_dict` does not bring it back to its position, so each resume replays the epoch."""


_STORAGE_ERRNOS = {getattr(errno, name, -1) for name in ("ENOSPC", "EDQUOT", "EIO", "ESTALE", "EROFS", "ETIMEDOUT")}


def cause_of(error: BaseException) -> Cause:
    """Classifies any exception, onward's own or not."""
    if isinstance(error, OnwardError):
        return error.cause
    return Cause.STORAGE if isinstance(error, OSError) and error.errno in _STORAGE_ERRNOS else Cause.FAILURE


def storage_error(verb: str, path: object, error: Exception) -> StoreError:
    """Builds the error for a read or a write that the system has failed, with the system's reason."""
    return StoreError(f"could not {verb} {path}: {getattr(error, 'strerror', None) or error}", Cause.STORAGE)


def listed(items: Sequence[object], most: int = 4, separator: str = ", ") -> str:
    """Joins the first few items for a message, as in "a, b and 3 more"."""
    rest = f"{separator.removeprefix(',')}and {len(items) - most} more" if len(items) > most else ""
    return separator.join(map(str, items[:most])) + rest


def not_among(what: str, name: object, where: str, options: Iterable[object]) -> UsageError:
    """Builds the error for a wrong name, which lists the right ones and suggests the closest."""
    names = [str(option) for option in options]
    shown = ", ".join(names[:40]) + (", ..." if len(names) > 40 else "")
    close = get_close_matches(str(name), names, n=1)
    hint = f"; did you mean {close[0]!r}?" if close else ""
    return UsageError(f"{what} {name!r} is not among {where} ({shown or 'there are none'}){hint}")


def whole_number(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def number_between(name: str, value: object, low: float, high: float, *, closed: bool = False) -> float:
    """Gives `value` as a float, or refuses it. The ends of the range are allowed only if it is `closed`."""
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        if low < number < high or (closed and number in (low, high)):
            return number
    if high == float("inf"):
        wanted = f"of at least {low:g}" if closed else f"above {low:g}"
    else:
        wanted = f"from {low:g} to {high:g}" if closed else f"above {low:g} and below {high:g}"
    raise UsageError(f"{name} must be a number {wanted}, not {value!r}")
