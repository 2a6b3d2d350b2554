"""Tells whether a run's training depended on the clock."""

from collections.abc import Iterator
from dataclasses import replace

from onward.core.durations import Duration, Percent
from onward.core.schedules import Curve
from onward.hooks.anneal import Anneal
from onward.hooks.stopping import StopRule
from onward.loop.loop import Run

_READINGS = [0.0, *(3.0**power for power in range(-6, 16))]  # of the wall clock: from a millisecond to months


def ruled_by_wall_time(run: Run, log_every: Duration) -> Iterator[str]:
    """What made training depend on the clock. Saving, logging and stopping by it do not."""

    def varies(curve: Curve) -> bool:
        # Also a step on, since a warm-up makes any product 0 at the start.
        places = [run.clock, replace(run.clock, step=run.clock.step + 1, epochs=run.clock.epochs + 1e-3)]
        return any(len({float(curve(replace(place, seconds=each))) for each in _READINGS}) > 1 for place in places)

    def timed(span: object) -> bool:
        if not isinstance(span, Duration):
            return False
        shares = any(isinstance(each, Percent) for each in span.spans())
        return span.timed or (shares and varies(lambda clock: clock.fraction))

    validations = [each.timed or timed(each.every) for each in run.trainer.validations]
    for hook in run.hooks.methods:
        if isinstance(hook, StopRule):
            continue
        if hook.steers and any(validations[:1]):
            yield f"{type(hook).__name__} acts on validations that fall by wall time"
        if any(map(timed, vars(hook).values())) or (isinstance(hook, Anneal) and varies(hook.schedule)):
            yield f"{type(hook).__name__} follows wall time"
    if run.recovery.rollback and (timed(log_every) or any(validations)):
        yield "Rollback acts at logs or validations that fall by wall time"
    for rates in run.rates:
        if rates.follows_score and any(validations[:1]):
            yield "ReduceLROnPlateau acts on validations that fall by wall time"
        if timed(rates.stock_every) or (rates.curve is not None and varies(rates.curve)):
            yield "the schedule of the rate follows wall time"
    if any(timed(learner.every) for learner in run.learners):
        yield "an objective takes part by wall time"
