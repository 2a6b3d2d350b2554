"""Calls an optimizer's `step` as that optimizer needs it: bare, with a closure, or with one after a backward pass."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.optim import SGD, Optimizer
from torch.overrides import TorchFunctionMode

from onward.step.lean_step import LeanStep

Closure = Callable[[], float]


class StepCaller:
    """A signature does not tell LBFGS from SAM, or SAM from Adam. The optimizer's first step does.

    Attributes:
        closure_first: It may compute all its gradients through the closure, as LBFGS does.
        counters: The entries of its groups that its own steps change. They are state, though kept among the settings.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        argument = inspect.signature(type(optimizer).step).parameters.get("closure")
        self.closure_first = self._needs_closure = argument is not None and argument.default is inspect.Parameter.empty
        self._is_known = False
        self._is_torchs = type(optimizer).__module__.startswith("torch.")
        self.counters: set[str] = set()
        is_stock = type(optimizer).__module__.startswith("torch.optim.") and not self.closure_first
        self._lean_step = LeanStep(optimizer) if is_stock else None

    def step_by_closure(self, closure: Closure) -> bool:
        """Gives False, and has not called the closure, if the optimizer turns out to expect gradients."""
        if self._is_known:
            self._step(closure)
            return True
        with ExitStack() as watching:

            def first_closure() -> float:
                watching.close()
                self._is_known = True
                return closure()

            watching.enter_context(_StopAtGradient())
            try:
                self._step(first_closure)
            except _GradientExpected:
                self.closure_first = False
        return self.closure_first

    def step(self, make_closure: Callable[[], Closure]) -> None:
        """After a backward pass."""
        if self._lean_step is not None:
            self.step_stock_optimizer()
            return
        if not self._needs_closure:
            try:
                self._step()
                self._is_known = True
                return
            except Exception as error:
                if self._is_known or "closure" not in f"{type(error).__name__} {error}".lower():
                    raise
                self._needs_closure = True
        self._step(make_closure())

    def step_stock_optimizer(self) -> None:
        """One of torch's own that needs no closure."""
        assert self._lean_step is not None
        unfused = _with_partial_momentum(self._optimizer) if type(self._optimizer) is SGD else ()
        for group in unfused:
            group["fused"] = False
        try:
            self._lean_step()
        finally:
            for group in unfused:
                group["fused"] = True

    def _step(self, *closure: Closure) -> None:
        before = [] if self._is_torchs else [dict(group) for group in self._optimizer.param_groups]
        self._optimizer.step(*closure)
        for old, group in zip(before, self._optimizer.param_groups, strict=False):
            self.counters.update(key for key, value in group.items() if value is not old.get(key) and key != "lr")


def _with_partial_momentum(optimizer: SGD) -> list[dict[str, Any]]:
    """The groups that the fused kernel would fail on: a parameter has its first gradient later than the others."""

    def is_partial(parameters: list[Tensor]) -> bool:
        state = optimizer.state
        return len({"momentum_buffer" in state.get(each, ()) for each in parameters if each.grad is not None}) > 1

    return [
        each for each in optimizer.param_groups if each["fused"] and each["momentum"] and is_partial(each["params"])
    ]


class _GradientExpected(Exception):
    pass


class _StopAtGradient(TorchFunctionMode):
    """Raises at the first read of any tensor's `grad`."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function == vars(Tensor.__base__)["grad"].__get__:
            raise _GradientExpected
        return function(*args, **(kwargs or {}))
