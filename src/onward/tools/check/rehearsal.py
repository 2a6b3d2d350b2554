"""Takes the real loop through an itinerary, and notes its state on the way."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from onward.compute.optimizers import parameters_of
from onward.core.clock import Clock
from onward.core.durations import Steps
from onward.data.reader import Piece
from onward.loop.fitting import fit
from onward.loop.objective import Objective
from onward.loop.opening import Request
from onward.loop.run import Run
from onward.loop.signals import TRY_AGAIN
from onward.loop.stopwatch import Stopwatch
from onward.loop.trainer import Trainer
from onward.store.folder import MemoryFolder
from onward.tools.check.itinerary import PACE, Itinerary, clock_at, plan
from onward.tools.check.marks import Marks, marks_of, marks_of_objects
from onward.tools.check.stage import Stage
from onward.tools.reach import Reach
from onward.writers.writer import Record, Writer

_STEPS_A_PASS = 4  # after which the data begins its next epoch


@dataclass
class Notes:
    """What one rehearsal saw.

    Attributes:
        steps: Those that were begun.
        trace: In the order of the run: when, what kind of thing, and its marks.
        objects: By completed step, the marks of the user's objects: those outside the data, and those within.
        gradients: For the id of each parameter that had one, whether it was ever other than zero.
        trained: The ids of the parameters of the objectives that took part.
    """

    steps: list[int] = field(default_factory=list)
    trace: list[tuple[int, str, Marks]] = field(default_factory=list)
    objects: dict[int, tuple[Marks, Marks]] = field(default_factory=dict)
    gradients: dict[int, bool] = field(default_factory=dict)
    trained: set[int] = field(default_factory=set)

    @property
    def step(self) -> int:
        return self.steps[-1] if self.steps else 0

    @property
    def skipped(self) -> bool:
        return self.step > len(self.steps)


def _breaks(steps: list[int], index: int) -> bool:
    """Whether to pause after this many steps: within a pass of the data, at the end of each, and before the last."""
    return index < len(steps) and (index in (2, len(steps) - 1) or (index > 0 and index % _STEPS_A_PASS == 0))


class Rehearsal(Writer):
    """One way through the run. The clock reads as the real run's would, while the data goes round in short passes.

    Attributes:
        itinerary: Made at the first start unless given.
        pauses: The steps after which it was paused and resumed.
    """

    def __init__(self, stage: Stage, itinerary: Itinerary | None = None, *, pausing: bool = False) -> None:
        self.stage, self.itinerary, self.pausing = stage, itinerary, pausing
        self.reach = Reach(stage.trainer)
        self.notes = Notes()
        self.pauses: list[int] = []

    def perform(self) -> Notes:
        request = Request(MemoryFolder(), [self], loop=partial(_Leaping, self))
        while True:
            self.stage.reset()
            try:
                result = fit(self.stage.trainer, request)
            except SystemExit as exit:
                if exit.code != TRY_AGAIN:
                    raise
                self.pauses.append(self.notes.step)
                continue
            if result.reason == "interrupted":  # by Ctrl-C in a notebook
                raise KeyboardInterrupt
            return self.notes

    def write(self, record: Record) -> None:
        self.notes.trace.append((record.step, "log", marks_of(record.values, record.split)))


class _Paced(Stopwatch):
    def __init__(self, notes: Notes) -> None:
        super().__init__()
        self._notes = notes

    def seconds(self) -> float:
        return self._notes.step * PACE


class _Leaping(Run):
    """The loop, with a clock that leaps from one step of the itinerary to the next."""

    def __init__(self, rehearsal: Rehearsal, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._rehearsal, self._notes = rehearsal, rehearsal.notes
        self.stopwatch = _Paced(self._notes)
        self.hooks.before_update.append(self._note_gradients)
        most = _STEPS_A_PASS * self.trainer.accumulate
        for reader in self.stream.readers:
            reader.source.limit = min(reader.source.limit or most, most)

    def train(self) -> None:
        rehearsal = self._rehearsal
        self._itinerary = rehearsal.itinerary = rehearsal.itinerary or plan(self.trainer, rehearsal.stage.epoch)
        super().train()
        if self.ended:
            self._note_state()

    def step(self) -> None:
        notes, steps = self._notes, self._itinerary.steps
        done = len(notes.steps)
        self._note_state()
        if _breaks(steps, done) or _breaks(steps, done - 1):
            notes.objects[notes.step] = marks_of_objects(self._rehearsal.reach)
        notes.steps.append(steps[done])
        self.clock = clock_at(notes.step - 1, self._itinerary.epoch, self.clock.horizon)
        super().step()
        if done + 1 == len(steps) and not self.ended:
            self.trainer.until = Steps(notes.step)  # an itinerary that was cut short
        elif self._rehearsal.pausing and _breaks(steps, done + 1):
            self.signals.request("a rehearsed pause")

    def take(self) -> tuple[list[Piece], Clock]:
        group, after = super().take()
        self._notes.trace.append((after.step, "batch", marks_of([each.batch for each in group], self.stream.split)))
        return group, clock_at(after.step, self._itinerary.epoch, after.horizon)

    def stop(self, reason: str) -> None:
        """A few batches are no ground for a stop rule."""

    def _note_state(self) -> None:
        parts = self.state.parts()
        loop = parts.pop("loop")
        parts.pop("scored", None)
        parts |= {"carry": {name or "review": each["carry"] for name, each in loop["objectives"].items()}}
        parts |= {"logged": {split: [each["sums"], each["last"]] for split, each in loop["windows"].items()}}
        ordered = {"hooks": parts["hooks"], **parts}  # a hook's state is more often a cause than an effect
        self._notes.trace.append((self._notes.step, "state", {k[1:]: v for k, v in marks_of(ordered).items()}))

    def _note_gradients(self, trainer: Trainer, objective: Objective) -> None:
        notes = self._notes
        for parameter in (each for optimizer in objective.optimizers.values() for each in parameters_of(optimizer)):
            if parameter.requires_grad:
                notes.trained.add(id(parameter))
            if parameter.grad is not None and not notes.gradients.get(id(parameter)):
                gradient = parameter.grad.coalesce().values() if parameter.grad.is_sparse else parameter.grad
                notes.gradients[id(parameter)] = bool(gradient.any())
