"""Brings a cache to the newest whole state that it and its bucket have between them. It never writes to the bucket."""

import io
import os
import shutil
import zipfile
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count, islice, takewhile
from pathlib import Path

from onward.base.errors import StoreError
from onward.runs.atomic import atomically, commit, sync, write_bytes
from onward.runs.checkpoint import CheckpointFolder, DamagedError
from onward.runs.formats import sound_run_json
from onward.runs.layout import (
    FROZEN,
    INFO,
    MANIFEST,
    METRICS,
    PARTIAL,
    REMEMBERED,
    STATE,
    TENSORBOARD,
    TEXT_LOG,
    TIMINGS,
    WITNESSES,
    checkpoint_folder,
)
from onward.runs.log import is_as_saved
from onward.runs.records import Manifest, RunInfo
from onward.runs.remote.bucket import Bucket
from onward.runs.remote.contents import Contents, run_id_of
from onward.runs.remote.index import Index, read_index
from onward.runs.remote.keys import is_mirrored, is_needed_to_resume, is_onwards, is_transient
from onward.runs.remote.ledger import Ledger, stamp_of
from onward.runs.remote.object_store import ObjectStore
from onward.runs.remote.saved_log import saved_log
from onward.runs.remote.shelf import has_content, local_manifest
from onward.runs.remote.uploader import mirrored_files
from onward.runs.storage import Disk
from onward.runs.stored_run import StoredRun


@dataclass
class Found:
    """What a start has found in the bucket.

    Attributes:
        vanished: The cache has a run, and the bucket has none.
        warnings: For the user.
    """

    index: Index | None
    contents: Contents
    vanished: bool = False
    warnings: list[str] = field(default_factory=list)


def merged_lines(own: bytes, theirs: bytes) -> bytes:
    """Joins two copies of a log that only grows. The lines that never went up are older than the bucket's last ones."""
    if own.startswith(theirs) or theirs.startswith(own):
        return max(own, theirs, key=len)
    first, second = own.splitlines(), theirs.splitlines()
    common = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))
    unsent = (Counter(first[common:]) - Counter(second[common:])).elements()
    return b"".join(line + b"\n" for line in (*second[:common], *unsent, *second[common:]))


def _seal(manifest: Manifest | None) -> str | None:
    return manifest.sha256 if manifest else None


