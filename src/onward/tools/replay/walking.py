"""Goes a run's way again in memory, with the real loop, up to just before one step."""

import copy
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from onward.compute.weights import weights_of
from onward.compute.world import current_world
from onward.core.durations import Duration, Steps, duration
from onward.core.errors import NonFiniteError, OnwardError, OnwardWarning, UsageError
from onward.core.nested import map_tensors
from onward.data.reader import Piece
from onward.hooks.energy import Energy
from onward.loop.fitting import ChangedSettingsError
from onward.loop.hook import Hook
from onward.loop.run import Run
from onward.loop.trainer import Trainer, active_run
from onward.store.environment import environment
from onward.store.files import strict
from onward.store.folder import MemoryFolder
from onward.tools.check.pristine import Pristine
from onward.tools.replay.debug import debug_step
from onward.tools.replay.result import Replay
from onward.tools.replay.route import AtSteps, Borrowed, Line, Route, is_training
from onward.tools.replay.wall_time import ruled_by_wall_time
from onward.writers.writer import Record, Writer

_NEVER = Steps(2**62)


def walk(trainer: Trainer, route: Route, *, debug: bool, inexact: bool) -> Replay:
    """The trainer is left as it was."""
    if current_world().size > 1:
        raise UsageError("replay runs on one process; run it without torchrun or srun")
    if trainer._run is not None:
        raise UsageError("replay was called on a trainer that is fitting")
    untouched = Pristine(trainer)
    walker = _Walker(route, trainer.log_every, debug, inexact)
    try:
        trainer._memory, trainer._memory_is_current = MemoryFolder(), False
        trainer._memory.shelf = Borrowed(route)
        trainer._memory.write_info(route.info | {"status": "running", "settings": route.settings})
        trainer._declared = copy.deepcopy(trainer._declared)
        trainer.hooks = [*(hook for hook in trainer.hooks if not isinstance(hook, Energy)), walker]
        limit = duration(route.info["until"])
        trainer.until, trainer.save_every = _NEVER if limit.timed else limit, _NEVER
        # A rollback at a log step leaves no training line there.
        logs = [line for line in route.lines if is_training(line) or line.get("event") == "rollback"]
        trainer.log_every = AtSteps(frozenset(line["step"] for line in logs))
        trainer.fit(progress=False, writers=[walker.log])
    except _Arrived:
        pass
    except ChangedSettingsError as error:
        changes = "; ".join(error.changes[:8])
        raise route.refusal(f"the run had other settings there ({changes}); replay it with those") from None
    finally:
        untouched.restore()
    if walker.spoiled is not None:  # the loss only shows what an earlier step did
        step, tensor = walker.spoiled
        earlier = walk(trainer, Route(route.folder.name, step), debug=True, inexact=inexact)
        walker.result.cause = f"{tensor} has not been finite since step {step}. There, {earlier.cause}"
    return walker.result


class _Arrived(BaseException):
    """Ends the `fit` that the replay ran in, before it closes the run."""


class _Log(Writer):
    def __init__(self) -> None:
        self.lines: list[Line] = []

    def write(self, record: Record) -> None:
        if record.values:
            self.lines.append(strict({"step": record.step, "split": record.split, **record.values}))


