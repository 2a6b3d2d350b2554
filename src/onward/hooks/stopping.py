"""Stop rules. Each ends the run for good and records why; the final test still runs."""

import math
import time
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from onward.base.durations import Duration, Seconds, single_span, wall_time
from onward.base.errors import UsageError, number_between, whole_number
from onward.base.ranking import Ranking
from onward.loop.hook import BuiltinHook
from onward.loop.trainer import Trainer, handle_of
from onward.resilience.attempt import supervised

Scores = Mapping[str, Mapping[str, float]]


class StopRule(BuiltinHook):
    priority = -20  # after every hook that could change its verdict
    only_stops = True


class ScoreRule(StopRule):
    """Judges each validation that was ranked."""

    needs_monitor = True

    def verdict(self, trainer: Trainer, ranking: Ranking) -> str | None:
        """Returns the reason to stop after this validation, or None to go on."""
        raise NotImplementedError

    def after_validation(self, trainer: Trainer, scores: Scores) -> None:
        run = handle_of(trainer)
        if run.score is not None and (reason := self.verdict(trainer, run.ranking)):
            trainer.stop(reason)


def _reaches(ranking: Ranking, threshold: float) -> bool:
    best = ranking.best
    return best is not None and not ranking.better(threshold, best.score)


class EarlyStop(ScoreRule):
    """Early stopping ends the run at the `patience`-th validation in a row without an improvement.

    An improvement is a score that is better by more than `min_delta` than that of the last improvement. The best
    checkpoint is still the one with the best score, however small its lead.

    Example:
        >>> trainer.until, trainer.hooks = "100 epochs", [onward.EarlyStop(patience=2, min_delta=10.0)]
        >>> trainer.fit().reason
        'early stop: no improvement in 2 validations'
    """

    steers = True
    added_settings = MappingProxyType({"min_delta": 0})

    def __init__(self, patience: int, *, min_delta: float = 0.0) -> None:
        self.patience = whole_number("EarlyStop's patience", patience)
        self.min_delta = number_between("EarlyStop's min_delta", min_delta, 0, math.inf, closed=True)

    def start(self, trainer: Trainer) -> None:
        handle_of(trainer).ranking.count_misses_by(self.min_delta)

    def verdict(self, trainer: Trainer, ranking: Ranking) -> str | None:
        misses = ranking.misses_by(self.min_delta)
        return f"early stop: no improvement in {misses} validations" if misses >= self.patience else None


class Target(ScoreRule):
    """Stops once the monitored score is as good as `score`."""

    def __init__(self, score: float) -> None:
        self.score = number_between("Target's score", score, -math.inf, math.inf)

    def verdict(self, trainer: Trainer, ranking: Ranking) -> str | None:
        return f"reached the target score {self.score:g}" if _reaches(ranking, self.score) else None


class GiveUp(ScoreRule):
    """Stops if, at a validation after `after`, the best score is still short of `threshold`."""

    def __init__(self, threshold: float, after: str | Duration) -> None:
        self.threshold = number_between("GiveUp's threshold", threshold, -math.inf, math.inf)
        self.after = single_span(after, "GiveUp's after")

    def verdict(self, trainer: Trainer, ranking: Ranking) -> str | None:
        hopeless = self.after.reached(trainer.clock) and not _reaches(ranking, self.threshold)
        return f"gave up: the score is short of {self.threshold:g} after {self.after}" if hopeless else None


class NoImprovement(ScoreRule):
    """Stops early, at a validation that comes `duration` or more after the last improvement or back-off."""

    def __init__(self, duration: str | Duration) -> None:
        self.duration = single_span(duration, "NoImprovement's duration")
        self._since: float | None = None

    def start(self, trainer: Trainer) -> None:
        self._since = None

    def verdict(self, trainer: Trainer, ranking: Ranking) -> str | None:
        now = self.duration.elapsed(trainer.clock)
        if self._since is None or ranking.misses == 0:
            self._since = now
        stale = ranking.misses and now - self._since + 1e-9 >= self.duration.amount
        return f"no improvement for {self.duration}" if stale else None

    def state_dict(self) -> dict[str, Any]:
        return {"since": self._since}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._since = state["since"]


class MinRate(StopRule):
    """Stops once every learning rate has fallen below `rate`. A warmup that is still rising does not count."""

    def __init__(self, rate: float) -> None:
        self.rate = number_between("MinRate's rate", rate, 0, math.inf)
        self._previous = -math.inf

    def start(self, trainer: Trainer) -> None:
        self._previous = -math.inf

    def after_step(self, trainer: Trainer) -> None:
        highest = max(state.rates.highest(trainer.clock) for state in handle_of(trainer).optimizers)
        if highest < min(self.rate * (1 - 1e-9), self._previous):
            handle_of(trainer).stop(f"the rate has fallen to {highest:.3g}, below {self.rate:g}", unanimous=True)
        self._previous = highest

    def after_validation(self, trainer: Trainer, scores: Scores) -> None:
        self.after_step(trainer)  # a back-off or a plateau rule may just have cut it

    def state_dict(self) -> dict[str, Any]:
        return {"previous": self._previous}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._previous = state["previous"]


class TimeLimit(StopRule):
    """Ends the run after this much wall time, summed over restarts.

    With `per_job` it counts from this call of `fit`, and only pauses: the run is saved, the process exits with
    75, and the next job goes on.
    """

    def __init__(self, limit: str | Duration, *, per_job: bool = False) -> None:
        self.limit = Seconds(wall_time(limit, "TimeLimit's limit"))
        if not self.limit.amount:
            raise UsageError("TimeLimit's limit must be longer than zero")
        self.per_job = per_job
        self.name = "job_limit" if per_job else "time_limit"

    def settings(self) -> dict[str, Any]:
        return {} if self.per_job else {"limit": self.limit}  # the next job may well be longer

    def start(self, trainer: Trainer) -> None:
        link = supervised()  # a restart within the job gets no new allowance
        self._deadline = (link.began if link and link.after else time.monotonic()) + self.limit.amount

    def after_step(self, trainer: Trainer) -> None:
        if not self.per_job:
            if self.limit.reached(trainer.clock):
                handle_of(trainer).stop(f"reached the time limit of {self.limit}", unanimous=True)
        elif time.monotonic() >= self._deadline:
            handle_of(trainer).pause(f"the job's time limit of {self.limit}")
