"""The one policy for which steps get a checkpoint."""

import math

from onward.base.clock import Clock
from onward.base.errors import Cause
from onward.base.keep import Keep, on_resuming
from onward.core.consensus import Consensus
from onward.core.workload import Intervals
from onward.runs.checkpoint import Checkpoint
from onward.runs.layout import TIMINGS
from onward.runs.log import lines_backwards
from onward.runs.records import RunInfo
from onward.runs.stored_run import StoredRun


class SavePolicy:
    """Decides when to save, and knows whether the newest checkpoint holds the run as it stands.

    Once jobs have shown that they are killed before `save_every` comes round, it also saves early. Those saves go by
    steps, on which all processes agree, and thin out: a kill costs at most a third of the attempt.

    Attributes:
        saved: Whether the newest checkpoint holds the run as it stands.
        complete: Whether that checkpoint is also fit to be scored, as the last one of a run must be.
        failed_between_steps: Whether an exception has left all state as it was after the last step.
    """

    def __init__(self, intervals: Intervals, consensus: Consensus, saved: Checkpoint | None) -> None:
        self._intervals, self._consensus = intervals, consensus
        self._kept_before = Keep() if saved is None else _kept_by(saved)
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
        if self._intervals.save_every.due(clock):
            self._next_early = math.inf
            return True
        if clock.step < self._next_early:
            return False
        self._next_early = clock.step + max(self._least_gap, (clock.step - self._resumed_at) // 2)
        return True

    def is_wanted_for_good(self, clock: Clock) -> bool:
        every = self.keep.every
        return self._consensus.wants_save or (every is not None and every.due(clock))

    def makes_permanent(self, clock: Clock) -> bool:
        """Tells whether the checkpoint that is about to be saved is never to be deleted."""
        if self.is_wanted_for_good(clock):
            self._kept_step, self._consensus.wants_save = clock.step, False
        return clock.step in (0, self._kept_step) or self.keep.all


def _kept_by(saved: Checkpoint) -> Keep:
    about = saved.about
    return Keep(about.keep_best or max(1, len(saved.ranked)), about.keep_every)  # format 1 has only its ranking


def earlier_best(run: StoredRun, before: RunInfo | None) -> list[int]:
    """Lists the steps that were the best at each end of the run so far. They were results, and so are kept."""
    if before is None or run.address is None:
        return []
    last = [before.result.best.step] if before.result and before.result.best else []
    return sorted({*before.earlier_best, *last} & set(run.checkpoints.steps()))


def steps_to_first_early_save(run: StoredRun, saved: Checkpoint) -> int | None:
    """Looks at the last attempt, before this start has logged anything. Gives None if `save_every` will do."""
    last = next(reversed(run.attempts()), None)
    # After an early checkpoint, too, the last attempt has not lived to see a regular one.
    if last is None or last.cause not in (Cause.KILL, Cause.HANG) or not (saved.about.early or last.step >= saved.step):
        return None
    with run.open(TIMINGS) as timings:
        reached: int = next((line["step"] for line in lines_backwards(timings)), saved.step)
    return max(1, (max(reached, saved.step) - last.step) // 4)
