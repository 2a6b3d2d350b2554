"""Commits checkpoints to a bucket, and deletes there what is provably this run's and superseded.

No key that a manifest stands on is ever given other content, and one write of the manifest commits a checkpoint. Before
files go up or are deleted, the index names their step as unfinished, so that what a kill leaves is known as garbage.
"""

import heapq
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

from onward.runs.atomic import checksum
from onward.runs.checkpoints import superseded
from onward.runs.formats import read_manifest
from onward.runs.layout import CHECKPOINTS, FROZEN, MANIFEST, METRICS, PARTIAL, STATE, TENSORS, checkpoint_folder
from onward.runs.log import is_as_saved
from onward.runs.records import Manifest
from onward.runs.remote import saved_log
from onward.runs.remote.contents import Contents
from onward.runs.remote.fence import Fence
from onward.runs.remote.keys import LINES, lines_key, name_of, own_keys, piece_key, shared_key, shared_keys
from onward.runs.remote.ledger import stamp_of
from onward.runs.remote.object_store import ConflictError, DeniedError, ObjectStore
from onward.runs.remote.saved_log import digest, lines_file


def local_manifest(folder: Path, step: int) -> tuple[Manifest | None, bytes]:
    """Reads a manifest in a run folder, and gives its text too."""
    with suppress(FileNotFoundError, NotADirectoryError):
        text = (folder / checkpoint_folder(step) / MANIFEST).read_bytes()
        return read_manifest(text, folder), text
    return None, b""


def has_content(path: Path, sha: str) -> bool:
    return path.is_file() and checksum(path) == sha


def _is_untouched(path: Path) -> bool:
    """Tells whether a checkpoint's file is older than its manifest. To read it twice would hold up a pause."""
    with suppress(FileNotFoundError):
        return path.stat().st_mtime_ns < path.with_name(MANIFEST).stat().st_mtime_ns
    return False


