"""What a cache knows of its bucket, so that nothing is downloaded or uploaded twice."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from onward.runs.atomic import write_text
from onward.runs.formats import MALFORMED

_OWNER = "/"  # no key begins so


def stamp_of(path: Path) -> str | None:
    """Gives a file's size and time, or None if there is no such file."""
    try:
        stat = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return f"{stat.st_size}-{stat.st_mtime_ns}"


class Ledger:
    """Notes what a version of a key holds: the checksum of a checkpoint's file, or the stamp of any other's local copy.

    It is a file that only grows during a start. To lose it costs transfers, and no data.
    """

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self._entries: dict[str, tuple[str, str]] = {}
        with suppress(OSError):
            for line in path.read_bytes().splitlines() if path else ():
                with suppress(*MALFORMED):
                    key, version, content = json.loads(line)
                    self._entries[key] = version, content

    def note(self, key: str, version: str, content: str) -> None:
        if self._entries.get(key) != (version, content):
            self._entries[key] = version, content
            if self._path is not None:
                with suppress(OSError), self._path.open("a") as file:
                    file.write(json.dumps([key, version, content]) + "\n")

    def content(self, key: str, version: str | None = None) -> str | None:
        """Gives what the key held when it was last met; with a version, only if it had that one."""
        noted, content = self._entries.get(key, (None, None))
        return content if version in (None, noted) else None

    def add_owner(self, owner: str) -> None:
        """Notes a start of which the cache has all that the bucket had."""
        self.note(_OWNER + owner, "", "")

    def knows_owner(self, owner: str) -> bool:
        return _OWNER + owner in self._entries

    def keep_only(self, exists: Callable[[str], object], *, owners: bool) -> None:
        """Forgets the keys that are gone, and without `owners` all starts."""
        entries = self._entries.items()
        self._entries = {key: entry for key, entry in entries if (owners if key.startswith(_OWNER) else exists(key))}
        if self._path is not None:
            write_text(self._path, "".join(json.dumps([key, *entry]) + "\n" for key, entry in self._entries.items()))
