"""What one process may come to know, and all must act on at the same step: the time, counts, signals and stops."""

from typing import TypeVar

from onward.base.clock import Tally
from onward.base.secrets import masked
from onward.base.stateful import Part, ResumeInfo
from onward.compute.distributed.world import World
from onward.compute.signals import TRY_AGAIN, Signals
from onward.core.feeding import Feeder
from onward.metrics.timer import Timer

T = TypeVar("T")


class Consensus(Part):
    """Shares stop requests, signals, time and token counts between ranks, in an exchange that a step makes anyway.

    Args:
        stop_rules: Whether the workload may end or pause the run.

    Attributes:
        reason: Why a stop rule has ended the run.
        tally: This process's share of the current step.
        wants_save: Whether the workload has asked for a checkpoint of this step.
    """

    def __init__(self, world: World, signals: Signals, timer: Timer, feeder: Feeder, *, stop_rules: bool) -> None:
        self._world, self._signals, self._timer, self._feeder = world, signals, timer, feeder
        self._stop_rules = stop_rules
        self.reason: str | None = None
        self.wants_save = False
        self._own_reason: str | None = None
        self._seconds: float | None = None
        self.tally = Tally()
        self._counts: tuple[tuple[float, int], ...] = ()

    def stop(self, reason: str, *, unanimous: bool = False) -> None:
        """Ends the run. A `unanimous` stop follows from what all processes know, and so needs no exchange."""
        if self._stop_rules:
            reason = masked(reason)
            self._own_reason = self._own_reason or reason
            if unanimous or self._world.size == 1:
                self.reason = self.reason or reason

    def pause(self, reason: str, code: int = TRY_AGAIN) -> None:
        if self._stop_rules:
            self._signals.request(reason, code)

    def gather(self, value: T) -> list[T]:
        """Gives every process's value, and shares all else in the same exchange."""
        if self._world.size == 1:
            return [value]
        own = (
            value,
            self._timer.seconds(),
            self._signals.heard,
            self._own_reason,
            self._feeder.epochs,
            self.wants_save,
            (self.tally.tokens, self.tally.samples),
        )
        values, seconds, heard, reasons, epochs, saves, self._counts = zip(*self._world.all_gather(own), strict=True)
        self._seconds, self.wants_save = seconds[0], any(saves)
        self._signals.adopt(heard)
        self.reason = self.reason or next(filter(None, reasons), None)
        self._feeder.check_alike(list(epochs))
        return list(values)

    def agree(self) -> None:
        self.gather(None)

    def begin_step(self, samples: int) -> None:
        self.tally.tokens, self.tally.samples, self._counts = 0, samples, ()

    def total(self) -> Tally:
        """Gives the tokens and samples of the step that has just been taken, over all processes."""
        if self._world.size == 1:
            return self.tally
        if not self._counts:  # this step has made no exchange
            self.agree()
        return Tally(*map(sum, zip(*self._counts, strict=True)))

    def seconds(self) -> float:
        """Gives the run's time at the end of a step, by the first process's clock."""
        if self._world.size == 1:
            return self._timer.seconds()
        if self._seconds is None:  # this step has made no exchange
            self.agree()
        seconds, self._seconds = self._seconds, None
        return seconds or 0.0

    def state_dict(self) -> str | None:
        return self.reason

    def load_state_dict(self, state: str | None, resume: ResumeInfo) -> None:
        self.reason = state if self._stop_rules else None
