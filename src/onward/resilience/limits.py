"""How long each phase may go without progress."""

import math
from collections import defaultdict

from onward.resilience.phases import CLOSING, COMPILING, LOADING, SAVING, STARTING, VALIDATION

SLOW_PHASES = (STARTING, SAVING, CLOSING)
AFTER_SIGNAL = 10.0  # seconds; schedulers commonly kill 30 s after their signal
BEFORE_WARNING = 60.0  # seconds
_LEAST_IF_SLOW = 60.0  # seconds
_COMPILING = 3600.0  # seconds
_BYTES_PER_SECOND = 10e6  # of a network file system on a bad day


class Limits:
    """Each is in seconds.

    Args:
        state_bytes: About how large a checkpoint is.

    Attributes:
        to_write: How long a checkpoint may take for its size alone.
    """

    def __init__(self, timeout: float | None, state_bytes: int) -> None:
        self.timeout = math.inf if timeout is None else timeout
        self.to_write = state_bytes / _BYTES_PER_SECOND
        self._longest: defaultdict[str, float] = defaultdict(float)

    def learn(self, phase: str, seconds: float) -> None:
        """The run has gone on after so long in this phase."""
        self._longest[phase] = max(self._longest[phase], seconds)

    def _with_its_due(self, limit: float, phase: str, first_step: bool) -> float:
        if phase == COMPILING:
            return limit + _COMPILING
        if first_step or phase in SLOW_PHASES:
            return max(5 * limit, _LEAST_IF_SLOW) + self.to_write
        return limit

    def hang(self, phase: str, *, first_step: bool) -> float:
        return self._with_its_due(self.timeout, phase, first_step)

    def warning(self, phase: str, *, first_step: bool) -> float:
        return max(self._with_its_due(BEFORE_WARNING, phase, first_step), 10 * self._longest[phase])

    def after_signal(self, phase: str, *, can_save: bool) -> float:
        """Where giving up would lose steps, a phase that is known to be long is waited for."""
        if phase in (SAVING, CLOSING):
            return max(_LEAST_IF_SLOW + self.to_write, 2 * self._longest[phase])
        if can_save and phase in (LOADING, VALIDATION):
            return AFTER_SIGNAL
        return max(AFTER_SIGNAL, 2 * self._longest[phase])
