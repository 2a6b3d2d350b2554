"""The further passes over a step's batches that LBFGS and SAM ask for."""

from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor

from onward.metrics.window import Window
from onward.step.closures import Closure, StepCaller
from onward.step.forward import ForwardPass
from onward.step.interface import StepInput


class Passes(Protocol):
    """The stages of a training step."""

    forward: ForwardPass
    prefix: str

    def accumulate(self, step: StepInput) -> bool: ...

    def clip(self, measure: bool, step: StepInput) -> list[Tensor | None]: ...

    def record_update(self, norms: list[Tensor | None], step: StepInput) -> None: ...


class NoLoss(Exception):
    """No batch of the step counts."""


def update_by_closure(caller: StepCaller, passes: Passes, step: StepInput) -> bool:
    """As LBFGS has it: the first of its passes is the one that is logged. False if it expects gradients."""
    carry, calls = passes.forward.carry, 0

    def closure() -> float:
        nonlocal calls
        calls += 1
        return _pass(passes, step, carry, logged=calls == 1)

    return caller.step_by_closure(closure)


def second_pass(passes: Passes, step: StepInput, carry_before: Any) -> Closure:
    """As SAM has it: the same batches again at other weights, of which only the gradients are kept."""

    def closure() -> float:
        carry_after = passes.forward.carry
        loss = _pass(passes, step, carry_before, logged=False)
        passes.forward.carry = carry_after
        return loss

    return closure


def _pass(passes: Passes, step: StepInput, carry: Any, *, logged: bool) -> float:
    """Leaves the clipped gradients, and gives the loss."""
    passes.forward.carry = carry
    scratch = Window()
    scratch.fresh = False
    window = step.window if logged else scratch
    start = len(window.meters.pending)
    with torch.enable_grad():
        if not passes.accumulate(replace(step, window=window)):
            raise NoLoss
    scratch.meters.pending = window.meters.pending[start:]
    norms = passes.clip(True, step)
    if logged:
        passes.record_update(norms, step)
    return scratch.joined(passes.forward.runtime.world).summary()[0][passes.prefix + "loss"]
