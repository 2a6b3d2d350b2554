"""Chooses the few steps of a long run at which something new may happen."""

import math
from dataclasses import dataclass
from types import FunctionType

from onward.base.clock import Clock
from onward.base.durations import Count, Duration, Epochs, Percent, Seconds, Span, Steps
from onward.loop.trainer import Trainer
from onward.objects.tables import code_parts
from onward.tools.sandbox import ObjectWalker

OPENING = 6  # steps that are taken one after the other
PACE = 0.125  # the seconds that a rehearsed step counts for, so that triggers by wall time repeat
_MOST_PLACES = 20
_LONGEST = 10**9


@dataclass(frozen=True)
class Pace:
    """The steps in a real epoch, and the tokens and samples that each step counts for."""

    epoch: int
    tokens: float = 1
    samples: int = 1


@dataclass(frozen=True)
class CheckPlan:
    """The steps to rehearse, by the numbers that they have in the real run.

    Attributes:
        steps: In rising order.
        counted: Whether they depend on how many tokens and samples a step has.
    """

    steps: list[int]
    counted: bool


def clock_at(step: int, pace: Pace, horizon: Duration | None) -> Clock:
    before = max(step - 1, 0)
    return Clock(
        step,
        epochs=step / pace.epoch,
        seconds=step * PACE,
        previous_epochs=before / pace.epoch,
        previous_seconds=before * PACE,
        horizon=horizon,
        tokens=step * pace.tokens,
        samples=step * pace.samples,
        previous_tokens=before * pace.tokens,
        previous_samples=before * pace.samples,
    )


def _last_step(until: Duration, pace: Pace) -> int:
    candidates = sorted(_step_of(span, pace, 0) for span in until.spans())
    return next((step for step in candidates if until.reached(clock_at(step, pace, until))), _LONGEST)


def _step_of(span: Span, pace: Pace, last: int) -> int:
    if isinstance(span, Count):
        return math.ceil(span.amount / span.elapsed(clock_at(1, pace, None)))
    size = {Steps: 1, Epochs: pace.epoch, Seconds: 1 / PACE, Percent: last / 100}[type(span)]
    return math.ceil(span.amount * size - 1e-9)


def _landmarks(trainer: Trainer, last: int) -> list[Span]:
    """Collects the trainer's durations, and reads each number in hooks and reviews as a place in the run."""
    objects = ObjectWalker(trainer)
    spans: list[Span] = [span for validate in trainer.validations for span in validate.every.spans()]
    likely: list[object] = []  # those of hooks, and of code that reads the clock; they come first, as places are few
    others: list[object] = []
    for slot in objects.walk(empty=False):
        value = slot.value
        if slot.in_data:
            break
        if isinstance(value, Span):
            spans.append(value)
        elif isinstance(value, FunctionType) and objects.code.owns(value):
            for code in code_parts(value.__code__):
                if {"step", "epoch", "epochs", "fraction"} & {*code.co_names, *code.co_varnames}:
                    for constant in code.co_consts:
                        likely += constant if isinstance(constant, tuple | frozenset) else [constant]
        elif slot.own and not slot.path.startswith("model"):
            (likely if slot.path.startswith("hooks.") else others).append(value)
    for number in (*likely, *others):
        if type(number) is int and number > 0:
            spans += [Steps(number), Epochs(number)] if number <= last else []
        elif type(number) is float and 0.05 <= number < 1:
            spans.append(Percent(100 * number))
    return spans


def make_plan(trainer: Trainer, pace: Pace) -> CheckPlan:
    epoch, last = pace.epoch, _last_step(trainer.until, pace)
    spans = _landmarks(trainer, last)
    fixed = {*range(1, OPENING + 1), epoch, epoch + 1, last // 2, last - 1, last}
    places = dict.fromkeys([*(_step_of(span, pace, last) for span in spans), 2 * epoch, last * 3 // 4])
    chosen = [place for place in places if OPENING <= place < last][:_MOST_PLACES]
    # `after_step` sees a place at the step that ends on it; `before_step` and the review, at the next.
    steps = fixed | {place + offset for place in chosen for offset in (0, 1)}
    counted = any(duration.counted for duration in (trainer.until, *spans))
    return CheckPlan(sorted(step for step in steps if 0 < step <= last), counted)
