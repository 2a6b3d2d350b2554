"""Looks over a run's plan before its first step."""

from typing import Any
from weakref import WeakSet

from torch.optim import Optimizer

from onward.compute.optimizers import non_model_parameters
from onward.core.durations import Duration, Epochs, Percent, Steps
from onward.core.errors import UsageError
from onward.core.schedules import Schedule
from onward.loop.loop import Run

_scheduled: WeakSet[Optimizer] = WeakSet()  # a later phase of training may go on without the scheduler


def check_plan(run: Run) -> None:
    """Refuses what cannot work, and warns of what will not work as it seems."""
    trainer, warn = run.trainer, run.logger.warn
    if run.runtime.sharded:
        unfit = [type(hook).__name__ for hook in run.hooks.all if not getattr(hook, "shardable", True)]
        unfit += ["several objectives"] * (len(run.learners) > 1)
        unfit += ["parameters outside the model"] * any(
            non_model_parameters(each.optimizer, run.model) for each in run.updaters
        )
        if unfit:
            raise UsageError(f"shard=True cannot be combined with {unfit[0]}")
    followers = [type(hook).__name__ for hook in run.hooks.methods if hook.steers]
    followers += ["ReduceLROnPlateau" for rates in run.rates if rates.follows_score]
    readers = followers + [type(hook).__name__ for hook in run.hooks.methods if hook.needs_monitor]
    if readers and run.validator.monitor is None:
        raise UsageError(f"{readers[0]} follows a monitored score; give the trainer validate=Validate(...)")
    if followers and trainer.validations[0].timed:
        warn(f"{followers[0]} acts on validations that fall by wall time, so this run cannot be repeated exactly")
    if run.recovery.rollback and (trainer.log_every.timed or any(each.timed for each in trainer.validations)):
        warn("Rollback also acts at logs and validations, which fall by wall time; this run cannot be repeated exactly")
    if timed := timed_by_wall(run):
        warn(f"{timed} changes training by wall time, so this run cannot be repeated exactly")
    own = {id(parameter) for parameter in run.model.parameters() if parameter.requires_grad}
    if own and own.isdisjoint(map(id, run.parameters())):
        warn("no optimizer holds a parameter of the model, which will not change; was it made for an earlier model?")
    for rates in run.rates:
        if rates.follows_score and (mode := vars(rates.stock)["mode"]) != (best := trainer.validations[0].mode):
            raise UsageError(f"ReduceLROnPlateau has mode={mode!r}, but the monitor is best at its {best}")
        if hasattr(rates.optimizer.step, "_wrapped_by_lr_sched") and not _may_be_stepped(rates.optimizer, run):
            warn(
                f"a scheduler was made for the {type(rates.optimizer).__name__}, but onward does not step it; pass it "
                "to the Objective as schedule=Stepped(scheduler, every=...)"
            )
        if callable(getattr(rates.optimizer, "eval", None)):
            run.logger.inform(
                f"onward does not call the train and eval methods of {type(rates.optimizer).__name__}; if it needs "
                "them, call them in the review, by ctx.training"
            )
        if rates.guessed_interval:
            warn(
                f"{type(rates.stock).__name__} is stepped at every step; give the interval that you mean as "
                "schedule=Stepped(scheduler, every='1 step') or every='1 epoch'"
            )
    triggers = [trainer.until, trainer.log_every, *(each.every for each in trainer.validations)]
    if _may_never_validate(run):
        run.logger.inform(
            f"validation is due every {trainer.validations[0].every}, but the training data has no length; if it "
            "never ends, give Validate an interval in steps"
        )
    fractional = [s for each in triggers for s in each.spans() if isinstance(s, Epochs) and s.amount % 1]
    if fractional and not run.stream.sized:
        warn(f"the training data has no length, so '{fractional[0]}' can only be met at the end of an epoch")


def _may_be_stepped(optimizer: Optimizer, run: Run) -> bool:
    _scheduled.update(rates.optimizer for rates in run.rates if rates.stock)
    return optimizer in _scheduled or len(run.hooks.all) > len(run.hooks.methods)  # a user's hook may step it


def _may_never_validate(run: Run) -> bool:
    by_epoch = run.trainer.validations and isinstance(run.trainer.validations[0].every, Epochs)
    ends_by_epoch = any(isinstance(span, Epochs) for span in run.trainer.until.spans())
    endless = any(reader.feed.limit is None and reader.source.length() is None for reader in run.stream.readers)
    return bool(by_epoch) and endless and not ends_by_epoch


def timed_by_wall(run: Run) -> str | None:
    """The first schedule, objective or built-in method that goes by the clock. Stop rules may do so freely."""
    horizon = run.clock.horizon
    share_of_time = horizon is not None and all(span.timed for span in horizon.spans())

    def timed(value: Any) -> bool:
        if isinstance(value, Duration):
            return value.timed or (share_of_time and any(isinstance(span, Percent) for span in value.spans()))
        inner = (
            vars(value).values() if isinstance(value, Schedule) else value if isinstance(value, list | tuple) else ()
        )
        return any(map(timed, inner))

    parts = [("the schedule", [rates.curve, rates.stock_every]) for rates in run.rates]
    parts += [("an objective's every", [each.every]) for each in run.learners]
    parts += [(type(each).__name__, list(vars(each).values())) for each in run.hooks.methods if not each.only_stops]
    return next((name for name, values in parts if timed(values)), None)


def check_rates(run: Run) -> None:
    if not run.ended and run.clock.fraction >= 1 and not any(rates.highest(run.clock) for rates in run.rates):
        run.logger.warn(
            f"the rate is 0: a schedule keeps the horizon of the run's first start, {run.clock.horizon}. "
            "Give a new schedule in steps or epochs and accept the change, or start a new run from this one"
        )


def planned_steps(run: Run) -> int | None:
    until = run.trainer.until
    spans = [span for span in until.spans() if not span.timed]
    if len(spans) != 1:
        return None
    return int(spans[0].amount) if isinstance(spans[0], Steps) else run.stream.steps_in(spans[0].amount)
