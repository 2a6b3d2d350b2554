"""Puts outputs together: a sequence's from its chunks, and a set's from its batches."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onward.base.errors import UsageError
from onward.base.nested import children, is_array, map_leaves, rebuild


def host_copy(tensor: Tensor) -> Tensor | list[Any]:
    """Copies to the host, since a slice would keep all of its source alive and a model may reuse its memory."""
    if tensor.is_nested:
        return [host_copy(sample) for sample in tensor.unbind()]
    wide = torch.float32 if tensor.dtype is torch.bfloat16 else None  # NumPy has no bfloat16
    return tensor.detach().to("cpu", wide, copy=True)


def as_host_tensors(outputs: Any) -> Any:
    def copied(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            return torch.from_numpy(leaf.copy()) if leaf.dtype.kind in "biufc" else leaf.tolist()
        return host_copy(leaf) if isinstance(leaf, Tensor) else leaf

    return map_leaves(copied, outputs)


def by_sample(outputs: Any, samples: int) -> Any:
    """Checks that each tensor and list in `outputs` has one entry for each sample."""
    if isinstance(outputs, Tensor) and outputs.ndim == 0 and samples == 1:
        return outputs[None]
    if isinstance(outputs, Tensor | list):
        shape = tuple(outputs.shape) if isinstance(outputs, Tensor) else (len(outputs),)
        if shape[:1] != (samples,):
            raise UsageError(
                f"a batch of {samples} samples gave an output of the shape {shape}; the predict function must return "
                "one row for each sample, and Predict(ids=...) can say what the samples of a batch are"
            )
        return outputs
    if outputs is None:
        return None
    if (fields := children(outputs)) is None:
        raise UsageError(f"a predicted output is a {type(outputs).__name__}; return tensors or lists, a row a sample")
    return rebuild(outputs, {key: by_sample(value, samples) for key, value in fields.items()})


def _zipped(join: Callable[[list[Any]], Any], trees: list[Any]) -> Any:
    first = trees[0]
    fields: list[Any] = [None if isinstance(tree, Tensor | list) else children(tree) for tree in trees]
    if fields[0] is None:
        return None if first is None else join(trees)
    return rebuild(first, {key: _zipped(join, [items[key] for items in fields]) for key in fields[0]})


def joined_batches(outputs: list[Any]) -> Any:
    """Gives the outputs of many batches, as if from one. Arrays of unequal shape become a list of samples."""
    first = outputs[0]
    if isinstance(first, Tensor | np.ndarray):
        if len({output.shape[1:] for output in outputs}) > 1:
            return [sample for output in outputs for sample in output]
        if isinstance(first, Tensor):
            return torch.cat([torch.atleast_1d(output) for output in outputs])
        return np.concatenate([np.atleast_1d(output) for output in outputs])
    if isinstance(first, list):
        return [sample for output in outputs for sample in output]
    fields: list[Any] = [children(output) for output in outputs]
    if fields[0] is None:
        return outputs if any(output is not None for output in outputs) else None
    if isinstance(first, tuple) and (others := {len(output) for output in outputs} - {len(first)}):
        raise UsageError(
            f"an output is a tuple of {len(first)} in one batch and of {min(others)} in another, so its items cannot "
            "be joined one by one; if they are samples, give them as a list"
        )
    return rebuild(first, {key: joined_batches([_listed(items[key]) for items in fields]) for key in fields[0]})


def _listed(field: Any) -> Any:
    """Makes a list of samples of the tuple into which a DataLoader collates texts."""
    is_texts = type(field) is tuple and field and all(isinstance(item, str | bytes) for item in field)
    return list(field) if is_texts else field


def sample_shapes(output: Any, path: tuple[Any, ...] = ()) -> dict[Any, Any]:
    """Gives the shape of one sample for each array in the output, by path. Where it varies, joining gives a list."""
    if is_array(output):
        return {path: output.shape[1:]} if output.ndim > 1 and not getattr(output, "is_nested", False) else {}
    fields = {} if isinstance(output, list) else children(output) or {}
    return {
        inner: shape for key, field in fields.items() for inner, shape in sample_shapes(field, (*path, key)).items()
    }


def any_alike(shapes: list[dict[Any, Any]]) -> bool:
    """Tells whether any array has kept its sample shape through these batches, each given by its `sample_shapes`."""
    return any(all(later.get(path) == shape for later in shapes) for path, shape in shapes[0].items())


def joined_chunks(chunks: list[Any], lengths: list[int], dim: int, join: int | str | None) -> Any:
    """Joins the outputs of chunks that were cut along `dim`. The result has the samples first, even if time was."""
    if join == "last":
        return chunks[-1]
    axis = join if isinstance(join, int) else dim

    def along_time(parts: list[Any]) -> Tensor:
        timed = all(is_array(part) and -part.ndim <= axis < part.ndim for part in parts)
        if not timed or (join is None and [part.shape[axis] for part in parts] != lengths):
            found = f"has the shape {tuple(parts[0].shape)}" if is_array(parts[0]) else "is no tensor"
            raise UsageError(
                f"the output for a chunk of length {lengths[0]} {found}, so it cannot be joined along axis {axis}; "
                "give Predict(join=...) the time axis of the outputs, or 'last' to keep the last chunk's"
            )
        whole = torch.cat(parts, axis)
        if axis % whole.ndim:
            return whole
        return whole.transpose(0, 1) if whole.ndim > 1 else whole[None]

    return _zipped(along_time, chunks)
