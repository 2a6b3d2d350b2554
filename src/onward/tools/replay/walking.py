"""Goes a run's way again in memory, with the real loop, up to just before one step."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from onward.base.clock import Clock
from onward.base.durations import Duration, duration
from onward.base.errors import NonFiniteError, OnwardError, OnwardWarning, UsageError
from onward.checkpoints.tensor_files import load_whole
from onward.compute.compilation import is_compiled
from onward.compute.distributed.world import SOLO, on_host
from onward.compute.weights import weights_of
from onward.core.environment import differences, environment
from onward.core.settings import ChangedSettingsError
from onward.loop.checks import wall_time_causes
from onward.loop.loop import Loop, StepStage
from onward.loop.start import FitOptions
from onward.loop.trainer import Trainer
from onward.loop.training import Overrides
from onward.runs.checkpoint import Snapshot
from onward.runs.compare import first_difference
from onward.runs.folder import RunFolder
from onward.runs.records import Incident, Record, RunInfo, State, event_name, is_training
from onward.runs.route import OutOfReachError, Planner, Route
from onward.runs.storage import Memory
from onward.runs.stored_run import StoredRun
from onward.tools.replay.debug import debug_step
from onward.tools.replay.result import Replay
from onward.tools.sandbox import NEVER, running, sandboxed
from onward.writers.writer import Writer


class MismatchError(OnwardError):
    """A replay has logged something else than the run. The message says what, and what may be behind it."""


def plan_replay(run: StoredRun, step: int) -> tuple[RunInfo, Route]:
    with _refusing(run, step):
        planner = Planner(run, step)
        return planner.info, planner.route(partial(load_whole, run))


def walk(trainer: Trainer, run: StoredRun, info: RunInfo, route: Route, *, debug: bool, inexact: bool) -> Replay:
    """Replays the route, and leaves the trainer as it was."""
    with _refusing(run, route.step), on_route(trainer, info, route, debug=debug, inexact=inexact) as walker:
        walker.walk()
    if difference := walker.result.difference:
        warnings.warn(f"the replay of {run.name} differs from its log: {difference}", OnwardWarning, stacklevel=1)
    if walker.spoiled is not None:  # the loss only shows what an earlier step did
        step, tensor = walker.spoiled
        earlier = walk(trainer, run, *plan_replay(run, step), debug=True, inexact=inexact)
        walker.result.cause = f"{tensor} has not been finite since step {step}. There, {earlier.cause}"
    return walker.result


@contextmanager
def _refusing(run: StoredRun, step: int) -> Iterator[None]:
    try:
        yield
    except OutOfReachError as reason:
        raise UsageError(f"step {step} of {run.name} cannot be replayed: {reason}") from None
    except MismatchError as mismatch:
        raise OnwardError(
            f"the replay of {run.name} differs from its log: {mismatch}. To go on all the same, pass --inexact "
            "(inexact=True)"
        ) from None


@contextmanager
def on_route(
    trainer: Trainer,
    info: RunInfo,
    route: Route,
    *,
    debug: bool = False,
    inexact: bool = False,
    prepare: Callable[[], None] = lambda: None,
) -> Iterator["Walker"]:
    """Gives a walker at the route's start. Whatever it or `prepare` does to the trainer is undone afterwards."""
    folder, log, log_every = RunFolder(_Borrowed(route)), _Log(), trainer.log_every
    folder.write_info(replace(info, status=State.RUNNING, settings=route.settings))
    # The run did go on, whatever a stop rule that reads the clock says now.
    options = FitOptions(folder, [log], overrides=Overrides(stop_rules=False))
    with sandboxed(trainer, "replay"):
        if trainer.seed is None:  # whatever seed the caller has given torch
            trainer.seed = route.settings["seed"]
        prepare()
        limit = duration(info.until or trainer.until)
        trainer.until, trainer.save_every = NEVER if limit.timed else limit, NEVER
        # A rollback at a log step leaves no training line there.
        logs = [line for line in route.records if is_training(line.split) or event_name(line) == Incident.ROLLBACK]
        trainer.log_every = _AtSteps(frozenset(line.step for line in logs))
        try:
            with running(trainer, options) as loop:
                yield Walker(loop, info, route, log, log_every, debug=debug, inexact=inexact)
        except ChangedSettingsError as error:
            changes = "; ".join(change.text for change in error.changes[:8])
            raise OutOfReachError(f"the run had other settings there ({changes}); replay it with those") from None


class _Borrowed(Memory):
    """Begins with a route's checkpoints, and with an empty log."""

    def __init__(self, route: Route) -> None:
        super().__init__()
        for saved in route.checkpoints.values():
            self.add(saved.with_facts(metrics_bytes=0), SOLO)

    def checkpoint(self, step: int) -> Snapshot:
        if (saved := super().checkpoint(step)) is None:
            raise OutOfReachError(f"the replay goes back to step {step}, and the run's log does not")
        return saved


@dataclass(frozen=True)
class _AtSteps(Duration):
    """Due where the run logged, even if it did so by wall time, or at another interval before a restart."""

    steps: frozenset[int]

    def due(self, clock: Clock) -> bool:
        return clock.step in self.steps

    def reached(self, clock: Clock) -> bool:
        return clock.step >= min(self.steps, default=0)

    def progress(self, clock: Clock) -> float:
        return float(self.reached(clock))


class _Log(Writer):
    def __init__(self) -> None:
        self.records: list[Record] = []

    def write(self, record: Record) -> None:
        if record.values:
            self.records.append(replace(record, media={}))


