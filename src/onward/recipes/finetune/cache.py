"""Keeps tokens on disk, in a file for each key: the tokens, their entries, notes as JSON, and a footer."""

import json
import mmap
import os
import shutil
import struct
import tempfile
import zlib
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from filelock import FileLock, Timeout

from onward import StoreError
from onward.extras import cache_folder
from onward.recipes.finetune.examples import ENTRY, Example, Examples

MOST_BYTES = 20 * 2**30  # beyond this, the files that were used longest ago are deleted
_SIZES, _CHECKSUM = struct.Struct("<3Q"), struct.Struct("<I")  # the footer
_ENTRY = struct.Struct("<qQqIiI")
_BLOCK = 2**20

Notes = dict[str, Any]


def cached(key: str, make: Callable[[Notes], Iterable[Example]]) -> tuple[Examples, Notes]:
    """Maps the examples of a key. If there are none, `make` yields them, and fills in the notes that it is given.

    A file gets its name only once it is whole. The lock merely lets processes wait for the one that does the work.
    """
    path = cache_folder() / "tokens" / f"{key}.tokens"
    if found := _opened(path):
        return found
    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.with_suffix(".lock")))
            if found := _opened(path):
                return found
            handle, partial = tempfile.mkstemp(".partial", f"{key}.", path.parent)
            stack.callback(Path(partial).unlink, missing_ok=True)
            file: IO[bytes] = stack.enter_context(open(handle, "w+b"))
        except OSError:  # as where the home folder is read-only: the tokens then last as long as the process
            partial, file = "", stack.enter_context(tempfile.TemporaryFile())
        try:
            _write(file, make)
        except OSError as error:
            where = path.parent if partial else tempfile.gettempdir()
            raise StoreError(f"cannot write tokens to {where}: {error}; set ONWARD_CACHE to another folder") from None
        if partial:
            with suppress(OSError):
                os.replace(partial, path)
                _make_room(path)
        return _mapped(file)


def _write(file: IO[bytes], make: Callable[[Notes], Iterable[Example]]) -> None:
    notes: Notes = {}
    count = 0
    with tempfile.SpooledTemporaryFile(_BLOCK) as entries:
        for example in make(notes):
            entry, tokens = example.stored(count)
            entries.write(_ENTRY.pack(*entry))
            file.write(tokens.astype("<i4", copy=False).data)
            count += len(tokens)
        rows, text = entries.tell() // _ENTRY.size, json.dumps(notes).encode()
        entries.seek(0)
        shutil.copyfileobj(entries, file)
    file.write(text + _SIZES.pack(count, rows, len(text)))
    file.write(_CHECKSUM.pack(_checksum(file, file.tell())))
    file.flush()


def _checksum(file: IO[bytes], size: int) -> int:
    file.seek(0)
    checksum = 0
    for start in range(0, size, _BLOCK):
        checksum = zlib.crc32(file.read(min(_BLOCK, size - start)), checksum)
    return checksum


def _opened(path: Path) -> tuple[Examples, Notes] | None:
    """Gives None for a file that is missing or damaged, as by a machine that went down before it was on disk."""
    with suppress(OSError), path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size - _CHECKSUM.size
        if size > _SIZES.size and _CHECKSUM.pack(_checksum(file, size)) == file.read():
            with suppress(OSError):
                os.utime(path)
            return _mapped(file)
    return None


def _mapped(file: IO[bytes]) -> tuple[Examples, Notes]:
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    end = len(mapping) - _SIZES.size - _CHECKSUM.size
    count, rows, noted = _SIZES.unpack_from(mapping, end)
    tokens, entries = np.frombuffer(mapping, "<i4", count), np.frombuffer(mapping, ENTRY, rows, 4 * count)
    examples = Examples(tokens, entries, np.arange(rows, dtype=np.int32), mapping=mapping)
    return examples, json.loads(mapping[end - noted : end])


def _make_room(newest: Path) -> None:
    """Deletes what killed writers have left, and the oldest files. A run that has one mapped keeps its content."""
    for partial in newest.parent.glob("*.partial"):
        lock = partial.with_name(f"{partial.name.partition('.')[0]}.lock")
        with suppress(Timeout), ExitStack() as stack:
            if lock.stem != newest.stem:  # whose lock is ours
                stack.enter_context(FileLock(lock, blocking=False))
            partial.unlink(missing_ok=True)
    stats = {path: path.stat() for path in newest.parent.glob("*.tokens")}
    total = sum(stat.st_size for stat in stats.values())
    for path in sorted(stats.keys() - {newest}, key=lambda path: stats[path].st_mtime_ns):
        if total > MOST_BYTES:
            total -= stats[path].st_size
            path.unlink(missing_ok=True)
            path.with_suffix(".lock").unlink(missing_ok=True)
