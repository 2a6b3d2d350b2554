"""The settings of a `Trainer`: all that the loop reads of it."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import nn

from onward.base.assignable import Assignable, Setting
from onward.base.durations import Duration, Percent, duration, steps_or_interval
from onward.base.errors import UsageError, whole_number
from onward.compute.compute import Compute
from onward.data.feed import Data
from onward.evaluation.predict import as_predict
from onward.evaluation.validate import Validate
from onward.loop.hook import Hook, check_hooks
from onward.metrics.scorer import check_name
from onward.step.objective import Objective
from onward.step.recovery import as_recovery
from onward.store.keep import as_keep

Sets = Data | Mapping[str, Data]


def _model(given: Any) -> nn.Module:
    if not isinstance(given, nn.Module):
        raise UsageError(f"the model must be a torch.nn.Module, not of type {type(given).__name__}")
    return given


def _objectives(given: Any) -> dict[str, Objective]:
    named = dict(given) if isinstance(given, Mapping) else {"": given}
    if not named or not all(isinstance(each, Objective) for each in named.values()):
        raise UsageError(f"the objective must be Objective(review, optimizer), or a dict of them, not {given!r}")
    if list(named) != [""]:
        for name in named:
            check_name(name, "objective")
    return named


def _limit(given: Any) -> Duration:
    limit = duration(given, "until")
    if any(isinstance(span, Percent) for span in limit.spans()):
        raise UsageError(
            f"until is '{limit}', but it cannot be a percentage of the run; give steps, epochs, tokens or time"
        )
    return limit


def _validations(given: Any) -> list[Validate]:
    if given is None:
        return []
    listed = list(given) if isinstance(given, list | tuple) else [given]
    if not all(isinstance(each, Validate) for each in listed):
        raise UsageError("validate must be onward.Validate(data, ...), or a list of them")
    return listed


def _hooks(given: Any) -> list[Hook]:
    if not isinstance(given, list | tuple):
        raise UsageError(f"hooks must be a list, not of type {type(given).__name__}")
    check_hooks(given)
    return list(given)


def _seed(given: Any) -> int | None:
    return None if given is None else whole_number("seed", given, least=0)


def _compute(given: Any) -> Compute:
    if not isinstance(given, Compute | None):
        raise UsageError(f"compute must be onward.Compute(device=..., precision=...), not {given!r}")
    return given or Compute()


class Experiment(Assignable):
    """`Trainer` documents each of them."""

    model = Setting(_model)
    objectives = Setting(_objectives)
    data: Setting[Sets] = Setting()
    until = Setting(_limit, during_fit=True)
    validations = Setting(_validations)
    test: Setting[Sets | Validate | None] = Setting()
    hooks = Setting(_hooks)
    accumulate = Setting(partial(whole_number, "accumulate"))
    seed = Setting(_seed)
    log_every = Setting(partial(steps_or_interval, name="log_every"), during_fit=True)
    save_every = Setting(partial(steps_or_interval, name="save_every"), during_fit=True)
    keep = Setting(as_keep, during_fit=True)
    recover = Setting(as_recovery)
    compute = Setting(_compute)
    _predict = Setting(as_predict, during_fit=True)

    @property
    def validate(self) -> list[Validate]:
        return self.validations

    @validate.setter
    def validate(self, given: Any) -> None:
        self.validations = given


def plan_for(experiment: Experiment, data: Sets | Validate) -> Validate:
    """Bare data is scored with the metrics and the review of the validation."""
    if isinstance(data, Validate):
        return data
    first = experiment.validations[0] if experiment.validations else Validate(data)
    return Validate(data, metrics=first.metrics, review=first.review)
