"""Keeps a bucket up to date with the local folder in which its run is trained."""

import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from onward.base.errors import StoreError, UsageError
from onward.runs.atomic import write_text, writing
from onward.runs.checkpoint import Ranks
from onward.runs.checkpoints import Checkpoints, Retention
from onward.runs.layout import CHECKPOINTS, INFO, TENSORBOARD, checkpoint_folder, is_needed_to_resume
from onward.runs.lock import FolderLock
from onward.runs.remote.bucket import Downloads
from onward.runs.remote.index import Index, read_index
from onward.runs.remote.object_store import ObjectStore
from onward.runs.remote.upload_thread import UploadThread
from onward.runs.remote.uploader import Uploader, stamp_of
from onward.runs.storage import Disk
from onward.runs.stored_run import StoredRun


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "onward")
    return Path(os.environ.get("ONWARD_CACHE") or usual).expanduser().absolute()


def cache_for(bucket: ObjectStore) -> Disk:
    """Gives the local folder in which the bucket's run is trained."""
    title = re.sub(r"[^\w.-]", "_", bucket.url.rpartition("/")[2], flags=re.ASCII)[:40]
    return Disk(cache_folder() / f"{title}-{hashlib.sha256(ascii(bucket.url).encode()).hexdigest()[:16]}" / "run")


class Mirror:
    """While it is held, the cache has the newest state of the run, and `publish` has that uploaded."""

    def __init__(self, bucket: ObjectStore, cache: Disk, retention: Retention, lock: FolderLock) -> None:
        self._bucket, self._cache, self._retention, self._lock = bucket, cache, retention, lock
        self._home = cache.path.parent
        self._owners_file = self._home / "owners.json"  # the starts under which this copy had all that the bucket had
        self._warn: Callable[[str], None] = lambda _: None
        self._thread: UploadThread | None = None
        self._found = Index()

    def report_to(self, warn: Callable[[str], None], inform: Callable[[str], None]) -> None:
        self._warn = warn
        if not self._bucket.conditional:
            name = self._bucket.name
            inform(f"{name} has no conditional writes; do not start a second trainer there while this one runs")

    @contextmanager
    def held(self) -> Iterator[None]:
        """Downloads the run if need be, and locks the cache. At the end, even after an error, awaits the upload."""
        self._bucket.check_exists()
        with FolderLock(self._home, self._bucket.name).held():
            self._uploader = Uploader(self._bucket, self._cache.path, self._retention)
            own_step = self._own_step()
            if own_step is None:
                self._download()
            with self._lock.held():
                try:
                    if own_step is not None:  # the last start may have left work that the bucket still lacks
                        self._take_over(own_step, only_from=[self._found.owner])
                    yield
                    self.wait()
                except (Exception, SystemExit) as error:  # a run that hangs may have saved on its way out
                    self._upload_after(error)
                    raise
                finally:
                    self._close()
                if (info := StoredRun(self._cache).info()) and info.outcome:
                    self._owners_file.unlink(missing_ok=True)
                    shutil.rmtree(self._cache.path / CHECKPOINTS, ignore_errors=True)

    def _own_step(self) -> int | None:
        """Gives the cache's newest step, if that checkpoint is sound and no other machine has had the run since."""
        self._found = read_index(self._bucket)
        with suppress(OSError, ValueError, StoreError):
            cached = StoredRun(self._cache)
            info = cached.info(rebuild=False)
            if info and not info.is_unbegun_fork and self._found.owner in json.loads(self._owners_file.read_bytes()):
                saved = cached.checkpoints.newest()
                if saved and saved.step == self._cache.steps()[-1] >= max(self._found.checkpoints, default=0):
                    return saved.step
        return None

    def _download(self) -> None:
        """Fills the cache anew. It tries again if an older trainer, still at work, deletes a checkpoint meanwhile."""
        path = self._cache.path
        with writing(path):
            self._owners_file.unlink(missing_ok=True)
            shutil.rmtree(path, ignore_errors=True)
            path.mkdir()
            downloads = Downloads(self._bucket)
            while True:
                self._bucket.download(INFO, path / INFO)
                self._found = read_index(self._bucket)
                if self._download_newest(downloads) or read_index(self._bucket).checkpoints == self._found.checkpoints:
                    break
                shutil.rmtree(path / CHECKPOINTS)
            if (path / INFO).exists() or self._found.checkpoints:
                self._download_other_files()  # last, so that the log is as long as the checkpoint says

    def _download_newest(self, downloads: Downloads) -> bool:
        """Fetches the newest sound checkpoint and those that it needs. Returns whether all their files were there."""
        entries, cached, complete = self._found.checkpoints, Checkpoints(self._cache), True
        for step in sorted(entries, reverse=True):
            for wanted in {step, *entries[step].needs} & entries.keys() - set(cached.steps()):
                complete &= downloads.fetch_whole(entries[wanted], self._cache.path / checkpoint_folder(wanted))
            if not cached.unsound([step]):
                break
        return complete

    def _download_other_files(self) -> None:
        for key in self._bucket.sizes():
            path = self._cache.path / key
            if key.startswith(f"{TENSORBOARD}/"):  # a new event file only needs to know the others' numbers
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch()
            elif key != INFO and is_needed_to_resume(key) and (content := self._bucket.read(key)) is not None:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
                self._uploader.sent[key] = stamp_of(path)

    def publish(self, step: int | None) -> None:
        """Asks for an upload of the cache as it stands, whose newest sound checkpoint is that of `step`.

        The first call takes the run over, so a start that is refused before it leaves an older trainer alone.
        """
        if self._thread is not None:
            self._thread.request()
        else:  # a new run would discard all that another trainer has done since the bucket was found empty
            self._take_over(step, only_from=[self._found.owner] if step is None else None)

    def _take_over(self, step: int | None, only_from: list[str | None] | None) -> None:
        earlier = [self._found.owner] if self._owners_file.exists() else []
        write_text(self._owners_file, json.dumps([*earlier, self._uploader.owner]))
        self._uploader.take_over(step, only_from=only_from)
        self._thread = UploadThread(self._uploader, self._lock.check, lambda text: self._warn(text))

    def check(self) -> None:
        """Raises what has ended the mirroring, such as a newer trainer."""
        if self._thread is not None:
            self._thread.check()

    def wait(self) -> None:
        """Returns once the bucket has all that the cache has now."""
        if self._thread is not None:
            self._thread.wait()

    def _upload_after(self, error: BaseException) -> None:
        try:
            self.wait()
        except Exception as another:
            if another is not error:
                error.add_note(str(another))

    def _close(self) -> None:
        if self._thread is not None:
            self._thread.close()
        self._thread, self._warn = None, lambda _: None

    def require_shared(self, ranks: Ranks) -> None:
        """Refuses a cache that not all processes see: each writes its part of a checkpoint, and only one uploads."""
        probe, text = self._home / "probe", secrets.token_hex(8)
        if ranks.is_main:
            write_text(probe, text)
        text = ranks.all_gather(text)[0]
        if not all(ranks.all_gather(probe.is_file() and probe.read_text() == text)):
            raise UsageError(
                f"a run at a URL is trained in {cache_folder()}, which not all of its processes share; set "
                "ONWARD_CACHE to a folder on a file system that they all have"
            )
