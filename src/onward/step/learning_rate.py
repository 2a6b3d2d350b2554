"""An optimizer's learning rates: `lr = the group's base x schedule x back-off factor`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, LRScheduler, OneCycleLR, ReduceLROnPlateau

from onward.base.clock import Clock
from onward.base.durations import Duration, Steps
from onward.base.errors import UsageError
from onward.base.schedules import Curve
from onward.step.objective import AnySchedule, Stepped


class LearningRates:
    """Sets the rates, anew from the bases each time so that the product never compounds.

    A torch scheduler, a checkpoint and the user after `fit` all see the bases.

    Attributes:
        factor: What back-offs have cut the rates to.
        scale: What the optimizer's rates are now, over their bases.
        schedule: The schedule, if it is a function of the clock.
        scheduler: The schedule, if it is a torch scheduler.
        scheduler_every: When that is stepped. None for a plateau rule, which follows validations.
        guessed_interval: Whether the user has left open when a scheduler is to be stepped.
    """

    def __init__(self, optimizer: Optimizer, schedule: AnySchedule | None, name: str) -> None:
        self.optimizer, self._name = optimizer, name
        self.factor = self.scale = 1.0
        self.schedule: Curve | None = None
        self.scheduler: LRScheduler | None = None
        self.scheduler_every: Duration | None = None
        self.guessed_interval = False
        if isinstance(schedule, Stepped):
            self.scheduler, self.scheduler_every = schedule.scheduler, schedule.every
        elif isinstance(schedule, LRScheduler):
            self.scheduler = schedule
            self.scheduler_every = None if isinstance(schedule, ReduceLROnPlateau) else Steps(1)
            self.guessed_interval = not _has_own_interval(schedule)
        else:
            self.schedule = schedule
        self._bases: list[float] = []
        self._written: list[float] = []

    @property
    def follows_score(self) -> bool:
        return self.scheduler is not None and self.scheduler_every is None

    def _rated_groups(self) -> list[dict[str, Any]]:
        return [group for group in self.optimizer.param_groups if group.get("lr") is not None]

    def set(self, clock: Clock) -> None:
        scale = self.factor if self.schedule is None else self.factor * float(self.schedule(clock))
        if scale != 1 or self.scale != 1:
            if not 0 <= scale < float("inf"):
                raise UsageError(f"the schedule gave the factor {scale} at step {clock.step}; it must be 0 or more")
            self.rescale(scale)

    def rescale(self, scale: float) -> None:
        groups = self._rated_groups()
        bases = [float(group["lr"]) for group in groups]
        if self.scale != 1:
            for index, base in enumerate(self._bases[: len(groups)]):
                # A rate that is not the one written last was set by the user, who has the last word.
                untouched = bases[index] == self._written[index] or not self.scale
                bases[index] = base if untouched else bases[index] / self.scale
        for group, base in zip(groups, bases, strict=True):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(base * scale)
            else:
                group["lr"] = base * scale
        self.scale, self._bases = scale, bases
        self._written = [float(group["lr"]) for group in groups]

    def release(self) -> None:
        """Puts the base rates back into the optimizer."""
        if self.scale != 1:
            self.rescale(1.0)

    @contextmanager
    def released(self) -> Iterator[None]:
        scale = self.scale
        self.release()
        try:
            yield
        finally:
            if scale != 1:
                self.rescale(scale)

    def logged(self) -> dict[str, float]:
        """Gives the rates in force, under the names that they are logged by. A group's may be empty."""
        groups = self.optimizer.param_groups
        if len(groups) == 1 and type(groups[0].get("lr")) is float:
            return {self._name: groups[0]["lr"]}
        return {
            f"{self._name}/{group.get('name', index) if len(groups) > 1 else ''}".removesuffix("/"): float(group["lr"])
            for index, group in enumerate(self._rated_groups())
        }

    def highest_base(self) -> float:
        with self.released():
            return max((float(group["lr"]) for group in self._rated_groups()), default=0.0)

    def highest(self, clock: Clock) -> float:
        """Gives the highest rate that the next update would use."""
        return self.highest_base() * self.factor * (1.0 if self.schedule is None else float(self.schedule(clock)))

    def step_scheduler(self, *score: float) -> None:
        if self.scheduler is not None:
            with self.released():
                self.scheduler.step(*score)  # type: ignore[arg-type]


def _has_own_interval(scheduler: LRScheduler) -> bool:
    """Tells whether it is documented for one interval alone, as are those that transformers makes for each step."""
    functions = [getattr(function, "func", function) for function in getattr(scheduler, "lr_lambdas", ())]
    makers = {getattr(function, "__module__", None) for function in functions}
    is_hugging_faces = bool(makers) and makers <= {"transformers.optimization", "diffusers.optimization"}
    return is_hugging_faces or isinstance(scheduler, OneCycleLR | CyclicLR | ReduceLROnPlateau)
