"""The one clock that limits, triggers and schedules read."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onward.base.durations import Duration


@dataclass(slots=True)
class Clock:
    """The clock says how far a run has come. Schedules and intervals are functions of it.

    Attributes:
        step: Completed optimizer steps.
        epochs: Completed epochs, with the share of the current one where the data has a length.
        seconds: Wall time spent in `fit`, summed over restarts.
        previous_epochs: `epochs` one step earlier. A trigger compares the two, so it needs no state.
        previous_seconds: `seconds` one step earlier.
        horizon: The limit that the run first started with.
        tokens: The sum of the first objective's `Review.count` over all steps and processes; of a dict of counts,
            that of its first term. None in a run that has not counted them from its start.
        samples: The sum of the training batches' sizes, likewise.
        previous_tokens: `tokens` one step earlier.
        previous_samples: `samples` one step earlier.
    """

    step: int = 0
    epochs: float = 0.0
    seconds: float = 0.0
    previous_epochs: float = 0.0
    previous_seconds: float = 0.0
    horizon: Duration | None = None
    _: KW_ONLY
    tokens: float | None = 0
    samples: int | None = 0
    previous_tokens: float | None = 0
    previous_samples: int | None = 0

    @property
    def epoch(self) -> int:
        """This is the number of epochs that are complete."""
        return int(self.epochs)

    @property
    def epoch_ended(self) -> bool:
        """This is true if the last step completed an epoch."""
        return int(self.epochs) > int(self.previous_epochs)

    @property
    def fraction(self) -> float:
        """This is the share of the run that is done, from 0 to 1. It passes 1 in a run that was extended."""
        return self.horizon.progress(self) if self.horizon else 0.0

    def previous(self) -> Clock:
        """Returns the clock as it stood one step earlier."""
        return Clock(
            self.step - 1,
            self.previous_epochs,
            self.previous_seconds,
            horizon=self.horizon,
            tokens=self.previous_tokens,
            samples=self.previous_samples,
        )


@dataclass(slots=True)
class Tally:
    """The tokens and the samples of one step."""

    tokens: float = 0
    samples: int = 0

    def add_to(self, clock: Clock) -> None:
        if clock.tokens is not None and clock.samples is not None:
            clock.previous_tokens, clock.previous_samples = clock.tokens, clock.samples
            clock.tokens += int(self.tokens) if self.tokens % 1 == 0 else self.tokens
            clock.samples += self.samples
