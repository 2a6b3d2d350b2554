"""How trials ended, and the table of them."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from onward.runs import records
from onward.tools.results import PRUNED, TEST, Row, Settings, joined, prefixed
from onward.writers.console import show_values


@dataclass
class Outcome:
    """How a trial stands. `state` is "finished", "pruned", "failed" or "unfinished"."""

    state: str
    reason: str | None = None
    monitor: str | None = None
    mode: str = "min"
    score: float | None = None
    best_step: int | None = None
    step: int | None = None
    test: dict[str, float | None] = field(default_factory=dict)

    @property
    def cost(self) -> float:
        return math.inf if self.score is None else as_cost(self.score, self.mode)

    @property
    def counts(self) -> bool:
        """Tells whether it enters the means: it has finished, and has a score if one is monitored."""
        return self.state == "finished" and (self.score is not None or self.monitor is None)


def as_cost(score: float, mode: str) -> float:
    """Turns a score into a cost. The study minimises, as it exists before a trainer says which way is better."""
    return score if mode == "min" else -score


def of_finished_run(info: records.RunInfo, result: records.Outcome) -> Outcome:
    return Outcome(
        "pruned" if info.reason == PRUNED else "finished",
        info.reason,
        info.monitor,
        info.mode,
        result.best.score if result.best else None,
        result.best.step if result.best else None,
        result.step,
        result.test or {},
    )


@dataclass
class Trial:
    """One combination of settings, with one seed and on one fold.

    Attributes:
        combination: Optuna's parameters, without those that are in `fold`.
        values: The settings that vary, as the recipe takes them.
    """

    number: int
    seed: int
    combination: dict[str, Any]
    fold: dict[str, Any]
    values: dict[str, Any]
    outcome: Outcome

    @property
    def name(self) -> str:
        return trial_name(self.number)


def trial_name(number: int) -> str:
    return f"trial-{number:04d}"


def by_combination(trials: Iterable[Trial]) -> list[list[Trial]]:
    """Groups the trials that differ only in their seeds and folds, in the order in which they began."""
    groups = defaultdict(list)
    for trial in trials:
        groups[frozenset(trial.combination.items())].append(trial)
    return list(groups.values())


def _counted(group: Sequence[Trial]) -> list[Trial]:
    return [trial for trial in group if trial.outcome.counts]


def _ranked(trials: Sequence[Trial]) -> list[list[Trial]]:
    """Sorts the combinations by their monitored scores alone.

    One that lacks seeds or folds comes after those that have more, since its mean is of the lucky or the easy ones.
    """

    def rank(group: Sequence[Trial]) -> tuple[int, float]:
        counted = _counted(group)
        return -len(counted), statistics.fmean(trial.outcome.cost for trial in counted or group)

    return sorted(by_combination(trials), key=rank)


def _spread(scores: Sequence[float | None]) -> tuple[float | None, float | None]:
    """Gives the mean and the sample standard deviation; neither if a score is missing or was not finite."""
    known = [score for score in scores if score is not None]
    if not known or len(known) < len(scores):
        return None, None
    return statistics.fmean(known), statistics.stdev(known) if len(known) > 1 else None


def _means(group: Sequence[Trial]) -> tuple[Row, Row]:
    """Gives a combination's columns of the monitored score, and those of the test scores."""
    counted = _counted(group)
    mean, std = _spread([trial.outcome.score for trial in counted])
    tested = {}
    for name in dict.fromkeys(name for trial in group for name in trial.outcome.test):
        scores = [trial.outcome.test.get(name) for trial in counted]
        tested[f"mean/{TEST}{name}"], tested[f"std/{TEST}{name}"] = _spread(scores)
    return {"mean": mean, "std": std, "seeds": len({trial.seed for trial in counted}), "trials": len(counted)}, tested


def rows_of(trials: Sequence[Trial]) -> list[Row]:
    """Builds the table, the best combination first."""
    rows = []
    for group in _ranked(trials):
        means, test_means = _means(group)
        for trial in group:
            outcome = trial.outcome
            facts = {"seed": trial.seed, "state": outcome.state, "monitor": outcome.monitor, "score": outcome.score}
            facts |= means | {"best_step": outcome.best_step, "step": outcome.step}
            tested, ending = prefixed(TEST, outcome.test), {"reason": outcome.reason}
            rows.append([{"trial": trial.name}, Settings(trial.values), facts, tested, test_means, ending])
    return joined(rows)


def summary(trials: Sequence[Trial]) -> list[str]:
    """Tells the best combination's settings and means. Gives no lines if none has a score."""
    group = _ranked(trials)[0]
    means, tested = _means(group)
    if means["mean"] is None:
        return []
    first, count = _counted(group)[0], means["trials"]
    shared = {
        name: value
        for name, value in first.values.items()
        if name not in first.fold and all(trial.values.get(name) == value for trial in group)
    }
    over = f" over {count} {'trials' if first.fold else 'seeds'}" if count > 1 else ""
    best = f"{first.outcome.monitor} {_shown(means['mean'], means['std'])}{over} in {first.name}  {show_values(shared)}"
    tests = [
        f"{name} {_shown(mean, tested[f'std/{TEST}{name}'])}"
        for name in first.outcome.test
        if (mean := tested[f"mean/{TEST}{name}"]) is not None
    ]
    return [f"best: {best}".rstrip(), *([f"its test: {'; '.join(tests[:8])}"] if tests else [])]


def _shown(mean: float, std: float | None) -> str:
    return f"{mean:.4g}" if std is None else f"{mean:.4g} +- {std:.2g}"
