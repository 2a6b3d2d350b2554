"""Brings a bucket up to date with a local run folder, in an order that a kill at any moment cannot spoil.

Every write to a key that exists first notes the key's version, then checks that the run is still this trainer's, and is
conditional on that version. So it cannot land on what a newer trainer has written, however long it is under way.
"""

import os
import secrets
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from onward.base.errors import UsageError
from onward.runs.checkpoints import Retention, superseded
from onward.runs.formats import read_manifest
from onward.runs.layout import CHECKPOINTS, FROZEN, INDEX, INFO, MANIFEST, TENSORBOARD
from onward.runs.lock import FolderLostError
from onward.runs.remote.index import HEARTBEAT, Entry, Index, is_of_a_checkpoint, read_index, stored_index
from onward.runs.remote.object_store import ConflictError, ObjectStore

_LARGEST_CONDITIONAL = 2**28  # bytes. Such a write is one request, from memory
_EVENT_FILES = f"{TENSORBOARD}/"

Stamp = tuple[int, int]  # a file's size and time


class _SavedAgainError(Exception):
    """A checkpoint was replaced by another of the same step while it was going up."""


def stamp_of(path: Path) -> Stamp:
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns


class Uploader:
    """One start of a trainer, as the bucket sees it. One thread at a time may use it.

    Attributes:
        owner: This start's name in the index.
        sent: The files beside the checkpoints, as the bucket has them.
    """

    def __init__(self, bucket: ObjectStore, folder: Path, retention: Retention) -> None:
        self.bucket, self.folder, self._retention = bucket, folder, retention
        self.owner = secrets.token_hex(8)
        self.sent: dict[str, Stamp] = {}
        self._index = Index()
        self._found: set[str] = set()  # the keys of earlier trainers, who may be about to delete them
        self._collectable: set[str] = set()  # the keys to delete once the index does not name them
        self._uploaded: dict[tuple[str, str], str] = {}  # keys that wait for a commit, by their own path and checksum

    def take_over(self, step: int | None, *, only_from: Iterable[str | None] | None = None) -> None:
        """Makes the run this trainer's, to go on from the checkpoint of `step`, or from none.

        `only_from` names the owners that may be displaced; by default any.
        """
        # Listed first: whatever is there before the run is taken over cannot be a newer trainer's.
        sizes = self.bucket.sizes()
        self._found = {key for key in sizes if is_of_a_checkpoint(key)}
        for name, path in self._files():  # finished event files may be large, and never change
            if name.startswith(_EVENT_FILES) and path.stat().st_size == sizes.get(name):
                self.sent[name] = stamp_of(path)
        while self._index.owner != self.owner:
            version, found = self.bucket.version(INDEX), read_index(self.bucket)
            if only_from is not None and found.owner not in (*only_from, self.owner):
                raise UsageError(f"another trainer has just begun in {self.bucket.url}")
            with suppress(ConflictError):
                index = Index(self.owner, time.time(), found.checkpoints)
                self.bucket.replace(INDEX, index.to_bytes(), version)
                self._index = index
        self._collectable = self._found | self._index.all_keys()
        # Later ones are damaged, or were committed by the older trainer while this one was starting.
        standing = {at: entry for at, entry in self._index.checkpoints.items() if step is not None and at <= step}
        if len(standing) < len(self._index.checkpoints):
            self._commit(standing if step is None else self._with_new_checkpoints(standing))
        self._send(INFO, (self.folder / INFO).read_bytes())

    def update(self) -> None:
        """Uploads the newest checkpoint, those that it needs or that are kept for good, and all other files."""
        while True:
            info = (self.folder / INFO).read_bytes()  # first, as it may tell of an end, and so of a last checkpoint
            with suppress(_SavedAgainError):
                checkpoints = self._with_new_checkpoints(self._index.checkpoints)
                break
        self._send_other_files()  # the log must be as long as a checkpoint says
        self._commit(checkpoints)
        self._send(INFO, info)
        self._collect_garbage()

    def beat(self) -> None:
        """Gives a sign of life, if one is due. That is also how an idle trainer learns of a newer one."""
        if time.time() - (self._index.time or 0) >= HEARTBEAT:
            self._commit(self._index.checkpoints)

    def _check_owner(self) -> None:
        index = stored_index(self.bucket)
        if index is None or index.owner != self.owner:
            what = "was deleted" if index is None else "was taken over by a newer start"
            raise FolderLostError(
                f"the run in {self.bucket.url} {what} while this trainer was running, so this trainer stops and "
                f"writes nothing more there; its own copy is in {self.folder}"
            )

    def _commit(self, checkpoints: dict[int, Entry]) -> None:
        index = Index(self.owner, time.time(), checkpoints)
        self._send(INDEX, index.to_bytes())
        self._index = index

    def _with_new_checkpoints(self, entries: dict[int, Entry]) -> dict[int, Entry]:
        """Uploads those that are missing. Returns what the index is to list, by the rule of a local folder."""
        entries = dict(entries)
        with self._retention.pinned() as manifests:
            for manifest in manifests:
                if manifest.step not in entries or entries[manifest.step].seal != manifest.sha256:
                    entries[manifest.step] = self._upload(Entry.in_place(manifest), entries.values())
        old = superseded(entries, lambda step: entries[step].needs)
        return {step: entry for step, entry in entries.items() if step not in old or entry.permanent}

    def _upload(self, entry: Entry, others: Iterable[Entry]) -> Entry:
        self._check_owner()  # which spares an older trainer the upload
        shared = {sha: key for other in others for name, (key, sha) in other.files.items() if FROZEN in name}
        files = {}
        for name, (path, checksum) in entry.files.items():
            if checksum not in shared and (path, checksum) not in self._uploaded:
                try:
                    key = self._create(path)
                finally:
                    self._check_seal(entry)
                self._uploaded[path, checksum] = key
                self.beat()
            files[name] = [shared.get(checksum) or self._uploaded[path, checksum], checksum]
        return replace(entry, files=files)

    def _check_seal(self, entry: Entry) -> None:
        with suppress(FileNotFoundError):
            manifest = read_manifest((self.folder / entry.files[MANIFEST][0]).read_bytes(), self.folder)
            if manifest and manifest.sha256 == entry.seal:
                return
        raise _SavedAgainError

    def _create(self, path: str) -> str:
        """Uploads a file under a key that nobody else has, and returns that."""
        key = path
        while True:
            if key not in self._found:
                with suppress(ConflictError):
                    self.bucket.create(key, self.folder / path)
                    self._collectable.add(key)
                    return key
            key = f"{path}.{secrets.token_hex(4)}"

    def _collect_garbage(self) -> None:
        self._uploaded.clear()
        garbage = self._collectable - self._index.all_keys()
        self.bucket.delete(sorted(filter(is_of_a_checkpoint, garbage)))
        self._collectable -= garbage

    def _files(self) -> Iterator[tuple[str, Path]]:
        """Lists all but the checkpoints, run.json, links, and what is hidden, such as locks and partial files."""
        for parent, folders, names in os.walk(self.folder):
            top = parent == str(self.folder)
            folders[:] = [name for name in folders if name[0] != "." and not (top and name == CHECKPOINTS)]
            for path in (Path(parent, name) for name in names):
                if path.name[0] != "." and not (top and path.name in (INFO, INDEX)) and not path.is_symlink():
                    yield path.relative_to(self.folder).as_posix(), path

    def _send_other_files(self) -> None:
        present = dict(self._files())
        for name, path in present.items():
            try:
                stamp = stamp_of(path)
                # An empty event file only holds the place of one that was not downloaded.
                if stamp == self.sent.get(name) or (not stamp[0] and name not in self.sent) or not path.is_file():
                    continue
                content = path.read_bytes() if stamp[0] <= _LARGEST_CONDITIONAL else None
            except FileNotFoundError:
                continue
            if content is None:
                self._check_owner()
                self.bucket.overwrite(name, path)
            else:
                self._send(name, content)
            self.sent[name] = stamp
        # Such as the tables of an end that no longer stands. The logs stay, whatever happens to the local ones.
        if gone := [name for name in self.sent.keys() - present if "/" in name and not name.startswith(_EVENT_FILES)]:
            self._check_owner()
            self.bucket.delete(gone)
            self.sent = {name: stamp for name, stamp in self.sent.items() if name not in gone}

    def _send(self, key: str, content: bytes) -> None:
        while True:
            version = self.bucket.version(key)
            self._check_owner()
            with suppress(ConflictError):  # with a newer trainer, or with this one's own request that was sent twice
                return self.bucket.replace(key, content, version)
