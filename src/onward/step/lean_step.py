"""The step of one of torch's optimizers with the same kernels, and less of the Python around them.

For a small model that Python takes longer than all of onward's loop.
"""

import inspect

import torch
from torch.optim import Adam, AdamW, Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from onward.step.lean_adam import step_adam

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
            if not (self._is_adam and step_adam(optimizer)):
                self._bare(optimizer)
