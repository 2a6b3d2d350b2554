"""How trials ended, and the table of them."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onward.runs import records
from onward.writers.tables import write_csv

PRUNED = "pruned: its best score is worse than the median of the finished trials at this validation"
_OWN_COLUMNS = {"trial", "seed", "state", "monitor", "score", "mean", "std", "seeds", "best_step", "step", "reason"}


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
    """One combination with one seed. `values` are the settings that vary, as the recipe takes them."""

    number: int
    combination: int
    seed: int
    params: dict[str, Any]
    values: dict[str, Any]
    outcome: Outcome

    @property
    def name(self) -> str:
        return trial_name(self.number)


def trial_name(number: int) -> str:
    return f"trial-{number:04d}"


def rows_of(trials: Sequence[Trial]) -> list[dict[str, Any]]:
    """Builds the table, the best combination first.

    One that has lost seeds comes after those that have not, since its mean is of the lucky ones.
    """
    scored: defaultdict[int, list[Outcome]] = defaultdict(list)
    lost: defaultdict[int, int] = defaultdict(int)
    for trial in trials:
        if trial.outcome.state == "finished" and trial.outcome.score is not None:
            scored[trial.combination].append(trial.outcome)
        else:
            lost[trial.combination] += 1

    def rank(trial: Trial) -> tuple[float, ...]:
        own = scored[trial.combination]
        cost = statistics.fmean(outcome.cost for outcome in own) if own else trial.outcome.cost
        return not own, lost[trial.combination], cost, trial.combination, trial.number

    settings = dict.fromkeys(name for trial in trials for name in trial.values)
    tests = dict.fromkeys(name for trial in trials for name in trial.outcome.test)
    rows = []
    for trial in sorted(trials, key=rank):
        outcome = trial.outcome
        scores = [outcome.score for outcome in scored[trial.combination] if outcome.score is not None]
        rows.append(
            {
                "trial": trial.name,
                **{f"setting.{name}" if name in _OWN_COLUMNS else name: trial.values.get(name) for name in settings},
                "seed": trial.seed,
                "state": outcome.state,
                "monitor": outcome.monitor,
                "score": outcome.score,
                "mean": statistics.fmean(scores) if scores else None,
                "std": statistics.stdev(scores) if len(scores) > 1 else None,
                "seeds": len(scores),
                "best_step": outcome.best_step,
                "step": outcome.step,
                **{f"test/{name}": outcome.test.get(name) for name in tests},
                "reason": outcome.reason,
            }
        )
    return rows


def write_results(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    write_csv(path, [list(rows[0]), *([_cell(value) for value in row.values()] for row in rows)])


def _cell(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict | bool) else value
