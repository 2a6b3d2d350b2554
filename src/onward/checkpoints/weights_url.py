"""Weights at a URL that is not a run's: a file, a folder of `save_pretrained`, or a checkpoint on its own."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from onward.checkpoints.pretrained import main_file
from onward.runs.layout import INFO, MANIFEST
from onward.runs.locate import run_of_checkpoint
from onward.runs.remote.bucket import Scratch
from onward.runs.remote.object_store import DeniedError, open_store
from onward.runs.url import is_url, refuse_url


@contextmanager
def downloaded(source: str | os.PathLike[str]) -> Iterator[str | os.PathLike[str]]:
    """Gives the path of a temporary copy. A local path stays as it is, and so does a run, which is read piecemeal."""
    if not is_url(source):
        refuse_url(os.fspath(source))
        yield source
        return
    bucket = open_store(os.fspath(source))
    is_run = run_of_checkpoint(source) is not None
    with suppress(DeniedError):  # the answer for any missing key, to one who may not list
        is_run = is_run or bucket.stat(INFO) is not None
    if is_run:
        yield source
        return
    scratch = Scratch()
    path = scratch.path / Path(bucket.url).name
    if bucket.is_file():
        bucket.download("", path)
    elif names := _files_of_weights(bucket.names()):
        for name in names:
            bucket.download(name, path / name)
    yield path if path.exists() else source


def _files_of_weights(names: list[str]) -> list[str]:
    main = main_file(names)
    if main is None and MANIFEST not in names:
        return []
    return [name for name in names if name.endswith((".json", ".bin" if ".bin" in (main or "") else ".safetensors"))]
