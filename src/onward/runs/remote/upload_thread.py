"""The thread that keeps a bucket up to date, so that training never waits for the network."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from onward.base.errors import Cause, OnwardWarning, StoreError
from onward.runs.remote.index import HEARTBEAT
from onward.runs.remote.object_store import UnreachableError
from onward.runs.remote.uploader import Uploader

PATIENCE = 60.0  # seconds for which the last upload is tried again
STANDSTILL = 45.0  # seconds without a move after which the user is told
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 30.0
_TICKS = 9


class UploadThread:
    """Uploads the folder on request, as it then stands, so requests that pile up become one.

    Args:
        check_folder: Raises if the local folder is no longer this trainer's.
        warn: Is told of each outage, from the thread.
    """

    def __init__(self, uploader: Uploader, check_folder: Callable[[], None], warn: Callable[[str], None]) -> None:
        self._uploader, self._check_folder, self._warn = uploader, check_folder, warn
        self._changed = threading.Condition()
        self._requested = self._done = 0
        self._awaited_since: float | None = None
        self._closed = self._witnessed = False
        self._error: Exception | None = None
        self._at_work = False
        for target in (self._work, self._watch):
            threading.Thread(target=target, name="onward-mirror", daemon=True).start()

    def request(self) -> None:
        with self._changed:
            self._requested += 1
            self._changed.notify_all()

    def request_witnesses(self) -> None:
        with self._changed:
            self._witnessed = True
            self._changed.notify_all()

    def check(self) -> None:
        """Raises what has ended the mirroring, such as a newer trainer."""
        if self._error is not None:
            raise self._error

    def wait(self) -> None:
        """Returns once the bucket has all that the folder has now."""
        with self._changed:
            self._awaited_since = time.monotonic()
            self.request()
            self._changed.wait_for(lambda: self._done == self._requested or self._error is not None)
            self._awaited_since = None
        self.check()

    def close(self) -> None:
        """Ends the thread, without waiting for an upload that is under way."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _work(self) -> None:
        try:
            while True:
                with self._changed:
                    self._changed.wait_for(
                        lambda: self._done < self._requested or self._witnessed or self._closed, HEARTBEAT
                    )
                    self._witnessed = False
                if self._closed:
                    return
                self._update_until_it_works()
        except Exception as error:
            with self._changed:
                self._error = error
                self._changed.notify_all()

    def _watch(self) -> None:
        """Tells of a call that neither fails nor returns. It counts its own ticks, as the job may be suspended."""
        moves, still = -1, 0
        while True:
            with self._changed:
                if self._changed.wait_for(lambda: self._closed, STANDSTILL / _TICKS):
                    return
            before, moves = moves, self._uploader.bucket.moves
            still = still + 1 if self._at_work and moves == before else 0
            if still == _TICKS:
                with suppress(OnwardWarning):  # a filter may make an error of it
                    self._warn(
                        f"the upload to {self._uploader.bucket.url} has stood still for {STANDSTILL:.0f} s (at "
                        f"{time.strftime('%X')}); until it moves, the newest state is only in {self._uploader.folder}"
                    )

    def _update_until_it_works(self) -> None:
        pause, failing_since = _FIRST_PAUSE, None
        while not self._closed:
            try:
                return self._update()
            except (UnreachableError, OSError) as error:
                if failing_since is None:
                    failing_since = time.monotonic()
                    self._warn(
                        f"{error}; training goes on, and the upload is tried again (since {time.strftime('%X')})"
                    )
                awaited_since = self._awaited_since
                if awaited_since is not None and time.monotonic() - max(awaited_since, failing_since) > PATIENCE:
                    raise StoreError(
                        f"{error}. The last upload could not be made, so the newest state is only in "
                        f"{self._uploader.folder}; run the same command on this machine to upload it",
                        Cause.STORAGE,
                    ) from None
            time.sleep(min(pause, 2.0))
            with self._changed:
                self._changed.wait_for(lambda: self._closed or self._awaited_since is not None, pause - 2.0)
            pause = min(2 * pause, _LONGEST_PAUSE)
        return None

    def _update(self) -> None:
        requested, self._at_work = self._requested, True
        try:
            self._check_folder()
            if requested == self._done:
                self._uploader.send_prerequisites()
                self._uploader.fence.beat()
            elif self._uploader.update(lambda: self._requested > requested or self._closed):
                with self._changed:
                    self._done = requested
                    self._changed.notify_all()
        finally:
            self._at_work = False
