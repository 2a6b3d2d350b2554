"""Looks over a run's plan before its first step."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any
from weakref import WeakSet

from torch.nn.modules import batchnorm
from torch.optim import Optimizer

from onward.base.clock import Clock
from onward.base.durations import Count, Duration, Epochs, Percent, Span, Steps, Tokens
from onward.base.errors import MonitorError, UsageError, listed
from onward.base.schedules import Curve, Schedule
from onward.base.seeding import preserved_randomness
from onward.compute.optimizers import non_model_parameters
from onward.compute.weights import strip_compile_prefix
from onward.data.corpus.mixed import Mixed
from onward.data.iterated import ReplaySource
from onward.loop.training import Training
from onward.writers.logger import RunLogger

_scheduled: WeakSet[Optimizer] = WeakSet()  # a later phase of training may go on without the scheduler
_SECONDS = [0.0, *(3.0**power for power in range(-6, 16))]  # from a millisecond to months


def check_plan(training: Training, clock: Clock, logger: RunLogger) -> None:
    """Refuses what cannot work, and warns of what will not work as it seems."""
    if training.runtime.sharded:
        _check_sharding(training)
    _check_monitor(training)
    _check_optimizers(training, logger)
    _check_batch_norm(training, logger)
    _check_epochs(training, logger)
    _check_first_objective(training)
    if not training.stream.sized:
        _check_schedules_move(training, clock, logger)
    if cause := next(wall_time_causes(training, clock, training.experiment.log_every), None):
        logger.warn(f"this run cannot be repeated exactly, since it changes training by wall time: {cause}")


def _check_sharding(training: Training) -> None:
    unfit = [type(hook).__name__ for hook in training.hooks.all if not getattr(hook, "shardable", True)]
    if len(training.train_steps) > 1:
        unfit.append("several objectives")
    if any(non_model_parameters(each.optimizer, training.model) for each in training.optimizers):
        unfit.append("parameters outside the model")
    if unfit:
        raise UsageError(f"shard=True cannot be combined with {unfit[0]}")


def _steered_by_score(training: Training) -> list[str]:
    """Names the methods that change training according to the monitored score."""
    hooks = [type(hook).__name__ for hook in training.hooks.builtin if hook.steers]
    return hooks + ["ReduceLROnPlateau" for rates in training.rates if rates.follows_score]


def _check_monitor(training: Training) -> None:
    readers = _steered_by_score(training) + [
        type(hook).__name__ for hook in training.hooks.builtin if hook.needs_monitor
    ]
    if readers and training.validator.monitor is None:
        raise MonitorError(f"{readers[0]} follows a monitored score; give the trainer validate=Validate(...)")
    for rates in training.rates:
        if rates.follows_score and (mode := vars(rates.scheduler)["mode"]) != (best := training.validator.ranking.mode):
            raise MonitorError(f"ReduceLROnPlateau has mode={mode!r}, but the monitor is best at its {best}")


def _check_optimizers(training: Training, logger: RunLogger) -> None:
    warn = logger.warn
    own = {id(parameter) for parameter in training.model.parameters() if parameter.requires_grad}
    if own and own.isdisjoint(map(id, training.parameters())):
        warn("no optimizer holds a parameter of the model, which will not change; was it made for an earlier model?")
    _scheduled.update(rates.optimizer for rates in training.rates if rates.scheduler)
    in_a_tool = not training.overrides.stop_rules  # which may have set the schedule aside
    users_may_step_it = len(training.hooks.all) > len(training.hooks.builtin)
    for rates in training.rates:
        name = type(rates.optimizer).__name__
        has_scheduler = hasattr(rates.optimizer.step, "_wrapped_by_lr_sched")
        if has_scheduler and rates.optimizer not in _scheduled and not users_may_step_it and not in_a_tool:
            warn(
                f"a scheduler was made for the {name}, but onward does not step it; pass it "
                "to the Objective as schedule=Stepped(scheduler, every=...)"
            )
        if rates.guessed_interval:
            warn(
                f"{type(rates.scheduler).__name__} is stepped at every step; give the interval that you mean as "
                "schedule=Stepped(scheduler, every='1 step') or every='1 epoch'"
            )


def _check_batch_norm(training: Training, logger: RunLogger) -> None:
    layers = (each for each in training.model.modules() if isinstance(each, batchnorm._BatchNorm))
    if training.modes.optimizers and any(each.training and each.track_running_stats for each in layers):
        name = type(training.modes.optimizers[0].optimizer).__name__
        logger.inform(
            f"{name} is scored at other weights than those that BatchNorm's statistics come from; "
            "EMA(0, refresh_batch_norm=True) scores the same weights with statistics of their own"
        )


def check_gradients(training: Training, logger: RunLogger) -> None:
    """Finds, after the first step, a replaced parameter: its successor gets the gradient, and not the update."""
    held = set(map(id, training.parameters()))
    named = [(strip_compile_prefix(name), each) for name, each in training.model.named_parameters()]
    missed = [name for name, each in named if each.grad is not None and id(each) not in held]
    if not missed or held.isdisjoint(id(each) for _, each in named if each.requires_grad):  # that has had its warning
        return
    optimizers = [each.optimizer for step in training.train_steps if step.every is None for each in step.optimizers]
    outside = [parameter for each in optimizers for parameter in non_model_parameters(each, training.model)]
    if any(each.requires_grad and each.grad is None for each in outside):
        logger.warn(
            f"no optimizer holds {listed(missed, 5)}, which will not change, while one holds parameters that are no "
            "longer in the model; make it after the model's last change"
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


def check_token_counts(training: Training, clock: Clock, logger: RunLogger) -> None:
    """Warns, after the first step, of a duration in tokens where the review counts none."""
    tokens = next((span for span in _counted_spans(training, clock) if isinstance(span, Tokens)), None)
    if tokens is not None and training.train_steps[0].losses.counts_rows:
        logger.warn(
            f"the review gives no count, so each sample counts as one token towards '{tokens}'; "
            "return Review(count=...) with the number of tokens that the loss averages over"
        )


def _counted_spans(training: Training, clock: Clock) -> Iterator[Count]:
    """Yields every duration in tokens or samples that the run's settings hold."""
    experiment = training.experiment
    holders = [experiment.keep, experiment.recover, *experiment.validations, *training.rates, *training.hooks.all]
    values = [experiment.until, clock.horizon, experiment.log_every, experiment.save_every]
    values += [each.every for each in training.train_steps]
    values += [value for holder in holders for value in getattr(holder, "__dict__", {}).values()]
    settings = [value for value in values if isinstance(value, Duration | Schedule)]
    return (span for span in _spans_in(settings) if isinstance(span, Count))


