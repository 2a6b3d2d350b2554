"""Goes a run's way again in memory, with the real loop, up to just before one step."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, cast

from onward.compute.distributed.world import on_host
from onward.compute.weights import weights_of
from onward.core.clock import Clock
from onward.core.durations import Duration, duration
from onward.core.errors import NonFiniteError, OnwardError, OnwardWarning
from onward.data.reader import MicroBatch
from onward.loop.loop import Run
from onward.loop.resume import ChangedSettingsError
from onward.loop.start import Request
from onward.loop.trainer import Trainer
from onward.store.environment import differences, environment
from onward.store.files import strict
from onward.store.folder import MemoryFolder
from onward.tools.replay.debug import debug_step
from onward.tools.replay.result import Replay
from onward.tools.replay.route import AtSteps, Borrowed, Line, Route, is_training
from onward.tools.replay.wall_time import ruled_by_wall_time
from onward.tools.sandbox import NEVER, running, sandboxed
from onward.writers.writer import Record, Writer


def walk(trainer: Trainer, route: Route, *, debug: bool, inexact: bool) -> Replay:
    """The trainer is left as it was."""
    folder, log = MemoryFolder(), _Log()
    folder.checkpoints = Borrowed(route)
    folder.write_info(route.info | {"status": "running", "settings": route.settings})
    request = Request(folder, [log], loop=partial(_Walker, route, log, trainer.log_every, debug, inexact))
    with sandboxed(trainer, "replay"):
        limit = duration(route.info["until"])
        trainer.until, trainer.save_every = NEVER if limit.timed else limit, NEVER
        # A rollback at a log step leaves no training line there.
        logs = [line for line in route.lines if is_training(line) or line.get("event") == "rollback"]
        trainer.log_every = AtSteps(frozenset(line["step"] for line in logs))
        try:
            with running(trainer, request) as run, suppress(_Arrived):
                run.train()
        except ChangedSettingsError as error:
            changes = "; ".join(error.changes[:8])
            raise route.refusal(f"the run had other settings there ({changes}); replay it with those") from None
    walker = cast(_Walker, run)
    if walker.spoiled is not None:  # the loss only shows what an earlier step did
        step, tensor = walker.spoiled
        earlier = walk(trainer, Route(route.folder.name, step), debug=True, inexact=inexact)
        walker.result.cause = f"{tensor} has not been finite since step {step}. There, {earlier.cause}"
    return walker.result


class _Arrived(BaseException):
    """Leaves a step of which only the beginning is wanted."""


class _Log(Writer):
    def __init__(self) -> None:
        self.lines: list[Line] = []

    def write(self, record: Record) -> None:
        if record.values:
            self.lines.append(strict({"step": record.step, "split": record.split, **record.values}))


class _Walker(Run):
    """The loop, bound to a route and held against the run's log.

    Attributes:
        spoiled: With `debug`, the step on the way that left a tensor non-finite, and that tensor.
    """

    def __init__(
        self, route: Route, log: _Log, log_every: Duration, debug: bool, inexact: bool, *arguments: Any
    ) -> None:
        super().__init__(*arguments)
        self.hooks.before_step.append(self._take_state)
        self._route, self._log_every, self._debug, self._inexact = route, log_every, debug, inexact
        self._log, self.result = log, Replay(route.step, route.start)
        self.spoiled: tuple[int, str] | None = None
        self._group: list[MicroBatch] = []
        self._logged: defaultdict[int, list[Line]] = defaultdict(list)
        for line in route.lines:
            self._logged[line["step"]].append(line)
        self._last_logged = max((line["step"] for line in route.lines), default=route.start)

    def stop(self, reason: str) -> None:
        """The run did go on, whatever a rule that reads the clock says now."""

    def take(self) -> tuple[list[MicroBatch], Clock]:
        group, after = super().take()
        self._group = group
        return group, after

    def train(self) -> None:
        route, self.reason = self._route, None
        if reason := next(ruled_by_wall_time(self, self._log_every), None):
            raise route.refusal(f"its training depended on the clock, as {reason}")
        try:
            self._approach()
        except NonFiniteError as error:
            raise route.refusal(f"the run fails before it, as {str(error).partition(';')[0]}") from None
        if self._debug and self.spoiled is None:
            self.result.cause, complete = debug_step(self)
            compiled = self.trainer.compute.compile or any(hasattr(each, "_orig_mod") for each in self.model.modules())
            if route.end < route.step or not complete or compiled:  # which rounds otherwise than the step just taken
                return
        else:
            self.step()
        self._settle()
        while self.clock.step < route.end:
            self.step()
            self._settle()

    def _approach(self) -> None:
        route = self._route
        if not self.settled:
            self.boundary()
        while not self.ended and self.clock.step < route.step - 1:
            self.step()
            if self.clock.step > self._last_logged and not self._log_every.timed and self._log_every.due(self.clock):
                self.recovery.fit_to_save()
                raise route.refusal(f"the run has not come so far, as it has not logged step {self.clock.step}")
            self._settle()
            if self._debug:
                tensors = self.state.non_finite()
                self.spoiled = (self.spoiled or (self.clock.step, tensors[0])) if tensors else None
        if self.ended:
            raise route.refusal(f"it ends at step {self.clock.step}")
        if not self._debug:
            self.recovery.fit_to_save()

    def _take_state(self, trainer: Trainer) -> None:
        """The state is taken here, after all other hooks, so that it is the very one that the step works on."""
        route, result = self._route, self.result
        if self.clock.step != route.step - 1:
            return
        result.weights = on_host(weights_of(self.model))
        result.optimizers = {updater.label: on_host(updater.optimizer.state_dict()) for updater in self.updaters}
        result.batches = [on_host(microbatch.batch) for microbatch in self._group]
        carried = [
            each for each in self.learners if each.reviewer.carry is not None and not self._group[0].starts_sequence
        ]
        result.carry = {each.name: on_host(each.reviewer.carry) for each in carried}
        if route.end < route.step and (not self._debug or self.spoiled):  # nothing is to be learnt from the step
            raise _Arrived

    def _settle(self) -> None:
        """Ends a step as the loop does, and holds its lines against the run's."""
        self.boundary()
        if self.signals.urgent():
            raise KeyboardInterrupt
        step, result = self.clock.step, self.result
        ours, self._log.lines = _by_kind(self._log.lines, step), []
        theirs = _by_kind(self._logged.get(step, []), step)
        if result.difference or step > self._last_logged:
            return
        if difference := next(_differences(ours, theirs), None):
            result.difference = f"at step {step}, {difference}"
            message = f"the replay of {self._route.folder.name} differs from its log: {result.difference}"
            if not self._inexact:
                raise OnwardError(f"{message}. {self._explanation()}")
            warnings.warn(message, OnwardWarning, stacklevel=1)
        elif ours.keys() & theirs.keys():
            result.confirmed.append(step)

    def _explanation(self) -> str:
        changes = [f"; {each}" for each in differences(self._route.info, environment(self.runtime.device, 1))]
        return (
            "The code or the data has changed, some state is in no state_dict, or the kernels round differently"
            f"{''.join(changes)}. To go on all the same, pass --inexact (inexact=True)"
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
