"""What follows a run's last checkpoint, and its result. All of it is provisional: raising the limit drops it."""

import math
import os
import re
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from onward.base.heartbeat import Phase, during
from onward.base.ranking import Best
from onward.base.seeding import derive, preserved_randomness, reseed, seeding_devices
from onward.checkpoints.find import Found
from onward.core import ending as core_ending
from onward.core.core import Core
from onward.evaluation.evaluator import Evaluator
from onward.evaluation.scoring import score_sets
from onward.loop.hook import offered
from onward.loop.load import at_checkpoint
from onward.loop.loop import Loop
from onward.metrics.window import Window
from onward.runs.layout import TEST_TABLES
from onward.runs.records import END, TESTED_STEP, Outcome, RunInfo


@dataclass(frozen=True)
class Result:
    """`Trainer.fit` returns this summary of the run.

    Attributes:
        step: Completed steps.
        epoch: Completed epochs.
        reason: Why the run ended, or "interrupted" in a notebook.
        best: The `step`, `epoch` and `score` of the best validation, or None.
        test: The final test's metrics, or None. Those of a named set or an average have its name in front.
        inexact: The reasons why the run is not exact, so that it may differ from one that was never stopped.
    """

    step: int
    epoch: int
    reason: str
    best: Best | None
    test: dict[str, float] | None
    inexact: list[str] = field(default_factory=list)
    _log: Iterable[dict[str, Any]] = field(default=(), repr=False, compare=False)

    @cached_property
    def history(self) -> list[dict[str, Any]]:
        """These are the lines of metrics.jsonl, which are parsed when they are first asked for."""
        lines = list(self._log)
        object.__setattr__(self, "_log", lines)  # which closes the file of a long log's copy
        return lines


def finish(loop: Loop) -> Result:
    """Validates the last weights, tests the best, and records the end."""
    core, clock, test = loop.core, loop.clock, loop.training.test
    core.checkpointer.close()
    best = _close_records(loop)
    scores, tables = (None, []) if test is None else _final_test(loop, test, best)
    outcome = Outcome(clock.step, clock.epoch, best, scores, tables)
    if offered(loop.training.hooks.all, "_after_test"):
        _publish(core, outcome)
    for line in _end_adapters(loop):
        window = Window()
        for name, value in line.items():
            window.add(name, value, 1)
        core.log(END, *window.summary())  # a step has one line of training, which replays give
    reason = core_ending.finish(core, outcome)
    log = core.logger.history(core.world)
    result = _result(core, outcome, reason, log)
    core.logger.inform(_summary(loop, result, tables))
    return result


def recall(loop: Loop, info: RunInfo) -> Result:
    """Gives the result of a run that was finished already, and changes nothing."""
    core = loop.core
    assert info.outcome is not None
    _end_adapters(loop)  # the log has their lines
    result = _result(core, info.outcome, str(info.reason), core.logger.history(core.world))
    core.logger.console.say(f"the run in {core.folder.name} is finished: {result.reason}")
    core.logger.console.say(_summary(loop, result, info.outcome.tables))
    return result


def inexact_of(core: Core) -> list[str]:
    info = core.folder.written or core.run.before
    return list(info.inexact) if info else []


def _result(core: Core, outcome: Outcome, reason: str, log: Iterable[dict[str, Any]]) -> Result:
    test = None
    if outcome.test is not None:
        test = {name: math.nan if score is None else score for name, score in outcome.test.items()}
    return Result(outcome.step, outcome.epoch, reason, outcome.best, test, inexact_of(core), log)


def _close_records(loop: Loop) -> Best | None:
    """Validates the last weights if that is still to do, and logs the last window. Gives the run's best."""
    validator, clock = loop.training.validator, loop.clock
    best = validator.ranking.best
    if due := [validation for validation in validator.validations if validation.step != clock.step]:
        score = loop.validate(due).monitored
        if score is not None and validator.ranking.place(score) == 0:
            best = Best(clock.step, clock.epoch, score)
    loop.flush()
    return best


def _final_test(loop: Loop, evaluator: Evaluator, best: Best | None) -> tuple[dict[str, float | None], list[str]]:
    """Scores the best checkpoint and its averages, and gives the scores and the files of their tables.

    Afterwards the model holds the last weights again.
    """
    core, training, folder = loop.core, loop.training, loop.core.folder.path
    if best is None:
        core.logger.inform("no validation was ranked, so the test uses the last weights")
    saved = core.folder.checkpoints.open(best.step if best else loop.clock.step)
    found = Found(saved, as_scored=best is not None, info=core.folder.written)
    options: dict[str, Any] = {"tables": folder and folder / TEST_TABLES, "watch": training.hooks.show_batch}
    scores: dict[str, float | None] = {}
    tables: list[str] = []
    with during(Phase.EVALUATION), closing(evaluator):
        for average in ["", *(name for name in saved.averages if name not in training.swapped_in)]:
            with at_checkpoint(training.experiment, found, average) as clock:
                for scored in score_sets(
                    evaluator, clock, under="test", average=average, signals=core.signals, **options
                ):
                    core.log_left_out()
                    core.log(scored.split, scored.values | {TESTED_STEP: saved.step}, scored.media)
                    scores |= scored.prefixed_values
                    tables += [path.relative_to(folder or "").as_posix() for path in scored.tables]
    return scores, tables


def _publish(core: Core, outcome: Outcome) -> None:
    """Lets the last hooks of any process load the run's best, which the closing validation may have changed."""
    with during(Phase.SAVING):
        core.folder.update_info(result=outcome)
        if core.folder.mirror is not None:
            core.folder.mirror.wait()
        core.world.barrier()


def _end_adapters(loop: Loop) -> list[dict[str, Any]]:
    """Runs their last hooks, alike at each start, and gives the lines that those have logged."""
    core, training, lines = loop.core, loop.training, []
    for end in offered(training.hooks.all, "_after_test"):
        with during(Phase.CLOSING):
            loop.closing.close()  # they may close the data, or export the model, which must be the plain one
            loop.applied.close()
            training.modes.eval()
            with seeding_devices(core.runtime.generators), preserved_randomness():
                reseed(derive(core.run.seed, "end"))
                lines += end()
    return lines


def _summary(loop: Loop, result: Result, tables: list[str]) -> str:
    parts, monitor = [], loop.training.validator.monitor
    if result.best and monitor:
        names_split = monitor.split in re.split(r"[\W_]+", monitor.metric)  # as "val_loss" does
        name = monitor.metric if names_split else f"{monitor.split}/{monitor.metric}"
        parts.append(f"best {name} {result.best.score:.4g} at step {result.best.step}")
    parts += [f"test {name} {value:.4g}" for name, value in list((result.test or {}).items())[:8]]
    if tables:
        parts.append(f"tables in {os.path.join(loop.core.folder.name, TEST_TABLES)}")
    return "; ".join(parts) or "no validation was ranked, and nothing was tested"
