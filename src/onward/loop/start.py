"""Brings a run to its first step: new, warm-started or resumed. Nothing is written until all has been checked."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from onward.base.assignable import fitting
from onward.base.clock import Clock
from onward.base.describe import to_yaml
from onward.base.durations import duration
from onward.base.errors import UsageError, listed
from onward.base.seeding import derive, reseed
from onward.compute.compute import Runtime
from onward.compute.distributed.world import World, current_world
from onward.compute.meta_model import initialise
from onward.compute.signals import Signals
from onward.compute.training_mode import put_in_training_mode
from onward.loop.checks import check_counters, check_plan, check_rates, claim_iterators, warn_of_placeholders
from onward.loop.experiment import Experiment
from onward.loop.handle import RunHandle
from onward.loop.hook import BuiltinHook
from onward.loop.load import Start, warm_start
from onward.loop.loop import Loop
from onward.loop.resume import (
    batches_per_step,
    fingerprints,
    resume,
    settings_of,
    warn_of_other_data,
    why_not_comparable,
)
from onward.loop.run import Run, RunOptions
from onward.loop.state import TrainerState
from onward.resilience.attempt import supervised
from onward.resilience.early_saves import EarlySaves, first_early_save
from onward.step.dry_run import dry_run
from onward.step.tuning import tune
from onward.store.checkpoint_store import AnyCheckpoint
from onward.store.checkpointer import clock_of
from onward.store.environment import differences, environment
from onward.store.folder import Folder, MemoryFolder, RunFolder
from onward.store.fork import has_not_begun
from onward.store.jsonl import TIMINGS, Line
from onward.store.rebuilt_info import FORKED_FROM
from onward.store.remote.folder import MirroredFolder
from onward.store.resume_point import found_in
from onward.store.run_info import RunInfo
from onward.writers.logger import RunLogger, now
from onward.writers.writer import Writer


@dataclass(frozen=True)
class FitOptions:
    """The arguments of `fit`.

    Attributes:
        current: The model and the optimizers are those of the folder's last checkpoint, or edited since.
        fork: Reads another run's state, and returns what writes that into a new run's folder.
    """

    folder: Folder
    writers: Sequence[Writer] = ()
    progress: bool = False
    start_from: Start | None = None
    accept_changes: bool = False
    config: Mapping[str, Any] | None = None
    current: bool = False
    run: RunOptions = field(default_factory=RunOptions)
    strict: bool = True
    fork: Callable[[], Callable[[Folder], None]] | None = None


@contextmanager
def opened(experiment: Experiment, state: TrainerState, options: FitOptions) -> Iterator["Startup"]:
    """Holds the signals, the folder's lock and torch's switches, and closes the hooks and the run afterwards."""
    signals, world = Signals(), current_world()
    with signals.installed(), ExitStack() as lock, ExitStack() as closing, world.failing_together():
        signals.share_with(world)
        yield Startup(experiment, state, options, signals, lock, closing)


class Startup:
    """A run with its weights in place. It has written nothing, and its hooks have not started, until `begin`."""

    def __init__(
        self,
        experiment: Experiment,
        state: TrainerState,
        options: FitOptions,
        signals: Signals,
        lock: ExitStack,
        closing: ExitStack,
    ) -> None:
        self._state, self._options, self._lock, self._closing = state, options, lock, closing
        folder, world = options.folder, current_world()
        if not world.is_main and isinstance(folder, RunFolder):
            folder = MemoryFolder(folder.checkpoints)
        self._locked = isinstance(folder, MirroredFolder) or folder.read_info() is not None
        if self._locked:
            lock.enter_context(folder.locked())
        if isinstance(options.folder, MirroredFolder):
            options.folder.require_shared(world)
        before, self._saved, seed = found_in(folder, world, experiment.seed)
        self._forking = has_not_begun(before) or (options.fork is not None and self._saved is None)
        if self._forking:
            self._fork(folder, world)
            before, self._saved, seed = found_in(folder, world, experiment.seed)
            self._options = options = replace(options, accept_changes=True, current=False)
        self.info = RunInfo(folder, options.folder.name, before)

        runtime = Runtime(experiment.compute, experiment.model, options.run.graphs)
        logger = RunLogger(folder, options.writers, options.progress, silent=not world.is_main)
        closing.callback(logger.close)
        if isinstance(folder, MirroredFolder):
            folder.report_to(logger.warn, logger.inform)
        closing.enter_context(runtime.applied(logger.warn))
        reseed(derive(seed, "start"), runtime.generators)
        if "damage" in before:
            logger.warn(before["damage"])
        optimizers = [optimizer for each in experiment.objectives.values() for optimizer in each.optimizers.values()]
        runtime.bring([objective.review for objective in experiment.objectives.values()], optimizers)
        put_in_training_mode(experiment.model, optimizers, logger.inform)
        self._run = run = Run(experiment, runtime, folder, logger, signals, seed, options.run)
        run.stream.batches = batches_per_step(run, before.get("settings", {}), options.accept_changes)
        run.settings.values = state.declared_settings(experiment).read(settings_of(run, options.config))
        self.loop = Loop(run, Clock(horizon=duration(before.get("horizon", experiment.until))))
        self._hand_to_trainer()

        check_plan(run, self.loop.clock)
        self._data = fingerprints(run)  # before anything has read it
        self._accepted: list[str] = []
        if self._saved is not None:
            self._resume(self._saved)
        elif options.start_from is not None:
            warm_start(run, options.start_from, strict=options.strict)
        initialise(run.model, seed)
        if any(map(is_lazy, [*run.model.parameters(), *run.model.buffers()])):
            _dry_run(run)

    def _fork(self, folder: Folder, world: World) -> None:
        if self._options.fork is None:
            raise UsageError(f"{self._options.folder.name} holds a fork that never began; fork again, or delete it")
        if world.is_main:
            fill = self._options.fork()
            self._lock_new(folder)
            fill(folder)

    def _lock_new(self, folder: Folder) -> None:
        if not self._locked:
            self._lock.enter_context(folder.locked())
            self._locked = True
            if folder.read("run.json"):  # anything else there is from this run's own hooks
                raise UsageError(f"another trainer has just begun a run in {folder.name}")

    def _hand_to_trainer(self) -> None:
        experiment = self._run.experiment
        for holder in (experiment, *experiment.objectives.values()):
            self._closing.enter_context(fitting(holder))
        self._state.run, self._state.seed = RunHandle(self.loop), self._run.seed
        self._closing.callback(self._take_from_trainer)

    def _take_from_trainer(self) -> None:
        run, state = self._run, self._state
        state.run, state.clock = None, self.loop.clock
        run.close()
        state.declared_settings(run.experiment).left = settings_of(run, self._options.config)

    def _resume(self, saved: AnyCheckpoint) -> None:
        run, loop, options = self._run, self.loop, self._options
        self._accepted, self._resumed = resume(
            run, saved, self.info, accept_changes=options.accept_changes, current=options.current
        )
        warn_of_other_data(run, self.info.before["data"], self._data)
        loop.clock = clock_of(saved, loop.clock.horizon)
        check_counters(run, loop.clock)
        self._origin = self.info.before.get(FORKED_FROM, {})
        if self._forking:
            if (limit := duration(self.info.before["until"])) != run.experiment.until:
                self._accepted.append(f"until was '{limit}' and is now '{run.experiment.until}'")
            self._origin = self._origin | {"changes": self._accepted}
        if self._origin.get("changes") and self._origin["step"] == saved.step:
            run.consensus.reason = None  # what stopped the parent does not hold for other settings
        loop.kept_step = saved.step if saved.about["permanent"] else None
        loop.saved, loop.complete = True, not run.hooks.averages and not self._resumed.changed

    @property
    def finished(self) -> bool:
        """Whether the folder holds all that this trainer would do."""
        before = self.info.before
        if self._saved is None or before["status"] != "finished" or before["result"]["step"] != self._saved.step:
            return False
        untested = self._run.experiment.test is not None and before["result"]["test"] is None
        return self.loop.ended and not self._accepted and not untested

    def leave_hooks_as_they_ended(self) -> None:
        """The rest of the script must find what it found the first time: annealed values, and its hooks' states."""
        hooks = self._run.hooks
        hooks.seek(self.loop.clock)
        stateful = [hook for name, hook in hooks.named.items() if name in hooks.stored]
        hooks.start(self._closing, only=[hook for hook in stateful if not isinstance(hook, BuiltinHook)])
        self._run.flags.start()
        for each in self._run.train_steps:
            each.weights.start()

    def begin(self) -> None:
        """The last checks, and then the first writes."""
        run, saved = self._run, self._saved
        tuning = self._tune() if run.experiment.compute.tune else None
        if saved is None or self._accepted:
            run.validator.rehearse()
        self._start_hooks()
        if saved is None:
            run.checkpointer.refuse_unstorable()
            run.non_finite.allow_present()
        claim_iterators(run, self._state.spent)
        run.world.barrier()  # whatever any process refuses is refused before this
        dropped = self._take_folder(tuning)
        run.world.barrier()  # the others write into the folder only once it is tidy
        if not self.loop.ended:
            check_rates(run, self.loop.clock)
        run.timer.restart(saved.about["seconds"] if saved else 0.0)
        run.throughput.restart(self.loop.clock)
        if saved is not None and self._options.folder.path is not None and not self._forking:
            self._plan_early_saves(saved)
        self._announce()
        run.capture.announce()
        on_disk = self._options.folder.path is not None  # the tools resume in memory, and compare too
        if saved is not None and on_disk and not self._forking:
            if reason := why_not_comparable(run, saved, self.info, self._resumed, self.loop.clock):
                run.restart_check.skip(saved.step, reason)
            else:
                run.restart_check.begin(saved.step, dropped)

    def _plan_early_saves(self, saved: AnyCheckpoint) -> None:
        run = self._run
        with run.folder.open(TIMINGS) as timings:
            first = run.world.broadcast(first_early_save(timings, saved.step, saved_early="early" in saved.about))
        if first is not None and not self.loop.ended:
            self.loop.early_saves = EarlySaves(saved.step, first)
            run.logger.warn(
                f"the last start was cut off before save_every ({run.experiment.save_every}) came round, so this one "
                f"saves sooner, first at step {saved.step + first}; lower save_every if jobs are often that short"
            )

    def _tune(self) -> dict[str, Any]:
        run, stored = self._run, self.info.before.get("tuning")
        trial = partial(_dry_run, run)
        return tune(run.model, run.optimizers, run.runtime, stored, trial=trial, inform=run.logger.inform)

    def _start_hooks(self) -> None:
        run = self._run
        reseed(derive(run.seed, "start"), run.runtime.generators)
        if run.recovery.rollback and run.recovery.anchor is None:
            run.recovery.anchor = self.loop.clock.step
        run.hooks.start(self._closing)
        for each in run.train_steps:
            each.weights.start()
        run.modes.train()
        self._closing.callback(run.modes.eval)  # before the hooks close
        if flags := run.flags.start():
            run.logger.inform(f"restored the requires_grad and train/eval flags: {listed(flags, 3)}")
        run.stream.prepare()
        if self._saved is not None and self._resumed.hooks_changed and not run.hooks.settled():
            run.validator.ranking.clear()  # a dense best must not beat a new ramp

    def _take_folder(self, tuning: Mapping[str, Any] | None) -> Iterable[Line]:
        """Gives the lines that the log had beyond the checkpoint."""
        run, saved, folder = self._run, self._saved, self._run.folder
        self._lock_new(folder)
        self.info.begin(
            {
                **({FORKED_FROM: self._origin} if self._forking else {}),
                "started": now(),
                "seed": run.seed,
                "until": str(run.experiment.until),
                "horizon": str(self.loop.clock.horizon),
                "parameters": self.info.before.get("parameters") or run.parameter_counts(),
                "tuning": tuning,
                "heartbeat": True,  # the lock file's time is renewed
                **environment(run.runtime.device, run.world.size),
                "settings": run.settings.values,
                "data": self._data,
            }
        )
        if self._options.config is not None:
            folder.write("config.yaml", to_yaml(self._options.config))
        dropped = run.logger.open(
            saved.step if saved else None, saved.about["metrics_bytes"] if saved else 0, self.info
        )
        if run.world.is_main:
            for note in folder.checkpoints.tidy():
                run.logger.warn(f"{note}, and the run goes on from step {self.loop.clock.step}")
            folder.checkpoints.prune()
        return dropped

    def _announce(self) -> None:
        run, saved, inform = self._run, self._saved, self._run.logger.inform
        seconds = round(run.timer.seconds(), 3)
        event = "resume" if saved and not self._forking else "start"
        began = {"event": event, "processes": run.world.size, "seconds": seconds}
        began["time"] = now("milliseconds")  # `status` adds up the times between starts
        if (link := supervised()) and link.after:
            began["after"] = link.after
        run.logger.time(self.loop.clock.step, began | ({"changes": self._accepted} if self._accepted else {}))
        if saved is None:
            warn_of_placeholders(self._options.config or {}, run.logger)
            counts = self.info.now["parameters"]
            inform(
                f"training on {run.runtime.device} until {run.experiment.until}; parameters: "
                f"{counts['trainable']:,} trainable, {counts['frozen']:,} frozen, {counts['non_zero']:,} non-zero"
            )
            if resting := sum(not module.training for module in run.model.modules()):
                inform(f"{resting} of the model's modules are in eval mode, and stay so in training")
            return
        going_on = f"forking {self._origin['run']}" if self._forking else f"resuming {self.info.name}"
        inform(f"{going_on} from step {saved.step}, until {run.experiment.until}")
        for change in self._accepted:
            inform(f"{'the fork has' if self._forking else 'accepted'} a change: {change}")
        if run.runtime.device.type == "cuda" and not torch.are_deterministic_algorithms_enabled():
            inform("on CUDA it will not be bit for bit the unbroken run; Compute(deterministic=True) makes it so")
        for change in differences(self.info.before, self.info.now):
            inform(f"{change}, which may change rounding")

    def save_first(self) -> None:
        """After `begin`: a new run's checkpoint of step 0."""
        if self._saved is None:
            self.loop.save()


def _dry_run(run: Run) -> None:
    reviews = [each.review for each in run.experiment.objectives.values()]
    dry_run(run.model, reviews, run.stream.readers[0], run.runtime, run.seed)
