"""One call of `fit`: start the run, take its steps, and finish or pause it."""

import shlex
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import torch

from onward.base.errors import NonFiniteError
from onward.base.warned import keeping, kept_with
from onward.compute.signals import Interrupted, interactive
from onward.core.core import Core
from onward.core.ending import guarded, pause
from onward.core.proof import Again
from onward.core.settings import ChangedSettingsError
from onward.core.start import Restored, is_finished, prove
from onward.loop.checks import is_recipe, planned_length
from onward.loop.ending import Result, finish, inexact_of, recall
from onward.loop.experiment import Experiment
from onward.loop.loop import Loop
from onward.loop.start import FitOptions, begin, leave_hooks_as_they_ended, prepared
from onward.loop.state import TrainerState


def _take_all_steps(loop: Loop) -> None:
    deque(loop.stages(), maxlen=0)


def fit(
    experiment: Experiment, state: TrainerState, options: FitOptions, drive: Callable[[Loop], None] = _take_all_steps
) -> Result:
    """Trains to the end or to a pause. `drive` takes the steps."""
    with keeping(kept_with(experiment)), prepared(experiment, state, options) as (loop, restored):
        as_found = loop.core.undeclared.remember()
        try:
            return _recall(loop, restored) or _train(loop, restored, state, drive)
        except Again as again:
            first_reading = again.reading
    as_found()
    return fit(experiment, state, replace(options, again=True, first_reading=first_reading, current=False), drive)


def _recall(loop: Loop, restored: Restored) -> Result | None:
    """Gives the result of a run that is finished already, once that has proved to be this trainer's."""
    core, info = loop.core, loop.core.run.before
    if info is None or info.outcome is None or not is_finished(core) or core.run.options.again:
        return None
    if loop.training.test is not None and info.outcome.test is None:
        return None
    leave_hooks_as_they_ended(loop)
    try:
        prove(core, restored)
    except ChangedSettingsError:
        if not loop.training.hooks.all:
            raise
        raise Again from None  # the difference may be for a hook to make, and not all of them have started
    if core.proof.accepted:
        raise Again
    core.logger.describe(info)
    return recall(loop, info)


def _train(loop: Loop, restored: Restored, state: TrainerState, drive: Callable[[Loop], None]) -> Result:
    core, training = loop.core, loop.training
    begin(loop, restored, state)
    readers = (*training.stream.readers, *training.validator.readers())
    workers = any(getattr(reader.feed.data, "num_workers", 0) for reader in readers)
    with guarded(core, loader_workers=workers), _pointing_to_replay(core):
        core.save_first()
        core.logger.console.start_bar(core.clock, planned_length(training))
        with torch.enable_grad():
            drive(loop)
            ready = core.save_last()
        core.logger.console.close_bar()
        if ready:
            core.feeder.close()
            with suppress(Interrupted):
                return finish(loop)
    pause(core)
    with suppress(Exception):  # the run is saved, and the next start can do without
        loop.leave_witness()
    history = core.logger.history() if interactive() else ()
    return Result(
        core.clock.step, core.clock.epoch, "interrupted", training.ranking.best, None, inexact_of(core), history
    )


@contextmanager
def _pointing_to_replay(core: Core) -> Iterator[None]:
    """Adds the command that finds the cause to the message of a non-finite step."""
    try:
        yield
    except NonFiniteError as error:
        if error.step and core.run.on_disk and core.world.size == 1:
            folder, step = core.folder.name, error.step
            if is_recipe(core):
                command = f"onward replay {shlex.quote(folder)} --step {step} --out replay-{step} --debug"
            else:
                command = f"print(onward.replay({folder!r}, {step}, trainer=trainer, debug=True))"
            error.args = (f"{error}. To find the cause: {command}",)
        raise
