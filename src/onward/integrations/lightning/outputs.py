"""What a run writes through Lightning: the rows of its loggers, and the .ckpt files of its callbacks."""

import json
import math
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from onward.api import Record, Writer
from onward.integrations.lightning.callbacks import Callbacks, of_kind, unwrapped
from onward.integrations.lightning.facade import TrainerFacade
from onward.integrations.lightning.loggers import Resumable, resumable
from onward.integrations.lightning.methods import lightning_part
from onward.runs.atomic import atomically, write_text
from onward.runs.layout import TRACKERS


def _note_of(run: Any, name: str) -> Any:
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
        self._list: Path | None = _note_of(run, "files.json")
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


class Outputs(Writer):
    """Keeps loggers and files in step with the run's checkpoints. As a `Writer`, it starts when the run goes on.

    Args:
        handle: Gives the run's handle during `fit`. A tool's steps have None, and write nothing.

    Attributes:
        goes_on: Whether this `fit` has found the run unfinished.
    """

    def __init__(self, facade: TrainerFacade, callbacks: Callbacks, handle: Callable[[], Any]) -> None:
        self._facade, self._callbacks, self._handle = facade, callbacks, handle
        self._given = facade.loggers
        self._run: Any = None
        self._loggers: dict[str, Resumable] = {}
        self._ended: dict[str, Any] = {}
        self.goes_on = self._resumes = False
        self._end_deferred: Callable[[bool], None] | None = None
        self.files = facade.strategy.files = CheckpointFiles(facade)

    def connect(self, stored: dict[str, Any] | None) -> None:
        """Points the loggers and the callbacks at the places of the run's earlier attempts. A fork has its own."""
        self.disconnect()
        facade, run = self._facade, self._handle()
        self._run, self.goes_on, self._ended = run, False, {}
        stored = stored if stored and run and stored["id"] == run.id else {}
        self._resumes = bool(stored)
        if run is None and facade.has_loggers:
            facade._loggers = [lightning_part(facade.lightning_module, "loggers.logger").DummyLogger()]
        self.files = CheckpointFiles(facade, run if facade.is_global_zero else None, muted=run is None)
        facade.strategy.files = self.files
        if run is not None and facade.is_global_zero:
            for number, logger in enumerate(facade.loggers if facade.has_loggers else ()):
                name = f"{number}-{type(logger).__name__}"
                self._loggers[name] = resumable(logger, _note_of(run, name), stored.get("loggers", {}).get(name, {}))
            if stored:
                self._resume_files(stored)
                self._count_closing_rows()
        self._ended, self._resumes = facade.strategy.broadcast((self._ended, self._resumes))
        # Lightning warns of a folder that has files already.
        with warnings.catch_warnings(action="ignore" if self._resumes or run is None else None):
            self._callbacks.set_up_savers()

    def _resume_files(self, stored: dict[str, Any]) -> None:
        path = _note_of(self._run, "ended.pt")
        ended = torch.load(path, "cpu") if path and path.exists() else {}
        self._ended = ended if ended.get("step") == self._run.clock.step else {}
        self.files.resume(self._run.clock.step, (self._ended or stored)["files"])

    def _count_closing_rows(self) -> None:
        """Counts on from the end of a run that is extended, or its next rows would be taken for the closing ones."""
        path = _note_of(self._run, "rows.json")
        ended = json.loads(path.read_text()) if path and path.exists() and not self._run.ended else {}
        for name, logger in self._loggers.items() if ended.get("step") == self._run.clock.step else ():
            logger.rows = ended["rows"].get(name, logger.rows)

    @property
    def is_new(self) -> bool:
        """Whether the run is new or a fork, and so owns no files yet."""
        return self._run is not None and not (self._resumes or self._ended)

    def load_savers(self, states: dict[str, Any]) -> None:
        """Gives each ModelCheckpoint its state. In a fork it begins anew, since the files are the parent's."""
        if not self.is_new:
            self._callbacks.load_state_dict(self._ended.get("callbacks", states), self._callbacks.savers)

    def start(self, step: int) -> None:
        self.goes_on = True
        if self._loggers and self._run.folder:
            _note_of(self._run, "").mkdir(parents=True, exist_ok=True)
        self.files.sweep()
        waiting = []
        for logger in self._loggers.values():
            logger.rewind()
            waiting += logger.held or []
            logger.held = None
        if self._loggers and not self._resumes:
            lightning_part(self._facade.lightning_module, "loggers.utilities")._log_hyperparams(self._facade)
        for call in waiting:
            call()

    def write(self, record: Record) -> None:
        """Does nothing: the loggers get Lightning's rows, and not the run's lines."""

    def drop_rows(self) -> None:
        """Drops what waits for the start, since an earlier attempt has logged it."""
        for logger in self._loggers.values() if self._resumes else ():
            logger.held = logger.held and []

    def hold(self) -> Callable[[bool], None]:
        """Holds the rows from now on. Returns a function that ends this, and is told whether they count."""
        before = [(logger, logger.held) for logger in self._loggers.values()]
        for logger, _ in before:
            logger.held = []

        def end(counts: bool) -> None:
            for logger, earlier in before:
                calls, logger.held = logger.held or [], earlier
                for call in calls if counts else ():
                    call()

        return end

    def defer(self, end_hold: Callable[[bool], None]) -> None:
        """Holds a pass's rows until `confirm`, since a signal in a later pass, such as an average's, repeats all."""
        if self._end_deferred is None:
            self._end_deferred = end_hold
        else:
            end_hold(True)

    def confirm(self) -> None:
        end_hold, self._end_deferred = self._end_deferred, None
        if end_hold is not None:
            end_hold(True)

    def state_dict(self) -> dict[str, Any] | None:
        if self._run is None or not (self._loggers or of_kind(self._facade.callbacks, "Checkpoint")):
            return None
        loggers = {name: logger.state_dict() for name, logger in self._loggers.items() if self.goes_on}
        return {"id": self._run.id, "loggers": loggers, "files": self.files.as_of(self._run.clock.step)}

    @contextmanager
    def ending(self, step: int) -> Iterator[None]:
        """Surrounds the last hooks, which follow the last checkpoint. A finished run's next start writes nothing."""
        facade, savers = self._facade, self._callbacks.savers
        self.confirm()
        if self._ended and not facade.strategy.broadcast(self.goes_on):
            facade.strategy.files = CheckpointFiles(facade, muted=True)
            yield
            self.load_savers({})
            return
        yield
        for logger in self._loggers.values() if self.goes_on else ():
            logger.logger.save()  # before the run is recorded as finished
        if self._loggers and self.goes_on and self._run.folder:
            rows = {name: logger.rows for name, logger in self._loggers.items()}
            write_text(_note_of(self._run, "rows.json"), json.dumps({"step": step, "rows": rows}))
        if savers and self._run.folder and facade.is_global_zero:
            _note_of(self._run, "").mkdir(parents=True, exist_ok=True)
            ended = {"step": step, "callbacks": self._callbacks.state_dict(savers), "files": sorted(self.files.live)}
            with atomically(_note_of(self._run, "ended.pt")) as partial:
                torch.save(ended, partial)
        self.files.sweep(at_end=True)

    def disconnect(self, status: str | None = None) -> None:
        for logger in self._loggers.values():
            logger.close()
            if status and self.goes_on:
                logger.logger.finalize(status)
        self._loggers, self._facade._loggers, self._end_deferred = {}, self._given, None
        self.files = self._facade.strategy.files = CheckpointFiles(self._facade)
