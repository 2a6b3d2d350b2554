"""The tensors that a graph reads and writes: how they are found, backed up, compared, and kept at one address."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onward.base.nested import children, map_tensors

_MOST_KEPT = 2**26  # bytes of buffers; what is larger is taken for frozen weights or tables
_VALUES = (int, float, str, bytes, type(None), Enum, np.generic, PurePath)


def fits_graph(tensor: Tensor) -> bool:
    """Tells whether an address, a shape and strides say all about the tensor."""
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided and not tensor.is_nested


class Unfit(Exception):
    """Names a part that no graph can take or give."""


def layout_of(tree: Any, tensors: list[Tensor]) -> Hashable:
    """Gives all that a graph would freeze of inputs or results. Their tensors are appended to `tensors`."""
    kind: Any = type(tree)
    if isinstance(tree, Tensor):
        if not fits_graph(tree):
            raise Unfit("a sparse, nested or subclassed tensor")
        if tree.requires_grad:
            raise Unfit("a tensor that requires a gradient")
        tensors.append(tree)
        return tree.shape, tree.stride(), tree.dtype, tree.device
    if kind is tuple or kind is list:
        return kind, *[layout_of(item, tensors) for item in tree]
    if isinstance(tree, _VALUES):
        return kind, tree
    if (items := children(tree)) is None:
        raise Unfit(f"an object of the class {kind.__name__}")
    return kind, *[(key, layout_of(item, tensors)) for key, item in items.items()]


def with_tensors(tree: Any, tensors: Sequence[Tensor]) -> Any:
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), tree)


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


class Digest:
    """What a call gave and wrote, small enough to be compared with another call's."""

    def __init__(self, result: Any, written: Sequence[Tensor]) -> None:
        tensors: list[Tensor] = []
        self._layout = layout_of(result, tensors)
        self._sums = torch.tensor([_sum_and_norm(tensor) for tensor in (*tensors, *written)], dtype=torch.float64)

    def agrees_with(self, other: "Digest", *, exactly: bool) -> bool:
        """Compares sums and norms bit for bit, or for kernels that are not deterministic the norms alone, to 2 %."""
        if self._layout != other._layout:
            return False
        if exactly or not len(self._sums):
            return torch.allclose(self._sums, other._sums, rtol=0, atol=0, equal_nan=True)
        ours, theirs = self._sums[:, 1], other._sums[:, 1]
        noise = 1e-3 * float(ours.nan_to_num(0, 0, 0).median()) + 1e-6  # some gradients are rounding and no more
        return torch.allclose(ours, theirs, rtol=2e-2, atol=noise, equal_nan=True)


def _sum_and_norm(tensor: Tensor) -> list[float]:
    values = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double()
    return torch.stack([values.sum(), values.norm()]).tolist()


class BuffersBefore:
    """The model's buffers as a step has found them, on the device. Taking them costs one kernel for each dtype."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._tables = [module._buffers for module in model.modules() if module._buffers]
        self._held: list[tuple[Any, str, Tensor | None]] = []
        self._forms: list[object] | None = None
        self._groups: dict[object, tuple[list[Tensor], list[Tensor]]] = {}

    @torch.no_grad()
    def take(self) -> None:
        self._held = [(table, name, buffer) for table in self._tables for name, buffer in table.items()]
        buffers = [buffer for _, _, buffer in self._held if buffer is not None and fits_graph(buffer)]
        if (forms := [(id(buffer), buffer.shape, buffer.dtype) for buffer in buffers]) != self._forms:
            self._forms, self._groups, room = list(forms), {}, _MOST_KEPT
            for buffer in sorted(buffers, key=lambda buffer: buffer.nbytes):
                is_writable = 0 not in buffer.stride() and not buffer.is_inference()
                if is_writable and (room := room - buffer.nbytes) >= 0:
                    copies, originals = self._groups.setdefault((buffer.dtype, buffer.device), ([], []))
                    copies.append(torch.empty_like(buffer))
                    originals.append(buffer)
        for copies, originals in self._groups.values():
            torch._foreach_copy_(copies, originals)

    @torch.no_grad()
    def restore(self) -> None:
        for table, name, buffer in self._held:
            table[name] = buffer
        for copies, originals in self._groups.values():
            for copy, buffer in zip(copies, originals, strict=True):
                (buffer if buffer.shape == copy.shape else buffer.resize_(copy.shape)).copy_(copy)


class StaticGradients:
    """Gradients at fixed addresses, where one graph leaves them and the next finds them.

    Attributes:
        generation: Changes whenever a buffer is made.
    """

    def __init__(self) -> None:
        self._buffers: dict[Tensor, Tensor] = {}
        self.generation = 0

    def store(self, gradients: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        """Copies each parameter's gradient to its address. A sparse one has none, and is given back as it is."""
        dense = {parameter: gradient for parameter, gradient in gradients.items() if fits_graph(gradient)}
        for parameter, gradient in dense.items():
            if parameter not in self._buffers or _form(self._buffers[parameter]) != _form(gradient):
                self._buffers[parameter] = torch.empty_like(gradient)
                self.generation += 1
        stored = {parameter: self._buffers[parameter] for parameter in dense}
        if dense:
            with torch.no_grad():
                torch._foreach_copy_(list(stored.values()), list(dense.values()))
        return {**gradients, **stored}

    def settle(self, parameters: Sequence[Tensor]) -> tuple[bool, ...]:
        """Moves each gradient that is elsewhere to its address. Gives which parameters have a gradient."""
        gradients, buffers = [parameter.grad for parameter in parameters], self._buffers
        elsewhere = {
            parameter: gradient
            for parameter, gradient in zip(parameters, gradients, strict=True)
            if gradient is not None and gradient is not buffers.get(parameter)
        }
        if elsewhere:
            for parameter, buffer in self.store(elsewhere).items():
                parameter.grad = buffer
        return tuple([gradient is not None for gradient in gradients])

    def hand_out_copies(self, parameters: Sequence[Tensor]) -> None:
        """Gives the parameters copies of their gradients, for code that may keep one beyond the next replay."""
        static = [
            parameter
            for parameter in parameters
            if parameter.grad is not None and parameter.grad is self._buffers.get(parameter)
        ]
        if static:
            copies = torch._foreach_mul([self._buffers[parameter] for parameter in static], 1)  # one kernel for all
            for parameter, copy in zip(static, copies, strict=True):
                parameter.grad = copy


def _form(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device
