"""`Compute(tune=True)`: changes that make a run faster, and may alter its rounding but never its method."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn, optim

from onward.core.errors import UsageError
from onward.loop.first_weights import dry_run
from onward.loop.loop import Run
from onward.step.optimizer import OptimizerState

_FUSED = (optim.Adam, optim.AdamW, optim.SGD)


def tune(run: Run, stored: Mapping[str, Any] | None) -> dict[str, Any]:
    """Gives its choices. Those `stored` by an earlier start on this kind of device are taken again as they are."""
    device = run.runtime.device.type
    if stored is None or stored["device"] != device:
        optimizers = {updater.label: _kernel(run, updater) for updater in run.updaters}
        stored = {"device": device, "optimizers": optimizers, "channels_last": _takes_channels_last(run)}
    channels_last = stored["channels_last"] and not run.runtime.sharded
    if channels_last:
        _lay_out(run.model, torch.channels_last)
    said = ["channels-last convolutions"] * channels_last + ["TF32 matrix products"] * (device == "cuda")
    for updater in run.updaters:
        if kernel := stored["optimizers"].get(updater.label):
            for group in updater.optimizer.param_groups:
                group[kernel] = True
            said.append(f"{kernel} {type(updater.optimizer).__name__}")
        updater.follow_parameters()
    run.logger.inform(f"tuned: {', '.join(said) or 'nothing applies'}")
    return dict(stored)


def _kernel(run: Run, updater: OptimizerState) -> str | None:
    """The user's own choice of kernel stands."""
    optimizer, parameters = updater.optimizer, updater.parameters()
    sparse = any(getattr(module, "sparse", False) is True for module in run.model.modules())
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


def _takes_channels_last(run: Run) -> bool:
    """Tried on a batch, since a model that calls `view` on a convolution's output fails in that layout."""
    if run.runtime.sharded or not any(isinstance(each, nn.Conv2d | nn.ConvTranspose2d) for each in run.model.modules()):
        return False
    _lay_out(run.model, torch.channels_last)
    try:
        dry_run(run)
    except (RuntimeError, UsageError) as error:
        _lay_out(run.model, torch.contiguous_format)
        run.logger.inform(f"not tuned: channels-last, as a trial batch failed ({str(error).splitlines()[0]})")
        return False
    return True
