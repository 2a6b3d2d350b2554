"""From the name that a user gives a run, be it a path or a URL, to its storage."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from onward.base.errors import OnwardError
from onward.runs.folder import RunFolder
from onward.runs.layout import CHECKPOINTS, INDEX, INFO, MANIFEST, TIMINGS, checkpoint_folder
from onward.runs.remote.bucket import Bucket
from onward.runs.remote.keys import LINES
from onward.runs.remote.mirror import cache_for
from onward.runs.remote.object_store import open_store
from onward.runs.storage import Disk
from onward.runs.stored_run import StoredRun
from onward.runs.url import is_url


def url_of(run: str | os.PathLike[str]) -> str | None:
    """Gives a run's URL, or None for an ordinary folder. A copy of a bucket's run gets one, as it has that layout."""
    name = os.fspath(run)
    if is_url(name):
        return name
    path = Path(name).expanduser().absolute()
    return f"file://{path}" if name and _has_layout_of_bucket(path) else None


def _has_layout_of_bucket(path: Path) -> bool:
    """Looks for the index, or else for the copy of the log that a checkpoint has only in a bucket."""
    if os.path.isfile(path / INDEX):
        return True
    with suppress(OSError, ValueError):
        newest = path / checkpoint_folder(max(Disk(path).steps()))
        return any(name.startswith(LINES) for name in os.listdir(newest))
    return False


def address_of(run: str | os.PathLike[str]) -> str:
    """Gives a run's absolute path or URL, which is the same however its name is spelled."""
    url = url_of(run)
    return Disk(run).address if url is None else open_store(url).url


def open_run(run: str | os.PathLike[str]) -> StoredRun:
    """Opens a run for reading."""
    url = url_of(run)
    return StoredRun(Disk(run) if url is None else Bucket(open_store(url)))


def folder_to_train_in(run: str | os.PathLike[str]) -> RunFolder:
    if (url := url_of(run)) is None:
        return RunFolder(Disk(run))
    bucket = open_store(url)
    return RunFolder(cache_for(bucket), bucket)


def run_of_checkpoint(path: str | os.PathLike[str]) -> tuple[str, int] | None:
    """Gives the run's URL and the step, if `path` names the folder of a checkpoint in a bucket."""
    named = re.fullmatch(rf"(.+)/{CHECKPOINTS}/step-(\d+)/?", os.fspath(path))
    url = named and url_of(named[1])
    return (url, int(named[2])) if named and url else None


def is_checkpoint(path: str | os.PathLike[str]) -> bool:
    return run_of_checkpoint(path) is not None or (Path(path).expanduser() / MANIFEST).is_file()


def run_around(checkpoint: Path) -> StoredRun | None:
    """Opens the run that a checkpoint's folder lies in, unless it was copied out of it."""
    folder = checkpoint.parent.parent
    return StoredRun(Disk(folder)) if (folder / INFO).is_file() else None


def runs_below(place: str, depth: int) -> Iterator[str]:
    """Finds the runs at a path or a URL, down to `depth` levels. A place that cannot be listed is yielded too."""
    try:
        names, folders = _listing_at_url(place) if is_url(place) else _listing_on_disk(place)
    except (OSError, OnwardError):
        yield place  # whoever opens it learns the reason
        return
    if INFO in names or TIMINGS in names:
        yield place
    elif depth:
        for name in folders:
            if not name.startswith(".") and name != "lost+found":
                yield from runs_below(f"{place}/{name}" if is_url(place) else os.path.join(place, name), depth - 1)


def _listing_on_disk(path: str) -> tuple[list[str], list[str]]:
    """Lists all names, and the folders. Links come last, so that a run goes by its own name and not by `latest`."""
    with os.scandir(path) as listing:
        entries = sorted(listing, key=lambda entry: (entry.is_symlink(), numbers_by_value(entry.name)))
    return [entry.name for entry in entries], [entry.name for entry in entries if os.path.isdir(entry)]


def _listing_at_url(url: str) -> tuple[list[str], list[str]]:
    names = open_store(url).names()
    return names, sorted((name[:-1] for name in names if name.endswith("/")), key=numbers_by_value)


def numbers_by_value(name: str) -> str:
    """Gives a key that sorts `run-2` before `run-10`, and `0.05` before `0.1`."""
    return re.sub(r"([0-9]+)(\.[0-9]+)?", lambda number: number[1].zfill(20) + (number[2] or ""), name)
