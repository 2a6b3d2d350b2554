"""Optimizers with a `train` and an `eval` of their own, such as schedule-free ones.

They hold the parameters at one point to take gradients, and at another to be scored and shipped.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from onward.base.stateful import Part, ResumeInfo
from onward.compute.dtensor import placed_like
from onward.compute.tensors import same_values
from onward.step.optimizer import OptimizerState

_UNCHANGED = nullcontext()


class OptimizerModes(Part):
    """Switches their modes. `eval` and then `train` would round the parameters, so the training values are set aside.

    Checkpoints are taken in eval mode, and those values are this part's state.

    Args:
        enforce: Holds the weights to the hooks' constraints.
    """

    holds_weights = rewinds = True

    def __init__(self, optimizers: Sequence[OptimizerState], enforce: Callable[[], None]) -> None:
        self.optimizers = [state for state in optimizers if _has_modes(state.optimizer)]
        self._enforce = enforce
        self._training = False
        self._training_values: dict[str, Tensor] = {}

    def train(self) -> None:
        for state in self.optimizers:
            state.optimizer.train()  # type: ignore[attr-defined]
        self._training = True
        values, self._training_values = self._training_values, {}
        with torch.no_grad():
            for name, parameter in self._parameters().items():
                if name in values:
                    parameter.copy_(placed_like(values[name], parameter))

    def eval(self) -> None:
        """Switches to eval mode, without keeping the training values."""
        for state in self.optimizers:
            if any(state.optimizer.state.values()):  # before its first step there is one point only, and some raise
                state.optimizer.eval()  # type: ignore[attr-defined]
        if self._training and self.optimizers:
            self._enforce()
        self._training = False

    def evaluating(self, *, keep_edits: bool = False) -> AbstractContextManager[None]:
        """Switches to eval mode for a while. With `keep_edits`, training goes on from the parameters changed in it."""
        return self._evaluating(keep_edits) if self.optimizers and self._training else _UNCHANGED

    @contextmanager
    def _evaluating(self, keep_edits: bool) -> Iterator[None]:
        self._training_values = self._copies()
        self.eval()
        before = self._copies() if keep_edits else {}
        try:
            yield
        finally:
            now = self._parameters() if before else {}
            for name, values in before.items():
                if not same_values(values, now[name]):
                    self._training_values.pop(name, None)
            self.train()
            if keep_edits:
                self._enforce()

    def _parameters(self) -> dict[str, Tensor]:
        return {
            f"{state.label}/{name}": parameter
            for state in self.optimizers
            for name, parameter in state.named_parameters()
        }

    def _copies(self) -> dict[str, Tensor]:
        """Copies the parameters, except frozen ones without state, which no optimizer moves."""
        with_state = {id(key) for state in self.optimizers for key, moments in state.optimizer.state.items() if moments}
        return {
            name: parameter.detach().clone()
            for name, parameter in self._parameters().items()
            if parameter.requires_grad or id(parameter) in with_state
        }

    def state_dict(self) -> dict[str, Tensor] | None:
        return self._training_values or None

    def load_state_dict(self, state: dict[str, Tensor], resume: ResumeInfo) -> None:
        starts_afresh = any(state.starts_afresh(resume.changed) for state in self.optimizers)
        self._training_values = {} if resume.in_memory or starts_afresh else state

    def rewind(self, state: dict[str, Any] | None) -> None:
        self._training_values = state or {}


def _has_modes(optimizer: object) -> bool:
    return all(callable(getattr(optimizer, method, None)) for method in ("train", "eval"))
