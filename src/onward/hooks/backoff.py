"""Returns to the best checkpoint with a lower learning rate."""

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from onward.base.errors import number_between, whole_number
from onward.compute.optimizers import check_resettable, reset_state
from onward.loop.hook import BuiltinHook
from onward.loop.trainer import Trainer, handle_of


class BackOff(BuiltinHook):
    """Reduces the learning rate on a plateau, and returns to the best checkpoint.

    It acts at the `patience`-th validation in a row without an improvement, and restores the weights, buffers,
    optimizer state and averages. The step, the data, the schedules and the logs go on, and patience starts again for
    every rule.

    Args:
        patience: The number of validations without a strictly better score.
        factor: What the learning rates are multiplied by.
        times: How often it may act; None for no limit.
        restore: False only reduces the learning rates, as torch's `ReduceLROnPlateau` does.
        reset_optimizer: Also forget the optimizers' moments.
        floor: Cease once another cut would take the highest base learning rate below this.
        min_delta: As in `EarlyStop`.

    Example:
        >>> trainer.hooks = [onward.BackOff(patience=2, factor=0.5), onward.EarlyStop(patience=5)]
    """

    priority = -10  # before the stop rules, which count the same misses
    steers = True
    added_settings = MappingProxyType({"min_delta": 0})

    def __init__(
        self,
        patience: int,
        factor: float = 0.1,
        times: int | None = None,
        *,
        restore: bool = True,
        reset_optimizer: bool = False,
        floor: float = 0.0,
        min_delta: float = 0.0,
    ) -> None:
        self.patience = whole_number("BackOff's patience", patience)
        self.factor = 1.0 if factor == 1 else number_between("BackOff's factor", factor, 0, 1)
        self.times = None if times is None else whole_number("BackOff's times", times, least=0)
        self.restore, self.reset_optimizer = restore, reset_optimizer
        self.floor = number_between("BackOff's floor", floor, 0, math.inf, closed=True)
        self.min_delta = number_between("BackOff's min_delta", min_delta, 0, math.inf, closed=True)
        self._taken = 0

    def start(self, trainer: Trainer) -> None:
        self._taken, run = 0, handle_of(trainer)
        run.ranking.count_misses_by(self.min_delta)
        if self.reset_optimizer:
            for state in run.optimizers:
                check_resettable(state.optimizer, "BackOff")

    def after_validation(self, trainer: Trainer, scores: Mapping[str, Mapping[str, float]]) -> None:
        run = handle_of(trainer)
        ranking = run.ranking
        if ranking.misses_by(self.min_delta) < self.patience or (self.times is not None and self._taken >= self.times):
            return
        highest = max(state.rates.highest_base() * state.rates.factor for state in run.optimizers)
        if highest * self.factor < self.floor * (1 - 1e-9):
            return
        best = ranking.best if self.restore else None
        if best is not None and best.step != trainer.step:  # a gain within min_delta is a miss, and the best
            run.return_to_scored(best.step)
        for state in run.optimizers:
            state.rates.factor *= self.factor
            if self.reset_optimizer:
                reset_state(state.optimizer, state.parameters())
        ranking.forgive_misses()
        self._taken += 1
        factor = run.optimizers[0].rates.factor
        trainer.event("back_off", to_step=best and best.step, factor=factor, number=self._taken)

    def state_dict(self) -> dict[str, Any]:
        return {"taken": self._taken}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._taken = state["taken"]
