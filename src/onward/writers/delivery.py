"""Runs a prediction writer so that its file appears whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from onward.base.errors import StoreError, UsageError
from onward.runs.atomic import atomically, writing
from onward.runs.layout import PARTIAL
from onward.writers.predictions import Batches, PredictionWriter


def checked(writer: PredictionWriter) -> PredictionWriter:
    if isinstance(writer, type) or not callable(writer):
        raise UsageError(f"a writer is a function of (path, batches) or an instance like ClassTable(), not {writer!r}")
    return writer


def destination(out: str | os.PathLike[str], source: object) -> Path:
    path = Path(out).expanduser().resolve()  # through a link, to the file that it names
    if path.exists() and not path.is_file():
        raise UsageError(f"{os.fspath(out)} is not a plain file; give the name of the file to write the predictions to")
    if isinstance(source, str | os.PathLike) and Path(source).expanduser().resolve() == path:
        raise UsageError(f"the predictions would replace their own input, {os.fspath(source)}; name another file")
    return path


def deliver(writer: PredictionWriter, path: Path, batches: Batches) -> None:
    failures: list[Exception] = []

    def watched() -> Iterator[tuple[list[Any], Any]]:
        try:
            yield from batches
        except Exception as error:
            failures.append(error)
            raise

    with _alone(path), atomically(path) as partial:
        stream = watched()
        try:
            with writing(path):
                partial.unlink(missing_ok=True)  # what a kill has left, for a writer that appends
                writer(partial, stream)
        except Exception:
            if not failures:
                raise
        if failures:  # an input that cannot be read is no failed write, and no writer may swallow it
            raise failures[0]
        if next(stream, None) is not None or not partial.is_file():
            raise UsageError("the writer must read all batches, and write to the path that it is given")


@contextmanager
def _alone(path: Path) -> Iterator[None]:
    """Locks the destination, since two writers would share the partial file and deliver a blend."""
    lock = filelock.FileLock(path.with_name(f"{PARTIAL}{path.name}.lock"), timeout=0)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise StoreError(f"another prediction is being written to {path}; wait, or name another file") from None
    try:
        yield
    finally:
        with suppress(OSError):
            os.unlink(lock.lock_file)
        lock.release()
