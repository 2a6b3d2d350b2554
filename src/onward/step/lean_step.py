"""The step of one of torch's optimizers with the same kernels, and less of the Python around them.

For a small model that Python takes longer than all of onward's loop.
"""

import inspect
from typing import Any

import torch
from torch.optim import Adam, AdamW, Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

_WRAPPERS_FILE = inspect.getfile(Optimizer)


class LeanStep:
    """It leaves out the wrappers that call step hooks and tell the profiler, for as long as there are neither."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, kind = optimizer, type(optimizer)
        self._bare = inspect.unwrap(kind.step, stop=lambda step: step.__code__.co_filename != _WRAPPERS_FILE)
        self._is_adam = kind in (Adam, AdamW) and self._bare.__code__.co_filename == inspect.getfile(Adam)

    def __call__(self) -> None:
        optimizer = self._optimizer
        if (
            optimizer._optimizer_step_pre_hooks
            or optimizer._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or "step" in optimizer.__dict__  # a scheduler watches it
            or optimizer.defaults.get("differentiable")
            or torch.autograd.profiler._is_profiler_enabled
        ):
            optimizer.step()
            return
        with torch.set_grad_enabled(False):
            if not (self._is_adam and self._fused_adam()):
                self._bare(optimizer)

    def _fused_adam(self) -> bool:
        """Gives False, and has done nothing, unless each group is one call of the fused kernel."""
        state, calls = self._optimizer.state, []
        for group in self._optimizer.param_groups:
            if not group["fused"] or group["amsgrad"] or type(group["lr"]) is not float:
                return False
            parameters = [each for each in group["params"] if each.grad is not None]
            states: list[Any] = [state.get(each) for each in parameters]
            kinds = {(type(each), each.device, each.dtype) for each in parameters}
            if len(kinds) != 1 or kinds.pop()[0] is not torch.nn.Parameter or not all(states):
                return False
            calls.append((group, parameters, states))
        for group, parameters, states in calls:
            steps = [each["step"] for each in states]
            torch._foreach_add_(steps, 1)
            (torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_)(
                parameters,
                [each.grad for each in parameters],
                [each["exp_avg"] for each in states],
                [each["exp_avg_sq"] for each in states],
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
        return True
