"""Brings a trainer's run to its first step, in three stages: `build`, `restore` and `begin`."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from torch.nn.parameter import is_lazy

from onward.base.assignable import fitting
from onward.base.batch_size import SizeWatch
from onward.base.errors import listed
from onward.base.seeding import derive, reseed
from onward.compute.compute import Runtime, timeout_seconds
from onward.compute.master_weights import narrow_trained, widen_trained
from onward.compute.meta_model import initialise
from onward.compute.signals import interactive
from onward.compute.training_mode import put_in_training_mode
from onward.core import start as core_start
from onward.core.core import Core
from onward.core.identity import Identity, structure_of
from onward.core.opening import Opened, Options, opened
from onward.core.rereading import RereadingFeeder
from onward.core.settings import Setting
from onward.core.start import Restored
from onward.data.feed import training_feeds
from onward.loop.checks import check_counters, check_intent, check_plan, claim_iterators, wall_time_causes
from onward.loop.experiment import Experiment
from onward.loop.extension import check_cycles, check_extension
from onward.loop.handle import RunHandle
from onward.loop.hook import BuiltinHook, Hooks, offered
from onward.loop.identity import data_marks, settings_of
from onward.loop.loop import Loop
from onward.loop.optimizer_checks import in_reach
from onward.loop.origin import Start, other_parent, other_start, start_checkpoint, warm_start
from onward.loop.state import TrainerState
from onward.loop.training import Overrides, Training
from onward.loop.undeclared import restore_undeclared, track
from onward.objects.watched import Root
from onward.runs.layout import REMEMBERED
from onward.runs.records import Change, StartedFrom, config_in
from onward.step.dry_run import dry_run
from onward.step.objective import optimizers_of
from onward.step.recompute import recomputing
from onward.step.tuning import tune


@dataclass(frozen=True)
class FitOptions(Options):
    """The arguments of `fit`."""

    start_from: Start | None = None
    strict: bool = True
    fork_from: str | os.PathLike[str] | None = None
    fork_step: int | None = None
    overrides: Overrides = field(default_factory=Overrides)


@contextmanager
def prepared(
    experiment: Experiment, state: TrainerState, options: FitOptions, *, attended: bool = True
) -> Iterator[tuple[Loop, Restored]]:
    """Gives a run with its weights in place. It has written nothing, and its hooks have not started, until `begin`."""
    timeout = timeout_seconds(experiment.compute.timeout)
    with opened(options, experiment.model, experiment.seed, timeout=timeout, attended=attended) as run:
        loop, identity = build(run, experiment, state, options, tests=attended)
        yield loop, restore(loop, identity, options)


def build(
    run: Opened, experiment: Experiment, state: TrainerState, options: FitOptions, *, tests: bool
) -> tuple[Loop, Identity]:
    """Puts the model on its device, and builds the core and the training around it."""
    model, overrides, objectives = experiment.model, options.overrides, experiment.objectives.values()
    if experiment.remembered.shape_model is not None:
        experiment.remembered.shape_model_for(run.checkpoint or start_checkpoint(options.start_from))
    optimizers = optimizers_of(experiment.objectives)
    if experiment.compute.precision:
        widen_trained(model, optimizers)
    elif narrow := narrow_trained(optimizers):
        run.logger.inform(
            f"the weights are updated in {narrow[0].dtype}, which loses small updates unless the optimizer makes up "
            "for that; with Compute(precision=...) they are updated in float32"
        )
    runtime = Runtime(experiment.compute, model, overrides.graphs)
    applied = run.closing.enter_context(ExitStack())
    applied.enter_context(runtime.applied())
    if experiment.compute.recompute:
        applied.enter_context(recomputing(model))
    reseed(derive(run.seed, "start"), runtime.generators)
    runtime.bring([objective.review for objective in objectives], optimizers)
    if not offered(experiment.hooks, "_sets_modes"):
        put_in_training_mode(model, optimizers, partial(in_reach, experiment, [Root.SCORING]), run.logger.inform)
    hooks = Hooks(experiment.hooks, experiment, run.logger.inform)
    hooks.bind()

    # What a recipe has put there may differ between processes, as today's date does.
    given, stored = run.world.broadcast((dict(experiment.remembered), run.folder.read(REMEMBERED)))
    experiment.remembered.update(given)
    experiment.remembered.recall(stored, run.before)
    watched = experiment.compute.timeout is not None
    feeder = RereadingFeeder(run, training_feeds(experiment.data), experiment.accumulate, watched=watched)
    if most := overrides.most_batches:
        for reader in feeder.stream.readers:
            reader.source.limit = min(reader.source.limit or most, most)
    timer = overrides.timer(runtime.device)
    core = Core(run, model, runtime, experiment, feeder, timer, stop_rules=overrides.stop_rules)
    training = Training(experiment, core, feeder.stream, hooks, overrides, tests=tests)
    if len(feeder.stream.readers) == 1:  # what one set shows of its batches does not hold for another
        for train_step in training.train_steps:
            train_step.losses.sizes = SizeWatch(feeder.stream.readers[0].stated_sizes())
    core.attach(training, track(experiment, core, feeder, training.validator))

    loop = Loop(core, training, applied)
    read_settings = partial(settings_of, training, feeder, run.seed, options.config)
    declared = state.declared_settings(experiment)
    settings = declared.read(read_settings())
    run.closing.enter_context(_lent_to_trainer(loop, state, read_settings))
    check_plan(training, core.clock, run)
    with core.undeclared.tracker.as_built():  # and before anything has read the data
        marks = declared.data.read(data_marks(training.feeds())) if run.on_disk else {}
    sampled, whole = ({split: mark.value[kind] for split, mark in marks.items()} for kind in (0, 1))
    return loop, Identity(settings, sampled, whole, structure_of(model))


@contextmanager
def _lent_to_trainer(loop: Loop, state: TrainerState, settings: Callable[[], dict[str, Setting]]) -> Iterator[None]:
    """Lets hooks reach the run through the trainer, whose settings are fixed meanwhile."""
    experiment = loop.training.experiment
    with fitting(experiment, *experiment.objectives.values()):
        state.run, state.seed = RunHandle(loop), loop.core.run.seed
        try:
            with loop.closing:
                loop.closing.callback(_leave, loop, state, settings)
                yield
        finally:
            state.run, state.clock = None, loop.clock


def _leave(loop: Loop, state: TrainerState, settings: Callable[[], dict[str, Setting]]) -> None:
    loop.training.close()
    declared = state.declared_settings(loop.training.experiment)
    declared.note_left(settings())
    if loop.core.run.on_disk and (loop.core.signals.reason is None or interactive()):  # or the process exits
        declared.data.note_left(data_marks(loop.training.feeds()))


def restore(loop: Loop, identity: Identity, options: FitOptions) -> Restored:
    """Gives the model its weights: the checkpoint's, those of `start_from`, or its own."""
    core, training, hooks = loop.core, loop.training, loop.training.hooks
    restored = core_start.restore(core, _with_origin(loop, identity, options))
    if _hooks_changed(restored):
        core.consensus.reason = None  # the rule that stopped the run may now be gone or laxer
    if restored.resumed is not None:
        validates = not core.settled and hooks.calls["after_validation"]
        for reader in training.stream.readers:
            if validates or (hooks.calls["before_pass"] and not reader.position.batch):  # those may yet steer the data
                reader.expected = None
        if any(
            change.setting == f"{reader.name}.data"
            for change in core.proof.accepted
            for reader in training.validator.readers()
        ):
            training.ranking.clear()  # the old scores are of other data
        check_counters(training, core.clock)
    elif options.start_from is not None:
        origin = warm_start(core, hooks, options.start_from, strict=options.strict)
        restored = Restored(replace(identity, started_from=origin))
    initialise(training.model, core.run.seed)
    if any(map(is_lazy, [*training.model.parameters(), *training.model.buffers()])):
        _dry_run(loop)
    return restored


