"""From the name that a user gives a run, be it a path or a URL, to its folder."""

import os
import re
from pathlib import Path

from onward.base.errors import UsageError
from onward.store.files import INFO
from onward.store.folder import RunFolder
from onward.store.remote.bucket import open_bucket
from onward.store.remote.index import INDEX
from onward.store.remote.reader import RemoteFolder
from onward.store.url import is_url


def url_of(run: str | os.PathLike[str]) -> str | None:
    """None for an ordinary folder. A copy of a bucket's run is not one, since only its index says what is whole."""
    name = os.fspath(run)
    if is_url(name):
        if os.path.isfile(os.path.join(name, INFO)):  # onward 0.1 took a URL for a path
            raise UsageError(f"{name} is a URL; for the local run of that name, write {os.path.abspath(name)}")
        return name
    path = Path(name).expanduser().absolute()
    return f"file://{path}" if name and os.path.isfile(path / INDEX) else None


def address_of(run: str | os.PathLike[str]) -> str:
    """The same for any two ways to spell a run's name."""
    url = url_of(run)
    return RunFolder(run).address if url is None else open_bucket(url).url


def open_run(run: str | os.PathLike[str]) -> RunFolder:
    """For reading."""
    url = url_of(run)
    return RunFolder(run) if url is None else RemoteFolder(url)


def folder_to_train_in(run: str | os.PathLike[str]) -> RunFolder:
    if (url := url_of(run)) is None:
        return RunFolder(run)
    from onward.store.remote.folder import MirroredFolder  # it imports torch

    return MirroredFolder(url)


def run_of_checkpoint(path: str | os.PathLike[str]) -> tuple[str, int] | None:
    """The run's URL and the step, if `path` names the folder of a checkpoint in a bucket."""
    named = re.fullmatch(r"(.+)/checkpoints/step-(\d+)/?", os.fspath(path))
    url = named and url_of(named[1])
    return (url, int(named[2])) if named and url else None
