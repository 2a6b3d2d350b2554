"""Finds out in a few steps whether `Compute(capture=True)` would work, and on CUDA what it would gain."""

import statistics
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from time import perf_counter

from onward.base.errors import OnwardWarning, UsageError
from onward.compute.compute import Runtime
from onward.compute.graphs import BY_DEVICE, NoGraphs
from onward.loop.checks import planned_steps
from onward.loop.start import FitOptions
from onward.loop.trainer import Trainer
from onward.loop.training import Overrides
from onward.runs.folder import RunFolder
from onward.tools.sandbox import running, take_step, train_only, wait_for

_STEPS = 12  # enough to tell a value that keeps changing
_PAYS_FROM = 1.1


@dataclass(frozen=True)
class CaptureTrial:
    """The outcome of a trial, which prints as a sentence.

    Attributes:
        obstacles: What kept steps from being captured.
        speed_up: The time of an ordinary step over that of a replayed one, if the device has replayed any.
    """

    obstacles: tuple[str, ...]
    speed_up: float | None

    @property
    def verdict(self) -> str:
        if self.speed_up is not None:
            outcome = "would pay" if self.speed_up >= _PAYS_FROM else "would work, but not pay"
            return f"capture=True {outcome}: replayed steps ran {self.speed_up:.1f} times as fast"
        if self.obstacles:
            return "capture=True would not work"
        return "nothing was found that would keep capture=True from working; only a GPU can tell what it gains"

    def __str__(self) -> str:
        return "; ".join([self.verdict, *self.obstacles])


def try_capture(trainer: Trainer, reset: Callable[[], None]) -> CaptureTrial:
    """Takes a few steps with `capture`, and on CUDA without it too. `reset` returns the trainer to its start."""
    reset()
    has_graphs = Runtime(trainer.compute, trainer.model).device.type in BY_DEVICE
    try:
        seconds, obstacles = _take_steps(trainer, capture=True, has_graphs=has_graphs)
    except UsageError as refusal:  # the same trainer has just run without it
        return CaptureTrial((str(refusal),), None)
    if not seconds:
        return CaptureTrial(obstacles, None)
    reset()
    ordinary, _ = _take_steps(trainer, capture=False, has_graphs=has_graphs)
    return CaptureTrial(obstacles, statistics.median(ordinary) / statistics.median(seconds))


def _take_steps(trainer: Trainer, *, capture: bool, has_graphs: bool) -> tuple[list[float], tuple[str, ...]]:
    """Gives the seconds of the steps, under `capture` of the replayed ones alone, and the obstacles."""
    trainer.compute = replace(trainer.compute, capture=capture)
    options = FitOptions(RunFolder(), overrides=Overrides(stop_rules=False, graphs=None if has_graphs else NoGraphs))
    seconds = []
    with warnings.catch_warnings(action="ignore", category=OnwardWarning), running(trainer, options) as loop:
        steps = min(planned_steps(loop.training) or _STEPS, _STEPS)
        counts, device = loop.training.capture, loop.training.runtime.device
        train_only(trainer)
        clocks = loop.steps()
        for _ in range(steps):
            began, replayed = perf_counter(), counts.replayed
            take_step(clocks)
            wait_for(device)
            if counts.replayed > replayed or not capture:
                seconds.append(perf_counter() - began)
        return seconds, tuple(counts.obstacles)
