"""A run's validations: when they are due, what they score, and how they rank."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from onward.base.clock import Clock
from onward.base.durations import Seconds
from onward.base.errors import MonitorError, UsageError, not_among
from onward.base.ranking import Ranking
from onward.base.stateful import Part, ResumeInfo
from onward.compute.optimizers import with_values
from onward.compute.signals import Signals
from onward.compute.weights import swapped
from onward.data.reader import Reader
from onward.evaluation.evaluator import Evaluator, Watcher
from onward.metrics.timer import Timer
from onward.metrics.window import Scores

# Gives the model's state dict and the values of the trained parameters outside it; None while there is no average yet.
AveragedWeights = Callable[[], tuple[Mapping[str, Any], Mapping[Tensor, Tensor]] | None]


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
    """The score that ranks checkpoints."""

    set: str
    average: str | None
    metric: str

    @property
    def split(self) -> str:
        return f"{self.set}/{self.average}" if self.average else self.set


class Validated(NamedTuple):
    """The values and media of each split, and the monitored score if it is among them and is to be ranked."""

    splits: dict[str, Scores]
    monitored: float | None


class Validator(Part):
    """Runs the validations, and keeps the ranking.

    Args:
        averages: By name. Each is scored after the live weights.
        keep: How many of the best validations the ranking holds.
        reserved: Names that no set may have.
        watch: Is shown each batch.
    """

    def __init__(
        self,
        evaluators: Sequence[Evaluator],
        model: nn.Module,
        averages: Mapping[str, AveragedWeights],
        *,
        keep: int,
        reserved: Sequence[str],
        watch: Watcher | None,
        timer: Timer,
        signals: Signals,
    ) -> None:
        self._model, self._averages, self._watch, self._timer, self._signals = model, averages, watch, timer, signals
        self.validations = [Validation(evaluator) for evaluator in evaluators]
        names = [name for evaluator in evaluators for name in evaluator.readers]
        for name in names:
            if name in reserved:
                raise UsageError(f"the set name {name!r} is reserved for onward's own lines; choose another")
            if names.count(name) > 1:
                raise UsageError(f"two validation sets are named {name!r}; give each as a dict, {{name: data}}")
        first = evaluators[0] if evaluators else None
        self.monitor = self._parse(first) if first and first.validate.monitor else None
        self.ranking = Ranking(first.validate.mode if first else "min", keep)

    def _parse(self, evaluator: Evaluator) -> Monitor:
        """Reads a monitor of the form [SET/][AVERAGE/]METRIC."""
        parts = (evaluator.validate.monitor or "").split("/")
        name = parts.pop(0) if len(parts) > 1 and parts[0] in evaluator.readers else next(iter(evaluator.readers))
        average = parts.pop(0) if len(parts) > 1 and parts[0] in self._averages else None
        metric = evaluator.validate.metrics.get(parts[0])
        if metric is not None and metric.every > 1:
            raise MonitorError(f"the monitored metric {parts[0]!r} is Costly, but ranking needs it at every validation")
        return Monitor(name, average, "/".join(parts))

    def readers(self) -> list[Reader]:
        return [reader for validation in self.validations for reader in validation.evaluator.readers.values()]

    def rehearse(self) -> None:
        """Reviews one batch, so that a wrong monitor fails before the first step."""
        if not self.validations:
            return
        evaluator, monitor = self.validations[0].evaluator, self.monitor
        names, complete = evaluator.rehearse(monitor.set if monitor else next(iter(evaluator.readers)))
        whole_set = monitor is not None and monitor.metric.split("/")[0] in evaluator.validate.metrics
        whole_set |= "" in evaluator.validate.metrics and not complete
        # One batch may lack some entries of a metric, such as those of classes that it has no sample of.
        if monitor and monitor.metric not in names and not (whole_set and ("/" in monitor.metric or not complete)):
            raise self._unknown_monitor(names)

    def _unknown_monitor(self, names: list[str]) -> MonitorError:
        evaluator = self.validations[0].evaluator
        if "/" in (evaluator.validate.monitor or ""):
            averages = ["", *(name + "/" for name in self._averages)]
            names = [f"{set_}/{average}{name}" for set_ in evaluator.readers for average in averages for name in names]
        return MonitorError(*not_among("monitor", evaluator.validate.monitor, "the validation metrics", names).args)

    def due(self, clock: Clock) -> list[Validation]:
        return [validation for validation in self.validations if validation.due(clock)]

    def validate(self, due: list[Validation], clock: Clock, *, ranks: bool) -> Validated:
        """Runs these validations. None counts unless all are scored, so what a signal cuts short can be redone."""
        began = self._timer.seconds()
        splits = self._score(due, "", clock)
        for name, averaged_weights in self._averages.items():
            if (averaged := averaged_weights()) is not None:
                weights, outside = averaged
                with swapped(self._model, weights), with_values(outside):
                    splits |= self._score(due, "/" + name, clock)
        began, ended = due[0].evaluator.runtime.world.broadcast((began, self._timer.seconds()))
        for validation in due:
            validation.number += 1
            validation.step, validation.ended = clock.step, ended
            validation.spent += (ended - began) / len(due)
        return Validated(splits, self._monitored(splits) if ranks else None)

    def _score(self, due: list[Validation], suffix: str, clock: Clock) -> dict[str, Scores]:
        return {
            name + suffix: validation.evaluator.score(
                name, name + suffix, clock, number=validation.number + 1, watch=self._watch, signals=self._signals
            )
            for validation in due
            for name in validation.evaluator.readers
        }

    def _monitored(self, splits: dict[str, Scores]) -> float | None:
        if self.monitor is None or self.monitor.split not in splits:
            return None
        values, _ = splits[self.monitor.split]
        if self.monitor.metric not in values:
            raise self._unknown_monitor(list(values))
        return values[self.monitor.metric]

    def settings(self) -> dict[str, Any]:
        if not self.validations:
            return {}
        first = self.validations[0].evaluator.validate
        return {"validate.monitor": first.monitor, "validate.mode": first.mode, "validate.every": first.every}

    def state_dict(self) -> dict[str, Any]:
        history = [
            [validation.number, validation.step, validation.ended, validation.spent] for validation in self.validations
        ]
        return {"ranking": self.ranking.state_dict(), "validations": history}

    def load_state_dict(self, state: dict[str, Any], resume: ResumeInfo) -> None:
        self.ranking.load_state_dict(state["ranking"])
        for validation, history in zip(self.validations, state["validations"], strict=False):
            validation.number, validation.step, validation.ended, validation.spent = history
        measured_by = {"validate.monitor", "validate.mode"}
        if self.monitor and self.monitor.metric.endswith("loss"):
            measured_by.add(self.monitor.metric.removesuffix("loss") + "weights")
        if measured_by & resume.changed.keys():  # the old scores measured something else
            self.ranking.clear()

    def close(self) -> None:
        for validation in self.validations:
            validation.evaluator.close()
