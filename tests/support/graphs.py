"""Helpers for tests of `Compute(capture=True)`."""

import re
from pathlib import Path
from unittest.mock import patch

from onward.compute.graphs import BY_DEVICE, NoGraphs


def standing_in():
    """Gives a context in which `capture=True` takes its own steps, with their rounding, but replays none."""
    return patch.dict(BY_DEVICE, cpu=NoGraphs, cuda=NoGraphs)


def replayed_steps(run_dir):
    """Counts them over all starts that came to an end."""
    return sum(map(int, re.findall(r"(\d+) of \d+ steps .* were replayed", Path(run_dir, "log.txt").read_text())))
