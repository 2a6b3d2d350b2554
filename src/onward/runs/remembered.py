"""What a recipe has drawn from its data, stored once for the whole run."""

import io
import warnings
import zipfile
from collections.abc import Callable
from datetime import datetime

from onward.base.errors import OnwardWarning
from onward.runs.checkpoint import Checkpoint
from onward.runs.folder import RunFolder
from onward.runs.layout import REMEMBERED
from onward.runs.records import RunInfo
from onward.runs.stored_run import StoredRun


class Remembered(dict[str, bytes]):
    """Holds bytes by name. A run's own are read before its data is built, and written once its start is accepted.

    Attributes:
        fingerprints: The `fingerprint` of each dataset that the run has recorded. By these a recipe can tell whether
            it has drawn the same again, for a run that lacks its entry. A new run has none.
        started: When a stored run was first started.
        inexact: Why the recipe cannot take the stored run further as it was begun, if it finds so in building the data.
        shape_model: Is given the names of a checkpoint's weights before they are loaded, so that the recipe can add the
            layers that the run has and a new one would not.
        when_rebuilt: Is called once a tool has rebuilt the run's trainer and read these entries, so that the recipe can
            prefer them to files that have changed since.
    """

    fingerprints: frozenset[str] = frozenset()
    started: datetime | None = None
    inexact: str | None = None
    shape_model: Callable[[list[str]], None] | None = None
    when_rebuilt: Callable[[], None] | None = None

    def recall(self, content: bytes, info: RunInfo | None) -> None:
        """Takes the entries in a run's file, which may be empty. `info` is None for a new run."""
        marks = [pair for of_split in (info.data if info else {}).values() for pair in of_split.items()]
        self.fingerprints = frozenset(mark for name, mark in marks if name.endswith(" fingerprint"))
        self.started = datetime.fromisoformat(info.started) if info and info.started else None
        self.inexact = None
        if info is None or not content:
            return
        try:
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                self.update({name: archive.read(name) for name in archive.namelist()})
        except (zipfile.BadZipFile, EOFError, ValueError, RuntimeError) as error:
            warnings.warn(f"the run's {REMEMBERED} is damaged, and is not used: {error}", OnwardWarning, stacklevel=1)

    def recall_from(self, run: StoredRun) -> None:
        self.recall(run.read(REMEMBERED), run.info())

    def shape_model_for(self, saved: Checkpoint | None) -> None:
        if saved is not None and self.shape_model is not None:
            self.shape_model(saved.weight_names)

    def store(self, folder: RunFolder) -> None:
        if not self:
            return
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w") as archive:
            for name, entry in self.items():
                archive.writestr(zipfile.ZipInfo(name), entry)  # without the time, so that equal runs have equal files
        if content.getvalue() != folder.read(REMEMBERED):
            folder.write(REMEMBERED, content.getvalue())
