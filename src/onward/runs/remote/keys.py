"""The keys in a bucket that a run folder does not have, and the kinds of the files beside the checkpoints."""

import re

from onward.runs.layout import (
    CHECKPOINTS,
    FROZEN,
    INDEX,
    RECORDS,
    TENSORBOARD,
    TENSORS,
    TEST_TABLES,
    TRACKERS,
    checkpoint_folder,
)
from onward.runs.records import Manifest

SHARED = "shared"  # the folder of the files that checkpoints share, each under its checksum
LINES = "lines-"  # begins the name of a checkpoint's file that has metrics.jsonl as it then was


def shared_key(sha: str, ending: str = TENSORS) -> str:
    return f"{SHARED}/{sha}{ending}"


def is_shared(key: str) -> bool:
    return re.fullmatch(rf"{SHARED}/[0-9a-f]{{64}}\.\w+", key) is not None


def shared_keys(manifest: Manifest) -> set[str]:
    return {shared_key(sha) for name, sha in manifest.files.items() if FROZEN in name}


def own_keys(step: int, name: str, sha: str) -> tuple[str, str]:
    """Gives a file's key in its checkpoint's folder, and the one for when another save of that step has taken it."""
    key = f"{checkpoint_folder(step)}/{name}"
    return key, f"{key}.{sha[:12]}"


def name_of(key: str) -> str:
    """Gives the name of the file that a key holds. Format 2 has random endings of 8 digits."""
    return re.sub(r"\.[0-9a-f]{8,12}$", "", key.rpartition("/")[2])


def piece_key(sha: str) -> str:
    return shared_key(sha, ".lines")


def lines_key(manifest: Manifest) -> str:
    return f"{checkpoint_folder(manifest.step)}/{LINES}{manifest.sha256[:12]}"


def is_mirrored(key: str) -> bool:
    """Tells whether a file is copied to a bucket under its own name. Hidden ones, such as locks, are not."""
    return not re.match(rf"{CHECKPOINTS}/|(.*/)?\.|{re.escape(INDEX)}$", key)


def is_needed_to_resume(key: str) -> bool:
    """Tells whether a file beside the checkpoints is needed. The evidence of a failure and W&B's files are not."""
    return is_mirrored(key) and not re.match("(wandb|failure[^/]*)/", key)


def is_transient(key: str) -> bool:
    """Tells whether onward itself deletes a file once it is outdated."""
    return re.match(rf"({TEST_TABLES}|{TRACKERS}|failure[^/]*)/", key) is not None


def is_onwards(key: str) -> bool:
    """Tells the run's own records from the files that people and their hooks put beside them."""
    return key in RECORDS or key.startswith((f"{TENSORBOARD}/", f"{TRACKERS}/"))
