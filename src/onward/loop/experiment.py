"""The settings of a `Trainer`: all that the loop reads of it."""

from collections.abc import Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any

from torch import nn

from onward.base.assignable import Assignable, Setting
from onward.base.durations import Duration, Percent, duration, save_interval, steps_or_interval
from onward.base.errors import UsageError, whole_number
from onward.base.keep import as_keep
from onward.compute.compute import Compute
from onward.data.feed import Data
from onward.evaluation.predict import as_predict
from onward.evaluation.validate import Validate
from onward.loop.hook import Hook, check_hooks
from onward.metrics.scorer import check_name
from onward.runs.remembered import Remembered
from onward.step.objective import Objective
from onward.step.recovery import as_recovery

Sets = Data | Mapping[str, Data]


def _model(given: Any) -> nn.Module:
    if not isinstance(given, nn.Module):
        raise UsageError(f"the model must be a torch.nn.Module, not of type {type(given).__name__}")
    return given


def _objective(given: Any) -> Objective | dict[str, Objective]:
    if isinstance(given, Objective):
        return given
    if not (isinstance(given, Mapping) and given and all(isinstance(value, Objective) for value in given.values())):
        raise UsageError(f"the objective must be Objective(review, optimizer), or a dict of them, not {given!r}")
    if list(given) != [""]:
        for name in given:
            check_name(name, "objective")
    return dict(given)


def _limit(given: Any) -> Duration:
    limit = duration(given, "until")
    if any(isinstance(span, Percent) for span in limit.spans()):
        raise UsageError(
            f"until is '{limit}', but it cannot be a percentage of the run; give steps, epochs, tokens or time"
        )
    return limit


def _validate(given: Any) -> Validate | list[Validate] | None:
    if isinstance(given, Validate | None):
        return given
    if not (isinstance(given, list | tuple) and all(isinstance(item, Validate) for item in given)):
        raise UsageError("validate must be onward.Validate(data, ...), or a list of them")
    return list(given)


def _free(given: Any) -> list[str]:
    if not (isinstance(given, list | tuple | set | frozenset) and all(isinstance(name, str) for name in given)):
        raise UsageError(f"free must be a list of the names of settings in the config, not {given!r}")
    return list(given)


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
    """Holds one attribute for each of `Trainer`'s arguments, which that documents."""

    model = Setting(_model)
    objective = Setting(_objective)
    data: Setting[Sets] = Setting()
    until = Setting(_limit, during_fit=True)
    validate = Setting(_validate)
    test: Setting[Sets | Validate | None] = Setting()
    hooks = Setting(_hooks)
    accumulate = Setting(partial(whole_number, "accumulate"))
    seed = Setting(_seed)
    log_every = Setting(partial(steps_or_interval, name="log_every"), during_fit=True)
    save_every = Setting(save_interval, during_fit=True)
    keep = Setting(as_keep, during_fit=True)
    recover = Setting(as_recovery)
    compute = Setting(_compute)
    _predict = Setting(as_predict, during_fit=True)
    free = Setting(_free)
    remembered: Remembered

    @property
    def objectives(self) -> Mapping[str, Objective]:
        """These are the objectives by name. That of a single one is empty."""
        return MappingProxyType({"": self.objective} if isinstance(self.objective, Objective) else self.objective)

    @property
    def validations(self) -> Sequence[Validate]:
        """These are the `Validate`s, however many were given."""
        return (self.validate,) if isinstance(self.validate, Validate) else tuple(self.validate or ())


def plan_for(experiment: Experiment, data: Sets | Validate) -> Validate:
    """Gives the plan for scoring data. Bare data gets the metrics and the review of the validation."""
    if isinstance(data, Validate):
        return data
    first = experiment.validations[0] if experiment.validations else Validate(data)
    return Validate(data, metrics=first.metrics, review=first.review)
