"""The model's graph, for TensorBoard."""

import io
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from onward.base.nested import map_tensors, tensors_in
from onward.base.seeding import preserved_randomness
from onward.compute.weights import eval_mode, strip_compile_prefix
from onward.loop.hook import Hook
from onward.loop.trainer import Trainer, handle_of

_Calls = dict[str, tuple[nn.Module, tuple[Any, ...], dict[str, Any]]]


class ModelGraph(Hook):
    """Shows the model in TensorBoard's Graphs tab, traced on the inputs that the run's first step gave it.

    Where the reviews call parts of the model, as with a GAN, each part is shown. A model that cannot be traced
    gives a warning, and the run goes on.
    """

    shardable = False

    def __init__(self) -> None:
        self._handles = ExitStack()
        self._calls: _Calls = {}
        self._depth = 0

    def before_step(self, trainer: Trainer) -> None:
        if trainer.step or not _graph_writers(trainer):
            return
        for name, module in trainer.model.named_modules():
            # A hook inside a compiled module would change what is compiled.
            if "_orig_mod" not in name and not isinstance(module, torch.jit.ScriptModule):
                enter = partial(self._enter, strip_compile_prefix(name) or "model")
                self._handles.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True, prepend=True))
                self._handles.enter_context(module.register_forward_hook(self._leave, always_call=True))

    def _enter(self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._depth and name not in self._calls:
            args, kwargs = map_tensors(lambda tensor: tensor.detach().clone(), (args, kwargs))
            self._calls[name] = getattr(module, "_orig_mod", module), args, kwargs
        self._depth += 1

    def _leave(self, *_: Any) -> None:
        self._depth -= 1

    def after_step(self, trainer: Trainer) -> None:
        if trainer.step != 1 or not (writers := _graph_writers(trainer)):
            return
        calls, run = self._calls, handle_of(trainer)
        self.close(trainer)
        if not calls:
            run.warn("the model's graph is not logged, as the review called no module that can be watched")
            return
        try:
            with _undisturbed(trainer.model), preserved_randomness(run.runtime.generators):
                inputs = tuple(tensors_in([call[1:] for call in calls.values()]))
                # Traced here, as torch's own graph() would refuse a model whose second call differs from its first.
                traced = torch.jit.trace(Model(calls), inputs, strict=False, check_trace=False)
                for writer in writers:
                    writer.write_graph(traced, inputs)
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            run.warn(f"the model's graph is not logged, as it cannot be traced: {reason}")

    def close(self, trainer: Trainer) -> None:
        self._handles.close()
        self._calls, self._depth = {}, 0


def _graph_writers(trainer: Trainer) -> list[Any]:
    return [writer for writer in handle_of(trainer).writers if hasattr(writer, "write_graph")]


@contextmanager
def _undisturbed(model: nn.Module) -> Iterator[None]:
    """Tracing runs the model, which may count its calls or fill a cache; and the tracer prints and warns."""
    attributes = [(vars(module), dict(vars(module))) for module in model.modules()]
    try:
        with (
            eval_mode(model),
            torch.compiler.set_stance("force_eager"),
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(io.StringIO()),
        ):
            yield
    finally:
        for now, before in attributes:
            now.clear()
            now.update(before)


class Model(nn.Module):
    """The recorded calls as one module from tensors to tensors, which is all that the tracer takes."""

    def __init__(self, calls: _Calls) -> None:
        super().__init__()
        self._calls = calls
        self._modules.update({name.replace(".", "_"): module for name, (module, _, _) in calls.items()})
        self.training = False

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = iter(tensors)
        outputs = []
        for module, *inputs in self._calls.values():
            args, kwargs = map_tensors(lambda _: next(given), inputs)
            outputs += tensors_in(module(*args, **kwargs))
        return tuple(outputs)
