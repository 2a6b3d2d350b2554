"""What a trainer knows beside its settings: the run in progress, and how the last one ended."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import torch

from onward.base.clock import Clock
from onward.base.ranking import Best
from onward.compute.distributed.world import current_world
from onward.core.declared import Declared, declared_for
from onward.loop.experiment import Experiment
from onward.loop.handle import RunHandle
from onward.runs.folder import RunFolder
from onward.runs.records import RunInfo


@dataclass
class TrainerState:
    """What lasts from one call of `fit` to the next.

    Attributes:
        run: The run in progress.
        clock: As the last fit left it.
        folder: Where that ran.
        restored: The run that a tool has rebuilt the trainer from.
        is_current: Whether it left the model and the optimizers as its last checkpoint has them.
        memory: The run that goes on whenever `fit` is given no folder.
        spent: The iterators that any fit has read from.
        declared: A tool's own copy, in place of the record that goes with the optimizer.
    """

    run: RunHandle | None = None
    clock: Clock | None = None
    seed: int | None = None
    best: Best | None = None
    folder: RunFolder | None = None
    restored: RunInfo | None = None
    is_current: bool = False
    memory: RunFolder = field(default_factory=RunFolder)
    spent: list[object] = field(default_factory=list)
    declared: Declared | None = None

    def declared_settings(self, experiment: Experiment) -> Declared:
        first_objective = next(iter(experiment.objectives.values()))
        return self.declared or declared_for(next(iter(first_objective.optimizers.values())))

    def clock_now(self, experiment: Experiment) -> Clock:
        if self.run is not None:
            return self.run.clock
        return self.clock or Clock(horizon=experiment.until)

    def evaluating(self) -> AbstractContextManager[None]:
        """Puts the weights as they are scored. Outside a run they are so already."""
        return nullcontext() if self.run is None else self.run.evaluating()

    def seed_now(self, experiment: Experiment) -> int:
        """Gives the seed for evaluating and predicting: the user's, the last fit's, or the one that a fit takes."""
        for seed in (experiment.seed, self.seed):
            if seed is not None:
                return seed
        return current_world().broadcast(torch.initial_seed())
