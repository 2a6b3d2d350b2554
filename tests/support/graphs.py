"""Helpers for tests of `Compute(capture=True)`."""

import re
from pathlib import Path
from unittest.mock import patch

import torch
from torch import nn

from onward import Review
from onward.compute.graphs import BY_DEVICE, NoGraphs
from tests.support import classifier, classify


def standing_in():
    """Gives a context in which `capture=True` takes its own steps, with their rounding, but replays none."""
    return patch.dict(BY_DEVICE, cpu=NoGraphs, cuda=NoGraphs)


def replayed_steps(run_dir):
    """Counts them over all starts that came to an end."""
    return sum(map(int, re.findall(r"(\d+) of \d+ steps .* were replayed", Path(run_dir, "log.txt").read_text())))


def linear(review, until="20 steps", **options):
    torch.manual_seed(0)
    return classifier(until, review=review, validate=None, **{"model": nn.Linear(4, 2)} | options)


def scaled_by(factor):
    return lambda model, batch, ctx: Review(classify(model, batch, ctx).loss * factor(batch[0], ctx))
