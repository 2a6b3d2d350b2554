"""The Python objects that a trainer can reach, for the tools that look into them or put them back."""

from typing import Any

from onward.loop.trainer import Trainer
from onward.objects.experiment import ExperimentObjects
from onward.objects.snapshot import Snapshot
from onward.objects.user_code import UserCode
from onward.objects.walker import Roots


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
