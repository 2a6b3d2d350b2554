"""Looks over a run's plan before its first step."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch.nn.modules import batchnorm

from onward.base.clock import Clock
from onward.base.durations import Count, Duration, Epochs, Percent, Span, Steps, Tokens
from onward.base.errors import MonitorError, UsageError
from onward.base.nested import is_readable
from onward.base.schedules import Curve, Schedule
from onward.base.seeding import preserved_randomness
from onward.compute.optimizers import non_model_parameters
from onward.core.core import Core
from onward.core.opening import Opened
from onward.data.corpus.mixed import Mixed
from onward.data.iterated import ReplaySource
from onward.loop.optimizer_checks import check_schedulers, note_schedulers
from onward.loop.training import Training
from onward.writers.logger import RunLogger

_SECONDS = [0.0, *(3.0**power for power in range(-6, 16))]  # from a millisecond to months
_FEWEST_STEPS, _MOST_STEPS = 10, 1000  # without a loss: to rule out chance, and to stand for a long epoch


def check_plan(training: Training, clock: Clock, run: Opened) -> None:
    """Refuses what cannot work, and notes what keeps the run from being exact."""
    logger = run.logger
    if training.runtime.sharded:
        _check_sharding(training)
    _check_monitor(training)
    note_schedulers(training)
    _check_batch_norm(training, logger)
    _check_epochs(training, logger)
    _check_first_objective(training)
    if cause := next(wall_time_causes(training, clock, training.experiment.log_every), None):
        run.inexact.append(f"it changes training by wall time: {cause}")


def sets_out(training: Training, core: Core) -> bool:
    """Tells whether this start decides the plan: it begins a run or changes one, and is not a tool's."""
    return training.overrides.stop_rules and (core.run.checkpoint is None or bool(core.proof.accepted))


def is_recipe(core: Core) -> bool:
    """Tells whether the run is one of the command line's, so that a cure is to be given as a command."""
    return "recipe" in (core.run.options.config or {})


def check_intent(training: Training, core: Core) -> None:
    """Refuses what will not work as it seems. It may have been meant, so a run that has begun with it goes on."""
    if sets_out(training, core):
        check_schedulers(training)
        if not training.stream.sized:
            _check_whole_epochs(training)
            _check_schedules_move(training, core.clock, core.logger)


def _check_sharding(training: Training) -> None:
    unfit = [type(hook).__name__ for hook in training.hooks.all if not getattr(hook, "shardable", True)]
    if len(training.train_steps) > 1:
        unfit.append("several objectives")
    if any(non_model_parameters(state.optimizer, training.model) for state in training.optimizers):
        unfit.append("parameters outside the model")
    if unfit:
        raise UsageError(f"shard=True cannot be combined with {unfit[0]}")


def _steered_by_score(training: Training) -> list[str]:
    """Names the methods that change training according to the monitored score."""
    hooks = [type(hook).__name__ for hook in training.hooks.builtin if hook.steers]
    return hooks + ["ReduceLROnPlateau" for rates in training.rates if rates.follows_score]


def _check_monitor(training: Training) -> None:
    readers = _steered_by_score(training)
    readers += [type(hook).__name__ for hook in training.hooks.builtin if hook.needs_monitor]
    if readers and training.validator.monitor is None:
        raise MonitorError(f"{readers[0]} follows a monitored score; give the trainer validate=Validate(...)")
    for rates in training.rates:
        if rates.follows_score and (mode := vars(rates.scheduler)["mode"]) != (best := training.validator.ranking.mode):
            raise MonitorError(f"ReduceLROnPlateau has mode={mode!r}, but the monitor is best at its {best}")


def _check_batch_norm(training: Training, logger: RunLogger) -> None:
    layers = (module for module in training.model.modules() if isinstance(module, batchnorm._BatchNorm))
    if training.modes.optimizers and any(layer.training and layer.track_running_stats for layer in layers):
        name = type(training.modes.optimizers[0].optimizer).__name__
        logger.inform(
            f"{name} is scored at other weights than those that BatchNorm's statistics come from; "
            "EMA(0, refresh_batch_norm=True) scores the same weights with statistics of their own"
        )


def check_learning(training: Training, clock: Clock, *, ended: bool) -> None:
    """Refuses a run in which no batch has counted: after an epoch, or at its end if a review skips them on purpose."""
    has_waited = (clock.epoch_ended and clock.step >= _FEWEST_STEPS) or clock.step == _MOST_STEPS
    if not (training.overrides.stop_rules and (ended or has_waited)):
        return
    skips = any(step.losses.was_skipped or step.every is not None for step in training.train_steps)
    if ended or not any(training.runtime.world.all_gather(skips)):
        raise UsageError(
            f"no batch has given a loss to learn from in {clock.step} steps, as each had a count of 0; "
            "see whether every target is ignored or masked"
        )


