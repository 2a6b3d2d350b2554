"""Brings a bucket up to date with a local run folder, in an order that a kill at any moment cannot spoil."""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from onward.base.errors import Cause, StoreError
from onward.runs.checkpoints import Retention
from onward.runs.formats import sound_run_json
from onward.runs.layout import (
    CHECKPOINTS,
    CONFIG,
    INDEX,
    INFO,
    METRICS,
    REMEMBERED,
    TENSORBOARD,
    WITNESSES,
    checkpoint_folder,
)
from onward.runs.records import Manifest, State
from onward.runs.remote.contents import Contents
from onward.runs.remote.fence import Fence
from onward.runs.remote.index import Index
from onward.runs.remote.keys import is_mirrored, is_onwards, is_transient
from onward.runs.remote.ledger import Ledger, stamp_of
from onward.runs.remote.object_store import ObjectStore
from onward.runs.remote.shelf import Shelf, local_manifest
from onward.runs.storage import Disk

_LARGEST_CONDITIONAL = 2**28  # bytes. Such a write is one request, from memory


def mirrored_files(folder: Path) -> Iterator[tuple[str, Path]]:
    """Lists the files beside the checkpoints and run.json, but for links and any run that has a bucket of its own."""
    for parent, folders, names in os.walk(folder):
        top = parent == str(folder)
        folders[:] = [name for name in folders if name[0] != "." and not (top and name == CHECKPOINTS)]
        if INDEX in names and not top:
            folders.clear()
            continue
        for path in (Path(parent, name) for name in names):
            if is_mirrored(key := path.relative_to(folder).as_posix()) and key != INFO and not path.is_symlink():
                yield key, path


