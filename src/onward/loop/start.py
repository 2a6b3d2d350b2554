"""Brings a run to its first step: new, warm-started or resumed. Nothing is written until all has been checked."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from onward.compute.compute import Runtime
from onward.compute.distributed.world import World, current_world
from onward.compute.signals import Signals
from onward.compute.weights import wholly_in_eval
from onward.core.describe import to_yaml
from onward.core.durations import duration
from onward.core.errors import StoreError, UsageError
from onward.core.seeding import derive, preserved_randomness, reseed
from onward.data.iterated import ReplaySource
from onward.loop.checks import check_plan, check_rates
from onward.loop.first_weights import Start, materialise, warm_start
from onward.loop.hook import BuiltinHook, Hook
from onward.loop.loop import Run
from onward.loop.resume import Handover, batches_per_step, resume
from onward.loop.settings import settings_of
from onward.step.tuning import tune
from onward.store.checkpoint_store import AnyCheckpoint
from onward.store.environment import differences
from onward.store.folder import Folder, MemoryFolder, RunFolder
from onward.store.run_info import RunInfo
from onward.writers.lines import parse_lines
from onward.writers.logger import METRICS, RunLogger
from onward.writers.writer import Writer

if TYPE_CHECKING:
    from onward.loop.trainer import Trainer


@dataclass(frozen=True)
class Request:
    """The arguments of `fit`.

    Attributes:
        current: The model and the optimizers are those of the folder's last checkpoint, or edited since.
        loop: Makes the `Run`. A tool that takes its steps in another way gives a subclass.
    """

    folder: Folder
    writers: Sequence[Writer] = ()
    progress: bool = False
    start_from: Start | None = None
    accept_changes: bool = False
    config: Mapping[str, Any] | None = None
    current: bool = False
    loop: Callable[..., Run] = Run


@contextmanager
def opened(trainer: Trainer, request: Request) -> Iterator[Opening]:
    """Holds the signals, the folder's lock and torch's switches, and closes the hooks and the run afterwards."""
    signals, world = Signals(), current_world()
    with signals.installed(), ExitStack() as lock, ExitStack() as stack, world.failing_together():
        signals.share_with(world)
        yield Opening(trainer, request, signals, world, lock, stack)


class Opening:
    """A run with its weights in place. It has written nothing, and its hooks have not started, until `begin`.

    Attributes:
        saved: The checkpoint that it goes on from, or None for a new run.
    """

    def __init__(
        self, trainer: Trainer, request: Request, signals: Signals, world: World, lock: ExitStack, stack: ExitStack
    ) -> None:
        self._request, self._lock, self._stack = request, lock, stack
        folder = request.folder
        if not world.is_main and isinstance(folder, RunFolder):
            folder = MemoryFolder(folder.checkpoints)
        self._locked = folder.read_info() is not None
        if self._locked:
            lock.enter_context(folder.locked())
        before, self.saved, seed = _found_in(folder, world, trainer.seed)

        runtime = Runtime(trainer.compute, trainer.model)
        stack.enter_context(runtime.applied())
        stack.enter_context(preserved_randomness(runtime.generators))
        reseed(derive(seed, "start"), runtime.generators)
        logger = RunLogger(folder, request.writers, request.progress, silent=not world.is_main)
        stack.callback(logger.close)
        if wholly_in_eval(trainer.model):
            trainer.model.train()
            if not all(parameter.requires_grad for parameter in trainer.model.parameters()):
                logger.inform("the model was wholly in eval mode, and is switched to training, its frozen parts too")
        horizon = duration(before.get("horizon", trainer.until))
        self.run = run = request.loop(trainer, runtime, folder, logger, signals, seed, horizon)
        run.stream.batches = batches_per_step(run, before.get("settings", {}), request.accept_changes)
        run.state.settings = trainer._past.declared.read(settings_of(run, request.config))
        trainer._run, trainer._past.seed = run, seed
        stack.callback(self._let_go)

        check_plan(run)
        self.info = RunInfo(run, request.folder.name, before)
        if self.saved is not None:
            self._handover = resume(
                run, self.saved, self.info, accept_changes=request.accept_changes, current=request.current
            )
        else:
            self._handover = Handover({} if request.start_from is None else warm_start(run, request.start_from))
        materialise(run)

    def _let_go(self) -> None:
        run, trainer = self.run, self.run.trainer
        trainer._run, trainer._past.clock = None, run.clock
        run.close()
        trainer._past.declared.left = settings_of(run, self._request.config)

    @property
    def finished(self) -> bool:
        """Whether the folder holds all that this trainer would do."""
        before, run = self.info.before, self.run
        if self.saved is None or before["status"] != "finished" or before["result"]["step"] != self.saved.step:
            return False
        untested = run.trainer.test is not None and before["result"]["test"] is None
        return run.ended and not self._handover.accepted and not untested

    def leave_hooks_as_they_ended(self) -> None:
        """The rest of the script must find what it found the first time: annealed values, and its hooks' states."""
        run, states = self.run, self._handover.hook_states
        for method in run.hooks.methods:
            method.seek(run.trainer, run.clock)
        own = {
            name: hook for name, hook in run.hooks.named.items() if name in states and not isinstance(hook, BuiltinHook)
        }
        self._start(own.values())
        run.hooks.load_state_dict({name: states[name] for name in own})
        run.state.switches.start()

    def begin(self) -> None:
        """The last checks, and then the first writes."""
        run, new = self.run, self.saved is None
        tuning = tune(run, self.info.before.get("tuning")) if run.trainer.compute.tune else None
        if new or self._handover.accepted:
            run.validator.rehearse()
        self._start_hooks()
        if new:
            run.state.begin()
        _claim_iterators(run)
        run.world.barrier()  # whatever any process refuses is refused before this
        self._take_folder(tuning)
        run.world.barrier()  # the others write into the folder only once it is tidy
        check_rates(run)
        run.timer.restart(self.saved.about["seconds"] if self.saved else 0.0)
        self._announce()

    def _start(self, hooks: Iterable[Hook]) -> None:
        for hook in hooks:
            if start := getattr(hook, "start", None):
                start(self.run.trainer)
            if close := getattr(hook, "close", None):
                self._stack.callback(close, self.run.trainer)

    def _start_hooks(self) -> None:
        run, handover = self.run, self._handover
        reseed(derive(run.seed, "start"), run.runtime.generators)
        if run.recovery.rollback and run.recovery.anchor is None:
            run.recovery.anchor = run.clock.step
        self._start(run.hooks.all)
        run.hooks.load_state_dict(handover.hook_states)
        handover.hook_states.clear()  # an average's is as large as the model
        if switched := run.state.switches.start():
            run.logger.inform(
                f"set again as the run had left it: {', '.join(switched[:3])}{', ...' * (len(switched) > 3)}"
            )
        run.stream.prepare()
        changed = any(name.startswith("hooks.") for name in handover.overruled)
        if changed and not all(hook.settled() for hook in run.hooks.methods):
            run.validator.ranking.clear()  # a dense best must not beat a new ramp

    def _take_folder(self, tuning: Mapping[str, Any] | None) -> None:
        run, saved, folder = self.run, self.saved, self.run.folder
        if not self._locked:
            self._lock.enter_context(folder.locked())
            if folder.read("run.json"):  # anything else there is from this run's own hooks
                raise UsageError(f"another trainer has just begun a run in {folder.name}")
        self.info.begin(tuning)
        if self._request.config is not None:
            folder.write("config.yaml", to_yaml(self._request.config))
        run.logger.open(saved.step if saved else None, saved.about["metrics_bytes"] if saved else 0)
        if run.world.is_main:
            for note in folder.checkpoints.tidy():
                run.logger.warn(f"{note}, and the run goes on from step {run.clock.step}")
            folder.checkpoints.prune()

    def _announce(self) -> None:
        run, accepted, inform = self.run, self._handover.accepted, self.run.logger.inform
        seconds = round(run.timer.seconds(), 3)
        began = {"event": "resume" if self.saved else "start", "processes": run.world.size, "seconds": seconds}
        run.logger.time(run.clock.step, began | ({"changes": accepted} if accepted else {}))
        if self.saved is None:
            counts = self.info.now["parameters"]
            inform(
                f"training on {run.runtime.device} until {run.trainer.until}; parameters: "
                f"{counts['trainable']:,} trainable, {counts['frozen']:,} frozen, {counts['non_zero']:,} non-zero"
            )
            if resting := sum(not module.training for module in run.model.modules()):
                inform(f"{resting} of the model's modules are in eval mode, and stay so in training")
            return
        inform(f"resuming {self.info.name} from step {self.saved.step}, until {run.trainer.until}")
        for change in accepted:
            inform(f"accepted a change: {change}")
        for change in differences(self.info.before, self.info.now):
            inform(f"{change}, which may change rounding")


