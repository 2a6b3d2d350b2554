"""Finds where the run in a folder goes on, alike on all processes."""

from typing import Any

import torch

from onward.base.errors import StoreError
from onward.compute.distributed.world import World
from onward.store.checkpoint_store import AnyCheckpoint
from onward.store.folder import Folder
from onward.store.fork import has_not_begun
from onward.store.jsonl import METRICS, read_lines


def found_in(folder: Folder, world: World, seed: int | None) -> tuple[dict[str, Any], AnyCheckpoint | None, int]:
    """Rank 0's run.json, newest checkpoint and seed. A run that never saved has only its seed to stay true to."""
    info = folder.read_info() or {}
    saved = folder.checkpoints.newest() if info else None
    if info and saved is None and not has_not_begun(info):
        with folder.open(METRICS) as file:
            if any(line["step"] for line in read_lines(file)):
                raise StoreError(
                    f"the run in {folder.name} has lost its checkpoints; put them back, or use another folder"
                )
    chosen: int = info.get("seed", torch.initial_seed()) if seed is None else seed
    info, step, chosen = world.broadcast((info, saved.step if saved else None, chosen))
    if step is None:
        return info if has_not_begun(info) else {}, None, chosen
    return info, saved or folder.checkpoints.open(step), chosen
