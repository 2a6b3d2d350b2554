"""One call of `fit`: start the run, take its steps, and finish or pause it."""

import shlex
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch

from onward.base.errors import NonFiniteError
from onward.compute.signals import Interrupted, interactive
from onward.core.core import Core
from onward.core.ending import guarded, pause
from onward.core.start import Restored, is_finished
from onward.loop.checks import planned_length
from onward.loop.ending import Result, finish, recall
from onward.loop.experiment import Experiment, plan_for
from onward.loop.loop import Loop
from onward.loop.start import FitOptions, begin, leave_hooks_as_they_ended, prepared
from onward.loop.state import TrainerState


def _take_all_steps(loop: Loop) -> None:
    deque(loop.stages(), maxlen=0)


def fit(
    experiment: Experiment, state: TrainerState, options: FitOptions, drive: Callable[[Loop], None] = _take_all_steps
) -> Result:
    """Trains to the end or to a pause. `drive` takes the steps."""
    with prepared(experiment, state, options) as (loop, restored):
        info = loop.core.run.before
        untested = experiment.test is not None and info and info.outcome and info.outcome.test is None
        if info is None or untested or not is_finished(loop.core, restored):
            return _train(loop, restored, state, drive)
        loop.core.logger.describe(info)
        leave_hooks_as_they_ended(loop)
        return recall(loop, info)


def _train(loop: Loop, restored: Restored, state: TrainerState, drive: Callable[[Loop], None]) -> Result:
    core, training, experiment = loop.core, loop.training, loop.training.experiment
    test = None if experiment.test is None else training.evaluator(plan_for(experiment, experiment.test), "test")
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
        core.feeder.close()
        if ready:
            with suppress(Interrupted):
                return finish(loop, test)
    pause(core)
    history = core.logger.history() if interactive() else ()
    return Result(core.clock.step, core.clock.epoch, "interrupted", training.ranking.best, None, history)


@contextmanager
def _pointing_to_replay(core: Core) -> Iterator[None]:
    """Adds the command that finds the cause to the message of a non-finite step."""
    try:
        yield
    except NonFiniteError as error:
        if error.step and core.run.on_disk and core.world.size == 1:
            folder, step = core.folder.name, error.step
            if "recipe" in (core.run.options.config or {}):
                command = f"onward replay {shlex.quote(folder)} --step {step} --out replay-{step} --debug"
            else:
                command = f"print(onward.replay({folder!r}, {step}, trainer=trainer, debug=True))"
            error.args = (f"{error}. To find the cause: {command}",)
        raise
