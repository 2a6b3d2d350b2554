"""Peak memory of a run with a back-off, over that of the same run with saves alone (Linux).

python benchmarks/back_off_memory.py [MEGABYTES OF STATE]
"""

import multiprocessing
import resource
import sys
import tempfile

import torch
from torch import nn

import onward
from onward import Objective, Review, Trainer, Validate


def review(model, x, ctx):
    return Review(model(x).square().mean() if ctx.training else torch.tensor(float(ctx.step)))  # each score is worse


def peak(megabytes, backs_off):
    model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(round(megabytes / 12.6))))
    objective, data = Objective(review, torch.optim.Adam(model.parameters())), [torch.ones(2, 1024)]
    options = {"validate": Validate(data), "hooks": [onward.BackOff(1)] if backs_off else [], "save_every": "1 step"}
    with tempfile.TemporaryDirectory() as folder:
        result = Trainer(model, objective, data, until="4 steps", **options).fit(folder, progress=False)
        assert any(line.get("event") == "back_off" for line in result.history) == backs_off
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


if __name__ == "__main__":
    megabytes = float(sys.argv[1]) if sys.argv[1:] else 1000
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        saving, backing_off = (pool.apply(peak, (megabytes, each)) for each in (False, True))
    print(f"saves alone: {saving:.2f} GB; with back-offs: {backing_off:.2f} GB, or {backing_off / saving:.2f}x")
