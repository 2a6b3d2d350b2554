"""Reads and writes a checkpoint's tensors. The folder around them belongs to `onward.runs`."""

import os
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, cast

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from onward.base.errors import StoreError
from onward.base.heartbeat import Phase, during
from onward.checkpoints.codec import ON_CPU, Placement, decode
from onward.checkpoints.frozen import part_of_file, same_bytes
from onward.runs.checkpoint import Checkpoint, CheckpointFolder, Snapshot
from onward.runs.remote.object_store import UnreachableError
from onward.runs.stored_run import StoredRun


class Tensors(dict[str, Tensor]):
    """The tensors of one file, by name."""

    def write(self, file: Path) -> None:
        try:
            save_file(self, file)
        except SafetensorError as error:
            raise OSError(str(error)) from error

    def link_if_same(self, earlier: Path, file: Path) -> bool:
        """Makes `file` a hard link to `earlier`, if that holds these very tensors and the file system has links."""
        try:
            stored = load_file(earlier)
            if stored.keys() != self.keys() or not all(same_bytes([(stored[name], self[name]) for name in stored])):
                return False
            os.link(earlier, file)
        except (SafetensorError, OSError):
            return False
        return True


def _files(saved: Checkpoint, part: str | None = None) -> dict[str, Tensors]:
    """Gives the files of one part, or of all, by stem. Those on a disk are verified and mapped into memory."""
    if isinstance(saved, CheckpointFolder):
        stems = [stem for stem in saved.stems if part in (None, part_of_file(stem))]
        return {stem: Tensors(load_file(saved.tensor_file(stem))) for stem in stems}
    files = cast(dict[str, Tensors], cast(Snapshot, saved).tensors)
    return {stem: tensors for stem, tensors in files.items() if part in (None, part_of_file(stem))}


def read_part(saved: Checkpoint, part: str, place: Placement = ON_CPU) -> Any:
    """Rebuilds the state of one part. It loads only the files that the part refers to."""

    @cache
    def tensors_of(owner: str) -> dict[str, Tensor]:
        return {name: tensor for tensors in _files(saved, owner).values() for name, tensor in tensors.items()}

    if isinstance(saved, Snapshot):
        place = replace(place, mapped=frozenset())  # or the caller could change the snapshot
    with during(Phase.SAVING):
        return decode(saved.trees[part], lambda owner, name: tensors_of(owner)[name], place)


def load_whole(run: StoredRun, step: int) -> Snapshot | None:
    """Loads a checkpoint so that it outlasts its deletion by a trainer. Gives None if it is gone or damaged."""
    try:
        saved = run.checkpoints.open(step)
        return Snapshot(step, saved.about, saved.trees, _files(saved))
    except UnreachableError:
        raise
    except (StoreError, SafetensorError, OSError):
        return None
