"""A checkpoint's weights as a safetensors file."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from onward.base.errors import UsageError, not_among
from onward.checkpoints.find import Found
from onward.checkpoints.weights import found_weights, part_of
from onward.checkpoints.weights_file import as_dense, write_file
from onward.runs.atomic import staged
from onward.tools.export.result import Export

_HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16}


def export_weights(
    found: Found,
    path: Path,
    average: bool | str | None,
    submodule: str | None,
    half: bool | str,
) -> Export:
    precision, saved = half_precision(half), found.saved
    weights = part_of(found_weights(found, average), submodule)
    if precision:
        weights = {key: narrowed(key, value, precision) for key, value in weights.items()}
    with staged(path) as partial:
        write_file(weights, partial, step=",".join(map(str, found.steps)))
    return Export(path, saved.step)


def half_precision(half: bool | str) -> str:
    """Names the half precision; the name is empty for full precision."""
    precision = "fp16" if half is True else half or ""
    if precision and precision not in _HALVES:
        raise not_among("half", precision, "the half precisions", _HALVES)
    return precision


def narrowed(key: str, value: Any, precision: str) -> Any:
    if not (isinstance(value, Tensor) and value.is_floating_point()):
        return value
    value = as_dense(key, value)
    narrow = value.to(_HALVES[precision])
    if (lost := narrow.isinf() & value.isfinite()).any():
        wider = "bf16, or in full precision" if precision == "fp16" else "full precision"
        raise UsageError(f"{key} holds {value[lost][0]:.4g}, which is too large for {precision}; export it in {wider}")
    return narrow
