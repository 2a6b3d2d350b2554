"""metrics.jsonl as it was at a checkpoint, kept with that checkpoint so that the two are committed together.

Whole pieces of the log are shared files. The checkpoint's folder has one file: a line of JSON with the checksums of the
pieces, and after that the last piece, which is not whole yet.
"""

import hashlib
import json
from collections.abc import Sequence

from onward.runs.formats import MALFORMED
from onward.runs.records import Manifest
from onward.runs.remote.contents import Contents
from onward.runs.remote.keys import lines_key, piece_key
from onward.runs.remote.object_store import ObjectStore

PIECE = 2**18  # bytes


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def lines_file(pieces: Sequence[str], rest: bytes) -> bytes:
    return json.dumps([*pieces, digest(rest)]).encode() + b"\n" + rest


def saved_log(store: ObjectStore, contents: Contents, manifest: Manifest, at_hand: Sequence[bytes]) -> bytes | None:
    """Puts a checkpoint's log together, downloading the pieces that no log `at_hand` has. None if one is lost."""
    key = lines_key(manifest)
    head, _, rest = ((contents.stat(key) and store.read(key)) or b"").partition(b"\n")
    log = bytearray()
    try:
        for sha in json.loads(head):
            end = min(len(log) + PIECE, manifest.about.metrics_bytes)
            candidates = [rest, *(other[len(log) : end] for other in at_hand)]
            piece = next((found for found in candidates if digest(found) == sha), None)
            if piece is None:
                piece = store.read(piece_key(sha)) or b""
                if digest(piece) != sha:
                    return None
            log += piece
    except MALFORMED:
        return None
    return bytes(log) if len(log) == manifest.about.metrics_bytes else None
