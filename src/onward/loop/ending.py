"""What follows a run's last checkpoint. All of it is provisional: raising the limit drops it."""

import os
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from onward.compute.weights import swapped
from onward.core.ranking import Best
from onward.evaluation.evaluator import Evaluator
from onward.evaluation.scoring import tested
from onward.evaluation.validator import show_hooks
from onward.loop.checkpointer import clock_of
from onward.loop.loop import Run
from onward.loop.surroundings import surroundings_of
from onward.store.weights import averages_in, weights_in
from onward.writers.tables import write_tables
from onward.writers.writer import Record


@dataclass(frozen=True)
class Result:
    """What `fit` returns.

    Attributes:
        step: Completed steps.
        epoch: Completed epochs.
        reason: Why the run ended, or "interrupted" in a notebook.
        best: The `step`, `epoch` and `score` of the best validation, or None.
        test: The final test's metrics, or None. Those of a named set or an average have its name in front.
        history: The lines of metrics.jsonl.
    """

    step: int
    epoch: int
    reason: str
    best: Best | None
    test: dict[str, float] | None
    history: list[dict[str, Any]] = field(repr=False)


def close_records(run: Run) -> Best | None:
    """Validates the last weights if that is still to do, and logs the last window. Gives the run's best."""
    validator = run.validator
    best = validator.ranking.best
    if due := [validation for validation in validator.validations if validation.step != run.clock.step]:
        validator.validate(due)
        run.timer.lap("validation")
        if validator.score is not None and validator.ranking.place(validator.score) == 0:
            best = validator.entry()
    run.flush()
    return best


def final_test(run: Run, evaluator: Evaluator, best: Best | None) -> tuple[dict[str, float], list[str]]:
    """Scores the best checkpoint and its averages, and gives the scores and the files of their tables.

    Afterwards the model holds the last weights again.
    """
    if best is None:
        run.logger.inform("no validation was ranked, so the test uses the last weights")
    saved, folder = run.folder.checkpoints.open(best.step if best else run.clock.step), run.folder.path
    clock, watch = clock_of(saved, run.clock.horizon), partial(show_hooks, run)
    scores: dict[str, float] = {}
    tables: list[str] = []
    with closing(evaluator), surroundings_of(saved, run.trainer, clock):
        for average in ["", *averages_in(saved)]:
            weights = weights_in(saved, average or False, scored=best is not None, place=run.state.staging)
            with swapped(run.model, weights):
                sets = tested(evaluator, "test", average, clock, watch=watch, signals=run.signals)
                for split, prefix, (values, media) in sets:
                    line = values | {"checkpoint": saved.step}
                    run.logger.write(Record(run.clock.step, run.clock.epoch, split, line, media))
                    scores |= {prefix + metric: value for metric, value in values.items()}
                    if folder is not None:
                        tables += [each.relative_to(folder).as_posix() for each in write_tables(folder / split, media)]
    return scores, tables


def summary(run: Run, result: Result, tables: list[str]) -> str:
    best, monitor = result.best, run.validator.monitor
    parts = [f"best {monitor.split}/{monitor.metric} {best.score:.4g} at step {best.step}"] if best and monitor else []
    parts += [f"test {name} {value:.4g}" for name, value in list((result.test or {}).items())[:8]]
    if tables:
        parts.append(f"tables in {os.path.join(run.folder.name, 'test')}")
    return "; ".join(parts) or "no validation was ranked, and nothing was tested"
