"""Goes a run's way again in memory, with the real loop, up to just before one step."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from onward.base.durations import Duration, duration
from onward.base.errors import NonFiniteError, OnwardWarning
from onward.compute.distributed.world import on_host
from onward.compute.weights import weights_of
from onward.loop.checks import wall_time_causes
from onward.loop.loop import Loop, StepStage
from onward.loop.resume import ChangedSettingsError
from onward.loop.run import RunOptions
from onward.loop.start import FitOptions
from onward.loop.trainer import Trainer
from onward.store.environment import differences, environment
from onward.store.files import strict
from onward.store.folder import MemoryFolder
from onward.tools.replay.debug import debug_step
from onward.tools.replay.result import Replay
from onward.tools.replay.route import AtSteps, Borrowed, Line, Route, is_training
from onward.tools.sandbox import NEVER, running, sandboxed
from onward.writers.writer import Record, Writer


def walk(trainer: Trainer, route: Route, *, debug: bool, inexact: bool) -> Replay:
    """The trainer is left as it was."""
    with on_route(trainer, route, debug=debug, inexact=inexact) as walker:
        walker.walk()
    if walker.spoiled is not None:  # the loss only shows what an earlier step did
        step, tensor = walker.spoiled
        earlier = walk(trainer, Route(route.folder, step), debug=True, inexact=inexact)
        walker.result.cause = f"{tensor} has not been finite since step {step}. There, {earlier.cause}"
    return walker.result


@contextmanager
def on_route(
    trainer: Trainer,
    route: Route,
    *,
    debug: bool = False,
    inexact: bool = False,
    prepare: Callable[[], None] = lambda: None,
) -> Iterator["Walker"]:
    """Gives a walker at the route's start. Whatever it or `prepare` does to the trainer is undone afterwards."""
    folder, log = MemoryFolder(), _Log()
    folder.checkpoints = Borrowed(route)
    folder.write_info(route.info | {"status": "running", "settings": route.settings})
    # The run did go on, whatever a stop rule that reads the clock says now.
    options, log_every = FitOptions(folder, [log], run=RunOptions(stop_rules=False)), trainer.log_every
    with sandboxed(trainer, "replay"):
        prepare()
        limit = duration(route.info.get("until", trainer.until))
        trainer.until, trainer.save_every = NEVER if limit.timed else limit, NEVER
        # A rollback at a log step leaves no training line there.
        logs = [line for line in route.lines if is_training(line) or line.get("event") == "rollback"]
        trainer.log_every = AtSteps(frozenset(line["step"] for line in logs))
        try:
            with running(trainer, options) as loop:
                yield Walker(loop, route, log, log_every, debug=debug, inexact=inexact)
        except ChangedSettingsError as error:
            changes = "; ".join(error.changes[:8])
            raise route.refusal(f"the run had other settings there ({changes}); replay it with those") from None


class _Log(Writer):
    def __init__(self) -> None:
        self.lines: list[Line] = []

    def write(self, record: Record) -> None:
        if record.values:
            self.lines.append(strict({"step": record.step, "split": record.split, **record.values}))


