"""The few operations that a mirror needs, on any file system of fsspec's. Keys are paths below the URL."""

import errno
import io
import os
import posixpath
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from onward.base.errors import Cause, StoreError, UsageError, storage_error
from onward.extras import require
from onward.runs.atomic import sync, writing
from onward.runs.layout import INFO, LOCK, PARTIAL
from onward.runs.lock import Lock
from onward.runs.url import checked_url, without_keys

_PART = 2**24  # bytes that move at a time
_NO_ROOM = (errno.ENOSPC, errno.EFBIG, errno.EDQUOT, errno.EROFS)  # which no read of a bucket gives
_VERSION_FIELDS = ("ETag", "etag", "generation", "mtime", "created")


class UnreachableError(StoreError):
    """A bucket did not answer, or refused. That says nothing of what it holds."""

    def __init__(self, message: str) -> None:
        super().__init__(message, Cause.STORAGE)


class DeniedError(UnreachableError):
    """The keys are wrong, or lack the right."""


class ConflictError(Exception):
    """A conditional write found another version of the key than the one that it was to replace."""


class Stat(NamedTuple):
    """What a listing tells of a key. `version` changes when the key is written."""

    size: int
    version: str


def _stat(entry: Mapping[str, Any]) -> Stat:
    return Stat(entry["size"], str(next((entry[name] for name in _VERSION_FIELDS if entry.get(name)), entry["size"])))


