"""`Compute(compile=...)`: compiles a model in place, for as long as it is in onward's hands."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType
from typing import Any

import torch
from torch import nn

from onward.compute.blocks import outermost_callable
from onward.compute.switches import assigned

MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
WITHOUT_GRAPHS = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}
MOST_SHAPES = 64  # of one compiled function, those of training and of evaluation together


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None or hasattr(module, "_orig_mod")


@contextmanager
def compiled(model: nn.Module, mode: str | None, not_exact: Callable[[str], None]) -> Iterator[None]:
    from torch._dynamo import config as dynamo  # these take a second to import
    from torch._functorch import config as functorch

    modules = [module for module in outermost_callable(model) if not is_compiled(module)]
    limit = max(dynamo.recompile_limit, MOST_SHAPES)
    with ExitStack() as undo:
        undo.enter_context(assigned(dynamo, "recompile_limit", limit))
        undo.enter_context(assigned(functorch, "donated_buffer", False))  # it forbids a second backward pass
        logger, listener = logging.getLogger("torch._dynamo.convert_frame"), _LimitListener(limit, not_exact)
        logger.addHandler(listener)
        undo.callback(logger.removeHandler, listener)
        for module in modules:
            # A kernel for each shape. Left to adapt, torch would choose by the shapes that it met before.
            call = torch.compile(_caller_of(module), mode=mode, dynamic=False)
            undo.enter_context(assigned(module, "_compiled_call_impl", call))
        yield


def _caller_of(module: nn.Module) -> Callable[..., Any]:
    """Wraps the module's call in a function of our own.

    torch starts no compilation inside its own code, which is all that a `Sequential` of stock layers runs.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        return module._call_impl(*args, **kwargs)

    # Shapes are counted for each code object, so one that all modules and runs shared would soon reach the limit.
    return FunctionType(call.__code__.replace(), call.__globals__, closure=call.__closure__)


class _LimitListener(logging.Handler):
    """Notes when torch stops compiling new shapes, which it tells only its log."""

    def __init__(self, limit: int, not_exact: Callable[[str], None]) -> None:
        super().__init__(logging.WARNING)
        self._limit, self._not_exact = limit, not_exact

    def emit(self, record: logging.LogRecord) -> None:
        if "hit config." in str(record.msg):
            self._not_exact(
                f"the model has been compiled for {self._limit} shapes, and further ones run uncompiled. Which ones "
                "depends on where the run restarts; pad the batches to fewer shapes"
            )


def begin_iteration(model: nn.Module) -> None:
    """Starts a new iteration of torch's CUDA graphs, which ends the life of the compiled model's last outputs.

    It comes before each review, which may then call the model several times. Gradients are copied, to be accumulated.
    """
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad = parameter.grad.clone()
    torch.compiler.cudagraph_mark_step_begin()
