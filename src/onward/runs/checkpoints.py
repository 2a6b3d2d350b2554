"""A run's checkpoints: finding the newest sound one, and the rule for which are kept."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from onward.base.errors import Cause, StoreError
from onward.runs.checkpoint import Checkpoint, DamagedError
from onward.runs.storage import Storage, WritableStorage


class Checkpoints:
    """Opens the checkpoints of any storage.

    Attributes:
        damaged: What is wrong with each of those that `newest` and `unsound` have passed over.
    """

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self.damaged: dict[int, str] = {}

    def steps(self) -> list[int]:
        return self._storage.steps()

    def open(self, step: int) -> Checkpoint:
        if (found := self._storage.checkpoint(step)) is None:
            kept = ", ".join(map(str, self.steps())) or "none"
            place = self._storage.address or self._storage.name
            raise StoreError(f"{place} has no checkpoint of step {step}; the steps kept are: {kept}")
        return found

    def latest(self) -> Checkpoint | None:
        """Gives the newest one whose manifest can be read, at a glance and whatever the trainer is deleting."""
        for step in reversed(self.steps()):
            try:
                return self.open(step)
            except StoreError as error:
                if self._storage.remote and error.cause is Cause.STORAGE:  # which says nothing of what it holds
                    raise
        return None

    def newest(self, *, verify: bool = True) -> Checkpoint | None:
        """Gives the newest sound checkpoint. In a bucket its files need only be there, as each download is verified."""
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
        """Selects those of `steps` that are gone or damaged."""
        present = self.steps()
        for step in set(steps) & set(present):
            try:
                self.open(step).verify()
            except DamagedError as error:
                self.damaged[step] = str(error)
        return [step for step in steps if step in self.damaged or step not in present]


def superseded(steps: Iterable[int], needs: Callable[[int], Iterable[int]], *, recent: int = 2) -> set[int]:
    """Selects all but the `recent` newest steps and those that they need. The caller spares the permanent ones."""
    ordered = sorted(steps)
    return set(ordered[:-recent]) - {needed for step in ordered[-recent:] for needed in needs(step)}


class Retention:
    """Deletes the checkpoints that are superseded, but none that is being uploaded."""

    def __init__(self, storage: WritableStorage, checkpoints: Checkpoints) -> None:
        self._storage, self._checkpoints = storage, checkpoints
        self._permanent: set[int] = set()
        self._pinned: set[int] = set()
        self._deleting = threading.Lock()

    def prune(self) -> None:
        in_memory = self._storage.path is None  # where room is dear, and nothing gets damaged
        with self._deleting:
            try:
                old = superseded(self._storage.steps(), self._needs, recent=1 if in_memory else 2)
            except DamagedError:
                return  # what it needs is unknown, so all stay until it is no longer recent
            for step in old - self._permanent - self._pinned:
                if not in_memory and self._may_be_permanent(step):
                    self._permanent.add(step)
                else:
                    self._storage.delete(step)

    def _needs(self, step: int) -> list[int]:
        return self._checkpoints.open(step).about.needs

    def _may_be_permanent(self, step: int) -> bool:
        try:
            return self._checkpoints.open(step).about.permanent
        except DamagedError:
            return True

    @contextmanager
    def pinned(self, step: int) -> Iterator[list[int]]:
        """Keeps a checkpoint and those that it needs from being deleted, and gives the latter's steps."""
        with self._deleting:
            needs = []
            with suppress(StoreError):
                needs = self._needs(step)
            self._pinned = {step, *needs}
        try:
            yield needs
        finally:
            self._pinned = set()
