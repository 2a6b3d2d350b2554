"""Takes a few steps of the real loop in memory: first by the clock alone, then under torch's profiler."""

import math
import os
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity
from torch.utils.data import DataLoader

from onward.compute.distributed.launch import usable_cores
from onward.core.errors import UsageError, whole_number
from onward.loop.checks import planned_steps
from onward.loop.loop import Run
from onward.loop.start import Request
from onward.loop.trainer import Trainer
from onward.metrics.timer import Timer
from onward.store.files import atomically, writing
from onward.store.folder import MemoryFolder
from onward.tools.profile_report import Operator, Profile, Setup
from onward.tools.sandbox import running, set_aside

_WARM_UP, _TRACED = 3, 5
_TIMED, _SECONDS = 50, 10.0  # unless a number of steps is given, whichever comes first


def profile(trainer: Trainer, trace: str | os.PathLike[str], *, steps: int | None = None) -> Profile:
    """Times `steps` steps and writes a Chrome trace of a few more. It uses the trainer up."""
    trace = Path(trace)
    if steps is not None:
        whole_number("the number of timed steps", steps)
    if trace.suffix != ".json" or trace.is_dir():
        raise UsageError(f"the trace is a JSON file; give a file name that ends in .json, not {trace}")
    with writing(trace):
        trace.parent.mkdir(parents=True, exist_ok=True)
    set_aside(trainer, "profile")
    with running(trainer, Request(MemoryFolder())) as run:
        planned = planned_steps(run) or sys.maxsize  # a stock scheduler may refuse to go past the end
        if planned < 3:
            raise UsageError(f"a profile needs at least 3 steps, but the run has {planned}; raise its limit")
        warm_up, traced = min(_WARM_UP, planned // 3), min(_TRACED, planned // 3)
        for _ in range(warm_up):
            _step(run)
        most = min(steps or _TIMED, planned - warm_up - traced)
        timed, phases = _time(run, most, math.inf if steps else _SECONDS)
        return Profile(timed, phases, _trace(run, traced, trace), _setup(run), trace, traced)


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


class _Waiting(Timer):
    """Waits for an accelerator at each phase's end."""

    def __init__(self, device: torch.device) -> None:
        self._wait = _waiter(device)
        self._wait()
        super().__init__()
        self.totals: defaultdict[str, float] = defaultdict(float)

    def lap(self, phase: str) -> None:
        self._wait()
        before = self._mark
        super().lap(phase)
        self.totals[phase] += self._mark - before


def _time(run: Run, most: int, seconds: float) -> tuple[int, dict[str, float]]:
    """The steps taken, and the seconds a step of each phase."""
    usual, watch = run.timer, _Waiting(run.runtime.device)
    run.timer, steps = watch, 0
    while steps < most and watch.seconds() < seconds:
        _step(run)
        steps += 1
    watch.lap("other")
    run.timer = usual
    return steps, {phase: total / steps for phase, total in watch.totals.items()}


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
        cores=usable_cores(),
        tuned=compute.tune,
        compiled=bool(compute.compile),
        mixed=compute.precision is not None,
        hooks=[type(hook).__name__ for hook in run.hooks.all],
    )
