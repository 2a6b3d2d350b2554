"""Activation checkpointing: a block keeps only its inputs, and runs again in the backward pass."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from onward.base.errors import UsageError
from onward.base.nested import leaves, map_leaves, tensors_in
from onward.compute.blocks import blocks_of
from onward.objects.block_state import BlockState, BlockWatch
from onward.objects.values import GENERATORS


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
            if isinstance(own, _CheckpointedForward):  # as in a copy that a hook has made
                continue
            if own is not None:
                undo.callback(vars(block).update, forward=own)
            vars(block)["forward"] = _CheckpointedForward(block)
            undo.callback(vars(block).pop, "forward", None)
        yield


class _CheckpointedForward:
    """An object rather than a closure, so that a copy of the model calls its own blocks."""

    def __init__(self, block: nn.Module) -> None:
        self._forward = block.forward
        self._watch = BlockWatch(block)
        self._has_state = self._watch.finds_arrays_or_generators()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self._forward(*args, **kwargs)
        if not torch.compiler.is_compiling():
            return self._checkpoint(args, kwargs)
        if self._has_state or any(map(_is_key_value_cache, (*args, *kwargs.values()))):
            return torch.compiler.disable(self._checkpoint)(args, kwargs)
        states: list[BlockState] = []

        def run(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return self._forward(*args, **kwargs)
            # The compiler has given up on the block, as it does on one that writes to an attribute.
            if not states:
                states.append(self._watch.state(()))
                return self._forward(*args, **kwargs)
            with states[0].restored():
                return self._forward(*args, **kwargs)

        return checkpoint(run, *args, use_reentrant=False, **kwargs)

    def _checkpoint(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs the block under a checkpoint, whose second run finds all as the first one did, and changes nothing.

        Otherwise BatchNorm would count a batch twice, spectral normalisation would give the gradient of other
        weights, and a list of features or a cache that has grown since would give the block other inputs.
        """
        arguments = _copy_of_arguments((args, kwargs))
        before = self._watch.state([leaf for leaf in leaves(arguments) if isinstance(leaf, GENERATORS)])
        first_call = [partial(self._forward, *args, **kwargs)]

        def run(*_: Tensor) -> Any:
            if first_call:
                return first_call.pop()()
            same_args, same_kwargs = _copy_of_arguments(arguments)
            with before.restored():
                return self._forward(*same_args, **same_kwargs)

        # From the tensors, torch learns whose generators to restore, and refuses an input that was changed in place.
        output = checkpoint(run, *tensors_in(arguments), use_reentrant=False)
        before.drop_large_constants()
        return output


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