class ObjectStore:
    """A file system without conditional writes: each looks first, and so leaves a moment for another writer.

    A missing key is told from trouble, which raises `UnreachableError`. fsspec's `isfile` would say no to both.

    Attributes:
        name: The URL as the user gave it.
        conditional: Whether `put` is safe from other writers.
        moves: Counts the answered calls and the parts of files that have moved, as signs of progress.
        on_move: Is called at each, from any thread.
    """

    conditional = False

    def __init__(self, url: str, file_system: Any, root: str, name: str | None = None) -> None:
        self.url, self.name, self._fs, self._root = url, name or url, file_system, root.rstrip("/")
        self.moves = 0
        self.on_move: Callable[[], None] | None = None

    def _moved(self, *_: object, **__: object) -> None:
        self.moves += 1
        if on_move := self.on_move:
            on_move()

    def _path(self, key: str) -> str:
        return f"{self._root}/{key}" if key else self._root

    @contextmanager
    def _trying_to(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (ConflictError, UsageError, StoreError):
            raise
        except Exception as error:  # each library has errors of its own
            message = f"could not {verb} {self.url}: {without_keys(str(error)) or type(error).__name__}"
            if isinstance(error, PermissionError):
                raise DeniedError(f"{message} (the keys are wrong, or do not allow it)") from None
            raise UnreachableError(message) from None
        self._moved()

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Surrounds a read, and leaves the block in silence if the key is missing."""
        with self._trying_to("read"), suppress(FileNotFoundError, NotADirectoryError):
            yield

    def _counting_parts(self) -> Any:
        from fsspec.callbacks import Callback

        return Callback(hooks={"count": self._moved})

    # Reading.

    def check_trainable(self) -> None:
        """Refuses a store in which no run can be trained. The run's own folder need not exist."""
        if self.url.startswith("hf://") and not self.url.startswith("hf://buckets/"):
            raise UsageError(
                f"{self.url} is a repository, where each write is a commit and deleted checkpoints stay in the "
                "history; train in a folder or a bucket, and upload what `onward export` writes"
            )

    def is_file(self) -> bool:
        with self._reading():
            return bool(self._fs.info(self._root)["type"] == "file")
        return False

    def names(self) -> list[str]:
        """Lists what is directly below the URL. The name of a folder ends in a slash."""
        with self._reading():
            entries = [
                entry for entry in self._fs.ls(self._root, detail=True) if entry["name"].rstrip("/") != self._root
            ]
            names = ((entry["name"].rstrip("/").rpartition("/")[2], entry["type"]) for entry in entries)
            return [f"{name}/" if kind == "directory" else name for name, kind in names]
        return []

    def listing(self, folder: str = "") -> dict[str, Stat]:
        """Lists the keys in a folder, at any depth."""
        with self._reading():
            found = {path.removeprefix(self._root + "/"): stat for path, stat in self._find(self._path(folder))}
            return {key: stat for key, stat in found.items() if not {"", ".."} & set(key.split("/"))}
        return {}

    def _find(self, path: str) -> Iterator[tuple[str, Stat]]:
        found = self._fs.find(path, detail=True).items()
        return ((name, _stat(entry)) for name, entry in found if entry["type"] == "file" and name != path)

    def stat(self, key: str) -> Stat | None:
        with self._reading():
            return self._stat(self._path(key))
        return None

    def _stat(self, path: str) -> Stat:
        return _stat(self._fs.info(path))

    def version(self, key: str) -> str | None:
        """Gives the version that `put` needs, or None if there is no such key."""
        stat = self.stat(key)
        return stat.version if stat else None

    def read(self, key: str, start: int | None = None, end: int | None = None) -> bytes | None:
        with self._reading():
            return bytes(self._fs.cat_file(self._path(key), start=start, end=end))
        return None

    def open(self, key: str) -> BinaryIO:
        """Opens a key so that only the parts which are read are downloaded. One that does not exist is empty."""
        return io.BufferedReader(_Ranges(self, key), _PART // 4)

    def download(self, key: str, path: Path) -> bool:
        """Copies a key to a local file. Returns whether there is such a key."""
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)  # it may be a link to a file that checkpoints share
        with self._reading():
            try:
                self._get(self._path(key), path)
            except OSError as error:
                if error.errno in _NO_ROOM or error.filename == str(path):
                    raise storage_error("write", path, error) from error
                raise
            return True
        return False

    def _get(self, source: str, path: Path) -> None:
        self._fs.get_file(source, str(path), callback=self._counting_parts())

    # Writing.

    def put(self, key: str, source: Path | bytes, version: str | None) -> None:
        """Writes the key whole or not at all, if it still has that version. A file can only go to a new key."""
        with self._trying_to("write"):
            self._put(key, source, version)

    def overwrite(self, key: str, source: Path | bytes) -> None:
        """Writes the key whole or not at all, whatever is there."""
        while True:
            with suppress(ConflictError):
                return self.put(key, source, self.version(key))

    def _put(self, key: str, source: Path | bytes, version: str | None) -> None:
        folder, _, name = self._path(key).rpartition("/")
        self._fs.makedirs(folder, exist_ok=True)
        if not self._renames():
            self._require(key, version)
            self._write(self._path(key), source)
            return
        partial = f"{folder}/{PARTIAL}{secrets.token_hex(4)}-{name}"
        try:
            self._write(partial, source)
            self._rename(partial, key, version)
        except Exception:
            with suppress(Exception):
                self._fs.rm_file(partial)
            raise

    def _renames(self) -> bool:
        """Tells a file system from an object store, where a write is atomic, and `mv` copies by a glob pattern."""
        from fsspec import AbstractFileSystem

        return type(self._fs).mv is not AbstractFileSystem.mv and not self.url.startswith(("gs:", "gcs:"))

    def _require(self, key: str, version: str | None) -> None:
        if self.version(key) != version:
            raise ConflictError

    def _write(self, path: str, source: Path | bytes) -> None:
        if isinstance(source, bytes):
            self._fs.pipe_file(path, source)
        else:
            self._fs.put_file(str(source), path, callback=self._counting_parts())

    def _rename(self, partial: str, key: str, version: str | None) -> None:
        self._require(key, version)
        self._fs.mv(partial, self._path(key))

    def delete(self, keys: Iterable[str]) -> None:
        for key in keys:
            with self._trying_to("delete from"), suppress(FileNotFoundError):
                self._delete(self._path(key))

    def _delete(self, path: str) -> None:
        self._fs.rm_file(path)


class _Ranges(io.RawIOBase):
    """Reads a key as far as it went when it was opened. A file of s3fs's would fail once a log has grown."""

    def __init__(self, store: ObjectStore, key: str) -> None:
        stat = store.stat(key)
        self._store, self._key, self._size, self._position = store, key, stat.size if stat else 0, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        start, end = self._position, min(self._position + len(buffer), self._size)
        content = (self._store.read(self._key, start, end) or b"") if start < end else b""
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)


class FileStore(ObjectStore):
    """A `file://` URL. A lock around the look and the rename makes a write conditional."""

    conditional = True

    @cached_property
    def _lock(self) -> Lock:
        return Lock(self._path(LOCK))

    def _find(self, path: str) -> Iterator[tuple[str, Stat]]:
        """Raises for a folder that cannot be read, which fsspec would take for an empty one."""
        with suppress(FileNotFoundError), os.scandir(path) as entries:
            for entry in list(entries):
                with suppress(FileNotFoundError):
                    if entry.is_dir(follow_symlinks=False):
                        yield from self._find(entry.path)
                    elif entry.is_file():
                        yield entry.path, self._stat(entry.path)

    def _stat(self, path: str) -> Stat:
        stat = os.stat(path)
        return Stat(stat.st_size, f"{stat.st_ino}-{stat.st_mtime_ns}-{stat.st_size}")

    def _get(self, source: str, path: Path) -> None:
        self._write(str(path), Path(source))

    def _write(self, path: str, source: Path | bytes) -> None:
        with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as origin, open(path, "wb") as file:
            while part := origin.read(_PART):
                file.write(part)
                file.flush()
                os.fsync(file.fileno())  # or a slow drive would take all its time in one silent wait at the end
                self._moved()

    def _rename(self, partial: str, key: str, version: str | None) -> None:
        path = Path(self._path(key))
        with self._lock.held(timeout=10):
            self._require(key, version)
            os.replace(partial, path)
        for folder in path.parents[: key.count("/") + 1]:
            sync(folder)

    def _delete(self, path: str) -> None:
        os.unlink(path)
        if (folder := os.path.dirname(path)) != self._root:
            with suppress(OSError):  # unless it is empty
                os.rmdir(folder)


