"""Lets a tool take steps with a trainer, in memory, and gives the trainer back as it was."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from onward.base.clock import Clock
from onward.base.durations import Steps
from onward.base.errors import UsageError
from onward.base.keep import Keep
from onward.compute.distributed.world import current_world
from onward.compute.meta_model import allocate, initialise
from onward.hooks.energy import Energy
from onward.loop.loop import Loop
from onward.loop.start import FitOptions, begin, prepared
from onward.loop.state import TrainerState
from onward.loop.trainer import Trainer
from onward.tools.trainer_objects import ObjectSnapshot

NEVER = Steps(2**62)


@contextmanager
def sandboxed(trainer: Trainer, tool: str) -> Iterator[ObjectSnapshot]:
    """Undoes afterwards whatever is done to the trainer, or to anything that it reaches."""
    _refuse_if_busy(trainer, tool)
    allocate(trainer.model, "cpu")  # the meta device is the one thing that a model does not return to
    initialise(trainer.model, trainer._fit_state.seed_now(trainer))
    untouched = ObjectSnapshot(trainer)
    try:
        set_aside(trainer, tool)
        yield untouched
    finally:
        untouched.restore()


def set_aside(trainer: Trainer, tool: str) -> None:
    """Makes the trainer a tool's for good."""
    _refuse_if_busy(trainer, tool)
    trainer.hooks = [hook for hook in trainer.hooks if not isinstance(hook, Energy)]
    forget_fits(trainer)


def require_one_process(tool: str) -> None:
    if current_world().size > 1:
        raise UsageError(f"{tool} runs on one process; run it without torchrun or srun")


def _refuse_if_busy(trainer: Trainer, tool: str) -> None:
    require_one_process(tool)
    if trainer._fit_state.run is not None:
        raise UsageError(f"{tool} was called on a trainer that is fitting; call it before or after fit")


def forget_fits(trainer: Trainer) -> None:
    trainer._fit_state = TrainerState(declared=copy.deepcopy(trainer._fit_state.declared_settings(trainer)))


@contextmanager
def running(trainer: Trainer, options: FitOptions) -> Iterator[Loop]:
    """Gives a loop that is ready for its next step. It is neither validated, saved nor tested at the end."""
    with prepared(trainer, trainer._fit_state, options, attended=False) as (loop, restored), torch.enable_grad():
        begin(loop, restored, trainer._fit_state)
        loop.core.save_first()
        yield loop


def train_only(trainer: Trainer) -> None:
    """Makes a tool's loop go on for as long as it is asked to, and neither validate nor save."""
    trainer.until = trainer.save_every = NEVER
    trainer.keep = Keep()
    for validate in trainer.validations:
        validate.every, validate.before_training = NEVER, False


def take_step(steps: Iterator[Clock]) -> None:
    """Takes a step of a loop that only a signal can end."""
    if next(steps, None) is None:
        raise KeyboardInterrupt
