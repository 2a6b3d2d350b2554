"""Compares what a run has computed twice: the lines of two logs, and a reading with its witness."""

import math
import re
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

from onward.base.ranking import is_score
from onward.runs.formats import strict
from onward.runs.records import RETURNED_TO, Reading, Record, Sketch, event_name

# Under another of these conditions, random numbers are drawn otherwise, or batches dealt out otherwise.
_RESEEDING = {"device", "system", "processes", "torch", "numpy", "compile", "tune"}
_OF_TRAINING = {"loss", "grad_norm", "lr", RETURNED_TO}
# Words under which users log what the machine did. Such values never repeat, and training does not depend on them.
_OF_THE_MACHINE = re.compile(
    r"(?<![a-z])(time|timestamp|runtime|wall|walltime|clock|elapsed|duration|eta|hours|minutes|seconds?|secs?|ms|ns"
    r"|dt|per.s|speed|throughput|latency|[fist]ps|t?flops|mfu|gpu|cpu|mem|memory|v?ram|rss|[mg]i?b|kwh)(?![a-z])|/s$",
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


class Likeness(Enum):
    SAME = auto()  # the same bits
    ROUNDING = auto()
    INCOMPARABLE = auto()  # the conditions are too different for the numbers to tell anything
    DIFFERENT = auto()


def compare_readings(
    noted: Reading, found: Reading, then: Mapping[str, Any], now: Mapping[str, Any]
) -> tuple[Likeness, str]:
    """Compares two readings, taken under these conditions. The text is to follow a subject, such as "step 7".

    Only the numbers decide: a batch may gain a field that changes none.
    """
    differing, sketches = _differing(noted, found), _differing_sketches(noted, found)
    if not (differing or sketches):
        return Likeness.SAME, ""
    changed = [key for key in then if now.get(key, then[key]) != then[key]]
    since = "; ".join(f"{key} was {then[key]} and is now {now[key]}" for key in changed)
    beyond = [name for name in differing if not _within_rounding(name, *differing[name], now, loosely=bool(changed))]
    if differing:  # by a last bit, as the norm of any two clipped gradients does; their direction still tells
        sketches = {name: pair for name, pair in sketches.items() if name in noted.gradients}
    if sketches and not (beyond or changed) and (name := _beyond_rounding(noted, sketches, now)):
        return Likeness.DIFFERENT, f"gives the same loss as before, but differs in {name}"
    if not beyond:
        return Likeness.ROUNDING, f"differs by rounding from what it gave before{f' ({since})' if since else ''}"
    if not _RESEEDING.isdisjoint(changed) and (
        noted.batches != found.batches or not (noted.portable and found.portable)
    ):
        return Likeness.INCOMPARABLE, f"cannot give what it gave before, as {since}"
    old, new = differing[beyond[0]]
    cause = "its batch is another" if noted.batches != found.batches else "its batch is the same"
    return Likeness.DIFFERENT, f"gave the {beyond[0]} {_shown(old)} and now gives {_shown(new)} ({cause})"


def _differing(noted: Reading, found: Reading) -> dict[str, tuple[float | None, float | None]]:
    """Gives both values of each name that the two share and disagree on. A step that has lost its loss differs too."""
    if bool(noted.values) != bool(found.values):
        return {"loss": (next(iter(noted.values.values()), None), next(iter(found.values.values()), None))}
    return {name: (old, new) for name, old in noted.values.items() if (new := found.values.get(name, old)) != old}


def _differing_sketches(noted: Reading, found: Reading) -> dict[str, tuple[Sketch, Sketch]]:
    before, now = noted.gradients | noted.moves, found.gradients | found.moves
    return {name: (old, now[name]) for name, old in before.items() if now.get(name, old).projections != old.projections}


def _beyond_rounding(noted: Reading, sketches: dict[str, tuple[Sketch, Sketch]], now: Mapping[str, Any]) -> str | None:
    """Judges only the first stage that differs: Adam makes a whole step of a gradient's last bit."""
    gradients = [name for name in sketches if name in noted.gradients]
    if gradients:  # that of a group may be mere noise, as a bias's before a normalisation is
        size = math.hypot(*(number for sketch in noted.gradients.values() for number in sketch.projections))
        limit = (0.2 if now.get("precision") else 1e-2) * size
        return next((name for name in gradients if _gap(*sketches[name]) > limit), None)
    name, (old, new) = next(iter(sketches.items()))
    return name if _gap(old, new) > 1e-3 * math.hypot(*old.projections) + 4 * max(old.rounding, new.rounding) else None


def _gap(first: Sketch, second: Sketch) -> float:
    return math.dist(first.projections, second.projections)


def _within_rounding(name: str, old: float | None, new: float | None, now: Mapping[str, Any], *, loosely: bool) -> bool:
    """Allows for rounding even under the same conditions, since those do not tell every make of processor."""
    if old is None or new is None:
        return now.get("precision") == "fp16"  # whose gradients overflow now and then
    if "lr" in name.split("/"):
        return math.isclose(old, new, rel_tol=1e-6)
    relative = 2e-2 if now.get("precision") else 2e-3 if loosely else 1e-5  # TF32 has ten bits
    slack = 10 if name.endswith("gradient norm") else 1  # it is a small difference of large terms
    return math.isclose(old, new, rel_tol=slack * relative, abs_tol=slack * relative / 100)


def repeats_itself(noted: Reading, found: Reading, again: Reading | None) -> bool:
    """Tells whether two computations of what differs from the record agree with each other far better than with it.

    Without a second one, only a batch that is the same makes that likely.
    """
    if again is None:
        return noted.batches == found.batches
    if not _distance(found, again):
        return True
    return found.batches == again.batches and 1000 * _distance(found, again) < _distance(noted, found)


def _distance(first: Reading, second: Reading) -> float:
    pairs = _differing(first, second).values()
    gaps = [1.0 if old is None or new is None else abs(old - new) / max(abs(old), abs(new)) for old, new in pairs]
    if not gaps:
        pair = next(iter(_differing_sketches(first, second).values()), ())
        gaps = [_gap(*pair) / max(math.hypot(*sketch.projections) for sketch in pair)] if pair else []
    return max(gaps, default=0.0)
