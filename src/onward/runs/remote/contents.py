"""Which checkpoints a bucket holds, as its listing and their manifests tell.

A manifest goes up last, and names each file by its checksum. So whatever key has that content will do, wherever a
copy, an earlier format or a second save of the step has left it.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress
from pathlib import Path

from onward.runs.atomic import checksum
from onward.runs.formats import read_manifest
from onward.runs.layout import CHECKPOINTS, FROZEN, INDEX, INFO, MANIFEST, checkpoint_folder, step_of_folder
from onward.runs.records import Manifest, RunInfo
from onward.runs.remote.index import Index
from onward.runs.remote.keys import SHARED, is_shared, name_of, own_keys, shared_key
from onward.runs.remote.ledger import Ledger
from onward.runs.remote.object_store import DeniedError, ObjectStore, Stat


def run_id_of(info: RunInfo | None, manifests: Iterable[Manifest]) -> str | None:
    """Gives the id in run.json, unless only other runs have checkpoints; then that of the first of these."""
    first = None
    for manifest in manifests:
        run = manifest.about.run  # which format 1 lacks
        if info and (run is None or run.id == info.id or info.is_unbegun_fork):
            return info.id
        first = first or (run.id if run else None)
        if first and not info:
            break
    return first or (info.id if info else None)


class Contents:
    """A listing of a bucket, and the manifests in it, which are read as they are asked for.

    Attributes:
        run_id: The checkpoints of any other run are not this one's.
        shared: The keys of the files that checkpoints share.
        others: All keys beside those and the steps' folders.
    """

    def __init__(self, store: ObjectStore, index: Index | None, ledger: Ledger) -> None:
        self._store, self._index, self._ledger = store, index, ledger
        self.run_id: str | None = None
        self._folders: defaultdict[int, dict[str, Stat]] = defaultdict(dict)
        self.shared: dict[str, Stat] = {}
        self.others: dict[str, Stat] = {}
        self._manifests: dict[str, tuple[Stat, bytes, Manifest | None]] = {}
        self._fetched: dict[str, Path] = {}  # by checksum
        self._guessing = False

    # The listing.

    def _group_of(self, key: str) -> dict[str, Stat]:
        if (step := step_of_folder(key.rpartition("/")[0])) is not None:
            return self._folders[step]
        return self.shared if is_shared(key) else self.others

    def _take(self, listing: dict[str, Stat]) -> None:
        for key, stat in listing.items():
            self._group_of(key)[key] = stat

    def list_all(self) -> None:
        listing = self._store.listing()
        self._folders, self.shared, self.others = defaultdict(dict), {}, {}
        self._take(listing)

    def list_step(self, step: int) -> None:
        listing, self._folders[step] = self._store.listing(checkpoint_folder(step)), {}
        self._take(listing)

    def list_shared(self) -> None:
        listing, self.shared = self._store.listing(SHARED), {}
        self._take(listing)

    def list_checkpoints(self, index: Index | None) -> None:
        """Lists what a reader needs. One who cannot list, as over HTTP or for lack of the right, goes by the index."""
        self._index = index
        listing: dict[str, Stat] = {}
        with suppress(DeniedError) if index else nullcontext():
            listing = self._store.listing(CHECKPOINTS) | self._store.listing(SHARED)
        self._guessing = False
        if index and not listing:
            keys = index.keys.values() or (f"{checkpoint_folder(step)}/{MANIFEST}" for step in index.checkpoints)
            listing, self._guessing = dict.fromkeys(keys, Stat(0, str(index.time))), not index.keys
        self._folders, self.shared = defaultdict(dict), {}
        self._take(listing)

    def stat(self, key: str) -> Stat | None:
        return self._group_of(key).get(key)

    def note_written(self, key: str, content: str) -> None:
        if stat := self._store.stat(key):
            self._take({key: stat})
            self._ledger.note(key, stat.version, content)

    def note_manifest(self, key: str, manifest: Manifest, text: bytes) -> None:
        """Notes one that has just been written, so that it need not be read back."""
        self.note_written(key, manifest.sha256)
        if stat := self.stat(key):
            self._manifests[key] = stat, text, manifest

    def delete(self, keys: Iterable[str]) -> None:
        for key in list(keys):
            self._store.delete([key])
            self._group_of(key).pop(key, None)
            self._manifests.pop(key, None)

    def known_content(self, key: str) -> str | None:
        """Gives what the ledger has for the key as it now is."""
        stat = self.stat(key)
        return self._ledger.content(key, stat.version) if stat else None

    def inner_runs(self) -> tuple[str, ...]:
        """Gives the prefixes of the runs that lie within this one, such as a fork."""
        marks = rf"(.+/)({re.escape(INFO)}|{re.escape(INDEX)}|{CHECKPOINTS}/step-\d+/[^/]+)"
        return tuple({named[1] for key in self.others if (named := re.fullmatch(marks, key))})

    # The checkpoints.

    def folders(self) -> list[int]:
        return sorted(step for step, keys in self._folders.items() if keys)

    def keys_of(self, step: int, name: str | None = None) -> list[str]:
        """Lists the keys in a step's folder, or those for one name."""
        return [key for key in self._folders.get(step, ()) if name is None or (name in key and name_of(key) == name)]

    def steps(self) -> list[int]:
        """Lists the steps that have a manifest, sound or not."""
        return [step for step in self.folders() if self.keys_of(step, MANIFEST)]

    def read_manifest(self, key: str) -> Manifest | None:
        if (stat := self.stat(key)) is None:
            return None
        if key not in self._manifests or self._manifests[key][0] != stat:
            text = self._store.read(key) or b""
            self._manifests[key] = stat, text, read_manifest(text, self._store.url)
        return self._manifests[key][2]

    def manifest_key(self, step: int) -> str | None:
        """Finds the sound manifest of a step. Format 2 may have left several, of which the last saved counts."""
        manifests = {key: self.read_manifest(key) for key in self.keys_of(step, MANIFEST)}
        sound = [(found.about.seconds, key) for key, found in manifests.items() if found and found.step == step]
        return max(sound)[1] if sound else None

    def manifest(self, step: int) -> Manifest | None:
        """Gives a step's manifest, or None if it is missing, damaged, or of another run."""
        found = self.read_manifest(key) if (key := self.manifest_key(step)) else None
        run = found.about.run if found else None
        return None if run and self.run_id not in (None, run.id) else found

    def manifest_text(self, step: int) -> bytes:
        return self._manifests[key][1] if (key := self.manifest_key(step)) else b""

    def manifests(self) -> Iterator[Manifest]:
        """Yields the run's sound manifests, the newest first."""
        return filter(None, map(self.manifest, reversed(self.steps())))

    def identify(self, info: RunInfo | None) -> None:
        self.run_id = None  # so that `manifests` gives those of all runs
        self.run_id = run_id_of(info, self.manifests())

    # Their files.

    def sources(self, manifest: Manifest, name: str, *, borrowed: bool = True) -> Iterator[str]:
        """Yields the keys that may hold a file, the likeliest first. `borrowed` adds those in other steps' folders."""
        sha = manifest.files[name]
        plain, second = own_keys(manifest.step, name, sha)
        if self._guessing:
            yield from (shared_key(sha), plain) if FROZEN in name else (plain, second)
            return
        hint = self._index.keys.get(sha, "") if self._index else ""
        likely = dict.fromkeys(
            [shared_key(sha), hint if borrowed else "", second, plain, *self.keys_of(manifest.step, name)]
        )
        yield from filter(self.stat, likely)
        if borrowed and FROZEN in name:  # format 2 has it with the first checkpoint that had it, under any name
            names = [other for other, content in manifest.files.items() if content == sha]
            keys = (key for step in self.folders() for other in names for key in self.keys_of(step, other))
            yield from (key for key in keys if key not in likely)

    def lacking(self, manifest: Manifest) -> str | None:
        """Names a file of the checkpoint that has no key."""
        return next((name for name in manifest.files if not any(self.sources(manifest, name))), None)

    def fetch(self, manifest: Manifest, name: str, path: Path) -> bool:
        """Downloads a file, once however many checkpoints share it. Returns whether a key had the right content."""
        sha = manifest.files[name]
        with suppress(KeyError, OSError):
            if self._fetched[sha] != path:
                path.unlink(missing_ok=True)
                os.link(self._fetched[sha], path)
            if path.exists():
                return True
        self._fetched = {other: place for other, place in self._fetched.items() if place != path}
        if any(self.download(key, sha, path) for key in self.sources(manifest, name)):
            if FROZEN in name:
                self._fetched[sha] = path
            return True
        return False

    def download(self, key: str, sha: str, path: Path) -> bool:
        """Downloads a key if it has this content, and otherwise leaves no file."""
        with suppress(DeniedError) if self._guessing else nullcontext():  # S3's answer to a wrong guess
            if self.known_content(key) in (None, sha) and self._store.download(key, path):
                found = checksum(path)
                if found == sha:
                    if stat := self.stat(key):
                        self._ledger.note(key, stat.version, found)
                    return True
        path.unlink(missing_ok=True)
        return False
