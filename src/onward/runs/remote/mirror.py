"""Keeps a bucket up to date with the local folder in which its run is trained."""

import hashlib
import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from onward.base import heartbeat
from onward.base.errors import Cause, StoreError, UsageError
from onward.extras import cache_folder
from onward.runs.atomic import write_text, writing
from onward.runs.checkpoint import Ranks
from onward.runs.checkpoints import Retention
from onward.runs.lock import FolderLock
from onward.runs.remote.keys import is_onwards
from onward.runs.remote.ledger import Ledger
from onward.runs.remote.object_store import ObjectStore
from onward.runs.remote.reconcile import reconcile
from onward.runs.remote.upload_thread import UploadThread
from onward.runs.remote.uploader import Uploader, mirrored_files
from onward.runs.storage import Disk
from onward.runs.stored_run import StoredRun


def cache_for(bucket: ObjectStore) -> Disk:
    """Gives the local folder in which the bucket's run is trained."""
    title = re.sub(r"[^\w.-]", "_", bucket.url.rpartition("/")[2], flags=re.ASCII)[:40]
    return Disk(cache_folder() / f"{title}-{hashlib.sha256(ascii(bucket.url).encode()).hexdigest()[:16]}" / "run")


class Mirror:
    """While it is held, the cache has the newest state of the run, and `publish` has that uploaded."""

    def __init__(self, bucket: ObjectStore, cache: Disk, retention: Retention, lock: FolderLock) -> None:
        self._bucket, self._cache, self._retention, self._lock = bucket, cache, retention, lock
        self._home = cache.path.parent
        self._in_doubt = self._home / "in-doubt"  # the run may have gone up to the empty mount point of a drive
        self._warn: Callable[[str], None] = lambda _: None
        self._thread: UploadThread | None = None
        self._is_held = False  # of several processes, only the main one holds it

    def report_to(self, warn: Callable[[str], None], inform: Callable[[str], None]) -> None:
        self._warn = warn
        for warning in self._found.warnings:
            warn(warning)
        if not self._bucket.conditional:
            name = self._bucket.name
            inform(f"{name} has no conditional writes; do not start a second trainer there while this one runs")

    @contextmanager
    def held(self) -> Iterator[None]:
        """Brings the cache up to date, and locks it. At the end, even after an error, awaits the upload."""
        self._bucket.check_trainable()
        with ExitStack() as stack:
            self._make_home()
            stack.enter_context(FolderLock(self._home, self._bucket.name).held())
            self._reconcile()
            stack.enter_context(self._lock.held())
            try:
                self._is_held = True
                yield
                self.wait()
            except (Exception, SystemExit) as error:  # a run that hangs may have saved on its way out
                if self._thread is not None:
                    self._upload_after(error)
                raise
            finally:
                self._close()
            if (info := StoredRun(self._cache).info()) and info.outcome and not self._in_doubt.exists():
                self._free_disk()

    def _make_home(self) -> None:
        try:
            self._home.mkdir(parents=True, exist_ok=True)
            (self._home / "probe").touch()
        except OSError as error:
            raise StoreError(
                f"a run at a URL is trained in a local folder, and {self._home} cannot be written: {error.strerror}; "
                "set ONWARD_CACHE to a folder that can",
                Cause.REFUSAL,
            ) from None

    def _reconcile(self) -> None:
        ledger = Ledger(self._home / "ledger.jsonl")
        with self._counting_as_progress(), writing(self._cache.path):
            self._found = reconcile(self._bucket, self._cache, ledger)
            if self._found.vanished:
                self._in_doubt.touch()
        self._uploader = Uploader(
            self._bucket, self._cache, self._found.contents, ledger, self._retention, lambda text: self._warn(text)
        )

    @contextmanager
    def _counting_as_progress(self) -> Iterator[None]:
        """Surrounds a wait for the bucket. At other times its traffic must not hide a step that hangs."""
        self._bucket.on_move = heartbeat.beat_of_this_thread()
        try:
            yield
        finally:
            self._bucket.on_move = None

    def _free_disk(self) -> None:
        for step in set(self._cache.steps()) - self._uploader.unsound:
            self._cache.delete(step)

    def publish(self, step: int | None) -> None:
        """Asks for an upload of the cache as it stands, whose newest sound checkpoint is that of `step`.

        The first call takes the run over, so a start that is refused before it leaves the bucket as it was.
        """
        if self._thread is None:
            # A new run would discard all that another trainer has done since the bucket was found empty.
            self._take_over(step, from_anyone=step is not None).request()
            return
        if step is not None:
            self._uploader.offer(step)
        self._thread.request()

    def _take_over(self, step: int | None, *, from_anyone: bool) -> UploadThread:
        self._uploader.take_over(self._found.index, step, from_anyone=from_anyone)
        self._thread = UploadThread(self._uploader, self._lock.check, lambda text: self._warn(text))
        return self._thread

    def publish_witnesses(self) -> None:
        """Asks for an upload of the witnesses alone. One comes a step after its checkpoint, which may be up by then."""
        if self._thread is not None:
            self._thread.request_witnesses()

    def size_of_logs(self) -> int:
        """Gives the bytes of the run's own records, which go up with each checkpoint."""
        size = 0
        for key, path in mirrored_files(self._cache.path):
            with suppress(FileNotFoundError):
                size += path.stat().st_size if is_onwards(key) else 0
        return size

    def check(self) -> None:
        """Raises what has ended the mirroring, such as a newer trainer."""
        if self._thread is not None:
            self._thread.check()

    def wait(self) -> None:
        """Returns once the bucket has all that the cache has now, also of a finished run that was only looked at."""
        with self._counting_as_progress():
            if self._is_held and self._thread is None and self._cache.steps() and self._uploader.is_behind():
                newest = StoredRun(self._cache).checkpoints.newest()
                self._take_over(newest.step if newest else None, from_anyone=False)
            if self._thread is not None:
                self._uploader.ask_for_survey()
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
        self._thread, self._is_held, self._warn = None, False, lambda _: None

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
