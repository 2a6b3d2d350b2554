"""The names in a run folder and in a checkpoint. docs/run-folder.md describes them."""

import re

INFO, CONFIG, LOCK = "run.json", "config.yaml", ".lock"
METRICS, TIMINGS, WITNESSES, TEXT_LOG = "metrics.jsonl", "timings.jsonl", "witnesses.jsonl", "log.txt"
CHECKPOINTS, TENSORBOARD, TRACKERS = "checkpoints", "tensorboard", "trackers"
TEST_TABLES, RECEPTIVE_FIELDS = "test", "receptive_field"
REMEMBERED = "remembered.zip"  # only where a recipe has drawn something, such as a split
RECORDS = (INFO, CONFIG, METRICS, TIMINGS, WITNESSES, TEXT_LOG, REMEMBERED)  # the run's own files at its top level
INDEX = "mirror.json"  # only in a bucket
PARTIAL = ".partial-"  # the prefix of whatever is not complete yet, or is on its way out
OUTPUTS = ".onward-outputs"  # beside exports, predictions and the like, wherever those are
CLUTTER = {LOCK, OUTPUTS, PARTIAL + INFO, ".DS_Store", "Thumbs.db", "desktop.ini", ".ipynb_checkpoints", "lost+found"}

# Within a failure's folder. Each piece of evidence is a file NAME.pt.
TRACEBACK, EVIDENCE = "traceback.txt", ("batch", "review", "outputs", "weights", "gradients")

# Within a checkpoint. Each part has a tree in STATE, and files of tensors whose stems begin with its name.
MANIFEST, STATE, TENSORS = "manifest.json", "state.json", ".safetensors"
MODEL, OPTIMIZERS, SCORED, HOOKS, LOOP = "model", "optimizers", "scored", "hooks", "loop"
AVERAGE = "average-"  # "average-ema" is the part with that hook's weights
SHARD = ".shard-"  # "model.shard-1" holds the second shard of each sharded tensor of the part "model"
FROZEN = ".frozen-"  # "model.frozen-7" holds frozen tensors of the part "model", the first of which is its 7th tensor


def rank_part(rank: int) -> str:
    """Names the part that holds the own state of a process other than the main one."""
    return f"rank-{rank}"


def checkpoint_folder(step: int) -> str:
    return f"{CHECKPOINTS}/step-{step:08d}"


def step_of_folder(name: str) -> int | None:
    """Inverts `checkpoint_folder`. Gives None for any other name."""
    named = re.fullmatch(rf"{CHECKPOINTS}/step-(\d{{8,}})", name)
    return int(named[1]) if named else None


def failure_folder(rank: int) -> str:
    return f"failure-rank-{rank}" if rank else "failure"


def stalls_file(rank: int) -> str:
    return f"stalls-rank-{rank}.txt" if rank else "stalls.txt"
