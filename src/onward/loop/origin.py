"""Where a run has come from: the weights of `start_from`, or the parent of a fork."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from onward.base.digest import digest
from onward.base.errors import OnwardError, UsageError
from onward.checkpoints.find import Found, find_checkpoint
from onward.checkpoints.pretrained import is_pretrained_folder, read_pretrained
from onward.checkpoints.tensor_files import read_part
from onward.checkpoints.weights import found_weights, read_weights_file
from onward.checkpoints.weights_url import downloaded
from onward.compute.dtensor import is_sharded
from onward.compute.optimizers import OUTSIDE
from onward.compute.tensors import is_dense
from onward.compute.weights import load_into, load_what_fits
from onward.core.core import Core
from onward.loop.hook import Hooks
from onward.runs.checkpoint import Checkpoint
from onward.runs.layout import HOOKS
from onward.runs.locate import address_of, is_checkpoint, open_run
from onward.runs.records import Change, RunInfo, StartedFrom
from onward.runs.url import is_url, without_keys

Start = Mapping[str, Any] | str | os.PathLike[str]


class _Source(NamedTuple):
    weights: Mapping[str, Any]
    checkpoint: Found | None = None


def warm_start(core: Core, hooks: Hooks, start: Start, *, strict: bool) -> StartedFrom:
    """Gives a new run its first weights, and the averages that come with them if all keys fit."""
    model, shown = core.workload.model, "start_from" if isinstance(start, Mapping) else str(start)
    with downloaded(_place(start)) as place:
        if strict and place and Path(place, "adapter_config.json").expanduser().exists():
            raise UsageError(
                f"{shown} holds only an adapter; give it to the finetune recipe as --model, or pass strict=False"
            )
        weights, found = _read(core, start, place)
        left_out = [] if strict else load_what_fits(model, weights, shown)
        if strict:
            load_into(model, weights, shown)
        elif left_out:
            core.logger.inform(f"left out of {shown}, as strict=False allows: {'; '.join(left_out)}")
        if found is not None:
            core.logger.inform(f"starting from the weights of step {found.saved.step} of {start}")
        if found is not None and not left_out and hooks.averages:
            states = read_part(found.saved, HOOKS, core.checkpointer.placements.others)
            hooks.stored = {name: _of_model(state) for name, state in states.items() if name in hooks.averages}
        return StartedFrom(_name(start), _digest(weights))


def _of_model(average: dict[str, Any]) -> dict[str, Any]:
    """Leaves out the averages of parameters outside the model, since those start anew."""
    tensors = {name: tensor for name, tensor in average["averages"].items() if not name.startswith(OUTSIDE)}
    return average | {"averages": tensors}


def _place(start: Start) -> str | os.PathLike[str]:
    if not isinstance(start, Mapping | str | os.PathLike):
        raise UsageError(f"start_from must be a state dict or a path, not of type {type(start).__name__}")
    return "" if isinstance(start, Mapping) else start


def _read(core: Core, start: Start, place: str | os.PathLike[str]) -> _Source:
    if isinstance(start, Mapping):
        return _Source(start)
    if (path := Path(place).expanduser()).is_file():
        return _Source(read_weights_file(path, mapped=core.runtime.sharded is not None))
    if is_pretrained_folder(path):
        return _Source(read_pretrained(path, core.workload.model))
    found = _checkpoint_at(place)
    return _Source(found_weights(found, False, core.checkpointer.placements.weights), found)


def _checkpoint_at(place: str | os.PathLike[str]) -> Found:
    return find_checkpoint(place, "last" if is_checkpoint(place) else None)


def start_checkpoint(start: Start | None) -> Checkpoint | None:
    """Gives the checkpoint that `start_from` names, if it names one. `warm_start` tells of any fault."""
    with suppress(OnwardError, OSError):
        return _checkpoint_at(start).saved if isinstance(start, str | os.PathLike) else None
    return None


def _name(start: Start) -> str:
    if isinstance(start, Mapping):
        return "a state dict"
    return without_keys(os.fspath(start)) if is_url(start) else os.path.abspath(os.path.expanduser(start))


def _digest(weights: Mapping[str, Any]) -> str:
    """Digests the first and the last few tensors, since each from a folder of shards would have to be read."""
    names = sorted(weights)
    values = (weights[name] for name in dict.fromkeys(names[:8] + names[-8:]))
    return digest(
        [value for value in values if isinstance(value, Tensor) and is_dense(value) and not is_sharded(value)]
    )


def other_start(core: Core, before: RunInfo, start: Start | None) -> tuple[StartedFrom | None, list[Change]]:
    """Holds `start_from` against what the run began from. Gives what to record from now on, and the change if any.

    The same name is enough, since its run may have trained on; and so are the same weights under another name.
    """
    stored = before.started_from
    if start is None or (stored is not None and not isinstance(start, Mapping) and stored.name == _name(start)):
        return stored, []
    try:
        with downloaded(_place(start)) as place:
            given = StartedFrom(_name(start), _digest(_read(core, start, place).weights))
    except (OnwardError, OSError):  # it has been deleted, and the run no longer needs it
        return stored, []
    if stored is None or stored.digest == given.digest:
        return given, []
    began = f"from {stored.name}" if stored.name else "without start_from"
    return given, [Change("origin", f"it began {began}, and start_from now gives other weights ({given.name})")]


def other_parent(before: RunInfo, parent: str | os.PathLike[str] | None, step: int | None) -> list[Change]:
    """Holds `fork_from` and `fork_step` against where the run came from. A parent may have moved, or be gone."""
    if parent is None:
        return []
    if (origin := before.forked_from) is None:
        return [Change("origin", f"it is no fork, and fork_from is now {parent}")]
    same = True
    if address_of(parent) != origin.run:
        with suppress(OnwardError):
            same = open_run(parent).require_info().id == origin.id
    if same and step in (None, origin.step):
        return []
    asked = f"{parent}" if step is None else f"{parent} at step {step}"
    return [Change("origin", f"it is a fork of {origin.run} at step {origin.step}, and is now to be one of {asked}")]
