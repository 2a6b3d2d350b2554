"""Chooses the next combination of values, and tells the axes that are searched from the folds."""

import itertools
import math
import re
import statistics
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState, create_trial

from onward.base.seeding import derive

Axes = Mapping[str, BaseDistribution]
_RANDOM_AT_FIRST = 10  # combinations, before TPE has enough to go by
_FOLD = re.compile(r"((test|val|valid|validation|eval|cv|data)_)?fold(_(index|idx|id|number))?")


def split_axes(axes: Axes) -> tuple[dict[str, BaseDistribution], dict[str, Sequence[Any]]]:
    """Gives the axes that are searched, and the values of those that every combination is trained on.

    Those are folds, and listed seeds such as a split's. To choose among them would be to choose the easiest data.
    """
    searched: dict[str, BaseDistribution] = {}
    folds: dict[str, Sequence[Any]] = {}
    for name, axis in axes.items():
        last = name.rpartition(".")[2].lower()
        is_fold, is_seed = _FOLD.fullmatch(last), last.rpartition("_")[2] == "seed"
        if (is_fold or is_seed) and isinstance(axis, CategoricalDistribution) and "true" not in axis.choices:
            folds[name] = axis.choices
        elif is_fold and isinstance(axis, IntDistribution):
            folds[name] = range(axis.low, axis.high + 1)
        else:
            searched[name] = axis
    return searched, folds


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


def propose(search: str, axes: Axes, seed: int, earlier: Sequence[Sequence[FrozenTrial]]) -> dict[str, Any]:
    """Chooses a new combination, from the arguments alone. `earlier` has the trials of each that has been begun."""
    number = len(earlier)
    if search == "grid":
        return on_grid(axes, number)
    evidence = [_as_evidence(axes, trials) for trials in earlier]
    taken = [trial.params for trial in evidence]
    for attempt in itertools.count():
        state = derive(seed, "sweep", number, attempt) % 2**32
        if search == "tpe" and number >= _RANDOM_AT_FIRST and not attempt:
            study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=state, n_startup_trials=1))
            study.add_trials(evidence)
        else:
            study = optuna.create_study(sampler=optuna.samplers.RandomSampler(state))
        if (params := study.ask(dict(axes)).params) not in taken:
            break
    return params


def _as_evidence(axes: Axes, trials: Sequence[FrozenTrial]) -> FrozenTrial:
    """Makes one trial of a combination's, with their mean, so that TPE follows no easy fold or lucky seed.

    A failed or running trial counts as the worst, or TPE would go back to where rates diverge or others are.
    """
    evidence = partial(create_trial, params={name: trials[0].params[name] for name in axes}, distributions=dict(axes))
    if any(trial.state not in (TrialState.COMPLETE, TrialState.PRUNED) for trial in trials):
        return evidence(value=math.inf)
    if pruned := [trial for trial in trials if trial.state == TrialState.PRUNED]:
        return evidence(state=TrialState.PRUNED, intermediate_values=pruned[0].intermediate_values)
    return evidence(value=statistics.fmean(trial.values[0] for trial in trials))


def is_below_median(trial: FrozenTrial, others: Sequence[FrozenTrial]) -> bool:
    """Judges a trial by the finished ones on the same fold, since folds are not equally hard."""
    folds = split_axes(trial.distributions)[1]
    peers = optuna.create_study()
    peers.add_trials(
        create_trial(value=other.value, intermediate_values=other.intermediate_values)
        for other in others
        if other.state == TrialState.COMPLETE and all(other.params[name] == trial.params[name] for name in folds)
    )
    return optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=2).prune(peers, trial)
