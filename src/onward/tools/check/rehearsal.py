"""Takes the real loop through a plan, and notes its state on the way."""

from dataclasses import dataclass, field
from functools import partial

import torch

from onward.base.clock import Tally
from onward.base.durations import Steps
from onward.compute.optimizers import parameters_of
from onward.compute.signals import TRY_AGAIN
from onward.loop.fit import fit
from onward.loop.loop import Loop, StepStage
from onward.loop.start import FitOptions
from onward.loop.training import Overrides
from onward.metrics.timer import Timer
from onward.objects.digests import Digests, digests_of, digests_of_objects
from onward.runs.folder import RunFolder
from onward.runs.records import Record
from onward.step.objective import Objective
from onward.tools.check.plan import PACE, CheckPlan, Pace, clock_at, make_plan
from onward.tools.check.stage import Stage
from onward.tools.sandbox import ObjectWalker
from onward.writers.writer import Writer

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
        self._pace, self._plans = Pace(stage.epoch), plan is None

    def perform(self) -> Notes:
        trainer = self.stage.trainer
        overrides = Overrides(
            partial(_Paced, self.notes),
            stop_rules=False,  # a few batches are no ground for one
            most_batches=_STEPS_A_PASS * trainer.accumulate,
            steps_in_epoch=self.stage.epoch,
            paced=self._paced,
        )
        options = FitOptions(RunFolder(), [self], rehearsal=True, overrides=overrides)
        while True:
            self.stage.reset()
            try:
                result = fit(trainer, trainer._fit_state, options, self._drive)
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

    def _paced(self, tally: Tally) -> Tally:
        """Every step counts as the first did, so that each place in tokens falls on a step of the plan."""
        if self.notes.step == 1:
            self._pace = Pace(self.stage.epoch, tally.tokens or 1, tally.samples or 1)
            if self._plans and self.plan is not None and self.plan.counted:
                self.plan = make_plan(self.stage.trainer, self._pace)
        return Tally(self._pace.tokens, self._pace.samples)

    def _drive(self, loop: Loop) -> None:
        """Takes the steps of the plan, with a clock that leaps from each to the next."""
        trainer, notes = self.stage.trainer, self.notes
        self.plan = self.plan or make_plan(trainer, self._pace)
        loop.training.callbacks.before_update.append(self._note_gradients)
        for stage in loop.stages():
            plan, done = self.plan, len(notes.steps)
            if stage is StepStage.STARTING:
                self._note_state(loop)
                if _breaks(plan.steps, done) or _breaks(plan.steps, done - 1):
                    notes.objects[notes.step] = digests_of_objects(self.reach)
                notes.steps.append(plan.steps[done])
                loop.core.clock = clock_at(notes.step - 1, self._pace, loop.clock.horizon)
            elif stage is StepStage.READY:
                batches = [microbatch.batch for microbatch in loop.microbatches]
                notes.trace.append((notes.step, "batch", digests_of(batches, loop.training.stream.split)))
            elif stage is StepStage.UPDATED:
                if done == len(plan.steps) and not loop.core.ended:
                    trainer.until = Steps(notes.step)  # a plan that was cut short
                elif self.pausing and _breaks(plan.steps, done):
                    loop.core.signals.request("a rehearsed pause")
        if loop.core.ended:
            self._note_state(loop)

    def _note_state(self, loop: Loop) -> None:
        parts = loop.core.checkpointer.state()
        own = parts.pop("loop")
        parts.pop("scored", None)
        parts["carry"] = {name or "review": objective["carry"] for name, objective in own["objectives"].items()}
        parts["logged"] = {split: [window["sums"], window["last"]] for split, window in own["windows"].items()}
        ordered = {"hooks": parts["hooks"], **parts}  # a hook's state is more often a cause than an effect
        digests = {path.removeprefix("/"): digest for path, digest in digests_of(ordered).items()}
        self.notes.trace.append((self.notes.step, "state", digests))

    def _note_gradients(self, objective: Objective) -> None:
        notes = self.notes
        for parameter in (weight for optimizer in objective.optimizers.values() for weight in parameters_of(optimizer)):
            if parameter.requires_grad:
                notes.trained.add(id(parameter))
            if parameter.grad is not None and not notes.gradients.get(id(parameter)):
                gradient = parameter.grad.coalesce().values() if parameter.grad.is_sparse else parameter.grad
                notes.gradients[id(parameter)] = bool(gradient.any())


class _Paced(Timer):
    """Each step takes the same time, so that triggers by wall time repeat."""

    def __init__(self, notes: Notes, device: torch.device) -> None:
        super().__init__()
        self._notes = notes

    def seconds(self) -> float:
        return self._notes.step * PACE