def _check_first_objective(training: Training) -> None:
    if any(isinstance(span, Tokens) for span in _spans_in(training.train_steps[0].every)):
        raise UsageError(
            f"the first objective's every is '{training.train_steps[0].every}', but tokens are counted only when that "
            "objective takes part; put another one first, or give its interval in steps or samples"
        )


def check_counters(training: Training, clock: Clock) -> None:
    """Refuses, on resuming, a duration in a unit that the checkpoint has no count of."""
    for span in _counted_spans(training, clock):
        span.elapsed(clock)


def check_counts(training: Training, clock: Clock, run: Opened) -> None:
    """Refuses, after a start's first step, a count that has to be guessed. A run under way has the benefit of doubt."""
    is_new = clock.step == 1 and (run.checkpoint is None or run.on_disk)  # a replay takes that step in memory
    for step in training.train_steps if is_new else ():
        step.losses.sizes.refuse_guess(training.stream.reader.known_batches())
    tokens = next((span for span in _counted_spans(training, clock) if isinstance(span, Tokens)), None)
    losses = training.train_steps[0].losses
    is_sound = losses.sizes.counts_tokens or (losses.sizes.counts_tokens is None and not is_new)
    if tokens is not None and losses.counts_rows and not is_sound:
        raise UsageError(
            f"the review gives no count, so nothing tells how many tokens a batch adds towards '{tokens}'; return "
            "Review(loss, count=...) with the number of tokens that the loss averages over, or count in samples"
        )


def _counted_spans(training: Training, clock: Clock) -> Iterator[Count]:
    """Yields every duration in tokens or samples that the run's settings hold."""
    experiment = training.experiment
    holders = [experiment.keep, experiment.recover, *experiment.validations, *training.rates, *training.hooks.all]
    values = [experiment.until, clock.horizon, experiment.log_every, experiment.save_every]
    values += [step.every for step in training.train_steps]
    values += [value for holder in holders for value in getattr(holder, "__dict__", {}).values()]
    settings = [value for value in filter(is_readable, values) if isinstance(value, Duration | Schedule)]
    return (span for span in _spans_in(settings) if isinstance(span, Count))


