"""Downloads checkpoints: a file at a time for those who read them, and whole for a trainer."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from onward.base.errors import StoreError
from onward.store.checkpoint import Checkpoint
from onward.store.checkpoint_store import AnyCheckpoint, CheckpointStore
from onward.store.files import MANIFEST, sync
from onward.store.remote.bucket import Bucket
from onward.store.remote.index import Entry, Index, read_index


class Downloads:
    """Fetches each key once, however many checkpoints share it."""

    def __init__(self, bucket: Bucket) -> None:
        self.bucket = bucket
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
        if found := bool(key) and self.bucket.download(key, path):
            self._places[key] = path
        return found

    def fetch_whole(self, entry: Entry, folder: Path) -> bool:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        missing = [name for name in entry.files if not self.fetch(entry, name, folder)]
        for file in folder.iterdir():
            sync(file)
        return not missing


class RemoteCheckpoint(Checkpoint):
    def __init__(self, path: Path, entry: Entry, store: "RemoteCheckpointStore") -> None:
        self._entry, self._store = entry, store
        store.downloads.fetch(entry, MANIFEST, path)
        super().__init__(path, f"{store.name}/checkpoints/{path.name}")

    def _file(self, name: str) -> Path:
        if name in self._unverified:
            self._store.downloads.fetch(self._entry, name, self.path)
        return super()._file(name)


class RemoteCheckpointStore(CheckpointStore):
    """For reading only.

    Args:
        scratch: The temporary folder's owner, which must live as long as any checkpoint.
    """

    def __init__(self, path: Path, bucket: Bucket, index: Index, scratch: object) -> None:
        super().__init__(path)
        self.name, self.downloads, self._index, self._scratch = bucket.url, Downloads(bucket), index, scratch

    def steps(self) -> list[int]:
        self._index = read_index(self.downloads.bucket)  # the run may be in progress
        return sorted(self._index.checkpoints)

    def open(self, step: int) -> Checkpoint:
        if step not in self._index.checkpoints and step not in self.steps():
            kept = ", ".join(map(str, sorted(self._index.checkpoints))) or "none"
            raise StoreError(f"{self.name} has no checkpoint of step {step}; the steps kept are: {kept}")
        return RemoteCheckpoint(self._path(step), self._index.checkpoints[step], self)

    def newest(self, *, verify: bool = True) -> AnyCheckpoint | None:
        """To verify it would download it all. Each file is still verified when it is read."""
        return super().newest(verify=False)
