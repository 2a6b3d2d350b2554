"""Finds the way to a step of a run: where to start, what was logged on the way, and whether it can be gone again."""

import io
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from onward.base.clock import Clock
from onward.base.durations import Duration
from onward.base.errors import OnwardError, StoreError, UsageError, storage_error
from onward.store.checkpoint import MemoryCheckpoint
from onward.store.checkpoint_store import AnyCheckpoint, MemoryCheckpointStore
from onward.store.folder import RunFolder
from onward.store.jsonl import METRICS, TIMINGS, count_damaged, read_lines

Line = dict[str, Any]


def is_training(line: Line) -> bool:
    return bool(line["split"].partition("/")[0] == "train")


class Route:
    """All that a replay reads from the run, taken at once, since a run in progress deletes its checkpoints.

    Attributes:
        start: The step of the checkpoint to start from.
        end: The step to go on to, as its line is the first that can confirm `step`; or the one before `step`.
        settings: Those that the run had on the way.
        lines: What the run logged from `start` on.
        checkpoints: That of `start`, and the earlier ones that back-offs and rollbacks on the way return to.
    """

    def __init__(self, folder: RunFolder, step: int) -> None:
        self.folder, self.step = folder, step
        self.info = self.folder.require_info()
        if self.info["status"] == "finished" and step > (last := self.info["result"]["step"]):
            raise self.refusal(f"it ended at step {last}")
        kept = [each for each in self.folder.checkpoints.steps() if each < step]
        log, lines = self._read(METRICS)
        self._events = [line for line in lines if line["split"] == "event"]
        self.start, self.checkpoints = self._nearest_usable(kept)
        size = self.checkpoints[self.start].about["metrics_bytes"]
        if len(log) < size or count_damaged(io.BytesIO(log), size):
            raise StoreError(f"{METRICS} in {self.folder.name} has lost lines, so a replay cannot be confirmed")
        self.lines = [line for line in lines if line["step"] >= self.start]
        self.end = next((line["step"] for line in self.lines if line["step"] >= step and is_training(line)), step - 1)
        timings = [line for line in self._read(TIMINGS)[1] if line["step"] >= self.start]
        changed_later = any(line.get("changes") and line["step"] > self.start for line in timings)
        self.settings = (self.checkpoints[self.start].read("loop") if changed_later else self.info)["settings"]
        for first, reason in self._obstacles(timings, changed_later):
            if first < step:
                raise self.refusal(reason)
            if first <= self.end:
                self.end = step - 1
        further = self._load(self._returns(self.start, self.end) - self.checkpoints.keys())
        self.checkpoints |= further or {}
        if further is None:
            self.end = step - 1

    def refusal(self, reason: str) -> OnwardError:
        return UsageError(f"step {self.step} of {self.folder.name} cannot be replayed: {reason}")

    def mismatch(self, difference: str, explanation: str) -> OnwardError:
        return OnwardError(
            f"the replay of {self.folder.name} differs from its log: {difference}. {explanation}. To go on all the "
            "same, pass --inexact (inexact=True)"
        )

    def _read(self, name: str) -> tuple[bytes, list[Line]]:
        try:
            content = self.folder.read(name)
            return content, list(read_lines(io.BytesIO(content)))
        except OSError as error:
            raise storage_error("read", f"{name} in {self.folder.name}", error) from None

    def _returns(self, start: int, end: int) -> set[int]:
        """The checkpoints before `start` that the run went back to between the two steps."""
        ways_back = [line for line in self._events if line["event"] in ("back_off", "rollback")]
        targets = {line.get("to_step") for line in ways_back if start < line["step"] <= end}
        return {target for target in targets if target is not None and target < start}

    def _nearest_usable(self, kept: list[int]) -> tuple[int, dict[int, MemoryCheckpoint]]:
        for start in reversed(kept):
            wanted = {start} | self._returns(start, self.step - 1)
            if not wanted <= set(kept) or not (found := self._load(wanted)):
                continue
            if not found[start].read("loop")["settled"]:  # its validation was cut short, and may yet back off
                candidates = set(found[start].about["needs"]) & set(kept)
                more = self._load((self._returns(start - 1, start) | candidates) - wanted)
                if more is None:
                    continue
                found |= more
            return start, found
        raise StoreError(f"{self.folder.name} has no sound checkpoint from which step {self.step} can be reached")

    def _load(self, steps: set[int]) -> dict[int, MemoryCheckpoint] | None:
        """None if one is gone or damaged."""
        found = {step: saved for step in steps if (saved := self.folder.checkpoints.loaded(step))}
        return found if len(found) == len(steps) else None

    def _obstacles(self, timings: list[Line], changed_later: bool) -> Iterator[tuple[int, str]]:
        """What cannot be gone through again. Each refuses the steps after its own."""
        processes = self.checkpoints[self.start].about["processes"]
        for line in [{"step": self.start, "processes": processes}, *timings]:
            if line.get("processes", 1) > 1:
                yield line["step"], f"it ran on {line['processes']} processes, and a replay runs on one"
            # The newest change may be where the replay starts, as the run keeps the settings that it has now.
            if line.get("changes") and changed_later:
                yield (
                    line["step"],
                    f"a change of settings was accepted at step {line['step']} ({'; '.join(line['changes'][:3])}), "
                    f"and the nearest usable checkpoint, of step {self.start}, was made before that",
                )
        for line in self._events:
            if line["event"] == "out_of_memory":
                yield line["step"], f"it ran out of memory at step {line['step']}, and split its batches from there on"


class Borrowed(MemoryCheckpointStore):
    """Begins with a route's checkpoints. What the replay saves stays in memory."""

    def __init__(self, route: Route) -> None:
        super().__init__()
        self._route = route
        # The replay's own log begins empty.
        self._snapshots = {
            step: replace(saved, about=saved.about | {"metrics_bytes": 0}) for step, saved in route.checkpoints.items()
        }

    def open(self, step: int) -> AnyCheckpoint:
        if step not in self._snapshots:
            raise self._route.refusal(f"the replay goes back to step {step}, and the run's log does not")
        return self._snapshots[step]


@dataclass(frozen=True)
class AtSteps(Duration):
    """Due where the run logged, even if it did so by wall time, or at another interval before a restart."""

    steps: frozenset[int]

    def due(self, clock: Clock) -> bool:
        return clock.step in self.steps

    def reached(self, clock: Clock) -> bool:
        return clock.step >= min(self.steps, default=0)

    def progress(self, clock: Clock) -> float:
        return float(self.reached(clock))
