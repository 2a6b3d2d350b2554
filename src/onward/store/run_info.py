"""run.json: how a run stands, and what it began with."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from onward.compute.dtensor import whole
from onward.data.fingerprint import fingerprint
from onward.loop.loop import Run
from onward.store.environment import environment
from onward.writers.logger import now


class RunInfo:
    """Keeps run.json.

    Attributes:
        name: The run folder, as the user named it.
        before: The content that this start found; empty for a new run.
        now: The content as it was last written.
        data: The fingerprints of the data, from before anything has read it.
    """

    def __init__(self, run: Run, name: str, before: Mapping[str, Any]) -> None:
        self._run, self.name, self.before = run, name, before
        self.now = dict(before)
        self.data = _fingerprints(run)

    def begin(self, tuning: Mapping[str, Any] | None) -> None:
        run, before = self._run, self.before
        # A start that is given no config leaves the stored one standing.
        stored_config = {} if _config_in(run.state.settings) else _config_in(before.get("settings", {}))
        self.now = {
            "status": "running",
            "reason": None,
            "result": None,
            "started": before.get("started", now()),
            "seed": run.seed,
            "until": str(run.trainer.until),
            "horizon": str(run.clock.horizon),
            "parameters": before.get("parameters") or _parameter_counts(run),
            "tuning": tuning,
            **environment(run.runtime.device, run.world.size),
            "settings": stored_config | run.state.settings,
            "data": before.get("data", self.data),
        }
        run.folder.write_info(self.now)
        if run.folder.path is not None:
            _remove_tables(run.folder.path, (before.get("result") or {}).get("tables", []))

    def record(self, status: str, reason: str | None, **more: Any) -> None:
        self.now |= {"status": status, "reason": reason, **more}
        self._run.folder.write_info(self.now)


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


def _fingerprints(run: Run) -> dict[str, Any]:
    validated = [reader for each in run.validator.validations for reader in each.evaluator.readers.values()]
    return {reader.name: fingerprint(reader.feed.data) for reader in (*run.stream.readers, *validated)}


def _parameter_counts(run: Run) -> dict[str, int]:
    trained = {id(parameter) for parameter in run.parameters()}
    parameters = list(run.model.parameters())
    trainable = sum(each.numel() for each in parameters if each.requires_grad and id(each) in trained)
    return {
        "trainable": trainable,
        "frozen": sum(each.numel() for each in parameters) - trainable,
        "non_zero": sum(int(whole(each.detach()).count_nonzero()) for each in parameters),
    }
