"""Records and checkpoints without a trainer around them."""

from dataclasses import replace

import torch

from onward import Clock
from onward.checkpoints.codec import encoded
from onward.checkpoints.tensor_files import Tensors
from onward.runs.checkpoint import Snapshot
from onward.runs.records import CheckpointInfo, RunInfo, State


def facts(step=0, *, needs=(), permanent=False):
    known = {"seconds": 0, "processes": 1, "metrics_bytes": 0, "best": None, "monitored_average": None, "keep_best": 1}
    return CheckpointInfo(clock=Clock(step), needs=list(needs), permanent=permanent, **known)


def snapshot(step, settings=None, **about):
    """Makes a checkpoint whose one weight is its step."""
    loop = {"settings": settings or {"seed": 0}, "settled": True}
    trees, tensors = encoded({"model": {"w": torch.tensor(step)}, "loop": loop})
    return Snapshot(step, facts(step, **about), trees, {"model": Tensors(tensors["model"])})


def run_info(**fields):
    unset = dict.fromkeys(("reason", "result", "started", "parameters", "tuning", "git"))
    empty = {name: {} for name in ("versions", "hardware", "settings", "data")}
    limits = {"until": "40 steps", "horizon": "40 steps"}
    return replace(RunInfo(status=State.RUNNING, seed=0, id="a" * 32, **limits, **unset, **empty), **fields)
