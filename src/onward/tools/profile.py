"""Takes a few steps of the real loop in memory: first by the clock alone, then under torch's profiler."""

import math
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch
from torch.profiler import ProfilerActivity
from torch.utils.data import DataLoader

from onward.base.clock import Clock
from onward.base.errors import UsageError, whole_number
from onward.compute.cores import usable_cores
from onward.loop.checks import planned_steps
from onward.loop.loop import Loop
from onward.loop.start import FitOptions
from onward.loop.trainer import Trainer
from onward.loop.training import Overrides, Training
from onward.metrics.timer import Timer
from onward.runs.atomic import writing
from onward.runs.folder import RunFolder
from onward.runs.outputs import Output
from onward.tools.capture_trial import try_capture
from onward.tools.profile_report import Operator, Profile, Setup
from onward.tools.sandbox import ObjectSnapshot, forget_fits, running, set_aside, take_step, train_only, wait_for

_WARM_UP, _TRACED = 3, 5
_TIMED, _SECONDS = 50, 10.0  # unless a number of steps is given, whichever comes first


def profile(
    trainer: Trainer, trace: str | os.PathLike[str], *, steps: int | None = None, overwrite: bool = False
) -> Profile:
    """Times `steps` steps and writes a Chrome trace of a few more. It uses the trainer up."""
    trace = Path(trace)
    if steps is not None:
        whole_number("the number of timed steps", steps)
    if trace.suffix != ".json" or trace.is_dir():
        raise UsageError(f"the trace is a JSON file; give a file name that ends in .json, not {trace}")
    output = Output(trace, overwrite=overwrite)
    with writing(trace):
        output.path.parent.mkdir(parents=True, exist_ok=True)
    set_aside(trainer, "profile")
    start = ObjectSnapshot(trainer)
    timed = _profile(trainer, trace, output, steps)
    if start.iterators:  # they cannot be read again
        return timed

    def reset() -> None:
        start.restore()
        forget_fits(trainer)

    return replace(timed, capture=str(try_capture(trainer, reset)))


def _profile(trainer: Trainer, trace: Path, output: Output, steps: int | None) -> Profile:
    with running(trainer, FitOptions(RunFolder(), overrides=Overrides(_Stopwatch, stop_rules=False))) as loop:
        planned = planned_steps(loop.training) or sys.maxsize  # a torch scheduler may refuse to go past the end
        if planned < 3:
            raise UsageError(f"a profile needs at least 3 steps, but the run has {planned}; raise its limit")
        train_only(trainer)
        clocks = loop.steps()
        warm_up, traced = min(_WARM_UP, planned // 3), min(_TRACED, planned // 3)
        for _ in range(warm_up):
            take_step(clocks)
        most = min(steps or _TIMED, planned - warm_up - traced)
        timed, phases = cast(_Stopwatch, loop.core.timer).time(clocks, most, math.inf if steps else _SECONDS)
        return Profile(timed, phases, _trace(loop, clocks, traced, output), _setup(loop.training), trace, traced)


class _Stopwatch(Timer):
    """Waits for the device at the end of each phase that it times, so that each gets its own kernels' time."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._totals: defaultdict[str, float] | None = None

    def lap(self, phase: str) -> None:
        if self._totals is None:
            super().lap(phase)
            return
        wait_for(self._device)
        before = self._mark
        super().lap(phase)
        self._totals[phase] += self._mark - before

    def time(self, clocks: Iterator[Clock], most: int, seconds: float) -> tuple[int, dict[str, float]]:
        """Takes steps, and gives their number and the seconds a step of each phase."""
        wait_for(self._device)
        self.lap("other")
        totals = self._totals = defaultdict(float)
        steps, deadline = 0, self.seconds() + seconds
        while steps < most and self.seconds() < deadline:
            take_step(clocks)
            steps += 1
        self.lap("other")
        self._totals = None
        return steps, {phase: total / steps for phase, total in totals.items()}


def _trace(loop: Loop, clocks: Iterator[Clock], steps: int, output: Output) -> list[Operator]:
    """Writes the trace. Gives the operators, or on CUDA the kernels, the costliest first."""
    device = loop.training.runtime.device
    on_cuda = device.type == "cuda"
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if on_cuda else [])]
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces its start and its stop
    with torch.profiler.profile(activities=activities, record_shapes=True, acc_events=True) as profiler:
        for _ in range(steps):
            with torch.profiler.record_function(f"step {loop.clock.step + 1}"):
                take_step(clocks)
        wait_for(device)
    with output.staged() as temporary:
        temporary.touch()  # the profiler only logs a file that it cannot open
        profiler.export_chrome_trace(str(temporary))
    operators = [
        Operator(
            event.key,
            (event.self_device_time_total if on_cuda else event.self_cpu_time_total) / 1e6 / steps,
            event.count / steps,
        )
        for event in profiler.key_averages()
        if not event.is_user_annotation
        and (event.device_type.name == "CUDA" if on_cuda else not event.key.startswith("autograd::engine"))
    ]
    return sorted(operators, key=lambda operator: -operator.seconds)


def _setup(training: Training) -> Setup:
    loaders = [reader.feed.data for reader in training.stream.readers if isinstance(reader.feed.data, DataLoader)]
    compute = training.experiment.compute
    return Setup(
        device=training.runtime.device.type,
        workers=min((loader.num_workers for loader in loaders), default=None),
        cores=usable_cores(),
        tuned=compute.tune,
        compiled=bool(compute.compile),
        mixed=compute.precision is not None,
        hooks=[type(hook).__name__ for hook in training.hooks.all],
    )
