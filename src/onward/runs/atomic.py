"""Files that appear whole or not at all."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from onward.base.errors import storage_error
from onward.runs.layout import PARTIAL


def sync(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    if path.is_dir():
        with suppress(OSError):  # Windows and some network file systems cannot do this for a folder
            _sync(path, os.O_RDONLY)
    else:
        _sync(path, os.O_RDWR)


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def writing(path: object) -> Iterator[None]:
    """Reports a failed write with the system's reason."""
    try:
        yield
    except OSError as error:
        raise storage_error("write", path, error) from error


def commit(partial: Path, path: Path) -> None:
    """Renames a finished file or folder to `path`, in place of what is there, and waits until that is on the disk.

    The files inside a folder must be synced already, since other machines may have written them.
    """
    sync(partial)
    replaced = withdraw(path) if partial.is_dir() and path.exists() else None  # no rename replaces a full folder
    partial.replace(path)
    sync(path.parent)
    if replaced:
        shutil.rmtree(replaced, ignore_errors=True)


def withdraw(path: Path) -> Path:
    """Gives a folder a partial name, so that a kill while it is deleted cannot leave half of it under its own."""
    return path.rename(path.with_name(f"{PARTIAL}old-{os.getpid()}-{path.name}"))


def remove_partials(folder: Path) -> None:
    """Removes what a kill has left half written in this folder. A prediction may be at work beside its lock."""
    names = {path.name for path in folder.glob(PARTIAL + "*")}
    for name in names:
        if name.endswith(".lock") or f"{name}.lock" in names:
            continue
        shutil.rmtree(folder / name, ignore_errors=True)
        with suppress(OSError):
            (folder / name).unlink()


@contextmanager
def atomically(path: Path, commit: Callable[[Path, Path], None] = commit) -> Iterator[Path]:
    """Gives a path to write to, which takes the place of `path` if the block succeeds."""
    partial = path.with_name(PARTIAL + path.name)
    try:
        yield partial
        with writing(path):
            commit(partial, path)
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def staged(path: Path, commit: Callable[[Path, Path], None] = commit) -> Iterator[Path]:
    """Gives a path in a scratch folder for a file or a folder, which takes the place of `path` if the block succeeds.

    What the block writes beside it arrives first: ONNX puts large weights into a second file, named after the model's.
    """
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=path.parent) as scratch:
            yield Path(scratch, path.name)
            for partial in sorted(Path(scratch).iterdir(), key=lambda entry: entry.name == path.name):
                commit(partial, path.with_name(partial.name))


def encoded_text(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def write_text(path: Path, text: str) -> None:
    write_bytes(path, encoded_text(text))


def write_bytes(path: Path, content: bytes) -> None:
    with writing(path), atomically(path) as partial:
        partial.write_bytes(content)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
