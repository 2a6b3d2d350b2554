"""What is minimised, and by whom."""

import inspect
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from onward.base.assignable import Assignable, Setting
from onward.base.durations import Duration, interval, steps_or_interval
from onward.base.errors import UsageError, not_among, number_between
from onward.base.review import ReviewFunction
from onward.base.schedules import Curve, Schedule
from onward.compute.optimizers import parameters_of
from onward.metrics.scorer import as_metrics


class Stepped:
    """Steps one of torch's learning rate schedulers at a given interval. Its state is saved in each checkpoint.

    Args:
        scheduler: Any `torch.optim.lr_scheduler.LRScheduler` but `ReduceLROnPlateau`, which needs no `Stepped`.
        every: The interval between two calls of its `step`.

    Example:
        >>> halving = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.5)
        >>> objective.schedule = onward.Stepped(halving, every="1 epoch")
    """

    def __init__(self, scheduler: LRScheduler, every: str | Duration = "1 step") -> None:
        if not isinstance(scheduler, LRScheduler):
            raise UsageError(f"Stepped takes a torch scheduler, not {scheduler!r}")
        if isinstance(scheduler, ReduceLROnPlateau):
            raise UsageError("ReduceLROnPlateau is stepped at each validation; give it without Stepped")
        self.scheduler, self.every = scheduler, interval(every, "Stepped's every")


AnySchedule = Schedule | Curve | Stepped | LRScheduler


def _checked_review(review: Any) -> Any:
    if isinstance(review, type):
        raise UsageError(f"the review {review.__name__} is a class; pass an instance, {review.__name__}(...)")
    try:
        inspect.signature(review).bind(None, None, None)
    except ValueError:  # a built-in that does not tell its signature
        pass
    except TypeError:
        raise UsageError(f"an Objective's review must be a function of (model, batch, ctx), not {review!r}") from None
    return review


def _by_name(given: Any, *, may_share: bool) -> dict[str, Optimizer]:
    if isinstance(given, Mapping):
        named = {str(name): optimizer for name, optimizer in given.items()}
    elif isinstance(given, list | tuple):
        named = {str(index): optimizer for index, optimizer in enumerate(given)}
    else:
        named = {"": given}
    if not named or not all(isinstance(getattr(item, "param_groups", None), list) for item in named.values()):
        raise UsageError(f"an Objective needs a torch optimizer, or a list or dict of them, not {given!r}")
    owners: dict[int, str] = {}
    for name, optimizer in () if may_share else named.items():
        for parameter in parameters_of(optimizer):
            if owners.setdefault(id(parameter), name) != name:
                raise UsageError(
                    f"the optimizers {owners[id(parameter)]!r} and {name!r} of one objective share a parameter, "
                    "which would be updated twice"
                )
    return named


def _checked_weights(weights: Any) -> dict[str, float] | None:
    if weights is None:
        return None
    if not isinstance(weights, Mapping):
        raise UsageError(f"weights must be a dict with a number for each named loss, not {weights!r}")
    checked = {
        name: number_between(f"the weight of {name!r}", weight, -math.inf, math.inf) for name, weight in weights.items()
    }
    if not any(checked.values()):
        raise UsageError(f"the weights {dict(weights)} are all zero, so nothing would be trained")
    return checked


