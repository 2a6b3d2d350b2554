"""Keeps a bucket to one trainer, by the owner in its index.

A write to a key that changes first notes the key's version, then checks that the run is still this trainer's, and is
conditional on that version. So it cannot land on what a newer trainer has written, however long it is under way.
"""

import secrets
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from onward.base.errors import UsageError
from onward.runs.formats import owner_in
from onward.runs.layout import INDEX, INFO
from onward.runs.lock import FolderLostError
from onward.runs.remote.index import HEARTBEAT, Index, read_index
from onward.runs.remote.ledger import Ledger
from onward.runs.remote.object_store import ConflictError, ObjectStore


class Fence:
    """One start of a trainer, as the bucket sees it.

    Attributes:
        index: As this start has last written it.
        disturbed: Is set when the index had to be put back, as other keys may then have been deleted or replaced too.
    """

    def __init__(self, store: ObjectStore, ledger: Ledger, folder: Path) -> None:
        self._store, self._ledger, self._folder = store, ledger, folder
        self.index = Index(secrets.token_hex(8), 0.0)
        self.disturbed = False
        self._info_owner: str | None = None  # the owner in the run.json that this start has sent
        self._own_version: str | None = None  # of an index that is known to be this start's

    def take_over(self, known: Index | None, *, from_anyone: bool) -> None:
        """Makes the run this trainer's. `known` is the index that the cache was reconciled with."""
        owner = self.index.owner
        for name in [owner, known.owner] if known else [owner]:
            self._ledger.add_owner(name)
        while True:
            version, found = self._store.version(INDEX), read_index(self._store)
            if found and not from_anyone and found.owner not in (owner, known and known.owner):
                raise UsageError(f"another trainer has just begun in {self._store.url}")
            self.index = replace(found or self.index, owner=owner, time=time.time())
            with suppress(ConflictError):
                return self._store.put(INDEX, self.index.to_bytes(), version)

    def check(self) -> None:
        """Raises if the run is no longer this trainer's. An index that is lost, or from the run's past, is put back."""
        while True:
            version = self._store.version(INDEX)
            if version is not None and version == self._own_version and self._store.conditional:
                return
            if (found := read_index(self._store)) and found.owner == self.index.owner:
                self._own_version = version
                return
            if found and not self._ledger.knows_owner(found.owner):
                raise self._lost("was taken over by a newer start")
            if not found and (owner := owner_in(self._store.read(INFO) or b"")) != (self._info_owner or ""):
                raise self._lost("was taken over by a newer start" if owner else "was deleted, or its drive has gone,")
            self.disturbed = True
            with suppress(ConflictError):
                self._store.put(INDEX, self.index.to_bytes(), version)
                return

    def _lost(self, what_happened: str) -> FolderLostError:
        return FolderLostError(
            f"the run in {self._store.url} {what_happened} while this trainer was running, so this trainer stops and "
            f"writes nothing more there; its own copy is in {self._folder}"
        )

    def send(self, key: str, content: bytes) -> None:
        while True:
            version = self._store.version(key)
            self.check()
            with suppress(ConflictError):  # with a newer trainer, or with this one's own request that was sent twice
                self._store.put(key, content, version)
                break
        if key == INFO:
            self._info_owner = owner_in(content)

    def write_index(self, checkpoints: dict[int, bool], unfinished: Iterable[int]) -> None:
        index = Index(self.index.owner, time.time(), dict(checkpoints), sorted(unfinished))
        self.send(INDEX, index.to_bytes())
        self.index = index

    def beat(self) -> None:
        """Gives a sign of life, if one is due. That is also how an idle trainer learns of a newer one."""
        if time.time() - self.index.time >= HEARTBEAT:
            self.write_index(self.index.checkpoints, self.index.unfinished)
