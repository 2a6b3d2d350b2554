"""Sharded parameters that are gathered in bf16, while their gradients are reduced and applied in float32.

Autocast alone would cast each gathered block, and autograd would keep all those copies until the backward pass.
"""

from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from onward.base.nested import tensors_in

# Inputs are left to autocast: a waveform or a time step would not survive a cast to bf16.
BF16_POLICY = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)


def adapt_to_bf16(model: nn.Module, device: torch.device) -> None:
    """Lets the model run with bf16 parameters wherever it ran with float32 ones. Call it before sharding."""
    for module in model.modules():
        own = list(module.parameters(recurse=False))
        like_a_norm = own and all(each.ndim == 1 for each in own) and not any(True for _ in module.children())
        if like_a_norm or isinstance(module, nn.RNNBase):
            _Float32Parameters().register(module)
    _AlwaysAutocast(device).register(model)


class _Float32Parameters:
    """Norm layers and RNNs refuse bf16 parameters beside float32 inputs or statistics, even under autocast."""

    def __init__(self) -> None:
        self._gathered: dict[str, Any] = {}

    def register(self, module: nn.Module) -> None:
        module.register_forward_pre_hook(self._widen)
        module.register_forward_hook(self._restore, always_call=True)

    def _widen(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        others = tensors_in([*args[:1], *module._buffers.values()])
        if any(each.dtype is torch.float32 for each in others):
            self._gathered = {name: each for name, each in module._parameters.items() if each is not None}
            module._parameters.update({name: each.float() for name, each in self._gathered.items()})

    def _restore(self, module: nn.Module, args: object, output: object) -> None:
        module._parameters.update(self._gathered)
        self._gathered = {}


class _AlwaysAutocast:
    """For the script's own calls of the model, which give it float32 inputs outside a review."""

    def __init__(self, device: torch.device) -> None:
        self._device_type = device.type
        self._entered: list[torch.autocast | None] = []

    def register(self, model: nn.Module) -> None:
        model.register_forward_pre_hook(self._enter)
        model.register_forward_hook(self._exit, always_call=True)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _enter(self, *_: object) -> None:
        needed = not torch.is_autocast_enabled(self._device_type)
        self._entered.append(torch.autocast(self._device_type, torch.bfloat16).__enter__() if needed else None)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _exit(self, *_: object) -> None:
        if self._entered and (autocast := self._entered.pop()) is not None:
            autocast.__exit__(None, None, None)
