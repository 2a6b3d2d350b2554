"""The script's side of `onward rehearse`: a short run in a folder of that command's, which ends the process."""

import os
from contextlib import ExitStack
from pathlib import Path

from onward.base.durations import Steps
from onward.base.keep import Keep
from onward.core.opening import Opened
from onward.own_loop.session import Paused, Place, Plan, Session

VARIABLE = "ONWARD_REHEARSAL"  # the folder, in which the run's own is RUN
RUN, SUSPECTS = "run", "suspects.txt"
# The checkpoint is in the second epoch, and out of step with any usual accumulation. That epoch's end follows.
STEPS_IN_PASS, SAVED_STEP, LAST_STEP = 5, 7, 13


def folder() -> Path | None:
    return Path(os.environ[VARIABLE], RUN) if VARIABLE in os.environ else None


class Rehearsal(Session):
    """Logs each step, saves at `SAVED_STEP`, and exits at `LAST_STEP`, so that the rest of the script does not run."""

    def __init__(self, run: Opened, plan: Plan, guard: ExitStack) -> None:
        plan.log_every, plan.save_every, plan.keep = Steps(1), Steps(SAVED_STEP), Keep(every="all")
        super().__init__(run, plan, guard)

    def before_step(self, place: Place) -> None:
        if self.suspects and not self.running and self.core.world.is_main:
            Path(os.environ[VARIABLE], SUSPECTS).write_text(" ".join(self.suspects), "utf-8")
        if self.core.clock.step >= LAST_STEP:
            self.finish(place, None)
        super().before_step(place)

    def end_loop(self, place: Place) -> None:
        super().end_loop(place)
        self.finish(place, None)

    def finish(self, place: Place, left_at: Place | None, *, open_ended: bool = False) -> None:
        super().finish(place, left_at, open_ended=open_ended)
        self.pausing = True
        raise Paused
