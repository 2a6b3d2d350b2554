"""The part of a checkpoint that holds an average of the weights."""

from collections.abc import Callable
from typing import Any

from torch import nn

from onward.base.stateful import Part
from onward.compute.weights import weights_of
from onward.core.parts import ScoredWeights


class AveragedWeights(Part):
    """An average as a whole state dict. What it takes from the model is taken as validation saw it."""

    holds_weights = derived = True

    def __init__(self, overrides: Callable[[], dict[str, Any] | None], model: nn.Module, scored: ScoredWeights) -> None:
        self._overrides, self._model, self._scored = overrides, model, scored

    def state_dict(self) -> dict[str, Any] | None:
        if (overrides := self._overrides()) is None:
            return None
        return (self._scored.weights or weights_of(self._model)) | overrides
