"""A run's checkpoints: finding the newest sound one, adding one, and deciding which to keep."""

import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from onward.base.errors import StoreError
from onward.compute.distributed.world import World
from onward.store import checkpoint
from onward.store.checkpoint import Checkpoint, DamagedError, MemoryCheckpoint
from onward.store.files import UnreachableError, writing

AnyCheckpoint = Checkpoint | MemoryCheckpoint


class CheckpointStore:
    """Keeps the newest, one fallback, whatever those two need, and the permanent ones.

    Attributes:
        run_facts: What each new checkpoint keeps of run.json, so that the run can go on without that file.
        after_commit: Is called on the main process, once a new checkpoint stands.
    """

    in_memory = False

    def __init__(self, path: Path, check_owner: Callable[[], None] = lambda: None) -> None:
        self.path = path
        self._check_owner = check_owner
        self.run_facts: dict[str, Any] = {}
        self.damaged: dict[int, str] = {}
        self.after_commit: Callable[[], None] = lambda: None
        self._permanent: set[int] = set()
        self._pinned: set[int] = set()
        self._deleting = threading.Lock()

    def _path(self, step: int) -> Path:
        return self.path / f"step-{step:08d}"

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d{8,})", path.name) for path in self.path.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def open(self, step: int) -> Checkpoint:
        if not self._path(step).is_dir():
            kept = ", ".join(map(str, self.steps())) or "none"
            raise StoreError(f"{self.path.parent} has no checkpoint of step {step}; the steps kept are: {kept}")
        return Checkpoint(self._path(step))

    def loaded(self, step: int) -> MemoryCheckpoint | None:
        """For a reader of a run that may be in progress. None if the checkpoint is gone or damaged."""
        try:
            return self.open(step).loaded()
        except UnreachableError:
            raise
        except StoreError:
            return None

    def newest(self, *, verify: bool = True) -> AnyCheckpoint | None:
        """The newest sound checkpoint. Newer ones are listed in `damaged`; nothing is changed yet."""
        for step in reversed(self.steps()):
            try:
                found = self.open(step)
                if verify:
                    found.verify()
            except DamagedError as error:
                self.damaged[step] = str(error)
            else:
                return found
        if self.damaged:
            raise StoreError(f"no sound checkpoint is left: {'; '.join(self.damaged.values())}")
        return None

    def unsound(self, steps: Iterable[int]) -> list[int]:
        """Those of `steps` that are gone or damaged; the latter are added to `damaged`."""
        present = self.steps()
        for step in set(steps) & set(present):
            try:
                self.open(step).verify()
            except DamagedError as error:
                self.damaged[step] = str(error)
        return [step for step in steps if step in self.damaged or step not in present]

    def tidy(self) -> list[str]:
        """Sets damaged checkpoints aside, and returns a note on each."""
        notes = []
        for step, reason in self.damaged.items():
            path = self._path(step)
            names = (path.with_name(f"damaged-{number}-{path.name}") for number in count(1))
            aside = next(name for name in names if not name.exists())
            with writing(aside):
                path.rename(aside)
            notes.append(f"{reason}; it is set aside as {aside.name}")
        self.damaged = {}
        return notes

    def add(self, snapshot: MemoryCheckpoint, world: World) -> None:
        """Writes a checkpoint, and deletes none."""
        self._check_owner()
        world.barrier()  # only the main process can tell whether the folder is still this run's
        snapshot = replace(snapshot, about=snapshot.about | {"run": self.run_facts})
        checkpoint.write(snapshot, self._path(snapshot.step), world, self._latest())

    def _latest(self) -> Checkpoint | None:
        try:
            return self.open(steps[-1]) if (steps := self.steps()) else None
        except StoreError:
            return None

    def commit(self, snapshot: MemoryCheckpoint, world: World) -> None:
        self.add(snapshot, world)
        if world.is_main:
            self._check_owner()  # a large checkpoint takes minutes to write
            self.prune()
            self.after_commit()

    @contextmanager
    def pinned(self) -> Iterator[dict[int, dict[str, Any]]]:
        """Gives the manifests of the newest checkpoint, those that it needs and the permanent ones, by step.

        None of them is deleted within the block, which is for a thread that copies them.
        """
        with self._deleting:
            sound = {}
            for step in set(self.steps()) - set(self.damaged):
                with suppress(StoreError):
                    sound[step] = self.open(step)
            wanted = {max(sound), *sound[max(sound)].about["needs"]} if sound else set()
            self._pinned = {step for step, saved in sound.items() if step in wanted or saved.about["permanent"]}
        try:
            yield {step: sound[step].manifest for step in sorted(self._pinned)}
        finally:
            self._pinned = set()

    def prune(self) -> None:
        with self._deleting:
            self._prune()

    def _prune(self) -> None:
        steps = self.steps()
        try:
            needed = {step for recent in steps[-2:] for step in self.open(recent).about["needs"]}
        except DamagedError:
            return  # what it needs is unknown, so all stay until it is no longer recent
        for step in set(steps[:-2]) - needed - self._permanent - self._pinned:
            try:
                permanent = self.open(step).about["permanent"]
            except DamagedError:
                permanent = True
            if permanent:
                self._permanent.add(step)
            else:
                checkpoint.delete(self._path(step))


class MemoryCheckpointStore:
    """The checkpoint store of a run without a folder: the newest snapshot, and those that it needs."""

    in_memory = True

    def __init__(self) -> None:
        self._snapshots: dict[int, MemoryCheckpoint] = {}
        self.damaged: dict[int, str] = {}

    def open(self, step: int) -> AnyCheckpoint:
        return self._snapshots[step]

    def steps(self) -> list[int]:
        return sorted(self._snapshots)

    def loaded(self, step: int) -> MemoryCheckpoint | None:
        return self._snapshots.get(step)

    def add(self, snapshot: MemoryCheckpoint, world: World) -> None:
        self._snapshots[snapshot.step] = snapshot

    def newest(self, *, verify: bool = True) -> AnyCheckpoint | None:
        return self._snapshots[max(self._snapshots)] if self._snapshots else None

    def unsound(self, steps: Iterable[int]) -> list[int]:
        return []

    def tidy(self) -> list[str]:
        return []

    def prune(self) -> None:
        """`commit` leaves nothing to do."""

    def commit(self, snapshot: MemoryCheckpoint, world: World) -> None:
        needed = {step: kept for step, kept in self._snapshots.items() if step in snapshot.about["needs"]}
        self._snapshots = needed | {snapshot.step: snapshot}