def _hooks_changed(restored: Restored) -> bool:
    return restored.resumed is not None and any(name.startswith("hooks.") for name in restored.resumed.changed)


def _with_origin(loop: Loop, identity: Identity, options: FitOptions) -> Identity:
    """Adds where the run has come from, and what the trainer itself can tell to have changed."""
    core, before, saved = loop.core, loop.core.run.before, loop.core.run.checkpoint
    if before is None or saved is None or core.run.forking:
        return replace(identity, started_from=StartedFrom("", ""))
    started_from, changes = other_start(core, before, options.start_from)
    changes += other_parent(before, options.fork_from, options.fork_step)
    if core.run.on_disk and before.settings.keys() <= identity.settings.keys() | config_in(before.settings).keys():
        for name in [name for name in saved.hooks_with_state if name not in loop.training.hooks.named]:
            text = f"it had a hook {name!r} with a state, which is now gone (if it was renamed, set its `name`)"
            changes.append(Change(f"hooks.{name}", text))
    return replace(identity, started_from=started_from, changes=changes)


def begin(loop: Loop, restored: Restored, state: TrainerState) -> None:
    """Makes the last checks, starts the hooks, and has the core make the first writes."""
    core, training, experiment = loop.core, loop.training, loop.training.experiment
    check_intent(training, core)
    tuning = None
    if experiment.compute.tune:
        stored, trial = core.run.before.tuning if core.run.before else None, partial(_dry_run, loop)
        tuning = tune(training.model, training.optimizers, core.runtime, stored, trial=trial, inform=core.logger.inform)
    if restored.resumed is None or core.proof.accepted:
        training.validator.rehearse()
    _start_hooks(loop, restored)
    check_extension(training, core)
    check_cycles(training, core.clock)
    claim_iterators(training, state.spent)
    goes_on = core.run.on_disk and core.clock.step and not (core.ended or core.run.forking)
    if goes_on and (reason := experiment.remembered.inexact):
        core.run.inexact.append(reason)
    by_wall_time = next(wall_time_causes(training, core.clock, experiment.log_every), None)
    core_start.begin(core, restored, parameters=training.parameter_counts(), tuning=tuning, unrepeatable=by_wall_time)
    experiment.remembered.store(core.folder)
    training.capture.announce()