class Reconciler:
    """One look at the bucket, and the downloads that follow from it."""

    def __init__(self, store: ObjectStore, cache: Disk, ledger: Ledger, warnings: list[str]) -> None:
        self._store, self._cache, self._ledger, self._path = store, cache, ledger, cache.path
        self._info_text = store.read(INFO)  # before the listing, which then has the last checkpoint of any end
        index = read_index(store)
        self._contents = Contents(store, index, ledger)
        self._contents.list_all()
        self._info = sound_run_json(self._info_text, store.url)
        self._contents.identify(self._info)
        self._found = Found(index, self._contents, warnings=warnings)
        self._frozen: dict[str, Path] = {}  # the frozen files of the checkpoints that are whole, by checksum
        self._damage: dict[int, str] = {}
        self._steps = self._contents.steps()
        self._is_current = False  # whether no other machine has had the run since the cache
        self._logs: list[bytes] = []  # metrics.jsonl in the cache, and in the bucket

    def run(self) -> Found | None:
        """Updates the cache. Gives None if a trainer that is still at work has deleted a checkpoint meanwhile."""
        contents, index = self._contents, self._found.index
        if self._info is None and index is None and not self._steps and not self._holds_remains():
            StoredRun(Bucket(self._store)).info()  # refuses a place that holds something else
        self._keep_to_one_run()
        self._ledger.keep_only(contents.stat, owners=bool(self._cache.steps()))
        self._is_current = index is None or self._ledger.knows_owner(index.owner)
        self._logs = [self._cache.read(METRICS), self._store.read(METRICS) or b""]
        if not self._is_current:
            self._set_aside_other_branch()
        held = {step: _seal(self._local(step)) for step in self._cache.steps()}
        newest = self._gather_checkpoints(held)
        if self._damage:
            contents.list_all()
            if contents.steps() != self._steps:
                return None
        self._tell_of_damage(newest)
        if newest is None:
            leads = False
        elif newest.sha256 == _seal(contents.manifest(newest.step)):
            leads = self._is_current and held.get(newest.step) == newest.sha256
        else:
            leads = True
        self._take_info(newest, leads)
        if newest is not None or (self._path / INFO).exists():
            self._take_metrics(newest, leads)
            self._take_other_files(leads)
        return self._found

    def _local(self, step: int) -> Manifest | None:
        return local_manifest(self._path, step)[0]

    def _own_info(self) -> RunInfo | None:
        return sound_run_json(self._cache.read(INFO), self._cache.address)

    # Which run, and which branch of it.

    def _holds_remains(self) -> bool:
        """Tells whether the bucket has something, and all of it may be left of the run that is in the cache."""
        contents = self._contents
        names = [key for key in contents.others if is_mirrored(key)]
        is_known = self._found.index or contents.folders() or (names and self._ledger.content(INFO) is not None)
        return bool(is_known and self._cache.steps()) and all(is_onwards(key) or is_transient(key) for key in names)

    def _keep_to_one_run(self) -> None:
        """Empties a cache that has another run than the bucket. If that had been trained, it is set aside."""
        info, steps, run_id = self._own_info(), self._cache.steps(), self._contents.run_id
        own_id = run_id_of(info, filter(None, map(self._local, reversed(steps))))
        unbegun = info is not None and info.is_unbegun_fork
        trained = any(steps) and not unbegun
        if run_id is None and not unbegun and self._holds_remains():
            return
        if run_id is None and trained:
            self._found.vanished = True
            self._found.warnings.append(
                f"{self._store.url} holds no run, so this start goes on from its copy in {self._path}. If a drive is "
                "not mounted, stop and mount it; to begin anew, delete that copy"
            )
        elif run_id is None or unbegun or (own_id != run_id and (own_id or not trained)):
            if trained:
                self._found.warnings.append(
                    f"{self._store.url} holds another run than this machine has trained there, whose copy is now in "
                    f"{self._move(self._path, self._aside(str(own_id)))}"
                )
            shutil.rmtree(self._path, ignore_errors=True)
            self._ledger.keep_only(lambda _: False, owners=False)
            if (earlier := self._aside(str(run_id))).exists():  # as when its drive is back
                earlier.rename(self._path)
        self._path.mkdir(exist_ok=True)

    def _aside(self, name: str) -> Path:
        return self._path.with_name(f"set-aside-{name}")

    @staticmethod
    def _move(source: Path, wanted: Path) -> Path:
        places = (wanted.with_name(f"{wanted.name}-{number}") if number else wanted for number in count())
        return source.rename(next(place for place in places if not place.exists()))

    def _set_aside_other_branch(self) -> None:
        """Takes the checkpoints out of the cache that another machine's start has not gone on from, nor repeated."""
        if (theirs := next(self._contents.manifests(), None)) is None:
            return
        own_log, their_log = self._logs[0], saved_log(self._store, self._contents, theirs, self._logs) or self._logs[1]
        for step in self._cache.steps():
            if (own := self._local(step)) is None or own.sha256 == _seal(self._contents.manifest(step)):
                continue
            size = min(own.about.metrics_bytes, theirs.about.metrics_bytes, len(own_log), len(their_log))
            if own_log[:size] == their_log[:size] and (step < theirs.step or self._same_settings(step, theirs)):
                continue
            if step <= theirs.step and not own.about.permanent:
                self._cache.delete(step)
                continue
            folder = self._path / checkpoint_folder(step)
            aside = self._move(folder, self._aside(folder.name))
            write_bytes(aside / METRICS, own_log)
            self._found.warnings.append(
                f"another machine has taken {self._store.url} another way than this one had, so this one's "
                f"checkpoint of step {step} is now in {aside}"
            )

    def _same_settings(self, step: int, theirs: Manifest) -> bool:
        folder = self._path.with_name(f"{PARTIAL}compared")
        folder.mkdir(exist_ok=True)
        try:
            (folder / MANIFEST).write_bytes(self._contents.manifest_text(theirs.step))
            self._contents.fetch(theirs, STATE, folder / STATE)
            return CheckpointFolder(folder).settings == CheckpointFolder(self._path / checkpoint_folder(step)).settings
        except DamagedError:
            return True
        finally:
            shutil.rmtree(folder)

    # The checkpoints.

    def _gather_checkpoints(self, held: dict[int, str | None]) -> Manifest | None:
        """Gives the newest checkpoint that the two sides can make whole, and puts it and its needs into the cache."""
        if self._info is not None and self._info.is_unbegun_fork and not held and not self._has_begun():
            return None  # it is filled anew from its parent
        steps = {*held, *self._steps}
        newest = next(filter(None, map(self._gather, sorted(steps, reverse=True))), None)
        if newest is None:
            return None
        # Where the two sides differ on a lasting one, the cache must not later replace the better with the worse.
        disputed = [step for step in held.keys() & set(self._steps) if self._is_disputed(step, held[step])]
        for step in {*newest.about.needs, *disputed} & steps:
            if step < newest.step:
                self._gather(step)
        return newest

    def _has_begun(self) -> bool:
        """Tells whether a fork has trained, though the run.json that says so has not gone up."""
        newest = next(self._contents.manifests(), None)
        return bool(newest and newest.about.run and not newest.about.run.is_unbegun_fork)

    def _is_disputed(self, step: int, seal: str | None) -> bool:
        theirs = self._contents.manifest(step)
        return theirs is not None and theirs.sha256 != seal and theirs.about.permanent

    def _gather(self, step: int) -> Manifest | None:
        """Makes a step whole in the cache, from the files of both sides. Of two saves of it, the later comes first."""
        saves = [(self._contents.manifest(step), self._contents.manifest_text(step)), local_manifest(self._path, step)]
        sound = list({manifest.sha256: (manifest, text) for manifest, text in saves if manifest}.values())
        if self._is_current:
            sound.sort(key=lambda save: -save[0].about.seconds)
        for manifest, text in sound:
            if (lacking := self._assemble(manifest, text)) is None:
                self._damage.pop(step, None)
                return manifest
            self._damage[step] = f"{lacking} is missing or fails its checksum"
        if not sound and (step not in self._steps or not self._contents.manifest_key(step)):
            self._damage[step] = f"{MANIFEST} is missing or altered"
        return None

    def _assemble(self, manifest: Manifest, text: bytes) -> str | None:
        """Completes a checkpoint in the cache. If neither side has one of its files, gives that name instead."""
        folder = self._path / checkpoint_folder(manifest.step)
        sound = {name for name, sha in manifest.files.items() if has_content(folder / Path(name).name, sha)}
        if sound != manifest.files.keys() or _seal(self._local(manifest.step)) != manifest.sha256:
            partial = folder.with_name(PARTIAL + folder.name)
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            try:
                # What the bucket lacks comes first, so that nothing is downloaded for a checkpoint that is not whole.
                for name in sorted(manifest.files, key=lambda name: any(self._contents.sources(manifest, name))):
                    if not self._obtain(manifest, name, partial / Path(name).name, is_there=name in sound):
                        return name
                (partial / MANIFEST).write_bytes(text)
                for file in partial.iterdir():
                    sync(file)
                commit(partial, folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
        self._frozen |= {sha: folder / Path(name).name for name, sha in manifest.files.items() if FROZEN in name}
        return None

    def _obtain(self, manifest: Manifest, name: str, path: Path, *, is_there: bool) -> bool:
        """Puts a file at `path`. `is_there` tells that the cache's folder of that step has it."""
        source = self._path / checkpoint_folder(manifest.step) / path.name if is_there else None
        if source is None and FROZEN in name:
            source = self._local_frozen_file(path.name, manifest.files[name])
        if source is None:
            return self._contents.fetch(manifest, name, path)
        try:
            os.link(source, path)
        except OSError:
            shutil.copyfile(source, path)
        return True

    def _local_frozen_file(self, name: str, sha: str) -> Path | None:
        if sha not in self._frozen:
            for step in reversed(self._cache.steps()):
                manifest, file = self._local(step), self._path / checkpoint_folder(step) / name
                if (manifest is None or manifest.files.get(name) == sha) and has_content(file, sha):
                    return file
        return self._frozen.get(sha)

    def _tell_of_damage(self, newest: Manifest | None) -> None:
        """Warns of the bucket's later checkpoints. Those in the cache are told of as in any run folder."""
        reached, index, local = -1 if newest is None else newest.step, self._found.index, self._cache.steps()
        gone = set(index.checkpoints if index and self._contents.run_id else ()) - {*self._steps, *local}
        damage = dict.fromkeys(gone, f"{MANIFEST} is missing") | self._damage
        texts = {
            step: f"checkpoint {self._store.url}/{checkpoint_folder(step)} is damaged: {damage[step]}"
            for step in sorted(damage, reverse=True)
            if step > reached
        }
        if newest is None and self._damage:
            raise StoreError(f"no sound checkpoint is left: {'; '.join(texts.values())}")
        if newest is not None:
            going_on = f"; the run goes on from step {reached}"
            self._found.warnings += [text + going_on for step, text in texts.items() if step not in local]

    # The other files. `leads` tells whether the cache has the later state of the run.

    def _take_info(self, newest: Manifest | None, leads: bool) -> None:
        def fits(info: RunInfo | None) -> bool:
            if info is None or self._contents.run_id not in (None, info.id):
                return False
            return newest is None or not info.is_unbegun_fork

        if fits(self._own_info()) and (leads or not fits(self._info)):
            return
        if self._info_text is None or (self._info is not None and not fits(self._info)):
            (self._path / INFO).unlink(missing_ok=True)  # it is rebuilt from the checkpoint
        else:
            write_bytes(self._path / INFO, self._info_text)
            self._note_equal(INFO)

    def _take_metrics(self, newest: Manifest | None, leads: bool) -> None:
        """Picks the log that has the checkpoint's lines, or else the one that has the most of them."""
        logs = self._logs if leads else self._logs[::-1]
        chosen = self._logs[1]
        if newest is not None:
            earlier = (manifest for manifest in self._contents.manifests() if manifest.step <= newest.step)
            kept = (saved_log(self._store, self._contents, manifest, logs) for manifest in islice(earlier, 2))
            known = next((log for log in kept if log is not None), b"")

            def merit(log: bytes) -> tuple[bool, bool, int]:
                whole = is_as_saved(io.BytesIO(log), newest.step, newest.about.metrics_bytes)
                return whole, log.startswith(known), 0 if whole else len(log)

            chosen = max([*logs, known], key=merit)
        self._take_log(METRICS, chosen, *self._logs)

    def _take_log(self, name: str, content: bytes, own: bytes, theirs: bytes) -> None:
        if content != own:
            write_bytes(self._path / name, content)
        if content == theirs:
            self._note_equal(name)

    def _note_equal(self, key: str) -> None:
        if (stat := self._contents.stat(key)) and (stamp := stamp_of(self._path / key)):
            self._ledger.note(key, stat.version, stamp)

    def _take_other_files(self, leads: bool) -> None:
        contents, inner = self._contents, self._contents.inner_runs()
        for key, stat in contents.others.items():
            path, stamp = self._path / key, stamp_of(self._path / key)
            if key in (INFO, METRICS) or (stamp is not None and contents.known_content(key) == stamp):
                continue
            if key.startswith(f"{TENSORBOARD}/"):
                self._hold_place(key, stat.size, leads)
            elif not is_needed_to_resume(key) or key.startswith(inner):
                if not leads and is_mirrored(key):
                    path.unlink(missing_ok=True)
            elif key in (TIMINGS, WITNESSES, TEXT_LOG):
                own, theirs = self._cache.read(key), self._store.read(key) or b""
                self._take_log(key, merged_lines(own, theirs), own, theirs)
            elif stamp is None or self._is_outdated(key, stamp, leads):
                self._download(key)
        if not leads:
            self._drop_leftovers()

    def _is_outdated(self, key: str, stamp: str, leads: bool) -> bool:
        """Tells whether the bucket's file is to replace a local one. People may edit theirs on either side."""
        if is_onwards(key):
            return not leads
        changed_here, changed_there = self._ledger.content(key) != stamp, self._contents.known_content(key) is None
        return changed_there and not (changed_here and leads)

    def _download(self, key: str) -> None:
        path = self._path / key
        with suppress(FileNotFoundError), atomically(path) as partial:
            found = self._store.download(key, partial)
            if not found or (key == REMEMBERED and path.exists() and not zipfile.is_zipfile(partial)):
                raise FileNotFoundError
            self._ledger.note(key, self._contents.others[key].version, str(stamp_of(partial)))

    def _hold_place(self, key: str, size: int, leads: bool) -> None:
        """Leaves an empty file for an event file that is not the cache's: a new one only needs the others' numbers."""
        path = self._path / key
        own_size = path.stat().st_size if path.exists() else 0
        if own_size == size:
            self._note_equal(key)
        elif own_size < size or not leads:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(b"")

    def _drop_leftovers(self) -> None:
        """Deletes what an earlier start here has left, and later ones elsewhere have done again or dropped."""
        events = f"{TENSORBOARD}/"
        last = max((key for key in self._contents.others if key.startswith(events)), default=None)
        for key, path in mirrored_files(self._path):
            later_events = key.startswith(events) and last is not None and key > last
            if key not in self._contents.others and (is_transient(key) or later_events):
                path.unlink()


def reconcile(store: ObjectStore, cache: Disk, ledger: Ledger) -> Found:
    warnings: list[str] = []
    while (found := Reconciler(store, cache, ledger, warnings).run()) is None:
        pass
    return found
