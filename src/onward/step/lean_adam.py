"""Adam and AdamW with torch's kernels in torch's order, and so with its bits, in a few calls for each group.

On the CPU, torch makes ten calls for each parameter, and a tensor for each number in them. For small parameters that
takes several times as long as the arithmetic.
"""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

_SMALL = 2**18  # weights in a group; beyond it, one parameter at a time is kinder to the cache


def step_adam(optimizer: Optimizer) -> bool:
    """Gives False, and has done nothing, unless each group is an ordinary one that has had a step before."""
    state, calls = optimizer.state, []
    for group in optimizer.param_groups:
        parameters = [each for each in group["params"] if each.grad is not None]
        states: list[Any] = [state.get(each) for each in parameters]
        kinds = {(type(each), each.device, each.dtype) for each in parameters}
        if len(kinds) != 1 or kinds.pop()[0] is not torch.nn.Parameter or not all(states):
            return False
        if group["amsgrad"] or type(group["lr"]) is not float:
            return False
        gradients = [each.grad for each in parameters]
        if not (group["fused"] or _is_small_on_cpu(group, parameters, gradients)):
            return False
        calls.append((group, parameters, gradients, states))
    for group, parameters, gradients, states in calls:
        steps = [each["step"] for each in states]
        torch._foreach_add_(steps, [_constant(1, steps[0].dtype)] * len(steps) if steps[0].is_cpu else 1)
        moments = [each["exp_avg"] for each in states], [each["exp_avg_sq"] for each in states]
        (_fused if group["fused"] else _unfused)(group, parameters, gradients, *moments, steps)
    return True


def _is_small_on_cpu(group: dict[str, Any], parameters: list[Any], gradients: list[Any]) -> bool:
    return (
        parameters[0].is_cpu
        and parameters[0].dtype in (torch.float32, torch.float64)
        and not (group["foreach"] or group["capturable"] or group["differentiable"] or group["maximize"])
        and {*map(type, (*group["betas"], group["eps"], group["weight_decay"]))} <= {int, float}
        and all(each.layout is torch.strided for each in gradients)
        and sum(map(Tensor.numel, parameters)) <= _SMALL
        and len(set(map(Tensor.data_ptr, parameters))) == len(parameters)  # or the order of the calls would matter
    )


@lru_cache(maxsize=64)
def _constant(value: float, dtype: torch.dtype) -> Tensor:
    return torch.tensor(value, dtype=dtype, device="cpu")


def _fused(
    group: dict[str, Any],
    parameters: list[Tensor],
    gradients: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    steps: list[Tensor],
) -> None:
    kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    kernel(
        parameters,
        gradients,
        means,
        squares,
        [],
        steps,
        lr=group["lr"],
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        amsgrad=False,
        maximize=group["maximize"],
    )


def _unfused(
    group: dict[str, Any],
    parameters: list[Tensor],
    gradients: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    steps: list[Tensor],
) -> None:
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
