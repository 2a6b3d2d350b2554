"""mirror.json: whose a run in a bucket is. All else in it is a hint, which a listing of the bucket overrules."""

import json
from dataclasses import dataclass, field

from onward.runs.formats import FORMAT, MALFORMED, check_format, upgraded_index
from onward.runs.layout import INDEX
from onward.runs.remote.object_store import ObjectStore

HEARTBEAT = 60.0  # seconds after which a trainer writes the index again, though nothing has changed


@dataclass(frozen=True)
class Index:
    """The content of mirror.json.

    Attributes:
        owner: A random name for the start that may write.
        time: When that last gave a sign of life, in seconds since 1970.
        checkpoints: Whether each committed step is kept for good, which spares a start from reading its manifest.
        unfinished: The steps that a trainer was uploading or deleting. Only there is a file without a manifest garbage.
        keys: Where the files of the checkpoints are, by their checksums. Only format 2 tells.
    """

    owner: str
    time: float
    checkpoints: dict[int, bool] = field(default_factory=dict)
    unfinished: list[int] = field(default_factory=list)
    keys: dict[str, str] = field(default_factory=dict)

    def to_bytes(self) -> bytes:
        content = {name: value for name, value in vars(self).items() if name != "keys"}
        return json.dumps({"format": FORMAT, **content}, separators=(",", ":")).encode()


def read_index(bucket: ObjectStore) -> Index | None:
    """Gives None for an index that is missing or damaged. The next trainer writes it anew."""
    try:
        content = json.loads(bucket.read(INDEX) or b"")
        check_format(content["format"], bucket.url)
        content = upgraded_index(content)
        checkpoints = {int(step): permanent is True for step, permanent in content["checkpoints"].items()}
        unfinished = [int(step) for step in content["unfinished"]]
        return Index(str(content["owner"]), float(content["time"]), checkpoints, unfinished, content["keys"])
    except MALFORMED:
        return None
