"""Decides before an update whether to leave it out: under fp16's loss scaling, and under `Skip`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from onward.base.meters import Row, read
from onward.compute.compute import Runtime
from onward.compute.weights import SavedBuffers
from onward.step.optimizer import OptimizerState


class FiniteCheck:
    """It costs one read from the device in each step, so other runs check only now and then.

    Attributes:
        scaler: Under fp16.
        skips: Whether a step that is not finite is undone.
        is_on: Whether either is the case.
    """

    def __init__(self, optimizers: Sequence[OptimizerState], runtime: Runtime, *, skips: bool) -> None:
        self._optimizers, self._runtime = optimizers, runtime
        self.scaler, self.skips = runtime.scaler(), skips
        self.is_on = skips or self.scaler is not None

    def unscale(self) -> None:
        if self.scaler is not None:
            self.scaler.scale(torch.zeros((), device=self._runtime.device))  # an idle process has not used it yet
            for each in self._with_gradients():
                self.scaler.unscale_(each.optimizer)

    def first_bad(
        self, rows: Sequence[Row], buffers: SavedBuffers | None, norms: Sequence[Tensor | None]
    ) -> str | None:
        """The name of a loss or a buffer that is not finite on some process, or else "gradient", or None."""
        checked = [(row.name, row.value) for row in rows if row.step is not None]
        checked += buffers.damage() if buffers else ()
        checked += [("gradient", norm) for norm in norms if norm is not None]
        numbers = read(value for _, value in checked)
        bad = next((name for (name, _), value in zip(checked, numbers, strict=True) if not math.isfinite(value)), None)
        # One process's bad loss is a bad gradient on the others.
        bad = min(filter(None, self._runtime.world.all_gather(bad)), key=lambda name: name == "gradient", default=None)
        if self.scaler is not None and self._with_gradients():
            self.scaler.update()
        return bad

    def _with_gradients(self) -> list[OptimizerState]:
        return [each for each in self._optimizers if any(p.grad is not None for p in each.parameters())]
