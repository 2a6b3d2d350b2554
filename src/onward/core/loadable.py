"""Finds out before the first step whether a model takes its own state dict back."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from onward.base.errors import UsageError
from onward.base.seeding import preserved_randomness
from onward.compute.tensors import dense_parts
from onward.compute.weights import load_into, weights_of
from onward.objects.experiment import ExperimentObjects
from onward.objects.snapshot import Snapshot
from onward.objects.user_code import UserCode
from onward.objects.walker import Roots, Slot

_EXTRA_STATE = ("get_extra_state", "set_extra_state")
_METHODS = ("state_dict", "load_state_dict", "_save_to_state_dict", "_load_from_state_dict", *_EXTRA_STATE)
_HOOKS = ("_state_dict_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")
_WRITES = {"__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__"}
_LIBRARIES = ("torch.", "bitsandbytes.")  # `load_into` knows how their modules save and load


def refuse_unloadable(model: nn.Module, read_back: Callable[[Any], Any]) -> None:
    """Loads the model's own state into it, for a trial that copies no weight and leaves no trace.

    Args:
        read_back: Gives a value as it would come out of a checkpoint.
    """
    if all(map(_saves_as_usual, model.modules())):
        return
    with preserved_randomness(torch.cuda.default_generators):
        untouched = _WithoutTensors(_ModelObjects(model))
        try:
            state = weights_of(model)
            state |= {key: read_back(value) for key, value in state.items() if not isinstance(value, Tensor)}
            with _ReadOnly(untouched.tensors):
                load_into(model, state, "its own state dict")
        except Exception as error:
            reason = str(error) if isinstance(error, UsageError) else f"loading it raises {error!r}"
            reason = " ".join(reason.split()).rstrip(". ")
            raise UsageError(
                f"a checkpoint of this model could not be loaded: {reason:.800}. {_cure(model)}"
            ) from error
        finally:
            untouched.restore()


def _saves_as_usual(module: nn.Module) -> bool:
    functions = [getattr(module, name, None) for name in _METHODS]
    functions += [getattr(hook, "hook", hook) for name in _HOOKS for hook in getattr(module, name, {}).values()]
    return all(str(getattr(function, "__module__", "")).startswith(_LIBRARIES) for function in functions)


def _cure(model: nn.Module) -> str:
    for module in model.modules():
        lacking = [name for name in _EXTRA_STATE if getattr(type(module), name, None) is getattr(nn.Module, name)]
        if len(lacking) == 1:
            return f"{type(module).__name__} lacks {lacking[0]}; define both {' and '.join(_EXTRA_STATE)}, or neither"
    return (
        "Have load_state_dict take all that state_dict gives, and ask for no more: register what you add as a buffer, "
        "or take it back in a register_load_state_dict_pre_hook. Frozen weights need not be left out, as they are "
        "written once"
    )


class _ModelObjects(ExperimentObjects):
    def __init__(self, model: nn.Module) -> None:
        super().__init__(self, UserCode())
        self._model = model

    def roots(self) -> tuple[Roots, Roots]:
        return [("model", self._model)], []


class _WithoutTensors(Snapshot):
    """A snapshot that lists the tensors, where copying them would double the model's memory."""

    def __init__(self, objects: ExperimentObjects) -> None:
        self.tensors: list[Tensor] = []
        super().__init__(objects)

    def _keep_array(self, slot: Slot) -> None:
        if isinstance(slot.value, Tensor):
            self.tensors.append(slot.value)
        else:
            super()._keep_array(slot)


class _ReadOnly(TorchFunctionMode):
    """Passes over whatever would write to these tensors, or to a view of one."""

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self._memory = {_memory_of(part) for tensor in tensors for part in (tensor, *dense_parts(tensor))}

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        in_place = name in _WRITES or (name.endswith("_") and not name.endswith("__"))
        target = next(iter((*args, *kwargs.values())), None) if in_place else kwargs.get("out")
        if isinstance(target, Tensor) and _memory_of(target) in self._memory:
            return target
        return function(*args, **kwargs)


def _memory_of(tensor: Tensor) -> int:
    """Gives the address of its storage, or its own identity if it has none."""
    try:
        return tensor.untyped_storage().data_ptr() or id(tensor)
    except (RuntimeError, ValueError):
        return id(tensor)
