"""Writes a traced model, and reads it back with the format's own reader."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from onward.base.nested import children, map_tensors, tensors_in
from onward.tools.export.inputs import Call, Size, outputs_of

Runner = Callable[[Call], list[Tensor]]


def as_pt2(program: ExportedProgram, path: Path) -> Runner:
    program.example_inputs = map_tensors(torch.zeros_like, program.example_inputs)  # the user's data stays here
    with path.open("wb") as file:
        torch.export.save(program, file)
    with path.open("rb") as file:
        loaded = torch.export.load(file).module()
    return lambda call: tensors_in(outputs_of(loaded, call))


def as_onnx(program: ExportedProgram, path: Path, free: list[Size], outputs: Any) -> Runner:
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
