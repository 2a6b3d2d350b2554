"""Keeps the .ckpt files of a run's callbacks as an unbroken run would leave them."""

import json
import math
import os
from pathlib import Path
from typing import Any

from onward.integrations.lightning.callbacks import unwrapped
from onward.integrations.lightning.facade import TrainerFacade
from onward.runs.atomic import write_text
from onward.runs.layout import TRACKERS


def note_of(run: Any, name: str) -> Any:
    """Gives the path of a file that the adapter keeps in the run folder, or None if there is no folder."""
    return run and run.folder and run.folder / TRACKERS / "lightning" / name


class CheckpointFiles:
    """Deletes the files that a killed attempt wrote beyond its checkpoint, and none that a checkpoint still names.

    Only files that this run has made are ever deleted. Each is listed in the run folder before it is written.

    Args:
        run: The handle of the run. Without one, a file is just written or removed.
        muted: Whether to leave all files as they are, as under a tool.

    Attributes:
        live: The files that the callbacks take to be there.
    """

    def __init__(self, facade: TrainerFacade, run: Any = None, *, muted: bool = False) -> None:
        self._facade, self._run, self._muted = facade, run, muted
        self._list: Path | None = note_of(run, "files.json")
        self._made: set[str] = set(json.loads(self._list.read_text())) if self._list and self._list.exists() else set()
        self._named: dict[int, set[str]] = {}  # by the checkpoint of each step
        self._dropped: set[str] = set()
        self.live: set[str] = set()

    def resume(self, step: int, live: list[str]) -> None:
        self.live, self._named = set(live), {step: set(live)}
        self._made |= self.live

    def as_of(self, step: int) -> list[str]:
        """Gives the live files for a checkpoint of the run, and keeps them for as long as that may be resumed."""
        self._named[step] = self._named.get(step, set()) | self.live
        return sorted(self.live)

    def will_write(self, path: str) -> bool:
        if self._run is not None and (path in self._made or not self._exists(path)):
            self.live.add(path)
            self._note(self._made | {path})
        return not self._muted

    def remove(self, path: str) -> None:
        if self._run is None and not self._muted:
            self._facade.strategy.checkpoint_io.remove_checkpoint(path)
        self.live.discard(path)
        self._dropped.add(path)
        self.sweep()

    def sweep(self, *, at_end: bool = False) -> None:
        """Deletes what is neither live nor named. A copy of the run leaves the files of its original alone."""
        if self._run is None or not (spare := self._made - self.live):
            return
        newest = math.inf if at_end else self._run.newest_saved_step
        self._named = {step: paths for step, paths in self._named.items() if step >= newest}
        savers = unwrapped(self._facade.callbacks, "Checkpoint")
        folders = tuple(os.path.join(saver.dirpath, "") for saver in savers if getattr(saver, "dirpath", None))
        unnamed = spare.difference(*self._named.values())
        gone = {path for path in unnamed if path in self._dropped or path.startswith(folders)}
        for path in gone:
            self._facade.strategy.checkpoint_io.remove_checkpoint(path)
        self._note(self._made - gone)

    def _exists(self, path: str) -> bool:
        from fsspec.core import url_to_fs

        system, name = url_to_fs(path)
        return bool(system.exists(name))

    def _note(self, made: set[str]) -> None:
        if made != self._made and self._list is not None:
            self._list.parent.mkdir(parents=True, exist_ok=True)
            write_text(self._list, json.dumps(sorted(made)))
        self._made = made
