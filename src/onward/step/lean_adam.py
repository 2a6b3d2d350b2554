"""Adam and AdamW with torch's kernels in torch's order, and so with its bits, in a few calls for each group.

On the CPU, torch makes ten calls for each parameter, and a tensor for each number in them. For small parameters that
takes several times as long as the arithmetic.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

_SMALL = 2**18  # weights in a group; beyond it, one parameter at a time is kinder to the cache


class _Tensors(NamedTuple):
    """Those of one group, for each parameter that has a gradient."""

    parameters: list[Tensor]
    gradients: list[Tensor]
    means: list[Tensor]
    squares: list[Tensor]
    steps: list[Tensor]


def step_adam(optimizer: Optimizer) -> bool:
    """Gives False, and has done nothing, unless each group is an ordinary one that has had a step before."""
    calls = []
    for group in optimizer.param_groups:
        if (tensors := _tensors_of(group, optimizer.state)) is None:
            return False
        calls.append((group, tensors))
    for group, tensors in calls:
        steps = tensors.steps
        torch._foreach_add_(steps, [_constant(1, steps[0].dtype)] * len(steps) if steps[0].is_cpu else 1)
        (_fused if group["fused"] else _unfused)(group, tensors)
    return True


def _tensors_of(group: dict[str, Any], state: dict[Tensor, Any]) -> _Tensors | None:
    """None for a group that is left to torch. That is asked at each step, so the cheap reasons come first."""
    if group["amsgrad"] or type(group["lr"]) is not float or not (group["fused"] or _has_plain_settings(group)):
        return None
    parameters = [each for each in group["params"] if each.grad is not None]
    if not group["fused"] and sum(map(Tensor.numel, parameters)) > _SMALL:
        return None
    states: list[Any] = [state.get(each) for each in parameters]
    kinds = {(type(each), each.device, each.dtype) for each in parameters}
    if len(kinds) != 1 or kinds.pop()[0] is not torch.nn.Parameter or not all(states):
        return None
    if not (group["fused"] or _are_dense_and_apart(parameters)):
        return None
    return _Tensors(
        parameters,
        [each.grad for each in parameters],
        [each["exp_avg"] for each in states],
        [each["exp_avg_sq"] for each in states],
        [each["step"] for each in states],
    )


def _has_plain_settings(group: dict[str, Any]) -> bool:
    """Whether torch would go through it one parameter at a time, on the CPU and with Python's numbers."""
    return (
        all(each.is_cpu for each in group["params"][:1])
        and not (group["foreach"] or group["capturable"] or group["differentiable"] or group["maximize"])
        and {*map(type, (*group["betas"], group["eps"], group["weight_decay"]))} <= {int, float}
    )


def _are_dense_and_apart(parameters: list[Any]) -> bool:
    first = parameters[0]
    return (
        first.is_cpu
        and first.dtype in (torch.float32, torch.float64)
        and all(each.grad.layout is torch.strided for each in parameters)
        and len(set(map(Tensor.data_ptr, parameters))) == len(parameters)  # or the order of the calls would matter
    )


@lru_cache(maxsize=64)
def _constant(value: float, dtype: torch.dtype) -> Tensor:
    return torch.tensor(value, dtype=dtype, device="cpu")


def _fused(group: dict[str, Any], tensors: _Tensors) -> None:
    kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    kernel(
        tensors.parameters,
        tensors.gradients,
        tensors.means,
        tensors.squares,
        [],
        tensors.steps,
        lr=group["lr"],
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        amsgrad=False,
        maximize=group["maximize"],
    )


def _unfused(group: dict[str, Any], tensors: _Tensors) -> None:
    parameters, gradients, means, squares, steps = tensors
    lr, decay, (beta1, beta2) = group["lr"], group["weight_decay"], group["betas"]
    dtype, number = parameters[0].dtype, len(parameters)
    counts = [each.item() for each in steps]
    if decay and group["decoupled_weight_decay"]:
        torch._foreach_mul_(parameters, [_constant(1 - lr * decay, dtype)] * number)
    elif decay:
        gradients = list(torch._foreach_add(gradients, parameters, alpha=decay))
    torch._foreach_lerp_(means, gradients, 1 - beta1)
    torch._foreach_mul_(squares, [_constant(beta2, dtype)] * number)
    torch._foreach_addcmul_(squares, gradients, gradients, 1 - beta2)
    roots = torch._foreach_sqrt(squares)
    torch._foreach_div_(roots, [_constant((1 - beta2**count) ** 0.5, dtype) for count in counts])
    torch._foreach_add_(roots, [_constant(group["eps"], dtype)] * number)
    torch._foreach_addcdiv_(parameters, means, roots, [-(lr / (1 - beta1**count)) for count in counts])
