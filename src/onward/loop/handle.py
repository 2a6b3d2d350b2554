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
from onward.loop.checks import sets_out, validation_clocks
from onward.loop.loop import Loop
from onward.runs.events import Event
from onward.step.optimizer import OptimizerState
from onward.writers.writer import Writer


class RunHandle:
    """Gives a hook its way to the run, until `fit` is over.

    Attributes:
        monitor: Which score ranks the checkpoints.
        folder: None for a run in memory.
    """

    def __init__(self, loop: Loop) -> None:
        self._loop, self._core, self._training = loop, loop.core, loop.training
        self.runtime: Runtime = loop.core.runtime
        self.signals: Signals = loop.core.signals
        self.optimizers: Sequence[OptimizerState] = loop.training.optimizers
        self.ranking: Ranking = loop.training.ranking
        self.monitor: Monitor | None = loop.training.validator.monitor
        self.folder: Path | None = loop.core.folder.path

    # How the run stands.

    @property
    def clock(self) -> Clock:
        return self._core.clock

    @property
    def id(self) -> str | None:
        """The run's id, which a new run has only once it has taken its folder."""
        info = self._core.folder.written or self._core.run.before
        return info.id if info else None

    @property
    def newest_saved_step(self) -> int:
        """That of the checkpoint from which a start would go on now."""
        return max(self._core.folder.checkpoints.steps(), default=0)

    @property
    def updated(self) -> bool:
        """Whether the last step changed the weights."""
        return self._loop.updated

    @property
    def ended(self) -> bool:
        return self._core.ended

    @property
    def score(self) -> float | None:
        """The monitored score of the last validation, or None if that was not ranked."""
        return self._loop.score

    @property
    def validations(self) -> int:
        """How many times the monitored validation has run."""
        return self._training.validator.validations[0].number

    @property
    def sets_out(self) -> bool:
        """Whether this start begins the run or changes it, so that a doubtful setting may still be refused."""
        return sets_out(self._training, self._core)

    def validation_clocks(self) -> list[Clock] | None:
        return validation_clocks(self._training, self.clock)

    def seed(self, purpose: str) -> int:
        return derive(self._core.run.seed, purpose)

    def training_sets(self, seed: int) -> list[Reader]:
        """Makes readers for passes of the caller's own, which leave the run's position as it is."""
        stream = self._training.stream
        return [
            Reader(reader.name, reader.feed, seed, stream.notices, repeatable=True, world=self._core.world)
            for reader in stream.readers
        ]

    # Steering it.

    def stop(self, reason: str, *, unanimous: bool = False) -> None:
        self._core.consensus.stop(reason, unanimous=unanimous)

    def save(self) -> None:
        self._core.consensus.wants_save = True

    def pause(self, reason: str, code: int = TRY_AGAIN) -> None:
        self._core.consensus.pause(reason, code)

    def return_to_scored(self, step: int) -> None:
        """Takes the weights that were validated at that step, with their optimizer state and averages."""
        self._loop.rewind(step, as_scored=True)

    def enforce(self) -> None:
        """Holds the live weights to every hook's constraint."""
        self._training.hooks.enforce()

    def evaluating(self) -> AbstractContextManager[None]:
        """Puts the live weights as they are scored, which under a schedule-free optimizer is not as they train."""
        return self._training.modes.evaluating()

    def constrained(self, weights: dict[str, Any]) -> dict[str, Any]:
        """Holds averaged weights to the same constraints."""
        for hook in self._training.hooks.builtin:
            weights = hook.constrain(weights)
        return weights

    def wait_for_save(self) -> None:
        self._core.checkpointer.wait()

    # Logging.

    @property
    def writers(self) -> Sequence[Writer]:
        return self._core.logger.writers

    def log(self, name: str, value: Any) -> None:
        """Adds a value to the current training line."""
        self._training.log.windows[self._training.stream.split].add(name, value, 1)

    def event(self, name: str, values: dict[str, Any]) -> None:
        self._core.event(name, values)

    def write_media(self, media: dict[str, Any]) -> None:
        self._core.log("train", {}, media)

    def write_timing(self, event: Event) -> None:
        self._core.logger.time(event)

    def earlier_events(self) -> list[Event]:
        return self._core.folder.events()

    def inform(self, text: str) -> None:
        self._core.logger.inform(text)

    def warn(self, text: str) -> None:
        self._core.logger.warn(text)
