"""Checkpoints without a trainer around them."""

from onward import Clock
from onward.runs.records import CheckpointInfo


def facts(step=0, *, needs=(), permanent=False):
    known = {"seconds": 0, "processes": 1, "metrics_bytes": 0, "best": None, "monitored_average": None, "keep_best": 1}
    return CheckpointInfo(clock=Clock(step), needs=list(needs), permanent=permanent, **known)