def _spans_in(value: Any) -> Iterator[Span]:
    if isinstance(value, Duration):
        yield from value.spans()
    elif isinstance(value, Schedule):
        yield from _spans_in(list(vars(value).values()))
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _spans_in(each)


def _check_schedules_move(training: Training, clock: Clock, logger: RunLogger) -> None:
    """Over data without a length, the clock's epochs stand still until one ends."""
    schedules = [("the learning rate", rates.schedule) for rates in training.rates]
    schedules += [(type(hook).__name__, vars(hook).get("schedule")) for hook in training.hooks.builtin]
    start = Clock(step=1, horizon=clock.horizon)
    for what, schedule in schedules:
        if schedule is None or not _varies(schedule, [replace(start, epochs=each) for each in (0, 0.01, 0.5, 0.99)]):
            continue
        fault = f"the training data has no length, so the schedule of {what}"
        cure = "give the limit and the schedule in steps, or give the data a __len__"
        if training.experiment.until == Epochs(1) and training.overrides.stop_rules:
            raise UsageError(f"{fault} would stay at its first value, {schedule(start):g}, for the whole run; {cure}")
        logger.warn(f"{fault} moves only when an epoch ends, and is {schedule(start):g} for the first; {cure}")


def _check_epochs(training: Training, logger: RunLogger) -> None:
    """Data without a length has no share of an epoch, and may never end one."""
    until, validations = training.experiment.until, training.experiment.validations
    validates_by_epoch = bool(validations) and isinstance(validations[0].every, Epochs)
    ends_by_epoch = any(isinstance(span, Epochs) for span in until.spans())
    endless = any(reader.feed.limit is None and reader.source.length() is None for reader in training.stream.readers)
    if validates_by_epoch and endless and not ends_by_epoch:
        logger.inform(
            f"validation is due every {validations[0].every}, but the training data has no length; if it "
            "never ends, give Validate an interval in steps"
        )
    mixes = any(isinstance(getattr(reader.feed.data, "dataset", None), Mixed) for reader in training.stream.readers)
    if validates_by_epoch and mixes and not ends_by_epoch:
        logger.inform(
            f"validation is due every {validations[0].every}, and an epoch is the whole mix; if the run is shorter, "
            "give Validate an interval in tokens or steps"
        )
    triggers = [until, training.experiment.log_every, *(each.every for each in validations)]
    fractional = [span for each in triggers for span in each.spans() if isinstance(span, Epochs) and span.amount % 1]
    if fractional and not training.stream.sized:
        logger.warn(f"the training data has no length, so '{fractional[0]}' can only be met at the end of an epoch")


