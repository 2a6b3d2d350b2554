"""Looks at each operator of a trial call: whether a graph could hold it, and which lasting tensors it writes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode

from onward.base.nested import tensors_in
from onward.capture.source import at_current_line

aten = torch.ops.aten

_COPIES = (aten._to_copy.default, aten.copy_.default)
_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_WRITTEN_UNDECLARED = ("running_mean", "running_var")  # by BatchNorm's operators


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided and not tensor.is_nested


def written_by(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[Tensor]:
    for index, argument in enumerate(operator._schema.arguments):
        if (argument.alias_info is not None and argument.alias_info.is_write) or argument.name in _WRITTEN_UNDECLARED:
            yield from tensors_in(args[index] if index < len(args) else kwargs.get(argument.name))


class Backup:
    """Copies of tensors, on the host, as the device has little memory to spare."""

    def __init__(self, tensors: Iterable[Tensor] = ()) -> None:
        self._copies: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}
        for tensor in tensors:
            self.add(tensor)

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensor, _ in self._copies.values()]

    def add(self, tensor: Tensor) -> None:
        place = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
        if place not in self._copies and 0 not in tensor.stride():  # an expanded tensor cannot be written
            self._copies[place] = (tensor.data, tensor.detach().to("cpu", copy=True))

    def restore(self) -> None:
        for tensor, copy in reversed(self._copies.values()):  # where two overlap, the earlier has the older values
            tensor.copy_(copy)


class Probe(TorchDispatchMode):
    """A tensor is lasting if it was there before the call, as weights are.

    Args:
        inputs: Made for this call, so not lasting.
        backup: Takes each lasting tensor before it is written.

    Attributes:
        obstacle: The first that it has met.
        used: The memory of the lasting tensors, which must stay allocated for as long as a graph reads it.
    """

    def __init__(self, device: torch.device, inputs: Iterable[Tensor], backup: Backup) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device, self._backup = device, backup
        self._new: WeakSet[UntypedStorage] = WeakSet(each.untyped_storage() for each in inputs)
        self.used: set[UntypedStorage] = set()
        self.obstacle: str | None = None

    def __torch_dispatch__(
        self, operator: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        given = tensors_in((args, kwargs))
        plain = [each for each in given if is_plain(each)]
        if operator is aten.lift_fresh.default:  # as `torch.tensor` ends
            self._new.update(each.untyped_storage() for each in plain)
        lasting = [each for each in plain if each.untyped_storage() not in self._new]
        self.used.update(each.untyped_storage() for each in lasting)
        for tensor in written_by(operator, args, kwargs):
            if is_plain(tensor) and tensor.untyped_storage() in self.used:
                self._backup.add(tensor)
        result = operator(*args, **kwargs)
        made = tensors_in(result)
        storages = [each.untyped_storage() for each in made if is_plain(each)]
        self._new.update(each for each in storages if each not in self.used)
        if self.obstacle is None and (obstacle := self._obstacle(operator, args, given, lasting, made)):
            self.obstacle = obstacle.format(at=at_current_line())
        return result

    def _obstacle(
        self, operator: Any, args: Sequence[Any], given: list[Tensor], lasting: list[Tensor], made: list[Tensor]
    ) -> str | None:
        if not all(map(is_plain, given + made)):
            return "it uses a sparse, nested or subclassed tensor{at}"
        if elsewhere := [each.device for each in lasting if each.device != self._device]:
            return f"it uses a tensor that lives on {elsewhere[0]}{{at}}; make that a buffer of the model"
        devices = {each.device for each in given + made}
        if self._device not in devices:
            return None  # a constant, worked out on the host
        from_host = any(each.ndim and each.device != self._device for each in given)  # a single number is passed along
        if from_host or (len(devices) > 1 and operator in _COPIES):
            return "it copies between the host and the device{at}"
        if operator is aten.index.Tensor:
            waits = any(index is not None and index.dtype is torch.bool for index in args[1])
        else:
            waits = not _WAITING.isdisjoint(operator.tags)
        return "it waits for a value on the device{at}, as item(), an `if` or a boolean mask does" if waits else None
