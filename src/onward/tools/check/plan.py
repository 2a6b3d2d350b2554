"""Chooses the few steps of a long run at which something new may happen."""

import math
from dataclasses import dataclass
from types import FunctionType

from onward.core.clock import Clock
from onward.core.durations import Duration, Epochs, Percent, Seconds, Span, Steps
from onward.loop.trainer import Trainer
from onward.tools.object_walker import ObjectWalker, code_parts

OPENING = 6  # steps that are taken one after the other
PACE = 0.125  # the seconds that a rehearsed step counts for, so that triggers by wall time repeat
_MOST_PLACES = 20
_LONGEST = 10**9


@dataclass(frozen=True)
class CheckPlan:
    """The steps to rehearse, by the numbers that they have in the real run.

    Attributes:
        epoch: The steps in a real epoch.
        steps: In rising order.
    """

    epoch: int
    steps: list[int]


def clock_at(step: int, epoch: int, horizon: Duration | None) -> Clock:
    before = max(step - 1, 0)
    return Clock(step, step / epoch, step * PACE, before / epoch, before * PACE, horizon)


def _last_step(until: Duration, epoch: int) -> int:
    candidates = sorted(_step_of(span, epoch, 0) for span in until.spans())
    return next((step for step in candidates if until.reached(clock_at(step, epoch, until))), _LONGEST)


def _step_of(span: Span, epoch: int, last: int) -> int:
    size = {Steps: 1, Epochs: epoch, Seconds: 1 / PACE, Percent: last / 100}[type(span)]
    return math.ceil(span.amount * size - 1e-9)


def _landmarks(trainer: Trainer, epoch: int, last: int) -> list[int]:
    """Each duration in the trainer, and each number in the user's hooks and reviews read as a place in the run."""
    reach = ObjectWalker(trainer)
    spans: list[Span] = [span for each in trainer.validations for span in each.every.spans()]
    numbers: dict[bool, list[object]] = {True: [], False: []}
    for reached in reach.walk(empty=False):
        value, in_hook = reached.value, reached.path.startswith("hooks.")
        if reached.in_data:
            break
        if isinstance(value, Span):
            spans.append(value)
        elif isinstance(value, FunctionType) and reach.is_own(value):
            for code in code_parts(value.__code__):
                if {"step", "epoch", "epochs", "fraction"} & {*code.co_names, *code.co_varnames}:
                    constants = [each if isinstance(each, tuple | frozenset) else [each] for each in code.co_consts]
                    numbers[True] += [number for group in constants for number in group]
        elif reached.own and not reached.path.startswith("model"):
            numbers[in_hook].append(value)
    for number in (*numbers[True], *numbers[False]):
        if type(number) is int and number > 0:
            spans += [Steps(number), Epochs(number)] if number <= last else []
        elif type(number) is float and 0.05 <= number < 1:
            spans.append(Percent(100 * number))
    return [_step_of(span, epoch, last) for span in spans]


def make_plan(trainer: Trainer, epoch: int) -> CheckPlan:
    last = _last_step(trainer.until, epoch)
    fixed = {*range(1, OPENING + 1), epoch, epoch + 1, last // 2, last - 1, last}
    places = dict.fromkeys([*_landmarks(trainer, epoch, last), 2 * epoch, last * 3 // 4])
    chosen = [place for place in places if OPENING <= place < last][:_MOST_PLACES]
    # `after_step` sees a place at the step that ends on it; `before_step` and the review, at the next.
    steps = fixed | {place + offset for place in chosen for offset in (0, 1)}
    return CheckPlan(epoch, sorted(step for step in steps if 0 < step <= last))
