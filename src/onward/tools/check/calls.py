"""Records how a review calls the model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from onward.base.nested import map_tensors
from onward.compute.weights import strip_compile_prefix
from onward.loop.training import Training


@dataclass
class Call:
    """One call of a module.

    Attributes:
        inputs: Its positional and keyword arguments.
        drew: Whether it took numbers from torch's generators.
    """

    path: str
    module: nn.Module
    inputs: tuple[tuple[Any, ...], dict[str, Any]]
    drew: bool = False


def copied(tree: Any) -> Any:
    return map_tensors(lambda tensor: tensor.detach().clone(), tree)


@contextmanager
def watching(training: Training, *, inner: bool = True) -> Iterator[list[Call]]:
    """Records the calls as they end, so the innermost first. Without `inner`, only the review's own."""
    paths = {module: strip_compile_prefix(name) for name, module in training.model.named_modules(prefix="model")}
    generators = [torch.default_generator, *training.runtime.generators]
    calls: list[Call] = []
    begun: list[tuple[Call, list[Tensor]] | None] = []

    def before(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if inner or not begun:
            begun.append((Call(paths[module], module, copied((args, kwargs))), [g.get_state() for g in generators]))
        else:
            begun.append(None)

    def after(module: nn.Module, args: Any, output: Any) -> None:
        if (entry := begun.pop()) is not None:
            call, states = entry
            call.drew = not all(map(torch.equal, states, (generator.get_state() for generator in generators)))
            calls.append(call)

    with ExitStack() as handles:
        for module in paths:
            if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                handles.enter_context(module.register_forward_pre_hook(before, with_kwargs=True, prepend=True))
                handles.enter_context(module.register_forward_hook(after, always_call=True))
        yield calls
