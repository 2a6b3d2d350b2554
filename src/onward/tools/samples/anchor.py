"""Reads the places in the data from which a step's samples can be worked out."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from onward.base.errors import OnwardError, StoreError
from onward.checkpoints.tensor_files import read_part
from onward.core.feeding import decides_the_order
from onward.runs.layout import LOOP
from onward.runs.route import OutOfReachError, Planner
from onward.runs.stored_run import StoredRun


@dataclass(frozen=True)
class Anchor:
    """What a checkpoint says of the data."""

    step: int
    stream: dict[str, Any]
    settings: dict[str, Any]
    processes: int


class Anchors:
    """The checkpoints next to a step, between which and the step the data's settings have not changed.

    Attributes:
        start: The one before the step, or else the one after.
        witness: The one after the step, if it is not the start. The way must lead on to it.
        later_changes: The other changes of settings that were accepted after the step, in words.
    """

    def __init__(self, run: StoredRun, step: int) -> None:
        self._planner = planner = Planner(run, step)
        self.step, self.info = step, planner.info
        if (origin := self.info.forked_from) and step <= origin.step:
            raise OutOfReachError(f"it was forked at step {origin.step}, so ask its parent, {origin.run}")
        later = (change for at, change in planner.changes if at >= step)
        self.later_changes = [change.text for change in later if not decides_the_order(change.setting)]
        before, after = map(self._first_sound, planner.neighbours(lambda change: decides_the_order(change.setting)))
        if (start := before or after) is None:
            raise self.out_of_reach()
        self.start, self.witness = start, after if before else None
        if start.processes > 1 and any(position["own"] for position in start.stream["sets"].values()):
            raise OutOfReachError("each of its processes had data of its own")

    def _first_sound(self, steps: list[int]) -> Anchor | None:
        for step in steps:
            with suppress(StoreError):  # damaged, or just deleted by the trainer
                saved = self._planner.run.checkpoints.open(step)
                return Anchor(step, read_part(saved, LOOP)["stream"], saved.settings, saved.about.processes)
        return None

    def out_of_reach(self) -> OnwardError:
        changes = [(at, change) for at, change in self._planner.changes if decides_the_order(change.setting)]
        earlier = [f" since {change.text} at step {at}" for at, change in changes if at < self.step]
        return OutOfReachError(f"it has kept no checkpoint that leads there{''.join(earlier[-1:])}")