def _found_in(folder: Folder, world: World, seed: int | None) -> tuple[dict[str, Any], AnyCheckpoint | None, int]:
    """Rank 0's run.json, newest checkpoint and seed. A run that never saved has only its seed to stay true to."""
    info = folder.read_info() or {}
    saved = folder.checkpoints.newest() if info else None
    if info and saved is None and any(line["step"] for line in parse_lines(folder.read(METRICS))):
        raise StoreError(f"the run in {folder.name} has lost its checkpoints; put them back, or use another folder")
    chosen: int = info.get("seed", torch.initial_seed()) if seed is None else seed
    info, step, chosen = world.broadcast((info, saved.step if saved else None, chosen))
    if step is None:
        return {}, None, chosen
    return info, saved or folder.checkpoints.open(step), chosen


def _claim_iterators(run: Run) -> None:
    """Replaying an iterator that is under way already would drop batches."""
    for reader in run.stream.readers:
        if isinstance(reader.source, ReplaySource) and reader.source.one_shot:
            if any(reader.feed.data is each for each in run.trainer._past.spent):
                raise UsageError(
                    f"the {reader.name} data is a generator that an earlier fit has read from; "
                    "give the generator function itself, or a new generator"
                )
            run.trainer._past.spent.append(reader.feed.data)
