"""`Compute(tune=True)`: changes that make a run faster, and may alter its rounding but never its method."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn, optim

from onward.base.errors import UsageError
from onward.compute.compute import Runtime
from onward.compute.switches import matmul_precision
from onward.step.optimizer import OptimizerState

_FUSED = (optim.Adam, optim.AdamW, optim.SGD)


def tune(
    model: nn.Module,
    optimizers: Sequence[OptimizerState],
    runtime: Runtime,
    stored: Mapping[str, Any] | None,
    *,
    trial: Callable[[], None],
    inform: Callable[[str], None],
) -> dict[str, Any]:
    """Tunes the model and the optimizers, and gives its choices.

    Args:
        stored: The choices of an earlier start, which are taken again on the same kind of device.
        trial: Runs the model on a batch.
    """
    device = runtime.device.type
    if stored is None or stored["device"] != device:
        stored = {
            "device": device,
            "optimizers": {state.label: fastest_kernel(model, state) for state in optimizers},
            "channels_last": not runtime.sharded and _takes_channels_last(model, trial, inform),
        }
    said = []
    if stored["channels_last"] and not runtime.sharded:
        _lay_out(model, torch.channels_last)
        said.append("channels-last convolutions")
    if device == "cuda" and matmul_precision() == "tf32":
        said.append("TF32 matrix products")
    for state in optimizers:
        if kernel := stored["optimizers"].get(state.label):
            for group in state.optimizer.param_groups:
                group[kernel] = True
            said.append(f"{kernel} {type(state.optimizer).__name__}")
        state.follow_parameters()
    inform(f"tuned: {', '.join(said) or 'nothing applies'}")
    return dict(stored)


def fastest_kernel(model: nn.Module, state: OptimizerState) -> str | None:
    """Gives "fused" or "foreach", or None where neither applies or the user has chosen a kernel."""
    optimizer, parameters = state.optimizer, state.parameters()
    sparse = any(getattr(module, "sparse", False) is True for module in model.modules())
    if sparse or not state.step.is_stock or not all(parameter.is_floating_point() for parameter in parameters):
        return None
    for group in optimizer.param_groups:
        if group.get("foreach", False) is not None or group.get("fused") is not None or group.get("differentiable"):
            return None
    fusable = type(optimizer) in _FUSED and all(weight.device.type in ("cpu", "cuda") for weight in parameters)
    return "fused" if fusable else "foreach"


def _lay_out(model: nn.Module, layout: torch.memory_format) -> None:
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
            for parameter in module.parameters():
                if parameter.ndim == 4:
                    parameter.data = torch.empty_like(parameter, memory_format=layout).copy_(parameter.detach())


def _takes_channels_last(model: nn.Module, trial: Callable[[], None], inform: Callable[[str], None]) -> bool:
    """Tries that layout on a batch, since a model that calls `view` on a convolution's output fails in it."""
    if not any(isinstance(module, nn.Conv2d | nn.ConvTranspose2d) for module in model.modules()):
        return False
    _lay_out(model, torch.channels_last)
    try:
        trial()
    except (RuntimeError, UsageError) as error:
        _lay_out(model, torch.contiguous_format)
        inform(f"not tuned: channels-last, as a trial batch failed ({str(error).splitlines()[0]})")
        return False
    return True
