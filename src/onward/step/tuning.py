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
    """Gives its choices. Those `stored` by an earlier start on this kind of device are taken again as they are.

    `trial` runs the model on a batch.
    """
    device = runtime.device.type
    if stored is None or stored["device"] != device:
        stored = {
            "device": device,
            "optimizers": {each.label: fastest_kernel(model, each) for each in optimizers},
            "channels_last": not runtime.sharded and _takes_channels_last(model, trial, inform),
        }
    said = []
    if stored["channels_last"] and not runtime.sharded:
        _lay_out(model, torch.channels_last)
        said.append("channels-last convolutions")
    if device == "cuda" and matmul_precision() == "tf32":
        said.append("TF32 matrix products")
    for each in optimizers:
        if kernel := stored["optimizers"].get(each.label):
            for group in each.optimizer.param_groups:
                group[kernel] = True
            said.append(f"{kernel} {type(each.optimizer).__name__}")
        each.follow_parameters()
    inform(f"tuned: {', '.join(said) or 'nothing applies'}")
    return dict(stored)


def fastest_kernel(model: nn.Module, state: OptimizerState) -> str | None:
    """The user's own choice of kernel stands."""
    optimizer, parameters = state.optimizer, state.parameters()
    sparse = any(getattr(module, "sparse", False) is True for module in model.modules())
    stock = type(optimizer).__module__.startswith("torch.optim.")
    if sparse or not stock or not all(each.is_floating_point() for each in parameters):
        return None
    for group in optimizer.param_groups:
        if group.get("foreach", False) is not None or group.get("fused") is not None or group.get("differentiable"):
            return None
    fusable = type(optimizer) in _FUSED and all(each.device.type in ("cpu", "cuda") for each in parameters)
    return "fused" if fusable else "foreach"


def _lay_out(model: nn.Module, layout: torch.memory_format) -> None:
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
            for parameter in module.parameters():
                if parameter.ndim == 4:
                    parameter.data = torch.empty_like(parameter, memory_format=layout).copy_(parameter.detach())


def _takes_channels_last(model: nn.Module, trial: Callable[[], None], inform: Callable[[str], None]) -> bool:
    """Tried on a batch, since a model that calls `view` on a convolution's output fails in that layout."""
    if not any(isinstance(each, nn.Conv2d | nn.ConvTranspose2d) for each in model.modules()):
        return False
    _lay_out(model, torch.channels_last)
    try:
        trial()
    except (RuntimeError, UsageError) as error:
        _lay_out(model, torch.contiguous_format)
        inform(f"not tuned: channels-last, as a trial batch failed ({str(error).splitlines()[0]})")
        return False
    return True