class S3Store(ObjectStore):
    """S3, or a store that speaks its protocol. A write is atomic there, and conditional on the key's ETag."""

    conditional = True

    def __init__(self, url: str, root: str) -> None:
        super().__init__(url, None, root)

    @contextmanager
    def _trying_to(self, verb: str) -> Iterator[None]:
        """Makes a new client after any trouble, since a client reads its keys only once."""
        import fsspec

        try:
            with super()._trying_to(verb):
                if self._fs is None:
                    variables = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
                    self._fs = _s3_file_system(os.getpid(), repr((variables, fsspec.config.conf)))
                yield
        except UnreachableError:
            self._fs = None
            _s3_file_system.cache_clear()
            raise

    def _call(self, method: str, **arguments: Any) -> Any:
        return self._fs.call_s3(method, Bucket=self._root.partition("/")[0], **arguments)

    def check_trainable(self) -> None:
        """Refuses a missing bucket, which some servers would make at the first write."""
        with self._reading():
            self._call("list_objects_v2", Prefix=f"{self._root}/".partition("/")[2], MaxKeys=1)
            return
        raise UsageError(f"there is no bucket {self._root.partition('/')[0]!r} for {self.url}; create it first")

    def _stat(self, path: str) -> Stat:
        head = self._call("head_object", Key=path.partition("/")[2])
        return Stat(head["ContentLength"], head["ETag"])

    def overwrite(self, key: str, source: Path | bytes) -> None:
        with self._trying_to("write"):
            self._write(self._path(key), source)

    def _put(self, key: str, source: Path | bytes, version: str | None) -> None:
        if self.conditional:
            try:
                return self._write(self._path(key), source, {"IfMatch": version} if version else {"IfNoneMatch": "*"})
            except OSError as error:
                code = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
                if code in ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey"):
                    raise ConflictError from None
                if code != "NotImplemented":
                    raise
                self.conditional = False
        self._require(key, version)
        return self._write(self._path(key), source)

    def _write(self, path: str, source: Path | bytes, condition: Mapping[str, str] | None = None) -> None:
        if isinstance(source, bytes):
            self._call("put_object", Key=path.partition("/")[2], Body=source, **(condition or {}))
        else:
            # Each part is copied under the GIL, which stops training, so they are small. S3 takes 10,000 at most.
            part, mode = max(_PART, source.stat().st_size // 9000), "create" if condition else "overwrite"
            self._fs.put_file(str(source), path, mode=mode, chunksize=part, callback=self._counting_parts())


def _file_system_for(url: str) -> Any:
    import fsspec

    # A listing that is kept would hide other writers, and fsspec's own cache would not notice new keys.
    return fsspec.core.url_to_fs(url, use_listings_cache=False, skip_instance_cache=True)


@lru_cache(maxsize=1)
def _s3_file_system(process: int, settings: str) -> Any:
    """Makes a client, which takes a third of a second. It is kept while it works, but does not survive a fork."""
    return _file_system_for("s3://")[0]


def _open_s3(protocol: str, root: str) -> S3Store:
    """Reads `runs//first` as `runs/first`, as some servers do, unless the server holds a run under the former."""
    literal, path = S3Store(f"{protocol}://{root}", root), posixpath.normpath(root)
    if path == root or INFO in literal.listing():
        return literal
    return S3Store(f"{protocol}://{path}", path)


def open_store(url: str) -> ObjectStore:
    """Picks the kind of store for a URL, and refuses one whose library is missing."""
    protocol, _, root = url.partition("://")
    if protocol in ("file", "local"):  # the rest is a path, whatever it holds
        root = Path(os.path.abspath(os.path.expanduser(root))).as_posix()
        return FileStore(f"file://{root}", _file_system_for("file://")[0], root, name=url.rstrip("/"))
    url = checked_url(url)
    if protocol in ("s3", "s3a"):
        require(f"the URL {url}", "s3fs", extra="s3")
        return _open_s3(protocol, root.rstrip("/"))
    try:
        return ObjectStore(url, *_file_system_for(url))
    except Exception as error:  # for a library that is missing, fsspec says what to install
        raise UsageError(f"cannot open {url}: {without_keys(str(error))}") from None
