"""Two processes on loopback: time per step beside hand-written DDP, and memory for each process, sharded or not.

python benchmarks/two_processes.py [speed] [whole] [sharded]
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from onward import Compute, Hook, Objective, Review, Trainer


def mlp():
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def cnn():
    blocks = [layer for width in (1, 32, 32) for layer in (nn.Conv2d(width, 32, 3, padding=1), nn.ReLU())]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))


JOBS = {"64-64-10 MLP": (mlp, (64,), 50), "CNN on 24x24": (cnn, (1, 24, 24), 5)}  # the last: steps in a turn
TURNS = 100


class Samples(Dataset):
    def __init__(self, size, shape):
        self.x, self.y = torch.randn(size, *shape), torch.randint(10, (size,))

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


def by_hand(model, data):
    """Yields in each step, where the forward pass begins."""
    wrapped, optimizer = DistributedDataParallel(model), torch.optim.Adam(model.parameters())
    for x, y in DataLoader(data, 32, sampler=DistributedSampler(data)):
        optimizer.zero_grad()
        yield
        F.cross_entropy(wrapped(x), y).backward()
        optimizer.step()


def time_in_turns(build, data, turn, folder):
    """The seconds of each turn, for the hand-written loop and for onward, whose review lets the other one go on."""
    hand, model, marks = by_hand(build(), data), build(), []

    def review(model, batch, ctx):
        if ctx.step % turn == 0:
            begin = time.perf_counter()
            for _ in range(turn):
                next(hand)
            marks.append((begin, time.perf_counter()))
        return Review(F.cross_entropy(model(batch[0]), batch[1]))

    objective = Objective(review, torch.optim.Adam(model.parameters()))
    Trainer(model, objective, DataLoader(data, 32, shuffle=True), until="1 epoch").fit(folder, progress=False)
    return [(end - begin, following - end) for (begin, end), (following, _) in pairwise(marks[2:])]


def speed(folder):
    dist.init_process_group("gloo")
    for name, (build, shape, turn) in JOBS.items():
        torch.manual_seed(0)
        times = time_in_turns(build, Samples(64 * turn * TURNS, shape), turn, Path(folder, build.__name__))
        low, median, high = statistics.quantiles([own / hand for hand, own in times], n=4)
        if dist.get_rank() == 0:
            hand = statistics.median(hand for hand, _ in times) / turn * 1e3
            print(f"{name}: {hand:.2f} ms by hand; onward {median:.2f}x (quartiles {low:.2f} to {high:.2f})")
    dist.destroy_process_group()


def memory(folder, shard):
    """The peak resident size while training, saving and resuming, above that of the process before it has a model."""

    def megabytes(field):
        return (
            next(int(line.split()[1]) for line in Path("/proc/self/status").read_text().splitlines() if field in line)
            / 1e3
        )

    class ResetPeak(Hook):
        def start(self, trainer):
            if trainer.step == 0:  # each process has built the whole model, and has now let go of the others' rows
                Path("/proc/self/clear_refs").write_text("5")

    __import__("torch.distributed.fsdp"), __import__("torch._dynamo")
    before = megabytes("VmRSS")
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(48)))
    objective = Objective(lambda model, x, ctx: Review(model(x).square().mean()), torch.optim.Adam(model.parameters()))
    options = {"hooks": [ResetPeak()], "compute": Compute("cpu", shard=shard)}
    trainer = Trainer(model, objective, [torch.ones(4, 1024)] * 2, until="2 steps", **options)
    trainer.fit(folder, progress=False)
    trainer.until = "4 steps"
    trainer.fit(folder, progress=False)
    print(f"50 M parameters, shard={shard}, rank {dist.get_rank()}: {megabytes('VmHWM') - before:.0f} MB")


def main():
    if "RANK" in os.environ:
        mode, folder = sys.argv[1:]
        return speed(folder) if mode == "speed" else memory(folder, mode == "sharded")
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    for mode in sys.argv[1:] or ("speed", "whole", "sharded"):
        environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        if mode != "speed":
            environment["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that what is freed leaves the resident size
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run([*torchrun, __file__, mode, folder], env=environment, check=True)
    return None


if __name__ == "__main__":
    main()
