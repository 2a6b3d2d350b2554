"""What the default interval of saving costs and risks, and the memory of a save under a tight limit (Linux).

    python benchmarks/saving_by_default.py [--megabytes 1 50 500 2000]

Each job is a stack of linear layers under Adam, held to one core, which the saving thread must therefore share. It runs
until its sixth save, or its first after four minutes. A save's cost is the time that steps took beyond their median,
from the save until the second step after its commit. The training thread's own CPU time in that is what remains with a
core to spare. What a kill would lose is the age of the newest committed checkpoint, at the end of each step.
"""

import argparse
import multiprocessing
import os
import resource
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import torch
from torch import nn

import onward


def job(megabytes):
    torch.set_num_threads(1)
    width = 1024 if megabytes >= 25 else 290
    layers = max(1, round(megabytes * 1e6 / (12 * width * (width + 1))))
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
    return model, torch.optim.Adam(model.parameters(), 1e-5, eps=1e-3), torch.randn(4, width)


def review(model, batch, ctx):
    return onward.Review(sum(layer(batch).square().mean() for layer in model))


class Timeline(onward.Hook):
    """Notes when each step ended, and the newest checkpoint then."""

    def __init__(self, checkpoints):
        self.checkpoints, self.ends, self.busy, self.newest, self.commits = checkpoints, [], [], [], {}

    def __getstate__(self):
        return {}

    def after_step(self, trainer):
        self.ends.append(time.perf_counter())
        self.busy.append(time.thread_time())
        self.newest.append(max(int(name[5:]) for name in os.listdir(self.checkpoints) if name.startswith("step-")))
        if self.newest[-1]:
            self.commits.setdefault(self.newest[-1], trainer.step)
        enough = len(self.commits) >= 6 or (self.commits and self.ends[max(self.commits) - 1] - self.ends[0] > 240)
        if enough and trainer.step >= max(self.commits.values()) + 2:
            trainer.stop("measured")


def cost_of_a_save(times, commits):
    usual = statistics.median(later - earlier for earlier, later in pairwise(times))
    return statistics.mean(times[seen + 1] - times[saved - 1] - (seen + 2 - saved) * usual for saved, seen in commits)


def pace(megabytes, core):
    os.sched_setaffinity(0, {core})
    model, optimizer, batch = job(megabytes)
    with tempfile.TemporaryDirectory() as folder:
        line = Timeline(Path(folder, "checkpoints"))
        trainer = onward.Trainer(model, onward.Objective(review, optimizer), [batch], until="20 min", hooks=[line])
        trainer.fit(folder, progress=False)
    ends = dict(enumerate(line.ends, 1)) | {0: line.ends[0]}
    cost, in_thread = (cost_of_a_save(times, line.commits.items()) for times in (line.ends, line.busy))
    interval = (ends[max(line.commits)] - ends[0]) / len(line.commits)
    ages = [end - ends[newest] for end, newest in zip(line.ends, line.newest, strict=True)]
    return (
        f"{megabytes:5} MB: {len(line.commits)} saves, every {interval:.1f} s; one costs {cost:.3f} s, "
        f"{100 * cost / interval:.2f} % (target 1), and {100 * in_thread / interval:.2f} % in the training thread; "
        f"a kill loses {statistics.mean(ages):.1f} s on average and {max(ages):.1f} s at most"
    )


def own(name):
    return int(Path("/proc/self/status").read_text().partition(f"{name}:")[2].split()[0]) * 1024


def by_hand(megabytes):
    """Gives the peaks of resident memory and of the address space."""
    model, optimizer, batch = job(megabytes)
    for _ in range(3):
        review(model, batch, None).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return own("VmHWM"), own("VmPeak")


def with_onward(megabytes, limit):
    resource.setrlimit(resource.RLIMIT_AS, (limit, -1))
    model, optimizer, batch = job(megabytes)
    with tempfile.TemporaryDirectory() as folder:
        trainer = onward.Trainer(model, onward.Objective(review, optimizer), [batch], until="3 steps", save_every=1)
        trainer.fit(folder, progress=False)
    return own("VmHWM")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=int, nargs="+", default=[1, 50, 500, 2000])
    parser.add_argument("--only", choices=["pace", "memory"])
    arguments = parser.parse_args()
    *smaller, largest = sorted(arguments.megabytes)
    first, last = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))
    with multiprocessing.get_context("spawn").Pool(2, maxtasksperchild=1) as pool:
        if arguments.only != "pace":
            hand, space = pool.apply(by_hand, (largest,))
            tight, wide = (pool.apply(with_onward, (largest, limit)) for limit in (space + 800_000_000, -1))
            print(f"peak memory with {largest} MB of state, over the {hand / 1e6:.0f} MB of a hand-written loop:")
            print(f"  {(tight - hand) / 1e6:+.0f} MB under `ulimit -v` 800 MB above that loop's (target 300)")
            print(f"  {(wide - hand) / 1e6:+.0f} MB without a limit", flush=True)
        if arguments.only != "memory":
            slowest = pool.apply_async(pace, (largest, last))
            for megabytes in smaller:
                print(pool.apply(pace, (megabytes, first)), flush=True)
            print(slowest.get())


if __name__ == "__main__":
    main()
