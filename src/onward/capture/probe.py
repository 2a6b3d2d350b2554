"""Looks at each operator of a trial call: whether a graph could hold it, and which lasting tensors it writes."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage

from onward.base.nested import tensors_in
from onward.capture.source import at_current_line
from onward.capture.tensors import Backup, fits_graph
from onward.compute.torch_internals import intercepting_operators, written_arguments

aten = torch.ops.aten

_COPIES = ("aten::_to_copy", "aten::copy_")
_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Probe:
    """Follows the operators of one call. A tensor is lasting if it was there before the call, as weights are.

    Args:
        inputs: Made for this call, so not lasting.
        backup: Takes each lasting tensor before it is written.

    Attributes:
        obstacle: Why no graph can hold the call, going by the first operator that shows it.
        used: The memory of the lasting tensors, which must stay allocated for as long as a graph reads it.
    """

    def __init__(self, device: torch.device, inputs: Iterable[Tensor], backup: Backup) -> None:
        self._device, self._backup = device, backup
        self._new: WeakSet[UntypedStorage] = WeakSet(_storages(inputs))
        self.used: set[UntypedStorage] = set()
        self.obstacle: str | None = None

    def following(self) -> AbstractContextManager[object]:
        return intercepting_operators(self._call)

    def _call(self, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        given = tensors_in((args, kwargs))
        if operator is aten.lift_fresh.default:  # as `torch.tensor` ends
            self._new.update(_storages(given))
        lasting = [tensor for tensor in given if fits_graph(tensor) and tensor.untyped_storage() not in self._new]
        self.used.update(_storages(lasting))
        for tensor in tensors_in(list(written_arguments(operator, args, kwargs))):
            if fits_graph(tensor) and tensor.untyped_storage() in self.used:
                self._backup.add(tensor)
        result = operator(*args, **kwargs)
        made = tensors_in(result)
        self._new.update(storage for storage in _storages(made) if storage not in self.used)
        if self.obstacle is None and (obstacle := self._obstacle(operator, args, given, lasting, made)):
            self.obstacle = obstacle.format(at=at_current_line())
        return result

    def _obstacle(
        self, operator: Any, args: Sequence[Any], given: list[Tensor], lasting: list[Tensor], made: list[Tensor]
    ) -> str | None:
        if not all(map(fits_graph, given + made)):
            return "it uses a sparse, nested or subclassed tensor{at}"
        if elsewhere := [tensor.device for tensor in lasting if tensor.device != self._device]:
            return f"it uses a tensor that lives on {elsewhere[0]}{{at}}; make that a buffer of the model"
        devices = {tensor.device for tensor in given + made}
        if self._device not in devices:
            return None  # a constant, worked out on the host
        # A single number is passed along with the kernel.
        from_host = any(tensor.ndim and tensor.device != self._device for tensor in given)
        if from_host or (len(devices) > 1 and operator.name() in _COPIES):
            return "it copies between the host and the device{at}"
        if operator is aten.index.Tensor:
            waits = any(index is not None and index.dtype is torch.bool for index in args[1])
        else:
            waits = not _WAITING.isdisjoint(operator.tags)
        return "it waits for a value on the device{at}, as item(), an `if` or a boolean mask does" if waits else None


def _storages(tensors: Iterable[Tensor]) -> list[UntypedStorage]:
    return [tensor.untyped_storage() for tensor in tensors if fits_graph(tensor)]
