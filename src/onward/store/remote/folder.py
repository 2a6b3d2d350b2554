"""The local folder in which a run at a URL is trained."""

import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from onward.base.errors import StoreError, UsageError
from onward.compute.distributed.world import World
from onward.store.checkpoint_store import CheckpointStore
from onward.store.files import INFO, write_text, writing
from onward.store.folder import RunFolder
from onward.store.fork import has_not_begun
from onward.store.lock import FolderLock
from onward.store.remote.bucket import open_bucket
from onward.store.remote.checkpoints import Downloads
from onward.store.remote.index import INDEX, Index, folder_of, read_index
from onward.store.remote.mirror import Mirror
from onward.store.remote.uploader import Uploader, stamp_of

_NOT_NEEDED = re.compile(r"(checkpoints|wandb|failure[^/]*)/|(.*/)?\.|" + re.escape(INDEX) + "$")  # to go on with a run


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "onward")
    return Path(os.environ.get("ONWARD_CACHE") or usual).expanduser().absolute()


class MirroredFolder(RunFolder):
    """While it is locked, it holds the newest state of the run, and each commit is mirrored to the bucket."""

    def __init__(self, url: str) -> None:
        self._bucket = open_bucket(url)
        title = re.sub(r"[^\w.-]", "_", self._bucket.url.rpartition("/")[2], flags=re.ASCII)[:40]
        self._home = cache_folder() / f"{title}-{hashlib.sha256(ascii(self._bucket.url).encode()).hexdigest()[:16]}"
        super().__init__(self._home / "run")
        self.name, self.address = url.rstrip("/"), self._bucket.url
        self._warn: Callable[[str], None] = lambda _: None
        self._owners_file = self._home / "owners.json"  # the starts under which this copy had all that the bucket had
        self._mirror: Mirror | None = None
        self._found = Index()

    @cached_property
    def checkpoints(self) -> CheckpointStore:
        return CheckpointStore(self.path / "checkpoints", self.check_owner)

    def report_to(self, warn: Callable[[str], None], inform: Callable[[str], None]) -> None:
        self._warn = warn
        if not self._bucket.conditional:
            inform(f"{self.name} has no conditional writes; do not start a second trainer there while this one runs")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Downloads the run if need be. Afterwards it waits for the upload, however the block has ended."""
        self._bucket.check_exists()
        with FolderLock(self._home, self.name).held():
            self._uploader = Uploader(self._bucket, self.path, self.checkpoints)
            own_step = self._own_step()
            if own_step is None:
                self._download()
            with super().locked():
                try:
                    if own_step is not None:  # the last start may have left work that the bucket still lacks
                        self._take_over(own_step, only_from=[self._found.owner])
                    yield
                    self.wait_for_upload()
                except (Exception, SystemExit) as error:  # a run that hangs may have saved on its way out
                    self._upload_after(error)
                    raise
                finally:
                    self._close_mirror()
                if (self.read_info() or {}).get("status") == "finished":
                    self._owners_file.unlink(missing_ok=True)
                    shutil.rmtree(self.path / "checkpoints", ignore_errors=True)

    def _own_step(self) -> int | None:
        """That of this copy's newest checkpoint, if that is sound, and no other machine has had the run since."""
        self._found = read_index(self._bucket)
        with suppress(OSError, ValueError, StoreError):
            info = self._stored_info()
            if info and not has_not_begun(info) and self._found.owner in json.loads(self._owners_file.read_bytes()):
                saved = CheckpointStore(self.path / "checkpoints").newest()
                if saved and saved.step == self.checkpoints.steps()[-1] >= max(self._found.checkpoints, default=0):
                    return saved.step
        return None

    def _download(self) -> None:
        """An older trainer may still be at work, and delete a checkpoint as it is downloaded."""
        with writing(self.path):
            self._owners_file.unlink(missing_ok=True)
            shutil.rmtree(self.path, ignore_errors=True)
            self.path.mkdir()
            downloads = Downloads(self._bucket)
            while True:
                self._bucket.download(INFO, self.path / INFO)
                self._found = read_index(self._bucket)
                if self._download_newest(downloads) or read_index(self._bucket).checkpoints == self._found.checkpoints:
                    break
                shutil.rmtree(self.path / "checkpoints")
            if (self.path / INFO).exists() or self._found.checkpoints:
                self._download_other_files()  # last, so that the log is as long as the checkpoint says

    def _download_newest(self, downloads: Downloads) -> bool:
        """The newest sound checkpoint, and those that it needs. Returns whether the bucket had all their files."""
        entries, store, complete = self._found.checkpoints, CheckpointStore(self.path / "checkpoints"), True
        for step in sorted(entries, reverse=True):
            for each in {step, *entries[step].needs} & entries.keys() - set(store.steps()):
                complete &= downloads.fetch_whole(entries[each], self.path / folder_of(each))
            if not store.unsound([step]):
                break
        return complete

    def _download_other_files(self) -> None:
        for key in self._bucket.sizes():
            path = self.path / key
            if key.startswith("tensorboard/"):  # a new event file only needs to know the others' numbers
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch()
            elif key != INFO and not _NOT_NEEDED.match(key) and (content := self._bucket.read(key)) is not None:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
                self._uploader.sent[key] = stamp_of(path)

    def _take_over(self, step: int | None, only_from: list[str | None] | None) -> None:
        earlier = [self._found.owner] if self._owners_file.exists() else []
        write_text(self._owners_file, json.dumps([*earlier, self._uploader.owner]))
        self._uploader.take_over(step, only_from=only_from)
        self._mirror = Mirror(self._uploader, super().check_owner, lambda text: self._warn(text))
        self.checkpoints.after_commit = self._mirror.request

    def write_info(self, info: dict[str, Any]) -> None:
        """The first call takes the run over, so a start that is refused before that leaves an older trainer alone."""
        super().write_info(info)
        if self._mirror is not None:
            self._mirror.request()
            return
        sound = [] if has_not_begun(info) else set(self.checkpoints.steps()) - self.checkpoints.damaged.keys()
        # A new run would discard all that another trainer has done since the bucket was found empty.
        self._take_over(max(sound, default=None), only_from=None if sound else [self._found.owner])

    def check_owner(self) -> None:
        super().check_owner()
        if self._mirror is not None:
            self._mirror.check()

    def renew_lock(self) -> None:
        self.check_owner()
        super().renew_lock()

    def wait_for_upload(self) -> None:
        if self._mirror is not None:
            self._mirror.wait()

    def _upload_after(self, error: BaseException) -> None:
        try:
            self.wait_for_upload()
        except Exception as another:
            if another is not error:
                error.add_note(str(another))

    def _close_mirror(self) -> None:
        if self._mirror is not None:
            self._mirror.close()
        self._mirror, self.checkpoints.after_commit, self._warn = None, lambda: None, lambda _: None

    def require_shared(self, world: World) -> None:
        """Every process reads and writes its own part of a checkpoint, and only the main one talks to the bucket."""
        if world.size == 1:
            return
        probe, text = self._home / "probe", secrets.token_hex(8)
        if world.is_main:
            write_text(probe, text)
        text = world.broadcast(text)
        if not all(world.all_gather(probe.is_file() and probe.read_text() == text)):
            raise UsageError(
                f"a run at a URL is trained in {cache_folder()}, which not all of its processes share; set "
                "ONWARD_CACHE to a folder on a file system that they all have"
            )
