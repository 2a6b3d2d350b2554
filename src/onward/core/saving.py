"""The one policy for which steps get a checkpoint."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from onward.base.clock import Clock
from onward.base.errors import Cause
from onward.base.keep import Keep, on_resuming
from onward.checkpoints.saver import Cost
from onward.core.consensus import Consensus
from onward.core.opening import Opened
from onward.core.workload import Intervals
from onward.metrics.timer import Timer
from onward.runs.checkpoint import Checkpoint
from onward.runs.layout import TIMINGS
from onward.runs.log import lines_backwards
from onward.runs.records import RunInfo
from onward.runs.stored_run import StoredRun

SHORTEST, LONGEST = 15.0, 300.0  # seconds between saves, without a `save_every`
_SHARE = 0.01  # of the time that saving may take
_BYTES_PER_SECOND = 5e6


class Pace:
    """Times the saves, and from what they cost works out when the next is affordable.

    Attributes:
        cost: Gives that of the last save, or None while it is being written.
        look_at: No save is due before this time, which is the same on all processes.
    """

    cost: Callable[[], Cost | None]

    def __init__(self, run: Opened, device: torch.device, timer: Timer) -> None:
        self._run, self._device, self._timer = run, device, timer
        self._saved_at = run.checkpoint.about.seconds if run.checkpoint else 0.0
        self.look_at = self._saved_at + SHORTEST
        self._stall: float | None = None  # of a save whose cost is still to be counted
        self._seconds: deque[float] = deque(maxlen=3)  # the least counts, so that one hiccup does not

    @contextmanager
    def timing(self, step: int) -> Iterator[None]:
        """Surrounds the part of a save that training waits for."""
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)  # the steps that it still has to do are no cost of the save
        began = self._timer.seconds()
        yield
        self._saved_at = self._timer.seconds()  # the interval is one of training, however long the save took
        self._stall = self._saved_at - began if step else None  # step 0 writes all that is frozen

    def is_due(self, clock: Clock, *, keeps_all: bool) -> bool:
        """Tells whether it is time to save. The processes compare notes for that, so ask only from `look_at` on."""
        times, costs = zip(*self._run.world.all_gather((self._saved_at, self._own_cost())), strict=True)
        if None in costs:
            self.look_at = clock.seconds + 1
            return False
        interval = max(
            max(seconds for seconds, _ in costs) / _SHARE, sum(size for _, size in costs) / _BYTES_PER_SECOND
        )
        if keeps_all or not self._run.on_disk:  # more saves would only fill the disk, or outlast no kill
            interval = LONGEST
        due_at: float = max(times) + min(max(interval, SHORTEST), LONGEST)
        self.look_at = min(due_at, clock.seconds + SHORTEST)  # a save for another reason may prove cheaper
        return clock.seconds >= due_at

    def _own_cost(self) -> tuple[float, int] | None:
        """Gives the seconds that a save takes from this process's training, and the bytes that it writes."""
        if (cost := self.cost()) is None:
            return None
        if self._stall is not None:
            # The stall counts twice, since the proof reads the step after a save, which takes about as long.
            self._seconds.append(2 * self._stall + (cost.background if self._device.type == "cpu" else 0.0))
            self._stall = None
        mirror = self._run.folder.mirror if self._run.world.is_main else None
        # A bucket gets each log that has grown whole.
        return min(self._seconds, default=0.0), cost.written + (mirror.size_of_logs() if mirror else 0)


class SavePolicy:
    """Decides when to save, and knows whether the newest checkpoint holds the run as it stands.

    The interval is `save_every`, or without one what `pace` can afford. Once jobs have shown that they are killed
    before it comes round, there are also early saves. Those go by steps, since a killed job leaves no note of its
    time, and thin out: a kill costs at most a third of the attempt.

    Attributes:
        saved: Whether the newest checkpoint holds the run as it stands.
        complete: Whether that checkpoint is also fit to be scored, as the last one of a run must be.
        failed_between_steps: Whether an exception has left all state as it was after the last step.
    """

    def __init__(self, intervals: Intervals, consensus: Consensus, saved: Checkpoint | None, pace: Pace) -> None:
        self._intervals, self._consensus, self._pace = intervals, consensus, pace
        self._kept_before = Keep() if saved is None else saved.keep
        self.saved = self.complete = self.failed_between_steps = False
        self._kept_step: int | None = None  # the last one that was saved for good; it may be saved again
        self._next_early = math.inf
        self._resumed_at = self._least_gap = 0

    @property
    def keep(self) -> Keep:
        return on_resuming(self._intervals.keep, self._kept_before)

    def resume_from(self, saved: Checkpoint, *, complete: bool) -> None:
        self._kept_step = saved.step if saved.about.permanent else None
        self.saved, self.complete = True, complete

    def begin_step(self) -> None:
        self.saved = self.complete = False

    def note_save(self, *, complete: bool) -> None:
        self.saved, self.complete = True, complete

    @property
    def saves_early(self) -> bool:
        return self._next_early < math.inf

    def save_early(self, resumed_at: int, first_after: int) -> None:
        self._resumed_at, self._least_gap, self._next_early = resumed_at, first_after, resumed_at + first_after

    def is_due(self, clock: Clock) -> bool:
        """Tells whether this step has its turn by an interval. Ask once a step."""
        every = self._intervals.save_every
        if self._is_affordable(clock) if every is None else every.due(clock):
            self._next_early = math.inf
            return True
        if clock.step < self._next_early:
            return False
        self._next_early = clock.step + max(self._least_gap, (clock.step - self._resumed_at) // 2)
        return True

    def _is_affordable(self, clock: Clock) -> bool:
        return clock.seconds >= self._pace.look_at and self._pace.is_due(clock, keeps_all=self.keep.all)

    def is_wanted_for_good(self, clock: Clock) -> bool:
        every = self.keep.every
        return self._consensus.wants_save or (every is not None and every.due(clock))

    def makes_permanent(self, clock: Clock) -> bool:
        """Tells whether the checkpoint that is about to be saved is never to be deleted."""
        if self.is_wanted_for_good(clock):
            self._kept_step, self._consensus.wants_save = clock.step, False
        return clock.step in (0, self._kept_step) or self.keep.all


def earlier_best(run: StoredRun, before: RunInfo | None) -> list[int]:
    """Lists the steps that were the best at each end of the run so far. They were results, and so are kept."""
    if before is None or run.address is None:
        return []
    last = [before.outcome.best.step] if before.outcome and before.outcome.best else []
    return sorted({*before.earlier_best, *last} & set(run.checkpoints.steps()))


def steps_to_first_early_save(run: StoredRun, saved: Checkpoint) -> int | None:
    """Looks at the last attempt, before this start has logged anything. Gives None if the interval will do."""
    last = next(reversed(run.attempts()), None)
    # After an early checkpoint, too, the last attempt has not lived to see a regular one.
    if last is None or last.cause not in (Cause.KILL, Cause.HANG) or not (saved.about.early or last.step >= saved.step):
        return None
    with run.open(TIMINGS) as timings:
        reached: int = next((line["step"] for line in lines_backwards(timings)), saved.step)
    return max(1, (max(reached, saved.step) - last.step) // 4)