def wall_time_causes(training: Training, clock: Clock, log_every: Duration) -> Iterator[str]:
    """Yields what makes training depend on wall time. Saving, logging and stopping by it do not."""
    validations = [each.timed or _is_timed(each.every, clock) for each in training.experiment.validations]
    if any(validations[:1]):
        for method in _steered_by_score(training):
            yield f"{method} acts on validations that fall by wall time"
    if training.recovery.rollback and (_is_timed(log_every, clock) or any(validations)):
        yield "Rollback acts at logs or validations that fall by wall time"
    for rates in training.rates:
        if _is_timed([rates.schedule, rates.scheduler_every], clock) or _varies_with_time(rates.schedule, clock):
            yield "the learning rate schedule follows wall time"
    if any(_is_timed(each.every, clock) for each in training.train_steps):
        yield "an objective takes part by wall time"
    for hook in training.hooks.builtin:
        settings = list(vars(hook).values())
        if not hook.only_stops and (_is_timed(settings, clock) or _varies_with_time(vars(hook).get("schedule"), clock)):
            yield f"{type(hook).__name__} follows wall time"


def _is_timed(value: Any, clock: Clock) -> bool:
    """Tells whether it is, or holds, a duration in wall time or in shares of a run that wall time limits."""
    return any(
        span.timed or (isinstance(span, Percent) and _varies_with_time(lambda each: each.fraction, clock))
        for span in _spans_in(value)
    )


def _varies_with_time(schedule: Curve | None, clock: Clock) -> bool:
    """A function of the user's can only be tried. Also a step on, since a warm-up makes any product 0 at first."""
    if schedule is None:
        return False
    places = (clock, replace(clock, step=clock.step + 1, epochs=clock.epochs + 1e-3))
    return any(_varies(schedule, [replace(place, seconds=each) for each in _SECONDS]) for place in places)


def _varies(schedule: Curve, clocks: list[Clock]) -> bool:
    values = set()
    with preserved_randomness(), suppress(Exception):  # it may not be made for such clocks; the real call will tell
        for clock in clocks:
            values.add(float(schedule(clock)))
    return len(values) > 1


def check_rates(training: Training, clock: Clock, logger: RunLogger) -> None:
    if clock.fraction >= 1 and not any(rates.highest(clock) for rates in training.rates):
        logger.warn(
            f"the learning rate is 0, as its schedule keeps the horizon of the run's first start, {clock.horizon}. "
            "Give a new schedule in steps or epochs and accept the change, or start a new run from this one"
        )


def planned_steps(training: Training) -> int | None:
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
            if any(reader.feed.data is each for each in spent):
                raise UsageError(
                    f"the {reader.name} data is a generator that an earlier fit has read from; "
                    "give the generator function itself, or a new generator"
                )
            spent.append(reader.feed.data)
