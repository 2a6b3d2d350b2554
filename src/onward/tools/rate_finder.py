"""The range test for the learning rate (Smith, "Cyclical Learning Rates for Training Neural Networks", 2017)."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from torch.optim.lr_scheduler import LRScheduler

from onward.base.clock import Clock
from onward.base.errors import UsageError, number_between, whole_number
from onward.extras import require
from onward.loop.loop import Loop
from onward.loop.start import FitOptions
from onward.loop.trainer import Trainer
from onward.loop.training import Overrides, Training
from onward.runs.folder import RunFolder
from onward.runs.outputs import Output
from onward.step.objective import Objective, Stepped
from onward.tools.sandbox import NEVER, running, sandboxed, take_step, train_only

_WINDOW = 5  # steps that are averaged, against the noise of single batches
_LEAST_STEPS = 2 * _WINDOW


@dataclass(frozen=True)
class RateCurve:
    """`find_rate` returns this curve of the loss against the learning rate.

    Attributes:
        rates: The learning rate of each step, up to where the loss blew up.
        losses: The training loss of each step, before its update.
    """

    rates: list[float] = field(repr=False)
    losses: list[float] = field(repr=False)

    def __repr__(self) -> str:
        return f"RateCurve(suggestion={self.suggestion}, steps={len(self.rates)})"

    @property
    def suggestion(self) -> float | None:
        """The suggested learning rate is a tenth of that at the lowest smoothed loss.

        It is None if the loss fell by no more than its noise.
        """
        if len(self.losses) < _LEAST_STEPS:
            return None
        lowest = int(np.argmin(_smoothed(self.losses)))
        # The noise of a positive loss is a share of its size: on a plain scale, even a fall to 0 may be within it.
        losses = np.log(self.losses).tolist() if min(self.losses) > 0 else self.losses
        start = losses[: max(_LEAST_STEPS, len(losses) // 4)]
        noise = np.std(np.diff(start)) / math.sqrt(2)  # from differences, so that a steady fall is not counted
        fell = np.mean(start) - _smoothed(losses)[lowest] > 2.5 * noise
        return float(f"{self.rates[lowest] / 10:.2g}") if fell else None

    def plot(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Saves a plot of the loss against the learning rate, as .png, .svg or .pdf by the file's ending.

        It replaces an earlier plot, and any other file only with `overwrite`.
        """
        path = Path(path).expanduser()
        if path.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise UsageError(f"the plot's name must end in .png, .svg or .pdf, unlike {path}")
        require("a plot", "matplotlib", extra="plots")
        from matplotlib.figure import Figure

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
        with Output(path, overwrite=overwrite, beside_records=True).staged() as partial:
            figure.savefig(partial, format=path.suffix[1:].lower())


def _smoothed(losses: list[float]) -> list[float]:
    reach = _WINDOW // 2
    return [float(np.mean(losses[max(0, at - reach) : at + reach + 1])) for at in range(len(losses))]


def find_rate(trainer: Trainer, *, low: float = 1e-6, high: float = 10.0, steps: int = 100) -> RateCurve:
    """Runs a learning rate finder (the LR range test), and returns a `RateCurve`. The trainer is left as it was.

    It trains in memory while the learning rate grows by a constant factor from `low` to `high`, and stops early once
    the loss blows up. The learning rate is that of the parameter group with the highest one; the others keep their
    ratios to it. Learning rate schedules are set aside.

    Example:
        >>> curve = onward.find_rate(trainer, low=1e-4, high=1.0, steps=20)
        >>> round(curve.rates[0], 6)
        0.0001
    """
    low = number_between("low", low, 0, math.inf)
    rates = np.geomspace(low, number_between("high", high, low, math.inf), whole_number("steps", steps, _LEAST_STEPS))
    if len(trainer.objectives) > 1:
        raise UsageError(
            "find_rate follows one loss, but this trainer has several objectives; sweep their learning rates"
        )
    with sandboxed(trainer, "find_rate") as untouched:
        if spent := [iterator.path for iterator in untouched.iterators if iterator.in_data]:
            raise UsageError(
                f"find_rate would use up {spent[0]}, an iterator; give the data as a function that builds it"
            )
        trainer.recover = None
        _drop_schedules(*trainer.objectives.values())
        with running(trainer, FitOptions(RunFolder(), overrides=Overrides(stop_rules=False))) as loop:
            train_only(trainer)
            trainer.log_every = NEVER
            losses = _climb(loop, rates.tolist())
    return RateCurve(rates[: len(losses)].tolist(), losses)


def _climb(loop: Loop, rates: list[float]) -> list[float]:
    """Takes a step at each rate and gives the losses, up to where they blow up."""
    training, steps = loop.training, loop.steps()
    if not (base := max(schedule.highest_base() for schedule in training.rates)):
        raise UsageError("find_rate scales the optimizer's learning rate, so that must be above 0")
    losses: list[float] = []
    for rate in rates:
        for schedule in training.rates:
            schedule.factor = rate / base
        try:
            loss = _next_loss(training, steps, len(rates))
        except (ValueError, RuntimeError):  # as a distribution or a cross-entropy does when it is given NaN
            if losses and training.non_finite.find():
                break
            raise
        if not math.isfinite(loss):
            if not losses:
                raise UsageError("the loss is not finite before any update; trainer.check() looks for the cause")
            break
        losses.append(loss)
        start = np.mean(losses[:_WINDOW])
        if np.mean(losses[-_WINDOW:]) > start + 3 * max(abs(start), np.std(losses[:_WINDOW])):
            break
    return losses


def _drop_schedules(objective: Objective) -> None:
    for name, schedule in objective.schedules.items():
        if isinstance(schedule, Stepped | LRScheduler):
            for group in objective.optimizers[name].param_groups:
                group["lr"] = group.get("initial_lr", group["lr"])  # a warm-up may have set it to 0
    objective.every = 1
    objective.schedule = None


def _next_loss(training: Training, steps: Iterator[Clock], tries: int) -> float:
    for _ in range(tries):  # a batch with a count of 0 gives no loss
        take_step(steps)
        values = training.log.discard(training.stream.split)
        if (loss := values.get(training.train_steps[0].prefix + "loss")) is not None:
            return loss
    raise UsageError("find_rate got no loss: every batch had a count of 0")
