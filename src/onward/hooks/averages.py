"""Averages of the weights, which are validated, saved and tested beside the live ones."""

from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from onward.base.durations import Duration, duration, interval
from onward.base.errors import UsageError, number_between
from onward.compute.dtensor import placed_like
from onward.compute.optimizers import OUTSIDE, outside_parameters
from onward.compute.tensors import is_arithmetic, require_arithmetic
from onward.compute.weights import by_plain_name, weights_of
from onward.hooks.batch_norm import BatchNormRefresh
from onward.loop.hook import Average
from onward.loop.trainer import Trainer, handle_of


class _RunningAverage(Average):
    """Averages the parameters that the optimizers train, in the model or outside it. All else is the live model's."""

    priority = 20  # after pruning has masked the step's update

    _count: int
    _averages: dict[str, Tensor]
    _statistics: dict[str, Tensor] | None  # BatchNorm's, for this step's average; they cost a pass

    def __init__(
        self, start: str | Duration, every: str | Duration, refresh_batch_norm: bool, name: str | None
    ) -> None:
        kind = type(self).__name__
        self.begin, self.every = duration(start, f"{kind}'s start"), interval(every, f"{kind}'s every")
        self.refresh_batch_norm = refresh_batch_norm
        if name is not None:
            self.name = name

    def share(self, count: int) -> float:
        """Returns the share of the live weights in the next update, after `count` updates."""
        raise NotImplementedError

    def start(self, trainer: Trainer) -> None:
        self._groups = 0
        self._follow_optimizers(trainer)
        self._refresh = BatchNormRefresh(handle_of(trainer)) if self.refresh_batch_norm else None
        self.load_state_dict({"count": 0, "averages": {}})

    def _follow_optimizers(self, trainer: Trainer) -> None:
        optimizers = handle_of(trainer).optimizers
        if (groups := sum(len(state.optimizer.param_groups) for state in optimizers)) != self._groups:
            trained = {id(parameter) for state in optimizers for parameter in state.parameters()}
            named = by_plain_name(trainer.model.named_parameters())
            everything = named | outside_parameters([state.optimizer for state in optimizers], trainer.model)
            self._live = {
                name: parameter
                for name, parameter in everything.items()
                if id(parameter) in trained and (parameter.requires_grad or is_arithmetic(parameter))
            }
            require_arithmetic(self._live, type(self).__name__, "freeze it, or train it as a plain tensor")
            self._groups = groups

    def after_step(self, trainer: Trainer) -> None:
        run = handle_of(trainer)
        self._statistics = None
        if not (run.updated and self.every.due(run.clock) and self.begin.reached(run.clock.previous())):
            return
        self._follow_optimizers(trainer)
        with torch.no_grad(), run.evaluating():
            if averages := list(self._averages.values()):
                pairs = ((self._live[name], average.dtype) for name, average in self._averages.items())
                live = [weight if weight.dtype is dtype else weight.to(dtype) for weight, dtype in pairs]
                torch._foreach_lerp_(averages, live, self.share(self._count))
            if len(self._averages) < len(self._live):  # a parameter's first update copies it
                self._averages = {
                    name: self._averages[name] if name in self._averages else weight.to(_wide(weight), copy=True)
                    for name, weight in self._live.items()
                }
        self._count += 1

    def overrides(self, trainer: Trainer) -> dict[str, Any] | None:
        if not self._count or not self.begin.reached(trainer.clock):  # a warm start may have brought one early
            return None
        averaged = {id(self._live[name]): mean.to(self._live[name].dtype) for name, mean in self._averages.items()}
        live = weights_of(trainer.model)
        everything = by_plain_name(trainer.model.named_parameters(remove_duplicate=False))  # tied ones too
        own = {name: averaged[id(weight)] for name, weight in everything.items() if id(weight) in averaged}
        constrained = handle_of(trainer).constrained(live | own)
        return {key: mean for key, mean in constrained.items() if mean is not live.get(key)} | (self._statistics or {})

    def outside(self) -> dict[Tensor, Tensor]:
        return {self._live[name]: average for name, average in self._averages.items() if name.startswith(OUTSIDE)}

    def refresh(self, trainer: Trainer) -> None:
        if self._refresh is None or self._statistics is not None:
            return
        if (weights := self.weights(trainer, scored=False)) is not None:
            self._statistics = self._refresh.statistics(trainer, weights)

    def state_dict(self) -> dict[str, Any]:
        return {"count": self._count, "averages": self._averages}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved: dict[str, Tensor] = state["averages"]
        self._count = state["count"]
        self._statistics = None
        self._averages = {
            name: placed_like(saved[name], live).to(live.device, _wide(live))
            for name, live in self._live.items()
            if name in saved
        }


def _wide(parameter: Tensor) -> torch.dtype:
    """Gives the dtype of its average. In 16 bits, a small share would be rounded away."""
    return torch.promote_types(parameter.dtype, torch.float32)


class EMA(_RunningAverage):
    """Keeps an exponential moving average of the weights, which is validated, saved and tested beside them.

    Each update sets `average = decay * average + (1 - decay) * weights`, and the first one copies the weights.

    Args:
        decay: The share of the old average in each update, from 0 to below 1.
        start: Only steps after this are averaged.
        every: The interval between updates.
        refresh_batch_norm: Measure BatchNorm statistics for the average, in a pass over the training data,
            before it is scored. Otherwise it uses the live model's.
        name: In place of "ema", in logs and checkpoints.
        warmup: Let the average keep up in a short run: the decay at update n is min(decay, (1 + n) / (10 + n)),
            where the update that copies is number 0.

    Example:
        >>> trainer.hooks = [onward.EMA(0.99)]
        >>> result = trainer.fit()
        >>> model.load_state_dict(trainer.weights("last", average=True))
        <All keys matched successfully>
    """

    added_settings = MappingProxyType({"warmup": False})

    def __init__(
        self,
        decay: float = 0.999,
        *,
        start: str | Duration = "0 steps",
        every: str | Duration = "1 step",
        refresh_batch_norm: bool = False,
        name: str | None = None,
        warmup: bool = False,
    ) -> None:
        self.warmup = warmup
        self.decay = number_between("EMA's decay", decay, 0, 1, closed=True)
        if decay == 1:
            raise UsageError("EMA's decay must be below 1, or the average would never move")
        super().__init__(start, every, refresh_batch_norm, name)

    def share(self, count: int) -> float:
        return 1 - (min(self.decay, (1 + count) / (10 + count)) if self.warmup else self.decay)


class SWA(_RunningAverage):
    """Stochastic weight averaging keeps the plain mean of the weights at each interval after `start`.

    The method is that of Izmailov et al., 2018. The arguments are those of `EMA`, and the average is validated, saved
    and tested in the same way.

    Example:
        >>> trainer.hooks = [onward.SWA(start="75 %", refresh_batch_norm=True)]
    """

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