def _for_each(optimizers: Mapping[str, Optimizer], what: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        return dict.fromkeys(optimizers, value)
    for name in value:
        if name not in optimizers:
            raise not_among(f"the {what}'s key", name, "the named optimizers", filter(None, optimizers))
    return {name: value.get(name) for name in optimizers}


def _schedules(optimizers: Mapping[str, Optimizer], given: Any) -> dict[str, AnySchedule | None]:
    schedules = _for_each(optimizers, "schedule", given)
    for name, schedule in schedules.items():
        scheduler = schedule.scheduler if isinstance(schedule, Stepped) else schedule
        if not isinstance(scheduler, LRScheduler):
            if schedule is not None and (isinstance(schedule, type) or not callable(schedule)):
                raise UsageError(f"a schedule is a function of the clock or a torch scheduler, not {schedule!r}")
        elif scheduler.optimizer is not optimizers[name]:
            if isinstance(given, Mapping) or scheduler.optimizer not in optimizers.values():
                raise UsageError(
                    f"the {type(scheduler).__name__} was made for another optimizer; to replace both, first set the "
                    "schedule to None"
                )
            schedules[name] = None
    return schedules


def _by_optimizer(settings: Mapping[str, Any]) -> dict[str, Any]:
    optimizers = _by_name(settings["optimizer"], may_share=settings.get("manual", False))
    clips = {
        name: None if norm is None else number_between("clip", norm, 0, math.inf)
        for name, norm in _for_each(optimizers, "clip", settings.get("clip")).items()
    }
    return {"optimizers": optimizers, "clips": clips, "schedules": _schedules(optimizers, settings.get("schedule"))}


class Objective(Assignable):
    """Joins a review function (your training step) to the optimizers that minimise its loss.

    Gradient clipping and the learning rate schedule are set here too. Each argument can also be assigned before `fit`.

    Args:
        review: `review(model, batch, ctx)`, which runs the forward pass and returns a `Review`. It serves for
            validation too. `MultiClass`, `Binary`, `MultiLabel` and `Regression` are ready ones.
        optimizer: Any torch optimizer; or a list or dict of them, all driven by one backward pass.
        weights: The weight of each of the review's `losses`. By default they are all 1.
        clip: Gradient clipping: the largest gradient norm, for each optimizer; or a dict of norms by optimizer.
        schedule: The learning rate schedule: a `Schedule` or any function of the `Clock`, which gives a factor; a torch
            scheduler, in `Stepped` if it is not to be stepped at each step; or a dict of either by optimizer.
        every: The objective takes part in every n-th step only. A bare number counts steps.
        metrics: As in `Validate`, but over the training outputs of each logging interval.
        manual: Manual optimization: the review itself clears the gradients, calls `backward` and steps the optimizers,
            and need not give a loss. This works on one process, without `clip`, fp16, `tune` and skipped steps.

    Example:
        >>> def review(model, batch, ctx):
        ...     inputs, targets = batch
        ...     return onward.Review(torch.nn.functional.cross_entropy(model(inputs), targets))
        >>> schedule = onward.Warmup("2 steps") * onward.Cosine()
        >>> objective = onward.Objective(review, optimizer, clip=1.0, schedule=schedule)
        >>> result = onward.Trainer(model, objective, batches, until="10 steps").fit()
    """

    review: Setting[ReviewFunction] = Setting(_checked_review)
    optimizer: Setting[Any] = Setting(derive=_by_optimizer)
    weights = Setting(_checked_weights)
    clip: Setting[Any] = Setting(derive=_by_optimizer)
    schedule: Setting[Any] = Setting(derive=_by_optimizer)
    every = Setting(partial(steps_or_interval, name="the objective's every"))
    metrics = Setting(as_metrics)
    manual = Setting(bool)

    optimizers: dict[str, Optimizer]
    clips: dict[str, float | None]
    schedules: dict[str, AnySchedule | None]

    def __init__(
        self,
        review: ReviewFunction,
        optimizer: Optimizer | Sequence[Optimizer] | Mapping[str, Optimizer],
        *,
        weights: Mapping[str, float] | None = None,
        clip: float | Mapping[str, float | None] | None = None,
        schedule: AnySchedule | Mapping[str, AnySchedule | None] | None = None,
        every: int | str | Duration = 1,
        metrics: Mapping[str, Any] | None = None,
        manual: bool = False,
    ) -> None:
        self.review = review
        self.manual = manual
        self.optimizer = optimizer
        self.weights = weights
        self.clip = clip
        self.schedule = schedule
        self.every = every
        self.metrics = metrics


def optimizers_of(objectives: Mapping[str, Objective]) -> list[Optimizer]:
    return [optimizer for objective in objectives.values() for optimizer in objective.optimizers.values()]
