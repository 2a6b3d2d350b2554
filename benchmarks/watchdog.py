"""What the watchdog costs on the tiny MLP.

    python benchmarks/watchdog.py [--seconds 20]

A difference of under 1 % between two runs drowns in their noise, so this adds up the parts instead: the CPU time of
the watchdog's threads and of its helper process, and the heartbeats of each step, over the training thread's CPU time.
"""

import argparse
import multiprocessing
import os
import tempfile
import threading
import time
import timeit
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import onward
from onward.base import heartbeat


def cpu_seconds(task):
    return int(Path(f"/proc/{task}/schedstat").read_text().split()[0]) / 1e9


class Meter(onward.Hook):
    def reading(self):
        threads = [each.native_id for each in threading.enumerate() if each.name == "onward-watchdog"]
        helpers = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
        assert threads and not multiprocessing.active_children()
        return (
            time.thread_time(),
            sum(map(cpu_seconds, [*threads, *helpers])),
            heartbeat.beats_of(threading.get_ident()),
        )

    def after_validation(self, trainer, scores):
        self.readings = [*getattr(self, "readings", []), self.reading()]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=int, default=20)
    seconds = parser.parse_args().seconds
    torch.set_num_threads(1)
    beat = min(timeit.repeat(heartbeat.beat, number=10**5, repeat=20, timer=time.thread_time)) / 10**5
    data = DataLoader(TensorDataset(torch.randn(4096, 64), torch.randint(10, (4096,))), 32, shuffle=True)
    for timeout in (None, "15 min"):
        model, meter = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)), Meter()
        objective = onward.Objective(
            lambda model, batch, ctx: onward.Review(F.cross_entropy(model(batch[0]), batch[1])),
            torch.optim.SGD(model.parameters(), 0.01),
        )
        validate = onward.Validate(onward.limited(data, 1), every="2 s")
        compute = onward.Compute("cpu", timeout=timeout)
        trainer = onward.Trainer(model, objective, data, until=f"{seconds} s", validate=validate, hooks=[meter])
        trainer.compute = compute
        with tempfile.TemporaryDirectory() as folder:
            trainer.fit(folder, progress=False)
        ends = meter.readings[0], meter.readings[-1]
        training, beside, beats = (last - first for first, last in zip(*ends, strict=True))
        print(
            f"timeout={timeout}: threads and helper {100 * beside / training:.2f} %, "
            f"heartbeats {100 * beats * beat / training:.2f} %"
        )


if __name__ == "__main__":
    main()