class _Walker(Hook):
    """Takes the place of the loop that calls `step` and `boundary`.

    Attributes:
        spoiled: With `debug`, the step on the way that left a tensor non-finite, and that tensor.
    """

    priority = -sys.maxsize

    def __init__(self, route: Route, log_every: Duration, debug: bool, inexact: bool) -> None:
        self._route, self._log_every, self._debug, self._inexact = route, log_every, debug, inexact
        self.log, self.result = _Log(), Replay(route.step, route.start)
        self.spoiled: tuple[int, str] | None = None
        self._group: list[Piece] = []
        self._logged: defaultdict[int, list[Line]] = defaultdict(list)
        for line in route.lines:
            self._logged[line["step"]].append(line)
        self._last_logged = max((line["step"] for line in route.lines), default=route.start)

    def start(self, trainer: Trainer) -> None:
        run = active_run(trainer)
        if reason := next(ruled_by_wall_time(run, self._log_every), None):
            raise self._route.refusal(f"its training depended on the clock, as {reason}")
        # The run did go on, whatever a rule that reads the clock says now.
        vars(run).update(train=lambda: self._walk(run), stop=lambda reason: None)
        run.reason = None

    def _walk(self, run: Run) -> None:
        route = self._route
        try:
            self._approach(run)
        except NonFiniteError as error:
            raise route.refusal(f"the run fails before it, as {str(error).partition(';')[0]}") from None
        self._group = run.stream.take()
        vars(run.stream)["take"] = lambda: vars(run.stream).pop("take") and self._group  # for the step itself
        if self._debug and self.spoiled is None:
            self.result.cause, complete = debug_step(run)
            compiled = run.trainer.compute.compile or any(hasattr(each, "_orig_mod") for each in run.model.modules())
            if route.end < route.step or not complete or compiled:  # which rounds otherwise than the step just taken
                raise _Arrived
        else:
            run.step()
        self._settle(run)
        while run.clock.step < route.end:
            run.step()
            self._settle(run)
        raise _Arrived

    def _approach(self, run: Run) -> None:
        route = self._route
        if not run.settled:
            run.boundary()
        while not run.ended and run.clock.step < route.step - 1:
            run.step()
            if run.clock.step > self._last_logged and not self._log_every.timed and self._log_every.due(run.clock):
                run.recovery.fit_to_save()
                raise route.refusal(f"the run has not come so far, as it has not logged step {run.clock.step}")
            self._settle(run)
            if self._debug:
                tensors = run.state.non_finite()
                self.spoiled = (self.spoiled or (run.clock.step, tensors[0])) if tensors else None
        if run.ended:
            raise route.refusal(f"it ends at step {run.clock.step}")
        if not self._debug:
            run.recovery.fit_to_save()

    def before_step(self, trainer: Trainer) -> None:
        """The state is taken here, after all other hooks, so that it is the very one that the step works on."""
        run, route, result = active_run(trainer), self._route, self.result
        if run.clock.step != route.step - 1:
            return
        result.weights = _copied(weights_of(run.model))
        result.optimizers = {updater.label: _copied(updater.optimizer.state_dict()) for updater in run.updaters}
        result.batches = [_copied(piece.batch) for piece in self._group]
        carried = [each for each in run.learners if each.reviewer.carry is not None and not self._group[0].fresh]
        result.carry = {each.name: _copied(each.reviewer.carry) for each in carried}
        if route.end < route.step and (not self._debug or self.spoiled):  # nothing is to be learnt from the step
            raise _Arrived

    def _settle(self, run: Run) -> None:
        """Ends a step as the loop does, and holds its lines against the run's."""
        run.boundary()
        if run.signals.urgent():
            raise KeyboardInterrupt
        step, result = run.clock.step, self.result
        ours, self.log.lines = _by_kind(self.log.lines, step), []
        theirs = _by_kind(self._logged.get(step, []), step)
        if result.difference or step > self._last_logged:
            return
        if difference := next(_differences(ours, theirs), None):
            result.difference = f"at step {step}, {difference}"
            message = f"the replay of {self._route.folder.name} differs from its log: {result.difference}"
            if not self._inexact:
                raise OnwardError(f"{message}. {self._explanation(run)}")
            warnings.warn(message, OnwardWarning, stacklevel=1)
        elif ours.keys() & theirs.keys():
            result.confirmed.append(step)

    def _explanation(self, run: Run) -> str:
        before, now = self._route.info, environment(run.runtime.device, 1)
        changes = [
            f"; {key} was {before[group][key]} and is now {value}"
            for group in ("versions", "hardware")
            for key, value in now[group].items()
            if before[group].get(key, value) != value
        ]
        return (
            "The code or the data has changed, some state is in no state_dict, or the kernels round differently"
            f"{''.join(changes)}. To go on all the same, pass --inexact (inexact=True)"
        )


def _copied(tree: Any) -> Any:
    return map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), tree)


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
