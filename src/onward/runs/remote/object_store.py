"""The few operations that a mirror needs, on any file system of fsspec's. Keys are paths below the URL."""

import os
import secrets
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

from onward.base.errors import Cause, StoreError, UsageError
from onward.extras import require
from onward.runs.atomic import sync
from onward.runs.layout import INFO, LOCK, PARTIAL
from onward.runs.url import checked_url, without_keys


class UnreachableError(StoreError):
    """A bucket did not answer, or refused. That says nothing of what it holds."""

    def __init__(self, message: str) -> None:
        super().__init__(message, Cause.STORAGE)


class ConflictError(Exception):
    """A conditional write found another version of the key than the one that it was to replace."""


class ObjectStore:
    """A file system without conditional writes: each looks first, and so leaves a moment for another writer.

    A missing key is told from trouble, which raises `UnreachableError`. fsspec's `isfile` would say no to both.

    Attributes:
        name: The URL as the user gave it.
        conditional: Whether `create` and `replace` are safe from other writers.
    """

    conditional = False

    def __init__(self, url: str, file_system: Any, root: str, name: str | None = None) -> None:
        self.url, self.name, self._fs, self._root = url, name or url, file_system, root.rstrip("/")

    def _path(self, key: str) -> str:
        return f"{self._root}/{key}" if key else self._root

    @contextmanager
    def _trying_to(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (ConflictError, UsageError, UnreachableError):
            raise
        except Exception as error:  # each library has errors of its own
            _s3_file_system.cache_clear()  # so that a second try in a notebook reads the keys again
            reason = without_keys(str(error)) or type(error).__name__
            if isinstance(error, PermissionError):
                reason += " (the keys are wrong, or do not allow it)"
            raise UnreachableError(f"could not {verb} {self.url}: {reason}") from None

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Surrounds a read, and leaves the block in silence if the key is missing."""
        with self._trying_to("read"), suppress(FileNotFoundError, NotADirectoryError):
            yield

    def check_exists(self) -> None:
        """Refuses a store that is not there. The run's own folder need not be."""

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

    def sizes(self) -> dict[str, int]:
        """Gives the sizes of all files, at any depth."""
        with self._reading():
            found = self._fs.find(self._root, detail=True).items()
            files = {
                path.removeprefix(self._root + "/"): entry["size"] for path, entry in found if entry["type"] == "file"
            }
            return {key: size for key, size in files.items() if not {"", ".."} & set(key.split("/"))}
        return {}

    def read(self, key: str) -> bytes | None:
        with self._reading():
            return bytes(self._fs.cat_file(self._path(key)))
        return None

    def open(self, key: str) -> BinaryIO | None:
        """Opens a key so that only the parts which are read are downloaded."""
        with self._reading():
            file: BinaryIO = self._fs.open(self._path(key), "rb", block_size=2**22)
            return file
        return None

    def download(self, key: str, path: Path) -> bool:
        """Returns whether there is such a key."""
        with self._reading():
            path.parent.mkdir(parents=True, exist_ok=True)
            self._fs.get_file(self._path(key), str(path))
            return True
        return False

    def version(self, key: str) -> str | None:
        """Gives the version that `replace` needs, or None if there is no such key."""
        with self._reading():
            return str(self._fs.ukey(self._path(key)))
        return None

    def create(self, key: str, source: Path) -> None:
        """Uploads a file of any size, unless the key exists."""
        self._write(key, source, None)

    def replace(self, key: str, content: bytes, version: str | None) -> None:
        """Writes the key whole or not at all, if it still has that version."""
        self._write(key, content, version)

    def overwrite(self, key: str, source: Path) -> None:
        """Uploads a file of any size, whatever is there."""
        self._write(key, source, self.version(key))

    def _write(self, key: str, source: Path | bytes, version: str | None) -> None:
        folder, _, name = self._path(key).rpartition("/")
        partial = f"{folder}/{PARTIAL}{secrets.token_hex(4)}-{name}"
        with self._trying_to("write"):
            self._fs.makedirs(folder, exist_ok=True)
            try:
                if isinstance(source, bytes):
                    self._fs.pipe_file(partial, source)
                else:
                    self._fs.put_file(str(source), partial)
                self._rename(partial, key, version)
            except Exception:
                with suppress(Exception):
                    self._fs.rm_file(partial)
                raise

    def _rename(self, partial: str, key: str, version: str | None) -> None:
        if self.version(key) != version:
            raise ConflictError
        self._fs.mv(partial, self._path(key))

    def delete(self, keys: Collection[str]) -> None:
        with self._trying_to("delete from"):
            for key in keys:
                with suppress(FileNotFoundError):
                    self._fs.rm_file(self._path(key))


class FileStore(ObjectStore):
    """A `file://` URL. A lock around the look and the rename makes a write conditional."""

    conditional = True

    def version(self, key: str) -> str | None:
        with self._reading():
            stat = os.stat(self._path(key))
            return f"{stat.st_ino}-{stat.st_mtime_ns}-{stat.st_size}"
        return None

    def _rename(self, partial: str, key: str, version: str | None) -> None:
        import filelock  # it takes as long to import as the rest of onward

        path = Path(self._path(key))
        sync(Path(partial))
        with filelock.FileLock(self._path(LOCK), timeout=10):
            if self.version(key) != version:
                raise ConflictError
            os.replace(partial, path)
        for folder in path.parents[: key.count("/") + 1]:
            sync(folder)

    def delete(self, keys: Collection[str]) -> None:
        super().delete(keys)
        for folder in {key.rpartition("/")[0] for key in keys}:
            with suppress(OSError):  # unless it is empty
                os.rmdir(self._path(folder))


class S3Store(ObjectStore):
    """S3, or a store that speaks its protocol. A write is atomic there, and conditional on the key's ETag."""

    conditional = True

    def _call(self, method: str, **arguments: Any) -> Any:
        return self._fs.call_s3(method, Bucket=self._root.partition("/")[0], **arguments)

    def _key(self, key: str) -> str:
        return self._path(key).partition("/")[2]

    def check_exists(self) -> None:
        """Refuses a missing bucket, which some servers would make at the first write."""
        with self._reading():
            self._call("list_objects_v2", Prefix=self._key(INFO), MaxKeys=1)
            return
        raise UsageError(f"there is no bucket {self._root.partition('/')[0]!r} for {self.url}; create it first")

    def version(self, key: str) -> str | None:
        with self._reading():
            return str(self._call("head_object", Key=self._key(key))["ETag"])
        return None

    def overwrite(self, key: str, source: Path) -> None:
        with self._trying_to("write"):
            self._put(key, source, {})

    def _write(self, key: str, source: Path | bytes, version: str | None) -> None:
        with self._trying_to("write"):
            if self.conditional:
                try:
                    return self._put(key, source, {"IfMatch": version} if version else {"IfNoneMatch": "*"})
                except OSError as error:
                    code = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
                    if code in ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey"):
                        raise ConflictError from None
                    if code != "NotImplemented":
                        raise
                    self.conditional = False
            if self.version(key) != version:
                raise ConflictError
            return self._put(key, source, {})

    def _put(self, key: str, source: Path | bytes, condition: dict[str, str]) -> None:
        if isinstance(source, bytes):
            self._call("put_object", Key=self._key(key), Body=source, **condition)
        else:
            # Each part is copied under the GIL, which stops training, so they are small. S3 takes 10,000 at most.
            part = max(2**24, source.stat().st_size // 9000)
            self._fs.put_file(str(source), self._path(key), mode="create" if condition else "overwrite", chunksize=part)


def _file_system_for(url: str) -> Any:
    import fsspec

    # A listing that is kept would hide other writers, and fsspec's own cache would not notice new keys.
    return fsspec.core.url_to_fs(url, use_listings_cache=False, skip_instance_cache=True)


@lru_cache(maxsize=1)
def _s3_file_system(process: int, settings: str) -> Any:
    """Makes a client, which takes a third of a second. It is kept while it works, but does not survive a fork."""
    return _file_system_for("s3://")[0]


def open_store(url: str) -> ObjectStore:
    """Picks the kind of store for a URL, and refuses one whose library is missing. It makes no call yet."""
    import fsspec

    url = checked_url(url)
    protocol, _, root = url.partition("://")
    try:
        if protocol in ("s3", "s3a"):
            require(f"the URL {url}", "s3fs", extra="s3")
            variables = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
            return S3Store(url, _s3_file_system(os.getpid(), repr((variables, fsspec.config.conf))), root)
        file_system, root = _file_system_for(url)
    except UsageError:
        raise
    except Exception as error:  # for a library that is missing, fsspec says what to install
        raise UsageError(f"cannot open {url}: {without_keys(str(error))}") from None
    if protocol in ("file", "local"):
        return FileStore(f"file://{root}", file_system, root, name=url)
    return ObjectStore(url, file_system, root)
