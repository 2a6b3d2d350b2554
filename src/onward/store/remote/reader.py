"""A run in a bucket, for those who only read it."""

from __future__ import annotations

import io
import os
import shutil
import tempfile
import weakref
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from onward.store.files import INFO, MANIFEST
from onward.store.folder import RunFolder
from onward.store.jsonl import METRICS
from onward.store.remote.bucket import open_bucket
from onward.store.remote.index import folder_of, read_index

if TYPE_CHECKING:
    from onward.store.checkpoint_store import CheckpointStore


class Scratch:
    """A temporary folder that goes when this object does."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="onward-"))
        weakref.finalize(self, _remove, self.path, os.getpid())


def _remove(path: Path, process: int) -> None:
    if os.getpid() == process:  # and not a loader's worker
        shutil.rmtree(path, ignore_errors=True)


class RemoteFolder(RunFolder):
    """Its `path` is a temporary folder, into which files are downloaded as they are asked for."""

    def __init__(self, url: str) -> None:
        self._bucket, self._scratch = open_bucket(url), Scratch()
        super().__init__(self._scratch.path)
        self.name, self.address = url.rstrip("/"), self._bucket.url
        has_info = self._fetch(INFO)  # before the index, which then has the last checkpoint of any end that it tells of
        self.index = read_index(self._bucket)
        if has_info:
            self._fetch("config.yaml")
            if self.index.time is not None:
                os.utime(self.path / INFO, (self.index.time, self.index.time))
        elif self.index.checkpoints:
            self.fetch_newest_manifest()

    def _fetch(self, name: str) -> bool:
        if not (self.path / name).exists() and (content := self._bucket.read(name)) is not None:
            (self.path / name).write_bytes(content)
            os.utime(self.path / name, (0, 0))  # the time of the download means nothing
        return (self.path / name).exists()

    def fetch_newest_manifest(self) -> None:
        for step in sorted(self.index.checkpoints, reverse=True):
            key = self.index.checkpoints[step].files[MANIFEST][0]
            if self._bucket.download(key, self.path / folder_of(step) / MANIFEST):
                return

    def _has_checkpoints(self) -> bool:
        return bool(self.index.checkpoints)

    @cached_property
    def checkpoints(self) -> CheckpointStore:
        from onward.store.remote.checkpoints import RemoteCheckpointStore

        return RemoteCheckpointStore(self.path / "checkpoints", self._bucket, self.index, self._scratch)

    def read(self, name: str) -> bytes:
        return self._bucket.read(name) or b""

    def open(self, name: str) -> BinaryIO:
        if name == METRICS:  # it may be long, and a status needs only its end
            return self._bucket.open(name) or io.BytesIO()
        self._fetch(name)
        return super().open(name)
