"""Brings a trainer's run to its first step, in three steps: `build`, `restore` and `begin`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from torch.nn.parameter import is_lazy

from onward.base.assignable import fitting
from onward.base.errors import listed
from onward.base.seeding import derive, reseed
from onward.compute.compute import Runtime, timeout_seconds
from onward.compute.meta_model import initialise
from onward.compute.training_mode import put_in_training_mode
from onward.core import start as core_start
from onward.core.core import Core
from onward.core.opening import Opened, Options, opened
from onward.core.rereading import RereadingFeeder
from onward.core.settings import Setting
from onward.core.start import Restored
from onward.core.workload import Identity
from onward.data.feed import training_feeds
from onward.loop.checks import check_counters, check_plan, check_rates, claim_iterators, wall_time_causes
from onward.loop.experiment import Experiment
from onward.loop.handle import RunHandle
from onward.loop.hook import BuiltinHook, Hooks
from onward.loop.identity import fingerprints, settings_of
from onward.loop.load import Start, warm_start
from onward.loop.loop import Loop
from onward.loop.state import TrainerState
from onward.loop.training import Overrides, Training
from onward.loop.undeclared import restore_undeclared, track
from onward.runs.layout import REMEMBERED
from onward.step.dry_run import dry_run
from onward.step.tuning import tune


@dataclass(frozen=True)
class FitOptions(Options):
    """The arguments of `fit`."""

    start_from: Start | None = None
    strict: bool = True
    overrides: Overrides = field(default_factory=Overrides)


@contextmanager
def prepared(
    experiment: Experiment, state: TrainerState, options: FitOptions, *, attended: bool = True
) -> Iterator[tuple[Loop, Restored]]:
    """Gives a run with its weights in place. It has written nothing, and its hooks have not started, until `begin`."""
    timeout = timeout_seconds(experiment.compute.timeout)
    with opened(options, experiment.model, experiment.seed, timeout=timeout, attended=attended) as run:
        loop, identity = build(run, experiment, state, options)
        yield loop, restore(loop, identity, options)


def build(run: Opened, experiment: Experiment, state: TrainerState, options: FitOptions) -> tuple[Loop, Identity]:
    """Puts the model on its device, and builds the core and the training around it."""
    model, overrides, objectives = experiment.model, options.overrides, experiment.objectives.values()
    runtime = Runtime(experiment.compute, model, overrides.graphs)
    run.closing.enter_context(runtime.applied(run.logger.warn))
    reseed(derive(run.seed, "start"), runtime.generators)
    optimizers = [optimizer for objective in objectives for optimizer in objective.optimizers.values()]
    runtime.bring([objective.review for objective in objectives], optimizers)
    put_in_training_mode(model, optimizers, run.logger.inform)
    hooks = Hooks(experiment.hooks, experiment)
    hooks.bind()

    experiment.remembered.recall(run.world.broadcast(run.folder.read(REMEMBERED)), run.before)
    watched = experiment.compute.timeout is not None
    feeder = RereadingFeeder(run, training_feeds(experiment.data), experiment.accumulate, watched=watched)
    if most := overrides.most_batches:
        for reader in feeder.stream.readers:
            reader.source.limit = min(reader.source.limit or most, most)
    timer = overrides.timer(runtime.device)
    core = Core(run, model, runtime, experiment, feeder, timer, stop_rules=overrides.stop_rules)
    training = Training(experiment, core, feeder.stream, hooks, overrides)
    core.attach(training, track(experiment, core, feeder, training.validator))

    loop, read_settings = Loop(core, training), partial(settings_of, training, feeder, run.seed, options.config)
    settings = state.declared_settings(experiment).read(read_settings())
    run.closing.enter_context(_lent_to_trainer(loop, state, read_settings))
    check_plan(training, core.clock, run.logger)
    with core.undeclared.tracker.as_built():  # and before anything has read the data
        return loop, Identity(settings, fingerprints(training))


@contextmanager
def _lent_to_trainer(loop: Loop, state: TrainerState, settings: Callable[[], dict[str, Setting]]) -> Iterator[None]:
    """Lets hooks reach the run through the trainer, whose settings are fixed meanwhile."""
    experiment = loop.training.experiment
    with fitting(experiment, *experiment.objectives.values()):
        state.run, state.seed = RunHandle(loop), loop.core.run.seed
        try:
            yield
        finally:
            state.run, state.clock = None, loop.clock
            loop.training.close()
            state.declared_settings(experiment).note_left(settings())


def restore(loop: Loop, identity: Identity, options: FitOptions) -> Restored:
    """Gives the model its weights: the checkpoint's, those of `start_from`, or its own."""
    core, training, hooks = loop.core, loop.training, loop.training.hooks
    restored = core_start.restore(core, identity)
    if restored.resumed is not None:
        if not core.settled and hooks.calls["after_validation"]:  # which is yet to come, and may steer the data
            for reader in training.stream.readers:
                reader.expected = None
        for name, hook_state in hooks.stored.items():
            if hook_state and name not in hooks.named and not restored.accepted:
                core.logger.warn(f"the checkpoint has the state of a hook {name!r}, which this trainer lacks")
        check_counters(training, core.clock)
    elif options.start_from is not None:
        warm_start(core, hooks, options.start_from, strict=options.strict)
    initialise(training.model, core.run.seed)
    if any(map(is_lazy, [*training.model.parameters(), *training.model.buffers()])):
        _dry_run(loop)
    return restored


