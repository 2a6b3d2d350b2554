"""Lends a trainer's model the weights of a checkpoint."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from torch.nn.parameter import is_lazy

from onward.compute.dtensor import mesh_of, whole
from onward.compute.weights import as_in_training, load_into, swapped
from onward.core.clock import Clock
from onward.core.durations import duration
from onward.core.errors import UsageError
from onward.core.nested import map_tensors
from onward.loop.checkpointer import clock_of
from onward.loop.surroundings import surroundings_of
from onward.store.checkpoint import Checkpoint
from onward.store.checkpoint_store import AnyCheckpoint
from onward.store.codec import Placement
from onward.store.folder import RunFolder
from onward.store.weights import best_or_last, find_checkpoint, weights_in

if TYPE_CHECKING:
    from onward.loop.trainer import Trainer


@contextmanager
def chosen_weights(
    trainer: Trainer, run_dir: str | os.PathLike[str] | None, checkpoint: str | int | None, average: bool | str | None
) -> Iterator[tuple[Clock, int]]:
    """Gives the clock and the seed that go with the weights. With nothing chosen, the model stays as it stands."""
    seed = next(each for each in (trainer.seed, trainer._past.seed, 0) if each is not None)
    if run_dir is None and checkpoint is None and not average:
        yield trainer.clock, seed
        return
    saved, scored, info = _chosen(trainer, run_dir, checkpoint)
    clock = clock_of(saved, duration(info.get("horizon", trainer.until)))
    with ExitStack() as stack:
        stack.enter_context(as_in_training(trainer.model))
        stack.enter_context(surroundings_of(saved, trainer, clock))  # first, while all is as the user left it
        weights = weights_in(saved, average, scored=scored, place=Placement(mesh=mesh_of(trainer.model)))
        if any(map(is_lazy, trainer.model.state_dict(keep_vars=True).values())):
            load_into(trainer.model, weights)  # it has no weights of its own to get back
        else:
            stack.enter_context(swapped(trainer.model, weights))
        yield clock, info.get("seed", seed)


def whole_weights(trainer: Trainer, checkpoint: str | int, average: bool | str | None) -> dict[str, Any]:
    """What `Trainer.weights` does. Of a sharded run in memory, each process has only its own rows."""
    saved, is_best, _ = _chosen(trainer, None, checkpoint)
    mesh = None if isinstance(saved, Checkpoint) else mesh_of(trainer.model)
    weights = weights_in(saved, average, scored=is_best, place=Placement(mesh=mesh))
    return dict(map_tensors(lambda each: whole(each).cpu().contiguous(), weights))


def _chosen(
    trainer: Trainer, run_dir: str | os.PathLike[str] | None, checkpoint: str | int | None
) -> tuple[AnyCheckpoint, bool, dict[str, Any]]:
    """The checkpoint, whether it is the best, and its run's info. Without `run_dir`, of the trainer's last fit."""
    if trainer._run is not None:
        trainer._run.state.saver.wait()
    if run_dir is None and trainer._past.folder is not None:
        run_dir = trainer._past.folder.path
    return _in_memory(trainer, checkpoint) if run_dir is None else _on_disk(run_dir, checkpoint)


def _on_disk(
    run_dir: str | os.PathLike[str], checkpoint: str | int | None
) -> tuple[AnyCheckpoint, bool, dict[str, Any]]:
    folder = RunFolder(run_dir)
    if (folder.path / "manifest.json").is_file():
        if checkpoint is not None:
            raise UsageError(f"{folder.name} is one checkpoint already; name its run folder to choose another")
        around = RunFolder(folder.path.parent.parent)
        return Checkpoint(folder.path), True, around.require_info() if (around.path / "run.json").is_file() else {}
    checkpoint = best_or_last(run_dir) if checkpoint is None else checkpoint
    return find_checkpoint(run_dir, checkpoint), checkpoint == "best", folder.require_info()


def _in_memory(trainer: Trainer, checkpoint: str | int | None) -> tuple[AnyCheckpoint, bool, dict[str, Any]]:
    memory = trainer._past.memory
    checkpoints, info, best = memory.checkpoints, memory.read_info(), trainer.best
    newest = checkpoints.newest()
    if info is None or newest is None:
        raise UsageError(
            "this trainer has no checkpoints, as it has not been fitted; name a run's folder to use those of a run"
        )
    if checkpoint == "best" and best is None:
        raise UsageError("this run has no best checkpoint, as no validation has been ranked; ask for 'last'")
    if checkpoint in (None, "best") and best is not None:
        return checkpoints.open(best.step), True, info
    if checkpoint in (None, "last"):
        return newest, False, info
    try:
        return checkpoints.open(int(checkpoint or 0)), False, info
    except (KeyError, ValueError):
        raise UsageError(f"a run in memory has the checkpoints 'best' and 'last', and not {checkpoint!r}") from None
