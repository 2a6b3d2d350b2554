"""Takes a few steps of the real loop in memory: first by the clock alone, then under torch's profiler."""

import math
import os
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from time import perf_counter

import torch
from torch.profiler import ProfilerActivity
from torch.utils.data import DataLoader

from onward.compute.world import current_world
from onward.core.errors import UsageError, whole_number
from onward.hooks.energy import Energy
from onward.loop.hook import Hook
from onward.loop.opening import planned_steps
from onward.loop.run import Run
from onward.loop.trainer import Trainer, active_run
from onward.store.files import atomically, writing
from onward.tools.profile_report import Operator, Profile, Setup

_WARM_UP, _TRACED = 3, 5
_TIMED, _SECONDS = 50, 10.0  # unless a number of steps is given, whichever comes first


def profile(trainer: Trainer, trace: str | os.PathLike[str], *, steps: int | None = None) -> Profile:
    """Times `steps` steps and writes a Chrome trace of a few more. It uses the trainer up."""
    trace = Path(trace)
    if steps is not None:
        whole_number("the number of timed steps", steps)
    if trace.suffix != ".json" or trace.is_dir():
        raise UsageError(f"the trace is a JSON file; give a file name that ends in .json, not {trace}")
    if current_world().size > 1:
        raise UsageError("profile measures one process; run it without torchrun or srun")
    with writing(trace):
        trace.parent.mkdir(parents=True, exist_ok=True)
    trainer.hooks = [*(hook for hook in trainer.hooks if not isinstance(hook, Energy)), _TakeOver(trace, steps)]
    try:
        trainer.fit(progress=False)
    except _Measured as measured:
        return measured.profile
    raise KeyboardInterrupt  # only a signal makes that `fit` return


class _Measured(BaseException):
    """Ends the `fit` that the steps ran in, before it validates, saves or tests."""

    def __init__(self, profile: Profile) -> None:
        self.profile = profile


class _TakeOver(Hook):
    priority = -sys.maxsize

    def __init__(self, trace: Path, steps: int | None) -> None:
        self._trace, self._steps = trace, steps

    def start(self, trainer: Trainer) -> None:
        run = active_run(trainer)
        vars(run)["train"] = lambda: self._measure(run)

    def _measure(self, run: Run) -> None:
        planned = planned_steps(run) or sys.maxsize  # a stock scheduler may refuse to go past the end
        if planned < 3:
            raise UsageError(f"a profile needs at least 3 steps, but the run has {planned}; raise its limit")
        warm_up, traced = min(_WARM_UP, planned // 3), min(_TRACED, planned // 3)
        for _ in range(warm_up):
            _step(run)
        most = min(self._steps or _TIMED, planned - warm_up - traced)
        timed, phases = _time(run, most, math.inf if self._steps else _SECONDS)
        operators = _trace(run, traced, self._trace)
        raise _Measured(Profile(timed, phases, operators, _setup(run), self._trace, traced))


def _step(run: Run) -> None:
    """A step with its logging, but neither validation nor saving."""
    if run.signals.reason is not None:
        raise KeyboardInterrupt
    run.step()
    if run.trainer.log_every.due(run.clock):
        run.recovery.check(reading=True, scoring=False)
        run.flush()


def _waiter(device: torch.device) -> Callable[[], None]:
    return (lambda: None) if device.type == "cpu" else lambda: torch.accelerator.synchronize(device)


def _time(run: Run, most: int, seconds: float) -> tuple[int, dict[str, float]]:
    """The steps taken, and the seconds a step of each phase. An accelerator is waited for at each phase's end."""
    spent: defaultdict[str, float] = defaultdict(float)
    wait = _waiter(run.runtime.device)
    wait()
    began = mark = perf_counter()

    def lap(phase: str) -> None:
        nonlocal mark
        wait()
        before, mark = mark, perf_counter()
        spent[phase] += mark - before

    vars(run.stopwatch)["lap"] = lap
    steps = 0
    while steps < most and mark - began < seconds:
        _step(run)
        steps += 1
    lap("other")
    del vars(run.stopwatch)["lap"]
    return steps, {phase: total / steps for phase, total in spent.items()}


def _trace(run: Run, steps: int, path: Path) -> list[Operator]:
    """Writes the trace. Gives the operators, or on CUDA the kernels, the costliest first."""
    on_cuda = run.runtime.device.type == "cuda"
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if on_cuda else [])]
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces its start and its stop
    with torch.profiler.profile(activities=activities, record_shapes=True, acc_events=True) as profiler:
        for _ in range(steps):
            with torch.profiler.record_function(f"step {run.clock.step + 1}"):
                _step(run)
        _waiter(run.runtime.device)()
    with atomically(path) as temporary:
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


def _setup(run: Run) -> Setup:
    loaders = [reader.feed.data for reader in run.stream.readers if isinstance(reader.feed.data, DataLoader)]
    compute = run.trainer.compute
    return Setup(
        device=run.runtime.device.type,
        workers=min((loader.num_workers for loader in loaders), default=None),
        cores=len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1,
        tuned=compute.tune,
        compiled=bool(compute.compile),
        mixed=compute.precision is not None,
        hooks=[type(hook).__name__ for hook in run.hooks.all if not isinstance(hook, _TakeOver)],
    )
