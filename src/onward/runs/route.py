"""Plans the way to a step of a run: which checkpoint to start from, and what forbids going on from there."""

import io
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from onward.base.errors import StoreError, UsageError, storage_error
from onward.runs.checkpoint import Checkpoint, Snapshot
from onward.runs.events import Started
from onward.runs.layout import METRICS
from onward.runs.log import count_damaged, read_records
from onward.runs.records import Change, Incident, Record, event_name, is_training, returned_to
from onward.runs.stored_run import StoredRun

Loader = Callable[[int], Snapshot | None]  # gives a whole checkpoint, or None if it is gone or damaged


class OutOfReachError(UsageError):
    """A step cannot be reached. The message is a clause that says why, for the tool to put into its own sentence."""


@dataclass(frozen=True)
class Route:
    """All that a replay of `step` reads from the run, taken at once, since a run in progress deletes checkpoints.

    Attributes:
        start: The step of the checkpoint to start from.
        end: The step to go on to, as its line is the first that can confirm `step`; or the one before `step`.
        settings: Those that the run had on the way.
        records: What the run logged from `start` on.
        checkpoints: That of `start`, and the earlier ones that back-offs and rollbacks on the way return to.
    """

    step: int
    start: int
    end: int
    settings: dict[str, Any]
    records: list[Record]
    checkpoints: dict[int, Snapshot]


class Planner:
    """Knows what has happened in a run that decides how its `step` can be reached.

    Attributes:
        kept: The steps that have a checkpoint.
        changes: The changes of settings that were accepted, each with its step. One holds from the next step on.
    """

    def __init__(self, run: StoredRun, step: int) -> None:
        self.run, self.step, self.info = run, step, run.require_info()
        if self.info.outcome and step > self.info.outcome.step:
            raise OutOfReachError(f"it ended at step {self.info.outcome.step}")
        self.kept = run.checkpoints.steps()
        self._starts = [event for event in run.events() if isinstance(event, Started)]
        self.changes = [(start.step, change) for start in self._starts for change in start.changes]

    def neighbours(self, matters: Callable[[Change], bool]) -> tuple[list[int], list[int]]:
        """Lists the checkpoints before the step and those from it on, nearest first, up to a change that `matters`."""
        steps = [at for at, change in self.changes if matters(change)]
        first = max((at + 1 for at in steps if at < self.step), default=0)  # the checkpoint of `at` is from before it
        last = min((at for at in steps if at >= self.step), default=float("inf"))
        within = [step for step in self.kept if first <= step <= last]
        return [step for step in reversed(within) if step < self.step], [step for step in within if step >= self.step]

    def route(self, load: Loader, *, through: bool = False, latest_start: int | None = None) -> Route:
        """Plans a replay up to just before the step; or with `through`, up to its end."""
        last = self.step if through else self.step - 1  # the last step that must be taken
        earlier = [step for step in self.kept if step < self.step and (latest_start is None or step <= latest_start)]
        start, checkpoints = self._nearest_usable(earlier, load)
        size = checkpoints[start].about.metrics_bytes
        if len(self._log) < size or count_damaged(io.BytesIO(self._log), size):
            raise StoreError(f"{METRICS} in {self.run.name} has lost lines, so a replay cannot be confirmed")
        records = [record for record in self._records if record.step >= start]
        if through and self.step > (reached := max(*self.kept, *(record.step for record in records), 0)):
            raise OutOfReachError(f"it has come no further than step {reached}")
        confirming = (record.step for record in records if record.step >= self.step and is_training(record.split))
        end = next(confirming, self.step - 1)
        # The newest change may be where the replay starts, as the run keeps the settings that it has now.
        changed_later = any(at > start for at, _ in self.changes)
        for furthest, reason in self._obstacles(checkpoints[start], changed_later, through=through):
            if furthest < self.step:
                raise OutOfReachError(reason)
            if furthest <= end:
                end = self.step - 1
        checkpoints |= _load_all(self._returns(start, last) - checkpoints.keys(), load) or {}
        further = _load_all(self._returns(start, end) - checkpoints.keys(), load)
        settings = checkpoints[start].settings if changed_later else self.info.settings
        return Route(
            self.step,
            start,
            self.step - 1 if further is None else end,
            settings,
            records,
            checkpoints | (further or {}),
        )

    @cached_property
    def _log(self) -> bytes:
        try:
            return self.run.read(METRICS)
        except OSError as error:
            raise storage_error("read", f"{METRICS} in {self.run.name}", error) from None

    @cached_property
    def _records(self) -> list[Record]:
        return list(read_records(io.BytesIO(self._log)))

    def _returns(self, start: int, end: int) -> set[int]:
        """Gives the checkpoints before `start` that the run went back to between the two steps."""
        targets = {returned_to(record) for record in self._records if start < record.step <= end}
        return {target for target in targets if target is not None and target < start}

    def _nearest_usable(self, kept: Collection[int], load: Loader) -> tuple[int, dict[int, Snapshot]]:
        for start in sorted(kept, reverse=True):
            wanted = {start} | self._returns(start, self.step - 1)
            if not wanted <= set(kept) or not (found := _load_all(wanted, load)):
                continue
            if not found[start].settled:  # its validation was cut short, and may yet back off
                candidates = set(found[start].about.needs) & set(kept)
                if (more := _load_all((self._returns(start - 1, start) | candidates) - wanted, load)) is None:
                    continue
                found |= more
            return start, found
        raise StoreError(f"{self.run.name} has no sound checkpoint from which step {self.step} can be reached")

    def _obstacles(self, start: Checkpoint, changed_later: bool, *, through: bool) -> Iterator[tuple[int, str]]:
        """Yields what cannot be gone through again, each with the furthest step that it leaves in reach.

        A start decides the batches and the learning rates of the next step, so not even the moment before that is.
        """
        later = [event for event in self._starts if event.step >= start.step]
        for event in [Started(step=start.step, processes=start.about.processes), *later]:
            if event.processes > 1:
                yield event.step, f"it ran on {event.processes} processes, and a replay runs on one"
            if event.changes and changed_later:
                texts = "; ".join(change.text for change in event.changes[:3])
                yield (
                    event.step,
                    f"a change of settings was accepted at step {event.step} ({texts}), and the nearest usable "
                    f"checkpoint, of step {start.step}, was made before that",
                )
        for record in self._records:
            if event_name(record) == Incident.OUT_OF_MEMORY:
                reason = f"it ran out of memory at step {record.step}, and split its batches from there on"
                yield record.step - 1 if through else record.step, reason


def _load_all(steps: Iterable[int], load: Loader) -> dict[int, Snapshot] | None:
    """Gives None if any is gone or damaged."""
    found = {}
    for step in steps:
        if (saved := load(step)) is None:
            return None
        found[step] = saved
    return found
