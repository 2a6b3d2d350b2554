"""Finds the recordings that a table names, where a published data set keeps them."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path, PurePosixPath

from onward import UsageError
from onward.recipes.audio.clips import Clip
from onward.recipes.audio.files import AUDIO_FOLDER, SUFFIXES, recordings_in, subfolders

Finder = Callable[[str], list[str]]  # from a path as listed to the files that it may mean

_PROBES = 20  # the rows by which a place is judged


def locate(clips: Sequence[Clip], table: Path, audio_dir: Path | None, *, only_there: bool) -> None:
    """Points the clips to the first place that holds any of them. With `only_there`, an `audio_dir` must hold them."""
    must_be_there = audio_dir is not None and only_there
    if not clips or (not must_be_there and any(os.path.isfile(clip.path) for clip in clips)):
        return
    probes = [clip.name for clip in clips[:: len(clips) // _PROBES + 1]]
    for find in _places(table, audio_dir):
        if any(map(find, probes)):
            for clip in clips:
                # What audio_dir lacks is reported as missing, also if it lies beside the table.
                missing = os.path.join(audio_dir, clip.name) if audio_dir and only_there else clip.path
                clip.path = _choose(find(clip.name), clip, table) or missing
            return
        if must_be_there:
            raise UsageError(f"audio_dir {audio_dir} holds none of the recordings of {table}, such as {probes[0]}")


def _places(table: Path, audio_dir: Path | None) -> Iterator[Finder]:
    if audio_dir is not None:
        yield _anywhere_in([Path(os.path.abspath(audio_dir))])
    own = Path(os.path.abspath(table.parent))
    for root in (own, own.parent):
        yield partial(_relative_to, root)
        yield _anywhere_in([folder for folder in subfolders(root) if AUDIO_FOLDER.search(folder.name)])


def _relative_to(root: Path, name: str) -> list[str]:
    return [path for suffix in ("", *SUFFIXES) if os.path.isfile(path := os.path.join(root, name + suffix))]


def _anywhere_in(folders: Sequence[Path]) -> Finder:
    """A listed path must be the end of a file's path, or end in the file's path within its folder."""
    by_name: defaultdict[str, list[tuple[str, str]]] = defaultdict(list)
    for folder in folders:
        for inner in recordings_in(folder):
            for spelling in (inner, inner.rpartition(".")[0]):
                by_name[spelling.rpartition("/")[2]].append((f"/{spelling}", os.path.join(folder, inner)))

    def find(name: str) -> list[str]:
        listed = f"/{PurePosixPath(name)}"
        candidates = by_name.get(listed.rpartition("/")[2], [])
        return [path for inner, path in candidates if inner.endswith(listed) or listed.endswith(inner)]

    return find


def _choose(paths: list[str], clip: Clip, table: Path) -> str | None:
    """Chooses among the files of one name: dev.csv means the one in dev_audio/."""
    if len(paths) < 2:
        return paths[0] if paths else None
    shared = os.path.commonpath(paths)
    named = [path for path in paths if table.stem in re.split(r"[\W_]+", os.path.dirname(path).removeprefix(shared))]
    if len(named) != 1:
        first, second = sorted(paths)[:2]
        raise UsageError(
            f"in {table}, {clip} could be {first} or {second}; set audio_dir to the right folder, or list whole paths"
        )
    return named[0]
