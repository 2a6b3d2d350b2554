"""What the built-in hooks, and a trainer's own `log`, `event` and `stop`, may do to the run in progress."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from onward.base.clock import Clock
from onward.base.ranking import Ranking
from onward.base.seeding import derive
from onward.compute.compute import Runtime
from onward.compute.signals import TRY_AGAIN, Signals
from onward.data.reader import Reader
from onward.evaluation.validator import Monitor
from onward.loop.loop import Loop
from onward.step.optimizer import OptimizerState
from onward.store.jsonl import TIMINGS, Line, read_lines
from onward.writers.writer import Record, Writer


class RunHandle:
    """It is good until `fit` is over.

    Attributes:
        monitor: Which score ranks the checkpoints.
        folder: None for a run in memory.
    """

    def __init__(self, loop: Loop) -> None:
        self._loop, self._run = loop, loop.run
        self.runtime: Runtime = loop.run.runtime
        self.signals: Signals = loop.run.signals
        self.optimizers: Sequence[OptimizerState] = loop.run.optimizers
        self.ranking: Ranking = loop.run.validator.ranking
        self.monitor: Monitor | None = loop.run.validator.monitor
        self.folder: Path | None = loop.run.folder.path

    # How the run stands.

    @property
    def clock(self) -> Clock:
        return self._loop.clock

    @property
    def updated(self) -> bool:
        """Whether the last step changed the weights."""
        return self._loop.updated

    @property
    def ended(self) -> bool:
        return self._loop.ended

    @property
    def score(self) -> float | None:
        """The monitored score of the last validation, or None if that was not ranked."""
        return self._loop.score

    @property
    def validations(self) -> int:
        """How many times the monitored validation has run."""
        return self._run.validator.validations[0].number

    def seed(self, purpose: str) -> int:
        return derive(self._run.seed, purpose)

    def training_sets(self, seed: int) -> list[Reader]:
        """For passes of the caller's own, which leave the run's position as it is."""
        run = self._run
        return [
            Reader(each.name, each.feed, seed, run.notices, repeatable=True, world=run.world)
            for each in run.stream.readers
        ]

    # Steering it.

    def stop(self, reason: str, *, unanimous: bool = False) -> None:
        self._run.consensus.stop(reason, unanimous=unanimous)

    def save(self) -> None:
        self._run.consensus.wants_save = True

    def pause(self, reason: str, code: int = TRY_AGAIN) -> None:
        self._run.consensus.pause(reason, code)

    def return_to_scored(self, step: int) -> None:
        """Takes the weights that were validated at that step, with their optimizer state and averages."""
        self._loop.rewind(step, as_scored=True)

    def enforce(self) -> None:
        """Holds the live weights to every hook's constraint."""
        self._run.hooks.enforce()

    def evaluating(self) -> AbstractContextManager[None]:
        """The live weights as they are scored, which under a schedule-free optimizer are not those that train."""
        return self._run.modes.evaluating()

    def constrained(self, weights: dict[str, Any]) -> dict[str, Any]:
        """Averaged weights, held to the same constraints."""
        for hook in self._run.hooks.builtin:
            weights = hook.constrain(weights)
        return weights

    def wait_for_save(self) -> None:
        self._run.checkpointer.wait()

    # Logging.

    @property
    def writers(self) -> Sequence[Writer]:
        return self._run.logger.writers

    def log(self, name: str, value: Any) -> None:
        """Adds a value to the current training line."""
        self._run.log.windows[self._run.stream.split].add(name, value, 1)

    def event(self, name: str, values: dict[str, Any]) -> None:
        self._loop.event(name, values)

    def write_media(self, media: dict[str, Any]) -> None:
        self._run.logger.write(Record(self.clock.step, self.clock.epoch, "train", {}, media))

    def write_timing(self, values: dict[str, Any]) -> None:
        self._run.logger.time(self.clock.step, values)

    def timings(self) -> list[Line]:
        with self._run.folder.open(TIMINGS) as file:
            return list(read_lines(file))

    def inform(self, text: str) -> None:
        self._run.logger.inform(text)

    def warn(self, text: str) -> None:
        self._run.logger.warn(text)