class Walker:
    """Drives the loop along a route, and holds it against the run's log.

    Attributes:
        spoiled: With `debug`, the step on the way that left a tensor non-finite, and that tensor.
    """

    def __init__(
        self, loop: Loop, info: RunInfo, route: Route, log: _Log, log_every: Duration, *, debug: bool, inexact: bool
    ) -> None:
        self.loop, self._training, self._stages, self._info = loop, loop.training, loop.stages(), info
        self._route, self._log, self._log_every, self._debug, self._inexact = route, log, log_every, debug, inexact
        self.result = Replay(route.step, route.start)
        self.spoiled: tuple[int, str] | None = None
        self._logged: defaultdict[int, list[Record]] = defaultdict(list)
        for record in route.records:
            self._logged[record.step].append(record)
        self._last_logged = max(self._logged, default=route.start)

    def approach(self) -> None:
        """Goes up to the start of the route's step."""
        if cause := next(wall_time_causes(self._training, self.loop.clock, self._log_every), None):
            raise OutOfReachError(f"its training depended on the clock, as {cause}")
        try:
            self._approach()
        except NonFiniteError as error:
            raise OutOfReachError(f"the run fails before it, as {error.finding}") from None

    def walk(self) -> None:
        """Takes the state before the route's step, and goes on until the log has confirmed it."""
        self.approach()
        self._go_to(StepStage.READY)
        self._take_state()
        if self._debug and self.spoiled is None:
            self.result.cause, complete = debug_step(self._training, partial(self._go_to, StepStage.UPDATED))
            if not complete or self._is_compiled():  # the step was taken eagerly, and compiled code rounds otherwise
                return
        for _ in range(self._route.step, self._route.end + 1):  # up to the first line that can confirm the step
            self.complete_step()

    def _go_to(self, stage: StepStage) -> None:
        for reached in self._stages:
            if reached is stage:
                return
        if self.loop.core.ended:
            raise OutOfReachError(f"it ends at step {self.loop.clock.step}")
        raise KeyboardInterrupt

    def _approach(self) -> None:
        loop, training = self.loop, self._training
        self._go_to(StepStage.STARTING)
        while loop.clock.step < self._route.step - 1:
            self._go_to(StepStage.UPDATED)
            step = loop.clock.step
            if step > self._last_logged and not self._log_every.timed and self._log_every.due(loop.clock):
                training.fit_to_save()
                raise OutOfReachError(f"the run has not come so far, as it has not logged step {step}")
            self.complete_step()
            if self._debug:
                tensors = training.non_finite.find()
                self.spoiled = (self.spoiled or (step, tensors[0])) if tensors else None
            self._go_to(StepStage.STARTING)
        if not self._debug:
            training.fit_to_save()

    def _take_state(self) -> None:
        """Copies the state after all hooks' `before_step`, so that it is the very state that the step works on."""
        training, result, microbatches = self._training, self.result, self.loop.microbatches
        result.weights = on_host(weights_of(training.model))
        result.optimizers = {state.label: on_host(state.optimizer.state_dict()) for state in training.optimizers}
        result.batches = [on_host(microbatch.batch) for microbatch in microbatches]
        if microbatches and not microbatches[0].starts_sequence:
            carries = {step.name: step.forward.carry for step in training.train_steps}
            result.carry = {name: on_host(carry) for name, carry in carries.items() if carry is not None}

    def _is_compiled(self) -> bool:
        return bool(self._training.experiment.compute.compile) or any(map(is_compiled, self._training.model.modules()))

    def complete_step(self) -> list[Record]:
        """Takes the step to its end, and returns its lines, which it has held against the run's."""
        self._go_to(StepStage.COMPLETE)
        if self.loop.core.signals.urgent():
            raise KeyboardInterrupt
        step = self.loop.clock.step
        records, self._log.records = [record for record in self._log.records if record.step == step], []
        self._compare(step, _by_kind(records), _by_kind(self._logged.get(step, [])))
        return records

    def _compare(self, step: int, ours: dict[str, Record], theirs: dict[str, Record]) -> None:
        result = self.result
        if result.difference or step > self._last_logged:
            return
        if difference := next(_decisive_differences(ours, theirs), None):
            result.difference = f"at step {step}, {difference}"
            if not self._inexact:
                raise MismatchError(f"{result.difference}. {self._explanation()}")
        elif ours.keys() & theirs.keys():
            result.confirmed.append(step)

    def _explanation(self) -> str:
        versions, hardware, _ = environment(self._training.runtime.device, 1)
        cause = "The code or the data has changed, some state is in no state_dict, or the kernels round differently"
        return "; ".join([cause, *differences(self._info, versions, hardware)])


def _by_kind(records: Iterable[Record]) -> dict[str, Record]:
    """Files one step's lines by split or event. Users' events are left out, since they may tell of restarts."""
    compared = (None, Incident.BACK_OFF, Incident.ROLLBACK, Incident.SKIP)
    return {event_name(record) or record.split: record for record in records if event_name(record) in compared}


def _decisive_differences(ours: dict[str, Record], theirs: dict[str, Record]) -> Iterator[str]:
    for kind, record in (theirs | ours).items():
        if kind in ours and kind in theirs:
            if (difference := first_difference(theirs[kind], record)) and difference.decisive:
                yield difference.text
        elif is_training(record.split) or event_name(record):  # validations may fall by wall time, or close the run
            yield f"only the {'replay' if kind in ours else 'run'} has a line of {kind}"
