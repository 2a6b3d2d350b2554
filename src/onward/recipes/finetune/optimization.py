"""The optimizer and its schedule."""

from contextlib import suppress

import torch

import onward
from onward import UsageError


def adamw(model: torch.nn.Module, lr: float, weight_decay: float) -> torch.optim.AdamW:
    """Builds AdamW without decay on biases and gains. The groups have one rate, and so no name in the logs."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [
        {"name": "", "params": [weight for weight in trained if weight.ndim > 1], "weight_decay": weight_decay},
        {"name": "", "params": [weight for weight in trained if weight.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW([group for group in groups if group["params"]], lr, fused=True)


def schedule_of(decay: str, warmup: str) -> onward.Schedule:
    """Raises the rate from a tenth until `warmup`, and then lets it fall to 0 or stay."""
    end = in_units(warmup)
    try:
        rise = onward.Warmup(end, 0.1)
        fall = {"linear": onward.Linear, "cosine": onward.Cosine}[decay](start=end) if decay != "constant" else None
    except UsageError:
        raise UsageError(f"warmup must be a part of the run, such as '5 %' or '100 steps', not {warmup!r}") from None
    return rise if fall is None else rise * fall


def in_units(duration: str) -> str:
    """Reads a bare number as transformers does: as steps, or below 1 as a share of the run."""
    with suppress(ValueError):
        number = float(duration)
        return f"{100 * number:g} %" if 0 < number < 1 else f"{duration} steps"
    return duration
