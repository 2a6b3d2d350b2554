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

from onward.base.errors import StoreError
from onward.runs.atomic import writing
from onward.runs.checkpoint import CheckpointFolder, DamagedError
from onward.runs.formats import sound_run_json
from onward.runs.layout import CHECKPOINTS, CLUTTER, INFO, MANIFEST, METRICS, PARTIAL, checkpoint_folder
from onward.runs.records import Manifest
from onward.runs.remote.contents import Contents
from onward.runs.remote.index import read_index
from onward.runs.remote.ledger import Ledger
from onward.runs.remote.object_store import ObjectStore
from onward.runs.remote.saved_log import saved_log
from onward.runs.storage import Pulse, Storage, describe_other_things


class Scratch:
    """A temporary folder that goes when this object does."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="onward-"))
        weakref.finalize(self, _remove, self.path, os.getpid())


def _remove(path: Path, process: int) -> None:
    if os.getpid() == process:  # and not a loader's worker
        shutil.rmtree(path, ignore_errors=True)


def _is_content(name: str) -> bool:
    return name.partition("/")[0] not in CLUTTER and not name.startswith(PARTIAL)


class _RemoteCheckpoint(CheckpointFolder):
    lacking: str | None = None

    def verify(self) -> None:
        """Only asks whether each file is there. Its checksum is verified when it is downloaded."""
        if self.lacking:
            raise DamagedError(f"checkpoint {self.name} is damaged: {self.lacking} is missing")


class Bucket(Storage):
    """Reads the checkpoints that a listing shows. A place that holds something else than a run is refused."""

    remote = True

    def __init__(self, store: ObjectStore) -> None:
        self._store, self.name, self.address = store, store.name, store.url
        # Before the listing, which then has the last checkpoint of any end that run.json tells of.
        self._files = {INFO: store.read(INFO)}
        self._index = read_index(store)
        self._contents, self._steps = Contents(store, self._index, Ledger()), list[int]()
        if self._files[INFO] is None and self._index is None and not self.steps():
            self._require_empty()

    def _require_empty(self) -> None:
        store = self._store
        if store.is_file():
            raise StoreError(f"{store.url} is a file, not a run folder")
        names = sorted(filter(_is_content, store.names()))
        # An emptied folder may linger.
        if any(not name.endswith("/") for name in names) or (names and any(map(_is_content, store.listing()))):
            raise StoreError(describe_other_things(store.url, names))

    @cached_property
    def _scratch(self) -> Scratch:
        return Scratch()

    def names(self) -> list[str]:
        """Lists what makes it a run."""
        return [INFO] if self._files[INFO] is not None else [CHECKPOINTS] if self.steps() else []

    def open(self, name: str) -> BinaryIO:
        if name == METRICS:  # it may be long, and a status needs only its end
            return self._store.open(name) if self._is_log_whole() else io.BytesIO(self.read(name))
        if name not in self._files:
            self._files[name] = self._store.read(name)
        return io.BytesIO(self._files[name] or b"")

    def read(self, name: str) -> bytes:
        content = (self._files[name] if name == INFO else self._store.read(name)) or b""
        if name == METRICS and (newest := self._newest()) and len(content) < newest.about.metrics_bytes:
            return saved_log(self._store, self._contents, newest, [content]) or content
        return content

    def _newest(self) -> Manifest | None:
        return next(self._contents.manifests(), None) if self._steps or self.steps() else None

    def _is_log_whole(self) -> bool:
        """Tells whether metrics.jsonl has come as far as the newest checkpoint, which goes up before it."""
        newest, stat = self._newest(), self._store.stat(METRICS)
        return newest is None or (stat.size if stat else 0) >= newest.about.metrics_bytes

    def steps(self) -> list[int]:
        self._index = read_index(self._store)  # the run may be in progress
        self._contents.list_checkpoints(self._index)
        with suppress(StoreError):  # a newer format is refused when run.json or the checkpoint is opened
            self._contents.identify(sound_run_json(self._files[INFO], self._store.url))
        self._steps = self._contents.steps()
        return list(self._steps)

    def checkpoint(self, step: int) -> CheckpointFolder | None:
        if step not in self._steps and step not in self.steps():
            return None
        path, name = self._scratch.path / checkpoint_folder(step), f"{self.address}/{checkpoint_folder(step)}"
        if (manifest := self._contents.manifest(step)) is None:
            trouble = "is of another run" if self._contents.manifest_key(step) else "is missing or altered"
            raise DamagedError(f"checkpoint {name} is damaged: {MANIFEST} {trouble}")
        with writing(path):
            path.mkdir(parents=True, exist_ok=True)
            (path / MANIFEST).write_bytes(self._contents.manifest_text(step))
        saved = _RemoteCheckpoint(path, name, partial(self._fetch, manifest, path))  # which keeps the scratch alive
        saved.lacking = self._contents.lacking(manifest)
        return saved

    def _fetch(self, manifest: Manifest, folder: Path, name: str) -> None:
        if name != MANIFEST and not self._contents.fetch(manifest, name, path := folder / Path(name).name):
            self.steps()  # a trainer may have moved it since
            self._contents.fetch(manifest, name, path)

    def pulse(self) -> Pulse:
        """Goes by the index's time, since a lost machine frees no lock. A folder that was copied has no trainer."""
        return Pulse() if self._index is None else Pulse(None, self._index.time, self._index.time)
