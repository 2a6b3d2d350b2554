"""Rebuilds a lost or damaged run.json from the newest checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from onward.base.errors import StoreError
from onward.store.files import FORMAT

if TYPE_CHECKING:
    from onward.store.checkpoint_store import CheckpointStore

FORKED_FROM = "forked_from"  # in run.json: the parent's `run`, `id` and `step`; once it has begun, the `changes`
_REQUIRED = {"status": str, "seed": int, "until": str, "horizon": str}
_REQUIRED |= dict.fromkeys(("settings", "data", "versions", "hardware"), dict)
_RESULT = {"step", "epoch", "best", "test"}


class DamagedInfoError(StoreError):
    """A folder has checkpoints, but no run.json that can be used."""

    def __init__(self, damage: str) -> None:
        super().__init__(f"{damage}; start the run again, which rebuilds that file from its checkpoints")
        self.damage = damage


def malformed_key(info: Mapping[str, Any]) -> str | None:
    """Returns the first key that a resume needs and that is missing or of the wrong type."""
    for key, kind in _REQUIRED.items():
        if not isinstance(info.get(key), kind):
            return key
    result = info.get("result")
    if info["status"] == "finished" and not (isinstance(result, dict) and result.keys() >= _RESULT):
        return "result"
    return None


def facts_for_checkpoints(info: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the part of run.json that a checkpoint does not have otherwise, and that holds until the next start."""
    return {key: value for key, value in info.items() if key not in ("status", "reason", "result", "settings")}


def rebuilt_info(checkpoints: CheckpointStore, damage: str) -> dict[str, Any]:
    """Returns the info of a run that was interrupted at its newest checkpoint, with a warning under `damage`.

    The end of a finished run is not in any checkpoint, so the next start does it again. A checkpoint of onward 0.1
    has only the settings: the info then lacks `until` and `horizon`.
    """
    newest = checkpoints.newest()
    if newest is None:
        raise StoreError(damage)
    settings = newest.read("loop")["settings"]
    facts = newest.about.get("run", {})
    warning = f"{damage}; going by the checkpoint of step {newest.step}, as if the run had been interrupted there"
    if not facts:
        warning += (
            ". That checkpoint lacks the limit that the run first started with, so schedules now take the trainer's "
            "`until` for it"
        )
    return {
        "format": FORMAT,
        "status": "interrupted",
        "reason": None,
        "result": None,
        "seed": settings["seed"],
        "data": {},
        "versions": {},
        "hardware": {},
        **facts,
        "settings": settings,
        "damage": warning,
    }
