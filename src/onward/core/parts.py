"""The parts of a checkpoint that any model has: its weights, those that were scored, and its flags."""

from collections.abc import Callable
from typing import Any

from torch import nn

from onward.base.stateful import Part, ResumeInfo
from onward.checkpoints.checkpointer import TriedPart
from onward.compute.distributed.world import World
from onward.compute.master_weights import widen_as_stored
from onward.compute.tensors import same_tensors
from onward.compute.weights import copy_of_weights, load_into, strip_compile_prefix, weights_of
from onward.core.loadable import refuse_unloadable


class ModelWeights(TriedPart):
    holds_weights = rewinds = True

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def state_dict(self) -> dict[str, Any]:
        return weights_of(self._model)

    def load_state_dict(self, state: dict[str, Any], resume: ResumeInfo) -> None:
        if not resume.in_memory:
            if resume.settings.get("precision"):  # a layer may have been thawed, and widened then
                widen_as_stored(self._model, (), state)
            load_into(self._model, state)

    def rewind(self, state: dict[str, Any]) -> None:
        load_into(self._model, state)

    def try_loading(self, read_back: Callable[[Any], Any]) -> None:
        refuse_unloadable(self._model, read_back)


class ScoredWeights(Part):
    """The weights that this step's score is of, if they have been changed since."""

    holds_weights = True

    def __init__(self, model: nn.Module, world: World) -> None:
        self._model, self._world = model, world
        self.weights: dict[str, Any] | None = None

    def copy(self) -> None:
        self.weights = copy_of_weights(self._model)

    def drop_if_unchanged(self) -> None:
        if self.weights is not None and all(
            self._world.all_gather(same_tensors(self.weights, weights_of(self._model)))
        ):
            self.weights = None

    def state_dict(self) -> dict[str, Any] | None:
        return self.weights

    def load_state_dict(self, state: dict[str, Any], resume: ResumeInfo) -> None:
        self.weights = state


class TrainingFlags(Part):
    """Which parameters are frozen and which modules are in eval mode, as far as the run itself has changed that.

    A state dict holds neither. Code that has thawed the backbone once and for all would not do it again.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._at_start: dict[str, bool] = {}
        self._changed: dict[str, bool] = {}

    def _places(self) -> dict[str, tuple[Any, str]]:
        places: dict[str, tuple[Any, str]] = {}
        for flag, named in (
            ("training", self._model.named_modules()),
            ("requires_grad", self._model.named_parameters()),
        ):
            places |= {f"{strip_compile_prefix(name)}:{flag}": (holder, flag) for name, holder in named}
        return places

    def start(self) -> list[str]:
        """Puts back what was loaded, once the code of a start has run, and tells what that has changed."""
        places, changes = self._places(), []
        for key, value in (self._at_start | self._changed).items():
            holder, flag = places.get(key, (None, ""))
            if holder is not None and getattr(holder, flag) != value:
                setattr(holder, flag, value)
                changes.append(f"{key.replace(':', '.').lstrip('.')} = {value}")
        self._at_start = {key: getattr(*place) for key, place in places.items()}
        return changes

    def state_dict(self) -> dict[str, bool]:
        now = {key: getattr(*place) for key, place in self._places().items()}
        return {
            key: value for key, value in now.items() if key in self._changed or self._at_start.get(key, value) != value
        }

    def load_state_dict(self, state: dict[str, bool], resume: ResumeInfo) -> None:
        self._changed = state
        if resume.current:  # the model keeps what it has
            self._changed = self.state_dict()
