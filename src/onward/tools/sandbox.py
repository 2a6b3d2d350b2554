"""Lets a tool take steps with a trainer, in memory, and gives the trainer back as it was."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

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
from onward.objects.experiment import ExperimentObjects
from onward.objects.snapshot import Snapshot
from onward.objects.user_code import UserCode
from onward.objects.walker import Roots

NEVER = Steps(2**62)


class ObjectWalker(ExperimentObjects):
    """The objects of one trainer. Whoever has written its reviews and hooks is the user."""

    def __init__(self, trainer: Trainer) -> None:
        reviews = [objective.review for objective in trainer.objectives.values()]
        super().__init__(trainer, UserCode([*reviews, *trainer.hooks]))
        self._trainer = trainer

    def roots(self) -> tuple[Roots, Roots]:
        trainer = self._trainer
        training: list[tuple[str, Any]] = [("model", trainer.model)]
        training += [(f"model.{name}", value) for name, value in trainer.model.state_dict(keep_vars=True).items()]
        training += [(f"hooks.{hook.name}", hook) for hook in trainer.hooks]
        for name, objective in trainer.objectives.items():
            prefix = name and name + "."
            training += [(prefix + "review", objective.review), (prefix + "optimizer", objective.optimizer)]
            training += [(prefix + "objective", objective)]
        data: list[tuple[str, Any]] = [
            ("data", trainer.data),
            ("validate", trainer.validations),
            ("test", trainer.test),
        ]
        data += [(f"trainer.{name}", value) for name, value in vars(trainer).items() if name[0] != "_"]
        return training, data


class ObjectSnapshot(Snapshot):
    """A snapshot of a trainer, and of everything that it reaches."""

    def __init__(self, trainer: Trainer, earlier: Snapshot | None = None) -> None:
        super().__init__(ObjectWalker(trainer), earlier)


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


def wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def take_step(steps: Iterator[Clock]) -> None:
    """Takes a step of a loop that only a signal can end."""
    if next(steps, None) is None:
        raise KeyboardInterrupt
