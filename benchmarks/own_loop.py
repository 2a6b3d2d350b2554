"""What `onward.Run` costs a loop of the user's own: in each step, and from a SIGTERM to the next start's first step.

    python benchmarks/own_loop.py [step] [restart] [--cpu] [--rounds 15]

`step` takes turns between a loop under the run, which logs the loss, and the same loop without it. `restart` takes
turns with a script that saves and seeks by hand, in real processes. `--cpu` counts CPU time, for a busy machine.
"""

import argparse
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import islice

import torch
import torch.nn.functional as F
from speed.jobs import JOBS
from torch.utils.data import DataLoader

PAUSE_AT = 30


def built(job):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, loader = JOBS[job].build(True)
    optimizer = torch.optim.Adam(model.parameters())

    def learn(inputs, targets):
        loss = F.cross_entropy(model(inputs), targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return model, optimizer, loader, learn


def summary(pairs):
    ratios = statistics.quantiles([ours / plain for plain, ours in pairs], n=4)
    return f"{ratios[1]:.3f}x ({ratios[0]:.3f} to {ratios[2]:.3f})"


def time_steps(job, own_batches, clock, rounds):
    """Each round is an epoch of both loops, which take turns. With `own_batches` the run has no loader to gain on."""
    import onward

    model, optimizer, loader, learn = built(job)
    batches, turn, pairs = list(loader), JOBS[job].turn // 2, []
    state = {"model": model, "optimizer": optimizer}

    def picked(steps):
        return (batches[step] for step in steps)

    with tempfile.TemporaryDirectory() as folder, onward.Run(f"{folder}/run", state, progress=False) as run:
        for _ in run.epochs(1 + rounds):
            began, plain, without = clock(), iter(picked(range(len(batches))) if own_batches else loader), 0.0
            for number, batch in enumerate(picked(run.steps(len(batches))) if own_batches else run.batches(loader), 1):
                run.log(loss=learn(*batch))
                if number % turn == 0:
                    without -= clock()
                    for other in islice(plain, turn):
                        learn(*other)
                    without += clock()
            pairs.append((without / len(batches), (clock() - began - without) / len(batches)))
    plain, extra = (statistics.median(times) for times in zip(*((a, b - a) for a, b in pairs[1:]), strict=True))
    title = f"{JOBS[job].title}, run.{'steps' if own_batches else 'batches'}"
    print(f"{title:28} {plain * 1e6:8.0f} us without, {extra * 1e6:+5.0f} us with it: {summary(pairs[1:])}", flush=True)


def report(step):
    print(step, time.process_time(), flush=True)


def under_run(job, folder):
    import onward

    model, optimizer, loader, learn = built(job)
    with onward.Run(f"{folder}/run", {"model": model, "optimizer": optimizer}, progress=False) as run:
        for _ in run.epochs(100):
            for number, batch in enumerate(run.batches(loader)):
                if number:
                    report(run.step)  # here the last step is also proved
                run.log(loss=learn(*batch))


def by_hand(job, folder):
    model, optimizer, loader, learn = built(job)
    file, step, heard = f"{folder}/last.pt", 0, []
    signal.signal(signal.SIGTERM, lambda *_: heard.append(True))
    if os.path.exists(file):
        saved = torch.load(file)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        step = saved["step"]
    for epoch in range(step // len(loader), 100):
        order = torch.randperm(len(loader.dataset), generator=torch.Generator().manual_seed(epoch)).tolist()
        for batch in DataLoader(
            loader.dataset, loader.batch_size, sampler=order[step % len(loader) * loader.batch_size :]
        ):
            learn(*batch)
            report(step := step + 1)
            if heard:
                with open(f"{file}.new", "wb") as new:
                    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, new)
                    os.fsync(new.fileno())
                os.replace(f"{file}.new", file)
                sys.exit(143)


def time_restart(script, job, cpu):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, "--script", script, job, folder]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as first:
            used = next(float(line.split()[1]) for line in first.stdout if int(line.split()[0]) >= PAUSE_AT)
            began = time.perf_counter()
            first.terminate()
            first.stdout.read()
            _, status, usage = os.wait4(first.pid, 0)
        assert os.waitstatus_to_exitcode(status) == 143
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as second:
            step, to_step = second.stdout.readline().split()
            seconds = time.perf_counter() - began
            second.kill()
        assert int(step) > PAUSE_AT
    return usage.ru_utime + usage.ru_stime - used + float(to_step) if cpu else seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", nargs="*", default=["step", "restart"])
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--script", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.script:
        globals()[options.script[0]](*options.script[1:])
    clock = time.process_time if options.cpu else time.perf_counter
    for job, own_batches in [("mlp", False), ("mlp", True), ("cnn", False)] if "step" in options.what else ():
        time_steps(job, own_batches, clock, options.rounds)
    for job in ("mlp", "large") if "restart" in options.what else ():
        rounds = range(max(2, options.rounds // 3))
        pairs = [[time_restart(script, job, options.cpu) for script in ("by_hand", "under_run")] for _ in rounds]
        plain = statistics.median(pair[0] for pair in pairs)
        print(f"{JOBS[job].title:28} {plain:5.2f} s from a SIGTERM to a step by hand: {summary(pairs)}", flush=True)


if __name__ == "__main__":
    main()