class Shelf:
    """The checkpoints in a bucket, as the trainer that owns it has them.

    Attributes:
        steps: Whether each of the run's checkpoints in the bucket is kept for good.
    """

    def __init__(
        self, store: ObjectStore, contents: Contents, fence: Fence, folder: Path, warn: Callable[[str], None]
    ) -> None:
        self._store, self._contents, self._fence, self._folder, self._warn = store, contents, fence, folder, warn
        self._scratch = folder.with_name(f"{PARTIAL}download")
        self.steps: dict[int, bool] = {}
        self._newest = -1  # of the steps that this trainer has come to
        self._temporary: set[int] = set()  # the steps that are to go once they are superseded
        self._doomed: set[int] = set()
        self._unfinished: set[int] = set()
        self._inherited: set[int] = set()  # those that were unfinished at the takeover
        self._placed: dict[int, set[str]] = {}  # the keys that are known to be right, until the folder is swept
        self._found_shared: set[str] = set()  # the frozen files that were there at the takeover
        self._loose_shared: set[str] = set()  # those that are not known to be needed for good
        self._lasting_shared: set[str] | None = None  # those that are; worked out once a file falls out of use
        self._pieces: list[str] = []

    # Taking stock.

    def take_over(self, step: int | None, *, discard: bool = False) -> None:
        """Goes on from `step`. Later checkpoints are damaged, or an older trainer has added them during this start.

        Args:
            discard: Whether those are only the copies that a fork has made before it could begin.
        """
        contents, index = self._contents, self._fence.index
        contents.list_all()
        self._fence.check()  # so that nothing in the listing is a newer trainer's
        self._newest, self.steps = -1 if step is None else step, dict(index.checkpoints)
        self._inherited, self._found_shared = set(index.unfinished), {key for key in contents.shared if TENSORS in key}
        self._loose_shared = set(self._found_shared)
        self._take_stock()
        # An older trainer's manifest may be on its way. Without its files it cannot pass for the newest state.
        self._sweep(step for step in self._unfinished if step > self._newest)
        for later in [later for later in contents.steps() if later > self._newest and contents.manifest(later)]:
            if discard:
                self._doomed.add(later)
                self._sweep([later])
            else:
                self._set_aside(later)
        cut_short, inner = re.compile(rf"(^|/){re.escape(PARTIAL)}[0-9a-f]{{8}}-"), contents.inner_runs()
        self.delete(key for key in contents.others if cut_short.search(key) and not key.startswith(inner))

    def survey(self) -> None:
        """Lists the bucket again, which people may have changed."""
        self._contents.list_all()
        self._fence.check()
        self._take_stock()

    def _take_stock(self) -> None:
        contents, before = self._contents, self.steps
        self.steps, self._lasting_shared = {}, None
        for step in set(contents.steps()) - self._doomed:
            if step <= self._newest and (before.get(step) or (manifest := contents.manifest(step))):
                self.steps[step] = before.get(step) or bool(manifest and manifest.about.permanent)
        self._temporary = {step for step, permanent in self.steps.items() if not permanent}
        self._inherited -= before.keys() - set(contents.steps())  # these were committed, and then lost their manifest
        self._unfinished |= self._doomed | (self._inherited & set(contents.folders()))

    def share_frozen_files(self) -> None:
        """Moves the frozen files that a checkpoint borrows from another's folder, as in format 2, to the shared ones.

        Readers find them in either place, so a kill may come at any moment.
        """
        contents = self._contents
        if not any(FROZEN in key for step in contents.folders() for key in contents.keys_of(step)):
            return
        for manifest in contents.manifests():
            for name, sha in manifest.files.items():
                if FROZEN in name and not contents.stat(shared_key(sha)) and not contents.keys_of(manifest.step, name):
                    self._share(manifest, name)
        self._scratch.unlink(missing_ok=True)

    def _share(self, manifest: Manifest, name: str) -> None:
        contents, sha = self._contents, manifest.files[name]
        local = self._folder / checkpoint_folder(manifest.step) / name
        for key in contents.sources(manifest, name):
            at_hand = contents.known_content(key) == sha and has_content(local, sha)
            if at_hand or contents.download(key, sha, self._scratch):
                self._upload(shared_key(sha), local if at_hand else self._scratch, sha)
                self.delete([key])
                return

    # Committing.

    def is_known_whole(self, manifest: Manifest) -> bool:
        """Tells by the last listing whether the bucket has this checkpoint, with each file as it was last met."""
        contents, there = self._contents, self._contents.manifest(manifest.step)
        return (there is not None and there.sha256 == manifest.sha256) and all(
            any(contents.known_content(key) == sha for key in contents.sources(manifest, name))
            for name, sha in manifest.files.items()
        )

    def commit(self, manifest: Manifest, text: bytes) -> bool:
        """Uploads what the bucket lacks of a local checkpoint. Returns False if that is damaged, or was saved again."""
        contents, step = self._contents, manifest.step
        contents.list_step(step)
        if shared_keys(manifest) or manifest.about.metrics_bytes >= saved_log.PIECE:
            contents.list_shared()
        there = contents.manifest(step)
        standing = there is not None and there.sha256 == manifest.sha256
        is_last = step >= max(self.steps, default=0)  # or a later checkpoint has its log
        needs_log = is_last and not contents.stat(lines_key(manifest))
        if step in self.steps and not needs_log and self.is_known_whole(manifest):
            return True
        manifest_key = (standing and contents.manifest_key(step)) or f"{checkpoint_folder(step)}/{MANIFEST}"
        if not standing and contents.manifest_key(step) and not (there and step in self.steps):
            self._set_aside(step)  # it is another run's, or was copied here under this trainer
        self._doomed.discard(step)
        self._unfinished.add(step)
        self._write_index()
        placed = set()
        for name in manifest.files:
            if (key := self._place(manifest, name)) is None:
                return False
            placed.add(key)
        if is_last:
            self._add_log(manifest)
        if not standing:
            self._fence.send(manifest_key, text)
            contents.note_manifest(manifest_key, manifest, text)
        self._placed[step] = placed | {lines_key(manifest), manifest_key}
        self.steps[step], self._newest = manifest.about.permanent, max(step, self._newest)
        if manifest.about.permanent:
            self._temporary.discard(step)
            if self._lasting_shared is not None:
                self._lasting_shared |= shared_keys(manifest)
        else:
            self._temporary.add(step)
        self._sweep([step])
        self._doom_superseded()
        self._write_index()
        return True

    def _place(self, manifest: Manifest, name: str) -> str | None:
        """Gives a key that holds the file, after an upload if need be. None if there is no sound copy to upload."""
        contents, sha, folder = self._contents, manifest.files[name], checkpoint_folder(manifest.step)
        for key in contents.sources(manifest, name, borrowed=False):
            if self._holds(key, sha):
                return key
        plain, second = own_keys(manifest.step, name, sha)
        key = shared_key(sha) if FROZEN in name else second if contents.stat(plain) else plain
        stamp = stamp_of(path := self._folder / folder / name)
        if not (_is_untouched(path) or has_content(path, sha)):
            return None
        if FROZEN in name:
            self._loose_shared.add(key)
        try:
            self._upload(key, path, sha, new=key == plain)
        except ConflictError:  # with an older trainer
            self._upload(key := second, path, sha)
        if stamp_of(path) != stamp:  # the step was saved again meanwhile
            contents.note_written(key, "")
            return None
        return key

    def _holds(self, key: str, sha: str) -> bool:
        """Downloads a key to find out, if it has been written since this machine last met it."""
        if (known := self._contents.known_content(key)) is not None:
            return known == sha
        found = self._contents.download(key, sha, self._scratch)
        self._scratch.unlink(missing_ok=True)
        return found

    def _upload(self, key: str, source: Path | bytes, sha: str, *, new: bool = False) -> None:
        self._fence.beat()
        self._fence.check()
        if new:
            self._store.put(key, source, None)
        else:  # its name tells its content
            self._store.overwrite(key, source)
        self._contents.note_written(key, sha)

    def _add_log(self, manifest: Manifest) -> None:
        """Keeps the log up to this checkpoint with it, unless the local one has lost those lines."""
        size, piece_size, known = manifest.about.metrics_bytes, saved_log.PIECE, self._contents.known_content
        with suppress(FileNotFoundError), (self._folder / METRICS).open("rb") as log:
            if not is_as_saved(log, manifest.step, size):
                return
            for number in range(whole := size // piece_size):
                if number == len(self._pieces) or not known(piece_key(self._pieces[number])):
                    log.seek(number * piece_size)
                    self._pieces[number : number + 1] = [sha := digest(piece := log.read(piece_size))]
                    if known(piece_key(sha)) != sha and not self._holds(piece_key(sha), sha):
                        self._upload(piece_key(sha), piece, sha)
            log.seek(whole * piece_size)
            content = lines_file(self._pieces[:whole], log.read(size % piece_size))
            if known(lines_key(manifest)) != digest(content):
                self._upload(lines_key(manifest), content, digest(content))

    def _write_index(self) -> None:
        self._fence.write_index(self.steps, self._unfinished)

    # Setting aside and deleting.

    def _set_aside(self, step: int) -> None:
        """Moves a checkpoint to a folder where it no longer counts. It is whole in one of the two at any moment."""
        contents, folder = self._contents, checkpoint_folder(step)
        aside = folder.replace("/", f"/set-aside-{digest(contents.manifest_text(step))[:8]}-")
        keys = sorted(self._own_keys(step), key=lambda key: name_of(key) == MANIFEST)
        for key in keys:
            if self._store.download(key, self._scratch):
                self._upload(key.replace(folder, aside), self._scratch, "")
        self._scratch.unlink(missing_ok=True)
        self.steps.pop(step, None)
        self.delete(reversed(keys))
        self._warn(f"{self._store.url}/{folder} is not what this trainer goes on from, and is set aside as {aside}")

    def _own_keys(self, step: int) -> Iterator[str]:
        """Yields the keys in a step's folder that have a name which onward gives."""
        for key in self._contents.keys_of(step):
            name = name_of(key)
            if name in (MANIFEST, STATE) or name.endswith(TENSORS) or name.startswith((LINES, PARTIAL)):
                yield key

    def _doom_superseded(self) -> None:
        recent = heapq.nlargest(2, self.steps)
        needs = {step: found.about.needs for step in recent if (found := self._contents.manifest(step))}
        if len(needs) == len(recent):  # or what is needed is not known
            for step in superseded(self._temporary | set(recent), needs.__getitem__):
                del self.steps[step]
                self._temporary.discard(step)
                self._doomed.add(step)
                self._unfinished.add(step)

    def collect_garbage(self, *, spare: Iterable[int]) -> None:
        """Deletes superseded checkpoints, and what kills have left but for the steps that are still to go up."""
        self._doom_superseded()
        if not self._doomed <= set(self._fence.index.unfinished):
            self._write_index()
        self._sweep(self._unfinished - (set(spare) - self._doomed))
        if not self._doomed:
            self._collect_shared()

    def _sweep(self, steps: Iterable[int]) -> None:
        for step in sorted(steps):
            if not self.delete(sorted(self._garbage_of(step), key=lambda key: name_of(key) != MANIFEST)):
                return
            self._doomed.discard(step)
            self._unfinished.discard(step)

    def _garbage_of(self, step: int) -> Iterable[str]:
        contents, placed = self._contents, self._placed.pop(step, None)
        if placed is None:
            contents.list_step(step)  # a sound manifest may have come since
        if step in self._doomed or not (contents.keys_of(step, MANIFEST) or step in self.steps):
            return self._own_keys(step)
        if (manifest := contents.manifest(step)) is None:
            return ()
        if placed is None:
            sources = chain.from_iterable(contents.sources(manifest, name) for name in manifest.files)
            placed = {*sources, lines_key(manifest), *contents.keys_of(step, MANIFEST)}
        names = {MANIFEST, *manifest.files}
        versions = (key for key in self._own_keys(step) if name_of(key) in names or not key.endswith(TENSORS))
        return set(versions) - placed

    def _collect_shared(self) -> None:
        """Deletes the frozen files that no checkpoint names any more, as those of a teacher that changes."""
        contents = self._contents
        recent = [contents.manifest(step) for step in self._temporary | set(heapq.nlargest(1, self.steps))]
        if None in recent:
            return
        in_use = set[str]().union(*(shared_keys(manifest) for manifest in recent if manifest))
        if self._loose_shared - in_use:
            if self._lasting_shared is None:
                self._lasting_shared = self._shared_for_good()
            self._loose_shared -= self._lasting_shared
        if self.delete(garbage := self._loose_shared - in_use):
            self._loose_shared -= garbage

    def _shared_for_good(self) -> set[str]:
        """Gives the shared files that lasting checkpoints name; and all that were found, if one is not understood."""
        contents = self._contents
        lasting = set(contents.folders()) - self._temporary - (self._unfinished - self.steps.keys())
        keys = [contents.manifest_key(step) for step in lasting]
        keys += [key for key in contents.others if key.startswith(f"{CHECKPOINTS}/") and name_of(key) == MANIFEST]
        manifests = [contents.read_manifest(key) if key else None for key in keys]
        unknown = self._found_shared if None in manifests else set()
        return unknown.union(*(shared_keys(manifest) for manifest in manifests if manifest))

    def delete(self, keys: Iterable[str]) -> bool:
        """Deletes keys, and returns whether they are gone. A run that may not delete is sound all the same."""
        if keys := list(keys):
            self._fence.check()
        try:
            self._contents.delete(keys)
        except DeniedError as error:
            self._warn(f"{error}; training goes on, and superseded checkpoints stay there")
            return False
        return True