class Walker:
    """Drives the loop along a route, and holds it against the run's log.

    Attributes:
        spoiled: With `debug`, the step on the way that left a tensor non-finite, and that tensor.
    """

    def __init__(self, loop: Loop, route: Route, log: _Log, log_every: Duration, *, debug: bool, inexact: bool) -> None:
        self.loop, self._run, self._stages = loop, loop.run, loop.stages()
        self._route, self._log, self._log_every, self._debug, self._inexact = route, log, log_every, debug, inexact
        self.result = Replay(route.step, route.start)
        self.spoiled: tuple[int, str] | None = None
        self._logged: defaultdict[int, list[Line]] = defaultdict(list)
        for line in route.lines:
            self._logged[line["step"]].append(line)
        self._last_logged = max((line["step"] for line in route.lines), default=route.start)

    def approach(self) -> None:
        """Goes up to the start of the route's step."""
        route, loop = self._route, self.loop
        if cause := next(wall_time_causes(self._run, loop.clock, self._log_every), None):
            raise route.refusal(f"its training depended on the clock, as {cause}")
        try:
            self._approach()
        except NonFiniteError as error:
            raise route.refusal(f"the run fails before it, as {str(error).partition(';')[0]}") from None

    def walk(self) -> None:
        route = self._route
        self.approach()
        self._go_to(StepStage.READY)
        self._take_state()
        if self._debug and self.spoiled is None:
            self.result.cause, complete = debug_step(self._run, partial(self._go_to, StepStage.UPDATED))
            if not complete or self._is_compiled():  # which rounds otherwise than the step just taken
                return
        for _ in range(route.step, route.end + 1):  # up to the first line that can confirm the step, if there is one
            self.complete_step()

    def _go_to(self, stage: StepStage) -> None:
        if stage in self._stages:  # which goes on up to there
            return
        if self.loop.ended:
            raise self._route.refusal(f"it ends at step {self.loop.clock.step}")
        raise KeyboardInterrupt

    def _approach(self) -> None:
        loop, run = self.loop, self._run
        self._go_to(StepStage.STARTING)
        while loop.clock.step < self._route.step - 1:
            self._go_to(StepStage.UPDATED)
            step = loop.clock.step
            if step > self._last_logged and not self._log_every.timed and self._log_every.due(loop.clock):
                run.recovery.fit_to_save()
                raise self._route.refusal(f"the run has not come so far, as it has not logged step {step}")
            self.complete_step()
            if self._debug:
                tensors = run.non_finite.find()
                self.spoiled = (self.spoiled or (step, tensors[0])) if tensors else None
            self._go_to(StepStage.STARTING)
        if not self._debug:
            run.recovery.fit_to_save()

    def _take_state(self) -> None:
        """After all hooks' `before_step`, so that it is the very state that the step works on."""
        run, result, microbatches = self._run, self.result, self.loop.microbatches
        result.weights = on_host(weights_of(run.model))
        result.optimizers = {each.label: on_host(each.optimizer.state_dict()) for each in run.optimizers}
        result.batches = [on_host(microbatch.batch) for microbatch in microbatches]
        if microbatches and not microbatches[0].starts_sequence:
            carries = {each.name: each.forward.carry for each in run.train_steps}
            result.carry = {name: on_host(carry) for name, carry in carries.items() if carry is not None}

    def _is_compiled(self) -> bool:
        run = self._run
        return bool(run.experiment.compute.compile) or any(hasattr(each, "_orig_mod") for each in run.model.modules())

    def complete_step(self) -> list[Line]:
        """Returns its lines, which it has held against the run's."""
        self._go_to(StepStage.COMPLETE)
        if self._run.signals.urgent():
            raise KeyboardInterrupt
        step = self.loop.clock.step
        lines, self._log.lines = [line for line in self._log.lines if line["step"] == step], []
        self._compare(step, _by_kind(lines, step), _by_kind(self._logged.get(step, []), step))
        return lines

    def _compare(self, step: int, ours: dict[str, Line], theirs: dict[str, Line]) -> None:
        result = self.result
        if result.difference or step > self._last_logged:
            return
        if difference := next(_differences(ours, theirs), None):
            result.difference = f"at step {step}, {difference}"
            if not self._inexact:
                raise self._route.mismatch(result.difference, self._explanation())
            message = f"the replay of {self._route.folder.name} differs from its log: {result.difference}"
            warnings.warn(message, OnwardWarning, stacklevel=1)
        elif ours.keys() & theirs.keys():
            result.confirmed.append(step)

    def _explanation(self) -> str:
        changes = [f"; {each}" for each in differences(self._route.info, environment(self._run.runtime.device, 1))]
        return (
            "The code or the data has changed, some state is in no state_dict, or the kernels round differently"
            + "".join(changes)
        )


def _by_kind(lines: list[Line], step: int) -> dict[str, Line]:
    """Without the events of users' hooks, which may tell of restarts."""
    named = {
        line["event"] if line["split"] == "event" else line["split"]: line for line in lines if line["step"] == step
    }
    return {
        name: line
        for name, line in named.items()
        if line["split"] != "event" or name in ("back_off", "rollback", "skip")
    }


def _differences(ours: dict[str, Line], theirs: dict[str, Line]) -> Iterator[str]:
    """Only what onward itself logs is decisive: a user's value may be a time."""
    for kind, line in (theirs | ours).items():
        if kind not in ours or kind not in theirs:
            if is_training(line) or line["split"] == "event":  # validations may fall by wall time, or close the run
                yield f"only the {'replay' if kind in ours else 'run'} has a line of {kind}"
            continue
        for name, value in theirs[kind].items():
            decisive = not {"loss", "grad_norm", "lr", "to_step"}.isdisjoint(name.split("/"))
            if decisive and line.get(name, value) != value:
                yield f"the {kind} {name} was {value!r} and is now {line[name]!r}"
