"""Compares two logs of the same steps, for the check of a restart and for a replay."""

import re
from typing import Any, NamedTuple

from onward.base.ranking import is_score
from onward.runs.formats import strict
from onward.runs.records import RETURNED_TO, Record, event_name

_OF_TRAINING = {"loss", "grad_norm", "lr", RETURNED_TO}
# Words under which users log what the machine did. Such values never repeat, and training does not depend on them.
_OF_THE_MACHINE = re.compile(
    r"(?<![a-z])(time|timestamp|runtime|wall|walltime|clock|elapsed|duration|eta|hours|minutes|seconds?|secs?|ms|ns"
    r"|per.s|speed|throughput|latency|[fist]ps|t?flops|mfu|gpu|cpu|mem|memory|v?ram|rss|[mg]i?b|kwh)(?![a-z])|/s$",
    re.IGNORECASE,
)


class Difference(NamedTuple):
    """A value that two logs disagree on.

    Attributes:
        decisive: Whether onward itself logs that value, so that training has certainly gone another way. A value of the
            user's may measure the machine under a name that does not say so.
    """

    text: str
    decisive: bool


def first_difference(earlier: Record, now: Record) -> Difference | None:
    """Compares the values that two lines of one split and step share. A decisive difference comes first."""
    found = [
        Difference(
            f"the {event_name(now) or now.split} {name} was {_shown(earlier.values[name])} and is now {_shown(value)}",
            decisive=not _OF_TRAINING.isdisjoint(name.split("/")),
        )
        for name, value in strict(dict(now.values)).items()
        if earlier.values.get(name, value) != value and (is_score(name) or not _OF_THE_MACHINE.search(name))
    ]
    return max(found, key=lambda difference: difference.decisive, default=None)


def _shown(value: Any) -> str:
    return "not finite" if value is None else repr(value)
