"""What follows a run's last checkpoint. All of it is provisional: raising the limit drops it."""

import os
from contextlib import closing
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from onward.base.ranking import Best
from onward.evaluation.evaluator import Evaluator
from onward.evaluation.scoring import score_sets
from onward.evaluation.validator import Monitor
from onward.loop.load import at_checkpoint
from onward.loop.loop import Loop
from onward.store.find import Found
from onward.store.weights import averages_in
from onward.writers.log_copy import LogCopy
from onward.writers.writer import Record


@dataclass(frozen=True)
class Result:
    """`Trainer.fit` returns this summary of the run.

    Attributes:
        step: Completed steps.
        epoch: Completed epochs.
        reason: Why the run ended, or "interrupted" in a notebook.
        best: The `step`, `epoch` and `score` of the best validation, or None.
        test: The final test's metrics, or None. Those of a named set or an average have its name in front.
        history: The lines of metrics.jsonl. They are parsed when this is first read.
    """

    step: int
    epoch: int
    reason: str
    best: Best | None
    test: dict[str, float] | None
    history: list[dict[str, Any]] = field(repr=False)

    def __post_init__(self) -> None:
        if isinstance(vars(self)["history"], LogCopy):
            vars(self)["_unread"] = vars(self).pop("history")

    if not TYPE_CHECKING:  # a type checker would take any name for an attribute

        def __getattr__(self, name: str) -> Any:
            if name == "history" and "_unread" in vars(self):
                vars(self)["history"] = list(vars(self)["_unread"])
                del vars(self)["_unread"]
            return object.__getattribute__(self, name)

    def __getstate__(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}


def close_records(loop: Loop) -> Best | None:
    """Validates the last weights if that is still to do, and logs the last window. Gives the run's best."""
    validator, clock = loop.run.validator, loop.clock
    best = validator.ranking.best
    if due := [validation for validation in validator.validations if validation.step != clock.step]:
        score = loop.validate(due).monitored
        if score is not None and validator.ranking.place(score) == 0:
            best = Best(clock.step, clock.epoch, score)
    loop.flush()
    return best


def final_test(loop: Loop, evaluator: Evaluator, best: Best | None) -> tuple[dict[str, float], list[str]]:
    """Scores the best checkpoint and its averages, and gives the scores and the files of their tables.

    Afterwards the model holds the last weights again.
    """
    run, last = loop.run, loop.clock
    if best is None:
        run.logger.inform("no validation was ranked, so the test uses the last weights")
    saved, folder = run.folder.checkpoints.open(best.step if best else last.step), run.folder.path
    found = Found(saved, as_scored=best is not None, info={"horizon": last.horizon})
    options: dict[str, Any] = {"tables": folder and folder / "test", "watch": run.hooks.show_batch}
    scores: dict[str, float] = {}
    tables: list[str] = []
    with closing(evaluator):
        for average in ["", *averages_in(saved)]:
            with at_checkpoint(run.experiment, found, average or False) as clock:
                for each in score_sets(evaluator, clock, under="test", average=average, signals=run.signals, **options):
                    loop.log_left_out()
                    line = each.values | {"checkpoint": saved.step}
                    run.logger.write(Record(last.step, last.epoch, each.split, line, each.media))
                    scores |= each.prefixed_values
                    tables += [path.relative_to(folder or "").as_posix() for path in each.tables]
    return scores, tables


def summary(result: Result, monitor: Monitor | None, folder: str, tables: list[str]) -> str:
    parts = []
    if result.best and monitor:
        parts.append(f"best {monitor.split}/{monitor.metric} {result.best.score:.4g} at step {result.best.step}")
    parts += [f"test {name} {value:.4g}" for name, value in list((result.test or {}).items())[:8]]
    if tables:
        parts.append(f"tables in {os.path.join(folder, 'test')}")
    return "; ".join(parts) or "no validation was ranked, and nothing was tested"
