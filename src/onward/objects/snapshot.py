"""Remembers an experiment's objects as they are, and puts them back in place.

A deep copy would not do: closures and globals would go on pointing at the originals. Putting them back is both
how a tool leaves no trace, and how the resumed side of a check starts as a new process would.
"""

import copy
import io
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from onward.compute.tensors import copy_to, dense_parts, exact_copy, is_dense, overwrite, same_values
from onward.objects.experiment import ExperimentObjects
from onward.objects.tables import Attributes, Undo
from onward.objects.values import GENERATORS, generator_state, is_writable, set_generator_state
from onward.objects.walker import Slot

_SPARE_ITEMS = 20_000  # of the data's long lists, which may hold millions
_DATA_BYTES = 2**28  # of the data's arrays


class Snapshot:
    """The state of all the objects of an experiment.

    Args:
        earlier: Its copies of arrays are shared rather than made again.

    Attributes:
        parameters: Every parameter that was reached, by its path, whether or not the model has registered it.
        iterators: The running iterators, which cannot be wound back.
    """

    def __init__(self, objects: ExperimentObjects, earlier: "Snapshot | None" = None) -> None:
        self.parameters: dict[str, Tensor] = {}
        self.iterators: list[Slot] = []
        self._arrays: dict[int, Undo] = dict(earlier._arrays) if earlier else {}
        self._undo: list[Undo] = [Attributes(objects.owner).remember()]
        self._room = _DATA_BYTES
        for slot in objects.walk(_SPARE_ITEMS):
            value = slot.value
            if isinstance(value, Tensor | np.ndarray):
                self._keep_array(slot)
            elif isinstance(value, GENERATORS):
                self._undo.append(partial(set_generator_state, value, generator_state(value)))
            elif _is_running_iterator(value):
                self.iterators.append(slot)
            self._undo += [table.remember() for table in slot.tables if not table.is_fixed]

    def _keep_array(self, slot: Slot) -> None:
        array = slot.value
        if isinstance(array, nn.Parameter):
            self.parameters[slot.path] = array
        if id(array) in self._arrays:
            return
        if isinstance(array, np.ndarray) and not is_writable(array):
            return
        if is_dense(array) and (array.layout != torch.strided or array.is_meta):
            return
        trained = isinstance(array, nn.Parameter) or slot.path.startswith("model.") or ".state[" in slot.path
        if not trained and not is_lazy(array):
            size = sum(part.nbytes for part in dense_parts(array)) if isinstance(array, Tensor) else array.nbytes
            if size > self._room:
                return
            self._room -= size * slot.in_data
        if not isinstance(array, Tensor):
            self._arrays[id(array)] = partial(np.copyto, array, array.copy())
        else:
            self._arrays[id(array)] = _of_tensor(array) if is_dense(array) else _of_composite(array)

    def restore(self) -> None:
        for undo in (*self._undo, *self._arrays.values()):
            undo()


def _is_running_iterator(value: Any) -> bool:
    """Tells whether it is an iterator that keeps its place out of sight, as generators and `itertools` do."""
    opaque = isinstance(value, Iterator) and not isinstance(value, io.IOBase) and not hasattr(value, "__dict__")
    loading = type(value).__name__.endswith("DataLoaderIter")
    return (opaque or loading) and getattr(value, "gi_frame", True) is not None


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
    """Remembers a sparse, nested or quantised tensor, or one of a subclass."""
    values, needs_gradient = copy_to("cpu", tensor), tensor.requires_grad
    gradient = exact_copy(tensor.grad) if tensor.is_leaf else None

    def undo() -> None:
        if not same_values(tensor, values):
            overwrite(tensor, values)
        if tensor.is_leaf:
            tensor.requires_grad = needs_gradient
            tensor.grad = exact_copy(gradient)

    return undo
