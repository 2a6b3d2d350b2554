"""A run in a bucket, as a `Storage`: its files are downloaded as they are asked for."""

import io
import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import BinaryIO

from onward.runs.atomic import sync
from onward.runs.checkpoint import CheckpointFolder
from onward.runs.layout import CHECKPOINTS, INFO, METRICS, checkpoint_folder
from onward.runs.remote.index import Entry, read_index
from onward.runs.remote.object_store import ObjectStore
from onward.runs.storage import Pulse, Storage


class Scratch:
    """A temporary folder that goes when this object does."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="onward-"))
        weakref.finalize(self, _remove, self.path, os.getpid())


def _remove(path: Path, process: int) -> None:
    if os.getpid() == process:  # and not a loader's worker
        shutil.rmtree(path, ignore_errors=True)


class Downloads:
    """Fetches the files of checkpoints, each key once however many checkpoints share it."""

    def __init__(self, store: ObjectStore) -> None:
        self._store = store
        self._places: dict[str, Path] = {}

    def fetch(self, entry: Entry, name: str, folder: Path) -> bool:
        """Returns whether the bucket has that file. Its checksum is for the checkpoint to verify."""
        path, key = folder / Path(name).name, entry.files.get(name, [""])[0]
        if self._places.get(key) == path:
            return True
        path.unlink(missing_ok=True)
        with suppress(KeyError, OSError):
            os.link(self._places[key], path)
            return True
        if found := bool(key) and self._store.download(key, path):
            self._places[key] = path
        return found

    def fetch_whole(self, entry: Entry, folder: Path) -> bool:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        missing = [name for name in entry.files if not self.fetch(entry, name, folder)]
        for file in folder.iterdir():
            sync(file)
        return not missing


class Bucket(Storage):
    """Only its index says which checkpoints are whole."""

    remote = True

    def __init__(self, store: ObjectStore) -> None:
        self._store, self._downloads = store, Downloads(store)
        self.name, self.address = store.name, store.url
        # Before the index, which then has the last checkpoint of any end that run.json tells of.
        self._files = {INFO: store.read(INFO)}
        self._index = read_index(store)

    @cached_property
    def _scratch(self) -> Scratch:
        return Scratch()

    def names(self) -> list[str]:
        """Lists what makes it a run. The index has refused a place that holds other things."""
        present = {INFO: self._files[INFO] is not None, CHECKPOINTS: self._index.checkpoints}
        return [name for name in present if present[name]]

    def open(self, name: str) -> BinaryIO:
        if name == METRICS:  # it may be long, and a status needs only its end
            return self._store.open(name) or io.BytesIO()
        if name not in self._files:
            self._files[name] = self._store.read(name)
        return io.BytesIO(self._files[name] or b"")

    def read(self, name: str) -> bytes:
        return (self._files[name] if name == INFO else self._store.read(name)) or b""

    def steps(self) -> list[int]:
        self._index = read_index(self._store)  # the run may be in progress
        return sorted(self._index.checkpoints)

    def checkpoint(self, step: int) -> CheckpointFolder | None:
        if step not in self._index.checkpoints and step not in self.steps():
            return None
        path = self._scratch.path / checkpoint_folder(step)
        fetch = partial(self._fetch, self._index.checkpoints[step], path)  # which keeps the scratch folder alive
        return CheckpointFolder(path, f"{self.address}/{checkpoint_folder(step)}", fetch)

    def _fetch(self, entry: Entry, folder: Path, name: str) -> None:
        self._downloads.fetch(entry, name, folder)

    def pulse(self) -> Pulse:
        """Goes by the index's time, since a lost machine frees no lock. A folder that was copied has no trainer."""
        time = self._index.time
        return Pulse() if time is None else Pulse(None, time, time)
