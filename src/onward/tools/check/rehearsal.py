"""Takes the real loop through a plan, and notes its state on the way."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from onward.compute.optimizers import parameters_of
from onward.compute.signals import TRY_AGAIN
from onward.core.clock import Clock
from onward.core.durations import Steps
from onward.data.reader import MicroBatch
from onward.loop.fit import fit
from onward.loop.loop import Run
from onward.loop.start import Request
from onward.loop.trainer import Trainer
from onward.metrics.timer import Timer
from onward.step.objective import Objective
from onward.store.folder import MemoryFolder
from onward.tools.check.digests import Digests, digests_of, digests_of_objects
from onward.tools.check.plan import PACE, CheckPlan, clock_at, make_plan
from onward.tools.check.stage import Stage
from onward.tools.object_walker import ObjectWalker
from onward.writers.writer import Record, Writer

_STEPS_A_PASS = 4  # after which the data begins its next epoch


@dataclass
class Notes:
    """What one rehearsal saw.

    Attributes:
        steps: Those that were begun.
        trace: In the order of the run: when, what kind of thing, and its digests.
        objects: By completed step, the digests of the user's objects: those outside the data, and those within.
        gradients: For the id of each parameter that had one, whether it was ever other than zero.
        trained: The ids of the parameters of the objectives that took part.
    """

    steps: list[int] = field(default_factory=list)
    trace: list[tuple[int, str, Digests]] = field(default_factory=list)
    objects: dict[int, tuple[Digests, Digests]] = field(default_factory=dict)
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
        plan: Made at the first start unless given.
        pauses: The steps after which it was paused and resumed.
    """

    def __init__(self, stage: Stage, plan: CheckPlan | None = None, *, pausing: bool = False) -> None:
        self.stage, self.plan, self.pausing = stage, plan, pausing
        self.reach = ObjectWalker(stage.trainer)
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
        self.notes.trace.append((record.step, "log", digests_of(record.values, record.split)))


class _Paced(Timer):
    def __init__(self, notes: Notes) -> None:
        super().__init__()
        self._notes = notes

    def seconds(self) -> float:
        return self._notes.step * PACE


class _Leaping(Run):
    """The loop, with a clock that leaps from one step of the plan to the next."""

    def __init__(self, rehearsal: Rehearsal, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._rehearsal, self._notes = rehearsal, rehearsal.notes
        self.timer = _Paced(self._notes)
        self.hooks.before_update.append(self._note_gradients)
        most = _STEPS_A_PASS * self.trainer.accumulate
        for reader in self.stream.readers:
            reader.source.limit = min(reader.source.limit or most, most)

    def train(self) -> None:
        rehearsal = self._rehearsal
        self._plan = rehearsal.plan = rehearsal.plan or make_plan(self.trainer, rehearsal.stage.epoch)
        super().train()
        if self.ended:
            self._note_state()

    def step(self) -> None:
        notes, steps = self._notes, self._plan.steps
        done = len(notes.steps)
        self._note_state()
        if _breaks(steps, done) or _breaks(steps, done - 1):
            notes.objects[notes.step] = digests_of_objects(self._rehearsal.reach)
        notes.steps.append(steps[done])
        self.clock = clock_at(notes.step - 1, self._plan.epoch, self.clock.horizon)
        super().step()
        if done + 1 == len(steps) and not self.ended:
            self.trainer.until = Steps(notes.step)  # a plan that was cut short
        elif self._rehearsal.pausing and _breaks(steps, done + 1):
            self.signals.request("a rehearsed pause")

    def take(self) -> tuple[list[MicroBatch], Clock]:
        group, after = super().take()
        self._notes.trace.append((after.step, "batch", digests_of([each.batch for each in group], self.stream.split)))
        return group, clock_at(after.step, self._plan.epoch, after.horizon)

    def stop(self, reason: str) -> None:
        """A few batches are no ground for a stop rule."""

    def _note_state(self) -> None:
        parts = self.state.parts()
        loop = parts.pop("loop")
        parts.pop("scored", None)
        parts |= {"carry": {name or "review": each["carry"] for name, each in loop["objectives"].items()}}
        parts |= {"logged": {split: [each["sums"], each["last"]] for split, each in loop["windows"].items()}}
        ordered = {"hooks": parts["hooks"], **parts}  # a hook's state is more often a cause than an effect
        self._notes.trace.append((self._notes.step, "state", {k[1:]: v for k, v in digests_of(ordered).items()}))

    def _note_gradients(self, trainer: Trainer, objective: Objective) -> None:
        notes = self._notes
        for parameter in (each for optimizer in objective.optimizers.values() for each in parameters_of(optimizer)):
            if parameter.requires_grad:
                notes.trained.add(id(parameter))
            if parameter.grad is not None and not notes.gradients.get(id(parameter)):
                gradient = parameter.grad.coalesce().values() if parameter.grad.is_sparse else parameter.grad
                notes.gradients[id(parameter)] = bool(gradient.any())
