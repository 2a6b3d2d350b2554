"""Writes a run that has no folder to a new one, when its process is about to exit."""

import os
import uuid
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from onward.checkpoints.saver import is_written_by
from onward.compute.distributed.world import World
from onward.extras import cache_folder
from onward.runs.atomic import writing
from onward.runs.checkpoint import Snapshot
from onward.runs.folder import RunFolder
from onward.runs.layout import rank_part
from onward.runs.storage import Disk
from onward.writers.console import Console


def rescue(memory: RunFolder, world: World) -> None:
    """Saves the run's records and checkpoints, and says where, even without `progress`. All processes call it."""
    if not (steps := memory.checkpoints.steps()):
        return
    parent = (
        Path("runs").absolute() if os.access("runs" if os.path.exists("runs") else ".", os.W_OK) else cache_folder()
    )
    disk = Disk(world.broadcast(parent / f"paused-{datetime.now():%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}"))
    with writing(disk.path):
        disk.path.mkdir(parents=True, exist_ok=True)
    for name in (memory.storage.names() or ()) if world.is_main else ():
        disk.write(name, memory.read(name))
    for step in reversed(steps):  # the newest first, as the grace period may end
        saved = memory.checkpoints.open(step)
        assert isinstance(saved, Snapshot)
        disk.add(saved if world.is_main else _share_of(saved, world.rank), world)
    world.barrier()
    Console(world.is_main).say(f"fit had no folder, so step {steps[-1]} is saved in {disk.path}; fit that to go on")


def _share_of(saved: Snapshot, rank: int) -> Snapshot:
    """Selects what this process writes. In memory, each has all that it would need to go on."""
    own = rank_part(rank)
    tensors = {stem: named for stem, named in saved.tensors.items() if is_written_by(stem, rank)}
    return replace(saved, trees={own: saved.trees[own]}, tensors=tensors)
