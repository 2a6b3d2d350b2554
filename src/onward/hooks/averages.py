"""Averages of the weights, which are validated, saved and tested beside the live ones."""

from typing import Any

import torch
from torch import Tensor

from onward.compute.dtensor import placed_like
from onward.compute.weights import strip_compile_prefix, weights_of
from onward.core.durations import Duration, duration, interval
from onward.core.errors import UsageError, number_between
from onward.hooks.batch_norm import BatchNormRefresh
from onward.loop.hook import Average
from onward.loop.trainer import Trainer, active_run


class _RunningAverage(Average):
    """Averages the parameters that the optimizers train. Buffers and other parameters are the live model's."""

    priority = 20  # after pruning has masked the step's update

    _count: int
    _averages: dict[str, Tensor]
    _scored: dict[str, Any] | None  # this step's average with its BatchNorm statistics, which cost a pass

    def __init__(
        self, start: str | Duration, every: str | Duration, refresh_batch_norm: bool, name: str | None
    ) -> None:
        kind = type(self).__name__
        self.begin, self.every = duration(start, f"{kind}'s start"), interval(every, f"{kind}'s every")
        self.refresh_batch_norm = refresh_batch_norm
        if name is not None:
            self.name = name

    def share(self, count: int) -> float:
        """How much of the way to the live weights the average moves, once it holds `count` samples."""
        raise NotImplementedError

    def start(self, trainer: Trainer) -> None:
        run = active_run(trainer)
        self._groups = 0
        self._follow_optimizers(trainer)
        self._refresh = BatchNormRefresh(run) if self.refresh_batch_norm else None
        self.load_state_dict({"count": 0, "averages": {}})

    def _follow_optimizers(self, trainer: Trainer) -> None:
        updaters = active_run(trainer).updaters
        if (groups := sum(len(updater.optimizer.param_groups) for updater in updaters)) != self._groups:
            trained = {id(parameter) for updater in updaters for parameter in updater.parameters()}
            self._live = {
                strip_compile_prefix(name): each
                for name, each in trainer.model.named_parameters()
                if id(each) in trained
            }
            self._groups = groups

    def after_step(self, trainer: Trainer) -> None:
        run = active_run(trainer)
        self._scored = None
        if not (run.updated and self.every.due(run.clock) and self.begin.reached(run.clock.previous())):
            return
        self._follow_optimizers(trainer)
        with torch.no_grad():
            if averages := list(self._averages.values()):
                pairs = ((self._live[name], average.dtype) for name, average in self._averages.items())
                live = [each if each.dtype is dtype else each.to(dtype) for each, dtype in pairs]
                torch._foreach_lerp_(averages, live, self.share(self._count))
            if len(self._averages) < len(self._live):  # a parameter's first update copies it
                self._averages = {
                    name: self._averages[name] if name in self._averages else each.to(_wide(each), copy=True)
                    for name, each in self._live.items()
                }
        self._count += 1

    def weights(self, trainer: Trainer, *, scored: bool) -> dict[str, Any] | None:
        if not self._count or not self.begin.reached(trainer.clock):  # a warm start may have brought one early
            return None
        if self._scored is not None:
            return self._scored
        averaged = {id(self._live[name]): each.to(self._live[name].dtype) for name, each in self._averages.items()}
        weights = weights_of(trainer.model)
        for name, parameter in trainer.model.named_parameters(remove_duplicate=False):  # tied ones too
            if id(parameter) in averaged:
                weights[strip_compile_prefix(name)] = averaged[id(parameter)]
        for hook in active_run(trainer).hooks.methods:
            weights = hook.constrain(weights)
        if scored and self._refresh is not None:
            self._scored = weights = weights | self._refresh.statistics(weights)
        return weights

    def state_dict(self) -> dict[str, Any]:
        return {"count": self._count, "averages": self._averages}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved: dict[str, Tensor] = state["averages"]
        self._count = state["count"]
        self._scored = None
        self._averages = {
            name: placed_like(saved[name], live).to(live.device, _wide(live))
            for name, live in self._live.items()
            if name in saved
        }


def _wide(parameter: Tensor) -> torch.dtype:
    """In 16 bits, a small share would be rounded away."""
    return torch.promote_types(parameter.dtype, torch.float32)


class EMA(_RunningAverage):
    """average = decay x average + (1 - decay) x weights. The first update copies, and there is no warm-up.

    Args:
        decay: From 0 to below 1.
        start: Only steps after this are averaged.
        every: The interval between updates.
        refresh_batch_norm: Measure BatchNorm statistics for the average, in a pass over the training data,
            before it is scored. Otherwise it uses the live model's.
        name: In place of "ema", in logs and checkpoints.
    """

    def __init__(
        self,
        decay: float = 0.999,
        *,
        start: str | Duration = "0 steps",
        every: str | Duration = "1 step",
        refresh_batch_norm: bool = False,
        name: str | None = None,
    ) -> None:
        self.decay = number_between("EMA's decay", decay, 0, 1, closed=True)
        if decay == 1:
            raise UsageError("EMA's decay must be below 1, or the average would never move")
        super().__init__(start, every, refresh_batch_norm, name)

    def share(self, count: int) -> float:
        return 1 - self.decay


class SWA(_RunningAverage):
    """The plain mean of the weights at each interval after `start` (Izmailov et al., 2018). See `EMA`."""

    def __init__(
        self,
        start: str | Duration = "0 steps",
        every: str | Duration = "1 epoch",
        *,
        refresh_batch_norm: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(start, every, refresh_batch_norm, name)

    def share(self, count: int) -> float:
        return 1 / (count + 1)
