"""Calls `optimizer.step()` as that optimizer needs it: bare, with a closure, or with one after a backward pass."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.optim import SGD, Optimizer
from torch.overrides import TorchFunctionMode

from onward.compute.optimizers import is_stock
from onward.compute.torch_internals import GRAD_PROPERTY
from onward.step.lean_step import LeanStep

Closure = Callable[[], float]


class OptimizerStep:
    """Steps one optimizer. A signature does not tell LBFGS from SAM, or SAM from Adam, but the first step does.

    Attributes:
        closure_first: Whether it may compute all its gradients through the closure, as LBFGS does.
        is_stock: Whether it is one of torch's own that needs no closure, so that what its step does is known.
        counters: The entries of its groups that its own steps change. They are state, though kept among the settings.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        argument = inspect.signature(type(optimizer).step).parameters.get("closure")
        self.closure_first = self._needs_closure = argument is not None and argument.default is inspect.Parameter.empty
        self.is_stock = is_stock(optimizer) and not self.closure_first
        self.counters: set[str] = set()
        self._has_stepped = False
        self._lean_step = LeanStep(optimizer) if self.is_stock else None

    def after_backward(self, make_closure: Callable[[], Closure]) -> None:
        """Updates the parameters from their gradients. An optimizer such as SAM also gets a closure."""
        if self.is_stock:
            self.stock()
            return
        if not self._needs_closure:
            try:
                self._step()
                self._has_stepped = True
                return
            except Exception as error:
                if self._has_stepped or "closure" not in f"{type(error).__name__} {error}".lower():
                    raise
                self._needs_closure = True
        self._step(make_closure())

    def stock(self) -> None:
        """Steps one of torch's own optimizers."""
        optimizer = self._optimizer
        unfused = _groups_with_partial_momentum(optimizer) if type(optimizer) is SGD else ()
        for group in unfused:
            group["fused"] = False
        try:
            if self._lean_step is None or not self._lean_step.take():
                optimizer.step()
        finally:
            for group in unfused:
                group["fused"] = True

    def by_closure(self, closure: Closure) -> bool:
        """Leaves the passes to the optimizer. Gives False, without a pass, if it turns out to expect gradients."""
        if self._has_stepped:
            self._step(closure)
            return True
        with ExitStack() as watching:

            def first_closure() -> float:
                watching.close()
                self._has_stepped = True
                return closure()

            watching.enter_context(_StopAtGradient())
            try:
                self._step(first_closure)
            except _GradientExpected:
                self.closure_first = False
        return self.closure_first

    def _step(self, *closure: Closure) -> None:
        groups_before = [dict(group) for group in self._optimizer.param_groups]
        self._optimizer.step(*closure)
        for before, group in zip(groups_before, self._optimizer.param_groups, strict=False):
            self.counters.update(key for key, value in group.items() if value is not before.get(key) and key != "lr")


def _groups_with_partial_momentum(optimizer: SGD) -> list[dict[str, Any]]:
    """Finds the groups that the fused kernel would fail on: a parameter has its first gradient later than others."""

    def is_partial(parameters: list[Tensor]) -> bool:
        states = [optimizer.state.get(parameter, ()) for parameter in parameters if parameter.grad is not None]
        return len({"momentum_buffer" in state for state in states}) > 1

    return [
        group
        for group in optimizer.param_groups
        if group["fused"] and group["momentum"] and is_partial(group["params"])
    ]


class _GradientExpected(Exception):
    pass


class _StopAtGradient(TorchFunctionMode):
    """Raises at the first read of any tensor's `grad`."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function == GRAD_PROPERTY.get().__get__:
            raise _GradientExpected
        return function(*args, **(kwargs or {}))
