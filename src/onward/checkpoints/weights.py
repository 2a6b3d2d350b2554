"""Reads weights from a checkpoint or a file, or as the mean of several checkpoints."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from onward.base.errors import OnwardWarning, StoreError, UsageError, not_among
from onward.checkpoints.codec import ON_CPU, Placement
from onward.checkpoints.find import Found, Which, find_checkpoint
from onward.checkpoints.pretrained import is_one_shard, is_pretrained_folder, read_pretrained
from onward.checkpoints.tensor_files import read_part
from onward.checkpoints.weights_file import read_file
from onward.checkpoints.weights_url import downloaded
from onward.compute.tensors import contiguous, is_dense, kind_in_words, same_values
from onward.runs.checkpoint import Checkpoint
from onward.runs.layout import AVERAGE, MODEL, SCORED
from onward.runs.url import is_url


def average_meant(saved: Checkpoint, average: bool | str | None, *, scored: bool) -> str:
    """Gives the name of the average that `load_weights` takes its argument for, or "" for the live weights."""
    names = saved.averages
    if average is None and scored:
        average = saved.about.monitored_average
    if average is True:
        if len(names) != 1:
            problem = f"several averages ({', '.join(names)}); name one" if names else "no average"
            raise UsageError(f"the checkpoint of step {saved.step} has {problem}")
        average = names[0]
    if average and average not in names:
        raise not_among("average", average, f"the averages at step {saved.step}", names)
    return average or ""


def weights_in(
    saved: Checkpoint, average: bool | str | None, *, scored: bool, place: Placement = ON_CPU
) -> dict[str, Any]:
    """Reads the weights; with `scored`, those that validation saw: a hook may have changed the model after that."""
    average = average_meant(saved, average, scored=scored)
    part = AVERAGE + average if average else SCORED if scored and SCORED in saved.trees else MODEL
    weights: dict[str, Any] = read_part(saved, part, place)
    return weights


def found_weights(found: Found, average: bool | str | None, place: Placement = ON_CPU) -> dict[str, Any]:
    """Reads the weights that the user has named: one checkpoint's, or the mean of several."""
    checkpoints = (found.saved, *found.others)
    return mean_of(weights_in(saved, average, scored=found.as_scored, place=place) for saved in checkpoints)


def part_of(weights: dict[str, Any], submodule: str | None) -> dict[str, Any]:
    """Selects the state dict of one submodule, under the keys that it has by itself."""
    if not submodule:
        return weights
    prefix = submodule.removesuffix(".") + "."
    part = {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}
    if not part:
        names = {".".join(key.split(".")[:depth]) for key in weights for depth in range(1, key.count(".") + 1)}
        listed = sorted(names, key=lambda name: (name.count("."), name))
        raise not_among("submodule", submodule, "the submodules with weights", listed)
    return part


def read_weights_file(path: Path, average: bool | str | None = None, *, mapped: bool = False) -> dict[str, Any]:
    weights = read_file(path, average, mapped=mapped)
    if is_one_shard(path):
        message = f"{path.name} is one of several shards, and holds only some of the weights; name its folder"
        warnings.warn(message, OnwardWarning, stacklevel=3)
    return weights


def load_weights(
    path: str | os.PathLike[str],
    checkpoint: Which = "best",
    *,
    average: bool | str | None = None,
    submodule: str | None = None,
) -> dict[str, Any]:
    """Returns a checkpoint's weights as a plain state dict on the CPU. It runs no stored code.

    Args:
        path: A run folder, one checkpoint's folder, a safetensors file, a state dict from `torch.save`, a
            folder of Hugging Face's `save_pretrained`, or a checkpoint of Lightning, padertorch or the CP-JKU trainer.
            Each may be at a URL, such as "s3://bucket/run".
        checkpoint: Of a run: "best" (the weights that were scored), "last" or a step. For checkpoint averaging, a list
            of steps, or "best-k" for the best ones that are kept.
        average: True, or a hook's name, for that checkpoint's EMA or SWA weights; False for the live weights. By
            default the live weights, unless "best" was chosen by the score of an average.
        submodule: A dotted name, such as "encoder", for the state dict of that part alone.

    Example:
        >>> result = trainer.fit("runs/first")
        >>> model.load_state_dict(onward.load_weights("runs/first"))
        <All keys matched successfully>
    """
    with downloaded(path) as source:
        part = part_of(_read(source, checkpoint, average), submodule)
    return {key: contiguous(value) for key, value in part.items()}


def _read(path: str | os.PathLike[str], checkpoint: Which, average: bool | str | None) -> dict[str, Any]:
    place = Path(path).expanduser()
    if place.suffix and not is_url(path) and not os.path.exists(place):
        raise StoreError(f"there is no file or run folder {place}")
    pretrained = is_pretrained_folder(place)
    if checkpoint not in ("best", "last") and (place.is_file() or pretrained):
        raise UsageError(f"{place} is one checkpoint already; name a run folder to choose {checkpoint!r}")
    if place.is_file():
        weights = read_weights_file(place, average)
    elif pretrained:
        if average:
            raise UsageError(f"{place} has no average")
        weights = read_pretrained(place)
    else:
        weights = found_weights(find_checkpoint(path, checkpoint), average)
    return weights


def mean_of(state_dicts: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """Averages state dicts one at a time, in double precision. What is no float, such as a counter, is the first's."""
    remaining = iter(state_dicts)
    first, count = next(remaining), 1
    offsets: dict[str, Tensor] = {}  # from the first, so that what is frozen stays exact and takes no memory
    for weights in remaining:
        count += 1
        if weights.keys() != first.keys():
            raise UsageError(f"the checkpoints have no mean, as only some hold {min(weights.keys() ^ first.keys())}")
        for key, base in first.items():
            if _is_real_or_complex(base) and not same_values(base, weights[key]):
                offsets[key] = offsets.get(key, 0) + _offset(key, weights[key], base)
    return first | {key: (_wide(first[key]) + offset / count).to(first[key].dtype) for key, offset in offsets.items()}


def _is_real_or_complex(value: object) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex() or value.is_quantized)


def _offset(key: str, value: Tensor, base: Tensor) -> Tensor:
    if not is_dense(base) or not is_dense(value) or value.shape != base.shape:
        problem = "changes its shape or kind" if is_dense(base) else f"is {kind_in_words(base)} that changes"
        raise UsageError(f"the checkpoints have no mean, as {key} {problem}")
    value, base = _wide(value), _wide(base)
    return torch.where(value == base, 0, value - base)  # a mask may hold infinity


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)
