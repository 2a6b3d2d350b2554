"""Chooses the checkpoint whose place in the data leads to a step."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from onward.base.errors import OnwardError, StoreError, UsageError
from onward.store.folder import RunFolder
from onward.store.jsonl import TIMINGS, read_lines
from onward.store.rebuilt_info import FORKED_FROM

_OF_THE_DATA = ("train.", "train/", "accumulate ", "batches_per_step ", "seed ")  # how such a change's text begins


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

    def __init__(self, folder: RunFolder, step: int) -> None:
        self.folder, self.step, self.info = folder, step, folder.require_info()
        if self.info["status"] == "finished" and step > (last := self.info["result"]["step"]):
            raise self.refusal(f"it ended at step {last}")
        if (fork := self.info.get(FORKED_FROM)) and step <= fork["step"]:
            raise self.refusal(f"it was forked at step {fork['step']}, so ask its parent, {fork['run']}")
        with folder.open(TIMINGS) as file:
            changes = [(line["step"], text) for line in read_lines(file) for text in line.get("changes", ())]
        self.later_changes = [text for at, text in changes if at >= step and not text.startswith(_OF_THE_DATA)]
        self._changes = [(at, text) for at, text in changes if text.startswith(_OF_THE_DATA)]
        # A change that was accepted at a step holds from the next on, and that step's checkpoint is from before it.
        first = max((at + 1 for at, _ in self._changes if at < step), default=0)
        final = min((at for at, _ in self._changes if at >= step), default=float("inf"))
        kept = [each for each in folder.checkpoints.steps() if first <= each <= final]
        before = self._first_sound([each for each in reversed(kept) if each < step])
        after = self._first_sound([each for each in kept if each >= step])
        if (start := before or after) is None:
            raise self.out_of_reach()
        self.start, self.witness = start, after if before else None
        if start.processes > 1 and any(each["own"] for each in start.stream["sets"].values()):
            raise self.refusal("each of its processes had data of its own")

    def _first_sound(self, steps: list[int]) -> Anchor | None:
        for step in steps:
            with suppress(StoreError):  # damaged, or just deleted by the trainer
                saved = self.folder.checkpoints.open(step)
                loop = saved.read("loop")
                return Anchor(step, loop["stream"], loop["settings"], saved.about["processes"])
        return None

    def refusal(self, reason: str) -> OnwardError:
        return UsageError(f"the samples of step {self.step} of {self.folder.name} cannot be told: {reason}")

    def out_of_reach(self) -> OnwardError:
        earlier = [f" since {text} at step {at}" for at, text in self._changes if at < self.step]
        return self.refusal(f"it has kept no checkpoint that leads there{''.join(earlier[-1:])}")
