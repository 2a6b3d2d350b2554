"""Chooses the next combination of values."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState, create_trial

from onward.base.seeding import derive

Axes = Mapping[str, BaseDistribution]
_RANDOM_AT_FIRST = 10  # combinations, before TPE has enough to go by


def size(axes: Axes) -> float:
    """Counts the combinations, which a range of floats makes infinite."""
    return math.prod(map(_length, axes.values()))


def _length(axis: BaseDistribution) -> float:
    if isinstance(axis, CategoricalDistribution):
        return len(axis.choices)
    return axis.high - axis.low + 1 if isinstance(axis, IntDistribution) else math.inf


def on_grid(axes: Mapping[str, Any], number: int) -> dict[str, Any]:
    """Returns a grid's combination, the last axis fastest. Optuna's own grid may hand one to two workers."""
    places = {}
    for name, axis in reversed(list(axes.items())):
        number, places[name] = divmod(number, len(axis.choices))
    return {name: axis.choices[places[name]] for name, axis in axes.items()}


def propose(search: str, axes: Axes, number: int, seed: int, earlier: Sequence[FrozenTrial]) -> dict[str, Any]:
    """Chooses combination `number`, which none of the earlier trials has. It follows from the arguments alone."""
    if search == "grid":
        return on_grid(axes, number)
    taken = [trial.params for trial in earlier]
    for attempt in itertools.count():
        state = derive(seed, "sweep", number, attempt) % 2**32
        if search == "tpe" and number >= _RANDOM_AT_FIRST and not attempt:
            study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=state, n_startup_trials=1))
            study.add_trials(map(_as_evidence, earlier))
        else:
            study = optuna.create_study(sampler=optuna.samplers.RandomSampler(state))
        if (params := study.ask(dict(axes)).params) not in taken:
            break
    return params


def _as_evidence(trial: FrozenTrial) -> FrozenTrial:
    """Counts a failed or running trial as the worst, or TPE would go back to where rates diverge or others are."""
    if trial.state in (TrialState.COMPLETE, TrialState.PRUNED):
        return trial
    return create_trial(params=trial.params, distributions=trial.distributions, value=math.inf)
