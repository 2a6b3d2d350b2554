"""Activation checkpointing: a block keeps only its inputs, and runs again in the backward pass."""

import copy
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from onward.base.errors import UsageError
from onward.base.nested import map_leaves, tensors_in
from onward.compute.blocks import blocks_of
from onward.compute.tensors import exact_copy


@contextmanager
def recomputing(model: nn.Module) -> Iterator[None]:
    """Checkpoints each block's `forward` for a while. No module is wrapped, so the model's keys stay."""
    blocks = blocks_of(model)
    if not blocks:
        raise UsageError(
            "recompute=True has found no blocks in the model; put its repeated layers in an nn.ModuleList or "
            "nn.Sequential, or call torch.utils.checkpoint yourself"
        )
    with ExitStack() as undo:
        for block in blocks:
            own = vars(block).get("forward")
            if isinstance(own, _CheckpointedForward):  # an evaluation from a hook finds it so
                continue
            if own is not None:
                undo.callback(vars(block).update, forward=own)
            vars(block)["forward"] = _CheckpointedForward(block)
            undo.callback(vars(block).pop, "forward", None)
        yield


class _CheckpointedForward:
    """An object rather than a closure, so that a copy of the model calls its own blocks."""

    def __init__(self, block: nn.Module) -> None:
        self._block, self._forward = block, block.forward
        self._has_buffers = any(True for _ in block.buffers())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self._forward(*args, **kwargs)
        if not torch.compiler.is_compiling():
            return self._checkpoint(args, kwargs)
        if self._has_buffers or any(map(_is_key_value_cache, (*args, *kwargs.values()))):
            return torch.compiler.disable(self._checkpoint)(args, kwargs)
        return checkpoint(self._forward, *args, use_reentrant=False, **kwargs)

    def _checkpoint(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs the block under a checkpoint, whose second run finds all as the first one did, and changes nothing.

        Otherwise BatchNorm would count a batch twice, spectral normalisation would give the gradient of other
        weights, and a list of features or a cache that has grown since would give the block other inputs.
        """
        arguments, before = _copy_of_arguments((args, kwargs)), _BlockState(self._block, copies_buffers=True)
        first_call = [partial(self._forward, *args, **kwargs)]

        def run(*_: Tensor) -> Any:
            if first_call:
                return first_call.pop()()
            same_args, same_kwargs = _copy_of_arguments(arguments)
            with before.restored():
                return self._forward(*same_args, **same_kwargs)

        # From the tensors, torch learns whose generators to restore, and refuses an input that was changed in place.
        return checkpoint(run, *tensors_in(arguments), use_reentrant=False)


class _BlockState:
    """The attributes and buffers of a block's modules, and the random generators that torch does not restore."""

    def __init__(self, block: nn.Module, *, copies_buffers: bool) -> None:
        self._block = block
        self._python, self._numpy = random.getstate(), np.random.get_state()
        self._attributes = {module: vars(module).copy() for module in block.modules()}
        self._buffers = {module: dict(module._buffers.items()) for module in self._attributes if module._buffers}
        if copies_buffers:  # no version counter shows the writes of BatchNorm's kernel, or those through .data
            self._buffers = {module: exact_copy(buffers) for module, buffers in self._buffers.items()}

    @contextmanager
    def restored(self) -> Iterator[None]:
        now = _BlockState(self._block, copies_buffers=False)
        self._put_back(exact_copy)  # a second backward pass needs them again
        try:
            yield
        finally:
            now._put_back(dict)

    def _put_back(self, taken: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        for module, attributes in self._attributes.items():
            vars(module).clear()
            vars(module).update(attributes)
        for module, buffers in self._buffers.items():
            for name, buffer in taken(buffers).items():
                module._buffers[name] = buffer


def _is_key_value_cache(value: object) -> bool:
    """Tells whether it is a cache of Hugging Face's, to which each layer appends, by default in training too."""
    return type(value).__name__.endswith("Cache") and hasattr(value, "get_seq_length")


def _copy_of_arguments(arguments: Any) -> Any:
    """Puts new containers and caches around the same tensors."""

    def copied(leaf: Any) -> Any:
        if not _is_key_value_cache(leaf):
            return leaf
        with _SharingTensors():
            return copy.deepcopy(leaf)

    return map_leaves(copied, arguments)


class _SharingTensors(TorchFunctionMode):
    """Makes a deep copy hold the tensors of the original."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return args[0] if function is Tensor.__deepcopy__ else function(*args, **(kwargs or {}))
