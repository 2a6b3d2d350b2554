"""Finds a checkpoint by the name that users give it, and reads weights from it."""

import os
import warnings
from pathlib import Path
from typing import Any

from torch import Tensor

from onward.core.errors import OnwardWarning, StoreError, UsageError, not_among
from onward.store.checkpoint import Checkpoint
from onward.store.checkpoint_store import AnyCheckpoint
from onward.store.codec import ON_CPU, Placement
from onward.store.folder import RunFolder, refuse_url
from onward.store.weights_file import read_file

AVERAGE = "average-"  # the prefix of the parts that hold averaged weights


def find_checkpoint(path: str | os.PathLike[str], which: str | int = "best") -> AnyCheckpoint:
    """`path` is a run folder, or the folder of one checkpoint."""
    if (Path(path).expanduser() / "manifest.json").is_file():
        return Checkpoint(Path(path).expanduser())
    folder = RunFolder(path)
    info = folder.require_info()
    if not isinstance(which, bool) and str(which).isdecimal():
        return folder.checkpoints.open(int(which))
    if which not in ("best", "last"):
        raise UsageError(f"checkpoint must be 'best', 'last' or a step, not {which!r}")
    newest = folder.checkpoints.newest(verify=which == "last")
    if newest is None:
        raise StoreError(f"{folder.name} has no checkpoint yet")
    for reason in folder.checkpoints.damaged.values():
        warnings.warn(f"{reason}; going by step {newest.step}", OnwardWarning, stacklevel=3)
    if which == "last":
        return newest
    # The closing validation of a finished run is ranked in run.json alone, since raising the limit drops it.
    best = info["result"]["best"] if info["status"] == "finished" else newest.about["best"]
    if best is None:
        raise StoreError(
            f"{folder.name} has no best checkpoint, as no validation has been ranked with a finite score; "
            "ask for the checkpoint 'last'"
        )
    return folder.checkpoints.open(best["step"])


def best_or_last(path: str | os.PathLike[str]) -> str:
    """The checkpoint that a run's own test uses."""
    folder = RunFolder(path)
    info = folder.require_info()
    if info["status"] == "finished":
        return "best" if info["result"]["best"] else "last"
    newest = folder.checkpoints.newest(verify=False)
    return "best" if newest and newest.about["best"] else "last"


def named_or_best(path: str | os.PathLike[str], checkpoint: str | int | None) -> str | int:
    """For a user who names no checkpoint: the best, or with a warning the last."""
    which = best_or_last(path) if checkpoint is None else checkpoint
    if checkpoint is None and which == "last":
        warnings.warn(f"no validation of {path} was ranked, so its last weights are used", OnwardWarning, stacklevel=3)
    return which


def averages_in(saved: AnyCheckpoint) -> list[str]:
    return [part.removeprefix(AVERAGE) for part in saved.trees if part.startswith(AVERAGE)]


def weights_in(
    saved: AnyCheckpoint, average: bool | str | None, *, scored: bool, place: Placement = ON_CPU
) -> dict[str, Any]:
    """With `scored`, the weights that validation saw: a hook may have changed the model after that."""
    names = averages_in(saved)
    if average is None and scored:
        average = saved.about["monitored_average"]
    if average is True:
        if len(names) != 1:
            problem = f"several averages ({', '.join(names)}); name one" if names else "no average"
            raise UsageError(f"the checkpoint of step {saved.step} has {problem}")
        average = names[0]
    if average and average not in names:
        raise not_among("average", average, f"the averages at step {saved.step}", names)
    part = AVERAGE + average if average else "scored" if scored and "scored" in saved.trees else "model"
    weights: dict[str, Any] = saved.read(part, place)
    return weights


def part_of(weights: dict[str, Any], submodule: str | None) -> dict[str, Any]:
    """The state dict of one submodule, under the keys that it has by itself."""
    if not submodule:
        return weights
    prefix = submodule.removesuffix(".") + "."
    part = {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}
    if not part:
        names = {".".join(key.split(".")[:depth]) for key in weights for depth in range(1, key.count(".") + 1)}
        listed = sorted(names, key=lambda name: (name.count("."), name))
        raise not_among("submodule", submodule, "the submodules with weights", listed)
    return part


def load_weights(
    path: str | os.PathLike[str],
    checkpoint: str | int = "best",
    *,
    average: bool | str | None = None,
    submodule: str | None = None,
) -> dict[str, Any]:
    """A plain state dict on the CPU. It runs no stored code.

    Args:
        path: A run folder, one checkpoint's folder, a safetensors file, a state dict from `torch.save`, or a
            checkpoint of Lightning, padertorch or the CP-JKU trainer.
        checkpoint: Of a run: "best" (the weights that were scored), "last" or a step.
        average: True, or a hook's name, for that checkpoint's average; False for the live weights. By default
            the live weights, unless "best" was chosen by the score of an average.
        submodule: A dotted name, such as "encoder", for the state dict of that part alone.
    """
    refuse_url(os.fspath(path))
    place = Path(path).expanduser()
    if place.suffix and not os.path.exists(place):
        raise StoreError(f"there is no file or run folder {place}")
    if checkpoint not in ("best", "last") and (place.is_file() or (place / "manifest.json").is_file()):
        raise UsageError(f"{place} is one checkpoint already; name a run folder to choose {checkpoint!r}")
    if place.is_file():
        weights = read_file(place, average)
    else:
        weights = weights_in(find_checkpoint(path, checkpoint), average, scored=checkpoint == "best")
    part = part_of(weights, submodule)
    return {key: value.contiguous() if isinstance(value, Tensor) else value for key, value in part.items()}
