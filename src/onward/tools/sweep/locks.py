"""The locks of a sweep. Where the file system has no flock, each is a lease, which its holder keeps renewing."""

from contextlib import suppress
from pathlib import Path

import filelock

from onward.runs.lock import lacks_flock

LEASE = 30.0  # seconds


class Locks:
    """Makes the locks in one folder.

    Attributes:
        main: The lock of the whole sweep.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._leases = folder, False
        try:
            with filelock.FileLock(folder / "probe", timeout=0, fallback_to_soft=False):
                pass
        except OSError as error:  # a `Timeout` shows that flock works
            self._leases = lacks_flock(error)
        self.main = self.new("sweep")

    def new(self, name: str, *, thread_local: bool = True) -> filelock.BaseFileLock:
        if self._leases:
            return filelock.SoftFileLease(self._folder / name, lease_duration=LEASE, thread_local=thread_local)
        return filelock.FileLock(self._folder / name, thread_local=thread_local)

    def claim(self, lock: filelock.BaseFileLock) -> None:
        """Takes a lock, under the main one. Raises `filelock.Timeout` if a worker that lives holds it.

        A lease is taken over only after it has been watched for its whole length. That is worth it for one that has
        missed a renewal, by the file system's own clock.
        """
        overdue = False
        with suppress(FileNotFoundError):
            age = Path(self.main.lock_file).stat().st_mtime - Path(lock.lock_file).stat().st_mtime
            overdue = self._leases and age > LEASE / 2
        lock.acquire(1.5 * LEASE if overdue else 0)
