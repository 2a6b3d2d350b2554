"""The model itself, through torch.export or ONNX: traced on a real batch, read back, and held against the original."""

import copy
import io
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from onward.base.errors import OnwardError, OnwardWarning, UsageError, not_among
from onward.base.nested import children, map_tensors, tensors_in
from onward.base.seeding import preserved_randomness
from onward.checkpoints.find import Found
from onward.compute.compute import Runtime
from onward.compute.weights import by_plain_name, eval_mode
from onward.extras import require
from onward.loop.load import at_checkpoint
from onward.loop.trainer import Trainer
from onward.runs.atomic import staged
from onward.step.objective import optimizers_of
from onward.tools.export import inputs
from onward.tools.export.inputs import Call, Size, outputs_of
from onward.tools.export.result import Shape, in_words

_TOLERANCE = 1e-4  # of each output's largest value; dtypes with fewer digits get more
Runner = Callable[[Call], list[Tensor]]


class _Unfit(Exception):
    """The model could not be traced, or the file does not give its outputs."""


def export_model(
    trainer: Trainer, found: Found, path: Path, average: bool | str | None, submodule: str | None
) -> tuple[float, tuple[Shape, ...]]:
    """Traces the model, writes it and verifies the file. The trainer is left as it was.

    Gives the largest difference between the file's outputs and the model's, and the shapes that the file takes.
    """
    if path.suffix.lower() == ".onnx":
        require("exporting to ONNX", "onnx", "onnxscript", "onnxruntime", extra="onnx")
    modules = by_plain_name(trainer.model.named_modules())
    if (submodule or "") not in modules:
        raise not_among("submodule", submodule, "the model's submodules", filter(None, modules))
    module = modules[submodule or ""]
    runtime = Runtime(replace(trainer.compute, precision=None, compile=False), trainer.model)
    runtime.bring([objective.review for objective in trainer.objectives.values()], optimizers_of(trainer.objectives))
    with (
        preserved_randomness(runtime.generators),
        at_checkpoint(trainer, found, average) as clock,
        eval_mode(trainer.model),
        torch.compiler.set_stance("force_eager"),
    ):
        calls = inputs.real_calls(trainer, module, runtime, clock, found.seed())
        if not calls:
            parts = ", ".join(name for name in modules if name and "." not in name)
            raise UsageError(
                f"the review never calls {submodule or 'the model itself'}, so its inputs are unknown; "
                f"name a part that it calls as the submodule ({parts})"
            )
        if runtime.device.type != "cpu":  # so that the file loads anywhere
            module = copy.deepcopy(module).cpu()
        return _write_verified(module, calls, path)


def _write_verified(module: nn.Module, calls: list[Call], path: Path) -> tuple[float, tuple[Shape, ...]]:
    """Writes the file with as many sizes left free as the model can be traced with."""
    with _quietly():
        calls = inputs.without_unread(module, calls)
        example = max(calls, key=lambda call: len(tensors_in(call)))  # with a carried state, if there is one
        sizes = inputs.sizes_of(module, example)
    failure = None
    for count in sorted({len(sizes), len(sizes[:1]), 0}, reverse=True):  # all of them, the batch size, or none
        try:
            difference = _attempt(module, example, sizes[:count], calls, path)
        except _Unfit as error:
            failure = error
            continue
        shapes = inputs.shapes_of(example, sizes[:count])
        if sizes and not count:
            message = f"{path.name} takes only {in_words(shapes)}; with a free batch size, {failure}"
            warnings.warn(message, OnwardWarning, stacklevel=1)
        return difference, shapes
    raise OnwardError(f"the model cannot be exported to {path.name}: {failure}") from failure


