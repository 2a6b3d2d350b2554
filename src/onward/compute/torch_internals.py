"""Private names of torch's that only single features need.

Each is looked up when it is used. So a torch that drops one loses that feature alone, and `import onward` still works.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache, cached_property
from pkgutil import resolve_name
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from onward.base.errors import UsageError


class Private:
    """A name in one of torch's modules, given as "module:attribute"."""

    def __init__(self, path: str) -> None:
        self.path = path

    @cached_property
    def _value(self) -> Any:
        try:
            return resolve_name(self.path)
        except (ImportError, AttributeError):
            return None

    @property
    def exists(self) -> bool:
        return self._value is not None

    def get(self) -> Any:
        if self._value is None:
            raise UsageError(f"this needs {self.path}, which torch {torch.__version__} lacks; use another version")
        return self._value


DISPATCH_MODE = Private("torch.utils._python_dispatch:TorchDispatchMode")
GLOBAL_PRE_STEP_HOOKS = Private("torch.optim.optimizer:_global_optimizer_pre_hooks")
GLOBAL_POST_STEP_HOOKS = Private("torch.optim.optimizer:_global_optimizer_post_hooks")
FUSED_ADAM = Private("torch:_fused_adam_")
FUSED_ADAMW = Private("torch:_fused_adamw_")
CLOSED_FORM_COSINE = Private("torch.optim.lr_scheduler:CosineAnnealingLR._get_closed_form_lr")
GRAD_PROPERTY = Private("torch._C:TensorBase.grad")
OVERRIDES_STALE_STREAMS = Private("torch._C:_override_stale_capture_stream")  # from 2.13 on
END_POOL_ALLOCATION = Private("torch._C:_cuda_endAllocateToPool")  # in CUDA builds
RELEASE_POOL = Private("torch._C:_cuda_releasePool")  # in CUDA builds

_SCHEDULER_SETTINGS = ("_milestones", "_schedule_phases")  # of SequentialLR and of OneCycleLR


def step_is_observed(optimizer: Optimizer) -> bool:
    """Tells whether a hook or the profiler waits for the optimizer's step. True where that cannot be told."""
    try:
        return bool(
            optimizer._optimizer_step_pre_hooks
            or optimizer._optimizer_step_post_hooks
            or GLOBAL_PRE_STEP_HOOKS.get()
            or GLOBAL_POST_STEP_HOOKS.get()
            or torch.autograd.profiler._is_profiler_enabled
        )
    except (AttributeError, UsageError):
        return True


def inner_schedulers(scheduler: LRScheduler) -> Sequence[LRScheduler]:
    """Gives the parts of a SequentialLR or a ChainedScheduler, and nothing for any other."""
    return getattr(scheduler, "_schedulers", ())


def scheduler_settings(scheduler: LRScheduler) -> list[str]:
    """Lists the attributes that say what a scheduler does."""
    return [key for key in vars(scheduler) if key in _SCHEDULER_SETTINGS or not key.startswith(("_", "optimizer"))]


def is_scaling_for(scaler: Any, optimizer: Optimizer) -> bool:
    """Tells whether a GradScaler is in the middle of stepping this optimizer."""
    return id(optimizer) in getattr(scaler, "_per_optimizer_states", ())


def bucket_layout(ddp: Any) -> list[list[int]]:
    """Gives the parameters in each of a DistributedDataParallel's buckets, by number. All processes must call it."""
    ddp.reducer._rebuild_buckets()  # as the next forward pass would
    numbers = {id(parameter): number for number, parameter in enumerate(ddp.parameters())}
    buckets = ddp.reducer._get_zeros_like_grad_buckets()
    return [[numbers[id(parameter)] for parameter in bucket.parameters()] for bucket in buckets]


def rebuild_buckets(ddp: Any, layout: list[list[int]]) -> None:
    """Shows a new DistributedDataParallel its gradients in this order, as its first backward pass would have."""
    parameters = list(ddp.parameters())
    with torch.enable_grad():
        ddp.reducer.prepare_for_forward()
        ddp.reducer.prepare_for_backward([])
        # Autograd takes the last operation first.
        ordered = [parameters[number] for bucket in layout for number in bucket]
        torch.autograd.backward([parameter.sum() for parameter in reversed(ordered)])
    ddp.reducer._rebuild_buckets()


def written_arguments(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[Any]:
    """Yields the arguments that this call of an aten operator writes to."""
    for index, argument in enumerate(operator._schema.arguments):
        is_declared = argument.alias_info is not None and argument.alias_info.is_write
        if is_declared or argument.name in ("running_mean", "running_var"):  # BatchNorm does not declare these
            yield args[index] if index < len(args) else kwargs.get(argument.name)


Interceptor = Callable[[Any, Sequence[Any], Mapping[str, Any]], Any]


def intercepting_operators(intercept: Interceptor) -> AbstractContextManager[object]:
    """Gives a context in which `intercept(operator, args, kwargs)` is called in place of each aten operator."""
    return _intercepting_mode()(intercept)


@cache
def _intercepting_mode() -> Callable[[Interceptor], AbstractContextManager[object]]:
    class Intercepting(DISPATCH_MODE.get()):  # type: ignore[misc]
        def __init__(self, intercept: Interceptor) -> None:
            super().__init__()
            self._intercept = intercept

        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return self._intercept(operator, args, kwargs or {})

    return Intercepting
