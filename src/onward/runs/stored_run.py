"""Reads a run from any storage. The run may be in progress."""

import json
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import BinaryIO

from onward.base.errors import Cause, OnwardWarning, StoreError
from onward.runs import formats
from onward.runs.attempts import Attempt, attempts_in
from onward.runs.checkpoint import Checkpoint
from onward.runs.checkpoints import Checkpoints
from onward.runs.events import Event
from onward.runs.layout import CLUTTER, INFO, METRICS, TIMINGS, WITNESSES
from onward.runs.log import converted, read_events, read_lines, read_records
from onward.runs.records import Record, RunInfo, Witness
from onward.runs.storage import Storage, describe_other_things


class DamagedInfoError(StoreError):
    """A folder has checkpoints, but no run.json that can be used."""

    def __init__(self, damage: str) -> None:
        super().__init__(f"{damage}; start the run again, which rebuilds that file from its checkpoints")
        self.damage = damage


class StoredRun:
    """A run's records, logs and checkpoints. It writes nothing.

    Attributes:
        name: As the user gave it.
        address: Names it from anywhere. None in memory.
        damage: A warning for the user, if the last call of `info` had to rebuild run.json.
    """

    def __init__(self, storage: Storage) -> None:
        self.storage, self.name, self.address = storage, storage.name, storage.address
        self.checkpoints = Checkpoints(storage)
        self.damage: str | None = None

    def open(self, name: str) -> BinaryIO:
        """Opens a file for reading. One that does not exist is empty."""
        return self.storage.open(name)

    def read(self, name: str) -> bytes:
        return self.storage.read(name)

    def records(self) -> Iterator[Record]:
        with self.open(METRICS) as file:
            yield from read_records(file)

    def events(self) -> list[Event]:
        """Gives the events of timings.jsonl, without the many lines of log windows."""
        with self.open(TIMINGS) as file:
            return list(read_events(file))

    def witnesses(self, saved: Checkpoint) -> list[Witness]:
        """Gives the witnesses of this very checkpoint that have not been annulled, the newest first."""
        found: list[Witness] = []
        with self.open(WITNESSES) as file:
            for witness in converted(formats.read_witness, read_lines(file)):
                if (witness.step, witness.saved_at) == (saved.step, saved.about.seconds):
                    found = [witness, *found] if witness.next_step or witness.at_rest else []
        return found

    def attempts(self) -> list[Attempt]:
        return attempts_in(self.events())

    def info(self, *, rebuild: bool = True) -> RunInfo | None:
        """Reads run.json. Gives None where a run may begin, and refuses a folder that holds something else.

        With `rebuild`, the newest checkpoint stands in for a damaged file, which takes as long as verifying it.
        """
        self.damage = None
        try:
            info = self._stored_info()
        except DamagedInfoError as error:
            if not rebuild:
                raise
            info = self._rebuilt_info(error.damage)
        return info and replace(info, address=self.address)

    def require_info(self, *, rebuild: bool = True) -> RunInfo:
        """Reads the info of a run that must exist, and warns if that had to be rebuilt."""
        if (info := self.info(rebuild=rebuild)) is None:
            absent = ": no such folder" if self.storage.names() is None else ""
            raise StoreError(f"there is no run in {self.name}{absent}")
        if self.damage:
            warnings.warn(self.damage, OnwardWarning, stacklevel=1)
        return info

    def _stored_info(self) -> RunInfo | None:
        found, shown = sorted(set(self.storage.names() or ()) - CLUTTER), f"{self.address}/{INFO}"
        if not found:
            return None
        if INFO not in found:
            raise self._unusable(f"{self.name} has no {INFO}", describe_other_things(self.name, found))
        try:
            content = json.loads(self.read(INFO))
        except OSError as error:
            raise self._unusable(f"could not read {shown}: {error.strerror}", cause=Cause.STORAGE) from error
        except (ValueError, RecursionError) as error:
            raise self._unusable(f"{shown} is not valid JSON: {error}") from None
        if not formats.is_run_json(content):
            raise self._unusable(
                f"{shown} is not as onward wrote it",
                f"{self.name} is not a run folder: its {INFO} was not written by onward",
            )
        try:
            return formats.read_run_json(content, self.address or self.name)
        except formats.MalformedKeyError as error:
            raise self._unusable(f"{shown} is not as onward wrote it: {error}") from None

    def _unusable(self, damage: str, foreign: str | None = None, cause: Cause = Cause.REFUSAL) -> StoreError:
        """Builds the error for a bad run.json. Only checkpoints tell a damaged run from a folder of other things."""
        return DamagedInfoError(damage) if self.checkpoints.latest() else StoreError(foreign or damage, cause)

    def _rebuilt_info(self, damage: str) -> RunInfo:
        """Rebuilds the info from the newest checkpoint. That lacks a run's end, so the next start does it again."""
        if (newest := self.checkpoints.newest()) is None:
            raise StoreError(damage)
        info = formats.rebuilt_run_info(newest.about, newest.settings)
        self.damage = (
            f"{damage}; going by the checkpoint of step {newest.step}, as if the run had been interrupted there"
        )
        if not info.horizon:
            self.damage += (
                ". That checkpoint lacks the limit that the run first started with, so schedules now take the "
                "trainer's `until` for it"
            )
        return info
