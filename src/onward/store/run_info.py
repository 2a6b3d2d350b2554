"""run.json: how a run stands, and what it began with."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from onward.store.folder import Folder

_FROM_THE_FIRST_START = ("started", "parameters", "data")


class RunInfo:
    """Keeps run.json.

    Attributes:
        name: The run folder, as the user named it.
        before: The content that this start found; empty for a new run.
        now: The content as it was last written.
    """

    def __init__(self, folder: Folder, name: str, before: Mapping[str, Any]) -> None:
        self._folder, self.name, self.before = folder, name, before
        self.now = dict(before)

    def begin(self, facts: Mapping[str, Any]) -> None:
        """Marks the run as running, with the facts of this start. An earlier end no longer stands."""
        before, settings = self.before, facts["settings"]
        if not _config_in(settings):  # a start that is given no config leaves the stored one standing
            settings = _config_in(before.get("settings", {})) | settings
        kept = {name: before[name] for name in _FROM_THE_FIRST_START if before.get(name)}
        self.now = {"status": "running", "reason": None, "result": None, **facts, "settings": settings, **kept}
        self._folder.write_info(self.now)
        if self._folder.path is not None:
            _remove_tables(self._folder.path, (before.get("result") or {}).get("tables", []))

    def record(self, status: str, reason: str | None, **more: Any) -> None:
        self.now |= {"status": status, "reason": reason, **more}
        self._folder.write_info(self.now)


def _config_in(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name.startswith("config.")}


def _remove_tables(folder: Path, names: list[str]) -> None:
    """Those of an end that no longer stands. What the user has put beside them stays."""
    tables = (folder / "test").resolve()
    for path in ((folder / name).resolve() for name in names):
        with suppress(OSError):
            if path.is_relative_to(tables):
                path.unlink()
            while (path := path.parent).is_relative_to(tables):
                path.rmdir()
