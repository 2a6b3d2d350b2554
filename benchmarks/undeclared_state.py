"""What the search for undeclared state adds to a start, to a save and to a step, in CPU time of the training thread.

    python benchmarks/undeclared_state.py

Each figure is the time within the search's own calls, beside that of the whole of which it is a part. No job has such
state, but for a counter. The saves are those after the first, and each waits for the one before.
"""

import gc
import statistics
import tempfile
import time
from collections import defaultdict
from unittest.mock import patch

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import onward
from onward.core.core import Core
from onward.core.feeding import StreamFeeder
from onward.core.rereading import RereadingFeeder
from onward.core.undeclared import UndeclaredState
from onward.loop import start


class Samples(Dataset):
    def __init__(self, held):
        self.held = held

    def __len__(self):
        return len(self.held)

    def __getitem__(self, index):
        return torch.ones(64)


class Counter(onward.Hook):
    steps = 0

    def after_step(self, trainer):
        self.steps += 1


def small():
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64))


def deep():
    return nn.Sequential(*(nn.TransformerEncoderLayer(64, 4, 256) for _ in range(48)))


JOBS = {
    "a small model": lambda: (small(), range(1000)),
    "481 modules": lambda: (deep(), range(1000)),
    "ten million paths": lambda: (small(), [f"clips/{number}.wav" for number in range(10**7)]),
    "1 GB in one array": lambda: (small(), np.ones((2**22, 64), np.float32)),
    "1 GB in 65,536 tensors": lambda: (small(), list(torch.ones(2**16, 2**12))),
}


def timed(holder, name, times):
    function = getattr(holder, name)

    def call(*arguments, **keywords):
        began = time.thread_time()
        try:
            return function(*arguments, **keywords)
        finally:
            times.append(time.thread_time() - began)

    return patch.object(holder, name, call)


def job(model, held, until, **options):
    objective = onward.Objective(
        lambda model, x, ctx: onward.Review(model(x).mean()), torch.optim.Adam(model.parameters())
    )
    data = DataLoader(Samples(held), 2)
    return onward.Trainer(
        model, objective, data, until=until, hooks=[Counter()], compute=onward.Compute("cpu"), **options
    )


def measure(model, held):
    times = defaultdict(list)
    gc.collect()  # of the job before
    with (
        tempfile.TemporaryDirectory() as folder,
        timed(start, "track", times["start"]),
        timed(UndeclaredState, "restore", times["start"]),
        timed(UndeclaredState, "name_losses", times["start"]),
        timed(UndeclaredState, "state_dict", times["search"]),
        timed(Core, "save", times["save"]),
    ):
        job(model, held, "12 steps", save_every=1).fit(folder, progress=False)
    search, save = statistics.median(times["search"][3:]), statistics.median(times["save"][2:])
    return sum(times["start"]), search, save


def step_overhead():
    """A step only passes through one more `take`, so that is timed around one that does nothing."""
    feeder, rounds = RereadingFeeder.__new__(RereadingFeeder), 200_000
    with patch.object(StreamFeeder, "take", lambda self: []):
        began = time.thread_time()
        for _ in range(rounds):
            feeder.take()
        return (time.thread_time() - began) / rounds


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name, build in JOBS.items():
        at_start, search, save = measure(*build())
        saving = f"save +{search * 1e3:5.2f} ms on {(save - search) * 1e3:6.2f} ms: {search / (save - search):.1%}"
        print(f"{name:24} start +{at_start * 1e3:5.1f} ms   {saving}")
    print(f"a step: at most +{step_overhead() * 1e6:.2f} microseconds")
