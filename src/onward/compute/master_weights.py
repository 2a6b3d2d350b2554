"""Keeps trained weights in float32 under mixed precision. In 16 bits, most updates are rounded away."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import batchnorm
from torch.optim import Optimizer

from onward.base.errors import UsageError
from onward.compute.dtensor import is_sharded
from onward.compute.optimizers import trained_parameters
from onward.compute.weights import by_plain_name

_NARROW = (torch.bfloat16, torch.float16)
# Autocast does not cast for these everywhere, and they refuse a float32 input beside weights of 16 bits.
_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, batchnorm._NormBase)


def has_narrow_weights(model: nn.Module) -> bool:
    return any(weight.dtype in _NARROW for weight in model.parameters())


def narrow_trained(optimizers: Sequence[Optimizer]) -> list[Tensor]:
    """Lists the trained parameters of 16 bits. A quantised one is of a subclass, and left out."""
    narrow = [weight for weight in trained_parameters(optimizers) if weight.dtype in _NARROW]
    return [weight for weight in narrow if type(weight) is nn.Parameter or is_sharded(weight)]


def widen_trained(model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
    """Converts the trained parameters to float32, in place. A frozen base stays as small as it is."""
    narrow = narrow_trained(optimizers)
    if any(is_sharded(weight) or hasattr(weight, "successor") for weight in narrow):
        raise UsageError(
            f"the model was sharded with trained weights in {narrow[0].dtype}, where most updates are rounded away; "
            "call model.float() before it is sharded"
        )
    _widen(model, optimizers, narrow)


def widen_as_stored(model: nn.Module, optimizers: Sequence[Optimizer], stored: Mapping[str, Any]) -> None:
    """Converts the parameters that the run has had in float32, so that loading does not round them."""
    narrow: list[Tensor] = [
        weight
        for name, weight in by_plain_name(model.named_parameters()).items()
        if weight.dtype in _NARROW and type(weight) is nn.Parameter
        if getattr(stored.get(name), "dtype", None) is torch.float32
    ]
    _widen(model, optimizers, narrow)


def _widen(model: nn.Module, optimizers: Sequence[Optimizer], weights: list[Tensor]) -> None:
    if not weights:
        return
    tensors = dict.fromkeys(weights)
    for module in model.modules():
        if isinstance(module, _NORMS):
            tensors |= dict.fromkeys([*module.parameters(recurse=False), *module.buffers(recurse=False)])
        elif any(weight in tensors for weight in module.parameters(recurse=False)):
            tensors |= dict.fromkeys(module.buffers(recurse=False))
    for tensor in [tensor for tensor in tensors if tensor.dtype in _NARROW and not is_sharded(tensor)]:
        for state in (optimizer.state.get(tensor, {}) for optimizer in optimizers):
            state |= {key: value.float() for key, value in state.items() if _is_narrow_moment(value)}
        gradient, tensor.grad = tensor.grad, None
        tensor.data = tensor.data.float()
        tensor.grad = None if gradient is None else gradient.float()


def _is_narrow_moment(value: object) -> bool:
    return type(value) is Tensor and value.dtype in _NARROW
