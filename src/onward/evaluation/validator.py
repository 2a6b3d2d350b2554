"""A run's validations: when they are due, what they score, and how they rank."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from onward.compute.weights import swapped
from onward.core.clock import Clock
from onward.core.durations import Seconds
from onward.core.errors import UsageError, not_among
from onward.core.ranking import Best, Ranking
from onward.core.review import Review
from onward.evaluation.evaluator import Evaluator, Scores
from onward.writers.writer import Record

if TYPE_CHECKING:
    from onward.loop.loop import Run


@dataclass
class Validation:
    """One `Validate`, with its history.

    Attributes:
        number: How many times it has run.
        step: The step at which it last ran.
        ended: When that was over, by the run's clock.
        spent: The seconds that all its runs have taken.
    """

    evaluator: Evaluator
    number: int = 0
    step: int = -1
    ended: float = 0.0
    spent: float = 0.0

    def due(self, clock: Clock) -> bool:
        validate = self.evaluator.validate
        if clock.step == 0:
            return validate.before_training
        if validate.budget is not None and self.spent > validate.budget * clock.seconds:
            return False
        if type(validate.every) is Seconds:  # from the end of the last, or a slow one would never let go
            return clock.seconds - self.ended >= validate.every.amount
        return validate.every.due(clock)


@dataclass(frozen=True)
class Monitor:
    set: str
    average: str | None
    metric: str

    @property
    def split(self) -> str:
        return f"{self.set}/{self.average}" if self.average else self.set


class Validator:
    """Runs the validations, and keeps the ranking.

    Attributes:
        score: The monitored score of the validation that has just been ranked, or None if none was.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self.validations = [Validation(run.evaluator(validate, "val")) for validate in run.trainer.validations]
        names = [name for each in self.validations for name in each.evaluator.readers]
        for name in names:
            if name in ("train", "event") or (name == "test" and run.trainer.test is not None):
                raise UsageError(f"the set name {name!r} is reserved for onward's own lines; choose another")
            if names.count(name) > 1:
                raise UsageError(f"two validation sets are named {name!r}; give each as a dict, {{name: data}}")
        first = self.validations[0].evaluator if self.validations else None
        self.monitor = self._parse(first) if first and first.validate.monitor else None
        self.ranking = Ranking(first.validate.mode if first else "min", run.trainer.keep.best)
        self.score: float | None = None

    def _parse(self, evaluator: Evaluator) -> Monitor:
        parts = (evaluator.validate.monitor or "").split("/")
        name = parts.pop(0) if len(parts) > 1 and parts[0] in evaluator.readers else next(iter(evaluator.readers))
        averages = [hook.name for hook in self._run.hooks.averages]
        average = parts.pop(0) if len(parts) > 1 and parts[0] in averages else None
        metric = evaluator.validate.metrics.get(parts[0])
        if metric is not None and metric.every > 1:
            raise UsageError(f"the monitored metric {parts[0]!r} is Costly, but ranking needs it at every validation")
        return Monitor(name, average, "/".join(parts))

    def rehearse(self) -> None:
        """Reviews one batch, so that a wrong monitor fails before the first step."""
        if not self.validations:
            return
        evaluator, monitor = self.validations[0].evaluator, self.monitor
        names, complete = evaluator.rehearse(monitor.set if monitor else next(iter(evaluator.readers)))
        whole_set = monitor is not None and monitor.metric.split("/")[0] in evaluator.validate.metrics
        # One batch may lack some entries of a metric, such as those of classes that it has no sample of.
        if monitor and monitor.metric not in names and not (whole_set and ("/" in monitor.metric or not complete)):
            raise self._unknown_monitor(names)

    def _unknown_monitor(self, names: list[str]) -> UsageError:
        evaluator = self.validations[0].evaluator
        if "/" in (evaluator.validate.monitor or ""):
            averages = ["", *(hook.name + "/" for hook in self._run.hooks.averages)]
            names = [f"{set_}/{average}{name}" for set_ in evaluator.readers for average in averages for name in names]
        return not_among("monitor", evaluator.validate.monitor, "the validation metrics", names)

    def validate(self, due: list[Validation]) -> dict[str, dict[str, float]]:
        """Scores and logs. Nothing is logged or counted unless all is scored, so a cut one can be redone."""
        run = self._run
        began = run.timer.seconds()
        scored: dict[str, Scores] = self._score(due, "")
        for hook in run.hooks.averages:
            if (weights := hook.weights(run.trainer, scored=True)) is not None:
                with swapped(run.model, weights):
                    scored |= self._score(due, "/" + hook.name)
        for split, (values, media) in scored.items():
            run.logger.write(Record(run.clock.step, run.clock.epoch, split, values, media))
        began, ended = run.world.broadcast((began, run.timer.seconds()))
        for validation in due:
            validation.number, validation.step = validation.number + 1, run.clock.step
            validation.ended, validation.spent = ended, validation.spent + (ended - began) / len(due)
        scores = {split: values for split, (values, _) in scored.items()}
        self.score = self._monitored(scores)
        return scores

    def _score(self, due: list[Validation], suffix: str) -> dict[str, Scores]:
        run = self._run
        return {
            name + suffix: each.evaluator.score(
                name,
                name + suffix,
                run.clock,
                number=each.number + 1,
                watch=partial(show_hooks, run),
                signals=run.signals,
            )
            for each in due
            for name in each.evaluator.readers
        }

    def _monitored(self, scores: dict[str, dict[str, float]]) -> float | None:
        monitor = self.monitor
        if not monitor or monitor.split not in scores or not all(hook.settled() for hook in self._run.hooks.methods):
            return None
        if monitor.metric not in scores[monitor.split]:
            raise self._unknown_monitor(list(scores[monitor.split]))
        return scores[monitor.split][monitor.metric]

    def entry(self) -> Best | None:
        clock = self._run.clock
        return None if self.score is None else Best(clock.step, clock.epoch, self.score)

    def settings(self) -> dict[str, Any]:
        if not self.validations:
            return {}
        first = self.validations[0].evaluator.validate
        return {"validate.monitor": first.monitor, "validate.mode": first.mode, "validate.every": first.every}

    def state_dict(self) -> dict[str, Any]:
        history = [[each.number, each.step, each.ended, each.spent] for each in self.validations]
        return {"ranking": self.ranking.state_dict(), "validations": history}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.ranking.load_state_dict(state["ranking"])
        for each, history in zip(self.validations, state["validations"], strict=False):
            each.number, each.step, each.ended, each.spent = history


def show_hooks(run: Run, batch: Any, review: Review, split: str) -> None:
    for hook in run.hooks.after_batch:
        hook(run.trainer, batch, review, split)
