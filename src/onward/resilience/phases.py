"""What a stalled run is doing, and how long each phase may go without progress."""

import math
import traceback
from collections import defaultdict
from types import FrameType
from typing import NamedTuple

from onward.base.heartbeat import Phase, phase_of
from onward.compute import distributed
from onward.compute.stacks import of_each_thread

AFTER_SIGNAL = 10.0  # seconds; schedulers commonly kill 30 s after their signal
BEFORE_WARNING = 60.0  # seconds
_SLOW_PHASES = (Phase.STARTING, Phase.SAVING, Phase.CLOSING)
_LEAST_IF_SLOW = 60.0  # seconds
_TO_COMPILE = 3600.0  # seconds
_BYTES_PER_SECOND = 10e6  # of a network file system on a bad day

# torch does not announce that it compiles or waits for other ranks, so the modules on a stack have to show it.
_COMPILERS = ("torch._dynamo.convert_frame", "torch._inductor.compile_fx")
_EXCHANGES = (distributed.__name__, "torch.distributed.distributed_c10d")


class Activity(NamedTuple):
    """A phase, and whether the process is waiting for the other ranks in it."""

    phase: Phase
    waiting: bool = False


def _modules(frame: FrameType | None) -> list[str]:
    """Names the module of each frame, from the innermost outwards."""
    return [str(outer.f_globals.get("__name__")) for outer, _ in (traceback.walk_stack(frame) if frame else ())]


def _in_exchange(modules: list[str]) -> bool:
    return bool(modules) and modules[0].startswith(_EXCHANGES)


def is_waiting(frame: FrameType | None) -> bool:
    return _in_exchange(_modules(frame))


def activity_of(thread: int) -> Activity:
    """Gives the phase that the thread has entered, unless torch is compiling. It is asked only during a stall."""
    stacks = of_each_thread(_modules)
    # A backward pass is compiled in autograd's own thread.
    if any(module in _COMPILERS for modules in stacks.values() for module in modules):
        return Activity(Phase.COMPILING)
    return Activity(phase_of(thread), _in_exchange(stacks.get(thread, [])))


class Limits:
    """Gives the seconds that a phase may stall.

    Args:
        state_bytes: About how large a checkpoint is.

    Attributes:
        to_write: How long a checkpoint may take for its size alone.
    """

    def __init__(self, timeout: float | None, state_bytes: int) -> None:
        self.timeout = math.inf if timeout is None else timeout
        self.to_write = state_bytes / _BYTES_PER_SECOND
        self._longest: defaultdict[Phase, float] = defaultdict(float)

    def learn(self, phase: Phase, seconds: float) -> None:
        """Notes that the run has gone on after a stall of this length."""
        self._longest[phase] = max(self._longest[phase], seconds)

    def _with_phase_allowance(self, limit: float, phase: Phase, first_step: bool) -> float:
        if phase is Phase.COMPILING:
            return limit + _TO_COMPILE
        if first_step or phase in _SLOW_PHASES:
            return max(5 * limit, _LEAST_IF_SLOW) + self.to_write
        return limit

    def hang(self, phase: Phase, *, first_step: bool) -> float:
        return self._with_phase_allowance(self.timeout, phase, first_step)

    def warning(self, phase: Phase, *, first_step: bool) -> float:
        return max(self._with_phase_allowance(BEFORE_WARNING, phase, first_step), 10 * self._longest[phase])

    def after_signal(self, phase: Phase, *, can_save: bool) -> float:
        """Gives the seconds to wait after a signal; more for a long phase, if giving up would lose steps."""
        if phase in (Phase.SAVING, Phase.CLOSING):
            return max(_LEAST_IF_SLOW + self.to_write, 2 * self._longest[phase])
        if can_save and phase in (Phase.LOADING, Phase.EVALUATION):
            return AFTER_SIGNAL
        return max(AFTER_SIGNAL, 2 * self._longest[phase])
