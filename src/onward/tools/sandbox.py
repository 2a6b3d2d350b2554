"""Lets a tool take steps with a trainer, in memory, and gives the trainer back as it was."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from onward.compute.distributed.world import current_world
from onward.core.clock import Clock
from onward.core.durations import Steps
from onward.core.errors import UsageError
from onward.hooks.energy import Energy
from onward.loop.loop import Run
from onward.loop.past import Past
from onward.loop.start import Request, opened
from onward.loop.trainer import Trainer
from onward.tools.object_snapshot import ObjectSnapshot

NEVER = Steps(2**62)


@contextmanager
def sandboxed(trainer: Trainer, tool: str) -> Iterator[ObjectSnapshot]:
    """Whatever is done to the trainer, or to anything that it reaches, is undone afterwards."""
    _refuse_if_busy(trainer, tool)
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
    if trainer._run is not None:
        raise UsageError(f"{tool} was called on a trainer that is fitting; call it before or after fit")


def forget_fits(trainer: Trainer) -> None:
    trainer._past = Past(copy.deepcopy(trainer._past.declared), Clock(horizon=trainer.until))


@contextmanager
def running(trainer: Trainer, request: Request) -> Iterator[Run]:
    """A run that is ready for its next step. It is neither validated, saved nor tested at the end."""
    with opened(trainer, request) as opening, torch.enable_grad():
        opening.begin()
        if opening.saved is None:
            opening.run.state.commit()
        yield opening.run
