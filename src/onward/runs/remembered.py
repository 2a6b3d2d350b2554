"""What a recipe has drawn from its data, stored once for the whole run."""

import io
import warnings
import zipfile
from datetime import datetime

from onward.base.errors import OnwardWarning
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
    """

    fingerprints: frozenset[str] = frozenset()
    started: datetime | None = None

    def recall(self, content: bytes, info: RunInfo | None) -> None:
        """Takes the entries in a run's file, which may be empty. `info` is None for a new run."""
        marks = [pair for of_split in (info.data if info else {}).values() for pair in of_split.items()]
        self.fingerprints = frozenset(mark for name, mark in marks if name.endswith(" fingerprint"))
        self.started = datetime.fromisoformat(info.started) if info and info.started else None
        if info is None or not content:
            return
        try:
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                self.update({name: archive.read(name) for name in archive.namelist()})
        except (zipfile.BadZipFile, EOFError, ValueError, RuntimeError) as error:
            warnings.warn(f"the run's {REMEMBERED} is damaged, and is not used: {error}", OnwardWarning, stacklevel=1)

    def recall_from(self, run: StoredRun) -> None:
        self.recall(run.read(REMEMBERED), run.info())

    def store(self, folder: RunFolder) -> None:
        if not self:
            return
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w") as archive:
            for name, entry in self.items():
                archive.writestr(zipfile.ZipInfo(name), entry)  # without the time, so that equal runs have equal files
        if content.getvalue() != folder.read(REMEMBERED):
            folder.write(REMEMBERED, content.getvalue())