def _spans_in(value: Any) -> Iterator[Span]:
    if isinstance(value, Duration):
        yield from value.spans()
    elif isinstance(value, Schedule):
        yield from _spans_in(list(vars(value).values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _spans_in(item)


def _check_schedules_move(training: Training, clock: Clock, logger: RunLogger) -> None:
    """Refuses a schedule that would stand still, as epochs do over data without a length until one ends."""
    schedules = [("the learning rate", rates.schedule) for rates in training.rates]
    schedules += [(type(hook).__name__, vars(hook).get("schedule")) for hook in training.hooks.builtin]
    start = Clock(step=1, horizon=clock.horizon)
    for what, schedule in schedules:
        if schedule is None or not _varies(schedule, [replace(start, epochs=part) for part in (0, 0.01, 0.5, 0.99)]):
            continue
        fault = f"the training data has no length, so the schedule of {what}"
        cure = "give the limit and the schedule in steps, or give the data a __len__"
        if training.experiment.until == Epochs(1):
            raise UsageError(f"{fault} would stay at its first value, {schedule(start):g}, for the whole run; {cure}")
        if what == "the learning rate" and not schedule(start):
            raise UsageError(f"{fault} would stay at 0 for the whole first epoch; {cure}")
        logger.inform(f"{fault} moves only when an epoch ends")


def _check_epochs(training: Training, logger: RunLogger) -> None:
    """Tells of a validation by epochs that a run with another limit may never reach."""
    until, validations = training.experiment.until, training.experiment.validations
    validates_by_epoch = validations and isinstance(validations[0].every, Epochs)
    if not validates_by_epoch or any(isinstance(span, Epochs) for span in until.spans()):
        return
    if any(reader.feed.limit is None and reader.source.length() is None for reader in training.stream.readers):
        logger.inform(
            f"validation is due every {validations[0].every}, but the training data has no length; if it "
            "never ends, give Validate an interval in steps"
        )
    if any(isinstance(getattr(reader.feed.data, "dataset", None), Mixed) for reader in training.stream.readers):
        logger.inform(
            f"validation is due every {validations[0].every}, and an epoch is the whole mix; if the run is shorter, "
            "give Validate an interval in tokens or steps"
        )


def _check_whole_epochs(training: Training) -> None:
    experiment = training.experiment
    triggers = [experiment.until, experiment.log_every, *(validate.every for validate in experiment.validations)]
    fractional = [span for span in _spans_in(triggers) if isinstance(span, Epochs) and span.amount % 1]
    if fractional:
        raise UsageError(
            f"the training data has no length, so nothing tells when '{fractional[0]}' have passed; give that in "
            "steps, or give the data a __len__"
        )


def wall_time_causes(training: Training, clock: Clock, log_every: Duration) -> Iterator[str]:
    """Yields what makes training depend on wall time. Saving, logging and stopping by it do not."""
    validations = [plan.timed or _is_timed(plan.every, clock) for plan in training.experiment.validations]
    if any(validations[:1]):
        for method in _steered_by_score(training):
            yield f"{method} acts on validations that fall by wall time"
    if training.recovery.rollback and (_is_timed(log_every, clock) or any(validations)):
        yield "Rollback acts at logs or validations that fall by wall time"
    for rates in training.rates:
        if _is_timed([rates.schedule, rates.scheduler_every], clock) or _varies_with_time(rates.schedule, clock):
            yield "the learning rate schedule follows wall time"
    if _is_timed([step.every for step in training.train_steps], clock):
        yield "an objective takes part by wall time"
    for hook in training.hooks.builtin:
        settings = list(vars(hook).values())
        if not hook.only_stops and (_is_timed(settings, clock) or _varies_with_time(vars(hook).get("schedule"), clock)):
            yield f"{type(hook).__name__} follows wall time"


def _is_timed(value: Any, clock: Clock) -> bool:
    """Tells whether it is, or holds, a duration in wall time or in shares of a run that wall time limits."""
    return any(
        span.timed or (isinstance(span, Percent) and _varies_with_time(lambda place: place.fraction, clock))
        for span in _spans_in(value)
    )


def _varies_with_time(schedule: Curve | None, clock: Clock) -> bool:
    """Tries a schedule at many times: now, and a step on, since a warm-up makes any product 0 at first."""
    if schedule is None:
        return False
    places = (clock, replace(clock, step=clock.step + 1, epochs=clock.epochs + 1e-3))
    return any(_varies(schedule, [replace(place, seconds=time) for time in _SECONDS]) for place in places)


def _varies(schedule: Curve, clocks: list[Clock]) -> bool:
    values = set()
    with preserved_randomness(), suppress(Exception):  # it may not be made for such clocks; the real call will tell
        for clock in clocks:
            values.add(float(schedule(clock)))
    return len(values) > 1


def validation_clocks(training: Training, clock: Clock) -> list[Clock] | None:
    """Forecasts clocks from the first monitored validation to the run's end. None where the steps are not known."""
    validate, last, epoch = training.experiment.validations[0], planned_steps(training), training.stream.steps_in(1)
    if last is None or validate.timed or validate.every.timed or validate.every.counted:
        return None

    def at(step: int) -> Clock:
        length = epoch or math.inf
        return Clock(step, step / length, previous_epochs=(step - 1) / length, horizon=clock.horizon)

    first = 0
    if not validate.before_training:
        first = bisect_left(range(last), True, 1, key=lambda step: validate.every.reached(at(step)))
    return [at(step) for step in (*range(first, last, max(1, (last - first) // 100)), last)]


def planned_steps(training: Training) -> int | None:
    """Gives the run's limit in steps, where that can be known ahead."""
    spans = [span for span in training.experiment.until.spans() if not span.timed]
    if len(spans) != 1 or spans[0].counted:
        return None
    return int(spans[0].amount) if isinstance(spans[0], Steps) else training.stream.steps_in(spans[0].amount)


def planned_length(training: Training) -> Steps | Count | None:
    """Gives the run's limit as the progress bar counts it."""
    steps = planned_steps(training)
    counts = (span for span in training.experiment.until.spans() if isinstance(span, Count))
    return next(counts, None) if steps is None else Steps(steps)


def claim_iterators(training: Training, spent: list[object]) -> None:
    """Refuses an iterator that an earlier fit has read from, since replaying it would drop batches."""
    for reader in training.stream.readers:
        if isinstance(reader.source, ReplaySource) and reader.source.one_shot:
            if any(reader.feed.data is iterator for iterator in spent):
                raise UsageError(
                    f"the {reader.name} data is a generator that an earlier fit has read from; "
                    "give the generator function itself, or a new generator"
                )
            spent.append(reader.feed.data)
