"""Reads a fork's state from its parent, which may be running, and so may delete a checkpoint at any moment."""

import io
import os
import shutil
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from onward.base.errors import StoreError, UsageError, whole_number
from onward.hooks.backoff import BackOff
from onward.loop.trainer import Trainer
from onward.step.recovery import Rollback
from onward.store.checkpoint import MemoryCheckpoint
from onward.store.checkpoint_store import AnyCheckpoint
from onward.store.folder import Folder, RunFolder
from onward.store.fork import ForkPoint, fill
from onward.store.jsonl import METRICS, read_lines
from onward.store.locate import open_run
from onward.tools.fork.replaying import ForkRoute, InexactError, replay_to
from onward.writers.console import Console
from onward.writers.resumed_log import end_of_step, is_as_saved
from onward.writers.writer import send_lines


def fork_into(
    trainer: Trainer,
    parent: str | os.PathLike[str],
    step: int | None,
    config: Mapping[str, Any] | None,
    progress: bool,
) -> Callable[[Folder], None]:
    """Reads the parent's state at `step`, or refuses. Returns what writes that state into the fork's folder."""
    step = None if step is None else whole_number("the step to fork at", step, 0)
    point = _Parent(open_run(parent), trainer, config, Console(progress).say).point_at(step)

    def write(folder: Folder) -> None:
        fill(folder, point, trainer.until)
        _write_curves(folder, point.log)

    return write


@dataclass
class _Parent:
    """A run as seen by the trainer that is to go on from it."""

    folder: RunFolder
    trainer: Trainer
    config: Mapping[str, Any] | None
    say: Callable[[str], None]

    def point_at(self, step: int | None) -> ForkPoint:
        folder = self.folder
        info = folder.require_info()
        if "horizon" not in info:
            raise StoreError(f"{folder.name} cannot be forked until it has been started again, to rebuild its run.json")
        if step is None:
            step, checkpoints = self._newest()
        else:
            checkpoints = self._stored(step)
        if checkpoints:
            log, size = folder.read(METRICS), checkpoints[step].about["metrics_bytes"]
            log = log[: size if is_as_saved(io.BytesIO(log), step, size) else end_of_step(io.BytesIO(log), step)]
            checkpoints[step] = _with_log_size(checkpoints[step], len(log))
        else:
            checkpoints, log = self._replayed(step)
        return ForkPoint(folder.address, step, info, checkpoints, log, folder.read("config.yaml"))

    def _newest(self) -> tuple[int, dict[int, MemoryCheckpoint]]:
        for _ in range(3):
            for step in reversed(self.folder.checkpoints.steps()):
                if checkpoints := self._stored(step):
                    return step, checkpoints
        raise StoreError(f"{self.folder.name} has no sound checkpoint to fork from")

    def _stored(self, step: int) -> dict[int, MemoryCheckpoint]:
        """The checkpoint and those that it needs. Empty if it, or one that training may return to, is not there."""
        if (saved := self.folder.checkpoints.loaded(step)) is None:
            return {}
        found = self._loaded(saved, {step: saved})
        return found if self._returns_to(saved) <= found.keys() else {}

    def _loaded(self, saved: AnyCheckpoint, known: Mapping[int, MemoryCheckpoint]) -> dict[int, MemoryCheckpoint]:
        wanted = {saved.step, *saved.about["needs"]}
        found = {step: known.get(step) or self.folder.checkpoints.loaded(step) for step in wanted}
        return {step: each for step, each in found.items() if each is not None}

    def _returns_to(self, saved: AnyCheckpoint) -> set[int]:
        """The checkpoints that a back-off or a rollback after this one would load."""
        steps = set()
        if saved.about["best"] and any(isinstance(hook, BackOff) for hook in self.trainer.hooks):
            steps.add(saved.about["best"]["step"])
        if isinstance(self.trainer.recover, Rollback):
            steps.update(saved.about["needs"][-1:])
        return steps

    def _complete_steps(self) -> list[int]:
        store, complete = self.folder.checkpoints, []
        for step in (steps := store.steps()):
            try:
                if self._returns_to(store.open(step)) <= set(steps):
                    complete.append(step)
            except StoreError:
                continue
        return complete

    def _replayed(self, step: int) -> tuple[dict[int, MemoryCheckpoint], bytes]:
        starts = self._complete_steps()
        try:
            route = ForkRoute(self.folder, step, starts)
            self.say(f"replaying {self.folder.name} from step {route.start} to step {step}")
            made, log = replay_to(route, self.trainer, self.config, self.say)
        except InexactError as error:
            nearest = sorted(sorted(self._complete_steps(), key=lambda each: abs(each - step))[:10])
            raise UsageError(
                f"{self.folder.name} cannot be forked at step {step}: {error}. These steps have a checkpoint that "
                f"would do: {', '.join(map(str, nearest)) or 'none'}"
            ) from None
        found = self._loaded(made[step], made)
        sizes = {each: end_of_step(io.BytesIO(log), each) for each in found}
        return {each: _with_log_size(saved, sizes[each]) for each, saved in found.items()}, log


def _with_log_size(saved: MemoryCheckpoint, size: int) -> MemoryCheckpoint:
    return replace(saved, about=saved.about | {"metrics_bytes": size})


def _write_curves(folder: Folder, log: bytes) -> None:
    """So that the fork's curves in TensorBoard begin at step 0. Pictures and sounds stay with the parent."""
    if folder.path is None:
        return
    from onward.writers.tensorboard import TensorBoard  # it takes a fifth of a second to import

    shutil.rmtree(folder.path / "tensorboard", ignore_errors=True)
    with closing(TensorBoard(folder.path / "tensorboard", lambda _: None)) as board:  # the run's own start will warn
        board.start(0)
        send_lines(board, read_lines(io.BytesIO(log)))