def _attempt(module: nn.Module, example: Call, free: list[Size], calls: list[Call], path: Path) -> float:
    with staged(path) as partial, _quietly():
        trials = [call for call in calls if inputs.form(call, free) == inputs.form(example, free)][: inputs.BATCHES]
        for size in free:
            trials += inputs.variations(module, example, size, is_batch=size is free[0])
        if free and inputs.length_of(example, free[0]) == 1:  # which torch would take for a constant
            example = inputs.resized(example, free[0], 2)
        shapes = torch.export.ShapesCollection()
        for tensor, shape in zip(tensors_in(example), inputs.shapes_of(example, free), strict=True):
            shapes[tensor] = {axis: torch.export.Dim.DYNAMIC for axis, length in enumerate(shape) if length is None}
        try:
            program = torch.export.export(module, *example, dynamic_shapes=shapes.dynamic_shapes(module, *example))
            if path.suffix.lower() == ".onnx":
                run = _as_onnx(program, partial, free, outputs_of(module, example))
            else:
                run = _as_pt2(program, partial)
            return max(_difference(tensors_in(outputs_of(module, call)), run(call)) for call in trials)
        except (OSError, _Unfit):
            raise
        except Exception as error:  # the exporters and the runtime have no base class for theirs
            cause = error.__cause__ if isinstance(error, torch.onnx.OnnxExporterError) and error.__cause__ else error
            first_line = str(cause).strip().partition("\n")[0]
            raise _Unfit(f"it fails with {type(cause).__name__}: {first_line:.300}") from error


def _difference(expected: list[Tensor], found: list[Tensor]) -> float:
    if not expected or [tensor.shape for tensor in expected] != [tensor.shape for tensor in found]:
        shapes = [[tuple(tensor.shape) for tensor in outputs] for outputs in (found, expected)]
        raise _Unfit("its outputs have the shapes {}, and the model's {}".format(*shapes))
    largest = 0.0
    for ours, theirs in zip(expected, found, strict=True):
        same = (ours == theirs) | (ours.isnan() & theirs.isnan())
        if same.all():
            continue
        wide = torch.promote_types(ours.dtype, torch.float64)
        gap = float((ours.to(wide) - theirs.to(wide))[~same].abs().max())
        scale = float(ours.to(wide).abs().nan_to_num(0, 0, 0).max())
        rounded = ours.is_floating_point() or ours.is_complex()
        if not (rounded and gap <= scale * max(_TOLERANCE, 8 * torch.finfo(ours.dtype).eps)):
            raise _Unfit(f"its outputs differ from the model's by {gap:.3g}, where those reach {scale:.3g}")
        largest = max(largest, gap)
    return largest


@contextmanager
def _quietly() -> Iterator[None]:
    """Silences the exporters, which print graphs and advice even on an attempt that a second one makes good."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(redirect_stderr(io.StringIO()))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.CRITICAL)
        yield


def _as_pt2(program: ExportedProgram, path: Path) -> Runner:
    program.example_inputs = map_tensors(torch.zeros_like, program.example_inputs)  # the user's data stays here
    with path.open("wb") as file:
        torch.export.save(program, file)
    with path.open("rb") as file:
        loaded = torch.export.load(file).module()
    return lambda call: tensors_in(outputs_of(loaded, call))


def _as_onnx(program: ExportedProgram, path: Path, free: list[Size], outputs: Any) -> Runner:
    """Writes an ONNX file, and gives what runs it. The keys of `outputs`, an example, name the file's outputs."""
    import onnxruntime

    converted: Any = torch.onnx.export(program, dynamo=True, verbose=False)
    graph = converted.model.graph
    batch = {str(graph.inputs[number].shape[axis]) for size in free[:1] for number, axis in size}
    for value in (*graph.inputs, *graph.outputs):
        if value.shape is not None:
            value.shape = type(value.shape)(["batch" if str(size) in batch else size for size in value.shape])
    for value, name in zip(graph.outputs, _names(outputs, "output"), strict=True):
        if value not in graph.inputs:
            value.name = name
    converted.save(path)
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def run(call: Call) -> list[Tensor]:
        feed = {
            given.name: tensor.numpy() for given, tensor in zip(session.get_inputs(), tensors_in(call), strict=True)
        }
        return [torch.as_tensor(output) for output in session.run(None, feed)]

    return run


def _names(tree: Any, name: str) -> Iterator[str]:
    if isinstance(tree, Tensor):
        yield name
    for key, child in (children(tree) or {}).items():
        yield from _names(child, f"{name}_{key}")
