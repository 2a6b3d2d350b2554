"""mirror.json: whose a run in a bucket is, and which of its checkpoints are whole.

A bucket has no rename. So a checkpoint's files go up first, and one write of this file then commits them all.
"""

import json
import re
from collections import defaultdict
from dataclasses import asdict, dataclass, field

from onward.base.errors import StoreError
from onward.runs.formats import FORMAT, MALFORMED, check_format, read_manifest
from onward.runs.layout import CHECKPOINTS, CLUTTER, INDEX, INFO, MANIFEST, PARTIAL, checkpoint_folder, step_of_folder
from onward.runs.records import Manifest
from onward.runs.remote.object_store import ObjectStore

HEARTBEAT = 60.0  # seconds after which a trainer writes the index again, though nothing has changed


def is_of_a_checkpoint(key: str) -> bool:
    return re.fullmatch(rf"{CHECKPOINTS}/step-\d+/[^/]+", key) is not None


@dataclass(frozen=True)
class Entry:
    """A checkpoint in the bucket.

    Attributes:
        needs: The steps that it refers to.
        files: The key and the checksum of each. A key is the file's own path, unless that was taken, or an earlier
            checkpoint has the same frozen tensors. No key is ever written twice.
    """

    needs: list[int]
    permanent: bool
    files: dict[str, list[str]]

    @classmethod
    def in_place(cls, manifest: Manifest) -> "Entry":
        """Makes the entry that has each file under its own path."""
        checksums, folder = manifest.files | {MANIFEST: manifest.sha256}, checkpoint_folder(manifest.step)
        files = {name: [f"{folder}/{name}", checksum] for name, checksum in checksums.items()}
        return cls(manifest.about.needs, manifest.about.permanent, files)

    @property
    def seal(self) -> str:
        """Tells two checkpoints of one step apart."""
        return self.files[MANIFEST][1]


@dataclass(frozen=True)
class Index:
    """The content of mirror.json.

    Attributes:
        owner: A random name for the start that may write. None if no trainer has written there.
        time: When that last gave a sign of life, in seconds since 1970.
    """

    owner: str | None = None
    time: float | None = None
    checkpoints: dict[int, Entry] = field(default_factory=dict)

    def all_keys(self) -> set[str]:
        return {key for entry in self.checkpoints.values() for key, _ in entry.files.values()}

    def to_bytes(self) -> bytes:
        return json.dumps({"format": FORMAT, **asdict(self)}, separators=(",", ":")).encode()


def stored_index(bucket: ObjectStore) -> Index | None:
    if (text := bucket.read(INDEX)) is None:
        return None
    try:
        content = json.loads(text)
        check_format(content["format"], bucket.url)
        entries = {
            int(step): Entry(entry["needs"], entry["permanent"], entry["files"])
            for step, entry in content["checkpoints"].items()
        }
        return Index(content["owner"], content["time"], entries)
    except MALFORMED:
        raise StoreError(
            f"{bucket.url}/{INDEX} is not as onward wrote it; put back an earlier version of it, or delete it to go "
            "by the checkpoints that are whole in their own folders"
        ) from None


def read_index(bucket: ObjectStore) -> Index:
    """Reads the index, or lists a run folder that was copied there and so has none. Any other folder is refused."""
    if (index := stored_index(bucket)) is not None:
        return index
    if bucket.is_file():
        raise StoreError(f"{bucket.url} is a file, not a run folder")
    names = sorted(name for name in bucket.names() if name.rstrip("/") not in CLUTTER and not name.startswith(PARTIAL))
    if INFO in names:
        return Index(checkpoints=_listed_checkpoints(bucket))
    if any(not name.endswith("/") for name in names) or (names and bucket.sizes()):  # an emptied folder may linger
        raise StoreError(
            f"{bucket.url} is not a run folder: it holds other things ({', '.join(names[:3])}) and no run.json; name a "
            "run's own folder, or to train, an empty or new one"
        )
    return Index()


def _listed_checkpoints(bucket: ObjectStore) -> dict[int, Entry]:
    """Lists a damaged checkpoint as permanent and with all its files, so that none of them is taken for garbage."""
    folders: defaultdict[str, dict[str, list[str]]] = defaultdict(dict)
    for key in filter(is_of_a_checkpoint, bucket.sizes()):
        folder, _, name = key.rpartition("/")
        folders[folder][name] = [key, ""]
    entries = {}
    for folder, files in folders.items():
        if MANIFEST in files and (step := step_of_folder(folder)) is not None:
            manifest = read_manifest(bucket.read(f"{folder}/{MANIFEST}") or b"", bucket.url)
            entries[step] = Entry.in_place(manifest) if manifest else Entry([], True, files)
    return entries
