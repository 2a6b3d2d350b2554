"""Remembers a trainer's objects as they are, and puts them back in place.

A deep copy would not do: closures and globals would go on pointing at the originals. Putting them back is both
how a tool leaves no trace, and how the resumed side of a check starts as a new process would.
"""

import copy
import io
import operator
import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import CellType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from onward.compute.tensors import copy_to, dense_parts, exact_copy, is_dense, overwrite, same_values
from onward.loop.trainer import Trainer
from onward.tools.object_walker import GENERATORS, PLAIN, Global, ObjectWalker, Reached, attributes

_SPARE_ITEMS = 20_000  # of the data's long lists, which may hold millions
_DATA_BYTES = 2**28  # of the data's arrays
_ABSENT = object()

Undo = Callable[[], object]


class ObjectSnapshot:
    """The state of everything that a trainer reaches.

    Args:
        earlier: Its copies of arrays are shared rather than made again.

    Attributes:
        parameters: Every parameter that was reached, by its path, whether or not the model has registered it.
        iterators: Those that cannot be wound back.
    """

    def __init__(self, trainer: Trainer, earlier: "ObjectSnapshot | None" = None) -> None:
        self.parameters: dict[str, Tensor] = {}
        self.iterators: list[Reached] = []
        self._arrays: dict[int, Undo] = dict(earlier._arrays) if earlier else {}
        self._undo: list[Undo] = [_of_attributes(trainer)]
        self._room = _DATA_BYTES
        reach = ObjectWalker(trainer)
        for reached in reach.walk(_SPARE_ITEMS):
            value = reached.value
            if isinstance(value, PLAIN):
                continue
            if isinstance(value, Tensor | np.ndarray):
                self._keep_array(reached)
            elif _is_running_iterator(value):
                self.iterators.append(reached)
            elif (undo := _of_content(value)) is not None:
                self._undo.append(undo)
            if reach.enters(value):
                self._undo.append(_of_attributes(value))

    def _keep_array(self, reached: Reached) -> None:
        array = reached.value
        if isinstance(array, nn.Parameter):
            self.parameters[reached.path] = array
        if id(array) in self._arrays:
            return
        if isinstance(array, np.ndarray) and (isinstance(array, np.memmap) or not array.flags.writeable):
            return
        if is_dense(array) and (array.layout != torch.strided or array.is_meta):
            return
        trained = isinstance(array, nn.Parameter) or reached.path.startswith("model.") or ".state[" in reached.path
        if not trained and not is_lazy(array):
            size = sum(part.nbytes for part in dense_parts(array)) if isinstance(array, Tensor) else array.nbytes
            if size > self._room:
                return
            self._room -= size * reached.in_data
        if not isinstance(array, Tensor):
            self._arrays[id(array)] = partial(np.copyto, array, array.copy())
        else:
            self._arrays[id(array)] = _of_tensor(array) if is_dense(array) else _of_composite(array)

    def restore(self) -> None:
        for undo in (*self._undo, *self._arrays.values()):
            undo()


def generator_state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return None if isinstance(generator, random.SystemRandom) else generator.getstate()
    if isinstance(generator, torch.Generator | np.random.RandomState):
        return generator.get_state()
    return getattr(generator, "bit_generator", generator).state


def _set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator | np.random.RandomState):
        generator.set_state(state)
    elif not isinstance(generator, random.Random):
        getattr(generator, "bit_generator", generator).state = state
    elif state is not None:
        generator.setstate(state)


def _is_running_iterator(value: Any) -> bool:
    """Whether it keeps its place out of sight, as generators and those of `itertools` do."""
    opaque = isinstance(value, Iterator) and not isinstance(value, io.IOBase) and not hasattr(value, "__dict__")
    loading = type(value).__name__.endswith("DataLoaderIter")
    return (opaque or loading) and getattr(value, "gi_frame", True) is not None


def _of_content(value: Any) -> Undo | None:
    if isinstance(value, GENERATORS):
        return partial(_set_generator_state, value, generator_state(value))
    if isinstance(value, Global):
        return partial(_assign, value, value.namespace.get(value.name, _ABSENT))
    if isinstance(value, CellType):
        with suppress(ValueError):  # an empty one
            return partial(setattr, value, "cell_contents", value.cell_contents)
    if isinstance(value, dict):
        return partial(_refill_dict, value, list(value), list(value.values()))
    if isinstance(value, list | deque | set | bytearray):
        return partial(_refill, value, list(value))
    return None


def _assign(variable: Global, value: Any) -> None:
    if value is _ABSENT:
        variable.namespace.pop(variable.name, None)
    else:
        variable.namespace[variable.name] = value


def _holds(container: Any, items: list[Any]) -> bool:
    return len(container) == len(items) and all(map(operator.is_, container, items))


def _refill(container: Any, items: list[Any]) -> None:
    if not _holds(container, items):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)


def _refill_dict(container: dict[Any, Any], keys: list[Any], values: list[Any]) -> None:
    if not (_holds(container, keys) and _holds(container.values(), values)):
        container.clear()
        for key, value in zip(keys, values, strict=True):
            container[key] = value


def _of_attributes(holder: Any) -> Undo:
    kind, before = type(holder), attributes(holder)
    base: Any = type if isinstance(holder, type) else object  # past a module's or a frozen dataclass's own rules

    def undo() -> None:
        if type(holder) is not kind:  # as lazy modules and parametrisations do
            base.__setattr__(holder, "__class__", kind)
        now = attributes(holder)
        own = vars(holder) if base is object and hasattr(holder, "__dict__") else {}
        for name in now.keys() - before.keys():
            if own.pop(name, _ABSENT) is _ABSENT:
                base.__delattr__(holder, name)
        for name, value in before.items():
            if name in own:
                own[name] = value
            elif now.get(name, _ABSENT) is not value:
                base.__setattr__(holder, name, value)

    return undo


def _of_tensor(tensor: Tensor) -> Undo:
    kind, needs_gradient = type(tensor), tensor.requires_grad
    storage, inference = tensor.data, not is_lazy(tensor) and tensor.is_inference()
    values = None if is_lazy(tensor) else tensor.detach().to("cpu", copy=True)
    gradient = tensor.grad if tensor.is_leaf else None
    gradient_values = None if gradient is None else gradient.clone()
    hooks = {name: copy.copy(getattr(tensor, name)) for name in ("_backward_hooks", "_post_accumulate_grad_hooks")}

    def undo() -> None:
        # Memory that is unchanged is not written to: it may be read-only, or shared between its elements.
        if values is not None and not torch.equal(storage.cpu(), values):
            with torch.inference_mode(inference):
                storage.copy_(values)
        if not tensor.is_leaf or inference:
            return
        tensor.grad = None
        tensor.data = storage  # it may have been moved to a device, or materialised
        tensor.requires_grad = needs_gradient
        if gradient is not None and gradient_values is not None:
            gradient.data = gradient_values.clone()
            tensor.grad = gradient
        for name, before in hooks.items():
            if (now := getattr(tensor, name)) is not None:
                now.clear()
                now.update(before or {})
        tensor.__class__ = kind

    return undo


def _of_composite(tensor: Tensor) -> Undo:
    """Of a sparse, nested or quantised tensor, or one of a subclass."""
    values, needs_gradient = copy_to("cpu", tensor), tensor.requires_grad
    gradient = exact_copy(tensor.grad) if tensor.is_leaf else None

    def undo() -> None:
        if not same_values(tensor, values):
            overwrite(tensor, values)
        if tensor.is_leaf:
            tensor.requires_grad = needs_gradient
            tensor.grad = exact_copy(gradient)

    return undo
