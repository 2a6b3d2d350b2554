"""Lists the recordings and tables on disk."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from onward import UsageError

# The last four cannot be decoded. They are listed so that they are reported, rather than passed over.
SUFFIXES = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".m4a", ".aac", ".wma", ".webm")

FOLD_FOLDER = re.compile(r"^fold[\W_]?\d+$", re.IGNORECASE)
# The name of a folder that says what it holds, and so is hardly the name of a class.
AUDIO_FOLDER = re.compile(rf"(?<![a-z])(audio|wav|clip|recording)s?(?![a-z])|{FOLD_FOLDER.pattern}", re.IGNORECASE)


def subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("[!.]*") if os.path.isdir(path))


def tables_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("[!.]*.[ct]sv"))


def recordings_in(folder: Path) -> list[str]:
    """The relative path of every recording at any depth, sorted."""
    return sorted(_recordings(os.fspath(folder), "", frozenset()))


def _recordings(folder: str, prefix: str, above: frozenset[str]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in above:  # a link back up
        return
    try:
        entries = list(os.scandir(folder))
    except OSError as error:
        raise UsageError(f"cannot read {folder}: {error.strerror}") from None
    for entry in entries:
        if entry.name.startswith(".") or entry.name == "__MACOSX":
            continue
        if entry.is_dir():
            yield from _recordings(entry.path, f"{prefix}{entry.name}/", above | {real})
        elif entry.name.lower().endswith(SUFFIXES):
            yield prefix + entry.name
