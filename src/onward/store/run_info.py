"""run.json: how a run stands, and what it began with."""

import json
import re
import threading
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

from onward.store.files import INFO, strict, to_json
from onward.store.folder import Folder
from onward.store.rebuilt_info import FORKED_FROM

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
        self._mutex = threading.RLock()  # the watchdog writes too

    def begin(self, facts: Mapping[str, Any]) -> None:
        """Marks the run as running, with the facts of this start. An earlier end no longer stands."""
        before, settings = self.before, facts["settings"]
        if not _config_in(settings):  # a start that is given no config leaves the stored one standing
            settings = _config_in(before.get("settings", {})) | settings
        kept = {name: before[name] for name in _FROM_THE_FIRST_START if before.get(name) and FORKED_FROM not in facts}
        if FORKED_FROM in before:
            facts = {FORKED_FROM: before[FORKED_FROM], **facts}
        # An attempt that was killed before its first checkpoint may have opened the run in a tracker.
        earlier = before or (self._folder.read_info() if self._folder.read(INFO) else None)
        kept["id"] = run_id(earlier) if earlier else uuid.uuid4().hex
        self.now = {"status": "running", "reason": None, "result": None, **facts, "settings": settings, **kept}
        self._folder.write_info(self.now)
        if self._folder.path is not None:
            _remove_tables(self._folder.path, (before.get("result") or {}).get("tables", []))

    def record(self, status: str, reason: str | None, **more: Any) -> None:
        with self._mutex:
            self.now |= {"status": status, "reason": reason, **more}
            self._folder.write_info(self.now)

    def note_stall(self, reason: str | None) -> None:
        """A run that is running has a reason only while it has stalled."""
        with self._mutex:
            if self.now["status"] == "running":
                self.record("running", reason)

    def description(self) -> dict[str, Any]:
        """Returns the run as `Writer.onward_describe` gets it."""
        info, path = json.loads(to_json(self.now)), self._folder.path
        settings, origin = info.pop("settings"), info.get(FORKED_FROM)
        config = _config_in(settings)
        others = {name: value for name, value in settings.items() if name not in config}
        return {
            "id": run_id(self.now),
            "name": PurePath(self.name).name or (path.name if path else self.name),
            "folder": path,
            "status": info["status"],
            "config": {name.removeprefix("config."): value for name, value in config.items()},
            "settings": {"until": info.get("until")} | others,
            "parent": origin and {"id": origin["id"], "name": PurePath(origin["run"]).name, "step": origin["step"]},
            "info": info,
        }

    def outcome(self) -> dict[str, Any]:
        """Returns how `fit` has ended. A run that is still marked as running has failed before its first step."""
        status = "failed" if self.now["status"] == "running" else self.now["status"]
        return {"status": status, "reason": self.now["reason"], "result": strict(self.now["result"])}


def run_id(info: Mapping[str, Any]) -> str:
    """Names a run wherever it is moved. A run of onward 0.1 has none stored, and gets one from what it has."""
    if isinstance(stored := info.get("id"), str) and re.fullmatch("[0-9a-f]{32}", stored):
        return stored
    return uuid.uuid5(uuid.NAMESPACE_OID, ascii([info.get("started"), info.get("settings")])).hex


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
