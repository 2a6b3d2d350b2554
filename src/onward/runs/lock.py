"""Locks between processes, also on a file system without `flock`: `Lock` for any file, `FolderLock` for a run."""

import errno
import os
import re
import secrets
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from onward.base.errors import StoreError, storage_error
from onward.base.streams import reserve_standard_descriptors
from onward.runs.atomic import write_text, writing
from onward.runs.formats import owner_in, run_json
from onward.runs.layout import INFO, LOCK
from onward.runs.records import RunInfo

LEASE = 30.0  # seconds


class FolderLostError(StoreError):
    """The run folder was deleted, moved or taken by another trainer while this one was training."""


def lacks_flock(error: OSError) -> bool:
    """Tells whether the file system has no locks, as Lustre without its `flock` option or NFS without lockd."""
    return error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def is_locked(lock: Path) -> bool | None:
    """Tells whether a trainer holds the lock file. Gives None where that cannot be tested.

    `FileLock` would create the file and shut others out. A shared lock needs only the right to read, does not
    look like a trainer to another reader, and is gone long before a trainer that starts has ceased to wait.
    """
    try:
        with lock.open("rb") as file:
            if sys.platform == "win32":
                return None
            import fcntl

            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    except OSError:
        return None
    return False


class Lock:
    """A reentrant lock on a file, which is free again once its holder has died.

    Where there is no flock it is a lease, in a second file that its holder keeps touching. That of a holder on another
    host is taken over when it has been watched for `LEASE` seconds without a change.

    Args:
        thread_local: Other threads of this process are shut out too, and only the one that holds it can release it.
    """

    def __init__(self, path: str | Path, *, thread_local: bool = True) -> None:
        import filelock  # it takes as long to import as the rest of onward

        self.path = Path(path)
        self._flock = filelock.FileLock(path, thread_local=thread_local, fallback_to_soft=False)
        self._lease = filelock.SoftFileLease(f"{path}.lease", lease_duration=LEASE, thread_local=thread_local)

    def acquire(self, timeout: float = -1) -> None:
        """Raises `TimeoutError` if a holder still gives signs of life after `timeout` seconds. -1 waits for ever."""
        try:
            self._flock.acquire(timeout)
        except OSError as error:
            if not lacks_flock(error):
                raise
            self._acquire_lease(timeout)

    def _acquire_lease(self, timeout: float) -> None:
        try:
            self._lease.acquire(timeout)
        except TimeoutError:
            self.path.touch()  # to read the file system's clock, which need not be this host's
            with suppress(FileNotFoundError):
                if self.path.stat().st_mtime - os.stat(self._lease.lock_file).st_mtime < LEASE / 2:
                    raise
            self._lease.acquire(1.5 * LEASE)  # it has missed a renewal, so it is worth the watch

    def release(self) -> None:
        (self._lease if self._lease.is_locked else self._flock).release()

    @contextmanager
    def held(self, timeout: float = -1) -> Iterator[None]:
        self.acquire(timeout)
        try:
            yield
        finally:
            self.release()


class FolderLock:
    """Holds a folder for one trainer. A lock file keeps a second from starting, but does not survive `rm -rf`.

    So each trainer also puts a random `owner` into run.json, and looks for it before it writes to a path. On a
    file system without locks that is all there is: a new trainer takes over, and the older one stops.

    Attributes:
        lockless: Whether the folder is held without a lock.
    """

    def __init__(self, path: Path, name: str) -> None:
        self._path, self._name = path, name
        self._file_lock: Any = None
        self.lockless = False
        self._mutex = threading.Lock()  # `renew` runs in the thread that saves checkpoints
        self._token = secrets.token_hex(8)
        self._earlier_owner: str | None = None
        self._info: str | None = None  # run.json as it should be

    @contextmanager
    def held(self) -> Iterator[None]:
        import filelock  # it takes as long to import as the rest of onward

        if re.search("[\ud800-\udfff]", str(self._path)):  # safetensors could write there, but never read
            raise StoreError(f"the path {str(self._path)!a} is not valid UTF-8; choose another run folder")
        reserve_standard_descriptors()
        # It waits a second, as `onward status` holds the lock for an instant.
        # The fallback would be a file that outlives a kill, and that no other host can know to be stale.
        lock = filelock.FileLock(self._path / LOCK, timeout=1, thread_local=False, fallback_to_soft=False)
        with writing(self._name):
            self._path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except filelock.Timeout:
                raise StoreError(
                    f"another trainer is running in {self._name}; stop it, or choose another folder"
                ) from None
            except OSError as error:
                if not lacks_flock(error):
                    raise
                (self._path / LOCK).touch()  # its time is the trainer's heartbeat
                self.lockless = True
        with ExitStack() as stack:
            stack.callback(lock.release)
            with suppress(OSError):  # while the folder is open, no new folder gets its inode. Windows cannot open one
                stack.callback(os.close, os.open(self._path, os.O_RDONLY))
            self._folder_stat, self._earlier_owner = self._path.stat(), self._stored_owner()
            self._file_lock = lock
            try:
                yield
            finally:
                self._file_lock = self._info = None

    def write_info(self, info: RunInfo) -> None:
        """Writes run.json, with this trainer as its owner."""
        with self._mutex:
            self.check()
            self._info = run_json(info, self._token)
            write_text(self._path / INFO, self._info)

    def check(self) -> None:
        """Raises `FolderLostError` if the folder that was locked is gone, or has become another trainer's."""
        if self._file_lock is None or (owner := self._stored_owner()) == self._token:
            return
        if not self._is_same_folder():  # asked last, since some FUSE mounts do not keep inode numbers
            raise self._lost("was deleted or moved")
        if owner not in (None, self._earlier_owner):
            raise self._lost("was taken over by another trainer")

    def renew(self) -> None:
        """Checks the owner, and then puts back a lock file or a run.json that has been lost."""
        with self._mutex:
            self.check()
            if self._info is not None and self._stored_owner() != self._token:
                with suppress(StoreError):  # the run does not depend on it
                    write_text(self._path / INFO, self._info)
            if self._file_lock is not None and not self.lockless and not os.path.lexists(self._path / LOCK):
                self._file_lock.release()
                with suppress(OSError):  # the owner in run.json still decides between two trainers
                    self._file_lock.acquire()

    def _is_same_folder(self) -> bool:
        try:
            return os.path.samestat(self._path.stat(), self._folder_stat)
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError as error:
            raise storage_error("read", self._name, error) from error

    def _stored_owner(self) -> str | None:
        try:
            return owner_in((self._path / INFO).read_bytes())
        except OSError:
            return None

    def _lost(self, what_happened: str) -> FolderLostError:
        return FolderLostError(
            f"the run folder {self._name} {what_happened} while this trainer was running in it, so this trainer stops "
            "and writes nothing more there; if the folder was moved, go on with the run at its new place"
        )