class Uploader:
    """Decides what goes up, and when. But for `offer` and `ask_for_survey`, one thread at a time may use it.

    Attributes:
        unsound: The local checkpoints that could not go up, since they are damaged.
    """

    def __init__(
        self,
        bucket: ObjectStore,
        cache: Disk,
        contents: Contents,
        ledger: Ledger,
        retention: Retention,
        warn: Callable[[str], None],
    ) -> None:
        self.bucket, self.folder, self._cache, self._contents = bucket, cache.path, cache, contents
        self._ledger, self._retention, self._warn = ledger, retention, warn
        self.fence = Fence(bucket, ledger, cache.path)
        self._shelf = Shelf(bucket, contents, self.fence, cache.path, warn)
        self._newest: int | None = None
        self._pending: set[int] = set()  # the steps that may have to go up
        self.unsound: set[int] = set()
        self._arrival: Callable[[], None] | None = None
        self._survey_due = False
        self._transient = {key for key, _ in mirrored_files(cache.path) if is_transient(key)}

    def take_over(self, known: Index | None, step: int | None, *, from_anyone: bool) -> None:
        """Makes the run this trainer's, to go on from the checkpoint of `step`, or from none."""
        text, there = self._cache.read(INFO), sound_run_json(self.bucket.read(INFO), self.bucket.url)
        self.fence.take_over(known, from_anyone=from_anyone)
        self._newest, info = step, sound_run_json(text, self.folder)
        if step is not None:
            self._arrival = partial(self._shelf.take_over, step)  # on the thread, as it may have to move checkpoints
        else:  # now, while run.json still tells whose the copies of a fork that never began are
            self._shelf.take_over(None, discard=there is not None and there.is_unbegun_fork)
        if info is not None:
            self._contents.run_id = info.id
        if step is None or there is None or (info is not None and info.status is State.RUNNING):
            self._send_info(text)

    def offer(self, step: int) -> None:
        """Tells of the newest checkpoint."""
        self._pending.add(step)
        self._newest = step

    def ask_for_survey(self) -> None:
        """Has the next update look whether the bucket still has all that went up."""
        self._survey_due = True

    def is_behind(self) -> bool:
        """Tells whether the bucket lacks anything, as it was at the start."""
        if any(self._is_due(key, path) for key, path in mirrored_files(self.folder)):
            return True
        steps = self._cache.steps()
        newest = local_manifest(self.folder, steps[-1])[0] if steps else None
        wanted = {newest.step, *newest.about.needs} if newest else set()
        manifests = filter(None, (local_manifest(self.folder, step)[0] for step in steps))
        lasting = (manifest for manifest in manifests if manifest.about.permanent or manifest.step in wanted)
        return self._is_due(INFO, self.folder / INFO) or not all(map(self._shelf.is_known_whole, lasting))

    def update(self, is_asked_again: Callable[[], bool]) -> bool:
        """Uploads the newest checkpoint, then the logs, then those that are kept for good, from the latest down.

        It returns False if it has left some of these for later, since there is something newer to upload first.
        """
        stamp = stamp_of(self.folder / INFO)
        text = (self.folder / INFO).read_bytes()  # first, as it may tell of an end, and so of a last checkpoint
        info, newest = sound_run_json(text, self.folder), self._newest
        ended = info is not None and info.status is not State.RUNNING
        self._look_around()
        self.send_prerequisites()
        if newest is not None:
            self._send_newest(newest)
        self._send_other_files()
        if not ended:
            self._send_info(text, stamp)
        if newest is not None and newest in self.unsound and ended:
            raise StoreError(
                f"the last checkpoint, {self.folder / checkpoint_folder(newest)}, was deleted or damaged before it "
                f"had gone up to {self.bucket.url}; run the same command to go on from an earlier one",
                Cause.STORAGE,
            )
        if newest is not None and not self._send_backlog(newest, is_asked_again):
            return False
        self._send_info(text, stamp)
        return True

    def send_prerequisites(self) -> None:
        """Uploads what a start needs beside its checkpoint."""
        self._send_files((key, self.folder / key) for key in (CONFIG, REMEMBERED, WITNESSES))

    def _look_around(self) -> None:
        if not (self._arrival or self._survey_due or self.fence.disturbed):
            return
        self._survey_due = self.fence.disturbed = False
        try:
            (self._arrival or self._shelf.survey)()
            self._arrival = None
            self._shelf.share_frozen_files()
        except BaseException:
            self._survey_due = True
            raise
        for step in self._cache.steps():
            manifest = local_manifest(self.folder, step)[0]
            if manifest is None or not self._shelf.is_known_whole(manifest):
                self._pending.add(step)

    # Checkpoints.

    def _send_newest(self, newest: int) -> None:
        """Uploads the best ones and a rollback's anchor first, since the newest is not whole without them."""
        with self._retention.pinned(newest) as needs:
            for step in sorted({*needs, newest}):
                if step in self._pending or step not in self._shelf.steps:
                    self._send_checkpoint(step, wanted=lambda _: True)
        self._collect_garbage(newest)

    def _send_backlog(self, newest: int, is_asked_again: Callable[[], bool]) -> bool:
        backlog = sorted((step for step in self._pending.copy() if step < newest), reverse=True)
        for step in backlog:
            sent = self._send_checkpoint(step, wanted=lambda manifest: manifest.about.permanent)
            if sent and step != backlog[-1] and is_asked_again():
                return False
        if backlog:
            self._collect_garbage(newest)
        return True

    def _collect_garbage(self, newest: int) -> None:
        if newest in self._shelf.steps and newest not in self.unsound:
            self._shelf.collect_garbage(spare=self._pending.copy())

    def _send_checkpoint(self, step: int, wanted: Callable[[Manifest], bool]) -> bool:
        """Uploads a checkpoint if it is `wanted`, and returns whether it was committed."""
        self._pending.discard(step)  # first, since it may be saved and offered again meanwhile
        manifest, text = local_manifest(self.folder, step)
        if manifest is not None and not wanted(manifest):
            return False
        try:
            committed = manifest is not None and self._shelf.commit(manifest, text)
        except BaseException:
            self._pending.add(step)
            raise
        if committed:
            self.unsound.discard(step)
        elif manifest is None or local_manifest(self.folder, step)[1] == text:
            if manifest is not None:
                self._warn(f"{self.folder / checkpoint_folder(step)} is damaged, and is not uploaded")
            if manifest is not None or step not in self._shelf.steps:
                self.unsound.add(step)
        return committed

    # Other files.

    def _is_due(self, key: str, path: Path) -> bool:
        """Tells whether a file has changed here, or is lost there. What people have edited there stays."""
        if (stamp := stamp_of(path)) is None or not path.is_file():
            return False
        if key.startswith(f"{TENSORBOARD}/") and not path.stat().st_size:
            return False  # it only holds the place of one that was not downloaded
        if is_onwards(key) or not self._contents.stat(key):
            return self._contents.known_content(key) != stamp
        return self._ledger.content(key) != stamp

    def _send_info(self, text: bytes, stamp: str | None = None) -> None:
        if stamp is None or self._contents.known_content(INFO) != stamp:
            self.fence.send(INFO, text)
            self._contents.note_written(INFO, stamp or "")

    def _send_files(self, files: Iterable[tuple[str, Path]]) -> None:
        for key, path in files:
            try:
                if not self._is_due(key, path):
                    continue
                stamp = str(stamp_of(path))
                content = path.read_bytes() if path.stat().st_size <= _LARGEST_CONDITIONAL else None
            except FileNotFoundError:
                continue
            if content is None:
                self.fence.check()
                self.bucket.overwrite(key, path)
            else:
                self.fence.send(key, content)
            self._contents.note_written(key, stamp)

    def _send_other_files(self) -> None:
        present = dict(mirrored_files(self.folder))
        if not self._shelf.steps:  # a log with steps and no checkpoint is a run that has lost its checkpoints
            present.pop(METRICS, None)
        self._send_files(present.items())
        # Such as the tables of an end that no longer stands. All else stays, whatever happens to the local copy.
        self._transient |= set(filter(is_transient, present))
        if self._shelf.delete(self._transient - present.keys()):
            self._transient &= present.keys()
