"""The thread that keeps a bucket up to date, so that training never waits for the network."""

import threading
import time
from collections.abc import Callable

from onward.base.errors import Cause, StoreError
from onward.runs.remote.index import HEARTBEAT
from onward.runs.remote.object_store import UnreachableError
from onward.runs.remote.uploader import Uploader

PATIENCE = 60.0  # seconds for which the last upload is tried again
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 30.0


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
        self._closed = False
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._work, name="onward-mirror", daemon=True)
        self._thread.start()

    def request(self) -> None:
        with self._changed:
            self._requested += 1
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
                    self._changed.wait_for(lambda: self._done < self._requested or self._closed, HEARTBEAT)
                if self._closed:
                    return
                self._update_until_it_works()
        except Exception as error:
            with self._changed:
                self._error = error
                self._changed.notify_all()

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
        requested = self._requested
        self._check_folder()
        if requested == self._done:
            self._uploader.beat()
            return
        self._uploader.update()
        with self._changed:
            self._done = requested
            self._changed.notify_all()
