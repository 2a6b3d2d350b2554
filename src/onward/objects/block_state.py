"""What a block's forward pass may change beside its output, so that a second run can find it as the first one did."""

import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from torch import Tensor, nn

from onward.compute.tensors import exact_copy
from onward.objects.baseline import Baseline, Scope
from onward.objects.user_code import UserCode
from onward.objects.values import generator_state, is_plain, set_generator_state
from onward.objects.watched import Array, RandomGenerator, Root, Watched

_SMALL = 2**16  # bytes; a tensor up to this size counts as state even if no write to it is seen
_LARGEST = 2**26  # bytes; a tensor beyond this is taken for a table, and is not copied


class BlockWatch:
    """Knows the objects that a block reaches: its attributes, what they hold, and the globals that its code names.

    It walks them again only when one has been given a new object to hold.
    """

    def __init__(self, block: nn.Module) -> None:
        self.block = block
        self._walk()

    def __reduce__(self) -> tuple[Any, ...]:
        return _unwalked, (), {"block": self.block}  # a copy of the block has other objects

    def _walk(self) -> None:
        found = Baseline(Scope(self.block, UserCode()), roots=[Root.MODEL], reads_arrays=False).watched.values()
        self._arrays = [watched.value for watched in found if isinstance(watched, Array) and _may_be_state(watched)]
        self._generators = [watched.value for watched in found if isinstance(watched, RandomGenerator)]
        self._holders: list[Watched] | None = [
            watched for watched in found if not isinstance(watched, Array | RandomGenerator)
        ]

    def finds_arrays_or_generators(self) -> bool:
        return bool(self._arrays or self._generators) or any(True for _ in self.block.buffers())

    def holders(self) -> list[Watched]:
        """Gives the attributes, variables and containers, each with its present values as its first ones."""
        if self._holders is None:
            self._walk()
        present = []
        for holder in self._holders or ():
            keys = holder.differing()
            if not all(is_plain(holder.get(key)) for key in keys):
                self._walk()
                return self._holders or []
            present.append(holder.as_it_stands() if keys else holder)
        self._holders = present
        return present

    def state(self, given_generators: Sequence[Any]) -> "BlockState":
        holders = self.holders()
        return BlockState(self, holders, self._arrays, [*self._generators, *given_generators])


def _unwalked() -> BlockWatch:
    watch = BlockWatch.__new__(BlockWatch)
    watch._holders = None
    return watch


def _may_be_state(array: Array) -> bool:
    value = array.value
    if not 0 < array.size <= _LARGEST:
        return False
    return isinstance(value, np.ndarray) or (
        type(value) is Tensor and not (value.requires_grad or value.is_inference())
    )


class BlockState:
    """A block's state before one of its calls, with the random generators that torch does not restore."""

    def __init__(self, watch: BlockWatch, holders: list[Watched], arrays: list[Any], generators: list[Any]) -> None:
        self._watch, self._holders = watch, holders
        self._modules = _Modules(watch.block, copies_buffers=True)
        self._generators = [
            (generator, generator_state(generator)) for generator in (random._inst, np.random.mtrand._rand, *generators)
        ]
        self._tensors = [(array, array.clone(), array._version) for array in arrays if isinstance(array, Tensor)]
        self._arrays = [(array, array.copy()) for array in arrays if isinstance(array, np.ndarray)]

    def drop_large_constants(self) -> None:
        """Frees the copies of large tensors that the call has not written to, such as masks."""
        self._tensors = [
            (tensor, values, version)
            for tensor, values, version in self._tensors
            if values.nbytes <= _SMALL or tensor._version != version
        ]

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Returns to this state for a while. The block works on copies, since a second backward pass needs it again."""
        with ExitStack() as undo:
            undo.callback(_Modules(self._watch.block, copies_buffers=False).put_back, copies=False)
            undo.callback(_reset, self._watch.holders())
            _reset(self._holders)
            self._modules.put_back(copies=True)
            for generator, state in self._generators:
                undo.callback(set_generator_state, generator, generator_state(generator))
                set_generator_state(generator, state)
            for tensor, values, _ in self._tensors:
                undo.callback(setattr, tensor, "data", tensor.data)
                tensor.data = values.clone()
            for array, numbers in self._arrays:
                undo.callback(np.copyto, array, array.copy())
                np.copyto(array, numbers)
            yield


def _reset(holders: list[Watched]) -> None:
    for holder in holders:
        holder.reset(holder.differing())


class _Modules:
    """The buffers of a block's modules, and all their attributes: a walk leaves out torch's own, such as the mode."""

    def __init__(self, block: nn.Module, *, copies_buffers: bool) -> None:
        self._attributes = {module: vars(module).copy() for module in block.modules()}
        self._buffers = {module: dict(module._buffers.items()) for module in self._attributes if module._buffers}
        if copies_buffers:  # no version counter shows the writes of BatchNorm's kernel, or those through .data
            self._buffers = {module: exact_copy(buffers) for module, buffers in self._buffers.items()}

    def put_back(self, *, copies: bool) -> None:
        for module, attributes in self._attributes.items():
            vars(module).clear()
            vars(module).update(attributes)
        for module, buffers in self._buffers.items():
            for name, buffer in (exact_copy(buffers) if copies else buffers).items():
                module._buffers[name] = buffer