def begin(loop: Loop, restored: Restored, state: TrainerState) -> None:
    """Makes the last checks, starts the hooks, and has the core make the first writes."""
    core, training, experiment = loop.core, loop.training, loop.training.experiment
    tuning = None
    if experiment.compute.tune:
        stored, trial = core.run.before.tuning if core.run.before else None, partial(_dry_run, loop)
        tuning = tune(training.model, training.optimizers, core.runtime, stored, trial=trial, inform=core.logger.inform)
    if restored.resumed is None or restored.accepted:
        training.validator.rehearse()
    _start_hooks(loop, restored)
    claim_iterators(training, state.spent)
    by_wall_time = next(wall_time_causes(training, core.clock, experiment.log_every), None)
    core_start.begin(core, restored, parameters=training.parameter_counts(), tuning=tuning, unrepeatable=by_wall_time)
    experiment.remembered.store(core.folder)
    if not core.ended:
        check_rates(training, core.clock, core.logger)
    training.capture.announce()


def _start_hooks(loop: Loop, restored: Restored) -> None:
    core, training = loop.core, loop.training
    reseed(derive(core.run.seed, "start"), core.runtime.generators)
    if training.recovery.rollback and training.recovery.anchor is None:
        training.recovery.anchor = core.clock.step
    training.hooks.start(core.run.closing)
    for train_step in training.train_steps:
        train_step.weights.start()
    training.modes.train()
    core.run.closing.callback(training.modes.eval)  # before the hooks close
    if flags := training.flags.start():
        core.logger.inform(f"restored the requires_grad and train/eval flags: {listed(flags, 3)}")
    training.stream.prepare()
    restore_undeclared(core, training.hooks)
    if restored.resumed is not None and restored.resumed.hooks_changed and not training.hooks.settled():
        training.ranking.clear()  # a dense best must not beat a new ramp


def leave_hooks_as_they_ended(loop: Loop) -> None:
    """Lets the rest of a finished run's script find what it found the first time: annealed values, hooks' states."""
    training, hooks = loop.training, loop.training.hooks
    hooks.seek(loop.clock)
    stateful = [hook for name, hook in hooks.named.items() if name in hooks.stored]
    hooks.start(loop.core.run.closing, only=[hook for hook in stateful if not isinstance(hook, BuiltinHook)])
    training.flags.start()
    for train_step in training.train_steps:
        train_step.weights.start()
    restore_undeclared(loop.core, hooks, started=False)


def _dry_run(loop: Loop) -> None:
    training = loop.training
    reviews = [objective.review for objective in training.experiment.objectives.values()]
    dry_run(training.model, reviews, training.stream.readers[0], training.runtime, loop.core.run.seed)
