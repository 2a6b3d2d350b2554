"""The range test for the learning rate (Smith, "Cyclical Learning Rates for Training Neural Networks", 2017)."""

import math
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from onward.compute.world import current_world
from onward.core.errors import UsageError, number_between, whole_number
from onward.hooks.energy import Energy
from onward.loop.hook import Hook
from onward.loop.run import Run
from onward.loop.settings import Declared
from onward.loop.trainer import Trainer, active_run
from onward.store.files import atomically, writing
from onward.store.folder import MemoryFolder
from onward.tools.check.pristine import Pristine

_WINDOW = 5  # steps that are averaged, against the noise of single batches
_LEAST_STEPS = 2 * _WINDOW


@dataclass(frozen=True)
class RateCurve:
    """What `find_rate` saw.

    Attributes:
        rates: The rate of each step, up to where the loss blew up.
        losses: The training loss of each step, before its update.
    """

    rates: list[float] = field(repr=False)
    losses: list[float] = field(repr=False)

    def __repr__(self) -> str:
        return f"RateCurve(suggestion={self.suggestion}, steps={len(self.rates)})"

    @property
    def suggestion(self) -> float | None:
        """A tenth of the rate at the lowest smoothed loss. None if the loss fell by no more than its noise."""
        if len(self.losses) < _LEAST_STEPS:
            return None
        lowest = int(np.argmin(_smoothed(self.losses)))
        # The noise of a positive loss is a share of its size: on a plain scale, even a fall to 0 may be within it.
        losses = np.log(self.losses).tolist() if min(self.losses) > 0 else self.losses
        start = losses[: max(_LEAST_STEPS, len(losses) // 4)]
        noise = np.std(np.diff(start)) / math.sqrt(2)  # from differences, so that a steady fall is not counted
        fell = np.mean(start) - _smoothed(losses)[lowest] > 2.5 * noise
        return float(f"{self.rates[lowest] / 10:.2g}") if fell else None

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Saves the loss against the rate, in the format of the file's ending: .png, .svg or .pdf."""
        path = Path(path).expanduser()
        if path.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise UsageError(f"the plot's name must end in .png, .svg or .pdf, unlike {path}")
        try:
            from matplotlib.figure import Figure
        except ImportError:
            raise UsageError("a plot needs matplotlib: pip install 'onward[plots]'") from None
        figure = Figure(figsize=(6.4, 4), dpi=150, layout="constrained")
        axes = figure.subplots()
        axes.plot(self.rates, self.losses, color="0.75", linewidth=1, label="each step")
        axes.plot(self.rates, _smoothed(self.losses), color="C0", label=f"mean of {_WINDOW} steps")
        if (rate := self.suggestion) is not None:
            axes.axvline(rate, color="C3", linestyle="--", label=f"suggested: {rate:g}")
        low, start = min(self.losses), max(self.losses[:_LEAST_STEPS])
        if low < start:
            axes.set_ylim(low - 0.08 * (start - low), start + 0.4 * (start - low))  # the blow-up would flatten the rest
        axes.set(xscale="log", xlabel="learning rate", ylabel="training loss")
        axes.grid(alpha=0.3)
        axes.legend(loc="lower left")
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomically(path) as partial:
                figure.savefig(partial, format=path.suffix[1:].lower())


def _smoothed(losses: list[float]) -> list[float]:
    reach = _WINDOW // 2
    return [float(np.mean(losses[max(0, at - reach) : at + reach + 1])) for at in range(len(losses))]


def find_rate(trainer: Trainer, *, low: float = 1e-6, high: float = 10.0, steps: int = 100) -> RateCurve:
    """Trains in memory while the rate grows by a constant factor from `low` to `high`. The trainer is left as it was.

    The rate is that of the parameter group with the highest one; the others keep their ratios to it. Schedules on the
    rate are set aside. It stops early once the loss blows up.
    """
    low = number_between("low", low, 0, math.inf)
    rates = np.geomspace(low, number_between("high", high, low, math.inf), whole_number("steps", steps, _LEAST_STEPS))
    if len(trainer.objectives) > 1:
        raise UsageError("find_rate follows one loss, but this trainer has several objectives; sweep their rates")
    if current_world().size > 1:
        raise UsageError("find_rate runs in one process; run it without torchrun or srun")
    untouched = Pristine(trainer)
    if spent := [each.path for each in untouched.iterators if each.in_data]:
        raise UsageError(f"find_rate would use up {spent[0]}, an iterator; give the data as a function that builds it")
    ramp = _Ramp(rates.tolist())
    trainer.hooks, trainer.recover = [*(hook for hook in trainer.hooks if not isinstance(hook, Energy)), ramp], None
    trainer._memory, trainer._memory_is_current, trainer._declared = MemoryFolder(), False, Declared()
    try:
        trainer.fit(progress=False)
    except _Climbed:
        return RateCurve(ramp.rates[: len(ramp.losses)], ramp.losses)
    finally:
        untouched.restore()
    raise KeyboardInterrupt  # only a signal makes that `fit` return


class _Climbed(BaseException):
    """Ends the `fit` that the steps ran in, before it validates, saves or tests."""


class _Ramp(Hook):
    priority = -sys.maxsize

    def __init__(self, rates: list[float]) -> None:
        self.rates = rates
        self.losses: list[float] = []

    def start(self, trainer: Trainer) -> None:
        run = active_run(trainer)
        vars(run)["train"] = lambda: self._climb(run)

    def _climb(self, run: Run) -> None:
        run.learners[0].every = None
        for updater in run.updaters:
            for group in updater.optimizer.param_groups if updater.stock else ():
                group["lr"] = group.get("initial_lr", group["lr"])  # a warm-up may have set it to 0
            updater.curve = updater.stock = updater.stock_every = None
        if not (base := max(updater.highest_base() for updater in run.updaters)):
            raise UsageError("find_rate scales the optimizer's rate, so that must be above 0")
        for rate in self.rates:
            if run.signals.reason is not None:
                raise KeyboardInterrupt
            for updater in run.updaters:
                updater.factor = rate / base
            try:
                loss = self._step(run)
            except (ValueError, RuntimeError):  # as a distribution or a cross-entropy does when it is given NaN
                if self.losses and run.state.non_finite():
                    break
                raise
            if not math.isfinite(loss):
                if not self.losses:
                    raise UsageError("the loss is not finite before any update; trainer.check() looks for the cause")
                break
            self.losses.append(loss)
            start = np.mean(self.losses[:_WINDOW])
            if np.mean(self.losses[-_WINDOW:]) > start + 3 * max(abs(start), np.std(self.losses[:_WINDOW])):
                break
        raise _Climbed

    def _step(self, run: Run) -> float:
        for _ in range(len(self.rates)):  # a batch with a count of 0 gives no loss
            run.step()
            values = run.windows.pop(run.stream.split).summary()[0]
            name = next(iter(run.trainer.objectives))
            if (loss := values.get(f"{name}/loss" if name else "loss")) is not None:
                return loss
        raise UsageError("find_rate got no loss: every batch had a count of 0")