def _start_hooks(loop: Loop, restored: Restored) -> None:
    core, training = loop.core, loop.training
    reseed(derive(core.run.seed, "start"), core.runtime.generators)
    if training.recovery.rollback and training.recovery.anchor is None:
        training.recovery.anchor = core.clock.step
    training.hooks.start(loop.closing)
    for train_step in training.train_steps:
        train_step.weights.start()
    training.modes.train()
    loop.closing.callback(training.modes.eval)  # before the hooks close
    if flags := training.flags.start():
        core.logger.inform(f"restored the requires_grad and train/eval flags: {listed(flags, 3)}")
    training.stream.prepare()
    restore_undeclared(core, training.hooks)
    if _hooks_changed(restored) and not training.hooks.settled():
        training.ranking.clear()  # a dense best must not beat a new ramp


def leave_hooks_as_they_ended(loop: Loop) -> None:
    """Lets the rest of a finished run's script find what it found the first time: annealed values, hooks' states."""
    training, hooks = loop.training, loop.training.hooks
    hooks.seek(loop.clock)
    stateful = [hook for name, hook in hooks.named.items() if name in hooks.stored]
    hooks.start(loop.closing, only=[hook for hook in stateful if not isinstance(hook, BuiltinHook)])
    training.flags.start()
    for train_step in training.train_steps:
        train_step.weights.start()
    restore_undeclared(loop.core, hooks, started=False)


def _dry_run(loop: Loop) -> None:
    training = loop.training
    reviews = [objective.review for objective in training.experiment.objectives.values()]
    dry_run(training.model, reviews, training.stream.readers[0], training.runtime, loop.core.run.seed)
